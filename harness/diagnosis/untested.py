"""What differs between the base and the head, but was not exercised by their runs."""

from collections.abc import Iterable
from pathlib import Path

from harness.base.files import path_matcher
from harness.base.git import Repository
from harness.base.runs import Finding
from harness.base.suite import Suite
from harness.running.checkout import Checkout
from harness.running.trace import Lines, Trace

DEPENDENCY_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "**/requirements/*.txt"),
    *("constraints*.txt", "environment*.y*ml", "Pipfile", "*.lock", "pylock*.toml"),
)


def runs_the_same(base: Checkout, head: Checkout) -> bool:
    commands = [[case.words for case in side.cases.values()] for side in (base, head)]
    settings = [(side.program, side.setup, side.suite.variables) for side in (base, head)]
    return commands[0] == commands[1] and settings[0] == settings[1]


def unreached(lines: Lines, traces: Iterable[Trace]) -> Lines:
    reached = {(name, line) for t in traces for name, found in t.reached.items() for line in found}
    left = {
        name: [s for s in spans if (name, s[0]) not in reached] for name, spans in lines.items()
    }
    return {name: spans for name, spans in left.items() if spans}


def untested_code(
    base: Checkout,
    head: Checkout,
    changed: list[str],
    lines: Lines,
    before: list[Trace],
    after: list[Trace],
) -> list[Finding]:
    ran = {name for trace in after for name in trace.code}
    loaded = _loaded(after) | (_loaded(before) - head.snapshot.files.keys())
    is_dependency, left = path_matcher(DEPENDENCY_FILES), unreached(lines, after)
    findings, never_loaded, dependencies = [], [], []
    for name in changed:
        if name in ran and name in left:
            findings.append(Finding("unreached_lines", file=name, spans=left[name]))
        elif name in ran or lines.get(name) == [] or head.is_ignored(name):
            continue
        elif is_dependency(name):
            dependencies += [] if head.suite.setup else [name]
        elif name in lines or name not in loaded:  # to read Python is not to run it
            never_loaded.append(name)
    findings += [Finding("never_loaded", files=never_loaded)] if never_loaded else []
    findings += [Finding("dependencies", files=dependencies)] if dependencies else []
    shared = _written_for(before, after) | _written_for(after, before)
    if shared and not runs_the_same(base, head):
        folders = sorted({str(Path(name).parent) for name in shared})
        findings.append(Finding("shared_files", folders=folders, example=min(shared)))
    return findings


def untested_suite(earlier: Suite, suite: Suite, base_uses_its_own: bool) -> list[Finding]:
    old, new, as_earlier = earlier.cases(), suite.cases(), suite.as_run_by(earlier).cases()
    changes = [
        key for key in ("variables", "setup") if getattr(earlier, key) != getattr(suite, key)
    ]
    if any(as_earlier[name].words != case.words for name, case in new.items()):
        changes.insert(0, "command")
    findings = [Finding("suite_changed", keys=changes)] if changes and not base_uses_its_own else []
    # A single command that only got a name, or another, keeps its cases.
    one_command = len(earlier.named_commands()) == 1
    env_ids = {case.env_id for case in new.values()}
    dropped = [
        n for n, c in old.items() if n not in new and not (one_command and c.env_id in env_ids)
    ]
    return findings + ([Finding("cases_dropped", cases=dropped)] if dropped else [])


def unverified_code(
    base: Checkout, head: Checkout, changed: list[str], traces: list[Trace]
) -> Finding | None:
    """Why it cannot be said that each side ran its own code, if there is such a reason."""
    is_python_changed = any(name.endswith(".py") and not head.is_ignored(name) for name in changed)
    if is_python_changed and any(trace.python_unseen for trace in traces):
        return Finding("python_unseen")
    origin = head.snapshot.origin
    for name in sorted({name for trace in traces for name in trace.code}):
        if Path(name).is_absolute() or name in head.snapshot.files or name in base.snapshot.files:
            continue
        for folder in Path(name).parents[:-1]:
            if (origin / folder / ".git").exists():
                # An ignored clone is a dependency, unless it is being edited.
                clone, file = Repository(origin / folder), str(origin / name)
                is_untracked = f"{folder}/" in head.snapshot.clones
                if is_untracked or clone.ask("status", "--porcelain", "--", file):
                    return Finding("nested_clone", folder=str(folder), is_untracked=is_untracked)
    return None


def _loaded(traces: list[Trace]) -> set[str]:
    return {name for trace in traces for name in trace.files.keys() - trace.only_named}


def _written_for(writers: list[Trace], readers: list[Trace]) -> set[str]:
    written = {name for trace in writers for name in trace.wrote}
    return {
        name for trace in readers for name in written if trace.wrote.get(name, name in trace.files)
    }

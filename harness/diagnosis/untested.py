"""Find the parts of a change that the runs of the base and the head did not exercise."""

import re
from collections.abc import Iterator
from pathlib import Path

from harness.base.findings import (
    CasesDropped,
    DependencyFilesUnused,
    FilesNeverLoaded,
    Finding,
    NestedRepository,
    NeverRanWithProbe,
    PythonNotObserved,
    RanWithoutProbe,
    SharedExtension,
    SidesSharedFiles,
    SuiteChanged,
    UnreachedLines,
)
from harness.base.git import Repository
from harness.base.suite import Suite, path_matcher
from harness.diagnosis.changes import Change
from harness.diagnosis.requirements import DEPENDENCY_FILES
from harness.probe.hooks import is_installed
from harness.store.trace import EXTENSION, Trace
from harness.workspace.checkout import Checkout

COMPILED_SOURCE = re.compile(r"\.([ch](c|pp|xx)?|cuh?|pyx|pxd|rs|f(90)?|go|zig)$")


def runs_the_same(base: Checkout, head: Checkout) -> bool:
    """Return whether two checkouts have the same code, commands, setup and variables."""
    return base.code_hash == head.code_hash and start_alike(base, head)


def start_alike(base: Checkout, head: Checkout) -> bool:
    """Return whether two checkouts have the same commands, setup, variables and Python."""
    old, new = (
        (
            [case.words for case in side.cases.values()],
            side.setup,
            side.suite.variables,
            side.suite.python,
        )
        for side in (base, head)
    )
    return old == new


def is_cosmetic(base: Checkout, head: Checkout, change: Change, traces: list[Trace]) -> bool:
    """Return whether the change affects only comments and formatting in the code that runs."""
    loaded = {name for trace in traces for name in trace.files}
    only_named = loaded - _loaded(traces)  # named in the code, but never seen to be read
    loaded -= {name for name in only_named if head.is_ignored(name)}
    is_seen = bool(traces) and all(t.is_complete and not t.python_unseen for t in traces)
    code = {name for name in change.files if name in loaded or not head.is_ignored(name)}
    if is_seen:  # a file of another kind may have been read by compiled code
        code = {name for name in code if name in loaded or not name.endswith(".py")}
    return start_alike(base, head) and code <= change.same_syntax


def findings_on_untested_code(
    base: Checkout,
    head: Checkout,
    change: Change,
    traces: tuple[list[Trace], list[Trace]],
    ended_early: bool,
) -> list[Finding]:
    """Return findings on changed code that the runs did not execute, or may have shared.

    `traces` has the base's traces, then the head's. `ended_early` means that a run failed or was
    stopped, in which case lines that it never reached prove nothing.
    """
    findings = _untested_code(base, head, change, *traces)
    if ended_early or _all_without_probe(traces[1]):
        findings = [
            finding
            for finding in findings
            if not isinstance(finding, FilesNeverLoaded | UnreachedLines)
        ]
    findings += _findings_on_missing_probe(change, traces)
    unverified = _unverified_code(base, head, change.files, traces[0] + traces[1])
    return [*findings, *filter(None, [unverified, _shared_extension(head, change, traces[1])])]


def _all_without_probe(traces: list[Trace]) -> bool:
    return bool(traces) and all(trace.without_probe for trace in traces)


def _findings_on_missing_probe(
    change: Change, traces: tuple[list[Trace], list[Trace]]
) -> Iterator[Finding]:
    """Yield findings on runs that crashed under the probe, and were repeated without it."""
    is_python_changed = any(name.endswith(".py") for name in change.files)
    for side, side_traces in zip(("base", "head"), traces, strict=True):
        if any(trace.without_probe for trace in side_traces):
            yield RanWithoutProbe(side)
        if is_python_changed and _all_without_probe(side_traces):
            yield NeverRanWithProbe(side)


def _untested_code(
    base: Checkout,
    head: Checkout,
    change: Change,
    before: list[Trace],
    after: list[Trace],
) -> list[Finding]:
    """Return findings on changed lines and files that no run executed or read."""
    executed = {name for trace in after for name in trace.code}
    loaded = _loaded(after) | (_loaded(before) - head.snapshot.files.keys())
    is_dependency, lines = path_matcher(DEPENDENCY_FILES), change.lines
    unreached, removed = change.unreached(after), change.unreached_removed(before)
    findings: list[Finding] = []
    never_loaded, dependencies = [], []
    for name in change.files:
        if name in executed and name in unreached:
            may_have_run = change.may_have_run_unseen(name, after)
            findings.append(UnreachedLines(name, unreached[name], False, may_have_run))
        elif name in executed and name in removed:
            may_have_run = change.may_have_run_unseen(name, before)
            findings.append(UnreachedLines(name, removed[name], True, may_have_run))
        elif name in executed or lines.get(name) == [] or head.is_ignored(name):
            continue
        elif is_dependency(name):
            dependencies += [name] if base.packages == head.packages and not head.setup else []
        elif name in lines or name not in loaded:  # Python that was only read has not run
            never_loaded.append(name)
    findings += [FilesNeverLoaded(files=never_loaded)] if never_loaded else []
    findings += [DependencyFilesUnused(files=dependencies)] if dependencies else []
    shared = _written_for(before, after) | _written_for(after, before)
    if shared and not runs_the_same(base, head):
        folders = sorted({str(Path(name).parent) for name in shared})
        findings.append(SidesSharedFiles(folders=folders, example=min(shared)))
    return findings


def findings_on_suite(base_suite: Suite, suite: Suite, base_uses_its_own: bool) -> list[Finding]:
    """Return findings on changes to the suite file that a check will not test."""
    old, new, as_base_runs_them = (
        base_suite.cases(),
        suite.cases(),
        suite.as_run_by(base_suite).cases(),
    )
    changes = ["variables"] if base_suite.variables != suite.variables else []
    if any(as_base_runs_them[name].words != case.words for name, case in new.items()):
        changes.insert(0, "command")
    if base_suite.setup != suite.setup:
        changes.append("setup")
    findings = [SuiteChanged(changes)] if changes and not base_uses_its_own else []
    # Naming or renaming a suite's only command changes the case names, but drops no case.
    one_command = len(base_suite.named_commands()) == 1
    env_ids = {case.env_id for case in new.values()}
    dropped = [
        n for n, c in old.items() if n not in new and not (one_command and c.env_id in env_ids)
    ]
    return findings + ([CasesDropped(cases=dropped)] if dropped else [])


def _unverified_code(
    base: Checkout, head: Checkout, changed: list[str], traces: list[Trace]
) -> Finding | None:
    """Return a finding if it cannot be verified that each side ran its own code."""
    is_python_changed = any(name.endswith(".py") for name in changed)  # even ignored files may run
    if is_python_changed and any(t.python_unseen and not t.without_probe for t in traces):
        return PythonNotObserved()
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
                    return NestedRepository(folder=str(folder), is_untracked=is_untracked)
    return None


def _shared_extension(head: Checkout, change: Change, traces: list[Trace]) -> Finding | None:
    """Return a finding if compiled sources changed, but both sides loaded the same build."""
    sources = [Path(name) for name in change.files if COMPILED_SOURCE.search(name)]
    has_code = not all(head.is_ignored(str(path)) for path in sources)
    for name in sorted(filter(EXTENSION.search, _loaded(traces))) if sources else ():
        if not has_code and (is_installed(name) or not head.is_ignored(name)):
            continue
        is_installed_copy = is_installed(name) and not head.setup and head.is_own_module(name)
        if (
            head.is_local_input(name) and not name.startswith(("/usr/", "/lib"))
        ) or is_installed_copy:
            return SharedExtension(name)
    return None


def _loaded(traces: list[Trace]) -> set[str]:
    return {name for trace in traces for name in trace.files.keys() - trace.only_named}


def _written_for(writers: list[Trace], readers: list[Trace]) -> set[str]:
    """Return the files that runs in `writers` wrote, and that runs in `readers` then read."""
    written = {name for trace in writers for name in trace.wrote}
    return {
        name for trace in readers for name in written if trace.wrote.get(name, name in trace.files)
    }

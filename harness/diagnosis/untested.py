"""What differs between the base and the head, but was not exercised by their runs."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from harness.base.findings import (
    BaseIsHead,
    CasesDropped,
    Changes,
    DependencyFilesUnused,
    FilesNeverLoaded,
    Finding,
    NestedRepository,
    NeverRanWithProbe,
    PythonNotObserved,
    RanWithoutProbe,
    RunsDidNotRepeat,
    RunsKeptAsSample,
    RunsOutsideSpread,
    RunsReused,
    SharedExtension,
    SidesSharedFiles,
    StaleBaseline,
    SuiteChanged,
    UnreachedLines,
    UntrackedInputsChanged,
)
from harness.base.git import Repository
from harness.base.suite import Suite, path_matcher
from harness.diagnosis.changes import Change
from harness.diagnosis.requirements import DEPENDENCY_FILES
from harness.planning.reuse import Candidate, Selection
from harness.probe.hooks import is_installed
from harness.store.trace import EXTENSION, Trace
from harness.workspace.checkout import Checkout

COMPILED_SOURCE = re.compile(r"\.([ch](c|pp|xx)?|cuh?|pyx|pxd|rs|f(90)?|go|zig)$")


def runs_the_same(base: Checkout, head: Checkout) -> bool:
    return base.code_hash == head.code_hash and start_alike(base, head)


def start_alike(base: Checkout, head: Checkout) -> bool:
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
    """Whether all that the runs loaded has the same syntax tree on both sides."""
    loaded = {name for trace in traces for name in trace.files}
    only_named = loaded - _loaded(traces)  # by a string in the code, but never seen to be read
    loaded -= {name for name in only_named if head.is_ignored(name)}
    is_seen = bool(traces) and all(t.is_complete and not t.python_unseen for t in traces)
    code = {name for name in change.files if name in loaded or not head.is_ignored(name)}
    if is_seen:  # a file of another kind may have been read by compiled code
        code = {name for name in code if name in loaded or not name.endswith(".py")}
    return start_alike(base, head) and code <= change.same_syntax


def what_was_not_run(
    base: Checkout,
    head: Checkout,
    change: Change,
    traces: tuple[list[Trace], list[Trace]],
    cut_short: bool,
) -> list[Finding]:
    """`cut_short`: a run failed, and left no record of how far it got."""
    found = _untested_code(base, head, change, *traces)
    if cut_short or _all_without_probe(traces[1]):
        found = [note for note in found if not isinstance(note, FilesNeverLoaded | UnreachedLines)]
    found += _notes_on_missing_probe(change, traces)
    unverified = _unverified_code(base, head, change.files, traces[0] + traces[1])
    return [*found, *filter(None, [unverified, _shared_extension(head, change, traces[1])])]


def _all_without_probe(traces: list[Trace]) -> bool:
    return bool(traces) and all(trace.without_probe for trace in traces)


def _notes_on_missing_probe(
    change: Change, traces: tuple[list[Trace], list[Trace]]
) -> Iterator[Finding]:
    """Yield notes about runs that crashed under the probe, and were repeated without it."""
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
    ran = {name for trace in after for name in trace.code}
    loaded = _loaded(after) | (_loaded(before) - head.snapshot.files.keys())
    is_dependency, lines = path_matcher(DEPENDENCY_FILES), change.lines
    left, removed = change.unreached(after), change.unreached_removed(before)
    noted: list[Finding] = []
    never_loaded, dependencies = [], []
    for name in change.files:
        if name in ran and name in left:
            may_have_run = change.may_have_run_unseen(name, after)
            noted.append(UnreachedLines(name, left[name], False, may_have_run))
        elif name in ran and name in removed:
            may_have_run = change.may_have_run_unseen(name, before)
            noted.append(UnreachedLines(name, removed[name], True, may_have_run))
        elif name in ran or lines.get(name) == [] or head.is_ignored(name):
            continue
        elif is_dependency(name):
            dependencies += [name] if base.packages == head.packages and not head.setup else []
        elif name in lines or name not in loaded:  # to read Python is not to run it
            never_loaded.append(name)
    noted += [FilesNeverLoaded(files=never_loaded)] if never_loaded else []
    noted += [DependencyFilesUnused(files=dependencies)] if dependencies else []
    shared = _written_for(before, after) | _written_for(after, before)
    if shared and not runs_the_same(base, head):
        folders = sorted({str(Path(name).parent) for name in shared})
        noted.append(SidesSharedFiles(folders=folders, example=min(shared)))
    return noted


def untested_suite(earlier: Suite, suite: Suite, base_uses_its_own: bool) -> list[Finding]:
    old, new, as_earlier = earlier.cases(), suite.cases(), suite.as_run_by(earlier).cases()
    changes = ["variables"] if earlier.variables != suite.variables else []
    if any(as_earlier[name].words != case.words for name, case in new.items()):
        changes.insert(0, "command")
    if earlier.setup != suite.setup:
        changes.append("setup")
    noted = [SuiteChanged(changes)] if changes and not base_uses_its_own else []
    # A single command that only got a name, or another, keeps its cases.
    one_command = len(earlier.named_commands()) == 1
    env_ids = {case.env_id for case in new.values()}
    dropped = [
        n for n, c in old.items() if n not in new and not (one_command and c.env_id in env_ids)
    ]
    return noted + ([CasesDropped(cases=dropped)] if dropped else [])


def _unverified_code(
    base: Checkout, head: Checkout, changed: list[str], traces: list[Trace]
) -> Finding | None:
    """Why it cannot be said that each side ran its own code, if there is such a reason."""
    is_python_changed = any(name.endswith(".py") for name in changed)  # even an ignored one may run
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
    """Its sources changed, and both sides loaded the one build that the working tree has."""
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
    written = {name for trace in writers for name in trace.wrote}
    return {
        name for trace in readers for name in written if trace.wrote.get(name, name in trace.files)
    }


def notes_on_reuse(label: str, side: Selection, used: Collection[str]) -> list[Finding]:
    """What became of the stored runs that were in doubt. `used` are ids."""
    carried: Counter[Changes] = Counter()
    refuted: Counter[Changes] = Counter()
    kept: Counter[Changes] = Counter()
    strayed: Counter[Changes] = Counter()
    for found in side.candidates:
        if found.repeats or found.may_be_kept:
            runs = sum(run.id in used for run in found.runs.values())
            (carried if found.repeats else kept)[found.changes] += runs
        elif _was_refuted_now(found, side):
            (strayed if found.within_spread is False else refuted)[found.changes] += len(found.runs)
    return [
        *(RunsKeptAsSample(label, runs, changes) for changes, runs in kept.items() if runs),
        *(RunsOutsideSpread(label, runs, changes) for changes, runs in strayed.items()),
        *(RunsReused(label, runs, changes) for changes, runs in carried.items() if runs),
        *(RunsDidNotRepeat(label, runs, changes) for changes, runs in refuted.items()),
    ]


def notes_on_changed_inputs(base: Selection, checkout: Checkout) -> list[Finding]:
    """Edited files outside the code, which may be why the stored runs no longer repeat."""
    edited: set[str] = set()
    seeds = 0
    for found in base.candidates:
        trace = Trace.named(found.runs[found.good_seeds[0]].fingerprint.trace, checkout.store)
        is_lost = found in base.stale_baselines() or _was_refuted_now(found, base)
        if trace and is_lost and not found.differs_only_by_rounding:
            names = {name for kind, name in found.changes if kind == "file"}
            edited |= (names & trace.files.keys()) - trace.wrote.keys()
            seeds = max(seeds, len(found.runs))
    files = sorted(filter(checkout.is_local_input, edited))
    rebuilt: list[Finding] = [SharedExtension(name) for name in files if EXTENSION.search(name)]
    return rebuilt or ([UntrackedInputsChanged(files, seeds)] if files else [])


def note_on_no_change(base: Selection) -> Finding:
    """The default base is the head itself. Its stored baseline may show what has changed."""
    for found in base.stale_baselines():
        commit = next(iter(found.runs.values())).spec.commit if found.is_of_other_code else None
        return StaleBaseline(found.changes, commit, len(found.runs))
    return BaseIsHead()


def _was_refuted_now(candidate: Candidate, side: Selection) -> bool:
    is_largest = candidate is side.largest_candidate(candidate.case)
    retried = (side.runs[candidate.case, seed] for seed in candidate.retried)
    return candidate.repeats is False and is_largest and all(map(side.is_new, retried))

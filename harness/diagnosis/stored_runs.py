"""Findings on the stored runs that were made under other conditions than today's."""

from collections import Counter
from collections.abc import Iterable

from harness.base.findings import (
    BaseIsHead,
    Changes,
    Finding,
    ReuseFinding,
    RunsDidNotRepeat,
    RunsKeptAsSample,
    RunsOutsideSpread,
    RunsReused,
    SharedExtension,
    StaleBaseline,
    UntrackedInputsChanged,
)
from harness.planning.reuse import Candidate, Selection
from harness.store.record import RunRecord
from harness.store.trace import EXTENSION, Trace
from harness.workspace.checkout import Checkout


def findings_on_reuse(label: str, side: Selection, used: Iterable[RunRecord]) -> list[Finding]:
    """Return how many stored runs with a fingerprint mismatch were used or left out, and why."""
    used_ids = {run.id for run in used}
    counts: dict[type[ReuseFinding], Counter[Changes]] = {
        kind: Counter()
        for kind in (RunsKeptAsSample, RunsOutsideSpread, RunsReused, RunsDidNotRepeat)
    }
    kind: type[ReuseFinding]
    for candidate in side.candidates:
        if candidate.repeats or candidate.may_be_kept:
            kind = RunsReused if candidate.repeats else RunsKeptAsSample
            counts[kind][candidate.changes] += sum(
                r.id in used_ids for r in candidate.runs.values()
            )
        elif _just_failed_to_repeat(candidate, side):
            kind = RunsOutsideSpread if candidate.within_spread is False else RunsDidNotRepeat
            counts[kind][candidate.changes] += len(candidate.runs)
    return [
        kind(label, runs, changes)
        for kind, runs_by_changes in counts.items()
        for changes, runs in runs_by_changes.items()
        if runs
    ]


def findings_on_changed_inputs(base: Selection, checkout: Checkout) -> list[Finding]:
    """Return findings on edited files outside git that may explain why runs no longer repeat."""
    edited: set[str] = set()
    seeds = 0
    for candidate in base.candidates:
        run = candidate.runs[candidate.good_seeds[0]]
        trace = Trace.named(run.fingerprint.trace, checkout.store)
        is_stale = candidate in base.stale_baselines() or _just_failed_to_repeat(candidate, base)
        if trace and is_stale and not candidate.differs_only_by_rounding:
            names = {name for kind, name in candidate.changes if kind == "file"}
            edited |= (names & trace.files.keys()) - trace.wrote.keys()
            seeds = max(seeds, len(candidate.runs))
    files = sorted(filter(checkout.is_local_input, edited))
    rebuilt: list[Finding] = [SharedExtension(name) for name in files if EXTENSION.search(name)]
    return rebuilt or ([UntrackedInputsChanged(files, seeds)] if files else [])


def finding_on_no_change(base: Selection) -> Finding:
    """Return the blocker for a check whose default base turns out to be the head itself.

    If the stored baseline no longer repeats, the finding says what has changed since it was made.
    """
    for candidate in base.stale_baselines():
        run = next(iter(candidate.runs.values()))
        commit = run.spec.commit if candidate.is_of_other_code else None
        return StaleBaseline(candidate.changes, commit, len(candidate.runs))
    return BaseIsHead()


def _just_failed_to_repeat(candidate: Candidate, side: Selection) -> bool:
    """Return whether this command reran seeds of a case's main candidate, and they differed."""
    is_largest = candidate is side.largest_candidate(candidate.case)
    reruns = (side.runs[candidate.case, seed] for seed in candidate.rerun_by_seed)
    return candidate.repeats is False and is_largest and all(map(side.is_new, reruns))

"""`decide` is the only place that gives a comparison its verdict. See docs/statistics.md."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.base.findings import Finding
from harness.base.text import counted
from harness.base.verdicts import ALARMS, PASSES, Verdict
from harness.judging.blockers import first_blocker
from harness.judging.computation import Computation
from harness.judging.statistics import Statistics


@dataclass(frozen=True)
class Decision:
    """A verdict, and what it rests on."""

    verdict: Verdict
    by_lockstep: bool = False  # lockstep decided, so the statistics do not matter
    blocker: Finding | None = None  # the finding that turned a pass into `inconclusive`
    why_not_settled: str | None = None  # why agreement in lockstep was not enough for a pass


def decide(
    statistics: Statistics | None,
    computation: Computation | None = None,
    findings: Sequence[Finding] = (),
    strict: bool = False,
) -> Decision:
    """Return the verdict on a change. This is a pure function.

    Args:
        statistics: What the scores of ordinary runs show. None for `check --expect same`.
        computation: What lockstep shows. None if it was not run, as in `compare`.
        findings: What else is known, such as the parts of the change that were not tested.
        strict: Whether an untested part of the change blocks a pass.
    """
    why_not_settled = None
    if statistics is None:
        assert computation, "a verdict needs statistics or lockstep"
        verdict, by_lockstep = _verdict_of_lockstep(computation), True
    else:
        verdict, by_lockstep = _verdict_of_statistics(statistics), False
        if computation and computation.is_same and computation.slots:
            can_settle = lockstep_can_settle(statistics, findings, strict)
            why_not_settled = _why_not_settled(computation, statistics, can_settle)
            if not why_not_settled:
                # Lockstep only runs when the ordinary runs differ, so this is never `identical`.
                verdict, by_lockstep = "pass", True

    # A blocker only takes a pass away. It never hides a regression or a broken run.
    blocker = first_blocker(findings, strict) if verdict in PASSES else None
    return Decision("inconclusive" if blocker else verdict, by_lockstep, blocker, why_not_settled)


def lockstep_can_settle(statistics: Statistics, findings: Sequence[Finding], strict: bool) -> bool:
    """Return whether agreement in lockstep could replace the verdict of these statistics.

    It cannot if the statistics have already decided, or if a timing is judged: two versions can
    compute the same values at different speeds.
    """
    verdict = decide(statistics, None, findings, strict).verdict
    return verdict in ("inconclusive", "identical") and not statistics.judges_timing


def verdict_of_search(confirmation: Verdict, suspects: int) -> Verdict:
    """Return the verdict of `bisect`, which blames a commit only if a last check confirms it."""
    return confirmation if confirmation in ALARMS and suspects == 1 else "inconclusive"


def _verdict_of_statistics(statistics: Statistics) -> Verdict:
    if statistics.has_broken_case:
        return "broken"
    if statistics.shows_regression:
        return "regression"
    if statistics.is_identical:
        return "identical"
    if not statistics.rules_out_drop:
        return "inconclusive"
    return "improvement" if statistics.shows_improvement else "pass"


def _verdict_of_lockstep(computation: Computation) -> Verdict:
    if computation.is_broken:
        return "broken"
    if computation.status == "changed":
        return "changed"
    if not computation.is_same:
        return "inconclusive"
    return "identical" if computation.gives_identical_runs else "pass"


def _why_not_settled(
    computation: Computation, statistics: Statistics, can_settle: bool
) -> str | None:
    """Return why versions that agreed in lockstep still need the statistics, or None."""
    if not can_settle:
        extent = "the first" if computation.is_partial else "all"
        return (
            f"lockstep compared {extent} {counted(computation.updates, 'update')} of only "
            f"{counted(len(computation.slots), 'run')}, in which the sides agree"
        )
    if computation.gives_identical_runs and not statistics.is_identical:
        return "lockstep saw no difference at all, and so not what makes the ordinary runs differ"
    if statistics.estimates_large_drop and (computation.spikes or computation.flipped_actions):
        return (
            "lockstep attributed a gradient spike or a flipped action to rounding, but the "
            "ordinary runs show a drop beyond the margin"
        )
    return None

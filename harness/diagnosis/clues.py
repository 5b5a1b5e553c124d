"""Where to look once there is a verdict. None of it can change the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from harness.base.errors import UserError
from harness.base.runs import Curve, Run, Side
from harness.diagnosis.first_difference import FirstDifference, find_first_difference
from harness.diagnosis.moved import MetricTest, Move, examine_metrics, find_moves
from harness.judging.evidence import SideRuns
from harness.judging.result import CaseJudgement, Judgement
from harness.judging.scores import FINAL

MAX_SEEDS = 40  # of a side; every series of every one of a case's runs is in memory at once

Logs = dict[int, Mapping[str, Curve]]  # all series, by seed


@dataclass(frozen=True)
class Suspect:
    """A run that deserves a look."""

    side: Literal["before", "after"]
    run: Run
    failure: str | None = None


@dataclass(frozen=True)
class Clues:
    moved: list[Move]
    metrics_tested: int
    first_difference: FirstDifference | None
    failures: list[Suspect]
    worst_run: Suspect | None


def find_clues(judgement: Judgement) -> Clues:
    """Reads every series of every scored run, so it is for the last round only."""
    main_rows: dict[str, CaseJudgement] = {}
    for row in judgement.envs:
        main_rows.setdefault(row.case, row)

    tests: list[MetricTest] = []
    first_difference = None
    for case, row in main_rows.items():
        before = _read(judgement.sides[0], case, row.before)
        after = _read(judgement.sides[1], case, row.after)
        first_difference = first_difference or _first_difference(case, before, after)
        if row.verdict == "identical":  # a stored baseline's further seeds would only add noise
            before = {seed: logs for seed, logs in before.items() if seed in after}
        judged = {m.key for side in judgement.sides for m in side.metrics.get(case, ())}
        tests += examine_metrics(case, [*before.values()], [*after.values()], judged)

    failures = _failures(judgement)
    return Clues(
        moved=find_moves(tests, judgement.rule.tail),
        metrics_tested=len({test.metric for test in tests}),
        first_difference=first_difference,
        failures=failures,
        worst_run=failures[0] if failures else _lowest_run(judgement),
    )


def _read(side: Side, case: str, scored: SideRuns) -> Logs:
    def with_all_series(run: Run) -> Run:
        try:
            return replace(run, curves={**run.series(None), **run.curves})
        except (UserError, OSError):  # advice must not cost the reader the verdict
            return run

    seeds = sorted(scored.good)[:MAX_SEEDS]
    runs = [run for run in side.runs if run.case == case and run.seed in seeds]
    return {run.seed: run.curves for run in side.each_run(with_all_series, runs)}


def _first_difference(case: str, before: Logs, after: Logs) -> FirstDifference | None:
    if not (shared := before.keys() & after.keys()):
        return None
    seed = min(shared)
    other_seed = next((logs for other, logs in before.items() if other != seed), {})
    return find_first_difference(case, seed, before[seed], after[seed], other_seed)


def _runs(side: Side) -> dict[tuple[str, int], Run]:
    return {(run.case, run.seed): run for run in side.runs}


def _failures(judgement: Judgement) -> list[Suspect]:
    """The after side's first."""
    before, after = map(_runs, judgement.sides)
    found: dict[tuple[str, str, int], Suspect] = {}
    for row in judgement.envs:
        for seed, reason in row.after.failed.items():
            found["after", row.case, seed] = Suspect("after", after[row.case, seed], reason)
        for seed, reason in row.before.failed.items():
            found["before", row.case, seed] = Suspect("before", before[row.case, seed], reason)
    return sorted(found.values(), key=lambda suspect: suspect.side != "after")


def _lowest_run(judgement: Judgement) -> Suspect | None:
    """The after side's worst seed, on the worst case."""
    row = judgement.envs[0]
    if not len(finals := row.after.scores[:, FINAL]):
        return None
    seed = list(row.after.good)[(row.sign * finals).argmin()]
    return Suspect("after", _runs(judgement.sides[1])[row.case, seed])

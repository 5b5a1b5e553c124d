"""Any number of sides, summarized without a verdict. The aggregates are rliable's.

Agarwal et al. 2021. Every task weighs the same, however many seeds it has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.findings import (
    CasesNotAggregated,
    FewSeedsForBootstrap,
    Finding,
    RunsNotDrawn,
    ScoredAtShortestRun,
)
from harness.base.metrics import Metric
from harness.base.runs import Curve, Side
from harness.base.text import listing
from harness.judging.evidence import FULL_LENGTH, median_end, sort_runs
from harness.judging.scores import (
    at_same_steps,
    bin_centres,
    binned,
    final_score,
    reach,
    shared_steps,
)
from harness.judging.sides import MAX_CASES, row_name

RESAMPLES = 5_000
CONFIDENCE = 0.95
FEWEST_FOR_BOOTSTRAP = 10  # n seeds give only (n - 1) / n of the true variance
THRESHOLDS = 101


ByTask = Sequence[np.ndarray]


class Bootstrapped(NamedTuple):
    """Numbers, or arrays of one shape."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def resampled_weights(scores: ByTask, rng: np.random.Generator) -> list[np.ndarray]:
    """The stratified bootstrap: seeds are drawn again within each task.

    For each task, [1 + RESAMPLES, seeds] shares that sum to 1. Row 0 is the sample itself.
    """
    weights = []
    for task in scores:
        even = np.full(len(task), 1 / len(task))
        weights.append(np.vstack([even, rng.multinomial(len(task), even, RESAMPLES) / len(task)]))
    return weights


def interquartile_mean(scores: ByTask, weights: Sequence[np.ndarray]) -> Bootstrapped:
    """The mean of the middle half of all runs."""
    values = np.concatenate(scores)
    order = values.argsort()
    cut = (len(values) // 4) / len(values)  # whole runs, as scipy's trim_mean cuts
    ends = (np.hstack(weights)[:, order] / len(scores)).cumsum(1).clip(cut, 1 - cut)
    return _summarize(np.diff(ends, prepend=cut) @ values[order] / (1 - 2 * cut))


def performance_profile(
    scores: ByTask, weights: Sequence[np.ndarray], thresholds: np.ndarray
) -> Bootstrapped:
    """The share of runs that score above each threshold."""
    is_above = np.concatenate(scores)[:, None] > thresholds
    return _summarize(np.hstack(weights) @ is_above / len(scores))


def probability_of_improvement(
    scores: ByTask,
    weights: Sequence[np.ndarray],
    other_scores: ByTask,
    other_weights: Sequence[np.ndarray],
) -> Bootstrapped:
    """That a run beats one of the other's, on a task drawn at random. A tie counts half."""
    by_task = []
    for x, w, y, v in zip(scores, weights, other_scores, other_weights, strict=True):
        wins = (np.sign(x[:, None] - y) + 1) / 2
        by_task.append((w @ wins * v).sum(1))
    return _summarize(np.mean(by_task, axis=0))


def _summarize(values: np.ndarray) -> Bootstrapped:
    low, high = np.quantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
    return Bootstrapped(values[0], low, high)


class SideCurves(NamedTuple):
    seeds: list[int]
    steps: np.ndarray  # [BINS], over the steps that this side's runs cover
    curves: np.ndarray  # [seeds, BINS]
    finals: np.ndarray  # [seeds], over the steps that all sides cover; empty if there are none


@dataclass(frozen=True)
class CaseOverview:
    """One case in one metric."""

    name: str
    case: str
    metric: Metric
    is_main: bool
    span: tuple[float, float] | None
    sides: dict[str, SideCurves]  # of those that have good runs

    @property
    def score_range(self) -> tuple[float, float]:
        """As given, or else from the lowest point of any run's curve to the highest."""
        scores = np.concatenate([np.r_[s.curves.flat, s.finals] for s in self.sides.values()])
        return self.metric.score_range or (float(scores.min()), float(scores.max()))

    def normalized(self, label: str) -> np.ndarray:
        """0 is the worst end of the range, and 1 the best. If all runs tie, each is 0.5."""
        (low, high), finals = self.score_range, self.sides[label].finals
        shares = (finals - low) / (high - low) if high > low else np.full(len(finals), 0.5)
        return shares if self.metric.goal == "max" else 1 - shares


@dataclass(frozen=True)
class Aggregates:
    cases: list[CaseOverview]  # those that every side has, in their main metric
    interquartile_means: dict[str, Bootstrapped]
    improvements: dict[tuple[str, str], Bootstrapped]  # that the first beats the second
    thresholds: np.ndarray
    profiles: dict[str, Bootstrapped]


@dataclass(frozen=True)
class Overview:
    sides: Sequence[Side]
    cases: list[CaseOverview]
    aggregates: Aggregates | None
    is_wall_time: bool  # the curves' steps are seconds
    findings: list[Finding]


def survey(sides: Sequence[Side], is_wall_time: bool) -> Overview:
    """The sides have distinct labels, and `metrics` that pair up by position."""
    metrics = {case: found for side in reversed(sides) for case, found in side.metrics.items()}
    if len(metrics) > MAX_CASES:
        raise UserError(
            f"There are {len(metrics):,} environments ({listing(metrics, 3)}), and a plot holds "
            f"{MAX_CASES}. Check that the env id is the same for every seed."
        )
    cases, noted = [], [note for side in sides for note in side.findings]
    for case, found in sorted(metrics.items()):
        for position, metric in enumerate(found):
            name = row_name(case, metric, len(found))
            runs: dict[str, dict[int, Curve]] = {}
            for side in sides:
                good, left_out = _usable_curves(side, case, position, is_wall_time)
                runs |= {side.label: good} if good else {}
                if left_out:
                    noted.append(RunsNotDrawn(side=side.label, case=name, runs=left_out))
            if runs:
                cases.append(_case_overview(name, case, metric, position == 0, runs))
    if not cases:
        reasons = [
            f"Left out of {finding.side} on {finding.case}: {listing(finding.runs, 3)}."
            for finding in noted
            if isinstance(finding, RunsNotDrawn)
        ]
        raise UserError(" ".join(["No run has a curve to draw.", *reasons[:2], "Check the sides."]))

    shared = [c for c in cases if c.is_main and c.span and len(c.sides) == len(sides)]
    aggregates = _aggregate(shared, [side.label for side in sides]) if shared else None
    return Overview(sides, cases, aggregates, is_wall_time, noted + _notes(cases, shared))


def _usable_curves(
    side: Side, case: str, position: int, is_wall_time: bool
) -> tuple[dict[int, Curve], list[str]]:
    """By seed, and why the other runs are left out."""
    if position >= len(side.metrics.get(case, ())):
        return {}, []
    runs = sort_runs(side.by_case()[case], side.metrics[case][position].key)
    reasons = runs.failed | dict.fromkeys(runs.unfinished, "has not finished")
    reasons |= dict.fromkeys(runs.copies, "repeats another seed's curve")
    if runs.good and not is_wall_time:  # one short run would cut all the curves to its length
        expected = FULL_LENGTH * median_end(runs.good.values())
        reasons |= {seed: "stopped early" for seed, c in runs.good.items() if reach(c) < expected}
    good = {seed: curve for seed, curve in runs.good.items() if seed not in reasons}
    return good, [f"seed {seed} {reason}" for seed, reason in sorted(reasons.items())]


def _case_overview(
    name: str, case: str, metric: Metric, is_main: bool, runs: Mapping[str, dict[int, Curve]]
) -> CaseOverview:
    every = [curve for good in runs.values() for curve in good.values()]
    span = shared_steps(every)
    finals = (final_score(curve, *span) for curve in at_same_steps(every, *span)) if span else None
    sides = {}
    for label, good in runs.items():
        curves = list(good.values())
        start, end = shared_steps(curves) or (min(c.steps[0] for c in curves), median_end(curves))
        sides[label] = SideCurves(
            seeds=list(good),
            steps=bin_centres(start, end),
            curves=np.array([binned(curve, start, end) for curve in curves]),
            finals=np.array([next(finals) for _ in curves] if finals else []),
        )
    return CaseOverview(name, case, metric, is_main, span, sides)


def _aggregate(cases: list[CaseOverview], labels: list[str]) -> Aggregates:
    rng = np.random.default_rng(0)  # the same runs always give the same intervals
    scores = {label: [case.normalized(label) for case in cases] for label in labels}
    samples = {label: (found, resampled_weights(found, rng)) for label, found in scores.items()}
    everything = np.concatenate([task for found in scores.values() for task in found])
    thresholds = np.linspace(min(everything.min(), 0), max(everything.max(), 1), THRESHOLDS)
    return Aggregates(
        cases,
        interquartile_means={label: interquartile_mean(*samples[label]) for label in labels},
        improvements={
            (later, earlier): probability_of_improvement(*samples[later], *samples[earlier])
            for earlier, later in combinations(labels, 2)
        },
        thresholds=thresholds,
        profiles={label: performance_profile(*samples[label], thresholds) for label in labels},
    )


def _notes(cases: list[CaseOverview], shared: list[CaseOverview]) -> list[Finding]:
    noted: list[Finding] = []
    seeds = [len(side.seeds) for case in shared for side in case.sides.values()]
    if seeds and min(seeds) < FEWEST_FOR_BOOTSTRAP:
        noted.append(FewSeedsForBootstrap(seeds=min(seeds), enough=FEWEST_FOR_BOOTSTRAP))
    names = {case.name for case in shared}
    if apart := [case.name for case in cases if case.is_main and case.name not in names]:
        noted.append(CasesNotAggregated(cases=apart))
    if cut := [case.name for case in cases if _is_cut_short(case)]:
        noted.append(ScoredAtShortestRun(cases=cut))
    return noted


def _is_cut_short(case: CaseOverview) -> bool:
    longest = max(side.steps[-1] for side in case.sides.values())
    return bool(case.span and case.span[1] < FULL_LENGTH * longest)

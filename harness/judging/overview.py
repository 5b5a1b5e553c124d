"""Summarize any number of sides for `plot`, without a verdict.

The aggregates are those of rliable (Agarwal et al. 2021). Every task has the same weight, however
many seeds it has.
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
    """An estimate with its bootstrap interval. All three are scalars, or arrays of one shape."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def resampled_weights(scores: ByTask, rng: np.random.Generator) -> list[np.ndarray]:
    """Draw a stratified bootstrap, which resamples the seeds within each task.

    Returns for each task an array [1 + RESAMPLES, seeds] of weights that sum to 1. Row 0 is the
    original sample.
    """
    weights = []
    for task in scores:
        even = np.full(len(task), 1 / len(task))
        weights.append(np.vstack([even, rng.multinomial(len(task), even, RESAMPLES) / len(task)]))
    return weights


def interquartile_mean(scores: ByTask, weights: Sequence[np.ndarray]) -> Bootstrapped:
    """Return the mean score of the middle half of all runs."""
    values = np.concatenate(scores)
    order = values.argsort()
    cut = (len(values) // 4) / len(values)  # whole runs, as scipy's trim_mean cuts
    ends = (np.hstack(weights)[:, order] / len(scores)).cumsum(1).clip(cut, 1 - cut)
    return _summarize(np.diff(ends, prepend=cut) @ values[order] / (1 - 2 * cut))


def performance_profile(
    scores: ByTask, weights: Sequence[np.ndarray], thresholds: np.ndarray
) -> Bootstrapped:
    """Return the fraction of runs that score above each threshold."""
    is_above = np.concatenate(scores)[:, None] > thresholds
    return _summarize(np.hstack(weights) @ is_above / len(scores))


def probability_of_improvement(
    scores: ByTask,
    weights: Sequence[np.ndarray],
    other_scores: ByTask,
    other_weights: Sequence[np.ndarray],
) -> Bootstrapped:
    """Return the probability that a run beats a run of the other side, on a random task.

    A tie counts as half.
    """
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
    """Every side's curves and final scores for one case in one metric."""

    name: str
    case: str
    metric: Metric
    is_main: bool
    span: tuple[float, float] | None
    sides: dict[str, SideCurves]  # by label, for the sides that have usable runs

    @property
    def score_range(self) -> tuple[float, float]:
        """The metric's score range if it has one, or else the range of all runs' curves."""
        scores = np.concatenate([np.r_[s.curves.flat, s.finals] for s in self.sides.values()])
        return self.metric.score_range or (float(scores.min()), float(scores.max()))

    def normalized(self, label: str) -> np.ndarray:
        """Return a side's final scores, scaled so that 0 is worst and 1 is best. Ties give 0.5."""
        (low, high), finals = self.score_range, self.sides[label].finals
        shares = (finals - low) / (high - low) if high > low else np.full(len(finals), 0.5)
        return shares if self.metric.goal == "max" else 1 - shares


@dataclass(frozen=True)
class Aggregates:
    cases: list[CaseOverview]  # those that every side has, in their main metric
    interquartile_means: dict[str, Bootstrapped]
    improvements: dict[tuple[str, str], Bootstrapped]  # the chance that the first side wins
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
    """Score and aggregate sides with distinct labels, whose metrics are paired by position."""
    metrics = {
        case: case_metrics
        for side in reversed(sides)
        for case, case_metrics in side.metrics.items()
    }
    if len(metrics) > MAX_CASES:
        raise UserError(
            f"There are {len(metrics):,} environments ({listing(metrics, 3)}), and a plot holds "
            f"{MAX_CASES}. Check that the env id is the same for every seed."
        )
    cases, findings = [], [finding for side in sides for finding in side.findings]
    for case, case_metrics in sorted(metrics.items()):
        for position, metric in enumerate(case_metrics):
            name = row_name(case, metric, len(case_metrics))
            runs: dict[str, dict[int, Curve]] = {}
            for side in sides:
                good, left_out = _usable_curves(side, case, position, is_wall_time)
                runs |= {side.label: good} if good else {}
                if left_out:
                    findings.append(RunsNotDrawn(side=side.label, case=name, runs=left_out))
            if runs:
                cases.append(_case_overview(name, case, metric, position == 0, runs))
    if not cases:
        reasons = [
            f"Left out of {finding.side} on {finding.case}: {listing(finding.runs, 3)}."
            for finding in findings
            if isinstance(finding, RunsNotDrawn)
        ]
        raise UserError(" ".join(["No run has a curve to draw.", *reasons[:2], "Check the sides."]))

    shared = [c for c in cases if c.is_main and c.span and len(c.sides) == len(sides)]
    aggregates = _aggregate(shared, [side.label for side in sides]) if shared else None
    return Overview(sides, cases, aggregates, is_wall_time, findings + _findings(cases, shared))


def _usable_curves(
    side: Side, case: str, position: int, is_wall_time: bool
) -> tuple[dict[int, Curve], list[str]]:
    """Return a side's usable curves by seed, and the reason why each other run is left out."""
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
    samples = {
        label: (by_task, resampled_weights(by_task, rng)) for label, by_task in scores.items()
    }
    everything = np.concatenate([task for by_task in scores.values() for task in by_task])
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


def _findings(cases: list[CaseOverview], shared: list[CaseOverview]) -> list[Finding]:
    findings: list[Finding] = []
    seeds = [len(side.seeds) for case in shared for side in case.sides.values()]
    if seeds and min(seeds) < FEWEST_FOR_BOOTSTRAP:
        findings.append(FewSeedsForBootstrap(seeds=min(seeds), enough=FEWEST_FOR_BOOTSTRAP))
    names = {case.name for case in shared}
    if apart := [case.name for case in cases if case.is_main and case.name not in names]:
        findings.append(CasesNotAggregated(cases=apart))
    if cut := [case.name for case in cases if _is_cut_short(case)]:
        findings.append(ScoredAtShortestRun(cases=cut))
    return findings


def _is_cut_short(case: CaseOverview) -> bool:
    longest = max(side.steps[-1] for side in case.sides.values())
    return bool(case.span and case.span[1] < FULL_LENGTH * longest)

"""Analyze the seed noise of a baseline, to estimate the cost of checks and recommend settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.base.findings import (
    BaselineDoesNotRepeat,
    BaselineFailed,
    BaselineIsBimodal,
    BaselineIsSmall,
    BaselineLearnedNothing,
    Finding,
    PassOutOfReach,
    SeedIgnored,
)
from harness.base.keys import ScoreRange
from harness.base.metrics import Metric, ranged_metric
from harness.base.runs import Run, Side
from harness.base.suite import Gate, Policy
from harness.judging.cost import DEFAULT_MAX_SEEDS, cases_to_watch, seeds_to_catch, seeds_to_pass
from harness.judging.evidence import CaseEvidence, SideRuns, gather_evidence
from harness.judging.inference import MeanDifference
from harness.judging.rounds import SEEDS_AT_EACH_LOOK, policy_for_rounds
from harness.judging.scores import FINAL, MAIN, Scores, start_and_end
from harness.judging.sides import row_name
from harness.judging.statistics import FEWEST_HEAD_SEEDS

REFERENCE_DROP = 0.2
ENOUGH_BASELINE = 20
SEPARATION = 6  # standard deviations between two peaks; uniform scores give 3.5, normal ones 2.7
SMALLEST_GAP = 0.2  # between two peaks, as a fraction of the larger mean
FEWEST_SEEDS = 6


class Peaks(NamedTuple):
    """The mean scores of two separate groups of seeds, and the size of the lower group."""

    low: float
    high: float
    low_seeds: int


@dataclass(frozen=True)
class Cost:
    """The number of runs of the head that a verdict takes, and their total time in minutes."""

    runs: int
    minutes: float | None
    most_seeds: int  # the largest number of seeds on any one case


@dataclass(frozen=True)
class CaseNoise:
    """The noise analysis of one row. A field is None if too few seeds finished to estimate it."""

    name: str
    case: str
    runs: SideRuns
    repeats: bool | None
    learned: bool | None = None
    spreads: tuple[float, ...] = ()  # the relative standard deviation of each measure
    peaks: Peaks | None = None
    score_range: ScoreRange | None = None  # recommended
    to_pass: Cost | None = None  # this and `to_catch` are for the case on its own
    to_catch: Cost | None = None


@dataclass(frozen=True)
class NoiseAnalysis:
    """The noise of every row of a suite, the recommended settings, and the cost of a pass."""

    label: str
    cases: Sequence[CaseNoise]
    policy: Policy
    drop: float  # the relative drop that `to_catch` refers to
    gate: Gate  # `gate` and `watch` are the recommended values
    watch: Sequence[str]
    is_followed: bool  # the suite already has all of the recommended settings
    to_pass_now: Cost | None  # for the whole suite, with its present settings
    to_pass: Cost | None  # with the recommended settings
    findings: Sequence[Finding]

    @property
    def score_ranges(self) -> dict[str, ScoreRange]:
        return {case.case: case.score_range for case in self.cases if case.score_range}


class _Row(NamedTuple):
    analysis: CaseNoise
    scores: Scores  # the baseline on both sides, with the recommended score range
    present_range: float | None


def analyze_noise(side: Side, repeats: Mapping[str, bool], policy: Policy) -> NoiseAnalysis:
    """Analyze a baseline's runs. `repeats` says by case whether a seed repeated exactly."""
    policy = policy_for_rounds(policy, DEFAULT_MAX_SEEDS)
    by_case = side.by_case()
    seconds = {case: _mean_seconds(runs) for case, runs in by_case.items()}
    rows = [
        _analyze_row(side, case, runs, metric, repeats.get(case))
        for case, runs in by_case.items()
        for position, metric in enumerate(side.metrics[case])
        if not (position and metric.timing)  # a check times its own fresh runs
    ]
    usable = {row.analysis.name: row for row in rows if row.scores.testable}
    now = {
        name: replace(
            row.scores, score_range=row.present_range, watched=row.analysis.case in policy.watch
        )
        for name, row in usable.items()
    }
    ranged = {name: row.scores for name, row in usable.items()}
    watch = cases_to_watch(ranged, policy)
    advised = {
        name: replace(scores, watched=scores.case in watch) for name, scores in ranged.items()
    }

    gates: tuple[Gate, ...] = ("each", "suite")  # "each" is stricter, so it wins a tie
    costs = {gate: _cost_of_pass(advised, replace(policy, gate=gate), seconds) for gate in gates}
    gate = min(gates, key=lambda gate: costs[gate].runs)
    cases = [_with_costs(row, len(usable), policy, seconds) for row in rows]
    has_gate = gate == policy.gate or costs["each"] == costs["suite"]
    has_ranges = not any(case.score_range for case in cases)
    can_pass_now = any(not scores.watched for scores in now.values())
    return NoiseAnalysis(
        label=side.label,
        cases=cases,
        policy=policy,
        drop=REFERENCE_DROP,
        gate=policy.gate if has_gate else gate,
        watch=watch,
        is_followed=has_gate and has_ranges and set(watch) == set(policy.watch),
        to_pass_now=_cost_of_pass(now, policy, seconds) if can_pass_now else None,
        to_pass=costs[gate] if usable else None,
        findings=[*side.findings, *_findings(cases, costs[gate])],
    )


def _analyze_row(
    side: Side, case: str, runs: list[Run], metric: Metric, repeats: bool | None
) -> _Row:
    metrics, keys = side.metrics[case], (metric.key, metric.key)
    evidence = gather_evidence(runs, runs, keys, metric.with_(timing=False), in_rounds=False)
    takes_range = metric == ranged_metric(metrics)
    analysis = CaseNoise(row_name(case, metric, len(metrics)), case, evidence.before, repeats)
    if len(evidence.before.scores) > 1:
        learned = _learned(evidence)
        needs_range = takes_range and not metric.score_range and _needs_range(evidence, learned)
        analysis = replace(
            analysis,
            learned=learned,
            peaks=two_peaks(evidence.before.scores[:, FINAL]),
            score_range=_range_seen(evidence.before.curves) if needs_range else None,
        )
    oriented = metric.sign * evidence.before.scores
    scores = Scores(
        oriented,
        oriented,
        score_range=metric.with_(score_range=analysis.score_range).range_width,
        margin=metric.margin,
        group=MAIN if metric is metrics[0] else metric.key,
        near_zero=evidence.near_zero and not analysis.score_range,
        case=case,
    )
    return _Row(analysis, scores, metric.range_width)


def _learned(evidence: CaseEvidence) -> bool | None:
    """Return whether runs end significantly better than they start, or None without curves."""
    if not evidence.span or evidence.span[0] == evidence.span[1] or evidence.metric.timing:
        return None
    starts, ends = evidence.metric.sign * start_and_end(evidence.before.curves)
    return not evidence.learned_nothing and MeanDifference.between(ends, starts).p_drop() < 0.05


def _needs_range(evidence: CaseEvidence, learned: bool | None) -> bool:
    """Return whether percentages of the base's score would mislead.

    Near zero, any drop is a huge percentage. Far from zero, even losing everything that was learned
    is a small one.
    """
    start, end = start_and_end(evidence.before.curves).mean(1)
    return evidence.near_zero or bool(
        learned and abs(end - start) < evidence.metric.margin * abs(end)
    )


def _range_seen(curves: np.ndarray) -> ScoreRange | None:
    """Return the range of all seeds' starting and final levels, rounded outward to two digits."""
    seen = start_and_end(curves)
    if not np.ptp(seen):
        return None
    digits = 1 - math.floor(math.log10(np.ptp(seen)))
    low, high = math.floor(seen.min() * 10**digits), math.ceil(seen.max() * 10**digits)
    return round(low / 10**digits, digits), round(high / 10**digits, digits)


def _mean_seconds(runs: list[Run]) -> float | None:
    seconds = [run.seconds for run in runs if run.seconds and not run.failure]
    return float(np.mean(seconds)) if seconds else None


def _with_costs(
    row: _Row, rows: int, policy: Policy, seconds: Mapping[str, float | None]
) -> CaseNoise:
    analysis, scores = row.analysis, row.scores
    if not scores.testable or not scores.scales.all():
        return analysis
    to_pass = seeds_to_pass({analysis.name: scores}, replace(policy, gate="each"))[analysis.name]
    to_catch = seeds_to_catch(scores, REFERENCE_DROP, rows, policy)
    fewest = FEWEST_HEAD_SEEDS if rows == 1 else SEEDS_AT_EACH_LOOK[0]
    return replace(
        analysis,
        spreads=tuple(scores.spreads),
        to_pass=_cost({analysis.case: max(to_pass, fewest)}, seconds),
        to_catch=_cost({analysis.case: max(to_catch, SEEDS_AT_EACH_LOOK[0])}, seconds),
    )


def _cost_of_pass(
    evidence: Mapping[str, Scores], policy: Policy, seconds: Mapping[str, float | None]
) -> Cost:
    seeds = {scores.case: SEEDS_AT_EACH_LOOK[0] for scores in evidence.values()}
    for name, count in seeds_to_pass(evidence, policy).items():
        seeds[evidence[name].case] = max(seeds[evidence[name].case], count)
    gated = list(dict.fromkeys(scores.case for scores in evidence.values() if not scores.watched))
    while gated and sum(seeds[case] for case in gated) < FEWEST_HEAD_SEEDS:
        seeds[min(gated, key=seeds.__getitem__)] += 1
    return _cost(seeds, seconds)


def _cost(seeds: Mapping[str, int], seconds: Mapping[str, float | None]) -> Cost:
    minutes = sum(count * (seconds[case] or math.nan) / 60 for case, count in seeds.items())
    most = max(seeds.values(), default=0)
    return Cost(sum(seeds.values()), None if math.isnan(minutes) else minutes, most)


def _findings(cases: Sequence[CaseNoise], to_pass: Cost) -> list[Finding]:
    names = {
        BaselineFailed: [case.name for case in cases if case.runs.failed],
        SeedIgnored: [case.name for case in cases if case.runs.copies],
        BaselineLearnedNothing: [case.name for case in cases if case.learned is False],
        BaselineDoesNotRepeat: [case.case for case in cases if case.repeats is False],
        BaselineIsBimodal: [case.name for case in cases if case.peaks],
        BaselineIsSmall: [
            case.name
            for case in cases
            if len(case.runs.good) + len(case.runs.failed) + len(case.runs.copies) < ENOUGH_BASELINE
        ],
    }
    findings = [kind(list(dict.fromkeys(n))) for kind, n in names.items() if n]
    if to_pass.most_seeds > DEFAULT_MAX_SEEDS:
        findings.append(PassOutOfReach(max_seeds=DEFAULT_MAX_SEEDS))
    return findings


def two_peaks(scores: np.ndarray) -> Peaks | None:
    """Split scores into the two tightest groups, and return them if they are well separated."""
    if len(scores) < FEWEST_SEEDS:
        return None
    splits = [np.split(np.sort(scores), [count]) for count in range(1, len(scores))]
    squares = [len(low) * low.var() + len(high) * high.var() for low, high in splits]
    low, high = splits[int(np.argmin(squares))]
    gap, deviation = high.mean() - low.mean(), np.sqrt(min(squares) / (len(scores) - 2))
    if gap <= max(SEPARATION * deviation, SMALLEST_GAP * max(abs(low.mean()), abs(high.mean()))):
        return None
    return Peaks(float(low.mean()), float(high.mean()), len(low))

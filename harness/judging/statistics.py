"""Turn the scores of all cases into the statistical conclusions that `verdict.decide` needs.

A row is one case in one metric. docs/statistics.md explains the method.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.base.suite import Policy
from harness.base.verdicts import Verdict
from harness.judging.inference import MeanDifference, seeds_to_resolve
from harness.judging.scores import FINAL, MEASURES, Scores
from harness.judging.significance import MEASURE_SHARES, PooledDrop, Significance, find_changes
from harness.judging.suite_mean import mean_change

FEWEST_USEFUL_SEEDS = 5
FEWEST_HEAD_SEEDS = 8  # if a third of all seeds collapse, 8 runs miss that only 1 time in 25


@dataclass(frozen=True)
class RowStatistics:
    """The conclusion about one row. Its verdict uses the row's own margin, under either gate."""

    verdict: Verdict
    measure: int = FINAL  # the measure that decided the verdict
    seeds_needed: int | None = None
    detectable_drop: float | None = None
    could_be_luck: bool = False
    holds_up_pass: bool = False  # this row prevents an overall pass


@dataclass(frozen=True)
class MeanStatistics:
    """The mean relative change over the rows of one metric, leaving out watched cases."""

    names: list[str]
    differences: tuple[MeanDifference, ...]  # by measure, as fractions of each row's scale
    margin: float
    ruled_out: bool  # a mean drop as large as the margin is ruled out


@dataclass(frozen=True)
class Statistics:
    """What the scores of the two sides show. The defaults stand for "nothing is known yet"."""

    # The verdict depends on these fields only.
    has_broken_case: bool = False
    shows_regression: bool = False
    shows_improvement: bool = False
    is_identical: bool = False
    rules_out_drop: bool = False
    estimates_large_drop: bool = False  # in some row, whether or not that is significant
    judges_timing: bool = False  # one of the metrics is a speed or a duration

    # These are for the report, and for planning the next round.
    rows: dict[str, RowStatistics] = field(default_factory=dict)
    means: dict[str, MeanStatistics] = field(default_factory=dict)  # by group
    pooled_drop: PooledDrop | None = None
    # By case, the head's seeds in which a collapse of training would have been seen.
    head_seeds: dict[str, set[Hashable]] = field(default_factory=dict)
    seeds_missing: int = 0  # how many more distinct seeds of the head a pass requires
    seeds_needed: int | None = None  # the estimated seeds per side that would give an answer


def analyze_scores(evidence: Mapping[str, Scores], policy: Policy) -> Statistics:
    """Test every row, and the mean of each metric. `evidence` has the scores by row name."""
    changes = find_changes(evidence, policy)
    rows = {}
    for name, scores in evidence.items():
        row = _analyze_row(name, scores, changes, policy)
        rows[name] = replace(row, holds_up_pass=_holds_up_pass(scores, row.verdict, policy))
    means = {
        group: _analyze_mean(members, policy)
        for group, members in averaged_rows(evidence, policy).items()
    }
    head_seeds = _head_seeds(evidence)
    seeds_missing = _seeds_missing(head_seeds, policy)

    open_rows = [name for name, row in rows.items() if row.holds_up_pass]
    open_means = [mean for mean in means.values() if policy.gate == "suite" and not mean.ruled_out]
    is_only_watched = all(scores.watched for scores in evidence.values())
    verdicts = {row.verdict for row in rows.values()}
    has_failed = bool(verdicts & {"broken", "regression"} or changes.pooled_drop)
    estimates = [
        *(_seeds_for_gate(evidence[name], rows[name], changes.level, policy) for name in open_rows),
        *(_seeds_for_mean(mean, evidence, policy) for mean in open_means),
    ]
    return Statistics(
        has_broken_case="broken" in verdicts,
        shows_regression="regression" in verdicts or bool(changes.pooled_drop),
        shows_improvement="improvement" in verdicts or changes.pooled_gain,
        is_identical=verdicts == {"identical"},
        rules_out_drop=not (open_rows or open_means or is_only_watched or seeds_missing),
        rows=rows,
        means=means,
        pooled_drop=changes.pooled_drop,
        head_seeds=head_seeds,
        seeds_missing=seeds_missing,
        seeds_needed=None if has_failed else max(filter(None, estimates), default=None),
    )


def allowed_drop(scores: Scores, policy: Policy) -> float:
    """Return the relative drop that must be ruled out on this row for a pass.

    That is the guard if the row is part of a mean that the gate tests, and otherwise its margin.
    """
    return (
        policy.guard if policy.gate == "suite" and _is_averaged(scores, policy) else scores.margin
    )


def averaged_rows(evidence: Mapping[str, Scores], policy: Policy) -> dict[str, dict[str, Scores]]:
    """Return the rows that go into each metric's mean, by group and then by row name."""
    groups: dict[str, dict[str, Scores]] = defaultdict(dict)
    for name, scores in evidence.items():
        if _is_averaged(scores, policy):
            groups[scores.group][name] = scores
    if policy.gate == "each":
        return dict(sorted(groups.items()))
    # If the mean decides the verdict, cases that the change does not affect would dilute it.
    return {
        group: {name: scores for name, scores in rows.items() if not scores.identical} or rows
        for group, rows in sorted(groups.items())
    }


def _is_averaged(scores: Scores, policy: Policy) -> bool:
    is_excluded = scores.watched or scores.near_zero or (scores.accepted and policy.gate == "suite")
    return scores.scored and not is_excluded and bool(scores.scales.all())


def _analyze_row(name: str, scores: Scores, changes: Significance, policy: Policy) -> RowStatistics:
    if scores.broken:
        return RowStatistics("broken")
    if scores.identical:
        return RowStatistics("inconclusive" if scores.pass_blocked else "identical")
    if name in changes.fallen:
        return RowStatistics("regression", changes.fallen[name])
    if not scores.testable:
        return RowStatistics(
            "inconclusive", seeds_needed=FEWEST_USEFUL_SEEDS if scores.scored else None
        )
    if still_open := _open_measures_of_case(scores, scores.margin, policy):
        measure = still_open[0]
        return RowStatistics(
            "inconclusive",
            measure,
            _seeds_for_case(scores, scores.margin, changes.level, policy),
            scores.differences[measure].detectable(changes.level * MEASURE_SHARES[measure]),
            could_be_luck=name in changes.could_be_luck,
        )
    if scores.pass_blocked:
        return RowStatistics("inconclusive")
    if name in changes.risen:
        return RowStatistics("improvement", changes.risen[name])
    return RowStatistics("pass")


def _holds_up_pass(scores: Scores, verdict: Verdict, policy: Policy) -> bool:
    """Return whether a row with this verdict prevents an overall pass."""
    if verdict in ("broken", "regression"):
        return True
    if scores.watched or verdict == "identical":
        return False
    if scores.pass_blocked or not scores.testable:
        return True
    return bool(_open_measures_of_case(scores, allowed_drop(scores, policy), policy))


def _analyze_mean(rows: Mapping[str, Scores], policy: Policy) -> MeanStatistics:
    # A mean that is only displayed can treat all cases and sides as independent.
    is_only_shown = policy.gate == "each" and not all(scores.identical for scores in rows.values())
    average = _mean_as_independent if is_only_shown else mean_change
    differences = [average(list(rows.values()), measure) for measure in MEASURES]
    margin = round(float(np.mean([scores.margin for scores in rows.values()])), 10)
    still_open = _open_measures(differences, np.full(len(MEASURES), margin), policy)
    return MeanStatistics(list(rows), tuple(differences), margin, ruled_out=not still_open)


def _mean_as_independent(cases: Sequence[Scores], measure: int) -> MeanDifference:
    changes = []
    for case in cases:
        is_even = len(case.before) == len(case.after) > 1
        differences = case.as_independent() if is_even else case.differences
        changes.append(differences[measure] / case.scales[measure])
    return MeanDifference.mean_of(changes)


def _open_measures(
    differences: Sequence[MeanDifference], drops: np.ndarray, policy: Policy
) -> list[int]:
    """Return the measures whose confidence interval does not rule out the given drop."""
    return [m for m in MEASURES if differences[m].interval(policy.tail)[0] < -drops[m]]


def _open_measures_of_case(scores: Scores, share: float, policy: Policy) -> list[int]:
    """Return the measures in which a drop of this fraction is not ruled out.

    Losing half of what training gains must be ruled out too. Every case has to clear that second
    limit in addition to the first, so it is tested at the full error rate that a round may spend.
    With a single round, that is less strict than the confidence interval.
    """
    still_open = _open_measures(
        scores.differences, (share + scores.accepted) * scores.scales, policy
    )
    if scores.gain and FINAL not in still_open:
        lowest, _ = scores.excess(FINAL).interval(max(policy.tail, policy.false_alarms))
        if lowest < -scores.gain / 2:
            return [FINAL, *still_open]
    return still_open


def _head_seeds(evidence: Mapping[str, Scores]) -> dict[str, set[Hashable]]:
    """Return, by case, the head's seeds that could have revealed a collapse of training.

    Identical rows do not count, because the change did not affect them. Watched rows count only if
    no other row changed.
    """
    changed = {name: scores for name, scores in evidence.items() if not scores.identical}
    gated = {name: scores for name, scores in changed.items() if not scores.watched}
    seeds = defaultdict(set)
    for name, scores in (gated or changed).items():
        seeds[scores.case or name].update(scores.units[len(scores.before) :])
    return dict(seeds)


def _seeds_missing(head_seeds: Mapping[str, set[Hashable]], policy: Policy) -> int:
    """Return how many more distinct seeds of the head a check needs before it can pass.

    A seed that collapses may do so on every case, so it counts once however many cases use it.
    """
    if policy.max_seeds is None:
        return 0
    required = min(FEWEST_HEAD_SEEDS, policy.max_seeds * len(head_seeds))
    return max(0, required - different_seeds(head_seeds))


def different_seeds(by_case: Mapping[str, set[Hashable]]) -> int:
    """Return the number of distinct seeds over all cases."""
    return len(set().union(*by_case.values()))


def _seeds_for_gate(scores: Scores, row: RowStatistics, level: float, policy: Policy) -> int | None:
    if scores.testable:
        return _seeds_for_case(scores, allowed_drop(scores, policy), level, policy)
    return row.seeds_needed


def _seeds_for_case(scores: Scores, drop: float, level: float, policy: Policy) -> int | None:
    """Estimate the seeds per side that would rule out this drop, or show a regression."""
    to_pass, to_alarm = [], []
    for m in _open_measures_of_case(scores, drop, policy):
        estimate, deviation = scores.differences[m].estimate, scores.deviation(m)
        room = scores.drops(drop)[m] + min(estimate, 0)
        to_pass.append(seeds_to_resolve(room, deviation, policy.tail, len(scores.before)))
        if (estimate := scores.excess(m).estimate) <= -scores.margin / 2 * scores.scales[m]:
            alarm_level = level * MEASURE_SHARES[m]
            to_alarm.append(seeds_to_resolve(-estimate, deviation, alarm_level, len(scores.before)))
    if not to_pass:
        return None
    return max(min([max(to_pass), *to_alarm]), min(len(scores.before), len(scores.after)) + 2)


def _seeds_for_mean(
    mean: MeanStatistics, evidence: Mapping[str, Scores], policy: Policy
) -> int | None:
    """Estimate the seeds per case that would either rule out or show a drop in the mean."""
    changed = [evidence[name] for name in mean.names if not evidence[name].identical]
    if not all(scores.testable for scores in changed):
        return None
    baseline = min(len(scores.before) for scores in changed)
    needed = [min(len(scores.after) for scores in changed) + 2]
    for m in _open_measures(mean.differences, np.full(len(MEASURES), mean.margin), policy):
        deviations = [scores.deviation(m) / scores.scales[m] for scores in changed]
        deviation = float(np.linalg.norm(deviations)) / len(mean.names)
        drop = max(-mean.differences[m].estimate, 0)
        needed.append(
            seeds_to_resolve(max(mean.margin - drop, drop), deviation, policy.tail, baseline)
        )
    return max(needed)

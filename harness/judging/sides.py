"""Compare two sides: gather the evidence on each row, analyze it, and assemble a `Result`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.findings import (
    BaselineNearZero,
    CancelledSeeds,
    CasesOnlyInHead,
    CurvesFall,
    DifferentBudgets,
    DropAccepted,
    Finding,
    LearnedNothing,
    SeedIgnored,
    WatchedCases,
)
from harness.base.metrics import Goal, Metric, ranged_metric
from harness.base.runs import Run, Side
from harness.base.suite import Acceptance, Policy
from harness.base.text import listing
from harness.base.verdicts import WORST_FIRST
from harness.judging.computation import Computation
from harness.judging.cost import advise
from harness.judging.evidence import FULL_LENGTH, CaseEvidence, gather_evidence
from harness.judging.policy import acceptance_for
from harness.judging.result import CaseResult, Estimate, MeanResult, Result
from harness.judging.scores import FINAL, MAIN, Scores, reach
from harness.judging.statistics import MeanStatistics, RowStatistics, Statistics, analyze_scores
from harness.judging.verdict import Decision, decide

MAX_CASES = 200
WIDE_SPREAD = 0.25  # above this standard deviation of log scores, a loss is compared by ratio


class Row(NamedTuple):
    """One case in one metric, with the evidence on it."""

    case: str
    env_id: str
    keys: tuple[str, str]
    group: str
    watched: bool
    evidence: CaseEvidence
    accepted: Acceptance | None
    can_give_range: bool  # the metric has no score range, and one that is given would apply to it


def judge(before: Side, after: Side, policy: Policy, in_rounds: bool = False) -> Result:
    """Compare the scores of two sides, and return the result with its verdict.

    The sides' `metrics` are paired by position, and their runs must have those curves loaded. The
    sides' findings can block a pass. `in_rounds` is true for `check`, which can run more seeds.
    """
    rows, only_after = _rows(before, after, policy, in_rounds)
    scores = {name: _as_scores(row) for name, row in rows.items()}
    statistics = analyze_scores(scores, policy)
    cases = [
        _case_result(name, row, scores[name], statistics.rows[name], policy)
        for name, row in rows.items()
    ]
    statistics = replace(
        statistics,
        estimates_large_drop=any(case.estimates_large_drop for case in cases),
        judges_timing=any(m.timing for metrics in after.metrics.values() for m in metrics),
    )
    findings = [*before.findings, *after.findings, *_findings_on_scores(rows, only_after)]
    can_store = bool(before.experiment_hash) or in_rounds
    main = [case for case in cases if case.group == MAIN]
    return Result(
        decision=decide(statistics, None, findings, policy.strict),
        statistics=statistics,
        rows=sorted(cases, key=_severity),
        means=[_mean_result(group, mean, rows, policy) for group, mean in statistics.means.items()],
        findings=[*findings, *advise(scores, statistics, policy, findings, can_store)],
        sides=(before, after),
        metric=(main or cases)[0].metric,
        policy=policy,
    )


def judge_computation(
    computation: Computation, before: Side, after: Side, policy: Policy
) -> Result:
    """Return the result of a lockstep comparison for which there are no ordinary runs."""
    decision = decide(None, computation, [*before.findings, *after.findings], policy.strict)
    return _lockstep_result(decision, computation, (before, after), policy, rows=[])


def with_computation(result: Result, computation: Computation) -> Result:
    """Add what lockstep shows to the result of ordinary runs, and decide the verdict again."""
    decision = decide(result.statistics, computation, result.findings, result.policy.strict)
    if decision.by_lockstep:
        # The two sides' scores differ only as two seeds' would, so their changes are not shown.
        cleared: dict[str, Any] = dict(
            verdict="pass", changes=(), problem=None, holds_up_pass=False, seeds_needed=None
        )
        rows = [r if r.verdict == "identical" else replace(r, **cleared) for r in result.rows]
        return _lockstep_result(decision, computation, result.sides, result.policy, rows)
    if reason := decision.why_not_settled:
        computation = replace(computation, status="unknown", reason=reason, random_streams="own")
    return replace(result, decision=decision, computation=computation)


def _lockstep_result(
    decision: Decision,
    computation: Computation,
    sides: tuple[Side, Side],
    policy: Policy,
    rows: Sequence[CaseResult],
) -> Result:
    return Result(
        decision=decision,
        statistics=Statistics(),
        rows=rows,
        means=[],
        findings=[finding for side in sides for finding in side.findings],
        sides=sides,
        metric=next(iter(sides[1].metrics.values()))[0].key,
        policy=policy,
        computation=computation,
    )


def _rows(
    before: Side, after: Side, policy: Policy, in_rounds: bool
) -> tuple[dict[str, Row], list[str]]:
    """Return the rows by name, and the names of the rows that only the after side has."""
    base_runs, head_runs = _by_case(before), _by_case(after)
    rows, only_after = {}, []
    for case, runs in (base_runs | head_runs).items():
        old_metrics = before.metrics.get(case) or after.metrics[case]
        new_metrics = after.metrics.get(case) or old_metrics
        for position, (old_metric, metric) in enumerate(zip(old_metrics, new_metrics, strict=True)):
            name = row_name(case, metric, len(new_metrics))
            keys = old_metric.key, metric.key
            accepted = acceptance_for(policy, runs[0], metric, is_main=not position)
            sides = base_runs.get(case, []), head_runs.get(case, [])
            can_give_range = metric is ranged_metric(new_metrics) and not metric.score_range
            evidence = gather_evidence(
                *sides, keys, metric, in_rounds, not position, bool(accepted), can_give_range
            )
            # A new case or metric has no baseline to be compared with, but its failures count.
            is_new = not any(old_metric.key in run.curves for run in base_runs.get(case, []))
            if case not in base_runs or (position and is_new and case in head_runs):
                only_after.append(name)
                if not evidence.after.failed:
                    continue
            group = metric.key if position else MAIN
            rows[name] = Row(
                case,
                runs[0].env_id,
                keys,
                group,
                case in policy.watch,
                evidence,
                accepted,
                can_give_range,
            )
    return rows, only_after


def row_name(case: str, metric: Metric, metrics: int) -> str:
    return f"{case} ({metric.key})" if metrics > 1 else case


def _by_case(side: Side) -> dict[str, list[Run]]:
    runs = side.by_case()
    if len(runs) > MAX_CASES:
        raise UserError(
            f"{side.label} has {len(runs):,} environments ({listing(runs, 3)}), and a comparison "
            f"holds {MAX_CASES}. Check that the env id is the same for every seed."
        )
    return runs


def _as_scores(row: Row) -> Scores:
    """Return a row's scores in the form that the statistical tests take: higher is better."""
    evidence, metric = row.evidence, row.evidence.metric
    before, after = evidence.before.scores, evidence.after.scores
    accepted = row.accepted.drop if row.accepted else 0
    if is_logarithmic := _is_logarithmic(evidence):
        accepted = np.log1p(accepted)
        centre = np.exp(np.log(before).mean(0))  # differences become fractions of this value
        before, after = (centre * (1 + np.log(side / centre)) for side in (before, after))
    return Scores(
        metric.sign * before,
        metric.sign * after,
        score_range=metric.range_width,
        broken=bool(evidence.failure),
        identical=evidence.equal_curves,
        pass_blocked=bool(evidence.pass_blocker),
        margin=metric.margin,
        group=row.group,
        watched=row.watched,
        near_zero=evidence.near_zero and not is_logarithmic,
        case=row.case,
        seeds=(list(evidence.before.good)[: len(before)], list(evidence.after.good)[: len(after)]),
        gain=evidence.gain if row.group == MAIN and not is_logarithmic else None,
        accepted=accepted,
    )


def _is_logarithmic(evidence: CaseEvidence) -> bool:
    """Return whether a row is compared in logarithms.

    That is done for a positive loss that varies by large factors between seeds, where a test of
    differences would detect nothing.
    """
    sides, metric = (evidence.before.scores, evidence.after.scores), evidence.metric
    if metric.goal == "max" or metric.score_range or evidence.equal_curves:
        return False
    is_positive = all(len(side) > 1 and side.min() > 0 for side in sides)
    return is_positive and max(np.log(side[:, FINAL]).std(ddof=1) for side in sides) > WIDE_SPREAD


def _from_logarithms(change: Estimate, centre: float) -> Estimate:
    """Convert an estimate that was made in logarithms back into the metric's units."""
    estimate, low, high = centre * np.expm1(
        np.clip(np.array([change.estimate, change.low, change.high]) / centre, -50, 50)
    )
    return replace(change, estimate=float(estimate), low=float(low), high=float(high))


def _case_result(
    name: str, row: Row, scores: Scores, statistics: RowStatistics, policy: Policy
) -> CaseResult:
    evidence, metric = row.evidence, row.evidence.metric
    changes, accepted = [], row.accepted.drop if row.accepted else 0
    for measure, oriented in enumerate(scores.differences):
        difference, scale = oriented / metric.sign, float(scores.scales[measure])
        shown_scale = None if scores.near_zero else scale
        interval = difference.interval(policy.tail)
        allowed = (metric.margin + accepted) * scale
        changes.append(Estimate(difference.estimate, *interval, shown_scale, allowed))
    if _is_logarithmic(evidence):
        changes = list(map(_from_logarithms, changes, np.abs(scores.before.mean(0))))
    old_key, new_key = row.keys
    return CaseResult(
        name=name,
        case=row.case,
        env_id=row.env_id,
        metric=new_key if old_key in (new_key, "value") else f"{old_key} / {new_key}",
        goal=metric.goal,
        margin=metric.margin,
        accepted=accepted,
        group=row.group,
        watched=row.watched,
        verdict=statistics.verdict,
        before=evidence.before,
        after=evidence.after,
        changes=tuple(changes),
        measure=statistics.measure,
        span=evidence.span,
        seeds_needed=statistics.seeds_needed,
        detectable_drop=statistics.detectable_drop,
        could_be_luck=statistics.could_be_luck,
        problem=evidence.failure or evidence.pass_blocker,
        holds_up_pass=statistics.holds_up_pass,
        has_equal_scores=evidence.equal_curves,
        differing_metrics=evidence.differing_metrics,
    )


def _mean_result(
    group: str, statistics: MeanStatistics, rows: Mapping[str, Row], policy: Policy
) -> MeanResult:
    sign = max(rows[name].evidence.metric.sign for name in statistics.names)
    changes = tuple(
        Estimate(difference.estimate, *difference.interval(policy.tail), 1.0, statistics.margin)
        for difference in (oriented / sign for oriented in statistics.differences)
    )
    if all(_is_logarithmic(rows[name].evidence) for name in statistics.names):
        changes = tuple(_from_logarithms(change, 1) for change in changes)
    goal: Goal = "max" if sign > 0 else "min"
    return MeanResult(group, goal, statistics.names, changes, statistics.ruled_out)


def _severity(row: CaseResult) -> tuple[int, float, str]:
    """Return a sort key that puts the worst verdict first, and then the largest drop."""
    change = row.changes[row.measure] if row.changes else None
    gain = row.sign * change.estimate / change.scale if change and change.scale else 0
    return WORST_FIRST.index(row.verdict), gain, row.name


def _findings_on_scores(rows: Mapping[str, Row], only_after: list[str]) -> list[Finding]:
    """Return the warnings about the scores, such as different budgets or a base near zero."""
    budgets, names = defaultdict(list), defaultdict(list)
    for name, row in rows.items():
        evidence = row.evidence
        if evidence.scored:
            ends = max(evidence.before.last_steps), max(evidence.after.last_steps)
            # A side whose episodes are longer logs its last one sooner.
            reaches = (
                max(map(reach, side.good.values())) for side in (evidence.before, evidence.after)
            )
            if min(reaches) < FULL_LENGTH * max(ends):
                budgets[tuple(float(f"{end:.2g}") for end in ends)].append(name)
        goal_is_doubtful = evidence.metric.goal_is_default and evidence.both_get_worse
        kinds = {
            SeedIgnored: bool(evidence.before.copies or evidence.after.copies),
            CancelledSeeds: bool(evidence.before.given_up or evidence.after.given_up),
            CurvesFall: goal_is_doubtful,
            LearnedNothing: row.group == MAIN and evidence.learned_nothing and not goal_is_doubtful,
        }
        for kind in filter(kinds.__getitem__, kinds):
            names[kind].append(name)
    tiny = [n for n, r in rows.items() if r.evidence.near_zero and not _is_logarithmic(r.evidence)]
    needs_range = next((rows[name].env_id for name in tiny if rows[name].can_give_range), None)
    watched = list(dict.fromkeys(row.case for row in rows.values() if row.watched))
    return [
        *(
            DropAccepted(name, row.accepted.drop, row.accepted.reason, row.evidence.metric.goal)
            for name, row in rows.items()
            if row.accepted
        ),
        *([CasesOnlyInHead(cases=only_after)] if only_after else []),
        *(DifferentBudgets(cases=cases, ends=ends) for ends, cases in budgets.items()),
        *([BaselineNearZero(tiny, needs_range)] if tiny else []),
        *(kind(cases) for kind, cases in names.items()),
        *([WatchedCases(cases=watched)] if watched else []),
    ]

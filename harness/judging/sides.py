"""Two sides in, one `Result` out."""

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
WIDE_SPREAD = 0.25  # the standard deviation of a score's logarithm


class Row(NamedTuple):
    """One case in one metric, before the verdict."""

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
    """The rows by name, and the names of those that only the after side has."""
    earlier, later = _by_case(before), _by_case(after)
    rows, only_after = {}, []
    for case, runs in (earlier | later).items():
        old = before.metrics.get(case) or after.metrics[case]
        new = after.metrics.get(case) or old
        for position, (first, metric) in enumerate(zip(old, new, strict=True)):
            name = row_name(case, metric, len(new))
            keys = first.key, metric.key
            accepted = acceptance_for(policy, runs[0], metric, is_main=not position)
            sides = earlier.get(case, []), later.get(case, [])
            can_give_range = metric is ranged_metric(new) and not metric.score_range
            found = gather_evidence(
                *sides, keys, metric, in_rounds, not position, bool(accepted), can_give_range
            )
            # What is new has nothing to be judged against, but a failed run there still counts.
            is_new = not any(first.key in run.curves for run in earlier.get(case, []))
            if case not in earlier or (position and is_new and case in later):
                only_after.append(name)
                if not found.after.failed:
                    continue
            group = metric.key if position else MAIN
            rows[name] = Row(
                case,
                runs[0].env_id,
                keys,
                group,
                case in policy.watch,
                found,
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
    found, metric = row.evidence, row.evidence.metric
    before, after = found.before.scores, found.after.scores
    accepted = row.accepted.drop if row.accepted else 0
    if is_logarithmic := _is_logarithmic(found):
        accepted = np.log1p(accepted)
        centre = np.exp(np.log(before).mean(0))  # so that a difference is a share of this
        before, after = (centre * (1 + np.log(side / centre)) for side in (before, after))
    return Scores(
        metric.sign * before,
        metric.sign * after,
        score_range=metric.range_width,
        broken=bool(found.failure),
        identical=found.equal_curves,
        pass_blocked=bool(found.pass_blocker),
        margin=metric.margin,
        group=row.group,
        watched=row.watched,
        near_zero=found.near_zero and not is_logarithmic,
        case=row.case,
        seeds=(list(found.before.good)[: len(before)], list(found.after.good)[: len(after)]),
        gain=found.gain if row.group == MAIN and not is_logarithmic else None,
        accepted=accepted,
    )


def _is_logarithmic(found: CaseEvidence) -> bool:
    """A loss whose seeds lie multiples apart is compared by its ratio, or nothing would show."""
    sides, metric = (found.before.scores, found.after.scores), found.metric
    if metric.goal == "max" or metric.score_range or found.equal_curves:
        return False
    is_positive = all(len(side) > 1 and side.min() > 0 for side in sides)
    return is_positive and max(np.log(side[:, FINAL]).std(ddof=1) for side in sides) > WIDE_SPREAD


def _from_logarithms(change: Estimate, centre: float) -> Estimate:
    estimate, low, high = centre * np.expm1(
        np.clip(np.array([change.estimate, change.low, change.high]) / centre, -50, 50)
    )
    return replace(change, estimate=float(estimate), low=float(low), high=float(high))


def _case_result(
    name: str, row: Row, scores: Scores, decided: RowStatistics, policy: Policy
) -> CaseResult:
    found, metric = row.evidence, row.evidence.metric
    changes, accepted = [], row.accepted.drop if row.accepted else 0
    for measure, oriented in enumerate(scores.differences):
        difference, scale = oriented / metric.sign, float(scores.scales[measure])
        shown_scale = None if scores.near_zero else scale
        interval = difference.interval(policy.tail)
        allowed = (metric.margin + accepted) * scale
        changes.append(Estimate(difference.estimate, *interval, shown_scale, allowed))
    if _is_logarithmic(found):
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
        verdict=decided.verdict,
        before=found.before,
        after=found.after,
        changes=tuple(changes),
        measure=decided.measure,
        span=found.span,
        seeds_needed=decided.seeds_needed,
        detectable_drop=decided.detectable_drop,
        could_be_luck=decided.could_be_luck,
        problem=found.failure or found.pass_blocker,
        holds_up_pass=decided.holds_up_pass,
        has_equal_scores=found.equal_curves,
        differing_metrics=found.differing_metrics,
    )


def _mean_result(
    group: str, decided: MeanStatistics, rows: Mapping[str, Row], policy: Policy
) -> MeanResult:
    sign = max(rows[name].evidence.metric.sign for name in decided.names)
    changes = tuple(
        Estimate(difference.estimate, *difference.interval(policy.tail), 1.0, decided.margin)
        for difference in (oriented / sign for oriented in decided.differences)
    )
    if all(_is_logarithmic(rows[name].evidence) for name in decided.names):
        changes = tuple(_from_logarithms(change, 1) for change in changes)
    goal: Goal = "max" if sign > 0 else "min"
    return MeanResult(group, goal, decided.names, changes, decided.ruled_out)


def _severity(env: CaseResult) -> tuple[int, float, str]:
    change = env.changes[env.measure] if env.changes else None
    gain = env.sign * change.estimate / change.scale if change and change.scale else 0
    return WORST_FIRST.index(env.verdict), gain, env.name


def _findings_on_scores(rows: Mapping[str, Row], only_after: list[str]) -> list[Finding]:
    budgets, names = defaultdict(list), defaultdict(list)
    for name, row in rows.items():
        found = row.evidence
        if found.scored:
            ends = max(found.before.last_steps), max(found.after.last_steps)
            # A side whose episodes are longer logs its last one sooner.
            reaches = (max(map(reach, side.good.values())) for side in (found.before, found.after))
            if min(reaches) < FULL_LENGTH * max(ends):
                budgets[tuple(float(f"{end:.2g}") for end in ends)].append(name)
        goal_is_doubtful = found.metric.goal_is_default and found.both_get_worse
        kinds = {
            SeedIgnored: bool(found.before.copies or found.after.copies),
            CancelledSeeds: bool(found.before.given_up or found.after.given_up),
            CurvesFall: goal_is_doubtful,
            LearnedNothing: row.group == MAIN and found.learned_nothing and not goal_is_doubtful,
        }
        for make in filter(kinds.__getitem__, kinds):
            names[make].append(name)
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
        *(make(cases) for make, cases in names.items()),
        *([WatchedCases(cases=watched)] if watched else []),
    ]

"""Two sides in, one `Judgement` out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.metrics import Goal, Metric
from harness.base.runs import Finding, Run, Side
from harness.base.suite import DEFAULT_GUARD
from harness.base.text import listing
from harness.diagnosis.differences import find_discrepancies, find_throughput
from harness.judging.cost import advise
from harness.judging.evidence import CaseEvidence, gather_evidence
from harness.judging.policy import MAIN, Evidence, Rule
from harness.judging.result import CaseJudgement, Estimate, Judgement, MeanJudgement
from harness.judging.scores import FINAL, reach
from harness.judging.verdict import WORST_FIRST, CaseDecision, MeanDecision, judge
from harness.judging.window import FULL_LENGTH

MAX_CASES = 200


class Row(NamedTuple):
    """One case in one metric, before the verdict."""

    case: str
    env_id: str
    keys: tuple[str, str]
    group: str
    watched: bool
    evidence: CaseEvidence


def rule_for(before: Side, after: Side) -> Rule:
    """As the sides' suites say, the later one first."""
    main = next(iter({**after.metrics, **before.metrics}.values()))[0]
    gate, guard = after.gate or before.gate or "each", after.guard or before.guard or DEFAULT_GUARD
    return Rule(main.margin, gate=gate, guard=guard)


def compare_sides(before: Side, after: Side, rule: Rule, in_rounds: bool = False) -> Judgement:
    """The sides' `metrics` pair up by position, and their runs have those curves."""
    rows, only_after = _rows(before, after, in_rounds)
    evidence = {name: _as_scores(row) for name, row in rows.items()}
    decision = judge(evidence, rule)
    envs = [
        _result(name, row, evidence[name], decision.envs[name], rule) for name, row in rows.items()
    ]

    main = [env for env in envs if env.group == MAIN]
    means = [_mean(group, mean, rows, rule) for group, mean in decision.means.items()]
    findings = [
        *before.findings,
        *after.findings,
        *_findings(rows, only_after),
        *advise(evidence, decision, rule, can_store=bool(before.work) or in_rounds),
    ]
    return Judgement(
        verdict=decision.verdict,
        change=next((mean.changes[FINAL] for mean in means if mean.group == MAIN), None),
        envs=sorted(envs, key=_severity),
        before=before.label,
        after=after.label,
        metric=(main or envs)[0].metric,
        rule=rule,
        pooled_drop=decision.pooled_drop,
        findings=findings,
        differences=find_discrepancies(before.runs, after.runs),
        throughput=find_throughput(before.runs, after.runs),
        sides=(before, after),
        means=means,
        head_runs=decision.head_runs,
        runs_missing=decision.runs_missing,
        seeds_needed=decision.seeds_needed,
    )


def _rows(before: Side, after: Side, in_rounds: bool) -> tuple[dict[str, Row], list[str]]:
    """The rows by name, and the names of those that only the after side has."""
    earlier, later = _by_case(before), _by_case(after)
    watch = after.watch if after.gate else before.watch
    rows, only_after = {}, []
    for case, runs in (earlier | later).items():
        old = before.metrics.get(case) or after.metrics[case]
        new = after.metrics.get(case) or old
        for position, (first, metric) in enumerate(zip(old, new, strict=True)):
            name = row_name(case, metric, len(new))
            keys = first.key, metric.key
            found = gather_evidence(
                earlier.get(case, []), later.get(case, []), keys, metric, in_rounds
            )
            # What is new has nothing to be judged against, but a failed run there still counts.
            is_new = not any(first.key in run.curves for run in earlier.get(case, []))
            if case not in earlier or (position and is_new and case in later):
                only_after.append(name)
                if not found.after.failed:
                    continue
            group = metric.key if position else MAIN
            rows[name] = Row(case, runs[0].env_id, keys, group, case in watch, found)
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


def _as_scores(row: Row) -> Evidence:
    found, metric = row.evidence, row.evidence.metric
    return Evidence(
        metric.sign * found.before.scores,
        metric.sign * found.after.scores,
        score_range=metric.range_width,
        broken=bool(found.failure),
        identical=found.equal_curves,
        pass_blocked=bool(found.pass_blocker),
        margin=metric.margin,
        group=row.group,
        watched=row.watched,
        near_zero=found.near_zero,
        case=row.case,
    )


def _result(
    name: str, row: Row, scores: Evidence, decided: CaseDecision, rule: Rule
) -> CaseJudgement:
    found, metric = row.evidence, row.evidence.metric
    changes = []
    for measure, oriented in enumerate(scores.differences):
        difference, scale = oriented / metric.sign, float(scores.scales[measure])
        shown_scale = None if found.near_zero else scale
        interval = difference.interval(rule.tail)
        changes.append(Estimate(difference.estimate, *interval, shown_scale, metric.margin * scale))
    old_key, new_key = row.keys
    return CaseJudgement(
        name=name,
        case=row.case,
        env_id=row.env_id,
        metric=new_key if old_key in (new_key, "value") else f"{old_key} / {new_key}",
        goal=metric.goal,
        margin=metric.margin,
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
        differing_metrics=found.differing_metrics,
    )


def _mean(group: str, decided: MeanDecision, rows: Mapping[str, Row], rule: Rule) -> MeanJudgement:
    sign = max(rows[name].evidence.metric.sign for name in decided.names)
    changes = tuple(
        Estimate(difference.estimate, *difference.interval(rule.tail), 1.0, decided.margin)
        for difference in (oriented / sign for oriented in decided.differences)
    )
    goal: Goal = "max" if sign > 0 else "min"
    return MeanJudgement(group, goal, decided.names, changes, decided.ruled_out)


def _severity(env: CaseJudgement) -> tuple[int, float, str]:
    change = env.changes[env.measure] if env.changes else None
    gain = env.sign * change.estimate / change.scale if change and change.scale else 0
    return WORST_FIRST.index(env.verdict), gain, env.name


def _findings(rows: Mapping[str, Row], only_after: list[str]) -> list[Finding]:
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
            "seed_ignored": bool(found.before.copies or found.after.copies),
            "cancelled_seeds": bool(found.before.given_up or found.after.given_up),
            "near_zero": found.near_zero,
            "curves_fall": goal_is_doubtful,
            "learned_nothing": row.group == MAIN and found.learned_nothing and not goal_is_doubtful,
        }
        for kind in filter(kinds.get, kinds):
            names[kind].append(name)
    watched = list(dict.fromkeys(row.case for row in rows.values() if row.watched))
    return [
        *([Finding("only_after", cases=only_after)] if only_after else []),
        *(Finding("different_budgets", cases=cases, ends=ends) for ends, cases in budgets.items()),
        *(Finding(kind, cases=cases) for kind, cases in names.items()),
        *([Finding("watched", cases=watched)] if watched else []),
    ]

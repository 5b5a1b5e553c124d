"""The one place that decides a verdict. docs/statistics.md gives the reasons."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from harness.judging.inference import Difference, seeds_to_resolve
from harness.judging.policy import MEASURES, Evidence, Rule
from harness.judging.scores import FINAL
from harness.judging.significance import MEASURE_SHARES, PooledDrop, Significance, find_changes

Verdict = Literal["broken", "regression", "inconclusive", "improvement", "pass", "identical"]
WORST_FIRST: tuple[Verdict, ...] = (
    "broken", "regression", "inconclusive", "improvement", "pass", "identical",
)  # fmt: skip
PASSES: tuple[Verdict, ...] = ("improvement", "pass", "identical")

FEWEST_USEFUL_SEEDS = 5
FEWEST_HEAD_RUNS = 8  # if a third of seeds collapse, eight runs miss that one time in 25


@dataclass(frozen=True)
class CaseDecision:
    """The verdict is about the case's own margin, whatever the gate asks of it."""

    verdict: Verdict
    measure: int = FINAL  # the one that decided
    seeds_needed: int | None = None
    detectable_drop: float | None = None
    could_be_luck: bool = False
    holds_up_pass: bool = False


@dataclass(frozen=True)
class MeanDecision:
    """The mean of the percentages of a group's cases, but for those that are watched."""

    names: list[str]
    differences: tuple[Difference, ...]  # by measure, as shares
    margin: float
    ruled_out: bool


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    envs: dict[str, CaseDecision]
    means: dict[str, MeanDecision]  # by group
    pooled_drop: PooledDrop | None
    head_runs: dict[str, int]  # by case: the runs in which a collapse would have shown
    runs_missing: int  # of those, before a pass
    seeds_needed: int | None  # to settle all that holds up a pass


def judge(evidence: Mapping[str, Evidence], rule: Rule) -> Decision:
    changes = find_changes(evidence, rule)
    envs = {}
    for name, env in evidence.items():
        case = _decide_case(name, env, changes, rule)
        envs[name] = replace(case, holds_up_pass=_holds_up_pass(env, case.verdict, rule))
    means = {group: _decide_mean(rows, rule) for group, rows in averaged_rows(evidence).items()}
    head_runs = _head_runs(evidence)
    runs_missing = _runs_missing(head_runs, rule)

    holding = [name for name, case in envs.items() if case.holds_up_pass]
    open_means = [mean for mean in means.values() if rule.gate == "suite" and not mean.ruled_out]
    all_watched = all(env.watched for env in evidence.values())
    verdicts = {case.verdict for case in envs.values()}
    verdict: Verdict
    if "broken" in verdicts:
        verdict = "broken"
    elif "regression" in verdicts or changes.pooled_drop:
        verdict = "regression"
    elif verdicts == {"identical"}:
        verdict = "identical"
    elif holding or open_means or runs_missing or all_watched:
        verdict = "inconclusive"
    elif "improvement" in verdicts or changes.pooled_gain:
        verdict = "improvement"
    else:
        verdict = "pass"

    needed = [
        *(_seeds_for_gate(evidence[name], envs[name], changes.level, rule) for name in holding),
        *(_seeds_for_mean(mean, evidence, rule) for mean in open_means),
    ]
    seeds_needed = max(filter(None, needed), default=None) if verdict == "inconclusive" else None
    return Decision(
        verdict, envs, means, changes.pooled_drop, head_runs, runs_missing, seeds_needed
    )


def verdict_of_search(confirmation: Verdict, suspects: int) -> Verdict:
    """`bisect` blames a commit only if it is the one suspect, and fresh seeds confirm it."""
    return "regression" if confirmation == "regression" and suspects == 1 else "inconclusive"


def verdict_without_pass(verdict: Verdict) -> Verdict:
    """For when something outside the runs forbids exit 0."""
    return "inconclusive" if verdict in PASSES else verdict


def allowed_drop(env: Evidence, rule: Rule) -> float:
    """What the gate must rule out on this case alone. One that is in no mean keeps its margin."""
    return rule.guard if rule.gate == "suite" and _is_averaged(env) else env.margin


def averaged_rows(evidence: Mapping[str, Evidence]) -> dict[str, dict[str, Evidence]]:
    """By group, then by name."""
    groups: dict[str, dict[str, Evidence]] = defaultdict(dict)
    for name, env in evidence.items():
        if _is_averaged(env):
            groups[env.group][name] = env
    return dict(sorted(groups.items()))


def _is_averaged(env: Evidence) -> bool:
    return env.scored and not env.watched and not env.near_zero and bool(env.scales.all())


def _decide_case(name: str, env: Evidence, changes: Significance, rule: Rule) -> CaseDecision:
    if env.broken:
        return CaseDecision("broken")
    if env.identical:
        return CaseDecision("inconclusive" if env.pass_blocked else "identical")
    if name in changes.fallen:
        return CaseDecision("regression", changes.fallen[name])
    if not env.testable:
        return CaseDecision(
            "inconclusive", seeds_needed=FEWEST_USEFUL_SEEDS if env.scored else None
        )
    if still_open := _open_measures(env.differences, env.margin * env.scales, rule):
        measure = still_open[0]
        return CaseDecision(
            "inconclusive",
            measure,
            _seeds_for_case(env, env.margin, changes.level, rule),
            env.differences[measure].detectable(changes.level * MEASURE_SHARES[measure]),
            could_be_luck=name in changes.could_be_luck,
        )
    if env.pass_blocked:
        return CaseDecision("inconclusive")
    if name in changes.risen:
        return CaseDecision("improvement", changes.risen[name])
    return CaseDecision("pass")


def _holds_up_pass(env: Evidence, verdict: Verdict, rule: Rule) -> bool:
    if verdict in ("broken", "regression"):
        return True
    if env.watched or verdict == "identical":
        return False
    if env.pass_blocked or not env.testable:
        return True
    return bool(_open_measures(env.differences, allowed_drop(env, rule) * env.scales, rule))


def _decide_mean(rows: Mapping[str, Evidence], rule: Rule) -> MeanDecision:
    # Where it decides nothing, the mean of equal counts of seeds takes all sides as independent.
    is_only_shown = rule.gate == "each" and not all(env.identical for env in rows.values())
    shares = []
    for env in rows.values():
        is_even = len(env.before) == len(env.after) > 1
        parts = env.as_independent() if is_only_shown and is_even else env.differences
        shares.append([part / scale for part, scale in zip(parts, env.scales, strict=True)])
    differences = tuple(map(Difference.mean_of, zip(*shares, strict=True)))
    margin = round(float(np.mean([env.margin for env in rows.values()])), 10)
    still_open = _open_measures(differences, np.full(len(MEASURES), margin), rule)
    return MeanDecision(list(rows), differences, margin, ruled_out=not still_open)


def _open_measures(differences: Sequence[Difference], drops: np.ndarray, rule: Rule) -> list[int]:
    """Those whose interval reaches beyond such a drop."""
    return [m for m in MEASURES if differences[m].interval(rule.tail)[0] < -drops[m]]


def _head_runs(evidence: Mapping[str, Evidence]) -> dict[str, int]:
    """Identical runs say nothing of what changed. Watched ones count if nothing else changed."""
    changed = {name: env for name, env in evidence.items() if not env.identical}
    gated = {name: env for name, env in changed.items() if not env.watched}
    runs: dict[str, int] = {}
    for name, env in (gated or changed).items():
        runs[env.case or name] = max(len(env.after), runs.get(env.case or name, 0))
    return runs


def _runs_missing(head_runs: Mapping[str, int], rule: Rule) -> int:
    if rule.max_seeds is None:
        return 0
    required = min(FEWEST_HEAD_RUNS, rule.max_seeds * len(head_runs))
    return max(0, required - sum(head_runs.values()))


def _seeds_for_gate(env: Evidence, case: CaseDecision, level: float, rule: Rule) -> int | None:
    if env.testable:
        return _seeds_for_case(env, allowed_drop(env, rule), level, rule)
    return case.seeds_needed


def _seeds_for_case(env: Evidence, drop: float, level: float, rule: Rule) -> int | None:
    """If the estimates hold, the seeds that would rule out this drop or show a regression."""
    to_pass, to_alarm = [], []
    for m in _open_measures(env.differences, drop * env.scales, rule):
        estimate, deviation = env.differences[m].estimate, env.deviation(m)
        room = drop * env.scales[m] + min(estimate, 0)
        to_pass.append(seeds_to_resolve(room, deviation, rule.tail, len(env.before)))
        if estimate <= -env.margin / 2 * env.scales[m]:
            alarm_level = level * MEASURE_SHARES[m]
            to_alarm.append(seeds_to_resolve(-estimate, deviation, alarm_level, len(env.before)))
    if not to_pass:
        return None
    return max(min([max(to_pass), *to_alarm]), min(len(env.before), len(env.after)) + 2)


def _seeds_for_mean(mean: MeanDecision, evidence: Mapping[str, Evidence], rule: Rule) -> int | None:
    """If the estimate holds, the seeds on each case that would settle it either way."""
    changed = [evidence[name] for name in mean.names if not evidence[name].identical]
    if not all(env.testable for env in changed):
        return None
    baseline = min(len(env.before) for env in changed)
    needed = [min(len(env.after) for env in changed) + 2]
    for m in _open_measures(mean.differences, np.full(len(MEASURES), mean.margin), rule):
        deviations = [env.deviation(m) / env.scales[m] for env in changed]
        deviation = float(np.linalg.norm(deviations)) / len(mean.names)
        drop = max(-mean.differences[m].estimate, 0)
        needed.append(
            seeds_to_resolve(max(mean.margin - drop, drop), deviation, rule.tail, baseline)
        )
    return max(needed)

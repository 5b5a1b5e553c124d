"""The one place that decides a verdict. docs/statistics.md gives the reasons."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.base.findings import Finding
from harness.base.suite import Policy
from harness.base.verdicts import ALARMS, Verdict
from harness.judging.blockers import first_blocker
from harness.judging.computation import Computation
from harness.judging.inference import MeanDifference, seeds_to_resolve
from harness.judging.scores import FINAL, MEASURES, Scores
from harness.judging.significance import MEASURE_SHARES, PooledDrop, Significance, find_changes
from harness.judging.suite_mean import mean_change

FEWEST_USEFUL_SEEDS = 5
FEWEST_HEAD_SEEDS = 8  # if a third of seeds collapse, eight runs miss that one time in 25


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
    """The mean of the percentages of a group's cases, but for the watched."""

    names: list[str]
    differences: tuple[MeanDifference, ...]  # by measure, as shares
    margin: float
    ruled_out: bool


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    envs: dict[str, CaseDecision]
    means: dict[str, MeanDecision]  # by group
    pooled_drop: PooledDrop | None
    head_seeds: dict[str, set[Hashable]]  # by case: those in which a collapse would have shown
    seeds_missing: int  # different ones, before a pass
    seeds_needed: int | None  # to settle all that holds up a pass
    blocker: Finding | None  # what stopped a pass that the scores would have allowed


def decide(
    evidence: Mapping[str, Scores], policy: Policy, known: Sequence[Finding] = ()
) -> Decision:
    """`known` is what was noted apart from the scores."""
    changes = find_changes(evidence, policy)
    envs = {}
    for name, env in evidence.items():
        case = _decide_case(name, env, changes, policy)
        envs[name] = replace(case, holds_up_pass=_holds_up_pass(env, case.verdict, policy))
    means = {
        group: _decide_mean(rows, policy) for group, rows in averaged_rows(evidence, policy).items()
    }
    head_seeds = _head_seeds(evidence)
    seeds_missing = _seeds_missing(head_seeds, policy)

    holding = [name for name, case in envs.items() if case.holds_up_pass]
    open_means = [mean for mean in means.values() if policy.gate == "suite" and not mean.ruled_out]
    verdicts = {case.verdict for case in envs.values()}
    is_identical = verdicts == {"identical"}
    blocker = first_blocker(known, policy.strict)

    # The conditions for a pass. Identical runs need only the last.
    each_case_is_cleared = not holding
    each_mean_is_cleared = not open_means
    some_case_is_gated = not all(env.watched for env in evidence.values())
    a_collapse_would_show = not seeds_missing
    the_change_was_run = not blocker
    scores_pass = is_identical or all(
        [each_case_is_cleared, each_mean_is_cleared, some_case_is_gated, a_collapse_would_show]
    )

    verdict: Verdict
    if "broken" in verdicts:
        verdict = "broken"
    elif "regression" in verdicts or changes.pooled_drop:
        verdict = "regression"
    elif not (scores_pass and the_change_was_run):
        verdict = "inconclusive"
    elif is_identical:
        verdict = "identical"
    else:
        verdict = "improvement" if "improvement" in verdicts or changes.pooled_gain else "pass"

    needed = [
        *(_seeds_for_gate(evidence[name], envs[name], changes.level, policy) for name in holding),
        *(_seeds_for_mean(mean, evidence, policy) for mean in open_means),
    ]
    seeds_needed = max(filter(None, needed), default=None) if verdict == "inconclusive" else None
    blocker = blocker if verdict == "inconclusive" and scores_pass else None
    return Decision(
        verdict, envs, means, changes.pooled_drop, head_seeds, seeds_missing, seeds_needed, blocker
    )


def decide_by_computation(found: Computation, policy: Policy, known: Sequence[Finding]) -> Decision:
    """With no statistics: the same computation cannot learn worse."""
    blocker = first_blocker(known, policy.strict) if found.is_same else None
    verdict: Verdict
    if found.is_broken:
        verdict = "broken"
    elif found.status == "changed":
        verdict = "changed"
    elif blocker or not found.is_same:
        verdict = "inconclusive"
    else:
        verdict = "identical" if found.gives_identical_runs else "pass"
    return Decision(verdict, {}, {}, None, {}, 0, None, blocker)


def verdict_of_search(confirmation: Verdict, suspects: int) -> Verdict:
    """`bisect` blames a commit only if it is the one suspect, and a further check confirms it."""
    return confirmation if confirmation in ALARMS and suspects == 1 else "inconclusive"


def allowed_drop(env: Scores, policy: Policy) -> float:
    """What the gate must rule out on this case alone. One that is in no mean keeps its margin."""
    return policy.guard if policy.gate == "suite" and _is_averaged(env, policy) else env.margin


def averaged_rows(evidence: Mapping[str, Scores], policy: Policy) -> dict[str, dict[str, Scores]]:
    """By group, then by name."""
    groups: dict[str, dict[str, Scores]] = defaultdict(dict)
    for name, env in evidence.items():
        if _is_averaged(env, policy):
            groups[env.group][name] = env
    if policy.gate == "each":
        return dict(sorted(groups.items()))
    # Where the mean decides, cases that the change does not touch would dilute it.
    return {
        group: {name: env for name, env in rows.items() if not env.identical} or rows
        for group, rows in sorted(groups.items())
    }


def _is_averaged(env: Scores, policy: Policy) -> bool:
    is_apart = env.watched or env.near_zero or (env.accepted and policy.gate == "suite")
    return env.scored and not is_apart and bool(env.scales.all())


def _decide_case(name: str, env: Scores, changes: Significance, policy: Policy) -> CaseDecision:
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
    if still_open := _open_measures_of_case(env, env.margin, policy):
        measure = still_open[0]
        return CaseDecision(
            "inconclusive",
            measure,
            _seeds_for_case(env, env.margin, changes.level, policy),
            env.differences[measure].detectable(changes.level * MEASURE_SHARES[measure]),
            could_be_luck=name in changes.could_be_luck,
        )
    if env.pass_blocked:
        return CaseDecision("inconclusive")
    if name in changes.risen:
        return CaseDecision("improvement", changes.risen[name])
    return CaseDecision("pass")


def _holds_up_pass(env: Scores, verdict: Verdict, policy: Policy) -> bool:
    if verdict in ("broken", "regression"):
        return True
    if env.watched or verdict == "identical":
        return False
    if env.pass_blocked or not env.testable:
        return True
    return bool(_open_measures_of_case(env, allowed_drop(env, policy), policy))


def _decide_mean(rows: Mapping[str, Scores], policy: Policy) -> MeanDecision:
    # Where it decides nothing, the mean takes all cases and sides as independent.
    is_only_shown = policy.gate == "each" and not all(env.identical for env in rows.values())
    average = _mean_as_independent if is_only_shown else mean_change
    differences = [average(list(rows.values()), measure) for measure in MEASURES]
    margin = round(float(np.mean([env.margin for env in rows.values()])), 10)
    still_open = _open_measures(differences, np.full(len(MEASURES), margin), policy)
    return MeanDecision(list(rows), tuple(differences), margin, ruled_out=not still_open)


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
    """Those whose interval reaches beyond such a drop."""
    return [m for m in MEASURES if differences[m].interval(policy.tail)[0] < -drops[m]]


def _open_measures_of_case(case: Scores, share: float, policy: Policy) -> list[int]:
    """Return the measures where a drop of this share, or of half the training gain, is still open.

    Every case must clear the second limit on top of the first, so it is tested at the full error
    rate that a look may spend, which is less strict than the interval where there is one look.
    """
    still_open = _open_measures(case.differences, (share + case.accepted) * case.scales, policy)
    if case.gain and FINAL not in still_open:
        lowest, _ = case.excess(FINAL).interval(max(policy.tail, policy.false_alarms))
        if lowest < -case.gain / 2:
            return [FINAL, *still_open]
    return still_open


def _head_seeds(evidence: Mapping[str, Scores]) -> dict[str, set[Hashable]]:
    """Identical runs say nothing of what changed. Watched ones count if nothing else changed."""
    changed = {name: env for name, env in evidence.items() if not env.identical}
    gated = {name: env for name, env in changed.items() if not env.watched}
    seeds = defaultdict(set)
    for name, env in (gated or changed).items():
        seeds[env.case or name].update(env.units[len(env.before) :])
    return dict(seeds)


def _seeds_missing(head_seeds: Mapping[str, set[Hashable]], policy: Policy) -> int:
    """A seed that collapses may do so on every case, so it counts once."""
    if policy.max_seeds is None:
        return 0
    required = min(FEWEST_HEAD_SEEDS, policy.max_seeds * len(head_seeds))
    return max(0, required - different_seeds(head_seeds))


def different_seeds(by_case: Mapping[str, set[Hashable]]) -> int:
    return len(set().union(*by_case.values()))


def _seeds_for_gate(env: Scores, case: CaseDecision, level: float, policy: Policy) -> int | None:
    if env.testable:
        return _seeds_for_case(env, allowed_drop(env, policy), level, policy)
    return case.seeds_needed


def _seeds_for_case(env: Scores, drop: float, level: float, policy: Policy) -> int | None:
    """If the estimates hold, the seeds that would rule out this drop or show a regression."""
    to_pass, to_alarm = [], []
    for m in _open_measures_of_case(env, drop, policy):
        estimate, deviation = env.differences[m].estimate, env.deviation(m)
        room = env.drops(drop)[m] + min(estimate, 0)
        to_pass.append(seeds_to_resolve(room, deviation, policy.tail, len(env.before)))
        if (estimate := env.excess(m).estimate) <= -env.margin / 2 * env.scales[m]:
            alarm_level = level * MEASURE_SHARES[m]
            to_alarm.append(seeds_to_resolve(-estimate, deviation, alarm_level, len(env.before)))
    if not to_pass:
        return None
    return max(min([max(to_pass), *to_alarm]), min(len(env.before), len(env.after)) + 2)


def _seeds_for_mean(
    mean: MeanDecision, evidence: Mapping[str, Scores], policy: Policy
) -> int | None:
    """If the estimate holds, the seeds on each case that would settle it either way."""
    changed = [evidence[name] for name in mean.names if not evidence[name].identical]
    if not all(env.testable for env in changed):
        return None
    baseline = min(len(env.before) for env in changed)
    needed = [min(len(env.after) for env in changed) + 2]
    for m in _open_measures(mean.differences, np.full(len(MEASURES), mean.margin), policy):
        deviations = [env.deviation(m) / env.scales[m] for env in changed]
        deviation = float(np.linalg.norm(deviations)) / len(mean.names)
        drop = max(-mean.differences[m].estimate, 0)
        needed.append(
            seeds_to_resolve(max(mean.margin - drop, drop), deviation, policy.tail, baseline)
        )
    return max(needed)

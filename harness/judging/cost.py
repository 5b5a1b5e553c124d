"""How many seeds a verdict would take, and what would settle an inconclusive one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from harness.base.findings import (
    BaselineWouldHelp,
    Finding,
    RareCollapsePossible,
    SuiteGateWouldHelp,
    WatchingWouldHelp,
)
from harness.base.suite import Policy
from harness.judging.inference import MOST_SEEDS, seeds_to_resolve, unseen_rate
from harness.judging.scores import FINAL, MEASURES, Scores
from harness.judging.significance import MEASURE_SHARES, level_for_each
from harness.judging.statistics import (
    Statistics,
    allowed_drop,
    analyze_scores,
    averaged_rows,
    different_seeds,
)
from harness.judging.verdict import decide

DEFAULT_MAX_SEEDS = 20
RELIABLY = 0.9
SURELY = 0.975  # for each of several cases, since a pass needs all of them at once


def seeds_to_pass(evidence: Mapping[str, Scores], policy: Policy) -> dict[str, int]:
    """By row that is not watched: the head's seeds with which each interval reliably clears."""
    gated = {name: env for name, env in evidence.items() if not env.watched}
    power = SURELY if len(gated) > 1 else RELIABLY
    seeds = {
        name: max(
            _seeds(env, env.drops(allowed_drop(env, policy))[m], m, policy.tail, power)
            for m in MEASURES
        )
        for name, env in gated.items()
    }
    for rows in averaged_rows(evidence, policy).values() if policy.gate == "suite" else ():
        spreads = np.array([env.spreads for env in rows.values()])  # [rows, measures]
        margin = float(np.mean([env.margin for env in rows.values()]))
        baseline = min(len(env.before) for env in rows.values())
        deviation = np.linalg.norm(spreads, axis=0).max() / len(rows)
        most = seeds_to_resolve(margin, deviation, policy.tail, baseline, RELIABLY)
        for name, share in zip(rows, shares_of_seeds(spreads.max(1)), strict=True):
            seeds[name] = max(seeds[name], int(np.ceil(share * most)))
    return seeds


def seeds_to_catch(env: Scores, drop: float, rows: int, policy: Policy) -> int:
    """The head's seeds that reliably show a drop of this share on one of so many rows."""
    levels = level_for_each(rows, policy) * MEASURE_SHARES
    return min(_seeds(env, drop * env.scales[m], m, levels[m], RELIABLY) for m in MEASURES)


def _seeds(env: Scores, drop: float, measure: int, level: float, power: float) -> int:
    deviation = env.before[:, measure].std(ddof=1)
    return seeds_to_resolve(drop, deviation, level, len(env.before), power)


def shares_of_seeds(spreads: np.ndarray) -> np.ndarray:
    """Of the noisiest case's seeds. Neyman's allocation gives a mean the least variance."""
    return spreads / (spreads.max() or 1)


def cases_to_watch(evidence: Mapping[str, Scores], policy: Policy) -> list[str]:
    """The noisiest cases, as few as bring a pass within reach, and never more than half."""
    policy = replace(policy, gate="suite")
    gated = {name: env for name, env in evidence.items() if not env.watched}
    noisiest_first = sorted(gated.values(), key=lambda env: -env.spreads.max())
    candidates = list(dict.fromkeys(env.case for env in noisiest_first))
    costs = []
    for count in range(len(candidates) // 2 + 1):
        kept = {name: env for name, env in gated.items() if env.case not in candidates[:count]}
        costs.append(max(seeds_to_pass(kept, policy).values(), default=0))
        if costs[-1] <= (policy.max_seeds or DEFAULT_MAX_SEEDS):
            return candidates[:count]
    # Nothing is enough, so a case is given up only where that halves the cost.
    return candidates[: int(np.argmin([cost * 2**count for count, cost in enumerate(costs)]))]


def advise(
    evidence: Mapping[str, Scores],
    statistics: Statistics,
    policy: Policy,
    findings: Sequence[Finding],
    can_store: bool,
) -> Iterator[Finding]:
    """`can_store`: the before side is code, of which `baseline` could run more seeds."""
    fewest = min(map(len, statistics.head_seeds.values()), default=0)
    verdict = decide(statistics, None, findings, policy.strict).verdict
    if verdict in ("pass", "improvement") and policy.max_seeds and fewest:
        seeds = different_seeds(statistics.head_seeds)
        yield RareCollapsePossible(seeds, unseen_rate(seeds), unseen_rate(fewest))

    gated = {name: env for name, env in evidence.items() if not env.watched}
    changed = {name: env for name, env in gated.items() if env.testable}
    if (
        not statistics.seeds_needed
        or not changed
        or any(env.pass_blocked for env in gated.values())
    ):
        return

    stored = min(len(env.before) for env in changed.values())
    if can_store and stored < statistics.seeds_needed * 2 and statistics.seeds_needed < MOST_SEEDS:
        wanted = max(DEFAULT_MAX_SEEDS, 2 * stored)
        yield BaselineWouldHelp(stored=stored, wanted=wanted)

    # Asking less of a case that may have fallen would only hide that.
    fallen = {env.case for env in changed.values() if _has_fallen_far(env)}
    if policy.gate == "each" and not fallen and len({env.case for env in gated.values()}) > 1:
        by_mean = analyze_scores(evidence, replace(policy, gate="suite"))
        decision = decide(by_mean, None, findings, policy.strict)
        if not decision.blocker and (by_mean.seeds_needed or 0) < statistics.seeds_needed:
            passes = decision.verdict != "inconclusive"
            yield SuiteGateWouldHelp(passes=passes, guard=policy.guard)

    if noisy := [case for case in cases_to_watch(changed, policy) if case not in fallen]:
        yield WatchingWouldHelp(cases=noisy, already_watched=policy.watch)


def _has_fallen_far(env: Scores) -> bool:
    final = env.differences[FINAL]
    return bool(final.estimate < -max(env.margin * env.scales[FINAL], 1.5 * final.error))

"""Estimate how many seeds a verdict would take, and advise on an inconclusive one."""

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
RELIABLY = 0.9  # the statistical power for which seeds are estimated
SURELY = 0.975  # the power for each of several cases, since all of them must pass at once


def seeds_to_pass(evidence: Mapping[str, Scores], policy: Policy) -> dict[str, int]:
    """Return, for each row that is not watched, the head's seeds with which it reliably passes."""
    gated = {name: scores for name, scores in evidence.items() if not scores.watched}
    power = SURELY if len(gated) > 1 else RELIABLY
    seeds = {
        name: max(
            _seeds(scores, scores.drops(allowed_drop(scores, policy))[m], m, policy.tail, power)
            for m in MEASURES
        )
        for name, scores in gated.items()
    }
    for rows in averaged_rows(evidence, policy).values() if policy.gate == "suite" else ():
        spreads = np.array([scores.spreads for scores in rows.values()])  # [rows, measures]
        margin = float(np.mean([scores.margin for scores in rows.values()]))
        baseline = min(len(scores.before) for scores in rows.values())
        deviation = np.linalg.norm(spreads, axis=0).max() / len(rows)
        most = seeds_to_resolve(margin, deviation, policy.tail, baseline, RELIABLY)
        for name, share in zip(rows, shares_of_seeds(spreads.max(1)), strict=True):
            seeds[name] = max(seeds[name], int(np.ceil(share * most)))
    return seeds


def seeds_to_catch(scores: Scores, drop: float, rows: int, policy: Policy) -> int:
    """Return the head's seeds that reliably detect this relative drop on one of `rows` rows."""
    levels = level_for_each(rows, policy) * MEASURE_SHARES
    return min(_seeds(scores, drop * scores.scales[m], m, levels[m], RELIABLY) for m in MEASURES)


def _seeds(scores: Scores, drop: float, measure: int, level: float, power: float) -> int:
    deviation = scores.before[:, measure].std(ddof=1)
    return seeds_to_resolve(drop, deviation, level, len(scores.before), power)


def shares_of_seeds(spreads: np.ndarray) -> np.ndarray:
    """Return each case's seeds as a fraction of the noisiest case's, by Neyman allocation."""
    return spreads / (spreads.max() or 1)


def cases_to_watch(evidence: Mapping[str, Scores], policy: Policy) -> list[str]:
    """Return the fewest noisy cases whose watching makes a pass affordable, up to half of all."""
    policy = replace(policy, gate="suite")
    gated = {name: scores for name, scores in evidence.items() if not scores.watched}
    noisiest_first = sorted(gated.values(), key=lambda scores: -scores.spreads.max())
    candidates = list(dict.fromkeys(scores.case for scores in noisiest_first))
    costs = []
    for count in range(len(candidates) // 2 + 1):
        kept = {
            name: scores for name, scores in gated.items() if scores.case not in candidates[:count]
        }
        costs.append(max(seeds_to_pass(kept, policy).values(), default=0))
        if costs[-1] <= (policy.max_seeds or DEFAULT_MAX_SEEDS):
            return candidates[:count]
    # No choice makes a pass affordable, so watch another case only if that halves the cost.
    return candidates[: int(np.argmin([cost * 2**count for count, cost in enumerate(costs)]))]


def advise(
    evidence: Mapping[str, Scores],
    statistics: Statistics,
    policy: Policy,
    findings: Sequence[Finding],
    can_store: bool,
) -> Iterator[Finding]:
    """Yield advice on the verdict, such as settings with which a pass would take fewer seeds.

    `can_store` says whether `curvediff baseline` could add seeds to the before side.
    """
    fewest = min(map(len, statistics.head_seeds.values()), default=0)
    verdict = decide(statistics, None, findings, policy.strict).verdict
    if verdict in ("pass", "improvement") and policy.max_seeds and fewest:
        seeds = different_seeds(statistics.head_seeds)
        yield RareCollapsePossible(seeds, unseen_rate(seeds), unseen_rate(fewest))

    gated = {name: scores for name, scores in evidence.items() if not scores.watched}
    changed = {name: scores for name, scores in gated.items() if scores.testable}
    if (
        not statistics.seeds_needed
        or not changed
        or any(scores.pass_blocked for scores in gated.values())
    ):
        return

    stored = min(len(scores.before) for scores in changed.values())
    if can_store and stored < statistics.seeds_needed * 2 and statistics.seeds_needed < MOST_SEEDS:
        wanted = max(DEFAULT_MAX_SEEDS, 2 * stored)
        yield BaselineWouldHelp(stored=stored, wanted=wanted)

    # Never advise looser settings for a case that may have regressed.
    fallen = {scores.case for scores in changed.values() if _has_fallen_far(scores)}
    if policy.gate == "each" and not fallen and len({scores.case for scores in gated.values()}) > 1:
        by_mean = analyze_scores(evidence, replace(policy, gate="suite"))
        decision = decide(by_mean, None, findings, policy.strict)
        if not decision.blocker and (by_mean.seeds_needed or 0) < statistics.seeds_needed:
            passes = decision.verdict != "inconclusive"
            yield SuiteGateWouldHelp(passes=passes, guard=policy.guard)

    if noisy := [case for case in cases_to_watch(changed, policy) if case not in fallen]:
        yield WatchingWouldHelp(cases=noisy, already_watched=policy.watch)


def _has_fallen_far(scores: Scores) -> bool:
    final = scores.differences[FINAL]
    return bool(final.estimate < -max(scores.margin * scores.scales[FINAL], 1.5 * final.error))

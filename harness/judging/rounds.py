"""Adding seeds in rounds until there is a verdict, for `check`, `bisect` and their calibration."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.base.errors import UserError
from harness.base.findings import AllSeedsEqual
from harness.base.runs import Side
from harness.base.suite import Policy
from harness.judging.cost import shares_of_seeds
from harness.judging.policy import policy_for
from harness.judging.result import CaseResult, Estimate, Result
from harness.judging.sides import judge

SEEDS_AT_EACH_LOOK = (3, 5, 8, 12, 20, 35, 60, 100)
MAX_SEEDS = 1_000
# About Pocock's level for five looks, so that looking again does not make a pass cheap.
REPEATED_TAIL = 0.0125
SUSPICION = 2 / 3  # of the way from no change to an interval that excludes it


SeedCounts = dict[str, int]  # by case


def looks(max_seeds: int, min_seeds: int = 1) -> list[int]:
    """The most seeds that a case has at each test of the sides."""
    if not 1 <= max_seeds <= MAX_SEEDS:
        raise UserError(f"--max-seeds must be from 1 to {MAX_SEEDS:,}, not {max_seeds}.")
    if not 1 <= min_seeds <= max_seeds:
        raise UserError(
            f"--min-seeds must be from 1 to --max-seeds, which is {max_seeds}, not {min_seeds}."
        )
    counts = sorted({min_seeds, *SEEDS_AT_EACH_LOOK, max_seeds})
    return [seeds for seeds in counts if max(min_seeds, 2) <= seeds <= max_seeds]


class Rounds:
    """One seed first, which can only show the sides identical or broken; then each look."""

    def __init__(self, cases: list[str], max_seeds: int, min_seeds: int = 1) -> None:
        self.max_seeds, self.min_seeds = max_seeds, min_seeds
        self.later_looks = [seeds for seeds in looks(max_seeds, min_seeds) if seeds > min_seeds]
        self.seeds: SeedCounts = dict.fromkeys(cases, min_seeds)  # of the round that is to be run
        self.is_over = False

    def judge(self, before: Side, after: Side, strict: bool = False) -> Result:
        """Judge the round that has been run, and set `seeds` for the next, if there is one."""
        policy = replace(policy_for(before, after), strict=strict)
        policy = policy_for_rounds(policy, self.max_seeds, self.min_seeds)
        result = judge(before, after, policy, in_rounds=True)
        upcoming = _next_seeds(
            result, self.seeds, self.later_looks.pop(0) if self.later_looks else 0
        )
        self.is_over, self.seeds = upcoming == self.seeds, upcoming
        return result


def policy_for_rounds(policy: Policy, max_seeds: int, min_seeds: int = 1) -> Policy:
    """Each look gets an equal share of the false alarms, whether or not it is reached."""
    policy = replace(policy, max_seeds=max_seeds)
    count = len(looks(max_seeds, min_seeds))
    if count <= 1:
        return policy
    return replace(policy, false_alarms=policy.false_alarms / count, tail=REPEATED_TAIL)


def _next_seeds(result: Result, seeds: SeedCounts, look: int) -> SeedCounts:
    """How many each case is to have at this look, after a round in which it had `seeds`.

    Both sides are asked for the same count. A further seed narrows an interval most on the side
    that has fewer, so a stored baseline grows only once the head has caught up with it.
    """
    if result.verdict in ("broken", "regression", "identical"):
        return seeds
    counts = dict(seeds)
    envs = [env for env in result.rows if env.case in counts and _can_use_seeds(env)]
    wishes = [
        *((env.case, look) for env in envs if counts[env.case] == 1 or _is_undecided(env)),
        *_wishes_of_means(result, [env for env in envs if not env.problem], look),
    ]
    if result.statistics.seeds_missing:
        cases = {env.case for env in envs if not env.problem} & result.statistics.head_seeds.keys()
        more = math.ceil(result.statistics.seeds_missing / max(len(cases), 1))
        wishes += [(case, counts[case] + more) for case in cases]
    for case, wish in wishes:
        counts[case] = max(counts[case], min(wish, look))
    return counts


def _can_use_seeds(env: CaseResult) -> bool:
    ignores_seed = env.problem is not None and isinstance(env.problem, AllSeedsEqual)
    return env.verdict != "identical" and bool(env.changes) and not ignores_seed


def _is_undecided(env: CaseResult) -> bool:
    """Whether more seeds of this case could end in a pass, or may well end in a regression."""
    if env.holds_up_pass and env.problem:
        return env.estimates_large_drop
    if env.holds_up_pass:
        return True
    return env.verdict == "inconclusive" and any(_looks_worse(c, env.sign) for c in env.changes)


def _looks_worse(change: Estimate, sign: int) -> bool:
    half_width = (change.high - change.low) / 2
    return -sign * change.estimate > max(change.margin / 2, SUSPICION * half_width)


def _wishes_of_means(
    result: Result, envs: list[CaseResult], look: int
) -> Iterator[tuple[str, int]]:
    """While a mean is open, its cases get seeds in proportion to how far their seeds spread."""
    for mean in result.means if result.policy.gate == "suite" else ():
        members = [env for env in envs if env.name in mean.names and env.changes[0].has_interval]
        if members and not mean.ruled_out:
            shares = shares_of_seeds(np.array([_spread(env) for env in members]))
            yield from ((e.case, math.ceil(s * look)) for e, s in zip(members, shares, strict=True))


def _spread(env: CaseResult) -> float:
    """The widest standard deviation of either side and either measure, as a share."""
    deviations = np.maximum(env.before.scores.std(0, ddof=1), env.after.scores.std(0, ddof=1))
    return float((deviations / [change.scale for change in env.changes]).max())

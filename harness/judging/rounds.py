"""Add seeds in rounds until there is a verdict. `check` and `bisect` both use this."""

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
# Roughly Pocock's level for five interim tests, so that retesting does not add false passes.
REPEATED_TAIL = 0.0125
SUSPICION = 2 / 3  # a drop of this fraction of the interval's half-width earns more seeds


SeedCounts = dict[str, int]  # by case


def looks(max_seeds: int, min_seeds: int = 1) -> list[int]:
    """Return the largest number of seeds per case at each interim test ("look") of a check."""
    if not 1 <= max_seeds <= MAX_SEEDS:
        raise UserError(f"--max-seeds must be from 1 to {MAX_SEEDS:,}, not {max_seeds}.")
    if not 1 <= min_seeds <= max_seeds:
        raise UserError(
            f"--min-seeds must be from 1 to --max-seeds, which is {max_seeds}, not {min_seeds}."
        )
    counts = sorted({min_seeds, *SEEDS_AT_EACH_LOOK, max_seeds})
    return [seeds for seeds in counts if max(min_seeds, 2) <= seeds <= max_seeds]


class Rounds:
    """Tracks the seeds of each round of a check.

    By default the first round has one seed, which can only show that the sides are identical or
    broken. Each later round is one statistical test, with more seeds.
    """

    def __init__(self, cases: list[str], max_seeds: int, min_seeds: int = 1) -> None:
        self.max_seeds, self.min_seeds = max_seeds, min_seeds
        self.later_looks = [seeds for seeds in looks(max_seeds, min_seeds) if seeds > min_seeds]
        self.seeds: SeedCounts = dict.fromkeys(cases, min_seeds)  # for the next round to run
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
    """Return the policy for one round, dividing the false alarm rate among all possible rounds."""
    policy = replace(policy, max_seeds=max_seeds)
    count = len(looks(max_seeds, min_seeds))
    if count <= 1:
        return policy
    return replace(policy, false_alarms=policy.false_alarms / count, tail=REPEATED_TAIL)


def _next_seeds(result: Result, seeds: SeedCounts, look: int) -> SeedCounts:
    """Return each case's number of seeds for the next round, which is at most `look`.

    Both sides are asked for the same number. Another seed narrows the interval most on the side
    that has fewer, so a stored baseline grows only once the head has caught up with it.
    """
    if result.verdict in ("broken", "regression", "identical"):
        return seeds
    counts = dict(seeds)
    rows = [row for row in result.rows if row.case in counts and _can_use_seeds(row)]
    requests = [
        *((row.case, look) for row in rows if counts[row.case] == 1 or _is_undecided(row)),
        *_requests_for_means(result, [row for row in rows if not row.problem], look),
    ]
    if result.statistics.seeds_missing:
        cases = {row.case for row in rows if not row.problem} & result.statistics.head_seeds.keys()
        more = math.ceil(result.statistics.seeds_missing / max(len(cases), 1))
        requests += [(case, counts[case] + more) for case in cases]
    for case, request in requests:
        counts[case] = max(counts[case], min(request, look))
    return counts


def _can_use_seeds(row: CaseResult) -> bool:
    ignores_seed = row.problem is not None and isinstance(row.problem, AllSeedsEqual)
    return row.verdict != "identical" and bool(row.changes) and not ignores_seed


def _is_undecided(row: CaseResult) -> bool:
    """Return whether more seeds of a row could lead to a pass, or may show a regression."""
    if row.holds_up_pass and row.problem:
        return row.estimates_large_drop
    if row.holds_up_pass:
        return True
    return row.verdict == "inconclusive" and any(_looks_worse(c, row.sign) for c in row.changes)


def _looks_worse(change: Estimate, sign: int) -> bool:
    half_width = (change.high - change.low) / 2
    return -sign * change.estimate > max(change.margin / 2, SUSPICION * half_width)


def _requests_for_means(
    result: Result, rows: list[CaseResult], look: int
) -> Iterator[tuple[str, int]]:
    """Yield seed counts for the cases of each undecided mean, in proportion to their spread."""
    for mean in result.means if result.policy.gate == "suite" else ():
        members = [row for row in rows if row.name in mean.names and row.changes[0].has_interval]
        if members and not mean.ruled_out:
            shares = shares_of_seeds(np.array([_spread(row) for row in members]))
            yield from (
                (row.case, math.ceil(s * look)) for row, s in zip(members, shares, strict=True)
            )


def _spread(row: CaseResult) -> float:
    """Return a row's largest relative standard deviation, over both sides and both measures."""
    deviations = np.maximum(row.before.scores.std(0, ddof=1), row.after.scores.std(0, ddof=1))
    return float((deviations / [change.scale for change in row.changes]).max())

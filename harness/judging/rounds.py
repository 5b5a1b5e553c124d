"""Adding seeds in rounds until there is a verdict, for `check`, `bisect` and their calibration."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.runs import Side
from harness.judging.cost import shares_of_seeds
from harness.judging.policy import Rule
from harness.judging.result import CaseJudgement, Estimate, Judgement
from harness.judging.sides import compare_sides, rule_for

SEEDS_AT_EACH_LOOK = (3, 5, 8, 12, 20, 35, 60, 100)
MAX_SEEDS = 1_000
# About Pocock's level for five looks, so that looking again does not make a pass cheap.
REPEATED_TAIL = 0.0125
SUSPICION = 2 / 3  # of the way from no change to an interval that excludes it


class Seeds(NamedTuple):
    """How many each side is to have. The before side may bring more, if it has them stored."""

    before: int
    after: int


SeedCounts = dict[str, Seeds]  # by case


@dataclass(frozen=True)
class Round:
    number: int
    judgement: Judgement
    seeds: SeedCounts
    upcoming: SeedCounts | None  # None if this round is the last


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


def rule_for_rounds(rule: Rule, max_seeds: int, min_seeds: int = 1) -> Rule:
    """Each look gets an equal share of the false alarms, whether or not it is reached."""
    rule = replace(rule, max_seeds=max_seeds)
    count = len(looks(max_seeds, min_seeds))
    if count <= 1:
        return rule
    return replace(rule, false_alarms=rule.false_alarms / count, tail=REPEATED_TAIL)


def play_rounds(
    get_sides: Callable[[SeedCounts], tuple[Side, Side]],
    cases: list[str],
    max_seeds: int,
    min_seeds: int = 1,
) -> Iterator[Round]:
    """One seed first, which can only show the sides identical or broken; then each look.

    Both sides are asked for the same count. A further seed narrows an interval most on the side
    that has fewer, so a stored baseline grows only once the head has caught up with it.
    """
    later_looks = [seeds for seeds in looks(max_seeds, min_seeds) if seeds > min_seeds]
    seeds = dict.fromkeys(cases, Seeds(min_seeds, min_seeds))
    for number, look in enumerate([*later_looks, None], start=1):
        before, after = get_sides(seeds)
        rule = rule_for_rounds(rule_for(before, after), max_seeds, min_seeds)
        judgement = compare_sides(before, after, rule, in_rounds=True)
        upcoming = _next_seeds(judgement, seeds, look) if look else seeds
        if upcoming == seeds:
            yield Round(number, judgement, seeds, None)
            return
        yield Round(number, judgement, seeds, upcoming)
        seeds = upcoming


def _next_seeds(judgement: Judgement, seeds: SeedCounts, look: int) -> SeedCounts:
    if judgement.verdict in ("broken", "regression", "identical"):
        return seeds
    counts = {case: count.after for case, count in seeds.items()}
    envs = [env for env in judgement.envs if env.case in counts and _can_use_seeds(env)]
    wishes = [
        *((env.case, look) for env in envs if counts[env.case] == 1 or _is_undecided(env)),
        *_wishes_of_means(judgement, [env for env in envs if not env.problem], look),
    ]
    if judgement.runs_missing:
        cases = {env.case for env in envs if not env.problem} & judgement.head_runs.keys()
        more = math.ceil(judgement.runs_missing / max(len(cases), 1))
        wishes += [(case, counts[case] + more) for case in cases]
    for case, wish in wishes:
        counts[case] = max(counts[case], min(wish, look))
    return {case: Seeds(count, count) for case, count in counts.items()}


def _can_use_seeds(env: CaseJudgement) -> bool:
    ignores_seed = env.problem is not None and env.problem.kind == "one_curve"
    return env.verdict != "identical" and bool(env.changes) and not ignores_seed


def _is_undecided(env: CaseJudgement) -> bool:
    """Whether more seeds of this case could end in a pass, or may well end in a regression."""
    if env.holds_up_pass and env.problem:
        return any(-env.sign * change.estimate > change.margin for change in env.changes)
    if env.holds_up_pass:
        return True
    return env.verdict == "inconclusive" and any(_looks_worse(c, env.sign) for c in env.changes)


def _looks_worse(change: Estimate, sign: int) -> bool:
    half_width = (change.high - change.low) / 2
    return -sign * change.estimate > max(change.margin / 2, SUSPICION * half_width)


def _wishes_of_means(
    judgement: Judgement, envs: list[CaseJudgement], look: int
) -> Iterator[tuple[str, int]]:
    """While a mean is open, its cases get seeds in proportion to how far their seeds spread."""
    for mean in judgement.means if judgement.rule.gate == "suite" else ():
        members = [env for env in envs if env.name in mean.names and env.changes[0].has_interval]
        if members and not mean.ruled_out:
            shares = shares_of_seeds(np.array([_spread(env) for env in members]))
            yield from ((e.case, math.ceil(s * look)) for e, s in zip(members, shares, strict=True))


def _spread(env: CaseJudgement) -> float:
    """The widest standard deviation of either side and either measure, as a share."""
    deviations = np.maximum(env.before.scores.std(0, ddof=1), env.after.scores.std(0, ddof=1))
    return float((deviations / [change.scale for change in env.changes]).max())

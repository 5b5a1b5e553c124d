"""Which changes are more than seed noise. All tests together keep to `Policy.false_alarms`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.base.suite import Policy
from harness.judging.inference import false_discovery_cutoff, pooled_p_values, ranks
from harness.judging.lucky_splits import could_be_lucky_splits
from harness.judging.scores import AREA, FINAL, MEASURES, Scores

MEASURE_SHARES = np.array([0.75, 0.25])  # of the false alarms that one case's tests may raise
# Of all false alarms. What they leave is slack for scores that are far from normal.
POOLED_SHARE, CASES_SHARE = 0.5, 0.4
LONE_SHARE = 0.7  # one case has no pooled test
LUCKY_SPLIT_SHARE = 0.4
NAMING_RATE = 0.05


class PooledDrop(NamedTuple):
    """What fell across cases."""

    group: str
    measure: int


@dataclass(frozen=True)
class Significance:
    level: float  # for each case, both measures together
    fallen: dict[str, int]  # the measure that shows it, by row
    risen: dict[str, int]
    could_be_luck: set[str]
    pooled_drop: PooledDrop | None
    pooled_gain: bool


def level_for_each(rows: int, policy: Policy) -> float:
    return policy.false_alarms * (CASES_SHARE / rows if rows > 1 else LONE_SHARE)


def find_changes(evidence: Mapping[str, Scores], policy: Policy) -> Significance:
    tested = {name: env for name, env in evidence.items() if env.testable}
    level = level_for_each(len(tested), policy)
    drops = {name: _p_of_drop(env) for name, env in tested.items()}
    gains = {name: _p_of_gain(env) for name, env in tested.items()}
    pooled_drop, pooled_gain = _pooled_by_group(tested, policy)

    suspects = {name for name, p in drops.items() if p.min() <= level}
    could_be_luck = all(
        could_be_lucky_splits(
            [name for name in suspects if drops[name][measure] <= level],
            measure,
            tested,
            LUCKY_SPLIT_SHARE * policy.false_alarms,
        )
        for measure in MEASURES
    )
    fallen, cutoff = set() if could_be_luck else set(suspects), 0.0
    if fallen or pooled_drop:
        # The alarm is already raised, so naming the cases behind it cannot raise another.
        cutoff = false_discovery_cutoff([p.min() for p in drops.values()], NAMING_RATE)
        cutoff = min(cutoff, policy.tail / MEASURE_SHARES[FINAL])
        fallen |= {name for name, p in drops.items() if p.min() <= cutoff}

    return Significance(
        level=level,
        fallen={name: _clearest(drops[name], max(level, cutoff)) for name in fallen},
        risen={name: _clearest(p, level) for name, p in gains.items() if p.min() <= level},
        could_be_luck=suspects - fallen,
        pooled_drop=pooled_drop,
        pooled_gain=pooled_gain,
    )


def _p_of_drop(env: Scores) -> np.ndarray:
    """[2], each scaled by its share so that the smaller stands for both."""
    is_large = np.array([d.estimate for d in env.differences]) <= -env.margin / 2 * env.scales
    p = np.array([env.p_drop(measure) for measure in MEASURES])
    return np.where(is_large, p / MEASURE_SHARES, 1)


def _p_of_gain(env: Scores) -> np.ndarray:
    return np.array([(difference / -1).p_drop() for difference in env.differences]) / MEASURE_SHARES


def _clearest(p: np.ndarray, level: float) -> int:
    """The final score is easier to read, so it is named wherever it is enough."""
    return FINAL if p[FINAL] <= max(level, p[AREA]) else AREA


def _pooled_by_group(
    tested: Mapping[str, Scores], policy: Policy
) -> tuple[PooledDrop | None, bool]:
    """What fell across cases, if anything, and whether anything rose."""
    groups = defaultdict(list)
    for name in sorted(name for name, env in tested.items() if not env.accepted):
        groups[tested[name].group].append(tested[name])
    pools = {group: envs for group, envs in groups.items() if len(envs) > 1}
    results = {
        group: _pooled(envs, policy.false_alarms * POOLED_SHARE / len(pools))
        for group, envs in pools.items()
    }
    drops = [PooledDrop(group, fell) for group, (fell, _) in results.items() if fell is not None]
    return next(iter(drops), None), any(rose for _, rose in results.values())


def _pooled(envs: list[Scores], level: float) -> tuple[int | None, bool]:
    pairs, weights = zip(*map(_scores_and_ranks, envs), strict=True)
    p_values = pooled_p_values(pairs, np.array(weights), [env.units for env in envs], level)
    p_down, p_up = (p.reshape(-1, len(MEASURES)).min(0) for p in p_values)
    changes = np.array([[difference.estimate for difference in env.differences] for env in envs])
    relative = (changes / np.maximum([env.scales for env in envs], 1e-100)).clip(-1, 1)
    # One wild case can sway the mean, and a drop on a minority leaves the median.
    size = np.minimum(relative.mean(0), np.median(relative, axis=0))
    fell = (p_down <= level) & (size <= -min(env.margin for env in envs) / 2)
    return (int(fell.argmax()) if fell.any() else None), bool((p_up <= level).any())


def _scores_and_ranks(env: Scores) -> tuple[list[np.ndarray], np.ndarray]:
    """Each side's [seeds, 4] for the pooled test, and the [4] weights.

    Scores show that some seeds collapsed. Ranks show that all of them slipped, even where one
    stray seed swamps the variance; there, a case too noisy to show such a slip counts for less.
    """
    scores = np.vstack([env.before, env.after])
    slip = 2 * env.margin * (env.score_range or np.abs(scores.mean(0)))
    rank_weights = np.minimum(1, slip / np.maximum(scores.std(0), 1e-100))
    sides = np.split(np.hstack([scores, ranks(scores)]), [len(env.before)])
    return sides, np.r_[np.ones(len(MEASURES)), rank_weights]

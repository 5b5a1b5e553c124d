"""Test which changes exceed seed noise. All of the tests share `Policy.false_alarms`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.base.suite import Policy
from harness.judging.inference import false_discovery_cutoff, pooled_p_values, ranks
from harness.judging.lucky_splits import could_be_lucky_splits
from harness.judging.scores import AREA, FINAL, MEASURES, Scores

MEASURE_SHARES = np.array([0.75, 0.25])  # each measure's share of one row's false alarm rate
# Shares of the total false alarm rate. The remainder is slack for scores that are far from normal.
POOLED_SHARE, CASES_SHARE = 0.5, 0.4
LONE_SHARE = 0.7  # the share of a single row, which needs no pooled test
LUCKY_SPLIT_SHARE = 0.4
NAMING_RATE = 0.05


class PooledDrop(NamedTuple):
    """The metric and measure in which all cases together show a drop."""

    group: str
    measure: int


@dataclass(frozen=True)
class Significance:
    """The rows whose drop or gain is statistically significant."""

    level: float  # the significance level of each row, for both measures together
    fallen: dict[str, int]  # by row name, the measure that shows the drop
    risen: dict[str, int]
    could_be_luck: set[str]
    pooled_drop: PooledDrop | None
    pooled_gain: bool


def level_for_each(rows: int, policy: Policy) -> float:
    """Return the significance level of each row's test, when this many rows are tested."""
    return policy.false_alarms * (CASES_SHARE / rows if rows > 1 else LONE_SHARE)


def find_changes(evidence: Mapping[str, Scores], policy: Policy) -> Significance:
    """Test each row, and each metric over all of its cases, for a drop and for a gain."""
    tested = {name: row for name, row in evidence.items() if row.testable}
    level = level_for_each(len(tested), policy)
    drops = {name: _p_of_drop(row) for name, row in tested.items()}
    gains = {name: _p_of_gain(row) for name, row in tested.items()}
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
        # The verdict is already a regression, so naming more cases adds no false alarm.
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


def _p_of_drop(row: Scores) -> np.ndarray:
    """Return both measures' p-values of a drop, each divided by its share of the level.

    A drop of less than half of the margin gets 1, because it is too small to matter.
    """
    is_large = np.array([d.estimate for d in row.differences]) <= -row.margin / 2 * row.scales
    p = np.array([row.p_drop(measure) for measure in MEASURES])
    return np.where(is_large, p / MEASURE_SHARES, 1)


def _p_of_gain(row: Scores) -> np.ndarray:
    return np.array([(difference / -1).p_drop() for difference in row.differences]) / MEASURE_SHARES


def _clearest(p: np.ndarray, level: float) -> int:
    """Return the measure to report. The final score is preferred, as it is easier to read."""
    return FINAL if p[FINAL] <= max(level, p[AREA]) else AREA


def _pooled_by_group(
    tested: Mapping[str, Scores], policy: Policy
) -> tuple[PooledDrop | None, bool]:
    """Test each metric over all its cases. Returns any drop, and whether there is a gain."""
    groups = defaultdict(list)
    for name in sorted(name for name, row in tested.items() if not row.accepted):
        groups[tested[name].group].append(tested[name])
    pools = {group: rows for group, rows in groups.items() if len(rows) > 1}
    results = {
        group: _pooled(rows, policy.false_alarms * POOLED_SHARE / len(pools))
        for group, rows in pools.items()
    }
    drops = [PooledDrop(group, fell) for group, (fell, _) in results.items() if fell is not None]
    return next(iter(drops), None), any(rose for _, rose in results.values())


def _pooled(rows: list[Scores], level: float) -> tuple[int | None, bool]:
    """Return the measure in which these rows together fell, if any, and whether they rose."""
    pairs, weights = zip(*map(_scores_and_ranks, rows), strict=True)
    p_values = pooled_p_values(pairs, np.array(weights), [row.units for row in rows], level)
    p_down, p_up = (p.reshape(-1, len(MEASURES)).min(0) for p in p_values)
    changes = np.array([[difference.estimate for difference in row.differences] for row in rows])
    relative = (changes / np.maximum([row.scales for row in rows], 1e-100)).clip(-1, 1)
    # Use the lower of two sizes: an outlier can hide a drop from the mean, and a drop on a minority
    # of the cases does not move the median.
    size = np.minimum(relative.mean(0), np.median(relative, axis=0))
    fell = (p_down <= level) & (size <= -min(row.margin for row in rows) / 2)
    return (int(fell.argmax()) if fell.any() else None), bool((p_up <= level).any())


def _scores_and_ranks(row: Scores) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each side's scores and ranks, as [seeds, 4], and the 4 columns' weights.

    Scores reveal a collapse of some seeds. Ranks reveal a small drop in all seeds, even if one
    outlier dominates the variance. The ranks of a very noisy case get less weight.
    """
    scores = np.vstack([row.before, row.after])
    slip = 2 * row.margin * (row.score_range or np.abs(scores.mean(0)))
    rank_weights = np.minimum(1, slip / np.maximum(scores.std(0), 1e-100))
    sides = np.split(np.hstack([scores, ranks(scores)]), [len(row.before)])
    return sides, np.r_[np.ones(len(MEASURES)), rank_weights]

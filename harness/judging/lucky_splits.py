"""Recognize drops that may be no more than a lucky split of a few seeds.

Some cases have two peaks: a seed either learns the task or does not. With three seeds a side, all
of the base's seeds land on the upper peak and all of the head's on the lower one time in 64. A
t-test then sees two tight clusters far apart, and is sure of a drop.

The other cases show whether the suite has such peaks. Only their base seeds are examined, because
a gap in the head's scores may be the work of the change, and one real drop must not excuse another.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy.special import pdtrc, stdtr

from harness.judging.scores import Scores

PEAKS_LEVEL = 0.025  # of the t-test that calls two clusters of base seeds separate peaks
SIMILAR_GAP = 0.75  # peaks can explain a drop if they are at least this share of it apart
# One low seed may be a rare collapse, which would hardly ever strike all of the head's seeds.
STRAY_SEED_WEIGHT = 0.5


def could_be_lucky_splits(
    suspects: Iterable[str], measure: int, cases: Mapping[str, Scores], level: float
) -> bool:
    """Return whether lucky splits explain all of the suspected drops with a chance above `level`.

    `suspects` names the cases whose t-test shows a drop in this measure. The largest drop needs
    one lucky split of its size, the second largest needs two of its size, and so on. A further
    drop, or a larger one, therefore never makes luck more likely.
    """
    sizes = {name: _relative_drop(cases[name], measure) for name in sorted(suspects)}
    for larger_drops, name in enumerate(sorted(sizes, key=sizes.__getitem__, reverse=True)):
        expected_splits = sum(
            _expected_splits(other, measure, SIMILAR_GAP * sizes[name])
            for other_name, other in cases.items()
            if other_name != name and other.group == cases[name].group
        )
        if pdtrc(larger_drops, expected_splits) <= level:  # the upper tail of a Poisson count
            return False
    return True


def _relative_drop(case: Scores, measure: int) -> float:
    return _relative_gap(case.before[:, measure].mean(), case.after[:, measure].mean(), case)


def _relative_gap(high: float, low: float, case: Scores) -> float:
    """Return `high - low` as a share, at most 1, of the score range or of the larger magnitude."""
    return min((high - low) / (case.score_range or max(abs(high), abs(low), 1e-100)), 1)


def _expected_splits(case: Scores, measure: int, smallest_gap: float) -> float:
    """Return the number of lucky splits to expect on account of this case's base seeds.

    It is 0 unless they form two tight peaks with at least this relative gap.
    """
    scores = np.sort(case.before[:, measure])
    low, high = np.split(scores, [int(np.diff(scores).argmax()) + 1])
    if _relative_gap(high.mean(), low.mean(), case) < smallest_gap or not _are_peaks(low, high):
        return 0

    # Give the peaks the weights that make a split most likely. Dividing by the chance that the
    # base shows both peaks accounts for the similar cases whose base seeds do not.
    base_seeds, head_seeds = len(case.before), len(case.after)
    upper = base_seeds / (base_seeds + head_seeds)
    split = upper**base_seeds * (1 - upper) ** head_seeds
    both_peaks_show = 1 - upper**base_seeds - (1 - upper) ** base_seeds
    weight = STRAY_SEED_WEIGHT if len(low) == 1 < len(high) else 1
    return weight * split / both_peaks_show


def _are_peaks(low: np.ndarray, high: np.ndarray) -> bool:
    """Return whether a t-test separates two clusters. Two single seeds count as separate."""
    freedom = len(low) + len(high) - 2
    variance = (len(low) * low.var() + len(high) * high.var()) / max(freedom, 1)
    error = (variance * (1 / len(low) + 1 / len(high))) ** 0.5
    return not error or stdtr(freedom, (low.mean() - high.mean()) / error) <= PEAKS_LEVEL

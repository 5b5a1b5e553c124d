"""Find the first logged value that differs between two runs of the same seed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.base.runs import Curve
from harness.judging.computation import Computation, Divergence
from harness.judging.sameness import SCHEDULES, is_clock

ROUNDING = 1e-4  # the relative size of float32 rounding, after a few updates have magnified it
ENOUGH_WHOLE_NUMBERS = 3  # one or two, such as episodes' lengths, can be equal by chance


@dataclass(frozen=True)
class FirstDifference:
    """The first logged value that differs. It is only a hint, as a bug can start out tiny."""

    case: str
    seed: int
    metric: str
    step: float
    before: float
    after: float
    size: float  # relative to the metric's magnitude

    @property
    def is_rounding(self) -> bool:
        return self.size <= ROUNDING


class AlignedSeries(NamedTuple):
    """Two runs' values of one metric, paired point by point."""

    steps: np.ndarray
    before: np.ndarray
    after: np.ndarray
    differs: np.ndarray


def find_first_difference(
    case: str,
    seed: int,
    before: Mapping[str, Curve],
    after: Mapping[str, Curve],
    other_seed: Mapping[str, Curve],
) -> FirstDifference | None:
    """Return where two runs' logs first differ, or None if they are equal or not repeatable.

    `other_seed` has the logs of another seed of the before side, or is empty. It shows which values
    depend on the seed.
    """
    keys = sorted(key for key in before.keys() & after.keys() if not is_clock(key))
    pairs = {key: _pair(before[key], after[key]) for key in keys}
    differences = [
        _first(case, seed, key, pair) for key, pair in pairs.items() if pair.differs.any()
    ]
    if not differences:
        return None
    # The largest of that step's differences, so that a large one is never called rounding.
    first = min(differences, key=lambda difference: (difference.step, -difference.size))
    is_repeatable = any(
        _agree_beyond_chance(key, pair, first.step, other_seed.get(key))
        for key, pair in pairs.items()
    )
    return first if is_repeatable else None


def with_logged_difference(
    computation: Computation | None, first: FirstDifference | None
) -> Computation | None:
    """Describe a computation that lockstep could not follow as changed, if the logs show that.

    This only adds to the explanation in the report. The verdict has already been decided.
    """
    if not computation or computation.status != "unknown" or computation.updates:
        return computation
    if not first or first.is_rounding:
        return computation
    logged = Divergence(first.case, first.seed, None, first.step, first.metric, first.size, True)
    return replace(computation, status="changed", first_difference=logged)


def _pair(old: Curve, new: Curve) -> AlignedSeries:
    """Pair two curves by step if both log at regular intervals, and otherwise in order."""
    if all(len(np.unique(np.diff(curve.steps))) == 1 for curve in (old, new)):
        _, old_indices, new_indices = np.intersect1d(old.steps, new.steps, return_indices=True)
    else:
        old_indices = new_indices = np.arange(min(len(old.steps), len(new.steps)))
    before, after = old.values[old_indices], new.values[new_indices]
    differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
    return AlignedSeries(
        np.minimum(old.steps[old_indices], new.steps[new_indices]), before, after, differs
    )


def _first(case: str, seed: int, key: str, pair: AlignedSeries) -> FirstDifference:
    at = pair.differs.argmax()
    before, after = float(pair.before[at]), float(pair.after[at])
    # A policy loss is a mean of terms that cancel, so its rounding error follows its typical size.
    usual = np.median(np.abs(np.nan_to_num(pair.before)))
    is_finite = np.isfinite(after - before)
    size = abs(after - before) / max(abs(before), abs(after), usual) if is_finite else 1
    return FirstDifference(case, seed, key, float(pair.steps[at]), before, after, float(size))


def _agree_beyond_chance(
    key: str, pair: AlignedSeries, step: float, other_seed: Curve | None
) -> bool:
    """Return whether two runs agree, up to a step, on values that depend on the seed."""
    is_close = np.isclose(pair.before, pair.after, rtol=ROUNDING / 10, atol=0)
    shared = pair.before[np.logical_and.accumulate(is_close) & (pair.steps <= step)]
    if other_seed is not None:
        other_values = other_seed.values[: len(shared)]
        shared = shared[: len(other_values)]
        shared = np.unique(shared[~np.isclose(shared, other_values, rtol=10 * ROUNDING, atol=0)])
    elif SCHEDULES.search(key) or len(shared := np.unique(shared)) < 2:
        return False
    return len(shared) >= ENOUGH_WHOLE_NUMBERS or bool((shared % 1 != 0).any())

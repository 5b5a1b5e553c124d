"""Where two runs of one seed first differ, if the runs are repeatable."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.base.runs import Curve
from harness.judging.computation import Computation, Divergence
from harness.judging.sameness import SCHEDULES, is_clock

ROUNDING = 1e-4  # of a metric's size: float32's last digit, after a few updates have magnified it
ENOUGH_WHOLE_NUMBERS = 3  # one or two, such as episodes' lengths, can be equal by chance


@dataclass(frozen=True)
class FirstDifference:
    """A hint, never evidence: a real bug can begin at the size of rounding."""

    case: str
    seed: int
    metric: str
    step: float
    before: float
    after: float
    size: float  # as a share of the metric's size

    @property
    def is_rounding(self) -> bool:
        return self.size <= ROUNDING


class AlignedSeries(NamedTuple):
    """Two runs' points of one metric, side by side."""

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
    """`other_seed` is another run of the before side, or empty. It shows what a seed decides."""
    keys = sorted(key for key in before.keys() & after.keys() if not is_clock(key))
    pairs = {key: _pair(before[key], after[key]) for key in keys}
    found = [_first(case, seed, key, pair) for key, pair in pairs.items() if pair.differs.any()]
    if not found:
        return None
    # The largest of that step's differences, so that a large one is never called rounding.
    first = min(found, key=lambda difference: (difference.step, -difference.size))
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
    """By step if both log on a schedule, which may have changed. Episodes pair up in order."""
    if all(len(np.unique(np.diff(curve.steps))) == 1 for curve in (old, new)):
        _, ours, theirs = np.intersect1d(old.steps, new.steps, return_indices=True)
    else:
        ours = theirs = np.arange(min(len(old.steps), len(new.steps)))
    before, after = old.values[ours], new.values[theirs]
    differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
    return AlignedSeries(np.minimum(old.steps[ours], new.steps[theirs]), before, after, differs)


def _first(case: str, seed: int, key: str, pair: AlignedSeries) -> FirstDifference:
    at = pair.differs.argmax()
    before, after = float(pair.before[at]), float(pair.after[at])
    # A mean of terms that cancel, as a policy loss is, rounds like the terms and not like itself.
    usual = np.median(np.abs(np.nan_to_num(pair.before)))
    is_finite = np.isfinite(after - before)
    size = abs(after - before) / max(abs(before), abs(after), usual) if is_finite else 1
    return FirstDifference(case, seed, key, float(pair.steps[at]), before, after, float(size))


def _agree_beyond_chance(
    key: str, pair: AlignedSeries, step: float, other_seed: Curve | None
) -> bool:
    """Whether up to this step they share, but for rounding, values that the seed decides."""
    is_close = np.isclose(pair.before, pair.after, rtol=ROUNDING / 10, atol=0)
    shared = pair.before[np.logical_and.accumulate(is_close) & (pair.steps <= step)]
    if other_seed is not None:
        theirs = other_seed.values[: len(shared)]
        shared = shared[: len(theirs)]
        shared = np.unique(shared[~np.isclose(shared, theirs, rtol=10 * ROUNDING, atol=0)])
    elif SCHEDULES.search(key) or len(shared := np.unique(shared)) < 2:
        return False
    return len(shared) >= ENOUGH_WHOLE_NUMBERS or bool((shared % 1 != 0).any())

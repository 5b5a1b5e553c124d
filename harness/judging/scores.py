"""Reduce each run's curve to two scores: the final score and the area under the curve."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.base.metrics import DEFAULT_MARGIN
from harness.base.runs import Curve
from harness.judging.inference import MeanDifference

BINS = 100
LARGEST_VALUE = 1e100  # beyond it, a variance overflows
FINAL_SHARE = 0.1  # the final score is the mean over this last part of the steps
FEW_POINTS, FEW_SCHEDULED_POINTS = 30, 200  # curves this sparse are resampled to common steps
FINAL, AREA = 0, 1  # the columns of a score array
MAIN = ""  # the group of each case's first metric
MEASURES = (FINAL, AREA)


def final_window(start: float, end: float) -> float:
    """Return the step after which values count towards the final score."""
    return end - FINAL_SHARE * (end - start)


def bin_centres(start: float, end: float) -> np.ndarray:
    return start + (end - start) / BINS * np.arange(0.5, BINS)


def at_same_steps(curves: list[Curve], start: float, end: float) -> list[Curve]:
    """Resample sparse curves at the steps of the sparsest, so that their scores are comparable.

    Dense curves of episodes, which end at irregular steps, are returned unchanged.
    """
    grids = [np.unique(c.steps[(start <= c.steps) & (c.steps <= end)]) for c in curves]
    fewest = min(grids, key=len)
    is_sparse = len(fewest) <= FEW_POINTS or (
        len(fewest) <= FEW_SCHEDULED_POINTS and all(map(_is_scheduled, grids))
    )
    if end <= start or not is_sparse or all(np.array_equal(fewest, grid) for grid in grids):
        return curves
    steps, aligned = np.union1d(fewest, [start, end]), []
    for curve in curves:
        own, which, counts = np.unique(curve.steps, return_inverse=True, return_counts=True)
        aligned.append(
            Curve(steps, np.interp(steps, own, np.bincount(which, curve.values) / counts))
        )
    return aligned


def _is_scheduled(steps: np.ndarray) -> bool:
    gaps = np.diff(steps)
    return bool(np.isclose(gaps, np.median(gaps), rtol=0.1, atol=0).mean() >= 0.8)


def binned(curve: Curve, start: float, end: float) -> np.ndarray:
    """Return a curve's means in BINS equal ranges of steps, so that every step weighs the same."""
    if end <= start:
        return np.full(BINS, curve.values[-1])
    first, last = np.searchsorted(curve.steps, start), np.searchsorted(curve.steps, end, "right")
    position = (curve.steps[first:last] - start) * (BINS / (end - start))
    bins = np.minimum(position.astype(int), BINS - 1)
    counts = np.bincount(bins, minlength=BINS)
    sums = np.bincount(bins, curve.values[first:last], BINS)
    between_points = np.interp(bin_centres(start, end), *curve)
    return np.where(counts, sums / np.maximum(counts, 1), between_points)


def final_score(curve: Curve, start: float, end: float) -> float:
    """Return the mean of a curve over the last tenth of the steps from `start` to `end`."""
    if end <= start:
        return float(curve.values[-1])
    first, last = np.searchsorted(curve.steps, [final_window(start, end), end], "right")
    return float(curve.values[first:last].mean() if last > first else np.interp(end, *curve))


def start_and_end(curves: np.ndarray) -> np.ndarray:
    """Return each curve's starting and final level, as [2, seeds], from [seeds, BINS]."""
    return np.array([curves[:, :3].mean(1), curves[:, -BINS // 10 :].mean(1)])


def shared_steps(curves: list[Curve]) -> tuple[float, float] | None:
    """Return the range of steps that every curve covers, or None if there is none.

    Runs that each have a single score at roughly the same step give a range of one point.
    """
    start, end = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
    if start < end:
        return float(start), float(end)
    longest = max(c.steps[-1] for c in curves)
    return (float(end), float(end)) if end >= 0.8 * longest else None


def reach(curve: Curve) -> float:
    """Return the last step that a run may have reached, allowing for an unlogged last episode."""
    gaps = np.diff(curve.steps)
    on_schedule = len(gaps) == 0 or gaps.min() == gaps.max()
    return float(curve.steps[-1] + (0 if on_schedule else gaps.max()))


@dataclass(frozen=True)
class Scores:
    """The scores of one row. Each array is [seeds, 2], final and area, and higher is better."""

    before: np.ndarray
    after: np.ndarray
    score_range: float | None = None
    broken: bool = False
    identical: bool = False
    pass_blocked: bool = False  # something other than the scores forbids a pass
    margin: float = DEFAULT_MARGIN
    group: str = MAIN  # the cases of a group have the same metric, and are tested together
    watched: bool = False
    near_zero: bool = False  # the base's score is too near zero for percentages to be meaningful
    case: str = ""  # rows of the same case come from the same runs
    # Each side's seeds, since cases that share a seed may be correlated. None means none is shared.
    seeds: tuple[Sequence[Hashable], Sequence[Hashable]] | None = None
    gain: float | None = None  # how much the base improves by training, if that is significant
    accepted: float = 0  # the relative drop that the change intends; the margin is added to it

    def drops(self, share: float) -> np.ndarray:
        """Return each measure's drop, in the metric's units, for a relative drop of `share`.

        The drop in the final score is capped at half of the training gain. Any accepted drop is
        added.
        """
        most = [self.gain / 2 if self.gain else np.inf, np.inf]
        return np.minimum(share * self.scales, most) + self.accepted * self.scales

    def excess(self, measure: int) -> MeanDifference:
        """Return the difference of the means, with the accepted drop added back."""
        difference = self.differences[measure]
        return replace(
            difference, estimate=difference.estimate + self.accepted * self.scales[measure]
        )

    def p_drop(self, measure: int) -> float:
        """Return the one-sided p-value of a drop beyond the accepted one.

        Welch's test loses degrees of freedom as the head's seeds draw together, so alone it could
        miss a collapse to the floor where it catches a smaller drop. A tight head is therefore
        also tested as if it had the base's spread, which it does have if nothing changed.
        """
        welch = self.excess(measure)
        base, head = self.before[:, measure], self.after[:, measure]
        if head.var(ddof=1) >= base.var(ddof=1):
            return welch.p_drop()
        sizes = np.array([len(base), len(head)])
        equal_spread = MeanDifference.from_parts(
            welch.estimate, base.var(ddof=1) / sizes, sizes - 1
        )
        return min(welch.p_drop(), equal_spread.p_drop())

    @property
    def units(self) -> list[Hashable]:
        """The side and seed of each run, first the before side's and then the after side's."""
        if not self.seeds:
            return [object() for _ in range(len(self.before) + len(self.after))]
        return [(side, seed) for side, seeds in enumerate(self.seeds) for seed in seeds]

    @property
    def scored(self) -> bool:
        return bool(len(self.before) and len(self.after))

    @property
    def testable(self) -> bool:
        """Whether a statistical test applies: each side has two seeds, and the sides differ."""
        return min(len(self.before), len(self.after)) > 1 and not self.identical

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """The size of a 100% change in each measure: the score range, or else the base's mean.

        The area's scale is at least the final score's, because an area can be near zero merely
        because the curve crosses zero.
        """
        if self.score_range:
            return np.full(2, self.score_range)
        return np.maximum.accumulate(np.abs(self.before.mean(0)))

    @functools.cached_property
    def spreads(self) -> np.ndarray:
        """The base's standard deviation in each measure, as a fraction of the scale."""
        return self.before.std(0, ddof=1) / np.maximum(self.scales, 1e-100)

    @functools.cached_property
    def differences(self) -> tuple[MeanDifference, ...]:
        """The difference of the means in each measure. Empty if a side has no scores."""
        if self.scored and self.identical:  # the same seeds leave no sampling error
            return (MeanDifference(0, 0, 1),) * len(MEASURES)
        return self.as_independent() if self.scored else ()

    def as_independent(self) -> tuple[MeanDifference, ...]:
        return tuple(MeanDifference.between(self.before[:, m], self.after[:, m]) for m in MEASURES)

    def deviation(self, measure: int) -> float:
        """Return the standard deviation over seeds that the confidence interval implies."""
        error = self.differences[measure].error
        return error / (1 / len(self.before) + 1 / len(self.after)) ** 0.5

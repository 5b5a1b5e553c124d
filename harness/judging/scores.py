"""From curves to the two numbers that stand for a run, and those of both sides of a case."""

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
FEW_POINTS, FEW_SCHEDULED_POINTS = 30, 200  # with no more, it matters which steps they are at
FINAL, AREA = 0, 1  # the columns of a score array
MAIN = ""  # the group of each case's first metric
MEASURES = (FINAL, AREA)


def final_window(start: float, end: float) -> float:
    """The step after which values count towards the final score."""
    return end - FINAL_SHARE * (end - start)


def bin_centres(start: float, end: float) -> np.ndarray:
    return start + (end - start) / BINS * np.arange(0.5, BINS)


def at_same_steps(curves: list[Curve], start: float, end: float) -> list[Curve]:
    """Sparse curves at the steps of the sparsest, so that equal ones get equal scores.

    Many episodes, which end at any step, are left as they are: each of them counts.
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
    """[BINS] means over equal spans of steps, so that short episodes weigh no more than long."""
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
    if end <= start:
        return float(curve.values[-1])
    first, last = np.searchsorted(curve.steps, [final_window(start, end), end], "right")
    return float(curve.values[first:last].mean() if last > first else np.interp(end, *curve))


def start_and_end(curves: np.ndarray) -> np.ndarray:
    """[2, seeds] from [seeds, BINS]: where each curve begins, and where it ends."""
    return np.array([curves[:, :3].mean(1), curves[:, -BINS // 10 :].mean(1)])


def shared_steps(curves: list[Curve]) -> tuple[float, float] | None:
    """The steps that every curve covers. Single scores count as one point; None if none do."""
    start, end = max(c.steps[0] for c in curves), min(c.steps[-1] for c in curves)
    if start < end:
        return float(start), float(end)
    longest = max(c.steps[-1] for c in curves)
    return (float(end), float(end)) if end >= 0.8 * longest else None


def reach(curve: Curve) -> float:
    """How far the run may have got: unless it logs on a schedule, its last episode is unseen."""
    gaps = np.diff(curve.steps)
    on_schedule = len(gaps) == 0 or gaps.min() == gaps.max()
    return float(curve.steps[-1] + (0 if on_schedule else gaps.max()))


@dataclass(frozen=True)
class Scores:
    """One case in one metric. Scores are [seeds, 2], final and area, and higher is better."""

    before: np.ndarray
    after: np.ndarray
    score_range: float | None = None
    broken: bool = False
    identical: bool = False
    pass_blocked: bool = False  # something other than the scores forbids a pass
    margin: float = DEFAULT_MARGIN
    group: str = MAIN  # the cases of a group have the same metric, and are tested together
    watched: bool = False
    near_zero: bool = False  # so a percentage of it means nothing
    case: str = ""  # its other metrics come from the same runs
    # Of each side. Cases that share a seed may be correlated. By default none is shared.
    seeds: tuple[Sequence[Hashable], Sequence[Hashable]] | None = None
    gain: float | None = None  # what training clearly adds to the baseline's score
    accepted: float = 0  # a drop of this share is intended, and the margin lies beyond it

    def drops(self, share: float) -> np.ndarray:
        """[2]: so large a share of the score, but never more than half of what is learned."""
        most = [self.gain / 2 if self.gain else np.inf, np.inf]
        return np.minimum(share * self.scales, most) + self.accepted * self.scales

    def excess(self, measure: int) -> MeanDifference:
        """The difference, without the drop that is accepted."""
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
        """For each run, before and after: its side and its seed."""
        if not self.seeds:
            return [object() for _ in range(len(self.before) + len(self.after))]
        return [(side, seed) for side, seeds in enumerate(self.seeds) for seed in seeds]

    @property
    def scored(self) -> bool:
        return bool(len(self.before) and len(self.after))

    @property
    def testable(self) -> bool:
        return min(len(self.before), len(self.after)) > 1 and not self.identical

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """[2]: what 100% is. An area can be near zero just because the curve crosses it."""
        if self.score_range:
            return np.full(2, self.score_range)
        return np.maximum.accumulate(np.abs(self.before.mean(0)))

    @functools.cached_property
    def spreads(self) -> np.ndarray:
        """[2]: the baseline's standard deviations, as shares of that."""
        return self.before.std(0, ddof=1) / np.maximum(self.scales, 1e-100)

    @functools.cached_property
    def differences(self) -> tuple[MeanDifference, ...]:
        """By measure; empty if a side has nothing to score."""
        if self.scored and self.identical:  # the same seeds leave no sampling error
            return (MeanDifference(0, 0, 1),) * len(MEASURES)
        return self.as_independent() if self.scored else ()

    def as_independent(self) -> tuple[MeanDifference, ...]:
        return tuple(MeanDifference.between(self.before[:, m], self.after[:, m]) for m in MEASURES)

    def deviation(self, measure: int) -> float:
        """How far seeds spread, as the interval takes it."""
        error = self.differences[measure].error
        return error / (1 / len(self.before) + 1 / len(self.after)) ** 0.5

"""From curves to the two numbers that stand for a run: its final score, and its area."""

import numpy as np

from harness.base.runs import Curve

BINS = 100
LARGEST_VALUE = 1e100  # beyond it, a variance overflows
FINAL_SHARE = 0.1  # the final score is the mean over this last part of the steps
FINAL, AREA = 0, 1  # the columns of a score array


def final_window(start: float, end: float) -> float:
    """The step after which values count towards the final score."""
    return end - FINAL_SHARE * (end - start)


def bin_centres(start: float, end: float) -> np.ndarray:
    return start + (end - start) / BINS * np.arange(0.5, BINS)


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

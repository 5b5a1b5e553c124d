"""Builds one curve from a run whose steps go backwards because it was resumed or restarted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.base.suite import Restarts
from harness.sources.formats.common import Points, continuous_clock

LARGE_FRACTION = 0.1  # A stretch of steps is significant if it exceeds this fraction of the run.
LEVEL_TOLERANCE = 0.2  # Two means differ if they are further apart than this share of the larger.


class Restart(NamedTuple):
    """A point where the step counter went back so far that much of the run was discarded."""

    reached: float  # The last step before the counter went back.
    went_back_to: float


def join_attempts(
    segments: Sequence[Points], restarts: Restarts | None, has_absolute_times: bool
) -> tuple[Points, Restart | None]:
    """Join the segments of one series into a curve sorted by step.

    An attempt is a stretch of points that ends where the steps go back, or where a segment ends.
    A later attempt replaces the steps that it repeats. With `restarts="continue"`, an attempt
    whose counter starts again is appended instead.

    Also returns the largest restart that discarded many points without the user having said so.
    """
    if len(segments) == 1 and (segments[0].steps[1:] >= segments[0].steps[:-1]).all():
        return segments[0], None
    points = concatenate_points(segments)
    if points.times is not None and not has_absolute_times:
        points = points._replace(times=continuous_clock(points.times))
    start_indices, offset = [], 0
    for segment in segments:
        start_indices += [offset, *(offset + _resume_indices(segment.steps))]
        offset += len(segment.steps)
    later_starts = np.array(start_indices[1:], int)  # Where each attempt but the first begins.

    steps = points.steps
    reached, went_back_to = steps[later_starts - 1], steps[later_starts]
    is_near_start = went_back_to - steps[0] <= LARGE_FRACTION * (reached - steps[0])
    is_counter_reset = (went_back_to < reached) & is_near_start
    if restarts == "continue":
        carried_steps = np.zeros(len(steps))
        carried_steps[later_starts] = reached * is_counter_reset
        steps = steps + carried_steps.cumsum()

    # A point is kept only if every later attempt starts after its step.
    next_attempt_step = np.full(len(steps), np.inf)
    next_attempt_step[later_starts - 1] = steps[later_starts]
    if restarts == "continue":
        next_attempt_step[later_starts[is_counter_reset] - 1] = np.inf
    first_replaced_step = np.minimum.accumulate(next_attempt_step[::-1])[::-1]
    kept = np.flatnonzero(steps < first_replaced_step)
    joined = sorted_by_step(points._replace(steps=steps), kept)

    last_step = joined.steps[-1]
    discards_long_attempt = is_counter_reset & (reached > LARGE_FRACTION * last_step)
    discards_the_end = reached > (1 + LARGE_FRACTION) * last_step
    is_suspicious = discards_long_attempt | discards_the_end
    if restarts or not is_suspicious.any():
        return joined, None
    worst = np.argmax(reached * is_suspicious)
    return joined, Restart(float(reached[worst]), float(went_back_to[worst]))


def concatenate_points(segments: Sequence[Points]) -> Points:
    """Return the segments end to end. The result has times only if every segment has them."""
    times = [segment.times for segment in segments if segment.times is not None]
    return segments[-1]._replace(
        steps=np.concatenate([segment.steps for segment in segments]),
        values=np.concatenate([segment.values for segment in segments]),
        times=np.concatenate(times) if len(times) == len(segments) else None,
    )


def sorted_by_step(points: Points, indices: np.ndarray | None = None) -> Points:
    """Return the points, or only those at `indices`, in a stable order of increasing step."""
    indices = np.arange(len(points.steps)) if indices is None else indices
    order = indices[np.argsort(points.steps[indices], kind="stable")]
    times = None if points.times is None else points.times[order]
    return points._replace(steps=points.steps[order], values=points.values[order], times=times)


def _resume_indices(steps: np.ndarray) -> np.ndarray:
    """Return the indices at which the steps go back and stay back, as they do after a resume.

    A single point out of place was only logged late. Steps that cover an evenly spaced grid once
    each repeat nothing, whatever their order.
    """
    intervals = np.diff(np.sort(steps))
    is_even_grid = intervals.min(initial=np.inf) == intervals.max(initial=0) > 0
    if is_unordered(steps) or is_even_grid:
        return np.empty(0, int)
    two_back, previous, current, following = steps[:-3], steps[1:-2], steps[2:-1], steps[3:]
    stays_back = (current < previous) & (current <= two_back) & (following <= previous)
    return np.flatnonzero(stays_back) + 2


def is_unordered(steps: np.ndarray, may_repeat: bool = False) -> bool:
    """Return whether the steps decrease too often for resumes to explain it.

    This happens when workers log in any order, or a spreadsheet is sorted by another column.
    Unless `may_repeat` is set, most of the steps must also be distinct.
    """
    decreases = int((np.diff(steps) < 0).sum())
    if decreases <= max(2, len(steps) / 5):
        return False
    return may_repeat or len(np.unique(steps)) > len(steps) / 2


def means_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two sets of values have means too far apart to come from one run."""
    means = first.mean(), second.mean()
    return bool(abs(means[0] - means[1]) > LEVEL_TOLERANCE * max(map(abs, means)))

"""One curve from a run whose steps go back, because it was resumed or begun again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.base.suite import Restarts
from harness.sources.formats.known import Points, continued

MUCH = 0.1  # of a run's steps
OTHER_LEVEL = 0.2  # a difference between two means, as a share of the larger


class Restart(NamedTuple):
    """A step counter that went back so far that much of the run was discarded."""

    reached: float
    went_back_to: float


def join(
    parts: Sequence[Points], restarts: Restarts | None, has_one_clock: bool
) -> tuple[Points, Restart | None]:
    """Later points replace the steps that they repeat. The result is in the order of its steps."""
    if len(parts) == 1 and (parts[0].steps[1:] >= parts[0].steps[:-1]).all():
        return parts[0], None
    whole = concatenated(parts)
    if whole.times is not None and not has_one_clock:
        whole = whole._replace(times=continued(whole.times))
    starts, offset = [], 0  # of each attempt but the first
    for part in parts:
        starts += [offset, *(offset + _resumptions(part.steps))]
        offset += len(part.steps)
    attempts = np.array(starts[1:], int)

    steps = whole.steps
    reached, went_back_to = steps[attempts - 1], steps[attempts]
    is_new_counter = (went_back_to < reached) & (
        went_back_to - steps[0] <= MUCH * (reached - steps[0])
    )
    if restarts == "continue":
        carried = np.zeros(len(steps))
        carried[attempts] = reached * is_new_counter
        steps = steps + carried.cumsum()

    repeated_from = np.full(len(steps), np.inf)
    repeated_from[attempts - 1] = steps[attempts]
    if restarts == "continue":
        repeated_from[attempts[is_new_counter] - 1] = np.inf
    kept = np.flatnonzero(steps < np.minimum.accumulate(repeated_from[::-1])[::-1])
    joined = in_order(whole._replace(steps=steps), kept)

    end = joined.steps[-1]
    is_doubtful = (is_new_counter & (reached > MUCH * end)) | (reached > (1 + MUCH) * end)
    if restarts or not is_doubtful.any():
        return joined, None
    worst = np.argmax(reached * is_doubtful)
    return joined, Restart(float(reached[worst]), float(went_back_to[worst]))


def concatenated(parts: Sequence[Points]) -> Points:
    clocks = [part.times for part in parts if part.times is not None]
    return parts[-1]._replace(
        steps=np.concatenate([part.steps for part in parts]),
        values=np.concatenate([part.values for part in parts]),
        times=np.concatenate(clocks) if len(clocks) == len(parts) else None,
    )


def in_order(points: Points, kept: np.ndarray | None = None) -> Points:
    kept = np.arange(len(points.steps)) if kept is None else kept
    kept = kept[np.argsort(points.steps[kept], kind="stable")]
    times = None if points.times is None else points.times[kept]
    return points._replace(steps=points.steps[kept], values=points.values[kept], times=times)


def _resumptions(steps: np.ndarray) -> np.ndarray:
    """Where the steps go back and stay there. One point out of place is only late.

    Steps that fill an even grid, each once, repeat nothing.
    """
    intervals = np.diff(np.sort(steps))
    if is_unordered(steps) or intervals.min(initial=np.inf) == intervals.max(initial=0) > 0:
        return np.empty(0, int)
    two_before, before, here, after = steps[:-3], steps[1:-2], steps[2:-1], steps[3:]
    return np.flatnonzero((here < before) & (here <= two_before) & (after <= before)) + 2


def is_unordered(steps: np.ndarray, may_repeat: bool = False) -> bool:
    """As when workers log in any order, or a spreadsheet was sorted by another column."""
    falls = int((np.diff(steps) < 0).sum())
    return falls > max(2, len(steps) / 5) and (may_repeat or len(np.unique(steps)) > len(steps) / 2)


def differ_in_level(first: np.ndarray, second: np.ndarray) -> bool:
    means = first.mean(), second.mean()
    return bool(abs(means[0] - means[1]) > OTHER_LEVEL * max(map(abs, means)))

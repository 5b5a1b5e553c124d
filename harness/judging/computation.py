"""Whether two versions compute the same, from what lockstep found. See docs/lockstep.md."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from harness.base.runs import CaseSeed, Curve
from harness.judging.sameness import is_clock

Status = Literal["identical", "rounding", "changed", "unknown"]
Limits = Mapping[str, float]  # the most that rounding explains, for each quantity

LIMITS: Limits = {
    **dict.fromkeys(("actions", "observations", "rewards", "episode ends"), 1e-4),
    **dict.fromkeys(("initial weights", "gradient", "update", "drift"), 1e-4),
    **dict.fromkeys(("weights", "loss"), 1e-5),
}
LOGGED_LIMIT = 1e-3  # logs are often printed with few digits
CEILING = 3e-2  # a script that differs from itself by more does not repeat
HEADROOM = 5  # over a script's own level of rounding
TYPICAL_SHARE = 0.1  # of an unjudged metric's points, so many must differ


class TrailPoint(NamedTuple):
    """The largest difference in each quantity, from this update to the next point's."""

    update: int
    env_step: int
    sizes: dict[str, float]


@dataclass(frozen=True)
class Divergence:
    """The first difference that is more than rounding."""

    case: str
    seed: int
    update: int | None  # from 1; None in the logs of a script that was not followed
    env_step: float | None
    quantity: str
    size: float | None  # relative; None if the sides differ in how much there is of it
    is_logged: bool = False
    variables: list[str] = field(default_factory=list)  # the script's, that differ
    values: dict[str, tuple[float, float]] = field(default_factory=dict)  # of single numbers
    agreeing: list[str] = field(default_factory=list)
    where: str | None = None  # the changed line that most likely did it, as FILE:LINE
    line: str | None = None


@dataclass(frozen=True)
class Computation:
    status: Status
    updates: int = 0  # the fewest that were compared in any run
    first_difference: Divergence | None = None
    reason: str | None = None  # why it is unknown, or why only logs were compared
    slots: Sequence[CaseSeed] = ()  # that were followed; first, the one that `trail` is of
    is_partial: bool = False  # a run was stopped after `updates`
    is_broken: bool = False
    trail: Sequence[TrailPoint] = ()  # of the run that differs, or that came nearest to
    limits: Limits = field(default_factory=lambda: LIMITS)
    runs: int = 0  # that were started for it

    @property
    def is_same(self) -> bool:
        return self.status in ("identical", "rounding")


def merged(parts: Sequence[Computation]) -> Computation:
    """Of several runs. One that changed or broke decides; and else the least that any showed."""

    def rank(part: Computation) -> tuple[bool, int, float]:
        nearest = max((s for point in part.trail for s in point.sizes.values()), default=0)
        order = ("identical", "rounding", "unknown", "changed").index(part.status)
        return part.is_broken, order, nearest

    worst = max(parts, key=rank)
    return replace(
        worst,
        updates=min(part.updates for part in parts),
        reason=next(filter(None, (part.reason for part in (worst, *parts))), None),
        slots=list(dict.fromkeys(slot for part in (worst, *parts) for slot in part.slots)),
        is_partial=any(part.is_partial for part in parts),
    )


def own_limits(control: Sequence[TrailPoint], limits: Limits) -> Limits:
    """Raised to what the base shows against itself, when its weights are nudged in the last bit."""

    def level(quantity: str) -> float:
        sizes = [point.sizes.get(quantity, 0) for point in control] or [0]
        return float(np.quantile(sizes, 0.9 if quantity == "gradient" else 1))  # it may spike

    return {q: max(limit, min(HEADROOM * level(q), CEILING)) for q, limit in limits.items()}


class LoggedDifference(NamedTuple):
    step: float
    size: float | None
    key: str


def logged_differences(
    old: Mapping[str, Curve],
    new: Mapping[str, Curve],
    judged: Collection[str],
    limit: float,
    is_whole: bool,
) -> list[LoggedDifference]:
    """Each metric's first, the earliest and largest leading.

    A metric that is not judged may be logged at other times, or on one side only. Unless the
    limit is 0, a few of its points may differ, as a count of clipped ratios does by rounding.
    """
    found = []
    for key, before in old.items():
        after = new.get(key, Curve(np.empty(0), np.empty(0)))
        count = min(len(before.steps), len(after.steps))
        is_apart = before.steps[:count] != after.steps[:count]
        is_uneven = is_whole and len(before.steps) != len(after.steps)
        if key not in judged and (is_clock(key) or not count or is_apart.any() or is_uneven):
            continue
        sizes = _relative_gaps(before.values[:count], after.values[:count])
        differs = is_apart | (sizes > limit)
        if differs.any() and (key in judged or not limit or differs.mean() > TYPICAL_SHARE):
            at = differs.argmax()
            size = None if is_apart[at] else float(sizes[at])
            found.append(LoggedDifference(float(before.steps[at]), size, key))
        elif is_uneven:
            longer = max(before.steps, after.steps, key=len)
            found.append(LoggedDifference(float(longer[count]), None, key))
    return sorted(found, key=lambda first: (first.step, -(first.size or np.inf), first.key))


def _relative_gaps(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """A mean of terms that cancel rounds like the terms, so the metric's usual size counts."""
    usual = np.abs(before[np.isfinite(before)]).mean() if np.isfinite(before).any() else 0
    with np.errstate(all="ignore"):
        gaps = np.abs(after - before) / np.maximum(np.maximum(abs(before), abs(after)), usual)
    is_equal = (before == after) | (np.isnan(before) & np.isnan(after))
    return np.where(is_equal, 0, np.nan_to_num(gaps, nan=1))

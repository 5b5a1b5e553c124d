"""Whether two versions compute the same, from what lockstep found. See docs/lockstep.md."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from harness.base.runs import CaseSeed, Curve
from harness.judging.ranks import RankDrift
from harness.judging.sameness import is_clock
from harness.probe.lockstep.comparator import GRADIENT_FLOOR, LIMITS, NOISY_GRADIENT_FLOOR
from harness.probe.lockstep.protocol import Difference, Measurements, Plan, TrailPoint

Status = Literal["identical", "rounding", "changed", "unknown"]

LOGGED_LIMIT = 1e-3  # logs are often printed with few digits
LOGGED_NEIGHBOURS = 5  # on each side of a point, which give its scale
TYPICAL_SHARE = 0.1  # of the points of a metric that is not judged, this many must differ
CEILING = 3e-2  # a script that differs from itself by more does not repeat
FAINT = LIMITS["gradient"] * NOISY_GRADIENT_FLOOR / GRADIENT_FLOOR  # the most that noise explains
HEADROOM = 5  # over a script's own level of rounding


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
    parameters: list[str] = field(default_factory=list)  # that differ, worst first
    variables: list[str] = field(default_factory=list)  # the script's, that differ
    values: dict[str, tuple[float, float]] = field(default_factory=dict)  # of single numbers
    agreeing: list[str] = field(default_factory=list)
    confirmed: bool = False  # the hunk at `where` was shown to cause it, or is the only one
    where: str | None = None  # as FILE:LINE
    line: str | None = None  # its text
    is_deleted: bool = False  # the line is the base's, and `where` is the gap that it left
    candidates: list[str] = field(default_factory=list)  # the places left, if none is confirmed
    # Trained in the same process. The difference may be in one of these, whose env steps count too.
    extra_seeds: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Computation:
    """What lockstep found in one run, or in several together."""

    status: Status
    updates: int = 0  # the fewest that were compared in any run; 0 if only logs were
    first_difference: Divergence | None = None
    reason: str | None = None  # why it is unknown, or why only logs were compared
    slots: Sequence[CaseSeed] = ()  # that were followed, beginning with the one of `trail`
    is_partial: bool = False  # a run was stopped after `updates`
    is_broken: bool = False
    trail: Sequence[TrailPoint] = ()  # of the run that differs, or that came nearest to differing
    limits: Mapping[str, float] = field(default_factory=lambda: LIMITS)
    runs: int = 0  # that were started for it
    random_streams: Literal["own", "aligned"] = "own"
    spikes: int = 0  # gradients that stood out, and were put down to rounding
    flipped_actions: int = 0  # likewise
    has_one_sided_envs: bool = False  # that ran freely, and were not compared
    ranks: tuple[int, int] = (1, 1)  # of the base, and of the head
    drifts: Mapping[str, Sequence[RankDrift]] = field(default_factory=dict)  # by role, if any

    @property
    def is_same(self) -> bool:
        return self.status in ("identical", "rounding")

    @property
    def gives_identical_runs(self) -> bool:
        return self.status == "identical" and not self.is_partial and self.random_streams == "own"


def merged(parts: Sequence[Computation]) -> Computation:
    """Combine several runs. One that changed or broke decides, and otherwise the least certain."""

    def rank(part: Computation) -> tuple[bool, int, float]:
        nearest = max((size for point in part.trail for size in point.sizes.values()), default=0)
        order = ("identical", "rounding", "unknown", "changed").index(part.status)
        return part.is_broken, order, nearest

    worst = max(parts, key=rank)
    explained = [worst] if worst.first_difference else [worst, *parts]  # other doubts are moot
    is_aligned = worst.is_same and any(part.random_streams == "aligned" for part in parts)
    return replace(
        worst,
        updates=min(part.updates for part in parts),
        reason=next(filter(None, (part.reason for part in explained)), None),
        slots=list(dict.fromkeys(slot for part in (worst, *parts) for slot in part.slots)),
        is_partial=any(part.is_partial for part in parts),
        random_streams="aligned" if is_aligned else "own",
        spikes=sum(part.spikes for part in parts),
        flipped_actions=sum(part.flipped_actions for part in parts),
        has_one_sided_envs=any(part.has_one_sided_envs for part in parts),
        drifts=next(filter(None, (part.drifts for part in (worst, *parts))), {}),
    )


def merged_over_ranks(ranks: Sequence[Measurements]) -> Measurements:
    """Combine what the head's ranks have found. The earliest certain difference decides."""

    def urgency(measurements: Measurements) -> tuple[bool, bool, int, bool]:
        if not (difference := measurements.difference):
            return True, True, 0, True
        # A rank that is left alone when another stops sees a difference in a count, too.
        return False, bool(difference.doubt), difference.update, difference.size is None

    return replace(
        min(ranks, key=urgency),
        updates=min(measurements.updates for measurements in ranks),
        is_exact=all(measurements.is_exact for measurements in ranks),
        is_complete=all(measurements.is_complete for measurements in ranks),
        spikes=max(measurements.spikes for measurements in ranks),  # the ranks share their gradient
        flipped_actions=sum(measurements.flipped_actions for measurements in ranks),
        has_one_sided_envs=any(measurements.has_one_sided_envs for measurements in ranks),
    )


def plan_for_own_rounding(plan: Plan, difference: Difference, control: Measurements) -> Plan | None:
    """Return a more lenient plan, if the script's own rounding can explain the difference.

    `control` is the base against itself, with its weights nudged in the last bit.
    """

    def own_level(quantity: str) -> float:
        sizes = [point.sizes.get(quantity, 0) for point in control.trail] or [0]
        return float(np.quantile(sizes, 0.9 if quantity == "gradient" else 1))  # it may spike

    limits = {
        quantity: max(limit, min(HEADROOM * own_level(quantity), CEILING))
        for quantity, limit in plan.limits.items()
    }
    noisy_tensors = sorted({*plan.noisy_tensors, *control.noisy_tensors})
    is_only_noise = (
        difference.quantity in ("gradient", "summed gradient")
        and bool(difference.tensors)
        and set(difference.tensors) <= set(noisy_tensors) - set(plan.noisy_tensors)
    )
    is_within_limit = (
        difference.size is not None
        and plan.limits.get(difference.quantity, 0) < limits.get(difference.quantity, 0)
        and difference.size <= limits[difference.quantity]
        and not difference.follows_exact_agreement
    )
    if not is_only_noise and not is_within_limit:
        return None
    return replace(plan, limits=limits, noisy_tensors=noisy_tensors)


def may_be_noise(difference: Difference, measurements: Measurements) -> bool:
    """Return whether a difference is only in gradients that are tiny, and unlike on both sides."""
    is_faint = difference.quantity == "summed gradient" or (
        difference.quantity == "gradient" and (difference.size or 1) <= FAINT
    )
    return is_faint and set(difference.tensors) <= set(measurements.noisy_tensors)


def is_same_difference(first: Difference, second: Difference | None) -> bool:
    """Return whether two runs found the same difference, apart from rounding."""
    if not second or first.update != second.update:
        return False
    if first.quantity != second.quantity:
        # The loss is compared only where both sides group their parameters alike. Elsewhere the
        # same fault shows in the gradient.
        return {first.quantity, second.quantity} == {"loss", "gradient"}
    if first.size is None or second.size is None:
        return first.size == second.size
    return bool(np.isclose(first.size, second.size, rtol=0.05, atol=0))


class LoggedDifference(NamedTuple):
    step: float
    size: float | None
    key: str


def logged_differences(
    base: Mapping[str, Curve],
    head: Mapping[str, Curve],
    judged: Collection[str],
    limit: float,
    is_whole: bool,
) -> list[LoggedDifference]:
    """Return the first difference in each logged metric, the earliest and largest first.

    A metric that is not judged may be logged at other times, or on one side only. Unless the
    limit is 0, a few of its points may differ, as a count of clipped ratios does by rounding.
    With a limit of 0 the logs are all the evidence, so the steps that both have are compared.
    """
    differences = []
    for key, before in base.items():
        after = head.get(key, Curve(np.empty(0), np.empty(0)))
        if key not in judged and not limit:
            before, after = _at_shared_steps(before, after)
        count = min(len(before.steps), len(after.steps))
        is_apart = before.steps[:count] != after.steps[:count]
        is_uneven = is_whole and len(before.steps) != len(after.steps)
        if key not in judged and (is_clock(key) or not count or is_apart.any() or is_uneven):
            continue
        sizes = _relative_gaps(before.values[:count], after.values[:count])
        differs = is_apart | (sizes > limit)
        if differs.any() and key not in judged and limit and differs.mean() <= TYPICAL_SHARE:
            differs = np.isinf(sizes)
        if differs.any():
            first = differs.argmax()
            size = None if is_apart[first] else float(sizes[first])
            differences.append(LoggedDifference(float(before.steps[first]), size, key))
        elif is_uneven:
            longer = max(before.steps, after.steps, key=len)
            differences.append(LoggedDifference(float(longer[count]), None, key))
    return sorted(differences, key=lambda d: (d.step, -(d.size or np.inf), d.key))


def _at_shared_steps(before: Curve, after: Curve) -> tuple[Curve, Curve]:
    if np.array_equal(before.steps, after.steps):  # which may have one step several times
        return before, after
    steps, in_before, in_after = np.intersect1d(before.steps, after.steps, return_indices=True)
    return Curve(steps, before.values[in_before]), Curve(steps, after.values[in_after])


def _relative_gaps(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return each point's relative difference. It is infinite where only one side is finite.

    A mean of terms that cancel rounds like its terms, so a point's neighbours in time set a floor
    under its scale. The whole curve would not do: a loss may fall by many orders of magnitude.
    """
    if not len(before):
        return np.empty(0)
    magnitudes = np.abs(np.where(np.isfinite(before), before, 0))
    padded = np.pad(magnitudes, LOGGED_NEIGHBOURS, mode="reflect")
    usual = np.median(sliding_window_view(padded, 2 * LOGGED_NEIGHBOURS + 1), axis=1)
    with np.errstate(all="ignore"):
        gaps = np.abs(after - before) / np.maximum(np.maximum(abs(before), abs(after)), usual)
    is_equal = (before == after) | (np.isnan(before) & np.isnan(after))
    return np.where(is_equal, 0, np.where(np.isnan(gaps), np.inf, gaps))

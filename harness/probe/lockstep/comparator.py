"""Decides whether the difference between the base's arrays and the head's is only rounding.

Every function here is pure. Those that need to remember something take a history and return a new
one. Lockstep overwrites the head's values with the base's, which would erase a small difference
before it could add up, so the histories keep a running total of everything that is overwritten.

docs/lockstep.md states the limits for users.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .protocol import Moment

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

    Limits = Mapping[str, float]

# The largest relative difference that counts as rounding. A control run may raise these.
LIMITS = {
    **dict.fromkeys(("actions", "observations", "rewards", "episode ends"), 1e-4),
    **dict.fromkeys(("initial weights", "gradient", "update", "drift", "buffers"), 1e-4),
    **dict.fromkeys(("weights", "loss"), 1e-5),
}

# Rounding can flip a ReLU, a clip or a `min` for one sample. The loss stays the same, but the
# gradient has a spike. The largest that we have measured was 3% of a tensor's gradient.
TOLERATED_SPIKE = 0.06
IMPOSSIBLE_SPIKE = 0.2  # between the two, the evidence is ambiguous
SPIKE_RATE, SPIKE_BURST = 0.05, 4
# The most that the overwritten differences may add up to, as a share of the quantity's own total.
TOTAL_LIMIT = 0.02
# Rounding can also flip an `argmax`, about once in a million actions.
FLIP_RATE, FLIP_BURST = 0.001, 3
# After this many updates without any difference, rounding no longer explains a spike or a flip.
EXACT_UPDATES = 3
# An env's state is not overwritten, so a difference there grows step by step. One that jumps by
# more than this factor is new.
DRIFT_GROWTH = 30

# A gradient that is zero on paper, like that of a bias before a batch norm, is all rounding error.
# So each tensor's scale is at least this share of the largest, except in the running total.
GRADIENT_FLOOR = 2e-3
NOISY_GRADIENT_FLOOR = 0.2  # for a tensor whose gradient a control has shown to be all rounding
BUFFER_FLOOR = 1e-3  # for each element, as the running mean of a centred input is zero on paper
LAST_BITS = 4  # a tensor may be off by this many times its dtype's epsilon
TINY = 1e-30

ROUNDING, TOLERATED, AMBIGUOUS, CHANGED = "rounding", "tolerated", "ambiguous", "changed"
RESULT_QUANTITIES = ("observations", "rewards", "episode ends", "episode ends")


class Gap(NamedTuple):
    """One quantity that is not equal bit for bit, and what to make of it."""

    quantity: str
    size: float | None  # relative; None if the shapes differ
    severity: str
    tensors: Sequence[int] = ()  # the positions of those that are over the limit, worst first
    doubt: str | None = None  # why it may be rounding after all
    since: Moment | None = None  # when it began, if that was before now
    follows_exact_agreement: bool = False


class Layout(NamedTuple):
    """How a flat vector divides into tensors."""

    sizes: np.ndarray
    starts: np.ndarray
    epsilons: np.ndarray

    @classmethod
    def of(cls, sizes: Sequence[int], epsilons: Sequence[float]) -> Layout:
        return cls(np.array(sizes), np.cumsum([0, *sizes[:-1]]), np.array(epsilons))

    def norms(self, vector: np.ndarray) -> np.ndarray:
        """Return the Euclidean norm of each tensor, without its non-finite elements."""
        squares = np.add.reduceat(np.square(vector), self.starts)
        if not math.isfinite(squares.sum()):  # float32 also overflows when it is squared
            finite = np.where(np.isfinite(vector), vector, 0).astype(np.float64)
            squares = np.add.reduceat(np.square(finite), self.starts)
        return np.sqrt(squares, dtype=np.float64)


def subtract(base: np.ndarray, head: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `head - base`, and a mask of where only one side is NaN or infinite, if anywhere.

    The difference is zero wherever either side is not finite.
    """
    difference = head - base
    if math.isfinite(difference.sum()):
        return difference, None
    is_finite = np.isfinite(difference)
    is_equal = (base == head) | (np.isnan(base) & np.isnan(head))
    is_one_sided = ~(is_finite | is_equal)
    return np.where(is_finite, difference, 0), is_one_sided if is_one_sided.any() else None


def relative_distance(base: np.ndarray, head: np.ndarray, floor: float = TINY) -> float:
    """Return the norm of the difference as a share of the larger norm, or of `floor`."""
    base, head = base.astype(np.float64), head.astype(np.float64)
    difference, one_sided = subtract(base, head)
    if one_sided is not None:
        return math.inf
    norms = (float(np.linalg.norm(side[np.isfinite(side)])) for side in (base, head))
    return float(np.linalg.norm(difference) / max(*norms, floor))


def _judge_tensors(quantity: str, sizes: np.ndarray, limit: float) -> Gap:
    worst = float(sizes.max())
    if worst <= limit:
        return Gap(quantity, worst, ROUNDING)
    return Gap(quantity, worst, CHANGED, _worst_first(sizes, limit))


def _worst_first(sizes: np.ndarray, limit: float) -> list[int]:
    return [int(i) for i in np.argsort(-sizes, kind="stable") if sizes[i] > limit]


def _non_finite_gap(quantity: str, layout: Layout, one_sided: np.ndarray) -> Gap:
    tensors = np.flatnonzero(np.logical_or.reduceat(one_sided, layout.starts))
    return Gap(quantity, math.inf, CHANGED, tensors.tolist())


# Gradients


class GradientHistory(NamedTuple):
    """Of one optimizer. The arrays cover only the updates in which the gradients were not equal."""

    updates: int = 0
    is_exact: bool = True
    usual_loss: float = 0.0
    loss_has_differed: bool = False  # at the previous update
    usual_norms: np.ndarray | float = 0.0  # a moving average, for each tensor
    squared_norms: np.ndarray | float = 0.0  # their sum, for each tensor
    total: np.ndarray | float = 0.0  # of the base's gradients
    total_difference: np.ndarray | float = 0.0
    spikes: int = 0
    spike_level: float = 0.0  # rises by 1 with each spike, and falls by SPIKE_RATE without
    first_spike: Gap | None = None  # since the level was last zero
    streak: tuple[Gap, int] | None = None  # the latest unbroken run of spikes: its first, its end


class Gradient(NamedTuple):
    values: np.ndarray
    loss: float | None


def compare_gradients(
    history: GradientHistory,
    layout: Layout,
    base: Gradient,
    head: Gradient,
    limits: Limits,
    moment: Moment,
    noisy_tensors: Sequence[int] = (),
) -> tuple[GradientHistory, list[Gap]]:
    """Compare the gradient of each tensor, and the loss.

    A different loss alone proves nothing, because its terms may cancel or differ by a constant.
    But rounding cannot move the loss, so a spike that comes with a new difference there is real.
    """
    was_exact = history.is_exact and history.updates >= EXACT_UPDATES
    usual_loss, loss_size = _compare_losses(history.usual_loss, base.loss, head.loss)
    gaps = [Gap("loss", loss_size, ROUNDING)] if loss_size else []
    loss_differs = loss_size > limits["loss"]
    loss_is_evidence = loss_differs and not history.loss_has_differed
    history = history._replace(
        updates=history.updates + 1,
        usual_loss=usual_loss,
        loss_has_differed=loss_differs,
        spike_level=max(0.0, history.spike_level - SPIKE_RATE),
    )

    difference, one_sided = subtract(base.values, head.values)
    if one_sided is not None:
        gap = _non_finite_gap("gradient", layout, one_sided)
        return history, [*gaps, gap._replace(quantity="loss") if loss_size == math.inf else gap]
    if not difference.any():
        return history, gaps

    norms, distances = layout.norms(base.values), layout.norms(difference)
    usual_norms = history.usual_norms + 0.1 * (norms - history.usual_norms)
    scales = np.maximum(norms, usual_norms) + TINY
    history = history._replace(
        is_exact=False,
        usual_norms=usual_norms,
        squared_norms=history.squared_norms + norms**2,
        total=history.total + base.values,
        total_difference=history.total_difference + difference,
    )
    floors = np.full(len(scales), GRADIENT_FLOOR * scales.max())
    if noisy_tensors:
        floors[list(noisy_tensors)] = NOISY_GRADIENT_FLOOR * scales.max()
    sizes = distances / (scales + floors)
    gap = _judge_tensors("gradient", sizes, limits["gradient"])
    if gap.severity == ROUNDING:
        return history, [*gaps, gap]
    if loss_is_evidence:
        gaps = [gap._replace(quantity="loss", size=loss_size), gap._replace(severity=ROUNDING)]
        return history, gaps

    # The floor keeps noise out, but must not make a small tensor's spike look small.
    own_size = float((distances / scales)[list(gap.tensors)].max())
    history, verdict = _judge_spike(history, gap, own_size, was_exact, moment)
    if verdict.since not in (None, moment):  # it is about an earlier spike, with another size
        gaps.append(gap._replace(severity=ROUNDING))
    return history, [*gaps, verdict]


def _compare_losses(usual: float, base: float | None, head: float | None) -> tuple[float, float]:
    """Return the loss's usual magnitude, and the relative difference.

    A loss that passes through zero rounds as its terms do, so the usual magnitude is a floor.
    """
    if base is None or head is None:
        return usual, 0.0
    if not math.isfinite(head - base):
        return usual, 0.0 if str(base) == str(head) else math.inf
    usual += 0.1 * (abs(base) - usual)
    return usual, abs(head - base) / max(abs(base), abs(head), usual, TINY)


def _judge_spike(
    history: GradientHistory, spike: Gap, own_size: float, was_exact: bool, moment: Moment
) -> tuple[GradientHistory, Gap]:
    is_first = not history.spike_level or history.first_spike is None
    dated = spike._replace(since=moment)
    continues_streak = history.streak and history.streak[1] == history.updates - 1
    streak_start = history.streak[0] if history.streak and continues_streak else dated
    history = history._replace(
        streak=(streak_start, history.updates),
        spikes=history.spikes + 1,
        spike_level=history.spike_level + 1 + SPIKE_RATE,
        first_spike=dated if is_first else history.first_spike,
    )
    if was_exact or own_size > IMPOSSIBLE_SPIKE:
        return history, streak_start._replace(follows_exact_agreement=was_exact)
    if history.spike_level >= SPIKE_BURST:
        return history, history.first_spike or spike
    if own_size > TOLERATED_SPIKE:
        doubt = "a single gradient differed by more than rounding is known to cause"
        return history, spike._replace(severity=AMBIGUOUS, doubt=doubt)
    return history, spike._replace(severity=TOLERATED)


def gradient_totals(history: GradientHistory, layout: Layout) -> np.ndarray:
    """Return each tensor's summed difference, as a share of how far its gradients have led."""
    if not np.ndim(history.total):
        return np.zeros(len(layout.sizes))
    distance = layout.norms(np.asarray(history.total)) + np.sqrt(history.squared_norms)
    overwritten = layout.norms(np.asarray(history.total_difference))
    return overwritten / np.maximum(np.maximum(distance, overwritten), TINY)


def review_gradients(
    history: GradientHistory, layout: Layout, noisy_tensors: Collection[int], is_final: bool
) -> list[Gap]:
    """Judge what only shows over many updates: the running total, and the rate of spikes."""
    gaps = []
    totals = gradient_totals(history, layout)
    totals[list(noisy_tensors)] = 0
    total = _judge_tensors("summed gradient", totals, TOTAL_LIMIT)
    if totals.max() > IMPOSSIBLE_SPIKE:
        gaps.append(total)
    elif is_final and total.severity == CHANGED:
        doubt = "small differences in the gradient added up to more than rounding should"
        gaps.append(total._replace(severity=AMBIGUOUS, doubt=doubt))
    if is_final and (spike := history.first_spike):
        if 2 * history.spikes >= history.updates:  # the run was too short for a burst
            gaps.append(spike)
        elif history.spikes > 1 + SPIKE_RATE * history.updates:
            doubt = "the gradient differed more often than rounding should make it"
            gaps.append(spike._replace(severity=AMBIGUOUS, doubt=doubt))
    return gaps


# Weights


class WeightHistory(NamedTuple):
    initial: np.ndarray  # the base's weights before this optimizer's first update
    farthest: np.ndarray | float = 0.0  # that each tensor has been from there
    overwrites: int = 0
    total_difference: np.ndarray | float = 0.0  # of all that was overwritten


class WeightChange(NamedTuple):
    before: np.ndarray
    after: np.ndarray


def compare_weights(
    layout: Layout, base: np.ndarray, head: np.ndarray, quantity: str, limits: Limits
) -> list[Gap]:
    """Compare each tensor before an update, which shows any edit since the previous one."""
    difference, one_sided = subtract(base, head)
    if one_sided is not None:
        return [_non_finite_gap(quantity, layout, one_sided)]
    if not difference.any():
        return []
    scales = np.maximum(layout.norms(base), layout.norms(head)) + TINY
    coarseness = np.maximum(1, LAST_BITS * layout.epsilons / LIMITS[quantity])  # as in bfloat16
    sizes = layout.norms(difference) / (scales * coarseness)
    return [_judge_tensors(quantity, sizes, limits[quantity])]


def compare_updates(
    history: WeightHistory, layout: Layout, base: WeightChange, head: WeightChange, limits: Limits
) -> tuple[WeightHistory, list[Gap]]:
    """Compare what one update did to each tensor, and judge the total that is overwritten.

    That total, the drift, includes the edits that the script made between its updates.
    """
    overwritten, one_sided = subtract(base.after, head.after)
    if one_sided is not None:
        return history, [_non_finite_gap("update", layout, one_sided)]
    if not overwritten.any():
        return history, []
    history = WeightHistory(
        history.initial,
        np.maximum(history.farthest, layout.norms(base.after - history.initial)),
        history.overwrites + 1,
        history.total_difference + overwritten,
    )
    # A small update is lost in the last bit of the weights, whose errors add up like a random walk.
    last_bit = layout.epsilons * np.maximum(layout.norms(base.after), history.farthest) + TINY
    update_scales = layout.norms(base.after - base.before) + last_bit * (
        LAST_BITS / LIMITS["update"]
    )
    drift_scales = history.farthest + last_bit * (
        (2 + 3 * math.sqrt(history.overwrites)) / LIMITS["drift"]
    )
    update_sizes = layout.norms(overwritten - (head.before - base.before)) / update_scales
    drift_sizes = layout.norms(np.asarray(history.total_difference)) / drift_scales
    return history, [
        _judge_tensors("update", update_sizes, limits["update"]),
        _judge_tensors("drift", drift_sizes, limits["drift"]),
    ]


# Buffers, and parameters that no optimizer trains


def compare_buffer(
    overwritten: np.ndarray | float,
    base: np.ndarray,
    head: np.ndarray,
    epsilon: float,
    limits: Limits,
) -> tuple[np.ndarray | float, Gap, bool]:
    """Compare one tensor. Return the new total overwritten, the gap, and whether to overwrite.

    A moving average such as a target network adds up its own rounding errors, until they look
    like a change in the gradient. So a difference in the last bits is overwritten. A larger one
    is left in place, where it shows if it grows.
    """
    floor = BUFFER_FLOOR * math.sqrt(base.size)
    size = relative_distance(base, head, floor)
    if size > max(limits["buffers"], LAST_BITS * epsilon):
        return overwritten, Gap("buffers", size, CHANGED), False
    if size > LAST_BITS * epsilon:
        return overwritten, Gap("buffers", size, ROUNDING), False
    overwritten = overwritten + subtract(base, head)[0]
    total = relative_distance(base, base + overwritten, floor)
    if total > TOTAL_LIMIT:
        doubt = "small differences in a buffer added up to more than rounding should"
        return overwritten, Gap("buffers", total, AMBIGUOUS, doubt=doubt), True
    return overwritten, Gap("buffers", size, ROUNDING), True


# Envs


class ActionHistory(NamedTuple):
    """Of the calls that one line makes on one env, so that training cannot dilute an evaluation."""

    flips: int = 0
    flip_level: float = 0.0  # rises by 1 with each flip, and falls by FLIP_RATE with each action
    actions_at_last_flip: int = 0
    first_flip: Moment | None = None
    # For each continuous action dimension, over the steps in which the actions were not equal.
    total_magnitude: np.ndarray | float = 0.0
    total_difference: np.ndarray | float = 0.0


def largest_elementwise_gap(base: Sequence[np.ndarray], head: Sequence[np.ndarray]) -> float | None:
    """Return the largest difference as a share of the base's value, or of 1 if that is larger.

    Return None if the sides have different numbers of elements.
    """
    if [leaf.size for leaf in base] != [leaf.size for leaf in head]:
        return None
    largest = 0.0
    for base_leaf, head_leaf in zip(base, head):
        values = base_leaf.astype(np.float64).ravel()
        difference, one_sided = subtract(values, head_leaf.ravel())
        if one_sided is not None:
            return math.inf
        largest = max(largest, (np.abs(difference) / np.fmax(np.abs(values), 1)).max(initial=0))
    return float(largest)


def compare_actions(
    history: ActionHistory,
    base: Sequence[np.ndarray],
    head: Sequence[np.ndarray],
    actions_so_far: int,
    may_flip: bool,
    limits: Limits,
    moment: Moment,
) -> tuple[ActionHistory, Gap]:
    """Compare the actions of one step. The base's arrays have their original shapes."""
    size = largest_elementwise_gap(base, head)
    if size is None:
        return history, Gap("actions", None, CHANGED)
    pairs = [(old, new.reshape(old.shape)) for old, new in zip(base, head)]
    continuous = [(old, new) for old, new in pairs if old.dtype.kind == "f"]
    flips = sum(np.count_nonzero(old != new) for old, new in pairs if old.dtype.kind != "f")

    if continuous:
        if flips and largest_elementwise_gap(*zip(*continuous)) > limits["actions"]:  # type: ignore[operator]
            return history, Gap("actions", size, CHANGED)
        magnitude = np.concatenate([_by_dimension(old) for old, _ in continuous])
        difference = np.concatenate([_by_dimension(new - old) for old, new in continuous])
        if np.shape(history.total_magnitude) not in ((), magnitude.shape):  # a batch of any size
            magnitude, difference = magnitude.sum(), difference.sum()
        history = history._replace(
            total_magnitude=history.total_magnitude + magnitude,
            total_difference=history.total_difference + difference,
        )
    if not flips:
        return history, Gap("actions", size, CHANGED if size > limits["actions"] else ROUNDING)

    level = history.flip_level - FLIP_RATE * (actions_so_far - history.actions_at_last_flip)
    history = history._replace(
        flips=history.flips + int(flips),
        flip_level=max(0.0, level) + int(flips),
        actions_at_last_flip=actions_so_far,
        first_flip=history.first_flip or moment,
    )
    is_tolerated = may_flip and history.flip_level <= FLIP_BURST - 0.5
    return history, Gap("actions", size, TOLERATED if is_tolerated else CHANGED)


def _by_dimension(actions: np.ndarray) -> np.ndarray:
    """Return the summed magnitude of each action dimension, over a batch of envs."""
    magnitudes = np.abs(np.atleast_1d(actions))
    rows = magnitudes.reshape(-1, magnitudes.shape[-1])
    return np.asarray(np.nansum(rows, axis=0, dtype=np.float64))


def review_actions(history: ActionHistory, actions: int, limits: Limits) -> list[Gap]:
    """Judge a whole run's flips, and its overwritten actions on each dimension's own scale."""
    gaps = []
    if history.flips > FLIP_RATE * actions:
        doubt = (
            f"{history.flips:,} of {actions:,} actions differed, too many to put down to rounding"
        )
        gaps.append(Gap("actions", 1.0, AMBIGUOUS, doubt=doubt, since=history.first_flip))
    total = float(np.max(history.total_difference / np.maximum(history.total_magnitude, TINY)))
    if total > max(TOTAL_LIMIT, limits["actions"]):
        gaps.append(Gap("actions", total, CHANGED))
    elif total > limits["actions"]:
        doubt = "small differences in the actions added up to more than rounding should"
        gaps.append(Gap("actions", total, AMBIGUOUS, doubt=doubt))
    return gaps


def compare_results(
    quantity: str,
    base: Sequence[np.ndarray],
    head: Sequence[np.ndarray],
    largest_so_far: float,
    limits: Limits,
) -> Gap:
    """Compare what an env returned. `largest_so_far` is the largest gap in its observations."""
    size = largest_elementwise_gap(base, head)
    if size is not None and size <= limits[quantity]:
        return Gap(quantity, size, ROUNDING)
    if size is not None and size < DRIFT_GROWTH * largest_so_far:
        doubt = "the env's own state has drifted, from a difference the size of rounding"
        return Gap(quantity, size, CHANGED, doubt=doubt)
    return Gap(quantity, size, CHANGED)

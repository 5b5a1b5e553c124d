"""The head's view of the base: the events that the base has reported and the head has yet to match.

The sides need not make their calls in the same order. The head looks up the base's counterpart of
each of its own events, and reads ahead to find it, but never by more than one round of updates.
A compiler may reorder whole loops that are independent, so compiled code gets more slack.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .arrays import unpack
from .channel import OtherSideEnded
from .matching import Parameter, have_same_values, match_parameters
from .protocol import (
    CONTINUE,
    SHOW_VARIABLES,
    Array,
    CannotFollow,
    End,
    EnvStep,
    Moment,
    OpenUpdate,
    TensorGroup,
    Update,
    Variables,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .channel import Channel

# By how much the order of compiled updates may differ between the sides.
SLACK_UPDATES, SLACK_BYTES = 256, 2**28


class PendingUpdate:
    """An update of the base, of which the head has not yet updated all tensors."""

    def __init__(self, message: Update, before: Array) -> None:
        self.message = message
        self.vectors = unpack(before), unpack(message.gradient), unpack(message.after)
        self.unmatched = set(message.tensors)

    @property
    def is_untouched(self) -> bool:
        return len(self.unmatched) == len(self.message.tensors)

    def parts(self) -> Iterator[tuple[int, list[np.ndarray], float]]:
        """Yield each unmatched tensor's number, its three vectors and its epsilon."""
        start, message = 0, self.message
        for tensor, size, epsilon in zip(message.tensors, message.sizes, message.epsilons):
            if tensor in self.unmatched:
                yield tensor, [vector[start : start + size] for vector in self.vectors], epsilon
            start += size

    def has_unmatched_movement(self) -> bool:
        return any(not np.array_equal(before, after) for _, (before, _, after), _ in self.parts())


class Counterpart(NamedTuple):
    """The base's side of one of the head's updates, in the order of the head's tensors.

    Where the base has no such tensor, `tensors` has None and the gradient is the head's.
    """

    before: np.ndarray
    gradient: np.ndarray
    after: np.ndarray
    tensors: tuple[int | None, ...]
    epsilons: tuple[float, ...]
    messages: list[Update]  # that it was put together from
    loss: float | None  # if both sides updated the same tensors at once

    @property
    def moment(self) -> Moment:
        return self.messages[-1].moment

    def completed_with(self, update: OpenUpdate) -> Counterpart:
        """Fill in the head's weights for tensors that the base lacks, as if they stood still."""
        if None not in self.tensors:
            return self
        is_missing = np.repeat([tensor is None for tensor in self.tensors], update.group.sizes)
        return self._replace(
            before=np.where(is_missing, update.before, self.before),
            after=np.where(is_missing, update.before, self.after),
        )


class Timeline:
    def __init__(self, channel: Channel, is_ordered: bool) -> None:
        self.channel, self.is_ordered = channel, is_ordered
        self.slack = 0 if is_ordered else SLACK_UPDATES
        self.base_groups: set[tuple[int, ...]] = set()  # the tensors of each of its optimizers
        self.steps: dict[int, dict[int, EnvStep]] = {}  # by the base's env, then by its step
        self.updates: list[PendingUpdate] = []
        self.end: End | None = None
        self.waiting_update: PendingUpdate | None = None  # at which the base waits for an answer
        self.latest = Moment(0, 0)
        self.weights_after: dict[int, Array] = {}  # by the base's optimizer
        self.base_tensor_of: dict[int, int] = {}  # by the head's tensor

    # Reading

    def read_until(self, is_found: Callable[[], object], past_updates: bool) -> None:
        """Read from the base until `is_found`, or as far as the head may look ahead."""
        while not is_found() and not self.end:
            if self.waiting_update and self.waiting_update.is_untouched:
                optimizers = [u.message.optimizer for u in self.updates if u.is_untouched]
                if not past_updates or len(optimizers) - len(set(optimizers)) > self.slack:
                    return
            self._read_batch()

    def _read_batch(self) -> None:
        try:
            self.release_base()
            messages = self.channel.receive()
        except OtherSideEnded:
            messages = [End()]
        for message in messages:
            if isinstance(message, End):
                self.end = message
                return
            self.latest = message.moment
            if isinstance(message, EnvStep):
                self.steps.setdefault(message.env, {})[message.step] = message
            else:
                before = message.before or self.weights_after[message.optimizer]
                self.weights_after[message.optimizer] = message.after
                self.waiting_update = PendingUpdate(message, before)
                self.updates.append(self.waiting_update)
                self.base_groups.add(message.tensors)
                self.slack = min(self.slack, SLACK_BYTES // (3 * len(message.after.data)))

    def release_base(self) -> None:
        waiting, self.waiting_update = self.waiting_update, None
        if waiting and waiting.message.awaits_answer:
            self.channel.send(CONTINUE)

    def variables_at(self, messages: list[Update]) -> Variables | None:
        """Return the base's variables, if it is still waiting at one of these updates."""
        waiting = self.waiting_update
        if not waiting or not any(m is waiting.message and m.awaits_answer for m in messages):
            return None
        self.channel.send(SHOW_VARIABLES)
        return self.channel.receive()

    # Updates

    def take_counterpart(self, update: OpenUpdate) -> Counterpart | None:
        """Find the base's next update of each of these tensors. Return None if there is none."""
        self.read_until(lambda: self.updates, past_updates=False)
        group = update.group
        tensors = tuple(map(self.base_tensor_of.get, group.tensors))
        if self.is_ordered:
            first = self.updates[0] if self.updates else None
            if first and first.is_untouched and first.message.tensors == tensors:  # the usual case
                return self._take_whole(first)
        elif match := self._find_by_content(update, tensors):
            if match.message.tensors != tensors:
                self.base_tensor_of.update(zip(group.tensors, match.message.tensors))
            return self._take_whole(match)

        weights = np.zeros_like(update.gradient) if update.before is None else update.before
        boundaries = np.cumsum(group.sizes[:-1])
        head_parts = list(zip(np.split(weights, boundaries), np.split(update.gradient, boundaries)))
        pairing: dict[int, int] = {}

        def has_found_all() -> bool:
            nonlocal pairing
            pairing, is_complete = self._pair_tensors(update, head_parts)
            return is_complete

        self.read_until(has_found_all, past_updates=True)
        self._refuse_regrouped_tensors(group, head_parts, pairing)
        return self._assemble(group, head_parts, pairing)

    def _take_whole(self, update: PendingUpdate) -> Counterpart:
        update.unmatched.clear()
        self.updates.remove(update)
        message = update.message
        return Counterpart(
            *update.vectors, message.tensors, message.epsilons, [message], message.loss
        )

    def _find_by_content(
        self, update: OpenUpdate, tensors: tuple[int | None, ...]
    ) -> PendingUpdate | None:
        """Return the base's first update of the same layout that also has the same values.

        Compiled code cannot tell two networks of one shape apart, such as twin critics, and each
        side may update either of them first.
        """
        is_new = not any(tensor is not None for tensor in tensors)
        claimed = set(self.base_tensor_of.values()) if is_new else set()
        rejected: set[PendingUpdate] = set()

        def agrees(candidate: PendingUpdate) -> bool:
            message, (before, gradient, _) = candidate.message, candidate.vectors
            has_same_layout = message.tensors == tensors or (
                is_new
                and message.sizes == update.group.sizes
                and claimed.isdisjoint(message.tensors)
            )
            return (
                has_same_layout
                and candidate.is_untouched
                and have_same_values(gradient, update.gradient)
                and (update.before is None or have_same_values(before, update.before))
            )

        match: PendingUpdate | None = None

        def has_found() -> bool:
            nonlocal match
            match = next((u for u in self.updates if u not in rejected and agrees(u)), None)
            rejected.update(self.updates)
            return match is not None

        if is_new or tensors in self.base_groups:
            self.read_until(has_found, past_updates=True)
        return match

    def _available(self) -> dict[int, tuple[PendingUpdate, list[np.ndarray], float]]:
        """Return the earliest unmatched update of each of the base's tensors."""
        available: dict[int, tuple[PendingUpdate, list[np.ndarray], float]] = {}
        for update in self.updates:
            for tensor, vectors, epsilon in update.parts():
                available.setdefault(tensor, (update, vectors, epsilon))
        return available

    def _pair_tensors(
        self, update: OpenUpdate, head_parts: list[tuple[np.ndarray, np.ndarray]]
    ) -> tuple[dict[int, int], bool]:
        """Return the base's tensor for each of the head's, and whether to stop looking for more.

        A tensor without a gradient is not waited for, since the base may not have it at all.
        """
        group, available = update.group, self._available()
        claimed = set(self.base_tensor_of.values())
        pairing = {
            tensor: self.base_tensor_of[tensor]
            for tensor in group.tensors
            if self.base_tensor_of.get(tensor) in available
        }
        new_tensors = {
            tensor: Parameter.of(*part)
            for tensor, part in zip(group.tensors, head_parts)
            if tensor not in self.base_tensor_of
        }
        # Where the values do not decide, an optimizer of the same layout is the likeliest.
        by_layout = sorted(available, key=lambda t: available[t][0].message.sizes != group.sizes)
        candidates = {
            tensor: Parameter.of(*available[tensor][1][:2])
            for tensor in by_layout
            if new_tensors and tensor not in claimed
        }
        needed = {t for t, (_, gradient) in zip(group.tensors, head_parts) if gradient.any()}
        certain = set(pairing)
        matches = match_parameters(candidates, new_tensors, knows_values=update.before is not None)
        for tensor, match in matches.items():
            if tensor in needed or (match.has_same_values and match.has_same_gradient):
                pairing[tensor] = match.base
            if match.has_same_values:
                certain.add(tensor)
        return pairing, bool(pairing) and needed <= certain

    def _refuse_regrouped_tensors(
        self,
        group: TensorGroup,
        head_parts: list[tuple[np.ndarray, np.ndarray]],
        pairing: dict[int, int],
    ) -> None:
        """Two layers that are fused into one are no bug, but have no counterparts."""
        taken = {*pairing.values(), *self.base_tensor_of.values()}
        head_left = sum(
            weights.size
            for tensor, (weights, _) in zip(group.tensors, head_parts)
            if tensor not in pairing and tensor not in self.base_tensor_of
        )
        for update in self.updates:
            base_left = sum(v[0].size for tensor, v, _ in update.parts() if tensor not in taken)
            if head_left and head_left == base_left:
                raise CannotFollow("the sides divide their parameters into different tensors")

    def _assemble(
        self,
        group: TensorGroup,
        head_parts: list[tuple[np.ndarray, np.ndarray]],
        pairing: dict[int, int],
    ) -> Counterpart | None:
        if not pairing:
            return None
        available, rows, epsilons = self._available(), [], []
        sources: dict[int, Update] = {}
        tensors = tuple(map(pairing.get, group.tensors))
        is_same_order = any(update.message.tensors == tensors for update in self.updates)
        for tensor, base_tensor, (weights, gradient) in zip(group.tensors, tensors, head_parts):
            if base_tensor is None:
                rows.append([weights, gradient, weights])
                epsilons.append(0.0)
                continue
            update, vectors, epsilon = available[base_tensor]
            update.unmatched.discard(base_tensor)
            sources[update.message.moment.update] = update.message
            rows.append(vectors)
            epsilons.append(epsilon)
            # Tensors that are equal and have no gradient yet cannot be told apart, so they are
            # paired anew at the next update.
            if is_same_order or gradient.any():
                self.base_tensor_of[tensor] = base_tensor
        self.updates = [update for update in self.updates if update.unmatched]
        if any(message.copies != group.copies for message in sources.values()):
            raise CannotFollow("the sides train different numbers of copies under vmap or pmap")
        messages = [sources[number] for number in sorted(sources)]
        is_one_to_one = len(messages) == 1 and set(messages[0].tensors) == set(tensors)
        before, gradient, after = map(np.concatenate, zip(*rows))
        loss = messages[0].loss if is_one_to_one else None
        return Counterpart(before, gradient, after, tensors, tuple(epsilons), messages, loss)

    # What the head has left out

    def take_overdue_updates(self, update: float) -> list[PendingUpdate]:
        """Remove and return what is left of the base's updates up to this one."""
        if not self.updates or self.updates[0].message.moment.update > update:
            return []
        overdue = [u for u in self.updates if u.message.moment.update <= update]
        del self.updates[: len(overdue)]
        return overdue

    def take_overdue_steps(self, update: float) -> list[EnvStep]:
        """Remove the env steps that the base took before this update. Return each env's first."""
        firsts = []
        for env, steps in list(self.steps.items()):
            if steps and (first := next(iter(steps.values()))).moment.update <= update:
                firsts.append(first)
                steps = self.steps[env] = {
                    n: s for n, s in steps.items() if s.moment.update > update
                }
            if not steps:
                del self.steps[env]
        return firsts

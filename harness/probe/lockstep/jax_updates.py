"""The host's half of the JAX adapter: joins each gradient with the weights that it updates.

The two arrive in separate callbacks, with those of other optimizers in between. The arrays here
have one row for each copy of the model under `vmap` or `pmap`, and a column for each parameter.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .protocol import MAX_PARAMETERS, CannotFollow, OpenUpdate, TensorGroup

if TYPE_CHECKING:
    from collections.abc import Callable

    from .session import Session

MAX_OPEN_UPDATES = 64
NOT_APPLIED = "an optax optimizer's updates are not applied with optax.apply_updates"
UNKNOWN_SITE = -1


class Leaf(NamedTuple):
    """One array of floats in a pytree."""

    path: str
    shape: tuple[int, ...]


class Structure(NamedTuple):
    """The paths, shapes and precisions of a pytree's float arrays, which identify an optimizer."""

    leaves: tuple[Leaf, ...]
    epsilons: tuple[float, ...]

    def columns_of(self, leaves: tuple[Leaf, ...]) -> slice | np.ndarray:
        """Return the columns that hold these leaves."""
        if leaves == self.leaves:
            return slice(None)
        sizes = [math.prod(leaf.shape) for leaf in self.leaves]
        return np.repeat([leaf in leaves for leaf in self.leaves], sizes)


class OpenGradient(NamedTuple):
    """A gradient that has gone into an optimizer, whose result has yet to be applied."""

    site: int  # the call of the optimizer, as it was traced
    leaves: tuple[Leaf, ...]
    update: OpenUpdate


class SharedAnswers:
    """Under `pmap` every device makes the same callback. The first one works out the answer."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[int, int]] = Counter()  # by site and device
        # By site and call: the answer, and the devices that have yet to take it.
        self.waiting: dict[tuple[int, int], tuple[np.ndarray, set[int]]] = {}

    def get(
        self, site: int, device: int, devices: int, answer: Callable[[], np.ndarray]
    ) -> np.ndarray:
        if devices == 1:
            return answer()
        self.calls[site, device] += 1
        key = site, self.calls[site, device]
        if key not in self.waiting:
            # The answer may be a view of the first device's buffer, which XLA will reuse.
            self.waiting[key] = answer().copy(), set(range(devices))
        result, remaining_devices = self.waiting[key]
        remaining_devices.discard(device)
        if not remaining_devices:
            del self.waiting[key]
        return result


class HostUpdates:
    def __init__(self) -> None:
        self.groups: dict[tuple[Structure, int], TensorGroup] = {}  # also by the number of copies
        self.tensor_names: list[str] = []
        self.open_gradients: list[OpenGradient] = []

    def begin(
        self, session: Session, structure: Structure, site: int, gradient: np.ndarray
    ) -> np.ndarray | None:
        """Return the gradient that the optimizer is to use, if that is another."""
        if len(self.open_gradients) >= MAX_OPEN_UPDATES:
            raise CannotFollow(NOT_APPLIED)
        update = OpenUpdate(self._group_of(structure, len(gradient)), None, gradient.flatten())
        self.open_gradients.append(OpenGradient(site, structure.leaves, update))
        return session.begin_update(update)

    def end(
        self,
        session: Session,
        structure: Structure,
        site: int,
        after: np.ndarray,
        before: np.ndarray,
    ) -> np.ndarray:
        """Return the weights that training is to go on with.

        Under `optax.multi_transform`, several optimizers each update a part of the weights. Weights
        that no optimizer has had a gradient for are compared as if their gradient were zero.
        """
        result, copies = after.copy(), len(after)
        parts = [(g.leaves, g.update) for g in self._take_gradients(structure, site, copies)]
        covered = {leaf for leaves, _ in parts for leaf in leaves}
        if len(covered) < len(structure.leaves):
            rest = Structure(*zip(*(pair for pair in zip(*structure) if pair[0] not in covered)))
            weights = before[:, structure.columns_of(rest.leaves)].flatten()
            update = OpenUpdate(self._group_of(rest, copies), weights, np.zeros_like(weights))
            session.begin_update(update)
            parts.append((rest.leaves, update))
        for leaves, update in parts:
            columns = structure.columns_of(leaves)
            update.before = before[:, columns].flatten()
            replacement = session.end_update(update, after[:, columns].flatten())
            if replacement is not None:
                result[:, columns] = replacement.reshape(copies, -1)
            session.after_update(update)
        return result

    def check_complete(self) -> None:
        if self.open_gradients:
            raise CannotFollow(NOT_APPLIED)

    def _take_gradients(self, structure: Structure, site: int, copies: int) -> list[OpenGradient]:
        """Remove and return the gradients of these weights: their site's, or else the oldest."""
        taken, remaining = [], set(structure.leaves)
        for gradient in sorted(self.open_gradients, key=lambda gradient: gradient.site != site):
            if gradient.update.group.copies == copies and remaining.issuperset(gradient.leaves):
                remaining.difference_update(gradient.leaves)
                taken.append(gradient)
        self.open_gradients = [g for g in self.open_gradients if not any(g is t for t in taken)]
        return taken

    def _group_of(self, structure: Structure, copies: int) -> TensorGroup:
        """Return the tensors of a structure. Each copy has its own, to be judged separately."""
        if (structure, copies) not in self.groups:
            sizes = tuple(math.prod(leaf.shape) for leaf in structure.leaves) * copies
            if sum(sizes) > MAX_PARAMETERS:
                raise CannotFollow(f"an optimizer has over {MAX_PARAMETERS:,} parameters")
            first = len(self.tensor_names)
            self.tensor_names += [
                f"params{leaf.path}" + (f" of copy {copy}" if copies > 1 else "")
                for copy in range(copies)
                for leaf in structure.leaves
            ]
            tensors = tuple(range(first, first + len(sizes)))
            group = TensorGroup(
                len(self.groups), tensors, sizes, structure.epsilons * copies, copies
            )
            self.groups[structure, copies] = group
        return self.groups[structure, copies]

"""Pairs the head's tensors with the base's by their contents. All functions here are pure.

A refactor may rename, reorder or regroup tensors, but equal computations give them equal values.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .arrays import unpack

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Mapping, Sequence

    from .protocol import NamedTensor

SAMPLE_SIZE = 128
SAME_VALUES = 1e-2  # a relative distance; the comparator has the final word


class Parameter(NamedTuple):
    """A parameter at an update: its size, and evenly spaced samples of its values and gradient."""

    size: int
    values: np.ndarray
    gradient: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, gradient: np.ndarray) -> Parameter:
        return cls(values.size, _sample(values), _sample(gradient))


def have_same_values(base: np.ndarray, head: np.ndarray) -> bool:
    """Return whether two vectors of one size are close enough to be counterparts."""
    base, head = _sample(base), _sample(head)
    return bool(np.abs(base - head).sum() <= SAME_VALUES * (np.abs(base) + np.abs(head)).sum())


class Match(NamedTuple):
    base: int
    has_same_values: bool
    has_same_gradient: bool


def match_parameters(
    base: Mapping[int, Parameter], head: Mapping[int, Parameter], knows_values: bool = True
) -> dict[int, Match]:
    """Return the base's parameter for each of the head's that has one of the same size.

    Equal values come first. Among parameters with equal values, such as biases that start at
    zero, the gradient decides, and then the order. If the head's values are not known yet, only
    an equal gradient outweighs the order.
    """
    matches = {}
    for size in {parameter.size for parameter in head.values()}:
        base_ids = [key for key, parameter in base.items() if parameter.size == size]
        head_ids = [key for key, parameter in head.items() if parameter.size == size]
        if not base_ids:
            continue
        values = _distances([head[i].values for i in head_ids], [base[i].values for i in base_ids])
        gradients = _distances(
            [head[i].gradient for i in head_ids], [base[i].gradient for i in base_ids]
        )
        if not knows_values:
            values, gradients = 0 * values, np.where(gradients > SAME_VALUES, 1, gradients)
        costs = 10 * (values > SAME_VALUES) + values + gradients
        for row, column in _cheapest_pairs(costs):
            matches[head_ids[row]] = Match(
                base_ids[column],
                bool(values[row, column] <= SAME_VALUES),
                bool(gradients[row, column] <= SAME_VALUES),
            )
    return matches


class BufferPair(NamedTuple):
    """The positions of a tensor in two snapshots."""

    base: int
    head: int
    has_same_name: bool


def match_buffers(base: Sequence[NamedTensor], head: Sequence[NamedTensor]) -> list[BufferPair]:
    """Pair tensors of the same name and shape, nearest first, and then those of the same shape.

    A tensor that is left over exists on one side only.
    """
    pairs: list[BufferPair] = []

    def pair_by(key_of: Callable[[NamedTensor], Hashable], has_same_name: bool) -> None:
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, tensors in enumerate((base, head)):
            taken = {pair[side] for pair in pairs}
            for position, tensor in enumerate(tensors):
                if position not in taken:
                    groups[key_of(tensor)][side].append(position)
        for base_positions, head_positions in groups.values():
            if len(base_positions) == len(head_positions) == 1:
                pairs.append(BufferPair(base_positions[0], head_positions[0], has_same_name))
            elif base_positions and head_positions:
                costs = _distances(
                    [_sample(unpack(head[i].values)) for i in head_positions],
                    [_sample(unpack(base[i].values)) for i in base_positions],
                )
                for row, column in _cheapest_pairs(costs):
                    pair = BufferPair(base_positions[column], head_positions[row], has_same_name)
                    pairs.append(pair)

    pair_by(lambda tensor: (tensor.name, tensor.values.shape), has_same_name=True)
    if len(pairs) < min(len(base), len(head)):
        pair_by(lambda tensor: tensor.values.shape, has_same_name=False)
    return pairs


def _sample(values: np.ndarray) -> np.ndarray:
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    return values[:: (values.size // SAMPLE_SIZE) | 1].astype(np.float64)


def _distances(rows: list[np.ndarray], columns: list[np.ndarray]) -> np.ndarray:
    """Return the relative distance, from 0 to 1, between each row and each column."""
    stacked = np.stack(columns)
    distances = [
        np.abs(stacked - row).sum(1) / (np.abs(stacked).sum(1) + np.abs(row).sum() + 1e-30)
        for row in rows
    ]
    return np.fmin(np.stack(distances), 1.0)


def _cheapest_pairs(costs: np.ndarray) -> list[tuple[int, int]]:
    """Pair rows with columns greedily. Equal costs keep the original order."""
    pairs: list[tuple[int, int]] = []
    used_rows, used_columns = set(), set()
    for position in np.argsort(costs, axis=None, kind="stable").tolist():
        row, column = divmod(position, costs.shape[1])
        if row not in used_rows and column not in used_columns:
            pairs.append((row, column))
            used_rows.add(row)
            used_columns.add(column)
            if len(pairs) == min(costs.shape):
                break
    return pairs

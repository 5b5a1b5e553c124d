"""Converts a script's tensors, arrays and nested containers to and from `Array` messages."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .protocol import Array

if TYPE_CHECKING:
    from collections.abc import Iterator

NUMERIC_KINDS = "biuf"


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(value: Any) -> np.ndarray:
    if is_torch_tensor(value):
        value = value.detach().cpu()
        return (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def pack(values: np.ndarray) -> Array:
    return Array(values.dtype.str, values.shape, values.tobytes())


def unpack(array: Array) -> np.ndarray:
    """Return the values as a flat, read-only vector."""
    return np.frombuffer(array.data, array.dtype)


def is_list_of_numbers(items: Any) -> bool:
    return all(isinstance(item, (int, float, np.number, np.bool_)) for item in items)


def pack_leaves(value: Any) -> list[Array]:
    """Return the numeric arrays in a value, however they are nested in dicts, lists and tuples."""
    if type(value) is not np.ndarray:
        if isinstance(value, dict):
            return [leaf for key in sorted(value, key=str) for leaf in pack_leaves(value[key])]
        if isinstance(value, (list, tuple)) and not is_list_of_numbers(value):
            return [leaf for item in value for leaf in pack_leaves(item)]
        value = to_numpy(value)
    return [pack(value)] if value.dtype.kind in NUMERIC_KINDS else []


def replace_leaves(original: Any, leaves: Iterator[Array], in_place: bool) -> Any:
    """Return `original` with its numeric arrays replaced, in the order of `pack_leaves`."""
    if isinstance(original, dict):
        keys = sorted(original, key=str)
        replaced = {key: replace_leaves(original[key], leaves, in_place) for key in keys}
        return {key: replaced[key] for key in original}
    if isinstance(original, (list, tuple)) and not is_list_of_numbers(original):
        items = [replace_leaves(item, leaves, in_place) for item in original]
        return getattr(original, "_make", type(original))(items)
    if not pack_leaves(original):
        return original
    values = unpack(next(leaves)).reshape(np.shape(original)).copy()
    if is_torch_tensor(original):
        tensor = sys.modules["torch"].as_tensor(values).to(original)
        return original.data.copy_(tensor) if in_place else tensor
    if isinstance(original, (int, float, np.generic, list, tuple)):
        return type(original)(values.tolist())
    if in_place and isinstance(original, np.ndarray) and original.flags.writeable:
        original[...] = values
    return values.astype(original.dtype)

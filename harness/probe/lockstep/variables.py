"""Collects and compares the script's own variables, as evidence about a difference."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import NUMERIC_KINDS, is_list_of_numbers, is_torch_tensor, pack, to_numpy, unpack
from .comparator import relative_distance
from .protocol import Array, VariableComparison

if TYPE_CHECKING:
    from types import FrameType

PROBE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
NOT_THE_SCRIPT = ("/torch/", "/jax/", PROBE_FOLDER, "<")
MAX_VARIABLES, MAX_DEPTH, MAX_ITEMS = 3_000, 4, 50
MAX_ELEMENTS = 50_000  # a larger array is represented by the sums of its blocks
LARGEST_VARIABLE = 2**28
VARIABLE_LIMIT = 2e-5


def collect_variables() -> dict[str, Array]:
    """Return the numbers that the calling functions can see, the outermost function's first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        is_standard = path.startswith(os.path.dirname(os.__file__)) and "-packages/" not in path
        if not is_standard and not any(part in path for part in NOT_THE_SCRIPT):
            frames.append(frame)
        frame = frame.f_back
    level = [
        (name, value)
        for frame in reversed(frames)
        for name, value in list(frame.f_locals.items())
        if not name.startswith("__")
    ]
    # Search breadth first, so that each value gets its shortest name.
    variables: dict[str, Array] = {}
    visited: dict[int, object] = {}
    for _ in range(MAX_DEPTH):
        next_level = []
        for name, value in level[: 10 * MAX_VARIABLES]:
            summary = _summarize(value)
            if summary and len(variables) < MAX_VARIABLES:
                name = name[len("self.") :] if name.startswith("self.") else name
                while name in variables:  # another function has a variable of this name
                    name += "'"
                variables[name] = summary
            elif not summary and id(value) not in visited:
                visited[id(value)] = value
                next_level += [(name + suffix, member) for suffix, member in _members(value)]
        level = next_level
    return variables


def _is_array(value: Any) -> bool:
    jax_array = getattr(sys.modules.get("jax"), "Array", np.ndarray)
    return isinstance(value, (np.ndarray, jax_array)) or is_torch_tensor(value)


def _summarize(value: Any) -> Array | None:
    """Return a value's numbers, or None if it is not numeric or cannot be read."""
    try:
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
            value = list(value.parameters())[:MAX_ITEMS]
        if type(value) in (list, tuple) and value and not is_list_of_numbers(value):
            if not all(map(_is_array, value)):
                return None
            value = np.concatenate([to_numpy(item).ravel()[:MAX_ELEMENTS] for item in value])
        is_plain = isinstance(value, (int, float, list, tuple, np.generic))
        if not (is_plain or _is_array(value)) or hasattr(value, "_fields"):
            return None
        if not is_plain and np.prod(value.shape) > LARGEST_VARIABLE:
            return None
        values = to_numpy(value).ravel()
    except Exception:  # it is ragged, sparse, or has no data
        return None
    if values.dtype.kind not in NUMERIC_KINDS or not values.size:
        return None
    if values.size > MAX_ELEMENTS:
        blocks = np.array_split(values, MAX_ELEMENTS // 10)
        values = np.array([block.sum(dtype=float) for block in blocks])
    return pack(values)


def _members(value: Any) -> list[tuple[str, Any]]:
    """Return the items or attributes of a container, each with the code that selects it."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", getattr(value, name)) for name in value._fields]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:MAX_ITEMS])]
    if isinstance(value, dict):
        items = list(value.items())[:MAX_ITEMS]
        return [(f"[{key!r}]", item) for key, item in items if type(key) is str]
    if isinstance(value, (type, type(sys), type(_members))):
        return []
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict:
        return []
    return [(f".{name}", attribute) for name, attribute in list(attributes.items())]


def compare_variables(
    base: dict[str, Array], head: dict[str, Array], generators_differ: bool
) -> VariableComparison:
    comparison = VariableComparison(may_differ_in_random_numbers=generators_differ)
    for name in (name for name in head if name in base):
        old, new = unpack(base[name]), unpack(head[name])
        if len(old) != len(new) or relative_distance(old, new) > VARIABLE_LIMIT:
            is_single = len(old) == len(new) == 1
            comparison.differing[name] = (float(old[0]), float(new[0])) if is_single else None
        elif len(old) > 1 and old.any():
            comparison.agreeing.append(name)
    return comparison

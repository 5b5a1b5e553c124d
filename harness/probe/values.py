"""A script's tensors, arrays and variables as plain bytes, and how far two of them are apart.

It uses the script's own torch and NumPy, and is called only once the script has loaded them.
"""

from __future__ import annotations

import gc
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

    Array = Any
    Leaf = tuple[str, tuple[int, ...], bytes]  # an array's dtype, shape and data

INFINITE = float("inf")
NOT_THE_SCRIPTS = ("/torch/", os.path.dirname(__file__) + os.sep, "<")
MAX_VARIABLES, MAX_DEPTH, MAX_ITEMS = 3_000, 4, 50
MAX_ELEMENTS, LARGEST_VARIABLE = 50_000, 2**28  # between these, sums of blocks stand for it
VARIABLE_LIMIT = 2e-5
LAST_BITS = 4e-7
CLOCKS = {clock: clock() for clock in (time.time, time.perf_counter)}  # as the script started


class _Lazy:
    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        value = vars(self)[attribute] = getattr(sys.modules[self.name], attribute)
        return value


np: Any = _Lazy("numpy")
torch: Any = _Lazy("torch")


def as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return np.asarray(value)


def leaves_of(value: Any) -> list[Leaf]:
    """The numbers in it, however they are nested."""
    if type(value) is not np.ndarray:
        if isinstance(value, dict):
            return [leaf for key in sorted(value, key=str) for leaf in leaves_of(value[key])]
        if isinstance(value, (list, tuple)) and not _are_numbers(value):
            return [leaf for item in value for leaf in leaves_of(item)]
        value = as_array(value)
    return [(value.dtype.str, value.shape, value.tobytes())] if value.dtype.kind in "biuf" else []


def rebuilt(like: Any, leaves: Iterator[Leaf], in_place: bool) -> Any:
    """These leaves, in the form of `like`."""
    if isinstance(like, dict):
        new = {key: rebuilt(like[key], leaves, in_place) for key in sorted(like, key=str)}
        return {key: new[key] for key in like}
    if isinstance(like, (list, tuple)) and not _are_numbers(like):
        items = [rebuilt(item, leaves, in_place) for item in like]
        return getattr(like, "_make", type(like))(items)
    if not leaves_of(like):
        return like
    array = _array(next(leaves)).reshape(np.shape(like)).copy()
    if isinstance(like, torch.Tensor):
        tensor = torch.as_tensor(array).to(like)
        return like.data.copy_(tensor) if in_place else tensor
    if not isinstance(like, np.ndarray):
        return type(like)(array.tolist())
    if in_place and like.flags.writeable:
        like[...] = array
    return array.astype(like.dtype)


def _are_numbers(items: Any) -> bool:
    return all(isinstance(item, (int, float, np.number, np.bool_)) for item in items)


def _array(leaf: Leaf) -> Array:
    return np.frombuffer(leaf[2], leaf[0])


def _difference(old: Array, new: Array) -> Array:
    """NaN equals NaN, and is infinitely far from all else."""
    gaps = new - old
    if not np.isfinite(gaps.sum()):
        gaps[np.isnan(gaps)] = INFINITE
        gaps[(old == new) | (np.isnan(old) & np.isnan(new))] = 0
    return gaps


def _norm(values: Array) -> float:
    squares = float(values @ values)
    if not squares < INFINITE:
        finite = values[np.isfinite(values)].astype(float)
        squares = float(finite @ finite)
    return squares**0.5


def _share(gaps: Array, scale: float) -> float:
    return float(gaps @ gaps) ** 0.5 / (scale or 1e-30)


def size_of(old: Array, new: Array) -> float:
    """Of their difference, as a share of the larger."""
    return _share(_difference(old, new), max(_norm(old), _norm(new)))


def largest_gap(old: list[Leaf], new: list[Leaf]) -> tuple[float | None, int]:
    """As a share of the value, or of 1 if that is larger; and how many whole numbers differ.

    The gap is None if their shapes differ.
    """
    olds, news = list(map(_array, old)), list(map(_array, new))
    if list(map(len, olds)) != list(map(len, news)):
        return None, 0
    largest, flips = 0.0, 0
    for first, second in zip(olds, news):  # noqa: B905
        scale = np.clip(np.nan_to_num(np.abs(first.astype(float))), 1, None)
        gaps = np.abs(_difference(first.astype(float), second.astype(float))) / scale
        largest = max(largest, float(gaps.max(initial=0)))
        flips += 0 if first.dtype.kind == "f" else int(np.count_nonzero(gaps))
    return largest, flips


class Weights:
    """One optimizer's parameters as one vector on the CPU, wherever they are."""

    def __init__(self, parameters: list[Any]) -> None:
        if any(p.is_complex() for p in parameters):
            raise TypeError("complex parameters")
        self.ids = list(map(id, parameters))
        self.last: bytes | None = None  # the base's, after the last update
        self.first: Array = None
        self.drift: Array = 0
        self.usual_loss, self.usual_norms = 0.0, 0.0
        self._lay_out([p for p in parameters if p.numel()])

    def _lay_out(self, parameters: list[Any]) -> None:
        self.parameters, self.sizes = parameters, [p.numel() for p in parameters]
        self.starts = np.cumsum([0, *self.sizes[:-1]])
        is_double = any(p.dtype == torch.float64 for p in parameters)
        self.dtype = "float64" if is_double else "float32"
        self.vector = np.zeros(sum(self.sizes), self.dtype)
        parts = torch.from_numpy(self.vector).split(self.sizes)
        self.views = [part.view(p.shape) for part, p in zip(parts, parameters)]  # noqa: B905
        self.read = self.reader(self.dtype)

    def reader(self, dtype: str) -> Callable[[bytes], Array]:
        return lambda data: np.frombuffer(data, dtype)

    def are_of(self, parameters: list[Any]) -> bool:
        return self.ids == list(map(id, parameters))

    def arrange_as(self, sizes: list[int], values: Array, gradient: Array) -> bool:
        """Put the tensors in the base's order, if it is another. False if they are not the same."""
        if sorted(sizes) != sorted(self.sizes):
            return False
        ours = self.read(self.values()), self.read(self.gradient())
        if sizes == self.sizes and size_of(values, ours[0]) < 1e-3:
            return True

        def sample(vectors: Any, start: int, size: int) -> Array:
            return np.concatenate([vector[start : start + min(size, 64)] for vector in vectors])

        free, order = dict(enumerate(zip(self.starts, self.sizes))), []  # noqa: B905
        for start, size in zip(np.cumsum([0, *sizes]), sizes):  # noqa: B905
            wanted = sample((values, gradient), start, size)
            gaps = {
                i: size_of(wanted, sample(ours, *at)) for i, at in free.items() if at[1] == size
            }
            order.append(min(gaps, key=gaps.__getitem__))
            del free[order[-1]]
        self._lay_out([self.parameters[index] for index in order])
        return True

    def values(self) -> bytes:
        _copy(self.views, self.parameters)
        return self.vector.tobytes()

    def gradient(self) -> bytes:
        views, gradients = self._with_gradients()
        if len(views) < len(self.views):
            self.vector[:] = 0
        _copy(views, [g.to_dense() if g.is_sparse else g for g in gradients])
        return self.vector.tobytes()

    def set_values(self, values: Array, is_nudged: bool) -> None:
        """Nudged, each is off by its last bit, up or down."""
        self.vector[:] = values
        if is_nudged:
            is_odd = self.vector.view(f"u{self.vector.itemsize}") % 2 == 1
            self.vector *= 1 + np.where(is_odd, 1, -1) * np.finfo(self.dtype).eps
        _copy([p.data for p in self.parameters], self.views)

    def undo_rounding(self, values: Array) -> None:
        """Take these for each tensor that differs in its last bits only. More is left to show."""
        ours = self.read(self.values())
        is_near = self._norms(_difference(values, ours)) <= LAST_BITS * self._norms(values)
        self.set_values(np.where(np.repeat(is_near, self.sizes), values, ours), False)

    def _norms(self, vector: Array) -> Array:
        """Of each tensor."""
        return np.sqrt(np.add.reduceat(np.square(vector), self.starts))

    def set_gradient(self, gradient: Array) -> None:
        self.vector[:] = gradient
        views, gradients = self._with_gradients()
        dense = [index for index, g in enumerate(gradients) if not g.is_sparse]
        _copy([gradients[i] for i in dense], [views[i] for i in dense])

    def _with_gradients(self) -> tuple[list[Any], list[Any]]:
        gradients = [p.grad for p in self.parameters]
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        return [self.views[i] for i in present], [gradients[i] for i in present]

    def loss_gap(self, old: float, new: float) -> float:
        """A loss that passes through zero rounds as its terms do, so its usual size counts."""
        if not abs(new - old) < INFINITE:
            return 0.0 if str(old) == str(new) else INFINITE
        self.usual_loss += 0.1 * (abs(old) - self.usual_loss)
        return abs(new - old) / max(abs(old), abs(new), self.usual_loss)

    def gradient_gap(self, old: Array, new: Array) -> float:
        """Of the tensor that differs most, or a critic's gradient would dwarf an actor's."""
        gaps, norms = self._norms(_difference(old, new)), self._norms(old)
        norms[~np.isfinite(norms)] = 0
        self.usual_norms += 0.1 * (norms - self.usual_norms)
        scales = np.maximum(norms, self.usual_norms)
        # A gradient that is zero on paper, as that of a bias before a batch norm, is all rounding.
        return float((gaps / (scales + 2e-3 * scales.max() + 1e-30)).max())

    def update_gaps(
        self, old_before: Array, old_after: Array, new_before: Array, new_after: Array
    ) -> tuple[float, float]:
        """Of this update, and of the sum of all so far."""
        update = old_after - old_before
        gaps = _difference(update, new_after - new_before)
        self.drift = self.drift + gaps
        if self.first is None:
            self.first = old_before
        floor = 2e-3 * _norm(old_after)  # a small update is lost in the weights' own last bit
        way = _norm(old_after - self.first)
        return _share(gaps, _norm(update) + floor), _share(self.drift, way + floor)


def target_parameters() -> list[Any]:
    """Those that no optimizer holds, such as a target network's."""
    gc.collect()
    objects, optimizer, parameter = gc.get_objects(), torch.optim.Optimizer, torch.nn.Parameter
    optimizers = (o for o in objects if issubclass(type(o), optimizer))
    groups = (group for o in optimizers for group in vars(o).get("param_groups", ()))
    trained = {id(p) for group in groups for p in group["params"]}
    others = (p for p in objects if type(p) is parameter and id(p) not in trained)
    return [p for p in others if p.is_floating_point() and not (p.is_meta or p.is_sparse)]


def _copy(targets: list[Any], sources: list[Any]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def scripts_variables() -> dict[str, Leaf]:
    """The numbers that the calling functions can see, the outermost function's first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        is_standard = path.startswith(os.path.dirname(os.__file__)) and "-packages/" not in path
        if not is_standard and not any(part in path for part in NOT_THE_SCRIPTS):
            frames.append(frame)
        frame = frame.f_back
    # Breadth first, so that each value gets its shortest name.
    level = [(n, v) for f in reversed(frames) for n, v in list(f.f_locals.items()) if n[:2] != "__"]
    found: dict[str, Leaf] = {}
    opened: dict[int, object] = {}
    for _ in range(MAX_DEPTH):
        below = []
        for name, value in level[: 10 * MAX_VARIABLES]:
            if (leaf := _summary(value)) and len(found) < MAX_VARIABLES:
                name = name[len("self.") :] if name.startswith("self.") else name
                while name in found:  # another function's
                    name += "'"
                found[name] = leaf
            elif not leaf and id(value) not in opened:
                opened[id(value)] = value
                below += [(name + part, inner) for part, inner in _parts(value)]
        level = below
    return found


def _summary(value: Any) -> Leaf | None:
    if type(value) is float and any(start < value <= now() for now, start in CLOCKS.items()):
        return None
    try:
        if isinstance(value, torch.nn.Module):
            value = [p for p in value.parameters()][:MAX_ITEMS]  # noqa: C416
        if type(value) in (list, tuple) and value and not _are_numbers(value):
            if not all(isinstance(item, (torch.Tensor, np.ndarray)) for item in value):
                return None
            value = np.concatenate([as_array(item).ravel()[:MAX_ELEMENTS] for item in value])
        kinds = (int, float, list, tuple, np.generic, np.ndarray, torch.Tensor)
        if not isinstance(value, kinds) or hasattr(value, "_fields"):
            return None
        if isinstance(value, torch.Tensor) and value.numel() > LARGEST_VARIABLE:
            return None
        array = as_array(value).ravel()
    except Exception:  # ragged, sparse, or without data
        return None
    if array.dtype.kind not in "biuf" or not 0 < array.size <= LARGEST_VARIABLE:
        return None
    if array.size > MAX_ELEMENTS:
        blocks = np.array_split(array, MAX_ELEMENTS // 10)
        array = np.array([block.sum(dtype=float) for block in blocks])
    return array.dtype.str, array.shape, array.tobytes()


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", getattr(value, name)) for name in value._fields]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:MAX_ITEMS])]
    if isinstance(value, dict):
        return [(f"[{k!r}]", v) for k, v in list(value.items())[:MAX_ITEMS] if type(k) is str]
    if isinstance(value, (type, type(sys), type(_parts))):
        return []
    attributes = getattr(value, "__dict__", None)
    return [(f".{n}", v) for n, v in list(attributes.items())] if type(attributes) is dict else []


def compare_variables(old: dict[str, Leaf], new: dict[str, Leaf]) -> dict[str, Any]:
    """Of those that both sides have. A single number that differs comes with its two values."""
    differing: dict[str, Any] = {}
    agreeing = []
    for name in (name for name in new if name in old):
        first, second = (_array(leaf).astype(float) for leaf in (old[name], new[name]))
        if len(first) != len(second) or size_of(first, second) > VARIABLE_LIMIT:
            is_single = len(first) == len(second) == 1
            differing[name] = (float(first[0]), float(second[0])) if is_single else None
        elif len(first) > 1 and first.any():
            agreeing.append(name)
    return {"differing": differing, "agreeing": agreeing}

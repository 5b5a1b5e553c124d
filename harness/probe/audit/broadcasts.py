"""Finds operations that turn shapes [N] and [N, 1] into [N, N], and can repair one of them.

Whether such an operation is a fault is settled by a run in which it is repaired.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .places import calling_line
from .protocol import Capture

if TYPE_CHECKING:
    from collections.abc import Callable

# As torch names them, without the underscores and the `r` of a reflected operator.
ELEMENTWISE = frozenset(
    "add sub mul div truediv true_divide subtract multiply divide min max minimum maximum where "
    "lerp clamp addcmul mse_loss l1_loss smooth_l1_loss huber_loss broadcast_tensors "
    "radd rsub rmul rdiv rtruediv".split()
)


def broadcast_watcher(torch: Any, capture: Capture, on_new_place: Callable[[], None]) -> Any:
    """Return a torch function mode, which watches the calls made while it is entered."""
    places: set[str | None] = set()

    def is_column(value: Any, size: int) -> bool:
        return isinstance(value, torch.Tensor) and tuple(value.shape) == (size, 1)

    class BroadcastWatcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, types: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            if getattr(function, "__name__", "").strip("_") in ELEMENTWISE:
                arguments = tuple(self.checked(value, arguments) for value in arguments)
            return function(*arguments, **(options or {}))

        def checked(self, value: Any, operands: Any) -> Any:
            if not isinstance(value, torch.Tensor) or value.dim() != 1 or len(value) < 2:
                return value
            columns = [other for other in operands if is_column(other, len(value))]
            # `x[:, None] - x` is the usual way to ask for all pairs.
            if all(_base_of(column) is _base_of(value) for column in columns):
                return value
            line = calling_line()
            if line not in places:
                places.add(line)
                capture.add_fact("broadcast", where=line, size=len(value))
                on_new_place()
            is_repaired = line and _same_line(line, capture.experiment.repaired_broadcast)
            return value[:, None] if is_repaired else value

    return BroadcastWatcher()


def _base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _same_line(line: str, wanted: str | None) -> bool:
    """`wanted` has a relative path, since each lane has its own copy of the script."""
    return wanted is not None and (line == wanted or line.endswith(f"/{wanted}"))

"""Moving arrays to and from a device, compiling functions, and replaying them as CUDA graphs."""

import gc
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .cli import ScriptError
from .machine import GIB, require_memory
from .spaces import Layout

WARM_UP_CALLS = 3  # These calls compile, choose kernels and create the optimizer's state.


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy an array to the device through pinned memory, so that the host need not wait."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def download(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.cpu().numpy() for tensor in tensors]


def channels_last(images: Tensor) -> Tensor:
    """Return [N, C, H, W] images in channels-last memory order, which convolutions prefer."""
    return images.movedim(-3, -1).contiguous().movedim(-1, -3)


def empty_observations(layout: Layout, count: tuple[int, ...], device: torch.device) -> Tensor:
    """Allocate a buffer of shape [*count, *layout.shape], with channels last in memory."""
    first, *rest = layout.shape
    dtype = getattr(torch, layout.dtype.name)
    return torch.empty(*count, *rest, first, dtype=dtype, device=device).movedim(-1, len(count))


def place_for(what: str, size: int, device: torch.device, remedy: str) -> torch.device:
    """Choose the GPU for a buffer if it needs at most half the free memory, or else the host."""
    if device.type != "cuda" or size > torch.cuda.mem_get_info(device)[0] / 2:
        device = torch.device("cpu")
        require_memory(what, size, remedy)
    amount = f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"
    print(f"{what} takes {amount} of {'host' if device.type == 'cpu' else 'GPU'} memory.")
    return device


class Tuning:
    """Implements `--compile`. If that is off, `compile` and `capture` return their argument.

    Call the returned functions inside `with tuning`, which keeps compiled kernels deterministic.
    """

    def __init__(self, enabled: bool, deterministic: bool, device: torch.device) -> None:
        self.enabled, self.device = enabled, device
        self.deterministic = enabled and deterministic

    def compile(self, function: Callable) -> Callable:
        return torch.compile(function, dynamic=False) if self.enabled else function

    def capture(self, function: Callable) -> Callable:
        return Captured(function) if self.enabled and self.device.type == "cuda" else function

    def __enter__(self) -> None:
        if self.enabled:
            # Otherwise earlier seeds would use up the limit on recompilations.
            torch.compiler.reset()
            # torch warns about this during the warm-up calls.
            warnings.filterwarnings("ignore", ".*constructed with capturable=True")
        if self.deterministic:
            # Otherwise the compiler picks kernels by timing them, and sums the gradient of
            # max-pooling in a nondeterministic order.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.deterministic:
            torch.use_deterministic_algorithms(False)
        if not self.enabled:
            return
        # Importing the compiler takes seconds, so only runs that use it do.
        from torch._dynamo.exc import BackendCompilerFailed
        from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

        if isinstance(error, (BackendCompilerFailed, GPUTooOldForTriton, TritonMissing)):
            raise ScriptError(
                f"torch.compile failed: {str(error).splitlines()[0]} It needs a C++ compiler, and "
                "Triton on a GPU. Install them, or drop --compile."
            ) from error


class Captured:
    """A function of tensors, replayed as one CUDA graph for each set of input shapes.

    A replay runs no Python. Whatever else the function reads must be constant, or a tensor that is
    changed in place, and it must not wait for the device, as `.item()` does.
    """

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.graphs: dict[tuple, Graph] = {}

    def __call__(self, *inputs: Any) -> Any:
        shapes = tuple(tensor.shape for tensor in tree_leaves(inputs))
        if shapes not in self.graphs:
            self.graphs[shapes] = Graph(self.function, inputs)
        return self.graphs[shapes].run(inputs)


class Graph:
    """One CUDA graph. Each `run` acts as exactly one call, whether it warms up or replays."""

    def __init__(self, function: Callable, inputs: tuple) -> None:
        self.function, self.calls = function, 0
        self.inputs = tree_map(torch.empty_like, inputs)
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def run(self, inputs: tuple) -> Any:
        for fixed, given in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            fixed.copy_(given)
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
        else:
            if self.calls == WARM_UP_CALLS + 1:
                # Destroying a graph during a capture breaks the capture. An earlier seed's graphs
                # may linger in reference cycles, and torch no longer collects those first.
                gc.collect()
                # Capturing records the kernels without running them.
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.outputs = self.function(*self.inputs)
            self.graph.replay()
        # Clone the outputs, since the next replay overwrites them.
        return tree_map_only(Tensor, torch.clone, self.outputs)

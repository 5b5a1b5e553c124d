"""Records, for each row of a training batch, what a network was given and how the loss pulls on it.

A layer is a module that has parameters and no submodules. An entry is a call of a layer whose input
comes from no other layer, and so shows the observation. A head is a call whose output reaches the
loss through no other layer. Only at a head does a row's gradient belong to that row alone: further
in, a recurrent layer or a batch norm mixes the rows.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .spaces import reduce_images, reduce_vectors

if TYPE_CHECKING:
    from collections.abc import Iterable

MARK = "curvediff"  # the key of a `LayerCall` in an autograd node's metadata
GRADIENT_COLUMNS = 8  # a wider gradient is projected onto so many


class Entry(NamedTuple):
    order: int  # of the call, among all
    features: np.ndarray  # [rows, columns]


class LayerCall:
    def __init__(self, layer: Any, order: int, shape: Any, entries: dict[int, Entry]) -> None:
        self.layer, self.order, self.shape = layer, order, tuple(shape)
        self.entries = entries  # by the layer's number, the latest that this call depends on
        self.gradient: np.ndarray | None = None


def pack(array: np.ndarray) -> tuple[int, bytes]:
    """Return a matrix in a form that any Python can unmarshal."""
    return array.shape[1], array.astype("<f4").tobytes()


def to_numpy(tensor: Any) -> np.ndarray:
    return np.array(tensor.detach().float().cpu().numpy())


def nearest_calls(nodes: Iterable[Any]) -> dict[Any, LayerCall]:
    """Return the marked nodes that the autograd graph reaches through no other marked node."""
    calls, seen, waiting = {}, set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if MARK in node.metadata:
                calls[node] = node.metadata[MARK]
            else:
                waiting += [earlier for earlier, _ in node.next_functions]
    return calls


class LayerWatcher:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.numbers: dict[Any, int] = {}  # of the layers, in the order of their first calls
        self.call_count = 0
        self.is_active = False  # until the script has an optimizer
        self.on_call: Any = None
        call_module = torch.nn.Module._call_impl

        # A global forward hook would send every module of every env step down torch's slow path.
        def watched_call(module: Any, /, *inputs: Any, **options: Any) -> Any:
            output = call_module(module, *inputs, **options)
            is_layer = self.is_active and module._parameters and not module._modules
            return self._after_layer(module, inputs, output) if is_layer and inputs else output

        torch.nn.Module._call_impl = watched_call
        if not hasattr(torch.nn.Module, "_wrapped_call_impl"):  # before torch 2.1
            torch.nn.Module.__call__ = watched_call

    def _after_layer(self, module: Any, inputs: Any, output: Any) -> Any:
        is_tensor = self.torch.is_tensor
        if not is_tensor(inputs[0]) or self.torch._C._functorch.is_batchedtensor(inputs[0]):
            return output
        if module not in self.numbers:
            self.numbers[module] = len(self.numbers)
            if self._fill_zero_weights(module):
                output = module.forward(*inputs)
        if self.on_call:
            self.on_call(module, inputs[0])
        result = output[0] if isinstance(output, tuple) else output
        if is_tensor(result) and result.grad_fn is not None:
            self._mark(module, inputs[0], result)
        return output

    def _fill_zero_weights(self, module: Any) -> bool:
        """Give a layer that starts at zero some weights, or no observation would ever move it."""
        if not isinstance(module, self.torch.nn.Linear) or module.weight.any():
            return False
        weight = module.weight.data
        pattern = self.torch.arange(weight.numel()).square().sin().view_as(weight)
        weight.copy_(pattern / math.sqrt(weight.shape[1]))
        return True

    def _mark(self, module: Any, source: Any, result: Any) -> None:
        self.call_count += 1
        entries: dict[int, Entry] = {}
        for call in nearest_calls([source.grad_fn]).values():
            for number, entry in call.entries.items():
                if number not in entries or entry.order > entries[number].order:
                    entries[number] = entry
        if not source.requires_grad and source.dim():
            entries[self.numbers[module]] = Entry(self.call_count, self._features(module, source))
        # An in-place activation replaces the node of a view, but keeps the node of its base.
        base = result._base
        is_whole_view = base is not None and base.grad_fn and base.numel() == result.numel()
        node = (base if is_whole_view and result.is_contiguous() else result).grad_fn
        node.metadata[MARK] = LayerCall(module, self.call_count, result.shape, entries)

    def _features(self, module: Any, source: Any) -> np.ndarray:
        if isinstance(module, self.torch.nn.Conv2d):
            return to_numpy(reduce_images(source.reshape(-1, *source.shape[-3:])))
        if isinstance(module, self.torch.nn.Embedding):
            return to_numpy(source.reshape(-1, 1))
        return to_numpy(reduce_vectors(source.reshape(-1, source.shape[-1])))

    def watch_heads(self, losses: list[Any]) -> tuple[list[LayerCall], list[Any]]:
        """Return the heads of a backward pass, and the hooks that will give them their gradient."""
        heads = nearest_calls(loss.grad_fn for loss in losses)
        hooks = [node.register_prehook(_gradient_keeper(call)) for node, call in heads.items()]
        return sorted(heads.values(), key=lambda call: call.order), hooks

    def rows_by_network(self, heads: list[LayerCall]) -> list[dict[str, Any]]:
        """Return the rows of each network. A script may call a network once for each step."""
        groups = defaultdict(list)
        for call in heads:
            if call.gradient is not None:
                rows = len(call.gradient)
                entries = sorted(n for n, e in call.entries.items() if len(e.features) == rows)
                groups[call.layer, tuple(entries), call.gradient.shape[1]].append(call)
        networks = []
        for (layer, numbers, _), calls in groups.items():
            # A model that is unrolled from one observation has rows for steps that it never saw.
            uses = Counter(tuple(call.entries[n].order for n in numbers) for call in calls)
            numbers = numbers if max(uses.values()) == 1 else ()
            features = [np.concatenate([c.entries[n].features for c in calls]) for n in numbers]
            networks.append(
                {
                    "layer": layer,
                    "name": f"{self.numbers[layer]} from {list(numbers)}",
                    "outputs": calls[0].shape[-1],
                    "gradient": pack(np.concatenate([call.gradient for call in calls])),
                    "features": list(map(pack, features)),
                }
            )
        return networks


def _gradient_keeper(call: LayerCall) -> Any:
    def keep(gradients: Any) -> None:
        if gradients[0] is None or not call.shape or gradients[0].numel() != math.prod(call.shape):
            return
        gradient = to_numpy(gradients[0]).reshape(-1, call.shape[-1])
        if gradient.shape[1] > GRADIENT_COLUMNS:
            size = gradient.shape[1] * GRADIENT_COLUMNS
            directions = np.sin(np.arange(1.0, size + 1) ** 2).reshape(-1, GRADIENT_COLUMNS)
            gradient = gradient @ (directions / np.linalg.norm(directions, axis=1, keepdims=True))
        call.gradient = gradient

    return keep

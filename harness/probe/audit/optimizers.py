"""Watches for parameters that no optimizer holds, and for gradients that are never cleared."""

from __future__ import annotations

import weakref
from typing import Any

from .places import calling_line
from .protocol import Capture

WATCHED_STEPS = 8  # of each optimizer


class OptimizerHistory:
    def __init__(self) -> None:
        self.steps = 0
        # By id, the parameters that still have the gradient of the previous step.
        self.stale: dict[int, Any] = {}
        self.was_added_to: set[int] = set()


class OptimizerWatcher:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.states: Any = weakref.WeakKeyDictionary()
        self.steps = 0
        # By id, each leaf tensor that a loss has reached, and the line and step of the first time.
        self.reached: dict[int, tuple[Any, str | None, int]] = {}
        self.last_reached: dict[int, int] = {}
        self.loaded: set[int] = set()  # from a checkpoint or from another network

    def add(self, optimizer: Any) -> None:
        self.states.setdefault(optimizer, OptimizerHistory())

    def on_load(self, module: Any) -> None:
        self.loaded.update(map(id, module.parameters()))

    def is_optimized(self, module: Any) -> bool:
        held = self._held()
        return any(id(parameter) in held for parameter in module._parameters.values())

    def before_backward(self, losses: list[Any]) -> None:
        if all(state.steps >= WATCHED_STEPS for state in self.states.values()):
            return
        line, parameters = calling_line(), self._parameters_behind(losses)
        for key, parameter in parameters.items():
            if key not in self.reached or self.reached[key][0]() is not parameter:
                self.reached[key] = weakref.ref(parameter), line, self.steps
            self.last_reached[key] = self.steps
        for state in self.states.values():
            state.stale = {key: p for key, p in state.stale.items() if _has_gradient(p)}
            state.was_added_to |= parameters.keys()

    def before_step(self, optimizer: Any, capture: Capture) -> None:
        state = self.states[optimizer]
        state.steps += 1
        self.steps += 1
        if state.steps > WATCHED_STEPS:
            return
        parameters = {id(p): p for p in parameters_of(optimizer)}
        with_gradient = {key: p for key, p in parameters.items() if _has_gradient(p)}
        capture.add_fact(
            "optimizer-step",
            optimizer=list(self.states).index(optimizer),
            step=state.steps,
            where=calling_line(),
            is_stale=bool(state.stale.keys() & state.was_added_to & with_gradient.keys()),
            is_empty=bool(parameters.keys() & state.was_added_to) and not with_gradient,
        )
        state.stale, state.was_added_to = with_gradient, set()

    def report_orphans(self, capture: Capture) -> None:
        """Report the parameters that a loss reaches, and that nothing will ever update.

        A target network or a pretrained one is left out on purpose, even if the script lets a
        gradient reach it.
        """
        held = self._held()
        orphans = [
            (tensor, line)
            for key, (reference, line, first_step) in self.reached.items()
            if (tensor := reference()) is not None and _has_gradient(tensor)
            if key not in held and key not in self.loaded
            # An input may require a gradient too, but it is not there again after an update.
            if isinstance(tensor, self.torch.nn.Parameter) or self.last_reached[key] > first_step
        ]
        copies = [t for t, _ in orphans if any(self._is_copy(t, other) for other in held.values())]
        if any(tensor.dim() > 1 for tensor in copies):  # a vector of zeros equals others by chance
            orphans = [(t, line) for t, line in orphans if not any(t is copy for copy in copies)]
        shapes = [list(parameter.shape) for parameter, _ in orphans]
        capture.add_fact("orphans", shapes=shapes, where=orphans[0][1] if orphans else None)

    def _held(self) -> dict[int, Any]:
        return {id(p): p for optimizer in self.states for p in parameters_of(optimizer)}

    def _is_copy(self, parameter: Any, other: Any) -> bool:
        is_alike = all(getattr(parameter, n) == getattr(other, n) for n in ("shape", "dtype"))
        return is_alike and self.torch.allclose(parameter.cpu(), other.cpu(), 1e-4, 1e-6)

    def _parameters_behind(self, losses: list[Any]) -> dict[int, Any]:
        parameters, seen, waiting = {}, set(), [loss.grad_fn for loss in losses]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
                if hasattr(node, "variable"):
                    parameters[id(node.variable)] = node.variable
        return parameters


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_gradient(parameter: Any) -> bool:
    gradient = parameter.grad
    return gradient is not None and (gradient.is_sparse or bool(gradient.any()))

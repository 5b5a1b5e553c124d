"""The adapter for torch: captures losses, gradients, weights and buffers, and replaces them.

It is given the script's own `torch` module, because the probe never imports a framework.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from ..imports import after_import
from ..ranks import sharding_scheme
from .arrays import pack, to_numpy
from .batches import BatchWatcher
from .protocol import MAX_PARAMETERS, CannotFollow, Framework, NamedTensor, OpenUpdate, TensorGroup

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .session import Session


class FlatParameters:
    """One optimizer's parameters as one vector on the CPU, on whichever device they are."""

    def __init__(self, torch: Any, parameters: list[Any], group: TensorGroup) -> None:
        self.torch, self.parameters, self.group = torch, parameters, group
        is_double = any(p.dtype == torch.float64 for p in parameters)
        self.vector = np.zeros(sum(group.sizes), "float64" if is_double else "float32")
        parts = torch.from_numpy(self.vector).split(group.sizes)
        self.views = [part.view(p.shape) for part, p in zip(parts, parameters)]

    def _copy(self, targets: list[Any], sources: list[Any]) -> None:
        if targets:
            with self.torch.no_grad():
                self.torch._foreach_copy_(targets, sources)

    def read_weights(self) -> np.ndarray:
        self._copy(self.views, self.parameters)
        return self.vector.copy()

    def write_weights(self, weights: np.ndarray) -> None:
        self.vector[:] = weights
        # Through `data`, so that a graph that still needs these weights sees no in-place edit.
        self._copy([p.data for p in self.parameters], self.views)

    def _views_and_gradients(self) -> list[tuple[Any, Any]]:
        gradients = (p.grad for p in self.parameters)
        return [(view, g) for view, g in zip(self.views, gradients) if g is not None]

    def read_gradient(self) -> np.ndarray:
        present = self._views_and_gradients()
        if len(present) < len(self.views):
            self.vector[:] = 0
        self._copy(
            [v for v, _ in present], [g.to_dense() if g.is_sparse else g for _, g in present]
        )
        return self.vector.copy()

    def write_gradient(self, gradient: np.ndarray) -> None:
        self.vector[:] = gradient
        dense = [(view, g) for view, g in self._views_and_gradients() if not g.is_sparse]
        self._copy([g for _, g in dense], [view for view, _ in dense])


class TorchAdapter:
    is_compiled = False

    def __init__(self, torch: Any, start_session: Callable[[Framework], Session]) -> None:
        self.torch, self.start_session = torch, start_session
        self.session: Session | None = None
        self.numbers: dict[int, int] = {}  # of tensors, by their ids
        self.counter = itertools.count()
        self.trained: set[int] = set()  # the numbers of tensors that an optimizer has updated
        self.modules: Any = weakref.WeakValueDictionary()  # by id, in the order of creation
        self.flat_parameters: Any = weakref.WeakKeyDictionary()  # by optimizer
        self.snapshot_tensors: list[Any] = []
        # A script's modules may be gone by the time that Python's exit handlers run.
        self.recent_modules: list[Any] = []
        self.loss: Any = None  # the sum of those since the last update
        self.loss_scale = 1.0
        self.backward_depth = self.step_depth = 0
        self.backward_passes = 0  # since the last update
        self.updating: tuple[FlatParameters, OpenUpdate] | None = None
        self.batches: BatchWatcher | None = None

    # Getting into the script

    def install(self, optimizer_module: Any) -> None:
        """Watch for modules and for the first optimizer. torch is still being imported."""

        def on_module_class(module: Any) -> None:
            for name in ("__init__", "__setstate__"):  # the second is for copies
                _call_after(module.Module, name, lambda m: self.modules.update({id(m): m}))

        after_import("torch.nn.modules.module", on_module_class)
        for name in ("__init__", "__setstate__"):  # a spawned rank may be sent its optimizer
            _call_after(optimizer_module.Optimizer, name, lambda _: self._start(optimizer_module))

    def _start(self, optimizer_module: Any) -> None:
        if self.session:
            return
        torch, session = self.torch, self.start_session(self)
        self.session = session
        if not hasattr(torch, "_foreach_copy_"):
            session.stop_script("it needs torch 2.1 or later")
        if session.plan.describes_batches:
            self.batches = BatchWatcher(torch)
        # A hook that torch.compile traced would run once, and not at each call.
        self.guarded = torch.compiler.disable(session.guarded)
        torch.autograd.backward = torch.compiler.disable(self._wrap_backward())
        self._wrap_gradient_scaler()
        optimizer_module.register_optimizer_step_pre_hook(
            lambda *arguments: self.guarded(self._before_step, *arguments)
        )
        optimizer_module.register_optimizer_step_post_hook(
            lambda *_: self.guarded(self._after_step)
        )

    # The loss

    def _wrap_backward(self) -> Callable[..., Any]:
        backward = self.torch.autograd.backward

        @functools.wraps(backward)
        def backward_and_note_loss(tensors: Any, *arguments: Any, **options: Any) -> Any:
            # Gradient checkpointing calls this again from inside, on CUDA from another thread.
            is_loss = isinstance(tensors, self.torch.Tensor) and tensors.numel() == 1
            if is_loss and not self.backward_depth:
                loss = tensors.detach().reshape(())
                loss = loss if self.loss_scale == 1 else loss / self.loss_scale
                self.loss = loss if self.loss is None else self.loss + loss.to(self.loss.device)
                self.loss_scale = 1.0
            self.backward_passes += not self.backward_depth
            self.backward_depth += 1
            try:
                return backward(tensors, *arguments, **options)
            finally:
                self.backward_depth -= 1

        return backward_and_note_loss

    def _wrap_gradient_scaler(self) -> None:
        scaler_class = getattr(self.torch.amp, "GradScaler", None) or self.torch.cuda.amp.GradScaler
        _call_after(scaler_class, "scale", lambda s: setattr(self, "loss_scale", s.get_scale()))
        # After an overflow the step is skipped, and its loss belongs to no update.
        _call_after(scaler_class, "update", lambda _: setattr(self, "loss", None))

    # Updates

    def _before_step(self, optimizer: Any, arguments: Any, options: Any) -> Any:
        """Begin the update now, or return arguments with a closure that will."""
        self.step_depth += 1
        if self.step_depth > 1:  # an optimizer that wraps another, or calls its superclass
            return None
        cuda = self.torch.cuda
        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            raise CannotFollow("a CUDA graph hides the optimizer's steps")
        if optimizer not in self.flat_parameters and (scheme := sharding_scheme(optimizer)):
            raise CannotFollow(f"each rank holds only a shard of the parameters ({scheme})")
        closure = arguments[1] if len(arguments) > 1 else options.get("closure")
        self.has_begun = False
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def closure_and_begin_update(*inner_arguments: Any, **inner_options: Any) -> Any:
            loss = closure(*inner_arguments, **inner_options)
            if not self.has_begun:  # a line search calls it again, at weights of its own
                self.guarded(self._begin_update, optimizer)
            return loss

        if len(arguments) > 1:
            return (optimizer, closure_and_begin_update, *arguments[2:]), options
        return arguments, {**options, "closure": closure_and_begin_update}

    def _begin_update(self, optimizer: Any) -> None:
        assert self.session
        self.has_begun = True
        loss, self.loss = None if self.loss is None else float(self.loss), None
        # A gradient scaler lets a fused optimizer unscale the gradient, and skip an overflow.
        if float(getattr(optimizer, "found_inf", None) or 0):
            return
        scale = float(getattr(optimizer, "grad_scale", None) or 1)
        if not (flat := self._flat_parameters_of(optimizer)):
            return
        gradient = flat.read_gradient()
        gradient = gradient if scale == 1 else gradient / scale
        update = OpenUpdate(flat.group, flat.read_weights(), gradient, loss)
        self.updating, status = (flat, update), self.session.status
        status.backward_passes = max(status.backward_passes, self.backward_passes)
        if self.session.rank_log:
            batch = self.batches and self.batches.take_summary()
            self.session.rank_log.on_update(update.before, gradient, batch)
        replacement = self.session.begin_update(update)
        if replacement is not None:
            flat.write_gradient(replacement if scale == 1 else replacement * scale)

    def _after_step(self) -> None:
        assert self.session
        self.step_depth -= 1
        if self.step_depth:
            return
        if not self.has_begun:
            raise CannotFollow("an optimizer did not call its closure")
        updating, self.updating = self.updating, None
        self.loss, self.backward_passes = None, 0
        if updating:
            flat, update = updating
            replacement = self.session.end_update(update, flat.read_weights())
            if replacement is not None:
                flat.write_weights(replacement)
            self.session.after_update(update)

    def _flat_parameters_of(self, optimizer: Any) -> FlatParameters | None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        identities = list(map(id, parameters))
        known_identities, flat = self.flat_parameters.get(optimizer, (None, None))
        if identities == known_identities:
            return flat
        parameters = list({id(p): p for p in parameters if p.numel()}.values())
        if sum(p.numel() for p in parameters) > MAX_PARAMETERS:
            raise CannotFollow(f"an optimizer has over {MAX_PARAMETERS:,} parameters")
        if any(p.is_complex() for p in parameters):
            raise CannotFollow("it has complex parameters")
        group = TensorGroup(
            next(self.counter),
            tuple(map(self._number_of, parameters)),
            tuple(p.numel() for p in parameters),
            tuple(map(self._epsilon_of, parameters)),
        )
        self.trained.update(group.tensors)
        self.recent_modules = list(self.modules.values())
        flat = FlatParameters(self.torch, parameters, group) if parameters else None
        self.flat_parameters[optimizer] = identities, flat
        return flat

    def _number_of(self, tensor: Any) -> int:
        if id(tensor) not in self.numbers:
            self.numbers[id(tensor)] = next(self.counter)
            weakref.finalize(tensor, self.numbers.pop, id(tensor), None).atexit = False
        return self.numbers[id(tensor)]

    def _epsilon_of(self, tensor: Any) -> float:
        return self.torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0

    # The `Framework` protocol

    def check_complete(self) -> None:
        """Do nothing, as one call of `step` begins an update and ends it."""

    def _module_tensors(self, kind: str) -> Iterator[tuple[str, Any]]:
        """Yield each module's own `_buffers` or `_parameters`, as CLASS.ATTRIBUTE."""
        plain_types = self.torch.Tensor, self.torch.nn.Parameter
        for module in self.recent_modules:
            for name, tensor in vars(module).get(kind, {}).items():
                if type(tensor) in plain_types and tensor.layout == self.torch.strided:
                    is_special = tensor.is_meta or tensor.is_complex() or tensor.is_quantized
                    if tensor.numel() and not is_special:
                        yield f"{type(module).__name__}.{name}", tensor

    def snapshot(self, with_trained: bool) -> list[NamedTensor]:
        if not with_trained:
            self.recent_modules = []  # so that those which the script has dropped can go
        self.recent_modules = list(self.modules.values())
        frozen: list[tuple[str, Any]] = []
        trained: list[tuple[str, Any]] = []
        for name, tensor in self._module_tensors("_parameters"):
            is_trained = self.numbers.get(id(tensor)) in self.trained
            (trained if is_trained else frozen).append((name, tensor))
        if sum(tensor.numel() for _, tensor in frozen) > MAX_PARAMETERS:
            frozen = []
        chosen = [*self._module_tensors("_buffers"), *frozen, *(trained if with_trained else ())]
        unique = list({id(tensor): (name, tensor) for name, tensor in chosen}.values())
        self.snapshot_tensors = [tensor for _, tensor in unique]
        return [NamedTensor(name, pack(to_numpy(t)), self._epsilon_of(t)) for name, t in unique]

    def overwrite(self, position: int, values: np.ndarray) -> None:
        tensor = self.snapshot_tensors[position]
        with self.torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(self.torch.from_numpy(values.copy()).view(tensor.shape))

    def identity(self, position: int) -> int:
        return self._number_of(self.snapshot_tensors[position])

    def tensor_names(self, tensors: list[int]) -> list[str]:
        """Return each tensor's longest path, which starts at the outermost module."""
        names: dict[int | None, tuple[int, str]] = {}
        for module in self.modules.values():
            for path, tensor in (*module.named_parameters(), *module.named_buffers()):
                number, name = self.numbers.get(id(tensor)), f"{type(module).__name__}.{path}"
                names[number] = max(names.get(number, (0, "")), (name.count("."), name))
        return [names[number][1] for number in tensors if number in names]


def _call_after(owner: Any, method_name: str, callback: Callable[[Any], None]) -> None:
    """Patch a method, so that `callback` gets the instance after each call."""
    method = getattr(owner, method_name)

    @functools.wraps(method)
    def call_and_notify(self: Any, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        callback(self)
        return result

    setattr(owner, method_name, call_and_notify)

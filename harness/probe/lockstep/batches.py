"""Sums up the data behind each torch update, in a way that does not depend on how it is divided.

Sides that divide a batch differently, between ranks or accumulation steps, can only be expected to
agree if the batch as a whole is the same, and if no dropout mask depends on the division. The
hooks here slow every module down, so they are used only after such sides have differed.
"""

from __future__ import annotations

from typing import Any

from .generators import read_states


class BatchWatcher:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.depth = 0  # of nested module calls
        self.states_before: Any = None
        self.draws_random_numbers = False
        self.calls = 0
        # For each layer that was given data: its first call, and the sums of what it was given.
        self.sums: dict[int, tuple[int, list[float]]] = {}
        hooks = torch.nn.modules.module
        hooks.register_module_forward_pre_hook(torch.compiler.disable(self._before_forward))
        hooks.register_module_forward_hook(torch.compiler.disable(self._after_forward))

    def take_summary(self) -> dict[str, Any]:
        """Return the fields of a `GlobalBatch` for this rank, and start on the next batch.

        Only the first layer counts, because later inputs, such as positions, may be shared by all
        rows of a forward pass.
        """
        _, (elements, total, magnitude) = min(self.sums.values(), default=(0, [0, 0, 0]))
        summary = dict(
            elements=int(elements),
            total=total,
            magnitude=magnitude,
            draws_random_numbers=self.draws_random_numbers,
        )
        self.sums, self.draws_random_numbers = {}, False
        return summary

    def _before_forward(self, module: Any, arguments: Any) -> None:
        if not self.depth:
            self.states_before = read_states() if self.torch.is_grad_enabled() else None
        self.depth += 1

    def _after_forward(self, module: Any, arguments: Any, output: Any) -> None:
        self.depth -= 1
        if not self.depth and self.states_before:
            self.draws_random_numbers |= read_states() != self.states_before

        data: Any = arguments[0] if arguments else None
        output = output[0] if isinstance(output, tuple) and output else output
        if not (self.torch.is_tensor(data) and self.torch.is_tensor(output)):
            return
        # Checkpointing makes the embeddings require a gradient, but the token ids never do.
        if module._parameters and output.requires_grad and not data.requires_grad:
            self.calls += 1
            key, call, values = id(module), self.calls, data.detach().clone()
            # A forward pass that is only for logging never gets a gradient, and so does not count.
            output.register_hook(lambda gradient: self._add(key, call, values, gradient))

    def _add(self, key: int, call: int, values: Any, gradient: Any) -> None:
        is_sequence = gradient.dim() == 3 and values.shape[:2] == gradient.shape[:2]
        if is_sequence:  # the amount of padding depends on the division, but it gets no gradient
            values = values[gradient.ne(0).any(-1)]
        values = values.double()
        sums = self.sums.setdefault(key, (call, [0.0, 0.0, 0.0]))[1]
        for position, value in enumerate((values.numel(), values.sum(), values.abs().sum())):
            sums[position] += float(value)

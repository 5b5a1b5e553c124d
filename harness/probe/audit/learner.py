"""Follows the script's backward passes and optimizer steps, and ends the run when it has enough."""

from __future__ import annotations

import atexit
import functools
import os
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ranks import RankLog, current_rank, read_rank_logs, sharding_scheme, sketch
from .broadcasts import broadcast_watcher
from .discounts import (
    find_reward_normalizers,
    report_agent_discounts,
    report_normalizers,
    report_running_returns,
)
from .layers import LayerWatcher, pack, to_numpy
from .optimizers import OptimizerWatcher, parameters_of
from .places import calling_line

if TYPE_CHECKING:
    from collections.abc import Callable

    from .envs import EnvReplacer
    from .protocol import Capture

# At the start, and after each new broadcast. These show whether two runs train alike.
SKETCHED_UPDATES = 4
BACKWARD_PASSES_WITHOUT_STEP = 5000
INSPECTED_ROLLOUTS = 12  # after each of which the reward normalizers are read
BROADCAST_UPDATES = 100  # watching every operation slows a script by half
RANK_PATIENCE_SECONDS = 15
UPDATES_WITHOUT_ENV = 200
IMAGE_SAMPLE_VALUES = 2**18


class Coverage:
    """Counts what a run has trained on, to say when the checks have enough to go by."""

    ROLLOUTS, MANY_STEPS = 4, 4000  # several rollouts show their edges, unless they are long
    STEPS, FEW_STEPS, MANY_ROWS = 1200, 400, 40_000  # an off-policy script trains at every step
    ROWS = 8000

    def __init__(self, min_steps: int) -> None:
        self.min_steps = min_steps
        self.steps, self.longest_env, self.rows, self.rollouts = 0, 0, 0, 0
        self.rollout_steps, self.rollout_rows = 0, 0
        self.was_enough = False

    def add_batch(self, observation_counts: dict[str, int], rows: int) -> None:
        steps = sum(observation_counts.values())
        if steps > self.steps:
            self.was_enough = self.was_enough or self._has_enough_steps()
            self.rollouts, self.rollout_steps = self.rollouts + 1, steps - self.steps
            self.steps, self.rollout_rows = steps, 0
            self.longest_env = max(observation_counts.values())
        self.rows += rows
        self.rollout_rows += rows

    def is_enough(self) -> bool:
        # Twice over, since the policy and the value function may be trained one after the other.
        has_trained_rollout = self.rollout_rows >= 2 * self.rollout_steps
        return self.was_enough or (has_trained_rollout and self._has_enough_steps())

    def _has_enough_steps(self) -> bool:
        return (
            (self.rollouts >= self.ROLLOUTS or self.steps >= self.MANY_STEPS)
            and self.steps >= (self.FEW_STEPS if self.rows >= self.MANY_ROWS else self.STEPS)
            and self.rows >= min(self.ROWS, self.steps // 2)
            and self.longest_env >= self.min_steps
        )


class Learner:
    def __init__(
        self, torch: Any, begin: Callable[[], Capture], envs: Callable[[], EnvReplacer | None]
    ) -> None:
        self.torch, self.begin, self.envs = torch, begin, envs
        self.optimizers, self.layers = OptimizerWatcher(torch), LayerWatcher(torch)
        self.layers.on_call = self._report_first_image
        self.coverage: Coverage | None = None  # from the first optimizer on
        self.updates, self.backward_passes = 0, 0
        self.is_in_backward, self.is_in_step = False, False
        self.rank_log: RankLog | None = None
        self.normalizers: list[Any] = []
        self.inspected_rollout = 0
        self.broadcast_mode: Any = None
        self.last_sketched_update = SKETCHED_UPDATES
        self._patch_torch()

    def _patch_torch(self) -> None:
        torch = self.torch
        optimizer_class = torch.optim.Optimizer
        _wrap(optimizer_class, "__init__", self._construct_optimizer)
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.nn.Module, "load_state_dict", self._load_state_dict)
        # Their decorator imports torch's compiler, which takes seconds and is not used here.
        for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
            method = getattr(optimizer_class, name)
            setattr(optimizer_class, name, getattr(method, "__wrapped__", method))

    def _load_state_dict(self, load: Any, module: Any, *arguments: Any, **options: Any) -> Any:
        self.optimizers.on_load(module)
        return load(module, *arguments, **options)

    def _construct_optimizer(self, init: Any, optimizer: Any, *args: Any, **options: Any) -> None:
        init(optimizer, *args, **options)
        self.optimizers.add(optimizer)
        if not getattr(type(optimizer).step, "is_audited", False):
            _wrap(type(optimizer), "step", self._step).is_audited = True
        if self.coverage is None:
            capture = self.begin()
            self.coverage = Coverage(capture.experiment.min_steps)
            capture.announce_learner()
            self.layers.is_active = not capture.experiment.is_passive
            # Checking each distribution's arguments takes much of a small script's time.
            self.torch.distributions.Distribution.set_default_validate_args(False)
            atexit.register(self._report_at_end, os.getpid())
            if capture.experiment.inspects or capture.experiment.repaired_broadcast:
                watcher = broadcast_watcher(self.torch, capture, self._sketch_next_updates)
                self.broadcast_mode = watcher.__enter__()

    def _sketch_next_updates(self) -> None:
        self.last_sketched_update = self.updates + SKETCHED_UPDATES

    def _backward(self, backward: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
        if self.is_in_backward or not self.layers.is_active or current_rank().number:
            return backward(tensors, *arguments, **options)
        assert self.coverage
        capture = self.begin()
        roots = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        losses = list(filter(self.torch.is_tensor, roots))
        if capture.experiment.inspects:
            self.optimizers.before_backward(losses)
        heads, hooks = self.layers.watch_heads(losses)
        self.is_in_backward = True
        try:
            backward(tensors, *arguments, **options)
        finally:
            self.is_in_backward = False
            for hook in hooks:
                hook.remove()

        networks = self.layers.rows_by_network(heads)
        for network in networks:
            network["is_optimized"] = self.optimizers.is_optimized(network.pop("layer"))
        counts = capture.observation_counts()
        capture.add_batch({"counts": counts, "networks": networks})
        sizes = [len(data) // (4 * width) for width, data in (n["gradient"] for n in networks)]
        self.coverage.add_batch(counts, max(sizes, default=self.coverage.ROWS // 100))
        self.backward_passes += 1
        if self.backward_passes >= BACKWARD_PASSES_WITHOUT_STEP and not self.updates:
            capture.stop("no-optimizer")

    def _step(self, step: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if self.is_in_step or optimizer not in self.optimizers.states:
            return step(optimizer, *arguments, **options)
        capture = self.begin()
        self.is_in_step = True
        try:
            if not capture.experiment.is_passive:
                closure = next(iter(arguments), options.get("closure"))
                with self.torch.enable_grad():
                    loss = closure() if callable(closure) else None
            else:
                loss = step(optimizer, *arguments, **options)
        finally:
            self.is_in_step = False
        self._after_step(optimizer, capture)
        return loss

    def _after_step(self, optimizer: Any, capture: Capture) -> None:
        assert self.coverage
        self.updates += 1
        experiment, rank = capture.experiment, current_rank()
        if rank.total > 1 and experiment.inspects:
            self._log_rank(optimizer, capture)
        if rank.number:
            return
        if self.updates <= self.last_sketched_update and not experiment.is_passive:
            weights, gradient = _weights_and_gradient(optimizer)
            capture.add_fact(
                "update",
                number=self.updates,
                weights=sketch(weights),
                gradient=sketch(gradient),
                ranks=rank.total,
                counts=capture.observation_counts(),
            )
        if experiment.inspects:
            self.optimizers.before_step(optimizer, capture)
            self._inspect_discounts(capture, self.coverage.rollouts or 1)

        is_innermost = self.torch.overrides._get_current_function_mode() is self.broadcast_mode
        if self.broadcast_mode and self.updates >= BROADCAST_UPDATES and is_innermost:
            self.broadcast_mode = self.broadcast_mode.__exit__(None, None, None)

        if experiment.updates:
            is_done = self.updates >= experiment.updates
        else:
            is_done = self.coverage.is_enough() or (
                not self.coverage.steps and self.updates >= UPDATES_WITHOUT_ENV
            )
        if is_done:
            self._report_at_end(os.getpid())
            if self.rank_log:
                self._wait_for_other_ranks(capture, rank.total)
            capture.stop("enough")

    def _wait_for_other_ranks(self, capture: Capture, ranks: int) -> None:
        """Let them log as many updates. Ranks that share no gradients do not keep pace."""
        deadline = time.monotonic() + RANK_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            logs = read_rank_logs(capture.folder)
            if sum(len(lines) == ranks for lines in logs) >= self.updates:
                return
            time.sleep(0.1)

    def _inspect_discounts(self, capture: Capture, rollout: int) -> None:
        if self.updates == 1:
            report_agent_discounts(capture)
            self.normalizers = find_reward_normalizers()
        if self.inspected_rollout < rollout <= INSPECTED_ROLLOUTS:
            self.inspected_rollout = rollout
            report_normalizers(capture, self.normalizers)
            report_running_returns(capture, self.normalizers)

    def _log_rank(self, optimizer: Any, capture: Capture) -> None:
        if scheme := sharding_scheme(optimizer):
            capture.add_fact("sharding", scheme=scheme)
            return
        self.rank_log = self.rank_log or RankLog(capture.folder, current_rank())
        self.rank_log.on_update(*_weights_and_gradient(optimizer))
        if envs := self.envs():
            envs.on_step = self.rank_log.on_env_step

    def _report_at_end(self, learner_pid: int) -> None:
        if os.getpid() != learner_pid or current_rank().number:
            return
        capture, envs = self.begin(), self.envs()
        capture.add_fact("end", updates=self.updates)
        if envs and envs.calls_shown:
            capture.add_fact(
                "shown", steps=envs.steps_shown, ends=envs.ends_shown, rewards=envs.rewards_shown
            )
        if capture.experiment.inspects:
            self.optimizers.report_orphans(capture)

    def _report_first_image(self, layer: Any, source: Any) -> None:
        """Keep what the first convolution gets, once that is an observation and not a blank."""
        if not isinstance(layer, self.torch.nn.Conv2d):
            return
        capture = self.begin()
        if not capture.observation_counts() or source.requires_grad:
            return
        self.layers.on_call = None
        image = source.reshape(-1, *source.shape[-3:])[0]
        if capture.experiment.inspects and not current_rank().number:
            capture.add_fact("convolution", shape=list(image.shape), where=calling_line())
            if image.numel() <= IMAGE_SAMPLE_VALUES:
                capture.append("image", pack(to_numpy(image).reshape(1, -1))[1])


def _wrap(owner: Any, name: str, replacement: Any) -> Any:
    """Replace a function with one that passes the original, and its arguments, to `replacement`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return replacement(original, *arguments, **options)

    setattr(owner, name, wrapper)
    return wrapper


def _weights_and_gradient(optimizer: Any) -> tuple[np.ndarray, np.ndarray]:
    parameters = parameters_of(optimizer)
    gradients = [p.grad.to_dense() for p in parameters if p.grad is not None]
    weights, gradient = (
        np.concatenate([np.zeros(1), *(to_numpy(tensor).ravel() for tensor in tensors)])
        for tensors in (parameters, gradients)
    )
    return weights, gradient

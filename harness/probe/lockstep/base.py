"""The base's side of a pair. It trains as it would alone, and reports everything to the head."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import channel
from .arrays import pack, pack_leaves
from .envs import pack_results
from .protocol import (
    SHIFT_IN_LAST_BITS,
    SHOW_VARIABLES,
    Array,
    End,
    EnvStep,
    Moment,
    NamedTensor,
    OpenUpdate,
    Reset,
    Update,
    Variables,
)
from .session import Session, nudged
from .variables import collect_variables

if TYPE_CHECKING:
    import socket

    import numpy as np

    from .envs import EnvCall

# Env steps are sent in batches, up to this many steps or bytes.
BATCH_STEPS, BATCH_BYTES = 32, 2**16
UPDATES_BETWEEN_SNAPSHOTS = 4
# A snapshot is taken at an env step, where no update is half done. A script that makes this many
# updates without one gets its snapshots at its updates.
UPDATES_WITHOUT_ENV = 1000


class BaseSession(Session):
    other_role = "head"

    def open_connections(self, other_ranks: int) -> list[socket.socket]:
        if self.has_counterpart:
            served = [self.status.rank]
        else:
            served = list(range(other_ranks)) if self.status.rank == 0 else []
        folder, has_ended = self.channel_folder, self.has_other_side_ended
        return [channel.accept(folder, f"socket-{rank}", has_ended) for rank in served]

    def on_connected(self) -> None:
        self.updates = self.env_steps = 0
        self.unsent: list[EnvStep | Update | End] = []
        self.unsent_bytes = 0
        self.is_first_step_after_update = True
        self.weights_after: dict[int, Array] = {}  # by optimizer
        self.next_snapshot = 1
        self.last_env_step_at = -UPDATES_WITHOUT_ENV
        self.trained_elements = 1

    def _flush(self) -> None:
        for head_rank in self.channels:
            head_rank.send(self.unsent)
        self.unsent, self.unsent_bytes = [], 0

    def _generator_states(self) -> Any:
        return self.generators.share() if self.generators else None

    def _snapshot_if_due(self) -> list[NamedTensor] | None:
        if self.updates < self.next_snapshot:
            return None
        snapshot = self.framework.snapshot(with_trained=False)
        # A large frozen model is looked at rarely, so that it costs no more than the updates do.
        elements = sum(len(tensor.values.data) for tensor in snapshot) // 4
        spacing = max(UPDATES_BETWEEN_SNAPSHOTS, elements // self.trained_elements)
        self.next_snapshot = self.updates + spacing
        return snapshot or None

    # Envs

    def before_reset(self, call: EnvCall) -> None:
        if self.generators:
            self.generators.before_reset()
            self.states_before = self.generators.read()

    def after_reset(self, call: EnvCall) -> None:
        if self.generators:
            call.env.session_state = self.states_before, self.generators.read()

    def before_step(self, call: EnvCall, actions: Any) -> Any:
        self.actions = pack_leaves(actions)
        if self.generators:
            self.states_before = self.generators.read()
        return actions

    def after_step(self, call: EnvCall, result: Any) -> None:
        if self.generators and call.site in self.plan.base_only_call_sites:
            self.generators.undo_draws()
            return
        env, results = call.env, pack_results(result)
        one_row_per_env = results[1] if len(results) > 1 else self.actions
        self.env_steps += (one_row_per_env[0].shape or (1,))[0] if one_row_per_env else 1
        reset = None
        if env.reset_observation is not None:
            reset = Reset(env.reset_observation, env.session_state)
        step = EnvStep(
            Moment(self.updates + 1, self.env_steps),
            env.number,
            env.steps,
            call.site,
            reset,
            self.actions,
            results,
            (self.states_before, self._generator_states()) if self.generators else None,
            self._snapshot_if_due(),
        )
        self.unsent.append(step)
        self.unsent_bytes += sum(len(leaf.data) for leaf in results[0]) if results else 0
        self.last_env_step_at = self.updates
        is_full = len(self.unsent) >= BATCH_STEPS or self.unsent_bytes >= BATCH_BYTES
        if is_full or self.is_first_step_after_update:
            self._flush()
        self.is_first_step_after_update = False

    # Updates

    def begin_update(self, update: OpenUpdate) -> None:
        """Do nothing yet, as an update is reported once it has been applied."""

    def end_update(self, update: OpenUpdate, weights: np.ndarray) -> np.ndarray | None:
        self.updates += 1
        self.trained_elements = max(self.trained_elements, weights.size)
        optimizer, before = update.group.optimizer, pack(update.before)
        is_unchanged = before == self.weights_after.get(optimizer)
        self.weights_after[optimizer] = after = pack(weights)
        has_no_env = self.updates - self.last_env_step_at >= UPDATES_WITHOUT_ENV
        message = Update(
            Moment(self.updates, self.env_steps),
            *update.group,
            None if is_unchanged else before,
            update.loss if self.has_counterpart else None,  # each rank has a loss of its own
            pack(update.gradient),
            after,
            self._generator_states(),
            self.generators.seeding() if self.generators else {},
            self._snapshot_if_due() if has_no_env else None,
            awaits_answer=not self.framework.is_compiled,
        )
        self.unsent.append(message)
        self._flush()
        self.is_first_step_after_update = True
        if self.plan.shifts_weights and self.updates == 1:
            return nudged(weights, update, SHIFT_IN_LAST_BITS)
        return None

    def after_update(self, update: OpenUpdate) -> None:
        """Wait here, so that the head can ask for the variables of the update that differs."""
        for head_rank in () if self.framework.is_compiled else self.channels:
            while head_rank.receive() == SHOW_VARIABLES:
                head_rank.send(Variables(collect_variables(), self.used_generator_digests()))

    def at_exit(self) -> None:
        seeding = self.generators.seeding() if self.generators else None
        self.unsent.append(End(self.framework.snapshot(with_trained=True), seeding))
        self._flush()

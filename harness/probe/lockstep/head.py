"""The head's side of a pair. It compares each event with the base's, and takes its values."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import channel, comparator
from .arrays import unpack
from .comparator import (
    AMBIGUOUS,
    CHANGED,
    TOTAL_LIMIT,
    Gradient,
    GradientHistory,
    Layout,
    WeightChange,
    WeightHistory,
)
from .head_envs import HeadEnvs
from .matching import match_buffers
from .protocol import (
    SHIFT_IN_LAST_BITS,
    Measurements,
    Moment,
    NamedTensor,
    OpenUpdate,
    TensorGroup,
    VariableComparison,
)
from .recorder import Recorder
from .session import Session, nudged
from .timeline import Counterpart, Timeline
from .variables import collect_variables, compare_variables

if TYPE_CHECKING:
    import socket

    from .comparator import Gap
    from .envs import EnvCall

UPDATES_BETWEEN_REVIEWS = 16
# After a difference the sides go on for a little, so that the figure shows whether it lasts.
UPDATES_AFTERWARDS, SECONDS_AFTERWARDS = 30, 1


@dataclass
class OptimizerState:
    """What the head remembers about one of its optimizers."""

    group: TensorGroup
    layout: Layout
    gradients: GradientHistory
    weights: WeightHistory
    base_tensors: tuple[int | None, ...] = ()
    last_update: int = 0  # by the base's count


class HeadSession(Session):
    other_role = "base"

    def open_connections(self, other_ranks: int) -> list[socket.socket]:
        name = f"socket-{self.status.rank}"
        return [channel.connect(self.channel_folder, name, self.has_other_side_ended)]

    def on_connected(self) -> None:
        self.timeline = Timeline(self.channels[0], is_ordered=not self.framework.is_compiled)
        self.recorder = Recorder(self.reached_lines, self.plan.assumes_rounding)
        self.envs = HeadEnvs(self.timeline, self.recorder, self.plan.limits, self.generators)
        self.optimizers: dict[int, OptimizerState] = {}
        self.overwritten_buffers: dict[int, np.ndarray | float] = {}
        self.variables: VariableComparison | None = None
        self.moment = Moment(1, 0)  # of the base's event that was matched last

    # Envs

    def before_reset(self, call: EnvCall) -> None:
        self.envs.before_reset(call)

    def after_reset(self, call: EnvCall) -> None:
        self.envs.after_reset(call)

    def before_step(self, call: EnvCall, actions: Any) -> Any:
        return self.envs.before_step(call, actions)

    def after_step(self, call: EnvCall, result: Any) -> None:
        if step := self.envs.after_step(call, result):
            self.moment = step.moment
            if step.snapshot:
                self._compare_snapshot(step.snapshot, with_trained=False)
        if self.recorder.difference and self.timeline.end and not self.timeline.updates:
            self._stop()  # no update is left at which to look at the variables

    # Updates

    def begin_update(self, update: OpenUpdate) -> np.ndarray | None:
        self.envs.settle_suspicions()
        base = self.timeline.take_counterpart(update)
        if base is None:
            has_ended = self.timeline.end and not self.timeline.updates
            is_new = not has_ended and update.group.optimizer not in self.optimizers
            quantity = "number of parameters" if is_new else "number of updates"
            self.recorder.add_mismatch(quantity, self._next_moment())
            self._stop()
        self.moment = base.moment
        state = self._state_of(update.group, base)
        self.envs.drop_overdue_steps(state.last_update)
        self._drop_overdue_updates(state.last_update - self.timeline.slack)

        state.gradients, gaps = comparator.compare_gradients(
            state.gradients,
            state.layout,
            Gradient(base.gradient, base.loss),
            Gradient(update.gradient, update.loss),
            self.plan.limits,
            self.moment,
            self._noisy_positions(state),
        )
        if state.gradients.updates % UPDATES_BETWEEN_REVIEWS == 0:
            gaps += self._review_gradients(state, is_final=False)
        update.session_state = base, gaps
        return base.gradient if gaps else None

    def end_update(self, update: OpenUpdate, weights: np.ndarray) -> np.ndarray | None:
        base, gradient_gaps = update.session_state
        base, state = base.completed_with(update), self.optimizers[update.group.optimizer]
        self.moment, state.base_tensors, limits = base.moment, base.tensors, self.plan.limits
        # The weights are recorded first, since a difference in them explains one in the gradient.
        quantity = "weights" if state.last_update else "initial weights"
        gaps = comparator.compare_weights(
            state.layout, base.before, update.before, quantity, limits
        )
        self._record(state, gaps + gradient_gaps)

        state.weights, gaps = comparator.compare_updates(
            state.weights if state.last_update else WeightHistory(base.before),
            state.layout,
            WeightChange(base.before, base.after),
            WeightChange(update.before, weights),
            limits,
        )
        if any(base.tensors[position] is None for gap in gaps for position in gap.tensors):
            self.recorder.add_mismatch("number of parameters", self.moment)
        self._record(state, gaps)
        state.last_update = self.moment.update
        if self.plan.shifts_weights and self.moment.update == 1:
            return nudged(base.after, update, SHIFT_IN_LAST_BITS)
        if self.plan.nudge:
            return nudged(base.after, update, self.plan.nudge)
        return base.after if gaps else None

    def after_update(self, update: OpenUpdate) -> None:
        base: Counterpart = update.session_state[0]
        message, waiting = base.messages[-1], self.timeline.waiting_update
        is_half_done = any(not update.is_untouched for update in self.timeline.updates)
        if self.generators:
            self.envs.adopt_generators(message.generators, self.moment)
            self._compare_seeding(message.seeding)
        if message.snapshot and not is_half_done:
            self._compare_snapshot(message.snapshot, with_trained=False)
        self.recorder.finish_update(self.moment)

        difference, plan = self.recorder.difference, self.plan
        if self.variables is None and not plan.is_experiment:
            is_wanted = plan.variables_update and self.moment.update >= plan.variables_update
            if is_wanted or (difference and not plan.variables_update):
                self._compare_variables(base)
        if self._has_seen_enough(is_half_done):
            self._stop()
        if waiting and not waiting.unmatched:
            self.timeline.release_base()

    def _has_seen_enough(self, is_half_done: bool) -> bool:
        recorder, plan = self.recorder, self.plan
        if plan.max_updates and recorder.updates >= plan.max_updates + is_half_done:
            return True
        if not recorder.difference:
            return False
        return (
            plan.is_experiment
            or recorder.updates >= recorder.difference.update + UPDATES_AFTERWARDS
            or time.monotonic() > recorder.found_at + SECONDS_AFTERWARDS
        )

    def _next_moment(self) -> Moment:
        return self.moment._replace(update=self.recorder.updates + 1)

    def _state_of(self, group: TensorGroup, base: Counterpart) -> OptimizerState:
        state = self.optimizers.get(group.optimizer)
        if state is None:
            layout = Layout.of(group.sizes, list(map(max, group.epsilons, base.epsilons)))
            gradients = GradientHistory(is_exact=not self.plan.assumes_rounding)
            state = OptimizerState(group, layout, gradients, WeightHistory(base.before))
            self.optimizers[group.optimizer] = state
        state.base_tensors = base.tensors
        return state

    def _record(self, state: OptimizerState, gaps: list[Gap]) -> None:
        def identify(positions: list[int]) -> tuple[list[int], list[str]]:
            base_tensors = (state.base_tensors[position] for position in positions)
            names = self.framework.tensor_names([state.group.tensors[p] for p in positions])
            return [tensor for tensor in base_tensors if tensor is not None], names

        self.recorder.add(gaps, self.moment, identify)

    def _noisy_positions(self, state: OptimizerState) -> list[int]:
        noisy = self.plan.noisy_tensors
        return [position for position, tensor in enumerate(state.base_tensors) if tensor in noisy]

    def _review_gradients(self, state: OptimizerState, is_final: bool) -> list[Gap]:
        # A control is there to find the noisy tensors, so it must not stop at one.
        noisy = range(len(state.base_tensors)) if self.plan.nudge else self._noisy_positions(state)
        return comparator.review_gradients(state.gradients, state.layout, noisy, is_final)

    def _drop_overdue_updates(self, update: float) -> None:
        for overdue in self.timeline.take_overdue_updates(update):
            if overdue.has_unmatched_movement():
                is_unknown = overdue.unmatched.isdisjoint(self.timeline.base_tensor_of.values())
                quantity = "number of parameters" if is_unknown else "number of updates"
                self.recorder.add_mismatch(quantity, overdue.message.moment)

    # Everything else that is compared

    def _compare_snapshot(self, base: list[NamedTensor], with_trained: bool) -> None:
        head = self.framework.snapshot(with_trained)
        if base == head:
            return
        for pair in match_buffers(base, head):
            base_tensor, head_tensor = base[pair.base], head[pair.head]
            if base_tensor.values == head_tensor.values:
                continue
            identity, values = self.framework.identity(pair.head), unpack(base_tensor.values)
            self.overwritten_buffers[identity], gap, overwrites = comparator.compare_buffer(
                self.overwritten_buffers.get(identity, 0.0),
                values,
                unpack(head_tensor.values),
                max(base_tensor.epsilon, head_tensor.epsilon),
                self.plan.limits,
            )
            if gap.severity == CHANGED and not pair.has_same_name:
                doubt = f"the base's {base_tensor.name} may not be the head's {head_tensor.name}"
                gap = gap._replace(severity=AMBIGUOUS, doubt=doubt)
            if overwrites:
                self.framework.overwrite(pair.head, values)
            self.recorder.add(
                [gap],
                self.moment,
                lambda _, identity=identity: ([], self.framework.tensor_names([identity])),  # type: ignore[misc]
            )

    def _compare_seeding(self, base_seeding: dict[str, tuple[int, int]]) -> None:
        if self.generators and self.generators.seeding() != base_seeding:
            self.recorder.add_mismatch("seeding", self.moment)

    def _compare_variables(self, counterpart: Counterpart) -> None:
        """Both sides now stand at the same update, so their variables should be the same."""
        self.variables = VariableComparison()
        if not self.has_counterpart:  # this rank is meant to have values and generators of its own
            self.variables = VariableComparison(may_differ_in_random_numbers=False)
        elif base := self.timeline.variables_at(counterpart.messages):
            generators_differ = base.generator_digests != self.used_generator_digests()
            self.variables = compare_variables(base.values, collect_variables(), generators_differ)
        elif self.framework.is_compiled and not self.used_generator_digests():
            self.variables = VariableComparison(may_differ_in_random_numbers=False)
        self._save_measurements(is_complete=False)

    # The end

    def at_exit(self) -> None:
        timeline = self.timeline

        def has_training_left() -> bool:
            return any(update.is_untouched for update in timeline.updates)

        self.envs.settle_suspicions()
        timeline.read_until(has_training_left, past_updates=False)
        last_update = math.inf if has_training_left() else self.recorder.updates
        self.envs.drop_overdue_steps(math.inf, last_update)
        self._drop_overdue_updates(math.inf)
        self.moment = self.moment._replace(update=self.recorder.updates)
        if timeline.end and timeline.end.snapshot:
            self._compare_snapshot(timeline.end.snapshot, with_trained=True)
        if timeline.end and timeline.end.seeding is not None:
            self._compare_seeding(timeline.end.seeding)
        self._conclude()

    def _stop(self) -> NoReturn:
        self._conclude()
        self.stop_script()

    def _conclude(self) -> None:
        for state in self.optimizers.values():
            self._record(state, self._review_gradients(state, is_final=True))
        self.envs.review(self.moment)
        self._save_measurements(is_complete=True)

    def _save_measurements(self, is_complete: bool) -> None:
        recorder = self.recorder
        difference = recorder.difference or recorder.ambiguity
        noisy_tensors = [
            tensor
            for state in self.optimizers.values()
            for tensor, total in zip(
                state.base_tensors, comparator.gradient_totals(state.gradients, state.layout)
            )
            if tensor is not None and total > TOTAL_LIMIT / 4
        ]
        base_only_call_sites = self.envs.base_only_call_sites()
        self.status.measurements = Measurements(
            updates=recorder.updates,
            env_steps=self.moment.env_step,
            is_exact=recorder.is_exact,
            is_complete=is_complete,
            difference=difference,
            variables=self.variables or VariableComparison(),
            trail=recorder.trail,
            spikes=recorder.spikes,
            flipped_actions=recorder.flipped_actions,
            noisy_tensors=noisy_tensors,
            base_only_call_sites=base_only_call_sites,
            has_one_sided_envs=self.envs.has_free_steps or bool(base_only_call_sites),
            may_hide_envs=self.framework.is_compiled and not self.moment.env_step,
        )
        self.status.save(self.folder)

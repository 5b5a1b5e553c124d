"""Pairs the head's envs with the base's, compares their steps, and hands over the base's actions.

An env of the head is the same as one of the base if it starts from the same observation with the
same action. An env that only one side has runs freely. If each side has an env left over that
starts at the same time, they are one env that differs.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import comparator
from .arrays import pack_leaves, replace_leaves, unpack
from .comparator import CHANGED, RESULT_QUANTITIES, ROUNDING, ActionHistory, Gap
from .envs import pack_results

if TYPE_CHECKING:
    from .envs import EnvCall, EnvRecord
    from .generators import Generators
    from .protocol import Array, EnvStep, Moment
    from .recorder import Recorder
    from .timeline import Timeline

# Before the first update, an evaluation with the training seed can start exactly as training
# does. So for this many steps a pairing is on trial, and the base's steps are kept for another.
TRIAL_STEPS = 64


@dataclass
class Pairing:
    base_env: int
    trial_ends: int  # the step from which a difference counts
    largest_observation_gap: float = 0.0


class HeadEnvs:
    def __init__(
        self,
        timeline: Timeline,
        recorder: Recorder,
        limits: dict[str, float],
        generators: Generators | None,
    ) -> None:
        self.timeline, self.recorder, self.limits = timeline, recorder, limits
        self.generators = generators
        self.followers: Counter[int] = Counter()  # by the base's env
        self.trial_steps: dict[int, dict[int, EnvStep]] = {}  # matched, but kept for another env
        self.suspicions: dict[int, tuple[Gap, Moment]] = {}  # by the base's env
        self.action_histories: dict[tuple[int, str], ActionHistory] = {}
        self.action_counts: Counter[str] = Counter()  # by the base's call site
        self.followed_sites: set[str] = set()
        self.unfollowed_sites: set[str] = set()
        self.has_free_steps = False
        self.current: EnvStep | None = None  # the base's, for the step that is under way

    # Resets. Their observations are compared at the next step, so a repeated reset is harmless.

    def before_reset(self, call: EnvCall) -> None:
        if self.generators:
            self.generators.before_reset()
            self._align_reset(call.env, 0)

    def after_reset(self, call: EnvCall) -> None:
        if self.generators:
            self._align_reset(call.env, 1)

    def _align_reset(self, env: EnvRecord, before_or_after: int) -> None:
        step = env.session_state and self._next_step(env, past_updates=False)
        if step and step.reset and step.reset.generators:
            self.adopt_generators(step.reset.generators[before_or_after], step.moment)

    def adopt_generators(self, states: Any, moment: Moment) -> None:
        if self.generators and not self.generators.adopt(states):
            self.recorder.add_mismatch("seeding", moment)

    # Steps

    def before_step(self, call: EnvCall, actions: Any) -> Any:
        env, leaves = call.env, pack_leaves(actions)
        self.current = step = self._take_step(env, leaves)
        if step is None:
            self.has_free_steps = True
            return actions
        if step.generators:
            self.adopt_generators(step.generators[0], step.moment)
        self.followed_sites.add(step.call_site)
        self.action_counts[step.call_site] += sum(unpack(leaf).size for leaf in step.actions)
        if step.reset and env.reset_observation is not None:
            self._compare(env, "observations", step.reset.observation, env.reset_observation)
        if leaves == step.actions or not self.current:
            return actions

        key = step.env, step.call_site
        history, gap = comparator.compare_actions(
            self.action_histories.get(key, ActionHistory()),
            [unpack(leaf).reshape(leaf.shape) for leaf in step.actions],
            list(map(unpack, leaves)),
            self.action_counts[step.call_site],
            may_flip=not (self.recorder.was_exact or self._is_on_trial(env)),
            limits=self.limits,
            moment=step.moment,
        )
        self._record(env, gap)
        if gap.size is None or not self.current:
            return actions
        self.action_histories[key] = history
        # In place, so that the script's own buffer gets them too, unless they are evidence.
        return replace_leaves(actions, iter(step.actions), in_place=not self.recorder.difference)

    def after_step(self, call: EnvCall, result: Any) -> EnvStep | None:
        """Return the base's step, if this one had a counterpart."""
        step = self.current
        for quantity, base, head in zip(
            RESULT_QUANTITIES, step.results if step else (), pack_results(result) if step else ()
        ):
            self._compare(call.env, quantity, base, head)
        if self.current and self.current.generators:
            self.adopt_generators(self.current.generators[1], self.current.moment)
        elif self.generators:
            self.generators.undo_draws()
        return self.current

    def _compare(self, env: EnvRecord, quantity: str, base: list[Array], head: list[Array]) -> None:
        if base == head or not self.current:
            return
        pairing: Pairing = env.session_state
        gap = self._gap(quantity, base, head, pairing.largest_observation_gap)
        if gap.severity == ROUNDING and quantity == "observations":
            pairing.largest_observation_gap = max(pairing.largest_observation_gap, gap.size or 0)
        self._record(env, gap)

    def _gap(self, quantity: str, base: list[Array], head: list[Array], drift: float = 0) -> Gap:
        arrays = list(map(unpack, base)), list(map(unpack, head))
        return comparator.compare_results(quantity, *arrays, drift, self.limits)

    def _record(self, env: EnvRecord, gap: Gap) -> None:
        assert self.current
        if gap.severity == CHANGED and self._is_on_trial(env):
            self.suspicions.setdefault(self.current.env, (gap, self.current.moment))
            self._unpair(env)
        else:
            self.recorder.add([gap], self.current.moment)

    # Pairing

    def _is_on_trial(self, env: EnvRecord) -> bool:
        return not self.recorder.updates and env.steps < env.session_state.trial_ends

    def _unpair(self, env: EnvRecord) -> None:
        self.followers[env.session_state.base_env] -= 1
        env.session_state = self.current = None

    def _step_of(self, base_env: int, number: int) -> EnvStep | None:
        step = self.timeline.steps.get(base_env, {}).get(number)
        return step or self.trial_steps.get(base_env, {}).get(number)

    def _next_step(self, env: EnvRecord, past_updates: bool) -> EnvStep | None:
        base_env = env.session_state.base_env
        self.timeline.read_until(lambda: self._step_of(base_env, env.steps), past_updates)
        return self._step_of(base_env, env.steps)

    def _take_step(self, env: EnvRecord, actions: list[Array]) -> EnvStep | None:
        """Return the base's counterpart of the step that this env is about to take."""
        if not env.session_state and not self._pair(env, actions):
            return None
        step, timeline = self._next_step(env, past_updates=True), self.timeline
        if step is None:
            # New episodes after the last update are an evaluation, and cannot affect training.
            is_added_evaluation = (
                timeline.end and not timeline.updates and env.reset_observation is not None
            )
            if not is_added_evaluation and not self._is_on_trial(env):
                moment = timeline.latest._replace(update=self.recorder.updates + 1)
                self.recorder.add_mismatch("number of env steps", moment)
            self._unpair(env)
            return None
        timeline.steps.get(step.env, {}).pop(step.step, None)
        if self._is_on_trial(env):
            self.trial_steps.setdefault(step.env, {})[step.step] = step
        return step

    def _pair(self, env: EnvRecord, actions: list[Array]) -> bool:
        """Look for an env of the base that takes the same step. Return whether there is one."""
        gaps: dict[int, Gap | None] = {}  # by the base's env; None where they agree

        def agreeing(is_followed: bool) -> list[int]:
            for base_env in {*self.timeline.steps, *self.trial_steps} - gaps.keys():
                if step := self._step_of(base_env, env.steps):
                    gaps[base_env] = self._first_gap(step, env, actions)
            matches = sorted(base_env for base_env, gap in gaps.items() if not gap)
            return [e for e in matches if bool(self.followers[e]) == is_followed]

        self.timeline.read_until(lambda: agreeing(is_followed=False), past_updates=False)
        matches = agreeing(is_followed=False)
        if not matches and not self.recorder.updates:
            matches = [e for e in agreeing(is_followed=True) if e in self.trial_steps]
        if not matches:
            for base_env, gap in gaps.items():
                step = self._step_of(base_env, env.steps)
                if step and gap and gap.size is not None and not self.followers[base_env]:
                    self.suspicions.setdefault(base_env, (gap, step.moment))
            return False
        env.session_state = Pairing(matches[0], trial_ends=env.steps + TRIAL_STEPS)
        self.followers[matches[0]] += 1
        # The base's session began earlier, if this side made its first optimizer later.
        pending = self.timeline.steps.get(matches[0], {})
        for number in [number for number in pending if number < env.steps]:
            del pending[number]
        return True

    def _first_gap(self, step: EnvStep, env: EnvRecord, actions: list[Array]) -> Gap | None:
        gaps = [self._gap("actions", step.actions, actions)]
        if step.reset and env.reset_observation is not None:
            gaps.insert(0, self._gap("observations", step.reset.observation, env.reset_observation))
        return next((gap for gap in gaps if gap.severity == CHANGED), None)

    # At updates, and at the end

    def settle_suspicions(self) -> None:
        """Report the base's envs that the head started too, but differently."""
        for base_env, (gap, moment) in self.suspicions.items():
            if not self.followers[base_env]:
                self.recorder.add([gap], moment)
        self.suspicions, self.trial_steps = {}, {}

    def drop_overdue_steps(self, update: float, last_update: float = float("inf")) -> None:
        """Report the steps that the head has left out, on envs that both sides have."""
        for step in self.timeline.take_overdue_steps(update):
            is_removed_evaluation = step.moment.update > last_update and step.reset
            if self.followers[step.env] and not is_removed_evaluation:
                self.recorder.add_mismatch("number of env steps", step.moment)
            else:
                self.unfollowed_sites.add(step.call_site)

    def base_only_call_sites(self) -> list[str]:
        pending = (
            step.call_site
            for base_env, steps in self.timeline.steps.items()
            if not self.followers[base_env]
            for step in steps.values()
        )
        return sorted({*self.unfollowed_sites, *pending} - self.followed_sites)

    def review(self, moment: Moment) -> None:
        for (_, site), history in self.action_histories.items():
            gaps = comparator.review_actions(history, self.action_counts[site], self.limits)
            if history.flips and not self.recorder.has_rounded:  # so nothing explains the flip
                gaps.insert(0, Gap("actions", 1.0, CHANGED, since=history.first_flip))
            self.recorder.add(gaps, moment)

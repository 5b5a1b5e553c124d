"""Replaces the dynamics of the script's innermost envs with the recording, and logs each env.

The script's own wrappers and vector envs stay in place. Without a recording, the real env runs and
is only logged.
"""

from __future__ import annotations

import copy
import sys
import threading
import time
import zlib
from typing import Any

import numpy as np

from ..ranks import current_rank
from .discounts import find_reward_normalizers, report_normalizers
from .generators import process_name
from .protocol import ENV_EVENT, ENV_PREFIX, RESET, STEP, TERMINATED, TRUNCATED, Capture, Recording
from .recording import CodeSequence, edited_code, episodes, reward_after
from .spaces import ObservationWriter

STEPS_WITHOUT_LEARNER = 20_000  # of one env, after which the script is taken to use no torch.optim
INSPECT_AT_OBSERVATION = 30
EXPLORED_STEPS, EXPLORED_SECONDS = 20_000, 2


def _leaves(value: Any) -> list[np.ndarray]:
    """Return the numeric arrays in an observation or an action."""
    if isinstance(value, (dict, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    return [array] if array.dtype.kind in "biuf" else []


def _ending(terminated: Any, truncated: Any) -> int:
    return TERMINATED if terminated else TRUNCATED if truncated else STEP


class EnvTrack:
    """One env's place in its recording, and the log of its observations."""

    def __init__(self, capture: Capture, name: str, space: Any) -> None:
        self.capture, self.name = capture, name
        self.is_logged = current_rank().number == 0
        self.count, self.event = 0, TERMINATED  # of the observations so far, and the latest
        experiment = capture.experiment
        self.writer = ObservationWriter(space, (experiment.recording or Recording()).code_part)
        self.is_recorded = bool(experiment.recording and self.writer.code_size)
        if experiment.recording and self.is_recorded:
            self.codes = CodeSequence(name, self.writer.code_size)
            self.episodes = episodes(experiment.recording, name)
        self.edited_observations = set(experiment.edited_observations.get(name, ()))
        self.edited_rewards = set(experiment.edited_rewards.get(name, ()))
        self.steps_left, self.ending = 0, TERMINATED
        self.real_observation: Any = None  # for the parts that the recording does not replace

    def log(self, event: int, action: Any = 0, real_observation: Any = ()) -> None:
        self.count, self.event = self.count + 1, event
        if self.is_logged:
            choice = sum(int(leaf.sum()) for leaf in _leaves(action) if leaf.dtype.kind != "f")
            checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in _leaves(real_observation)))
            self.capture.append(ENV_PREFIX + self.name, ENV_EVENT.pack(event, choice, checksum))
        if self.count == STEPS_WITHOUT_LEARNER and not self.capture.has_learner():
            self.capture.stop("no-optimizer")

    def start_episode(self) -> None:
        if self.event != RESET:  # two resets in a row start one episode
            self.steps_left, self.ending = next(self.episodes)
            self.log(RESET)

    def advance(self, action: Any) -> float:
        """Take one step of the recording, and return its reward."""
        number = self.count - 1
        self.steps_left -= 1
        # An episode that the script does not end at its time limit terminates in the next step.
        event = STEP if self.steps_left > 0 else TERMINATED if self.steps_left else self.ending
        self.log(event, action)
        return reward_after(self.name, number) * (-1 if number in self.edited_rewards else 1)

    def observation(self) -> Any:
        code = self.codes.at(self.count - 1)
        is_edited = self.count - 1 in self.edited_observations
        return self.writer.write(edited_code(code) if is_edited else code, self.real_observation)


class SingleEnv:
    """Stands in for the `reset` and `step` of one innermost env.

    The recording advances once for each call of the outermost wrapper. So a wrapper that repeats
    actions, or that takes steps during a reset, leaves the episodes as they were recorded.
    """

    def __init__(self, track: EnvTrack) -> None:
        self.track = track
        self.real_reset: Any = None  # the real env's first results, whose infos wrappers may need
        self.real_step: Any = None
        self.outer_call: OuterCall | None = None
        self.repeats, self.usual_repeats = 0, 1

    def reset(self, call_real: Any) -> Any:
        track = self.track
        if not track.is_recorded or self.real_reset is None:
            self.real_reset = call_real()
        has_info = _has_info(self.real_reset)
        track.real_observation = self.real_reset[0] if has_info else self.real_reset
        if not track.is_recorded:
            track.log(RESET, real_observation=track.real_observation)
            return self.real_reset
        track.start_episode()
        return (track.observation(), dict(self.real_reset[1])) if has_info else track.observation()

    def step(self, call_real: Any, action: Any, outer_call: OuterCall) -> Any:
        track, is_new_call = self.track, outer_call is not self.outer_call
        self.outer_call = outer_call
        if not track.is_recorded:
            result = call_real()
            event = _ending(*_end_flags(result))
            if event != STEP or (is_new_call and not outer_call.is_reset):
                track.log(event, action, result[0])
            return result

        self.real_step = self.real_step or call_real()
        reward, event = 0.0, STEP
        if not outer_call.is_reset:
            if is_new_call:
                self.usual_repeats, self.repeats = self.repeats or 1, 0
                reward = track.advance(action)
            self.repeats += 1
            # Ending early would leave a wrapper that pools its last frames with stale ones.
            event = track.event if self.repeats >= self.usual_repeats else STEP
        info = dict(self.real_step[-1])
        if len(self.real_step) == 5:
            return track.observation(), reward, event == TERMINATED, event == TRUNCATED, info
        if event == TRUNCATED:  # Gym before 0.26
            info["TimeLimit.truncated"] = True
        return track.observation(), reward, event != STEP, info


def _has_info(reset_result: Any) -> bool:
    is_pair = isinstance(reset_result, tuple) and len(reset_result) == 2
    return is_pair and isinstance(reset_result[1], dict)


def _end_flags(step_result: Any) -> tuple[Any, Any]:
    """Return `terminated` and `truncated`, of one env or of a batch."""
    if len(step_result) == 5:
        return step_result[2], step_result[3]
    truncated = np.asarray(step_result[3].get("TimeLimit.truncated", False))
    return np.asarray(step_result[2]) & ~truncated, truncated


def _replace_batch(tracks: list[EnvTrack], result: Any, is_reset: bool, actions: Any) -> Any:
    """Overwrite the results of a natively batched env, which resets in the step after an end."""
    has_info = not is_reset or _has_info(result)
    observations = result[0] if has_info else result
    if not tracks[0].is_recorded:
        flags = np.broadcast_arrays(
            *((0, 0) if is_reset else _end_flags(result)), range(len(tracks))
        )
        for row, track in enumerate(tracks):
            starts = is_reset or track.event in (TERMINATED, TRUNCATED)
            event = RESET if starts else _ending(flags[0][row], flags[1][row])
            track.log(event, real_observation=tuple(a[row] for a in _leaves(observations)))
        return result

    observations, rewards = copy.deepcopy(observations), np.zeros(len(tracks), np.float32)
    for row, track in enumerate(tracks):
        if is_reset or track.event in (TERMINATED, TRUNCATED):
            track.start_episode()
        else:
            rewards[row] = track.advance(tuple(leaf[row] for leaf in _leaves(actions)))
        track.real_observation = _row_of(observations, row)
        for target, source in zip(_leaves(observations), _leaves(track.observation())):
            target[row] = source
    if is_reset:
        return (observations, result[1]) if has_info else observations
    events = np.array([track.event for track in tracks])
    terminated, truncated = events == TERMINATED, events == TRUNCATED
    copies = {"reward": rewards, "terminated": terminated, "TimeLimit.truncated": truncated}
    info = {key: copies.get(key, value) for key, value in result[-1].items()}
    flags = (terminated, truncated) if len(result) == 5 else (terminated | truncated,)
    return observations, rewards, *flags, info


def _row_of(batch: Any, row: int) -> Any:
    if isinstance(batch, dict):
        return {key: _row_of(part, row) for key, part in batch.items()}
    return tuple(_row_of(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


class OuterCall:
    """A call of an env's outermost wrapper."""

    def __init__(self, env: Any, is_reset: bool) -> None:
        self.env, self.is_reset = env, is_reset


class CallStack(threading.local):
    depth = 0
    outer_call: OuterCall | None = None
    is_in_real_env = False


class EnvReplacer:
    """Receives every call of an env's method in one process."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.stack = capture, CallStack()
        self.track_count = 0
        # By the id of the env, which is kept alive so that no other object takes its id.
        self.single_envs: dict[int, tuple[Any, SingleEnv]] = {}
        self.batched_envs: dict[int, tuple[Any, list[EnvTrack]]] = {}
        self.wrapper_classes: set[type] = set()
        self.inner_calls = 0
        # What the script itself was given, after all of its wrappers.
        self.calls_shown, self.steps_shown, self.ends_shown, self.rewards_shown = 0, 0, 0, 0
        self.on_step: Any = None

    def call(self, method: Any, env: Any, arguments: Any, options: Any) -> Any:
        stack, name = self.stack, method.__name__
        if stack.is_in_real_env or (stack.outer_call and type(env) in self.wrapper_classes):
            return method(env, *arguments, **options)
        stack.depth += 1
        try:
            handle = self._call_batched if _is_batched(env) else self._call_single
            result = handle(
                name, env, lambda: method(env, *arguments, **options), arguments, options
            )
        finally:
            stack.depth -= 1
        if not stack.depth and name == "step":
            self._note_shown(result)
        return result

    def _call_single(self, name: str, env: Any, call: Any, arguments: Any, options: Any) -> Any:
        stack, enclosing_call = self.stack, self.stack.outer_call
        outer_call = stack.outer_call = enclosing_call or OuterCall(env, name == "reset")
        try:
            if env.unwrapped is not env:
                self.wrapper_classes.add(type(env))
                return call()
            if name == "recv" or _space_of(env) is None:
                return call()
            self.inner_calls += 1
            if id(env) not in self.single_envs:
                track = self._new_track(_space_of(env), _time_limit_of(outer_call.env))
                self.single_envs[id(env)] = env, SingleEnv(track)
                if self.capture.experiment.explores_env:
                    self._call_real(lambda: self._explore(env))
            stand_in = self.single_envs[id(env)][1]
            if name == "reset":
                return stand_in.reset(lambda: self._call_real(call))
            if stand_in.real_reset is None:  # stepped before any reset
                return self._call_real(call)
            action = next(iter((*arguments, *options.values())), 0)
            return stand_in.step(lambda: self._call_real(call), action, outer_call)
        finally:
            stack.outer_call = enclosing_call

    def _call_batched(self, name: str, env: Any, call: Any, arguments: Any, options: Any) -> Any:
        inner_calls = self.inner_calls
        result = call()
        if _is_envpool(env):
            if name != "recv":  # its `step` and `reset` both end in `recv`
                return result
            is_reset = bool(next(iter(arguments), options.get("reset")))
            config, actions = env.config, ()
            size, time_limit = config["num_envs"], config.get("max_episode_steps")
        # The base class's `reset`, which a native env calls too, returns nothing.
        elif self.inner_calls == inner_calls and _is_native_vector_env(env) and result is not None:
            is_reset, actions = name == "reset", next(iter(arguments), ())
            size, time_limit = env.num_envs, getattr(env, "max_episode_steps", None)
        else:
            return result
        self.inner_calls += 1
        if id(env) not in self.batched_envs:
            tracks = [self._new_track(_space_of(env), time_limit) for _ in range(size)]
            self.batched_envs[id(env)] = env, tracks
        tracks = self.batched_envs[id(env)][1]
        if isinstance(result, tuple) and "env_id" in result[-1]:
            tracks = [tracks[number] for number in result[-1]["env_id"]]
        return _replace_batch(tracks, result, is_reset, actions)

    def _call_real(self, call: Any) -> Any:
        self.stack.is_in_real_env = True
        try:
            return call()
        finally:
            self.stack.is_in_real_env = False

    def _new_track(self, space: Any, time_limit: int | None) -> EnvTrack:
        track = EnvTrack(self.capture, f"{process_name()}-{self.track_count}", space)
        self.track_count += 1
        self.capture.add_fact(
            "env",
            name=track.name,
            code_size=track.writer.code_size,
            levels=track.writer.levels,
            image_shapes=[list(map(int, shape)) for shape in track.writer.image_shapes],
            time_limit=int(time_limit) if time_limit and time_limit < 2**31 - 1 else None,
            has_goals="desired_goal" in (getattr(space, "spaces", None) or ()),
        )
        return track

    def _explore(self, env: Any) -> None:
        """Play the real env at random, and report whether it truncates episodes by itself."""
        deadline = time.monotonic() + EXPLORED_SECONDS
        env.reset()
        for _ in range(EXPLORED_STEPS):
            terminated, truncated = _end_flags(env.step(env.action_space.sample()))
            if truncated:
                self.capture.add_fact("truncation")
            if truncated or time.monotonic() > deadline:
                break
            if terminated:
                env.reset()
        self.capture.stop("enough")

    def _note_shown(self, result: Any) -> None:
        if not isinstance(result, tuple) or len(result) < 4:
            return
        self.calls_shown += 1
        self.ends_shown += sum(int(np.count_nonzero(flags)) for flags in _leaves(result[2:-1]))
        for rewards in _leaves(result[1]):
            self.steps_shown += rewards.size
            self.rewards_shown = zlib.crc32(rewards.tobytes(), self.rewards_shown)
        if self.on_step:
            self.on_step()
        if self.capture.experiment.inspects and self.calls_shown == INSPECT_AT_OBSERVATION:
            # The wrappers of a vector env's worker are in no other process.
            report_normalizers(self.capture, find_reward_normalizers())


def _is_envpool(env: Any) -> bool:
    module = sys.modules.get("envpool.python.envpool")
    return module is not None and isinstance(env, module.EnvPoolMixin)


def _is_batched(env: Any) -> bool:
    # A Gym wrapper passes on the attributes of what it wraps, so ask the innermost env.
    innermost = getattr(env, "unwrapped", None)
    return innermost is None or _is_envpool(innermost) or hasattr(innermost, "num_envs")


def _is_native_vector_env(env: Any) -> bool:
    """Return whether this is a Gymnasium vector env that simulates its whole batch itself."""
    mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    resets_in_next_step = getattr(mode, "value", None) == "NextStep"
    has_members = hasattr(env, "envs") or hasattr(env, "processes")
    return resets_in_next_step and getattr(env, "unwrapped", None) is env and not has_members


def _space_of(env: Any) -> Any:
    """Return the observation space of one env, also for a batch of them."""
    space = getattr(env, "single_observation_space", None)
    return getattr(env, "observation_space", None) if space is None else space


def _time_limit_of(env: Any) -> int | None:
    """Return the shortest time limit among an env and its wrappers."""
    limits = []
    while env is not None:
        limits.append(vars(env).get("_max_episode_steps"))
        env = vars(env).get("env")
    return min(filter(None, limits), default=None)

"""Finds the innermost envs among the script's env calls, and hands those to `playback`.

The script's own wrappers and vector envs stay in place.
"""

from __future__ import annotations

import sys
import threading
import time
import zlib
from typing import Any

import numpy as np

from .discounts import find_reward_normalizers, report_normalizers
from .generators import process_name
from .playback import EnvTrack, OuterCall, SingleEnv, end_flags, leaves, replace_batch
from .protocol import Capture

INSPECT_AT_OBSERVATION = 30
EXPLORED_STEPS, EXPLORED_SECONDS = 20_000, 2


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
        return replace_batch(tracks, result, is_reset, actions)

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
            terminated, truncated = end_flags(env.step(env.action_space.sample()))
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
        self.ends_shown += sum(int(np.count_nonzero(flags)) for flags in leaves(result[2:-1]))
        for rewards in leaves(result[1]):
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

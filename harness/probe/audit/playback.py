"""Plays the recording in place of one env or one batch of envs, and logs their observations.

Without a recording, the real env's results pass through and are only logged.
"""

from __future__ import annotations

import copy
import zlib
from typing import Any

import numpy as np

from ..ranks import current_rank
from .protocol import ENV_EVENT, ENV_PREFIX, RESET, STEP, TERMINATED, TRUNCATED, Capture, Recording
from .recording import CodeSequence, edited_code, episodes, reward_after
from .spaces import ObservationWriter

STEPS_WITHOUT_LEARNER = 20_000  # of one env, after which the script is taken to use no torch.optim


def leaves(value: Any) -> list[np.ndarray]:
    """Return the numeric arrays in an observation or an action."""
    if isinstance(value, (dict, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves(part)]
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
            choice = sum(int(leaf.sum()) for leaf in leaves(action) if leaf.dtype.kind != "f")
            checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in leaves(real_observation)))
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
            event = _ending(*end_flags(result))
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


def end_flags(step_result: Any) -> tuple[Any, Any]:
    """Return `terminated` and `truncated`, of one env or of a batch."""
    if len(step_result) == 5:
        return step_result[2], step_result[3]
    truncated = np.asarray(step_result[3].get("TimeLimit.truncated", False))
    return np.asarray(step_result[2]) & ~truncated, truncated


def replace_batch(tracks: list[EnvTrack], result: Any, is_reset: bool, actions: Any) -> Any:
    """Overwrite the results of a natively batched env, which resets in the step after an end."""
    has_info = not is_reset or _has_info(result)
    observations = result[0] if has_info else result
    if not tracks[0].is_recorded:
        flags = np.broadcast_arrays(
            *((0, 0) if is_reset else end_flags(result)), range(len(tracks))
        )
        for row, track in enumerate(tracks):
            starts = is_reset or track.event in (TERMINATED, TRUNCATED)
            event = RESET if starts else _ending(flags[0][row], flags[1][row])
            track.log(event, real_observation=tuple(a[row] for a in leaves(observations)))
        return result

    observations, rewards = copy.deepcopy(observations), np.zeros(len(tracks), np.float32)
    for row, track in enumerate(tracks):
        if is_reset or track.event in (TERMINATED, TRUNCATED):
            track.start_episode()
        else:
            rewards[row] = track.advance(tuple(leaf[row] for leaf in leaves(actions)))
        track.real_observation = _row_of(observations, row)
        for target, source in zip(leaves(observations), leaves(track.observation())):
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

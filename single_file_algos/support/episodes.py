"""The return and the length to log for each episode.

Usually these are sums over the steps that the learner saw. But an env may count its own episodes
beneath wrappers that clip rewards or end an episode at each lost life, as the standard Atari stack
does. The vector env's `info["reported_episodes"]` then maps the env's index to its own totals, or
to None where the learner's episode ended and the game goes on.
"""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

Totals = tuple[float, int]  # An episode's return and length.


def reported_episode(info: Mapping[str, Any]) -> Totals | None:
    """Return the totals in one env's `info["episode"]`, if it has any."""
    episode = info.get("episode")
    if not isinstance(episode, Mapping) or not {"r", "l"} <= episode.keys():
        return None
    return np.asarray(episode["r"], float).item(), np.asarray(episode["l"], int).item()


def find_episode_counter(env: gym.Env) -> gym.Wrapper | None:
    """Return the env's outermost `RecordEpisodeStatistics` or SB3 `Monitor`, if it has one."""
    while isinstance(env, gym.Wrapper):
        is_monitor = hasattr(env, "get_episode_rewards")  # Avoids importing SB3, which is optional.
        if is_monitor or isinstance(env, gym.wrappers.RecordEpisodeStatistics):
            return env
        env = env.env
    return None


def counted_so_far(counter: Any) -> Totals | None:
    """Return the totals of the episode that a counter is in, or None if there is no counter."""
    if isinstance(counter, gym.wrappers.RecordEpisodeStatistics):
        return float(counter.episode_returns), int(counter.episode_lengths)
    return None if counter is None else (float(sum(counter.rewards)), len(counter.rewards))


def was_restarted(counter: Any, before_reset: Totals) -> bool:
    """Return whether a reset reached the counter. After a lost life, it keeps on counting."""
    after_reset = counted_so_far(counter)
    return after_reset is None or after_reset[1] < before_reset[1]


def finished_episode(
    info: Mapping[str, Any], env: int, summed_rewards: float, steps: int
) -> Totals | None:
    """Return the totals to log for an env that is done, or None if its game goes on."""
    return info.get("reported_episodes", {}).get(env, (summed_rewards, steps))


class EpisodeTotals:
    """Reports the raw return and the length of every episode that a vector env finishes."""

    def __init__(self, shape: tuple[int, ...], log_episode: Callable[..., None]) -> None:
        """Use a `shape` of [N] with `RunLog.episode`, or [S, N] with `SeedLogs.episode`."""
        self.log_episode = log_episode
        self.step = 0
        self.returns = np.zeros(shape)
        self.started_at = np.zeros(shape, np.int64)

    def add(self, rewards: np.ndarray, dones: np.ndarray, info: Mapping[str, Any]) -> None:
        """Count one step. The totals that an env reports in `info` replace the sums here."""
        num_envs = self.returns.shape[-1]
        self.step += num_envs
        self.returns += rewards
        for env in zip(*dones.nonzero(), strict=True):
            index = env[-1] + num_envs * sum(env[:-1])  # The index in the flat vector env.
            length = (self.step - self.started_at[env]) // num_envs
            if episode := finished_episode(info, index, self.returns[env], length):
                self.log_episode(self.step, *episode, *env[:-1])
                self.returns[env], self.started_at[env] = 0, self.step


class FirstEpisodes:
    """Tracks the raw return and length of each env's first episode, finished or not."""

    def __init__(self, num_envs: int) -> None:
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self.playing = np.ones(num_envs, bool)

    def add(self, rewards: np.ndarray, dones: np.ndarray, info: Mapping[str, Any]) -> None:
        self.returns += rewards * self.playing
        self.lengths += self.playing
        for env in np.flatnonzero(dones & self.playing).tolist():
            if episode := finished_episode(info, env, self.returns[env], self.lengths[env]):
                self.returns[env], self.lengths[env] = episode
                self.playing[env] = False

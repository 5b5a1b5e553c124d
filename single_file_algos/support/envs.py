"""Create a vector env from an env id.

Every env resets in the same step that ends an episode, and `info["final_obs"]` then holds the batch
of observations from before that reset. So each step is a real transition, with no autoreset rows to
mask. `info["reported_episodes"]` has the totals of envs that count their own episodes; see
episodes.py.
"""

import copy
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from .cli import EnvArgs, ScriptError
from .episodes import counted_so_far, find_episode_counter, reported_episode, was_restarted
from .pools import Step, make_classic_control
from .procgen import GAMES, make_procgen
from .spaces import ARRAY_SPACES, is_image, parts_of
from .video import RecordFirstEnv

EnvKind = Literal["procgen", "image", "discrete", "continuous"]


class GymnasiumEnvs(SyncVectorEnv):
    """A SyncVectorEnv that skips merging the envs' infos, which adds 50% to CartPole's cost."""

    def __init__(self, members: list[gym.Env]) -> None:
        makers: list[Any] = [lambda env=env: env for env in members]
        super().__init__(makers, autoreset_mode=AutoresetMode.SAME_STEP)
        self.metadata = self.metadata | {"engine": f"gymnasium {gym.__version__}"}
        self.counters = [find_episode_counter(env) for env in members]

    def step(self, actions: np.ndarray) -> Step:
        # Copy the actions, since an env may modify them in place and callers use them afterwards.
        steps = [
            env.step(action) for env, action in zip(self.envs, copy.copy(actions), strict=True)
        ]
        each_obs, rewards, terminations, truncations, infos = map(list, zip(*steps, strict=True))
        terminated, truncated = np.array(terminations, bool), np.array(truncations, bool)
        info: dict[str, Any] = {}
        if any(terminations) or any(truncations):
            info["final_obs"] = self._batch(each_obs)
            info["reported_episodes"] = {}
            for env in np.flatnonzero(terminated | truncated):
                counted = counted_so_far(self.counters[env])
                each_obs[env] = self.envs[env].reset()[0]
                if episode := reported_episode(infos[env]):
                    info["reported_episodes"][env] = episode
                elif counted:  # A wrapper outside the counter ended this episode.
                    game_continues = not was_restarted(self.counters[env], counted)
                    info["reported_episodes"][env] = None if game_continues else counted
        return self._batch(each_obs), np.array(rewards, float).ravel(), terminated, truncated, info

    def _batch(self, each_obs: list[Any]) -> Any:
        space = self.single_observation_space
        if isinstance(space, ARRAY_SPACES):
            return np.array(each_obs, space.dtype)
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, each_obs, empty)


def make_env(env_id: str, render: bool = False) -> gym.Env:
    try:
        if render:
            return gym.make(env_id, disable_env_checker=True, render_mode="rgb_array")
        return gym.make(env_id, disable_env_checker=True)
    except (gym.error.Error, ModuleNotFoundError) as error:
        games = difflib.get_close_matches(env_id.lower(), GAMES, n=1)
        advice = (
            f"Did you mean the Procgen game {games[0]!r}?"
            if games
            else "For an env that your own module registers, use --env-id MODULE:ID."
        )
        raise ScriptError(f"Cannot make the env {env_id!r}: {error} {advice}") from error


def make_envs(
    args: EnvArgs, num_envs: int, video_dir: Path | None = None, run_seeds: Sequence[int] = ()
) -> VectorEnv:
    """Create one vector env with `num_envs` envs for each run seed (default: `args.seed`)."""
    run_seeds = run_seeds or [args.seed]
    num_envs *= len(run_seeds)
    if args.env_id in GAMES:
        games = make_procgen(args, num_envs, *run_seeds)
        return RecordFirstEnv(games, video_dir, lambda obs: obs[0]) if video_dir else games
    if args.envpool:
        if video_dir:
            raise ScriptError("--capture-video does not work with --envpool. Drop one of them.")
        return make_classic_control(args.env_id, env_seeds(run_seeds, num_envs))
    if video_dir and "rgb_array" not in make_env(args.env_id).metadata.get("render_modes", ()):
        raise ScriptError(f"{args.env_id} cannot render to an image. Drop --capture-video.")
    members = [make_env(args.env_id, render=bool(video_dir) and i == 0) for i in range(num_envs)]
    envs = GymnasiumEnvs(members)
    return RecordFirstEnv(envs, video_dir, lambda _: members[0].render()) if video_dir else envs


def env_seeds(run_seeds: Sequence[int], num_envs: int) -> list[int]:
    """Derive a seed for each env. With Gymnasium's `seed + index`, runs 1 and 2 would overlap."""
    envs_per_run = num_envs // len(run_seeds)
    return [
        int(x)
        for seed in run_seeds
        for x in np.random.SeedSequence(seed).generate_state(envs_per_run)
    ]


def reset(envs: VectorEnv, *run_seeds: int) -> Any:
    """Seed the envs, and return their first observations."""
    seeds: Any = env_seeds(run_seeds, envs.num_envs)
    return envs.reset(seed=seeds)[0]


def env_kind(env_id: str) -> EnvKind:
    """Return the env's family, which decides a script's default settings."""
    if env_id in GAMES:
        return "procgen"
    env = make_env(env_id)
    env.close()
    if any(map(is_image, parts_of(env.observation_space).values())):
        return "image"
    return "continuous" if isinstance(env.action_space, gym.spaces.Box) else "discrete"

"""From an id to a vector env.

Every env resets in the step that ends an episode, and puts the true last observation in
`info["final_obs"]`. So each step is a real transition: there are no autoreset rows to mask.
"""

import difflib
from pathlib import Path
from typing import Literal

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from single_file_algos.support.cli import EnvArgs, ScriptError
from single_file_algos.support.procgen import GAMES, make_procgen
from single_file_algos.support.video import RecordFirstEnv

EnvKind = Literal["procgen", "image", "discrete", "continuous"]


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


def make_envs(args: EnvArgs, num_envs: int, video_dir: Path | None = None) -> VectorEnv:
    if args.env_id in GAMES:
        games = make_procgen(args, num_envs)
        return RecordFirstEnv(games, video_dir, lambda obs: obs[0]) if video_dir else games
    if video_dir and "rgb_array" not in make_env(args.env_id).metadata.get("render_modes", ()):
        raise ScriptError(f"{args.env_id} cannot render to an image. Drop --capture-video.")
    members = [make_env(args.env_id, render=bool(video_dir) and i == 0) for i in range(num_envs)]
    envs = SyncVectorEnv(
        [lambda env=env: env for env in members], autoreset_mode=AutoresetMode.SAME_STEP
    )
    return RecordFirstEnv(envs, video_dir, lambda _: members[0].render()) if video_dir else envs


def reset(envs: VectorEnv, seed: int) -> np.ndarray:
    """Seed and reset. Gymnasium's own `seed + index` would give runs 1 and 2 the same envs."""
    seeds = np.random.SeedSequence(seed).generate_state(envs.num_envs).tolist()
    return envs.reset(seed=seeds)[0]


def is_image(space: gym.Space) -> bool:
    """Whether this is a picture. A small 2-D float array is a stack of vectors instead."""
    if not isinstance(space, gym.spaces.Box) or len(space.shape) < 2:
        return False
    return len(space.shape) > 2 or space.dtype == np.uint8 or min(space.shape) >= 32


def env_kind(env_id: str) -> EnvKind:
    """The family that a script takes its default settings from."""
    if env_id in GAMES:
        return "procgen"
    env = make_env(env_id)
    env.close()
    space = env.observation_space
    if any(map(is_image, space.values() if isinstance(space, gym.spaces.Dict) else [space])):
        return "image"
    return "continuous" if isinstance(env.action_space, gym.spaces.Box) else "discrete"

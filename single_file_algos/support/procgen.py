"""Procgen's 16 games as Gymnasium vector envs, on OpenAI's engine or on EnvPool."""

import importlib.util
import os
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .cli import EnvArgs, missing_extra
from .pools import PoolEnvs, Step, missing_library

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)


def env_threads(num_envs: int) -> int:
    """Return the threads for stepping envs: OMP_NUM_THREADS if set, or else one for each core."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(num_envs, int(share) if share.isdigit() else cores or 1))


class OpenAIProcgen(VectorEnv):
    """OpenAI's engine. It hides an episode's last frame, and reports timeouts as terminations."""

    def __init__(self, args: EnvArgs, num_envs: int, seed: int) -> None:
        import procgen

        self.num_envs = num_envs
        self.single_observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.single_action_space = gym.spaces.Discrete(15)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_fps": 15,
            "engine": f"procgen {procgen.__version__.strip()}",
        }
        self.games = procgen.ProcgenGym3Env(
            num=num_envs,
            env_name=args.env_id,
            distribution_mode=args.distribution_mode,
            num_levels=args.num_levels,
            start_level=args.start_level,
            rand_seed=seed,
            num_threads=env_threads(num_envs),
        )
        self.frames = self.games.observe()[1]["rgb"]

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the current frames, since this engine cannot abandon an episode."""
        return self.frames, {}

    def step(self, actions: np.ndarray) -> Step:
        self.games.act(np.asarray(actions, np.int32))
        rewards, obs, dones = self.games.observe()
        previous_frames, self.frames = self.frames, obs["rgb"]
        # The frame before the last is the nearest thing to a final observation.
        return self.frames, rewards, dones, np.zeros_like(dones), {"final_obs": previous_frames}

    def close_extras(self, **_: Any) -> None:
        self.games.close()


def make_procgen(args: EnvArgs, num_envs: int, run_seed: int) -> VectorEnv:
    """Create seeded Procgen envs with channels-last frames, on whichever engine is installed."""
    # Hash the seed. The engines add the env's index to it, so runs 1 and 2 would share levels.
    seed = int(np.random.SeedSequence(run_seed).generate_state(1)[0] >> 2)
    if importlib.util.find_spec("procgen"):
        try:
            return OpenAIProcgen(args, num_envs, seed)
        except (ImportError, OSError) as error:
            raise missing_library(error, "libglib2.0-0") from error
    if not importlib.util.find_spec("envpool"):
        raise missing_extra(f"The Procgen game {args.env_id!r}", "procgen")
    return PoolEnvs(
        f"{args.env_id.capitalize()}{args.distribution_mode.capitalize()}-v0",
        num_envs,
        num_levels=args.num_levels,
        start_level=args.start_level,
        seed=seed,
        channel_first=False,
        num_threads=env_threads(num_envs),
    )

"""Procgen's 16 games behind Gymnasium's vector interface, on either of two engines."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from single_file_algos.support.cli import EnvArgs, ScriptError, missing_extra

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)

Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class ProcgenEnvs(VectorEnv):
    """Channels last, reset in the step that ends an episode, seeded when built."""

    def __init__(self, num_envs: int, engine: ModuleType) -> None:
        self.num_envs = num_envs
        self.single_observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.single_action_space = gym.spaces.Discrete(15)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_fps": 15,
            "engine": f"{engine.__name__} {engine.__version__.strip()}",
        }


class OpenAIProcgen(ProcgenEnvs):
    """OpenAI's engine. It never shows an episode's last frame and calls a timeout a death."""

    def __init__(self, args: EnvArgs, num_envs: int, seed: int) -> None:
        import procgen

        super().__init__(num_envs, procgen)
        self.games = procgen.ProcgenGym3Env(
            num=num_envs,
            env_name=args.env_id,
            distribution_mode=args.distribution_mode,
            num_levels=args.num_levels,
            start_level=args.start_level,
            rand_seed=seed,
        )

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """The current frames: this engine cannot abandon an episode."""
        return self.games.observe()[1]["rgb"], {}

    def step(self, actions: np.ndarray) -> Step:
        before = self.games.observe()[1]["rgb"]
        self.games.act(np.asarray(actions, np.int32))
        rewards, obs, ended = self.games.observe()
        # The frame before the last is the nearest thing to a final observation.
        return obs["rgb"], rewards, ended, np.zeros_like(ended), {"final_obs": before}

    def close_extras(self, **_: Any) -> None:
        self.games.close()


class EnvPoolProcgen(ProcgenEnvs):
    """EnvPool's build. It would reset a step late, so finished games are reset by hand."""

    def __init__(self, args: EnvArgs, num_envs: int, seed: int) -> None:
        import envpool

        super().__init__(num_envs, envpool)
        self.games = envpool.make_gymnasium(
            f"{args.env_id.capitalize()}{args.distribution_mode.capitalize()}-v0",
            num_envs=num_envs,
            num_levels=args.num_levels,
            start_level=args.start_level,
            seed=seed,
            channel_first=False,
        )

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return self.games.reset()[0], {}

    def step(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, _ = self.games.step(np.asarray(actions, np.int32))
        ended = np.flatnonzero(terminated | truncated).astype(np.int32)
        if not len(ended):
            return obs, rewards, terminated, truncated, {}
        final_obs, obs = obs, obs.copy()
        first_frames, info = self.games.reset(ended)
        obs[info["env_id"]] = first_frames
        return obs, rewards, terminated, truncated, {"final_obs": final_obs}

    def close_extras(self, **_: Any) -> None:
        self.games.close()


def make_procgen(args: EnvArgs, num_envs: int) -> ProcgenEnvs:
    # Hashed, since engines add the env's index to the seed and runs 1 and 2 would share levels.
    seed = int(np.random.SeedSequence(args.seed).generate_state(1)[0] >> 2)
    try:
        if importlib.util.find_spec("procgen"):
            return OpenAIProcgen(args, num_envs, seed)
        if importlib.util.find_spec("envpool"):
            return EnvPoolProcgen(args, num_envs, seed)
    except (ImportError, OSError) as error:
        package = "libglib2.0-0" if sys.version_info < (3, 11) else "libqt5gui5"
        raise ScriptError(
            f"Procgen's engine lacks a system library ({error}). "
            f"On Debian or Ubuntu, run: sudo apt-get install {package}"
        ) from error
    raise missing_extra(f"The Procgen game {args.env_id!r}", "procgen")

"""Adapt EnvPool's envs to Gymnasium's vector interface."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .cli import ScriptError, missing_extra

CLASSIC_CONTROL = (
    *("Acrobot-v1", "CartPole-v0", "CartPole-v1", "MountainCar-v0"),
    *("MountainCarContinuous-v0", "Pendulum-v1"),
)

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class PoolEnvs(VectorEnv):
    """An EnvPool that resets in the step that ends an episode, rather than in the next one.

    The envs are seeded on construction, so `reset` ignores its seed.
    """

    def __init__(self, task: str, num_envs: int, **settings: Any) -> None:
        try:
            import envpool
        except ModuleNotFoundError as error:
            raise missing_extra("EnvPool (Python 3.11 or later)", "procgen") from error
        except (ImportError, OSError) as error:
            raise missing_library(error, "libqt5gui5") from error

        self.pool = envpool.make_gymnasium(task, num_envs=num_envs, **settings)
        self.num_envs = num_envs
        with warnings.catch_warnings():
            # EnvPool's own spaces cause this warning.
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.single_observation_space = self.pool.observation_space
            self.single_action_space = self.pool.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_fps": 15,
            "engine": f"envpool {envpool.__version__}",
        }

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return self.pool.reset()[0], {}

    def step(self, actions: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, _ = self.pool.step(actions)
        done_envs = np.flatnonzero(terminated | truncated).astype(np.int32)
        if not len(done_envs):
            return obs, rewards, terminated, truncated, {}
        final_obs, obs = obs, obs.copy()
        first_obs, info = self.pool.reset(done_envs)
        obs[info["env_id"]] = first_obs
        return obs, rewards, terminated, truncated, {"final_obs": final_obs}

    def close_extras(self, **_: Any) -> None:
        self.pool.close()


def make_classic_control(env_id: str, env_seeds: list[int]) -> PoolEnvs:
    if env_id not in CLASSIC_CONTROL:
        raise ScriptError(
            f"--envpool is for {', '.join(CLASSIC_CONTROL)}, not {env_id}. Drop the flag."
        )
    int32_seeds = [seed >> 1 for seed in env_seeds]
    # A step takes less time than waking a second thread would.
    return PoolEnvs(env_id, len(env_seeds), seed=int32_seeds, num_threads=1)


def missing_library(error: Exception, package: str) -> ScriptError:
    return ScriptError(
        f"The env's engine lacks a system library ({error}). "
        f"On Debian or Ubuntu, run: sudo apt-get install {package}"
    )

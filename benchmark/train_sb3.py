"""Short Stable-Baselines3 runs, each set up to exercise one part of it. For `lockstep.py`."""

import argparse
import os
from typing import Any

import numpy as np
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize


def make(setup: str, env_id: str, seed: int) -> tuple[Any, int]:
    """The model, and its budget of steps."""

    def envs(count: int, kind: Any = DummyVecEnv, **options: Any) -> Any:
        return make_vec_env(env_id, count, seed, vec_env_cls=kind, vec_env_kwargs=options)

    on_policy: dict[str, Any] = dict(seed=seed, n_steps=256, n_epochs=4, ent_coef=0.01)
    off_policy: dict[str, Any] = dict(seed=seed, batch_size=64, buffer_size=10_000)
    off_policy |= dict(learning_rate=1e-3, policy_kwargs=dict(net_arch=[64, 64]))
    match setup:
        case "ppo":
            return PPO("MlpPolicy", envs(4), **on_policy), 6_144
        case "ppo-normalized":
            return PPO("MlpPolicy", VecNormalize(envs(4)), **on_policy), 6_144
        case "ppo-squashed":  # whose entropy has no closed form
            model = PPO("MlpPolicy", envs(4), **on_policy)
            model.policy.action_dist = SquashedDiagGaussianDistribution(1)
            return model, 6_144
        case "a2c-subprocesses":
            return A2C("MlpPolicy", envs(2, SubprocVecEnv, start_method="fork"), seed=seed), 2_000
        case "dqn":
            options: dict[str, Any] = dict(target_update_interval=100, exploration_fraction=0.3)
            return DQN("MlpPolicy", envs(2), **options, **off_policy), 4_000
        case "sac":
            return SAC("MlpPolicy", envs(2), **off_policy), 800
        case _:
            noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.3))
            return TD3("MlpPolicy", envs(2), action_noise=noise, **off_policy), 1_200


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("setup")
    parser.add_argument("--env-id")
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    model, steps = make(args.setup, args.env_id, args.seed)
    model.set_logger(configure(os.environ["CURVEDIFF_RUN_DIR"], ["csv"]))
    model.learn(steps, log_interval=20 if args.setup.startswith("a2c") else 1)

"""Stable-Baselines3's algorithms with their default settings, for the benchmark of the audit."""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize
from torch import Tensor, nn


class ChannelsFirstNoise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (3, 40, 40), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(3, 40, 40), dtype=np.uint8), {}

    def step(self, action: int) -> tuple:
        return self.reset()[0], float(action), self.np_random.random() < 0.05, False, {}


class PaddedCNN(BaseFeaturesExtractor):
    """Accepts images of any size, so that a wrong layout does not crash it."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 32)
        convolution = nn.Conv2d(space.shape[0], 8, 4, stride=4, padding=1)
        self.layers = nn.Sequential(convolution, nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("algorithm", choices=["PPO", "A2C", "DQN", "TD3", "SAC"])
    parser.add_argument("--env-id")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--num-envs", type=int, default=1)
    for flag in ("--normalize", "--subprocesses", "--reload", "--save-memory"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()

    gym.register("ChannelsFirstNoise-v0", f"{__name__}:ChannelsFirstNoise", max_episode_steps=100)
    kind = SubprocVecEnv if args.subprocesses else DummyVecEnv
    envs: VecEnv = make_vec_env(args.env_id, args.num_envs, args.seed, vec_env_cls=kind)
    envs = VecNormalize(envs) if args.normalize else envs
    options: dict[str, Any] = {"optimize_memory_usage": True} if args.save_memory else {}
    if len(envs.observation_space.shape or ()) == 3:
        options["policy_kwargs"] = {"features_extractor_class": PaddedCNN}
    algorithm = getattr(stable_baselines3, args.algorithm)
    model = algorithm("MlpPolicy", envs, seed=args.seed, **options)
    if args.reload:
        model.save("model")
        model = algorithm.load("model", envs)
    model.learn(1_000_000)


if __name__ == "__main__":
    main()

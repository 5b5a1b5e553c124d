"""Fitting Stable-Baselines3: its env interface, its stock policies, and its zip files."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from single_file_algos.support.cli import ScriptError
from single_file_algos.support.demos import parts_of
from single_file_algos.support.envs import is_image, reset

NATURE_MIN_SIDE = 36
CNN_FEATURES_IN_DICT = 256  # CombinedExtractor's default
MAX_FLATTENED_PIXELS = 4_096  # up to here an MLP can stand in for a CNN


class AsVecEnv(VecEnv):
    """One of our vector envs, its observations untouched."""

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        seed: int,
        on_step: Callable[[np.ndarray, np.ndarray], None] = lambda rewards, dones: None,
    ) -> None:
        self.envs, self.on_step = envs, on_step
        self.first_seed: int | None = seed
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        seed, self.first_seed = self.first_seed, None
        return self.envs.reset()[0] if seed is None else reset(self.envs, seed)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, info = self.envs.step(self.actions)
        dones = terminated | truncated
        self.on_step(rewards, dones)
        infos: list[dict[str, Any]] = [{} for _ in dones]
        for env in dones.nonzero()[0]:
            infos[env]["terminal_observation"] = info["final_obs"][env]
            infos[env]["TimeLimit.truncated"] = not terminated[env]
        return obs, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _is_supported(space: gym.Space) -> bool:
    from_zero = isinstance(space, gym.spaces.Discrete) and space.start == 0
    return bool(from_zero or isinstance(space, gym.spaces.Box))


def choose_policy(observations: gym.Space, actions: gym.Space) -> str:
    """The stock SB3 policy for these spaces, which is what lets plain SB3 load the result."""
    if not _is_supported(actions):
        raise ScriptError(
            f"Only Box actions, and Discrete ones from 0, are supported, not {actions}."
        )
    is_dict, has_cnn = isinstance(observations, gym.spaces.Dict), False
    for part in parts_of(observations).values():
        if not _is_supported(part):
            raise ScriptError(
                f"Observations must be Box, Discrete or a flat Dict of those, not {part}. "
                "Register the env with gymnasium.wrappers.FlattenObservation."
            )
        if is_image_space(part):
            has_cnn = sorted(part.shape)[1] >= NATURE_MIN_SIDE
            if is_dict and not has_cnn:
                raise ScriptError(
                    f"SB3 needs the images in a Dict to be 36x36 or more, not {part.shape}. "
                    "Resize them in the env."
                )
        elif is_image(part) and math.prod(part.shape) > MAX_FLATTENED_PIXELS:
            raise ScriptError(
                "SB3's policies take images as uint8 with three axes, not "
                f"{part}. In the env, give "
                "grey images a channel axis, and join stacked frames along theirs."
            )
    return "MultiInputPolicy" if is_dict else "CnnPolicy" if has_cnn else "MlpPolicy"


def save_policy(
    model: PPO,
    envs: gym.vector.VectorEnv,
    moments: dict[str, tuple[np.ndarray, np.ndarray]],
    path: Path,
) -> None:
    """Save a zip whose `predict` takes the env's own observations.

    `moments` are the means and deviations, by key, that the inputs were standardized with. That
    is linear, so it folds into the first layers, and no statistics file is left to lose.
    """
    name = choose_policy(envs.single_observation_space, envs.single_action_space)
    plain = PPO(
        name, AsVecEnv(envs, 0), n_steps=64, gamma=model.gamma,
        device="cpu",
    )  # fmt: skip
    plain.policy.load_state_dict(model.policy.state_dict())
    if moments:
        means, deviations = [], []
        for key, part in parts_of(plain.observation_space).items():
            width = CNN_FEATURES_IN_DICT if is_image_space(part) else gym.spaces.flatdim(part)
            mean, deviation = moments.get(key, (np.zeros(width), np.ones(width)))
            means.append(mean.ravel())
            deviations.append(deviation.ravel())
        networks = plain.policy.mlp_extractor
        for layer in (networks.policy_net[0], networks.value_net[0]):
            weight: Any = layer.weight
            bias: Any = layer.bias
            weight.data /= torch.tensor(np.concatenate(deviations), dtype=torch.float32)
            bias.data -= weight.data @ torch.tensor(np.concatenate(means), dtype=torch.float32)
    plain.save(path)

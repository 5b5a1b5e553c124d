"""Adapters for Stable-Baselines3: its env interface, its stock policies, and its zip files."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import iterate
from stable_baselines3 import PPO
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from .cli import ScriptError
from .envs import reset
from .spaces import (
    ARRAY_SPACES,
    NATURE_MIN_SIDE,
    choices,
    first_choice,
    from_indices,
    is_image,
    is_integer_box,
    parts_of,
    require_array_actions,
    to_box,
)

CNN_FEATURES_IN_DICT = 256  # CombinedExtractor's default
MAX_FLATTENED_PIXELS = 4_096  # The largest image that an MLP may take as a flat vector.


def sb3_actions(space: gym.Space) -> gym.Space:
    """Return the closest action space that SB3 supports: bounded floats or zero-based choices."""
    if isinstance(space, gym.spaces.Box):
        if is_integer_box(space):
            return gym.spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
        if space.is_bounded():
            return space
        largest = np.finfo(np.float32).max
        low, high = (bound.clip(-largest, largest) for bound in (space.low, space.high))
        dtype: Any = space.dtype
        return gym.spaces.Box(low, high, dtype=dtype)
    sizes = choices(space)
    return gym.spaces.MultiDiscrete(sizes) if space.shape else gym.spaces.Discrete(sizes[0])


class AsVecEnv(VecEnv):
    """Wraps a Gymnasium vector env as an SB3 VecEnv, with the action space of `sb3_actions`."""

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        seed: int,
        on_step: Callable[[np.ndarray, np.ndarray, dict[str, Any]], None] = lambda *step: None,
    ) -> None:
        self.envs, self.on_step = envs, on_step
        self.first_seed: int | None = seed
        actions = sb3_actions(envs.single_action_space)
        super().__init__(envs.num_envs, envs.single_observation_space, actions)

    def reset(self) -> Any:
        seed, self.first_seed = self.first_seed, None
        return self.envs.reset()[0] if seed is None else reset(self.envs, seed)

    def step_async(self, actions: np.ndarray) -> None:
        space = self.envs.single_action_space
        if is_integer_box(space):
            actions = to_box(space, actions)
        self.actions = from_indices(space, actions) if choices(space) else actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, info = self.envs.step(self.actions)
        dones = terminated | truncated
        self.on_step(rewards, dones, info)
        infos: list[dict[str, Any]] = [{} for _ in dones]
        final_obs = list(iterate(self.envs.observation_space, info.get("final_obs", obs)))
        for env in dones.nonzero()[0]:
            infos[env]["terminal_observation"] = final_obs[env]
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


def _is_native(space: gym.Space) -> bool:
    """Return whether SB3 can use a space's values without conversion."""
    if not isinstance(space, ARRAY_SPACES):
        return False
    return not choices(space) or (len(space.shape or ()) < 2 and not np.any(first_choice(space)))


def choose_policy(observations: gym.Space, actions: gym.Space) -> str:
    """Return the name of the stock SB3 policy for these spaces, or raise if there is none.

    Using a stock policy means that plain SB3 can load the saved result.
    """
    require_array_actions(actions)
    is_dict, has_cnn = isinstance(observations, gym.spaces.Dict), False
    for part in parts_of(observations).values():
        if not _is_native(part):
            raise ScriptError(
                f"Observations must be Box, discrete from 0, or a flat Dict of those, not {part}. "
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
                f"SB3's policies take images as uint8 with three axes, not {part}. In the env, "
                "give grey images a channel axis, and concatenate stacked frames along the "
                "channel axis."
            )
    return "MultiInputPolicy" if is_dict else "CnnPolicy" if has_cnn else "MlpPolicy"


def _predicting_in(space: gym.Space, stock: Any) -> Any:
    """Return a subclass of a stock policy whose `predict` returns actions in `space`.

    A class defined inside a function is pickled by value, so the zip opens without this package.
    """
    first, shape = first_choice(space), space.shape or ()

    class ShiftedPolicy(stock):
        def predict(self, *args: object, **kwargs: object) -> tuple[np.ndarray, object]:
            indices, state = stock.predict(self, *args, **kwargs)
            return first + (
                indices.reshape(*indices.shape[:-1], *shape) if shape else indices
            ), state

    return ShiftedPolicy


def _rounding_to(dtype: Any, stock: Any) -> Any:
    """Return the stock policy class, with `predict` rounding to integers of this type."""

    class RoundingPolicy(stock):
        def predict(self, *args: object, **kwargs: object) -> tuple[np.ndarray, object]:
            actions, state = stock.predict(self, *args, **kwargs)
            return actions.round().astype(dtype), state

    return RoundingPolicy


def save_policy(
    model: PPO,
    envs: gym.vector.VectorEnv,
    moments: dict[str, tuple[np.ndarray, np.ndarray]],
    path: Path,
) -> None:
    """Save an SB3 zip whose `predict` takes the env's raw observations and returns its actions.

    `moments` holds the means and standard deviations, by key, that the inputs were standardized
    with. Standardizing is linear, so it is folded into the first layers and needs no extra file.
    """
    name = choose_policy(envs.single_observation_space, envs.single_action_space)
    policy: Any = PPO.policy_aliases[name]
    if is_integer_box(envs.single_action_space):
        policy = _rounding_to(envs.single_action_space.dtype, policy)
    elif not _is_native(envs.single_action_space):
        policy = _predicting_in(envs.single_action_space, policy)
    plain = PPO(policy, AsVecEnv(envs, 0), n_steps=64, gamma=model.gamma, device="cpu")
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

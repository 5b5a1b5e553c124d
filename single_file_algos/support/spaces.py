"""Convert between Gymnasium's spaces and the arrays that networks take and produce."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from .cli import ScriptError

WHOLE = ""  # The key for an observation that is not a Dict.
ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)
NATURE_MIN_SIDE = 36
LARGEST_PIXEL_BOUND = 2**16  # The range of a 16-bit camera.


def parts_of(space: gym.Space) -> dict[str, Any]:
    return dict(space.spaces) if isinstance(space, Dict) else {WHOLE: space}


def is_image(space: gym.Space) -> bool:
    """Return whether a space holds images. A small 2-D float array counts as stacked vectors."""
    if not isinstance(space, Box) or len(space.shape) < 2:
        return False
    return len(space.shape) > 2 or space.dtype == np.uint8 or min(space.shape) >= 32


def choices(space: gym.Space) -> list[int]:
    """Return the number of values of each discrete component, or an empty list for a Box."""
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * math.prod(space.shape) if isinstance(space, MultiBinary) else []


def first_choice(space: gym.Space) -> Any:
    """Return the lowest value of each discrete component."""
    return getattr(space, "start", 0)


def to_indices(space: gym.Space, values: np.ndarray) -> np.ndarray:
    """Convert a batch of discrete values to zero-based indices of shape [N, components]."""
    return (values - first_choice(space)).reshape(-1, len(choices(space)))


def from_indices(space: gym.Space, indices: np.ndarray) -> np.ndarray:
    values = indices.reshape(-1, *space.shape or ()) + first_choice(space)
    return values.astype(space.dtype, copy=False)


def argmax(space: gym.Space, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pick the highest score of each component, and return it as one-hot and as env actions."""
    if isinstance(space, Discrete):  # A faster special case of the code below.
        best = scores.argmax(-1, keepdims=True)
        return best == np.arange(space.n), (best.ravel() + space.start).astype(space.dtype)
    parts = np.split(scores, np.cumsum(choices(space))[:-1], axis=-1)
    bests = [part.argmax(-1, keepdims=True) for part in parts]
    one_hot = [best == np.arange(size) for best, size in zip(bests, choices(space), strict=True)]
    return np.concatenate(one_hot, -1), from_indices(space, np.concatenate(bests, -1))


def clip(space: Any, actions: np.ndarray) -> np.ndarray:
    """Reshape and clip flat actions for a Box. NaN becomes 0, so that it cannot crash the env."""
    return to_box(space, np.nan_to_num(actions).reshape(-1, *space.shape))


def to_box(space: Any, actions: np.ndarray) -> np.ndarray:
    """Return the nearest actions within a Box, which are rounded if it holds integers."""
    actions = actions.clip(space.low, space.high)
    return actions.round().astype(space.dtype) if is_integer_box(space) else actions


def is_integer_box(space: gym.Space) -> bool:
    return isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating)


def policy_size(space: gym.Space) -> int:
    """Return the actor's output size: one logit per choice, or one mean per action dimension."""
    require_array_actions(space)
    return sum(choices(space)) or gym.spaces.flatdim(space)


def require_array_actions(space: gym.Space) -> None:
    if not isinstance(space, ARRAY_SPACES):
        raise ScriptError(
            f"Actions must be Box, Discrete, MultiDiscrete or MultiBinary, not {space}. "
            "Register the env with an action wrapper that takes one of those."
        )


def vector_size(space: gym.Space) -> int:
    """Return the length of an observation after `as_vectors`, or raise if it is unsupported."""
    if not all(isinstance(p, ARRAY_SPACES) and not is_image(p) for p in parts_of(space).values()):
        raise ScriptError(
            f"Observations must be one image, a vector or a flat Dict of vectors, not {space}. "
            "Register the env with gymnasium.wrappers.FlattenObservation."
        )
    return gym.spaces.flatdim(space)


def as_vectors(space: gym.Space, batch: Any) -> np.ndarray:
    """Flatten a batch of observations to [N, D]. Discrete parts become one-hot."""
    if isinstance(space, (Box, MultiBinary)):
        return batch.reshape(-1, math.prod(space.shape))
    if isinstance(space, Dict):
        return np.hstack([as_vectors(part, batch[key]) for key, part in space.items()])
    components = zip(to_indices(space, batch).T, choices(space), strict=True)
    return np.hstack([indices[:, None] == np.arange(size) for indices, size in components])


def has_channels_last(shape: tuple[int, ...], channels: str) -> bool:
    """Return whether images have their channels last. With "auto", the short axis decides."""
    if len(shape) == 2 or channels != "auto":
        return len(shape) > 2 and channels == "last"
    for short in (4, 16):
        if (shape[-3] <= short) != (shape[-1] <= short):
            return shape[-1] <= short
    raise ScriptError(
        f"Images of shape {shape} could have their channels first or last. "
        "Say which with --channels first or --channels last."
    )


def image_scale(space: Box) -> float:
    """Return the number that images are divided by: the largest magnitude that the bounds allow.

    A huge bound, such as `finfo.max`, only stands for "no limit". Dividing by it would leave the
    network blind, so such images are taken as they are, like unbounded ones.
    """
    largest = max(-float(space.low.min()), float(space.high.max()))
    is_float16_limit = space.dtype == np.float16 and largest == float(np.finfo(np.float16).max)
    return largest if 0 < largest <= LARGEST_PIXEL_BOUND and not is_float16_limit else 1.0


def saved_image_scale(checkpoint: dict[str, Any], space: gym.Space) -> float:
    """Return the number that a checkpoint's agent divided its images by in training."""
    if checkpoint["format_version"] > 1:
        return checkpoint["image_scale"]
    # Format 1 did not store it, and always used the upper bound.
    return float(space.high.max()) if isinstance(space, Box) and space.is_bounded() else 1.0


class Layout:
    """Reshapes observations to [N, C, H, W] images or [N, D] vectors, without scaling them."""

    def __init__(self, space: gym.Space, channels: str = "auto") -> None:
        self.space, self.is_image = space, is_image(space)
        self.shape: tuple[int, ...]
        if isinstance(space, Box) and self.is_image:
            self.transpose = has_channels_last(space.shape, channels)
            height, width = space.shape[-3:-1] if self.transpose else space.shape[-2:]
            self.shape = (math.prod(space.shape) // (height * width), height, width)
            self.dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
            self.brightest = image_scale(space)
        else:
            self.shape, self.dtype, self.brightest = (
                (vector_size(space),),
                np.dtype(np.float32),
                1.0,
            )

    def arrange(self, obs: Any) -> np.ndarray:
        if not self.is_image:
            return as_vectors(self.space, obs)
        if self.transpose:
            # The only place where images are transposed. Stacked frames become channels.
            obs = np.moveaxis(obs, -1, -3)
        return obs.reshape(-1, *self.shape)

    def network_for(self, network: str, bfloat16: bool) -> str:
        """Resolve `--network` for these observations, or raise if it does not fit them."""
        fitting = ["nature", "impala"] if self.is_image else ["mlp"]
        if self.is_image and min(self.shape[1:]) < NATURE_MIN_SIDE:
            fitting.remove("nature")
        if network not in ("auto", *fitting):
            raise ScriptError(
                f"--network {network} does not fit observations of shape {self.space.shape}. "
                f"Use --network {fitting[0]}."
            )
        if bfloat16 and not self.is_image:
            raise ScriptError("--bfloat16 is for CNNs, and this env has no images. Drop the flag.")
        return fitting[0] if network == "auto" else network

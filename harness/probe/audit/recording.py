"""The episodes, observations and rewards that take the place of an env's own.

All are pure functions of the env's name, so the harness can compute them too. An env's
observations are numbered from 0, and each stands for a code: a few numbers between 0 and 1.
"""

from __future__ import annotations

import itertools
import random
import zlib
from typing import TYPE_CHECKING

import numpy as np

from .protocol import TERMINATED, TRUNCATED, Recording

if TYPE_CHECKING:
    from collections.abc import Iterator

MAX_CODE_SIZE = 4
# For each size d of code, the root of x ** (d + 1) = x + 1. Multiples of its inverse powers fill
# the unit cube evenly. Codes therefore stay far apart, and the mean and variance of the first n are
# right to about 1 / n, so that a running normalizer soon stops changing.
GOLDEN_RATIOS = {1: 1.6180339887499, 2: 1.3247179572447, 3: 1.2207440846058, 4: 1.1673039782614}
EPISODE_LENGTHS = (4, 5, 6, 7)
REWARD = 0.1  # small, because a Huber loss has the same gradient for all large errors
# The first rewards are larger. They dominate a normalizer's variance, which later edits then hardly
# change. These steps are never judged.
WARM_UP_STEPS, WARM_UP_REWARD = 12, 0.6


def episodes(recording: Recording, env_name: str) -> Iterator[tuple[int, int]]:
    """Yield the length and the ending of each episode."""
    if recording.time_limit:
        yield from itertools.repeat((recording.time_limit, TRUNCATED))
    generator = random.Random(f"{env_name} {recording.variant}")
    endings = [TERMINATED, TRUNCATED if recording.truncates else TERMINATED]
    endings = endings if generator.random() < 0.5 else endings[::-1]
    for ending in itertools.cycle(endings):
        # `random` is the one method whose results every version of Python keeps.
        yield EPISODE_LENGTHS[int(generator.random() * len(EPISODE_LENGTHS))], ending


class CodeSequence:
    """The codes of one env's observations."""

    def __init__(self, env_name: str, size: int) -> None:
        generator = random.Random(env_name)
        self.start = np.array([generator.random() for _ in range(size)])
        self.stride = GOLDEN_RATIOS[size] ** -np.arange(1.0, size + 1)

    def at(self, numbers: int | np.ndarray) -> np.ndarray:
        return (self.start + np.multiply.outer(numbers, self.stride)) % 1


def edited_code(code: np.ndarray) -> np.ndarray:
    """Return a distant code from the same distribution, which a normalizer hardly notices."""
    return (code + 0.5) % 1


def reward_after(env_name: str, number: int) -> float:
    """Return the reward of the step from that observation. An edit flips its sign."""
    size = WARM_UP_REWARD if number < WARM_UP_STEPS else REWARD
    bits = zlib.crc32(f"{env_name} {number}".encode()) * 2654435761  # a CRC alone has patterns
    return size if bits & 2**31 else -size

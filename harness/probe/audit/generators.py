"""Makes a script repeat, even if it does not seed its random generators."""

from __future__ import annotations

import multiprocessing
import os
import random
import sys
import zlib

import numpy as np

from ..imports import after_import


def process_name() -> str:
    """Return a name for this process that is the same in every run of the script."""
    numbers = multiprocessing.current_process()._identity  # the order in which they were started
    return ".".join([os.environ.get("RANK", "0"), *map(str, numbers)])


def seed_generators() -> None:
    """Seed the global generators, and NumPy's source of entropy for new ones.

    Each rank gets its own seed, so that ranks which fail to share their weights still differ.
    """
    seed = zlib.crc32(process_name().encode())
    random.seed(seed)
    np.random.seed(seed)
    bit_generator = sys.modules["numpy.random.bit_generator"]
    bit_generator.randbits = random.Random(seed).getrandbits  # type: ignore[attr-defined]
    after_import("torch", lambda torch: torch.manual_seed(seed))

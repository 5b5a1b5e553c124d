"""Seed torch, choose its device, and fit the work to the CPU's cache and the free memory."""

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

import psutil
import torch
from threadpoolctl import threadpool_limits

from .cli import RunArgs, ScriptError

GIB = 2**30
ROWS_IN_CPU_CACHE = {"impala": 32, "nature": 256}


def start_torch(args: RunArgs, images: bool) -> torch.device:
    """Seed torch, set its thread counts, and return the device to train on."""
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    keep_freed_memory()
    keep_numpy_to_one_thread()
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    if device.type == "cuda" or not images:
        torch.set_num_threads(1)  # More threads slow a small network, and take cores from the envs.
    return device


def slice_size(requested: int | None, network: str, device: torch.device) -> int | None:
    """Return the samples per backward pass, or None for all. Small slices fit a CPU's cache."""
    return requested or (ROWS_IN_CPU_CACHE.get(network) if device.type == "cpu" else None)


def slices(columns: Any, size: int | None) -> list[Any]:
    """Split a named tuple of tensors into named tuples of at most `size` rows each."""
    if not size:
        return [columns]
    parts = zip(*(column.split(size) for column in columns), strict=True)
    return [type(columns)(*part) for part in parts]


@functools.cache
def keep_numpy_to_one_thread() -> None:
    """Limit BLAS to one thread.

    On a busy machine its threads wait for each other, and a small product takes 100 times as long.
    """
    threadpool_limits(1, "blas")


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, which costs a fifth of a CNN's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # From malloc.h.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def available_memory() -> int:
    """Return the free memory in bytes, capped by a container's or Slurm job's cgroup limit."""
    limits = [psutil.virtual_memory().available]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                limit = Path("/sys/fs/cgroup", name)
                if limit.exists() and (text := limit.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)


def require_memory(what: str, size: int, remedy: str) -> None:
    available = available_memory()
    if size > 0.9 * available:
        raise ScriptError(
            f"{what} needs {size / GIB:.1f} GiB of memory, and {available / GIB:.1f} GiB is free. "
            f"{remedy}"
        )

"""Describe what a run may depend on: the hardware, environment variables and files.

The values of variables and the contents of files are recorded only as hashes.
"""

import ast
import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import stat
import subprocess
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from harness.base.files import digest
from harness.probe.hooks import is_installed

MAX_SOURCE_BYTES = 2**20  # A larger source file is not parsed.
MISSING = "missing"
MAX_HASHED_BYTES = 16 * 2**20  # A larger file is identified by its size and mtime.

# Variables that a shell, a terminal, a scheduler or a CI service changes by itself. They affect the
# reuse of a run only if the project's own code reads them by name.
INCIDENTAL_VARIABLES = re.compile(
    r"(_|(OLD)?PWD|SHLVL|PATH|HOME|HOSTNAME|TMPDIR|COLUMNS|LINES|DISPLAY|CI|VIRTUAL_ENV\w*|PS1"
    r"|CUDA_VISIBLE_DEVICES|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|GPG_TTY|STY)$"
    r"|(COLOR)?TERM|TMUX|SSH_|XDG_|DBUS_|WINDOW|VSCODE_|ITERM_|KITTY_|PYTEST_|Image"
    r"|GITHUB_|RUNNER_|ACTIONS_|INPUT_|GH_|CI_|GITLAB_|BUILDKITE|CIRCLE_|SLURM|WANDB_|CURVEDIFF_"
    r"|FSSPEC_|AWS_(ACCESS_KEY|SECRET|SESSION|CREDENTIAL)|GOOGLE_\w*CRED|CLOUDSDK_AUTH"
)
# Variables that compiled code reads, out of the probe's sight. They always affect reuse.
NATIVE_VARIABLES = re.compile(
    r"(OMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|CUBLAS|CUDA|CUDNN|NVIDIA|TORCH\w*|PYTORCH|XLA|JAX|TF|MUJOCO"
    r"|NPY|NUMBA|TRITON|RAY|LD)_|PYTHON(PATH|HOME|HASHSEED|OPTIMIZE)$"
)


def variable_states() -> dict[str, str]:
    """Return a hash of each environment variable's value."""
    return {name: digest(name, value) for name, value in os.environ.items()}


def may_affect_run(name: str, every_variable: bool) -> bool:
    """Return whether a variable may affect a run that was not observed reading it by name.

    `every_variable` says that the run may have read the whole environment.
    """
    may_be_read = every_variable or NATIVE_VARIABLES.match(name)
    return bool(may_be_read) and not INCIDENTAL_VARIABLES.match(name)


def is_library_cache(name: str) -> bool:
    """Return whether a path is in a hidden folder outside the code, where libraries cache files."""
    return os.path.isabs(name) and "/." in name


def file_state(path: str) -> str:
    """Return a hash of a file's contents, or a word such as "missing" or "folder".

    For a path that ends in a slash, the hash covers the names in that folder.
    """
    try:
        if path.endswith("/"):
            return digest(sorted(set(os.listdir(path)) - {"__pycache__"}))
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "folder" if stat.S_ISDIR(status.st_mode) else "special"
        if status.st_size <= MAX_HASHED_BYTES:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except (OSError, ValueError):
        return MISSING
    # An installed file's mtime is the time of installation, which is different in every CI job.
    return digest(status.st_size, None if is_installed(path) else status.st_mtime_ns)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed_gpus(variables: Mapping[str, str]) -> list[str] | None:
    """Return the devices in CUDA_VISIBLE_DEVICES, or None if that variable is not set."""
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    return (
        None if listed is None else [d for d in re.split(r"[,\s]+", listed) if d not in ("", "-1")]
    )


def hardware(threads: int, variables: Mapping[str, str]) -> dict[str, Any]:
    """Describe the CPU, GPUs and thread count that a run with these variables would get."""
    models = _gpu_models()
    devices = allowed_gpus(variables)
    devices = list(models) if devices is None else devices
    visible_models = [models[d] for d in devices if d in models] or list(models.values()) * bool(
        devices
    )
    thread_count = variables.get("OMP_NUM_THREADS") or str(threads)
    return _host() | {
        "gpu": ", ".join(sorted(set(visible_models))) or "none",
        "visible_gpus": len(devices),
        "threads": int(thread_count) if thread_count.isdigit() else thread_count,
    }


@functools.cache
def _gpu_models() -> dict[str, str]:
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True)
    names = result.stdout.splitlines() if result.returncode == 0 else []
    return {str(index): name for index, name in enumerate(names)}


@functools.cache
def _host() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.processor(),
        "cores": cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }


def variables_hash() -> str:
    """Return one hash of all environment variables, except the incidental ones."""
    return digest(sorted(v for v in os.environ.items() if not INCIDENTAL_VARIABLES.match(v[0])))


def syntax_hash(path: str) -> str | None:
    """Return a hash of a Python file that ignores comments and formatting, or None on failure."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        if path.endswith(".py") and os.path.getsize(path) <= MAX_SOURCE_BYTES:
            return digest(ast.dump(parse_quietly(Path(path).read_bytes())))
    return None


def parse_quietly(source: bytes) -> ast.Module:
    """Parse Python source without printing its syntax warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)

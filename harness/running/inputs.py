"""The state of a file or a variable that a run may read, as a hash that is safe to store."""

import hashlib
import os
import re
import stat
from pathlib import Path

from harness.base.files import digest
from harness.running.probe import is_installed

MISSING = "missing"
MAX_HASHED_BYTES = 16 * 2**20  # a larger file is known by its size and time

# What a shell, a terminal, a scheduler or a CI service changes by itself. These count only when
# the project's own code asks for them by name.
INCIDENTAL_VARIABLES = re.compile(
    r"(_|(OLD)?PWD|SHLVL|PATH|HOME|HOSTNAME|TMPDIR|COLUMNS|LINES|DISPLAY|CI|VIRTUAL_ENV\w*|PS1"
    r"|CUDA_VISIBLE_DEVICES|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|GPG_TTY|STY)$"
    r"|(COLOR)?TERM|TMUX|SSH_|XDG_|DBUS_|WINDOW|VSCODE_|ITERM_|KITTY_|PYTEST_|Image"
    r"|GITHUB_|RUNNER_|ACTIONS_|INPUT_|GH_|CI_|GITLAB_|BUILDKITE|CIRCLE_|SLURM|WANDB_|CURVEDIFF_"
)
# What compiled code reads, where the probe cannot see it. These always count.
NATIVE_VARIABLES = re.compile(
    r"(OMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|CUBLAS|CUDA|CUDNN|NVIDIA|TORCH\w*|PYTORCH|XLA|JAX|TF|MUJOCO"
    r"|NPY|NUMBA|TRITON|RAY|LD)_|PYTHON(PATH|HOME|HASHSEED|OPTIMIZE)$"
)


def variable_states() -> dict[str, str]:
    return {name: digest(name, value) for name, value in os.environ.items()}


def counts_unseen(name: str, every_variable: bool) -> bool:
    """Whether a variable matters to a run that was not seen to read it."""
    may_be_read = every_variable or NATIVE_VARIABLES.match(name)
    return bool(may_be_read) and not INCIDENTAL_VARIABLES.match(name)


def is_library_cache(name: str) -> bool:
    """Libraries keep theirs in hidden folders, outside the code."""
    return os.path.isabs(name) and "/." in name


def file_state(path: str) -> str:
    """A path that ends in a slash stands for the names in that folder."""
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
    # An installed file's time is that of the install, which a CI job makes anew each time.
    return digest(status.st_size, None if is_installed(path) else status.st_mtime_ns)

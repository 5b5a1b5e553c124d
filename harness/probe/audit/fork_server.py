"""Pauses the script after its imports, and forks it once for each experiment.

Importing torch and an RL library takes longer than most experiments do. A script that cannot be
forked safely runs one experiment, and the harness starts it again for the next.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# The bytecode that stands between two import statements.
IMPORT_BOOKKEEPING = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "STORE_NAME", "STORE_FAST", "IMPORT_FROM", "IMPORT_STAR"),
    *("CALL_INTRINSIC_1", "POP_TOP", "SWAP", "ROT_TWO", "NOP", "EXTENDED_ARG"),
)


def after_importing_torch(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the block of import statements that loads torch."""
    original_import, depth, is_done = builtins.__import__, 0, False

    def watched_import(*arguments: Any, **options: Any) -> Any:
        nonlocal depth, is_done
        depth += 1
        try:
            module = original_import(*arguments, **options)
        finally:
            depth -= 1
        if depth or is_done or not hasattr(sys.modules.get("torch"), "optim"):
            return module
        if not _is_followed_by_import(sys._getframe(1), original_import("dis")):
            is_done = True
            if builtins.__import__ is watched_import:
                builtins.__import__ = original_import
            callback()
        return module

    builtins.__import__ = watched_import


def _is_followed_by_import(frame: FrameType, dis: Any) -> bool:
    later = (op.opname for op in dis.get_instructions(frame.f_code) if op.offset > frame.f_lasti)
    return next((name for name in later if name not in IMPORT_BOOKKEEPING), "") == "IMPORT_NAME"


def can_fork(supervisor: int) -> bool:
    """Return whether this is the command's own process, and holds nothing that a fork breaks."""
    import multiprocessing
    import threading

    return (
        os.getppid() == supervisor
        and sys.platform == "linux"  # macOS's system libraries crash after a fork
        and threading.active_count() == 1
        and not multiprocessing.active_children()
        and not sys.modules["torch"].cuda.is_initialized()
    )


def serve_experiments(lane: str, private_folders: list[str]) -> None:
    """Fork for each experiment of the lane, and return in the child. The parent never returns."""
    import contextlib
    import gc
    import random
    import signal

    from .protocol import wait_for_experiment

    gc.freeze()  # searches of the script's objects can then skip those of the libraries
    files, random_state = _list_files(private_folders), random.getstate()
    while True:
        capture = wait_for_experiment(lane)
        sys.stdout.flush()
        sys.stderr.flush()
        child = os.fork()
        if not child:
            os.setpgid(0, 0)
            random.setstate(random_state)  # Python reseeds it, although the script may have
            return
        _, status = os.waitpid(child, 0)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        exit_status = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if exit_status or not _restore_files(private_folders, files):
            os._exit(exit_status if exit_status >= 0 else 128 - exit_status)
        capture.write_exit_status(exit_status)


def _list_files(folders: list[str]) -> dict[str, int]:
    """Return each path below the folders, with the time at which a file was last changed."""
    files = {}
    for top in folders:
        for parent, subfolders, names in os.walk(top):
            subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
            files.update({f"{parent}/{name}": 0 for name in subfolders})
            files.update({f"{parent}/{n}": os.lstat(f"{parent}/{n}").st_ctime_ns for n in names})
    return files


def _restore_files(folders: list[str], original: dict[str, int]) -> bool:
    """Delete what an experiment has added, and return whether that undid all of its changes.

    Otherwise the next experiment might resume from this one's checkpoint.
    """
    import shutil

    try:
        for path in sorted(_list_files(folders).keys() - original.keys(), reverse=True):
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            (shutil.rmtree if is_folder else os.unlink)(path)
        return _list_files(folders) == original
    except OSError:
        return False

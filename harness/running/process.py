"""Run a child process, capture its output, and make sure that none of its descendants survive."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from harness.base.suite import LOG_CUT_MARKER

MAX_LOG_BYTES = 16 * 2**20
KEPT_AT_EACH_END = 2**20
GRACE_SECONDS = 3
PR_SET_CHILD_SUBREAPER = 36


class CappedLog:
    """A log file that keeps only its beginning and its end when it grows too long."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("w+b", buffering=0)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk must not block the child.
            self.file.write(data)
            if self.file.tell() > MAX_LOG_BYTES:
                self.file.seek(-KEPT_AT_EACH_END, os.SEEK_END)
                end = self.file.read()
                self.file.seek(KEPT_AT_EACH_END)
                self.file.truncate()
                self.file.write(LOG_CUT_MARKER.encode() + end)


def run_process(
    argv: list[str],
    cwd: Path,
    env: Mapping[str, str],
    folder: Path,
    should_stop: Callable[[], bool],
) -> tuple[int, bool]:
    """Run a command, with its output going to `output.log` in `folder`.

    Returns the exit status, and whether the process was terminated because `should_stop` said so.
    """
    adopts_orphans = _become_subreaper()
    log = CappedLog(folder / "output.log")
    with log.file, subprocess.Popen(
        argv, cwd=cwd, env=env, start_new_session=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as child:  # fmt: skip
        assert child.stdout
        pipe = child.stdout.fileno()

        def copy_output(seconds: float) -> bool:
            if not select.select([pipe], [], [], seconds)[0]:
                return False
            data = os.read(pipe, 2**16)
            log.write(data)
            if not data:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(seconds)
            return bool(data)

        def signal_group(number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)

        while child.poll() is None and not should_stop():
            if not copy_output(0.1):
                _reap_orphans(child.pid)
        if stopped := child.poll() is None:
            signal_group(signal.SIGTERM)
            deadline = time.monotonic() + GRACE_SECONDS
            while child.poll() is None and time.monotonic() < deadline:
                copy_output(0.1)
        signal_group(signal.SIGKILL)
        exit_status = child.wait()
        if adopts_orphans:
            _kill_descendants()
        else:
            kill_strays(folder)
        deadline = time.monotonic() + GRACE_SECONDS
        while copy_output(0) and time.monotonic() < deadline:
            pass
        return exit_status, stopped


def _become_subreaper() -> bool:
    """Ask Linux to make orphaned descendants children of this process. Return whether it did."""
    return (
        sys.platform == "linux" and ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    )


def _reap_orphans(child: int) -> None:
    """Collect the exit status of adopted orphans, but leave that of `child` for `Popen`."""
    with contextlib.suppress(ChildProcessError, AttributeError):  # macOS has no `waitid`.
        peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while (exited := os.waitid(os.P_ALL, 0, peek)) and exited.si_pid != child:
            os.waitpid(exited.si_pid, 0)


def _kill_descendants() -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    with contextlib.suppress(ChildProcessError):  # Raised once no children are left.
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                time.sleep(0.01)


def kill_strays(folder: Path) -> None:
    """Kill a run's remaining processes, which are recognized by their CURVEDIFF_RUN_DIR."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if Path(process.environ().get("CURVEDIFF_RUN_DIR", "")).is_relative_to(folder):
                process.kill()

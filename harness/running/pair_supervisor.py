"""Supervises the two sides of a lockstep pair, each from a forked process of its own."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NoReturn

import psutil
from pydantic import TypeAdapter

from harness.base.files import write_atomically
from harness.probe.lockstep.protocol import ENDING_FILE, Status, saved_statuses
from harness.running.process import kill_strays
from harness.store.record import CANCELLED, Outcome

ROLES = ("base", "head")  # each has a folder in the pair's
POLL_SECONDS, WATCH_SECONDS = 0.02, 0.25
MUTUAL_WAIT_SECONDS = 3
IDLE_SECONDS = 15  # for which one side may use no CPU while the other waits for it
IDLE_CPU_SECONDS = 0.3  # what each process may use in that time, to poll a lock or a socket
PATIENCE_SECONDS = 900  # for a busy side, where the suite has no timeout
HUNG = Outcome("timeout", "hung, and kept the other side waiting")

# Runs one side, given its role, its folder and the channel's. Returns its outcome and its trace.
RunSide = Callable[[str, Path, str], tuple[Outcome, str | None]]


@dataclass(frozen=True)
class Ending:
    """How one side ended."""

    outcome: Outcome
    trace: str | None

    def save(self, folder: Path) -> None:
        write_atomically(folder / ENDING_FILE, json.dumps(asdict(self)).encode())


def read_ending(folder: Path) -> Ending:
    saved = json.loads((folder / ENDING_FILE).read_text())
    return Ending(Outcome(**saved["outcome"]), saved["trace"])


def read_statuses(folder: Path) -> list[Status]:
    """Return the status of each of a side's processes that lockstep has begun to follow."""
    return TypeAdapter(list[Status]).validate_python(saved_statuses(str(folder)))


def was_stopped_by_lockstep(folder: Path) -> bool:
    return any(status["was_stopped"] for status in saved_statuses(str(folder)))


def supervise_pair(
    folder: Path, run_side: RunSide, has_timeout: bool, is_interrupted: Callable[[], bool]
) -> Outcome:
    """Run both sides to their end, which each leaves in its folder as an `Ending`.

    The pair itself counts as finished even if a side failed. If it was ended because of a
    deadlock, its outcome has the reason.
    """
    for role in ROLES:
        (folder / role).mkdir()
    with tempfile.TemporaryDirectory() as channel:  # not every shared file system has sockets
        running = {}
        for role in ROLES:
            if not (pid := os.fork()):
                _supervise_side(run_side, role, folder / role, channel)
            running[role] = pid
        watchdog, is_over = Watchdog(folder, has_timeout), False
        while running:
            time.sleep(POLL_SECONDS)
            for role, pid in list(running.items()):
                has_exited, exit_status = os.waitpid(pid, os.WNOHANG)
                if has_exited:
                    is_over |= bool(exit_status)
                    del running[role]
            is_over = is_over or is_interrupted() or (folder / "cancel").exists()
            is_over = is_over or watchdog.should_end_pair(running)
            for role in running if is_over else ():
                (folder / role / "cancel").touch()
    if (folder / "cancel").exists():
        return CANCELLED
    if is_interrupted() or not all((folder / role / ENDING_FILE).exists() for role in ROLES):
        kill_strays(folder)
        return Outcome("killed", "was stopped by a signal")
    if watchdog.hung_role:
        side = folder / watchdog.hung_role
        replace(read_ending(side), outcome=HUNG).save(side)
    return Outcome("finished", watchdog.deadlock, 0)


def _supervise_side(run_side: RunSide, role: str, folder: Path, channel: str) -> NoReturn:
    """Run one side, and exit with 0 only if the other side should go on."""
    outcome = CANCELLED
    try:
        outcome, trace = run_side(role, folder, channel)
        Ending(outcome, trace).save(folder)
    finally:
        os._exit(outcome.status != "finished")


class Watchdog:
    """Notices that a pair cannot go on: a side has given up, or waits in vain for the other."""

    def __init__(self, folder: Path, has_timeout: bool) -> None:
        self.folder, self.has_timeout = folder, has_timeout
        self.next_look = 0.0
        self.last_active: dict[str, tuple[float, float]] = {}  # by role: when, and its CPU time
        self.deadlock: str | None = None
        self.hung_role: str | None = None

    def should_end_pair(self, supervisors: dict[str, int]) -> bool:
        """`supervisors` has the process id for each role that is still running."""
        now = time.time()
        if now < self.next_look:
            return False
        self.next_look = now + WATCH_SECONDS
        statuses = {role: saved_statuses(str(self.folder / role)) for role in ROLES}
        if any(status["obstacle"] for side in statuses.values() for status in side):
            return True
        waits_by_rank = {
            role: [now - (status["waiting_since"] or now) for status in side] or [0]
            for role, side in statuses.items()
        }
        waited = {role: max(waits) for role, waits in waits_by_rank.items()}
        shortest_wait = min(map(min, waits_by_rank.values()))
        if shortest_wait > MUTUAL_WAIT_SECONDS and len(supervisors) == len(ROLES):
            self.deadlock = "each side was waiting for the other to reach an env step or an update"
        for waiter, other in (ROLES, ROLES[::-1]):
            if not waited[waiter] or other not in supervisors:
                self.last_active.pop(other, None)
            elif min(waited[waiter], self._idle_seconds(other, supervisors[other])) > IDLE_SECONDS:
                self.deadlock = (
                    f"the {waiter} was waiting for the {other}, which did nothing for "
                    f"{IDLE_SECONDS} s. The sides run at the same time, so the {other} may have "
                    f"been waiting for a lock, a port or a file that the {waiter} held"
                )
            elif waited[waiter] > PATIENCE_SECONDS and not self.has_timeout:
                self.hung_role = other
        return bool(self.deadlock or self.hung_role)

    def _idle_seconds(self, role: str, supervisor: int) -> float:
        """Return for how long a side's processes have used next to no CPU time."""
        now, cpu_seconds, processes, is_starved = time.time(), 0.0, [], False
        with contextlib.suppress(psutil.Error):  # a process may end at any moment
            for process in (processes := psutil.Process(supervisor).children(recursive=True)):
                cpu_seconds += sum(process.cpu_times()[:4])
                is_starved |= process.status() == psutil.STATUS_DISK_SLEEP
        since, cpu_seconds_then = self.last_active.setdefault(role, (now, cpu_seconds))
        if is_starved or abs(cpu_seconds - cpu_seconds_then) > IDLE_CPU_SECONDS * len(processes):
            self.last_active[role] = now, cpu_seconds
            return 0
        return now - since

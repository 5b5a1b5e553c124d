"""Supervises the two sides of a lockstep pair, each in a forked process of its own."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from harness.base.files import write_atomically
from harness.running.process import kill_strays
from harness.store.record import CANCELLED, Outcome

ROLES = ("base", "head")
RunSide = Callable[[str, Path, str], tuple[Outcome, str | None]]


def was_stopped_by_lockstep(folder: Path) -> bool:
    return (folder / ".stopped").exists()


def supervise_pair(folder: Path, run_side: RunSide, is_interrupted: Callable[[], bool]) -> Outcome:
    with tempfile.TemporaryDirectory() as channel:  # not every shared file system has pipes
        ends: dict[str, list[int]] = {role: [] for role in ROLES}
        for reader, writer in (ROLES, ROLES[::-1]):
            os.mkfifo(pipe := Path(channel, f"to-{reader}"))
            ends[reader].append(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK))
            ends[writer].append(os.open(pipe, os.O_WRONLY))
        children = {}
        for role in ROLES:
            (folder / role).mkdir()
            own_ends = ends.pop(role)
            if not (pid := os.fork()):
                for end in (end for others in ends.values() for end in others):
                    os.close(end)
                _supervise_side(run_side, role, folder / role, channel)
            children[pid] = role
            for end in own_ends:
                os.close(end)

        is_over = False
        while children:
            time.sleep(0.02)
            for pid in list(children):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    is_over |= bool(ended[1])
                    del children[pid]
            is_over |= is_interrupted() or (folder / "cancel").exists()
            is_over |= any([*folder.glob("*/.gave-up"), *folder.glob("*/.waited")])
            for role in children.values() if is_over else ():
                (folder / role / "cancel").touch()
    if (folder / "cancel").exists():
        return CANCELLED
    if is_interrupted() or not all((folder / role / ".ending").exists() for role in ROLES):
        kill_strays(folder)
        return Outcome("killed", "was stopped by a signal")
    return Outcome("finished", None, 0)


def _supervise_side(run_side: RunSide, role: str, folder: Path, channel: str) -> NoReturn:
    outcome = CANCELLED
    try:
        outcome, trace = run_side(role, folder, channel)
        has_hung = any(folder.parent.glob("*/.waited")) and not (folder / ".waited").exists()
        if outcome.status == "cancelled" and has_hung and (folder / ".engaged").exists():
            outcome = Outcome("timeout", "hung, and kept the other side waiting")
        ending = json.dumps({"outcome": asdict(outcome), "trace": trace})
        write_atomically(folder / ".ending", ending.encode())
    finally:
        os._exit(outcome.status != "finished")

"""What the base's and the head's side of a pair have in common: connecting, and ending.

Each rank of a distributed script has a session of its own. With equal numbers of ranks, each is
connected to its counterpart. Otherwise the base's rank 0 serves all of the head's ranks, and only
what the ranks have in common is compared: the weights, and the gradient after its reduction.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..ranks import RankLog, current_rank
from .channel import POLL_SECONDS, Channel, OtherSideEnded, wait_until
from .generators import Generators, state_digests
from .protocol import (
    ENDING_FILE,
    CannotFollow,
    Framework,
    OpenUpdate,
    Plan,
    Status,
    saved_statuses,
)

if TYPE_CHECKING:
    import socket
    from collections.abc import Callable

    from .envs import EnvCall

# A launcher kills all ranks once one has exited, so a rank that stops gives the others this long
# to save their measurements.
SIBLING_SECONDS = 2


class Session:
    """Adapters report the script's events to a session, through `guarded`."""

    other_role: str

    def __init__(
        self,
        settings: dict[str, Any],
        plan: Plan,
        framework: Framework,
        reached_lines: list[tuple[str, int]],
    ) -> None:
        self.folder, self.channel_folder = settings["folder"], settings["channel"]
        self.role, self.plan, self.framework = settings["role"], plan, framework
        self.reached_lines = reached_lines
        self.status = Status()
        self.pid, self.thread = os.getpid(), threading.get_ident()
        self.lock = threading.RLock()
        self.is_connected = self.is_over = self.is_exiting = False
        self.channels: list[Channel] = []
        self.has_counterpart = True  # the sides have equal numbers of ranks
        self.rank_log: RankLog | None = None
        self.generators = Generators() if plan.aligns_generators else None
        self.initial_digests = state_digests()

    # What each side implements

    def open_connections(self, other_ranks: int) -> list[socket.socket]:
        raise NotImplementedError

    def on_connected(self) -> None:
        raise NotImplementedError

    def before_reset(self, call: EnvCall) -> None:
        raise NotImplementedError

    def after_reset(self, call: EnvCall) -> None:
        raise NotImplementedError

    def before_step(self, call: EnvCall, actions: Any) -> Any:
        """Return the actions that the env is to get."""
        raise NotImplementedError

    def after_step(self, call: EnvCall, result: Any) -> None:
        raise NotImplementedError

    def begin_update(self, update: OpenUpdate) -> np.ndarray | None:
        """Return the gradient that the optimizer is to use, if that is another."""
        raise NotImplementedError

    def end_update(self, update: OpenUpdate, weights: np.ndarray) -> np.ndarray | None:
        """Return the weights that training is to go on with, if they are others."""
        raise NotImplementedError

    def after_update(self, update: OpenUpdate) -> None:
        """Wait for the other side, now that the weights are in place."""
        raise NotImplementedError

    def at_exit(self) -> None:
        raise NotImplementedError

    # Starting

    def start(self) -> None:
        """Watch for the script's end. Connecting waits for an event, when the rank is known."""
        exit_at_once = os._exit

        def finish_and_exit(status: int) -> NoReturn:
            self._finish()
            exit_at_once(status)

        os._exit = finish_and_exit
        atexit.register(self._finish)

    def _claim_path(self, role: str, rank: int) -> str:
        return os.path.join(self.channel_folder, f"{role}-{rank}")

    def _connect(self) -> None:
        self.is_connected = True
        self.pid, self.thread = os.getpid(), threading.get_ident()  # a rank may have been forked
        rank = current_rank()
        self.status = Status(rank=rank.number, ranks=rank.total)
        try:  # a link is created in one step with its content, which is the number of ranks
            os.symlink(str(rank.total), self._claim_path(self.role, rank.number))
        except FileExistsError:
            raise CannotFollow("several processes train, and are not ranks of one group") from None
        if rank.total > 1 or self.plan.describes_batches:
            self.rank_log = RankLog(self.folder, rank)

        self._note_waiting(True)
        others_claim = self._claim_path(self.other_role, 0)
        wait_until(lambda: os.path.lexists(others_claim), self.has_other_side_ended)
        other_ranks = int(os.readlink(others_claim))
        self.has_counterpart = other_ranks == rank.total
        connections = self.open_connections(other_ranks)
        self.channels = [Channel(connection, self._note_waiting) for connection in connections]
        self._note_waiting(False)
        self.on_connected()

    def has_other_side_ended(self) -> bool:
        pair_folder = os.path.dirname(self.folder)
        return os.path.exists(os.path.join(pair_folder, self.other_role, ENDING_FILE))

    def _note_waiting(self, is_waiting: bool) -> None:
        self.status.waiting_since = time.time() if is_waiting else None
        self.status.save(self.folder)

    # Events

    def guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method, so that a fault in it is never reported as the script's own."""
        with self.lock:
            if self.is_over:
                return None
            try:
                if not self.is_connected:
                    self._connect()
                is_same_thread = self.framework.is_compiled or self.thread == threading.get_ident()
                if self.pid != os.getpid() or not is_same_thread:
                    raise CannotFollow("several processes or threads train")
                with np.errstate(all="ignore"):
                    return method(*arguments)
            except OtherSideEnded:  # the harness learns from that side why it did
                self.stop_script()
            except CannotFollow as obstacle:
                self.stop_script(str(obstacle))
            except Exception as error:
                self.stop_script(f"it met something that it cannot compare ({error!r})")

    def follows_env_call(self) -> bool:
        """Note that the script is calling an env. Return whether the call is to be compared."""
        if self.rank_log or not self.is_connected:  # otherwise there is nothing to guard
            self.guarded(self._log_env_call)
        return self.has_counterpart

    def _log_env_call(self) -> None:
        if self.rank_log:
            self.rank_log.on_env_step()

    def used_generator_digests(self) -> dict[str, int]:
        """Return a digest of each global generator that has been used during this session."""
        digests = state_digests()
        return {name: d for name, d in digests.items() if d != self.initial_digests.get(name)}

    # Ending

    def stop_script(self, obstacle: str | None = None) -> NoReturn:
        """Exit as `sys.exit` does, so that the script's logs are flushed."""
        self.is_over = True
        status = self.status
        status.obstacle, status.waiting_since = obstacle, None
        # A script that was ending by itself may have crashed, and its exit status must say so.
        if not self.is_exiting:
            status.ending = "by lockstep"
            self._close_channels()
            status.was_stopped = bool(obstacle) or not self._has_sibling_ended_by_itself()
        status.save(self.folder)
        sys.exit(0)

    def _close_channels(self) -> None:
        for channel in self.channels if self.pid == os.getpid() else ():
            channel.close()

    def _has_sibling_ended_by_itself(self) -> bool:
        """Wait briefly for the other ranks. One that has crashed may be why this rank stops."""
        if self.status.ranks == 1:
            return False
        self.status.save(self.folder)
        deadline = time.monotonic() + SIBLING_SECONDS
        while True:
            endings = [
                status["ending"] or (None if _is_alive(status["pid"]) else "by itself")
                for status in saved_statuses(self.folder)
            ]
            if "by itself" in endings or all(endings) or time.monotonic() > deadline:
                return "by itself" in endings
            time.sleep(POLL_SECONDS)

    def _finish(self) -> None:
        if os.getpid() != self.pid or self.is_over:
            return
        if not self.is_connected and os.path.lexists(self._claim_path(self.role, 0)):
            return  # this process made an optimizer, but left the training to others
        self.is_exiting = True
        self.thread = threading.get_ident()  # training may have had a thread of its own
        try:  # noqa: SIM105
            self.guarded(self._end_by_itself)
        except SystemExit:  # the script is ending already
            pass
        self.is_over = True

    def _end_by_itself(self) -> None:
        self.status.ending = "by itself"
        self.status.save(self.folder)
        self.framework.check_complete()
        self.at_exit()
        self._close_channels()


def nudged(weights: np.ndarray, update: OpenUpdate, last_bits: int) -> np.ndarray:
    """Return the weights with each one moved, up or down, by about this many times its last bit."""
    steps = last_bits * np.repeat(update.group.epsilons, update.group.sizes)
    is_odd = weights.view(f"u{weights.itemsize}") % 2 == 1
    return (weights * (1 + np.where(is_odd, steps, -steps))).astype(weights.dtype)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True

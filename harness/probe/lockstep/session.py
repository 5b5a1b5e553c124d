"""What the base's and the head's side of a pair have in common: connecting, and ending."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .channel import Channel, OtherSideEnded
from .generators import Generators, state_digests
from .protocol import ENDING_FILE, CannotFollow, Framework, Plan, Status, TensorGroup

if TYPE_CHECKING:
    import socket
    from collections.abc import Callable

    from .envs import EnvCall

SOCKET_NAME = "socket"


class Session:
    """Adapters report the script's events to a session, always through `guarded`."""

    other_role: str

    def __init__(self, settings: dict[str, Any], plan: Plan, framework: Framework) -> None:
        self.folder, self.channel_folder = settings["folder"], settings["channel"]
        self.role, self.plan, self.framework = settings["role"], plan, framework
        self.status = Status()
        self.pid, self.thread = os.getpid(), threading.get_ident()
        self.is_over = self.is_exiting = False
        self.generators = Generators() if plan.aligns_generators else None
        self.initial_digests = state_digests()

    # What each side implements

    def open_connection(self) -> socket.socket:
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

    def begin_update(
        self, group: TensorGroup, weights: np.ndarray, gradient: np.ndarray, loss: float | None
    ) -> np.ndarray | None:
        """Return the gradient that the optimizer is to use, if that is another."""
        raise NotImplementedError

    def end_update(self, group: TensorGroup, weights: np.ndarray) -> np.ndarray | None:
        """Return the weights that training is to go on with, if they are others."""
        raise NotImplementedError

    def after_update(self) -> None:
        """Wait for the other side, now that the weights are in place."""
        raise NotImplementedError

    def at_exit(self) -> None:
        raise NotImplementedError

    # The life of a session

    def start(self, reached_lines: list[tuple[str, int]]) -> None:
        self.reached_lines = reached_lines
        self.guarded(self._connect)
        exit_at_once = os._exit

        def finish_and_exit(status: int) -> NoReturn:
            self._finish()
            exit_at_once(status)

        os._exit = finish_and_exit
        atexit.register(self._finish)

    def _connect(self) -> None:
        try:
            os.mkdir(os.path.join(self.channel_folder, self.role))
        except FileExistsError:
            raise CannotFollow("several processes train") from None
        self._note_waiting(True)
        self.channel = Channel(self.open_connection(), self._note_waiting)
        self._note_waiting(False)

    def has_other_side_ended(self) -> bool:
        pair_folder = os.path.dirname(self.folder)
        return os.path.exists(os.path.join(pair_folder, self.other_role, ENDING_FILE))

    def _note_waiting(self, is_waiting: bool) -> None:
        self.status.waiting_since = time.time() if is_waiting else None
        self.status.save(self.folder)

    def guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method, so that a fault in it is never reported as the script's own."""
        if self.is_over:
            return None
        try:
            if (self.pid, self.thread) != (os.getpid(), threading.get_ident()):
                raise CannotFollow("several processes or threads train")
            with np.errstate(all="ignore"):
                return method(*arguments)
        except OtherSideEnded:  # the harness learns from that side why it did
            self.stop_script()
        except CannotFollow as obstacle:
            self.stop_script(str(obstacle))
        except Exception as error:
            self.stop_script(f"it met something that it cannot compare ({error!r})")

    def stop_script(self, obstacle: str | None = None) -> NoReturn:
        """Exit as `sys.exit` does, so that the script's logs are flushed."""
        self.is_over = True
        # A script that was ending by itself may have crashed, and its exit status must say so.
        self.status.was_stopped = not self.is_exiting
        self.status.obstacle, self.status.waiting_since = obstacle, None
        self.status.save(self.folder)
        sys.exit(0)

    def _finish(self) -> None:
        if os.getpid() != self.pid or self.is_over:
            return
        self.is_exiting = True
        self.thread = threading.get_ident()  # training may have had a thread of its own
        try:  # noqa: SIM105
            self.guarded(self.at_exit)
        except SystemExit:  # the script is ending already
            pass
        self.is_over = True

    def used_generator_digests(self) -> dict[str, int]:
        """Return a digest of each global generator that has been used during this session."""
        digests = state_digests()
        return {name: d for name, d in digests.items() if d != self.initial_digests.get(name)}

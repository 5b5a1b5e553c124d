"""The transport between the two sides: pickled messages over a Unix socket.

The socket is in a private temporary folder, and both ends run the user's own code.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

POLL_SECONDS = 0.01
LONG_WAIT_SECONDS = 1.0
PICKLE_PROTOCOL = 4  # the sides may run on different versions of Python
HEADER_BYTES = 8
LONGEST_SOCKET_PATH = 100


class OtherSideEnded(Exception):
    pass


class Channel:
    """One end of a connection.

    `on_wait` is called with True once a read or a write has been blocked for a second, and with
    False when it goes on, so that the supervisor can notice a deadlock.
    """

    def __init__(self, connection: socket.socket, on_wait: Callable[[bool], None]) -> None:
        self.connection, self.on_wait = connection, on_wait
        connection.settimeout(LONG_WAIT_SECONDS)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, PICKLE_PROTOCOL)
        packet = len(data).to_bytes(HEADER_BYTES, "little") + data
        self._transfer(self.connection.send, memoryview(packet))

    def close(self) -> None:
        """Let the other side know, even if a forked worker has inherited the connection."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(HEADER_BYTES), "little")))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._transfer(self.connection.recv_into, memoryview(data))
        return data

    def _transfer(self, move: Callable[[memoryview], int], remaining: memoryview) -> None:
        is_waiting = False
        try:
            while remaining:
                try:
                    count = move(remaining)
                except socket.timeout:  # noqa: UP041 - it is no TimeoutError before Python 3.10
                    if not is_waiting:
                        self.on_wait(is_waiting := True)
                    continue
                except ConnectionError:
                    count = 0
                if not count:
                    raise OtherSideEnded
                remaining = remaining[count:]
        finally:
            if is_waiting:
                self.on_wait(False)


def wait_until(attempt: Callable[[], Any], has_other_side_ended: Callable[[], bool]) -> Any:
    """Call `attempt` until it returns something, and return that."""
    while True:
        has_ended = has_other_side_ended()
        if result := attempt():
            return result
        if has_ended:
            raise OtherSideEnded
        time.sleep(POLL_SECONDS)


def accept(folder: str, name: str, has_other_side_ended: Callable[[], bool]) -> socket.socket:
    """Wait for the head to connect."""
    with socket.socket(socket.AF_UNIX) as listener:
        _call_with_address(listener.bind, folder, name)
        listener.listen()
        listener.setblocking(False)

        def attempt() -> socket.socket | None:
            try:
                return listener.accept()[0]
            except BlockingIOError:
                return None

        return wait_until(attempt, has_other_side_ended)


def connect(folder: str, name: str, has_other_side_ended: Callable[[], bool]) -> socket.socket:
    """Wait for the base to listen."""
    connection = socket.socket(socket.AF_UNIX)

    def attempt() -> bool:
        return _call_with_address(connection.connect_ex, folder, name) == 0

    wait_until(attempt, has_other_side_ended)
    return connection


def _call_with_address(function: Callable[[str], Any], folder: str, name: str) -> Any:
    """Call `bind` or `connect`. A path too long for a socket is reached through a descriptor."""
    if len(os.fsencode(path := os.path.join(folder, name))) <= LONGEST_SOCKET_PATH:
        return function(path)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return function(f"/proc/self/fd/{descriptor}/{name}")
    finally:
        os.close(descriptor)

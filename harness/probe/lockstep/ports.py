"""Gives each side of a pair ports of its own for the meeting of its ranks.

Launchers and scripts often use a fixed port, such as 29500. The sides run at the same time, so one
would fail to listen there, or its ranks would join the other side's group.
"""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any


def use_private_ports(store_class: Any, prefix: str) -> None:
    """Patch torch's `TCPStore`. A side's processes share their choices as links named `prefix`."""
    original_init = store_class.__init__

    def choose(requested: int, actual: int) -> int:
        """Return the port that stands for `requested`. The first process to ask decides."""
        with contextlib.suppress(FileExistsError):
            os.symlink(str(actual), f"{prefix}{requested}")
        return int(os.readlink(f"{prefix}{requested}"))

    def init(store: Any, host_name: str, port: int, *arguments: Any, **options: Any) -> None:
        if port and options.get("master_listen_fd") is None:
            port = choose(port, _free_port())
        original_init(store, host_name, port, *arguments, **options)
        choose(store.port, store.port)  # a launcher may tell its ranks the actual port

    store_class.__init__ = init


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

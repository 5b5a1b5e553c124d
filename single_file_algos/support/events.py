"""A minimal writer of TensorBoard event files.

TensorBoard's own writer starts a thread and computes its checksums in Python, so logging a short
episode would take longer than playing it.
"""

import os
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event


class EventFile:
    def __init__(self, folder: Path) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self.path = folder / name
        self.file = self.path.open("ab")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=float(value))
        self._write(event)

    def flush(self) -> None:
        self.file.flush()

    def close(self) -> None:
        self.file.close()

    def _write(self, event: Event) -> None:
        payload = event.SerializeToString()
        length = struct.pack("<Q", len(payload))
        self.file.write(length + checksum(length) + payload + checksum(payload))


def checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that the TFRecord format uses."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

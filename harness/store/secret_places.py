"""Records where a run's files contain secrets, so that later commands can recognize them.

A secret is often known only to the shell that launched the run, while `push` may run in another.
The record holds positions, never values, and the script's own files stay as it wrote them.
"""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from harness.base import redaction
from harness.base.files import digest, write_atomically

RECORD = ".secret-places"  # hidden, so it is no part of the run's logs and is never pushed


def record_secret_places(folder: Path) -> None:
    """Write down one position of each known secret in each file of a run's folder."""
    if not redaction.known_secrets():
        return
    places = [
        [str(path.relative_to(folder)), *place]
        for path in folder.rglob("*")
        if path.is_file() and not path.is_symlink()
        for place in secrets_in(path)
    ]
    if places:
        write_atomically(folder / RECORD, json.dumps(places).encode())


def recall_secrets(folder: Path) -> None:
    """Read a run's secrets back from its files, so that this process will redact them."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        for file_name, name, offset, length, checksum in json.loads((folder / RECORD).read_bytes()):
            with contextlib.suppress(OSError), (folder / file_name).open("rb") as file:
                file.seek(offset)
                if _checksum(data := file.read(length)) != checksum:  # the file was edited
                    continue
                redaction.remember(name, text := os.fsdecode(data))
                with contextlib.suppress(ValueError):  # it may have been escaped for JSON
                    redaction.remember(name, json.loads(f'"{text}"'))


def secrets_in(path: Path) -> Iterator[tuple[str, int, int, str]]:
    """Yield the name, offset, length and checksum of each known secret that a file contains."""
    if not os.access(path, os.R_OK) or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for secret, name in redaction.known_secrets().items():
            for form in map(os.fsencode, redaction.written_forms(secret)):
                if (offset := data.find(form)) >= 0:
                    yield name, offset, len(form), _checksum(form)


def _checksum(data: bytes) -> str:
    return digest(data, length=4)  # too short to confirm a guess of the secret

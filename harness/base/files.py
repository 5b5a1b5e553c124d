"""File operations that are safe when a process is killed, or when two run at once."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import stat
import uuid
from pathlib import Path
from typing import IO

# Linux's ioctl for a copy-on-write clone of a file.
FICLONE = 0x40049409


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see either its old content or all of the new content."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def try_lock(path: Path) -> IO[bytes] | None:
    """Take an exclusive lock on a file without waiting, or return None if it is already locked.

    The returned file holds the lock until it is closed. Forked children share the lock, so it lasts
    until all of them have closed the file or died.
    """
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    """Return whether a live process holds the lock that `try_lock` takes on this file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def digest(*parts: object, length: int = 12) -> str:
    """Return a short hexadecimal hash of the values' `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's content, or "missing" if there is no such file."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "missing"


def safe_name(text: str) -> str:
    """Convert any text to a safe file name. If the text had to change, a hash keeps it unique."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", text).lstrip(".-")[:60]
    return name if name and name == text else f"{name}-{digest(text, length=6)}"


def remove(path: Path) -> None:
    """Delete a file, link or folder, if it exists. Links are not followed."""
    with contextlib.suppress(FileNotFoundError):  # Another process may delete it first.
        if not is_folder(path):
            path.unlink()
            return
        # A script may have left read-only folders, which cannot be emptied.
        for parent, folders, _ in os.walk(path):
            for folder in filter(is_folder, (Path(parent, name) for name in folders)):
                if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(stat.S_IRWXU)
        shutil.rmtree(path)


def is_folder(path: Path) -> bool:
    """Return whether the path is a real folder, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def copy_file(source: str, target: str) -> None:
    """Copy a file with its mode and times, as a copy-on-write clone if the file system allows."""
    with Path(source).open("rb") as original, Path(target).open("xb") as copy:
        try:
            fcntl.ioctl(copy, FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, copy, 2**20)
    shutil.copystat(source, target)

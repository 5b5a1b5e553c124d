"""File operations that stay right when a process is killed, or two run at once."""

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

FICLONE = 0x40049409


def write_atomically(path: Path, data: bytes) -> None:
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
    """The open file holds the lock, for forked children too, until all have closed it or died."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def digest(*parts: object, length: int = 12) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "missing"


def safe_name(text: str) -> str:
    """A file name for any text. Where characters had to go, a hash keeps it unique."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", text).lstrip(".-")[:60]
    return name if name and name == text else f"{name}-{digest(text, length=6)}"


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process was quicker
        if not is_folder(path):
            path.unlink()
            return
        for parent, folders, _ in os.walk(path):  # a script may have left a read-only folder
            for folder in filter(is_folder, (Path(parent, name) for name in folders)):
                if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                    folder.chmod(stat.S_IRWXU)
        shutil.rmtree(path)


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def copy_file(source: str, target: str) -> None:
    """With its mode and times. Where the file system can clone, the copy takes no room."""
    with Path(source).open("rb") as original, Path(target).open("xb") as copy:
        try:
            fcntl.ioctl(copy, FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, copy, 2**20)
    shutil.copystat(source, target)

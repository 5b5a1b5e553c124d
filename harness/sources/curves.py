"""A run's curves: how each was read, why others could not be, and a cache for the slow ones."""

import contextlib
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.files import digest, write_atomically
from harness.base.runs import Curve
from harness.sources.formats.log import Question
from harness.sources.resumes import Restart

VERSION = 4  # raise it when a reader's results change


class UnreadableRun(UserError):
    """Fails one run, where any other error in reading stops the comparison."""


class Origin(NamedTuple):
    path: str
    step_key: str
    restart: Restart | None = None
    counters: Mapping[str, float] = {}  # as in `Points`
    is_step_named: bool = False  # by the user
    ends_empty: bool = False


class Curves(dict[str, Curve]):
    def __init__(self, curves: Mapping[str, Curve] | None = None) -> None:
        super().__init__(curves or {})
        self.origins: dict[str, Origin] = {}
        self.problems: dict[str, UserError] = {}  # keys that were logged, and cannot be scored
        self.unread: list[str] = []  # why, for each file that may have held more keys

    @classmethod
    def of(cls, found: Mapping[str, Curve]) -> "Curves":
        return found if isinstance(found, Curves) else cls(found)

    @property
    def logged(self) -> list[str]:
        return [*self, *self.problems]

    def only(self, keys: Iterable[str]) -> "Curves":
        found = Curves({key: self[key] for key in keys if key in self})
        found.origins = {key: self.origins[key] for key in found if key in self.origins}
        found.unread = self.unread
        return found

    def take(self, other: "Curves", key: str, name: str) -> None:
        """Adds the other's `key` as `name`."""
        if key in other:
            self[name], self.origins[name] = other[key], other.origins[key]
        else:
            self.problems[name] = other.problems[key]


def cached(folder: Path | None, key: object, read: Callable[[], Mapping[str, Curve]]) -> Curves:
    """`key` must change whenever the data does."""
    if folder is None:
        return Curves.of(read())
    path = folder / "curves" / f"{digest(VERSION, key, length=32)}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _load(path)
    curves = Curves.of(read())
    with contextlib.suppress(OSError):  # a read-only store still compares
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _encode(curves))
    return curves


def _encode(curves: Curves) -> bytes:
    about = {
        "lengths": {key: len(curve.steps) for key, curve in curves.items()},
        "origins": curves.origins,
        "problems": {k: (str(e), isinstance(e, Question)) for k, e in curves.problems.items()},
        "unread": curves.unread,
    }
    points = np.hstack([np.empty((2, 0)), *curves.values()])
    data = io.BytesIO()
    np.savez(data, points=points, about=np.array(json.dumps(about).encode()))
    return data.getvalue()


def _load(path: Path) -> Curves:
    with path.open("rb") as file, np.load(file) as saved:
        about, points = json.loads(saved["about"].item()), saved["points"]
    curves, start = Curves(), 0
    for key, length in about["lengths"].items():
        # A copy, or one scored curve would keep all the others in memory.
        curves[key] = Curve(*points[:, start : start + length].copy())
        start += length
    for key, (file, step_key, restart, *rest) in about["origins"].items():
        curves.origins[key] = Origin(file, step_key, restart and Restart(*restart), *rest)
    for key, (message, is_question) in about["problems"].items():
        curves.problems[key] = Question(message) if is_question else UserError(message)
    curves.unread = about["unread"]
    return curves

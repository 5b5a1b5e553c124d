"""One run's log files, in any formats, as its series."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.base import UserError, fold
from harness.sources.cache import cached
from harness.sources.curves import Curves
from harness.sources.formats.known import FORMATS, Format, LogFile, classify, format_by_name
from harness.sources.options import ReadOptions
from harness.sources.streams import as_curves

SPEED_KEYS = ("charts/SPS", "time/fps", "fps")  # read along with the scored keys, if they are there
SKIPPED_FOLDERS = {".ipynb_checkpoints", ".git", ".curvediff", ".batch", "site-packages"}
MAX_FILES = 100_000
CACHE_FROM_BYTES = 200_000  # of a run's files
KEEP_UP_TO_POINTS = 2**17  # in memory, for each run


def find_logs(folder: Path, follow_links: bool = False, printed: bool = False) -> list[LogFile]:
    paths: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=follow_links):
        if (real := os.path.realpath(parent)) in seen:  # such as a `latest` link
            folders.clear()
            continue
        seen.add(real)
        wanted = set(folders) - SKIPPED_FOLDERS
        if any(name.endswith(".wandb") for name in names):
            wanted = set()  # below it are second copies of the run's other logs
        folders[:] = sorted(wanted, key=lambda name: (Path(parent, name).is_symlink(), name))
        paths += [
            Path(parent, n) for n in sorted(names) if format_by_name(f"{parent}/{n}", printed)
        ]
        if len(paths) > MAX_FILES:
            raise UserError(
                f"{folder} has over {MAX_FILES:,} log files. Name a folder further down."
            )
    return list(filter(None, (classify(path, printed) for path in paths)))


class RunLogs:
    """A `Series`. Each format is parsed for all its keys at once, when one is first wanted."""

    def __init__(self, files: Iterable[LogFile], options: ReadOptions) -> None:
        self.options = options
        self.files: dict[Format, list[LogFile]] = defaultdict(list)
        for file in sorted(files, key=lambda file: FORMATS.index(file.format)):
            self.files[file.format].append(file)
        self.kept: dict[Format, Curves] = {}

    def __call__(self, keys: Collection[str] | None) -> Curves:
        return self._all() if keys is None else pick(keys, map(self._parsed, self.files))

    def _all(self) -> Curves:
        """Whatever can be read. What cannot is noted, and raises nothing."""
        curves = Curves()
        for kind in self.files:
            try:
                found = self._parsed(kind)
            except UserError as error:
                curves.unread.append(str(error))
                continue
            for key in found.logged:
                if key not in curves and key not in curves.problems:
                    curves.take(found, key, key)
            curves.unread += found.unread
        return curves

    def _parsed(self, kind: Format) -> Curves:
        if kind in self.kept:
            return self.kept[kind]
        files = self.files[kind]
        try:
            stats = [(file.path, file.path.stat()) for file in files]
            identity = [(str(p), str(p.resolve()), s.st_size, s.st_mtime_ns) for p, s in stats]
            is_large = sum(stat.st_size for _, stat in stats) > CACHE_FROM_BYTES
            cache = self.options.cache if is_large and not any(f.part for f in files) else None
            key = identity, replace(self.options, cache=None, command=None)
            curves = cached(cache, key, partial(_parse, kind, files, self.options))
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if sum(len(curve.steps) for curve in curves.values()) <= KEEP_UP_TO_POINTS:
            self.kept[kind] = curves
        return curves


def _parse(kind: Format, files: list[LogFile], options: ReadOptions) -> Curves:
    logs, unread = [file.part() for file in files if file.part], []
    paths = [file.path for file in files if not file.part]
    if kind.is_certain and paths:
        logs += kind.module.read(paths, options)
    else:
        for path in paths:
            try:
                logs += kind.module.read([path], options)
            except UserError as error:
                unread.append(str(error))
    curves = as_curves(logs, options)
    curves.unread = unread
    return curves


def pick(keys: Collection[str], sources: Iterable[Curves]) -> Curves:
    """Each key from the first source that has it. Raises if that one cannot be scored."""
    curves, needed = Curves(), set(keys) - set(SPEED_KEYS) or set(keys)
    for found in sources:
        curves.unread += found.unread
        for key in keys:
            if key not in curves and (logged := _spelling(key, found.logged)):
                if logged in found:
                    curves.take(found, logged, key)
                elif key in needed:
                    raise found.problems[logged]
        if needed <= curves.keys():
            break
    return curves


def _spelling(key: str, logged: list[str]) -> str | None:
    if key in logged:
        return key
    alike = [name for name in logged if fold(name) == fold(key)]
    return alike[0] if len(alike) == 1 else None


def read_logs(
    paths: list[Path], keys: Collection[str] | None, step_key: str | None = None
) -> Curves:
    """These keys of one run, or all."""
    files = filter(None, (classify(path, is_named=True) for path in paths))
    curves = RunLogs(files, ReadOptions(step_key))(keys)
    if curves.unread and not curves:
        raise UserError(curves.unread[0])
    return curves

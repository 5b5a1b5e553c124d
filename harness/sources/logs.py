"""One run's log files, in any formats, as its curves; and a cache for the slow ones."""

import contextlib
import io
import itertools
import json
import os
import re
import shlex
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.files import digest, write_atomically
from harness.base.metrics import fold
from harness.base.runs import Curve
from harness.base.text import listing
from harness.sources.formats import known
from harness.sources.formats.known import Format, Log, LogFile, Points, Question, classify
from harness.sources.options import ReadOptions
from harness.sources.paths import marks
from harness.sources.resumes import Restart, concatenated, differ_in_level, in_order, join

SPEED_KEYS = ("charts/SPS", "time/fps", "fps")  # read along with the scored keys, if they are there
SKIPPED_FOLDERS = {".ipynb_checkpoints", ".git", ".curvediff", ".batch", ".trash", "site-packages"}
MAX_FILES = 100_000
CACHE_FROM_BYTES = 200_000  # of a run's files
CACHE_VERSION = 5  # raise it when a reader's results change
KEEP_UP_TO_POINTS = 2**17  # in memory, for each run
RESUMED = re.compile(r"resumed?|continued|part|attempt", re.I)
USUAL_NAME = re.compile(r"(metrics|progress)?\.\w+$|(?<![^/])(metrics|progress)[-_.]", re.I)


class UnreadableRun(UserError):
    """Fails one run, where any other error in reading stops the comparison."""


class Origin(NamedTuple):
    path: str
    step_key: str  # this and the next two are as in `Points`
    counters: Mapping[str, float] = {}
    ends_empty: bool = False
    restart: Restart | None = None
    is_step_named: bool = False  # by the user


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
    path = folder / "curves" / f"{digest(CACHE_VERSION, key, length=32)}.npz"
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
    for key, (*first, restart, is_named) in about["origins"].items():
        curves.origins[key] = Origin._make([*first, restart and Restart(*restart), is_named])
    for key, (message, is_question) in about["problems"].items():
        curves.problems[key] = Question(message) if is_question else UserError(message)
    curves.unread = about["unread"]
    return curves


def find_logs(
    folder: Path, follow_links: bool = False, printed: bool = False, arrays: bool = False
) -> list[LogFile]:
    paths: list[Path] = []
    seen, is_wanted = set(), partial(known.format_by_name, printed=printed)
    for parent, folders, names in os.walk(folder, followlinks=follow_links):
        if (real := os.path.realpath(parent)) in seen:  # such as a `latest` link
            folders.clear()
            continue
        seen.add(real)
        wanted = set(folders) - SKIPPED_FOLDERS
        if any(n.endswith(".wandb") or (n == "meta.yaml" and "metrics" in folders) for n in names):
            wanted = set()  # below it are second copies of the run's other logs
        folders[:] = sorted(wanted, key=lambda name: (Path(parent, name).is_symlink(), name))
        for name in sorted(names):
            kind = is_wanted(f"{parent}/{name}")
            if kind and (arrays or kind is not known.ARRAY):
                paths.append(Path(parent, name))
        if len(paths) > MAX_FILES:
            raise UserError(f"{folder} has over {MAX_FILES:,} log files. Name one further down.")
    files = filter(None, (classify(path, printed) for path in paths))
    return known.without_earlier_checkpoints(list(files))


class RunLogs:
    """A `Series`. Each format is parsed for all its keys at once, when one is first wanted."""

    def __init__(self, files: Iterable[LogFile], options: ReadOptions) -> None:
        self.options = options
        self.files: dict[Format, list[LogFile]] = defaultdict(list)
        for file in sorted(files, key=lambda file: known.FORMATS.index(file.format)):
            self.files[file.format].append(file)
        self.kept: dict[Format, Curves] = {}

    def __call__(self, keys: Collection[str] | None) -> Curves:
        return self._all() if keys is None else pick(keys, map(self._parsed, self.files))

    def by_step(self, step_key: str) -> "RunLogs":
        files = itertools.chain(*self.files.values())
        return RunLogs(files, replace(self.options, shared_step=step_key))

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
            stats = [(file.path, file.path.stat()) for file in files if not file.part]
            identity = [(str(p), str(p.resolve()), s.st_size, s.st_mtime_ns) for p, s in stats]
            is_large = sum(stat.st_size for _, stat in stats) > CACHE_FROM_BYTES
            cache = self.options.cache if is_large and not any(f.part for f in files) else None
            metric = self.options.printed_as if kind is known.PRINTED else None
            key = identity, replace(self.options, cache=None, command=None, printed_as=metric)
            curves = cached(cache, key, partial(_parse, kind, files, self.options))
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if sum(len(curve.steps) for curve in curves.values()) <= KEEP_UP_TO_POINTS:
            self.kept[kind] = curves
        return curves


def _parse(kind: Format, files: list[LogFile], options: ReadOptions) -> Curves:
    logs, unread = [file.part.read(options) for file in files if file.part], []
    paths = [file.path for file in files if not file.part]
    if kind.rank == 0 and paths:  # these are surely logs, so they must be readable
        logs += kind.function()(paths, options)
    else:
        for path in paths:
            try:
                logs += kind.function()([path], options)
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


def read_logs(paths: list[Path], keys: Collection[str] | None) -> Curves:
    """These keys of one run, or all."""
    files = filter(None, (classify(path, is_named=True) for path in paths))
    curves = RunLogs(files, ReadOptions())(keys)
    if curves.unread and not curves:
        raise UserError(curves.unread[0])
    return curves


class Piece(NamedTuple):
    log: Log
    points: Points

    @property
    def place(self) -> Path:
        """An event file's name says nothing, so its folder stands for it."""
        return self.log.path if self.log.started is None else self.log.path.parent

    @property
    def period(self) -> tuple[float, float]:
        """When it was written, if the format knows."""
        times = self.points.times
        return (0, 0) if self.log.started is None or times is None else (times[0], times[-1])


def as_curves(logs: list[Log], options: ReadOptions) -> Curves:
    """The logs are of one run and one format."""
    pieces: dict[str, list[Piece]] = defaultdict(list)
    curves = Curves()
    for log in logs:
        curves.problems = log.problems | curves.problems
        for key, points in log.series.items():
            pieces[key] += [Piece(log, points)] if len(points.steps) else []
    started = min((log.started for log in logs if log.started is not None), default=0)
    for key, found in pieces.items():
        if key in curves.problems or not found:
            continue
        streams = _named(key, _streams(found, options))
        for name, stream in streams.items():
            try:
                curves[name], curves.origins[name] = _curve(name, stream, started, options)
            except UserError as error:
                curves.problems[name] = error
        if key not in streams:
            flags = " or ".join(f"--metric {shlex.quote(name)}" for name in list(streams)[:4])
            if _are_attempts(*(stream[0] for stream in streams.values())):
                flags += ". If they are attempts at one run, add --restarts continue or replace."
            curves.problems[key] = Question(
                f"{key!r} is in {listing(stream[0].place for stream in streams.values())}, and "
                "neither resumes the other, so they are not one run's curve. Pick one with a path "
                f"pattern, or with {flags}"
            )
    return curves


def _streams(pieces: list[Piece], options: ReadOptions) -> list[list[Piece]]:
    if len(pieces) == 1:
        return [pieces]
    # `add_hparams` logs each metric once more, at step 0, in a file of its own.
    last = max((p.points.steps.max() for p in pieces if len(p.points.steps) > 1), default=-np.inf)
    pieces = [
        piece
        for piece in pieces
        if len(piece.points.steps) > 1 or piece.points.steps[0] > last or piece.log.started is None
    ]
    streams: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: _order(piece, options)):
        stream = next((s for s in streams if _goes_on(s[-1], piece, options)), None)
        if stream is None:
            streams.append([piece])
        else:
            stream.append(piece)
    return streams


def _order(piece: Piece, options: ReadOptions) -> tuple[float, float, str]:
    name = re.sub(r"\d+", lambda number: number[0].zfill(20), str(piece.place.with_suffix("")))
    by_name = options.restarts and piece.log.started is None
    return piece.period[0], 0 if by_name else piece.points.steps[0], name


def _goes_on(earlier: Piece, later: Piece, options: ReadOptions) -> bool:
    old, new = earlier.points.steps, later.points.steps
    goes_further = new[0] > old[0] and new[-1] > old[-1]
    are_attempts = _are_attempts(earlier, later)
    if later.log.started is None:
        return are_attempts and (goes_further or bool(options.restarts))
    if earlier.place == later.place:
        return True
    is_subfolder = earlier.place in later.place.parents and not RESUMED.search(later.place.name)
    is_later = later.period[0] >= earlier.period[1]
    return is_later and (goes_further or (are_attempts and not is_subfolder))


def _are_attempts(*pieces: Piece) -> bool:
    """Whether their names differ by no more than PPO_1 and PPO_2, or run and run_resumed."""
    names = [str(piece.place) for piece in pieces]
    stems = {(re.sub(r"[\W\d_]", "", RESUMED.sub("", name)), marks(name)) for name in names}
    return len(stems) == 1


def _named(key: str, streams: list[list[Piece]]) -> dict[str, list[Piece]]:
    """The key is that of the run's own folder or file. In eval/ or eval.csv it is `eval/KEY`."""
    if len(streams) == 1:
        return {key: streams[0]}
    firsts = [stream[0] for stream in streams]
    root = os.path.commonpath([first.log.path.parent for first in firsts])
    names = [str(first.place.relative_to(root)) for first in firsts]
    if firsts[0].log.started is None and not _are_attempts(*firsts):
        names = [USUAL_NAME.sub("", name) for name in names]
    names = [name.strip("./_-") for name in names]
    # The names must be the same for every seed, so seed1_eval.csv is `eval`.
    while all("_" in name for name in names) and len({name.split("_")[0] for name in names}) == 1:
        names = [name.partition("_")[2] for name in names]
    if len(set(names)) < len(names):
        names = [str(first.log.path.relative_to(root)) for first in firsts]
    return {f"{name}/{key}" if name else key: s for name, s in zip(names, streams, strict=True)}


def _curve(
    key: str, stream: list[Piece], started: float, options: ReadOptions
) -> tuple[Curve, Origin]:
    parts, path = [stream[0].points], stream[0].log.path
    for earlier, piece in itertools.pairwise(stream):
        if piece.period[0] < earlier.period[1]:  # several writers at once
            if differ_in_level(parts[-1].values, piece.points.values):
                raise Question(
                    f"{earlier.log.path} and {piece.log.path.name} were written at once, and hold "
                    f"{key!r} at different levels, so they are not one run. Give each a folder."
                )
            parts[-1] = in_order(concatenated([parts[-1], piece.points]))
        else:
            parts.append(piece.points)
    points, restart = join(parts, options.restarts, stream[0].log.started is not None)
    axis = points.step_key, points.counters, points.ends_empty
    origin = Origin(str(path), *axis, restart, bool(options.step_key))
    if not options.wall_time:
        return Curve(points.steps, points.values), origin
    if points.times is None:
        raise Question(f"{path} does not say when {key!r} was logged. Use --x steps.")
    by_time = in_order(points._replace(steps=points.times - started))
    return Curve(by_time.steps, by_time.values), origin

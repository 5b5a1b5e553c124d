"""Finds one run's log files, turns them into curves, and caches the curves of large logs."""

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
from harness.sources.formats import common
from harness.sources.formats.common import (
    AmbiguityError,
    LogFile,
    LogFormat,
    ParsedLog,
    Points,
    classify,
)
from harness.sources.options import ReadOptions
from harness.sources.paths import experiment_markers
from harness.sources.resumes import (
    Restart,
    concatenate_points,
    join_attempts,
    means_differ,
    sorted_by_step,
)

SPEED_KEYS = ("charts/SPS", "time/fps", "fps")  # Read along with the scored keys, if present.
SKIPPED_FOLDERS = {".ipynb_checkpoints", ".git", ".curvediff", ".batch", ".trash", "site-packages"}
MAX_FILES = 100_000
CACHE_FROM_BYTES = 200_000  # A run's files of one format are cached if they are larger than this.
CACHE_VERSION = 5  # Increase this whenever a reader's results change.
MAX_POINTS_IN_MEMORY = 2**17  # Larger sets of curves are read again, instead of being kept.
RESUME_WORD = re.compile(r"resumed?|continued|part|attempt", re.I)
MAIN_LOG_NAME = re.compile(r"(metrics|progress)?\.\w+$|(?<![^/])(metrics|progress)[-_.]", re.I)


class UnreadableRun(UserError):
    """An error that marks one run as failed. Any other reading error stops the comparison."""


class CurveOrigin(NamedTuple):
    """The file that a curve was read from, and how its steps were determined."""

    path: str
    step_key: str  # This field and the next two are copied from `Points`.
    counters: Mapping[str, float] = {}
    ends_empty: bool = False
    restart: Restart | None = None
    is_step_named: bool = False  # The user named the step column.


class Curves(dict[str, Curve]):
    """A run's curves by key, with their origins and the errors met while reading them."""

    def __init__(self, curves: Mapping[str, Curve] | None = None) -> None:
        super().__init__(curves or {})
        self.origins: dict[str, CurveOrigin] = {}
        self.problems: dict[str, UserError] = {}  # Keys that were logged but cannot be scored.
        self.unread: list[str] = []  # An error message for each file that could not be read.

    @classmethod
    def of(cls, curves: Mapping[str, Curve]) -> "Curves":
        """Return the mapping as `Curves`, without copying it if it already is one."""
        return curves if isinstance(curves, Curves) else cls(curves)

    @property
    def logged(self) -> list[str]:
        """Every key in the logs, including those that cannot be scored."""
        return [*self, *self.problems]

    def only(self, keys: Iterable[str]) -> "Curves":
        """Return the curves of those keys that are present, with their origins."""
        subset = Curves({key: self[key] for key in keys if key in self})
        subset.origins = {key: self.origins[key] for key in subset if key in self.origins}
        subset.unread = self.unread
        return subset

    def copy_from(self, source: "Curves", source_key: str, new_key: str) -> None:
        """Add one of the source's curves, or the problem with it, under a new key."""
        if source_key in source:
            self[new_key], self.origins[new_key] = source[source_key], source.origins[source_key]
        else:
            self.problems[new_key] = source.problems[source_key]


# The cache on disk


def cached(folder: Path | None, key: object, read: Callable[[], Mapping[str, Curve]]) -> Curves:
    """Return the curves cached under `key`, or else call `read` and cache its result.

    The key must change whenever the data does. With no folder, nothing is cached.
    """
    if folder is None:
        return Curves.of(read())
    path = folder / "curves" / f"{digest(CACHE_VERSION, key, length=32)}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _load_cache_entry(path)
    curves = Curves.of(read())
    with contextlib.suppress(OSError):  # A comparison must still work with a read-only store.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _encode_cache_entry(curves))
    return curves


def _encode_cache_entry(curves: Curves) -> bytes:
    """Return the curves as an .npz file: one array of all points, and JSON that describes it."""
    metadata = {
        "lengths": {key: len(curve.steps) for key, curve in curves.items()},
        "origins": curves.origins,
        "problems": {
            key: (str(error), isinstance(error, AmbiguityError))
            for key, error in curves.problems.items()
        },
        "unread": curves.unread,
    }
    points = np.hstack([np.empty((2, 0)), *curves.values()])
    data = io.BytesIO()
    np.savez(data, points=points, about=np.array(json.dumps(metadata).encode()))
    return data.getvalue()


def _load_cache_entry(path: Path) -> Curves:
    """Return the curves in a file that `_encode_cache_entry` wrote."""
    with path.open("rb") as file, np.load(file) as saved:
        metadata, points = json.loads(saved["about"].item()), saved["points"]
    curves, start = Curves(), 0
    for key, length in metadata["lengths"].items():
        # Without a copy, one scored curve would keep all the others in memory.
        curves[key] = Curve(*points[:, start : start + length].copy())
        start += length
    for key, fields in metadata["origins"].items():
        origin = CurveOrigin._make(fields)
        curves.origins[key] = origin._replace(restart=origin.restart and Restart(*origin.restart))
    for key, (message, is_ambiguity) in metadata["problems"].items():
        curves.problems[key] = AmbiguityError(message) if is_ambiguity else UserError(message)
    curves.unread = metadata["unread"]
    return curves


# Finding and reading a run's files


def find_logs(
    folder: Path, follow_links: bool = False, printed: bool = False, arrays: bool = False
) -> list[LogFile]:
    """Return the log files below a folder.

    With `printed`, return only text output, to be read with a log pattern. NumPy's .npy files are
    included only with `arrays`, because in a run's folder they are usually data.
    """
    paths: list[Path] = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=follow_links):
        if (real_path := os.path.realpath(parent)) in visited:  # As through a `latest` link.
            subfolders.clear()
            continue
        visited.add(real_path)
        # The subfolders of a W&B or MLflow run hold copies of the run's other logs.
        is_wandb_run = any(name.endswith(".wandb") for name in names)
        is_mlflow_run = "meta.yaml" in names and "metrics" in subfolders
        to_visit = set() if is_wandb_run or is_mlflow_run else set(subfolders) - SKIPPED_FOLDERS
        subfolders[:] = sorted(to_visit, key=lambda name: (Path(parent, name).is_symlink(), name))
        for name in sorted(names):
            log_format = common.format_by_name(f"{parent}/{name}", printed)
            if log_format and (arrays or log_format is not common.ARRAY):
                paths.append(Path(parent, name))
        if len(paths) > MAX_FILES:
            raise UserError(f"{folder} has over {MAX_FILES:,} log files. Name a subfolder instead.")
    files = filter(None, (classify(path, printed) for path in paths))
    return common.without_earlier_checkpoints(list(files))


class RunLogs:
    """One run's log files, as a `Series`: call it with keys, or with None, to get their curves.

    The files of a format are parsed for all their keys at once, when they are first needed.
    """

    def __init__(self, files: Iterable[LogFile], options: ReadOptions) -> None:
        self.options = options
        self.files: dict[LogFormat, list[LogFile]] = defaultdict(list)
        for file in sorted(files, key=lambda file: common.FORMATS.index(file.format)):
            self.files[file.format].append(file)
        self.in_memory: dict[LogFormat, Curves] = {}

    def __call__(self, keys: Collection[str] | None) -> Curves:
        if keys is None:
            return self._read_all()
        return _select_keys(keys, map(self._read_format, self.files))

    def by_step(self, step_key: str) -> "RunLogs":
        """Return the same logs, to be read with this column as the step where they have it."""
        files = itertools.chain(*self.files.values())
        return RunLogs(files, replace(self.options, shared_step=step_key))

    def _read_all(self) -> Curves:
        """Return every curve that can be read. Errors are recorded in the result, not raised."""
        curves = Curves()
        for log_format in self.files:
            try:
                format_curves = self._read_format(log_format)
            except UserError as error:
                curves.unread.append(str(error))
                continue
            for key in format_curves.logged:
                if key not in curves and key not in curves.problems:
                    curves.copy_from(format_curves, key, key)
            curves.unread += format_curves.unread
        return curves

    def _read_format(self, log_format: LogFormat) -> Curves:
        """Return the curves in the files of one format, from memory or the cache if possible."""
        if log_format in self.in_memory:
            return self.in_memory[log_format]
        files = self.files[log_format]
        try:
            stats = [(file.path, file.path.stat()) for file in files if not file.part]
            file_versions = [
                (str(path), str(path.resolve()), stat.st_size, stat.st_mtime_ns)
                for path, stat in stats
            ]
            is_large = sum(stat.st_size for _, stat in stats) > CACHE_FROM_BYTES
            is_cached = is_large and not any(file.part for file in files)
            # Options that cannot affect these curves are left out of the cache key.
            printed_as = self.options.printed_as if log_format is common.PRINTED else None
            key_options = replace(self.options, cache=None, command=None, printed_as=printed_as)
            curves = cached(
                self.options.cache if is_cached else None,
                (file_versions, key_options),
                partial(_parse_files, log_format, files, self.options),
            )
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if sum(len(curve.steps) for curve in curves.values()) <= MAX_POINTS_IN_MEMORY:
            self.in_memory[log_format] = curves
        return curves


def read_logs(paths: list[Path], keys: Collection[str] | None) -> Curves:
    """Return the curves of these keys, or of all keys, from files that belong to one run."""
    files = filter(None, (classify(path, named_by_user=True) for path in paths))
    curves = RunLogs(files, ReadOptions())(keys)
    if curves.unread and not curves:
        raise UserError(curves.unread[0])
    return curves


def _parse_files(log_format: LogFormat, files: list[LogFile], options: ReadOptions) -> Curves:
    """Parse one run's files of one format into curves."""
    logs = [file.part.read(options) for file in files if file.part]
    paths = [file.path for file in files if not file.part]
    errors = []
    if log_format.rank == 0 and paths:  # These are certainly logs, so an error in one is raised.
        logs += log_format.function()(paths, options)
    else:
        for path in paths:
            try:
                logs += log_format.function()([path], options)
            except UserError as error:
                errors.append(str(error))
    curves = merge_logs(logs, options)
    curves.unread = errors
    return curves


def _select_keys(keys: Collection[str], sources: Iterable[Curves]) -> Curves:
    """Return each key's curve from the first source that logged it, and raise if it is unusable.

    Sources are consumed only until all keys are found, not counting the optional speed keys.
    """
    curves = Curves()
    required = set(keys) - set(SPEED_KEYS) or set(keys)
    for source in sources:
        curves.unread += source.unread
        for key in keys:
            if key not in curves and (logged_key := _logged_spelling(key, source.logged)):
                if logged_key in source:
                    curves.copy_from(source, logged_key, key)
                elif key in required:
                    raise source.problems[logged_key]
        if required <= curves.keys():
            break
    return curves


def _logged_spelling(key: str, logged: list[str]) -> str | None:
    """Return the logged key that equals `key`, or the only one that does apart from spelling."""
    if key in logged:
        return key
    similar = [name for name in logged if fold(name) == fold(key)]
    return similar[0] if len(similar) == 1 else None


# Merging a key that is in several files


class Segment(NamedTuple):
    """The points of one key in one file."""

    log: ParsedLog
    points: Points

    @property
    def location(self) -> Path:
        """The file's path or, for an event file, whose name is meaningless, its folder."""
        return self.log.path if self.log.started is None else self.log.path.parent

    @property
    def time_span(self) -> tuple[float, float]:
        """The Unix times of the first and last points, or zeros if the format has none."""
        times = self.points.times
        return (0, 0) if self.log.started is None or times is None else (times[0], times[-1])


Stream = list[Segment]  # Segments that continue one another, and so form one curve.


def merge_logs(logs: list[ParsedLog], options: ReadOptions) -> Curves:
    """Merge one run's parsed files of one format into curves.

    Files that continue one another give one curve. If unrelated files have the same key, each
    gets a key of its own, such as `eval/KEY`.
    """
    segments_by_key: dict[str, list[Segment]] = defaultdict(list)
    curves = Curves()
    for log in logs:
        curves.problems = log.problems | curves.problems
        for key, points in log.series.items():
            segments_by_key[key] += [Segment(log, points)] if len(points.steps) else []
    started = min((log.started for log in logs if log.started is not None), default=0)
    for key, segments in segments_by_key.items():
        if key in curves.problems or not segments:
            continue
        streams = _name_streams(key, _group_into_streams(segments, options))
        for name, stream in streams.items():
            try:
                curves[name], curves.origins[name] = _build_curve(name, stream, started, options)
            except UserError as error:
                curves.problems[name] = error
        if key not in streams:
            curves.problems[key] = _several_streams_error(key, streams)
    return curves


def _several_streams_error(key: str, streams: Mapping[str, Stream]) -> AmbiguityError:
    """Return the error for a key that is in several unrelated files, none of them the main log."""
    first_segments = [stream[0] for stream in streams.values()]
    advice = " or ".join(f"--metric {shlex.quote(name)}" for name in list(streams)[:4])
    if _are_named_like_attempts(*first_segments):
        advice += ". If they are attempts at one run, add --restarts continue or replace."
    return AmbiguityError(
        f"{key!r} is logged in {listing(segment.location for segment in first_segments)}. These "
        "do not continue one another, so they are not one run's curve. Pick one with a path "
        f"pattern, or with {advice}"
    )


def _group_into_streams(segments: list[Segment], options: ReadOptions) -> list[Stream]:
    """Group the segments of one key into streams, each in the order in which it was written."""
    if len(segments) == 1:
        return [segments]
    # TensorBoard's `add_hparams` logs each metric once more, at step 0, in a file of its own.
    # A lone point in an event file is therefore dropped, unless it extends the curve.
    all_steps = [segment.points.steps for segment in segments]
    last_step = max((steps.max() for steps in all_steps if len(steps) > 1), default=-np.inf)
    segments = [
        segment
        for segment, steps in zip(segments, all_steps, strict=True)
        if len(steps) > 1 or steps[0] > last_step or segment.log.started is None
    ]
    streams: list[Stream] = []
    for segment in sorted(segments, key=lambda segment: _writing_order(segment, options)):
        continued = (stream for stream in streams if _continues(stream[-1], segment, options))
        if stream := next(continued, None):
            stream.append(segment)
        else:
            streams.append([segment])
    return streams


def _writing_order(segment: Segment, options: ReadOptions) -> tuple[float, float, str]:
    """Return a sort key for segments: by time, then by first step, then by name."""
    name = str(segment.location.with_suffix(""))
    natural_name = re.sub(r"\d+", lambda number: number[0].zfill(20), name)
    # Restarted attempts all begin near step 0, so without times only their names give the order.
    ignores_steps = options.restarts and segment.log.started is None
    return segment.time_span[0], 0 if ignores_steps else segment.points.steps[0], natural_name


def _continues(earlier: Segment, later: Segment, options: ReadOptions) -> bool:
    """Return whether the later segment belongs to the same curve as the earlier one."""
    earlier_steps, later_steps = earlier.points.steps, later.points.steps
    goes_further = later_steps[0] > earlier_steps[0] and later_steps[-1] > earlier_steps[-1]
    are_attempts = _are_named_like_attempts(earlier, later)
    if later.log.started is None:
        return are_attempts and (goes_further or bool(options.restarts))
    if earlier.location == later.location:
        return True
    is_below = earlier.location in later.location.parents
    is_unrelated_subfolder = is_below and not RESUME_WORD.search(later.location.name)
    starts_afterwards = later.time_span[0] >= earlier.time_span[1]
    return starts_afterwards and (goes_further or (are_attempts and not is_unrelated_subfolder))


def _are_named_like_attempts(*segments: Segment) -> bool:
    """Return whether the names differ only as PPO_1 and PPO_2, or run and run_resumed, do."""
    signatures = set()
    for segment in segments:
        name = str(segment.location)
        letters = re.sub(r"[\W\d_]", "", RESUME_WORD.sub("", name))
        signatures.add((letters, experiment_markers(name)))
    return len(signatures) == 1


def _name_streams(key: str, streams: list[Stream]) -> dict[str, Stream]:
    """Give each stream of a key its own name.

    The run's main log keeps the plain key. The stream in `eval/` or `eval.csv` is `eval/KEY`.
    """
    if len(streams) == 1:
        return {key: streams[0]}
    firsts = [stream[0] for stream in streams]
    root = os.path.commonpath([first.log.path.parent for first in firsts])
    prefixes = [str(first.location.relative_to(root)) for first in firsts]
    if firsts[0].log.started is None and not _are_named_like_attempts(*firsts):
        prefixes = [MAIN_LOG_NAME.sub("", prefix) for prefix in prefixes]
    prefixes = [prefix.strip("./_-") for prefix in prefixes]
    # Keys must be the same for every seed, so shared leading words go: seed1_eval becomes eval.
    while all("_" in p for p in prefixes) and len({p.split("_")[0] for p in prefixes}) == 1:
        prefixes = [prefix.partition("_")[2] for prefix in prefixes]
    if len(set(prefixes)) < len(prefixes):
        prefixes = [str(first.log.path.relative_to(root)) for first in firsts]
    names = [f"{prefix}/{key}" if prefix else key for prefix in prefixes]
    return dict(zip(names, streams, strict=True))


def _build_curve(
    key: str, stream: Stream, started: float, options: ReadOptions
) -> tuple[Curve, CurveOrigin]:
    """Join a stream into one curve, against steps or against the seconds since `started`."""
    attempts, path = [stream[0].points], stream[0].log.path
    for earlier, later in itertools.pairwise(stream):
        are_concurrent = later.time_span[0] < earlier.time_span[1]
        if not are_concurrent:
            attempts.append(later.points)
        elif means_differ(attempts[-1].values, later.points.values):
            raise AmbiguityError(
                f"{earlier.log.path} and {later.log.path.name} were written at the same time, and "
                f"their values of {key!r} are far apart, so they are not one run. Move each to a "
                "folder of its own."
            )
        else:  # Several workers of one run wrote these files.
            attempts[-1] = sorted_by_step(concatenate_points([attempts[-1], later.points]))
    has_absolute_times = stream[0].log.started is not None
    points, restart = join_attempts(attempts, options.restarts, has_absolute_times)
    origin = CurveOrigin(
        str(path),
        points.step_key,
        points.counters,
        points.ends_empty,
        restart,
        is_step_named=bool(options.step_key),
    )
    if not options.wall_time:
        return Curve(points.steps, points.values), origin
    if points.times is None:
        raise AmbiguityError(f"{path} does not say when {key!r} was logged. Use --x steps.")
    by_time = sorted_by_step(points._replace(steps=points.times - started))
    return Curve(by_time.steps, by_time.values), origin

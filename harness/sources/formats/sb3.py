"""Stable-Baselines3's own files: Monitor's row for each episode, and EvalCallback's arrays."""

import contextlib
import os
import re
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import DEFAULT_METRIC
from harness.base.text import listing
from harness.sources.formats.known import (
    EPISODE_LENGTHS,
    MAX_BYTES,
    MONITOR_KEYS,
    Log,
    Points,
    continued,
)
from harness.sources.formats.table import Table, read_table
from harness.sources.options import ReadOptions

ARRAYS = {
    "eval/mean_reward": "results",
    "eval/mean_ep_length": "ep_lengths",
    "eval/success_rate": "successes",
}
UNREADABLE = (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


def read_monitors(paths: list[Path], options: ReadOptions) -> list[Log]:
    """Files that differ only by a number are one run's envs. Others give keys such as `eval/r`."""
    root = os.path.commonpath([path.parent for path in paths])
    kinds = defaultdict(list)
    for path in paths:
        name = re.sub(r"\d+|(monitor)?\.csv$", "", str(path.relative_to(root)), flags=re.I)
        if len((table := read_table(path, MONITOR_KEYS)).frame):
            kinds[name.strip("./_-")].append(table)
    log = Log(paths[0])
    for kind, tables in kinds.items():
        series = _episodes(tables)
        if kind and len(kinds) > 1:
            log.series |= {f"{kind}/{key}": points for key, points in series.items()}
        else:
            log.series |= {DEFAULT_METRIC: series["r"]} | series
    return [log]


def _episodes(tables: list[Table]) -> dict[str, Points]:
    """In order of time, so that an episode's step is the sum of the lengths up to its own."""
    (returns, has_return), (lengths, has_length) = (_joined(tables, key) for key in "rl")
    starts = [re.search(r"t_start\W+([\d.]+)", table.preamble) for table in tables]
    first = min((float(start[1]) for start in starts if start), default=0)
    times = np.concatenate(
        [
            continued(_joined([table], "t")[0]) + (float(start[1]) - first if start else 0)
            for table, start in zip(tables, starts, strict=True)
        ]
    )
    order = np.flatnonzero(has_length)
    if len(tables) > 1:
        order = order[np.argsort(times[order], kind="stable")]
    steps = lengths[order].cumsum()

    def points(values: np.ndarray, filled: np.ndarray) -> Points:
        kept = filled[order]
        return Points(steps[kept], values[order][kept], times[order][kept], EPISODE_LENGTHS)

    series = {"r": points(returns, has_return), "l": points(lengths, has_length)}
    for key in tables[0].columns[len(MONITOR_KEYS) :]:  # `info_keywords`, such as is_success
        with contextlib.suppress(UserError):
            series[key] = points(*_joined(tables, key))
    return series


def _joined(tables: list[Table], key: str) -> tuple[np.ndarray, np.ndarray]:
    parts = []
    for table in tables:
        if not (column := table.find(key)):
            raise UserError(
                f"{table.origin} lacks a Monitor file's column {key!r}. It has "
                f"{listing(table.columns)}. Rename the file if it is another kind of log."
            )
        parts.append(table.numbers(column, whole=key == "l"))
    values, filled = zip(*parts, strict=True)
    return np.concatenate(values), np.concatenate(filled)


def read_evaluations(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [_evaluations(path) for path in paths]


def _evaluations(path: Path) -> Log:
    log = Log(path)
    try:
        # Unpickling would run whatever code the file holds.
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError("it unpacks to over 2 GiB")
            steps = arrays["timesteps"].astype(float).ravel()
            for key, name in ARRAYS.items():
                try:
                    if name in arrays and len(steps):
                        means = arrays[name].astype(float).reshape(len(steps), -1).mean(1)
                        log.series[key] = Points(steps, means, step_key="timesteps")
                except UNREADABLE as error:
                    log.problems[key] = _unreadable(path, error)
    except UNREADABLE as error:
        raise _unreadable(path, error) from None
    return log


def _unreadable(path: Path, error: Exception) -> UserError:
    cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error) else error
    return UserError(f"{path} cannot be read ({cause}). Save it again as arrays of numbers.")

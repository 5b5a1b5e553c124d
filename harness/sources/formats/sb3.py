"""Readers for Stable-Baselines3's Monitor files and for its EvalCallback's `evaluations.npz`."""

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
from harness.sources.formats.common import (
    EPISODE_LENGTHS,
    MAX_BYTES,
    MONITOR_KEYS,
    ParsedLog,
    Points,
    continuous_clock,
)
from harness.sources.formats.table import LogTable, NumericColumn, read_table
from harness.sources.options import ReadOptions

# The array in evaluations.npz that each metric is the mean of.
EVALUATION_ARRAYS = {
    "eval/mean_reward": "results",
    "eval/mean_ep_length": "ep_lengths",
    "eval/success_rate": "successes",
}
ARCHIVE_ERRORS = (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


def read_monitors(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read one run's Monitor files, which have a row for each episode, as a single log.

    Files whose names differ only by a number are parallel environments, and are merged. Files
    with other names get prefixed keys, such as `eval/r`.
    """
    root = os.path.commonpath([path.parent for path in paths])
    tables_by_prefix = defaultdict(list)
    for path in paths:
        prefix = re.sub(r"\d+|(monitor)?\.csv$", "", str(path.relative_to(root)), flags=re.I)
        table = read_table(path, MONITOR_KEYS)
        if len(table.frame):
            tables_by_prefix[prefix.strip("./_-")].append(table)
    log = ParsedLog(paths[0])
    for prefix, tables in tables_by_prefix.items():
        series = _merge_episodes(tables)
        if prefix and len(tables_by_prefix) > 1:
            log.series |= {f"{prefix}/{key}": points for key, points in series.items()}
        else:
            log.series |= {DEFAULT_METRIC: series["r"]} | series
    return [log]


def _merge_episodes(tables: list[LogTable]) -> dict[str, Points]:
    """Return the series of parallel Monitor files, with their episodes in order of time.

    An episode's step is the total length of all episodes up to and including it.
    """
    returns, lengths = (_concatenate_column(tables, key) for key in ("r", "l"))
    start_times = [re.search(r"t_start\W+([\d.]+)", table.preamble) for table in tables]
    run_start = min((float(start[1]) for start in start_times if start), default=0)
    times_by_table = []
    for table, start in zip(tables, start_times, strict=True):
        delay = float(start[1]) - run_start if start else 0
        times_by_table.append(continuous_clock(_concatenate_column([table], "t").values) + delay)
    times = np.concatenate(times_by_table)
    order = np.flatnonzero(lengths.is_filled)
    if len(tables) > 1:
        order = order[np.argsort(times[order], kind="stable")]
    steps = lengths.values[order].cumsum()

    def to_points(column: NumericColumn) -> Points:
        is_kept = column.is_filled[order]
        rows = order[is_kept]
        return Points(steps[is_kept], column.values[rows], times[rows], EPISODE_LENGTHS)

    series = {"r": to_points(returns), "l": to_points(lengths)}
    for key in tables[0].columns[len(MONITOR_KEYS) :]:  # Monitor's `info_keywords`
        with contextlib.suppress(UserError):
            series[key] = to_points(_concatenate_column(tables, key))
    return series


def _concatenate_column(tables: list[LogTable], key: str) -> NumericColumn:
    """Return one column of all the tables end to end, and raise if a table lacks it."""
    columns = []
    for table in tables:
        if not (name := table.find_column(key)):
            raise UserError(
                f"{table.origin} is named like a Monitor file, but lacks the column {key!r}. It "
                f"has {listing(table.columns)}. Rename the file if it is another kind of log."
            )
        columns.append(table.numbers(name, integers=key == "l"))
    values, is_filled = zip(*columns, strict=True)
    return NumericColumn(np.concatenate(values), np.concatenate(is_filled))


def read_evaluations(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read `evaluations.npz` files, averaging over the episodes of each evaluation."""
    return [_read_evaluation_file(path) for path in paths]


def _read_evaluation_file(path: Path) -> ParsedLog:
    """Read one archive. An unreadable array is an error only if its metric is scored."""
    log = ParsedLog(path)
    try:
        # Unpickling would run whatever code the file holds.
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError("it unpacks to over 2 GiB")
            steps = arrays["timesteps"].astype(float).ravel()
            for key, array_name in EVALUATION_ARRAYS.items():
                try:
                    if array_name in arrays and len(steps):
                        means = arrays[array_name].astype(float).reshape(len(steps), -1).mean(1)
                        log.series[key] = Points(steps, means, step_key="timesteps")
                except ARCHIVE_ERRORS as error:
                    log.problems[key] = _archive_error(path, error)
    except ARCHIVE_ERRORS as error:
        raise _archive_error(path, error) from None
    return log


def _archive_error(path: Path, error: Exception) -> UserError:
    """Return the message for a NumPy error, without NumPy's advice to allow pickles."""
    cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error) else error
    return UserError(f"{path} cannot be read ({cause}). Save it again as arrays of numbers.")

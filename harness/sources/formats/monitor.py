"""Monitor files, of Stable-Baselines3 or Baselines: a row for each episode of one env."""

import contextlib
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import DEFAULT_METRIC
from harness.base.text import listing
from harness.sources.formats.log import EPISODE_LENGTHS, MONITOR_KEYS, Log, Points, continued
from harness.sources.formats.table import Table, read_table
from harness.sources.options import ReadOptions


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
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

"""One run's rows of a table as a log: which column is the step, and a series for each other."""

import contextlib
import functools
import re
import shlex
from collections.abc import Collection
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.base.text import listing
from harness.sources.formats.log import (
    COUNTER_KEYS,
    LIKE_A_RETURN,
    ROWS,
    STEP_KEYS,
    TIME_KEYS,
    Log,
    Points,
    StepQuestion,
    among,
    continued,
)
from harness.sources.formats.mixed import refuse_interleaved_runs, refuse_mixed_runs
from harness.sources.formats.table import Table
from harness.sources.options import ReadOptions, matches
from harness.sources.resumes import is_unordered

UNIX_TIMES_FROM = 1e9
NOT_A_COUNTER = re.compile(r"len|size|fps|sps|loss|seed", re.I)


def chosen_rows(table: Table, options: ReadOptions) -> np.ndarray:
    is_chosen = np.ones(len(table.frame), bool)
    for name, wanted in options.where:
        if column := table.find(name):
            cells = table.frame[column]
            is_chosen &= cells.isin(
                [c for c in cells.unique() if matches(name, c, wanted)]
            ).to_numpy()
    return np.flatnonzero(is_chosen)


def as_log(
    table: Table, options: ReadOptions, rows: np.ndarray | None = None, labels: Collection[str] = ()
) -> Log:
    """`labels` are the columns that say which run a row is of, in a table of results."""
    rows = chosen_rows(table, options) if rows is None else rows
    log, clock = Log(Path(table.origin)), _clock(table, rows) if options.wall_time else None
    keys = [column for column in table.columns if column not in labels]
    axes: dict[bytes, tuple[str, np.ndarray]] = {}  # most columns fill the same rows
    for key in keys:
        try:
            values, filled = (part[rows] for part in table.numbers(key))
            is_score = bool(labels) and fold(key) == "value"
            if not filled.any() and not is_score:
                continue
            if (shape := filled.tobytes()) in axes:
                step_key, steps = axes[shape]
            else:
                step_key = step_column(table, rows[filled | ~filled.any()], key, options.step_key)
                steps = _steps(table, step_key, rows, filled)
                others = [column for column in keys if column != step_key]
                refuse_mixed_runs(table, rows[filled], steps[filled], others, bool(labels), options)
                if options.step_key or among([step_key], STEP_KEYS):  # others depend on the key
                    axes[shape] = step_key, steps
            if key == step_key:
                continue
            kept = filled if filled[-1] else filled | _saved_nans(steps, filled, is_score)
            if labels:
                refuse_interleaved_runs(table, steps[filled], values[filled], keys)
        except UserError as error:
            log.problems[key] = error
        else:
            times = None if clock is None else clock[kept]
            log.series[key] = Points(steps[kept], values[kept], times, step_key)
    return log


def _steps(table: Table, step_key: str, rows: np.ndarray, filled: np.ndarray) -> np.ndarray:
    if step_key == ROWS:
        is_counted = filled if table.is_sparse else np.ones(len(rows))
        return is_counted.cumsum(dtype=float)
    steps = table.numbers(step_key, whole=True)[0][rows]
    if (bad := filled & ~np.isfinite(steps)).any():
        advice = "and every value needs a step. Correct or delete that row, or use --step-key."
        raise table.refuse(step_key, table.frame[step_key].iloc[rows[bad]], advice)
    return steps


def _saved_nans(steps: np.ndarray, filled: np.ndarray, is_score: bool) -> np.ndarray:
    """pandas saves NaN as an empty cell, so a regular column that ends in those has diverged."""
    present = np.flatnonzero(filled)
    if not len(present):
        return np.isfinite(steps)
    trailing = (np.arange(len(steps)) > present[-1]) & (steps > steps[present].max())
    if is_score or not trailing.any():
        return trailing
    if len(present) < 3:
        return np.zeros_like(trailing)
    gaps = np.diff(present)
    is_regular = gaps.max() <= 2 * np.median(gaps)
    step_gap = np.median(np.diff(np.unique(steps[present]), prepend=0))
    is_overdue = steps[trailing].max() - steps[present].max() > 1.5 * step_gap
    return trailing & (is_overdue and trailing.sum() >= (2 if is_regular else 5) * gaps.max())


def _clock(table: Table, rows: np.ndarray) -> np.ndarray | None:
    """Seconds since the run began. A row without a time has that of its neighbours."""
    for column in among(table.columns, TIME_KEYS):
        with contextlib.suppress(UserError):
            times = table.numbers(column)[0][rows]
            known = np.flatnonzero(np.isfinite(times))
            if len(known) and (np.diff(times[known]) < 0).sum() <= len(known) / 5:
                times = times[known]
                times = times - times.min() if times[0] > UNIX_TIMES_FROM else continued(times)
                return np.interp(np.arange(len(rows)), known, times)
    return None


def step_column(table: Table, rows: np.ndarray, key: str, step_key: str | None) -> str:
    """For the values of `key`, which are in these rows."""
    if step_key:
        column = table.find(step_key)
        if not column and step_key != ROWS:
            raise StepQuestion(
                f"{table.origin} has no column {step_key!r} for the step. Name another with "
                f"--step-key: {listing(table.columns, 40)}."
            )
        return column or ROWS

    steps, counters, others = _candidates(tuple(table.columns))
    steps = [column for column in steps if table.numbers(column, whole=True)[1][rows].any()]
    # A `steps` that goes up and down is the length of each episode.
    for column in steps:
        cells = table.numbers(column, whole=True)[0][rows]
        if _counts_up(cells) or len(np.unique(cells)) == len(cells):
            return column
    counters = [column for column in counters if _could_count(table, column, rows)]
    if steps and not counters:
        return steps[0]
    unknown = [
        column
        for column in others
        if column != key and _could_count(table, column, rows)
        if (np.diff(table.numbers(column)[0][rows]) != 1).any()  # or it only numbers the rows
    ]
    if not steps and not unknown:
        return counters[0] if counters else ROWS
    candidates = (*unknown, *counters, *steps)
    raise StepQuestion(
        f"Cannot tell which column of {table.origin} is the step. Add one of: "
        f"{listing(f'--step-key {shlex.quote(name)}' for name in (*candidates[:6], ROWS))}. "
        "In a suite, that is `step_key`.",
        candidates,
    )


@functools.lru_cache(maxsize=16)
def _candidates(columns: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    steps, counters = among(columns, STEP_KEYS), among(columns, COUNTER_KEYS)
    known = {*steps, *counters, *among(columns, TIME_KEYS)}
    others = [
        c for c in columns if not (c in known or LIKE_A_RETURN.search(c) or NOT_A_COUNTER.search(c))
    ]
    return steps, counters, others


def _counts_up(cells: np.ndarray) -> bool:
    changes = np.diff(cells[~np.isnan(cells)])
    return (changes > 0).sum() > (changes < 0).sum() and not is_unordered(cells, may_repeat=True)


def _could_count(table: Table, column: str, rows: np.ndarray) -> bool:
    with contextlib.suppress(UserError):
        cells = table.numbers(column)[0][rows]
        changes = np.diff(cells)
        rises = (changes > 0).sum() > 0.4 * len(changes) and (changes < 0).sum() <= len(cells) // 10
        return bool(rises and (cells == np.round(cells)).all() and cells.min() >= 0)
    return False

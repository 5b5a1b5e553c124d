"""Tables with a column for each metric, or with columns that say which run each row is of."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.base.text import listing
from harness.sources.formats.columns import as_log, chosen_rows
from harness.sources.formats.log import (
    COUNTER_KEYS,
    ENV_KEYS,
    REPEAT_KEYS,
    SEED_KEYS,
    STEP_KEYS,
    Log,
    Part,
    among,
)
from harness.sources.formats.table import Table, read_table
from harness.sources.options import ReadOptions


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [as_log(read_table(path), options) for path in paths]


def split(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    return split_runs(read_table(path), options, is_whole_side)


def split_runs(table: Table, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    """None if no column tells runs apart."""
    env_column, seed_column = _env_column(table, is_whole_side), _seed_column(table, is_whole_side)
    if is_whole_side:
        _require_columns(table, options, seed_column)
    labels = [column for column in (env_column, seed_column) if column]
    if not labels or table.frame.empty:
        return None
    rows = chosen_rows(table, options)
    env_ids, envs = (
        _envs(table, env_column) if env_column else ([None], np.zeros(len(table.frame), int))
    )
    seeds = _seeds(table, seed_column) if seed_column else np.zeros(len(table.frame))
    rows = rows[np.lexsort((seeds[rows], envs[rows]))]
    starts = np.flatnonzero((np.diff(envs[rows]) != 0) | (np.diff(seeds[rows]) != 0)) + 1
    return [
        Part(
            partial(as_log, table, options, ours, labels),
            env_id=env_ids[envs[ours[0]]],
            seed=int(seeds[ours[0]]) if seed_column else None,
        )
        for ours in np.split(rows, starts)
        if len(ours)
    ]


def _env_column(table: Table, is_whole_side: bool) -> str | None:
    for column in filter(None, map(table.find, ENV_KEYS)):
        names = pd.Series(table.frame[column].unique()).dropna().astype(str)
        is_index = names.str.fullmatch(r"[\d.]+").all()  # of a vector env
        if not is_index or (is_whole_side and fold(column) == "envid"):
            return column
    return None


def _seed_column(table: Table, is_whole_side: bool) -> str | None:
    column = table.find(*SEED_KEYS)
    if not column:
        column = table.find(*REPEAT_KEYS)
        is_number = column and table.frame[column].astype(str).str.fullmatch(r"\d+").all()
        column = column if is_number and table.frame[column].duplicated().any() else None
    if column and not is_whole_side and not _labels_runs(table, column):
        return None
    return column


def _labels_runs(table: Table, column: str) -> bool:
    """In one run's log, a seed that changes from row to row is that of each episode."""
    rows, seeds = len(table.frame), table.frame[column].nunique()
    counters = among(table.columns, (*STEP_KEYS, *COUNTER_KEYS))
    steps = max((table.frame[counter].nunique() for counter in counters), default=rows)
    return bool(seeds) and not (rows >= 10 and seeds > rows / 2 and steps > rows / 4)


def _require_columns(table: Table, options: ReadOptions, seed_column: str | None) -> None:
    has_step = options.step_key or among(table.columns, (*STEP_KEYS, *COUNTER_KEYS))
    if missing := [name for name, has in (("seed", seed_column), ("step", has_step)) if not has]:
        advice = "" if has_step else " Name the step with --step-key."
        raise UserError(
            f"{table.origin} needs the columns env_id, seed, step and value, and lacks "
            f"{listing(missing)}. It has: {listing(table.columns, 30) or 'none'}.{advice}"
        )
    if table.frame.empty:
        raise UserError(f"{table.origin} has a header and no rows. Export it again.")


def _envs(table: Table, column: str) -> tuple[list[str | None], np.ndarray]:
    codes, names = pd.factorize(table.frame[column])
    totals = [code for code, name in enumerate(names) if str(name).lower() in ("total", "sum")]
    _refuse_rows(table, column, codes < 0, "and every row needs one.")
    _refuse_rows(table, column, np.isin(codes, totals), "which looks like a spreadsheet's sum.")
    env_ids, merged = np.unique([str(name).strip() for name in names], return_inverse=True)
    return env_ids.tolist(), merged[codes]


def _seeds(table: Table, column: str) -> np.ndarray:
    seeds, _ = table.numbers(column, whole=True)
    _refuse_rows(
        table, column, ~np.isfinite(seeds) | (seeds != np.round(seeds)), "not a whole number."
    )
    return seeds


def _refuse_rows(table: Table, column: str, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        raise table.refuse(
            column, table.frame[column][bad], f"{problem} Correct or delete that row."
        )

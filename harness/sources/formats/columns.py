"""Interprets a table: which run each row belongs to, and which columns are steps or metrics.

Throughout this module, `rows` is an array of row positions in the table's frame.
"""

import contextlib
import functools
import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.base.text import listing
from harness.sources.formats import common
from harness.sources.formats.common import (
    ROWS,
    AmbiguityError,
    AmbiguousStepError,
    FilePart,
    ParsedLog,
    Points,
    counts_iterations,
    matching_columns,
)
from harness.sources.formats.table import LogTable
from harness.sources.options import REPEATS_ARE_SEEDS, ReadOptions, matches_filter, with_filter
from harness.sources.paths import EXPERIMENT_KEYS, gym_id
from harness.sources.resumes import is_unordered, means_differ

MIN_UNIX_TIME = 1e9  # Larger times are Unix times, and smaller ones are elapsed seconds.
NEVER_A_STEP = re.compile(
    rf"{common.LIKE_A_RETURN.pattern}|len|size|fps|sps|loss|seed|rate|num (steps|paths) total", re.I
)
MAY_BE_EPISODE_LENGTH = re.compile(r"(^|/)((time)?steps|frames)$", re.I)
EXPERIMENT_COLUMNS = (*EXPERIMENT_KEYS, "lr", "learning_rate", "gamma")
# Columns that tell apart the episodes, workers or attempts of a single run.
WITHIN_RUN_COLUMN = re.compile(
    r"^(episode|ep|worker|actor|rank|env)([\W_]?(id|idx|index|num|number))?$"
    r"|^(seed|pid|hostname|node_ip|attempt|experiment_id|done)$|len(gth)?$",
    re.I,
)


def table_to_log(
    table: LogTable,
    options: ReadOptions,
    rows: np.ndarray | None = None,
    label_columns: Collection[str] = (),
) -> ParsedLog:
    """Turn one run's rows into a series for each metric column.

    `label_columns` are the env and seed columns of a result table, which are not metrics.
    """
    rows = _filtered_rows(table, options) if rows is None else rows
    log = ParsedLog(Path(table.origin))
    times = _elapsed_times(table, rows) if options.wall_time else None
    keys = [column for column in table.columns if column not in label_columns]
    # Most columns fill the same rows, so the step axis is worked out once for each set of rows.
    axes: dict[bytes, Points] = {}
    for key in keys:
        try:
            values, is_filled = (array[rows] for array in table.numbers(key))
            is_score = bool(label_columns) and fold(key) == "value"
            if not is_filled.any() and not is_score:
                continue
            if not (axis := axes.get(is_filled.tobytes())):
                key_rows = rows[is_filled] if is_filled.any() else rows
                step_key, counters = _choose_step_column(table, key_rows, key, options)
                steps = _step_values(table, step_key, rows, is_filled)
                _refuse_mixed_runs(table, rows[is_filled], step_key, label_columns, options.side)
                axis = Points(steps, values, None, step_key, counters)
                # Falling back to iterations depends on the key, so that choice is not reused.
                if options.step_key or not counts_iterations(step_key):
                    axes[is_filled.tobytes()] = axis
            if key == axis.step_key:
                continue
            is_kept = is_filled
            if not is_filled[-1]:
                is_kept = is_filled | _trailing_nan_rows(axis.steps, is_filled, is_score)
            if label_columns:
                _refuse_unlabelled_runs(table, axis.steps[is_filled], values[is_filled], keys)
        except UserError as error:
            log.problems[key] = error
        else:
            log.series[key] = axis._replace(
                steps=axis.steps[is_kept],
                values=values[is_kept],
                times=None if times is None else times[is_kept],
                ends_empty=not is_filled[is_kept].all(),
            )
    return log


def _filtered_rows(table: LogTable, options: ReadOptions) -> np.ndarray:
    """Return the rows that satisfy those of the side's filters that name a column."""
    is_selected = np.ones(len(table.frame), bool)
    for name, wanted in options.where:
        if column := table.find_column(name):
            cells = table.frame[column]
            matching = [cell for cell in cells.unique() if matches_filter(name, cell, wanted)]
            is_selected &= cells.isin(matching).to_numpy()
    return np.flatnonzero(is_selected)


def _step_values(
    table: LogTable, step_key: str, rows: np.ndarray, is_filled: np.ndarray
) -> np.ndarray:
    """Return the step of each row, and raise if a row has a value but no step."""
    if step_key == ROWS:
        is_counted = is_filled if table.is_sparse else np.ones(len(rows))
        return is_counted.cumsum(dtype=float)
    steps = table.numbers(step_key, integers=True).values[rows]
    if (lacks_step := is_filled & ~np.isfinite(steps)).any():
        problem = "but every value needs a step. Correct or delete that row, or use --step-key."
        raise table.cell_error(step_key, table.frame[step_key].iloc[rows[lacks_step]], problem)
    return steps


def _trailing_nan_rows(steps: np.ndarray, is_filled: np.ndarray, is_score: bool) -> np.ndarray:
    """Return a mask of the empty cells at the end of a column that really stand for NaN.

    pandas saves NaN as an empty cell. A column that was filled regularly, and then stays empty
    for much longer than its usual gap, has therefore diverged.
    """
    filled_rows = np.flatnonzero(is_filled)
    if not len(filled_rows):
        return np.isfinite(steps)
    last_filled_step = steps[filled_rows].max()
    is_trailing = (np.arange(len(steps)) > filled_rows[-1]) & (steps > last_filled_step)
    if is_score or not is_trailing.any():
        return is_trailing
    if len(filled_rows) < 3:
        return np.zeros_like(is_trailing)
    row_gaps = np.diff(filled_rows)
    is_regular = row_gaps.max() <= 2 * np.median(row_gaps)
    usual_step_gap = np.median(np.diff(np.unique(steps[filled_rows]), prepend=0))
    is_overdue = steps[is_trailing].max() - last_filled_step > 1.5 * usual_step_gap
    has_enough_rows = is_trailing.sum() >= (2 if is_regular else 5) * row_gaps.max()
    return is_trailing & (is_overdue and has_enough_rows)


def _elapsed_times(table: LogTable, rows: np.ndarray) -> np.ndarray | None:
    """Return each row's seconds since the run began, interpolating gaps, or None if unrecorded."""
    for column in matching_columns(table.columns, common.TIME_KEYS):
        with contextlib.suppress(UserError):
            cells = table.numbers(column).values[rows]
            timed_rows = np.flatnonzero(np.isfinite(cells))
            times = cells[timed_rows]
            # A column that often decreases holds the duration of each iteration, and is no clock.
            if len(times) and (np.diff(times) < 0).sum() <= len(times) / 5:
                is_unix_time = times[0] > MIN_UNIX_TIME
                elapsed = times - times.min() if is_unix_time else common.continuous_clock(times)
                return np.interp(np.arange(len(rows)), timed_rows, elapsed)
    return None


# Choosing the step column


def _choose_step_column(
    table: LogTable, rows: np.ndarray, key: str, options: ReadOptions
) -> tuple[str, dict[str, float]]:
    """Return the step column for the metric `key`, whose values are in these rows.

    Also returns every column that could be the step, with its maximum. Raises if the choice
    would be a guess.
    """
    step_columns, iteration_columns, other_columns = _columns_by_name(tuple(table.columns))
    if not options.step_key:
        for column in step_columns:
            table.numbers(column, integers=True)  # This raises if a step is not a number.
    values = {name: _finite_values(table, name, rows) for name in step_columns + iteration_columns}
    named = [name for name in values if len(values[name]) and not _is_budget(name, values[name])]
    usable = _columns_that_count_up({name: values[name] for name in named})
    counters = {}
    for name in usable:
        changes_often = 2 * np.count_nonzero(np.diff(values[name])) >= len(rows) - 1
        if changes_often or name == usable[0]:
            counters[name] = float(values[name].max())

    if options.step_key:
        requested = table.find_column(options.step_key)
        if not requested and options.step_key != ROWS:
            raise AmbiguousStepError(
                f"{table.origin} has no column {options.step_key!r} for the step. Name another "
                f"with --step-key: {listing([*usable, *other_columns], 40)}."
            )
        return requested or ROWS, counters
    if options.shared_step in counters:
        return options.shared_step, counters
    if usable and usable[0] in step_columns:
        return usable[0], counters
    # Before falling back to iterations or rows, ask if any other column might be the real step.
    unrecognized = [
        name
        for name in other_columns
        if name != key and _could_be_step(_finite_values(table, name, rows), bool(usable))
    ]
    irregular = [n for n in named if n not in usable and (n in step_columns or not usable)]
    if not unrecognized and not irregular:
        return next(iter(usable), ROWS), counters
    candidates = (*unrecognized, *usable, *irregular)
    suggestions = [*candidates[:6], *([] if usable else [ROWS])]
    raise AmbiguousStepError(
        f"Cannot tell which column of {table.origin} is the step. Add one of: "
        f"{listing(f'--step-key {shlex.quote(name)}' for name in suggestions)}. "
        "In a suite, set `step_key`.",
        candidates if unrecognized or usable else (*candidates, ROWS),
    )


@functools.lru_cache(maxsize=16)
def _columns_by_name(columns: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """Return the columns named like steps, those named like iterations, and other candidates."""
    steps = matching_columns(columns, common.STEP_KEYS)
    iterations = matching_columns(columns, common.ITERATION_KEYS)
    recognized = {*steps, *iterations, *matching_columns(columns, common.TIME_KEYS)}
    others = [name for name in columns if name not in recognized and not NEVER_A_STEP.search(name)]
    return steps, iterations, others


def _columns_that_count_up(values: dict[str, np.ndarray]) -> list[str]:
    """Return the names of those columns whose values behave like a step counter."""
    usable = [name for name in values if _counts_up(values[name])]
    usable = usable or [name for name in values if _are_shuffled_steps(name, values[name])]
    decreases = {name: (np.diff(values[name]) < 0).sum() for name in usable}
    # If one counter never decreases, the run was not resumed, so a counter that keeps resetting
    # counts within an epoch or an episode.
    if 0 in decreases.values():
        return [name for name in usable if decreases[name] < 2]
    return usable


def _finite_values(table: LogTable, column: str, rows: np.ndarray) -> np.ndarray:
    """Return a column's finite values in these rows, or nothing if the column is not numeric."""
    with contextlib.suppress(UserError):
        values = table.numbers(column, integers=True).values[rows]
        return values[np.isfinite(values)]
    return np.empty(0)


def _is_budget(column: str, values: np.ndarray) -> bool:
    """Return whether a column is a constant setting, such as `total_steps` or `epochs`.

    A constant `step` does not count, because it may be the step of a final evaluation.
    """
    is_constant = len(values) > 1 and not np.ptp(values)
    return is_constant and (counts_iterations(column) or "total" in column.lower())


def _counts_up(values: np.ndarray) -> bool:
    """Return whether values rise like a counter.

    Episode lengths may rise too, but they also often fall, or stay at the time limit.
    """
    changes = np.diff(values)
    is_stuck = (values == values[-1]).sum() > max(2, 0.6 * len(values))
    mostly_rises = (changes > 0).sum() > (changes < 0).sum()
    return mostly_rises and not is_stuck and not is_unordered(values, may_repeat=True)


def _are_shuffled_steps(column: str, values: np.ndarray) -> bool:
    """Return whether values could be the steps of a table that is sorted by another column."""
    distinct = len(np.unique(values))
    may_repeat = distinct > 1 and not MAY_BE_EPISODE_LENGTH.search(column)
    are_integers = bool((values == values.round()).all())
    return (distinct == len(values) or may_repeat) and (counts_iterations(column) or are_integers)


def _could_be_step(values: np.ndarray, must_be_integers: bool) -> bool:
    """Return whether a column with an unrecognized name behaves like a step counter.

    A column that only numbers the rows is rejected, since it says no more than the rows do.
    """
    changes = np.diff(values)
    if (changes == 1).all() or values.min() < 0:
        return False
    rises_often = (changes > 0).sum() > 0.4 * len(changes)
    rarely_falls = (changes < 0).sum() <= len(values) // 10
    are_integers = (values == values.round()).all()
    is_even = len(values) > 5 and np.allclose(changes[1:-1], np.median(changes), rtol=0.05)
    return bool(
        rises_often and rarely_falls and (are_integers or (is_even and not must_be_integers))
    )


# Splitting a table into runs


def split_runs(table: LogTable, options: ReadOptions, is_whole_side: bool) -> list[FilePart] | None:
    """Return one part for each env and seed in a table, or None if no column tells runs apart.

    `is_whole_side` says that the table is all of a side, so it must have a seed and a step.
    """
    if common.seed_columns(table.columns):
        seed_tables = _table_for_each_seed(table, options)
        return [part for one in seed_tables for part in split_runs(one, options, True) or ()]
    repeats_are_seeds = REPEATS_ARE_SEEDS in options.where
    env_column = _find_env_column(table, is_whole_side)
    seed_column = None if repeats_are_seeds else _find_seed_column(table, is_whole_side)
    has_seeds = bool(seed_column or repeats_are_seeds)
    if is_whole_side:
        _require_result_columns(table, options, has_seeds)
    label_columns = list(filter(None, [env_column, seed_column]))
    rows = _filtered_rows(table, options)
    if not len(rows):  # If filters removed every row, the table contributes no runs.
        return None if table.frame.empty else []
    if not env_column and not has_seeds:
        return None
    zeros = np.zeros(len(table.frame), int)
    env_ids, env_codes = _parse_envs(table, env_column) if env_column else ([None], zeros)
    seeds = _parse_seeds(table, seed_column) if seed_column else zeros.copy()
    if repeats_are_seeds:
        for code in np.unique(env_codes[rows]):
            env_rows = rows[env_codes[rows] == code]
            seeds[env_rows] = _number_repeated_runs(table, env_rows, options)
    rows = rows[np.lexsort((seeds[rows], env_codes[rows]))]
    starts_new_run = (np.diff(env_codes[rows]) != 0) | (np.diff(seeds[rows]) != 0)
    parts = []
    for run_rows in np.split(rows, np.flatnonzero(starts_new_run) + 1):
        read = functools.partial(table_to_log, table, rows=run_rows, label_columns=label_columns)
        seed = int(seeds[run_rows[0]]) if has_seeds else None
        parts.append(FilePart(read, env_ids[env_codes[run_rows[0]]], seed))
    return parts


def _table_for_each_seed(table: LogTable, options: ReadOptions) -> Iterator[LogTable]:
    """Split a table with a column for each seed into ordinary tables with a `seed` column."""
    labels = common.seed_columns(table.columns)
    if repeated := [name for name in labels if table.frame[name].ndim > 1]:
        raise UserError(f"{table.origin} has several columns called {repeated[0]!r}. Keep one.")
    # A column such as `Mean` is no seed's metric, so only those that place a row are kept.
    placing_keys = [*common.AXIS_KEYS, *common.TIME_KEYS, *common.ENV_KEYS, *EXPERIMENT_COLUMNS]
    placing_keys += [options.step_key or "", *(name for name, _ in options.where)]
    wanted = {table.columns[0], *matching_columns(table.columns, placing_keys)}
    shared = [name for name in table.columns if name in wanted and name not in labels]
    runs: dict[tuple[str | None, int], dict[str, str]] = {}
    for name, (seed, rest) in labels.items():
        env_id = gym_id(rest)
        key = rest.replace(env_id or "", "").strip(" _-/")
        runs.setdefault((env_id, seed), {})[name] = key or "value"
    for (env_id, seed), metric_keys in runs.items():
        # Seeds may log at different steps, so an empty cell is no value, and not a NaN.
        has_value = table.frame[list(metric_keys)].notna().any(axis=1)
        frame = table.frame.loc[has_value | (not has_value.any()), [*shared, *metric_keys]]
        frame = frame.rename(columns=metric_keys).assign(seed=seed)
        frame = frame.assign(env_id=env_id) if env_id else frame
        original_names = {key: name for name, key in metric_keys.items()}
        yield replace(table, frame=frame, original_names=original_names, _parsed={})


def _number_repeated_runs(table: LogTable, rows: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the number of each row's run, in a table whose runs have no seed column.

    The runs either follow one another, or are interleaved with one row each at every step.
    """
    step_key, _ = _choose_step_column(table, rows, "", options)
    steps = _step_values(table, step_key, rows, np.ones(len(rows), bool))
    _refuse_mixed_runs(table, rows, step_key, [step_key], options.side)
    are_consecutive = np.diff(steps).all()
    if are_consecutive:
        return np.cumsum(np.diff(steps, prepend=np.inf) < 0)
    return pd.Series(steps).groupby(steps).cumcount().to_numpy() + 1


def _find_env_column(table: LogTable, is_whole_side: bool) -> str | None:
    """Return the column that names each row's environment, if there is one."""
    for column in filter(None, map(table.find_column, common.ENV_KEYS)):
        names = pd.Series(table.frame[column].unique()).dropna().astype(str)
        is_vector_env_index = names.str.fullmatch(r"[\d.]+").all()
        if not is_vector_env_index or (is_whole_side and fold(column) == "envid"):
            return column
    return None


def _find_seed_column(table: LogTable, is_whole_side: bool) -> str | None:
    """Return the column that gives the seed or the number of each row's run, if there is one."""
    column = table.find_column(*common.SEED_KEYS)
    if not column and (repeat_column := table.find_column(*common.REPEAT_KEYS)):
        cells = table.frame[repeat_column]
        if cells.astype(str).str.fullmatch(r"\d+").all() and cells.duplicated().any():
            column = repeat_column
    if column and not is_whole_side and not _seeds_identify_runs(table, column):
        return None
    return column


def _seeds_identify_runs(table: LogTable, column: str) -> bool:
    """Return whether a seed column labels runs. If it changes on most rows, it labels episodes."""
    row_count, seed_count = len(table.frame), table.frame[column].nunique()
    axis_columns = matching_columns(table.columns, common.AXIS_KEYS)
    step_count = max((table.frame[name].nunique() for name in axis_columns), default=row_count)
    labels_episodes = row_count >= 10 and seed_count > row_count / 2 and step_count > row_count / 4
    return bool(seed_count) and not labels_episodes


def _require_result_columns(table: LogTable, options: ReadOptions, has_seed: bool) -> None:
    """Raise unless a result table has a seed, a step and at least one row."""
    has_step = options.step_key or matching_columns(table.columns, common.AXIS_KEYS)
    if missing := [name for name, has in (("seed", has_seed), ("step", has_step)) if not has]:
        advice = "" if has_step else " Name the step with --step-key."
        raise UserError(
            f"{table.origin} needs the columns env_id, seed, step and value, and lacks "
            f"{listing(missing)}. It has: {listing(table.columns, 30) or 'none'}.{advice}"
        )
    if table.frame.empty:
        raise UserError(f"{table.origin} has a header and no rows. Export it again.")


def _parse_envs(table: LogTable, column: str) -> tuple[list[str | None], np.ndarray]:
    """Return the distinct environment ids in a column, and each row's index into them."""
    codes, names = pd.factorize(table.frame[column])
    total_codes = [code for code, name in enumerate(names) if str(name).lower() in ("total", "sum")]
    _refuse_rows(table, column, codes < 0, "but every row needs an environment.")
    _refuse_rows(
        table, column, np.isin(codes, total_codes), "which looks like a spreadsheet's sum."
    )
    env_ids, stripped_codes = np.unique([str(name).strip() for name in names], return_inverse=True)
    return env_ids.tolist(), stripped_codes[codes]


def _parse_seeds(table: LogTable, column: str) -> np.ndarray:
    """Return each row's seed, and raise if one is not a whole number."""
    seeds = table.numbers(column, integers=True).values
    is_integer = np.isfinite(seeds) & (seeds == np.round(seeds))
    _refuse_rows(table, column, ~is_integer, "which is not a whole number.")
    return seeds


def _refuse_rows(table: LogTable, column: str, is_bad: np.ndarray, problem: str) -> None:
    """Raise an error about the first row that `is_bad` marks, if there is one."""
    if is_bad.any():
        bad_cells = table.frame[column][is_bad]
        raise table.cell_error(column, bad_cells, f"{problem} Correct or delete the row.")


# Detecting several runs under one seed


def _refuse_mixed_runs(
    table: LogTable, rows: np.ndarray, step_key: str, label_columns: Collection[str], side: str
) -> None:
    """Raise if another column, such as `lr`, divides one seed's rows into several runs.

    Its values must each cover the same steps, in blocks or interleaved. In a result table, any
    arrangement is enough for a column of text or an experiment column.
    """
    steps = np.arange(len(rows)) if step_key == ROWS else _finite_values(table, step_key, rows)
    steps_repeat, is_result_table = (np.diff(steps) <= 0).any(), bool(label_columns)
    for column in table.columns:
        if column in (step_key, *label_columns):
            continue
        names_experiment = is_result_table and column.lower() in EXPERIMENT_COLUMNS
        if not (names_experiment or steps_repeat) or WITHIN_RUN_COLUMN.search(column):
            continue
        cells = table.frame[column].iloc[rows]
        if common.LIKE_A_RETURN.search(column) or cells.ndim > 1:
            continue
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        if not 1 < len(distinct) <= len(rows) // 2 or not _groups_overlap_in_steps(codes, steps):
            continue
        is_numeric = pd.api.types.is_numeric_dtype(cells)
        if is_numeric and not is_result_table and cells.nunique() < 2:
            continue  # The column is a constant that some rows leave out.
        names_experiment |= is_result_table and not is_numeric
        is_in_blocks = np.count_nonzero(np.diff(codes)) == len(distinct) - 1
        if names_experiment or is_in_blocks or _groups_are_interleaved(codes, steps):
            example = with_filter(side, column, cells.dropna().iloc[0])
            advice = f"Pick one, as in {example}." if side else "Keep only the rows of one run."
            raise AmbiguityError(
                f"{table.origin} holds several runs of one seed ({column} = {listing(distinct)}), "
                f"which must not be averaged. {advice}"
            )


def _groups_overlap_in_steps(codes: np.ndarray, steps: np.ndarray) -> bool:
    """Return whether all groups of rows share over half of the shortest group's range of steps."""
    spans = pd.Series(steps).groupby(codes).agg(["min", "max"])
    overlap = spans["max"].min() - spans["min"].max()
    return overlap > 0.5 * (spans["max"] - spans["min"]).min()


def _groups_are_interleaved(codes: np.ndarray, steps: np.ndarray) -> bool:
    """Return whether every group has the same number of rows at nearly every step."""
    _, row_counts = np.unique([steps, codes], axis=1, return_counts=True)
    typical_pairs = np.count_nonzero(row_counts == np.median(row_counts))
    possible_pairs = len(np.unique(steps)) * (codes.max() + 1)
    return typical_pairs >= 0.8 * possible_pairs


def _refuse_unlabelled_runs(
    table: LogTable, steps: np.ndarray, values: np.ndarray, columns: list[str]
) -> None:
    """Raise if the rows that share each step look like two runs that no column tells apart.

    Episodes that end on the same step come in any order. With two runs, the same one is nearly
    always higher.
    """
    repeated = np.flatnonzero(steps[1:] == steps[:-1])
    first_rows = repeated[np.diff(repeated, prepend=-2) > 1]  # The first row of each shared step.
    if len(first_rows) < max(5, 0.8 * len(np.unique(steps))):
        return
    first, second = values[first_rows], values[first_rows + 1]
    is_one_always_higher = abs(np.sign(second - first).mean()) > 0.8
    are_episodes = any(map(WITHIN_RUN_COLUMN.search, columns))
    if is_one_always_higher and means_differ(first, second) and not are_episodes:
        raise AmbiguityError(
            f"{table.origin} seems to hold several runs of one seed: each step appears more than "
            f"once, with consistently different values ({first[-1]:g} and {second[-1]:g} at step "
            f"{steps[first_rows[-1]]:,.0f}). Give each run its own seed or, if the rows are "
            "episodes, add a column `episode`."
        )

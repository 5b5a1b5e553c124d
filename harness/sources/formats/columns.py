"""A table as logs: which run each row is of, which column is the step, and the other series."""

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
from harness.sources.formats import known
from harness.sources.formats.known import ROWS, Log, Part, Points, Question, StepQuestion, among
from harness.sources.formats.table import Table
from harness.sources.options import REPEATS_ARE_SEEDS, ReadOptions, matches, narrowed
from harness.sources.paths import NAME_KEYS, gym_id
from harness.sources.resumes import differ_in_level, is_unordered

UNIX_TIMES_FROM = 1e9
NOT_A_COUNTER = re.compile(
    rf"{known.LIKE_A_RETURN.pattern}|len|size|fps|sps|loss|seed|rate|num (steps|paths) total", re.I
)
MAY_BE_A_LENGTH = re.compile(r"(^|/)((time)?steps|frames)$", re.I)  # of each episode
LABELS = (*NAME_KEYS, "lr", "learning_rate", "gamma")
# These tell apart the episodes, workers or attempts of one run.
WITHIN_A_RUN = re.compile(
    r"^(episode|ep|worker|actor|rank|env)([\W_]?(id|idx|index|num|number))?$"
    r"|^(seed|pid|hostname|node_ip|attempt|experiment_id|done)$|len(gth)?$",
    re.I,
)


def _chosen_rows(table: Table, options: ReadOptions) -> np.ndarray:
    is_chosen = np.ones(len(table.frame), bool)
    for name, wanted in options.where:
        if column := table.find(name):
            cells = table.frame[column]
            matching = [cell for cell in cells.unique() if matches(name, cell, wanted)]
            is_chosen &= cells.isin(matching).to_numpy()
    return np.flatnonzero(is_chosen)


def as_log(
    table: Table, options: ReadOptions, rows: np.ndarray | None = None, labels: Collection[str] = ()
) -> Log:
    """`labels` are the columns that say which run a row is of, in a table of results."""
    rows = _chosen_rows(table, options) if rows is None else rows
    log, clock = Log(Path(table.origin)), _clock(table, rows) if options.wall_time else None
    keys = [column for column in table.columns if column not in labels]
    axes: dict[bytes, Points] = {}  # most columns fill the same rows
    for key in keys:
        try:
            values, filled = (part[rows] for part in table.numbers(key))
            is_score = bool(labels) and fold(key) == "value"
            if not filled.any() and not is_score:
                continue
            if not (axis := axes.get(filled.tobytes())):
                step_key, counters = _step_column(table, rows[filled | ~filled.any()], key, options)
                steps = _steps(table, step_key, rows, filled)
                _refuse_mixed_runs(table, rows[filled], step_key, labels, options.side)
                axis = Points(steps, values, None, step_key, counters)
                if options.step_key or not known.is_count(step_key):  # others depend on the key
                    axes[filled.tobytes()] = axis
            if key == axis.step_key:
                continue
            kept = filled if filled[-1] else filled | _saved_nans(axis.steps, filled, is_score)
            if labels:
                _refuse_interleaved_runs(table, axis.steps[filled], values[filled], keys)
        except UserError as error:
            log.problems[key] = error
        else:
            points = axis.steps[kept], values[kept], None if clock is None else clock[kept]
            log.series[key] = Points(*points, axis.step_key, axis.counters, not filled[kept].all())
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
    for column in among(table.columns, known.TIME_KEYS):
        with contextlib.suppress(UserError):
            times = table.numbers(column)[0][rows]
            named = np.flatnonzero(np.isfinite(times))
            if len(named) and (np.diff(times[named]) < 0).sum() <= len(named) / 5:
                times = times[named]
                times = (
                    times - times.min() if times[0] > UNIX_TIMES_FROM else known.continued(times)
                )
                return np.interp(np.arange(len(rows)), named, times)
    return None


# The step


def _step_column(
    table: Table, rows: np.ndarray, key: str, options: ReadOptions
) -> tuple[str, dict[str, float]]:
    """For the values of `key`, which are in these rows. Also returns their `Points.counters`."""
    steps, counts, others = _candidates(tuple(table.columns))
    for column in steps if not options.step_key else ():
        table.numbers(column, whole=True)  # raises for a step that is no number
    cells = {column: _cells(table, column, rows) for column in (*steps, *counts)}
    named = [c for c in cells if len(cells[c]) and not _is_setting(c, cells[c])]
    falls = {column: (np.diff(cells[column]) < 0).sum() for column in named}
    usable = [c for c in named if _counts_up(cells[c])]
    usable = usable or [c for c in named if _is_shuffled(c, cells[c])]
    if any(not falls[column] for column in usable):  # so these are no resumes
        usable = [c for c in usable if falls[c] < 2]
    is_fine = {c: 2 * np.count_nonzero(np.diff(cells[c])) >= len(rows) - 1 for c in usable}
    counters = {c: float(cells[c].max()) for c in usable if is_fine[c] or c == usable[0]}

    if options.step_key:
        if not (asked := table.find(options.step_key)) and options.step_key != ROWS:
            raise StepQuestion(
                f"{table.origin} has no column {options.step_key!r} for the step. Name another "
                f"with --step-key: {listing([*usable, *others], 40)}."
            )
        return asked or ROWS, counters
    if options.shared_step in counters:
        return options.shared_step, counters
    if usable and usable[0] in steps:
        return usable[0], counters
    unknown = [c for c in others if c != key and _could_count(_cells(table, c, rows), bool(usable))]
    doubtful = [c for c in named if c not in usable and (c in steps or not usable)]
    if not unknown and not doubtful:
        return next(iter(usable), ROWS), counters
    candidates = (*unknown, *usable, *doubtful)
    answers = [*candidates[:6], *([] if usable else [ROWS])]
    raise StepQuestion(
        f"Cannot tell which column of {table.origin} is the step. Add one of: "
        f"{listing(f'--step-key {shlex.quote(name)}' for name in answers)}. "
        "In a suite, that is `step_key`.",
        (*candidates, ROWS) if candidates == tuple(doubtful) else candidates,
    )


@functools.lru_cache(maxsize=16)
def _candidates(columns: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    steps, counters = among(columns, known.STEP_KEYS), among(columns, known.COUNTER_KEYS)
    named = {*steps, *counters, *among(columns, known.TIME_KEYS)}
    others = [c for c in columns if c not in named and not NOT_A_COUNTER.search(c)]
    return steps, counters, others


def _cells(table: Table, column: str, rows: np.ndarray) -> np.ndarray:
    with contextlib.suppress(UserError):
        cells = table.numbers(column, whole=True)[0][rows]
        return cells[np.isfinite(cells)]
    return np.empty(0)


def _is_setting(column: str, cells: np.ndarray) -> bool:
    """Such as a budget of `total_steps`. A constant `step` may be that of a final evaluation."""
    is_constant = len(cells) > 1 and not np.ptp(cells)
    return is_constant and (known.is_count(column) or "total" in column.lower())


def _counts_up(cells: np.ndarray) -> bool:
    """The lengths of episodes may rise too, but they also fall, or stay at their limit."""
    changes = np.diff(cells)
    stands_still = (cells == cells[-1]).sum() > max(2, 0.6 * len(cells))
    rises = (changes > 0).sum() > (changes < 0).sum()
    return rises and not stands_still and not is_unordered(cells, may_repeat=True)


def _is_shuffled(column: str, cells: np.ndarray) -> bool:
    """Whether these are steps, in a table that is sorted by something else."""
    distinct = len(np.unique(cells))
    is_step = distinct == len(cells) or (distinct > 1 and not MAY_BE_A_LENGTH.search(column))
    return is_step and (known.is_count(column) or bool((cells == cells.round()).all()))


def _could_count(cells: np.ndarray, must_be_whole: bool) -> bool:
    """Of a column with an unknown name. One that only numbers the rows adds nothing."""
    changes = np.diff(cells)
    if (changes == 1).all() or cells.min() < 0:
        return False
    rises = (changes > 0).sum() > 0.4 * len(changes) and (changes < 0).sum() <= len(cells) // 10
    is_even = len(cells) > 5 and np.allclose(changes[1:-1], np.median(changes), rtol=0.05)
    return bool(rises and ((cells == cells.round()).all() or (is_even and not must_be_whole)))


# The runs


def split_runs(table: Table, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    """None if nothing tells runs apart."""
    if known.seed_columns(table.columns):
        seed_tables = _table_for_each_seed(table, options)
        return [part for one in seed_tables for part in split_runs(one, options, True) or ()]
    env_column, by_repeats = _env_column(table, is_whole_side), REPEATS_ARE_SEEDS in options.where
    seed_column = None if by_repeats else _seed_column(table, is_whole_side)
    if is_whole_side:
        _require_columns(table, options, bool(seed_column or by_repeats))
    labels, rows = list(filter(None, [env_column, seed_column])), _chosen_rows(table, options)
    if not len(rows) or not (labels or by_repeats):
        return None if len(rows) or table.frame.empty else []
    zeros = np.zeros(len(table.frame), int)
    env_ids, envs = _envs(table, env_column) if env_column else ([None], zeros)
    seeds = _seeds(table, seed_column) if seed_column else zeros.copy()
    for env in np.unique(envs[rows]) if by_repeats else ():
        ours = rows[envs[rows] == env]
        seeds[ours] = _repeats(table, ours, options)
    rows = rows[np.lexsort((seeds[rows], envs[rows]))]
    starts = np.flatnonzero((np.diff(envs[rows]) != 0) | (np.diff(seeds[rows]) != 0)) + 1
    parts = []
    for ours in np.split(rows, starts):
        read = functools.partial(as_log, table, rows=ours, labels=labels)
        seed = int(seeds[ours[0]]) if seed_column or by_repeats else None
        parts.append(Part(read, env_ids[envs[ours[0]]], seed))
    return parts


def _table_for_each_seed(table: Table, options: ReadOptions) -> Iterator[Table]:
    """Split a table with a column for each seed into ordinary tables with a `seed` column."""
    labels = known.seed_columns(table.columns)
    if repeated := [name for name in labels if table.frame[name].ndim > 1]:
        raise UserError(f"{table.origin} has several columns called {repeated[0]!r}. Keep one.")
    # A column such as `Mean` is no seed's metric, so only those that place a row are kept.
    placing_keys = [*known.AXIS_KEYS, *known.TIME_KEYS, *known.ENV_KEYS, *LABELS]
    placing_keys += [options.step_key or "", *(name for name, _ in options.where)]
    wanted = {table.columns[0], *among(table.columns, placing_keys)}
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


def _repeats(table: Table, rows: np.ndarray, options: ReadOptions) -> np.ndarray:
    """For each row, the number of its run. Runs follow one another, or take turns."""
    step_key, _ = _step_column(table, rows, "", options)
    steps = _steps(table, step_key, rows, np.ones(len(rows), bool))
    _refuse_mixed_runs(table, rows, step_key, [step_key], options.side)
    if np.diff(steps).all():
        return np.cumsum(np.diff(steps, prepend=np.inf) < 0)
    return pd.Series(steps).groupby(steps).cumcount().to_numpy() + 1


def _env_column(table: Table, is_whole_side: bool) -> str | None:
    for column in filter(None, map(table.find, known.ENV_KEYS)):
        names = pd.Series(table.frame[column].unique()).dropna().astype(str)
        is_index = names.str.fullmatch(r"[\d.]+").all()  # of a vector env
        if not is_index or (is_whole_side and fold(column) == "envid"):
            return column
    return None


def _seed_column(table: Table, is_whole_side: bool) -> str | None:
    column = table.find(*known.SEED_KEYS)
    if not column:
        column = table.find(*known.REPEAT_KEYS)
        is_number = column and table.frame[column].astype(str).str.fullmatch(r"\d+").all()
        column = column if is_number and table.frame[column].duplicated().any() else None
    if column and not is_whole_side and not _labels_runs(table, column):
        return None
    return column


def _labels_runs(table: Table, column: str) -> bool:
    """In one run's log, a seed that changes from row to row is that of each episode."""
    rows, seeds = len(table.frame), table.frame[column].nunique()
    counters = among(table.columns, known.AXIS_KEYS)
    steps = max((table.frame[counter].nunique() for counter in counters), default=rows)
    return bool(seeds) and not (rows >= 10 and seeds > rows / 2 and steps > rows / 4)


def _require_columns(table: Table, options: ReadOptions, has_seed: bool) -> None:
    has_step = options.step_key or among(table.columns, known.AXIS_KEYS)
    if missing := [name for name, has in (("seed", has_seed), ("step", has_step)) if not has]:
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
    is_whole = np.isfinite(seeds) & (seeds == np.round(seeds))
    _refuse_rows(table, column, ~is_whole, "not a whole number.")
    return seeds


def _refuse_rows(table: Table, column: str, bad: np.ndarray, problem: str) -> None:
    if bad.any():
        raise table.refuse(column, table.frame[column][bad], f"{problem} Correct or drop the row.")


def _refuse_mixed_runs(
    table: Table, rows: np.ndarray, step_key: str, labels: Collection[str], side: str
) -> None:
    """Any other column may tell runs apart. In a table of results, any of text does."""
    steps = np.arange(len(rows)) if step_key == ROWS else _cells(table, step_key, rows)
    steps_repeat, is_results = (np.diff(steps) <= 0).any(), bool(labels)
    for column in (column for column in table.columns if column not in (step_key, *labels)):
        is_label = is_results and column.lower() in LABELS
        if not (is_label or steps_repeat) or WITHIN_A_RUN.search(column):
            continue
        cells = table.frame[column].iloc[rows]
        if known.LIKE_A_RETURN.search(column) or cells.ndim > 1:
            continue
        codes, kinds = pd.factorize(cells, use_na_sentinel=False)
        if not 1 < len(kinds) <= len(rows) // 2 or not _cover_the_same_steps(codes, steps):
            continue
        is_number = pd.api.types.is_numeric_dtype(cells)
        if is_number and not is_results and cells.nunique() < 2:  # a constant that some rows omit
            continue
        is_label |= is_results and not is_number
        in_blocks = np.count_nonzero(np.diff(codes)) == len(kinds) - 1
        if is_label or in_blocks or _take_turns(codes, steps):
            one = narrowed(side, column, cells.dropna().iloc[0])
            advice = f"Pick one, as in {one}." if side else "Keep the rows of one."
            raise Question(
                f"{table.origin} holds several runs of one seed ({column} = {listing(kinds)}), "
                f"which must not be averaged. {advice}"
            )


def _cover_the_same_steps(codes: np.ndarray, steps: np.ndarray) -> bool:
    spans = pd.Series(steps).groupby(codes).agg(["min", "max"])
    shared = spans["max"].min() - spans["min"].max()
    return shared > 0.5 * (spans["max"] - spans["min"]).min()


def _take_turns(codes: np.ndarray, steps: np.ndarray) -> bool:
    """Whether each kind has the same number of rows at nearly every step."""
    _, counts = np.unique([steps, codes], axis=1, return_counts=True)
    usual = np.count_nonzero(counts == np.median(counts))
    return usual >= 0.8 * len(np.unique(steps)) * (codes.max() + 1)


def _refuse_interleaved_runs(
    table: Table, steps: np.ndarray, values: np.ndarray, columns: list[str]
) -> None:
    """Episodes that end together come in any order. Of two runs, the same one is always ahead."""
    repeated = np.flatnonzero(steps[1:] == steps[:-1])
    firsts = repeated[np.diff(repeated, prepend=-2) > 1]
    if len(firsts) < max(5, 0.8 * len(np.unique(steps))):
        return
    first, second = values[firsts], values[firsts + 1]
    is_always_ahead = abs(np.sign(second - first).mean()) > 0.8
    are_episodes = any(map(WITHIN_A_RUN.search, columns))
    if is_always_ahead and differ_in_level(first, second) and not are_episodes:
        raise Question(
            f"{table.origin} seems to hold several runs of one seed: each step is there again, at "
            f"another level ({first[-1]:g} and {second[-1]:g} at step {steps[firsts[-1]]:,.0f}). "
            "Give each run its own seed or, if they are episodes, add a column `episode`."
        )

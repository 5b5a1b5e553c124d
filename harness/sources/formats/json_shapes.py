"""Finds the tables inside a JSON document, and the run that each table belongs to."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from harness.base.errors import UserError
from harness.sources.formats.common import (
    AXIS_KEYS,
    ENV_KEYS,
    LIKE_A_RETURN,
    SEED_KEYS,
    TIME_KEYS,
    matching_columns,
    seed_in_label,
)
from harness.sources.paths import ALGORITHM, GENERIC_WORDS, gym_id
from harness.sources.settings import Settings, flattened

Row = dict[str, Any]

SETTINGS_OBJECT = re.compile(r"hyper_?param(eter)?s|h?params|config|cfg|args|settings|metadata")
# Keys that only group the data, and so name no environment or algorithm.
CONTAINER_KEY = re.compile(rf"{GENERIC_WORDS}|runs|seeds|trials|data|curves?|envs|tasks", re.I)


class NestedTable(NamedTuple):
    """A table inside a JSON document, and where it is."""

    rows: list[Row]
    keys: tuple[str | int, ...]  # The object keys and list positions that lead to it.
    settings: Settings  # The plain values in the objects around it.


class RunLabel(NamedTuple):
    """What the keys above a table say about its run."""

    env_id: str | None
    seed: int | None
    settings: Settings
    location: str  # Equal for all the tables of one run.


def find_tables(
    node: Any, keys: tuple[str | int, ...] = (), settings: Settings | None = None
) -> Iterator[NestedTable]:
    """Yield every table at or below a JSON value.

    A table is a list of rows, an object whose values are rows, or an object whose lists are
    columns.
    """
    settings = settings or {}
    if isinstance(node, list) and node and all(isinstance(item, dict) for item in node):
        if is_list_of_runs(node):
            for position, item in enumerate(node):
                yield from find_tables(item, (*keys, position), settings)
        elif not keys or matching_columns({name for row in node for name in row}, AXIS_KEYS):
            yield NestedTable(node, keys, settings)
    elif isinstance(node, dict):
        yield from _tables_in_object(node, keys, settings | _settings_in(node))


def is_list_of_runs(items: list[Row]) -> bool:
    """Return whether each object holds a whole curve, instead of being one row of a curve."""
    return not _steps_vary(items) and any(any(find_tables(item, (0,))) for item in items[:10])


def _tables_in_object(
    node: Row, keys: tuple[str | int, ...], settings: Settings
) -> Iterator[NestedTable]:
    """Yield the tables that an object's values form, and those nested more deeply."""
    lists = {key: value for key, value in node.items() if isinstance(value, list) and value}
    labels = {key: node[key] for key in (*ENV_KEYS, *SEED_KEYS) if key in node}
    if rows := _keyed_rows(node):
        yield NestedTable([labels | row for row in rows], keys, settings)
        return
    for key, value in node.items():
        if key in lists and f"{key}_T" in lists:  # PyMARL's info.json
            pairs = zip(lists[f"{key}_T"], value, strict=False)
        elif _is_sacred_metric(key, value):
            pairs = zip(value["steps"], value["values"], strict=False)
        else:
            is_settings = SETTINGS_OBJECT.fullmatch(key)
            for table in () if is_settings else find_tables(value, (*keys, key), settings):
                yield table._replace(rows=[labels | row for row in table.rows])
            continue
        rows = [{"step": step, key: number} for step, number in pairs]
        yield NestedTable(rows, (*keys, key), settings)
    if not any(key.endswith("_T") for key in lists) and (rows := _rows_from_columns(lists)):
        yield NestedTable([labels | row for row in rows], keys, settings)


def _is_sacred_metric(key: str, value: Any) -> bool:
    """Return whether this is `METRIC: {"steps": [...], "values": [...]}`."""
    names_a_run = seed_in_label(key) is not None or gym_id(key) == key
    return isinstance(value, dict) and {"steps", "values"} <= value.keys() and not names_a_run


def _scalar_steps(row: Row) -> tuple[Any, ...]:
    """Return the values of an object's step keys, leaving out any that hold a list or an object."""
    values = (row[key] for key in matching_columns(row, AXIS_KEYS))
    return tuple(value for value in values if not isinstance(value, list | dict))


def _steps_vary(rows: list[Row]) -> bool:
    """Return whether the objects have a step each, and those steps are not all the same."""
    steps = filter(None, map(_scalar_steps, rows))
    first = next(steps, None)
    return any(step != first for step in steps)


def _keyed_rows(node: Row) -> list[Row]:
    """Return the rows of `{"step_0": {"step_count": 0, ...}, "step_1": ...}`, or else nothing.

    An entry without a step, such as marl-eval's `absolute_metrics`, is not a row.
    """
    entries = {
        key: value
        for key, value in node.items()
        if isinstance(value, dict) and _scalar_steps(value)
    }
    key_patterns = {re.sub(r"\d+", "0", key) for key in entries}
    names_seeds = any(not key.isdecimal() and seed_in_label(key) is not None for key in entries)
    if len(key_patterns) != 1 or "0" not in key_patterns.pop() or names_seeds:
        return []
    if is_list_of_runs(list(entries.values())):
        return []
    return [{key: _mean_of_list(cell) for key, cell in row.items()} for row in entries.values()]


def _rows_from_columns(lists: Mapping[str, list[Any]]) -> list[Row]:
    """Return the rows of an object whose lists are columns, or nothing if they are not."""
    lists = {key: cells for key, cells in lists.items() if not _is_list_of_records(cells)}
    columns = {key: cells for key, cells in lists.items() if seed_in_label(key) is not None}
    step_keys = matching_columns(lists, AXIS_KEYS)
    # Without steps, only lists named for a seed or a return are known to be curves.
    leading_keys = step_keys or [key for key in lists if LIKE_A_RETURN.search(key)]
    length = len(lists[leading_keys[0]]) if leading_keys else None
    for key, cells in lists.items():
        has_curves = all(isinstance(cell, list) and len(cell) == length for cell in cells)
        if step_keys and has_curves and len(cells) != length:
            columns |= {f"{key} seed {seed}": curve for seed, curve in enumerate(cells, 1)}
        elif step_keys and has_curves and len(cells) > 1 and LIKE_A_RETURN.search(key):
            raise UserError(
                f"{key!r} is {length} lists of {length} values, which could be a list for each "
                "seed or for each step. Save an object for each run."
            )
        elif len(cells) == length and (step_keys or not any(isinstance(c, list) for c in cells)):
            columns[key] = cells
    rows = itertools.zip_longest(*columns.values())
    return [dict(zip(columns, map(_mean_of_list, row), strict=True)) for row in rows]


def _is_list_of_records(cells: list[Any]) -> bool:
    """Return whether a list holds rows or runs. A boxed NumPy number is neither."""
    return isinstance(cells[0], dict) and "dtype" not in cells[0]


def _mean_of_list(cell: Any) -> Any:
    """Return the mean of a list of numbers, such as one evaluation's episodes, or else the cell."""
    if not isinstance(cell, list) or not cell:
        return cell
    try:
        mean = sum(map(float, cell)) / len(cell)
    except (TypeError, ValueError, OverflowError):
        return cell
    # In a table, the float NaN means an empty cell and the text "NaN" means a logged NaN.
    return "NaN" if math.isnan(mean) else mean


def _settings_in(node: Row) -> Settings:
    """Return an object's plain values, and the contents of its `config` or similar object."""
    settings: Settings = {}
    for key, value in node.items():
        if isinstance(value, dict) and SETTINGS_OBJECT.fullmatch(key):
            settings.update(flattened(value))
        elif not isinstance(value, list | dict):
            is_outcome = LIKE_A_RETURN.search(key) or matching_columns([key], TIME_KEYS)
            settings |= {} if is_outcome else {key: value}
    return settings


def label_run(table: NestedTable, rows_name_seeds: bool) -> RunLabel:
    """Work out a table's environment, seed and algorithm from the keys that lead to it.

    The keys above a seed are read like the folders above a run. `rows_name_seeds` says that the
    seeds are in the table, so that all the keys are above them.
    """
    seed, run_depth = None, len(table.keys) if rows_name_seeds else 0
    for depth, key in enumerate(table.keys, 1):
        if isinstance(key, int):
            run_depth = max(run_depth, depth)
        elif (number := seed_in_label(key)) is not None:
            seed, run_depth = number, depth
    names = [
        key
        for key in table.keys[:run_depth]
        if isinstance(key, str) and seed_in_label(key) is None and not CONTAINER_KEY.fullmatch(key)
    ]
    env_id = next((key for key in table.keys if isinstance(key, str) and gym_id(key) == key), None)
    if len(names) == 3 and env_id in (None, names[1]) and not ALGORITHM.search("/".join(names[:2])):
        suite, env_id, algorithm = names  # marl-eval's order
        settings = {"suite": suite, "algo": algorithm}
    else:
        algorithms = [n for n in names if n != env_id and (env_id or ALGORITHM.search(n))]
        env_id = env_id or "/".join(name for name in names if name not in algorithms) or None
        settings = {"algo": "/".join(algorithms)} if algorithms else {}
    location = "/".join(map(str, table.keys[:run_depth]))
    return RunLabel(env_id, seed, settings | table.settings, location)

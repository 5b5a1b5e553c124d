"""Reader for JSON logs: one record on each line, or tables anywhere inside a document."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from harness.base.errors import UserError
from harness.sources.formats.columns import split_runs, table_to_log
from harness.sources.formats.common import FilePart, ParsedLog, read_text
from harness.sources.formats.json_shapes import NestedTable, find_tables, is_list_of_runs, label_run
from harness.sources.formats.printed import advise_on_printed
from harness.sources.formats.table import LogTable, table_from_records
from harness.sources.options import ReadOptions
from harness.sources.settings import env_in, seed_in, task_in

# NaN is decoded as the text "NaN", because in a table the float NaN means an empty cell.
DECODER = json.JSONDecoder(parse_constant=str)
NON_SPACE = re.compile(r"\S")


def read_json(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read every table in these JSON files as a log of one run."""
    tables = [table for path in paths for table, _ in _read_tables(path, options)]
    return [table_to_log(table, options) for table in tables]


def split_json(path: Path, options: ReadOptions, is_whole_side: bool) -> list[FilePart] | None:
    """Return the runs in a JSON file, or None if nothing in it tells runs apart."""
    tables = _read_tables(path, options)
    parts, has_labels = [], False
    for table, nested in tables:
        is_whole_table = is_whole_side and len(tables) == 1
        is_result_table = is_whole_table and bool(table.find_column("seed", "env_id"))
        table_parts = split_runs(table, options, is_result_table)
        rows_name_seeds = any(part.seed is not None for part in table_parts or ())
        label = label_run(nested, rows_name_seeds and len(tables) > 1)
        env_id = env_in(label.settings) or label.env_id or task_in(label.settings)
        seed = seed_in(label.settings) if label.seed is None else label.seed
        has_labels |= table_parts is not None or bool(label.location or env_id) or seed is not None
        if table_parts is None:
            table_parts = [FilePart(partial(table_to_log, table))]
        for part in table_parts:
            labelled = part._replace(
                env_id=part.env_id or (env_id and env_id.strip()),
                seed=seed if part.seed is None else part.seed,
                settings=label.settings,
                location=label.location,
            )
            parts.append(labelled)
    return parts if has_labels else None


def _read_tables(path: Path, options: ReadOptions) -> list[tuple[LogTable, NestedTable]]:
    """Return each table in a JSON file, with its position in the document."""
    text = read_text(path)
    values = _decode_values(path, text, options)
    records = {line: value for line, value in values.items() if isinstance(value, dict)}
    is_flat = text.count("{") <= len(values) and "[" not in text  # A shortcut for large logs.
    nested_tables = []
    try:
        if len(values) == 1:
            nested_tables = list(find_tables(*values.values()))
        elif not is_flat and is_list_of_runs(list(records.values())):
            nested_tables = list(find_tables(list(records.values())))
    except UserError as error:
        raise UserError(f"In {path}, {error}") from None
    if not nested_tables:  # Each top-level object is one row.
        rows = records if is_flat else {n: flatten_record(row) for n, row in records.items()}
        return [(table_from_records(path, rows, options.step_key, "line"), NestedTable([], (), {}))]
    tables = []
    for nested in nested_tables:
        origin = Path("/".join(map(str, [path, *nested.keys]))) if len(nested_tables) > 1 else path
        numbered_rows = dict(enumerate(map(flatten_record, nested.rows), 1))
        tables.append((table_from_records(origin, numbered_rows, options.step_key), nested))
    return tables


def _decode_values(path: Path, text: str, options: ReadOptions) -> dict[int, Any]:
    """Return the top-level JSON values in a file's text, keyed by the line on which each starts."""
    values: dict[int, Any] = {}
    start, end, line, row_number = 0, 0, 1, 0
    while next_value := NON_SPACE.search(text, end):
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if "\n" not in text[start:] and (values or path.suffix != ".json"):
                break  # The writer was killed in the middle of its last line.
            raise UserError(
                f"{path}, line {getattr(error, 'lineno', line)} is not JSON. If the file was cut "
                f"off or damaged, copy it again. {advise_on_printed(path, options.printed_as)}"
            ) from None
        row_number = max(line, row_number + 1)  # Several values may share a line.
        values[row_number] = value
    return values


def flatten_record(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a record's scalar values, with nested keys joined by slashes. Lists are dropped.

    Slashes give the same keys as the other log formats of RLlib and Stable-Baselines3.
    """
    cells: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and {"dtype", "value"} <= value.keys():  # A boxed NumPy number.
            value = value["value"]
        # RLlib repeats its whole `config` on every line, and none of it is a metric.
        if isinstance(value, dict) and prefix + key != "config":
            is_verl_wrapper = record.keys() == {"step", "data"}
            cells |= flatten_record(value, prefix if is_verl_wrapper else f"{prefix}{key}/")
        elif not isinstance(value, list | dict):
            cells[prefix + key] = value
    return cells

"""Records in JSON: one on each line, or anywhere in a document as rows or as lists."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from harness.base.errors import UserError
from harness.sources.formats.columns import as_log, split_runs
from harness.sources.formats.json_shapes import NestedTable, find_tables, is_list_of_runs, label_run
from harness.sources.formats.known import Log, Part, read_text
from harness.sources.formats.printed import advise_on_printed
from harness.sources.formats.table import Table, table_of
from harness.sources.options import ReadOptions
from harness.sources.settings import env_in, seed_in, task_in

DECODER = json.JSONDecoder(parse_constant=str)  # in a table NaN is empty, and "NaN" is not
SPACE = re.compile(r"\s*")


def read_json(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [as_log(table, options) for path in paths for table, _ in _tables(path, options)]


def split_json(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    """Return the runs in a JSON file, or None if nothing in it tells runs apart."""
    tables = _tables(path, options)
    parts, has_labels = [], False
    for table, nested in tables:
        is_results = is_whole_side and len(tables) == 1 and bool(table.find("seed", "env_id"))
        own_parts = split_runs(table, options, is_results)
        rows_name_seeds = any(part.seed is not None for part in own_parts or ())
        label = label_run(nested, rows_name_seeds and len(tables) > 1)
        env_id = env_in(label.settings) or label.env_id or task_in(label.settings)
        seed = seed_in(label.settings) if label.seed is None else label.seed
        has_labels |= own_parts is not None or bool(label.location or env_id) or seed is not None
        for part in [Part(partial(as_log, table))] if own_parts is None else own_parts:
            labelled = part._replace(
                env_id=part.env_id or (env_id and env_id.strip()),
                seed=seed if part.seed is None else part.seed,
                settings=label.settings,
                location=label.location,
            )
            parts.append(labelled)
    return parts if has_labels else None


def _tables(path: Path, options: ReadOptions) -> list[tuple[Table, NestedTable]]:
    text = read_text(path)
    values, end, line, start, number = dict[int, Any](), 0, 1, 0, 0
    while (end := SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, end), end
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if "\n" not in text[start:] and (values or path.suffix != ".json"):
                break  # a kill can cut the last line short
            raise UserError(
                f"{path}, line {getattr(error, 'lineno', line)} is not JSON. If the file was cut "
                f"off or damaged, copy it again. {advise_on_printed(path, options.printed_as)}"
            ) from None
        number = line if line > number else number + 1  # several may share a line
        values[number] = value
    is_flat = text.count("{") <= len(values) and "[" not in text
    records = [value for value in values.values() if isinstance(value, dict)]
    try:
        if len(values) == 1:
            nested_tables = list(find_tables(*values.values()))
        else:
            has_runs = not is_flat and is_list_of_runs(records)
            nested_tables = list(find_tables(records)) if has_runs else []
    except UserError as error:
        raise UserError(f"In {path}, {error}") from None
    tables = []
    for nested in nested_tables:
        origin = Path("/".join(map(str, [path, *nested.keys]))) if len(nested_tables) > 1 else path
        numbered_rows = dict(enumerate(map(cells, nested.rows), 1))
        tables.append((table_of(origin, numbered_rows, options.step_key), nested))
    if tables:
        return tables
    rows = {n: v if is_flat else cells(v) for n, v in values.items() if isinstance(v, dict)}
    return [(table_of(path, rows, options.step_key, "line"), NestedTable([], (), {}))]


def cells(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys are joined with a slash, as RLlib's and SB3's other logs have them."""
    found: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and {"dtype", "value"} <= value.keys():  # a number of NumPy's
            value = value["value"]
        if isinstance(value, dict) and prefix + key != "config":  # RLlib repeats it on every line
            is_wrapper = record.keys() == {"step", "data"}  # verl's
            found |= cells(value, prefix if is_wrapper else f"{prefix}{key}/")
        elif not isinstance(value, list | dict):
            found[prefix + key] = value
    return found

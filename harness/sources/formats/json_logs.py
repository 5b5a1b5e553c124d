"""Records in JSON: one on each line, or anywhere in a document as rows or as lists."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from harness.base.errors import UserError
from harness.sources.formats.columns import as_log, split_runs
from harness.sources.formats.known import (
    AXIS_KEYS,
    ENV_KEYS,
    SEED_KEYS,
    Log,
    Part,
    among,
    read_text,
)
from harness.sources.formats.printed import advise_on_printed
from harness.sources.formats.table import Table, table_of
from harness.sources.options import ReadOptions

DECODER = json.JSONDecoder(parse_constant=str)  # in a table NaN is empty, and "NaN" is not
SPACE = re.compile(r"\s*")


def read_json(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [as_log(table, options) for path in paths for table in _tables(path, options)]


def split_json(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    tables = _tables(path, options)
    is_whole_side = is_whole_side and bool(tables[0].find("seed", "env_id"))  # and not nested
    return split_runs(tables[0], options, is_whole_side) if len(tables) == 1 else None


def _tables(path: Path, options: ReadOptions) -> list[Table]:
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
    if len(values) == 1 and (found := dict(_rows_in(next(iter(values.values())), path))):
        places = found if len(found) > 1 else [path]
        numbered = (dict(enumerate(map(cells, rows), 1)) for rows in found.values())
        return [table_of(*pair, options.step_key) for pair in zip(places, numbered, strict=True)]
    is_flat = text.count("{") <= len(values) and "[" not in text
    rows = {n: v if is_flat else cells(v) for n, v in values.items() if isinstance(v, dict)}
    return [table_of(path, rows, options.step_key, "line")]


def _rows_in(document: Any, place: Path) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    """Each list of rows, and each set of lists that are the columns of one."""
    if isinstance(document, list) and document and all(isinstance(r, dict) for r in document):
        yield place, document
    if not isinstance(document, dict):
        return
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    labels = {key: document[key] for key in (*ENV_KEYS, *SEED_KEYS) if key in document}
    for key, value in document.items():
        if key in lists and f"{key}_T" in lists:  # PyMARL's info.json
            pairs = zip(lists[f"{key}_T"], value, strict=False)
        elif isinstance(value, dict) and {"steps", "values"} <= value.keys():  # Sacred's metrics
            pairs = zip(value["steps"], value["values"], strict=False)
        else:
            for inner, rows in _rows_in(value, Path(f"{place}/{key}")):
                if rows and among({name for row in rows for name in row}, AXIS_KEYS):
                    yield inner, [labels | row for row in rows]
            continue
        yield Path(f"{place}/{key}"), [{"step": step, key: number} for step, number in pairs]
    for step_key in among(lists, AXIS_KEYS)[:1] if not any(k.endswith("_T") for k in lists) else ():
        columns = {key: found for key, found in lists.items() if len(found) == len(lists[step_key])}
        rows = pd.DataFrame(columns, dtype=object).to_dict("records")
        yield place, [labels | row for row in rows]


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

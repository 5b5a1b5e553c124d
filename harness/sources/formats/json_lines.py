"""A JSON object on each line: DreamerV3's, RLlib's result.json, SB3's progress.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from harness.base.errors import UserError
from harness.sources.formats.columns import as_log
from harness.sources.formats.log import STEP_KEYS, Log, Part, among, read_text
from harness.sources.formats.table import Table
from harness.sources.formats.tidy import split_runs
from harness.sources.options import ReadOptions

DECODER = json.JSONDecoder(parse_constant=str)  # in a table NaN is empty, and "NaN" is not


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [as_log(_table(path, options), options) for path in paths]


def split(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    return split_runs(_table(path, options), options, is_whole_side)


def _table(path: Path, options: ReadOptions) -> Table:
    lines, rows = read_text(path).split("\n"), {}
    for number, line in enumerate(lines, 1):
        try:
            if line := line.strip():
                record, end = DECODER.raw_decode(line)
                record.pop("config", None)  # RLlib repeats it on every line
                if end < len(line):
                    raise ValueError
                rows[number] = cells(record) if "[" in line or line.rfind("{") else record
        except (ValueError, TypeError, AttributeError, RecursionError):
            if number < len(lines):  # a kill can cut the last one short
                raise UserError(
                    f"{path}, line {number} is not a JSON object. Correct or delete that line."
                ) from None
    return with_steps_carried(table_of(path, rows, "line"), options)


def cells(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys are joined with a slash, as RLlib's and SB3's other logs have them."""
    found: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            found |= cells(value, f"{prefix}{key}/")
        elif not isinstance(value, list):
            found[prefix + key] = value
    return found


def table_of(path: Path, rows: Mapping[int, Mapping[str, Any]], unit: str) -> Table:
    frame = pd.DataFrame(list(rows.values()), index=list(rows))
    return Table(str(path), frame, unit=unit, is_sparse=True)


def with_steps_carried(table: Table, options: ReadOptions) -> Table:
    """A script may log its step in one call, and a metric in the next."""
    for column in among(table.columns, [options.step_key] if options.step_key else STEP_KEYS):
        table.frame[column] = table.frame[column].ffill().bfill()
    return table

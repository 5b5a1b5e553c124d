"""Parses CSV files and records into tables, as programs, people and spreadsheets write them."""

import contextlib
import io
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.sources.formats.common import (
    ENV_KEYS,
    MAX_HEADER_LINES,
    STEP_KEYS,
    TableHeader,
    find_header,
    matching_columns,
    read_text,
    split_cells,
)

NAN_SPELLINGS = ("nan", "-nan", "+nan")
EMPTY_SPELLINGS = ("", "na", "n/a", "#n/a", "null", "none")
SUMMARY_LABEL = re.compile(r"((grand|sub) ?)?totals?:?|(sum|mean|average|avg|median):?", re.I)


class NumericColumn(NamedTuple):
    """A column as floats. `is_filled` tells a logged NaN from an empty cell, which is also NaN."""

    values: np.ndarray
    is_filled: np.ndarray


@dataclass
class LogTable:
    """The cells of a log or a result file, which are converted to numbers one column at a time."""

    origin: str  # How error messages name the table, which is usually its path.
    frame: pd.DataFrame  # Indexed by line number. An empty cell is NaN, and a logged NaN is text.
    may_use_decimal_commas: bool = False  # If so, the dot in 1.000 may separate thousands.
    preamble: str = ""  # The lines above the header.
    row_word: str = "line"  # What error messages call a row.
    is_sparse: bool = False  # Each row is one call to a logger, and fills only some columns.
    original_names: Mapping[str, str] = field(default_factory=dict)  # For renamed columns.
    _parsed: dict[tuple[str, bool], NumericColumn | UserError] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The distinct, non-empty column names."""
        return [name for name in dict.fromkeys(self.frame.columns) if name]

    def find_column(self, *names: str) -> str | None:
        """Return the table's spelling of the first of these columns that it has, or None."""
        columns = list(self.frame.columns)
        for name in names:
            matches = [column for column in columns if fold(column) == fold(name)]
            if columns.count(name) == 1:
                return name
            if len(matches) > 1:
                raise UserError(
                    f"{self.origin} has {len(matches)} columns called {name!r}. Keep one."
                )
            if matches:
                return matches[0]
        return None

    def cell_error(self, column: str, bad_cells: pd.Series, problem: str) -> UserError:
        """Return an error that names the line, the column and the content of the first bad cell."""
        cell = "" if pd.isna(bad_cells.iloc[0]) else str(bad_cells.iloc[0])
        column = self.original_names.get(column, column)
        return UserError(
            f"{self.origin}, {self.row_word} {bad_cells.index[0]}: {column} is {cell!r}, {problem}"
        )

    def numbers(self, column: str, integers: bool = False) -> NumericColumn:
        """Return a column as numbers, and raise if a cell is not one.

        `integers` says that whole numbers are expected, so `1,000` is a thousand and the progress
        count `601/2161` is 601.
        """
        if (column, integers) not in self._parsed:
            try:
                self._parsed[column, integers] = self._parse_numbers(column, integers)
            except UserError as error:
                self._parsed[column, integers] = error
        if isinstance(result := self._parsed[column, integers], UserError):
            raise result
        return result

    def _parse_numbers(self, column: str, integers: bool) -> NumericColumn:
        """Convert a column to numbers, trying the fast conversions before cleaning up its text."""
        cells = self.frame[column]
        if cells.ndim > 1:
            raise UserError(f"{self.origin} has several columns called {column!r}. Keep one.")
        if pd.api.types.is_numeric_dtype(cells):
            values = cells.to_numpy(float, na_value=np.nan)
            return NumericColumn(values, ~np.isnan(values))
        if not self.may_use_decimal_commas:
            with contextlib.suppress(ValueError, TypeError):
                return NumericColumn(cells.to_numpy(object).astype(float), cells.notna().to_numpy())
        text = cells.astype(object).fillna("").astype(str).str.strip()
        text = text.str.replace("\N{MINUS SIGN}", "-")
        if integers:
            text = text.str.replace(r"^(\d+) ?/ ?\d+$", r"\1", regex=True)
        is_filled = ~text.str.casefold().isin(EMPTY_SPELLINGS)
        text = self._normalize_separators(column, text.where(is_filled, "nan"), integers)
        is_nan = text.str.casefold().isin(NAN_SPELLINGS)
        is_bad = pd.to_numeric(text, errors="coerce").isna() & ~is_nan
        if is_bad.any():
            problem = "which is not a number. Correct the cell or empty it."
            raise self.cell_error(column, cells[is_bad], problem)
        return NumericColumn(text.to_numpy(object).astype(float), is_filled.to_numpy())

    def _normalize_separators(self, column: str, text: pd.Series, integers: bool) -> pd.Series:
        """Return the cells with a decimal point and no thousands separators, or raise if unsure."""
        text = text.str.replace(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3})", "", regex=True)
        punctuated = text[text.str.contains("[.,]")]
        # A convention, 1,234.5 or 1.234,5, is possible only if every cell of the column fits it.
        readings = []
        for thousands, decimal in (",", "."), (".", ","):
            integer_part = rf"(\d*|[1-9]\d{{0,2}}(\{thousands}\d{{3}})+)"
            number = rf"[-+]?{integer_part}(\{decimal}\d*)?([eE][-+]?\d+)?"
            if punctuated.str.fullmatch(number).all():
                readings.append(text.str.replace(thousands, "").str.replace(decimal, "."))
        if len(readings) < 2 or punctuated.empty:
            return readings[0] if readings else text
        with_decimal_point, with_decimal_comma = readings
        has_comma = punctuated.str.contains(",").any()
        if integers:  # Here 36,000 and 36.000 can only mean thousands.
            return with_decimal_point if has_comma else with_decimal_comma
        if not has_comma and not self.may_use_decimal_commas:
            return with_decimal_point
        problem = (
            "whose separator could mark thousands or decimals. Save the file with decimal points "
            "and without thousands separators."
        )
        raise self.cell_error(column, punctuated, problem)


def table_from_records(
    path: Path, rows: Mapping[int, Mapping[str, Any]], step_key: str | None, row_word: str = "row"
) -> LogTable:
    """Return a table of records, which are keyed by their row or line number."""
    frame = pd.DataFrame(list(rows.values()), index=list(rows))
    # A script may log its step in one call and a metric in the next, so steps fill the gaps.
    for column in matching_columns(frame.columns, [step_key] if step_key else STEP_KEYS):
        frame[column] = frame[column].ffill().bfill()
    return LogTable(str(path), frame, row_word=row_word, is_sparse=True)


def read_table(path: Path, default_columns: Sequence[str] = ()) -> LogTable:
    """Parse a CSV or TSV file. `default_columns` names its first columns if it has no header."""
    text = _without_truncated_row(_without_aligning_tabs(path, read_text(path)))
    lines = text.split("\n", MAX_HEADER_LINES)
    if not (header := find_header(lines)):
        return LogTable(str(path), pd.DataFrame())
    first_row, names = header.line + 1, header.names
    if header.is_data:
        if not default_columns:
            raise UserError(f"{path} has no header. Add a line that names its columns.")
        first_row = header.line
        names = [*default_columns, *[""] * (len(names) - len(default_columns))]
    decimal_commas = _may_use_decimal_commas(text, header.separator)
    # pandas would take every dot for a decimal point, so such files are kept as text.
    text_columns = names if decimal_commas else matching_columns(names, ENV_KEYS)
    frame = _parse_rows(path, lines, first_row, header.separator, names, text_columns)
    frame = frame.dropna(how="all")
    if len(frame) and not pd.api.types.is_numeric_dtype(frame.iloc[:, 0]):
        first_cells = frame.iloc[:, 0].astype(str)
        is_comment = first_cells.str.match(r"#(?![A-Z/0]+[!?]$)")  # But #DIV/0! is a bad value.
        is_repeated_header = first_cells.str.lstrip("\ufeff") == names[0]  # From joined files.
        frame = _without_summary_rows(frame[~(is_comment | is_repeated_header)])
    return LogTable(str(path), frame, decimal_commas, "\n".join(lines[: header.line]))


def _may_use_decimal_commas(text: str, separator: str) -> bool:
    """Return whether a table has semicolons, or a cell whose comma can only be a decimal comma."""
    if separator == ";":
        return True
    number = r"-?(\d+,(\d{1,2}|\d{4,})|\d{1,3}(\.\d{3})+,\d+)"
    if separator == ",":  # Such a cell must then be quoted.
        return bool(re.search(rf'"{number}"', text))
    boundary = rf'[\{separator}\n"]'
    return "," in text and bool(re.search(rf"{boundary} *{number} *({boundary}|$)", text))


def _without_summary_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows that a spreadsheet labels `Total` or `Mean`, in a first column of numbers.

    Such a row would otherwise become the last point of each curve, and so decide its final score.
    """
    first_cells = frame.iloc[:, 0].astype(object).fillna("").astype(str).str.strip()
    is_summary = first_cells.str.fullmatch(SUMMARY_LABEL)
    if not is_summary.any() or is_summary.all():
        return frame
    others_are_numbers = first_cells[~is_summary].str.fullmatch(r"[-+\d.,eE ]*").all()
    return frame[~is_summary] if others_are_numbers else frame


def _parse_rows(
    path: Path,
    lines: list[str],
    first_row: int,
    separator: str,
    names: list[str],
    text_columns: list[str],
) -> pd.DataFrame:
    """Parse the lines from `first_row` on into a frame that is indexed by line number."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                # Blank lines stand in for the header, so that pandas reports true line numbers.
                io.StringIO("\n" * first_row + "\n".join(lines[first_row:])),
                sep=separator,
                index_col=False,
                skiprows=first_row,
                names=range(len(names) + 1),  # The spare is for rows that end in a separator.
                dtype={index: str for index, name in enumerate(names) if name in text_columns},
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = str(error).split("error: ")[-1].strip()
        raise UserError(
            f"{path} has a row that does not fit its header ({cause}). Correct that row."
        ) from error
    frame.index += first_row + 1
    frame, extra_cells = frame.iloc[:, :-1], frame.iloc[:, -1].dropna()
    if len(extra_cells):
        raise UserError(
            f"{path}, line {extra_cells.index[0]} has more cells than the header. If a decimal "
            "comma is the cause, save the file with semicolons or with decimal points."
        )
    frame.columns = pd.Index(names)
    return frame


def _without_aligning_tabs(path: Path, text: str) -> str:
    """Return the text with one tab between cells, if repeated tabs only line its columns up.

    In an ordinary TSV file, two tabs in a row surround an empty cell. The tabs are taken for
    alignment only if that reading would put a value under no column name.
    """
    if not re.search(r"\t *\t", text):
        return text
    lines = text.split("\n")
    header = find_header(lines)
    if not header or header.separator != "\t" or header.is_data:
        return text
    named = {position for position, name in enumerate(header.names) if name}

    def is_shifted(line: str) -> bool:
        filled = {position for position, cell in enumerate(line.split("\t")) if cell.strip()}
        return len(filled) <= len(named) and bool(filled - named - {0})

    if not any(map(is_shifted, lines[header.line + 1 :])):
        return text
    for index in range(header.line, len(lines)):
        cells = [cell.strip() for cell in lines[index].split("\t") if cell.strip()]
        is_complete_row = cells and not cells[0].startswith("#") and index < len(lines) - 1
        if is_complete_row and len(cells) != len(named):
            raise UserError(
                f"{path} lines up its columns with repeated tabs, and line {index + 1} has "
                f"{len(cells)} values for {len(named)} columns, so they cannot be matched. Fill "
                "in the row, or save the file with one tab between cells."
            )
        lines[index] = "\t".join(cells)
    return "\n".join(lines)


def _without_truncated_row(text: str) -> str:
    """Return a CSV's text without a last row that was cut short when its writer was killed.

    A missing final newline is not enough evidence, because people also save files without one.
    """
    ends_inside_quotes = text.count('"') % 2
    is_complete = text.endswith("\n") and not ends_inside_quotes
    if is_complete or not (header := find_header(text.split("\n", MAX_HEADER_LINES))):
        return text
    if ends_inside_quotes and (shortened := _without_row_cut_in_quotes(text, header)):
        return shortened
    if text.endswith("\n") or text.count("\n") < header.line + 2:
        return text
    last_lines = text.rsplit("\n", 4)[1:]
    *earlier_rows, last_row = (split_cells(line, header.separator) or [""] for line in last_lines)
    last_cell = last_row[-1]
    usual_digits = min(len(re.split(r"[.,e]", row[-1])[0]) for row in earlier_rows)
    is_integer = re.fullmatch(r"-?\d*", last_cell)
    lacks_digits = len(earlier_rows) == 3 and is_integer and len(last_cell) < usual_digits
    lacks_cells = len(last_row) < len(earlier_rows[-1])
    lacks_exponent = re.search(r"\de[-+]?$", last_cell)
    is_truncated = lacks_cells or lacks_digits or lacks_exponent
    return text.removesuffix(last_lines[-1]) if is_truncated else text


def _without_row_cut_in_quotes(text: str, header: TableHeader) -> str | None:
    """Return the text before a last row that ends inside a quoted cell, which may span lines.

    Returns None if complete rows follow the open quote, since it is then only a stray character.
    """
    lines = text.split("\n")
    quotes_before = itertools.accumulate((line.count('"') for line in lines), initial=0)
    row_start = max(index for index, count in enumerate(quotes_before) if count % 2 == 0)
    later_widths = {len(split_cells(line, header.separator)) for line in lines[row_start + 1 :]}
    opens_a_cell = re.search(rf'(^|\{header.separator}) *"', lines[row_start])
    if opens_a_cell and len(header.names) not in later_widths:
        return "\n".join(lines[:row_start]) + "\n"
    return None

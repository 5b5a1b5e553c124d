"""Tables: records, and CSV files as programs, people and spreadsheets write them."""

import contextlib
import io
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.sources.formats.known import (
    ENV_KEYS,
    STEP_KEYS,
    WITHIN_LINES,
    among,
    cells_of,
    find_header,
    read_text,
)

NOT_A_NUMBER = ("nan", "-nan", "+nan")
NO_VALUE = ("", "na", "n/a", "#n/a", "null", "none")

Numbers = tuple[np.ndarray, np.ndarray]  # of a column, and which of its cells are filled


@dataclass
class Table:
    origin: str
    frame: pd.DataFrame  # indexed by line number; an empty cell is NaN, a written "nan" is text
    separator: str = ","
    preamble: str = ""
    unit: str = "line"
    is_sparse: bool = False  # a row is one call to a logger, so the number of rows says little
    original_names: Mapping[str, str] = field(default_factory=dict)  # of renamed columns
    _parsed: dict[tuple[str, bool], Numbers | UserError] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [name for name in dict.fromkeys(self.frame.columns) if name]

    def find(self, *names: str) -> str | None:
        """The first of these columns that is there."""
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

    def refuse(self, column: str, cells: pd.Series, problem: str) -> UserError:
        cell = "" if pd.isna(cells.iloc[0]) else str(cells.iloc[0])
        column = self.original_names.get(column, column)
        return UserError(
            f"{self.origin}, {self.unit} {cells.index[0]}: {column} is {cell!r}, {problem}"
        )

    def numbers(self, column: str, whole: bool = False) -> Numbers:
        """`whole`: it holds whole numbers, so 1,000 is a thousand, and 601/2161 is 601."""
        if (column, whole) not in self._parsed:
            try:
                self._parsed[column, whole] = self._numbers(column, whole)
            except UserError as error:
                self._parsed[column, whole] = error
        if isinstance(found := self._parsed[column, whole], UserError):
            raise found
        return found

    def _numbers(self, column: str, whole: bool) -> Numbers:
        cells = self.frame[column]
        if cells.ndim > 1:
            raise UserError(f"{self.origin} has several columns called {column!r}. Keep one.")
        if pd.api.types.is_numeric_dtype(cells):
            numbers = cells.to_numpy(float, na_value=np.nan)
            return numbers, ~np.isnan(numbers)
        if self.separator != ";":
            with contextlib.suppress(ValueError, TypeError):
                return cells.to_numpy(object).astype(float), cells.notna().to_numpy()
        text = cells.astype(object).fillna("").astype(str).str.strip().str.replace("\u2212", "-")
        text = text.str.replace(r"^(\d+) ?/ ?\d+$", r"\1", regex=True) if whole else text
        filled = ~text.str.casefold().isin(NO_VALUE)
        text = self._without_grouping(column, text.where(filled, "nan"), whole)
        is_nan = text.str.casefold().isin(NOT_A_NUMBER)
        if (bad := pd.to_numeric(text, errors="coerce").isna() & ~is_nan).any():
            raise self.refuse(column, cells[bad], "which is not a number. Correct it or empty it.")
        return text.to_numpy(object).astype(float), filled.to_numpy()

    def _without_grouping(self, column: str, text: pd.Series, whole: bool) -> pd.Series:
        text = text.str.replace(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3})", "", regex=True)
        marked = text[text.str.contains("[.,]")]
        # Each convention is ruled in or out by the column as a whole.
        readings = []
        for group, point in (",", "."), (".", ","):
            digits = rf"[-+]?(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{point}\d*)?([eE][-+]?\d+)?"
            if marked.str.fullmatch(digits).all():
                readings.append(text.str.replace(group, "").str.replace(point, "."))
        if len(readings) < 2 or marked.empty:
            return readings[0] if readings else text
        has_comma = marked.str.contains(",").any()
        if whole:  # 36,000 and 36.000 can only be thousands
            return readings[0 if has_comma else 1]
        if not has_comma and self.separator != ";":
            return readings[0]
        raise self.refuse(
            column, marked, "which could be thousands or decimals. Save it without thousands "
            "separators and with a decimal point.",
        )  # fmt: skip


def table_of(
    path: Path, rows: Mapping[int, Mapping[str, Any]], step_key: str | None, unit: str = "row"
) -> Table:
    """From records, by their numbers."""
    frame = pd.DataFrame(list(rows.values()), index=list(rows))
    # A script may log its step in one call, and a metric in the next.
    for column in among(frame.columns, [step_key] if step_key else STEP_KEYS):
        frame[column] = frame[column].ffill().bfill()
    return Table(str(path), frame, unit=unit, is_sparse=True)


def read_table(path: Path, unnamed: Sequence[str] = ()) -> Table:
    """`unnamed` are the first columns of a format that may have no header."""
    lines = _whole_rows(_without_aligning_tabs(path, read_text(path))).split("\n", WITHIN_LINES)
    if not (header := find_header(lines)):
        return Table(str(path), pd.DataFrame())
    above, separator, names = header.line + 1, header.separator, header.names
    if header.is_data:
        if not unnamed:
            raise UserError(f"{path} has no header. Add a line that names its columns.")
        above, names = header.line, [*unnamed, *[""] * (len(names) - len(unnamed))]
    # With semicolons, a dot may be a thousands separator, so pandas must not read the numbers.
    textual = names if separator == ";" else among(names, ENV_KEYS)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                io.StringIO("\n" * above + "\n".join(lines[above:])),
                sep=separator, index_col=False, skiprows=above,
                names=range(len(names) + 1),  # one to spare, for rows that end in a separator
                dtype={i: str for i, name in enumerate(names) if name in textual},
                keep_default_na=False, na_values=[""], skip_blank_lines=False,
                skipinitialspace=True, low_memory=False,
            )  # fmt: skip
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = str(error).split("error: ")[-1].strip()
        raise UserError(
            f"{path} has a row that does not fit its header ({cause}). Correct it."
        ) from error
    frame.index += above + 1
    frame, extra = frame.iloc[:, :-1], frame.iloc[:, -1].dropna()
    if len(extra):
        raise UserError(
            f"{path}, line {extra.index[0]} has more cells than the header. If that is a decimal "
            "comma, save the file with semicolons or with a decimal point."
        )
    frame.columns = pd.Index(names)
    frame = frame.dropna(how="all")
    if len(frame) and not pd.api.types.is_numeric_dtype(frame.iloc[:, 0]):
        first = frame.iloc[:, 0].astype(str)  # comments (not #DIV/0!), and joined files' headers
        frame = frame[
            ~(first.str.match(r"#(?![A-Z/0]+[!?]$)") | (first.str.lstrip("\ufeff") == names[0]))
        ]
    return Table(str(path), frame, separator, "\n".join(lines[: header.line]))


def _without_aligning_tabs(path: Path, text: str) -> str:
    """Return the text with one tab between cells, if repeated tabs only line its columns up.

    In an ordinary TSV file, two tabs in a row surround an empty cell. The tabs are taken for
    alignment only if that reading would put a value under no column name.
    """
    header = find_header(text.split("\n", WITHIN_LINES)) if re.search(r"\t *\t", text) else None
    if not header or header.separator != "\t" or header.is_data:
        return text
    named = {position for position, name in enumerate(header.names) if name}
    lines = text.split("\n")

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


def _whole_rows(text: str) -> str:
    """Without a last row that a kill cut short. People too may end a file without a newline."""
    is_in_quotes = text.count('"') % 2
    is_whole = text.endswith("\n") and not is_in_quotes
    if is_whole or not (header := find_header(text.split("\n", WITHIN_LINES))):
        return text
    if is_in_quotes:  # a cell may span lines, but whole rows below a stray quote are not cut off
        lines = text.split("\n")
        quotes = itertools.accumulate((line.count('"') for line in lines), initial=0)
        last_row = max(number for number, count in enumerate(quotes) if count % 2 == 0)
        widths = {len(cells_of(line, header.separator)) for line in lines[last_row + 1 :]}
        is_open = re.search(rf'(^|\{header.separator}) *"', lines[last_row])
        if is_open and len(header.names) not in widths:
            return "\n".join(lines[:last_row]) + "\n"
    lines = text.rsplit("\n", 4)[1:]
    if text.endswith("\n") or text.count("\n") < header.line + 2:
        return text
    *earlier, last = (cells_of(line, header.separator) or [""] for line in lines)
    digits = min(len(re.split(r"[.,e]", row[-1])[0]) for row in earlier)
    is_short = len(earlier) == 3 and re.fullmatch(r"-?\d*", last[-1]) and len(last[-1]) < digits
    is_cut = len(last) < len(earlier[-1]) or is_short or re.search(r"\de[-+]?$", last[-1])
    return text.removesuffix(lines[-1]) if is_cut else text

"""The table of formats, which of them a file is in, and where a CSV has its header."""

import contextlib
import csv
import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from harness.base.metrics import RESULT_KEYS, fold
from harness.sources.formats.log import (
    COUNTER_KEYS,
    ENV_KEYS,
    LIKE_A_RETURN,
    MONITOR_KEYS,
    SEED_KEYS,
    STEP_KEYS,
    Log,
    among,
)

HEAD_BYTES = 2**18
SEPARATORS = ",;\t|"
WITHIN_LINES = 50
KNOWN = set(map(fold, (*STEP_KEYS, *COUNTER_KEYS, *ENV_KEYS, *SEED_KEYS, *RESULT_KEYS)))
NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.I)


class Format(NamedTuple):
    """Its module has `read(paths, options)`, and may have `split` and `settings`."""

    module_name: str
    path: str  # a regular expression
    rank: int  # a folder's runs are those with files of the lowest rank; others add to them
    is_text: bool = True  # a table or the like, which people name as they please

    @property
    def is_certain(self) -> bool:
        """Such a file is surely a run's log, so it must be readable."""
        return self.rank == 0

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"harness.sources.formats.{self.module_name}")


# Where several of a run's files have a key, the first format here counts.
FORMATS = (
    PRINTED := Format("printed", r"\.(log|out|txt)$", 0),  # only with a log_pattern
    EVENTS := Format("events", r"tfevents[^/]*$", 0, is_text=False),
    Format("tidy", r"/(metrics|progress)[^/]*\.csv$|/progress\.txt$", 0),
    MONITOR := Format("monitor", r"monitor\.csv$", 0),
    Format("evaluations", r"/evaluations[^/]*\.npz$", 1, is_text=False),
    Format("torchrl", r"/scalars/.+\.csv$", 1, is_text=False),
    JSON_LINES := Format("json_lines", r"\.(jsonl|ndjson)$|/(progress|result|metrics)\.json$", 1),
    TENSORBOARD_CSV := Format("tensorboard_csv", r"-tag-[^/]+\.csv$", 1),
    WANDB_CSV := Format("wandb_csv", r"/wandb_export[^/]*\.csv$", 3),
    WANDB_FILE := Format("wandb_file", r"\.wandb$", 2, is_text=False),
    OTHER_TABLE := Format("tidy", r"\.[ct]sv$", 3),
)


class LogFile(NamedTuple):
    path: Path
    format: Format
    columns: tuple[str, ...] = ()
    head: str = ""  # the line above a Monitor file's header
    part: Callable[[], Log] | None = None  # reads one run, of the several that the file holds


def format_by_name(path: str, printed: bool) -> Format | None:
    wanted = (kind for kind in FORMATS if (kind is PRINTED) == printed)
    return next((kind for kind in wanted if re.search(kind.path, f"/{path.lower()}")), None)


def classify(path: Path, printed: bool = False, is_named: bool = False) -> LogFile | None:
    """None if it is no log. One that the user named is a log, whatever it is called."""
    found = format_by_name(str(path), printed)
    if not found and is_named:
        found = PRINTED if printed else JSON_LINES if path.suffix == ".json" else OTHER_TABLE
    if not found or path.name.startswith("._"):  # macOS leaves one beside each file that it copies
        return None
    if not found.is_text or found is PRINTED:
        return LogFile(path, found)

    lines = _first_lines(path)
    if found is JSON_LINES:
        is_log = re.match(r'\s*\{ *"', lines[0]) or (path.suffix != ".json" and lines != [""])
        return LogFile(path, found, _json_keys(lines[0])) if is_log or is_named else None
    header = find_header(lines)
    columns = tuple(header.names) if header else ()
    if set(map(fold, columns)) >= set(MONITOR_KEYS):
        found = MONITOR
    elif columns[1:] and all(" - " in column for column in columns[1:] if column):
        found = WANDB_CSV
    elif set(map(fold, columns)) == {"walltime", "step", "value"}:
        found = TENSORBOARD_CSV
    elif found in (TENSORBOARD_CSV, WANDB_CSV) or (found is MONITOR and among(columns, STEP_KEYS)):
        found = OTHER_TABLE
    is_data = (
        columns and not among(columns, (*STEP_KEYS, *COUNTER_KEYS)) and not _has_return(columns)
    )
    if found is OTHER_TABLE and is_data and not is_named:
        return None
    return LogFile(path, found, columns, lines[0][:1000])


def _has_return(columns: tuple[str, ...]) -> bool:
    return any(map(LIKE_A_RETURN.search, columns))


def _first_lines(path: Path) -> list[str]:
    """Whatever is wrong with the file is for its reader to say."""
    with contextlib.suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(HEAD_BYTES).split("\n", WITHIN_LINES)
    return [""]


def _json_keys(line: str) -> tuple[str, ...]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return tuple({**json.loads(line)})
    return ()


class Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]

    @property
    def is_data(self) -> bool:
        """Whether the file has no header, so that this is its first row."""
        return all(NUMBER.fullmatch(name) for name in self.names[:2])


def find_header(lines: list[str]) -> Header | None:
    """Of the lines above the first numbers, the widest that has a known name, or else any."""
    candidates: list[Header] = []
    for number, line in enumerate(lines[:WITHIN_LINES]):
        if not line.strip(SEPARATORS + ' "\0') or line.lstrip('"').startswith("#"):
            continue
        separator = max(SEPARATORS, key=re.sub(r'"[^"]*"', "", line).count)
        candidate = Header(number, separator, cells_of(line, separator))
        if candidate.is_data and len(candidate.names) > 1:
            candidates = candidates or [candidate]
            break
        candidates.append(candidate)
        if len(set(candidate.names)) > 3 and _has_known_name(candidate):
            break
    return max(candidates, key=lambda c: (_has_known_name(c), len(set(c.names))), default=None)


def cells_of(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()].replace("\0", "")
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _has_known_name(header: Header) -> bool:
    names = set(map(fold, header.names))
    return bool(names & KNOWN) or names >= set(MONITOR_KEYS)

"""The table of formats, which of them a file is in, and where a CSV has its header."""

import contextlib
import csv
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from harness.base.metrics import RESULT_KEYS, fold
from harness.sources.formats.log import (
    AXIS_KEYS,
    ENV_KEYS,
    LIKE_A_RETURN,
    MONITOR_KEYS,
    SEED_KEYS,
    STEP_KEYS,
    Part,
    among,
)

HEAD_BYTES = 2**18
CONSOLE_WITHIN_BYTES = 2**24
SEPARATORS = ",;\t|"
WITHIN_LINES = 50
KNOWN = set(map(fold, (*AXIS_KEYS, *ENV_KEYS, *SEED_KEYS, *RESULT_KEYS)))
NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.I)
CONSOLE_LINE = r"step:(\d+)( - [^\s:]+:.+)"  # verl's
JSON_KEY = re.compile(r'"([^"\n]{1,200})"\s*:\s*(\[?)')
SAMPLE_KEYS = {"prompt", "completion", "messages", "input"}  # of a language model's text
CHECKPOINT = re.compile(r"(?:^|/)checkpoint-(\d+)(?=/|$)")


class Format(NamedTuple):
    reader: str  # MODULE.FUNCTION, from paths and options to `Log`s
    path: str  # a regular expression
    rank: int  # a folder's runs are those with files of the lowest rank; others add to them
    is_text: bool = True  # a table or the like, which people name as they please
    splitter: str = ""  # from a path to `Part`s, if a file may hold several runs

    def function(self, name: str = "") -> Callable[..., Any]:
        """The reader, or another of its module's. Most modules are slow to import."""
        module, _, reader = self.reader.partition(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), name or reader)


_TABLE, _JSON = "csv_logs.read_tables", "json_logs.read"
_JSON_LINES = r"\.(jsonl|ndjson)$|/(progress|result|metrics)\.json$"
# Where several of a run's files have a key, the first format here counts.
FORMATS = (
    PRINTED := Format("printed.read_by_pattern", r"\.(log|out|txt)$", 0),  # given a log_pattern
    EVENTS := Format("events.read", r"tfevents[^/]*$", 0, is_text=False),
    Format(_TABLE, r"/(metrics|progress)[^/]*\.csv$|/progress\.txt$", 0, splitter="split_table"),
    MONITOR := Format("sb3.read_monitors", r"monitor\.csv$", 0),
    Format("sb3.read_evaluations", r"/evaluations[^/]*\.npz$", 1, is_text=False),
    SCALARS := Format("csv_logs.read_scalars", r"/scalars/.+\.csv$", 1, is_text=False),
    JSON_LINES := Format(_JSON, _JSON_LINES, 1, splitter="split"),
    HISTORY := Format(_JSON, r"/(trainer_state|info)\.json$", 1, is_text=False),
    TENSORBOARD_CSV := Format("csv_logs.read_downloads", r"-tag-[^/]+\.csv$", 1),
    WANDB_CSV := Format(
        "csv_logs.read_charts", r"/wandb_export[^/]*\.csv$", 3, True, "split_chart"
    ),
    WANDB_FILE := Format("wandb_file.read", r"\.wandb$", 2, is_text=False),
    MLFLOW := Format("mlflow.read", r"/mlflow\.db$|/[0-9a-f]{32}/meta\.yaml$", 2, False, "split"),
    CONSOLE := Format("printed.read_console", PRINTED.path, 2),
    OTHER_TABLE := Format(_TABLE, r"\.[ct]sv$", 3, splitter="split_table"),
    OTHER_JSON := Format(_JSON, r"\.json$", 3, splitter="split"),
)


class LogFile(NamedTuple):
    path: Path
    format: Format
    columns: tuple[str, ...] = ()
    head: str = ""  # the line above a Monitor file's header
    part: Part | None = None  # one run, of the several that the file holds


def format_by_name(path: str, printed: bool) -> Format | None:
    wanted = (kind for kind in FORMATS if (kind is PRINTED) == printed)
    return next((kind for kind in wanted if re.search(kind.path, f"/{path.lower()}")), None)


def classify(path: Path, printed: bool = False, is_named: bool = False) -> LogFile | None:
    """None if it is no log. One that the user named is known by its content, if not by its name."""
    found = format_by_name(str(path), printed)
    if not found and is_named:
        found = PRINTED if printed else MLFLOW if _head(path, 6) == "SQLite" else CONSOLE
    if not found or path.name.startswith("._"):  # macOS leaves one beside each file that it copies
        return None
    if found is HISTORY and path.name == "info.json" and not path.with_name("run.json").exists():
        found = HISTORY if '_T"' in _head(path, CONSOLE_WITHIN_BYTES) else OTHER_JSON
    if not found.is_text or found is PRINTED:
        return LogFile(path, found)
    if found is CONSOLE and re.search(CONSOLE_LINE, _head(path, CONSOLE_WITHIN_BYTES)):
        return LogFile(path, found)
    if found is CONSOLE and not is_named:
        return None
    head = _head(path, HEAD_BYTES)
    if found.reader == _JSON or (found is CONSOLE and re.match(r'[\s\[]*\{\s*"', head)):
        return _as_json(path, found, head, is_named)
    return _as_table(path, found, head.split("\n", WITHIN_LINES), is_named)


def _as_json(path: Path, kind: Format, head: str, is_named: bool) -> LogFile | None:
    keys = JSON_KEY.findall(head)
    columns = tuple(dict.fromkeys(key for key, _ in keys))
    if kind is JSON_LINES and (path.suffix != ".json" or re.match(r'\s*\{ *"', head)):
        is_log = bool(head) and not SAMPLE_KEYS.intersection(columns)
    else:  # among settings a step stands once, and is one number
        kind, steps = OTHER_JSON, among(columns, AXIS_KEYS)
        is_log = "[" in head and any((s, "[") in keys or keys.count((s, "")) > 2 for s in steps)
    return LogFile(path, kind, columns) if is_log or is_named else None


def _as_table(path: Path, kind: Format, lines: list[str], is_named: bool) -> LogFile | None:
    header = find_header(lines)
    columns = tuple(header.names) if header else ()
    if kind is CONSOLE:
        rows = [cells_of(line, header.separator) for line in lines[:-1] if header and line]
        has_numbers = [any(map(NUMBER.fullmatch, row)) for row in (columns, *rows)]
        if has_numbers[0] or 2 * sum(has_numbers) < max(1, len(rows)):
            return None
    is_d3rlpys = path.stem == "environment" or path.with_name("params.json").exists()
    if header and header.is_data and len(columns) == 3 and is_d3rlpys:
        return LogFile(path, SCALARS)
    if set(map(fold, columns)) >= set(MONITOR_KEYS):
        kind = MONITOR
    elif columns[1:] and all(" - " in column for column in columns[1:] if column):
        kind = WANDB_CSV
    elif set(map(fold, columns)) == {"walltime", "step", "value"}:
        kind = TENSORBOARD_CSV
    elif kind in (TENSORBOARD_CSV, WANDB_CSV, CONSOLE) or (
        kind is MONITOR and among(columns, STEP_KEYS)
    ):
        kind = OTHER_TABLE
    is_log = among(columns, AXIS_KEYS) or any(map(LIKE_A_RETURN.search, columns))
    if kind is OTHER_TABLE and columns and not is_log and not is_named:
        return None
    return LogFile(path, kind, columns, lines[0][:1000])


def _head(path: Path, size: int) -> str:
    """Whatever is wrong with the file is for its reader to say."""
    with contextlib.suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(size)
    return ""


def without_earlier_checkpoints(files: list[LogFile]) -> list[LogFile]:
    """Each of a Trainer's checkpoints repeats the history so far, and so does its final state."""

    def progress(file: LogFile) -> float:
        return float(found[1] if (found := CHECKPOINT.search(str(file.path))) else "inf")

    last = {CHECKPOINT.sub("", f"/{file.path}"): file for file in sorted(files, key=progress)}
    kept = {file.path for file in last.values()}
    return [file for file in files if file.format is not HISTORY or file.path in kept]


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

"""What all readers share: common column names, parsed-log types, and detection of formats."""

import contextlib
import csv
import importlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import RESULT_KEYS, fold, usual_return
from harness.sources.options import ReadOptions

MAX_BYTES = 2 * 2**30  # The largest file that is read into memory whole.
SNIFF_BYTES = 2**18  # How much of a file is read to detect its format.
LONG_SNIFF_BYTES = 2**24  # The same, for files whose first metric may come after much else.
MAX_HEADER_LINES = 50  # A table's header must be within this many lines of the top.
SEPARATORS = ",;\t|"

# Two step keys that name no real column.
ROWS = "rows"  # The log has no steps, so its values are numbered.
EPISODE_LENGTHS = "l"  # In Monitor files, the step is the running sum of the episode lengths.
# Columns that count environment steps. If a table has several, the first in this list is used.
STEP_KEYS = (
    "frame",  # DrQ-v2, whose `step` leaves out repeated actions
    *("step", "global_step", "time/total_timesteps", "misc/total_timesteps", "total_timesteps"),
    *("timesteps", "steps", "current_steps", "global_step/max_steps", "t_env"),
    *("num_env_steps_sampled_lifetime", "timesteps_total", "num_env_steps_sampled"),  # RLlib
    *("TotalEnvInteracts", "TotalEnvSteps", "CumSteps", "TimestepsSoFar"),
    *("exploration/num steps total", "expl/num steps total"),  # rlkit, which counts evaluation too
    *("env_step", "env_steps", "environment_steps", "num_env_steps", "total_steps", "global_steps"),
    *("timestep", "num_timesteps", "frames", "env_frames", "total_frames", "collected_frames"),
    *("num_frames", "agent_steps", "actor_steps", "step_count"),
    "_step",  # W&B
)
# Columns that count something else. They are the x axis when no column counts steps.
ITERATION_KEYS = (
    *("training_iteration", "iteration", "iterations", "iter", "itr", "epoch", "epochs"),
    *("update", "updates", "nupdates", "episode", "episodes", "generation"),
)
AXIS_KEYS = (*STEP_KEYS, *ITERATION_KEYS)
TIME_KEYS = (
    *("time_total_s", "time_elapsed", "total_time", "_runtime", "wall_time", "walltime_seconds"),
    *("elapsed_time", "elapsed", "Time", "seconds", "duration", "timestamp", "_timestamp"),
)
ENV_KEYS = ("env_id", "env", "env_name", "environment", "task", "task_name", "game")
SEED_KEYS = ("seed", "random_seed")
REPEAT_KEYS = ("run", "trial", "repeat", "rep")
DOWNLOAD_COLUMNS = {"walltime", "step", "value"}  # Of a CSV that TensorBoard exports, folded.
MONITOR_KEYS = ("r", "l", "t")  # The return, length and time of an episode.
TEXT_SAMPLE_KEYS = {"prompt", "completion", "messages", "input"}  # A language model's rollouts.
RECOGNIZED_COLUMNS = set(map(fold, (*AXIS_KEYS, *ENV_KEYS, *SEED_KEYS, *RESULT_KEYS)))

LIKE_A_RETURN = re.compile(r"return|reward|rew(?![a-z])|EpRe[tw]|score|success|^value$", re.I)
NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.I)
VERL_LINE = r"step:(\d+)( - [^\s:]+:.+)"
JSON_KEY = re.compile(r'"([^"\n]{1,200})"\s*:\s*(\[?)')  # A key, and the bracket if a list follows.
SEED_LABEL = re.compile(
    r"(?<![a-z])(?:seed|run|trial|rep|repeat)[-_=#: ]*(\d{1,18})(?![\d.])", re.I
)
CHECKPOINT_FOLDER = re.compile(r"(?:^|/)checkpoint-(\d+)(?=/|$)")


class AmbiguityError(UserError):
    """The logs can be read in more than one way, and the user must say which. No run has failed."""


class AmbiguousStepError(AmbiguityError):
    """The user must name the step column. `candidates` lists the plausible ones."""

    def __init__(self, message: str, candidates: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


class Points(NamedTuple):
    """The values of one key in one file, in the order in which they were written."""

    steps: np.ndarray
    values: np.ndarray
    times: np.ndarray | None = None  # In seconds.
    step_key: str = "step"  # The column that the steps came from.
    counters: Mapping[str, float] = {}  # Each column that could be the step, with its maximum.
    ends_empty: bool = False  # The NaNs at the end were empty cells, and not written as NaN.


@dataclass
class ParsedLog:
    """All the series in one log file."""

    path: Path
    series: dict[str, Points] = field(default_factory=dict)
    # An error for each key that cannot be read. It is raised only if that key is scored.
    problems: dict[str, UserError] = field(default_factory=dict)
    # The Unix time at which the log began. If None, times are relative to the start of the run.
    started: float | None = None


class FilePart(NamedTuple):
    """One run in a file that holds several, with what the file says about that run."""

    read: Callable[[ReadOptions], ParsedLog]
    env_id: str | None = None
    seed: int | None = None
    name: str | None = None  # Parsed like a folder's name, so it may give the env and the seed.
    settings: Mapping[str, Any] = {}
    state: Mapping[str, Any] = {}  # Values for the `failure` and `unfinished` fields of its `Run`.
    location: str = ""  # Where it is in the file. Parts in different locations are different runs.


class LogFormat(NamedTuple):
    """A log format: how its files are named, and where its reader is."""

    module: str
    # The module has read_NAME(paths, options), and split_NAME if a file may hold several runs.
    name: str
    path_regex: str
    # A folder's runs are defined by its files of the lowest rank. Other files only add to them.
    rank: int
    # Users choose these files' names, so a name may identify a run and the content may be anything.
    is_named_freely: bool = True

    def function(self, verb: str = "read") -> Any:
        """Return the format's function VERB_NAME, or None if it has none.

        The module is imported only now, because most readers are slow to import.
        """
        module = importlib.import_module(f"{__package__}.{self.module}")
        return getattr(module, f"{verb}_{self.name}", None)


_JSON_LINES_PATH = r"\.(jsonl|ndjson)$|/(progress|result|metrics)\.json$"
_HISTORY_PATH = r"/(trainer_state|info)\.json$"
_MLFLOW_PATH = r"/mlflow\.db$|/\w{32}/meta\.yaml$"
# If several of a run's files have the same key, the format that comes first here is used.
FORMATS = (
    PRINTED := LogFormat("printed", "printed", r"\.(log|out|txt)$", 0),  # Needs a log_pattern.
    EVENTS := LogFormat("events", "events", r"tfevents[^/]*$", 0, is_named_freely=False),
    LogFormat("csv_logs", "csv", r"/(metrics|progress)[^/]*\.csv$|/progress\.txt$", 0),
    MONITOR := LogFormat("sb3", "monitors", r"monitor\.csv$", 0),
    LogFormat("sb3", "evaluations", r"/evaluations[^/]*\.npz$", 1, is_named_freely=False),
    SCALARS := LogFormat("csv_logs", "scalars", r"/scalars/.+\.csv$", 1, is_named_freely=False),
    JSON_LINES := LogFormat("json_logs", "json", _JSON_LINES_PATH, 1),
    HISTORY := LogFormat("json_logs", "json", _HISTORY_PATH, 1, is_named_freely=False),
    TENSORBOARD_CSV := LogFormat("csv_logs", "download", r"-tag-[^/]+\.csv$", 1),
    WANDB_CSV := LogFormat("csv_logs", "chart", r"/wandb_export[^/]*\.csv$", 3),
    WANDB_FILE := LogFormat("wandb_file", "wandb", r"\.wandb$", 2, is_named_freely=False),
    MLFLOW := LogFormat("mlflow", "mlflow", _MLFLOW_PATH, 2, is_named_freely=False),
    CONSOLE := LogFormat("printed", "console", PRINTED.path_regex, 2),
    OTHER_TABLE := LogFormat("csv_logs", "csv", r"\.[ct]sv$", 3),
    OTHER_JSON := LogFormat("json_logs", "json", r"\.json$", 3),
    ARRAY := LogFormat("arrays", "array", r"\.npy$", 4),
)


class LogFile(NamedTuple):
    """A file that has been recognized as a log, but not yet parsed."""

    path: Path
    format: LogFormat
    columns: tuple[str, ...] = ()  # The column names or JSON keys near the top of the file.
    first_line: str = ""  # In a Monitor file, this names the environment.
    part: FilePart | None = None  # Set if this stands for only one of the file's runs.


class TableHeader(NamedTuple):
    """The position, separator and column names of a text table's header."""

    line: int  # Counted from 0.
    separator: str
    names: list[str]

    @property
    def is_data(self) -> bool:
        """Whether this line is really the first row of a table that has no header."""
        return all(NUMBER.fullmatch(name) for name in self.names[:2])


# Helpers for readers


def continuous_clock(times: np.ndarray) -> np.ndarray:
    """Return elapsed times that keep increasing, from a clock that resets at each resume."""
    time_before_reset = np.where(times[1:] < times[:-1] / 2, times[:-1], 0)
    return times + np.concatenate([[0], time_before_reset.cumsum()])


def require_size_limit(path: Path) -> None:
    """Raise if a file is too large to read into memory."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UserError(
            f"{path} is {size / 2**30:.1f} GiB, and the limit for a log is 2 GiB. Log less often."
        )


def read_text(path: Path, errors: str = "strict") -> str:
    """Return a UTF-8 file's text, without the NUL bytes that a power cut can leave at its end."""
    require_size_limit(path)
    try:
        return path.read_text("utf-8-sig", errors).rstrip("\0")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8').") from None


def matching_columns(columns: Iterable[str], keys: Iterable[str]) -> list[str]:
    """Return the columns that match any of `keys`, in the order of `keys`, ignoring spelling.

    Columns that match only after a prefix, such as `train/step` for `step`, come last.
    """
    key_ranks = {_normalized(key): rank for rank, key in enumerate(keys)}
    column_ranks = {}
    for column in columns:
        if (full_name := _normalized(column)) in key_ranks:
            column_ranks[column] = key_ranks[full_name]
        elif (last_part := _normalized(column.rpartition("/")[2])) in key_ranks:
            column_ranks[column] = key_ranks[last_part] + len(key_ranks)
    return sorted(column_ranks, key=column_ranks.__getitem__)


def _normalized(name: str) -> str:
    """Return a name without case or spacing, except that W&B's `_step` stays apart from `step`."""
    return name if name.startswith("_") else fold(name)


def counts_iterations(step_key: str) -> bool:
    """Return whether a step column counts rows, iterations or episodes, and not env steps."""
    return bool(matching_columns([step_key], (ROWS, *ITERATION_KEYS)))


def seed_in_label(label: str) -> int | None:
    """Return the seed that a label such as `Seed 3`, `run_3` or `3` consists of, or None."""
    match = SEED_LABEL.fullmatch(label) or re.fullmatch(r"(\d{1,18})", label)
    return int(match[1]) if match else None


def seed_columns(columns: Iterable[str]) -> dict[str, tuple[int, str]]:
    """Map each column that belongs to one seed to that seed and the rest of the column's name.

    `Seed 2` gives `(2, "")`, and `reward_seed2` gives `(2, "reward")`. The result is empty unless
    the table has a column for each of several seeds.
    """
    names = [name for name in columns if name]
    if usual_return(names) or any(fold(name) in map(fold, SEED_KEYS) for name in names):
        return {}
    placing_columns = matching_columns(names, (*AXIS_KEYS, *ENV_KEYS))
    others_are_numbered = all(name.isdecimal() or name in placing_columns for name in names)
    labels = {}
    for name in names:
        if match := SEED_LABEL.search(name):
            labels[name] = int(match[1]), SEED_LABEL.sub("", name).strip(" _-/:.()[]")
        elif others_are_numbered and name.isdecimal():
            labels[name] = int(name), ""
    return labels if len({seed for seed, _ in labels.values()}) > 1 else {}


def find_header(lines: list[str]) -> TableHeader | None:
    """Return the header of a text table, which may have titles and comments above it.

    Of the lines above the first row of numbers, it is the widest that has a recognized column
    name, or else simply the widest.
    """
    candidates: list[TableHeader] = []
    for index, line in enumerate(lines[:MAX_HEADER_LINES]):
        if not line.strip(SEPARATORS + ' "\0') or line.lstrip('"').startswith("#"):
            continue
        unquoted_text = re.sub(r'"[^"]*"', "", line)
        separator = max(SEPARATORS, key=unquoted_text.count)
        candidate = TableHeader(index, separator, split_cells(line, separator))
        if candidate.is_data and len(candidate.names) > 1:
            candidates = candidates or [candidate]
            break
        candidates.append(candidate)
        if len(set(candidate.names)) > 3 and _has_recognized_column(candidate):
            break
    return max(
        candidates,
        key=lambda header: (_has_recognized_column(header), len(set(header.names))),
        default=None,
    )


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of one CSV line, without quotes or surrounding spaces."""
    line = line[: csv.field_size_limit()].replace("\0", "")
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _has_recognized_column(header: TableHeader) -> bool:
    names = set(map(fold, header.names))
    return bool(names & RECOGNIZED_COLUMNS) or names >= set(MONITOR_KEYS)


# Detecting a file's format


def format_by_name(path: str, printed: bool) -> LogFormat | None:
    """Return the first format whose file names match the path. `printed` allows only PRINTED."""
    for log_format in FORMATS:
        is_allowed = (log_format is PRINTED) == printed
        if is_allowed and re.search(log_format.path_regex, f"/{path.lower()}"):
            return log_format
    return None


def classify(path: Path, printed: bool = False, named_by_user: bool = False) -> LogFile | None:
    """Detect a file's format from its name and first lines, and return None if it is not a log.

    A file that the user named may have any name, and is accepted on weaker evidence.
    """
    log_format = format_by_name(str(path), printed)
    if not log_format and named_by_user and printed:
        log_format = PRINTED
    elif not log_format and named_by_user:
        log_format = MLFLOW if _read_start(path, 6) == "SQLite" else CONSOLE
    if not log_format or path.name.startswith("._"):  # macOS adds ._NAME beside files it copies.
        return None
    # Sacred keeps a run.json beside its info.json, and PyMARL's version has keys that end in _T.
    is_lone_info = path.name == "info.json" and not path.with_name("run.json").exists()
    if log_format is HISTORY and is_lone_info and '_T"' not in _read_start(path, LONG_SNIFF_BYTES):
        log_format = OTHER_JSON
    if not log_format.is_named_freely or log_format in (PRINTED, ARRAY):
        return LogFile(path, log_format)
    if log_format is CONSOLE and re.search(VERL_LINE, _read_start(path, LONG_SNIFF_BYTES)):
        return LogFile(path, log_format)
    if log_format is CONSOLE and not named_by_user:
        return None
    start = _read_start(path, SNIFF_BYTES)
    if log_format.name == "json" or (log_format is CONSOLE and re.match(r'[\s\[]*\{\s*"', start)):
        return _classify_json(path, log_format, start, named_by_user)
    return _classify_table(path, log_format, start.split("\n", MAX_HEADER_LINES), named_by_user)


def _classify_json(
    path: Path, log_format: LogFormat, start: str, named_by_user: bool
) -> LogFile | None:
    """Return a JSON file as a log if its first characters show curves, and not only settings."""
    key_uses = JSON_KEY.findall(start)
    columns = tuple(dict.fromkeys(key for key, _ in key_uses))
    if log_format is JSON_LINES and (path.suffix != ".json" or re.match(r'\s*\{ *"', start)):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            first_record = {**json.loads(start.partition("\n")[0])}
            step_keys = matching_columns(first_record, AXIS_KEYS)
            if any(not isinstance(first_record[key], list) for key in step_keys):
                columns = tuple(first_record)  # The record is a row, so nested keys are no columns.
        is_log = bool(start) and not TEXT_SAMPLE_KEYS.intersection(columns)
    else:
        log_format, step_keys = OTHER_JSON, matching_columns(columns, AXIS_KEYS)
        # In a file of settings, a key such as `steps` appears once and holds one number.
        has_many_steps = any(
            (key, "[") in key_uses or key_uses.count((key, "")) > 2 for key in step_keys
        )
        has_list, has_seed_keys = "[" in start, any(map(SEED_LABEL.fullmatch, columns))
        is_log = (has_list and has_many_steps) or (has_seed_keys and (has_list or bool(step_keys)))
    return LogFile(path, log_format, columns) if is_log or named_by_user else None


def _classify_table(
    path: Path, log_format: LogFormat, lines: list[str], named_by_user: bool
) -> LogFile | None:
    """Return a text table as a log, in the format that its header indicates, or else None."""
    header = find_header(lines)
    columns = tuple(header.names) if header else ()
    if log_format is CONSOLE:  # A text file is a table if most lines below a header have numbers.
        rows = [split_cells(line, header.separator) for line in lines[:-1] if header and line]
        numeric_rows = sum(any(map(NUMBER.fullmatch, row)) for row in rows)
        if any(map(NUMBER.fullmatch, columns)) or 2 * numeric_rows < max(1, len(rows)):
            return None
    may_be_d3rlpy = path.stem == "environment" or path.with_name("params.json").exists()
    if header and header.is_data and len(columns) == 3 and may_be_d3rlpy:
        return LogFile(path, SCALARS)
    folded_columns = set(map(fold, filter(None, columns)))
    has_step = matching_columns(columns, STEP_KEYS)
    # An export that still has its file name is recognized even if columns were added or moved.
    is_chart = (columns[1:] and all(" - " in column for column in columns[1:] if column)) or (
        log_format is WANDB_CSV and any(" - " in column for column in columns)
    )
    is_download = folded_columns == DOWNLOAD_COLUMNS or (
        log_format is TENSORBOARD_CSV
        and folded_columns > DOWNLOAD_COLUMNS
        and not matching_columns(columns, [*SEED_KEYS, *ENV_KEYS])
    )
    if folded_columns >= set(MONITOR_KEYS):
        log_format = MONITOR
    elif is_chart:
        log_format = WANDB_CSV
    elif is_download:
        log_format = TENSORBOARD_CSV
    elif log_format.name != "csv" and (log_format is not MONITOR or has_step):
        log_format = OTHER_TABLE
    has_curve_columns = (
        matching_columns(columns, AXIS_KEYS)
        or any(map(LIKE_A_RETURN.search, columns))
        or seed_columns(columns)
    )
    if log_format is OTHER_TABLE and columns and not has_curve_columns and not named_by_user:
        return None
    # Excel's `sep=,` line may come before a Monitor file's comment.
    first_line = next((line for line in lines if not line.startswith("sep=")), "")
    return LogFile(path, log_format, columns, first_line[:1000])


def _read_start(path: Path, size: int) -> str:
    """Return a file's first characters. Errors are ignored, since its reader will report them."""
    with contextlib.suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(size)
    return ""


def without_earlier_checkpoints(files: list[LogFile]) -> list[LogFile]:
    """Keep only the latest copy of each Hugging Face Trainer's history.

    Every `checkpoint-N` folder repeats the history so far, and so does the final state.
    """

    def checkpoint_step(file: LogFile) -> float:
        checkpoint = CHECKPOINT_FOLDER.search(str(file.path))
        return float(checkpoint[1] if checkpoint else "inf")

    latest_copies = {
        CHECKPOINT_FOLDER.sub("", f"/{file.path}"): file.path
        for file in sorted(files, key=checkpoint_step)
    }
    kept_paths = set(latest_copies.values())
    return [file for file in files if file.format is not HISTORY or file.path in kept_paths]

"""What is known of logs: the names of their columns, their formats, and what they are read into."""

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

MAX_BYTES = 2 * 2**30  # of a file that is read whole
ROWS = "rows"  # as a step key: count the values, since nothing says which step they are at
EPISODE_LENGTHS = "l"  # as a step key: their running sum, in Monitor files
# Steps in the environment. Where a table has several, the first counts.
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
# These count something else, and serve where nothing counts steps.
COUNTER_KEYS = (
    *("training_iteration", "iteration", "iterations", "iter", "itr", "epoch", "epochs"),
    *("update", "updates", "nupdates", "episode", "episodes", "generation"),
)
AXIS_KEYS = (*STEP_KEYS, *COUNTER_KEYS)
TIME_KEYS = (
    *("time_total_s", "time_elapsed", "total_time", "_runtime", "wall_time", "walltime_seconds"),
    *("elapsed_time", "elapsed", "Time", "seconds", "duration", "timestamp", "_timestamp"),
)
ENV_KEYS = ("env_id", "env", "env_name", "environment", "task", "task_name", "game")
SEED_KEYS = ("seed", "random_seed")
REPEAT_KEYS = ("run", "trial", "repeat", "rep")
MONITOR_KEYS = ("r", "l", "t")
LIKE_A_RETURN = re.compile(r"return|reward|rew(?![a-z])|EpRe[tw]|score|success|^value$", re.I)
HEAD_BYTES = 2**18
CONSOLE_WITHIN_BYTES = 2**24
SEPARATORS = ",;\t|"
WITHIN_LINES = 50
KNOWN = set(map(fold, (*AXIS_KEYS, *ENV_KEYS, *SEED_KEYS, *RESULT_KEYS)))
NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.I)
CONSOLE_LINE = r"step:(\d+)( - [^\s:]+:.+)"  # verl's
JSON_KEY = re.compile(r'"([^"\n]{1,200})"\s*:\s*(\[?)')
SAMPLE_KEYS = {"prompt", "completion", "messages", "input"}  # of a language model's text
SEED_LABEL = re.compile(
    r"(?<![a-z])(?:seed|run|trial|rep|repeat)[-_=#: ]*(\d{1,18})(?![\d.])", re.I
)
CHECKPOINT = re.compile(r"(?:^|/)checkpoint-(\d+)(?=/|$)")


class Question(UserError):
    """Logs that can be read in two ways. Only the user knows which, so no run has failed."""


class StepQuestion(Question):
    def __init__(self, message: str, candidates: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


class Points(NamedTuple):
    """One key of one file, in the order in which it was written."""

    steps: np.ndarray
    values: np.ndarray
    times: np.ndarray | None = None  # in seconds
    step_key: str = "step"
    counters: Mapping[str, float] = {}  # a table's columns that could be the step, and their ends
    ends_empty: bool = False  # its last NaNs stand for empty cells


@dataclass
class Log:
    path: Path
    series: dict[str, Points] = field(default_factory=dict)
    problems: dict[str, UserError] = field(default_factory=dict)  # raised if that key is scored
    started: float | None = None  # where times are Unix times; otherwise they count from the start


class Part(NamedTuple):
    """One run in a file that holds several, and what the file says of it."""

    read: Callable[[ReadOptions], Log]
    env_id: str | None = None
    seed: int | None = None
    name: str | None = None  # which may hold both, as a folder's name would
    settings: Mapping[str, Any] = {}
    state: Mapping[str, Any] = {}  # a `Run`'s `failure` and `unfinished`
    location: str = ""  # where it is in the file; parts in different locations are different runs


def continued(clock: np.ndarray) -> np.ndarray:
    """A clock that starts again at each resume, as one that goes on."""
    stopped_at = np.where(clock[1:] < clock[:-1] / 2, clock[:-1], 0)
    return clock + np.concatenate([[0], stopped_at.cumsum()])


def require_small(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UserError(f"{path} is {size / 2**30:.1f} GiB, and may be 2 GiB. Log less often.")


def read_text(path: Path, errors: str = "strict") -> str:
    require_small(path)
    try:
        return path.read_text("utf-8-sig", errors).rstrip("\0")  # a power cut leaves zeros
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8').") from None


def among(columns: Iterable[str], keys: Iterable[str]) -> list[str]:
    """The columns that are one of `keys`, in that order; and then those such as `train/KEY`."""
    ranks = {_folded(key): rank for rank, key in enumerate(keys)}
    found = {}
    for column in columns:
        if (whole := _folded(column)) in ranks:
            found[column] = ranks[whole]
        elif (last := _folded(column.rpartition("/")[2])) in ranks:
            found[column] = ranks[last] + len(ranks)
    return sorted(found, key=found.__getitem__)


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
    labels = {}
    are_numbered = all(name.isdecimal() or among([name], (*AXIS_KEYS, *ENV_KEYS)) for name in names)
    for name in names:
        if match := SEED_LABEL.search(name):
            labels[name] = int(match[1]), SEED_LABEL.sub("", name).strip(" _-/:.()[]")
        elif are_numbered and name.isdecimal():
            labels[name] = int(name), ""
    return labels if len({seed for seed, _ in labels.values()}) > 1 else {}


def is_count(step_key: str) -> bool:
    """Whether it counts rows, iterations or the like, and so not steps."""
    return bool(among([step_key], (ROWS, *COUNTER_KEYS)))


def _folded(name: str) -> str:
    return name if name.startswith("_") else fold(name)  # W&B's `_step` is not `step`


class Format(NamedTuple):
    module: str
    name: str  # it has read_NAME(paths, options), and split_NAME if a file may hold several runs
    path: str  # a regular expression
    rank: int  # a folder's runs are those with files of the lowest rank; others add to them
    is_text: bool = True  # a table or the like, which people name as they please

    def function(self, verb: str = "read") -> Any:
        """None if it has no such function. Most modules are slow to import."""
        module = importlib.import_module(f"{__package__}.{self.module}")
        return getattr(module, f"{verb}_{self.name}", None)


_JSON_LINES = r"\.(jsonl|ndjson)$|/(progress|result|metrics)\.json$"
# Where several of a run's files have a key, the first format here counts.
FORMATS = (
    PRINTED := Format("printed", "printed", r"\.(log|out|txt)$", 0),  # only with a log_pattern
    EVENTS := Format("events", "events", r"tfevents[^/]*$", 0, is_text=False),
    Format("csv_logs", "csv", r"/(metrics|progress)[^/]*\.csv$|/progress\.txt$", 0),
    MONITOR := Format("sb3", "monitors", r"monitor\.csv$", 0),
    Format("sb3", "evaluations", r"/evaluations[^/]*\.npz$", 1, is_text=False),
    SCALARS := Format("csv_logs", "scalars", r"/scalars/.+\.csv$", 1, is_text=False),
    JSON_LINES := Format("json_logs", "json", _JSON_LINES, 1),
    HISTORY := Format("json_logs", "json", r"/(trainer_state|info)\.json$", 1, is_text=False),
    TENSORBOARD_CSV := Format("csv_logs", "download", r"-tag-[^/]+\.csv$", 1),
    WANDB_CSV := Format("csv_logs", "chart", r"/wandb_export[^/]*\.csv$", 3),
    WANDB_FILE := Format("wandb_file", "wandb", r"\.wandb$", 2, is_text=False),
    MLFLOW := Format("mlflow", "mlflow", r"/mlflow\.db$|/\w{32}/meta\.yaml$", 2, is_text=False),
    CONSOLE := Format("printed", "console", PRINTED.path, 2),
    OTHER_TABLE := Format("csv_logs", "csv", r"\.[ct]sv$", 3),
    OTHER_JSON := Format("json_logs", "json", r"\.json$", 3),
    ARRAY := Format("arrays", "array", r"\.npy$", 4),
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
    if not found.is_text or found in (PRINTED, ARRAY):
        return LogFile(path, found)
    if found is CONSOLE and re.search(CONSOLE_LINE, _head(path, CONSOLE_WITHIN_BYTES)):
        return LogFile(path, found)
    if found is CONSOLE and not is_named:
        return None
    head = _head(path, HEAD_BYTES)
    if found.name == "json" or (found is CONSOLE and re.match(r'[\s\[]*\{\s*"', head)):
        return _as_json(path, found, head, is_named)
    return _as_table(path, found, head.split("\n", WITHIN_LINES), is_named)


def _as_json(path: Path, kind: Format, head: str, is_named: bool) -> LogFile | None:
    keys = JSON_KEY.findall(head)
    columns = tuple(dict.fromkeys(key for key, _ in keys))
    if kind is JSON_LINES and (path.suffix != ".json" or re.match(r'\s*\{ *"', head)):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            first = {**json.loads(head.partition("\n")[0])}
            is_row = any(not isinstance(first[key], list) for key in among(first, AXIS_KEYS))
            columns = tuple(first) if is_row else columns  # without nested ones
        is_log = bool(head) and not SAMPLE_KEYS.intersection(columns)
    else:  # among settings a step stands once, and is one number
        kind, steps = OTHER_JSON, among(columns, AXIS_KEYS)
        is_log = "[" in head and any((s, "[") in keys or keys.count((s, "")) > 2 for s in steps)
        has_seed_keys = any(map(SEED_LABEL.fullmatch, columns))
        is_log |= has_seed_keys and ("[" in head or bool(steps))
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
    elif kind.name != "csv" and (kind is not MONITOR or among(columns, STEP_KEYS)):
        kind = OTHER_TABLE
    is_log = among(columns, AXIS_KEYS) or any(map(LIKE_A_RETURN.search, columns))
    is_log = is_log or bool(seed_columns(columns))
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
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _has_known_name(header: Header) -> bool:
    names = set(map(fold, header.names))
    return bool(names & KNOWN) or names >= set(MONITOR_KEYS)

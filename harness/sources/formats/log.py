"""What every format reads a file into, and what RL libraries call its columns."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import fold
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
    *("num_frames", "agent_steps", "actor_steps"),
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


def is_count(step_key: str) -> bool:
    """Whether it counts rows, iterations or the like, and so not steps."""
    return bool(among([step_key], (ROWS, *COUNTER_KEYS)))


def _folded(name: str) -> str:
    return name if name.startswith("_") else fold(name)  # W&B's `_step` is not `step`

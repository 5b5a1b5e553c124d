"""What the harness asks of a run, and the files in which the probe answers.

A lane is a folder that belongs to one launch of the command. Its file `current` names the folder
of the experiment to run, which has:

| File | Written by | Holds |
|---|---|---|
| `experiment` | The harness | An `Experiment` |
| `env-NAME` | The process of each env | An `ENV_EVENT` for each observation |
| `facts` | Any process | Lines of JSON: a kind and its details |
| `batches` | The process that learns | A marshalled entry for each backward pass |
| `stopped` | The probe | Why it ended the run |
| `exit` | The fork server | The exit status |

Everything is written at once, since a run ends without warning.
"""

from __future__ import annotations

import json
import marshal
import os
import struct
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

# How an env came to an observation.
RESET, STEP, TERMINATED, TRUNCATED = range(4)
# That, a digest of the action that led there, and a checksum of a real env's observation.
ENV_EVENT = struct.Struct("<BfI")
ENV_PREFIX = "env-"
MOST_OPEN_FILES = 32  # a script may have more envs than it may have open files
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Recording:
    """The settings from which each env's recorded episodes follow."""

    variant: int = 0  # chooses the episodes' lengths and endings
    truncates: bool = True
    time_limit: int | None = None  # if given, each episode is truncated after so many steps
    code_part: int = 0  # the one number of each code that a discrete observation shows


@dataclass(frozen=True)
class Experiment:
    """One run of the script."""

    recording: Recording | None = None  # None leaves the real env in place
    # By env, the numbers of the observations to edit, and of those after which to edit the reward.
    edited_observations: dict[str, list[int]] = field(default_factory=dict)
    edited_rewards: dict[str, list[int]] = field(default_factory=dict)
    updates: int | None = None  # when to stop; by default, once enough has been seen
    min_steps: int = 0  # of each env, for that
    is_passive: bool = False  # the probe only counts the updates, and lets them happen
    seeds_generators: bool = True
    inspects: bool = False  # whether to look for the faults that can be seen directly
    explores_env: bool = False  # only play the real env at random, to see how its episodes end
    repaired_broadcast: str | None = None  # the FILE:LINE at which to match the shapes

    def save(self, folder: str) -> None:
        write_file(os.path.join(folder, "experiment"), json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: str) -> Experiment:
        fields = json.loads(read_file(os.path.join(folder, "experiment")) or "")
        recording = fields.pop("recording")
        return cls(recording and Recording(**recording), **fields)


def write_file(path: str, text: str) -> None:
    """Write a file so that no reader sees only a part of it."""
    draft = f"{path}.{os.getpid()}"
    with open(draft, "w") as file:
        file.write(text)
    os.replace(draft, path)


def read_file(path: str) -> str | None:
    try:
        with open(path) as file:
            return file.read()
    except FileNotFoundError:
        return None


class Capture:
    """The probe's end of one experiment."""

    def __init__(self, folder: str) -> None:
        self.folder, self.experiment = folder, Experiment.load(folder)
        self.facts: set[str] = set()
        self.open_files: dict[str, int] = {}

    def append(self, name: str, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        file = self.open_files.get(name) or os.open(f"{self.folder}/{name}", flags, 0o600)
        os.write(file, data)
        if name in self.open_files or len(self.open_files) < MOST_OPEN_FILES:
            self.open_files[name] = file
        else:
            os.close(file)

    def add_fact(self, kind: str, /, **details: Any) -> None:
        line = json.dumps([kind, details]) + "\n"
        if line not in self.facts:
            self.facts.add(line)
            self.append("facts", line.encode())

    def add_batch(self, batch: dict[str, Any]) -> None:
        self.append("batches", marshal.dumps(batch, 2))

    def observation_counts(self) -> dict[str, int]:
        """Return how many observations each env has given so far, in whichever process it is."""
        with os.scandir(self.folder) as entries:
            return {
                entry.name[len(ENV_PREFIX) :]: entry.stat().st_size // ENV_EVENT.size
                for entry in entries
                if entry.name.startswith(ENV_PREFIX)
            }

    def has_learner(self) -> bool:
        return os.path.exists(f"{self.folder}/has-learner")

    def announce_learner(self) -> None:
        self.append("has-learner", b"")

    def stop(self, reason: str) -> NoReturn:
        """End the run. An exception would let the script save its model or evaluate it first."""
        write_file(f"{self.folder}/stopped", reason)
        os._exit(0)

    def write_exit_status(self, exit_status: int) -> None:
        write_file(f"{self.folder}/exit", str(exit_status))


def wait_for_experiment(lane: str) -> Capture:
    """Return the lane's current experiment, as soon as it has one that is not over."""
    while True:
        folder = read_file(f"{lane}/current")
        if folder and not os.path.exists(f"{folder}/exit"):
            return Capture(folder)
        time.sleep(POLL_SECONDS)

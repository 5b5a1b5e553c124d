"""The manifest: what a stored run is. docs/store.md describes the format."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, get_args

from harness.errors import UserError
from harness.runs import DEFAULT_MARGIN, DEFAULT_METRIC, missing_metric

FORMAT_VERSION = 1

Status = Literal[
    "queued",
    "running",
    "finished",
    "crashed",
    "timeout",
    "killed",
    "preempted",
    "lost",
    "cancelled",
]
ACTIVE = ("queued", "running")
MACHINE_FAULTS = ("killed", "preempted", "lost")


class NewerFormatError(UserError):
    pass


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Manifest:
    id: str
    command: str  # without the env id and seed
    env_id: str
    seed: int
    tags: list[str]
    created: str
    status: Status = "queued"
    reason: str | None = None
    exit_status: int | None = None
    started: str | None = None
    ended: str | None = None
    attempt: int = 1
    describe: str | None = None
    commit: str | None = None
    code: str | None = None  # git's hash of the tree that ran, uncommitted changes included
    diff: str = ""
    directory: str = "."  # where the command ran, from the repository's root
    scripts: str = ""  # a hash of the scripts that the command names outside that tree
    setup: str | None = None
    variables: str | None = None  # with --tag, a hash of the environment: it may be what differs
    packages: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    metric: str = DEFAULT_METRIC
    step_key: str | None = None
    margin: float = DEFAULT_MARGIN
    score_range: list[float] | None = None
    logged: list[str] | None = None  # the metrics that a finished run has, once a launcher looked
    slurm_batch: str | None = None
    slurm_task: int | None = None
    uploaded: bool = False

    @property
    def work(self) -> tuple[str | None, ...]:
        """Runs may be pooled only if this is equal."""
        return (self.command, self.code, self.directory, self.scripts)

    @property
    def seconds(self) -> float | None:
        if not self.started or not self.ended:
            return None
        return (
            datetime.fromisoformat(self.ended) - datetime.fromisoformat(self.started)
        ).total_seconds()

    @property
    def succeeded(self) -> bool:
        return self.status == "finished" and not self.failure

    @property
    def failure(self) -> str | None:
        if self.status == "finished" and self.logged is not None and self.metric not in self.logged:
            return missing_metric(self.metric, self.logged)
        if self.status in (*ACTIVE, "finished", "cancelled"):
            return None
        return self.reason or self.status

    def encode(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, place: object) -> "Manifest":
        """Raises ValueError if it is damaged."""
        fields = json.loads(data)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{place} was written by a newer curvediff (format {version}; this one reads up "
                f"to {FORMAT_VERSION}). Upgrade curvediff. Nothing was changed."
            )
        known = {name: value for name, value in fields.items() if name in _CHECKS}
        wrong = [name for name, value in known.items() if not _CHECKS[name](value)]
        if bad := wrong or sorted(_ESSENTIALS - known.keys()):
            raise ValueError(f"`{bad[0]}` is missing or not of the right kind")
        return cls(**known)


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _or_null(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or is_valid(value)


def _is_names(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value)


def _is_time(value: Any) -> bool:
    return type(value) is str and datetime.fromisoformat(value).tzinfo is not None


def _is_range(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and all(map(_is(int, float), value))


_ESSENTIALS = {"id", "command", "env_id", "seed", "tags", "created", "status"}
# Any field that is not named here is text or null.
_CHECKS = {entry.name: _or_null(_is(str)) for entry in dataclasses.fields(Manifest)} | {
    **dict.fromkeys(
        ("id", "command", "env_id", "diff", "directory", "scripts", "metric"), _is(str)
    ),
    **dict.fromkeys(("seed", "attempt"), _is(int)),
    **dict.fromkeys(("exit_status", "slurm_task"), _or_null(_is(int))),
    **dict.fromkeys(("packages", "hardware"), _is(dict)),
    **dict.fromkeys(("started", "ended"), _or_null(_is_time)),
    "created": _is_time,
    "tags": _is_names,
    "status": get_args(Status).__contains__,
    "margin": lambda value: type(value) is float and 0 < value < 1,
    "score_range": _or_null(_is_range),
    "logged": _or_null(_is_names),
    "uploaded": _is(bool),
}


def latest_attempts(runs: list[Manifest]) -> dict[tuple[str, int], Manifest]:
    """The run that counts for each environment and seed: a good one, without --tag, and new."""

    def rank(run: Manifest) -> tuple[bool, bool, str]:
        return run.succeeded, run.succeeded and not run.variables, run.created

    order = sorted(runs, key=rank)
    return {(run.env_id, run.seed): run for run in order}

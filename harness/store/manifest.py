"""The manifest: what a stored run is. docs/store.md describes the format."""

import json
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from harness.base.cases import Case, case_name
from harness.base.errors import UserError
from harness.base.keys import Fraction, ScoreRange
from harness.base.metrics import (
    DEFAULT_MARGIN,
    DEFAULT_METRIC,
    Metric,
    Metrics,
    missing_metric,
    usual_return,
)
from harness.base.runs import CaseSeed
from harness.base.suite import DEFAULT_GUARD, Gate, LogPattern, Restarts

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


def _require_time_zone(text: str) -> str:
    if datetime.fromisoformat(text).tzinfo is None:
        raise ValueError
    return text


Time = Annotated[str, AfterValidator(_require_time_zone)]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


class Manifest(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    id: str
    command: str  # without the env id and seed
    command_name: str = ""
    arguments: str = ""  # the end of the command, if an ablation added it
    env_id: str
    seed: int
    tags: list[str]
    created: Time
    status: Status
    reason: str | None = None
    exit_status: int | None = None
    started: Time | None = None
    ended: Time | None = None
    attempt: int = 1
    describe: str | None = None
    also_describe: list[str] = []  # git's later names for the same code, among the tags
    commit: str | None = None
    code: str | None = None  # git's hash of the tree that ran, uncommitted changes included
    program: str | None = None  # a hash of that tree without the files that the suite ignores
    also_code: list[str] = []  # the latest other trees for which this run was reused
    diff: str = ""  # the uncommitted changes, unless `diff_blob` has them
    diff_blob: str | None = None
    trace: str | None = None  # the blob that says what the run read and wrote
    directory: str = "."  # where the command ran, from the repository's root
    scripts: str = ""  # a hash of the scripts that the command names outside that tree
    setup: str | None = None
    variables: str | None = None  # with --tag, a hash of the environment: it may be what differs
    suite_variables: dict[str, str] = {}
    packages: dict[str, Any] = {}
    imports: str | None = None  # a hash of the folders outside the code that Python imports from
    hardware: dict[str, Any] = {}
    metric: str = DEFAULT_METRIC  # with `margin` and `score_range`, the first of `metrics`
    step_key: str | None = None
    log_pattern: LogPattern | None = None
    restarts: Restarts | None = None
    margin: Fraction = DEFAULT_MARGIN
    score_range: ScoreRange | None = None
    metrics: list[Metric] = []
    gate: Gate = "each"
    guard: Fraction = DEFAULT_GUARD
    watched: bool = False
    logged: list[str] | None = None  # the metrics that a finished run has, once a launcher looked
    contents: str | None = None  # a hash of the folder's listing at that time
    batch: str | None = None  # the run whose process trains this seed, along with its own
    batch_size: int = 1
    slurm_batch: str | None = None
    slurm_task: int | None = None
    uploaded: bool = False

    @property
    def work(self) -> tuple[str | None, ...]:
        """Runs may be pooled only if this is equal."""
        variables = (f"{name}={value}" for name, value in sorted(self.suite_variables.items()))
        return (self.command, self.code, self.directory, self.scripts, *variables)

    @property
    def case(self) -> str:
        return case_name(self.command_name, self.env_id)

    @property
    def scored_by(self) -> Metrics:
        only = Metric.named(self.metric, self.margin).with_(score_range=self.score_range)
        return tuple(self.metrics) or (only,)

    def in_case_among(self, cases: Iterable[Case]) -> "Manifest | None":
        """This run under the name of the case whose command it ran, whatever it was called then."""
        names = [
            c.command_name for c in cases if (c.env_id, c.command) == (self.env_id, self.command)
        ]
        if not names:
            return None
        return self if self.command_name in names else self.with_(command_name=names[0])

    @property
    def is_submitted(self) -> bool:
        """Whether a scheduler has it, so that it runs elsewhere and without a launcher."""
        return self.slurm_batch is not None

    @property
    def is_under_way(self) -> bool:
        """Whether it will come to an end even if no launcher is left."""
        return self.status == "running" or (self.status == "queued" and self.is_submitted)

    @property
    def user_tags(self) -> list[str]:
        return [tag for tag in self.tags if tag not in (self.describe, *self.also_describe)]

    @property
    def blobs(self) -> list[str]:
        return [blob for blob in (self.diff_blob, self.trace) if blob]

    @property
    def seconds(self) -> float | None:
        """For a seed of a batch, its share."""
        if not self.started or not self.ended:
            return None
        taken = datetime.fromisoformat(self.ended) - datetime.fromisoformat(self.started)
        return taken.total_seconds() / max(1, self.batch_size)

    @property
    def succeeded(self) -> bool:
        return self.status == "finished" and not self.failure

    @property
    def failure(self) -> str | None:
        if self.status == "finished" and self.logged is not None:
            for key in [metric.key for metric in self.metrics] or [self.metric]:
                if (key or usual_return(self.logged)) not in self.logged:
                    return missing_metric(key, self.logged)
        if self.status in (*ACTIVE, "finished", "cancelled"):
            return None
        return self.reason or self.status

    def encode(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps(fields, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, place: object) -> "Manifest":
        """Raises ValueError if it is damaged."""
        fields = json.loads(data)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{place} was written by a newer curvediff (format {version}; this one reads up "
                f"to {FORMAT_VERSION}). Upgrade curvediff. Nothing was changed."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise ValueError(f"`{key}` is missing or not of the right kind") from None

    def with_(self, **changes: Any) -> "Manifest":
        return self.model_copy(update=changes)


class Outcome(NamedTuple):
    status: Status
    reason: str | None = None
    exit_status: int | None = None


CANCELLED = Outcome("cancelled", "was cancelled")


def latest_attempts(runs: list[Manifest]) -> dict[CaseSeed, Manifest]:
    """The run that counts for each case and seed: a good one, without --tag, and new."""

    def rank(run: Manifest) -> tuple[bool, bool, str]:
        return run.succeeded, run.succeeded and not run.variables, run.created

    order = sorted(runs, key=rank)
    return {(run.case, run.seed): run for run in order}

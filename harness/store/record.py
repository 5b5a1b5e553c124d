"""The record of one run, and its conversion to and from manifest.json (see docs/store.md)."""

import json
import signal
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timezone
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, TypeAdapter, ValidationError

from harness.base import redaction
from harness.base.cases import Case, case_name
from harness.base.errors import UserError
from harness.base.keys import Fraction
from harness.base.metrics import (
    DEFAULT_MARGIN,
    DEFAULT_METRIC,
    Metric,
    Metrics,
    missing_metric,
    usual_return,
)
from harness.base.runs import CaseSeed
from harness.base.suite import DEFAULT_GUARD, Gate, LogPattern, Restarts, Suite

FORMAT_VERSION = 2
Status = Literal[
    "queued", "running", "finished", "crashed", "timeout", "killed", "preempted", "lost",
    "cancelled",
]  # fmt: skip
ACTIVE = ("queued", "running")
# Failures that are not the script's fault, so the run is tried again.
MACHINE_FAULTS = ("killed", "preempted", "lost")
FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
# The hardware properties that can change a run's floating-point results.
NUMERIC_HARDWARE_KEYS = ("system", "cpu", "gpu", "visible_gpus", "threads")
# The CPU, and the variables that select among its kernels, only change how sums are rounded.
# Another GPU model may also change the precision, as TF32 does, and so shift scores.
ROUNDING_ONLY_KEYS = (
    *("cpu", "threads", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR"),
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES"),
)


def _require_time_zone(text: str) -> str:
    if datetime.fromisoformat(text).tzinfo is None:
        raise ValueError
    return text


Time = Annotated[str, AfterValidator(_require_time_zone)]


def time_at(seconds: float) -> str:
    """Format a Unix time as it is stored: ISO 8601, in UTC."""
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds")


def now() -> str:
    return time_at(time.time())


@dataclass(frozen=True)
class RunSpec:
    """What identifies a run: its command, environment, seed and code."""

    command: str  # Without the env id and the seed.
    env_id: str
    seed: int
    command_name: str = ""
    arguments: str = ""  # The arguments that an ablation appended to the command.
    suite_variables: dict[str, str] = field(default_factory=dict)
    directory: str = "."  # The working directory, relative to the repository's root.
    tree_hash: str | None = None  # The git tree of the code, including uncommitted changes.
    # A hash of that tree without the files that the suite ignores.
    code_hash: str | None = None
    scripts: str = ""  # A hash of any scripts outside that tree that the command names.
    # The code's name from `git describe`.
    describe: str | None = None
    commit: str | None = None
    # The blob that holds the uncommitted changes.
    diff_blob: str | None = None

    @property
    def invocation(self) -> tuple[object, ...]:
        """How the run is started, regardless of the seed and the version of the code."""
        return self.env_id, self.command, self.arguments, self.directory, self.suite_variables

    @property
    def version(self) -> tuple[str | None, str]:
        """The version of the code: the git tree, and any scripts outside it."""
        return self.tree_hash, self.scripts

    @property
    def experiment(self) -> tuple[str | None, ...]:
        """The command, code and variables. Runs can be pooled only if these are equal."""
        variables = (f"{name}={value}" for name, value in sorted(self.suite_variables.items()))
        return (self.command, self.tree_hash, self.directory, self.scripts, *variables)


class FingerprintMismatch(NamedTuple):
    """One difference between what a stored run depended on and what a new run would get."""

    kind: Literal["code", "setup", "packages", "hardware", "variable", "file", "untraced"]
    name: str = ""
    # The stored run's value.
    was: object = None
    # The edit does not change the syntax tree of any file that the run loaded.
    is_cosmetic: bool = False

    @property
    def differs_only_by_rounding(self) -> bool:
        """Whether this difference changes nothing but rounding, and so acts like another seed."""
        return self.kind in ("hardware", "variable") and self.name in ROUNDING_ONLY_KEYS


# The state of each file and variable that a run read.
Inputs = Mapping[tuple[Literal["variable", "file"], str], str | None]


@dataclass(frozen=True)
class Fingerprint:
    """What a run depended on besides its `RunSpec`, such as packages and hardware."""

    setup: str | None = None
    packages: dict[str, Any] = field(default_factory=dict)
    # A hash of the folders on Python's path that are outside the checkout.
    imports: str | None = None
    hardware: dict[str, Any] = field(default_factory=dict)
    # Set for a launch with --tag, where a shell variable may be the only difference.
    environment_hash: str | None = None
    trace: str | None = None  # The name of the blob that holds the run's `Trace`.

    def differences(
        self, other: "Fingerprint", inputs: tuple[Inputs, Inputs]
    ) -> list[FingerprintMismatch]:
        """List the mismatches with another fingerprint, each with this fingerprint's value.

        `inputs` holds the inputs of this run and of the other. A property that only one of them
        recorded does not count.
        """
        mismatches = (
            [FingerprintMismatch("setup", was=self.setup)] if self.setup != other.setup else []
        )
        mismatches += [
            FingerprintMismatch("packages", name, str(self.packages.get(name)))
            for name in sorted(self.packages | other.packages)
            if str(self.packages.get(name)) != str(other.packages.get(name))
        ]
        if self.imports and other.imports and self.imports != other.imports:
            mismatches.append(
                FingerprintMismatch("packages", "the folders on Python's path", self.imports)
            )
        mismatches += [
            FingerprintMismatch("hardware", name, str(self.hardware[name]))
            for name in NUMERIC_HARDWARE_KEYS
            if name in self.hardware.keys() & other.hardware.keys()
            if self.hardware[name] != other.hardware[name]
        ]
        if self.environment_hash and other.environment_hash not in (None, self.environment_hash):
            mismatches.append(
                FingerprintMismatch(
                    "variable", "those of a launch with --tag", self.environment_hash
                )
            )
        own_inputs, other_inputs = inputs
        differing = (
            key
            for key in own_inputs.keys() & other_inputs.keys()
            if own_inputs[key] != other_inputs[key]
        )
        return mismatches + [
            FingerprintMismatch(*key, own_inputs[key]) for key in sorted(differing)
        ]


@dataclass(frozen=True)
class Outcome:
    """A run's status, with details of how it ended if it has."""

    status: Status
    reason: str | None = None
    exit_status: int | None = None
    started: Time | None = None
    ended: Time | None = None
    batch_size: int = 1
    logged: list[str] | None = None  # The metric keys that a finished run logged.
    # A hash of the folder's listing at the time when `logged` was read.
    listing_hash: str | None = None

    @property
    def died_from_fault(self) -> bool:
        """Whether a fault signal ended it. A shell or `uv run` reports signal N as 128 + N."""
        statuses = [status for number in FAULT_SIGNALS for status in (-number, 128 + number)]
        return self.status == "crashed" and self.exit_status in statuses


CANCELLED = Outcome("cancelled", "was cancelled")


@dataclass(frozen=True)
class Scoring:
    """The settings for reading and judging a run, from the suite that launched it.

    Later commands may judge the run with their own settings, but never change these.
    """

    metrics: Metrics = ()  # Empty for the trial run of `init`.
    step_key: str | None = None
    log_pattern: LogPattern | None = None
    restarts: Restarts | None = None
    gate: Gate = "each"
    guard: Fraction = DEFAULT_GUARD
    watched: bool = False

    @classmethod
    def of(cls, case: Case, suite: Suite) -> "Scoring":
        """Return the scoring that a suite gives one of its cases."""
        reading = case.metrics, case.step_key, case.log_pattern, suite.restarts
        return cls(*reading, suite.gate, suite.guard, case.watched)


@dataclass(frozen=True)
class Handle:
    """A reference to a run that continues without its launcher, such as a Slurm job.

    Only the named executor can interpret the address.
    """

    executor: str
    address: str


@dataclass(frozen=True)
class RunRecord:
    """Everything that the store knows about one attempt at a run."""

    id: str
    created: Time
    tags: list[str]
    spec: RunSpec
    fingerprint: Fingerprint = Fingerprint()
    scoring: Scoring = Scoring()
    outcome: Outcome = Outcome("queued")
    attempt: int = 1
    handle: Handle | None = None
    batch: str | None = None  # The id of the run whose process also trains this seed.
    # The tags that are later `git describe` names for the same code.
    also_describe: list[str] = field(default_factory=list)
    # The most recent other git trees for which this run was reused.
    reused_for: list[str] = field(default_factory=list)
    uploaded: bool = False  # Whether the run has been uploaded to W&B.

    @property
    def case(self) -> str:
        return case_name(self.spec.command_name, self.spec.env_id)

    @property
    def seed(self) -> int:
        return self.spec.seed

    @property
    def slot(self) -> CaseSeed:
        """The case and the seed, which all attempts at the same run share."""
        return self.case, self.spec.seed

    @property
    def status(self) -> Status:
        return self.outcome.status

    @property
    def scored_by(self) -> Metrics:
        """The metrics to score, which default to the return."""
        return self.scoring.metrics or (Metric(),)

    @property
    def is_trial(self) -> bool:
        """Whether this is the trial run of `init`, which is made before any metric is chosen."""
        return not self.scoring.metrics

    @property
    def is_under_way(self) -> bool:
        """Whether the run is running or submitted, and so will end even without its launcher."""
        return self.status == "running" or (self.status == "queued" and bool(self.handle))

    @property
    def user_tags(self) -> list[str]:
        """The tags that the user chose, without the automatic `git describe` names."""
        return [tag for tag in self.tags if tag not in (self.spec.describe, *self.also_describe)]

    @property
    def seconds(self) -> float | None:
        """The run's duration. The seeds of a batch each get an equal share of its time."""
        start_time, end_time = self.outcome.started, self.outcome.ended
        if not start_time or not end_time:
            return None
        elapsed = datetime.fromisoformat(end_time) - datetime.fromisoformat(start_time)
        return elapsed.total_seconds() / max(1, self.outcome.batch_size)

    @property
    def succeeded(self) -> bool:
        """Whether the run finished and logged every metric that it is scored on."""
        return self.status == "finished" and not self.failure

    @property
    def failure(self) -> str | None:
        """Why the run failed, or None if it succeeded, was cancelled or has not ended."""
        logged = self.outcome.logged
        if self.status == "finished" and logged is not None:
            for metric in self.scoring.metrics:
                if (metric.key or usual_return(logged)) not in logged:
                    return missing_metric(metric.key, logged)
        if self.status in (*ACTIVE, "finished", "cancelled"):
            return None
        return self.outcome.reason or self.status

    def in_case_among(self, cases: Iterable[Case]) -> "RunRecord | None":
        """Return this run under the current name of the case with its command, or None if none has
        it.
        """
        env_and_command = self.spec.env_id, self.spec.command
        names = [
            case.command_name for case in cases if (case.env_id, case.command) == env_and_command
        ]
        if not names:
            return None
        return self if self.spec.command_name in names else self.with_(command_name=names[0])

    def with_(self, **changes: Any) -> "RunRecord":
        """Return a modified copy. Fields of nested parts, such as `status`, can be set directly."""
        for part, names in PARTS.items():
            if part_changes := {name: changes.pop(name) for name in names if name in changes}:
                changes[part] = replace(changes.get(part, getattr(self, part)), **part_changes)
        return replace(self, **changes)


def latest_attempts(runs: Iterable[RunRecord]) -> dict[CaseSeed, RunRecord]:
    """Choose the attempt that counts for each case and seed.

    Successful attempts come first, then those launched without --tag, and then the newest.
    """

    def rank(run: RunRecord) -> tuple[bool, bool, str]:
        return run.succeeded, run.succeeded and not run.fingerprint.environment_hash, run.created

    return {run.slot: run for run in sorted(runs, key=rank)}


# manifest.json is flat: the fields of all parts are at the top level, and a few have the older
# names that are listed in MANIFEST_KEYS.

PARTS = {
    name: [part.name for part in fields(kind)]
    for name, kind in dict(
        spec=RunSpec, fingerprint=Fingerprint, scoring=Scoring, outcome=Outcome
    ).items()
}
MANIFEST_KEYS = {
    "tree_hash": "code",
    "code_hash": "program",
    "environment_hash": "variables",
    "listing_hash": "contents",
    "reused_for": "also_code",
}
_RECORD = TypeAdapter(RunRecord)


def to_manifest(run: RunRecord) -> dict[str, Any]:
    """Convert a record to the content of its manifest.json."""
    flat = _RECORD.dump_python(run, mode="json")
    for part in PARTS:
        flat |= flat.pop(part)
    return {"format_version": FORMAT_VERSION} | {
        MANIFEST_KEYS.get(k, k): v for k, v in flat.items()
    }


def from_manifest(data: bytes, source: object) -> RunRecord:
    """Parse a manifest.json, or raise `ValueError` if it is damaged. `source` is for messages."""
    flat = json.loads(data)
    version = flat.get("format_version") if isinstance(flat, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} was written by a newer curvediff (format {version}; this one reads up "
            f"to {FORMAT_VERSION}). Upgrade curvediff. Nothing was changed."
        )
    flat |= {name: flat[key] for name, key in MANIFEST_KEYS.items() if key in flat}
    try:
        flat = _from_format_1(flat) if version < 2 else flat
        parts = {part: {n: flat[n] for n in names if n in flat} for part, names in PARTS.items()}
        return _RECORD.validate_python(flat | parts)
    except ValidationError as error:
        key = error.errors()[0]["loc"][-1]
        raise ValueError(f"`{key}` is missing or has the wrong type") from None
    except (TypeError, AttributeError, KeyError):
        raise ValueError("a key is missing or has the wrong type") from None


def _from_format_1(flat: dict[str, Any]) -> dict[str, Any]:
    """Migrate a manifest from format 1 to format 2, in memory only. The file stays unchanged."""
    if not flat.get("metrics"):
        metric = Metric.named(
            flat.get("metric", DEFAULT_METRIC), flat.get("margin", DEFAULT_MARGIN)
        )
        flat["metrics"] = [metric.model_dump() | {"score_range": flat.get("score_range")}]
    if flat.get("slurm_batch"):
        address = f"{flat['slurm_batch']}/{flat['slurm_task']}"
        flat.setdefault("handle", {"executor": "slurm", "address": address})
    variables = flat.get("suite_variables", {}).items()
    return flat | {  # Format 1 recognized fewer kinds of secret, so redact again.
        "command": redaction.redact(flat["command"]),
        "arguments": redaction.redact(flat.get("arguments", "")),
        "suite_variables": {name: redaction.redact_variable(name, v) for name, v in variables},
    }

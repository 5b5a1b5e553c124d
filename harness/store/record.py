"""The record of a run, and its manifest.json, which docs/store.md describes."""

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
MACHINE_FAULTS = ("killed", "preempted", "lost")
FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
DECIDES_ARITHMETIC = ("system", "cpu", "gpu", "visible_gpus", "threads")
# The CPU, and variables that pick among its kernels. They only change how sums are rounded.
# Another GPU model may also change the precision, as TF32 does, and so shift scores.
ONLY_ROUND = (
    *("cpu", "threads", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR"),
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES"),
)


def _require_time_zone(text: str) -> str:
    if datetime.fromisoformat(text).tzinfo is None:
        raise ValueError
    return text


Time = Annotated[str, AfterValidator(_require_time_zone)]


def time_at(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="microseconds")


def now() -> str:
    return time_at(time.time())


@dataclass(frozen=True)
class RunSpec:
    """What a run is."""

    command: str  # without the env id and seed
    env_id: str
    seed: int
    command_name: str = ""
    arguments: str = ""  # the end of the command, if an ablation added it
    suite_variables: dict[str, str] = field(default_factory=dict)
    directory: str = "."  # where the command ran, from the repository's root
    tree_hash: str | None = None  # git's, with uncommitted changes
    code_hash: str | None = None  # of that tree without the files that the suite ignores
    scripts: str = ""  # a hash of the scripts that the command names outside that tree
    describe: str | None = None
    commit: str | None = None
    diff_blob: str | None = None

    @property
    def invocation(self) -> tuple[object, ...]:
        """How it is started, in whatever code."""
        return self.env_id, self.command, self.arguments, self.directory, self.suite_variables

    @property
    def version(self) -> tuple[str | None, str]:
        return self.tree_hash, self.scripts

    @property
    def experiment(self) -> tuple[str | None, ...]:
        """Runs may be pooled only if this is equal."""
        variables = (f"{name}={value}" for name, value in sorted(self.suite_variables.items()))
        return (self.command, self.tree_hash, self.directory, self.scripts, *variables)


class FingerprintMismatch(NamedTuple):
    """A difference for which a stored run may not be what its command would give today."""

    kind: Literal["code", "setup", "packages", "hardware", "variable", "file", "untraced"]
    name: str = ""
    was: object = None
    is_cosmetic: bool = False  # it leaves the syntax tree of all that the run loaded as it was

    @property
    def differs_only_by_rounding(self) -> bool:
        """Whether this difference changes nothing but rounding, and so acts like another seed."""
        return self.kind in ("hardware", "variable") and self.name in ONLY_ROUND


Inputs = Mapping[tuple[Literal["variable", "file"], str], str | None]  # each one's state


@dataclass(frozen=True)
class Fingerprint:
    """All else that a run depended on."""

    setup: str | None = None
    packages: dict[str, Any] = field(default_factory=dict)
    imports: str | None = None  # a hash of the folders outside the code that Python imports from
    hardware: dict[str, Any] = field(default_factory=dict)
    environment_hash: str | None = None  # with --tag, since the variables may be what differs
    trace: str | None = None  # the blob that names its inputs

    def differences(
        self, other: "Fingerprint", inputs: tuple[Inputs, Inputs]
    ) -> list[FingerprintMismatch]:
        """With what this one had. What only one of them has recorded is no difference."""
        found = [FingerprintMismatch("setup", was=self.setup)] if self.setup != other.setup else []
        found += [
            FingerprintMismatch("packages", name, str(self.packages.get(name)))
            for name in sorted(self.packages | other.packages)
            if str(self.packages.get(name)) != str(other.packages.get(name))
        ]
        if self.imports and other.imports and self.imports != other.imports:
            found.append(
                FingerprintMismatch("packages", "the folders on Python's path", self.imports)
            )
        found += [
            FingerprintMismatch("hardware", name, str(self.hardware[name]))
            for name in DECIDES_ARITHMETIC
            if name in self.hardware.keys() & other.hardware.keys()
            if self.hardware[name] != other.hardware[name]
        ]
        if self.environment_hash and other.environment_hash not in (None, self.environment_hash):
            found.append(
                FingerprintMismatch(
                    "variable", "those of a launch with --tag", self.environment_hash
                )
            )
        ours, theirs = inputs
        differing = (key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key])
        return found + [FingerprintMismatch(*key, ours[key]) for key in sorted(differing)]


@dataclass(frozen=True)
class Outcome:
    """How a run ended, or how far it is."""

    status: Status
    reason: str | None = None
    exit_status: int | None = None
    started: Time | None = None
    ended: Time | None = None
    batch_size: int = 1
    logged: list[str] | None = None  # the metrics of a finished run
    listing_hash: str | None = None  # of its folder, when those were read

    @property
    def died_from_fault(self) -> bool:
        """Whether a fault signal ended it. A shell or `uv run` reports signal N as 128 + N."""
        statuses = [status for number in FAULT_SIGNALS for status in (-number, 128 + number)]
        return self.status == "crashed" and self.exit_status in statuses


CANCELLED = Outcome("cancelled", "was cancelled")


@dataclass(frozen=True)
class Scoring:
    """How the suite that launched a run read and judged it. Later commands bring their own."""

    metrics: Metrics = ()  # none for the trial run of `init`
    step_key: str | None = None
    log_pattern: LogPattern | None = None
    restarts: Restarts | None = None
    gate: Gate = "each"
    guard: Fraction = DEFAULT_GUARD
    watched: bool = False

    @classmethod
    def of(cls, case: Case, suite: Suite) -> "Scoring":
        reading = case.metrics, case.step_key, case.log_pattern, suite.restarts
        return cls(*reading, suite.gate, suite.guard, case.watched)


@dataclass(frozen=True)
class Handle:
    """Where a run is that needs no launcher. Only its executor reads the address."""

    executor: str
    address: str


@dataclass(frozen=True)
class RunRecord:
    id: str
    created: Time
    tags: list[str]
    spec: RunSpec
    fingerprint: Fingerprint = Fingerprint()
    scoring: Scoring = Scoring()
    outcome: Outcome = Outcome("queued")
    attempt: int = 1
    handle: Handle | None = None
    batch: str | None = None  # the run whose process trains this seed, along with its own
    also_describe: list[str] = field(default_factory=list)  # git's later names, among the tags
    reused_for: list[str] = field(default_factory=list)  # the latest other trees
    uploaded: bool = False  # to W&B

    @property
    def case(self) -> str:
        return case_name(self.spec.command_name, self.spec.env_id)

    @property
    def seed(self) -> int:
        return self.spec.seed

    @property
    def slot(self) -> CaseSeed:
        return self.case, self.spec.seed

    @property
    def status(self) -> Status:
        return self.outcome.status

    @property
    def scored_by(self) -> Metrics:
        return self.scoring.metrics or (Metric(),)

    @property
    def is_trial(self) -> bool:
        """Made by `init`, before anything said how to score it."""
        return not self.scoring.metrics

    @property
    def is_under_way(self) -> bool:
        """Whether it will come to an end even if no launcher is left."""
        return self.status == "running" or (self.status == "queued" and bool(self.handle))

    @property
    def user_tags(self) -> list[str]:
        return [tag for tag in self.tags if tag not in (self.spec.describe, *self.also_describe)]

    @property
    def seconds(self) -> float | None:
        """For a seed of a batch, its share."""
        started, ended = self.outcome.started, self.outcome.ended
        if not started or not ended:
            return None
        taken = datetime.fromisoformat(ended) - datetime.fromisoformat(started)
        return taken.total_seconds() / max(1, self.outcome.batch_size)

    @property
    def succeeded(self) -> bool:
        return self.status == "finished" and not self.failure

    @property
    def failure(self) -> str | None:
        logged = self.outcome.logged
        if self.status == "finished" and logged is not None:
            for metric in self.scoring.metrics:
                if (metric.key or usual_return(logged)) not in logged:
                    return missing_metric(metric.key, logged)
        if self.status in (*ACTIVE, "finished", "cancelled"):
            return None
        return self.outcome.reason or self.status

    def in_case_among(self, cases: Iterable[Case]) -> "RunRecord | None":
        """This run under the name of the case whose command it ran, whatever it was called then."""
        ours = self.spec.env_id, self.spec.command
        names = [case.command_name for case in cases if (case.env_id, case.command) == ours]
        if not names:
            return None
        return self if self.spec.command_name in names else self.with_(command_name=names[0])

    def with_(self, **changes: Any) -> "RunRecord":
        """A copy. Each change goes to the part that has such a field."""
        for part, names in PARTS.items():
            if own := {name: changes.pop(name) for name in names if name in changes}:
                changes[part] = replace(changes.get(part, getattr(self, part)), **own)
        return replace(self, **changes)


def latest_attempts(runs: Iterable[RunRecord]) -> dict[CaseSeed, RunRecord]:
    """The run that counts for each case and seed: a good one, without --tag, and new."""

    def rank(run: RunRecord) -> tuple[bool, bool, str]:
        return run.succeeded, run.succeeded and not run.fingerprint.environment_hash, run.created

    return {run.slot: run for run in sorted(runs, key=rank)}


# manifest.json is flat: the parts' fields stand side by side, a few under older names.

PARTS = {
    name: [part.name for part in fields(kind)]
    for name, kind in dict(
        spec=RunSpec, fingerprint=Fingerprint, scoring=Scoring, outcome=Outcome
    ).items()
}
KEYS = {
    "tree_hash": "code",
    "code_hash": "program",
    "environment_hash": "variables",
    "listing_hash": "contents",
    "reused_for": "also_code",
}
_RECORD = TypeAdapter(RunRecord)


def to_manifest(run: RunRecord) -> dict[str, Any]:
    flat = _RECORD.dump_python(run, mode="json")
    for part in PARTS:
        flat |= flat.pop(part)
    return {"format_version": FORMAT_VERSION} | {KEYS.get(k, k): v for k, v in flat.items()}


def from_manifest(data: bytes, place: object) -> RunRecord:
    """Raises ValueError if it is damaged."""
    flat = json.loads(data)
    version = flat.get("format_version") if isinstance(flat, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{place} was written by a newer curvediff (format {version}; this one reads up "
            f"to {FORMAT_VERSION}). Upgrade curvediff. Nothing was changed."
        )
    flat |= {name: flat[key] for name, key in KEYS.items() if key in flat}
    try:
        flat = _from_format_1(flat) if version < 2 else flat
        parts = {part: {n: flat[n] for n in names if n in flat} for part, names in PARTS.items()}
        return _RECORD.validate_python(flat | parts)
    except ValidationError as error:
        key = error.errors()[0]["loc"][-1]
        raise ValueError(f"`{key}` is missing or not of the right kind") from None
    except (TypeError, AttributeError, KeyError):
        raise ValueError("a key is missing or not of the right kind") from None


def _from_format_1(flat: dict[str, Any]) -> dict[str, Any]:
    """The one migration. It happens in memory, so the file keeps all that it had."""
    if not flat.get("metrics"):
        only = Metric.named(flat.get("metric", DEFAULT_METRIC), flat.get("margin", DEFAULT_MARGIN))
        flat["metrics"] = [only.model_dump() | {"score_range": flat.get("score_range")}]
    if flat.get("slurm_batch"):
        address = f"{flat['slurm_batch']}/{flat['slurm_task']}"
        flat.setdefault("handle", {"executor": "slurm", "address": address})
    variables = flat.get("suite_variables", {}).items()
    return flat | {  # it knew fewer kinds of secret
        "command": redaction.redact(flat["command"]),
        "arguments": redaction.redact(flat.get("arguments", "")),
        "suite_variables": {name: redaction.redact_variable(name, v) for name, v in variables},
    }

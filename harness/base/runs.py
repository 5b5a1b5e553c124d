"""The types for curves, runs and sides that all sources of logs produce, and helpers for tags."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.base import redaction
from harness.base.cases import case_name
from harness.base.errors import UserError
from harness.base.files import digest
from harness.base.metrics import RETURN_KEYS, Metrics
from harness.base.suite import Policy
from harness.base.text import listing

if TYPE_CHECKING:
    import numpy as np

    from harness.base.findings import Finding

MAX_TAG_LENGTH = 200
DIRTY = "-dirty-"  # separates git's name from a hash, in the name of uncommitted code


CaseSeed = tuple[str, int]
Facts = Mapping[str, Mapping[str, Any]]  # a run's settings and packages, by kind and then by name


class Curve(NamedTuple):
    """The logged values of one metric, sorted by step. Several values may share a step."""

    steps: np.ndarray
    values: np.ndarray


class SeriesEnd(NamedTuple):
    """Whether, and from which step, a logged series is NaN or infinite until its end."""

    nan_from: float | None = None
    may_be_unused: bool = False  # it never had a value, or it ends in empty cells rather than NaN


Series = Callable[[Collection[str] | None], Mapping[str, Curve]]  # reads these keys, or all


@dataclass(frozen=True)
class Run:
    """One training run, which is one seed of one case."""

    env_id: str
    seed: int
    curves: Mapping[str, Curve] = field(default_factory=dict)  # the metrics that are judged
    series: Series = lambda keys: {}
    by_step: Callable[[str], Series] | None = None  # like `series`, with a given step column
    endings: Mapping[str, SeriesEnd] = field(default_factory=dict)  # for every logged series
    all_curves: Mapping[str, Curve] = field(default_factory=dict)  # read only to test for equality
    logged: Sequence[str] = ()  # the names of its metrics, if known without reading its logs
    command_name: str = ""
    failure: str | None = None  # why it cannot be trusted, as in "crashed with exit status 1"
    unfinished: bool = False  # running or interrupted, so neither evidence nor a failure
    cancelled: bool = False  # unfinished, and not going to finish
    facts: Facts = field(default_factory=dict)
    imported: Collection[str] | None = None  # the packages that it imported, if known
    seconds: float | None = None
    steps_per_second: float | None = None
    batch_size: int = 1  # how many seeds its process trained
    folder: Path | None = None  # its folder in the run store, if it is stored
    is_new: bool = False  # trained for this comparison
    fair_timing: bool = True  # it ran at the same time as the other side's runs

    @property
    def case(self) -> str:
        return case_name(self.command_name, self.env_id)


@dataclass(frozen=True)
class Side:
    """The runs of one version, which are compared with another side's runs."""

    label: str
    runs: list[Run]
    # By case. These are the suite's metrics at first; `choose_curves` sets the ones to be judged.
    metrics: Mapping[str, Metrics] = field(default_factory=dict)
    findings: Sequence[Finding] = field(default_factory=list)
    policy: Policy | None = None  # the settings of the suite that launched the runs
    experiment_hash: str | None = None  # for stored runs, a hash of their code and commands
    return_keys: Sequence[str] = RETURN_KEYS
    # Applies a reading function to each run. A source may replace it to read in parallel.
    each_run: Callable[[Callable[[Run], Run], list[Run]], Iterable[Run]] = map

    def by_case(self) -> dict[str, list[Run]]:
        runs = defaultdict(list)
        for run in self.runs:
            runs[run.case].append(run)
        return dict(runs)


def require_one_experiment(place: str, case: str, experiments: Iterable[str], advice: str) -> None:
    """Raise `UserError` if the runs of one case differ in anything but their seed."""
    if len(names := list(dict.fromkeys(experiments))) > 1:
        raise UserError(
            f"{place} holds several experiments on {case} ({listing(names)}), which must not be "
            f"pooled. {advice}"
        )


def log_tail(folder: Path, lines: int = 15) -> list[str]:
    """Return the last lines of a run's output, with secrets and control characters removed."""
    try:
        with (folder / "output.log").open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return []
    text = re.sub(r"^\S{0,500}", "", text) if start else text  # a cut secret is unrecognizable
    printable = (
        "".join(filter(str.isprintable, line.expandtabs()))
        for line in redaction.redact(text).splitlines()
    )
    return [line[-300:] for line in printable if line.strip()][-lines:]


def check_tag(tag: str) -> None:
    """Raise `UserError` unless the text is a valid tag."""
    if not tag.strip() or not tag.isprintable() or len(tag) > MAX_TAG_LENGTH:
        raise UserError(
            f"A tag is 1 to {MAX_TAG_LENGTH} printable characters, and {tag!r} is "
            "not. Pick another."
        )


def short_tag(tag: str) -> str:
    """Shorten a tag to W&B's limit of 64 characters, adding a hash that keeps tags distinct."""
    return tag if len(tag) <= 64 else f"{tag[:30]}-{digest(tag, length=8)}-{tag[-24:]}"


def command_tag(name: str) -> str:
    """Return the W&B tag that records which of a suite's commands produced a run."""
    return f"command:{name}"

"""What a curve, a run, a side and a tag are, wherever they came from."""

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
DIRTY = "-dirty-"  # in the name of uncommitted code, between git's name and a hash


CaseSeed = tuple[str, int]
Facts = Mapping[str, Mapping[str, Any]]  # what a run ran with: by kind, then by name


class Curve(NamedTuple):
    """One metric, in the order of its steps. Several values may share a step."""

    steps: np.ndarray
    values: np.ndarray


class SeriesEnd(NamedTuple):
    """Whether a series stops being a number for good."""

    nan_from: float | None = None  # the step
    may_be_unused: bool = False  # it never had a value, or its cells are only empty


Series = Callable[[Collection[str] | None], Mapping[str, Curve]]  # reads these keys, or all


@dataclass(frozen=True)
class Run:
    """One seed of one case."""

    env_id: str
    seed: int
    curves: Mapping[str, Curve] = field(default_factory=dict)  # what is judged, once that is chosen
    series: Series = lambda keys: {}
    by_step: Callable[[str], Series] | None = None  # the same, with this column as the step
    endings: Mapping[str, SeriesEnd] = field(default_factory=dict)  # of all its series
    all_curves: Mapping[str, Curve] = field(default_factory=dict)  # if its scores equal another's
    logged: Sequence[str] = ()  # its keys, if they are known without reading it
    command_name: str = ""
    failure: str | None = None  # why it cannot be trusted, as in "crashed with exit status 1"
    unfinished: bool = False  # running or interrupted, so neither evidence nor a failure
    cancelled: bool = False  # unfinished, and not going to finish
    facts: Facts = field(default_factory=dict)
    imported: Collection[str] | None = None  # of the packages among its facts, if that is known
    seconds: float | None = None
    steps_per_second: float | None = None
    batch_size: int = 1  # how many seeds its process trained
    folder: Path | None = None  # in the store
    is_new: bool = False  # trained for this comparison
    fair_timing: bool = True  # false if it did not run beside the other side's runs

    @property
    def case(self) -> str:
        return case_name(self.command_name, self.env_id)


@dataclass(frozen=True)
class Side:
    label: str
    runs: list[Run]
    # By case: what the runs were launched to be scored by, and after the choice, what they are.
    metrics: Mapping[str, Metrics] = field(default_factory=dict)
    findings: Sequence[Finding] = field(default_factory=list)
    policy: Policy | None = None  # of the suite that launched the runs
    experiment_hash: str | None = None  # for stored runs, a hash of their code and commands
    return_keys: Sequence[str] = RETURN_KEYS
    # Applies a function that reads to each run: in turn, unless the source knows better.
    each_run: Callable[[Callable[[Run], Run], list[Run]], Iterable[Run]] = map

    def by_case(self) -> dict[str, list[Run]]:
        runs = defaultdict(list)
        for run in self.runs:
            runs[run.case].append(run)
        return dict(runs)


def require_one_experiment(place: str, case: str, experiments: Iterable[str], advice: str) -> None:
    """The one refusal to pool: the runs of one case must differ by nothing but their seed."""
    if len(names := list(dict.fromkeys(experiments))) > 1:
        raise UserError(
            f"{place} holds several experiments on {case} ({listing(names)}), which must not be "
            f"pooled. {advice}"
        )


def log_tail(folder: Path, lines: int = 15) -> list[str]:
    try:
        with (folder / "output.log").open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return []
    text = re.sub(r"^\S{0,500}", "", text) if start else text  # half a secret has no shape
    printable = (
        "".join(filter(str.isprintable, line.expandtabs()))
        for line in redaction.redact(text).splitlines()
    )
    return [line[-300:] for line in printable if line.strip()][-lines:]


def check_tag(tag: str) -> None:
    if not tag.strip() or not tag.isprintable() or len(tag) > MAX_TAG_LENGTH:
        raise UserError(
            f"A tag is 1 to {MAX_TAG_LENGTH} printable characters, and {tag!r} is "
            "not. Pick another."
        )


def short_tag(tag: str) -> str:
    """W&B takes 64 characters. The start and end stay readable, and a hash keeps tags apart."""
    return tag if len(tag) <= 64 else f"{tag[:30]}-{digest(tag, length=8)}-{tag[-24:]}"


def command_tag(name: str) -> str:
    """Tells W&B which of a suite's commands a run is, even if the script tracks by itself."""
    return f"command:{name}"

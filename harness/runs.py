"""What a curve, a run and a side of a comparison are, wherever they came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

DEFAULT_METRIC = "charts/episodic_return"
DEFAULT_MARGIN = 0.1


class Curve(NamedTuple):
    """One metric, in the order of its steps. Several values may share a step."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Run:
    env_id: str
    seed: int
    curve: Curve | None = None
    failure: str | None = None  # why it cannot be trusted, as in "crashed with exit status 1"
    unfinished: bool = False  # running or interrupted, so neither evidence nor a failure
    steps_per_second: float | None = None
    facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by kind, then name
    other_curves: Callable[[], Mapping[str, Curve]] = dict  # read only if a flat curve needs them


@dataclass(frozen=True)
class Side:
    label: str
    runs: list[Run]
    metric: str = DEFAULT_METRIC
    notes: list[str] = field(default_factory=list)
    margin: float | None = None  # this and the ranges come from the suite that launched the runs
    score_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    work: str | None = None  # for stored runs, a hash of their code and commands

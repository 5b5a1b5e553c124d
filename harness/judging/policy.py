"""What a verdict is decided from: the rule's settings, and each case's scores."""

import functools
from dataclasses import dataclass

import numpy as np

from harness.base.metrics import DEFAULT_MARGIN
from harness.base.suite import DEFAULT_GUARD, Gate
from harness.judging.inference import Difference
from harness.judging.scores import AREA, FINAL

MAIN = ""  # the group of each case's first metric
MEASURES = (FINAL, AREA)


@dataclass(frozen=True)
class Rule:
    margin: float  # of the main metric
    false_alarms: float = 0.05  # for all tests together
    tail: float = 0.025  # of an interval, on each side
    gate: Gate = "each"
    guard: float = DEFAULT_GUARD
    max_seeds: int | None = None  # set where seeds are added in rounds


@dataclass(frozen=True)
class Evidence:
    """One case in one metric. Scores are [seeds, 2], final and area, and higher is better."""

    before: np.ndarray
    after: np.ndarray
    score_range: float | None = None
    broken: bool = False
    identical: bool = False
    pass_blocked: bool = False  # something other than the scores forbids a pass
    margin: float = DEFAULT_MARGIN
    group: str = MAIN  # the cases of a group have the same metric, and are tested together
    watched: bool = False
    near_zero: bool = False  # so a percentage of it means nothing
    case: str = ""  # its other metrics come from the same runs

    @property
    def scored(self) -> bool:
        return bool(len(self.before) and len(self.after))

    @property
    def testable(self) -> bool:
        return min(len(self.before), len(self.after)) > 1 and not self.identical

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """[2]: what 100% is. An area can be near zero just because the curve crosses it."""
        if self.score_range:
            return np.full(2, self.score_range)
        return np.maximum.accumulate(np.abs(self.before.mean(0)))

    @functools.cached_property
    def spreads(self) -> np.ndarray:
        """[2]: the baseline's standard deviations, as shares of that."""
        return self.before.std(0, ddof=1) / np.maximum(self.scales, 1e-100)

    @functools.cached_property
    def differences(self) -> tuple[Difference, ...]:
        """By measure; empty if a side has nothing to score."""
        if self.scored and self.identical:  # the same seeds leave no sampling error
            return (Difference(0, 0, 1),) * len(MEASURES)
        return self.as_independent() if self.scored else ()

    def as_independent(self) -> tuple[Difference, ...]:
        return tuple(Difference.between(self.before[:, m], self.after[:, m]) for m in MEASURES)

    def deviation(self, measure: int) -> float:
        """How far seeds spread, as the interval takes it."""
        error = self.differences[measure].error
        return error / (1 / len(self.before) + 1 / len(self.after)) ** 0.5

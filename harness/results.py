"""A finished comparison: all that any report shows."""

import math
from dataclasses import dataclass
from typing import Literal

from harness.differences import Discrepancy, Throughput
from harness.evidence import SideRuns
from harness.git import Commit
from harness.verdict import Rule, Verdict

MEASURE_NAMES = ("final score", "area under the curve")


def number(value: float, sign: str = "") -> str:
    """About three digits, and never an exponent for a score of ordinary size."""
    if abs(value) >= 1e9 or 0 < abs(value) < 1e-3:
        return f"{value:{sign}.2e}"
    return f"{value:{sign},.0f}" if abs(value) >= 99.95 else f"{value + 0.0:{sign}.3g}"


@dataclass(frozen=True)
class Change:
    """After minus before, in the metric's units. With one seed the interval is infinite."""

    estimate: float
    low: float
    high: float
    scale: float | None  # what 100% is; None where a percentage would mean nothing
    margin: float

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low)

    def show(self, value: float, sign: str = "+") -> str:
        if self.scale is None:
            return number(value, sign)
        share = value / self.scale
        if abs(share) < 0.0005:
            return "0%"
        return f"{share:{sign},.1%}" if 0 < abs(share) < 0.0995 else f"{share:{sign},.0%}"

    @property
    def interval_text(self) -> str:
        return (
            f"{self.show(self.low)} to {self.show(self.high)}"
            if self.has_interval
            else "no interval"
        )

    def __str__(self) -> str:
        return f"{self.show(self.estimate)} ({self.interval_text})"


@dataclass(frozen=True)
class EnvResult:
    env_id: str
    verdict: Verdict
    sentence: str
    before: SideRuns
    after: SideRuns
    changes: tuple[Change, ...]  # by measure; empty if a side has nothing to score
    measure: int  # the one that decided
    span: tuple[float, float] | None
    seeds_needed: int | None
    detectable_drop: float | None

    @property
    def change(self) -> Change | None:
        return self.changes[self.measure] if self.changes else None


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    sentence: str
    change: Change | None  # of the final score, as a mean of the environments' percentages
    envs: list[EnvResult]  # worst first
    before: str
    after: str
    metric: str
    rule: Rule
    notes: list[str]
    differences: list[Discrepancy]
    throughput: Throughput | None

    @property
    def seeds_text(self) -> str:
        def spread(counts: list[int]) -> str:
            return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)}-{max(counts)}"

        before = spread([len(env.before.good) for env in self.envs])
        after = spread([len(env.after.good) for env in self.envs])
        return f"{before} seed{'s' * (before != '1')} before, {after} after"

    def __repr__(self) -> str:
        return f"<Comparison {self.verdict}: {self.sentence}>"


@dataclass(frozen=True)
class Point:
    """One environment at one commit."""

    commit: Commit
    scores: list[float]  # final, one for each seed
    failed: int
    moved: Literal["down", "up"] | None  # from the commit before it that has runs


@dataclass(frozen=True)
class History:
    commits: list[Commit]  # oldest first
    envs: dict[str, list[Point]]
    metric: str
    notes: list[str]
    against_baseline: Comparison | None  # None if there is only one commit

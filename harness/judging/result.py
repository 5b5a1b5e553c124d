"""What was found, as data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness.base.findings import Finding
from harness.base.git import Commit
from harness.base.metrics import Goal, Metric
from harness.base.runs import Side
from harness.base.suite import Policy
from harness.base.text import number, percent
from harness.base.verdicts import Verdict
from harness.judging.blockers import PASS_BLOCKERS
from harness.judging.computation import Computation
from harness.judging.evidence import SideRuns
from harness.judging.scores import FINAL, MAIN
from harness.judging.statistics import Statistics
from harness.judging.verdict import Decision


@dataclass(frozen=True)
class Estimate:
    """After minus before, in the metric's units. With one seed the interval is infinite."""

    estimate: float
    low: float
    high: float
    scale: float | None  # what 100% is; None where a percentage would mean nothing
    margin: float

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low)

    @property
    def interval_text(self) -> str:
        ends = f"{self.show(self.low)} to {self.show(self.high)}"
        return ends if self.has_interval else "no interval"

    def show(self, value: float, sign: str = "+") -> str:
        """In percent where that means something, else in the metric's units."""
        return percent(value / self.scale, sign) if self.scale else number(value, sign)

    def __str__(self) -> str:
        return f"{self.show(self.estimate)} ({self.interval_text})"


@dataclass(frozen=True)
class CaseResult:
    """One case in one metric."""

    name: str  # the case, and the metric if the case has several
    case: str
    env_id: str
    metric: str
    goal: Goal
    margin: float
    accepted: float  # the drop that the change intends, beyond which the margin lies
    group: str  # as in `Scores`
    watched: bool
    verdict: Verdict
    before: SideRuns
    after: SideRuns
    changes: tuple[Estimate, ...]  # by measure; empty if a side has nothing to score
    measure: int  # the one that decided
    span: tuple[float, float] | None  # the steps that were scored
    seeds_needed: int | None
    detectable_drop: float | None
    could_be_luck: bool
    problem: Finding | None  # why it is broken, or why it cannot pass
    holds_up_pass: bool  # an inconclusive case need not, if it is watched or within the guard
    has_equal_scores: bool
    differing_metrics: Sequence[str]  # logged ones that differ, though these curves are equal

    @property
    def change(self) -> Estimate | None:
        """In the measure that decided."""
        return self.changes[self.measure] if self.changes else None

    @property
    def estimates_large_drop(self) -> bool:
        """Whether the estimate in either measure is worse than the margin, significant or not."""
        return any(self.sign * change.estimate < -change.margin for change in self.changes)

    @property
    def has_equal_logs(self) -> bool:
        """In every seed that both sides ran."""
        return self.has_equal_scores and not self.differing_metrics

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return 1 if self.goal == "max" else -1


@dataclass(frozen=True)
class MeanResult:
    """The mean of the percentages of one metric's cases, but for those that are watched."""

    group: str
    goal: Goal  # "max" if its cases disagree, and then a positive change is for the better
    names: Sequence[str]
    changes: tuple[Estimate, ...]  # by measure
    ruled_out: bool  # a change of the margin for the worse; that decides only with gate = "suite"


@dataclass(frozen=True)
class Result:
    """The outcome of comparing two sides, before it is put into words."""

    decision: Decision
    statistics: Statistics
    rows: Sequence[CaseResult]  # worst first
    means: Sequence[MeanResult]  # the main metric's mean comes first
    findings: Sequence[Finding]
    sides: tuple[Side, Side]
    metric: str  # the key of the main metric
    policy: Policy
    computation: Computation | None = None  # only `check` runs lockstep

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def has_statistics(self) -> bool:
        """Whether the verdict rests on the scores, rather than on lockstep."""
        return not self.decision.by_lockstep

    @property
    def change(self) -> Estimate | None:
        """Of the final score, in the main metric's mean."""
        return next((mean.changes[FINAL] for mean in self.means if mean.group == MAIN), None)

    @property
    def margin_open(self) -> list[str]:
        """The rows, of those not watched, whose own margin is neither shown nor ruled out."""
        return [row.name for row in self.rows if row.verdict == "inconclusive" and not row.watched]

    def with_finding(self, finding: Finding) -> "Result":
        """Return a copy with one more finding, which must not be one that can block a pass."""
        assert type(finding) not in PASS_BLOCKERS, "the verdict has already been decided"
        return replace(self, findings=[*self.findings, finding])


@dataclass(frozen=True)
class Point:
    """One case at one commit, in its main metric."""

    commit: Commit
    scores: list[float]  # final, one for each seed
    failed: int
    moved: Literal["down", "up"] | None  # from the commit before it that has runs
    moved_for_worse: bool


@dataclass(frozen=True)
class History:
    commits: list[Commit]  # oldest first
    envs: dict[str, list[Point]]
    env_ids: dict[str, str]  # by case
    metrics: dict[str, Metric]  # each case's main one
    findings: list[Finding]
    against_baseline: Result | None  # None if there is only one commit

"""The results of a comparison and of `history`, as plain data."""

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
    """A change (after minus before) in the metric's units, with its confidence interval.

    The interval is infinite if a side has only one seed.
    """

    estimate: float
    low: float
    high: float
    scale: float | None  # the size of a 100% change; None if percentages are meaningless
    margin: float

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low)

    @property
    def interval_text(self) -> str:
        ends = f"{self.show(self.low)} to {self.show(self.high)}"
        return ends if self.has_interval else "no interval"

    def show(self, value: float, sign: str = "+") -> str:
        """Format a value as a percentage of the scale, or else in the metric's units."""
        return percent(value / self.scale, sign) if self.scale else number(value, sign)

    def __str__(self) -> str:
        return f"{self.show(self.estimate)} ({self.interval_text})"


@dataclass(frozen=True)
class CaseResult:
    """The verdict on one case in one metric, which is one row of a report."""

    name: str  # the case, and the metric if the case has several
    case: str
    env_id: str
    metric: str
    goal: Goal
    margin: float
    accepted: float  # the relative drop that the change intends; the margin is added to it
    group: str  # MAIN for a case's first metric, and otherwise the metric's key
    watched: bool
    verdict: Verdict
    before: SideRuns
    after: SideRuns
    changes: tuple[Estimate, ...]  # by measure; empty if a side has nothing to score
    measure: int  # the measure that decided the verdict: FINAL or AREA
    span: tuple[float, float] | None  # the steps that were scored
    seeds_needed: int | None
    detectable_drop: float | None
    could_be_luck: bool
    problem: Finding | None  # why it is broken, or why it cannot pass
    holds_up_pass: bool  # it prevents an overall pass, which a watched row does not
    has_equal_scores: bool
    differing_metrics: Sequence[str]  # other metrics that differ, although the scores are equal

    @property
    def change(self) -> Estimate | None:
        """The change in the measure that decided the verdict."""
        return self.changes[self.measure] if self.changes else None

    @property
    def estimates_large_drop(self) -> bool:
        """Whether the estimate in either measure is worse than the margin, significant or not."""
        return any(self.sign * change.estimate < -change.margin for change in self.changes)

    @property
    def has_equal_logs(self) -> bool:
        """Whether all logged metrics are equal, in every seed that both sides ran."""
        return self.has_equal_scores and not self.differing_metrics

    @property
    def sign(self) -> int:
        """1 or -1: multiplying a score by this makes higher values better."""
        return 1 if self.goal == "max" else -1


@dataclass(frozen=True)
class MeanResult:
    """The mean relative change of one metric over its cases, leaving out watched cases."""

    group: str
    goal: Goal  # "max" if its cases disagree, and then a positive change is for the better
    names: Sequence[str]
    changes: tuple[Estimate, ...]  # by measure
    ruled_out: bool  # a mean drop of the margin is ruled out; matters only with gate = "suite"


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
        """The mean relative change in the final score of the main metric."""
        return next((mean.changes[FINAL] for mean in self.means if mean.group == MAIN), None)

    @property
    def margin_open(self) -> list[str]:
        """The names of the rows that are inconclusive at their own margin, except watched rows."""
        return [row.name for row in self.rows if row.verdict == "inconclusive" and not row.watched]

    def with_finding(self, finding: Finding) -> "Result":
        """Return a copy with one more finding, which must not be one that can block a pass."""
        assert type(finding) not in PASS_BLOCKERS, "the verdict has already been decided"
        return replace(self, findings=[*self.findings, finding])


@dataclass(frozen=True)
class Point:
    """The scores of one case at one commit, in the case's main metric."""

    commit: Commit
    scores: list[float]  # final, one for each seed
    failed: int
    moved: Literal["down", "up"] | None  # compared with the previous commit that has runs
    moved_for_worse: bool


@dataclass(frozen=True)
class History:
    """Each case's scores over a branch's commits, and the verdict on the newest commit."""

    commits: list[Commit]  # oldest first
    envs: dict[str, list[Point]]
    env_ids: dict[str, str]  # by case
    metrics: dict[str, Metric]  # the main metric of each case
    findings: list[Finding]
    against_baseline: Result | None  # None if there is only one commit

"""What was found, as data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from harness.base.git import Commit
from harness.base.metrics import Goal, Metric
from harness.base.runs import Finding, Side
from harness.diagnosis.differences import Discrepancy, Throughput
from harness.judging.evidence import SideRuns
from harness.judging.policy import Rule
from harness.judging.significance import PooledDrop
from harness.judging.verdict import Verdict, verdict_without_pass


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


@dataclass(frozen=True)
class CaseJudgement:
    """One case in one metric."""

    name: str  # the case, and the metric if the case has several
    case: str
    env_id: str
    metric: str
    goal: Goal
    margin: float
    group: str  # as in `Evidence`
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
    differing_metrics: Sequence[str]  # logged ones that differ, though these curves are equal

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return 1 if self.goal == "max" else -1


@dataclass(frozen=True)
class MeanJudgement:
    """The mean of the percentages of one metric's cases, but for those that are watched."""

    group: str
    goal: Goal  # "max" if its cases disagree, and then a positive change is for the better
    names: Sequence[str]
    changes: tuple[Estimate, ...]  # by measure
    ruled_out: bool  # a change of the margin for the worse; that decides only with gate = "suite"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    change: Estimate | None  # of the final score, in the main metric's mean
    envs: Sequence[CaseJudgement]  # worst first
    before: str
    after: str
    metric: str
    rule: Rule
    pooled_drop: PooledDrop | None
    findings: list[Finding]
    differences: list[Discrepancy]
    throughput: Throughput | None
    sides: tuple[Side, Side]
    means: Sequence[MeanJudgement]  # the main metric's first
    head_runs: Mapping[str, int]  # these three are as in `Decision`
    runs_missing: int
    seeds_needed: int | None
    not_exercised: Sequence[Finding] = field(default=(), kw_only=True)  # though it differs
    changed_files: Sequence[str] = field(default=(), kw_only=True)
    pass_blocker: Finding | None = field(default=None, kw_only=True)  # see `block_pass`

    @property
    def runs(self) -> dict[str, int]:
        """How many were `new`, and how many `reused`. A run that both sides share counts once."""
        runs = {run.folder or id(run): run.is_new for side in self.sides for run in side.runs}
        return {"new": sum(runs.values()), "reused": len(runs) - sum(runs.values())}

    @property
    def margin_open(self) -> list[str]:
        """The rows, of those not watched, whose own margin is neither shown nor ruled out."""
        return [env.name for env in self.envs if env.verdict == "inconclusive" and not env.watched]

    def noting(self, *findings: Finding) -> "Judgement":
        return replace(self, findings=[*self.findings, *findings])


def block_pass(judgement: Judgement, reason: Finding) -> Judgement:
    """What would exit 0 becomes inconclusive, for this reason. Any other verdict stands."""
    verdict = verdict_without_pass(judgement.verdict)
    if verdict == judgement.verdict:
        return judgement
    return replace(judgement, verdict=verdict, pass_blocker=reason)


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
    against_baseline: Judgement | None  # None if there is only one commit

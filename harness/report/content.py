"""Build the `Report` that every renderer shows: a result, its clues and its sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.base import redaction
from harness.base.runs import Side
from harness.base.verdicts import PASSES, Verdict
from harness.diagnosis.clues import Clues, find_clues
from harness.diagnosis.first_difference import with_logged_difference
from harness.judging.blockers import is_untested
from harness.judging.computation import Computation
from harness.judging.result import CaseResult, Estimate, Result
from harness.judging.statistics import Statistics
from harness.report.messages import messages
from harness.report.sentences import case_sentence, overall_sentence


@dataclass(frozen=True)
class EnvResult(CaseResult):
    """The `verdict` on one `case` in one `metric`, with each side's `scores` by seed."""

    sentence: str


@dataclass(frozen=True, repr=False)
class Report:
    """All that a report shows, with secrets masked. `api.Comparison` describes the fields."""

    verdict: Verdict
    sentence: str
    before: str
    after: str
    envs: list[EnvResult]
    change: Estimate | None
    notes: list[str]
    untested: list[str]
    changed_files: Sequence[str]
    runs: dict[str, int]
    result: Result
    clues: Clues
    computation: Computation | None

    @property
    def passed(self) -> bool:
        """Whether the command would exit 0."""
        return self.verdict in PASSES

    @property
    def seeds_text(self) -> str:
        def count_range(counts: list[int]) -> str:
            return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)}-{max(counts)}"

        before = count_range([len(env.before.good) for env in self.envs])
        after = count_range([len(env.after.good) for env in self.envs])
        return f"{before} seed{'s' * (before != '1')} before, {after} after"


def describe(result: Result, changed_files: Sequence[str] = ()) -> Report:
    """Turn a result into a report, masking any secrets. Every report is made here."""
    clues = find_clues(result)
    # A run that both sides share counts once.
    is_new = {run.folder or id(run): run.is_new for side in result.sides for run in side.runs}
    is_new = is_new if result.rows else {}
    new, in_lockstep = sum(is_new.values()), result.computation.runs if result.computation else 0

    report = Report(
        verdict=result.verdict,
        sentence=overall_sentence(result),
        before=result.sides[0].label,
        after=result.sides[1].label,
        envs=[EnvResult(**vars(row), sentence=case_sentence(row)) for row in result.rows],
        change=result.change,
        notes=messages(finding for finding in result.findings if not is_untested(finding)),
        untested=messages(filter(is_untested, result.findings)),
        changed_files=changed_files,
        runs={"new": new + in_lockstep, "reused": len(is_new) - new},
        result=result,
        clues=clues,
        computation=with_logged_difference(result.computation, clues.first_difference),
    )
    return redaction.redacted(report, keep=(Side, Statistics))

"""A judgement with its words: all that any report shows, and what Python callers get."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.base.runs import Side
from harness.diagnosis.clues import find_clues
from harness.diagnosis.first_difference import FirstDifference
from harness.diagnosis.moved import Move
from harness.judging.result import CaseJudgement, Judgement
from harness.judging.verdict import PASSES
from harness.report.caveats import caveat
from harness.report.findings import word
from harness.report.numbers import Change
from harness.report.sentences import case_sentence, overall_sentence
from harness.report.suspects import RunDetails, command_of, details_of

MAX_LOGS = 10


@dataclass(frozen=True)
class EnvResult(CaseJudgement):
    """The `verdict` on one `case` in one `metric`, with each side's `scores` by seed."""

    changes: tuple[Change, ...]
    sentence: str

    @property
    def change(self) -> Change | None:
        """In the measure that decided."""
        return self.changes[self.measure] if self.changes else None


@dataclass(frozen=True, repr=False)
class Comparison(Judgement):
    """What `compare` and `check` return, and all that any report shows.

    Attributes:
        verdict: "identical", "pass", "improvement", "inconclusive", "regression" or "broken".
        sentence: The verdict in plain words.
        envs: A result for each case and metric, worst first.
        change: Of the main metric's final score, as a mean of the cases' percentages.
        before, after: The sides' names.
        untested: What differs between the sides, but was not exercised.
        changed_files: The files that differ, if both sides are versions of the code.
        differences: The commands, settings, packages and hardware that differ.
        moved: Other logged metrics that differ by more than noise, clearest first. Advice only.
        first_difference: Where one seed's two runs first differ, if runs are repeatable.
        failures: The runs that failed, with the end of their logs.
        worst_run: A run that failed, or else the worst seed of the worst case, with its command.
        runs: How many were "new", and how many "reused".
        notes: What else a reader should know. `findings` has the same as data.
    """

    change: Change | None
    envs: list[EnvResult]
    sentence: str
    notes: list[str]
    untested: list[str]
    commands: dict[str, list[str]]  # of "before" and "after"
    moved: list[Move]
    metrics_tested: int  # how many others could have moved
    first_difference: FirstDifference | None
    failures: list[RunDetails]
    worst_run: RunDetails | None

    @property
    def passed(self) -> bool:
        """Whether the command would exit 0."""
        return self.verdict in PASSES

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.md, report.html, report.json and the figures."""
        from harness.report.folder import write_report  # loads matplotlib

        write_report(self, Path(folder))

    def _repr_html_(self) -> str:
        from harness.report.folder import render_for_notebook

        return render_for_notebook(self)

    @property
    def seeds_text(self) -> str:
        def spread(counts: list[int]) -> str:
            return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)}-{max(counts)}"

        before = spread([len(env.before.good) for env in self.envs])
        after = spread([len(env.after.good) for env in self.envs])
        return f"{before} seed{'s' * (before != '1')} before, {after} after"

    def __repr__(self) -> str:
        return f"<Comparison {self.verdict}: {self.sentence}>"


def describe(judgement: Judgement) -> Comparison:
    clues = find_clues(judgement)
    words: dict[str, Any] = {
        "change": judgement.change and Change(**vars(judgement.change)),
        "envs": [_describe_case(case) for case in judgement.envs],
        "sentence": overall_sentence(judgement) + caveat(judgement),
        "untested": list(map(word, judgement.not_exercised)),
        "notes": list(dict.fromkeys(map(word, judgement.findings))),
    }
    runs: dict[str, Any] = {
        "commands": dict(zip(("before", "after"), map(_commands, judgement.sides), strict=True)),
        "failures": [details_of(run, i < MAX_LOGS) for i, run in enumerate(clues.failures)],
        "worst_run": clues.worst_run and details_of(clues.worst_run, with_log=True),
    }
    return Comparison(**vars(judgement) | vars(clues) | words | runs)


def _commands(side: Side) -> list[str]:
    return list(dict.fromkeys(filter(None, map(command_of, side.runs))))


def _describe_case(case: CaseJudgement) -> EnvResult:
    changes = tuple(Change(**vars(change)) for change in case.changes)
    words: dict[str, Any] = {"changes": changes, "sentence": case_sentence(case)}
    return EnvResult(**vars(case) | words)

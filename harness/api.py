"""The public Python API, which `curvediff` exports."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.base.errors import UserError
from harness.base.keys import validated
from harness.base.metrics import Goal, MetricChoice
from harness.base.suite import Gate, Restarts, Suite
from harness.base.suite_file import SUITE_NAME, find_suite, load_suite
from harness.base.text import listing
from harness.commands.audit import audit_suite, load_audited_suite
from harness.commands.check import check_versions
from harness.commands.compare import Source, compare_sources
from harness.commands.versions import Effort, Request
from harness.judging.cost import DEFAULT_MAX_SEEDS
from harness.report.audit import AuditReport
from harness.report.audit_figure import audit_figure
from harness.report.audit_formats import render_audit_fragment, write_audit
from harness.report.content import Report
from harness.report.folder import render_for_notebook, write_report
from harness.running.driver import Progress
from harness.sources.options import ReadOptions
from harness.sources.sides import SideLike, read_side
from harness.store.store import Store

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Audit", "Comparison", "UserError", "audit", "check", "compare", "load"]
COLUMNS = ["case", "env_id", "seed", "metric", "step", "value"]


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """What `compare` and `check` return.

    Attributes:
        verdict: "identical", "pass", "improvement", "inconclusive", "regression" or "broken";
            with `expect`, "changed" too.
        computation: What lockstep found in a check: `status`, `updates` and `first_difference`.
        sentence: The verdict in plain words.
        envs: A result for each case and metric, worst first.
        change: The relative change in the main metric's final score, averaged over the cases.
        before, after: The sides' names.
        untested: What differs between the sides, but was not exercised.
        changed_files: The files that differ, if both sides are versions of the code.
        differences: The commands, settings, packages and hardware that differ.
        moved: Other logged metrics that differ by more than noise, clearest first. Advice only.
        first_difference: Where one seed's two runs first differ, if runs are repeatable.
        failures: The runs that failed, with the end of their logs.
        worst_run: A run that failed, or else the worst seed of the worst case, with its command.
        runs: The numbers of "new" and of "reused" runs.
        notes: Warnings and remarks about the comparison.
    """

    differences = property(lambda self: self.clues.differences)
    moved = property(lambda self: self.clues.moved)
    first_difference = property(lambda self: self.clues.first_difference)
    failures = property(lambda self: self.clues.failures)
    worst_run = property(lambda self: self.clues.worst_run)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.md, report.html, report.json and the figures."""
        write_report(self, Path(folder))

    def _repr_html_(self) -> str:
        return render_for_notebook(self)

    def __repr__(self) -> str:
        return f"<Comparison {self.verdict}: {self.sentence}>"


@dataclass(frozen=True, repr=False)
class Audit(AuditReport):
    """What `audit` returns.

    Attributes:
        verdict: "pass", "failed", "inconclusive" or "broken".
        sentence: The verdict in plain words.
        checks: A result for each case and check, with its `name`, `case`, `status`, `sentence` and
            `where`.
        failures: The runs that crashed, with the end of their output.
    """

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.md, report.html, report.json and summary.png."""
        write_audit(self, Path(folder))

    def _repr_html_(self) -> str:
        return render_audit_fragment(self, audit_figure(self))

    def __repr__(self) -> str:
        return f"<Audit {self.verdict}: {self.sentence}>"


def audit(
    suite: str | os.PathLike[str] | None = None,
    *,
    command: str | None = None,
    env_ids: str | Sequence[str] | None = None,
) -> Audit:
    """Look for bugs in the script as it is now, with no baseline.

    Prints nothing, and writes no report: see `Audit.save`. Raises `UserError` on bad input.

    Args:
        suite: Its file; by default, suite.toml. None is needed with `command` and `env_ids`.
        command: The training command, in place of the suite's.
        env_ids: The environments, in place of the suite's.
    """
    needs_no_file = command and env_ids and not Path(SUITE_NAME).exists()
    path = Path(suite) if suite else None if needs_no_file else find_suite()
    names = [env_ids] if isinstance(env_ids, str) else env_ids and list(env_ids)
    loaded = load_audited_suite(path, {"command": command, "env_ids": names})
    return Audit(**vars(audit_suite(loaded, Store.here(), Progress())))


def check(
    suite: str | os.PathLike[str] | None = None,
    base: str | None = None,
    head: str | None = None,
    *,
    max_seeds: int | None = None,
    min_seeds: int = 1,
    base_args: str = "",
    head_args: str = "",
    base_suite: bool = False,
    base_python: str | None = None,
    head_python: str | None = None,
    strict: bool = False,
    fresh: bool = False,
    expect: Literal["same"] | None = None,
    updates: int | None = None,
) -> Comparison:
    """Run a suite on two versions of this repository's code, until there is a verdict.

    Prints nothing, and writes no report: see `Comparison.save`. Raises `UserError` on bad input.

    Args:
        suite: The suite file; by default, suite.toml. Its commands run in the current folder.
        base: A git ref; by default, where the head left the default branch.
        head: A git ref; by default, the working tree.
        max_seeds: The most seeds that a case gets on each side; by default, 20.
        min_seeds: The fewest seeds that a case gets, even if its first seed is identical.
        base_args, head_args: Arguments to append to that side's commands.
        base_suite: Run the base with its own suite's commands and names for metrics.
        base_python, head_python: Run that side with this Python, and so with its packages.
        strict: A pass with anything `untested` becomes "inconclusive".
        fresh: Reuse no stored run.
        expect: With "same", ask only whether both sides compute the same, up to rounding.
        updates: With `expect`, the maximum number of optimizer steps to compare in each run.
    """
    path = Path(suite) if suite else find_suite()
    request = Request(
        load_suite(path, at=head),
        lambda commit: load_suite(path, at=commit),
        *(base, head, base_args, head_args, base_suite, base_python, head_python),
    )
    max_seeds = max(DEFAULT_MAX_SEEDS, min_seeds) if max_seeds is None else max_seeds
    effort = Effort(min_seeds, max_seeds, fresh, strict, expect=expect, updates=updates)
    return Comparison(**vars(check_versions(request, Store.here(), effort, Progress())))


def compare(
    before: SideLike,
    after: SideLike,
    margin: float | None = None,
    *,
    metric: str | Sequence[str] | None = None,
    goal: Goal | Mapping[str, Goal] | None = None,
    step_key: str | None = None,
    restarts: Restarts | None = None,
    log_pattern: str | None = None,
    score_ranges: Mapping[str, tuple[float, float]] | None = None,
    gate: Gate | None = None,
    guard: float | None = None,
    watch: Sequence[str] | None = None,
    before_metric: str | None = None,
    after_metric: str | None = None,
    before_step_key: str | None = None,
    after_step_key: str | None = None,
) -> Comparison:
    """Test whether `after` learns worse than `before`. Raises `UserError` on bad input.

    A side is a tag, a git ref, a folder of logs, a path pattern, a `wandb://` address, or a CSV or
    DataFrame with the columns env_id, seed, step and value. An omitted argument takes its value
    from the suite that launched the runs, or else its default. No file is written.

    Args:
        margin: The smallest relative drop that matters, such as 0.1 for 10%.
        metric: The key to score, or several.
        goal: "max" or "min", for all of them, or by key.
        step_key: The key or column that holds the step.
        restarts: If a step counter starts again, whether to "continue" the run or "replace" it.
        log_pattern: For printed logs, a regular expression with the groups `step` and `value`.
        score_ranges: By env id or case, the lowest and highest score, whose difference is 100%.
        gate: "each" rules the margin out on every case, and "suite" in their mean.
        guard: With gate="suite", the drop that no single case may have.
        watch: Cases that can show a regression, but do not prevent a pass if inconclusive.
        before_metric, after_metric: One side's own name for the metric.
        before_step_key, after_step_key: One side's own name for the step.
    """
    asked = validated(Suite, {"restarts": restarts, "log_pattern": log_pattern}, "`{}`".format)
    choice = MetricChoice.of(metric, goal, margin)
    options = ReadOptions(
        restarts=asked.restarts, log_pattern=log_pattern, printed_as=next(iter(choice.keys), None)
    )
    report = compare_sources(
        Source(
            before,
            replace(options, step_key=before_step_key or step_key),
            [before_metric] if before_metric else [],
        ),
        Source(
            after,
            replace(options, step_key=after_step_key or step_key),
            [after_metric] if after_metric else [],
        ),
        choice,
        dict(score_ranges=score_ranges, gate=gate, guard=guard, watch=watch),
    )
    return Comparison(**vars(report))


def load(
    side: SideLike,
    metric: str | Sequence[str] | None = None,
    step_key: str | None = None,
    restarts: Restarts | None = None,
) -> "pd.DataFrame":
    """Return a side's logged points as a DataFrame: case, env_id, seed, metric, step and value.

    `side` is anything that `compare` accepts, and `metric` defaults to the one that `compare` would
    score. Runs that failed or have not finished have no rows, and a warning names them.
    """
    import pandas as pd

    loaded = read_side(
        side, ReadOptions(step_key, restarts=restarts), MetricChoice.of(metric, None, None)
    )
    if absent := [f"{run.case} seed {run.seed}" for run in loaded.runs if not run.curves]:
        warnings.warn(f"{loaded.label} has no curve for {listing(absent)}.", stacklevel=2)
    frames = [
        pd.DataFrame(dict(zip(COLUMNS, (run.case, run.env_id, run.seed, key, *curve), strict=True)))
        for run in loaded.runs
        for key, curve in run.curves.items()
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=COLUMNS)

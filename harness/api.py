"""The functions that Python programs call."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.base.errors import UserError
from harness.base.keys import validated
from harness.base.metrics import Goal, MetricChoice
from harness.base.suite import Gate, Restarts, Suite
from harness.base.suite_file import find_suite, load_suite
from harness.base.text import listing
from harness.commands.check import Checker, Request, check_versions
from harness.commands.compare import Source, compare_sources
from harness.report.comparison import Comparison, describe
from harness.running.launcher import Progress
from harness.running.probe import TYPE_CHECKING
from harness.services.tracking import Tracking
from harness.sources.options import ReadOptions
from harness.sources.sides import SideLike, read_side
from harness.store.store import Store

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Comparison", "UserError", "check", "compare", "load"]
COLUMNS = ["case", "env_id", "seed", "metric", "step", "value"]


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
    strict: bool = False,
    fresh: bool = False,
) -> Comparison:
    """Run a suite on two versions of this repository's code, until there is a verdict.

    Prints nothing, and writes no report: see `Comparison.save`. Raises `UserError` on bad input.

    Args:
        suite: Its file; by default, suite.toml. Its commands run in the current folder.
        base: A git ref; by default, where the head left the default branch.
        head: A git ref; by default, the working tree.
        max_seeds: The most seeds that a case gets on each side; by default, 20.
        min_seeds: The fewest, even if the first is identical.
        base_args, head_args: What to add to that side's commands.
        base_suite: Run the base with its own suite's commands and names for metrics.
        strict: A pass with anything `untested` becomes "inconclusive".
        fresh: Reuse no stored run.
    """
    path = Path(suite) if suite else find_suite()
    request = Request(
        load_suite(path, at=head),
        lambda commit: load_suite(path, at=commit),
        *(base, head, base_args, head_args, base_suite, strict),
    )
    checker = Checker(Progress(), Tracking(), min_seeds, max_seeds, fresh)
    return describe(check_versions(request, Store.here(), checker))


def compare(
    before: SideLike,
    after: SideLike,
    margin: float | None = None,
    *,
    metric: str | Sequence[str] | None = None,
    goal: Goal | Mapping[str, Goal] | None = None,
    step_key: str | None = None,
    restarts: Restarts | None = None,
    score_ranges: Mapping[str, tuple[float, float]] | None = None,
    gate: Gate | None = None,
    guard: float | None = None,
    watch: Sequence[str] | None = None,
    before_metric: str | None = None,
    after_metric: str | None = None,
    before_step_key: str | None = None,
    after_step_key: str | None = None,
) -> Comparison:
    """Did `after` learn worse than `before`? Writes nothing; raises `UserError` on bad input.

    A side is a tag, a git ref, a folder of logs, a path pattern, a `wandb://` address, or a CSV or
    DataFrame with the columns env_id, seed, step and value. An argument that is left out is as
    the suite that launched the runs had it, or else as in a suite that does not set it.

    Args:
        margin: The drop that matters, such as 0.1.
        metric: The key to score, or several.
        goal: "max" or "min", for all of them, or by key.
        step_key: The key or column that holds the step.
        restarts: If a step counter starts again, whether to "continue" the run or "replace" it.
        score_ranges: By env id or case, the lowest and highest score, between which is 100%.
        gate: "each" rules the margin out on every case, and "suite" in their mean.
        guard: With gate="suite", the drop that no single case may have.
        watch: Cases that can raise an alarm, but cannot hold up a pass.
        before_metric, after_metric: One side's own name for the metric.
        before_step_key, after_step_key: And for the step.
    """
    options = ReadOptions(restarts=validated(Suite, {"restarts": restarts}, "`{}`".format).restarts)
    return compare_sources(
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
        MetricChoice.of(metric, goal, margin),
        dict(score_ranges=score_ranges, gate=gate, guard=guard, watch=watch),
    )


def load(
    side: SideLike,
    metric: str | Sequence[str] | None = None,
    step_key: str | None = None,
    restarts: Restarts | None = None,
) -> "pd.DataFrame":
    """A row for each logged point, with the columns case, env_id, seed, metric, step and value.

    `side` is anything that `compare` takes, and `metric` defaults to what that would score. Runs
    that failed or have not finished have no rows, and a warning names them.
    """
    import pandas as pd

    found = read_side(
        side, ReadOptions(step_key, restarts=restarts), MetricChoice.of(metric, None, None)
    )
    if absent := [f"{run.case} seed {run.seed}" for run in found.runs if not run.curves]:
        warnings.warn(f"{found.label} has no curve for {listing(absent)}.", stacklevel=2)
    frames = [
        pd.DataFrame(dict(zip(COLUMNS, (run.case, run.env_id, run.seed, key, *curve), strict=True)))
        for run in found.runs
        for key, curve in run.curves.items()
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=COLUMNS)

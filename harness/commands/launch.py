"""Run every seed of a suite on the current code, and tag the runs."""

import contextlib

from harness.base.runs import require_one_experiment
from harness.running.driver import Cancelled, Progress, run_sweep
from harness.running.sweep import Sweep
from harness.store.record import RunRecord


def launch(sweep: Sweep, progress: Progress) -> list[RunRecord]:
    """Run the seeds that are missing or have failed, and return the latest run of each seed."""
    _refuse_to_pool(sweep)
    # Order the runs by seed, so that an interrupted sweep has some runs of every case.
    slots = [(case, seed) for seed in sweep.suite.seeds for case in sweep.cases]
    with contextlib.suppress(Cancelled):
        run_sweep(sweep, slots, progress)
    runs = sweep.select().runs
    return [runs[slot] for slot in slots]


def _refuse_to_pool(sweep: Sweep) -> None:
    """Raise `UserError` if the sweep's tag already names runs of other code or another command."""
    for tag in sweep.version.tags or sweep.version.all_tags:
        for run in sweep.store.tagged(tag):
            stored, wanted = run.spec, sweep.target.specs.get(run.case)
            if not wanted or (stored.invocation, stored.version) == (
                wanted.invocation,
                wanted.version,
            ):
                continue
            # Runs are found from a git ref by its tree, so a moved git tag causes no conflict.
            was_moved = stored.describe == tag and stored.tree_hash != wanted.tree_hash
            if was_moved or not (run.is_under_way or run.succeeded):
                continue
            other = f"other code, {stored.describe or 'as the script has been edited since'}"
            if stored.command != wanted.command:
                other = f"another command, {stored.command}"
            elif stored.suite_variables != wanted.suite_variables:
                other = "other [variables]"
            advice = "Give this sweep its own --tag NAME; `curvediff tag` can move a name later."
            if run.is_under_way:
                advice += f" Or end those runs with: curvediff cancel {tag}"
            require_one_experiment(f"The tag {tag!r}", run.case, ["this one", other], advice)

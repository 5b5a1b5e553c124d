"""Fill a name with runs."""

import contextlib

from harness.base.runs import require_one_experiment
from harness.running.driver import Cancelled, Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.store.record import RunRecord


def launch(sweep: Sweep, progress: Progress) -> list[RunRecord]:
    """Run what is missing or failed, and return the run that counts for each seed."""
    _refuse_to_pool(sweep)
    # Seed by seed, so that an interrupted sweep has something on every case.
    slots = [(case, seed) for seed in sweep.suite.seeds for case in sweep.cases]
    with contextlib.suppress(Cancelled):
        run_sweeps([(sweep, slots)], progress)
    runs = sweep.select().runs
    return [runs[slot] for slot in slots]


def _refuse_to_pool(sweep: Sweep) -> None:
    """Stop before any work if the sweep's name already stands for something else."""
    for tag in sweep.tags or sweep.all_tags:
        for run in sweep.store.tagged(tag):
            theirs, ours = run.spec, sweep.target.specs.get(run.case)
            if not ours or (theirs.invocation, theirs.version) == (ours.invocation, ours.version):
                continue
            # Git's names are looked up by their tree, so a git tag that was moved is free.
            was_moved = theirs.describe == tag and theirs.tree_hash != ours.tree_hash
            if was_moved or not (run.is_under_way or run.succeeded):
                continue
            other = f"other code, {theirs.describe or 'as the script has been edited since'}"
            if theirs.command != ours.command:
                other = f"another command, {theirs.command}"
            elif theirs.suite_variables != ours.suite_variables:
                other = "other [variables]"
            advice = "Give this sweep its own --tag NAME; `curvediff tag` can move a name later."
            if run.is_under_way:
                advice += f" Or end those runs with: curvediff cancel {tag}"
            require_one_experiment(f"The tag {tag!r}", run.case, ["this one", other], advice)

"""Test a package upgrade, by comparing new runs of the base with its stored baseline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from harness.base.findings import Finding, StaleBaseline, UpgradeIsToBlame, UpgradeWasJudged
from harness.base.metrics import MetricChoice
from harness.base.verdicts import PASSES
from harness.judging.result import Result
from harness.judging.rounds import Rounds
from harness.judging.statistics import FEWEST_HEAD_SEEDS
from harness.planning.reuse import Candidate
from harness.planning.seeds import plan_round
from harness.running.driver import Progress, run_sweep
from harness.running.sweep import Sweep
from harness.sources.choice import choose_curves
from harness.store.trace import Lines


class Upgrade(NamedTuple):
    """The outcome of testing a package upgrade against the stored baseline."""

    result: Result  # The base's new runs, compared with its stored runs.
    finding: Finding  # To include in the report of the check that follows.
    packages: Mapping[str, str]  # The package versions that the stored runs used.


def judge_upgrade(
    base: Sweep, cases: list[str], max_seeds: int, progress: Progress, lines: Mapping[str, Lines]
) -> Upgrade | None:
    """Compare the base with its stored runs, if those stopped repeating after an upgrade.

    Returns None if the baseline still repeats, or if no package that it imports has changed.
    `lines` has, by case, the changed lines that new runs should trace.
    """
    selection = base.select()
    stale = [f for f in selection.stale_baselines() if f.case in cases and _was_upgraded(f, base)]
    if not stale:
        return None
    stored = {
        run.slot: run for candidate in stale for run in candidate.runs.values() if run.succeeded
    }
    stored_selection = replace(selection, runs=stored, candidates=[])
    seeds, changes = max(len(candidate.runs) for candidate in stale), stale[0].changes
    progress.say(
        "The stored baseline used other package versions. Comparing new runs of the base with "
        "it, to test the upgrade."
    )

    rounds = Rounds(
        [candidate.case for candidate in stale], min(max_seeds, max(seeds, FEWEST_HEAD_SEEDS))
    )
    while not rounds.is_over:
        scores = base.cache.final_scores(stored_selection)
        plan = plan_round(
            stored_selection, base.select(), rounds.seeds, scores, base.suite.start_seed
        ).head
        if plan.pending:
            run_sweep(base, plan.pending, progress, lines)
            continue
        before = replace(base.side(stored.values()), label=f"{base.version.label} as stored")
        after = replace(base.side(plan.keeps.values()), findings=[UpgradeIsToBlame(seeds)])
        result = rounds.judge(*choose_curves(before, after, MetricChoice()))

    finding: Finding = UpgradeWasJudged(changes, result.verdict)
    # A few stored seeds can rarely rule out a drop, so they block a pass only if they suggest one.
    looks_worse = any(
        r.change and -r.sign * r.change.estimate > r.change.margin for r in result.rows
    )
    if result.verdict not in PASSES and (looks_worse or seeds >= FEWEST_HEAD_SEEDS):
        finding = StaleBaseline(changes, None, seeds)
    return Upgrade(result, finding, next(iter(stored.values())).fingerprint.packages)


def _was_upgraded(candidate: Candidate, base: Sweep) -> bool:
    """Return whether stored runs of this same code imported a package that has since changed."""
    run, spec = candidate.runs[candidate.good_seeds[0]], base.target.specs[candidate.case]
    is_same_code = run.spec.code_hash == spec.code_hash or spec.tree_hash in run.reused_for
    trace = base.cache.trace(run.fingerprint.trace)
    changed = {mismatch.name for mismatch in candidate.mismatches if mismatch.kind == "packages"}
    return is_same_code and bool(changed & set((trace and trace.packages) or changed))

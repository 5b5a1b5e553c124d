"""A change of packages is a change too: the stored baseline is its base."""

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
from harness.running.driver import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.sources.choice import choose_curves


class Upgrade(NamedTuple):
    result: Result  # of today's runs of the base, against its stored ones
    finding: Finding  # for the check that follows
    packages: Mapping[str, str]  # of the stored runs


def judge_upgrade(
    base: Sweep, cases: list[str], max_seeds: int, progress: Progress
) -> Upgrade | None:
    """None unless the base's baseline has stopped repeating, and packages that it uses differ."""
    selection = base.select()
    stale = [f for f in selection.stale_baselines() if f.case in cases and _was_upgraded(f, base)]
    if not stale:
        return None
    stored = {run.slot: run for found in stale for run in found.runs.values() if run.succeeded}
    then = replace(selection, runs=stored, candidates=[])
    seeds, changes = max(len(found.runs) for found in stale), stale[0].changes
    progress.say(
        "The stored baseline had other packages. Judging today's runs of the base against it."
    )

    rounds = Rounds([found.case for found in stale], min(max_seeds, max(seeds, FEWEST_HEAD_SEEDS)))
    while not rounds.is_over:
        scores = base.final_scores(then)
        plan = plan_round(then, base.select(), rounds.seeds, scores, base.suite.start_seed).head
        if plan.pending:
            run_sweeps([(base, plan.pending)], progress)
            continue
        before = replace(base.side(stored.values()), label=f"{base.label} as stored")
        after = replace(base.side(plan.keeps.values()), findings=[UpgradeIsToBlame(seeds)])
        result = rounds.judge(*choose_curves(before, after, MetricChoice()))

    finding: Finding = UpgradeWasJudged(changes, result.verdict)
    # A few stored seeds can seldom rule a drop out, so they stop a pass only if they show one.
    looks_worse = any(
        r.change and -r.sign * r.change.estimate > r.change.margin for r in result.rows
    )
    if result.verdict not in PASSES and (looks_worse or seeds >= FEWEST_HEAD_SEEDS):
        finding = StaleBaseline(changes, None, seeds)
    return Upgrade(result, finding, next(iter(stored.values())).fingerprint.packages)


def _was_upgraded(candidate: Candidate, base: Sweep) -> bool:
    run, ours = candidate.runs[candidate.good_seeds[0]], base.target.specs[candidate.case]
    is_of_our_code = run.spec.code_hash == ours.code_hash or ours.tree_hash in run.reused_for
    trace = base.trace(run.fingerprint.trace)
    changed = {doubt.name for doubt in candidate.doubts if doubt.kind == "packages"}
    return is_of_our_code and bool(changed & set((trace and trace.packages) or changed))

"""Run many seeds of the base once, so that each later check runs only the head."""

import dataclasses
from typing import NamedTuple

from harness.base.git import Repository
from harness.base.metrics import MetricChoice
from harness.base.runs import CaseSeed, Finding
from harness.base.suite import Suite
from harness.commands.reuse import Version, is_of_a_commit
from harness.judging.audit import Audit, audit_baseline
from harness.judging.sameness import runs_repeat
from harness.judging.sides import rule_for
from harness.running.checkout import checked_out
from harness.running.launcher import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.services.tracking import Tracking
from harness.sources.choice import choose_curves
from harness.sources.stored import logged_keys
from harness.store.manifest import Manifest, now
from harness.store.store import Store

DEFAULT_SEEDS = 20


class Baseline(NamedTuple):
    audit: Audit | None  # None if a case has no run that succeeded
    failed: int
    new: int
    reused: int
    findings: list[Finding]


def fill_baseline(
    suite: Suite, store: Store, ref: str | None, progress: Progress, tracking: Tracking, fresh: bool
) -> Baseline:
    """`ref` is as `check` takes its base."""
    commit = Repository.required("baseline").base_commit(ref, "HEAD")
    with checked_out(suite, store, commit) as checkout:
        progress.say(f"The baseline is of the commit {checkout.name}, without uncommitted changes.")
        sweep = Sweep(checkout, logged_keys, [], tracking, True, must_be_new=lambda slot: fresh)
        version = Version(sweep, may_borrow=is_of_a_commit, fresh=fresh)

        def run(slots: list[CaseSeed]) -> None:
            run_sweeps([(sweep, slots)], progress)
            version.refresh()

        # One seed first, where that may show a stored baseline to hold for this code too.
        if doubted := {group.case for group in version.groups}:
            run([(case, version.first_seed(case, suite.start_seed)) for case in sorted(doubted)])
        version.carry_over()
        counting = {run.id for run in sweep.attempts()}
        carried = {s for s, run in version.runs.items() if run.succeeded and run.id not in counting}
        slots = [(case, seed) for seed in suite.seeds for case in sweep.cases]
        failures = [slot for slot, run in version.runs.items() if run.failure]
        run([slot for slot in dict.fromkeys([*slots, *failures]) if slot not in carried])

        reused = sum(run.id not in sweep.made for run in version.runs.values())
        repeats, failed_repeats = _try_repeats(version, progress)
        runs = list(version.runs.values())
        side = version.side(runs)
        new = len(sweep.made)
        audit = None
        if all(any(r.succeeded for r in runs if r.case == c) for c in sweep.cases):
            timed = [dataclasses.replace(run, fair_timing=True) for run in side.runs]
            side = dataclasses.replace(side, runs=timed)
            side, _ = choose_curves(side, side, MetricChoice())
            audit = audit_baseline(side, repeats, rule_for(side, side))
        failed = sum(not run.succeeded for run in runs) + failed_repeats
        return Baseline(audit, failed, new, reused, version.findings(runs))


def _try_repeats(version: Version, progress: Progress) -> tuple[dict[str, bool], int]:
    """By case, whether a seed came out the same twice; and how many second runs failed.

    The second run trains alone, as the first run of a check does, so that those two are alike.
    """
    sweep = version.sweep
    repeats = {group.case: True for group in version.groups if group.repeats}
    seeds: dict[str, int] = {}
    for (case, seed), run in sorted(version.runs.items()):
        if run.succeeded and case not in repeats:
            seeds.setdefault(case, seed)

    def successes() -> dict[CaseSeed, list[Manifest]]:
        runs = [sweep.settle(run) for run in sweep.attempts() if seeds.get(run.case) == run.seed]
        return {s: [r for r in runs if r.case == s[0] and r.succeeded] for s in seeds.items()}

    if once := [slot for slot, runs in successes().items() if len(runs) == 1]:
        progress.say("Running one seed again, to see whether it repeats.")
        again = dataclasses.replace(sweep, began=now(), must_be_new=lambda slot: True)
        run_sweeps([(again, once)], progress)
        version.refresh()
    twice = {case: runs[-2:] for (case, _), runs in successes().items() if len(runs) > 1}
    for case, runs in twice.items():
        repeats[case] = runs_repeat(*(version.side([run]).runs[0] for run in runs))
    return repeats, len(seeds) - len(twice)

"""Run many seeds of the base once, so that each later check runs only the head."""

from dataclasses import replace
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.findings import Finding
from harness.base.git import Repository
from harness.base.runs import CaseSeed
from harness.base.suite import Suite
from harness.diagnosis.stored_runs import findings_on_reuse
from harness.judging.noise import NoiseAnalysis, analyze_noise
from harness.judging.policy import policy_for
from harness.planning.reuse import VERIFICATION_SEEDS, Selection, plan_runs
from harness.planning.seeds import failed_slots_beside, verification_slots
from harness.running.driver import Progress, run_sweep
from harness.running.sweep import Sweep
from harness.running.version import Version
from harness.services.tracking import Tracking
from harness.sources.choice import read_curves
from harness.store.record import RunRecord, now
from harness.store.store import Store
from harness.workspace.checkout import checked_out

DEFAULT_SEEDS = 20


class Baseline(NamedTuple):
    """The outcome of `curvediff baseline`: the noise analysis, and the counts of runs."""

    analysis: NoiseAnalysis | None  # None if a case has no run that succeeded
    failed: int
    new: int
    reused: int
    findings: list[Finding]


def fill_baseline(
    suite: Suite, store: Store, ref: str | None, progress: Progress, tracking: Tracking, fresh: bool
) -> Baseline:
    """Run the missing seeds of a commit, record them as its baseline, and analyze their noise.

    `ref` names the commit as `check --base` would. None means `check`'s default base.
    """
    commit = Repository.required("baseline").base_commit(ref, "HEAD")
    with checked_out(suite, store, commit) as checkout:
        progress.say(f"The baseline is of the commit {checkout.name}, without uncommitted changes.")
        sweep = Sweep.of(Version.of(checkout, tracking), fresh=fresh, borrows=True)
        sweep.claim()
        _try_one_seed(sweep, ref, progress)
        # Run a few seeds first. If they repeat a stored baseline, all of it can be reused.
        while to_verify := plan_runs(sweep.select(), _verification_slots(sweep)).pending:
            run_sweep(sweep, to_verify, progress)
        kept = sweep.select().kept(sweep.cases)
        slots = [(case, seed) for seed in suite.seeds for case in sweep.cases]
        slots = [slot for slot in slots if slot not in kept] + failed_slots_beside(
            sweep.select(), kept
        )
        slots += [slot for slot, run in sweep.select().runs.items() if run.failure]
        run_sweep(sweep, list(dict.fromkeys(slots)), progress)

        selection = sweep.select()
        runs = list({**selection.runs, **selection.kept(sweep.cases)}.values())
        reused = sum(not selection.is_new(run) for run in runs)
        repeats, failed_repeats = _try_repeats(sweep, selection, progress)
        sweep.claim()
        for case, spec in sweep.target.specs.items():
            if ids := [run.id for run in runs if run.case == case and run.succeeded]:
                store.record_baseline(spec, ids)
        analysis = None
        if all(map(selection.of_case, sweep.cases)):
            side = sweep.side(runs)
            side = read_curves(side, side.metrics)
            side = replace(side, runs=[replace(run, fair_timing=True) for run in side.runs])
            analysis = analyze_noise(side, repeats, policy_for(side, side))
    failed = sum(not run.succeeded for run in runs) + failed_repeats
    findings = findings_on_reuse(sweep.version.label, selection, runs)
    return Baseline(analysis, failed, len(sweep.cache.started), reused, findings)


def _verification_slots(sweep: Sweep) -> list[CaseSeed]:
    """Return the seeds to run again in order to find out whether stored runs can be reused."""
    selection = sweep.select()
    return verification_slots(
        selection, list(sweep.cases), sweep.cache.final_scores(selection), VERIFICATION_SEEDS
    )


class FirstSeedFailed(UserError):
    exit_status = 4  # the same status as for a failed run


def _try_one_seed(sweep: Sweep, ref: str | None, progress: Progress) -> None:
    """Run one seed of each untried command first, so that a mistake costs only one run."""
    checkout, to_verify = sweep.checkout, _verification_slots(sweep)
    same_code = (run for run in sweep.cache.records() if run.spec.code_hash == checkout.code_hash)
    tried = {run.spec.command_name for run in same_code if run.succeeded}
    slots = []
    for name, case in sweep.cases.items():
        if case.command_name not in tried:
            tried.add(case.command_name)
            slots.append(
                next((s for s in to_verify if s[0] == name), (name, sweep.suite.start_seed))
            )
    if slots:
        progress.say("Trying one seed first.")
        run_sweep(sweep, slots, progress)
    runs = sweep.select().runs
    if failed := next((runs[slot] for slot in slots if runs[slot].failure), None):
        advice = "The baseline leaves out uncommitted changes, so commit any files that it needs."
        if not ref and checkout.snapshot.commit != Repository.required("baseline").commit("HEAD"):
            advice = (
                "That is `check`'s default base, which lacks your newer commits. To include them, "
                "add --ref HEAD, and give `check` --base HEAD."
            )
        raise FirstSeedFailed(
            f"The first seed {failed.failure}, so no more were started. It ran the commit "
            f"{checkout.name}. {advice}"
        )


def _try_repeats(
    sweep: Sweep, selection: Selection, progress: Progress
) -> tuple[dict[str, bool], int]:
    """Run one seed of each case twice, to find out whether training is deterministic.

    Returns whether each case repeated exactly, and how many second runs failed. The second run is
    never batched with other seeds, so that it resembles the first run of a check.
    """
    repeats = {candidate.case: True for candidate in selection.candidates if candidate.repeats}
    untried = (case for case in sweep.cases if case not in repeats)
    slots = [(case, min(seeds)) for case in untried if (seeds := selection.of_case(case))]

    def successes(slot: CaseSeed) -> list[RunRecord]:
        return [run for run in selection.attempts if run.slot == slot and run.succeeded]

    if ran_once := [slot for slot in slots if len(successes(slot)) == 1]:
        progress.say("Running one seed again, to see whether it repeats.")
        run_sweep(sweep.with_target(began=now(), renewed_slots=ran_once), ran_once, progress)
        selection = sweep.select()
    ran_twice = {slot[0]: runs[-2:] for slot in slots if len(runs := successes(slot)) > 1}
    repeats |= {
        case: sweep.cache.is_repeat(a, b, even_if_flat=True) for case, (a, b) in ran_twice.items()
    }
    return repeats, len(slots) - len(ran_twice)

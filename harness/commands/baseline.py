"""Run many seeds of the base once, so that each later check runs only the head."""

from dataclasses import replace
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.findings import Finding
from harness.base.git import Repository
from harness.base.runs import CaseSeed
from harness.base.suite import Suite
from harness.diagnosis.untested import notes_on_reuse
from harness.judging.noise import NoiseAnalysis, analyze_noise
from harness.judging.policy import policy_for
from harness.planning.reuse import VERIFICATION_SEEDS, Selection, plan_runs
from harness.planning.seeds import failed_beside, slots_that_test
from harness.running.driver import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.services.tracking import Tracking
from harness.store.record import RunRecord, now
from harness.store.store import Store
from harness.workspace.checkout import checked_out

DEFAULT_SEEDS = 20


class Baseline(NamedTuple):
    analysis: NoiseAnalysis | None  # None if a case has no run that succeeded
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
        sweep = Sweep(checkout, tracking, fresh=fresh, borrows=True)
        sweep.claim()
        _try_one_seed(sweep, ref, progress)
        # A few seeds first, where they may show a stored baseline to hold for this code too.
        while tests := plan_runs(sweep.select(), _tests(sweep)).pending:
            run_sweeps([(sweep, tests)], progress)
        kept = sweep.select().kept(sweep.cases)
        slots = [(case, seed) for seed in suite.seeds for case in sweep.cases]
        slots = [slot for slot in slots if slot not in kept] + failed_beside(sweep.select(), kept)
        slots += [slot for slot, run in sweep.select().runs.items() if run.failure]
        run_sweeps([(sweep, list(dict.fromkeys(slots)))], progress)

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
            side = sweep.read(runs)
            side = replace(side, runs=[replace(run, fair_timing=True) for run in side.runs])
            analysis = analyze_noise(side, repeats, policy_for(side, side))
    failed = sum(not run.succeeded for run in runs) + failed_repeats
    noted = notes_on_reuse(sweep.label, selection, {run.id for run in runs})
    return Baseline(analysis, failed, len(sweep.started), reused, noted)


def _tests(sweep: Sweep) -> list[CaseSeed]:
    selection = sweep.select()
    return slots_that_test(
        selection, list(sweep.cases), sweep.final_scores(selection), VERIFICATION_SEEDS
    )


class FirstSeedFailed(UserError):
    exit_status = 4  # as for any run that failed


def _try_one_seed(sweep: Sweep, ref: str | None, progress: Progress) -> None:
    """Unless a command is known to run at this commit, so that a mistake costs one run."""
    checkout, tests = sweep.checkout, _tests(sweep)
    ours = (run for run in sweep.records() if run.spec.code_hash == checkout.code_hash)
    tried = {run.spec.command_name for run in ours if run.succeeded}
    slots = []
    for name, case in sweep.cases.items():
        if case.command_name not in tried:
            tried.add(case.command_name)
            slots.append(next((s for s in tests if s[0] == name), (name, sweep.suite.start_seed)))
    if slots:
        progress.say("Trying one seed first.")
        run_sweeps([(sweep, slots)], progress)
    runs = sweep.select().runs
    if failed := next((runs[slot] for slot in slots if runs[slot].failure), None):
        advice = "The baseline leaves out uncommitted changes, so commit what it needs."
        if not ref and checkout.snapshot.commit != Repository.required("baseline").commit("HEAD"):
            advice = (
                "That is `check`'s default base, and lacks your newer commits. To run those, add "
                "--ref HEAD, and give `check` --base HEAD."
            )
        raise FirstSeedFailed(
            f"The first seed {failed.failure}, so no more were started. It ran the commit "
            f"{checkout.name}. {advice}"
        )


def _try_repeats(
    sweep: Sweep, selection: Selection, progress: Progress
) -> tuple[dict[str, bool], int]:
    """By case, whether a seed came out the same twice; and how many second runs failed.

    The second run trains alone, as the first run of a check does, so that those two are alike.
    """
    repeats = {found.case: True for found in selection.candidates if found.repeats}
    untried = (case for case in sweep.cases if case not in repeats)
    slots = [(case, min(seeds)) for case in untried if (seeds := selection.of_case(case))]

    def successes(slot: CaseSeed) -> list[RunRecord]:
        return [run for run in selection.attempts if run.slot == slot and run.succeeded]

    if once := [slot for slot in slots if len(successes(slot)) == 1]:
        progress.say("Running one seed again, to see whether it repeats.")
        target = sweep.target
        sweep.target = replace(target, began=now(), renewed_slots=once)
        run_sweeps([(sweep, once)], progress)
        sweep.target = target
        selection = sweep.select()
    twice = {slot[0]: runs[-2:] for slot in slots if len(runs := successes(slot)) > 1}
    repeats |= {case: sweep.is_repeat(a, b, even_if_flat=True) for case, (a, b) in twice.items()}
    return repeats, len(slots) - len(twice)

"""Run a suite on two versions of the code, adding seeds until there is a verdict."""

import itertools
from dataclasses import replace

from harness.base.findings import DifferentGpus, Finding, OnlyIgnoredFiles, RoundsEnded, SameCode
from harness.base.metrics import MetricChoice
from harness.base.runs import Side
from harness.base.text import counted
from harness.commands.check_plan import (
    final_scores,
    has_time_for,
    lines_to_trace,
    plan_lockstep,
    plan_seeds,
    with_shared_runs,
    with_untraced_runs_renewed,
)
from harness.commands.lockstep import Lockstep
from harness.commands.lockstep_round import lockstep_after_first_round
from harness.commands.upgrade import Upgrade, judge_upgrade
from harness.commands.versions import Effort, Request, Versions, checked_out_versions
from harness.diagnosis.requirements import uninstalled_requirements
from harness.diagnosis.stored_runs import (
    finding_on_no_change,
    findings_on_changed_inputs,
    findings_on_reuse,
)
from harness.diagnosis.untested import findings_on_untested_code, runs_the_same, start_alike
from harness.judging.computation import merged
from harness.judging.policy import no_looser_than
from harness.judging.result import Result
from harness.judging.rounds import Rounds, SeedCounts
from harness.judging.sides import judge_computation, with_computation
from harness.planning.hardware import cases_on_different_gpus, gpu_models
from harness.planning.seeds import RoundPlan
from harness.report.content import Report, describe
from harness.running.driver import Progress, SweepWork, run_sweeps
from harness.sources.choice import choose_curves
from harness.store.store import Store
from harness.store.trace import Trace


def check_versions(request: Request, store: Store, effort: Effort, progress: Progress) -> Report:
    """Check out both versions, compare them, and return the report."""
    with checked_out_versions(request, store, effort) as versions:
        result = judge_versions(versions, effort, progress)
    before, after = result.sides
    if not effort.expect:
        store.record_check(before.experiment_hash, after.experiment_hash, result.verdict)
    return describe(result, versions.change.files)


def judge_versions(versions: Versions, effort: Effort, progress: Progress) -> Result:
    """Run two checked-out versions as far as a verdict needs, and return the result."""
    base, head = versions.base, versions.head
    base.claim()
    head.claim()
    stored = counted(sum(run.succeeded for run in base.select().runs.values()), "stored run")
    progress.say(f"The base is {base.version.label} ({stored}), and the head {head.version.label}.")
    return (_expect_same if effort.expect else _run_rounds)(versions, effort, progress)


def _expect_same(versions: Versions, effort: Effort, progress: Progress) -> Result:
    """Compare the versions by lockstep alone, for `--expect same`."""
    base, head, change = versions.base, versions.head, versions.change
    lines = change.removed, change.with_openers(change.lines)
    lockstep = Lockstep(base, head, change, progress, effort.deadline, lines)
    slots = plan_lockstep(versions, versions.cases, effort)
    results = lockstep.follow_each(slots, effort.updates, falls_back=True)
    # A change to ignored files gets one seed. If that seed read one of them, it needs more.
    pair_traces = [*lockstep.traces(0), *lockstep.traces(1)]
    needed = plan_lockstep(versions, versions.cases, effort, pair_traces)
    if len(needed) > len(slots) and all(result.is_same for result in results):
        more_slots = [slot for slot in needed if slot not in slots]
        results += lockstep.follow_each(more_slots, effort.updates, falls_back=True)
    computation = replace(merged(results), runs=lockstep.runs)
    traces = lockstep.traces(0), lockstep.traces(1)
    ended_early = computation.is_broken or not computation.is_same
    findings = _findings_on_change(versions, traces, ended_early, upgrade=None)
    before, after = lockstep.side(0), replace(lockstep.side(1), findings=findings)
    policy = replace(head.suite.policy, strict=effort.strict)
    return judge_computation(computation, before, after, policy)


def _run_rounds(versions: Versions, effort: Effort, progress: Progress) -> Result:
    """Plan, run, read and judge, with more seeds in each round, until there is a verdict."""
    rounds = Rounds(versions.cases, effort.max_seeds, effort.min_seeds)
    versions, _ = _run_round(with_untraced_runs_renewed(versions), rounds.seeds, effort, progress)
    base_lines = lines_to_trace(versions, versions.base)
    upgrade = judge_upgrade(versions.base, versions.cases, effort.max_seeds, progress, base_lines)
    if upgrade and upgrade.result.verdict == "regression":
        return upgrade.result

    for number in itertools.count(1):
        versions, plan = _run_round(versions, rounds.seeds, effort, progress)
        result = rounds.judge(*_read_sides(versions, plan, upgrade), effort.strict)
        progress.judged(number, result)
        if number == 1:
            computation = lockstep_after_first_round(versions, plan, result, effort, progress)
        result = with_computation(result, computation)
        if result.decision.by_lockstep:
            _let_head_reuse_baseline(versions, plan, result)
            return result
        # Agreement that did not settle the first round is now "unknown", and settles no later one.
        computation = result.computation or computation
        if rounds.is_over or not has_time_for(versions, rounds.seeds, effort):
            break

    versions.base.claim()
    versions.head.claim()
    is_at_limit = effort.max_seeds in rounds.seeds.values() and result.verdict == "inconclusive"
    limit = effort.max_seeds if is_at_limit else None
    return result.with_finding(RoundsEnded(number, out_of_time=not rounds.is_over, max_seeds=limit))


def _run_round(
    versions: Versions, seeds: SeedCounts, effort: Effort, progress: Progress
) -> tuple[Versions, RoundPlan]:
    """Run until each case has its seeds. Returns the updated versions, and the runs to judge.

    This plans repeatedly, because a run can show that stored runs are reusable, or are not.
    """
    while True:
        versions = with_shared_runs(versions)
        plan = plan_seeds(versions, seeds, effort)
        if not plan.has_work:
            return versions, plan
        work = [
            SweepWork(sweep, side_plan.pending, lines_to_trace(versions, sweep))
            for sweep, side_plan in ((versions.base, plan.base), (versions.head, plan.head))
            if side_plan.pending
        ]
        # If only ignored files differ, run one side first: the other may then reuse its runs.
        is_shared = runs_the_same(versions.base.checkout, versions.head.checkout)
        run_sweeps(work[:1] if is_shared else work, progress)


def _let_head_reuse_baseline(versions: Versions, plan: RoundPlan, result: Result) -> None:
    """Record that the base's runs also serve as a baseline for a head that differs by rounding."""
    base, head = versions.base.checkout, versions.head.checkout
    if result.verdict == "pass" and start_alike(base, head):
        for run in plan.base.keeps.values():
            head.store.note_reuse(run.id, head.snapshot.tree_hash)


def _read_sides(versions: Versions, plan: RoundPlan, upgrade: Upgrade | None) -> tuple[Side, Side]:
    """Read the curves of a round's runs. All findings are attached to the head's side."""
    base, head = versions.base, versions.head
    base_runs, head_runs = list(plan.base.keeps.values()), list(plan.head.keeps.values())
    base_selection, head_selection = base.select(), head.select()
    base_traces = base.cache.traces([*base_runs, *base_selection.runs.values()])
    # A run that wrote into a shared folder matters even if a later run has replaced it.
    base_traces += [trace for trace in base.cache.traces(base.cache.records()) if trace.wrote]
    head_traces = head.cache.traces(head_selection.runs.values())
    ended_early = not all(run.succeeded for run in (*base_runs, *head_runs))

    findings = _findings_on_change(versions, (base_traces, head_traces), ended_early, upgrade)
    scores = final_scores(versions, base_selection, head_selection)
    if cases := cases_on_different_gpus(base_runs, head_runs, scores):
        models = (sorted(gpu_models(runs, cases)) for runs in (base_runs, head_runs))
        findings.append(DifferentGpus(cases, *models))
    findings += findings_on_reuse(base.version.label, base_selection, base_runs)
    findings += findings_on_reuse(head.version.label, head_selection, head_runs)

    head_side = replace(head.side(head_runs), findings=findings)
    before, after = choose_curves(base.side(base_runs), head_side, MetricChoice())
    return before, no_looser_than(versions.base_commit_suite, before, after)


def _findings_on_change(
    versions: Versions,
    traces: tuple[list[Trace], list[Trace]],
    ended_early: bool,
    upgrade: Upgrade | None,
) -> list[Finding]:
    """Collect the findings on whether the runs with these traces really tested the change."""
    base, head, change = versions.base.checkout, versions.head.checkout, versions.change
    findings = versions.findings + findings_on_untested_code(
        base, head, change, traces, ended_early
    )
    if any(name in trace.files for trace in traces[1] for name in change.files):
        findings = [finding for finding in findings if not isinstance(finding, OnlyIgnoredFiles)]
    imported = {name for trace in (*traces[0], *traces[1]) for name in trace.packages or ()}
    installed = upgrade.packages if upgrade else base.packages, head.packages
    findings += uninstalled_requirements((base, head), change.files, imported, installed)
    if upgrade:
        findings.append(upgrade.finding)
    elif versions.base_is_default and SameCode() in findings:
        findings.remove(SameCode())
        return [*findings, finding_on_no_change(versions.base.select())]
    return findings + findings_on_changed_inputs(versions.base.select(), base)

"""Run a suite on two versions of the code, for no more seeds than the answer needs."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harness.base.errors import UserError
from harness.base.findings import (
    AcceptanceExpired,
    BaseIsAhead,
    BaseSuiteUnreadable,
    DifferentGpus,
    Finding,
    OnlyIgnoredFiles,
    RoundsEnded,
    SameCode,
    SuiteChanged,
)
from harness.base.git import Repository
from harness.base.metrics import MetricChoice
from harness.base.runs import CaseSeed, Side
from harness.base.suite import Suite
from harness.base.text import counted
from harness.commands.lockstep import Lockstep
from harness.commands.lockstep_round import lockstep_after_first_round
from harness.commands.upgrade import Upgrade, judge_upgrade
from harness.diagnosis.changes import Change, newly_accepted
from harness.diagnosis.requirements import uninstalled_requirements
from harness.diagnosis.untested import (
    is_cosmetic,
    note_on_no_change,
    notes_on_changed_inputs,
    notes_on_reuse,
    runs_the_same,
    start_alike,
    untested_suite,
    what_was_not_run,
)
from harness.judging.computation import Computation
from harness.judging.cost import DEFAULT_MAX_SEEDS
from harness.judging.policy import no_looser_than
from harness.judging.result import Result
from harness.judging.rounds import Rounds, SeedCounts, looks
from harness.judging.sides import judge_computation, with_computation
from harness.planning.hardware import cases_on_different_gpus, gpu_models
from harness.planning.reuse import VERIFICATION_SEEDS, Selection, witnesses_for_each
from harness.planning.seeds import RoundPlan, plan_round, slots_to_follow
from harness.report.content import Report, describe
from harness.running.driver import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.services.tracking import Tracking
from harness.sources.choice import choose_curves
from harness.store.store import Store
from harness.store.trace import Lines, Trace
from harness.workspace.checkout import checked_out


class Request(NamedTuple):
    """What is to be checked. The suite is the head's."""

    suite: Suite
    read_suite_at: Callable[[str], Suite]  # as a commit has it, under the same flags
    base: str | None = None  # None for where the head left the default branch
    head: str | None = None  # None for the working tree
    base_args: str = ""
    head_args: str = ""
    base_suite: bool = False
    base_python: str | None = None
    head_python: str | None = None


@dataclass(frozen=True)
class Effort:
    """How hard to look. One deadline covers all the comparisons of a command."""

    min_seeds: int = 1
    max_seeds: int = DEFAULT_MAX_SEEDS
    fresh: bool = False
    strict: bool = False
    deadline: float = math.inf
    tracking: Tracking = field(default_factory=Tracking)
    expect: str | None = None  # "same" asks only whether the computation is
    updates: int | None = None  # and only of so many

    def __post_init__(self) -> None:
        looks(self.max_seeds, self.min_seeds)  # refuses bad counts before any work
        if self.expect not in (None, "same"):
            raise UserError(f"--expect can only be `same`, not {self.expect!r}.")
        if self.updates is not None and not self.expect:
            raise UserError("--updates limits a lockstep. Give it with --expect same.")
        if self.updates is not None and self.updates < 1:
            raise UserError(f"--updates must be at least 1, not {self.updates}.")


@dataclass(frozen=True)
class Versions:
    """The two sides of a check, before any run."""

    base: Sweep
    head: Sweep
    change: Change
    cases: list[str]
    first_seed: int
    findings: list[Finding]  # what is known without running
    base_is_a_guess: bool
    earlier_suite: Suite | None  # the base's own, which the change may not loosen


def check_versions(request: Request, store: Store, effort: Effort, progress: Progress) -> Report:
    with checked_out_versions(request, store, effort) as versions:
        result = judge_versions(versions, effort, progress)
    before, after = result.sides
    if not effort.expect:
        store.record_check(before.experiment_hash, after.experiment_hash, result.verdict)
    return describe(result, versions.change.files)


@contextlib.contextmanager
def checked_out_versions(
    request: Request, store: Store, effort: Effort, lowest_seed: int = 0
) -> Iterator[Versions]:
    repository, suite = Repository.required("check"), request.suite
    tip = repository.commit(request.head or "HEAD")
    commit = repository.base_commit(request.base, request.head or "HEAD")
    earlier, known = _suite_of_the_base(request, repository, commit)
    base_suite = suite.with_arguments(request.base_args).with_python(request.base_python)
    base_suite = base_suite.as_run_by(earlier) if earlier and request.base_suite else base_suite
    head_suite = suite.with_arguments(request.head_args).with_python(request.head_python)
    with (
        checked_out(base_suite, store, commit) as base,
        checked_out(head_suite, store, request.head) as head,
    ):
        for case in (*base.cases.values(), *head.cases.values()) if effort.max_seeds > 1 else ():
            case.require("{seed}")
        change = Change.between(base.snapshot, head.snapshot)
        if ahead := repository.commits_between(tip, commit):
            known.append(BaseIsAhead(str(request.base), len(ahead)))
        if runs_the_same(base, head) and not any(isinstance(n, SuiteChanged) for n in known):
            known.append(OnlyIgnoredFiles(change.files) if change.files else SameCode())

        timed = [name for name, case in head.cases.items() if case.is_timed]
        wishes: dict[str, Any] = dict(
            fresh=effort.fresh, renewed_cases=timed, lowest_seed=lowest_seed
        )
        # The base may borrow another commit's runs, but never those of the change under test.
        under_test = {
            *repository.commits_between(commit, tip),
            head.snapshot.tree_hash,
            head.code_hash,
        }
        untagged = replace(effort.tracking, pull_request=None)
        before = Sweep(base, untagged, borrows=True, under_test=under_test - {None}, **wishes)
        after = Sweep(head, effort.tracking, **wishes)
        before.other_side, after.other_side = after, before
        accepted = newly_accepted(head.suite_file or "", base.snapshot, head.snapshot)
        after.policy = replace(after.policy, accepted=accepted)
        if spent := sorted(suite.accept.keys() - accepted.keys()):
            known.append(AcceptanceExpired(spent))
        if runs_the_same(base, head):
            after.started = before.started
        first_seed = max(suite.start_seed, lowest_seed)
        yield Versions(
            before, after, change, list(head.cases), first_seed, known, not request.base, earlier
        )


def judge_versions(versions: Versions, effort: Effort, progress: Progress) -> Result:
    base, head = versions.base, versions.head
    base.claim()
    head.claim()
    stored = counted(sum(run.succeeded for run in base.select().runs.values()), "stored run")
    progress.say(f"The base is {base.label} ({stored}), and the head {head.label}.")
    return (_expect_same if effort.expect else _run_rounds)(versions, effort, progress)


def _expect_same(versions: Versions, effort: Effort, progress: Progress) -> Result:
    """Lockstep alone."""
    base, head, change = versions.base, versions.head, versions.change
    base.lines = dict.fromkeys(versions.cases, change.removed)
    head.lines = dict.fromkeys(versions.cases, change.with_openers(change.lines))
    lockstep = Lockstep(base, head, change, progress, effort.deadline)
    slots = plan_lockstep(versions, versions.cases, effort)
    found = lockstep.follow(slots, effort.updates, falls_back=True)
    traces = lockstep.traces(0), lockstep.traces(1)
    known = _what_is_known(versions, traces, found.is_broken or not found.is_same, None)
    before, after = lockstep.side(0), replace(lockstep.side(1), findings=known)
    policy = replace(head.suite.policy, strict=effort.strict)
    return judge_computation(found, before, after, policy)


def _run_rounds(versions: Versions, effort: Effort, progress: Progress) -> Result:
    """Plan, run, read and judge, with more seeds each time, until there is a verdict."""
    base, head = versions.base, versions.head
    _ask_about_changed_lines(versions)

    rounds = Rounds(versions.cases, effort.max_seeds, effort.min_seeds)
    _run_round(versions, rounds.seeds, effort, progress)
    upgrade = judge_upgrade(base, versions.cases, effort.max_seeds, progress)
    if upgrade and upgrade.result.verdict == "regression":
        return upgrade.result

    for number in itertools.count(1):
        plan = _run_round(versions, rounds.seeds, effort, progress)
        result = rounds.judge(*_read(versions, plan, upgrade), effort.strict)
        progress.judged(number, result)
        if number == 1:
            computation = _tell_rounding_from_change(versions, plan, result, effort, progress)
        result = with_computation(result, computation)
        if result.decision.by_lockstep:
            _pass_the_baseline_on(versions, plan, result)
            return result
        # Agreement that did not settle the first round is now "unknown", and settles no later one.
        computation = result.computation or computation
        if rounds.is_over or not _has_time_for(versions, rounds.seeds, effort):
            break

    base.claim()
    head.claim()
    ran_out = effort.max_seeds in rounds.seeds.values() and result.verdict == "inconclusive"
    return result.with_finding(RoundsEnded(number, not rounds.is_over, effort.max_seeds * ran_out))


def _tell_rounding_from_change(
    versions: Versions, plan: RoundPlan, result: Result, effort: Effort, progress: Progress
) -> Computation:
    """Run lockstep after the first round, as far as the time budget allows."""
    # Where the scores were equal, several seeds have shown that already.
    max_seeds = effort.min_seeds if result.verdict == "identical" else effort.max_seeds
    lockstep = Lockstep(versions.base, versions.head, versions.change, progress, effort.deadline)
    return lockstep_after_first_round(
        lockstep,
        plan,
        result,
        effort.min_seeds,
        choose_slots=lambda cases: plan_lockstep(
            versions, cases, replace(effort, max_seeds=max_seeds)
        ),
        has_time_for=lambda cases: _has_time_for(
            versions, dict.fromkeys(cases, VERIFICATION_SEEDS), effort
        ),
    )


def _pass_the_baseline_on(versions: Versions, plan: RoundPlan, result: Result) -> None:
    """Once a change that only rounds is merged, the base's runs are a sample of its scores too."""
    base, head = versions.base.checkout, versions.head.checkout
    if result.verdict == "pass" and start_alike(base, head):
        for run in plan.base.keeps.values():
            head.store.note_reuse(run.id, head.snapshot.tree_hash)


def _decide_whether_one_run_suffices(versions: Versions) -> None:
    """Tell the planner whether only ignored files differ, and no run so far has read one."""
    base, head, files = versions.base, versions.head, versions.change.files
    suffices = bool(files) and runs_the_same(base.checkout, head.checkout)
    if suffices:
        suffices = all(
            trace.files.keys().isdisjoint(files) for trace in base.traces(base.records())
        )
    for sweep in (base, head):
        sweep.target = replace(sweep.target, one_run_suffices=suffices)


def plan_seeds(versions: Versions, seeds: SeedCounts, effort: Effort) -> RoundPlan:
    _decide_whether_one_run_suffices(versions)
    base, head = versions.base.select(), versions.head.select()
    scores = versions.base.final_scores(base) | versions.head.final_scores(head)
    witnesses = _witnesses(versions, base, head, len(seeds), effort)
    return plan_round(base, head, seeds, scores, versions.first_seed, witnesses)


def plan_lockstep(versions: Versions, cases: list[str], effort: Effort) -> list[CaseSeed]:
    base, head = versions.base.select(), versions.head.select()
    scores = versions.base.final_scores(base) | versions.head.final_scores(head)
    count = max(effort.min_seeds, _witnesses(versions, base, head, len(cases), effort))
    return slots_to_follow(base, head, dict.fromkeys(cases, count), scores, versions.first_seed)


def _witnesses(
    versions: Versions, base: Selection, head: Selection, cases: int, effort: Effort
) -> int:
    """How many seeds of each case must agree before the sides count as the same."""
    traces = [*versions.base.traces(base.runs.values()), *versions.head.traces(head.runs.values())]
    if is_cosmetic(versions.base.checkout, versions.head.checkout, versions.change, traces):
        return 1
    return min(witnesses_for_each(cases), effort.max_seeds)


def seconds_for(versions: Versions, plan: RoundPlan) -> float | None:
    """By the stored runs of the same commands, if there are any."""
    known = [run for run in versions.base.records() + versions.head.records() if run.succeeded]
    times = {c: [r.seconds for r in known if r.case == c and r.seconds] for c in versions.cases}
    overall = [seconds for found in times.values() for seconds in found]
    runs = [case for case, _ in (*plan.base.pending, *plan.head.pending)]
    if not runs or not overall:
        return None if runs else 0
    typical = {case: statistics.median(times[case] or overall) for case in set(runs)}
    turns = math.ceil(len(runs) / (versions.head.executor.capacity or len(runs)))
    return turns * statistics.fmean(typical[case] for case in runs)


def _suite_of_the_base(
    request: Request, repository: Repository, commit: str
) -> tuple[Suite | None, list[Finding]]:
    """The base's own, and what the check leaves untested of a change to the suite itself."""
    suite = request.suite
    if not suite.path or not repository.file_at(commit, suite.path):
        return None, []
    try:
        earlier = request.read_suite_at(commit)
        later = request.read_suite_at(request.head) if request.head else suite
        return earlier, untested_suite(earlier, later, request.base_suite)
    except UserError as error:
        if request.base_suite:
            raise UserError(f"The base's own suite cannot be used: {error}") from None
        return None, [BaseSuiteUnreadable(str(error))]


def _has_time_for(versions: Versions, seeds: SeedCounts, effort: Effort) -> bool:
    if effort.deadline == math.inf:
        return True
    seconds = seconds_for(versions, plan_seeds(versions, seeds, effort))
    return seconds == 0 or time.monotonic() + (seconds or 0) <= effort.deadline


def _lines_left(versions: Versions) -> Iterator[tuple[Sweep, Lines]]:
    """For each side, the changed statements that none of its runs has reached."""
    base, head, change = versions.base, versions.head, versions.change
    yield base, change.unreached_removed(base.traces(base.select().runs.values()))
    yield head, change.unreached(head.traces(head.select().runs.values()))


def _ask_about_changed_lines(versions: Versions) -> None:
    """A stored run may not have been asked about them. Then one seed of its case runs again."""
    for sweep, lines in _lines_left(versions):
        selection, renewed = sweep.select(), []
        scores = sweep.final_scores(selection)
        for case in versions.cases:
            runs = selection.of_case(case).values()
            traces = sweep.traces(runs)
            wanted = {(n, s[0]) for t in traces for n in t.code for s in lines.get(n, ())}
            traced = {(n, line) for t in traces for n, found in t.traced.items() for line in found}
            if wanted - traced:
                renewed.append(max(runs, key=lambda run: scores[run.id]).slot)
        sweep.target = replace(sweep.target, renewed_slots=renewed)


def _run_round(
    versions: Versions, seeds: SeedCounts, effort: Effort, progress: Progress
) -> RoundPlan:
    """What the first runs show can call for a few more, or make stored ones do."""
    while (plan := plan_seeds(versions, seeds, effort)).has_work:
        _run(versions, plan, progress)
    return plan


def _run(versions: Versions, plan: RoundPlan, progress: Progress) -> None:
    for sweep, lines in _lines_left(versions):
        # Tracing takes time, so a case that is timed is traced in its first runs only.
        untimed = (c for c in versions.cases if not (sweep.cases[c].is_timed and sweep.started))
        is_head = sweep is versions.head
        sweep.lines = dict.fromkeys(
            untimed, versions.change.with_openers(lines) if is_head else lines
        )
    work = [(versions.base, plan.base.pending), (versions.head, plan.head.pending)]
    work = [(sweep, slots) for sweep, slots in work if slots]
    # If only ignored files differ, the head can take the base's runs once it has seen them.
    is_shared = runs_the_same(versions.base.checkout, versions.head.checkout)
    run_sweeps(work[:1] if is_shared else work, progress)


def _read(versions: Versions, plan: RoundPlan, upgrade: Upgrade | None) -> tuple[Side, Side]:
    """The sides with their curves, and with all that is known of whether the change was run."""
    base, head = versions.base, versions.head
    old, new = list(plan.base.keeps.values()), list(plan.head.keeps.values())
    selections = base.select(), head.select()
    # A run that filled a shared folder may since have been replaced.
    traces = base.traces([*old, *selections[0].runs.values()])
    traces += [trace for trace in base.traces(base.records()) if trace.wrote]
    head_traces = head.traces(selections[1].runs.values())
    cut_short = not all(run.succeeded for run in (*old, *new))
    known = _what_is_known(versions, (traces, head_traces), cut_short, upgrade)
    scores = base.final_scores(selections[0]) | head.final_scores(selections[1])
    if cases := cases_on_different_gpus(old, new, scores):
        known.append(DifferentGpus(cases, *(sorted(gpu_models(r, cases)) for r in (old, new))))
    for sweep, selection, used in zip((base, head), selections, (old, new), strict=True):
        known += notes_on_reuse(sweep.label, selection, {run.id for run in used})
    before, after = choose_curves(
        base.side(old), replace(head.side(new), findings=known), MetricChoice()
    )
    return before, no_looser_than(versions.earlier_suite, before, after)


def _what_is_known(
    versions: Versions,
    traces: tuple[list[Trace], list[Trace]],
    cut_short: bool,
    upgrade: Upgrade | None,
) -> list[Finding]:
    """Of whether runs with these traces have tried the change."""
    base, head, change = versions.base.checkout, versions.head.checkout, versions.change
    known = [*versions.findings, *what_was_not_run(base, head, change, traces, cut_short)]
    if any(name in trace.files for trace in traces[1] for name in change.files):
        known = [note for note in known if not isinstance(note, OnlyIgnoredFiles)]
    imported = {name for trace in (*traces[0], *traces[1]) for name in trace.packages or ()}
    installed = upgrade.packages if upgrade else base.packages, head.packages
    known += uninstalled_requirements((base, head), change.files, imported, installed)
    known += [upgrade.finding] if upgrade else []
    if versions.base_is_a_guess and SameCode() in known and not upgrade:
        known.remove(SameCode())
        return [*known, note_on_no_change(versions.base.select())]
    return known + notes_on_changed_inputs(versions.base.select(), base)

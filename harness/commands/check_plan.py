"""Plan the runs of a check: which seeds to start, which lines to trace, and how long it takes."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from harness.base.runs import CaseSeed
from harness.commands.versions import Effort, Versions
from harness.diagnosis.untested import is_cosmetic, runs_the_same
from harness.judging.rounds import SeedCounts
from harness.planning.reuse import Selection, verification_seeds_per_case
from harness.planning.seeds import RoundPlan, plan_round, slots_to_follow
from harness.running.sweep import Sweep
from harness.store.trace import Lines, Trace


def plan_seeds(versions: Versions, seeds: SeedCounts, effort: Effort) -> RoundPlan:
    """Return the runs to start and to reuse, so that each case has the given number of seeds."""
    base, head = versions.base.select(), versions.head.select()
    scores = final_scores(versions, base, head)
    verification_seeds = _verification_seeds(versions, base, head, len(seeds), effort)
    return plan_round(base, head, seeds, scores, versions.first_seed, verification_seeds)


def plan_lockstep(
    versions: Versions, cases: list[str], effort: Effort, pair_traces: Sequence[Trace] = ()
) -> list[CaseSeed]:
    """Return the case and seed of each pair that lockstep should run, in order.

    `pair_traces` are those of the pairs that have already run.
    """
    base, head = versions.base.select(), versions.head.select()
    scores = final_scores(versions, base, head)
    needed = _verification_seeds(versions, base, head, len(cases), effort, pair_traces)
    count = max(effort.min_seeds, needed)
    return slots_to_follow(base, head, dict.fromkeys(cases, count), scores, versions.first_seed)


def final_scores(versions: Versions, base: Selection, head: Selection) -> dict[str, float]:
    """Return the final scores of both versions' runs, by run id."""
    return versions.base.cache.final_scores(base) | versions.head.cache.final_scores(head)


def with_shared_runs(versions: Versions) -> Versions:
    """Let one run serve both versions, if only ignored files differ and no run has read any.

    Any new run could read such a file, so this has to be called again before each plan.
    """
    base, head, files = versions.base, versions.head, versions.change.files
    suffices = (
        bool(files)
        and runs_the_same(base.checkout, head.checkout)
        and all(t.files.keys().isdisjoint(files) for t in base.cache.traces(base.cache.records()))
    )
    base, head = (sweep.with_target(one_run_suffices=suffices) for sweep in (base, head))
    return replace(versions, base=base, head=head)


def with_untraced_runs_renewed(versions: Versions) -> Versions:
    """Plan to rerun one seed of each case whose stored runs did not trace the changed lines."""

    def renewed(sweep: Sweep) -> Sweep:
        lines, selection, slots = _unreached_lines(versions, sweep), sweep.select(), []
        scores = sweep.cache.final_scores(selection)
        for case in versions.cases:
            runs = selection.of_case(case).values()
            traces = sweep.cache.traces(runs)
            executed_files = {file for trace in traces for file in trace.code}
            wanted = {(file, first) for file in executed_files for first, _ in lines.get(file, ())}
            traced = {
                (file, line)
                for trace in traces
                for file, numbers in trace.traced.items()
                for line in numbers
            }
            if wanted - traced:
                slots.append(max(runs, key=lambda run: scores[run.id]).slot)
        return sweep.with_target(renewed_slots=slots)

    return replace(versions, base=renewed(versions.base), head=renewed(versions.head))


def lines_to_trace(versions: Versions, sweep: Sweep) -> dict[str, Lines]:
    """Return, by case, the changed lines that the next runs of the base or head should trace."""
    lines = _unreached_lines(versions, sweep)
    if sweep.version is versions.head.version:
        lines = versions.change.with_openers(lines)
    # Tracing slows a run down, so a case whose speed is judged is traced in its first runs only.
    cases = (c for c in versions.cases if not (sweep.cases[c].is_timed and sweep.cache.started))
    return dict.fromkeys(cases, lines)


def seconds_for(versions: Versions, plan: RoundPlan) -> float | None:
    """Estimate the wall time of a plan from stored runs. Returns None if none are stored."""
    records = versions.base.cache.records() + versions.head.cache.records()
    durations = {
        case: [run.seconds for run in records if run.succeeded and run.case == case and run.seconds]
        for case in versions.cases
    }
    all_durations = [seconds for of_case in durations.values() for seconds in of_case]
    pending = [case for case, _ in (*plan.base.pending, *plan.head.pending)]
    if not pending or not all_durations:
        return None if pending else 0
    typical = {case: statistics.median(durations[case] or all_durations) for case in set(pending)}
    waves = math.ceil(len(pending) / (versions.head.version.executor.capacity or len(pending)))
    return waves * statistics.fmean(typical[case] for case in pending)


def has_time_for(versions: Versions, seeds: SeedCounts, effort: Effort) -> bool:
    """Return whether a round with these seed counts is expected to end before the deadline."""
    if effort.deadline == math.inf:
        return True
    seconds = seconds_for(versions, plan_seeds(versions, seeds, effort))
    return seconds == 0 or time.monotonic() + (seconds or 0) <= effort.deadline


def _unreached_lines(versions: Versions, sweep: Sweep) -> Lines:
    """Return the changed statements of the base or head that none of its runs has executed."""
    traces = sweep.cache.traces(sweep.select().runs.values())
    if sweep.version is versions.head.version:
        return versions.change.unreached(traces)
    return versions.change.unreached_removed(traces)


def _verification_seeds(
    versions: Versions,
    base: Selection,
    head: Selection,
    cases: int,
    effort: Effort,
    pair_traces: Sequence[Trace] = (),
) -> int:
    """Return how many seeds of each case must agree before the versions count as identical."""
    traces = [
        *versions.base.cache.traces(base.runs.values()),
        *versions.head.cache.traces(head.runs.values()),
        *pair_traces,
    ]
    if is_cosmetic(versions.base.checkout, versions.head.checkout, versions.change, traces):
        return 1
    return min(verification_seeds_per_case(cases), effort.max_seeds)

"""Follows seeds of two versions in lockstep, and makes sure that a difference is the change's."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.base.metrics import usual_return
from harness.base.runs import CaseSeed, Curve, Side
from harness.base.text import counted
from harness.commands.lockstep_cause import CauseFinder
from harness.commands.lockstep_doubts import (
    UNREPEATABLE,
    doubt_about_division,
    doubt_about_hidden_envs,
    doubt_about_logs,
    doubt_about_repeating,
    lenient_plan,
    run_control,
)
from harness.diagnosis.changes import Change
from harness.diagnosis.variables import with_variables
from harness.judging.computation import (
    LOGGED_LIMIT,
    Computation,
    Divergence,
    LoggedDifference,
    is_same_difference,
    logged_differences,
)
from harness.judging.sameness import likeness
from harness.probe.lockstep.comparator import LIMITS
from harness.probe.lockstep.protocol import Difference, Measurements, Plan
from harness.running.driver import Progress
from harness.running.pair_supervisor import ROLES
from harness.running.pairs import Pair, PairRun, run_pairs
from harness.running.sweep import Sweep
from harness.store.trace import Lines, Trace

MAX_RERUNS = 4  # of one seed, with higher limits or without lockstep
NO_OPTIMIZER = "the script uses no optimizer of torch or optax"


class Lockstep:
    """Runs pairs of one change. What one seed teaches about its case applies to the next seeds."""

    def __init__(
        self,
        base: Sweep,
        head: Sweep,
        change: Change,
        progress: Progress,
        deadline: float,
        traced_lines: tuple[Lines, Lines],
    ) -> None:
        self.traced_lines = traced_lines  # of the base, and of the head
        self.base, self.head, self.change = base, head, change
        self.progress, self.deadline = progress, deadline
        self.plans: dict[str, Plan | None] = {}  # by case; None where the sides run freely
        self.obstacles: dict[str, str] = {}  # by case, why they do
        self.unsteady_metrics: dict[str, set[str]] = {}  # by case, those that never repeat
        self.falls_back = False
        self.final_runs: list[PairRun] = []  # the last pair of each slot
        self.runs = 0
        self.pair_seconds = 0.0  # that the latest single pair took

    def follow_each(
        self, slots: Sequence[CaseSeed], updates: int | None, falls_back: bool
    ) -> list[Computation]:
        """Run a pair for each slot, and return the results up to the first that changed or broke.

        With `falls_back`, a script that cannot be followed runs freely, and its logs are compared.
        """
        self.falls_back = falls_back
        self.plans = {case: Plan(LIMITS, max_updates=updates) for case, _ in slots}
        extent = f", for up to {counted(updates, 'update')}" if updates else ""
        self.progress.say(f"Running {counted(len(slots), 'seed')} in lockstep{extent}.")
        results = []
        pairs = run_pairs(map(self._pair, slots), self.head, self.progress)
        with contextlib.closing(pairs):
            for pair_run in pairs:
                self.runs += 2
                results.append(result := self._settle(pair_run))
                self.progress.followed(result)
                if result.status == "changed" or result.is_broken:
                    break
                # Without a single update, the other seeds would meet the same obstacle.
                if result.status == "unknown" and not falls_back and not result.updates:
                    break
        return results

    def side(self, index: int) -> Side:
        """Return the base's runs in lockstep for index 0, and the head's for 1."""
        sides = [pair_run.sides[index] for pair_run in self.final_runs]
        return replace(sides[0], runs=[side.runs[0] for side in sides])

    def traces(self, index: int) -> list[Trace]:
        return [trace for pair_run in self.final_runs for trace in pair_run.traces[index]]

    def _pair(self, slot: CaseSeed) -> Pair:
        return Pair(self.base, self.head, slot, self.plans[slot[0]], lines=self.traced_lines)

    def _run(self, pair: Pair) -> PairRun:
        self.runs += 2
        started = time.monotonic()
        (pair_run,) = run_pairs([pair], self.head, self.progress)
        self.pair_seconds = time.monotonic() - started
        return pair_run

    def _settle(self, pair_run: PairRun) -> Computation:
        """Judge a pair, and run it again whenever that calls for another plan."""
        result = None
        for _ in range(MAX_RERUNS):
            pair_run = self._with_aligned_generators(pair_run)
            if result := self._judge(pair_run):
                break
            pair_run = self._run(self._pair(pair_run.pair.slot))
        self.final_runs.append(pair_run)
        return result or _unknown(pair_run, "the script's own rounding is too large to tell")

    def _with_aligned_generators(self, pair_run: PairRun) -> PairRun:
        """If the sides may only have drawn different random numbers, try giving them the same."""
        measurements, difference = pair_run.measurements, pair_run.difference
        plan = pair_run.pair.plan
        if not (measurements and difference and plan) or pair_run.has_failed or pair_run.obstacle:
            return pair_run
        is_only_ambiguous = difference.doubt and difference.detected_at is None
        may_help = (
            measurements.variables.may_differ_in_random_numbers and not plan.aligns_generators
        )
        if not may_help or is_only_ambiguous:
            return pair_run
        self.progress.say(
            f"The sides differ at update {difference.update:,}. Trying again with the base's "
            "random numbers."
        )
        plan = replace(
            plan, aligns_generators=True, base_only_call_sites=measurements.base_only_call_sites
        )
        aligned = self._run(pair_run.pair._replace(plan=plan))
        if aligned.has_failed or aligned.obstacle or aligned.deadlock or not aligned.measurements:
            return pair_run
        if is_same_difference(difference, aligned.difference):
            return pair_run
        self.plans[pair_run.pair.slot[0]] = plan
        return aligned

    def _judge(self, pair_run: PairRun) -> Computation | None:
        """Return what a pair shows, or None if it has to run again with its case's new plan."""
        case, measurements = pair_run.pair.slot[0], pair_run.measurements
        if pair_run.has_failed:
            return replace(_unknown(pair_run, "a side failed in lockstep"), is_broken=True)
        # Ranks that have already differed can end up waiting for each other in a circle. A
        # difference in a count has no size, and may be only the result of ending the pair.
        difference = pair_run.difference
        if pair_run.deadlock and not (difference and difference.size):
            return _unknown(pair_run, pair_run.deadlock)
        if pair_run.obstacle and self.falls_back:
            self.plans[case], self.obstacles[case] = None, pair_run.obstacle
            self.progress.say(f"Lockstep cannot follow {case}: {pair_run.obstacle}.")
            return None
        if pair_run.obstacle or (not measurements and not self.falls_back):
            return _unknown(pair_run, pair_run.obstacle or NO_OPTIMIZER)
        if measurements and difference:
            return self._judge_difference(pair_run, measurements, difference)
        return self._judge_logs(pair_run)

    def _judge_difference(
        self, pair_run: PairRun, measurements: Measurements, difference: Difference
    ) -> Computation | None:
        """Run the base against itself, to learn whether the difference is the change's."""
        plan, (case, seed) = pair_run.pair.plan, pair_run.pair.slot
        assert plan
        self.progress.say(
            f"The sides differ at update {difference.update:,}. Running the base against itself."
        )
        control_run = run_control(pair_run, difference, self._run)
        if control_run.has_failed or not (control := control_run.measurements):
            return _unknown(pair_run, "the base failed when it was run against itself")
        if doubt := doubt_about_repeating(pair_run, difference, control):
            return _unknown(pair_run, doubt)
        if new_plan := lenient_plan(pair_run, difference, control_run, self._run):
            self.plans[case] = new_plan
            return None
        if doubt := (
            doubt_about_division(pair_run, difference, self._run)
            or difference.doubt
            or doubt_about_hidden_envs(pair_run, difference, control, self._run)
        ):
            return _unknown(
                pair_run, f"the sides differ at update {difference.update:,}, but {doubt}"
            )

        divergence = Divergence(
            case,
            seed,
            difference.update,
            difference.env_step,
            difference.quantity,
            difference.size,
            parameters=difference.tensor_names,
            extra_seeds=pair_run.pair.extra_seeds,
        )
        experiment_plan = replace(
            plan,
            max_updates=difference.detected_at or plan.max_updates,
            is_experiment=True,
            assumes_rounding=not (
                difference.follows_exact_agreement or measurements.flipped_actions
            ),
        )
        return self._changed(
            pair_run,
            with_variables(divergence, measurements.variables, control.variables.differing),
            experiment_plan,
            lambda run: is_same_difference(difference, run.difference),
        )

    def _judge_logs(self, pair_run: PairRun) -> Computation:
        """Compare the logs of sides whose updates agreed, or that ran freely."""
        measurements, plan = pair_run.measurements, pair_run.pair.plan
        case, seed = pair_run.pair.slot
        obstacle = None if measurements else self.obstacles.get(case, NO_OPTIMIZER)
        limit = LOGGED_LIMIT if measurements else 0
        unsteady = self.unsteady_metrics.setdefault(case, set())

        def steady_differences(run: PairRun, limit: float) -> list[LoggedDifference]:
            return [d for d in _logged_differences(run, limit) if d.key not in unsteady]

        def unknown(reason: str) -> Computation:
            return _unknown(pair_run, f"{obstacle}, and {reason}" if obstacle else reason)

        if differences := steady_differences(pair_run, limit):
            self.progress.say(
                f"The sides' {differences[0].key} differs. Running the base against itself."
            )
            control_plan = plan and replace(plan, nudge=1, base_only_call_sites=[])
            control = self._run(Pair(self.base, self.base, (case, seed), control_plan))
            control_keys = {difference.key for difference in _logged_differences(control, limit)}
            if control.has_failed or control_keys & _judged_curves(pair_run)[0].keys():
                return unknown(UNREPEATABLE)
            unsteady |= control_keys
            differences = [d for d in differences if d.key not in unsteady]
        if differences:
            if doubt := doubt_about_logs(pair_run, differences[0]):
                return unknown(doubt)
            step, size, key = differences[0]
            update = None
            if measurements and measurements.env_steps and not pair_run.pair.extra_seeds:
                later = [point.update for point in measurements.trail if point.env_step >= step]
                update = min(later, default=measurements.updates)
            result = self._changed(
                pair_run,
                Divergence(case, seed, update, step, key, size, is_logged=True),
                plan and replace(plan, is_experiment=True),
                lambda run: (
                    not run.difference
                    and any(d.key == key and d.step == step for d in steady_differences(run, limit))
                ),
            )
            return replace(result, reason=obstacle)

        if not measurements and not likeness(*(side.runs[0] for side in pair_run.sides)).is_telling:
            return unknown("nothing that it logs varies")
        is_exact = not measurements or (
            measurements.is_exact and not steady_differences(pair_run, 0)
        )
        return replace(
            _unknown(pair_run, obstacle),
            status="identical" if is_exact else "rounding",
            random_streams="aligned" if plan and plan.aligns_generators else "own",
        )

    def _changed(
        self,
        pair_run: PairRun,
        divergence: Divergence,
        experiment_plan: Plan | None,
        shows_difference: Callable[[PairRun], bool],
    ) -> Computation:
        self.progress.say("The change has altered the computation.")
        finder = CauseFinder(pair_run, self.change, experiment_plan, self._run, shows_difference)
        divergence = finder.locate(divergence, self.pair_seconds, self.deadline, self.progress)
        return replace(_unknown(pair_run, None), status="changed", first_difference=divergence)


def _unknown(pair_run: PairRun, reason: str | None) -> Computation:
    """Return what a pair has shown, short of a status."""
    measurements, plan = pair_run.measurements, pair_run.pair.plan
    result = Computation(
        "unknown",
        reason=reason,
        slots=[pair_run.pair.slot],
        is_partial=pair_run.was_stopped,
        limits=plan.limits if plan else LIMITS,
        ranks=(pair_run.divisions[0].ranks, pair_run.divisions[1].ranks),
        drifts={role: d for role, d in zip(ROLES, pair_run.drifts, strict=True) if d},
    )
    if not measurements:
        return result
    return replace(
        result,
        updates=measurements.updates,
        trail=measurements.trail,
        spikes=measurements.spikes,
        flipped_actions=measurements.flipped_actions,
        has_one_sided_envs=measurements.has_one_sided_envs,
    )


def _judged_curves(pair_run: PairRun) -> tuple[dict[str, str], list[dict[str, Curve]]]:
    """Return the head's key for each of the base's judged metrics, and all curves of both sides."""
    curves = [dict(side.runs[0].all_curves) for side in pair_run.sides]
    keys = (
        [
            metric.key or usual_return(list(logged)) or ""
            for metric in side.metrics[pair_run.pair.slot[0]]
            if not metric.timing
        ]
        for side, logged in zip(pair_run.sides, curves, strict=True)
    )
    return dict(zip(*keys, strict=False)), curves


def _logged_differences(pair_run: PairRun, limit: float) -> list[LoggedDifference]:
    head_keys, (base, head) = _judged_curves(pair_run)
    head |= {key: head[head_key] for key, head_key in head_keys.items() if head_key in head}
    if len(set(pair_run.divisions)) > 1:
        # An unscored metric, such as a loss, is usually a mean over one part of the batch.
        base = {key: curve for key, curve in base.items() if key in head_keys}
    return logged_differences(base, head, head_keys, limit, is_whole=not pair_run.was_stopped)

"""Experiments that may show a difference between the sides to be no fault of the change."""

from collections.abc import Callable
from dataclasses import replace

from harness.base.text import counted
from harness.judging.computation import (
    CEILING,
    LoggedDifference,
    may_be_noise,
    plan_for_own_rounding,
)
from harness.judging.ranks import Division
from harness.probe.lockstep.comparator import LIMITS
from harness.probe.lockstep.protocol import Difference, Measurements, Plan
from harness.running.pairs import Pair, PairRun

RunPair = Callable[[Pair], PairRun]

# How far a control runs beyond the update in question. Where it is to show how often rounding flips
# an action, it needs several rollouts.
CONTROL_UPDATES, CONTROL_UPDATES_FOR_FLIPS = 30, 300
COARSE_NUDGE = 256  # times the last bit
# A difference has recurred if it is this close: a bug's first small effect may pass for rounding.
RECURRENCE_UPDATES = 2
UNREPEATABLE = "the base does not repeat itself"
HIDDEN_FLIP = (
    "rounding may have flipped an action in an env inside compiled code, where the sides cannot be "
    "brought back in step"
)


def run_control(pair_run: PairRun, difference: Difference, run: RunPair) -> PairRun:
    """Run the base against itself, with its weights nudged in the last bit, to see its rounding."""
    pair, measurements, certain_at = pair_run.pair, pair_run.measurements, difference.detected_at
    assert pair.plan and measurements
    extra_updates = CONTROL_UPDATES_FOR_FLIPS if measurements.may_hide_envs else CONTROL_UPDATES
    plan = replace(
        pair.plan,
        limits=dict.fromkeys(LIMITS, CEILING),
        max_updates=certain_at + extra_updates if certain_at else pair.plan.max_updates,
        base_only_call_sites=[],
        nudge=1,
        variables_update=certain_at,
    )
    return run(Pair(pair.base, pair.base, pair.slot, plan))


def doubt_about_repeating(
    pair_run: PairRun, difference: Difference, control: Measurements
) -> str | None:
    """Return where the base differs from itself, if that is no later than the sides differ."""
    own = control.difference
    if not own or own.doubt or own.update > difference.update:
        return None
    if pair_run.measurements and pair_run.measurements.may_hide_envs and own.update > 1:
        return None  # the nudge may have flipped an action, which `doubt_about_hidden_envs` reports
    where = f"its {own.quantity} at update {own.update:,}"
    return f"{UNREPEATABLE} in {where}, so check that all of it is seeded"


def lenient_plan(
    pair_run: PairRun, difference: Difference, control_run: PairRun, run: RunPair
) -> Plan | None:
    """Return a plan with higher limits, if the script's own rounding can explain the difference."""
    plan, control_plan = pair_run.pair.plan, control_run.pair.plan
    measurements, control = pair_run.measurements, control_run.measurements
    assert plan and control_plan and measurements and control
    lenient = plan_for_own_rounding(plan, difference, control)
    if lenient or not may_be_noise(difference, measurements):
        return lenient
    # The script's own rounding can swallow a nudge of one bit, and so hide the noise.
    coarse_pair = control_run.pair._replace(plan=replace(control_plan, nudge=COARSE_NUDGE))
    if not (coarse := run(coarse_pair).measurements):
        return None
    noise = replace(control, noisy_tensors=coarse.noisy_tensors)
    return plan_for_own_rounding(plan, difference, noise)


def doubt_about_logs(pair_run: PairRun, difference: LoggedDifference) -> str | None:
    """Return why a logged metric may differ although the sides compute the same."""
    measurements, (_, size, key) = pair_run.measurements, difference
    if size is not None and size <= LIMITS["update"]:
        return f"{key} first differs by only {size:.0e}, which may be rounding or a bug"
    if measurements and measurements.flipped_actions:
        return f"{key} differs, and rounding may have flipped an action"
    if measurements and measurements.may_hide_envs and not measurements.is_exact:
        return f"{key} differs, but {HIDDEN_FLIP}"
    if len({division.ranks for division in pair_run.divisions}) > 1:
        return (
            f"the updates agree, but {key} differs, and may cover only one rank's share of the "
            "data. To compare it, log its mean over all ranks"
        )
    return None


def doubt_about_hidden_envs(
    pair_run: PairRun, difference: Difference, control: Measurements, run: RunPair
) -> str | None:
    """Return why a difference may be the result of one flipped action, or None if it is not.

    A flip needs a near tie between two actions. If the base has such ties often, it differs from
    itself in `control`. If it has them rarely, a slight shift of the weights removes this one,
    while a bug is still there at the same update.
    """
    plan = pair_run.pair.plan
    if not (plan and pair_run.measurements and pair_run.measurements.may_hide_envs):
        return None
    if control.difference:
        return HIDDEN_FLIP
    if difference.update == 1:
        return None
    last_update = difference.detected_at and difference.detected_at + RECURRENCE_UPDATES
    plan = replace(plan, shifts_weights=True, max_updates=last_update or plan.max_updates)
    again = run(pair_run.pair._replace(plan=plan)).difference
    has_recurred = again and abs(again.update - difference.update) <= RECURRENCE_UPDATES
    return None if has_recurred else HIDDEN_FLIP


def doubt_about_division(pair_run: PairRun, difference: Difference, run: RunPair) -> str | None:
    """Return why sides that divide their batches differently cannot be expected to agree."""
    plan, (base, head) = pair_run.pair.plan, pair_run.divisions
    if not plan or base == head or difference.quantity == "initial weights":
        return None
    base_drifts, head_drifts = map(bool, pair_run.drifts)
    if base.ranks != head.ranks and base_drifts != head_drifts:  # a fault, whatever the data
        return None
    plan = replace(plan, describes_batches=True, max_updates=difference.update)
    base_batches, head_batches = run(pair_run.pair._replace(plan=plan)).batches
    batches = list(zip(base_batches, head_batches, strict=False))[: difference.update]
    divisions = f"the base has {_describe(base, head)} and the head has {_describe(head, base)}"
    if not batches:
        return f"{divisions}, and their batches could not be compared"
    if not all(first.has_same_data(second) for first, second in batches):
        # With equal numbers of ranks the envs were compared, so the change chose other data.
        return (
            f"{divisions}, and they do not train on the same global batch. To compare them, give "
            "both the same data, and let each rank take its share of it"
            if base.ranks != head.ranks
            else None
        )
    if all(batch.draws_random_numbers for batch in batches[-1]):
        return (
            f"{divisions}, so dropout, or another random layer, gives each sample a different "
            "mask. To compare them, turn dropout off on both sides"
        )
    return None


def _describe(division: Division, other: Division) -> str:
    if division.ranks != other.ranks:
        return counted(division.ranks, "rank")
    return f"{counted(division.backward_passes, 'accumulation step')} for each update"

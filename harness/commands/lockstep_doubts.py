"""Experiments that may show a difference between the sides to be no fault of the change."""

from collections.abc import Callable
from dataclasses import replace

from harness.base.text import counted
from harness.judging.ranks import Division
from harness.probe.lockstep.protocol import Difference, Measurements
from harness.running.pairs import Pair, PairRun

RunPair = Callable[[Pair], PairRun]

# A difference has recurred if it is this close: a bug's first small effect may pass for rounding.
RECURRENCE_UPDATES = 2
HIDDEN_FLIP = (
    "rounding may have flipped an action in an env inside compiled code, where the sides cannot be "
    "brought back in step"
)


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
    shifted = run(pair_run.pair._replace(plan=plan)).measurements
    again = shifted and shifted.difference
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

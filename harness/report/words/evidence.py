"""Words for what the runs of a case show."""

import json
from collections import defaultdict
from collections.abc import Mapping

from harness.base.text import counted, exact_percent, listing


def failed_seeds(before: Mapping[int, str], after: Mapping[int, str]) -> str:
    groups = defaultdict(list)
    for side, failed in (("after", after), ("before", before)):
        for seed, reason in failed.items():
            groups[f"({side}) {reason.rstrip('.')}"].append(seed)
    parts = [
        f"seed{'s' * (len(seeds) > 1)} {listing(seeds)} {what}" for what, seeds in groups.items()
    ]
    text = "; ".join(parts[:3]) + ("; and more" if len(parts) > 3 else "")
    return f"{text[0].upper()}{text[1:]}."


def unfinished_seeds(before: list[int], after: list[int]) -> str:
    waiting = [*(f"{seed} (before)" for seed in before), *(f"{seed} (after)" for seed in after)]
    seeds = f"Seed {waiting[0]} has" if len(waiting) == 1 else f"Seeds {listing(waiting)} have"
    return f"{seeds} not finished: let the sweep end, or launch those seeds again."


def collapse_unseen(runs: int, rate: float, on_one: float) -> str:
    alone = f", or of {on_one:.0%} on a single case," if on_one > rate else ""
    return (
        f"A collapse of up to {rate:.0%} of seeds{alone} cannot be ruled out by "
        f"{counted(runs, 'run')} of the head. To look for a rarer one, raise --min-seeds."
    )


def suite_gate_would_help(passes: bool, guard: float) -> str:
    outcome = "these runs would pass" if passes else "fewer seeds would do"
    return (
        f'With gate = "suite" (--gate suite), {outcome}. That rules out the margin in the mean '
        f"over cases, and only {exact_percent(guard)} on each."
    )


def watching_would_help(cases: list[str]) -> str:
    return (
        f"Seeds spread so far on {listing(cases)} that a pass needs very many. With "
        f"watch = {json.dumps(cases, ensure_ascii=False)} (--watch), a regression there still "
        "counts, but a pass does not wait for one to be ruled out."
    )


WORDS = {
    "collapse_unseen": collapse_unseen,
    "baseline_would_help": "A larger baseline would help: the base has {stored} seeds. `curvediff "
    "baseline SUITE --num-seeds {wanted}` stores more once, and every later check uses them.",
    "suite_gate_would_help": suite_gate_would_help,
    "watching_would_help": watching_would_help,
    "watched": lambda cases: f"Watched only, so unable to hold up a pass: {', '.join(cases)}.",
    "failed_seeds": failed_seeds,
    "unfinished_seeds": unfinished_seeds,
    "flat_curves": lambda others_differ: (
        "The curves are equal only by being flat, and "
        + ("other metrics differ" if others_differ else "no other logged metric changes either")
        + "; train for longer, or score another --metric."
    ),
    "missing_after": "This environment has no runs after the change.",
    "no_shared_steps": "The two sides have no steps in common; check the budgets and --step-key.",
    "too_few_steps": "Only steps {start:,.0f} to {end:,.0f} of {of:,.0f} are covered by every run, "
    "too few to pass on; give all runs the same budget, or log more often.",
    "ends_sooner": "A run ends at step {after:,.0f} after the change, and runs went to "
    "{before:,.0f} before it. No change of budget explains that, so it may have stopped or "
    "diverged; if the budget was meant to change, give both sides the same one in the suite's "
    "command.",
    "gap": "A run after the change logged nothing for {steps:,.0f} of {of:,.0f} steps, so most of "
    "how it learns is unseen; log as often on both sides.",
    "worse_beyond": "The after side gets worse beyond step {end:,.0f}, where the shortest run ends "
    "and scoring stops; give all runs the same budget.",
    "baseline_failed": "Seeds of the base failed on {cases}. A check is `broken` whenever that "
    "happens to one of its runs, so mend it first: `curvediff runs` shows each failure.",
    "baseline_learned_nothing": "Seeds end no better than they start on {cases}, so a pass says "
    "little there. Train for longer, or leave it out of the suite.",
    "baseline_does_not_repeat": "A seed does not repeat exactly on {cases}, so even a change that "
    "alters nothing costs a full pass there, rather than one run. Seed every generator, and turn "
    "on deterministic kernels.",
    "baseline_two_peaks": "Seeds fall into two groups on {cases}. A few seeds say little there; a "
    "budget at which nearly all of them learn makes checks far cheaper.",
    "baseline_small": "The baseline has under 20 seeds on {cases}, so these figures are rough. Add "
    "more with --num-seeds.",
    "pass_out_of_reach": "A pass needs more than `check`'s default of {max_seeds} seeds. Train "
    "until seeds agree, store a larger baseline, raise --max-seeds, or widen the margin.",
    "one_curve": "Every seed gave the very same curve, so there is one seed's worth of evidence; "
    "make the script use its seed.",
    "cancelled_seeds": "Cancelled seeds are left out on {cases}. If they were cancelled for "
    "looking bad, launch them again.",
    "only_after": "Only the after side has {cases}, so there is nothing to compare there.",
    "different_budgets": "The step budgets differ on {cases} (about {ends[0]:,.0f} before, "
    "{ends[1]:,.0f} after). Only the steps that both cover are scored.",
    "seed_ignored": "Different seeds gave the very same curve on {cases}, and count as one. Check "
    "that the script uses its seed.",
    "near_zero": "The baseline is near zero on {cases}, where a percentage means nothing: changes "
    "are in the metric's units, and the margin is tiny. Give the suite `score_ranges`.",
    "curves_fall": "Both sides' curves fall on {cases}, and higher was taken to be better. If this "
    "is a loss or a cost, add --goal min.",
    "learned_nothing": "Neither side's curve improves on {cases}. If nothing was learned there, "
    "the result says little about the change: train for longer.",
}

"""Whether the steps that every run covers show enough of learning to pass on."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

import numpy as np

from harness.base import notes
from harness.base.metrics import Metric
from harness.base.notes import Note
from harness.base.runs import Curve, Run
from harness.judging.scores import final_score, reach

FULL_LENGTH = 0.9  # a run that got less far than this share of the median run stopped early
ENOUGH_OVERLAP = 0.8  # of the steps that typical runs cover
ENOUGH_BUDGET = 0.25  # of the baseline's steps
LONGEST_GAP = 0.5  # of the scored steps, without a value
LONGEST_UNSEEN_END = 0.05  # of the baseline's steps

BUDGET_NAME = re.compile(r"step|frame|iter|epoch|episode|update|sample|budget|after -n$", re.I)

Span = tuple[float, float]
Budgets = Literal["same", "changed", "unclear", "unknown"]


def compare_budgets(before: Run, after: Run, ends: Span) -> Budgets:
    """What the sides were told, from their commands and settings. `ends` are their last steps.

    A budget is a setting that is named like one, and whose value is each side's last step.
    """
    old, new = _told(before), _told(after)
    if not old or not new:
        return "unknown"
    changes = {name: (old.get(name), new.get(name)) for name in old | new}
    changes = {name: pair for name, pair in changes.items() if pair[0] != pair[1]}
    if not changes:
        return "same"
    # A flag that only one side has replaces a default that we may not know.
    for pair in (pair for name, pair in changes.items() if BUDGET_NAME.search(name)):
        if all(v is None or _is_about(v, end) for v, end in zip(pair, ends, strict=True)):
            return "changed"
    return "unclear"


def _told(run: Run) -> dict[str, str]:
    command = run.facts.get("command", {}).get("command", "")
    words = re.split(r"[\s=]+", command) if command else []
    told = {
        f"after {word}": following
        for word, following in zip(["", *words], words, strict=False)
        if following[:1] != "-"
    }
    told |= {word: "on" for word in words if word.startswith("-")}
    settings = {**run.facts.get("flags", {}), **run.facts.get("variables", {})}
    unrelated = {"seed", "env_id", "run_dir", "run_name", "exp_name"}
    return told | {name: str(value) for name, value in settings.items() if name not in unrelated}


def _is_about(text: str, steps: float) -> bool:
    try:
        return abs(float(text) - steps) <= (1 - FULL_LENGTH) * steps
    except ValueError:
        return False


def median_end(curves: Iterable[Curve]) -> float:
    return float(np.median([curve.steps[-1] for curve in curves]))


def steps_left_out(
    before: list[Curve], after: list[Curve], span: Span, metric: Metric, budgets: Budgets
) -> Iterator[Note]:
    start, end = span
    old_end, new_end = median_end(before), median_end(after)
    too_few = not _covers_enough(before, after, span, min(old_end, new_end))
    if too_few or new_end < ENOUGH_BUDGET * old_end:
        yield notes.too_few_steps(start=start, end=end, of=old_end)

    shortest = min(after, key=reach)
    if budgets in ("same", "unclear") and reach(shortest) < (1 - LONGEST_UNSEEN_END) * old_end:
        yield notes.ends_sooner(before=old_end, after=shortest.steps[-1])

    old_gap, new_gap = (
        max(np.diff(c.steps).max(initial=0) for c in side) for side in (before, after)
    )
    if new_gap > LONGEST_GAP * (end - start) > 2 * old_gap:
        yield notes.gap(steps=new_gap, of=end - start)

    if max(curve.steps[-1] for curve in after) > end + 0.02 * (end - start):
        has_same_budget = new_end >= FULL_LENGTH * old_end
        change = _change_beyond(after, span) - (
            _change_beyond(before, span) if has_same_budget else 0
        )
        scale = metric.range_width or abs(np.mean([final_score(c, *span) for c in before]))
        if metric.sign * change < -metric.margin / 2 * scale:
            yield notes.worse_beyond(end=end)


def _covers_enough(before: list[Curve], after: list[Curve], span: Span, usual_end: float) -> bool:
    start, end = span
    first = min(np.median([curve.steps[0] for curve in side]) for side in (before, after))
    latest_start = end - ENOUGH_OVERLAP * (usual_end - first)
    # A first value stands for the steps before it, back to one interval between values.
    intervals = (np.median(np.diff(c.steps)) for c in (*before, *after) if len(c.steps) > 1)
    return any(max(first, start - interval) <= latest_start for interval in chain([0], intervals))


def _change_beyond(curves: list[Curve], span: Span) -> float:
    """From the final score in the span to that at each run's own end."""
    own = [final_score(curve, span[0], curve.steps[-1]) for curve in curves]
    return float(np.mean(own) - np.mean([final_score(curve, *span) for curve in curves]))

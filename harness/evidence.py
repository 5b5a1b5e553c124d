"""From one environment's runs to evidence: which can be trusted, and how each scored."""

import re
from dataclasses import dataclass, field

import numpy as np

from harness.errors import listing
from harness.runs import Curve, Run
from harness.sameness import doubt_about_flat_curves, equal, is_copy
from harness.stats.scores import BINS, FINAL, binned, final_score, reach, shared_steps
from harness.verdict import Evidence

FULL_LENGTH = 0.9  # a run that got less far than this share of its fellows stopped early
ENOUGH_OVERLAP = 0.8  # of the steps that typical runs of both sides cover
ENOUGH_BUDGET = 0.25  # of the baseline's steps
BUDGETS = re.compile(r"total|max_|budget|frames|iterations|episodes|^(n_|num_)?(time)?steps$", re.I)


@dataclass
class SideRuns:
    """One side of one environment."""

    good: dict[int, Curve] = field(default_factory=dict)  # by seed
    failed: dict[int, str] = field(default_factory=dict)
    unfinished: list[int] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)  # seeds that only repeat another's curve
    steps: np.ndarray = field(default_factory=lambda: np.empty(0))  # [BINS]
    curves: np.ndarray = field(default_factory=lambda: np.empty((0, BINS)))
    scores: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))

    @property
    def last_steps(self) -> list[float]:
        return [float(curve.steps[-1]) for curve in self.good.values()]


@dataclass
class Examination:
    before: SideRuns
    after: SideRuns
    evidence: Evidence
    span: tuple[float, float] | None  # the steps that were scored
    problem: str | None  # why it is broken, or why it cannot pass
    near_zero: bool
    learned_nothing: bool


def examine(
    before_runs: list[Run], after_runs: list[Run], score_range: float | None, strict: bool = False
) -> Examination:
    """`strict`: flat curves count as identical only if some other metric vouches for them."""
    before, after = sort_runs(before_runs), sort_runs(after_runs)
    _mark_early_stops(before, after, same_budget=False)
    _mark_early_stops(after, before, _same_budget(before_runs, after_runs))
    curves = [*before.good.values(), *after.good.values()]
    span = shared_steps(curves) if curves else None
    if span:
        _score(before, *span)
        _score(after, *span)

    broken = _failure(before, after, missing=not after_runs)
    identical, withheld = _same_curves(before, after), None
    if identical and all((curve.values == curves[0].values[0]).all() for curve in curves):
        withheld = doubt_about_flat_curves(before_runs, after_runs, strict)
        identical = not withheld
    if waiting := [
        f"{seed} ({name})"
        for name, side in (("before", before), ("after", after))
        for seed in side.unfinished
    ]:
        seeds = f"Seed {waiting[0]} has" if len(waiting) == 1 else f"Seeds {listing(waiting)} have"
        withheld = f"{seeds} not finished: let the sweep end, or launch those seeds again"
    elif not span:
        withheld = "The two sides have no steps in common; check the budgets and --step-key"
    elif before.good and after.good and not identical:
        withheld = withheld or _too_little_scored(before, after, *span)

    evidence = Evidence(
        before.scores, after.scores, score_range, bool(broken), identical, bool(withheld)
    )
    near_zero = evidence.scored and not score_range and _is_near_zero(before)
    has_curves = evidence.scored and span is not None and span[0] < span[1]
    learned_nothing = has_curves and not (_rises(before) or _rises(after))
    return Examination(
        before, after, evidence, span, broken or withheld, near_zero, learned_nothing
    )


def sort_runs(runs: list[Run]) -> SideRuns:
    side = SideRuns()
    for run in sorted(runs, key=lambda run: run.seed):
        if run.unfinished:
            side.unfinished.append(run.seed)
        elif run.failure or run.curve is None:
            side.failed[run.seed] = run.failure or "logged nothing"
        else:
            steps, values = run.curve
            # Loggers write NaN for the mean of no episodes, until the first one ends.
            logged = ~np.isnan(values)
            first = int(logged.argmax()) if logged.any() else len(values)
            bad = np.flatnonzero(~np.isfinite(values[first:]))
            if first == len(values):
                side.failed[run.seed] = "logged only NaN" if len(values) else "logged nothing"
            elif len(bad):
                what = "NaN" if np.isnan(values[first + bad[0]]) else "infinity"
                side.failed[run.seed] = f"diverged to {what} at step {steps[first + bad[0]]:,.0f}"
            elif is_copy(Curve(steps[first:], values[first:]), side.good.values()):
                side.copies.append(run.seed)
            else:
                side.good[run.seed] = Curve(steps[first:], values[first:])
    return side


def _same_budget(before: list[Run], after: list[Run]) -> bool:
    """Whether the sides were told the same: one command, and no recorded budget that differs."""
    if not before or not after or "command" not in before[0].facts:
        return False
    first, second = before[0].facts, after[0].facts
    budgets = [
        {k: v for k, v in f.get("flags", {}).items() if BUDGETS.search(k)} for f in (first, second)
    ]
    return first["command"] == second.get("command") and budgets[0] == budgets[1]


def _mark_early_stops(side: SideRuns, other: SideRuns, same_budget: bool) -> None:
    if not side.good:
        return
    # Both sides vote, so that one overlong run does not condemn its fellows.
    ours, theirs = side.last_steps, other.last_steps or side.last_steps
    expected = max(np.median(ours), min(max(ours), np.median(theirs)))
    if same_budget:
        expected = max(expected, np.median(theirs))
    for seed, curve in list(side.good.items()):
        if curve.steps[-1] < FULL_LENGTH * expected > reach(curve):
            del side.good[seed]
            side.failed[seed] = f"stopped early, at step {curve.steps[-1]:,.0f} of {expected:,.0f}"


def _score(side: SideRuns, start: float, end: float) -> None:
    if side.good:
        side.steps = np.linspace(start, end, 2 * BINS + 1)[1::2]
        side.curves = np.array([binned(c, start, end) for c in side.good.values()])
        finals = [final_score(curve, start, end) for curve in side.good.values()]
        side.scores = np.column_stack([finals, side.curves.mean(1)])


def _too_little_scored(before: SideRuns, after: SideRuns, start: float, end: float) -> str | None:
    (first, last), (later_first, later_last) = (
        np.median([curve.steps[[0, -1]] for curve in side.good.values()], axis=0)
        for side in (before, after)
    )
    typical = min(last, later_last) - max(first, later_first)
    if end - start >= ENOUGH_OVERLAP * typical and later_last >= ENOUGH_BUDGET * last:
        return None
    return (
        f"Only steps {start:,.0f} to {end:,.0f} of {last:,.0f} are covered by every run, too few "
        "to pass on; give all runs the same budget, or log more often"
    )


def _failure(before: SideRuns, after: SideRuns, missing: bool) -> str | None:
    if missing:
        return "This environment has no runs after the change"
    parts = []
    for name, side in (("after", after), ("before", before)):
        seeds_by_reason: dict[str, list[int]] = {}
        for seed, reason in side.failed.items():
            seeds_by_reason.setdefault(reason, []).append(seed)
        parts += [
            f"seed{'s' * (len(seeds) > 1)} {listing(seeds)} ({name}) {reason.rstrip('.')}"
            for reason, seeds in seeds_by_reason.items()
        ]
    text = "; ".join(parts[:3]) + ("; and more" if len(parts) > 3 else "")
    return text[:1].upper() + text[1:] or None


def _same_curves(before: SideRuns, after: SideRuns) -> bool:
    fewer, more = sorted((before.good, after.good), key=len)
    if not fewer or not all(s in more and equal(curve, more[s]) for s, curve in fewer.items()):
        return False
    if len(fewer) >= min(3, len(more)) or not len(before.scores):
        return True
    # One or two equal curves must not outvote a crowd of other seeds that scored differently.
    return bool(np.allclose(before.scores.mean(0), after.scores.mean(0), rtol=0.05, atol=0))


def _is_near_zero(before: SideRuns) -> bool:
    """Small beside the distance that the curve travels, or with seeds on both sides of zero."""
    finals = before.scores[:, FINAL]
    straddles = finals.min() < 0 < finals.max() and abs(finals.mean()) < 2 * finals.std()
    return bool(straddles or abs(finals.mean()) <= 0.02 * np.ptp(before.curves.mean(0)))


def _rises(side: SideRuns) -> bool:
    mean = side.curves.mean(0)
    start, rest = mean[:3].mean(), mean[-BINS // 10 :].mean()
    return bool(rest - start > 0.02 * max(abs(start), abs(rest)))

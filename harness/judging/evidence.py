"""Gather the evidence on one row: which runs are usable, their scores, and what blocks a pass."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

import numpy as np

from harness.base.findings import (
    AllSeedsEqual,
    CopiesHideADrop,
    FailedSeeds,
    Finding,
    FlatCurves,
    HeadEndsSooner,
    LoggingGap,
    LostTrainingGain,
    NoHeadRuns,
    NoSharedSteps,
    TooFewSteps,
    TurnedNan,
    UnfinishedSeeds,
    WorseAfterScoredSteps,
)
from harness.base.metrics import Metric, missing_metric
from harness.base.runs import Curve, Run, SeriesEnd
from harness.base.text import number
from harness.judging.blockers import always_blocks
from harness.judging.inference import MeanDifference
from harness.judging.sameness import equal, is_clock, is_noisy, likeness, original_seed
from harness.judging.scores import (
    BINS,
    FINAL,
    LARGEST_VALUE,
    at_same_steps,
    bin_centres,
    binned,
    final_score,
    reach,
    shared_steps,
    start_and_end,
)

ENOUGH_SEEDS = 3  # once this many seeds have finished, cancelled seeds no longer block a pass
LEAST_RISE, CLEAR_FALL = 0.02, 0.2  # relative changes from a curve's start to its end
FULL_LENGTH = 0.9  # a run that is shorter than this fraction of the median has stopped early
ENOUGH_OVERLAP = 0.8  # a pass needs all runs to share this fraction of a typical run's steps
ENOUGH_BUDGET = 0.25  # a pass needs the head to train for this fraction of the base's steps
HARMLESS_COPIES = 0.25  # the share of the margin that leaving out copied seeds may hide
LONGEST_GAP = 0.5  # the fraction of the scored steps in which a run may log nothing
LONGEST_UNSEEN_END = 0.05  # the fraction by which the head may end sooner, at the same budget

# These are NaN in a healthy run too: when no episode ends, or all score the same.
MAY_BE_UNDEFINED = re.compile(
    r"explained|episod|(^|[/_])(ep|eval|test|rollout)[/_]|eprew|eplen|return|reward(?!.*loss)|"
    r"success|length|std$",
    re.I,
)
BUDGET_NAME = re.compile(r"step|frame|iter|epoch|episode|update|sample|budget|after -n$", re.I)


@dataclass
class SideRuns:
    """One side's runs for one row, sorted into usable, failed and unfinished, with their scores."""

    good: dict[int, Curve] = field(default_factory=dict)  # by seed
    failed: dict[int, str] = field(default_factory=dict)
    unfinished: list[int] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)  # a subset of `unfinished`
    originals: dict[int, int] = field(default_factory=dict)  # the seed that each copy repeats
    steps: np.ndarray = field(default_factory=lambda: np.empty(0))  # [BINS]
    curves: np.ndarray = field(default_factory=lambda: np.empty((0, BINS)))
    scores: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))

    @property
    def copies(self) -> list[int]:
        """The seeds that only repeat another's curve."""
        return list(self.originals)

    @property
    def given_up(self) -> list[int]:
        """The cancelled seeds that are left out, because enough other seeds have finished."""
        return self.cancelled if len(self.good) >= ENOUGH_SEEDS else []

    @property
    def awaited(self) -> list[int]:
        """The unfinished seeds that block a pass."""
        return [seed for seed in self.unfinished if seed not in self.given_up]

    @property
    def last_steps(self) -> list[float]:
        return [float(curve.steps[-1]) for curve in self.good.values()]


@dataclass(frozen=True)
class CaseEvidence:
    """What the runs of one case show in one metric, before any statistical test."""

    before: SideRuns
    after: SideRuns
    span: tuple[float, float] | None  # the steps that were scored
    metric: Metric
    failure: Finding | None
    equal_curves: bool
    pass_blocker: Finding | None  # a reason, other than the scores, why this row cannot pass
    differing_metrics: list[str]  # other logged metrics that differ, though the curves are equal

    @property
    def scored(self) -> bool:
        return bool(len(self.before.scores) and len(self.after.scores))

    @functools.cached_property
    def near_zero(self) -> bool:
        return self.scored and not self.metric.score_range and _is_near_zero(self.before)

    @functools.cached_property
    def gain(self) -> float | None:
        return clear_gain(self.before, self.metric)

    @property
    def learned_nothing(self) -> bool:
        return bool(self._trends) and max(self._trends) <= LEAST_RISE

    @property
    def both_get_worse(self) -> bool:
        return bool(self._trends) and max(self._trends) < -CLEAR_FALL

    @functools.cached_property
    def _trends(self) -> list[float]:
        """Each side's relative improvement during training. Empty if that cannot be measured."""
        if not self.scored or not self.span or self.span[0] == self.span[1] or self.metric.timing:
            return []
        return [self.metric.sign * _trend(side) for side in (self.before, self.after)]


def gather_evidence(
    before_runs: list[Run],
    after_runs: list[Run],
    keys: tuple[str, str],
    metric: Metric,
    in_rounds: bool,
    is_main: bool = True,
    is_accepted: bool = False,
    can_give_range: bool = True,
) -> CaseEvidence:
    """Sort and score the runs of one case in one metric, and find anything that blocks a pass.

    `keys` are the two sides' names for the metric. `in_rounds` is true in a check, where nobody
    hand-picked the seeds and more can be run. `can_give_range` says that the metric has no score
    range, and that one given for the case would apply to it.
    """
    if metric.timing:
        before_runs, after_runs = _fairly_timed(before_runs), _fairly_timed(after_runs)
    before, after = sort_runs(before_runs, keys[0]), sort_runs(after_runs, keys[1])
    budgets: Budgets = "unknown"
    if before.good and after.good:
        ends = median_end(before.good.values()), median_end(after.good.values())
        budgets = compare_budgets(before_runs[0], after_runs[0], ends)
    _mark_early_stops(before, after, same_budget=False)
    _mark_early_stops(after, before, same_budget=budgets == "same")
    curves = [*before.good.values(), *after.good.values()]
    span = shared_steps(curves) if curves else None
    if span:
        _score([before, after], *span)

    failure: Finding | None = None if after_runs else NoHeadRuns()
    if after_runs and (before.failed or after.failed):
        failure = FailedSeeds(before=before.failed, after=after.failed)
    equal_curves, differing, is_informative = (
        _same_curves(before, after, in_rounds),
        list[str](),
        True,
    )
    if equal_curves:
        seed = min(before.good.keys() & after.good.keys())
        twins = [next(r for r in runs if r.seed == seed) for runs in (before_runs, after_runs)]
        # One stored run stands for both sides only if they run the same code.
        if not twins[0].folder or twins[0].folder != twins[1].folder:
            differing, is_informative = likeness(*twins)
    is_flat = equal_curves and all((c.values == curves[0].values[0]).all() for c in curves)
    is_only_flat = is_flat and bool(differing or (in_rounds and not is_informative))
    equal_curves = equal_curves and not is_only_flat

    def pass_blockers() -> Iterator[Finding]:
        """Yield the reasons, other than the scores, that block a pass. The first is reported."""
        if is_main and not equal_curves:
            yield from _nan_on_one_side(after_runs, before_runs, "after")
            yield from _nan_on_one_side(before_runs, after_runs, "before")
        if not equal_curves and any(s.copies and len(s.good) == 1 for s in (before, after)):
            yield AllSeedsEqual()
        if before.awaited or after.awaited:
            yield UnfinishedSeeds(before.awaited, after.awaited)
        if not span:
            yield NoSharedSteps()
        if is_only_flat:
            yield FlatCurves(others_differ=bool(differing))
        if span and before.good and after.good and not equal_curves:
            old, new = list(before.good.values()), list(after.good.values())
            yield from steps_left_out(old, new, span, metric, budgets)
            scale = metric.range_width or abs(before.scores[:, FINAL].mean())
            hidden_change = metric.sign * (_effect_of_copies(after) - _effect_of_copies(before))
            if hidden_change < -HARMLESS_COPIES * metric.margin * scale:
                yield CopiesHideADrop()
            if is_main and not is_accepted and (gain := clear_gain(before, metric)):
                change = MeanDifference.between(
                    *(metric.sign * s.scores[:, FINAL] for s in (before, after))
                )
                if change.estimate <= -gain / 2 and change.interval(0.025)[1] < -gain / 4:
                    lost = -change.estimate
                    is_too_small = lost < metric.margin / 2 * scale
                    yield LostTrainingGain(
                        after_runs[0].env_id, gain, lost, is_too_small, can_give_range
                    )

    blocker = next(pass_blockers(), None)
    assert not blocker or always_blocks(blocker), "list this finding in PASS_BLOCKERS"
    if equal_curves and in_rounds and span:
        # Compared with the mean of a whole baseline, one identical seed would look like a change.
        before.good = {seed: curve for seed, curve in before.good.items() if seed in after.good}
        _score([before, after], *span)
    return CaseEvidence(before, after, span, metric, failure, equal_curves, blocker, differing)


def clear_gain(side: SideRuns, metric: Metric) -> float | None:
    """Return how much a side improves by training, or None if that could be seed noise."""
    if len(side.scores) < 2 or metric.timing:
        return None
    starts, ends = metric.sign * start_and_end(side.curves)
    gain = MeanDifference.between(ends, starts)
    is_clear = gain.p_drop() < 0.01 and -gain.estimate > 2 * ends.std(ddof=1)
    return -gain.estimate if is_clear else None


def _fairly_timed(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.fair_timing] or runs[:1]


def sort_runs(runs: list[Run], key: str) -> SideRuns:
    """Sort runs into usable, failed and unfinished ones, and copies of another seed."""
    side = SideRuns()
    for run in sorted(runs, key=lambda run: run.seed):
        if run.unfinished:
            side.unfinished.append(run.seed)
            side.cancelled += [run.seed] if run.cancelled else []
        elif run.failure or key not in run.curves:
            side.failed[run.seed] = run.failure or missing_metric(key, run.logged)
        elif divergence := _divergence(run.curves[key]):
            side.failed[run.seed] = divergence
        else:
            # Loggers write NaN for the mean of no episodes.
            steps, values = run.curves[key]
            curve = Curve(steps[~np.isnan(values)], values[~np.isnan(values)])
            if (original := original_seed(run, curve, side.good, runs)) is None:
                side.good[run.seed] = curve
            else:
                side.originals[run.seed] = original
    # A script that gives different curves does use its seed. Equal curves without noise are then
    # real outcomes, such as those of the seeds that never find a reward.
    if len(side.good) > 1:
        for copy, original in list(side.originals.items()):
            if not is_noisy(side.good[original]):
                side.good[copy] = side.good[original]
                del side.originals[copy]
        side.good = dict(sorted(side.good.items()))
    return side


def _effect_of_copies(side: SideRuns) -> float:
    """Return by how much a side's mean final score would rise if its copies were counted."""
    scores = dict(zip(side.good, side.scores[:, FINAL], strict=True))
    repeated = [scores[seed] for seed in side.originals.values() if seed in scores]
    return float(np.mean([*scores.values(), *repeated]) - np.mean(list(scores.values())))


def _divergence(curve: Curve) -> str | None:
    """Return a description of how a curve diverged to NaN or infinity, or None if it did not."""
    numbers = np.flatnonzero(~np.isnan(curve.values))
    if not len(numbers):
        return "logged only NaN" if len(curve.values) else "logged nothing"
    if len(huge := np.flatnonzero(np.abs(curve.values) > LARGEST_VALUE)):
        value = curve.values[huge[0]]
        size = "infinity" if np.isinf(value) else f"{value:.0e}"
        return f"diverged to {size} at step {number(curve.steps[huge[0]])}"
    if numbers[-1] < len(curve.values) - 1:
        return f"diverged to NaN at step {number(curve.steps[numbers[-1] + 1])}"
    return None


def ending(curve: Curve, ends_empty: bool) -> SeriesEnd:
    """Return from which step a series is NaN or infinite for good, if it is.

    Mixed precision overflows now and then, so the final run of NaNs must be much longer than any
    earlier one.
    """
    numbers = np.flatnonzero(np.isfinite(curve.values))
    first = numbers[-1] + 1 if len(numbers) else 0
    if len(curve.values) - first < 2 * np.diff(numbers).max(initial=1):
        return SeriesEnd()
    return SeriesEnd(float(curve.steps[first]), ends_empty or not len(numbers))


def _nan_on_one_side(runs: list[Run], others: list[Run], side: str) -> Iterator[Finding]:
    """Yield a finding for each series that turns NaN in these runs far more than in `others`.

    A trainer can diverge and still log a plausible score, such as a loss of 0.
    """
    for run in runs:
        for key, (step, may_be_unused) in run.endings.items():
            if step is None or is_clock(key) or MAY_BE_UNDEFINED.search(key):
                continue
            other_starts = [other.endings[key].nan_from for other in others if key in other.endings]
            own_starts = [r.endings[key].nan_from for r in runs if key in r.endings]
            share, other_share = (
                np.mean([s is not None for s in x or [None]]) for x in (own_starts, other_starts)
            )
            if (other_starts or not may_be_unused) and (
                not other_share or share - other_share >= 0.5
            ):
                yield TurnedNan(key, side, run.seed, step)


def _mark_early_stops(side: SideRuns, other: SideRuns, same_budget: bool) -> None:
    """Move the runs that ended well before the expected last step from `good` to `failed`."""
    if not side.good:
        return
    # Use both sides' lengths, so that one overlong run does not make the others look short.
    own_ends, other_ends = side.last_steps, other.last_steps or side.last_steps
    expected = max(np.median(own_ends), min(max(own_ends), np.median(other_ends)))
    if same_budget:
        expected = max(expected, np.median(other_ends))
    for seed, curve in list(side.good.items()):
        if curve.steps[-1] < FULL_LENGTH * expected > reach(curve):
            del side.good[seed]
            side.failed[seed] = (
                f"stopped early, at step {number(curve.steps[-1])} of {number(expected)}"
            )


def _score(sides: list[SideRuns], start: float, end: float) -> None:
    """Fill in the binned curves and the scores of each side, over the given range of steps."""
    aligned = iter(at_same_steps([c for side in sides for c in side.good.values()], start, end))
    for side in sides:
        if curves := [next(aligned) for _ in side.good]:
            side.steps = bin_centres(start, end)
            side.curves = np.array([binned(curve, start, end) for curve in curves])
            finals = [final_score(curve, start, end) for curve in curves]
            side.scores = np.column_stack([finals, side.curves.mean(1)])


def _same_curves(before: SideRuns, after: SideRuns, in_rounds: bool) -> bool:
    """Return whether every seed of the smaller side has exactly the other side's curve."""
    fewer, more = sorted((before.good, after.good), key=len)
    if not fewer or not all(s in more and equal(curve, more[s]) for s, curve in fewer.items()):
        return False
    if in_rounds or len(fewer) >= min(3, len(more)) or not len(before.scores):
        return True
    # One or two equal curves are not enough if many other seeds scored differently.
    return bool(np.allclose(before.scores.mean(0), after.scores.mean(0), rtol=0.05, atol=0))


def _is_near_zero(before: SideRuns) -> bool:
    """Return whether the base's score is tiny compared with its curve, or straddles zero."""
    finals = before.scores[:, FINAL]
    straddles = finals.min() < 0 < finals.max() and abs(finals.mean()) < 2 * finals.std()
    return bool(straddles or abs(finals.mean()) <= 0.02 * np.ptp(before.curves.mean(0)))


def _trend(side: SideRuns) -> float:
    start, end = start_and_end(side.curves).mean(1)
    return float((end - start) / (max(abs(start), abs(end)) or 1))


Span = tuple[float, float]
Budgets = Literal["same", "changed", "unclear", "unknown"]


def compare_budgets(before: Run, after: Run, ends: Span) -> Budgets:
    """Infer from two runs' commands and settings whether their step budgets differ.

    `ends` are the two sides' last steps. A setting counts as the budget if it is named like one,
    and its value on each side is about that side's last step.
    """
    old, new = _settings_of(before), _settings_of(after)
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


def _settings_of(run: Run) -> dict[str, str]:
    """Return a run's command-line options, recorded flags and variables, as text by name."""
    command = run.facts.get("command", {}).get("command", "")
    words = re.split(r"[\s=]+", command) if command else []
    from_command = {
        f"after {word}": following
        for word, following in zip(["", *words], words, strict=False)
        if following[:1] != "-"
    }
    from_command |= {word: "on" for word in words if word.startswith("-")}
    settings = {**run.facts.get("flags", {}), **run.facts.get("variables", {})}
    unrelated = {"seed", "env_id", "run_dir", "run_name", "exp_name"}
    return from_command | {
        name: str(value) for name, value in settings.items() if name not in unrelated
    }


def _is_about(text: str, steps: float) -> bool:
    try:
        return abs(float(text) - steps) <= (1 - FULL_LENGTH) * steps
    except ValueError:
        return False


def median_end(curves: Iterable[Curve]) -> float:
    return float(np.median([curve.steps[-1] for curve in curves]))


def steps_left_out(
    before: list[Curve], after: list[Curve], span: Span, metric: Metric, budgets: Budgets
) -> Iterator[Finding]:
    """Yield a finding for each way in which the scored steps miss an important part of training."""
    start, end = span
    old_end, new_end = median_end(before), median_end(after)
    too_few = not _covers_enough(before, after, span, min(old_end, new_end))
    if too_few or new_end < ENOUGH_BUDGET * old_end:
        yield TooFewSteps(start=start, end=end, total=old_end)

    shortest = min(after, key=reach)
    if budgets in ("same", "unclear") and reach(shortest) < (1 - LONGEST_UNSEEN_END) * old_end:
        yield HeadEndsSooner(before=old_end, after=shortest.steps[-1])

    old_gap, new_gap = (
        max(np.diff(c.steps).max(initial=0) for c in side) for side in (before, after)
    )
    if new_gap > LONGEST_GAP * (end - start) > 2 * old_gap:
        yield LoggingGap(steps=new_gap, total=end - start)

    if max(curve.steps[-1] for curve in after) > end + 0.02 * (end - start):
        has_same_budget = new_end >= FULL_LENGTH * old_end
        change = _change_beyond(after, span) - (
            _change_beyond(before, span) if has_same_budget else 0
        )
        scale = metric.range_width or abs(np.mean([final_score(c, *span) for c in before]))
        if metric.sign * change < -metric.margin / 2 * scale:
            yield WorseAfterScoredSteps(end=end)


def _covers_enough(before: list[Curve], after: list[Curve], span: Span, usual_end: float) -> bool:
    start, end = span
    first = min(np.median([curve.steps[0] for curve in side]) for side in (before, after))
    latest_start = end - ENOUGH_OVERLAP * (usual_end - first)
    # A run's first logged value also covers the logging interval that precedes it.
    intervals = (np.median(np.diff(c.steps)) for c in (*before, *after) if len(c.steps) > 1)
    return any(max(first, start - interval) <= latest_start for interval in chain([0], intervals))


def _change_beyond(curves: list[Curve], span: Span) -> float:
    """Return how much the mean final score changes if each run is scored at its own last step."""
    own = [final_score(curve, span[0], curve.steps[-1]) for curve in curves]
    return float(np.mean(own) - np.mean([final_score(curve, *span) for curve in curves]))

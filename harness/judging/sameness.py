"""Test whether runs are exactly equal, or differ by no more than seed noise."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from harness.base.metrics import TIMING, words_of
from harness.base.runs import Curve, Run
from harness.judging.scores import binned, final_score

SPREAD_TAIL = 0.025  # on each side of the prediction interval

# A metric measures the machine if its name has one of CLOCK_WORDS and none of TASK_WORDS.
CLOCK_WORDS = re.compile(
    r"(wall|run|up)?(time|clock)(r|rs|s|stamp)?|timings?|elapsed|duration|latency|dt|sps|fps|"
    r"secs?|seconds?|ms|mem|memory|rss|ram|cpu|gpu|pid|perf|profile|sys|system"
)
TASK_WORDS = re.compile(
    r"loss(es)?|error|return|rewards?|score|accuracy|success|survival|alive|goal|limit|out|horizon|"
    r"lap|finish|completion|contact|air|penalty|bonus|cost|entropy|value|length"
)
SCHEDULES = re.compile(
    r"learning_?rate|(^|[/_])lr$|epsilon|step|iter|update|epoch|clip_range", re.I
)


def is_clock(key: str) -> bool:
    """Return whether a metric measures the machine (time, memory), and so never repeats."""
    words = words_of(key)
    if key.startswith("_") or TIMING.search(key):
        return True
    return any(map(CLOCK_WORDS.fullmatch, words)) and not any(map(TASK_WORDS.fullmatch, words))


def equal(first: Curve, second: Curve) -> bool:
    """Return whether two curves have exactly the same steps and values, counting NaNs as equal."""
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))


class Likeness(NamedTuple):
    """How two runs compare, over all of the metrics that both logged."""

    differing: list[str]
    is_telling: bool  # an equal metric depends on learning and varies, so equality is evidence


def likeness(first: Run, second: Run) -> Likeness:
    """Compare every metric that two runs logged, except timings and other machine statistics."""
    old, new = ({**run.all_curves, **run.curves} for run in (first, second))
    keys = sorted(key for key in old.keys() & new.keys() if not is_clock(key))
    differing = [key for key in keys if not equal(old[key], new[key])]
    # Schedules and counters would be equal in any case.
    telling = (key for key in keys if key not in differing and not SCHEDULES.search(key))
    return Likeness(differing, any(_distinct_values(old[key]) > 1 for key in telling))


def within_spread(stored: Mapping[int, Curve], reruns: Mapping[int, Curve]) -> bool:
    """Return whether seeds that were run again score as the stored runs predict.

    Their mean may be near that of the same seeds' stored runs, or anywhere that the mean of new
    seeds could be expected to fall.
    """

    def scores(curves: Iterable[Curve]) -> np.ndarray:
        spans = [(curve, curve.steps[0], curve.steps[-1]) for curve in curves]
        return np.array([(final_score(*span), binned(*span).mean()) for span in spans])

    if len(stored) < 2 or not reruns or not reruns.keys() <= stored.keys():
        return False
    old, new = scores(stored.values()), scores(reruns.values()).mean(0)
    centres = np.array([old.mean(0), scores(stored[seed] for seed in reruns).mean(0)])
    error = old.std(0, ddof=1) * (1 / len(old) + 1 / len(reruns)) ** 0.5
    half_width = stdtrit(len(old) - 1, 1 - SPREAD_TAIL) * error
    return bool(((centres.min(0) - half_width <= new) & (new <= centres.max(0) + half_width)).all())


def original_seed(
    run: Run, curve: Curve, other_seeds: Mapping[int, Curve], runs: list[Run]
) -> int | None:
    """Return the seed whose run this one duplicates, as it would if the seed were ignored."""
    same = (
        s for s, c in other_seeds.items() if c.values[-1] == curve.values[-1] and equal(c, curve)
    )
    if (twin := next(same, None)) is None:
        return None
    # A simple curve can be equal by chance: two seeds may both jump from 0 to the best score.
    is_plain = _distinct_values(curve) <= 2 and (curve.values == curve.values.round()).all()
    if not is_noisy(curve) and (is_plain or not run.folder):
        return None
    original = next(other for other in runs if other.seed == twin)
    return None if likeness(run, original).differing else twin


def is_noisy(curve: Curve) -> bool:
    """Return whether a curve changes direction at least twice."""
    slopes = np.sign(np.diff(curve.values))
    return bool(np.count_nonzero(np.diff(slopes[slopes != 0])) >= 2)


def _distinct_values(curve: Curve) -> int:
    return len(np.unique(curve.values[np.isfinite(curve.values)]))

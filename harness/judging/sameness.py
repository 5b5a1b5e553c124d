"""Runs that are exactly equal, or alike but for seed noise, and how much that proves."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from harness.base.metrics import TIMING, words_of
from harness.base.runs import Curve, Run
from harness.judging.scores import binned, final_score

SPREAD_TAIL = 0.025  # on each side of the prediction interval

# A clock is named by one of these words, and by none of the next.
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
    """Whether it may differ between two runs of one seed, for no reason to do with learning."""
    words = words_of(key)
    if key.startswith("_") or TIMING.search(key):
        return True
    return any(map(CLOCK_WORDS.fullmatch, words)) and not any(map(TASK_WORDS.fullmatch, words))


def equal(first: Curve, second: Curve) -> bool:
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True))


class Likeness(NamedTuple):
    """Of two runs, over all that both logged."""

    differing: list[str]
    is_telling: bool  # something that depends on learning varies, and does so equally in both


def likeness(first: Run, second: Run) -> Likeness:
    old, new = ({**run.all_curves, **run.curves} for run in (first, second))
    keys = sorted(key for key in old.keys() & new.keys() if not is_clock(key))
    differing = [key for key in keys if not equal(old[key], new[key])]
    # Schedules and counters would be equal in any case.
    telling = (key for key in keys if key not in differing and not SCHEDULES.search(key))
    return Likeness(differing, any(_distinct_values(old[key]) > 1 for key in telling))


def within_spread(stored: Mapping[int, Curve], again: Mapping[int, Curve]) -> bool:
    """Whether some seeds, run again elsewhere, score as the stored ones predict.

    They may land near their own stored runs, or anywhere that a new seed would.
    """

    def scores(curves: Iterable[Curve]) -> np.ndarray:
        spans = [(curve, curve.steps[0], curve.steps[-1]) for curve in curves]
        return np.array([(final_score(*span), binned(*span).mean()) for span in spans])

    if len(stored) < 2 or not again or not again.keys() <= stored.keys():
        return False
    old, new = scores(stored.values()), scores(again.values()).mean(0)
    centres = np.array([old.mean(0), scores(stored[seed] for seed in again).mean(0)])
    error = old.std(0, ddof=1) * (1 / len(old) + 1 / len(again)) ** 0.5
    reach = stdtrit(len(old) - 1, 1 - SPREAD_TAIL) * error
    return bool(((centres.min(0) - reach <= new) & (new <= centres.max(0) + reach)).all())


def is_copy(run: Run, curve: Curve, other_seeds: Mapping[int, Curve], runs: list[Run]) -> bool:
    """Two seeds never draw the same noise, so a script that does has ignored its seed."""
    same = (
        s for s, c in other_seeds.items() if c.values[-1] == curve.values[-1] and equal(c, curve)
    )
    if (twin := next(same, None)) is None:
        return False
    slopes = np.sign(np.diff(curve.values))
    is_noisy = np.count_nonzero(np.diff(slopes[slopes != 0])) >= 2
    # Real training gives no smooth curves, but two seeds may both go from 0 to a task's best.
    is_plain = _distinct_values(curve) <= 2 and (curve.values == curve.values.round()).all()
    if not is_noisy and (is_plain or not run.folder):
        return False
    return not likeness(run, next(other for other in runs if other.seed == twin)).differing


def _distinct_values(curve: Curve) -> int:
    return len(np.unique(curve.values[np.isfinite(curve.values)]))

"""Find the other logged metrics that shifted by more than seed noise, and from which step."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from harness.base.runs import Curve
from harness.judging.inference import MeanDifference, false_discovery_cutoff
from harness.judging.result import Estimate
from harness.judging.sameness import is_clock
from harness.judging.scores import BINS, LARGEST_VALUE, bin_centres, binned, shared_steps

FALSE_DISCOVERY_RATE = 0.05
SMALLEST_CHANGE = 0.01  # relative to the metric's magnitude, or to its range if that is smaller
ROUNDING = 1e-6  # changes below this fraction of a metric's magnitude are ignored
CLEAREST_BIN = 4  # t statistics are capped, so that a strong shift cannot hide an earlier one
# The windows tested (all of training, then each quarter), and their shares of the false alarms.
# The shares leave slack for metrics that are far from normal.
WINDOWS = (
    slice(0, BINS),
    *(slice(start, start + BINS // 4) for start in range(0, BINS, BINS // 4)),
)
WINDOW_SHARES = np.array([0.4, 0.075, 0.075, 0.075, 0.075])
COUNTER_NAME = re.compile(
    r"step|iter|update|epoch|episodes|frames|samples|count|total|size|(^|[\W_])(n|num)[\W_]", re.I
)


@dataclass(frozen=True)
class Move:
    """A significant shift in one metric of one case. The means cover the steps that differ."""

    metric: str
    case: str
    from_step: float
    to_step: float
    before: float
    after: float
    change: Estimate
    p_value: float
    steps: np.ndarray  # [BINS]
    curves: tuple[np.ndarray, np.ndarray]  # before and after, each [seeds, BINS]


class MetricTest(NamedTuple):
    """The result of testing one metric of one case for a shift."""

    metric: str
    case: str
    p_value: float
    window: slice  # the bins where the sides differ most clearly
    span: tuple[float, float]
    logged_steps: np.ndarray  # the steps at which one of the runs logged the metric
    before: np.ndarray  # [seeds, BINS]
    after: np.ndarray


def examine_metrics(
    case: str,
    before: Sequence[Mapping[str, Curve]],
    after: Sequence[Mapping[str, Curve]],
    judged: Collection[str],
) -> list[MetricTest]:
    """Test each metric that is not judged, and that at least two runs of each side logged."""
    keys = {key for run in before for key in run if not is_clock(key)}
    tests, seen = [], set()
    for key in sorted(keys, key=lambda key: (key not in judged, len(key), key)):
        old, new = _finite_curves(before, key), _finite_curves(after, key)
        # One series can have two names. On CartPole, an episode's length is its return.
        fingerprint = hash(tuple(curve.values.tobytes() for curve in old))
        is_copy = fingerprint in seen and any(np.ptp(curve.values) for curve in old)
        seen.add(fingerprint)
        if key in judged or is_copy or min(len(old), len(new)) < 2:
            continue
        if (span := shared_steps(old + new)) and not all(_is_counter(key, c) for c in old + new):
            bins = np.array([binned(curve, *span) for curve in old + new])
            p_value, window = _clearest_window(bins, len(old))
            sides = bins[: len(old)], bins[len(old) :]
            tests.append(MetricTest(key, case, p_value, window, span, new[0].steps, *sides))
    return tests


def find_moves(tests: Sequence[MetricTest], tail: float) -> list[Move]:
    """Return the tests that are significant at the false discovery rate, most significant first."""
    cutoff = false_discovery_cutoff([test.p_value for test in tests], FALSE_DISCOVERY_RATE)
    moves = [_locate(test, tail) for test in tests if test.p_value <= cutoff]
    return sorted(moves, key=lambda move: move.p_value)


def _finite_curves(runs: Sequence[Mapping[str, Curve]], key: str) -> list[Curve]:
    """Return the runs' curves of one metric, with NaNs dropped and infinities clipped."""
    curves = []
    for steps, values in (run[key] for run in runs if key in run):
        if not np.abs(values).max(initial=0) <= LARGEST_VALUE:
            is_number = ~np.isnan(values)
            steps, values = steps[is_number], values[is_number].clip(-LARGEST_VALUE, LARGEST_VALUE)
        if len(values):
            curves.append(Curve(steps, values))
    return curves


def _is_counter(key: str, curve: Curve) -> bool:
    """Return whether a series is a counter, such as the number of updates so far."""
    rises = np.diff(curve.values)
    if (rises < 0).any() or not rises.any():
        return False
    return bool(COUNTER_NAME.search(key) or (rises.all() and (curve.values % 1 == 0).all()))


def _clearest_window(bins: np.ndarray, count_before: int) -> tuple[float, slice]:
    """Return the adjusted p-value of the window where the sides differ most, and that window.

    `bins` is [runs, BINS], with the `count_before` runs of the before side first.
    """
    means = np.column_stack([bins[:, window].mean(1) for window in WINDOWS])
    change = np.abs(means[count_before:].mean(0) - means[:count_before].mean(0))
    size = np.abs(means).mean(0)
    matters = change > np.maximum(SMALLEST_CHANGE * np.minimum(size, np.ptp(bins)), ROUNDING * size)
    t = _t_statistics(means, count_before)
    p_values = np.where(matters, 2 * stdtr(len(bins) - 2, -np.abs(t)) / WINDOW_SHARES, 1)
    return min(float(p_values.min()), 1), WINDOWS[p_values.argmin()]


def _t_statistics(values: np.ndarray, count_before: int) -> np.ndarray:
    """Return the t statistic of after minus before, for each column of [runs, K].

    Losses span orders of magnitude, so a positive column is compared in logarithms. The error is
    the larger of Student's and Welch's, because Welch's alone is overconfident when a few seeds
    happen to agree.
    """
    is_positive = (values > 0).all(0)
    values = np.where(is_positive, np.log(np.where(is_positive, values, 1)), values)
    rounding = ROUNDING * np.where(is_positive, 1, np.abs(values).max(0))
    old, new = values[:count_before], values[count_before:]
    n, m, old_variance, new_variance = len(old), len(new), old.var(0, ddof=1), new.var(0, ddof=1)
    welch = old_variance / n + new_variance / m
    student = ((n - 1) * old_variance + (m - 1) * new_variance) / (n + m - 2) * (1 / n + 1 / m)
    error = np.maximum(np.sqrt(np.maximum(welch, student)), rounding)
    return (new.mean(0) - old.mean(0)) / np.where(error > 0, error, 1)


def _locate(test: MetricTest, tail: float) -> Move:
    """Find the range of steps over which a metric differs, and measure the shift there."""
    t = _t_statistics(np.vstack([test.before, test.after]), len(test.before))
    t = t.clip(-CLEAREST_BIN, CLEAREST_BIN)
    usual = t[test.window].mean()
    # A bin counts as different if its t statistic exceeds half of the clearest window's mean.
    apart = _best_stretch(t * np.sign(usual) - abs(usual) / 2)

    edges = np.linspace(*test.span, BINS + 1)
    logged = test.logged_steps
    first_logged = logged[min(np.searchsorted(logged, edges[apart.start]), len(logged) - 1)]
    old, new = test.before[:, apart].mean(1), test.after[:, apart].mean(1)
    difference = MeanDifference.between(old, new)
    values = test.before[:, apart]
    keeps_its_sign = max((values >= 0).mean(), (values <= 0).mean()) >= 0.9
    scale = abs(float(old.mean())) if keeps_its_sign and old.mean() else None
    return Move(
        test.metric,
        test.case,
        from_step=float(min(first_logged, edges[apart.stop])),
        to_step=float(edges[apart.stop]),
        before=float(old.mean()),
        after=float(new.mean()),
        change=Estimate(difference.estimate, *difference.interval(tail), scale, margin=0),
        p_value=test.p_value,
        steps=bin_centres(*test.span),
        curves=(test.before, test.after),
    )


def _best_stretch(gains: np.ndarray) -> slice:
    """Return the slice of consecutive items that has the largest sum."""
    totals = np.r_[0, gains.cumsum()]
    stop = 1 + int((totals - np.minimum.accumulate(totals))[1:].argmax())
    return slice(int(totals[:stop].argmin()), stop)

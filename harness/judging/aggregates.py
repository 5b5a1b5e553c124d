"""Summaries across tasks, as in rliable (Agarwal et al. 2021).

Scores are a list with a [seeds] array for each task. Every task weighs the same, however
many seeds it has.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 5_000
CONFIDENCE = 0.95

ByTask = Sequence[np.ndarray]


class Bootstrapped(NamedTuple):
    """Numbers, or arrays of one shape."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def resampled_weights(scores: ByTask, rng: np.random.Generator) -> list[np.ndarray]:
    """The stratified bootstrap: seeds are drawn again within each task.

    For each task, [1 + RESAMPLES, seeds] shares that sum to 1. Row 0 is the sample itself.
    """
    weights = []
    for task in scores:
        even = np.full(len(task), 1 / len(task))
        weights.append(np.vstack([even, rng.multinomial(len(task), even, RESAMPLES) / len(task)]))
    return weights


def interquartile_mean(scores: ByTask, weights: Sequence[np.ndarray]) -> Bootstrapped:
    """The mean of the middle half of all runs."""
    values = np.concatenate(scores)
    order = values.argsort()
    cut = (len(values) // 4) / len(values)  # whole runs, as scipy's trim_mean cuts
    ends = (np.hstack(weights)[:, order] / len(scores)).cumsum(1).clip(cut, 1 - cut)
    return _summarize(np.diff(ends, prepend=cut) @ values[order] / (1 - 2 * cut))


def performance_profile(
    scores: ByTask, weights: Sequence[np.ndarray], thresholds: np.ndarray
) -> Bootstrapped:
    """The share of runs that score above each threshold."""
    is_above = np.concatenate(scores)[:, None] > thresholds
    return _summarize(np.hstack(weights) @ is_above / len(scores))


def probability_of_improvement(
    scores: ByTask,
    weights: Sequence[np.ndarray],
    other_scores: ByTask,
    other_weights: Sequence[np.ndarray],
) -> Bootstrapped:
    """That a run beats one of the other's, on a task drawn at random. A tie counts half."""
    by_task = []
    for x, w, y, v in zip(scores, weights, other_scores, other_weights, strict=True):
        wins = (np.sign(x[:, None] - y) + 1) / 2
        by_task.append((w @ wins * v).sum(1))
    return _summarize(np.mean(by_task, axis=0))


def _summarize(values: np.ndarray) -> Bootstrapped:
    low, high = np.quantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)
    return Bootstrapped(values[0], low, high)

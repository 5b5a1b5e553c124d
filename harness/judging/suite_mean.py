"""The mean change over several cases, with an error that allows for the seeds that they share."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import chdtri, fdtri

from harness.judging.inference import Correlation, MeanDifference, lends_its_spread
from harness.judging.scores import Scores

# The level of the two tests for correlation. What they miss is small enough that a drop of the
# margin still passes under 5% of the time, where the interval alone would allow 2.5%.
CORRELATION_TEST_LEVEL = 0.05

ScoresBySeed = dict[Hashable, float]


def mean_change(cases: Sequence[Scores], measure: int) -> MeanDifference:
    """Return the mean of the cases' relative changes, never surer than for independent cases."""
    changes = [case.differences[measure] / case.scales[measure] for case in cases]
    pairs = [
        (c.before[:, measure] / c.scales[measure], c.after[:, measure] / c.scales[measure])
        for c in cases
    ]
    units = [case.units for case in cases]
    base, head = [], []
    for (base_scores, head_scores), seeds in zip(pairs, units, strict=True):
        base.append(dict(zip(seeds[: len(base_scores)], base_scores, strict=True)))
        head.append(dict(zip(seeds[len(base_scores) :], head_scores, strict=True)))

    common_seeds = [seed for seed in base[0] if all(seed in scores for scores in base)]
    can_use_baseline = len(cases) > 1 and all(
        case.testable and lends_its_spread(len(common_seeds), len(case.after)) for case in cases
    )
    if not can_use_baseline:
        return MeanDifference.mean_of(changes, Correlation.of(pairs, units))

    independent = MeanDifference.mean_of(changes)
    variances, freedoms = _variance_from_baseline(base, head, common_seeds)
    correlated = MeanDifference.from_parts(independent.estimate, variances, freedoms)
    return max(independent, correlated, key=lambda difference: difference.error)


def _variance_from_baseline(
    base: Sequence[ScoresBySeed], head: Sequence[ScoresBySeed], common_seeds: Sequence[Hashable]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the parts of the mean change's variance, and the degrees of freedom of each.

    Allowing for every chance correlation among a few head seeds would cost many passes. So the
    baseline's covariance is used for both sides, and only if it is significantly above that of
    independent cases. A change can add correlation, as when one seed collapses on every case, so
    the head's own estimate takes over where it is significantly larger still.
    """
    base_weights, head_weights = _weights_in_mean(base), _weights_in_mean(head)
    base_freedom, head_freedom = len(common_seeds) - 1, head_weights.shape[1] - 1
    covariance = np.cov([[scores[seed] for seed in common_seeds] for scores in base])
    chance_design_effect = chdtri(base_freedom, CORRELATION_TEST_LEVEL) / base_freedom
    if covariance.sum() <= chance_design_effect * covariance.trace():
        covariance = np.diag(covariance.diagonal())
    base_variance, predicted_variance = (
        max(float((covariance * (weights @ weights.T)).sum()), 0)
        for weights in (base_weights, head_weights)
    )

    head_variance = _clustered_variance(head)
    chance_ratio = fdtri(head_freedom, base_freedom, 1 - CORRELATION_TEST_LEVEL)
    if head_variance > chance_ratio * predicted_variance:
        return np.array([base_variance, head_variance]), np.array([base_freedom, head_freedom])
    return np.array([base_variance + predicted_variance]), np.array([base_freedom])


def _seeds_of(side: Sequence[ScoresBySeed]) -> list[Hashable]:
    return list(dict.fromkeys(seed for scores in side for seed in scores))


def _weights_in_mean(side: Sequence[ScoresBySeed]) -> np.ndarray:
    """Return [cases, seeds]: the weight of each run in the side's mean, or 0 if it is missing."""
    seeds = _seeds_of(side)
    has_run = np.array([[seed in scores for seed in seeds] for scores in side])
    return has_run / has_run.sum(1, keepdims=True) / len(side)


def _clustered_variance(side: Sequence[ScoresBySeed]) -> float:
    """Return the cluster-robust variance of the side's mean, with the seed as the cluster."""
    totals = dict.fromkeys(_seeds_of(side), 0.0)
    for scores in side:
        count, mean = len(scores), sum(scores.values()) / len(scores)
        for seed, score in scores.items():
            totals[seed] += (score - mean) / (count * (count - 1)) ** 0.5
    return sum(total**2 for total in totals.values()) / len(side) ** 2

"""Statistical tests on two samples of scores, in which each seed is one observation."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

PERMUTATIONS = 4_000
POWER = 0.8
MOST_SEEDS = 1_000
KNOWN_SPREAD = 10  # from this many seeds, the base's variance is a floor for the head's


def lends_its_spread(base_seeds: int, head_seeds: int) -> bool:
    """Return whether the base has enough seeds to estimate the head's spread as well."""
    return base_seeds >= KNOWN_SPREAD and base_seeds > head_seeds


@dataclass(frozen=True)
class MeanDifference:
    """A difference of means (after minus before), its standard error and degrees of freedom."""

    estimate: float
    error: float
    freedom: float

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> "MeanDifference":
        """Estimate the difference of two samples' means. With one seed, the error is infinite.

        This is Welch's method, unless the base has many seeds and the head fewer. Then the head is
        assumed to vary at least as much as the base, so that a few seeds that happen to agree do
        not narrow the interval. Only the head's excess variance has its few degrees of freedom.
        """
        estimate = float(after.mean() - before.mean())
        if min(len(before), len(after)) < 2:
            return cls(estimate, np.inf, 1)
        sizes = np.array([len(before), len(after)])
        old, new = before.var(ddof=1), after.var(ddof=1)
        variances = np.array([old, new]) / sizes
        if lends_its_spread(len(before), len(after)):
            variances = np.array([(old / sizes).sum(), max(new - old, 0) / len(after)])
        # Sums of equal numbers differ in their last bits, which is no evidence of anything.
        rounding = 1e-12 * max(np.abs(before).max(), np.abs(after).max())
        return cls.from_parts(estimate if abs(estimate) > rounding else 0.0, variances, sizes - 1)

    @classmethod
    def mean_of(
        cls, parts: Sequence["MeanDifference"], shared: "Correlation | None" = None
    ) -> "MeanDifference":
        """Return the mean of several differences, widened by their correlation if one is given."""
        estimate = float(np.mean([part.estimate for part in parts]))
        variances = np.square([part.error / len(parts) for part in parts])
        freedoms = [part.freedom for part in parts]
        if shared and shared.design_effect > 1:
            variances = np.r_[variances, (shared.design_effect - 1) * variances.sum()]
            freedoms.append(shared.freedom)
        return cls.from_parts(estimate, variances, np.array(freedoms))

    @classmethod
    def from_parts(
        cls, estimate: float, variances: np.ndarray, freedoms: np.ndarray
    ) -> "MeanDifference":
        """Combine independent parts of a variance, using Satterthwaite's degrees of freedom."""
        total = float(variances.sum())
        freedom = 1 / ((variances / total) ** 2 / freedoms).sum() if 0 < total < np.inf else 1
        return cls(estimate, total**0.5, float(freedom))

    def __truediv__(self, scale: float) -> "MeanDifference":
        return MeanDifference(self.estimate / scale, self.error / abs(scale), self.freedom)

    def p_drop(self) -> float:
        """Return the one-sided p-value of a drop, under the hypothesis that nothing changed."""
        if self.error == 0:
            return float(self.estimate >= 0)
        return float(stdtr(self.freedom, self.estimate / self.error))

    def interval(self, tail: float) -> tuple[float, float]:
        """Return the confidence interval that leaves out probability `tail` at each end."""
        half = float(stdtrit(self.freedom, 1 - tail)) * self.error
        return self.estimate - half, self.estimate + half

    def detectable(self, level: float) -> float:
        """Return the smallest drop that a test at this level would detect with 80% power."""
        return float(stdtrit(self.freedom, 1 - level) + stdtrit(self.freedom, POWER)) * self.error


@dataclass(frozen=True)
class Correlation:
    """How much shared seeds inflate the variance of a sum of several cases' differences."""

    design_effect: float  # the variance relative to that of independent cases; at least 1
    freedom: float  # the degrees of freedom of the design effect
    overlap: float  # the share of runs whose seed another case has already had

    @classmethod
    def of(
        cls, pairs: Sequence[tuple[np.ndarray, np.ndarray]], units: Sequence[Sequence[Hashable]]
    ) -> "Correlation":
        """Estimate the design effect with the cluster-robust variance, clustering by seed.

        `pairs` has each case's before and after scores. `units` has each run's side and seed.
        """
        sums: dict[Hashable, float] = defaultdict(float)
        squares: dict[Hashable, float] = defaultdict(float)
        for pair, names in zip(pairs, units, strict=True):
            residuals = np.concatenate([(side - side.mean()) / len(side) for side in pair])
            for name, residual in zip(names, residuals.tolist(), strict=True):
                sums[name] += residual
                squares[name] += residual**2
        independent = sum(squares.values())
        effect = sum(total**2 for total in sums.values()) / independent if independent else 1
        return cls(max(effect, 1), max(len(sums) - 2, 1), 1 - len(sums) / sum(map(len, units)))

    def widening(self, level: float) -> float:
        """Return the factor by which correlation widens the critical value of a test.

        A few seeds that happen to agree give both a large sum and a small estimate of the design
        effect, so the design effect is taken half a standard error above its estimate.
        """
        error = (2 / self.freedom) ** 0.5 * self.overlap
        effect = self.design_effect * (1 + error / 2)
        freedom = self.freedom / max((1 - 1 / effect) ** 2, 1e-9)
        return float(effect**0.5 * stdtrit(freedom, level) / ndtri(level))


def pooled_p_values(
    pairs: Sequence[tuple[np.ndarray, np.ndarray]],
    weights: np.ndarray,
    units: Sequence[Sequence[Hashable]],
    level: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Run a permutation test for a drop, and for a gain, over all cases together.

    `pairs` has each case's before and after scores, as [n, K] and [m, K]. Seeds are shuffled
    between the sides within each case. Scores are standardized within their case, and multiplied by
    its K `weights`. Returns K p-values of a drop, and K of a gain.

    Each column is compared with the most extreme column of each shuffle, which corrects for testing
    K columns. Shuffling assumes independent cases, so if cases share seeds, the observed statistic
    is shrunk according to their correlation.
    """
    rng = np.random.default_rng(0)  # so that the same runs always get the same verdict
    shuffled, observed = np.zeros((weights.shape[1], PERMUTATIONS)), np.zeros(weights.shape[1])
    standardized = []
    for (before, after), weight in zip(pairs, weights, strict=True):
        scores = np.vstack([before, after])
        spread = scores.std(0)
        varies = spread > 1e-12 * np.abs(scores).max(0)
        standard = weight * (scores - scores.mean(0)) / np.where(varies, spread, np.inf)
        sums = standard.T @ _shuffles(len(before), len(after))
        shuffled += sums.take(rng.permutation(PERMUTATIONS), axis=1)
        observed += standard[len(before) :].sum(0)
        standardized.append(
            np.split(standard * len(before) * len(after) / len(scores), [len(before)])
        )
    for column in range(len(observed)):
        columns = [(old[:, column], new[:, column]) for old, new in standardized]
        # Shuffled sums are scaled by the total variance, but t by the variance within the sides.
        within = sum(len(side) * side.var() for pair in columns for side in pair)
        total = sum(np.square(side).sum() for pair in columns for side in pair)
        runs = sum(len(side) for pair in columns for side in pair) / len(pairs)
        ratio = (within / total * (runs - 1) / (runs - 2)) ** 0.5 if total else 1
        observed[column] /= max(1, Correlation.of(columns, units).widening(level) * min(ratio, 1))
    unit = np.maximum(shuffled.std(1, keepdims=True), 1e-100)
    shuffled, observed = shuffled / unit, observed[:, None] / unit
    as_low = (shuffled.min(0) <= observed + 1e-9).sum(1)
    as_high = (shuffled.max(0) >= observed - 1e-9).sum(1)
    return (as_low + 1) / (PERMUTATIONS + 1), (as_high + 1) / (PERMUTATIONS + 1)


def ranks(scores: np.ndarray) -> np.ndarray:
    """Return centred ranks of [n, K] scores: how many are lower, minus how many are higher."""
    columns = []
    for column in scores.T:
        ordered, rounding = np.sort(column), 1e-12 * np.abs(column).max()
        beaten = np.searchsorted(ordered, column - rounding, "left")
        better = len(column) - np.searchsorted(ordered, column + rounding, "right")
        columns.append(beaten - better)
    return np.column_stack(columns)


@functools.lru_cache(maxsize=32)
def _shuffles(before: int, after: int) -> np.ndarray:
    """Return random splits of the seeds, as [seeds, PERMUTATIONS]; true means the after side."""
    is_after = np.arange(before + after) >= before
    return np.random.default_rng(0).permuted(np.tile(is_after[:, None], PERMUTATIONS), axis=0)


def false_discovery_cutoff(p_values: Sequence[float], rate: float) -> float:
    """Return the largest p-value that the Benjamini-Hochberg procedure accepts, or 0."""
    ordered = np.sort(p_values)
    passing = ordered[ordered <= rate * np.arange(1, len(ordered) + 1) / len(ordered)]
    return float(passing[-1]) if len(passing) else 0.0


def seeds_to_resolve(
    distance: float, deviation: float, level: float, baseline: int = 0, power: float = POWER
) -> int:
    """Return the seeds per side needed to detect a difference of `distance`, up to MOST_SEEDS.

    `baseline` is the number of seeds that the before side already has.
    """
    after = np.arange(2, MOST_SEEDS + 1)
    before = np.maximum(after, baseline)
    errors = deviation * np.sqrt(1 / before + 1 / after)
    # Quantiles of t are slow, so try only the first counts that the normal distribution allows.
    for i in np.flatnonzero((ndtri(1 - level) + ndtri(power)) * errors <= distance):
        if (stdtrit(before[i] + after[i] - 2, 1 - level) + ndtri(power)) * errors[i] <= distance:
            return int(after[i])
    return MOST_SEEDS


def unseen_rate(runs: int) -> float:
    """Return the highest failure rate at which this many runs all succeed 1 time in 20."""
    return 1 - 0.05 ** (1 / runs)

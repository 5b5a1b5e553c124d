"""Differences between two samples of seeds. The seed is the unit of evidence."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

PERMUTATIONS = 4_000
POWER = 0.8
MOST_SEEDS = 1_000
KNOWN_SPREAD = 10  # seeds of a baseline, from which its spread stands for the after side's too


def lends_its_spread(base_seeds: int, head_seeds: int) -> bool:
    """Return whether the base has enough seeds to estimate the head's spread as well."""
    return base_seeds >= KNOWN_SPREAD and base_seeds > head_seeds


@dataclass(frozen=True)
class MeanDifference:
    """After minus before, with its standard error and Satterthwaite's degrees of freedom."""

    estimate: float
    error: float
    freedom: float

    @classmethod
    def between(cls, before: np.ndarray, after: np.ndarray) -> "MeanDifference":
        """[n] and [m] scores. With one seed on a side, the error is unknown.

        This is Welch's, unless the baseline is large and the after side smaller. Then the after
        side is taken to spread at least as far as the baseline, so a few tight seeds prove no
        more than they should. Only its spread beyond that rests on its few degrees of freedom.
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
        """Combine independent parts of the estimate's variance, each with its own freedom."""
        total = float(variances.sum())
        freedom = 1 / ((variances / total) ** 2 / freedoms).sum() if 0 < total < np.inf else 1
        return cls(estimate, total**0.5, float(freedom))

    def __truediv__(self, scale: float) -> "MeanDifference":
        return MeanDifference(self.estimate / scale, self.error / abs(scale), self.freedom)

    def p_drop(self) -> float:
        """One-sided: the chance of so large a drop if nothing changed."""
        if self.error == 0:
            return float(self.estimate >= 0)
        return float(stdtr(self.freedom, self.estimate / self.error))

    def interval(self, tail: float) -> tuple[float, float]:
        half = float(stdtrit(self.freedom, 1 - tail)) * self.error
        return self.estimate - half, self.estimate + half

    def detectable(self, level: float) -> float:
        """The drop that a test at this level would catch four times in five."""
        return float(stdtrit(self.freedom, 1 - level) + stdtrit(self.freedom, POWER)) * self.error


@dataclass(frozen=True)
class Correlation:
    """What sharing seeds does to a sum of several cases' differences."""

    design_effect: float  # its variance, against that of independent cases; at least 1
    freedom: float  # of that estimate
    overlap: float  # the share of runs whose seed another case has already had

    @classmethod
    def of(
        cls, pairs: Sequence[tuple[np.ndarray, np.ndarray]], units: Sequence[Sequence[Hashable]]
    ) -> "Correlation":
        """Each case has [n] and [m] scores, and names each run's side and seed.

        This is the cluster-robust variance, with the seed as the cluster.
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
        """How much further out a sum must lie, to be as rare as this.

        A few seeds that happen to agree make both a large sum and a small estimate of the effect,
        so that is taken half a standard error above its estimate.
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
    """A permutation test of "down (or up) across cases", for each column of scores.

    `pairs` has the [n, K] and [m, K] scores of each case. Seeds are shuffled between the sides
    within each, and each counts in units of its own spread, times its [K] `weights`. Returns two
    [K] arrays. A column is held against the most extreme column of each shuffle, so all K together
    keep to the level. The shuffles take the cases as independent, so where they share seeds, what
    was observed is shrunk by as much as their correlation calls for.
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
        # A shuffled sum is in units of all the spread, and t in units of that within the sides.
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
    """[n, K]: how many of its column each score beats, less how many beat it."""
    columns = []
    for column in scores.T:
        ordered, rounding = np.sort(column), 1e-12 * np.abs(column).max()
        beaten = np.searchsorted(ordered, column - rounding, "left")
        better = len(column) - np.searchsorted(ordered, column + rounding, "right")
        columns.append(beaten - better)
    return np.column_stack(columns)


@functools.lru_cache(maxsize=32)
def _shuffles(before: int, after: int) -> np.ndarray:
    """[before + after, PERMUTATIONS]: whether each seed is dealt to the after side."""
    is_after = np.arange(before + after) >= before
    return np.random.default_rng(0).permuted(np.tile(is_after[:, None], PERMUTATIONS), axis=0)


def false_discovery_cutoff(p_values: Sequence[float], rate: float) -> float:
    """Benjamini and Hochberg's: the p-values up to this one are discoveries."""
    ordered = np.sort(p_values)
    passing = ordered[ordered <= rate * np.arange(1, len(ordered) + 1) / len(ordered)]
    return float(passing[-1]) if len(passing) else 0.0


def seeds_to_resolve(
    distance: float, deviation: float, level: float, baseline: int = 0, power: float = POWER
) -> int:
    """Seeds a side that tell two means `distance` apart; at most MOST_SEEDS.

    The before side has `baseline` seeds, if that is more.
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
    """The highest rate of a failure that so many runs would all escape one time in 20."""
    return 1 - 0.05 ** (1 / runs)

"""Pools of finished runs, and the changes that the calibration plants in them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from harness.base.metrics import MetricChoice
from harness.base.runs import Curve
from harness.sources.options import ReadOptions
from harness.sources.sides import read_side

Pool = dict[str, list[Curve]]  # The curves of each environment.
Rng = np.random.Generator
JITTER = 0.01

# Distributions of final scores that real pools may lack.
SHAPES: dict[str, Callable[[Rng, int], np.ndarray]] = {
    "normal, 10%": lambda rng, n: rng.normal(100, 10, n),
    "normal, 20%": lambda rng, n: rng.normal(100, 20, n),
    "long upper tail": lambda rng, n: rng.lognormal(4, 0.3, n),
    "negative, long lower tail": lambda rng, n: -80 - rng.exponential(20, n),
    "at a ceiling": lambda rng, n: np.minimum(500, rng.normal(510, 80, n)),
    "two peaks": lambda rng, n: rng.choice([30, 100], n) + rng.normal(0, 2, n),
    "rare collapse": lambda rng, n: rng.normal(100, 2, n) * rng.choice([0.05, 1], n, p=[0.1, 0.9]),
}


def load_pool(source: str | Path) -> Pool:
    """Read a pool from a CSV, a tag, or any other source that `compare` accepts."""
    pool: Pool = {}
    for run in read_side(str(source), ReadOptions(), MetricChoice()).runs:
        if run.curves:
            pool.setdefault(run.case, []).append(next(iter(run.curves.values())))
    return pool


def made_up_curve(final: float, rng: Rng) -> Curve:
    """Return a synthetic curve that rises to this final score at a random pace."""
    steps = np.arange(1.0, 11)
    return Curve(steps, final - np.maximum(0, 1 - steps / rng.uniform(4, 7)) * abs(final))


def made_up_pool(shape: str, envs: int, rng: Rng, seeds: int = 1000) -> Pool:
    return {
        f"env{e}": [made_up_curve(f, rng) for f in SHAPES[shape](rng, seeds)] for e in range(envs)
    }


def correlated_pool(
    envs: int, seeds: int, spread: float, correlation: float, rng: Rng, collapsing: float
) -> Pool:
    """Return synthetic runs whose final scores are correlated across environments by seed.

    A fraction `collapsing` of the seeds falls to a tenth of its score on all environments.
    """
    luck = correlation**0.5 * rng.normal(size=seeds)
    luck = luck + (1 - correlation) ** 0.5 * rng.normal(size=(envs, seeds))
    finals = 100 * (1 + spread * luck) * np.where(rng.random(seeds) < collapsing, 0.1, 1)
    return {f"env{e}": [made_up_curve(final, rng) for final in row] for e, row in enumerate(finals)}


def resampled(curves: list[Curve], count: int, rng: Rng) -> list[Curve]:
    """Sample curves with replacement, scaling each by about 1% so that no two are identical."""
    drawn = (curves[i] for i in rng.integers(len(curves), size=count))
    return [Curve(curve.steps, curve.values * rng.normal(1, JITTER)) for curve in drawn]


def shuffled(curves: list[Curve], rng: Rng) -> list[Curve]:
    return [curves[i] for i in rng.permutation(len(curves))]


def lowered(curve: Curve, share: float) -> Curve:
    """Return a curve that is worse by this fraction, whatever the sign of its values."""
    return Curve(curve.steps, curve.values - share * np.abs(curve.values))


def half_as_fast(curve: Curve) -> Curve:
    """Return a curve that learns at half the speed, but is unchanged in its last fifth."""
    slow = np.interp(curve.steps / 2, *curve)
    return Curve(curve.steps, np.where(curve.steps < 0.8 * curve.steps[-1], slow, curve.values))


# Synthetic changes. Each takes a curve, and whether its case is the one that "on one" affects.
PLANTS: dict[str, Callable[[Curve, bool, Rng], Curve]] = {
    "nothing": lambda curve, is_chosen, rng: curve,
    "10% on all": lambda curve, is_chosen, rng: lowered(curve, 0.1),
    "20% on all": lambda curve, is_chosen, rng: lowered(curve, 0.2),
    "40% on one": lambda curve, is_chosen, rng: lowered(curve, 0.4 * is_chosen),
    "50% on one": lambda curve, is_chosen, rng: lowered(curve, 0.5 * is_chosen),
    "a third collapse": lambda curve, is_chosen, rng: lowered(curve, 0.9 * (rng.random() < 1 / 3)),
    "half as fast": lambda curve, is_chosen, rng: half_as_fast(curve),
}


def planted(pool: Pool, plant: str, chosen: str, rng: Rng) -> Pool:
    """Apply a change from `PLANTS` to a pool. `chosen` is the case that "on one" affects."""
    return {
        case: [PLANTS[plant](curve, case == chosen, rng) for curve in curves]
        for case, curves in pool.items()
    }

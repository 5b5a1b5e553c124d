"""Made-up sides whose runs log several metrics."""

import numpy as np

from harness.base.runs import Curve, Run, Side
from tests.harness.made_up import METRIC

STEPS = 1000.0 * np.arange(1, 41)


def logged_run(series, env_id="A", seed=1, **fields):
    curves = {key: c if isinstance(c, Curve) else Curve(STEPS, c) for key, c in series.items()}
    return Run(env_id, seed, series=lambda keys: curves, **fields)


def usual_series(rng):
    """A return that climbs to 100, and two other metrics."""
    noise = rng.normal(size=(3, len(STEPS))) + rng.normal(size=(3, 1))
    return {
        METRIC: 100 * np.minimum(1, STEPS / 10_000) + noise[0],
        "losses/value_loss": np.exp(0.05 * noise[1]),
        "losses/entropy": 0.7 - STEPS / 100_000 + 0.005 * noise[2],
    }


def logged_side(label, change=lambda series: {}, seeds=range(1, 6), envs="A", stream=0, **fields):
    """`change` gives the series to replace or add. Sides of one `stream` share their noise."""
    runs = []
    for position, env_id in enumerate(envs):
        for seed in seeds:
            series = usual_series(np.random.default_rng([stream, position, seed]))
            runs.append(logged_run(series | change(series), env_id, seed, **fields))
    return Side(label, runs)


def scaled(key, factor, after=0, until=np.inf):
    def change(series):
        return {key: series[key] * np.where((after < STEPS) & (until >= STEPS), factor, 1)}

    return change

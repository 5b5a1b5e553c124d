"""The promised error rates, on made-up scores. benchmark/calibrate.py does this on real ones."""

import numpy as np
import pytest

from benchmark import calibrate
from benchmark.pools import SHAPES, made_up_pool
from harness.base.suite import Policy
from harness.judging.scores import Scores
from harness.judging.verdict import decide


def rate(verdicts, shape, envs, seeds, trials, factors=1, gate="each"):
    rng, hits = np.random.default_rng(0), 0

    def side(factor):
        finals = factor * SHAPES[shape](rng, seeds)
        return np.column_stack([finals, finals * rng.normal(0.7, 0.03, seeds)])

    for _ in range(trials):
        evidence = {
            str(e): Scores(side(1), side(f)) for e, f in enumerate(np.broadcast_to(factors, envs))
        }
        hits += decide(evidence, Policy(0.1, gate=gate)).verdict in verdicts
    return hits / trials


@pytest.mark.parametrize("shape", ["normal, 10%", "two peaks", "at a ceiling", "rare collapse"])
@pytest.mark.parametrize(
    ("envs", "seeds", "trials"), [(1, 3, 300), (1, 5, 300), (3, 3, 100), (3, 5, 100), (12, 3, 250)]
)
def test_false_regressions(shape, envs, seeds, trials):
    assert rate({"regression"}, shape, envs, seeds, trials) <= 0.05


def test_real_drops_are_caught():
    assert rate({"regression"}, "normal, 10%", 3, 5, 40, 0.8) >= 0.9
    assert rate({"regression"}, "normal, 10%", 3, 5, 40, [0.5, 1, 1]) >= 0.9
    assert rate({"regression"}, "rare collapse", 3, 5, 40, 0.8) >= 0.75


def test_a_drop_of_the_margin_in_the_mean_seldom_passes():
    assert rate({"pass", "improvement"}, "normal, 20%", 3, 8, 200, 0.9, "suite") <= 0.05


def test_rounds_against_a_stored_baseline():
    rng = np.random.default_rng(0)
    pool = made_up_pool("normal, 10%", 3, rng, seeds=200)
    plants = "nothing", "10% on all", "50% on one", "a third collapse"
    rows = calibrate.planted_rows(lambda: pool, plants, 20, rng)
    harmless, *harmful = ([float(cell.rstrip("%")) for cell in row[1:]] for row in rows)
    passes, alarms, runs, watched = harmless
    assert (passes >= 90, alarms <= 5, runs <= 5, watched) == (True, True, True, 0)
    for passes, alarms, *_ in harmful:
        assert (passes <= 5, alarms >= 90) == (True, True)

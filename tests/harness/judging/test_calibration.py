"""The promised error rates, on made-up scores. benchmark/calibrate.py does this on real ones."""

import numpy as np
import pytest

from benchmark import calibrate
from benchmark.pools import SHAPES, made_up_pool
from harness.base.suite import Policy
from harness.judging.inference import MeanDifference
from harness.judging.scores import Scores
from harness.judging.statistics import analyze_scores
from harness.judging.suite_mean import mean_change
from harness.judging.verdict import decide
from tests.harness.made_up import spread

pytestmark = pytest.mark.slow


def rate(verdicts, shape, envs, seeds, trials, factors=1, gate="each"):
    rng, hits = np.random.default_rng(0), 0

    def side(factor):
        finals = factor * SHAPES[shape](rng, seeds)
        return np.column_stack([finals, finals * rng.normal(0.7, 0.03, seeds)])

    for _ in range(trials):
        evidence = {
            str(e): Scores(side(1), side(f)) for e, f in enumerate(np.broadcast_to(factors, envs))
        }
        hits += decide(analyze_scores(evidence, Policy(0.1, gate=gate))).verdict in verdicts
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


@pytest.mark.parametrize(
    ("base_correlation", "head_correlation"), [(0.6, 0.6), (0, 0.6), (0.1, 0.1)]
)
def test_a_large_baseline_allows_for_correlated_cases(base_correlation, head_correlation):
    """The interval of the mean is above the true change at most 5% of the time."""
    rng = np.random.default_rng(0)
    lower_ends = [
        mean_change(cases_sharing_seeds(base_correlation, head_correlation, rng), 0).interval(
            0.025
        )[0]
        for _ in range(400)
    ]
    assert np.mean(np.greater(lower_ends, 0)) <= 0.05


def test_a_large_baseline_seldom_widens_the_interval_of_independent_cases():
    rng, widened = np.random.default_rng(0), []
    for _ in range(200):
        cases = cases_sharing_seeds(0, 0, rng)
        independent = MeanDifference.mean_of([case.differences[0] / 100 for case in cases])
        widened.append(mean_change(cases, 0).error / independent.error)
    assert min(widened) >= 1
    assert np.mean(np.greater(widened, 1.05)) <= 0.15


def cases_sharing_seeds(base_correlation, head_correlation, rng):
    """Twelve unchanged cases, with 40 seeds of the base and 8 of the head."""

    def side(seeds, correlation):
        shared, own = rng.normal(size=seeds), rng.normal(size=(12, seeds))
        finals = 100 + 20 * (correlation**0.5 * shared + (1 - correlation) ** 0.5 * own)
        return np.stack([finals, finals], axis=-1)

    pairs = zip(side(40, base_correlation), side(8, head_correlation), strict=True)
    return [Scores(*pair, score_range=100, seeds=(range(40), range(8))) for pair in pairs]


@pytest.mark.parametrize(("lost", "verdict"), [(24, "pass"), (26, "inconclusive")])
def test_half_of_the_training_gain_is_ruled_out_at_five_percent(lost, verdict):
    """The case's error is 5.8 and t is 1.73, so the bound lies 10 below the estimate."""
    base, head = (np.column_stack([spread(mean, 13, 10)] * 2) for mean in (1000, 1000 - lost))
    assert (
        decide(analyze_scores({"A": Scores(base, head, gain=70)}, Policy(0.1))).verdict == verdict
    )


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

import itertools
from dataclasses import astuple

import numpy as np
import pytest
from scipy import stats

from harness.base.runs import Curve
from harness.judging import inference, scores
from harness.judging.inference import MeanDifference
from tests.harness.made_up import spread


def test_welch_matches_scipy():
    rng = np.random.default_rng(0)
    for _ in range(20):
        before, after = rng.normal(0, 1, rng.integers(2, 9)), rng.normal(-1, 3, rng.integers(2, 9))
        ours = MeanDifference.between(before, after)
        assert ours.p_drop() == pytest.approx(
            stats.ttest_ind(after, before, equal_var=False, alternative="less").pvalue
        )
        assert ours.interval(0.025) == pytest.approx(
            tuple(stats.ttest_ind(after, before, equal_var=False).confidence_interval())
        )


def test_the_pooled_test_matches_full_enumeration():
    rng = np.random.default_rng(1)
    envs = [scale * (rng.normal(size=6) - [0, 0, 0, 1, 1, 1]) for scale in (1, 1000)]
    sums = [
        [stats.zscore(env)[list(c)].sum() for c in itertools.combinations(range(6), 3)]
        for env in envs
    ]
    exact = np.mean(np.add.outer(*sums) <= sums[0][-1] + sums[1][-1] + 1e-9)
    p_down, _ = inference.pooled_p_values(
        [(env[:3, None], env[3:, None]) for env in envs],
        np.ones((2, 1)),
        [range(6), range(6, 12)],
        0.025,
    )
    assert p_down[0] == pytest.approx(exact, abs=0.015)


def test_seed_counts_match_the_textbook():
    # Cohen's table: 17 a side for one standard deviation and 64 for half, at 5% two-sided.
    assert [inference.seeds_to_resolve(d, 1, 0.025) for d in (1, 0.5, 0)] == [17, 64, 1000]


def test_false_discovery_cutoff():
    assert inference.false_discovery_cutoff([0.9, 0.001, 0.03, 0.028], 0.05) == 0.03
    assert inference.false_discovery_cutoff([0.9, 0.04], 0.05) == 0


def test_scores_by_hand():
    line = Curve(np.arange(101.0), np.arange(101.0))
    assert scores.final_score(line, 0, 100) == 95.5
    assert scores.final_score(line, 0, 50) == 48
    assert scores.binned(line, 0, 100).mean() == pytest.approx(49.5, abs=0.01)


def test_many_short_episodes_weigh_no_more_than_few_long_ones():
    steps = np.r_[np.linspace(0, 49.9, 5000), np.linspace(50, 100, 51)]
    assert scores.binned(Curve(steps, 1.0 * (steps >= 50)), 0, 100).mean() == pytest.approx(0.5)


def test_ranks_match_scipy_but_for_rounding():
    scores = np.array([[3, 0.1 + 0.2], [1, 0.3], [3, 0.2], [7, 0.4]])
    expected = 2 * stats.rankdata(scores.round(9), axis=0) - 5
    assert inference.ranks(scores).tolist() == expected.tolist()


def test_a_large_baseline_lends_its_spread():
    before = spread(100, 6, 12)
    tight = MeanDifference.between(before, spread(99, 1, 4))
    assert astuple(tight) == pytest.approx((-1, 6 * (1 / 12 + 1 / 4) ** 0.5, 11))
    # A wider side has Welch's error. Of that, 12 rests on the baseline and 16 on its own seeds.
    wide = MeanDifference.between(before, spread(99, 10, 4))
    assert astuple(wide) == pytest.approx((-1, 28**0.5, 28**2 / (12**2 / 11 + 16**2 / 3)))
    for n, m, is_lent in ((10, 9, True), (9, 4, False), (12, 12, False)):
        assert (
            MeanDifference.between(spread(0, 6, n), spread(0, 0, m)).error > 6 / n**0.5 + 0.1
        ) == is_lent


def test_a_baseline_saves_seeds_until_the_head_catches_up():
    assert [inference.seeds_to_resolve(1, 1, 0.025, stored) for stored in (10, 40)] == [17, 11]


def test_the_drop_that_seeds_would_catch():
    # The same table: 17 a side catch one standard deviation four times in five.
    difference = MeanDifference.between(spread(0, 1, 17), spread(0, 1, 17))
    assert difference.detectable(0.025) == pytest.approx(0.99, abs=0.005)


def test_without_noise_any_drop_is_certain():
    assert [MeanDifference(change, 0, 1).p_drop() for change in (-1, 0, 1)] == [0, 1, 1]

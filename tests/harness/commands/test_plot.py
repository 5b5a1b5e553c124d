import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from harness.judging import overview
from tests.harness.made_up import frame, write_events
from tests.harness.project import curvediff

pytestmark = pytest.mark.slow


def plot(*args):
    output = curvediff("plot", *args, "--out", "out")
    return output, json.loads(Path("out/plot.json").read_text())


def sample(scores):
    return list(scores), overview.resampled_weights(list(scores), np.random.default_rng(0))


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 5), (16, 3)])
def test_the_aggregates_match_their_definitions(shape):
    x, y = np.random.default_rng(1).integers(0, 10, (2, *shape)).astype(float)
    assert overview.interquartile_mean(*sample(x)).estimate == pytest.approx(
        stats.trim_mean(x, 0.25, axis=None)
    )
    wins = stats.mannwhitneyu(x, y, axis=1, method="asymptotic").statistic / shape[1] ** 2
    chance = overview.probability_of_improvement(*sample(x), *sample(y))
    assert chance.estimate == pytest.approx(wins.mean())
    profile = overview.performance_profile(*sample(x), np.array([2, 7]))
    assert profile.estimate == pytest.approx([(x > 2).mean(), (x > 7).mean()])


def test_the_bootstrap_draws_within_each_task():
    x = np.random.default_rng(2).normal(size=(4, 8)) + np.arange(4)[:, None]
    picks = np.random.default_rng(3).integers(0, 8, (4000, 4, 8))
    draws = stats.trim_mean(x[np.arange(4)[:, None], picks].reshape(4000, -1), 0.25, axis=1)
    _, *interval = overview.interquartile_mean(*sample(x))
    assert interval == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.03)


def test_a_task_with_more_seeds_weighs_no_more():
    profile = overview.performance_profile(*sample([np.zeros(2), np.ones(20)]), np.array([0.5]))
    assert profile.estimate == pytest.approx([0.5])


def test_three_sides():
    frame({"A": [10, 20, 30], "=B": [1, 2, 3]}).to_csv("a.csv")
    frame({"A": [40, 50, 60]}).to_csv("b.csv")
    pd.concat([frame([70, 80]), frame([5], steps=4, first_seed=3)]).to_csv("c.csv")
    output, data = plot("a.csv", "b.csv", "c.csv", "--score-range", "A", 0, 100)
    assert "too narrow" in output
    assert "Left out of c.csv on A: seed 3 stopped early" in output
    assert "The summaries leave out =B" in output
    assert "Verdict" not in output
    means = data["aggregates"]["interquartile_mean"]
    assert [mean["estimate"] for mean in means.values()] == pytest.approx([0.2, 0.5, 0.75])
    chances = data["aggregates"]["probability_of_improvement"]
    assert [chance["estimate"] for chance in chances] == pytest.approx([1, 1, 1])
    assert "| A | 20 ± 10 (3) | 50 ± 10 (3) | 75 ± 7.07 (2) |" in Path("out/plot.md").read_text()
    assert len(list(Path("out").glob("*.png"))) == 3
    curves = pd.read_csv("out/curves.csv")
    assert set(curves.env_id) == {"A", "'=B"}
    assert curves[curves.side == "b.csv"].value.tolist() == frame([40, 50, 60]).value.tolist()


def test_with_goal_min_the_lower_side_improves():
    frame([5, 6]).to_csv("a.csv")
    frame([1, 2]).to_csv("b.csv")
    _, data = plot("a.csv", "b.csv", "--goal", "min", "--labels", "old", "new")
    (chance,) = data["aggregates"]["probability_of_improvement"]
    assert (chance["side"], chance["over"], chance["estimate"]) == ("new", "old", 1)


def test_wall_time():
    for seed in (1, 2):
        points = [(1000 * i, seed * i) for i in range(10)]
        write_events(Path(f"runs/A/seed{seed}/events.out.tfevents.1"), points, started=5e8)
    plot("runs/{env_id}/seed{seed}", "--x", "time")
    assert pd.read_csv("out/curves.csv").seconds.tolist() == [*range(10)] * 2


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("a.csv", "Two sides are called"),
        ("--labels x y", "2 names for 1 side"),
        ("--score-range A 5 1", "the lower first"),
        ("--score-range Z 0 1", "which no side has"),
    ],
)
def test_bad_arguments(args, words):
    frame([1, 2]).to_csv("a.csv")
    assert words in curvediff("plot", "a.csv", *args.split(), expect=2)

"""The six verdicts, through `harness.compare`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import harness
from tests.harness.made_up import frame

pytestmark = pytest.mark.slow

STEADY = np.array([100, 101, 99, 100.5, 99.5])
SHUFFLED = STEADY[::-1] + 0.1
WILD = np.array([60, 140, 100, 80, 120])


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (STEADY, STEADY, "identical"),
        (STEADY, STEADY[:3], "identical"),
        (STEADY[:1], STEADY[:1], "identical"),
        (STEADY, SHUFFLED, "pass"),
        (STEADY, SHUFFLED[:3], "pass"),
        (STEADY, SHUFFLED - 4, "pass"),  # real, but under half the margin
        (STEADY, SHUFFLED - 6, "regression"),
        (STEADY, SHUFFLED + 20, "improvement"),
        (WILD, WILD[::-1], "inconclusive"),
        ([100], [10], "inconclusive"),
        (STEADY, [10], "inconclusive"),
        (-STEADY, -SHUFFLED, "pass"),
        (-STEADY, -SHUFFLED * 1.3, "regression"),
        (-STEADY, -SHUFFLED * 0.7, "improvement"),
        ([500] * 3, [400] * 3, "regression"),
        ([0] * 3, [-1] * 3, "regression"),
        (STEADY * 1e-9, SHUFFLED * 0.7e-9, "regression"),
    ],
)
def test_verdicts(before, after, verdict):
    result = harness.compare(frame(before), frame(after))
    assert result.verdict == result.envs[0].verdict == verdict
    assert not list(Path().iterdir())  # it writes nothing


def test_the_change_and_its_interval_by_hand():
    (env,) = harness.compare(frame([99, 100, 101]), frame([79, 80, 81])).envs
    assert str(env.change) == "-20% (-22% to -18%)"  # 2.776 * sqrt(2/3) either way
    assert env.sentence == "The final score fell from 100 to 80, which is more than seed noise."


def test_the_margin_and_a_score_range_set_what_matters():
    sides = frame(STEADY), frame(SHUFFLED - 8)
    assert harness.compare(*sides).verdict == "regression"
    assert harness.compare(*sides, margin=0.3).verdict == "pass"
    assert harness.compare(*sides, score_ranges={"A": (0, 1000)}).verdict == "pass"
    with pytest.raises(harness.UserError, match=r"For 10%, use 0\.1"):
        harness.compare(*sides, margin=10)


def test_slower_learning_with_the_same_end_is_a_regression():
    result = harness.compare(frame(STEADY, ramp=6), frame(SHUFFLED, ramp=12))
    assert result.verdict == "regression"
    assert result.sentence.startswith("Learning is slower")


def test_a_drop_too_small_for_any_one_environment_shows_across_them():
    before = {f"env{i}": np.roll([85, 100, 115], i) for i in range(10)}
    result = harness.compare(frame(before), frame({e: v[::-1] - 16 for e, v in before.items()}))
    assert result.verdict == "regression"
    assert {env.verdict for env in result.envs} == {"inconclusive"}
    assert "lower on 10 of 10" in result.sentence


def test_one_collapse_among_many_is_named_first():
    before = {f"env{i}": STEADY[:3] for i in range(12)}
    result = harness.compare(
        frame(before), frame(dict.fromkeys(before, SHUFFLED[:3]) | {"env7": STEADY[:3] / 2})
    )
    assert [(env.env_id, env.verdict) for env in result.envs if env.verdict != "pass"] == [
        ("env7", "regression")
    ]
    assert result.envs[0].env_id == "env7"


def test_the_seeds_that_an_inconclusive_verdict_asks_for_are_about_enough():
    rng = np.random.default_rng(0)
    (env,) = harness.compare(frame([90, 100, 110]), frame([110, 90, 100])).envs
    assert f"about {env.seeds_needed} seeds" in env.sentence
    assert env.detectable_drop > 10
    sides = (
        [frame(rng.normal(100, 10, env.seeds_needed), steps=6) for _ in range(2)] for _ in range(30)
    )
    assert (
        18 <= sum(harness.compare(*pair).verdict in ("pass", "improvement") for pair in sides) <= 29
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda f: f.assign(value=f.value.mask((f.seed == 2) & (f.step > 9000))),
            "Seed 2 (after) diverged to NaN at step 10,000",
        ),
        (lambda f: f.assign(value=f.value.mask(f.seed == 2, np.inf)), "diverged to infinity"),
        (lambda f: f.assign(value=f.value.mask(f.seed == 2)), "logged only NaN"),
        (lambda f: f[(f.seed != 2) | (f.step < 9000)], "stopped early, at step 8,000 of 20,000"),
        (lambda f: f[(f.seed < 2) | (f.step < 9000)], "Seeds 2, 3, 4, 5 (after) stopped early"),
        (lambda f: f.assign(env_id="B"), "no runs after the change"),
    ],
)
def test_nothing_passes_with_a_failed_run(damage, words):
    result = harness.compare(frame(STEADY), damage(frame(STEADY)))
    assert result.verdict == "broken"
    assert words in result.sentence


def test_a_failed_run_counts_before_the_change_and_on_a_new_environment():
    bad = frame([1, np.nan, 1])
    assert harness.compare(bad, frame(STEADY)).verdict == "broken"
    assert (
        harness.compare(frame(STEADY), pd.concat([frame(STEADY), bad.assign(env_id="new")])).verdict
        == "broken"
    )


def test_nan_before_the_first_episode_is_no_divergence():
    after = frame(SHUFFLED)
    after.loc[after.step < 3000, "value"] = np.nan
    assert harness.compare(frame(STEADY), after).verdict == "pass"


def test_unequal_budgets_are_compared_where_they_overlap():
    result = harness.compare(frame(STEADY, steps=40, ramp=40), frame(SHUFFLED, steps=20, ramp=40))
    assert result.verdict == "pass"
    assert "40,000 before, 20,000 after" in result.notes[0]


def test_one_score_for_each_run_is_enough():
    assert (
        harness.compare(frame(STEADY, steps=1), frame(STEADY / 2, steps=1)).verdict == "regression"
    )


def test_flat_and_near_zero_curves_get_a_warning():
    flat = harness.compare(frame([-200] * 3, ramp=1), frame([-200] * 3, ramp=1, first_seed=4))
    assert flat.verdict == "pass"
    assert "Neither side's curve improves" in flat.notes[0]
    zero = harness.compare(frame([-1, 0.1, 1]), frame([1, -1.2, 0]))
    assert zero.verdict == "inconclusive"
    assert "a percentage means nothing" in zero.notes[0]
    assert "%" not in str(zero.envs[0].change)


def test_the_order_of_rows_does_not_matter():
    before, after = frame({"A": WILD, "B": STEADY}), frame({"A": WILD - 9, "B": SHUFFLED})
    shuffled = harness.compare(before.sample(frac=1, random_state=0), after[::-1])
    assert [e.changes for e in shuffled.envs] == [
        e.changes for e in harness.compare(before, after).envs
    ]


def test_one_short_seed_cannot_hide_the_others_collapse():
    after = frame(SHUFFLED, steps=5, ramp=1)
    after.loc[after.step == 5000, "value"] = 10
    assert harness.compare(frame(STEADY, steps=5, ramp=1), after[:-1]).verdict == "broken"
    late = frame(SHUFFLED, ramp=12).query("seed > 1 or step > 15000")
    assert harness.compare(frame(STEADY), late).verdict == "inconclusive"
    assert harness.compare(frame(STEADY), frame(SHUFFLED, steps=3)).verdict == "inconclusive"


def test_one_equal_curve_does_not_outvote_many_collapses():
    assert harness.compare(frame([100]), frame([100, 1, 2, 3])).verdict == "inconclusive"


def test_a_script_that_ignores_its_seed_has_one_seed():
    rng = np.random.default_rng(0)
    sides = (
        frame([x] * 3, steps=40).eval(
            "value = value + @noise", local_dict={"noise": np.tile(rng.normal(size=40), 3)}
        )
        for x in (100, 80)
    )
    result = harness.compare(*sides)
    assert result.verdict == "inconclusive"
    assert "uses its seed" in result.notes[0]


def test_a_divergence_survives_being_saved_as_csv():
    after = frame(SHUFFLED)
    after.loc[(after.seed == 1) & (after.step > 19000), "value"] = np.nan
    after.to_csv("after.csv")
    assert harness.compare(frame(STEADY), "after.csv").verdict == "broken"


def test_a_pass_needs_the_area_too():
    after = pd.concat(frame([100 + n], ramp=n, first_seed=n) for n in (1, 2, 3))
    after.loc[(after.seed == 3) & (after.step < 15000), "value"] *= 0.5
    (env,) = harness.compare(frame(STEADY), after).envs
    assert env.changes[0].low > -env.changes[0].margin
    assert (env.verdict, env.measure) == ("inconclusive", 1)


@pytest.mark.parametrize(("spread", "verdict"), [(4.3, "pass"), (4.5, "inconclusive")])
def test_a_pass_is_the_95_percent_interval_clearing_the_margin(spread, verdict):
    # The interval is 2.776 * spread * sqrt(2/3) either way, which is 10 at a spread of 4.41.
    levels = np.array([100 - spread, 100, 100 + spread])
    assert harness.compare(frame(levels), frame(levels[::-1])).verdict == verdict


def test_a_drop_of_the_margin_itself_seldom_passes():
    rng = np.random.default_rng(0)
    sides = ([frame(rng.normal(m, 8, 5), steps=6) for m in (100, 90)] for _ in range(100))
    assert sum(harness.compare(*pair).verdict == "pass" for pair in sides) <= 5

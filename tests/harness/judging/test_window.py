"""Curves that hide a collapse."""

from pathlib import Path

import numpy as np
import pytest

import harness
from harness.base.findings import (
    AllSeedsEqual,
    FailedSeeds,
    HeadEndsSooner,
    LoggingGap,
    TooFewSteps,
    UnfinishedSeeds,
    WorseAfterScoredSteps,
)
from harness.base.metrics import Metric
from harness.base.runs import Curve, Run
from harness.judging.evidence import gather_evidence
from tests.harness.made_up import frame

STEPS = np.arange(10.0, 1001, 10)


def runs(first_seed, edit=lambda curve, seed: curve, steps=STEPS, **facts):
    def run(seed):
        noise = np.random.default_rng(seed).normal(0, 1, len(steps))
        curve = edit(Curve(steps, 100 * np.minimum(1, steps / 300) + noise), seed - first_seed)
        return Run("A", seed, {"r": curve}, facts={"command": {"command": "a"}} | facts)

    return [run(seed) for seed in range(first_seed, first_seed + 3)]


def problem(after, before=None, metric=None):
    found = gather_evidence(before or runs(1), after, ("r", "r"), metric or Metric(), False)
    return (found.failure or found.pass_blocker) and type(found.failure or found.pass_blocker)


def where(keep):
    return lambda c, seed: Curve(*np.array(c)[:, keep(c.steps, seed)])


def falls_after(step):
    return lambda c, seed: Curve(c.steps, np.where(c.steps > step, 20, c.values))


def one_ends_and_the_rest_fall(curve, seed):
    return where(lambda s, seed: (s <= 960) | (seed > 0))(falls_after(960)(curve, seed), seed)


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (runs(4), None),
        (runs(4, where(lambda s, _: s > 950)), TooFewSteps),
        (runs(4, where(lambda s, _: s > 300)), TooFewSteps),
        (runs(4, where(lambda s, _: s % 200 == 0)), None),
        (runs(4, where(lambda s, _: (s < 30) | (s > 900))), LoggingGap),
        (runs(4, where(lambda s, _: s <= 920)), HeadEndsSooner),
        (runs(4, where(lambda s, seed: (s <= 920) | (seed > 0))), HeadEndsSooner),
        (runs(4, one_ends_and_the_rest_fall), WorseAfterScoredSteps),
        (runs(4, falls_after(1000), steps=np.arange(10.0, 1501, 10)), WorseAfterScoredSteps),
        (runs(4, steps=np.arange(10.0, 1501, 10)), None),
        (
            runs(4, lambda c, _: Curve(c.steps, np.where(c.steps % 40 == 30, np.nan, c.values))),
            None,
        ),
        (
            runs(4, lambda c, _: Curve(c.steps, np.where(c.steps > 990, np.nan, c.values))),
            FailedSeeds,
        ),
        (runs(4, lambda c, _: Curve(c.steps, 1e300 * c.values)), FailedSeeds),
    ],
)
def test_what_the_scored_steps_leave_out(after, kind):
    assert problem(after) == kind


def test_a_loss_that_falls_beyond_the_window_is_no_problem():
    after = runs(4, falls_after(1000), steps=np.arange(10.0, 1501, 10))
    assert problem(after, metric=Metric(goal="min")) is None


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ({"flags": {"max_grad_norm": 1}}, {"flags": {"max_grad_norm": 1}}, FailedSeeds),
        ({"flags": {"max_grad_norm": 1}}, {"flags": {"max_grad_norm": 0.5}}, HeadEndsSooner),
        ({"flags": {"steps": 1024}}, {"flags": {"steps": 512}}, None),
        ({"flags": {"batch": 1024}}, {"flags": {"batch": 512}}, HeadEndsSooner),
        ({}, {"command": {"command": "a --max-grad-norm 5"}}, HeadEndsSooner),
        ({}, {"command": {"command": "a --total-frames=500"}}, None),
    ],
)
def test_a_budget_is_known_by_its_name_and_its_value(old, new, kind):
    assert problem(runs(4, steps=STEPS[:50], **new), runs(1, **old)) == kind


@pytest.mark.parametrize(("values", "kind"), [([1.3, 5.2, 9.9], AllSeedsEqual), ([0, 1, 1], None)])
def test_a_launched_script_that_ignores_its_seed_on_a_short_curve(values, kind):
    def side(scale):
        curve = Curve(STEPS[:3], scale * np.array(values, float))
        return [Run("A", seed, {"r": curve}, folder=Path()) for seed in (1, 2, 3)]

    assert problem(side(2), side(1)) == kind


@pytest.mark.parametrize(
    ("finished", "cancelled", "kind"),
    [(3, True, None), (3, False, UnfinishedSeeds), (2, True, UnfinishedSeeds)],
)
def test_a_cancelled_extra_seed_does_not_block_a_pass(finished, cancelled, kind):
    assert problem([*runs(4)[:finished], Run("A", 9, unfinished=True, cancelled=cancelled)]) == kind


def test_a_fall_at_the_very_end_of_a_longer_run_is_seen():
    assert (
        problem(runs(4, falls_after(1090), steps=np.arange(10.0, 1101, 10)))
        == WorseAfterScoredSteps
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([*range(0, 1751, 250), 1825], [*range(0, 1751, 250), 1845]),
        (range(0, 2001, 250), range(0, 2001, 50)),
        (range(1, 301), range(5, 301, 5)),
        ([0, 10, 100, 1000], [0, 10, 50, 100, 500, 950, 1000]),
    ],
)
def test_one_curve_gets_one_score_however_it_is_sampled(old, new):
    def side(steps):
        steps = np.array(steps, float)
        values = 3 + 8 * np.exp(-steps / 50) - steps / 1500
        return [Run("A", seed, {"r": Curve(steps, values + seed / 1000)}) for seed in (1, 2)]

    found = gather_evidence(side(old), side(new), ("r", "r"), Metric(goal="min"), False)
    np.testing.assert_allclose(found.after.scores, found.before.scores, rtol=1e-9)


def test_every_episode_counts_where_there_are_many():
    def side(seed):
        steps = np.random.default_rng(seed).integers(1, 20, 150).cumsum().astype(float)
        return [Run("A", seed, {"r": Curve(steps, np.arange(150.0) % 7)})]

    found = gather_evidence(side(1), side(2), ("r", "r"), Metric(), False)
    (start, end), (steps, values) = found.span, found.after.good[2]
    in_window = (steps > end - 0.1 * (end - start)) & (steps <= end)
    assert found.after.scores[0, 0] == pytest.approx(values[in_window].mean())


@pytest.mark.parametrize(
    ("key", "old", "new", "bad", "verdict"),
    [
        ("grad_norm", "", "step > 8000", "nan", "inconclusive"),
        ("grad_norm", "", "step > 0", "nan", "inconclusive"),
        ("actor/kl", "", "step > 18000 and seed == 2", "inf", "inconclusive"),
        ("loss", "step > 8000", "", "nan", "inconclusive"),
        ("loss", "step > 8000 and seed == 1", "step > 8000", None, "inconclusive"),
        ("grad_norm", "step > 8000", "step > 9000", "nan", "pass"),
        ("grad_norm", "", "step in (3000, 20000)", "inf", "pass"),
        ("train/explained_variance", "", "step > 8000", "nan", "pass"),
    ],
)
def test_a_training_metric_that_turns_nan_on_one_side_stops_a_pass(key, old, new, bad, verdict):
    def side(levels, rows):
        table = frame(levels).assign(**{key: "1.5"})
        table.loc[table.query(rows or "step < 0").index, key] = bad
        return table

    result = harness.compare(side([99, 100, 101], old), side([101, 100.5, 99], new))
    assert result.verdict == verdict
    assert (f"{key} is NaN" in result.sentence) == (verdict != "pass")

"""From what lockstep measured to whether two versions compute the same."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from harness.base.runs import Curve
from harness.judging.computation import (
    CEILING,
    LOGGED_LIMIT,
    Computation,
    Divergence,
    is_same_difference,
    logged_differences,
    merged,
    plan_for_own_rounding,
)
from harness.judging.result import CaseResult
from harness.judging.statistics import Statistics
from harness.judging.verdict import decide
from harness.probe.lockstep.comparator import LIMITS
from harness.probe.lockstep.protocol import Difference, Plan, TrailPoint


def control(gradients, noisy_tensors=()):
    trail = [TrailPoint(i, 0, {"gradient": size}) for i, size in enumerate(gradients)]
    return SimpleNamespace(trail=trail, noisy_tensors=noisy_tensors)


SPIKE = Difference(9, 0, "gradient", 3e-4)


def test_limits_rise_to_five_times_the_script_s_own_rounding():
    plan = plan_for_own_rounding(Plan(LIMITS), SPIKE, control([1e-4] * 20))
    assert plan.limits == {**LIMITS, "gradient": pytest.approx(5e-4)}
    assert plan_for_own_rounding(plan, SPIKE, control([1e-4] * 20)) is None  # or it would loop


@pytest.mark.parametrize(
    ("difference", "own_sizes"),
    [
        (SPIKE, [1e-5] * 20),
        (SPIKE, [1e-6] * 19 + [1e-2]),
        (replace(SPIKE, follows_exact_agreement=True), [1e-4] * 20),
        (replace(SPIKE, size=1.1 * CEILING), [CEILING] * 20),
        (replace(SPIKE, quantity="number of updates", size=None), [1e-4] * 20),
    ],
    ids=["too large", "one spike in the control", "exact until then", "ceiling", "no size"],
)
def test_limits_do_not_rise_for_what_rounding_cannot_explain(difference, own_sizes):
    assert plan_for_own_rounding(Plan(LIMITS), difference, control(own_sizes)) is None


def test_only_tensors_that_are_noisy_in_the_control_are_excused():
    summed = Difference(16, 0, "summed gradient", 1.0, tensors=[3])
    assert plan_for_own_rounding(Plan(LIMITS), summed, control([], [3])).noisy_tensors == [3]
    assert plan_for_own_rounding(Plan(LIMITS), summed, control([], [4])) is None


def first_logged_step(before, after, judged=("loss",)):
    base, head = ({"loss": Curve(np.arange(100.0), values)} for values in (before, after))
    differences = logged_differences(base, head, judged, LOGGED_LIMIT, is_whole=True)
    return differences[0].step if differences else None


def test_a_logged_value_is_judged_against_its_neighbours():
    falling = np.logspace(4, -4, 100)
    assert first_logged_step(falling, falling * np.where(np.arange(100) > 89, 2, 1)) == 90
    crossing = np.where(np.arange(100) == 50, 1e-9, 1.0)
    assert first_logged_step(crossing, crossing + 1e-7) is None


def test_one_nan_counts_even_in_a_metric_that_is_not_judged():
    steady, is_odd_one = np.ones(100), np.arange(100) == 7
    assert first_logged_step(steady, np.where(is_odd_one, 2, steady), judged=()) is None
    assert first_logged_step(steady, np.where(is_odd_one, np.nan, steady), judged=()) == 7


@pytest.mark.parametrize(
    ("tolerated", "change", "settles"),
    [
        ({}, -50, True),
        ({"spikes": 1}, -5, True),
        ({"spikes": 1}, -50, False),
        ({"flipped_actions": 1}, -50, False),
    ],
)
def test_what_was_tolerated_cannot_outweigh_a_drop_in_the_ordinary_runs(tolerated, change, settles):
    row = SimpleNamespace(sign=1, changes=[SimpleNamespace(estimate=change, margin=10)])
    statistics = Statistics(estimates_large_drop=CaseResult.estimates_large_drop.fget(row))
    computation = Computation("rounding", 100, slots=[("A", 1)], **tolerated)
    assert decide(statistics, computation).by_lockstep == settles


@pytest.mark.parametrize(("values", "keys"), [([2.0, 4.0], []), ([0.0, 0.0], ["success"])])
def test_a_metric_that_is_logged_less_often_is_compared_where_only_logs_are(values, keys):
    base = {"success": Curve(np.arange(1.0, 5), np.arange(1.0, 5))}
    head = {"success": Curve(np.array([2.0, 4.0]), np.array(values))}
    assert [d.key for d in logged_differences(base, head, (), 0, is_whole=True)] == keys


@pytest.mark.parametrize(
    ("update", "quantity", "size", "is_same"),
    [(2, "gradient", 0.101, True), (2, "gradient", 0.2, False), (2, "loss", 0.5, True),
     (3, "loss", 0.1, False), (2, "update", 0.1, False)],
)  # fmt: skip
def test_an_experiment_must_show_the_same_difference(update, quantity, size, is_same):
    original = Difference(2, 0, "gradient", 0.1)
    assert is_same_difference(original, Difference(update, 0, quantity, size)) == is_same


def test_a_changed_seed_does_not_take_the_reason_of_an_inconclusive_one():
    changed = Computation("changed", first_difference=Divergence("A", 2, 1, 0, "loss", 0.1))
    assert merged([Computation("unknown", reason="an action flipped"), changed]).reason is None

"""Scores that could hide a drop, and cases that are not independent."""

from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.base.metrics import Metric
from harness.base.suite import Suite
from harness.judging.inference import Correlation
from harness.judging.policy import no_looser_than, policy_for
from harness.judging.rounds import Rounds
from harness.judging.sides import judge
from harness.report.messages import message
from tests.harness.made_up import frame, side, spread


def judged(before, after):
    return judge(before, after, policy_for(before, after))


@pytest.mark.parametrize(
    ("key", "goal"),
    [
        *((key, "min") for key in ("val/loss", "reward_loss", "TestError", "eval/rmse", "cost")),
        *((key, "max") for key in ("eval/return", "losses/explained_variance", "terror", "x")),
    ],
)
def test_a_plain_loss_is_minimized_and_a_goal_that_is_given_is_obeyed(key, goal):
    assert Metric(key=key).with_inferred_goal().goal == goal
    assert Metric(key=key).with_(goal="max").with_inferred_goal().goal == "max"


def test_what_may_be_a_loss_is_asked_about():
    with pytest.raises(harness.UserError, match="higher or lower"):
        Metric(key="losses/entropy").with_inferred_goal()


@pytest.mark.parametrize(
    ("learned", "verdict"), [(0, "inconclusive"), (45, "inconclusive"), (99, "pass")]
)
def test_a_survival_bonus_does_not_hide_a_head_that_learns_little(learned, verdict):
    sides = (frame(spread(mean, 1, 5)) for mean in (100, learned))
    result = harness.compare(*(s.assign(value=s.value + 2400) for s in sides))
    assert (result.verdict, "what is learned" in result.sentence) == (verdict, verdict != "pass")


def test_a_loss_that_spreads_widely_is_compared_by_its_ratio():
    losses = np.exp(spread(0, 1, 5))
    sides = (side({"A": level * losses}, (Metric(key="loss", goal="min"),)) for level in (1, 12))
    result = judged(*sides)
    assert result.verdict == "regression"
    assert (
        result.change.estimate
        == pytest.approx(11)
        == result.rows[0].change.estimate / (result.rows[0].change.scale)
    )


def test_identical_cases_do_not_dilute_the_mean():
    before = {case: spread(100, 15, 12) for case in "ABCDEF"}
    after = before | {"A": spread(88, 15, 12, shift=1)}
    result = judged(side(before, gate="suite"), side(after, gate="suite"))
    assert (result.verdict, result.change.estimate) == ("inconclusive", pytest.approx(-0.12))


@pytest.mark.parametrize(("shared", "verdict"), [(True, "inconclusive"), (False, "pass")])
def test_nine_runs_of_three_seeds_are_three_seeds(shared, verdict):
    sides = (
        side({case: spread(100, 1, 3, shift) for case in "ABC"}, shared_seeds=shared)
        for shift in (0, 1)
    )
    assert Rounds(list("ABC"), 20, 3).judge(*sides).verdict == verdict


def test_the_design_effect_of_copies_is_their_number():
    pairs = [(np.array([1.0, 2, 6]), np.array([3.0, 5, 4]))] * 4
    assert Correlation.of(pairs, [range(6)] * 4) == Correlation(pytest.approx(4), 4, 0.75)
    assert Correlation.of(pairs, np.arange(24).reshape(4, 6)).design_effect == pytest.approx(1)


def test_the_stricter_gate_guard_and_watch_list_count():
    earlier = Suite(command="train", env_ids=["A", "B"], guard=0.3, watch=["B"])
    head = side({case: [1] for case in "ABC"}, gate="suite", guard=0.9, watch=("A", "B", "C"))
    judged_by = no_looser_than(earlier, head, head)
    assert judged_by.policy == replace(head.policy, gate="each", guard=0.3, watch=("B", "C"))
    assert "gate, guard, watch" in message(judged_by.findings[0])

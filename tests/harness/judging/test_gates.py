"""gate = "suite", its guard, and watched cases."""

from dataclasses import replace

import numpy as np
import pytest

from harness.base.findings import CancelledSeeds, NoSharedSteps, SuiteGateWouldHelp
from harness.base.metrics import Metric
from harness.base.runs import Curve, Run
from harness.judging.policy import policy_for
from harness.judging.sides import judge
from harness.report.content import describe
from tests.harness.made_up import side, spread

TIGHT, NOISY, WILD = 1, 12, 60


def compared(cases, seeds=5, edit=lambda side: side, **keys):
    """`cases` has the deviation, and the mean after the change (None: identical). Before is 100."""
    before = {name: spread(100, deviation, seeds) for name, (deviation, _) in cases.items()}
    after = {
        name: before[name] if mean is None else spread(mean, deviation, seeds, shift=1)
        for name, (deviation, mean) in cases.items()
    }
    sides = side(before, **keys), edit(side(after, **keys))
    return describe(judge(*sides, policy_for(*sides)))


def kinds(result):
    return [type(note) for note in result.result.findings]


def with_run(run):
    return lambda side: replace(side, runs=[*side.runs, run])


MIXED = {"A": (TIGHT, 100), "B": (TIGHT, 100), "C": (NOISY, 100)}


def test_a_suite_pass_says_what_is_ruled_out_and_what_is_not():
    result = compared(MIXED, gate="suite")
    assert (result.verdict, result.result.margin_open, result.result.statistics.seeds_needed) == (
        "pass",
        ["C"],
        None,
    )
    assert result.sentence == (
        "A drop of 10% or more is ruled out in the mean over all 3 environments, and one of 50% "
        "on each. A drop of 10% is not ruled out on C alone."
    )
    assert (result.envs[0].verdict, result.envs[0].holds_up_pass) == ("inconclusive", False)
    assert result.envs[0].sentence.startswith(
        "A drop of 10% cannot be ruled out, although the larger drop"
    )
    assert result.notes == []


def test_each_stays_the_default_and_says_that_the_other_gate_would_pass():
    result = compared(MIXED)
    assert (result.verdict, result.result.statistics.seeds_needed) == (
        "inconclusive",
        24,
    )  # Cohen's d of 0.83
    assert result.sentence == (
        "A drop of 10% can be neither confirmed nor ruled out on 1 of 3 environments: C. An "
        "answer would take about 24 seeds per version."
    )
    assert kinds(result) == [SuiteGateWouldHelp]
    assert "these runs would pass" in result.notes[0]


def test_the_mean_and_its_interval_by_hand():
    # The error is 12 * sqrt(2/5) / sqrt(2), and t is 2.12 at 16 degrees of freedom.
    result = compared({"A": (NOISY, 98), "B": (NOISY, 100)}, gate="suite")
    assert str(result.change) == "-1.0% (-12% to +10%)"
    assert (result.verdict, result.result.means[0].ruled_out) == ("inconclusive", False)
    assert result.sentence == (
        "A drop of 10% in the mean can be neither confirmed nor ruled out. An answer would take "
        "about 15 seeds per version."
    )
    assert compared({"A": (NOISY, 101), "B": (NOISY, 102)}, gate="suite").verdict == "pass"


@pytest.mark.parametrize(("guard", "verdict"), [(0.17, "inconclusive"), (0.18, "pass")])
def test_the_guard_holds_for_each_case(guard, verdict):
    result = compared(MIXED, gate="suite", guard=guard)  # C's interval is 17.5% either way
    assert result.verdict == verdict
    assert result.result.means[0].ruled_out
    if verdict == "inconclusive":
        assert result.sentence.startswith(
            "A drop of 17% can be neither confirmed nor ruled out on 1 of 3"
        )


def test_a_clear_drop_within_the_guard_is_still_a_regression():
    cases = {str(i): (TIGHT, 100) for i in range(9)} | {"A": (TIGHT, 80)}
    assert compared(cases, gate="suite").verdict == "regression"


def test_a_baseline_near_zero_is_in_no_mean_and_keeps_its_own_margin():
    def verdict(zero, other):
        before = {"zero": spread(0.01, 1, 5), "A": spread(100, NOISY, 5)}
        sides = side(before, gate="suite"), side({"zero": zero, "A": other}, gate="suite")
        return judge(*sides, policy_for(*sides)).verdict

    assert verdict(spread(50, 1, 5), spread(90, NOISY, 5)) == "inconclusive"
    assert verdict(spread(50, 1, 5), spread(110, NOISY, 5)) == "improvement"
    assert verdict(spread(0.02, 1, 5), spread(110, NOISY, 5)) == "inconclusive"


def test_each_metric_has_a_mean_of_its_own():
    metrics = Metric(key="r"), Metric(key="loss", goal="min", margin=0.02)
    result = compared(MIXED | {"A": (TIGHT, 100.3)}, gate="suite", metrics=metrics)
    assert [(mean.group, mean.goal, mean.ruled_out) for mean in result.result.means] == [
        ("", "max", True),
        ("loss", "min", False),
    ]
    assert result.result.means[1].changes[0].estimate == pytest.approx(0.001)
    assert result.sentence.startswith("A rise of 2% in the mean of loss can be neither confirmed")


@pytest.mark.parametrize("gate", ["each", "suite"])
class TestWatch:
    def test_it_cannot_hold_up_a_pass_and_is_listed(self, gate):
        cases = {"A": (TIGHT, 100), "B": (TIGHT, 100), "C": (WILD, 90)}
        unwatched = compared(cases, gate=gate)
        assert unwatched.verdict == "inconclusive"
        assert 'watch = ["C"]' in unwatched.notes[-1]
        result = compared(cases, gate=gate, watch=["C"])
        assert (result.verdict, result.result.margin_open) == ("pass", [])
        assert "both environments that are not watched" in result.sentence
        assert result.notes == [
            "These cases are only watched, so an inconclusive result on them does not prevent a "
            "pass: C."
        ]
        assert result.change.estimate == pytest.approx(0)

    def test_it_can_be_a_regression_or_broken(self, gate):
        assert compared(MIXED | {"C": (TIGHT, 70)}, gate=gate, watch=["C"]).verdict == "regression"
        crash = with_run(Run("C", 9, failure="crashed"))
        assert compared(MIXED, gate=gate, watch=["C"], edit=crash).verdict == "broken"

    def test_watching_everything_earns_nothing(self, gate):
        result = compared({"A": (TIGHT, 100)}, gate=gate, watch=["A"])
        assert result.verdict == "inconclusive"
        assert result.sentence.startswith("Every case is only watched")
        assert compared({"A": (TIGHT, None)}, gate=gate, watch=["A"]).verdict == "identical"

    def test_a_change_to_a_watched_case_alone_is_not_identical(self, gate):
        result = compared({"A": (TIGHT, None), "B": (WILD, 100)}, gate=gate, watch=["B"])
        assert (result.verdict, result.sentence) == (
            "pass",
            "A drop of 10% or more is ruled out on A.",
        )

    @pytest.mark.parametrize(("watch", "verdict"), [([], "inconclusive"), (["B"], "pass")])
    def test_only_a_gated_case_is_blocked(self, gate, watch, verdict):
        waiting = with_run(Run("B", 9, unfinished=True))
        cases = {"A": (TIGHT, 100), "B": (TIGHT, 100)}
        result = compared(cases, gate=gate, watch=watch, edit=waiting)
        assert result.verdict == verdict
        assert ("prevents a pass on 1 of 2 environments: B." in result.sentence) == (not watch)

    def test_a_case_that_may_have_fallen_is_not_recommended(self, gate):
        result = compared({"A": (TIGHT, 100), "B": (TIGHT, 100), "C": (WILD, 35)}, gate=gate)
        assert result.verdict == "inconclusive"
        assert kinds(result) == []


def test_a_cancelled_seed_is_noted():
    cancelled = with_run(Run("A", 9, unfinished=True, cancelled=True))
    result = compared({"A": (TIGHT, 100)}, edit=cancelled)
    assert (result.verdict, kinds(result)) == ("pass", [CancelledSeeds])


def test_no_drop_is_larger_than_all_of_a_positive_score():
    assert (
        "too few seeds to detect a drop of any size"
        in compared({"A": (WILD, 100)}, seeds=3).sentence
    )
    assert "could only detect a drop of 36%" in compared({"A": (NOISY, 100)}, seeds=3).sentence
    sides = side({"A": spread(-100, WILD, 3)}), side({"A": spread(-101, WILD, 3)})
    assert "detect a drop of 1" in describe(judge(*sides, policy_for(*sides))).sentence


@pytest.mark.parametrize("cases", ["A", "AB"])
def test_equal_scores_with_another_loss_are_not_called_the_same_curves(cases):
    def logging(loss):
        series = {"loss": Curve(np.arange(2.0), np.array([1, loss]))}
        plain = side({case: [100, 90] for case in cases})
        return replace(plain, runs=[replace(run, all_curves=series) for run in plain.runs])

    sides = logging(0.5), logging(0.4)
    result = describe(judge(*sides, policy_for(*sides)))
    assert result.verdict == "identical"
    assert "gave equal scores, but loss differs, so training did change." in result.sentence
    assert "same curves" not in result.sentence + result.envs[0].sentence


@pytest.mark.parametrize(
    ("mean", "verdict"),
    [(None, "inconclusive"), (100, "inconclusive"), (130, "inconclusive"), (70, "regression")],
)
def test_a_reason_outside_the_runs_blocks_only_exit_0(mean, verdict):
    result = compared(
        {"A": (TIGHT, mean)}, edit=lambda side: replace(side, findings=[NoSharedSteps()])
    )
    assert result.verdict == verdict
    assert ("no steps in common" in result.sentence) == (verdict == "inconclusive")

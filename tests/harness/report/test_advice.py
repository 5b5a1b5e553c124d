"""Each piece of advice in a comparison's report works when followed, and is then not repeated."""

import json
import re
from dataclasses import replace

import pytest

import harness
from harness.base.findings import BaselineNearZero, PythonNotObserved, SuiteGateWouldHelp
from harness.base.metrics import Metric
from harness.judging.policy import policy_for
from harness.judging.sides import judge
from harness.report.messages import message
from tests.harness.made_up import frame, side, spread

pytestmark = pytest.mark.slow


def compare(base, head, bonus=0, **options):
    """Return the verdict and all of the report's sentences. `bonus` is added to every value."""
    sides = (runs.assign(value=runs.value + bonus) for runs in (frame(base), frame(head)))
    report = harness.compare(*sides, **options)
    sentences = [report.sentence, *(env.sentence for env in report.envs), *report.notes]
    return report.verdict, " ".join(sentences)


def judged(base, head):
    return judge(base, head, policy_for(base, head))


class TestLosingWhatWasLearned:
    SIDES = spread(100, 1, 5), spread(20, 1, 5)

    def test_a_score_range_makes_it_a_regression(self):
        assert "--score-range A LOW HIGH" in compare(*self.SIDES, bonus=2400)[1]
        verdict, text = compare(*self.SIDES, bonus=2400, score_ranges={"A": (2400, 2500)})
        assert (verdict, "--score-range" in text) == ("regression", False)

    def test_after_a_range_that_is_too_wide_a_lower_margin_does(self):
        options = dict(bonus=2400, score_ranges={"A": (0, 3000)})
        verdict, text = compare(*self.SIDES, **options)
        assert (verdict, "--score-range" in text, "--margin" in text) == (
            "inconclusive",
            False,
            True,
        )
        assert compare(*self.SIDES, **options, margin=0.02)[0] == "regression"

    def test_a_large_drop_that_could_be_luck_asks_only_for_seeds(self):
        def with_seeds(repeats):
            def scores(*levels):
                return [level + i / 10 for i, level in enumerate(levels * repeats)]

            steady = {name: scores(100, 101, 102) for name in "ACDE"}
            head = {name: scores(101, 100.5, 102) for name in steady}
            head |= {"A": scores(30, 31, 32), "B": scores(100, 101, 30)}
            return compare(steady | {"B": scores(30, 31, 100)}, head)

        verdict, text = with_seeds(1)
        assert (verdict, "--score-range" in text) == ("inconclusive", False)
        assert "More seeds would show" in text
        assert with_seeds(2)[0] == "regression"


class TestNearZero:
    def test_each_range_that_is_given_is_not_asked_for_again(self):
        base, head = ({name: spread(mean, 1, 5) for name in "AB"} for mean in (0.01, 0.02))
        ranges = {}
        for name in "AB":
            text = compare(base, head, score_ranges=ranges)[1]
            assert re.findall(r"--score-range (\w+)", text) == [name]
            ranges[name] = (-50, 50)
        verdict, text = compare(base, head, score_ranges=ranges)
        assert (verdict, "--score-range" in text) == ("pass", False)

    def test_no_range_is_asked_for_a_metric_that_cannot_take_one(self):
        metrics = Metric(key="r", score_range=(-50, 50)), Metric(key="bonus")
        result = judged(*(side({"A": spread(mean, 1, 5)}, metrics) for mean in (0.01, 0.02)))
        (text,) = (message(note) for note in result.findings if isinstance(note, BaselineNearZero))
        assert "A (bonus)" in text
        assert "--score-range" not in text


@pytest.mark.parametrize(("head_mean", "verdict"), [(99, "pass"), (85, "regression")])
def test_the_number_of_seeds_that_would_tell(head_mean, verdict):
    first, text = compare(spread(100, 12, 3), spread(head_mean, 12, 3))
    seeds = int(re.search(r"about (\d+) seeds per version", text)[1])
    second, _ = compare(spread(100, 12, seeds), spread(head_mean, 12, seeds))
    assert (first, second) == ("inconclusive", verdict)


def unchanged(deviations):
    return [
        {name: spread(100, deviation, 5, shift) for name, deviation in deviations.items()}
        for shift in (0, 1)
    ]


def test_the_suite_gate():
    sides = unchanged({"A": 1, "B": 1, "C": 12})
    assert "(--gate suite), these runs would pass" in compare(*sides)[1]
    verdict, text = compare(*sides, gate="suite")
    assert (verdict, "--gate" in text) == ("pass", False)


def test_the_suite_gate_is_not_offered_where_something_else_blocks_a_pass():
    base, head = map(side, unchanged({"A": 1, "B": 1, "C": 12}))
    result = judged(base, replace(head, findings=[PythonNotObserved()]))
    assert not any(isinstance(note, SuiteGateWouldHelp) for note in result.findings)


@pytest.mark.parametrize("watched", [[], ["D"]])
def test_the_watch_list_keeps_the_cases_that_are_already_watched(watched):
    sides = unchanged({"A": 1, "B": 1, "C": 60, "D": 60})
    text = compare(*sides, watch=watched)[1]
    verdict, text = compare(*sides, watch=json.loads(re.search(r"watch = (\[.*?\])", text)[1]))
    assert (verdict, "--watch" in text) == ("pass", False)


def test_the_goal_of_curves_that_fall():
    sides = spread(-90, 1, 5), spread(-60, 1, 5)
    assert "add --goal min" in compare(*sides, bonus=100)[1]
    verdict, text = compare(*sides, bonus=100, goal="min")
    assert (verdict, "--goal" in text) == ("regression", False)

"""Which runs count, what they scored, and what is noted about them."""

from dataclasses import replace

import numpy as np
import pytest

from harness.base.errors import UserError
from harness.base.findings import (
    BaselineNearZero,
    CasesOnlyInHead,
    CopiesHideADrop,
    CurvesFall,
    DifferentBudgets,
    FlatCurves,
    LearnedNothing,
)
from harness.base.metrics import Metric
from harness.base.runs import Curve, Run, Side
from harness.judging import scores
from harness.judging.evidence import gather_evidence, sort_runs
from harness.judging.policy import policy_for
from harness.judging.sides import judge
from harness.report.content import describe
from tests.harness.made_up import RETURN, side, spread

STEPS = np.arange(1.0, 101)


def run(seed, values, steps=STEPS, loss=None, key="loss", **fields):
    series = {} if loss is None else {key: Curve(STEPS[: len(loss)], np.array(loss, float))}
    curve = Curve(steps, np.broadcast_to(values, steps.shape).astype(float))
    return Run("A", seed, {"r": curve}, all_curves=series, **fields)


def line(start, end):
    return np.interp(STEPS, [5, 85], [start, end])


def gathered(before, after, metric=RETURN, in_rounds=False):
    return gather_evidence(before, after, ("r", "r"), metric, in_rounds)


def judged(before, after):
    return judge(before, after, policy_for(before, after))


def kinds(before, after, metric=RETURN):
    sides = (Side("", runs, {"A": (metric,)}) for runs in (before, after))
    return [type(note) for note in judged(*sides).findings]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([1, 2, 1e100], None),
        ([1, -2e100, np.inf], "diverged to -2e+100 at step 2"),
        ([1, 2, -np.inf], "diverged to infinity at step 3"),
        ([np.nan, 2, 3], None),
        ([1, 2, np.nan], "diverged to NaN at step 3"),
        ([np.nan, 2, np.nan, np.nan], "diverged to NaN at step 3"),
        ([np.nan], "logged only NaN"),
        ([], "logged nothing"),
    ],
)
def test_divergence(values, reason):
    found = sort_runs([run(1, values, STEPS[: len(values)])], "r")
    assert (found.failed.get(1), len(found.good)) == (reason, reason is None)


@pytest.mark.parametrize(
    ("ends", "others", "stopped"),
    [
        ([100, 100, 90], [100], []),
        ([100, 100, 89], [100], [2]),
        ([50, 50, 100], [50], []),  # one overlong run does not condemn the others
        ([50, 50, 100], [100], [0, 1]),
    ],
)
def test_stopping_early(ends, others, stopped):
    before, after = ([run(i, i, STEPS[:end]) for i, end in enumerate(e)] for e in (others, ends))
    assert list(gathered(before, after).after.failed) == stopped


def test_an_unfinished_last_episode_is_allowed_for():
    assert scores.reach(Curve(np.array([10.0, 40, 60]), np.zeros(3))) == 90
    assert scores.reach(Curve(np.array([20.0, 40, 60]), np.zeros(3))) == 60
    assert scores.reach(Curve(np.array([60.0]), np.zeros(1))) == 60


@pytest.mark.parametrize(
    ("first", "second", "span"),
    [
        ([1, 9], [3, 12], (3, 9)),
        ([100], [80], (80, 80)),
        ([100], [79], None),
        ([1, 2], [2, 9], None),
    ],
)
def test_shared_steps(first, second, span):
    assert scores.shared_steps([Curve(np.array(s), np.array(s)) for s in (first, second)]) == span


def test_bins_between_sparse_values_are_interpolated():
    curve = Curve(np.array([50.0, 250]), np.array([50.0, 250]))
    assert scores.binned(curve, 50, 250)[[0, 1, 98, 99]] == pytest.approx([50, 53, 247, 250])
    assert scores.final_score(curve, 50, 200) == 200
    assert scores.final_window(50, 250) == 230
    assert scores.start_and_end(np.arange(100.0)[None]).tolist() == [[1], [94.5]]
    assert scores.binned(curve, 250, 250).tolist() == [scores.final_score(curve, 250, 250)] * 100


@pytest.mark.parametrize(
    ("start", "end", "metric", "noted"),
    [
        (97, 100, RETURN, []),
        (98.5, 100, RETURN, [LearnedNothing]),
        (100, 81, RETURN, [LearnedNothing]),
        (100, 79, RETURN, [CurvesFall]),
        (100, 79, RETURN.with_(goal="max"), [LearnedNothing]),
        (100, 79, RETURN.with_(goal="min"), []),
        (100, 100, RETURN.with_(timing=True), []),
        (-100, 1.9, RETURN, [BaselineNearZero]),
        (-100, 2.2, RETURN, []),
        (-100, 1.9, RETURN.with_(score_range=(-100, 10)), []),
    ],
)
def test_what_is_noted_of_a_curve(start, end, metric, noted):
    assert kinds([run(1, line(start, end))], [run(2, line(start, end))], metric) == noted


@pytest.mark.parametrize(
    ("finals", "near"),
    [([-0.5, 9], True), ([0.5, 9], False), ([-1, *[9] * 9], False), ([0.5, -9], True)],
)
def test_seeds_on_both_sides_of_zero(finals, near):
    runs = [run(seed, final) for seed, final in enumerate(finals)]
    assert gathered(runs, runs).near_zero == near


@pytest.mark.parametrize(("end", "noted"), [(90, []), (89, [DifferentBudgets])])
def test_another_budget_is_noted(end, noted):
    assert kinds([run(1, STEPS)], [run(2, STEPS[:end], STEPS[:end])]) == noted


@pytest.mark.parametrize(
    ("old", "new", "key", "in_rounds", "identical"),
    [
        (None, None, "loss", False, True),
        (None, None, "loss", True, False),
        ([1, 2], [1, 2], "loss", True, True),
        ([1, 1], [1, 1], "loss", True, False),
        ([1, 2], [1, 2], "learning_rate", True, False),
        ([1, 2], [1, 3], "loss", False, False),
        ([1, 2], [1, 3], "charts/SPS", False, True),
    ],
)
def test_flat_curves_are_identical_only_if_other_metrics_say_so(
    old, new, key, in_rounds, identical
):
    found = gathered(
        [run(1, 5, loss=old, key=key)], [run(1, 5, loss=new, key=key)], RETURN, in_rounds
    )
    assert found.equal_curves == identical
    assert (found.pass_blocker and type(found.pass_blocker)) == (None if identical else FlatCurves)


@pytest.mark.parametrize(
    ("shared", "rest", "in_rounds", "identical"),
    [
        (2, 50, False, False),
        (2, 104, False, True),
        (2, 112, False, False),
        (3, 50, False, True),
        (1, 50, True, True),
    ],
)
def test_a_few_equal_seeds_among_many(shared, rest, in_rounds, identical):
    runs = [run(i, line(0, 100 + i / 10 if i < shared else rest + i / 10)) for i in range(6)]
    assert gathered(runs, runs[:shared], in_rounds=in_rounds).equal_curves == identical


@pytest.mark.parametrize(
    ("first", "second", "losses", "copies"),
    [
        ([1, 3, 2, 4], [1, 3, 2, 4], [[1], [1]], [2]),
        ([1, 3, 2, 4], [1, 3, 2, 4], [[1], [2]], []),
        ([1, 3, 2, 4], [0, 3, 2, 4], [[1], [1]], []),
        ([1, 3, 3, 2], [1, 3, 3, 2], [[1], [1]], []),  # too smooth to be noise
    ],
)
def test_seeds_that_repeat_a_noisy_curve_count_once(first, second, losses, copies):
    runs = [run(1, first, STEPS[:4], losses[0]), run(2, second, STEPS[:4], losses[1])]
    assert sort_runs(runs, "r").copies == copies


def test_seeds_that_collapse_to_one_flat_curve_all_count(tmp_path):
    curves = {1: [1, 3, 2, 4], 2: [-0.5] * 4, 3: [2, 3, 1, 4], 4: [-0.5] * 4}
    runs = [run(seed, values, STEPS[:4], folder=tmp_path) for seed, values in curves.items()]
    assert list(sort_runs(runs, "r").good) == [1, 2, 3, 4]
    assert list(sort_runs(runs[1::2], "r").good) == [2]


@pytest.mark.parametrize(("level", "blocks"), [(0, True), (100, False)])
def test_repeated_noisy_curves_block_a_pass_only_if_they_hide_a_drop(level, blocks):
    wiggle = np.resize([0.0, 1.0], len(STEPS))
    healthy = [run(seed, 100 + seed / 10 + wiggle) for seed in range(20)]
    repeated = [run(seed, level + wiggle / 2) for seed in range(10, 20)]
    distinct = [run(seed, 99 + seed / 10 + wiggle) for seed in range(10)]
    assert (gathered(healthy, distinct + repeated).pass_blocker == CopiesHideADrop()) == blocks


def test_only_fairly_timed_runs_count_for_a_timing():
    runs = [run(seed, seed, fair_timing=seed > 1) for seed in range(4)]
    assert list(gathered(runs, runs, RETURN.with_(timing=True)).before.good) == [2, 3]
    assert list(gathered(runs[:2], runs, RETURN.with_(timing=True)).before.good) == [0]
    assert len(gathered(runs, runs).before.good) == 4


def test_what_only_the_after_side_has_is_noted_and_not_judged():
    levels = spread(100, 1, 3)
    result = judged(side({"A": levels}), side({"A": levels, "B": levels}))
    assert ([env.name for env in result.rows], result.verdict) == (["A"], "identical")
    assert result.findings == [CasesOnlyInHead(["B"])]
    both = side({"A": levels}, metrics=(RETURN, Metric(key="new")))
    result = judged(replace(side({"A": levels}), metrics=both.metrics), both)
    assert [env.name for env in result.rows] == ["A (r)"]


def test_the_worst_case_comes_first_whatever_the_goal():
    for goal, sign in (("max", 1), ("min", -1)):
        metrics = (RETURN.with_(goal=goal),)
        sizes = {"A": 1000, "B": 10, "C": 100}
        before = {case: spread(size, size / 100, 5) for case, size in sizes.items()}
        after = {
            c: before[c] * (1 - sign * drop) for c, drop in zip("ABC", (0.2, 0.4, 0.3), strict=True)
        }
        result = judged(side(before, metrics), side(after, metrics))
        assert [env.name for env in result.rows] == ["B", "C", "A"]
        assert result.rows[0].sign == sign
        assert result.change.estimate == pytest.approx(-sign * 0.3)
        assert result.rows[0].changes[0].margin == pytest.approx(1)


def test_runs_that_both_sides_share_count_once():
    before = side({"A": [1, 2, 3]})
    after = replace(before, runs=[before.runs[0], replace(before.runs[1], is_new=True)])
    assert describe(judged(before, after)).runs == {"new": 1, "reused": 3}


def test_too_many_cases_are_refused():
    many = side({str(case): [1] for case in range(201)})
    with pytest.raises(UserError, match="201 environments"):
        judged(many, many)


def test_one_score_says_nothing_of_learning():
    assert kinds([run(1, 100, STEPS[-1:])], [run(2, 101, STEPS[-1:])]) == []

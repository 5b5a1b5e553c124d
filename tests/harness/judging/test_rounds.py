"""Which seeds `check` asks for, and when it stops."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness.base.errors import UserError
from harness.judging.rounds import Rounds, looks
from harness.report.content import describe
from tests.harness.made_up import side, spread


def scores(mean, deviation, phase=0.0):
    """Any first few have about this mean and deviation."""
    return mean + 1.4 * deviation * np.sin(2.1 * np.arange(100) + phase)


def played(base, head, stored=0, max_seeds=20, min_seeds=1, edit=lambda side: side, **keys):
    """The last result, and the head's seeds for each case in each round."""

    rounds, counts = Rounds(list(base), max_seeds, min_seeds), []
    while not rounds.is_over:
        counts.append(list(rounds.seeds.values()))
        before = {case: base[case][: max(stored, count)] for case, count in rounds.seeds.items()}
        after = {case: head[case][:count] for case, count in rounds.seeds.items()}
        result = rounds.judge(side(before, **keys), edit(side(after, **keys)))
    return describe(result), counts


def harmless(*deviations):
    cases = dict(zip("ABCDEFGHIJ", deviations, strict=False))
    return tuple({c: scores(100, d, phase) for c, d in cases.items()} for phase in (0, 0.5))


def test_identical_is_one_run_however_large_the_baseline():
    base, _ = harmless(30, 30)
    result, counts = played(base, base, stored=40)
    assert (result.verdict, counts, result.notes) == ("identical", [[1, 1]], [])
    assert result.envs[0].before.scores.tolist() == result.envs[0].after.scores.tolist()


@pytest.mark.parametrize(
    ("cases", "max_seeds", "last"),
    [(1, 20, [8]), (2, 20, [4, 4]), (3, 20, [3, 3, 3]), (1, 4, [4]), (2, 3, [3, 3]), (1, 2, [2])],
)
def test_a_pass_takes_eight_runs_where_max_seeds_allows(cases, max_seeds, last):
    result, counts = played(*harmless(*[0.1] * cases), max_seeds=max_seeds)
    assert (result.verdict, counts[-1]) == ("pass", last)


def test_a_pass_says_what_collapse_it_could_have_missed():
    assert played(*harmless(1))[0].notes[0].startswith("A collapse of up to 31% of seeds cannot")
    assert (
        played(*harmless(1, 1, 1))[0]
        .notes[0]
        .startswith(
            "A collapse of up to 28% of seeds, or of 63% on a single case, cannot be ruled out"
        )
    )


def test_stopping_early_is_no_pass():
    base, head = harmless(1)
    result = describe(
        Rounds(["A"], 20).judge(side({"A": base["A"][:3]}), side({"A": head["A"][:3]}))
    )
    assert result.verdict == "inconclusive"
    assert result.sentence.startswith(
        "No drop was seen in 3 seeds of the head, but a pass needs 8,"
    )


def test_a_collapse_after_three_tight_seeds_is_seen():
    base, head = harmless(1)
    head["A"][5::3] = 1
    assert not played(base, head, stored=40)[0].passed


def test_identical_and_watched_runs_are_not_among_the_eight():
    base, head = harmless(1, 1, 1)
    _, counts = played(base, head | {"B": base["B"]}, watch=["C"])
    assert counts == [[1, 1, 1], [3, 1, 3], [5, 1, 3], [8, 1, 3]]


def test_a_watched_case_that_alone_changed_can_raise_its_alarm():
    base, head = harmless(1, 20)
    result, _ = played(base, {"A": base["A"], "B": head["B"] * 0.7}, stored=40, watch=["B"])
    assert result.verdict == "regression"


def test_a_case_that_looks_worse_gets_a_closer_look_before_a_pass():
    base, head = harmless(*[1] * 9, 12)
    result, counts = played(base, head | {"J": head["J"] - 20}, stored=40, gate="suite")
    assert (result.verdict, counts[-1]) == ("regression", [3] * 9 + [8])


def test_seeds_go_where_the_variance_of_the_mean_comes_from():
    result, counts = played(*harmless(1, 16, 26), stored=40, gate="suite")
    assert (result.verdict, counts[1:]) == ("pass", [[3, 3, 3], [3, 4, 5]])


def test_with_gate_each_only_the_open_cases_go_on():
    result, counts = played(*harmless(1, 1, 30), stored=40, max_seeds=10)
    assert result.verdict == "inconclusive"
    assert counts == [[1, 1, 1], [3, 3, 3], [3, 3, 5], [3, 3, 8], [3, 3, 10]]


def test_a_stored_baseline_saves_runs_and_is_recommended():
    without, counts = played(*harmless(11), max_seeds=12)
    assert (without.verdict, counts[-1]) == ("inconclusive", [12])
    assert "the base has 12 seeds. `curvediff baseline SUITE --num-seeds 24`" in without.notes[0]
    assert played(*harmless(11), stored=40, max_seeds=12)[0].verdict == "pass"


def test_three_tight_seeds_prove_no_more_than_the_baseline_allows():
    result, _ = played({"A": scores(100, 12)}, {"A": scores(100, 0.1, 1)}, stored=40, max_seeds=3)
    assert result.verdict == "inconclusive"
    assert "seeds after the change." in result.sentence


def test_a_script_that_ignores_its_seed_gets_no_more():
    def launched(side):
        return replace(side, runs=[replace(run, folder=Path()) for run in side.runs])

    result, counts = played({"A": scores(100, 20)}, {"A": np.full(20, 70.0)}, edit=launched)
    assert (result.verdict, counts) == ("inconclusive", [[1], [3]])


@pytest.mark.parametrize(
    ("factor", "verdict", "last"), [(1, "inconclusive", 3), (0.6, "regression", 8)]
)
def test_a_blocked_case_gets_seeds_only_to_show_a_drop(factor, verdict, last):
    def waiting(side):
        return replace(side, runs=[*side.runs, replace(side.runs[0], seed=99, unfinished=True)])

    base, head = harmless(30)
    result, counts = played(base, {"A": factor * head["A"]}, edit=waiting)
    assert (result.verdict, counts[-1]) == (verdict, [last])


def test_min_seeds_is_the_first_look():
    assert played(*harmless(1, 1), min_seeds=6)[1] == [[6, 6]]
    assert (looks(20), looks(20, 6), looks(9, 2), looks(1)) == (
        [3, 5, 8, 12, 20],
        [6, 8, 12, 20],
        [2, 3, 5, 8, 9],
        [],
    )
    for limits in ((0, 1), (1001, 1), (5, 6), (5, 0)):
        with pytest.raises(UserError, match="must be from 1 to"):
            looks(*limits)


@pytest.mark.parametrize(
    ("max_seeds", "false_alarms", "tail"),
    [(3, 0.05, 0.025), (5, 0.025, 0.0125), (20, 0.01, 0.0125)],
)
def test_the_looks_share_the_false_alarms(max_seeds, false_alarms, tail):
    policy = played(*harmless(1), max_seeds=max_seeds)[0].result.policy
    assert (policy.false_alarms, policy.tail) == (false_alarms, tail)


def test_a_watched_case_that_is_identical_so_far_does_not_hold_up_the_others():
    def waiting(side):
        return replace(side, runs=[*side.runs, replace(side.runs[0], seed=99, unfinished=True)])

    base, _ = harmless(1, 1)
    assert played(base, base, edit=waiting, watch=["A"])[0].verdict == "pass"


@pytest.mark.parametrize(("mean", "seeds"), [(95.5, 3), (94.8, 5)])
def test_a_closer_look_is_only_for_half_the_margin_or_more(mean, seeds):
    base, head = harmless(1, 1)
    base["C"], head["C"] = spread(100, 4.6, 40), scores(mean, 0.1)  # 6.4% either way
    assert played(base, head, stored=40, max_seeds=5, gate="suite")[1][-1] == [3, 3, seeds]

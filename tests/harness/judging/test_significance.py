"""Which drops raise an alarm, on scores small enough to check by hand."""

import numpy as np
import pytest
from scipy import stats

from harness.base.suite import Policy
from harness.judging.scores import AREA, FINAL, Scores
from harness.judging.significance import find_changes
from tests.harness.made_up import spread


def case(before, after, area=None, **keys):
    """The area is as the final score, unless `area` gives both sides of it."""
    sides = zip((before, after), area or (before, after), strict=True)
    return Scores(*(np.column_stack(side).astype(float) for side in sides), **keys)


def found(*cases):
    return find_changes({str(i): evidence for i, evidence in enumerate(cases)}, Policy(0.1))


def steady(count, seeds=5, **keys):
    return [case(spread(100, 1, seeds), spread(100.1, 1, seeds), **keys)] * count


def with_p(p, seeds=5):
    """Two sides whose drop has this one-sided p-value."""
    drop = stats.t.isf(p, 2 * seeds - 2) * 10 * np.sqrt(2 / seeds)
    return spread(100, 10, seeds), spread(100 - drop, 10, seeds)


UNMOVED = spread(100, 1, 5), spread(100, 1, 5)


@pytest.mark.parametrize(("others", "level"), [(0, 0.035), (3, 0.005)])
@pytest.mark.parametrize(("factor", "falls"), [(0.98, True), (1.02, False)])
def test_each_case_gets_its_share_of_the_false_alarms(others, level, factor, falls):
    rest = [case(*UNMOVED, group=str(i)) for i in range(others)]  # and no pooled test
    final, area = with_p(0.75 * level * factor), with_p(0.25 * level * factor)
    assert found(case(*final, area=UNMOVED), *rest).fallen == ({"0": FINAL} if falls else {})
    assert found(case(*UNMOVED, area=area), *rest).fallen == ({"0": AREA} if falls else {})
    assert found(case(*final[::-1], area=UNMOVED), *rest).risen == ({"0": FINAL} if falls else {})
    assert found(case(*UNMOVED, area=area[::-1]), *rest).risen == ({"0": AREA} if falls else {})


def test_the_final_score_is_named_wherever_it_is_enough():
    assert found(case(*with_p(0.01), area=with_p(1e-5))).fallen == {"0": FINAL}


@pytest.mark.parametrize(("p", "named"), [(0.008, True), (0.02, False)])
def test_an_alarm_lets_further_cases_be_named(p, named):
    doubtful = case(*with_p(p), area=UNMOVED, group="other")
    assert not found(doubtful, *steady(3)).fallen
    assert ("0" in found(doubtful, case(*with_p(1e-6)), *steady(2)).fallen) == named


@pytest.mark.parametrize("factor", [0.4, 0.2, 0.05, 0])
def test_a_collapse_to_the_floor_is_caught_where_a_smaller_drop_is(factor):
    base = spread(100, 9, 3)
    assert found(case(base, factor * base), *steady(15, 3)).fallen == {"0": FINAL}


class TestLuck:
    SPLIT = case([100, 101, 102], [30, 31, 32])

    def test_a_clean_split_among_steady_cases_is_a_regression(self):
        assert found(self.SPLIT, *steady(5, 3)).fallen == {"0": FINAL}

    def test_so_it_is_among_cases_that_are_only_noisy(self):
        assert found(self.SPLIT, *[case([40, 100, 160], [70, 130, 95])] * 5).fallen == {"0": FINAL}

    @pytest.mark.parametrize(
        ("low", "group", "is_luck"), [(40, "", True), (55, "", False), (30, "loss", False)]
    )
    def test_another_case_with_such_peaks_makes_it_doubtful(self, low, group, is_luck):
        peaks = case([100, low, low + 1], [101, 102, low + 2], group=group)
        changes = found(self.SPLIT, peaks, *steady(4, 3))
        assert (changes.could_be_luck, bool(changes.fallen)) == (
            {"0"} if is_luck else set(),
            not is_luck,
        )

    @pytest.mark.parametrize(("strays", "is_luck"), [(1, False), (2, True)])
    def test_one_stray_seed_counts_for_half(self, strays, is_luck):
        stray = case([100, 30, 101], [100, 102, 99])
        assert bool(found(self.SPLIT, *[stray] * strays, *steady(4, 3)).could_be_luck) == is_luck

    @pytest.mark.parametrize("head", [[30, 31, 32], [30, 31, 101], [170, 171, 172]])
    def test_a_change_on_another_case_is_no_evidence_of_luck(self, head):
        assert "0" in found(self.SPLIT, case([100, 101, 102], head), *steady(10, 3)).fallen

    def test_peaks_explain_one_split_but_not_two(self):
        peaks = [case([100, 30, 31], [101, 102, 32])] * 3
        assert not found(self.SPLIT, *peaks, *steady(8, 3)).fallen
        assert found(self.SPLIT, self.SPLIT, *peaks, *steady(7, 3)).fallen.keys() == {"0", "1"}

    def test_five_seeds_a_side_seldom_split_by_luck(self):
        split = case(spread(100, 1, 5), spread(30, 1, 5))
        peaks = case([100, 30, 101, 31, 102], [32, 103, 33, 104, 34])
        assert found(split, peaks, peaks).fallen == {"0": FINAL}


class TestPooled:
    def slipped(self, share, count=8, **keys):
        return [case(spread(100, 9, 5), spread(100 * (1 - share), 9, 5), **keys)] * count

    def test_the_drop_must_reach_half_the_margin(self):
        assert found(*self.slipped(0.051)).pooled_drop == ("", FINAL)
        assert found(*self.slipped(0.049)).pooled_drop is None
        assert found(*self.slipped(0.051, margin=0.11)).pooled_drop is None

    def test_it_names_the_group_and_the_measure(self):
        slower = case(*UNMOVED, area=(spread(100, 9, 5), spread(92, 9, 5)), group="loss")
        assert found(*[slower] * 6, *steady(2)).pooled_drop == ("loss", AREA)

    def test_a_gain(self):
        assert found(*self.slipped(-0.06)).pooled_gain
        assert not found(*self.slipped(0.06)).pooled_gain

    def test_stray_seeds_do_not_hide_a_slip_of_all_the_others(self):
        stray = case([100, 101, 102, 103, 5], [80, 81, 82, 83, 84])
        calmer = case([100, 101, 102, 103, 60], [80, 81, 82, 83, 84])
        assert found(stray, calmer, calmer).pooled_drop == ("", FINAL)

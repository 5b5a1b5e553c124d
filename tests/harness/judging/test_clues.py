"""What moved, and where one seed first differs."""

import numpy as np
import pytest

from curvediff import UserError, compare
from harness.base.runs import Curve, Run, Side
from harness.diagnosis.moved import examine_metrics, find_moves
from tests.harness.logged_runs import STEPS, logged_side, scaled
from tests.harness.made_up import METRIC

LOSS, ENTROPY = "losses/value_loss", "losses/entropy"


def moved(before, after):
    return compare(logged_side("before", before), logged_side("after", after, stream=1)).moved


def unchanged(series):
    return {}


def test_a_move_is_named_dated_and_measured_and_leaves_the_verdict():
    after = logged_side("after", scaled(LOSS, 3, after=20_000), stream=1)
    result = compare(logged_side("before"), after)
    (move,) = result.moved
    assert result.verdict == "pass"
    assert (move.metric, move.case, move.from_step, move.to_step) == (LOSS, "A", 21_000, 40_000)
    assert move.after / move.before == pytest.approx(3, rel=0.1)


def test_a_passing_move_has_an_end():
    (move,) = moved(unchanged, scaled(LOSS, 2, after=10_000, until=20_000))
    assert move.from_step == 11_000
    assert move.to_step == pytest.approx(20_500, abs=1000)


def test_the_clearest_comes_first_not_the_largest():
    def change(series):
        return scaled(LOSS, 1.4)(series) | scaled(ENTROPY, 0.8)(series)

    assert [move.metric for move in moved(unchanged, change)] == [ENTROPY, LOSS]


def test_clocks_counters_copies_and_rounding_stay_out_but_a_schedule_does_not():
    def logs(factor):
        return lambda series: {
            "charts/SPS": factor * series[LOSS],
            "time/time_elapsed": factor * series[LOSS].cumsum(),
            "train/n_updates": factor * STEPS // 7000,
            "games": factor * STEPS,
            "charts/episodic_length": series[METRIC] * factor,
            METRIC: series[METRIC] * factor,
            "gamma": np.full(len(STEPS), 0.99 + 1e-8 * factor),
            "charts/learning_rate": factor * (1 - STEPS / 50_000),
        }

    assert [move.metric for move in moved(logs(1), logs(2))] == ["charts/learning_rate"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [1e300, np.inf, -np.inf, 0])
def test_absurd_values_are_moves(value):
    def change(series):
        return {LOSS: np.where(STEPS > 30_000, value, series[LOSS]), ENTROPY: STEPS * np.nan}

    assert [move.metric for move in moved(unchanged, change)] == [LOSS]


@pytest.mark.parametrize("sizes", [(3, 3), (20, 3)])
def test_noise_alone_rarely_moves_anything(sizes):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        noise = rng.normal(size=(sum(sizes), 3, 40)) + rng.normal(size=(sum(sizes), 3, 1))
        noise[:, 0] = np.exp(noise[:, 0])
        runs = [{k: Curve(STEPS, v) for k, v in zip("abc", run, strict=True)} for run in noise]
        alarms += bool(find_moves(examine_metrics("A", runs[3:], runs[:3], ()), 0.025))
    assert alarms <= 7


def test_unreadable_other_series_cost_nothing_but_the_advice():
    def fussy(run):
        def series(keys):
            if keys is None:
                raise UserError("unreadable")
            return run.series(keys)

        return Run(run.env_id, run.seed, series=series)

    after = Side("after", list(map(fussy, logged_side("", scaled(METRIC, 0.5), stream=1).runs)))
    assert compare(logged_side("before"), after).verdict == "regression"


@pytest.mark.parametrize("seeds", [[1], [1, 2, 3]])
@pytest.mark.parametrize(("factor", "is_rounding"), [(1 + 1e-7, True), (2, False)])
def test_the_first_difference(seeds, factor, is_rounding):
    def change(series):
        return scaled(LOSS, factor, after=7000)(series) | scaled(METRIC, 0.9, after=9000)(series)

    sides = logged_side("before", seeds=seeds), logged_side("after", change, seeds)
    first = compare(*sides).first_difference
    assert (first.seed, first.metric, first.step, first.is_rounding) == (1, LOSS, 8000, is_rounding)


def test_no_first_difference_unless_runs_repeat_and_differ():
    def schedule(series):
        return {"charts/learning_rate": 1 - STEPS / 50_000, "beta": STEPS / 7}

    before = logged_side("before", schedule)
    assert compare(before, logged_side("after", schedule, stream=1)).first_difference is None
    assert compare(before, logged_side("after", schedule)).first_difference is None


def test_logging_less_often_is_no_difference():
    after = logged_side("after", lambda series: {LOSS: Curve(STEPS[::2], series[LOSS][::2])})
    assert compare(logged_side("before"), after).first_difference is None

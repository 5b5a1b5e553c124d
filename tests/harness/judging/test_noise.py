"""The noise analysis of a baseline, and how it is shown."""

import io
import sys
from dataclasses import replace

import matplotlib.image
import numpy as np
import pytest
from rich.console import Console

from harness.base.findings import BaselineDoesNotRepeat
from harness.base.metrics import Metric
from harness.base.runs import Curve, Run, Side
from harness.base.suite import Policy, Suite
from harness.judging.noise import analyze_noise, two_peaks
from harness.judging.policy import policy_for
from harness.judging.sameness import is_clock
from harness.report.noise import print_noise_analysis, write_noise_figure
from tests.harness.made_up import RETURN, spread

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

STEPS = np.arange(101.0)


def baseline(finals, starts=None, metrics=(RETURN,), **keys):
    """Each seed takes a minute, and gets from its start (0) to its final score within ten steps."""

    def run(case, seed, final):
        values = np.interp(STEPS, [4, 10], [(starts or {}).get(case, 0), final])
        return Run(case, seed, {m.key: Curve(STEPS, values) for m in metrics}, seconds=60)

    runs = [run(case, *seed) for case, scores in finals.items() for seed in enumerate(scores)]
    return Side("main", runs, dict.fromkeys(finals, metrics), policy=Policy(**keys))


def analyzed(side, repeats=None):
    return analyze_noise(side, repeats or {}, policy_for(side, side))


def printed(analysis):
    console = Console(file=io.StringIO(), width=10_000, markup=False)
    print_noise_analysis(analysis, console)
    return console.file.getvalue()


def recommended(analysis):
    return tomllib.loads(printed(analysis).rpartition(":\n\n")[2])


def deviations(*values, seeds=20):
    """Scores around 100 that never cross zero."""
    halves = np.tile([-1, 1], seeds // 2) * np.sqrt(1 - 1 / seeds)
    return {
        case: spread(100, value, seeds) if value < 50 else 100 + value * halves
        for case, value in zip("ABCDEF", values, strict=False)
    }


def test_each_case_by_hand():
    analysis = analyzed(baseline(deviations(1, 8)), {"A": True, "B": False})
    a, b = analysis.cases
    assert (a.learned, a.repeats, a.peaks, a.to_pass.runs, a.to_catch.runs) == (
        True,
        True,
        None,
        3,
        3,
    )
    # With 14 against 20, (2.35 + 1.28) * 8 * sqrt(1/14 + 1/20) is 10.1; with 15 it is 9.9.
    assert (b.spreads[0], b.to_pass.runs, b.to_pass.minutes) == (pytest.approx(0.08), 15, 15)
    assert b.to_catch.runs == 5
    assert [type(note) for note in analysis.findings] == [BaselineDoesNotRepeat]
    # Both must clear at once, so B needs 24 a side: (2.32 + 1.96) * 8 * sqrt(2/24) is 9.9.
    assert (analysis.gate, analysis.to_pass_now.runs, analysis.to_pass.runs) == ("suite", 3 + 24, 8)
    assert (
        "about 8 runs (8.0 min) with the recommended settings, and about 27 runs (27 min)"
        in printed(analysis)
    )


@pytest.mark.parametrize(
    ("spreads", "gate", "watch"),
    [
        ((1, 1, 1), "each", []),
        ((1, 1, 15), "suite", []),
        ((1, 15, 70), "suite", ["C"]),
        ((1, 1, 1, 1, 90, 70), "each", ["E", "F"]),
        ((30, 30, 30), "suite", []),  # the mean of fewer would be noisier still
        ((1, 70, 80, 90), "suite", []),  # so would half of them
        ((70,), "each", []),
    ],
)
def test_the_recommended_lines_are_a_suite_and_then_followed(spreads, gate, watch):
    analysis = analyzed(baseline(deviations(*spreads)))
    assert recommended(analysis) == {"gate": gate, "watch": watch}
    Suite(**recommended(analysis))
    assert analysis.is_followed == (gate == "each" and not watch)
    assert analyzed(baseline(deviations(*spreads), gate=gate, watch=watch)).is_followed


def test_a_pass_beyond_the_default_seeds_is_said():
    assert "A pass needs more than `check`'s default" in printed(analyzed(baseline(deviations(30))))
    assert "over 1,000 runs" in printed(
        analyzed(baseline(deviations(40) | {"A": spread(1, 0.4, 20) ** 9}))
    )


def test_a_range_is_recommended_where_a_percentage_means_nothing():
    name = 'Pong "v5".x'
    finals = {name: spread(0.1, 1, 20), "far": spread(1050, 2, 20), "fine": spread(-100, 2, 20)}
    side = baseline(finals, starts={name: -21, "far": 1000, "fine": -500})
    analysis = analyzed(side)
    assert recommended(analysis)["score_ranges"] == {name: [-21, 2], "far": [1000, 1054]}
    assert analysis.cases[0].spreads[0] == pytest.approx(1 / 23)
    assert (analysis.watch, analysis.is_followed) == ([], False)
    ranged = replace(side, metrics=dict.fromkeys(finals, (RETURN.with_(score_range=(-500, 1100)),)))
    assert analyzed(ranged).score_ranges == {}


def test_what_did_not_learn():
    finals = dict.fromkeys(["flat", "noise", "falls"], spread(100, 1, 20)) | {
        "noise": spread(104, 20, 20)
    }
    side = baseline(finals, starts={"flat": 100, "noise": 100, "falls": 200})
    assert [case.learned for case in analyzed(side).cases] == [False, False, False]
    loss = replace(side, metrics=dict.fromkeys(finals, (RETURN.with_(goal="min"),)))
    assert [case.learned for case in analyzed(loss).cases] == [False, False, True]


def test_every_metric_but_a_timing_has_a_row():
    metrics = RETURN, Metric(key="loss", goal="min"), Metric(key="SPS", timing=True)
    analysis = analyzed(baseline(deviations(1), metrics=metrics))
    assert [case.name for case in analysis.cases] == ["A (r)", "A (loss)"]
    assert analysis.to_pass.runs == 8


def test_two_peaks_are_seldom_seen_in_one():
    rng = np.random.default_rng(0)
    for draw in (rng.normal, rng.uniform):
        assert sum(bool(two_peaks(draw(100, 150, 20))) for _ in range(60)) <= 2
    assert two_peaks(np.r_[spread(10, 3, 4), spread(100, 9, 16)]) == pytest.approx((10, 100, 4))
    assert two_peaks(np.r_[[499.0] * 5, [500.0] * 15]) is None
    assert two_peaks(np.array([1.0, 100, 100])) is None


def test_a_baseline_with_little_in_it_is_still_shown(tmp_path):
    side = baseline({"$one$": [5.0], "zero": [0.0] * 3, "few": [90.0, 100, 120]})
    untimed = [replace(run, seconds=None) for run in side.runs]
    side = replace(side, metrics={**side.metrics, "dead": (RETURN,)})
    analysis = analyzed(replace(side, runs=[*untimed, Run("dead", 1, failure="crashed")]))
    text = printed(analysis)
    assert "Seeds of the base failed on dead" in text
    assert "under 20 seeds" in text
    assert " min)" not in text
    assert matplotlib.image.imread(write_noise_figure(analysis, tmp_path / "new")).std() > 0
    assert "nothing to analyze yet" in printed(analyzed(baseline({"A": [1.0]})))


@pytest.mark.parametrize(
    "key",
    "charts/SPS time/fps step_time rollout/time_elapsed perf/gpu_memory timers/sample_time_ms "
    "wallTime _runtime train_runtime timing_s/gen Perf/collection_time duration".split(),
)
def test_clocks(key):
    assert is_clock(key)


@pytest.mark.parametrize(
    "key",
    "eval/survival_time losses/memory_loss timeouts time_limit_reached episode/time_to_goal "
    "Episode_Reward/feet_air_time sentiment overtime_penalty charts/episodic_return".split(),
)
def test_what_only_sounds_like_a_clock(key):
    assert not is_clock(key)

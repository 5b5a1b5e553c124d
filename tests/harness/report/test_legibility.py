"""Small changes show, and what did not change takes little room."""

import numpy as np
import pytest

import harness
from harness.base.text import exact_percent, numbers_apart, percent
from harness.report import drawing, sections, summary
from tests.harness.made_up import frame

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("pair", "shown"),
    [
        ((3.2812, 3.2772), ("3.281", "3.277")),
        ((3.27521, 3.27489), ("3.2752", "3.2749")),
        ((-1234.5, -1234.9), ("-1,234.5", "-1,234.9")),
        ((2.5e-5, 2.503e-5), ("0.00002500", "0.00002503")),
        ((200.4, 100.2), ("200", "100")),
        ((0.0, 0.0), ("0", "0")),
    ],
)
def test_two_numbers_get_the_digits_that_tell_them_apart(pair, shown):
    assert numbers_apart(*pair) == shown


def test_small_percentages():
    shares = 0.0025, -0.00012, 0.034, 0.5, 1e-9
    assert [percent(s, "+") for s in shares] == ["+0.25%", "-0.01%", "+3.4%", "+50%", "0%"]
    assert [exact_percent(s, "+") for s in (0.0025, -0.1, 1e-19)] == ["+0.25%", "-10%", "0%"]


def test_a_first_loss_does_not_flatten_the_rest():
    axes = drawing.Canvas(2, 2, 10).axes(0, 0, 1, 1)
    drawing.leave_out_first_fall(axes, [np.r_[[11.0] * 5, np.linspace(4.5, 3.3, 95)]])
    low, high = axes.get_ylim()
    assert 3 < low < 3.3 < 4.3 < high < 5


def test_identical_cases_share_one_line(monkeypatch):
    levels = {case: [99, 100, 101] for case in "ABCDEF"}
    result = harness.compare(frame(levels), frame(levels | {"C": [49, 50, 51]}))
    table, lines = sections.scores(result).blocks
    assert [row[0] for row in table.rows] == ["Mean of 6", "C", "5 others"]
    assert lines.lines[-1].startswith("A, B, D, E, F: The same seeds")
    drawn = []
    monkeypatch.setattr(summary, "draw_curves", lambda axes, env: drawn.append(env.name))
    summary.summary_figure(result)
    assert drawn == ["C"]

"""Drawing code that all figures share: the style, a canvas in inches, and learning curves."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from harness.base.text import counted, number, shorten, shorten_apart
from harness.base.verdicts import SYMBOLS
from harness.judging.evidence import SideRuns
from harness.judging.scores import final_window
from harness.report.content import EnvResult, Report
from harness.report.sentences import MEASURE_NAMES
from harness.report.tables import COLOURS, goal_remark, step_noun

INK, MUTED, BEFORE, SHADE = "#1f2328", "#57606a", "#6e7781", "#eceff2"
DASHES = (0, (3.2, 1.6))
# The dashes go on top, so that both means show where they coincide.
BEFORE_MEAN: dict[str, Any] = dict(color="#424a53", linestyle=DASHES, linewidth=1.7, zorder=4)
AFTER_MEAN: dict[str, Any] = dict(linewidth=2.3, zorder=3)
SMOOTHING_BINS = 5
# matplotlib's own font lacks Chinese, Japanese and Korean, and borrows only from fonts it is given.
CJK_FONTS = re.compile(r"Noto Sans CJK|Source Han Sans|WenQuanYi|Droid Sans Fallback")
STYLE = {
    "text.parse_math": False,  # a $ in a tag is a dollar sign
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": "#afb8c1",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.facecolor": "none",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
}


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Apply curvediff's matplotlib style, whatever the user's own settings are."""
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # some fonts have no bold
    installed = fontManager.get_font_names()
    fonts = {"font.family": ["DejaVu Sans", *sorted(filter(CJK_FONTS.match, installed))]}
    with matplotlib.style.context(["default", STYLE, fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class Canvas:
    """A figure whose parts are placed by hand, in inches from the top left corner.

    matplotlib's layout engines take several seconds for a figure with 16 rows.
    """

    def __init__(self, width: float, height: float, dpi: int) -> None:
        self.width, self.height = width, height
        self.figure = Figure((width, height), dpi, facecolor="white")

    def axes(self, left: float, top: float, width: float, height: float, **options: Any) -> Axes:
        bottom = 1 - (top + height) / self.height
        place = (left / self.width, bottom, width / self.width, height / self.height)
        return self.figure.add_axes(place, **options)

    def text(self, left: float, top: float, text: str, **options: Any) -> None:
        self.figure.text(left / self.width, 1 - top / self.height, text, va="top", **options)

    def png(self) -> bytes:
        data = io.BytesIO()
        self.figure.savefig(data, format="png")
        return data.getvalue()


def smooth(curves: np.ndarray) -> np.ndarray:
    window = np.ones(SMOOTHING_BINS)
    weight = np.convolve(np.ones(curves.shape[1]), window, "same")
    return np.array([np.convolve(curve, window, "same") / weight for curve in curves])


def draw_seeds_and_mean(
    axes: Axes, steps: np.ndarray, curves: np.ndarray, **mean_style: Any
) -> None:
    """Draw each seed's curve as a thin line under their bold mean. `curves` is [seeds, BINS]."""
    curves = smooth(curves)
    seeds = LineCollection(
        [np.column_stack([steps, curve]) for curve in curves],
        colors=mean_style["color"],
        linewidths=0.7,
        alpha=float(np.clip(2.2 / len(curves), 0.12, 0.45)),
        linestyles=[mean_style.get("linestyle", "-")],
    )
    axes.add_collection(seeds)
    axes.plot(steps, curves.mean(0), marker="o" if steps[0] == steps[-1] else "", **mean_style)


def draw_curves(axes: Axes, env: EnvResult) -> None:
    """Draw the learning curves of both sides, and shade the steps that give the final score."""
    if not env.span:
        axes.text(0.5, 0.5, "no curves to draw", ha="center", color=MUTED, transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    after_mean = AFTER_MEAN | {"color": COLOURS[env.verdict]}
    for side, style in ((env.before, BEFORE_MEAN), (env.after, after_mean)):
        if len(side.curves):
            draw_seeds_and_mean(axes, side.steps, side.curves, **style)
    start, end = env.span
    if start < end:
        axes.axvspan(final_window(start, end), end, color=SHADE, zorder=0)
        axes.set_xlim(start, end)
    if env.goal == "min":
        leave_out_first_fall(axes, [*env.before.curves, *env.after.curves])
    label_ticks(axes.xaxis)
    label_ticks(axes.yaxis)


def leave_out_first_fall(axes: Axes, curves: list[np.ndarray]) -> None:
    """Crop the y axis if a loss starts so high that the rest of its curve would look flat."""
    drawn = smooth(np.array(curves))
    low, start, rest = drawn.min(), drawn.max(), drawn[:, drawn.shape[1] // 5 :].max()
    if start - low > 2.5 * (rest - low) > 0:
        axes.set_ylim(low - 0.08 * (rest - low), rest + 0.4 * (rest - low))
        words = f"↑ from {number(np.mean([curve[0] for curve in curves]))}"
        axes.text(0.22, 1, words, transform=axes.transAxes, va="top", size=8, color=MUTED)


def label_ticks(axis: Axis, count: int = 4) -> None:
    """Give an axis about `count` ticks, with labels that are short but still distinct."""
    fewest = 3 if count > 3 else 2  # with two, a curve's plateau is often far from any tick
    axis.set_major_locator(MaxNLocator(count, steps=[1, 2, 2.5, 5, 10], min_n_ticks=fewest))
    largest = max(map(abs, axis.get_view_interval()))
    if 10_000 <= largest < 1e15:
        axis.set_major_formatter(EngFormatter(sep=""))
    else:
        axis.set_major_formatter(lambda x, _: f"{x:g}" if 0.001 <= largest < 1e15 else number(x))


def _seed_count(side: SideRuns) -> str:
    return counted(len(side.good), "seed") + (f", {len(side.failed)} failed" if side.failed else "")


def env_figure(report: Report, env: EnvResult) -> bytes:
    """Return the PNG of one row. It is legible at 500x300 pixels, and has twice that size."""
    colour, goal = COLOURS[env.verdict], goal_remark(env.goal)
    title = shorten(env.name, 44 - len(goal)) + goal
    with house_style():
        canvas = Canvas(5, 3, dpi=200)
        canvas.text(0.12, 0.08, title, size=12, weight="bold")
        change = (
            f": {MEASURE_NAMES[env.measure].split(' under')[0]} {env.change}" if env.change else ""
        )
        line = f"{SYMBOLS[env.verdict]} {env.verdict}{change if env.verdict != 'broken' else ''}"
        canvas.text(0.12, 0.31, line, size=10.5, weight="bold", color=colour)
        axes = canvas.axes(0.68, 0.6, 4.1, 1.68)
        draw_curves(axes, env)
        axes.set_ylabel(shorten(env.metric.rpartition("/")[2], 22), labelpad=2)
        canvas.text(4.78, 2.5, f"{step_noun(report.result.findings)}s", color=MUTED, ha="right")
        handles = [Line2D([], [], **BEFORE_MEAN), Line2D([], [], color=colour, **AFTER_MEAN)]
        before, after = shorten_apart([report.before, report.after], 30)
        labels = [
            f"before: {before} ({_seed_count(env.before)})",
            f"after: {after} ({_seed_count(env.after)})",
        ]
        canvas.figure.legend(
            handles, labels, loc="lower left", frameon=False, borderaxespad=0.3, labelspacing=0.25
        )
        return canvas.png()

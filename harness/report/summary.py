"""Draw summary.png: the verdict, each case's change on a common scale, and metrics that moved."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.base.metrics import Goal
from harness.base.text import counted, exact_percent, listing, number, shorten, shorten_apart, wrap
from harness.base.verdicts import SYMBOLS, Verdict
from harness.diagnosis.moved import Move
from harness.judging.result import Estimate
from harness.judging.scores import FINAL
from harness.report import tables
from harness.report.content import EnvResult, Report
from harness.report.drawing import (
    AFTER_MEAN,
    BEFORE,
    BEFORE_MEAN,
    INK,
    MUTED,
    Canvas,
    draw_curves,
    draw_seeds_and_mean,
    house_style,
    label_ticks,
)
from harness.report.sections import change_text, moves_by_metric, steps_text
from harness.report.tables import COLOURS

WIDTH, EDGE = 9.0, 0.25
MOST_WITH_CURVES, MOST_LINES = 6, 20
LINE, PANEL, PANELS_ACROSS = 0.21, 1.5, 3
WIDEST_SCALE = 1.1  # intervals are cut off beyond this relative change
CROWDED = 0.1  # scores that span less than this fraction of an axis get their own scale
LOG_SCALE_FROM = 50  # the ratio of the largest value to the smallest


class Band(NamedTuple):
    """A strip across the figure. `draw` takes the canvas and the strip's top."""

    height: float
    draw: Callable[[Canvas, float], None]


class Bar(NamedTuple):
    """One row of the plot of changes: an estimate with its interval, against a margin."""

    change: Estimate | None
    goal: Goal
    margin: float
    colour: str


def summary_figure(report: Report) -> bytes:
    envs, same = tables.apart_from_identical(report)
    has_few = len(envs) <= MOST_WITH_CURVES
    cases = [_rows(report, envs)] if has_few else [_lines(report, envs), _worst_curves(envs)]
    bands = [_header(report), *cases, *_identical(same), *_moves(report), _footer(report)]
    with house_style():
        canvas, top = Canvas(WIDTH, sum(band.height for band in bands), dpi=120), 0.0
        for band in bands:
            band.draw(canvas, top)
            top += band.height
        return canvas.png()


def _header(report: Report) -> Band:
    verdict, sentence = report.verdict, wrap(report.sentence, 100, 3)

    def draw(canvas: Canvas, top: float) -> None:
        headline = f"{SYMBOLS[verdict]} {verdict.capitalize()}"
        canvas.text(EDGE, top + 0.15, headline, size=21, weight="bold", color=COLOURS[verdict])
        canvas.text(EDGE, top + 0.57, "\n".join(sentence), size=11)

    return Band(0.68 + 0.19 * len(sentence), draw)


def _identical(envs: list[EnvResult]) -> list[Band]:
    def draw(canvas: Canvas, top: float) -> None:
        label = f"{SYMBOLS['identical']} {len(envs)} identical"
        canvas.text(EDGE, top + 0.08, label, size=10, weight="bold", color=COLOURS["identical"])
        names = shorten_apart([env.name for env in envs], 40)
        most = max(n for n in range(1, len(names) + 1) if len(listing(names, n)) <= 90)
        canvas.text(1.65, top + 0.09, listing(names, most))

    return [Band(0.32, draw)] if envs else []


def _footer(report: Report) -> Band:
    before, after = shorten_apart([report.before, report.after], 95)
    legend = (
        f"{report.seeds_text}. Thin lines are seeds, and bold lines their means, of "
        f"{shorten(tables.metrics(report), 70)} against "
        f"{tables.step_noun(report.result.findings)}s; shaded is the final score's "
        f"window. Bars are {tables.confidence(report)} intervals; shaded is the margin."
    )
    lines = [f"Before (dashed grey): {before}", f"After (solid colour): {after}"]
    if tables.has_guard(report):
        guard = exact_percent(report.result.policy.guard)
        legend += f" The margin applies to the mean; each row may lose up to {guard}."
    lines += wrap(legend, 128, 3)

    def draw(canvas: Canvas, top: float) -> None:
        canvas.text(EDGE, top + 0.08, "\n".join(lines), size=9, color=MUTED, linespacing=1.3)

    return Band(0.16 * len(lines) + 0.18, draw)


# The changes


def _mean_row(report: Report) -> tuple[str, Bar] | None:
    rows = tables.main_rows(report)
    if not report.change or len(rows) < 2:
        return None
    name = f"Mean of {counted(len(rows), tables.case_noun(report))}"
    return name, Bar(report.change, report.result.means[0].goal, report.change.margin, INK)


def _bar(env: EnvResult) -> Bar:
    is_shown = env.verdict != "broken" and env.change and env.change.scale
    return Bar(
        env.change if is_shown else None, env.goal, env.margin + env.accepted, COLOURS[env.verdict]
    )


def _change_words(env: EnvResult) -> str:
    return f"{'area ' * (env.measure != FINAL)}{env.change}" if env.change else ""


def _draw_bars(axes: Axes, bars: list[tuple[float, Bar]], top: float, bottom: float) -> None:
    """Draw the bars on one common scale. Their y values, `top` and `bottom` are canvas inches."""
    shares = [(y, bar, _shares(bar.change)) for y, bar in bars if bar.change]
    ends = [x for _, _, values in shares for x in values]
    margin = max(bar.margin for _, bar in bars)
    low = max(min(*ends, -margin, 0), -WIDEST_SCALE)
    high = min(max(*ends, margin, 0), WIDEST_SCALE)
    for y, bar, values in shares:
        worse = -bar.margin if bar.goal == "max" else bar.margin
        axes.fill_between([worse, 0], y - LINE / 2, y + LINE / 2, color="#dde2e7", linewidth=0)
        estimate, *interval = np.clip(values, low, high)
        axes.plot(
            interval, [y] * len(interval), color=bar.colour, linewidth=2.6, solid_capstyle="butt"
        )
        if low <= values[0] <= high:
            axes.plot(estimate, y, "o", color=bar.colour, markersize=7.5, markeredgecolor="white")
        for is_cut, end, arrow in ((min(values) < low, low, "<"), (max(values) > high, high, ">")):
            if is_cut:
                axes.plot(end, y, arrow, color=bar.colour, markersize=6)
    heights = np.array([y for y, _ in bars])
    axes.vlines([0] * len(bars), heights - 0.13, heights + 0.13, MUTED, linewidth=1, zorder=1.5)
    room = 0.05 * (high - low)
    axes.set(xlim=(low - room, high + room), ylim=(bottom, top), yticks=[])
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(lambda share, _: exact_percent(share, "+"))
    axes.spines["left"].set_visible(False)


def _shares(change: Estimate) -> list[float]:
    """Return the estimate and the ends of its interval, if any, as fractions of the scale."""
    ends = [change.low, change.high] if change.has_interval else []
    return [x / (change.scale or 1) for x in (change.estimate, *ends)]


def _rows(report: Report, envs: list[EnvResult]) -> Band:
    """Lay out a few cases, each with its curves, its seeds' scores and its change."""
    mean = _mean_row(report)
    row = {1: 2.5, 2: 1.7, 3: 1.4, 4: 1.15}.get(len(envs), 0.95)
    first = 0.5 if mean else 0
    height = first + row * len(envs)

    def draw(canvas: Canvas, top: float) -> None:
        bars = []
        if mean:
            metric = shorten(tables.main_metric(report), 30)
            canvas.text(EDGE, top + 0.04, f"{mean[0]}, final {metric}", size=11, weight="bold")
            canvas.text(5.75, top + 0.04, str(mean[1].change), size=10.5, weight="bold")
            bars.append((top + 0.36, mean[1]))
        names = shorten_apart([env.name for env in envs], 50)
        for position, (env, name) in enumerate(zip(envs, names, strict=True)):
            y, bar = top + first + position * row, _bar(env)
            canvas.text(EDGE, y + 0.04, name, size=11, weight="bold")
            curves = canvas.axes(0.8, y + 0.27, 3.15, row - 0.51)
            draw_curves(curves, env)
            if row < 1.3:
                label_ticks(curves.yaxis, 2)
            _draw_scores(canvas.axes(4.55, y + 0.27, 1, row - 0.51), env, curves.get_ylim())
            verdict = tables.verdict_text(env) + tables.goal_remark(env.goal)
            canvas.text(5.75, y + 0.04, verdict, size=10, weight="bold", color=bar.colour)
            words = (
                env.sentence if env.verdict == "broken" or not env.change else _change_words(env)
            )
            lines = wrap(words, 42, int((row - 0.3) / 0.17))
            canvas.text(5.75, y + 0.25, "\n".join(lines))
            bars.append((y + max(0.57, row / 2), bar))
        if any(bar.change for _, bar in bars):
            bottom = top + height - 0.24
            _draw_bars(
                canvas.axes(5.8, top + 0.2, 2.95, bottom - top - 0.2), bars, top + 0.2, bottom
            )

    return Band(height, draw)


def _draw_scores(axes: Axes, env: EnvResult, limits: tuple[float, float]) -> None:
    """Draw each seed's final score, on the curves' scale unless the dots would be unreadable."""
    for x, side, colour in ((0, env.before, BEFORE), (1, env.after, COLOURS[env.verdict])):
        if len(finals := side.scores[:, FINAL]):
            offsets = np.linspace(-0.25, 0.25, len(finals)) if len(finals) > 1 else np.zeros(1)
            fill = colour if x else "white"
            axes.scatter(x + offsets, finals, 15, fill, edgecolors=colour, zorder=3, clip_on=False)
            axes.hlines(finals.mean(), x - 0.36, x + 0.36, colour, linewidth=1.4)
        if side.failed:
            axes.text(
                x, 0.02, f"✖ {len(side.failed)}", transform=axes.get_xaxis_transform(), ha="center",
                va="bottom", color=COLOURS["broken"], weight="bold",
            )  # fmt: skip
    axes.set_xlim(-0.5, 1.5)
    axes.set_xticks([0, 1], ["before", "after"])
    scores = np.concatenate([side.scores[:, FINAL] for side in (env.before, env.after)])
    is_crowded = len(scores) and 0 < np.ptp(scores) < CROWDED * (limits[1] - limits[0])
    if is_crowded or (scores != scores.clip(*limits)).any():
        axes.margins(y=0.15)
        label_ticks(axes.yaxis, 2)
    else:
        axes.set(ylim=limits, yticks=[])
        axes.spines["left"].set_visible(False)


def _lines(report: Report, rows: list[EnvResult]) -> Band:
    """Lay out many cases, with one line of text and one bar for each."""
    envs = rows[:MOST_LINES]
    names = shorten_apart([env.name for env in envs], 32)
    lines = [
        (name, tables.verdict_text(env), _change_words(env), _bar(env))
        for env, name in zip(envs, names, strict=True)
    ]
    if mean := _mean_row(report):
        lines.insert(0, (mean[0], "", str(mean[1].change), mean[1]))
    height = LINE * len(lines)

    def draw(canvas: Canvas, top: float) -> None:
        bars = []
        for position, (name, verdict, change, bar) in enumerate(lines):
            y, weight = top + position * LINE, "normal" if verdict else "bold"
            canvas.text(EDGE, y + 0.04, name, weight=weight)
            canvas.text(2.75, y + 0.04, verdict.replace(" (watched)", "*"), color=bar.colour)
            canvas.text(WIDTH - 0.15, y + 0.04, change, ha="right", size=9, weight=weight)
            bars.append((y + LINE / 2, bar))
        _draw_bars(canvas.axes(4, top, 2.9, height), bars, top, top + height)
        hidden = len(rows) - len(envs)
        remarks = [f"{hidden} more, no worse, are in report.md."] if hidden else []
        remarks += ["* watched"] if any(env.watched for env in envs) else []
        canvas.text(EDGE, top + height + 0.06, " ".join(remarks), size=9, color=MUTED)

    return Band(height + 0.3, draw)


# Small curves


class Panel(NamedTuple):
    title: str
    subtitle: str
    draw: Callable[[Axes], None]


def _panels(panels: list[Panel]) -> Band:
    width = (WIDTH - EDGE) / PANELS_ACROSS

    def draw(canvas: Canvas, top: float) -> None:
        titles = shorten_apart([panel.title for panel in panels], 32)
        for position, (panel, title) in enumerate(zip(panels, titles, strict=True)):
            left = EDGE + position * width
            canvas.text(left, top + 0.08, title, weight="bold")
            canvas.text(left, top + 0.26, panel.subtitle, size=8.5, color=MUTED)
            axes = canvas.axes(left + 0.55, top + 0.48, width - 0.8, PANEL - 0.72)
            panel.draw(axes)
            if axes.get_yscale() == "linear" and axes.has_data():
                label_ticks(axes.yaxis, 3)

    return Band(PANEL, draw)


def _worst_curves(envs: list[EnvResult]) -> Band:
    def panel(env: EnvResult) -> Panel:
        subtitle = tables.verdict_text(env) + tables.goal_remark(env.goal)
        return Panel(env.name, subtitle, partial(draw_curves, env=env))

    return _panels(list(map(panel, envs[:PANELS_ACROSS])))


def _moves(report: Report) -> list[Band]:
    has_one_case = len({env.case for env in report.envs}) == 1

    def panel(move: Move) -> Panel:
        where = steps_text(move, report) if has_one_case else f"on {shorten(move.case, 22)}"
        subtitle = f"Moved: {change_text(move)} {where}"
        return Panel(move.metric, subtitle, partial(_draw_move, move, report.verdict))

    panels = [panel(moves[0]) for moves in moves_by_metric(report)[:PANELS_ACROSS]]
    return [_panels(panels)] if panels else []


def _draw_move(move: Move, verdict: Verdict, axes: Axes) -> None:
    before, after = move.curves
    draw_seeds_and_mean(axes, move.steps, before, **BEFORE_MEAN)
    draw_seeds_and_mean(axes, move.steps, after, **AFTER_MEAN, color=COLOURS[verdict])
    axes.axvline(move.from_step, color=INK, linewidth=0.9, linestyle=":")
    label_ticks(axes.xaxis)
    means = np.array([before.mean(0), after.mean(0)])
    if min(before.min(), after.min()) > 0 and means.max() > LOG_SCALE_FROM * means.min():
        axes.set_yscale("log")
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(lambda value, _: number(value))

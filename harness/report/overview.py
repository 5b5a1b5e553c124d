"""Write the output of `plot`: figures, Markdown tables, the numbers as JSON, and curves as CSV."""

import csv
import io
import math
from collections.abc import Mapping
from itertools import repeat
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from harness.base.files import write_atomically
from harness.base.findings import FewSeedsForBootstrap
from harness.base.text import mean_of, number, shorten, shorten_apart, wrap
from harness.judging.overview import Aggregates, Bootstrapped, CaseOverview, Overview
from harness.judging.scores import FINAL_SHARE
from harness.report import markdown
from harness.report.data import to_json
from harness.report.drawing import (
    DASHES,
    MUTED,
    Canvas,
    draw_seeds_and_mean,
    house_style,
    label_ticks,
    leave_out_first_fall,
)
from harness.report.messages import message
from harness.report.sections import TableBlock
from harness.report.tables import goal_remark, step_noun

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# Okabe and Ito's colours. Line styles vary too, so a combination repeats only after 28 sides.
HUES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1f2328")
LINES = ("-", DASHES, (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)))
WIDTH, EDGE, LEGEND_LINE = 10.0, 0.25, 0.22


def overview_tables(overview: Overview) -> list[TableBlock]:
    labels = [side.label for side in overview.sides]
    names = dict(zip(labels, shorten_apart(labels, 40), strict=True))
    rows = [
        [case.name + goal_remark(case.metric.goal)]
        + [_mean_and_deviation(case, label) for label in labels]
        for case in overview.cases
    ]
    tables = [TableBlock(["Final score: mean ± SD (seeds)", *names.values()], rows)]
    if not (aggregates := overview.aggregates):
        return tables
    means = map(_with_interval, aggregates.interquartile_means.values())
    rows.append(["Interquartile mean, normalized", *means])
    if chances := aggregates.improvements.items():
        pairs = [[names[a], names[b], _with_interval(chance)] for (a, b), chance in chances]
        tables.append(TableBlock(["Side", "Over", "Probability of improvement"], pairs))
    return tables


def overview_notes(overview: Overview) -> list[str]:
    return list(dict.fromkeys(message(finding) for finding in overview.findings))


def write_overview(overview: Overview, folder: Path) -> list[str]:
    """Write all of the files into a folder, and return their names."""
    files = {"curves.png": curves_figure(overview)}
    for name, draw in (("aggregates.png", aggregates_figure), ("profile.png", profile_figure)):
        (folder / name).unlink(missing_ok=True)  # an earlier plot's figure would mislead
        if overview.aggregates:
            files[name] = draw(overview, overview.aggregates)
    texts = {
        "plot.md": _markdown(overview, pictures=list(files)),
        "plot.json": to_json(_data(overview)),
        "curves.csv": _tidy_csv(overview),
    }
    files |= {name: text.encode(errors="replace") for name, text in texts.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        write_atomically(folder / name, data)
    return list(files)


def _mean_and_deviation(case: CaseOverview, label: str) -> str:
    if label not in case.sides or not len(finals := case.sides[label].finals):
        return "-"
    deviation = f" ± {number(finals.std(ddof=1))}" if len(finals) > 1 else ""
    return f"{mean_of(finals.tolist())}{deviation} ({len(finals)})"


def _with_interval(value: Bootstrapped) -> str:
    return "{} ({} to {})".format(*(number(round(float(x), 3)) for x in value))


def _markdown(overview: Overview, pictures: list[str]) -> str:
    method = (
        f"A final score is the mean over the last {FINAL_SHARE:.0%} of the "
        f"{'wall time' if overview.is_wall_time else 'steps'} that all runs cover. Normalized, 0 "
        "and 1 are the ends of the score range, or else the worst and best point of any curve. "
        "Intervals are 95%, from a bootstrap over the seeds of each environment, and are too "
        "narrow with few seeds."
    )
    parts = [
        *(markdown.table(*table) for table in overview_tables(overview)),
        *(f"> {markdown.escape(text)}" for text in overview_notes(overview)),
        *(f"![{Path(name).stem}]({name})" for name in pictures),
        f"<sub>{method}</sub>",
    ]
    return "\n\n".join(parts) + "\n"


def _data(overview: Overview) -> dict[str, Any]:
    def scores(case: CaseOverview) -> dict[str, Any]:
        sides = {
            label: {"seeds": side.seeds, "final_scores": side.finals.tolist()}
            for label, side in case.sides.items()
        }
        score_range = case.score_range if case.span else None
        metric = {"metric": case.metric.key, "goal": case.metric.goal, "score_range": score_range}
        return {"case": case.case, **metric, "steps": case.span, "sides": sides}

    return {
        "format_version": 1,
        "x": "time" if overview.is_wall_time else "steps",
        "sides": [side.label for side in overview.sides],
        "cases": list(map(scores, overview.cases)),
        "aggregates": overview.aggregates and _aggregates_data(overview.aggregates),
        "notes": overview_notes(overview),
    }


def _aggregates_data(aggregates: Aggregates) -> dict[str, Any]:
    def plain(value: Bootstrapped) -> dict[str, Any]:
        estimate, low, high = (part.tolist() for part in value)
        return {"estimate": estimate, "interval": [low, high]}

    return {
        "cases": [case.case for case in aggregates.cases],
        "interquartile_mean": {k: plain(v) for k, v in aggregates.interquartile_means.items()},
        "probability_of_improvement": [
            {"side": side, "over": other, **plain(chance)}
            for (side, other), chance in aggregates.improvements.items()
        ],
        "thresholds": aggregates.thresholds.tolist(),
        "performance_profile": {k: plain(v) for k, v in aggregates.profiles.items()},
    }


def _tidy_csv(overview: Overview) -> str:
    """Return every logged point, unsmoothed, as CSV with one row per point."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    x = "seconds" if overview.is_wall_time else "step"
    writer.writerow(["side", "case", "env_id", "seed", "metric", x, "value"])
    for side in overview.sides:
        for run in side.runs:
            for key, (steps, values) in run.curves.items():
                names = map(_as_text, (side.label, run.case, run.env_id))
                constants = map(repeat, (*names, run.seed, _as_text(key)))
                xs = (f"{step:.15g}" for step in steps.tolist())
                writer.writerows(zip(*constants, xs, values.tolist(), strict=False))
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Prefix a quote to a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell


def curves_figure(overview: Overview) -> bytes:
    count = len(overview.cases)
    across = count if count <= 3 else max(2, math.ceil(count**0.5))
    width = (max(WIDTH, 2.2 * across) - EDGE) / across
    height = min(4.5, max(1.8, 0.75 * width))
    top, grid = _legend_height(overview), height * math.ceil(count / across)
    unit, seconds = _x_unit(overview)
    metrics = sorted({case.metric.key + goal_remark(case.metric.goal) for case in overview.cases})
    caption = f"{shorten(' or '.join(metrics), 70)}, against {unit}. "
    caption += "Thin lines are seeds, and bold lines their means."
    styles = _styles(overview)
    with house_style():
        canvas = Canvas(width * across + EDGE, top + grid + 0.35, dpi=120)
        _draw_legend(canvas, styles)
        names = shorten_apart([case.name for case in overview.cases], int(10 * width))
        for position, (case, name) in enumerate(zip(overview.cases, names, strict=True)):
            row, column = divmod(position, across)
            left, y = EDGE + column * width, top + row * height
            canvas.text(left, y + 0.05, name, weight="bold")
            axes = canvas.axes(left + 0.55, y + 0.28, width - 0.8, height - 0.55)
            for label, side in case.sides.items():
                draw_seeds_and_mean(axes, side.steps / seconds, side.curves, **styles[label])
            if case.metric.goal == "min":
                leave_out_first_fall(axes, [c for s in case.sides.values() for c in s.curves])
            label_ticks(axes.xaxis, 3 if across > 2 else 6)
            label_ticks(axes.yaxis)
        canvas.text(EDGE, top + grid + 0.08, caption, size=9, color=MUTED)
        return canvas.png()


def aggregates_figure(overview: Overview, aggregates: Aggregates) -> bytes:
    styles = _styles(overview)
    first, height = next(iter(styles)), 0.1 + 0.32 * len(styles)
    against_first = {
        a: interval for (a, b), interval in aggregates.improvements.items() if b == first
    }
    names = shorten_apart(list(styles), 32)
    caption = _caption(overview, "Bars")
    with house_style():
        canvas = Canvas(WIDTH, height + 1.05 + 0.17 * len(caption), dpi=120)
        left = 0.55 + 0.075 * max(map(len, names))
        width = (WIDTH - left) / (2 if against_first else 1)
        canvas.text(left, 0.15, "Interquartile mean", size=11, weight="bold")
        canvas.text(left, 0.37, "of normalized final scores", color=MUTED)
        means = canvas.axes(left, 0.6, width - 0.35, height)
        _draw_intervals(means, aggregates.interquartile_means, styles)
        means.set_yticks(range(len(names)), names)
        if against_first:
            canvas.text(left + width, 0.15, "Probability of improvement", size=11, weight="bold")
            canvas.text(left + width, 0.37, f"over {names[0]}", color=MUTED)
            chances = canvas.axes(left + width, 0.6, width - 0.35, height)
            _draw_intervals(chances, against_first, styles)
            chances.axvline(0.5, color=MUTED, linewidth=1, linestyle=":")
            chances.set(xlim=(-0.03, 1.03), xticks=[0, 0.25, 0.5, 0.75, 1])
        canvas.text(EDGE, height + 0.95, "\n".join(caption), size=9, color=MUTED)
        return canvas.png()


def profile_figure(overview: Overview, aggregates: Aggregates) -> bytes:
    styles, top, caption = _styles(overview), _legend_height(overview), _caption(overview, "Bands")
    with house_style():
        canvas = Canvas(WIDTH, top + 4.45 + 0.17 * len(caption), dpi=120)
        _draw_legend(canvas, styles)
        axes = canvas.axes(0.85, top + 0.1, WIDTH - 1.15, 3.7)
        for label, (share, low, high) in aggregates.profiles.items():
            colour = styles[label]["color"]
            axes.fill_between(aggregates.thresholds, low, high, color=colour, alpha=0.15, lw=0)
            axes.plot(aggregates.thresholds, share, **styles[label])
        axes.set(xlabel="Normalized final score", ylabel="Share of runs that score higher")
        axes.set(xlim=aggregates.thresholds[[0, -1]], ylim=(0, 1.02))
        label_ticks(axes.xaxis, 8)
        canvas.text(EDGE, top + 4.35, "\n".join(caption), size=9, color=MUTED)
        return canvas.png()


def _x_unit(overview: Overview) -> tuple[str, int]:
    """Return the name of the x axis's unit, and how many steps or seconds that unit is."""
    if not overview.is_wall_time:
        return f"{step_noun(overview.findings)}s", 1
    longest = max(side.steps[-1] for case in overview.cases for side in case.sides.values())
    units = (("hours", 3600), ("minutes", 60))
    name, seconds = next((unit for unit in units if longest >= 3 * unit[1]), ("seconds", 1))
    return f"wall time in {name}", seconds


def _styles(overview: Overview) -> dict[str, dict[str, Any]]:
    return {
        side.label: dict(color=HUES[i % len(HUES)], linestyle=LINES[i % len(LINES)], linewidth=2)
        for i, side in enumerate(overview.sides)
    }


def _legend_height(overview: Overview) -> float:
    return 0.2 + LEGEND_LINE * math.ceil(len(overview.sides) / 2)


def _draw_legend(canvas: Canvas, styles: Mapping[str, dict[str, Any]]) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    names = shorten_apart(list(styles), 52)
    canvas.figure.legend(handles, names, loc="upper left", ncols=2, frameon=False, handlelength=3)


def _draw_intervals(
    axes: Axes, values: Mapping[str, Bootstrapped], styles: Mapping[str, dict[str, Any]]
) -> None:
    for y, (label, style) in enumerate(styles.items()):
        if interval := values.get(label):
            axes.plot([interval.low, interval.high], [y, y], color=style["color"], linewidth=3)
            axes.plot(
                interval.estimate, y, "o", color=style["color"], ms=8, markeredgecolor="white"
            )
    axes.set(ylim=(len(styles) - 0.5, -0.5), yticks=[])
    axes.tick_params(left=False)
    label_ticks(axes.xaxis, 5)


def _caption(overview: Overview, marks: str) -> list[str]:
    warnings = (
        message(finding)
        for finding in overview.findings
        if isinstance(finding, FewSeedsForBootstrap)
    )
    return wrap(" ".join([f"{marks} are 95% stratified bootstrap intervals.", *warnings]), 140, 3)

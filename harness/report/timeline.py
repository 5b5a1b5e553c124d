"""Render the output of `history` as a figure, a table and JSON."""

import math
import statistics
from dataclasses import asdict
from pathlib import Path

from matplotlib.axes import Axes

from harness.base.files import write_atomically
from harness.base.text import mean_of, shorten, shorten_apart, wrap
from harness.base.verdicts import SYMBOLS
from harness.judging.result import History, Point
from harness.report import markdown
from harness.report.content import Report
from harness.report.data import to_json
from harness.report.drawing import (
    BEFORE,
    INK,
    MUTED,
    Canvas,
    house_style,
    label_ticks,
)
from harness.report.messages import message
from harness.report.tables import COLOURS, goal_remark

ARROWS = {"down": "▼", "up": "▲"}


def history_rows(history: History) -> list[list[str]]:
    """Return the table of scores: a header, then one row for each commit."""

    def cell(point: Point | None) -> str:
        if not point:
            return "-"
        words = [mean_of(point.scores)] if point.scores else []
        words += [f"{ARROWS[point.moved]} {point.moved}"] if point.moved else []
        return " ".join(words + ([f"({point.failed} failed)"] if point.failed else []))

    by_commit = [{point.commit: point for point in points} for points in history.envs.values()]
    rows = [
        [shorten(str(c), 60), *(cell(env.get(c)) for env in by_commit)] for c in history.commits
    ]
    return [["Commit", *_case_titles(history)], *rows]


def history_figure(history: History, judged: Report | None) -> bytes:
    lines = wrap(f"Newest against {judged.before}: {judged.sentence}", 100, 3) if judged else []
    count = len(history.envs)
    across = 1 if count <= 3 else 2 if count <= 8 else 3
    header, width, row = 0.75 + 0.21 * len(lines), 8.75 / across, (1.9, 1.6, 1.25)[across - 1]
    with house_style():
        canvas = Canvas(9, header + row * math.ceil(count / across) + 0.95, dpi=120)
        title = f"{SYMBOLS[judged.verdict]} History: {judged.verdict}" if judged else "History"
        colour = COLOURS[judged.verdict] if judged else INK
        canvas.text(0.25, 0.18, title, size=21, weight="bold", color=colour)
        canvas.text(0.25, 0.62, "\n".join(lines), size=11)
        names = shorten_apart(_case_titles(history), int(10.5 * width))
        for position, (name, points) in enumerate(zip(names, history.envs.values(), strict=True)):
            left, top = 0.25 + position % across * width, header + position // across * row
            canvas.text(left, top + 0.08, name, weight="bold")
            axes = canvas.axes(left + 0.55, top + 0.32, width - 0.8, row - 0.42)
            _draw_points(axes, history, points)
            ticks = range(0, len(history.commits), math.ceil(len(history.commits) / (2.5 * width)))
            is_lowest = position >= count - across
            labels = [history.commits[x].id[:7] if is_lowest else "" for x in ticks]
            axes.set_xticks(ticks, labels, rotation=45, ha="right", family="monospace")
        keys = {metric.key for metric in history.metrics.values()}
        legend = (
            f"Dots are seeds' final {shorten(keys.pop(), 30) if len(keys) == 1 else 'scores'}; the "
            "line is their mean. ▼ ▲ moved by more than seed noise. ✖ failed runs."
        )
        canvas.text(0.25, canvas.height - 0.27, legend, size=9, color=MUTED)
        return canvas.png()


def _case_titles(history: History) -> list[str]:
    """Return each case's title, naming its metric and goal only where they are needed."""
    has_several = len({metric.key for metric in history.metrics.values()}) > 1

    def title(case: str) -> str:
        metric = history.metrics[case]
        return case + f" ({metric.key})" * has_several + goal_remark(metric.goal)

    return list(map(title, history.envs))


def _draw_points(axes: Axes, history: History, points: list[Point]) -> None:
    place = {commit: x for x, commit in enumerate(history.commits)}
    scored = [point for point in points if point.scores]
    dots = [(place[point.commit], score) for point in scored for score in point.scores]
    axes.scatter([x for x, _ in dots], [y for _, y in dots], 12, BEFORE, alpha=0.5, linewidths=0)
    means = [statistics.fmean(point.scores) for point in scored]
    axes.plot(
        [place[point.commit] for point in scored], means, color=INK, linewidth=1.6, marker="."
    )
    for point, mean in zip(scored, means, strict=True):
        if point.moved:
            colour = COLOURS["regression" if point.moved_for_worse else "improvement"]
            marker = "v" if point.moved == "down" else "^"
            axes.axvline(place[point.commit], color=colour, linewidth=0.8, linestyle=":")
            axes.plot(place[point.commit], mean, marker, color=colour, markersize=11)
    for point in points:
        if point.failed:
            axes.text(
                place[point.commit],
                0.03,
                "✖",
                transform=axes.get_xaxis_transform(),
                ha="center",
                color=COLOURS["broken"],
            )
    axes.set_xlim(-0.5, len(place) - 0.5)
    label_ticks(axes.yaxis)


def write_history(history: History, judged: Report | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    header, *rows = history_rows(history)
    notes = (f"> {markdown.escape(message(finding))}" for finding in history.findings)
    parts = [
        "## History",
        "![Scores over the commits](history.png)",
        markdown.table(header, rows),
        *notes,
    ]
    data = {
        "format_version": 1,
        "verdict": judged and judged.verdict,
        "envs": [
            {
                "case": case,
                "env_id": history.env_ids[case],
                "metric": history.metrics[case].key,
                "goal": history.metrics[case].goal,
                "points": list(map(asdict, points)),
            }
            for case, points in history.envs.items()
        ],
    }
    write_atomically(folder / "history.png", history_figure(history, judged))
    write_atomically(folder / "history.md", ("\n\n".join(parts) + "\n").encode(errors="replace"))
    write_atomically(folder / "history.json", to_json(data).encode(errors="replace"))

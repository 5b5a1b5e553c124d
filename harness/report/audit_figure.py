"""The audit's figure: for each kind of edit, the steps that it trained and those that it should."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from harness.base.text import shorten, wrap
from harness.base.verdicts import SYMBOLS
from harness.judging.audit.edits import EditKind
from harness.judging.audit.examples import EditExample, ShownStep
from harness.report.audit import AuditReport
from harness.report.drawing import INK, MUTED, Canvas, house_style
from harness.report.tables import COLOURS

DESCRIPTION = "For each edited value, the steps that it trained and the steps that it should train"
WIDTH, LABEL_WIDTH, ROW_HEIGHT, PLOT_HEIGHT, HEADER_HEIGHT = 9.0, 2.1, 0.8, 0.48, 1.05
MEASURED, FAULT = COLOURS["pass"], COLOURS["failed"]
MUST: dict[str, Any] = {"facecolor": "#c9d1d9", "linewidth": 0}
MAY: dict[str, Any] = {"facecolor": "#eef1f4", "linewidth": 0}
TITLES = {
    EditKind.FIRST_REWARD: "The first reward\nof an episode",
    EditKind.MIDDLE_REWARD: "A reward in\nthe middle",
    EditKind.LAST_REWARD: "The last reward",
    EditKind.FIRST_OBSERVATION: "The first observation\nof an episode",
    EditKind.LATER_OBSERVATIONS: "All observations\nafter one step",
    EditKind.TRUNCATED_OBSERVATION: "The final observation,\nat a time limit",
    EditKind.TERMINAL_OBSERVATION: "The final observation,\nat a termination",
}


def audit_figure(report: AuditReport) -> bytes:
    examples = report.examples
    height = HEADER_HEIGHT + (0.45 + ROW_HEIGHT * len(examples) + 0.5 if examples else 0.1)
    with house_style():
        canvas = Canvas(WIDTH, height, dpi=130)
        headline = f"{SYMBOLS[report.verdict]} Audit: {report.verdict}"
        canvas.text(0.2, 0.15, headline, size=16, weight="bold", color=COLOURS[report.verdict])
        canvas.text(0.2, 0.52, "\n".join(wrap(report.sentence, 105, 3)), size=10.5)
        if examples:
            case = shorten(str(report.shown_case), 40)
            canvas.text(0.2, HEADER_HEIGHT, "Edited value", weight="bold")
            title = f"Change in each step's gradient, on {case}"
            if not any(step.is_faulty for example in examples for step in example.steps):
                title += " (no fault here)"  # another check may still have failed
            canvas.text(LABEL_WIDTH, HEADER_HEIGHT, title, weight="bold")
            _draw_legend(canvas)
        longest = max((len(example.steps) for example in examples), default=0)
        for row, example in enumerate(examples):
            top = HEADER_HEIGHT + 0.45 + ROW_HEIGHT * row
            is_faulty = any(step.is_faulty for step in example.steps)
            style = {"color": FAULT, "weight": "bold"} if is_faulty else {}
            canvas.text(0.2, top + 0.08, TITLES[example.kind], **style)
            axes = canvas.axes(LABEL_WIDTH, top, WIDTH - LABEL_WIDTH - 0.2, PLOT_HEIGHT)
            _draw_example(axes, example, longest)
            if row == len(examples) - 1:
                axes.set_xlabel("Steps of one env, in order", labelpad=12)
        return canvas.png()


def _draw_example(axes: Axes, example: EditExample, longest: int) -> None:
    axes.set(xlim=(-0.5, longest - 0.5), ylim=(0, 1), xticks=[], yticks=[])
    axes.spines["left"].set_visible(False)
    axes.spines["bottom"].set_bounds(-0.5, len(example.steps) - 0.5)
    tallest = max([1.0, *(step.change or 0 for step in example.steps)])
    for position, step in enumerate(example.steps):
        _draw_step(axes, position, step, tallest)
        if step.is_edited:
            axes.plot(position, -0.14, "^", color=INK, markersize=5, clip_on=False)
        if step.boundary:
            is_rollout = step.boundary == "rollout"
            axes.axvline(position + 0.5, color=INK, linewidth=1.2, ls=":" if is_rollout else "-")
            label = "end of rollout" if is_rollout else step.boundary
            axes.text(position + 0.5, 1.03, label, ha="center", va="bottom", size=8, color=MUTED)
    if example.kind in (EditKind.TRUNCATED_OBSERVATION, EditKind.TERMINAL_OBSERVATION):
        axes.plot(example.position + 0.5, -0.14, "^", color=INK, markersize=5, clip_on=False)


def _draw_step(axes: Axes, position: int, step: ShownStep, tallest: float) -> None:
    if step.expectation != "never":
        axes.bar(position, 1, 0.94, **(MUST if step.expectation == "must" else MAY))
    if step.change is None:
        axes.plot(position, 0.12, ".", color=MUTED)
        return
    color = FAULT if step.is_faulty else MEASURED
    axes.bar(position, max(0.95 * step.change / tallest, 0.03), 0.5, color=color)
    if step.is_faulty:
        style = {"markersize": 11, "markeredgecolor": "white", "markeredgewidth": 1.2}
        axes.plot(position, 0.5, "X", color=FAULT, **style)  # type: ignore[arg-type]


def _draw_legend(canvas: Canvas) -> None:
    entries = {
        "edited": Line2D([], [], marker="^", color=INK, linestyle=""),
        "must change": Patch(**MUST),
        "may change": Patch(**MAY),
        "measured change": Patch(color=MEASURED),
        "fault": Line2D([], [], marker="X", markersize=8, color=FAULT, linestyle=""),
        "not in a batch": Line2D([], [], marker=".", color=MUTED, linestyle=""),
    }
    canvas.figure.legend(
        entries.values(), entries.keys(), loc="lower center", ncols=len(entries), frameon=False
    )

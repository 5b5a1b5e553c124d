"""Show the noise analysis of a baseline: a table, warnings, recommended settings and a figure."""

import json
import math
from pathlib import Path

import numpy as np
from rich.console import Console

from harness.base.files import write_atomically
from harness.base.text import counted, number, percent, shorten, shorten_apart, wrap
from harness.judging.inference import MOST_SEEDS
from harness.judging.noise import CaseNoise, Cost, NoiseAnalysis
from harness.judging.scores import FINAL
from harness.report import sections
from harness.report.drawing import MUTED, Canvas, draw_seeds_and_mean, house_style, label_ticks
from harness.report.messages import message
from harness.report.tables import COLOURS
from harness.report.terminal import print_block

ANSWERS = {True: "yes", False: "no", None: "-"}
HEADINGS = {
    True: "The suite needs no change. These lines are already in effect",
    False: "Recommended settings. Put them in the suite file, above any [table]",
}
MAX_PANELS, COLUMNS = 18, 3
WIDTH, HEADER, PANEL_HEIGHT, FOOTER = 10.5, 1.1, 2.55, 0.45


def print_noise_analysis(analysis: NoiseAnalysis, console: Console) -> None:
    columns = (
        *("Case", "Seeds", "Final score", "Learned", "Repeats", "Spread", "Two peaks"),
        *("To pass", f"To catch a {analysis.drop:.0%} drop"),
    )
    blocks: list[sections.Block] = [
        f"\nBaseline: {analysis.label}",
        sections.TableBlock(columns, list(map(_row, analysis.cases))),
        "Spread is the standard deviation over seeds. The last two columns give the number of runs "
        "of the head that reach that verdict nine times in ten, and their total time. A check "
        'often stops sooner. With gate = "suite" it can need fewer runs, but a pass always needs '
        "eight. If it needs more seeds than the baseline has, it runs the base too.",
        headline(analysis),
        *(message(finding) for finding in analysis.findings),
    ]
    for block in blocks:
        print_block(block, console)
    if analysis.to_pass:
        console.print(f"{HEADINGS[analysis.is_followed]}:\n")
        console.print("\n".join(toml_lines(analysis)), soft_wrap=True)


def headline(analysis: NoiseAnalysis) -> str:
    """Return the sentence that says how many runs a pass would take."""
    if not analysis.to_pass:
        return "No case has two different finished seeds, so there is nothing to analyze yet."
    advised = f"A pass takes {cost_text(analysis.to_pass, 'about ')}"
    if analysis.is_followed or analysis.to_pass == analysis.to_pass_now:
        return f"{advised}."
    if not analysis.to_pass_now:
        return (
            f"{advised} with the recommended settings. At present every case is watched, so "
            "nothing can pass."
        )
    now = cost_text(analysis.to_pass_now, "about ")
    return f"{advised} with the recommended settings, and {now} with the suite's present settings."


def toml_lines(analysis: NoiseAnalysis) -> list[str]:
    lines = [
        f"gate = {_quoted(analysis.gate)}",
        f"watch = [{', '.join(map(_quoted, analysis.watch))}]",
    ]
    lines += [
        f"score_ranges.{_quoted(case)} = [{low:.12g}, {high:.12g}]"
        for case, (low, high) in analysis.score_ranges.items()
    ]
    return lines


def spread_text(case: CaseNoise) -> str:
    return "{} (area {})".format(*map(percent, case.spreads)) if case.spreads else "-"


def cost_text(cost: Cost | None, hedge: str = "") -> str:
    if not cost:
        return "-"
    if cost.most_seeds >= MOST_SEEDS:
        return f"over {MOST_SEEDS:,} runs"
    runs = hedge + counted(cost.runs, "run")
    if cost.minutes is None:
        return runs
    if cost.minutes >= 120:
        return f"{runs} ({cost.minutes / 60:,.0f} h)"
    minutes = f"{cost.minutes:.0f}" if cost.minutes >= 10 else f"{max(cost.minutes, 0.1):.1f}"
    return f"{runs} ({minutes} min)"


def _row(case: CaseNoise) -> list[str]:
    runs, peaks = case.runs, "no" if case.spreads else "-"
    if case.peaks:
        low, high, low_seeds = case.peaks
        peaks = (
            f"yes ({low_seeds} at {number(low)}, {len(runs.good) - low_seeds} at {number(high)})"
        )
    return [
        case.name,
        f"{len(runs.good)}" + (f" ({len(runs.failed)} failed)" if runs.failed else ""),
        number(runs.scores[:, FINAL].mean()) if len(runs.scores) else "-",
        ANSWERS[case.learned],
        ANSWERS[case.repeats],
        spread_text(case),
        peaks,
        cost_text(case.to_pass),
        cost_text(case.to_catch),
    ]


def _quoted(text: str) -> str:
    """Quote text for TOML, whose basic strings have the same syntax as JSON's."""
    return json.dumps(text, ensure_ascii=False)


def write_noise_figure(analysis: NoiseAnalysis, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with house_style():
        write_atomically(folder / "baseline.png", _draw(analysis).png())
    return folder / "baseline.png"


def _draw(analysis: NoiseAnalysis) -> Canvas:
    cases = sorted(analysis.cases, key=lambda case: -max(case.spreads, default=math.inf))
    shown = cases[:MAX_PANELS]
    columns = min(COLUMNS, len(shown))
    height = HEADER + PANEL_HEIGHT * math.ceil(len(shown) / columns) + FOOTER
    canvas = Canvas(WIDTH, height, dpi=110)
    canvas.text(0.25, 0.18, f"Baseline: {shorten(analysis.label, 65)}", size=14, weight="bold")
    canvas.text(0.25, 0.52, "\n".join(wrap(headline(analysis), 120, 2)), size=10.5)

    width = (WIDTH - 0.25) / columns
    names = shorten_apart([case.name for case in shown], int(10 * width))
    for position, (case, name) in enumerate(zip(shown, names, strict=True)):
        row, column = divmod(position, columns)
        left, top = 0.25 + column * width, HEADER + row * PANEL_HEIGHT
        colour = COLOURS["inconclusive" if case.case in analysis.watch else "pass"]
        canvas.text(left, top, name, weight="bold")
        canvas.text(left, top + 0.2, _caption(case, analysis), color=MUTED, size=8.5)
        _draw_seeds(canvas, case, (left + 0.5, top + 0.75), width - 0.8, colour)

    footer = "Widest spread first. Thin lines are seeds, by step; dots are their final scores."
    if len(cases) > len(shown):
        footer += f" The table has {len(cases) - len(shown)} more."
    canvas.text(0.25, height - FOOTER + 0.15, footer, color=MUTED, size=8.5)
    return canvas


def _caption(case: CaseNoise, analysis: NoiseAnalysis) -> str:
    remarks = {
        "watch it": case.case in analysis.watch,
        f"{len(case.runs.failed)} failed": case.runs.failed,
        "no learning": case.learned is False,
        "two peaks": case.peaks,
        "does not repeat": case.repeats is False,
        "needs a range": case.score_range,
    }
    spread = [f"Spread {spread_text(case)}"] if case.spreads else []
    facts = ", ".join([*spread, *filter(remarks.get, remarks)])
    lines = [shorten(facts, 55)]
    if case.to_pass:
        lines.append(f"To pass alone: {cost_text(case.to_pass)}")
        lines.append(f"To catch a {analysis.drop:.0%} drop: {cost_text(case.to_catch)}")
    return "\n".join(lines)


def _draw_seeds(
    canvas: Canvas, case: CaseNoise, corner: tuple[float, float], width: float, colour: str
) -> None:
    (left, top), height, strip = corner, PANEL_HEIGHT - 1.15, 0.35
    if not len(case.runs.scores):
        canvas.text(left, top + height / 2, "no curves to draw", color=MUTED)
        return
    curves = canvas.axes(left, top, width - strip, height)
    draw_seeds_and_mean(curves, case.runs.steps, case.runs.curves, color=colour, linewidth=2)
    dots = canvas.axes(left + width - strip, top, strip, height, sharey=curves, xlim=(-1.6, 1.6))
    finals = case.runs.scores[:, FINAL]
    dots.plot(np.linspace(-1, 1, len(finals)), finals, "o", color=colour, alpha=0.6, markersize=3)
    dots.set_axis_off()
    label_ticks(curves.xaxis)
    label_ticks(curves.yaxis)

"""lockstep.png: how far the sides were apart at each update, against the band of rounding."""

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from harness.base.text import shorten, shorten_apart, wrap
from harness.base.verdicts import SYMBOLS
from harness.judging.computation import Computation
from harness.judging.verdict import decide
from harness.report.computation import reasons, sentence
from harness.report.content import Report
from harness.report.drawing import INK, MUTED, SHADE, Canvas, house_style, label_ticks
from harness.report.tables import COLOURS

WIDTH, EDGE, LINE, PANEL = 9.0, 0.25, 0.19, 2.3
EQUAL = 1e-10  # where a log scale shows zero
LARGEST = 1e3


def lockstep_figure(report: Report) -> bytes:
    """Draw lockstep's result as a PNG."""
    computation = report.computation
    assert computation
    verdict, text = report.verdict, report.sentence
    if report.result.has_statistics:  # the report's verdict is then about the scores
        text = sentence(computation)
        verdict = "inconclusive" if computation.is_same else decide(None, computation).verdict
    lines = wrap(text, 100, 3)
    causes = [
        line
        for reason in reasons(computation)
        for line in wrap(f"{reason.label}: {reason.plain_text}", 112, 2)
    ]
    before, after = shorten_apart([report.before, report.after], 95)
    footer = [f"Before: {before}", f"After: {after}"]
    if computation.trail:
        case, seed = computation.slots[0]
        footer.append(
            f"Seed {seed} of {shorten(case, 40)}. Each point is the relative difference that one "
            "update made. Shaded is what rounding may explain."
        )

    top = 0.7 + LINE * (len(lines) + len(causes)) + 0.1 * bool(causes)
    bottom = top + (PANEL + 0.75) * bool(computation.trail)
    with house_style():
        canvas, colour = Canvas(WIDTH, bottom + 0.16 * len(footer) + 0.2, dpi=120), COLOURS[verdict]
        headline = f"{SYMBOLS[verdict]} {verdict.capitalize()}"
        canvas.text(EDGE, 0.15, headline, size=21, weight="bold", color=colour)
        canvas.text(EDGE, 0.57, "\n".join(lines), size=11)
        canvas.text(EDGE, 0.65 + LINE * len(lines), "\n".join(causes), size=9.5, linespacing=1.4)
        quantities = _quantities(computation) if computation.trail else []
        step = (WIDTH - 0.95) / max(1, len(quantities))
        for index, quantity in enumerate(quantities):
            axes = canvas.axes(0.85 + index * step, top + 0.25, step - 0.22, PANEL)
            _draw(axes, computation, quantity, colour, quantities)
            axes.tick_params(labelleft=not index)
        canvas.text(EDGE, bottom + 0.08, "\n".join(footer), size=9, color=MUTED, linespacing=1.3)
        return canvas.png()


def _quantities(computation: Computation) -> list[str]:
    first = computation.first_difference
    usual = ["loss", "gradient", "update"]
    own = [first.quantity] if first and first.size and first.quantity in computation.limits else []
    return [*(quantity for quantity in own if quantity not in usual), *usual]


def _draw(
    axes: Axes, computation: Computation, quantity: str, colour: str, shown: list[str]
) -> None:
    updates = [point.update for point in computation.trail]
    sizes = [min(max(point.sizes.get(quantity, 0), EQUAL), LARGEST) for point in computation.trail]
    highest = max(point.sizes.get(name, 0) for point in computation.trail for name in shown)
    axes.set(yscale="log", ylim=(EQUAL / 3, 10 * min(max(highest, 1e-2), LARGEST)))
    axes.axhspan(EQUAL / 3, computation.limits[quantity], color=SHADE, zorder=0)
    axes.plot(updates, sizes, "o", color=colour, markersize=4 if len(updates) < 60 else 2)
    first = computation.first_difference
    if first and first.update:
        axes.axvline(first.update, color=INK, linewidth=0.8, linestyle=":", zorder=1)
    title = "Update, given the same gradient" if quantity == "update" else quantity.capitalize()
    axes.set_title(title, loc="left", size=10, weight="bold", pad=4)
    axes.set_xlabel("update", labelpad=1)
    axes.set_xlim(-0.03 * updates[-1], max(4, 1.03 * updates[-1]))
    label_ticks(axes.xaxis)
    axes.yaxis.set_major_locator(LogLocator(100, numticks=20))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(lambda size, _: "equal" if size < 2 * EQUAL else f"{size:.0e}")

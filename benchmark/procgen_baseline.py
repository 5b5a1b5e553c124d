"""Plot ppo.py's starpilot runs over OpenAI's published ones.

    python -m benchmark.procgen_baseline OURS 'DATA/easy-all-run{seed}/*starpilot.csv' OUT.png

OURS is a tag or a folder. DATA is results/ of github.com/openai/train-procgen.
"""

import sys
from pathlib import Path

import numpy as np

from harness.base.metrics import MetricChoice
from harness.base.runs import Curve
from harness.report.drawing import BEFORE, DASHES, MUTED, Canvas, house_style
from harness.report.tables import COLOURS
from harness.sources.options import ReadOptions
from harness.sources.sides import read_side

ROLLOUT = 64 * 256


def as_baselines_logs(curve: Curve) -> Curve:
    """Smooth a curve as Baselines logs it: the mean of the last 100 episodes at each rollout."""
    steps = ROLLOUT * np.arange(1, np.ceil(curve.steps[-1] / ROLLOUT) + 1)
    ends = np.searchsorted(curve.steps, steps, side="right")
    return Curve(steps, np.array([curve.values[max(0, end - 100) : end].mean() for end in ends]))


def curves_of(side: str, metric: str | None) -> list[Curve]:
    runs = read_side(side, ReadOptions(), MetricChoice.of(metric, None, None)).runs
    return [curve for run in runs for curve in run.curves.values()]


def main(ppo_side: str, openai_side: str, out: str) -> None:
    ppo_curves = [as_baselines_logs(curve) for curve in curves_of(ppo_side, None)]
    openai_curves = curves_of(openai_side, "eprewmean")
    end = min(curve.steps[-1] for curve in ppo_curves)
    with house_style():
        canvas = Canvas(7, 3.8, dpi=130)
        canvas.text(
            0.15,
            0.12,
            "PPO on starpilot (easy, all levels), published settings",
            size=12,
            weight="bold",
        )
        axes = canvas.axes(0.65, 0.5, 6.1, 2.5)
        for name, curves, colour, dashes in (
            ("OpenAI", openai_curves, BEFORE, DASHES),
            ("ours", ppo_curves, COLOURS["pass"], "-"),
        ):
            shown = [Curve(c.steps[c.steps <= end], c.values[c.steps <= end]) for c in curves]
            lines = [
                axes.plot(c.steps / 1000, c.values, color=colour, linestyle=dashes)[0]
                for c in shown
            ]
            lines[0].set_label(f"{name}, {len(curves)} run{'s' * (len(curves) > 1)}")
            last, last_three = ([f"{c.values[-n:].mean():.2f}" for c in shown] for n in (1, 3))
            print(
                f"{name} at {end:,.0f} steps: {', '.join(last)}; last three rollouts: "
                f"{', '.join(last_three)}"
            )
        axes.set(xlabel="thousand steps", ylabel="return, last 100 episodes")
        axes.legend(frameon=False)
        canvas.text(
            0.15,
            3.55,
            "OpenAI's runs: openai/train-procgen at 1a2ae21 (MIT licence).",
            color=MUTED,
            size=9,
        )
        Path(out).write_bytes(canvas.png())


if __name__ == "__main__":
    main(*sys.argv[1:])

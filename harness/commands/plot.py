"""Draw any number of sides, without a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.base.errors import UserError
from harness.base.metrics import MetricChoice, with_score_range
from harness.base.runs import Side
from harness.base.text import counted, listing
from harness.judging.overview import Overview, survey
from harness.sources.options import ReadOptions
from harness.sources.sides import read_side


def plot(
    sources: Sequence[str],
    labels: Sequence[str],
    options: ReadOptions,
    choice: MetricChoice,
    score_ranges: Mapping[str, tuple[float, float]],
) -> Overview:
    if len(labels) != len(sources):
        raise UserError(
            f"--labels has {counted(len(labels), 'name')} for {counted(len(sources), 'side')}. "
            "Give one for each, in the same order."
        )
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise UserError(f"Two sides are called {repeated[0]!r}. Give each once, or use --labels.")
    sides = [
        replace(read_side(source, options, choice), label=label)
        for source, label in zip(sources, labels, strict=True)
    ]
    # As in `compare`, one command a side pairs up under any names.
    if all(len({run.command_name for run in side.runs}) == 1 for side in sides):
        sides = list(map(_without_command_name, sides))
    known = {name for side in sides for run in side.runs for name in (run.case, run.env_id)}
    if strangers := score_ranges.keys() - known:
        raise UserError(
            f"--score-range names {min(strangers)!r}, which no side has. They have: "
            f"{listing(sorted(known))}."
        )
    return survey([_with_ranges(side, score_ranges) for side in sides], options.wall_time)


def _without_command_name(side: Side) -> Side:
    metrics = {run.env_id: side.metrics[run.case] for run in side.runs}
    return replace(side, runs=[replace(run, command_name="") for run in side.runs], metrics=metrics)


def _with_ranges(side: Side, ranges: Mapping[str, tuple[float, float]]) -> Side:
    metrics = {
        case: with_score_range(side.metrics[case], ranges.get(case) or ranges.get(run.env_id))
        for case, (run, *_) in side.by_case().items()
    }
    return replace(side, metrics=metrics)

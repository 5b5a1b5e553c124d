"""The `compare` and `plot` commands, which work on runs that already exist."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from harness.base.errors import UserError
from harness.base.findings import CheckDisagrees
from harness.base.keys import validated
from harness.base.metrics import MetricChoice, with_score_range
from harness.base.runs import Side
from harness.base.suite import Policy, Suite
from harness.base.text import counted, listing
from harness.judging.overview import Overview, survey
from harness.judging.policy import policy_for
from harness.judging.sides import judge
from harness.report.content import Report, describe
from harness.sources.choice import OnProgress, choose_curves
from harness.sources.options import ReadOptions
from harness.sources.sides import SideLike, load_side, read_side
from harness.store.store import Store


class Source(NamedTuple):
    """One side of `compare`: where its runs are, how to read them, and its own metric names."""

    side: SideLike
    options: ReadOptions
    own_keys: Sequence[str]


def compare_sources(
    before: Source,
    after: Source,
    choice: MetricChoice,
    keys: Mapping[str, Any],
    on_progress: OnProgress | None = None,
) -> Report:
    """Read two sides, judge them, and return the report.

    `keys` has values for the suite settings `score_ranges`, `gate`, `guard` and `watch`. A value of
    None leaves that setting as the runs' suite had it.
    """
    first, second = choose_curves(
        load_side(before.side, "before", before.options),
        load_side(after.side, "after", after.options),
        choice,
        (before.own_keys, after.own_keys),
        on_progress,
    )
    result = judge(*_with_keys(first, second, keys))
    hashes = first.experiment_hash, second.experiment_hash
    checked = all(hashes) and Store.here().check_verdict(*hashes)
    if checked and checked != result.verdict:
        result = result.with_finding(CheckDisagrees(verdict=checked))
    return describe(result)


def _with_keys(before: Side, after: Side, keys: Mapping[str, Any]) -> tuple[Side, Side, Policy]:
    """Apply the given suite settings to two sides, and return the sides and their policy."""
    given = {key: value for key, value in keys.items() if value is not None}
    if "watch" in given:
        given["watch"] = [given["watch"]] if isinstance(given["watch"], str) else [*given["watch"]]
    if "score_ranges" in given:
        given["score_ranges"] = {k: tuple(map(float, r)) for k, r in given["score_ranges"].items()}
    settings = validated(Suite, given, lambda key: f"`{key}`")
    env_ids = {run.case: run.env_id for run in (*before.runs, *after.runs)}
    names = {*env_ids, *env_ids.values()}
    if settings.score_ranges and not names & settings.score_ranges.keys():
        raise UserError(
            f"The score ranges name none of the environments, which are: {listing(sorted(names))}."
        )
    if unknown := set(settings.watch) - names:
        raise UserError(
            f"There is no case {min(unknown)!r} to watch. The cases are: {listing(env_ids)}."
        )

    watch = [case for case, env_id in env_ids.items() if {case, env_id} & set(settings.watch)]

    def with_keys(side: Side) -> Side:
        metrics = {}
        for case, case_metrics in side.metrics.items():
            score_range = settings.score_ranges.get(case) or settings.score_ranges.get(
                env_ids[case]
            )
            metrics[case] = with_score_range(case_metrics, score_range)
        return replace(side, metrics=metrics)

    overrides: dict[str, Any] = {
        "gate": settings.gate,
        "guard": settings.guard,
        "watch": tuple(watch),
    }
    policy = replace(
        policy_for(before, after), **{k: v for k, v in overrides.items() if k in given}
    )
    return with_keys(before), with_keys(after), policy


def plot(
    sources: Sequence[str],
    labels: Sequence[str],
    options: ReadOptions,
    choice: MetricChoice,
    score_ranges: Mapping[str, tuple[float, float]],
) -> Overview:
    """Read any number of sides, and summarize them without a verdict."""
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
    # As in `compare`, sides with one command each are paired whatever the commands are called.
    if all(len({run.command_name for run in side.runs}) == 1 for side in sides):
        sides = list(map(_without_command_name, sides))
    names = {name for side in sides for run in side.runs for name in (run.case, run.env_id)}
    if unknown := score_ranges.keys() - names:
        raise UserError(
            f"--score-range names {min(unknown)!r}, which no side has. They have: "
            f"{listing(sorted(names))}."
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

"""Checks that need both sides: which cases correspond, and whether their steps are comparable."""

import itertools
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.base.findings import (
    AbandonedAttempts,
    Finding,
    InputLeftOut,
    PackagesDiffer,
    ReturnFromMonitor,
    StepColumn,
    StepsAreRows,
)
from harness.base.metrics import DEFAULT_METRIC, fold
from harness.base.runs import Curve, Run, Side
from harness.base.text import counted, number
from harness.sources.formats.common import EPISODE_LENGTHS, ROWS, AmbiguityError, counts_iterations
from harness.sources.identity import UNNAMED_ENV
from harness.sources.logs import CurveOrigin, Curves
from harness.sources.options import REPEATS_ARE_SEEDS, with_filter
from harness.sources.paths import gym_id, without_algorithm

# Two runs count as equally long if the shorter reaches this fraction of the longer's last step.
SAME_LENGTH_FRACTION = 0.95


class ScoredCurve(NamedTuple):
    """One run's curve for a scored metric, with the side and the file that it came from."""

    side_index: int
    run: Run
    curve: Curve
    origin: CurveOrigin

    @property
    def last_step(self) -> float:
        return self.curve.steps[-1]


# Matching the names of cases


def match_case_names(base: Side, head: Side) -> tuple[Side, Side]:
    """Rename environments and commands so that corresponding cases have one name on both sides."""
    base, head = _remove_algorithms_from_envs(base, head)
    base, head = _fill_in_unnamed_env(base, head)
    return _match_command_names(base, head)


def _remove_algorithms_from_envs(base: Side, head: Side) -> tuple[Side, Side]:
    """Pair up environments such as `SAC-Hopper-v2` and `TD3-Hopper-v2`, as `Hopper-v2`.

    If the names differ by a first word that is not a recognized algorithm, ask for a path pattern.
    """
    base_envs, head_envs = _env_ids(base), _env_ids(head)
    if base_envs & head_envs or all(run.folder for run in (*base.runs, *head.runs)):
        return base, head
    short_base, short_head = (set(map(without_algorithm, envs)) for envs in (base_envs, head_envs))
    stay_distinct = len(short_base) == len(base_envs) and len(short_head) == len(head_envs)
    if short_base & short_head and stay_distinct:

        def shorten_env(run: Run) -> Run:
            return replace(run, env_id=without_algorithm(run.env_id))

        return _rename_cases(base, shorten_env), _rename_cases(head, shorten_env)
    for base_env, head_env in itertools.product(sorted(base_envs), sorted(head_envs)):
        endings = {base_env, base_env.partition("-")[2]} & {head_env, head_env.partition("-")[2]}
        if env_id := next(filter(gym_id, sorted(endings)), None):
            prefix = max(base_env, head_env, key=len).removesuffix(env_id)
            raise AmbiguityError(
                f"The sides share no environment: {base.label} has {base_env}, and {head.label} "
                f"has {head_env}. If both are {env_id}, name each side with a path pattern that "
                f"marks the environment, in the form 'logs/{prefix}{{env_id}}/*'."
            )
    return base, head


def _fill_in_unnamed_env(base: Side, head: Side) -> tuple[Side, Side]:
    """Give logs that name no environment the other side's environment, if it has exactly one."""
    base_envs, head_envs = _env_ids(base), _env_ids(head)
    named_envs = (base_envs | head_envs) - {UNNAMED_ENV}
    has_one_env_each = len(base_envs) == len(head_envs) == 1
    if not has_one_env_each or base_envs == head_envs or len(named_envs) != 1:
        return base, head
    (env_id,) = named_envs

    def name_env(run: Run) -> Run:
        return replace(run, env_id=env_id)

    return _rename_cases(base, name_env), _rename_cases(head, name_env)


def _match_command_names(base: Side, head: Side) -> tuple[Side, Side]:
    """Give corresponding commands the same name on both sides.

    If each side has only one command, the two correspond whatever they are called. Otherwise, a
    command without a name takes the name of an identical command.
    """
    base_names, head_names = ({run.command_name for run in side.runs} for side in (base, head))
    if base_names == head_names:
        return base, head
    named_runs = (run for run in (*base.runs, *head.runs) if run.command_name)
    names_by_command = {(run.env_id, _command_of(run)): run.command_name for run in named_runs}

    def name_command(run: Run) -> Run:
        if len(base_names) == len(head_names) == 1:
            return replace(run, command_name="")
        command = _command_of(run)
        name = names_by_command.get((run.env_id, command), "") if command else ""
        return replace(run, command_name=run.command_name or name)

    return _rename_cases(base, name_command), _rename_cases(head, name_command)


def _env_ids(side: Side) -> set[str]:
    return {run.env_id for run in side.runs}


def _command_of(run: Run) -> str | None:
    """Return a run's command line or, for external logs, its algorithm or experiment name."""
    flags = run.facts.get("flags", {})
    return run.facts.get("command", {}).get("command") or flags.get("algo") or flags.get("exp_name")


def _rename_cases(side: Side, rename: Callable[[Run], Run]) -> Side:
    """Apply `rename` to each run, and update the case names in the side's metrics and policy."""
    runs = list(map(rename, side.runs))
    new_names = {old.case: new.case for old, new in zip(side.runs, runs, strict=True)}
    metrics = {new_names[case]: case_metrics for case, case_metrics in side.metrics.items()}
    policy = side.policy
    if policy:
        watched = tuple(new_names[case] for case in policy.watch if case in new_names)
        policy = replace(policy, watch=watched)
    return replace(side, runs=runs, metrics=metrics, policy=policy)


# Choosing and validating the step axis


def common_step_columns(sides: Sequence[Side]) -> dict[str, str]:
    """Return the step column to read each case with, for the cases whose runs must be reread."""
    columns_by_case: dict[str, str] = {}
    for (case, position), curves in _scored_curves(sides).items():
        is_main_metric = position == 0
        if not is_main_metric or any(scored.origin.is_step_named for scored in curves):
            continue
        current_columns = {scored.origin.step_key for scored in curves}
        candidates = _counters_in_every_run(curves)
        # Environment steps are comparable even under different column names, so runs that all
        # count them do not fall back to a shared iteration counter.
        may_use_iterations = any(map(counts_iterations, current_columns))
        allowed = (name for name in candidates if may_use_iterations or not counts_iterations(name))
        column = next(allowed, None)
        # If seeds end at different steps but the same iteration, the budget was in iterations.
        if _seeds_end_at_different_steps(curves):
            ending_together = (
                name
                for name in candidates
                if len({scored.origin.counters[name] for scored in curves}) == 1
            )
            column = next(ending_together, column)
        if column and current_columns != {column}:
            columns_by_case[case] = column
    return columns_by_case


def validate_and_annotate(sides: list[Side]) -> list[Side]:
    """Refuse curves whose steps are ambiguous, and add findings on how each side was read."""
    for curves in _scored_curves(sides).values():
        _require_comparable_axes(curves)
        _require_same_logging_rate(curves)
        _require_one_run_in_each_table(curves, sides)
        _require_restarts_to_be_reruns(curves)
    return [
        replace(side, findings=[*side.findings, *_reading_findings(side)])
        for side in _read_all_series_of_duplicates(sides)
    ]


def _scored_curves(sides: Sequence[Side]) -> dict[tuple[str, int], list[ScoredCurve]]:
    """Group the scored curves of all sides by case and by the metric's position in its list."""
    groups = defaultdict(list)
    for side_index, side in enumerate(sides):
        for run in side.runs:
            origins, default_origin = Curves.of(run.curves).origins, CurveOrigin(run.case, "step")
            for position, key in enumerate(metric.key for metric in side.metrics[run.case]):
                if key in run.curves:
                    origin = origins.get(key, default_origin)
                    scored = ScoredCurve(side_index, run, run.curves[key], origin)
                    groups[run.case, position].append(scored)
    return groups


def _counters_in_every_run(curves: list[ScoredCurve]) -> list[str]:
    """Return the columns that could be the step in all of these curves, most preferred first."""
    names = curves[0].origin.counters
    return [name for name in names if all(name in scored.origin.counters for scored in curves)]


def _seeds_end_at_different_steps(curves: list[ScoredCurve]) -> bool:
    """Return whether the last steps of the runs on any one side differ by more than 1%."""
    last_steps = defaultdict(list)
    for scored in curves:
        last_steps[scored.side_index].append(scored.last_step)
    return any(min(steps) < 0.99 * max(steps) for steps in last_steps.values())


def _require_comparable_axes(curves: list[ScoredCurve]) -> None:
    """Refuse to compare iterations with another kind of step, unless both end at the same value."""
    by_iteration = next((c for c in curves if counts_iterations(c.origin.step_key)), None)
    if not by_iteration or all(scored.origin.is_step_named for scored in curves):
        return
    for other in curves:
        shorter, longer = sorted([by_iteration.last_step, other.last_step])
        is_same_column = fold(other.origin.step_key) == fold(by_iteration.origin.step_key)
        if is_same_column or shorter >= SAME_LENGTH_FRACTION * longer:
            continue
        pair = sorted((by_iteration, other), key=lambda scored: scored.side_index)
        base_key, head_key = (shlex.quote(scored.origin.step_key) for scored in pair)
        alternative = ""
        if by_iteration.origin.step_key == ROWS and other.origin.counters:
            alternative = " or, if both were logged equally often, add --step-key rows"
        elif by_iteration.side_index != other.side_index and not by_iteration.run.folder:
            alternative = (
                " or, if the two count the same thing, add "
                f"--before-step-key {base_key} --after-step-key {head_key}"
            )
        axes = (f"{scored.origin.path} counts {scored.origin.step_key}" for scored in pair)
        raise AmbiguityError(
            f"The runs measure progress differently: {', and '.join(axes)}. Give both a column "
            f"`step`{alternative}."
        )


def _require_same_logging_rate(curves: list[ScoredCurve]) -> None:
    """Refuse to use row numbers as steps if a counter shows that runs logged at different rates."""
    if not all(scored.origin.step_key == ROWS for scored in curves):
        return
    for column in _counters_in_every_run(curves)[:1]:
        rates = [scored.origin.counters[column] / scored.last_step for scored in curves]
        if min(rates) < 0.8 * max(rates):
            raise AmbiguityError(
                f"The rows of {curves[0].run.case} cannot be compared by number: {column} rises by "
                f"{number(min(rates))} for each row in some runs, and by {number(max(rates))} in "
                f"others. Use --step-key {shlex.quote(column)}."
            )


def _require_one_run_in_each_table(curves: list[ScoredCurve], sides: Sequence[Side]) -> None:
    """Refuse a side's only run if it looks like a table of several runs without a seed column."""
    runs_on_side = Counter(scored.side_index for scored in curves)
    for side_index, run, curve, origin in curves:
        is_bare_table = origin.counters and not (run.seed or run.folder or origin.is_step_named)
        if not is_bare_table or runs_on_side[side_index] > 1:
            continue
        steps_repeat = 2 * len(set(curve.steps)) <= len(curve.steps)
        are_interleaved = counts_iterations(origin.step_key) and steps_repeat
        are_consecutive = origin.restart and origin.restart.reached >= curve.steps[-1]
        if are_interleaved or are_consecutive:
            flags = "--restarts continue"
            if are_interleaved:
                flags = shlex.join(["--step-key", origin.step_key])
            as_separate_runs = with_filter(sides[side_index].label, *REPEATS_ARE_SEEDS)
            raise AmbiguityError(
                f"{origin.path} has several rows for each {origin.step_key}. If they are separate "
                f"runs, say so with {as_separate_runs}. If they all belong to one run, add {flags}."
            )


def _require_restarts_to_be_reruns(curves: list[ScoredCurve]) -> None:
    """Refuse a run whose steps start again, unless its last attempt is clearly a complete rerun.

    A complete rerun gets further than the attempt before it, and as far as the other runs.
    """
    uninterrupted_ends = [scored.last_step for scored in curves if not scored.origin.restart]
    longest = max(scored.last_step for scored in curves)
    full_length = np.median(uninterrupted_ends) if uninterrupted_ends else longest
    for _, run, curve, origin in curves:
        if not origin.restart:
            continue
        last_step = curve.steps[-1]
        reached, went_back_to = origin.restart
        interval = np.median(np.diff(curve.steps)) if len(curve.steps) > 1 else 0
        was_abandoned = reached < last_step - max(interval / 2, 0.01 * last_step)
        if not was_abandoned or last_step < SAME_LENGTH_FRACTION * full_length:
            raise AmbiguityError(
                f"In {origin.path} ({run.case}, seed {run.seed}) the step goes back from "
                f"{number(reached)} to {number(went_back_to)}. If the run was resumed and counts "
                "from the start again, add --restarts continue. If the later rows replace the "
                "earlier ones, add --restarts replace. (In a suite, set `restarts`.) If these are "
                "two runs, give each its own seed."
            )


# Findings and extra data for the report


def _reading_findings(side: Side) -> Iterator[Finding]:
    """Yield findings on the choices made in reading a side, such as its step column."""
    curves = [scored for group in _scored_curves([side]).values() for scored in group]
    detected_steps = {
        scored.origin.step_key
        for scored in curves
        if not scored.origin.is_step_named or scored.origin.step_key == ROWS
    }
    for key in sorted(detected_steps - {"step", EPISODE_LENGTHS}):
        if key == ROWS:
            yield StepsAreRows()
        else:
            yield StepColumn(key, counts_iterations(key))
    monitor_runs = [scored.run for scored in curves if scored.origin.step_key == EPISODE_LENGTHS]
    if any(DEFAULT_METRIC in run.curves for run in monitor_runs):
        yield ReturnFromMonitor(key=DEFAULT_METRIC)
    restarted_runs = [scored.run for scored in curves if scored.origin.restart]
    if reruns := [f"{run.case} seed {run.seed}" for run in restarted_runs]:
        yield AbandonedAttempts(side=side.label, runs=list(dict.fromkeys(reruns)))
    if errors := [message for run in side.runs for message in Curves.of(run.curves).unread]:
        description = f"{counted(len(errors), 'log')} that cannot be read"
        yield InputLeftOut(side.label, description, errors[0])


def _read_all_series_of_duplicates(sides: Sequence[Side]) -> list[Side]:
    """Fill in `all_curves` for runs whose scored curve equals another run's.

    Only their other series can show whether such runs are really identical.
    """
    equal_curves = defaultdict(list)
    for run in (run for side in sides for run in side.runs):
        for position, curve in enumerate(run.curves.values()):
            equal_curves[run.case, position, hash(curve.values.tobytes())].append((run, curve))
    seeds_to_read, sampled_metrics = set(), set()
    for (case, position, _), group in equal_curves.items():
        seed_counts = Counter(run.seed for run, _ in group)
        seeds_on_both_sides = [seed for seed, count in seed_counts.items() if count > 1]
        is_constant = len(set(group[0][1].values)) <= 1
        if len(seed_counts) > 1 and not is_constant:  # The script may be ignoring its seed.
            seeds_to_read |= {(case, seed) for seed in seed_counts}
        elif seeds_on_both_sides and (case, position) not in sampled_metrics:
            seeds_to_read.add((case, min(seeds_on_both_sides)))
        if seeds_on_both_sides:
            sampled_metrics.add((case, position))

    def read_if_duplicate(run: Run) -> Run:
        is_duplicate = run.curves and (run.case, run.seed) in seeds_to_read
        return replace(run, all_curves=run.series(None)) if is_duplicate else run

    return [replace(side, runs=list(map(read_if_duplicate, side.runs))) for side in sides]


def with_package_finding(base: Side, head: Side) -> Side:
    """Return the head side, with a finding if the sides imported different package versions."""

    def imported_versions(side: Side) -> dict[str, set[str]]:
        versions = defaultdict(set)
        for run in side.runs:
            for name in run.imported or ():
                versions[name].add(str(run.facts["packages"].get(name)))
        return versions

    base_versions, head_versions = imported_versions(base), imported_versions(head)
    changes = [
        f"{name} {min(base_versions[name])} → {min(head_versions[name])}"
        for name in sorted(base_versions.keys() & head_versions.keys())
        if base_versions[name].isdisjoint(head_versions[name])
    ]
    package_findings = [PackagesDiffer(changes)] if changes else []
    return replace(head, findings=[*head.findings, *package_findings])

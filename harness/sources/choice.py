"""Chooses which logged metrics are scored for each case, and reads their curves."""

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.metrics import (
    DEFAULT_METRIC,
    Metric,
    MetricChoice,
    Metrics,
    are_alike_returns,
    usual_return,
    usual_returns,
    with_score_range,
)
from harness.base.runs import Run, Side
from harness.base.text import counted, listing, nearest
from harness.judging.evidence import ending
from harness.sources import agreement
from harness.sources.formats.common import AmbiguityError
from harness.sources.logs import SPEED_KEYS, Curves, UnreadableRun

# Called with a side's label, the number of its runs read so far, and its total number of runs.
OnProgress = Callable[[str, int, int], None]
KeyPair = tuple[str, str]  # The key of one metric on the base side and on the head side.


def choose_curves(
    before: Side,
    after: Side,
    choice: MetricChoice,
    own_keys: tuple[Sequence[str], Sequence[str]] = ((), ()),
    on_progress: OnProgress | None = None,
) -> tuple[Side, Side]:
    """Choose the metrics for a comparison, and return both sides with those curves read.

    The sides may log one metric under different keys, so their `metrics` correspond by position.
    `own_keys` holds the keys given with --before-metric and --after-metric.
    """
    base, head = agreement.match_case_names(before, after)
    metrics_by_case = {
        case: choice.applied_to(_suite_metrics(base.metrics.get(case), head.metrics.get(case)))
        for case in base.by_case() | head.by_case()
    }
    user_named = bool(choice.keys)
    if user_named:
        metrics_by_case = _metrics_for_each_env(metrics_by_case, [base, head])
    # A side whose key the user gave must not influence the key that is chosen for the other side.
    deciding_sides = head if own_keys[0] else base, base if own_keys[1] else head
    undecided_cases = [] if all(own_keys) else _cases_without_key(metrics_by_case)
    key_pairs = _choose_return_keys(undecided_cases, *deciding_sides)
    sides = []
    for index, side in enumerate((base, head)):
        return_keys = {case: pair[index] for case, pair in key_pairs.items()}
        keys = _SideKeys(own_keys[index], user_named, return_keys)
        sides.append(_read_side(side, metrics_by_case, keys, on_progress))
    base, head = (
        replace(side, runs=_sorted_runs(side.each_run(_with_endings, side.runs)))
        for side in _with_common_step_axis(sides)
    )
    return base, agreement.with_package_finding(base, head)


def read_curves(
    side: Side, metrics_by_case: Mapping[str, Metrics], user_named: bool = False
) -> Side:
    """Return a single side with the curves of the given metrics read.

    `user_named` says that the keys come from --metric, and not from a suite.
    """
    if user_named:
        metrics_by_case = _metrics_for_each_env(metrics_by_case, [side])
    key_pairs = _choose_return_keys(_cases_without_key(metrics_by_case), side, side)
    return_keys = {case: key for case, (key, _) in key_pairs.items()}
    side = _read_side(side, metrics_by_case, _SideKeys((), user_named, return_keys), None)
    return _with_common_step_axis([side])[0]


# Reading the curves


class _SideKeys(NamedTuple):
    """What decides the keys under which one side's metrics are read."""

    own: Sequence[str]  # given with --before-metric or --after-metric
    user_named: bool  # whether the metrics come from --metric, and not from a suite
    of_returns: Mapping[str, str]  # the episodic return's key, for each case that names no key


def _read_side(
    side: Side,
    metrics_by_case: Mapping[str, Metrics],
    keys: _SideKeys,
    on_progress: OnProgress | None,
) -> Side:
    """Return the side with every run's scored curves read, and its `metrics` filled in."""
    metrics = _metrics_with_side_keys(side, metrics_by_case, keys)
    runs: list[Run] = []
    for run in side.each_run(lambda run: _read_run(run, metrics[run.case]), side.runs):
        runs.append(run)
        if on_progress:
            on_progress(side.label, len(runs), len(side.runs))
    # A launched run that lacks its suite's metric counts as failed. In any other situation, a key
    # that no run has is a mistake in the command line.
    if keys.user_named or keys.own or not side.metrics:
        is_named = bool(keys.own) or not keys.of_returns
        _require_logged_keys(side.label, runs, metrics, is_named=is_named)
    return replace(side, runs=_sorted_runs(runs), metrics=metrics)


def _read_run(run: Run, metrics: Metrics) -> Run:
    """Return the run with its scored curves and its speed, or marked as failed if unreadable."""
    keys = [metric.key for metric in metrics]
    if not _is_usable(run) or run.curves.keys() >= set(keys):
        return run
    try:
        loaded = Curves.of(run.series(tuple(dict.fromkeys([*keys, *SPEED_KEYS]))))
        curves = loaded.only(keys)
        lacks_a_metric = len(curves) < len(keys)
        logged = run.logged
        if lacks_a_metric and not logged:  # The error message will list what the run did log.
            logged = sorted(Curves.of(run.series(None)).logged)
        if lacks_a_metric and loaded.unread:
            raise (UnreadableRun if run.folder else UserError)(loaded.unread[0])
    except UnreadableRun as error:
        return replace(run, failure=f"has logs that cannot be read: {error}")
    speeds = [
        loaded[key].values[-1] for key in SPEED_KEYS if key in loaded and len(loaded[key].values)
    ]
    if run.seconds and keys[0] in curves:
        speeds += list(curves[keys[0]].steps[-1:] / run.seconds)
    speed = run.steps_per_second or (float(speeds[0]) if speeds else None)
    return replace(run, curves=curves, logged=logged or (), steps_per_second=speed)


def _require_logged_keys(
    label: str, runs: list[Run], metrics: Mapping[str, Metrics], is_named: bool
) -> None:
    """Raise an error that lists the available keys, if no run logged one of the metrics."""
    missing = {metric.key for case_metrics in metrics.values() for metric in case_metrics}
    missing -= {key for run in runs for key in run.curves}
    logged = sorted({key for run in runs if not run.failure for key in run.logged})
    if not missing or not logged:
        return
    key = min(missing)
    problem = f"No run of {label} logged {key!r}"
    if is_named:
        problem += f". Did you mean {nearest(key, logged)!r}?"
    else:
        problem += ", or any other common name for the episodic return."
    raise UserError(
        f"{problem} In `compare`, each side can have a key of its own, with --before-metric or "
        f"--after-metric. Pick a key with --metric: {listing(logged, 40)}"
    )


def _with_common_step_axis(sides: list[Side]) -> list[Side]:
    """Read runs again where needed so that each case uses one step column, then validate them."""
    step_columns = agreement.common_step_columns(sides)

    def reread(run: Run, metrics: Metrics) -> Run:
        if run.case not in step_columns or not run.by_step:
            return run
        series = run.by_step(step_columns[run.case])
        return _read_run(replace(run, curves={}, series=series), metrics)

    sides = [
        replace(side, runs=[reread(run, side.metrics[run.case]) for run in side.runs])
        for side in sides
    ]
    return agreement.validate_and_annotate(sides)


def _with_endings(run: Run) -> Run:
    """Return the run with a record of which of its series end in NaN, which signals divergence."""
    curves = Curves()
    with contextlib.suppress(UserError):  # The scores are valid even if other series are not.
        curves = Curves.of(run.series(None)) if run.curves else curves
    ending_empty = {key for key, origin in curves.origins.items() if origin.ends_empty}
    endings = {key: ending(curve, key in ending_empty) for key, curve in curves.items()}
    return replace(run, endings=endings)


def _sorted_runs(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.case, run.seed))


# Choosing the keys of named metrics


def _suite_metrics(base: Metrics | None, head: Metrics | None) -> Metrics:
    """Return the metrics of the head's suite, or else of the base's, with either's score range."""
    metrics = head or base or (Metric(),)
    ranges = [metric.score_range for metric in (*metrics, *(base or ())) if metric.score_range]
    return with_score_range(metrics, ranges[0]) if ranges else metrics


def _cases_without_key(metrics_by_case: Mapping[str, Metrics]) -> list[str]:
    """Return the cases for which nobody named the metric, so the return's key must be detected."""
    return [case for case, metrics in metrics_by_case.items() if not all(m.key for m in metrics)]


def _metrics_for_each_env(
    metrics_by_case: Mapping[str, Metrics], sides: Sequence[Side]
) -> dict[str, Metrics]:
    """Return each case's metrics, with any environment in a key replaced by the case's own."""
    all_runs = [run for side in sides for run in side.runs]
    env_ids = {run.env_id for run in all_runs}
    adapted = {}
    for case, metrics in metrics_by_case.items():
        runs = [run for run in all_runs if run.case == case]
        by_key: dict[str, Metric] = {}
        for metric in metrics:
            key = _key_for_env(metric.key, runs, env_ids)
            if key == metric.key or key not in by_key:
                by_key[key] = metric.with_(key=key)
        adapted[case] = tuple(by_key.values())
    return adapted


def _key_for_env(key: str, runs: list[Run], env_ids: Collection[str]) -> str:
    """Return the key under which these runs, all of one environment, log a metric.

    `return_{env_id}` is filled in. `return_Hopper-v4` becomes `return_Ant-v4` for runs on Ant-v4,
    if they log the second and not the first.
    """
    own_env = runs[0].env_id
    if "{env_id}" in key:
        return key.replace("{env_id}", own_env)
    named_env = max((env_id for env_id in env_ids if env_id in key), key=len, default=own_env)
    own_key = key.replace(named_env, own_env)
    if own_key != key and not _any_run_logs(runs, key) and _any_run_logs(runs, own_key):
        return own_key
    return key


def _metrics_with_side_keys(
    side: Side, metrics_by_case: Mapping[str, Metrics], keys: _SideKeys
) -> dict[str, Metrics]:
    """Return each case's metrics under the keys that this side's logs use for them."""
    own_keys, user_named, return_keys = keys

    def side_key(case: str, runs: list[Run], position: int, metric: Metric) -> str:
        if position < len(own_keys):
            return _key_for_env(own_keys[position], runs, {run.env_id for run in side.runs})
        key = metric.key
        if user_named:
            return key
        # The two sides' suites may give the metric in this position different keys.
        launched = side.metrics.get(case, ())
        has_as_many = len(launched) == len(metrics_by_case[case])
        is_renamed = has_as_many and key not in [own.key for own in launched]
        if is_renamed and launched[position].goal == metric.goal:
            key = launched[position].key
        if not key:
            return return_keys.get(case) or _choose_return_keys([case], side, side)[case][0]
        # If only the other side's suite named the return, these logs may call it something else.
        may_be_return = position == 0 and metric.goal == "max" and not metric.timing
        if may_be_return and not launched:
            return _equivalent_key(key, replace(side, runs=runs))
        return key

    metrics = {}
    for case, runs in side.by_case().items():
        scored = metrics_by_case[case]
        if len(own_keys) > len(scored):
            raise UserError(
                f"{side.label} was given {counted(len(own_keys), 'metric')} with --before-metric "
                f"or --after-metric, but the comparison scores only {len(scored)}. Give a "
                "--metric for each, in the same order."
            )
        metrics[case] = tuple(
            metric.with_(key=side_key(case, runs, position, metric)).with_inferred_goal()
            for position, metric in enumerate(scored)
        )
    return metrics


def _equivalent_key(key: str, side: Side) -> str:
    """Return this side's key for a metric that only the other side's suite names."""
    if _any_run_logs(side.runs, key):
        return key
    for candidate in _logged_return_keys(side):
        if candidate == "value" or (usual_return([key]) and are_alike_returns(key, candidate)):
            return candidate
    return key


# Detecting the key of the episodic return


def _choose_return_keys(cases: Iterable[str], base: Side, head: Side) -> dict[str, KeyPair]:
    """Return, for each case, the key of the episodic return on each side.

    All cases of one command are scored by one kind of return, training or evaluation. A run that
    lacks it fails, instead of moving its case to the other kind.
    """
    base_runs, head_runs = base.by_case(), head.by_case()

    def sides_with_only(chosen: list[str]) -> tuple[Side, Side]:
        return (
            replace(base, runs=[run for case in chosen for run in base_runs.get(case, [])]),
            replace(head, runs=[run for case in chosen for run in head_runs.get(case, [])]),
        )

    command_names = {run.case: run.command_name for run in (*base.runs, *head.runs)}
    cases_by_command = defaultdict(list)
    for case in cases:
        cases_by_command[command_names.get(case)].append(case)
    key_pairs = {}
    for group in cases_by_command.values():
        common_keys = _best_return_keys(*sides_with_only(group))
        if len(group) == 1:
            key_pairs[group[0]] = common_keys
            continue
        for case in group:
            key_pairs[case] = _return_keys_of_case(*sides_with_only([case]), common_keys)
    return key_pairs


def _return_keys_of_case(base: Side, head: Side, common_keys: KeyPair) -> KeyPair:
    """Return one case's keys for the return, given those of the comparison as a whole."""
    has_common = _any_run_logs(base.runs, common_keys[0]), _any_run_logs(head.runs, common_keys[1])
    if all(has_common) or not (_logged_return_keys(base) or _logged_return_keys(head)):
        return common_keys
    own_keys = _best_return_keys(base, head)
    if all(map(are_alike_returns, own_keys, common_keys)):
        return own_keys
    if any(has_common):
        return common_keys
    raise AmbiguityError(
        f"{(base.runs or head.runs)[0].case} logs {own_keys[0]!r} but not {common_keys[0]!r}, "
        "by which the other environments are scored. One is the training return and the other "
        "the evaluation return, and a comparison uses one metric. Choose it with --metric, or "
        "with `metric` in the suite."
    )


def _best_return_keys(base: Side, head: Side) -> KeyPair:
    """Return a key for the return that both sides log, or else an equivalent key for each side."""
    preferred = base.return_keys[0], head.return_keys[0]
    # In the common situation, looking at one run of each side avoids parsing every file.
    if _first_run_logs(base, preferred[0]) and _first_run_logs(head, preferred[1]):
        return preferred
    base_keys, head_keys = _logged_return_keys(base), _logged_return_keys(head)
    if not base_keys or not head_keys:
        only_key = next(iter(base_keys + head_keys), DEFAULT_METRIC)
        return only_key, only_key
    # If a change stops a script from logging its return, the script must fail, and not be scored
    # by another return that it still logs.
    if _commands(base) & _commands(head):
        return base_keys[0], base_keys[0]
    if "value" not in (base_keys[0], head_keys[0]):
        for key in base_keys:
            if head_spelling := usual_return(head_keys, [key]):
                return key, head_spelling
    for base_key in base_keys:
        for head_key in head_keys:
            if are_alike_returns(base_key, head_key):
                return base_key, head_key
    raise AmbiguityError(
        f"On {base.runs[0].case}, {base.label} logs {base_keys[0]!r} and {head.label} logs "
        f"{head_keys[0]!r}. One is the training return and the other the evaluation return. To "
        f"compare them anyway, add --before-metric {shlex.quote(base_keys[0])} "
        f"--after-metric {shlex.quote(head_keys[0])}"
    )


def _logged_return_keys(side: Side) -> list[str]:
    """Return the common names for the return that any usable run logs, most preferred first."""
    usable_runs = filter(_is_usable, side.runs)
    logged = dict.fromkeys(key for run in usable_runs for key in _logged_keys(run, None))
    return usual_returns(logged, side.return_keys)


def _any_run_logs(runs: Iterable[Run], key: str) -> bool:
    """Return whether any run that finished without failing logs this key."""
    return any(key in _logged_keys(run, [key]) for run in runs if _is_usable(run))


def _first_run_logs(side: Side, key: str) -> bool:
    """Return whether the first run that finished without failing logs this key."""
    return _any_run_logs([run for run in side.runs if _is_usable(run)][:1], key)


def _is_usable(run: Run) -> bool:
    return not run.failure and not run.unfinished


def _logged_keys(run: Run, wanted: list[str] | None) -> list[str]:
    """Return the keys that a run logged. If its logs must be read, only `wanted` are looked for."""
    with contextlib.suppress(UnreadableRun):
        return [*run.logged, *run.curves] or Curves.of(run.series(wanted)).logged
    return []


def _commands(side: Side) -> set[str]:
    """Return the command lines of the side's runs. Only launched runs record one."""
    return {run.facts["command"]["command"] for run in side.runs if "command" in run.facts}

"""The one place that chooses which series of each run are judged, and reads them."""

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from harness.base import metrics as names
from harness.base.errors import UserError
from harness.base.metrics import Metric, MetricChoice, Metrics, usual_return
from harness.base.runs import Run, Side
from harness.base.text import counted, listing, nearest
from harness.judging.evidence import ending
from harness.sources import agreement
from harness.sources.formats.known import Question
from harness.sources.logs import SPEED_KEYS, Curves, UnreadableRun

OnProgress = Callable[[str, int, int], None]  # a side, the runs read, and how many there are


def choose_curves(
    before: Side,
    after: Side,
    choice: MetricChoice,
    own_keys: tuple[Sequence[str], Sequence[str]] = ((), ()),
    on_progress: OnProgress | None = None,
) -> tuple[Side, Side]:
    """Both sides with their curves read, and with `metrics` that pair up by position.

    `own_keys` are each side's names for the first metrics, if the user gave them.
    """
    before, after = agreement.with_shared_names(before, after)
    judged = {
        case: choice.applied_to(_as_launched(before.metrics.get(case), after.metrics.get(case)))
        for case in before.by_case() | after.by_case()
    }
    if choice.keys:
        judged = _metrics_for_each_env(judged, [before, after])
    # A side that was given a key of its own has no say in the other's.
    voters = after if own_keys[0] else before, before if own_keys[1] else after
    returns = returns_by_case(() if all(own_keys) else _unnamed(judged), *voters)
    sides = []
    for position, side in enumerate((before, after)):
        usual = {case: keys[position] for case, keys in returns.items()}
        sides.append(
            _read_side(side, judged, own_keys[position], bool(choice.keys), usual, on_progress)
        )
    first, second = (
        replace(side, runs=_in_order(side.each_run(_with_endings, side.runs)))
        for side in on_one_axis(sides)
    )
    return first, agreement.noting_packages(first, second)


def read_curves(side: Side, judged: Mapping[str, Metrics], user_named: bool = False) -> Side:
    judged = _metrics_for_each_env(judged, [side]) if user_named else judged
    usual = {case: key for case, (key, _) in returns_by_case(_unnamed(judged), side, side).items()}
    return on_one_axis([_read_side(side, judged, (), user_named, usual, None)])[0]


def _metrics_for_each_env(
    judged: Mapping[str, Metrics], sides: Sequence[Side]
) -> dict[str, Metrics]:
    """Return each case's metrics, with any environment in a key replaced by the case's own."""
    all_runs = [run for side in sides for run in side.runs]
    env_ids = {run.env_id for run in all_runs}
    adapted = {}
    for case, metrics in judged.items():
        runs = [run for run in all_runs if run.case == case]
        by_key: dict[str, Metric] = {}
        for metric in metrics:
            key = _key_for_env(metric.key, runs, env_ids)
            if key == metric.key or key not in by_key:
                by_key[key] = metric.with_(key=key)
        adapted[case] = tuple(by_key.values())
    return adapted


def _key_for_env(key: str, runs: list[Run], env_ids: Collection[str]) -> str:
    """Return the name under which these runs, all of one environment, log a metric.

    `return_{env_id}` is filled in. `return_Hopper-v4` becomes `return_Ant-v4` for runs on Ant-v4,
    if they log the second and not the first.
    """
    own_env = runs[0].env_id
    if "{env_id}" in key:
        return key.replace("{env_id}", own_env)
    named_env = max((env_id for env_id in env_ids if env_id in key), key=len, default=own_env)
    own_key = key.replace(named_env, own_env)
    if own_key != key and not _any_logs(runs, key) and _any_logs(runs, own_key):
        return own_key
    return key


def on_one_axis(sides: list[Side]) -> list[Side]:
    steps = agreement.shared_steps(sides)

    def again(run: Run, metrics: Metrics) -> Run:
        if run.case not in steps or not run.by_step:
            return run
        return _read(replace(run, curves={}, series=run.by_step(steps[run.case])), metrics)

    sides = [replace(s, runs=[again(run, s.metrics[run.case]) for run in s.runs]) for s in sides]
    return agreement.with_doubts_settled(sides)


def _with_endings(run: Run) -> Run:
    curves = Curves()
    with contextlib.suppress(UserError):  # the scores stand without the rest
        curves = Curves.of(run.series(None)) if run.curves else curves
    empty = {key for key, origin in curves.origins.items() if origin.ends_empty}
    return replace(run, endings={key: ending(c, key in empty) for key, c in curves.items()})


def _in_order(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.case, run.seed))


def _unnamed(judged: Mapping[str, Metrics]) -> list[str]:
    return [case for case, metrics in judged.items() if not all(metric.key for metric in metrics)]


def _read_side(
    side: Side,
    judged: Mapping[str, Metrics],
    own_keys: Sequence[str],
    user_named: bool,
    usual: Mapping[str, str],
    on_progress: OnProgress | None,
) -> Side:
    """`usual` has the return's key, for each case that names none."""
    metrics = _under_own_keys(side, judged, own_keys, user_named, usual)
    runs: list[Run] = []
    for run in side.each_run(lambda run: _read(run, metrics[run.case]), side.runs):
        runs.append(run)
        if on_progress:
            on_progress(side.label, len(runs), len(side.runs))
    # A launched run that lacks its suite's metric has failed. Any other lack is the user's slip.
    if user_named or own_keys or not side.metrics:
        _require_keys(side.label, runs, metrics, is_named=bool(own_keys) or not usual)
    return replace(side, runs=_in_order(runs), metrics=metrics)


def _as_launched(before: Metrics | None, after: Metrics | None) -> Metrics:
    """As the later suite has them, with the earlier one's score range if it gives none."""
    metrics = after or before or (Metric(),)
    ranges = [metric.score_range for metric in (*metrics, *(before or ())) if metric.score_range]
    return names.with_score_range(metrics, ranges[0]) if ranges else metrics


def _under_own_keys(
    side: Side,
    judged: Mapping[str, Metrics],
    own_keys: Sequence[str],
    user_named: bool,
    usual: Mapping[str, str],
) -> dict[str, Metrics]:
    def key_for(case: str, runs: list[Run], position: int, metric: Metric) -> str:
        if position < len(own_keys):
            return _key_for_env(own_keys[position], runs, {run.env_id for run in side.runs})
        launched, key = side.metrics.get(case, ()), metric.key
        if user_named:
            return key
        is_renamed = key not in [m.key for m in launched] and len(launched) == len(judged[case])
        if is_renamed and launched[position].goal == metric.goal:
            key = launched[position].key
        # The other side's suite named it, so these logs may have the return under their own name.
        may_differ = not launched and position == 0 and metric.goal == "max" and not metric.timing
        if not key:
            return usual.get(case) or returns_by_case([case], side, side)[case][0]
        return stand_in(key, replace(side, runs=runs)) if may_differ else key

    metrics = {}
    for case, runs in side.by_case().items():
        if len(own_keys) > len(judged[case]):
            raise UserError(
                f"{side.label} was given {counted(len(own_keys), 'metric')} of its own, and "
                f"{len(judged[case])} judged. Give a --metric for each, in the same order."
            )
        numbered = enumerate(judged[case])
        metrics[case] = tuple(
            m.with_(key=key_for(case, runs, i, m)).with_plain_goal() for i, m in numbered
        )
    return metrics


def _read(run: Run, metrics: Metrics) -> Run:
    keys = [metric.key for metric in metrics]
    if run.failure or run.unfinished or run.curves.keys() >= set(keys):
        return run
    try:
        found = Curves.of(run.series(tuple(dict.fromkeys([*keys, *SPEED_KEYS]))))
        curves = found.only(keys)
        is_lacking = len(curves) < len(keys)
        logged = run.logged or (sorted(Curves.of(run.series(None)).logged) if is_lacking else ())
        if is_lacking and found.unread:
            raise (UnreadableRun if run.folder else UserError)(found.unread[0])
    except UnreadableRun as error:
        return replace(run, failure=f"has logs that cannot be read: {error}")
    speeds = [
        found[key].values[-1] for key in SPEED_KEYS if key in found and len(found[key].values)
    ]
    if run.seconds and keys[0] in curves:
        speeds += list(curves[keys[0]].steps[-1:] / run.seconds)
    speed = run.steps_per_second or (float(speeds[0]) if speeds else None)
    return replace(run, curves=curves, logged=logged, steps_per_second=speed)


def _require_keys(
    label: str, runs: list[Run], metrics: Mapping[str, Metrics], is_named: bool
) -> None:
    missing = {metric.key for found in metrics.values() for metric in found}
    missing -= {key for run in runs for key in run.curves}
    logged = sorted({key for run in runs if not run.failure for key in run.logged})
    if not missing or not logged:
        return
    key = min(missing)
    problem = f"No run of {label} logged {key!r}"
    if is_named:
        problem += f". Did you mean {nearest(key, logged)!r}?"
    else:
        problem += ", or a return under another usual name."
    raise UserError(
        f"{problem} If only this side calls it something else, use --before-metric or "
        f"--after-metric. Pick a key with --metric: {listing(logged, 40)}"
    )


def returns_by_case(cases: Iterable[str], before: Side, after: Side) -> dict[str, tuple[str, str]]:
    """Return, for each case, the key of the return on each side.

    All cases of one command are scored by one kind of return, training or evaluation. A run that
    lacks it fails, instead of moving its case to the other kind.
    """
    runs_by_case = before.by_case(), after.by_case()

    def sides_of(chosen: list[str]) -> tuple[Side, Side]:
        old, new = ([run for c in chosen for run in runs.get(c, [])] for runs in runs_by_case)
        return replace(before, runs=old), replace(after, runs=new)

    command_of = {run.case: run.command_name for run in (*before.runs, *after.runs)}
    cases_by_command = defaultdict(list)
    for case in cases:
        cases_by_command[command_of.get(case)].append(case)
    returns = {}
    for group in cases_by_command.values():
        common_keys = _returns(*sides_of(group))
        for case in group:
            is_alone = len(group) == 1
            returns[case] = (
                common_keys if is_alone else _case_returns(*sides_of([case]), common_keys)
            )
    return returns


def _case_returns(before: Side, after: Side, common_keys: tuple[str, str]) -> tuple[str, str]:
    """Return one case's keys for the return, given those of the comparison as a whole."""
    has_common = [
        _any_logs(s.runs, key) for s, key in zip((before, after), common_keys, strict=True)
    ]
    if all(has_common) or not (_returns_logged(before) or _returns_logged(after)):
        return common_keys
    own_keys = _returns(before, after)
    if all(map(names.are_alike_returns, own_keys, common_keys)):
        return own_keys
    if any(has_common):
        return common_keys
    raise Question(
        f"{(before.runs or after.runs)[0].case} logs {own_keys[0]!r} but not {common_keys[0]!r}, "
        "by which the other environments are scored. One is the training return and the other "
        "the evaluation return, and a comparison uses one metric. Choose it with --metric, or "
        "with `metric` in the suite."
    )


def _returns(before: Side, after: Side) -> tuple[str, str]:
    """One key that both sides have, if there is one, and otherwise each side's own."""
    best = before.return_keys[0], after.return_keys[0]
    if _has(before, best[0]) and _has(after, best[1]):  # which saves reading every run's every file
        return best
    old, new = _returns_logged(before), _returns_logged(after)
    if not old or not new:
        only = next(iter(old + new), names.DEFAULT_METRIC)
        return only, only
    # A change that stops a script from logging its return must not be judged by another.
    if _commands(before) & _commands(after):
        return old[0], old[0]
    if "value" not in (old[0], new[0]):
        for key in old:
            if shared := usual_return(new, [key]):
                return key, shared
    pairs = [(first, second) for first in old for second in new]
    if alike := [pair for pair in pairs if names.are_alike_returns(*pair)]:
        return alike[0]
    raise Question(
        f"On {before.runs[0].case}, {before.label} logs {old[0]!r} and {after.label} logs "
        f"{new[0]!r}. One is the return in training and the other in evaluation. To compare them "
        f"all the same, add --before-metric {shlex.quote(old[0])} "
        f"--after-metric {shlex.quote(new[0])}"
    )


def stand_in(key: str, side: Side) -> str:
    """This side's name for a metric that the other side's suite names."""
    if _any_logs(side.runs, key):
        return key
    for own in _returns_logged(side):
        if own == "value" or (usual_return([key]) and names.are_alike_returns(key, own)):
            return own
    return key


def _returns_logged(side: Side) -> list[str]:
    """Return the usual keys for the return that any usable run logs, most preferred first."""
    logged = dict.fromkeys(key for run in _usable(side) for key in _logged(run, None))
    return names.usual_returns(logged, side.return_keys)


def _any_logs(runs: Iterable[Run], key: str) -> bool:
    """Return whether any run that finished without failing logs this key."""
    return any(key in _logged(run, [key]) for run in runs if not run.failure and not run.unfinished)


def _has(side: Side, key: str) -> bool:
    return any(key in _logged(run, [key]) for run in _usable(side)[:1])


def _usable(side: Side) -> list[Run]:
    return [run for run in side.runs if not run.failure and not run.unfinished]


def _logged(run: Run, keys: list[str] | None) -> list[str]:
    with contextlib.suppress(UnreadableRun):
        return [*run.logged, *run.curves] or Curves.of(run.series(keys)).logged
    return []


def _commands(side: Side) -> set[str]:
    return {run.facts["command"]["command"] for run in side.runs if "command" in run.facts}

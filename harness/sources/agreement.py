"""What only sides together can tell: which cases pair up, and whether their steps mean the same."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.base import notes
from harness.base.metrics import DEFAULT_METRIC
from harness.base.notes import Note
from harness.base.runs import Curve, Run, Side
from harness.base.text import counted
from harness.sources.curves import Curves, Origin
from harness.sources.formats.log import COUNTER_KEYS, EPISODE_LENGTHS, ROWS, Question, among
from harness.sources.identity import UNNAMED_ENV

SAME_END = 0.95  # of the step at which other runs end


def with_shared_names(before: Side, after: Side) -> tuple[Side, Side]:
    return _with_shared_commands(*_with_shared_env(before, after))


def _with_shared_env(before: Side, after: Side) -> tuple[Side, Side]:
    """Logs that name no environment are of the other side's, if that has only one."""
    old, new = ({run.env_id for run in side.runs} for side in (before, after))
    if {UNNAMED_ENV} not in (old, new) or len(old | new) != 2 or len(old) != len(new):
        return before, after
    (env_id,) = (old | new) - {UNNAMED_ENV}
    first, second = (_renamed(s, lambda run: replace(run, env_id=env_id)) for s in (before, after))
    return first, second


def _with_shared_commands(before: Side, after: Side) -> tuple[Side, Side]:
    """One command a side pairs up under any names; so do equal commands, if one has no name."""
    names = [{run.command_name for run in side.runs} for side in (before, after)]
    if names[0] == names[1]:
        return before, after
    known = {
        (run.env_id, _command(run)): run.command_name
        for run in (*before.runs, *after.runs)
        if run.command_name
    }

    def named(run: Run) -> Run:
        if len(names[0]) == len(names[1]) == 1:
            return replace(run, command_name="")
        name = known.get((run.env_id, _command(run)), "") if _command(run) else ""
        return replace(run, command_name=run.command_name or name)

    return _renamed(before, named), _renamed(after, named)


def _command(run: Run) -> str | None:
    """In the zoo's folders, the algorithm stands for it."""
    flags = run.facts.get("flags", {})
    return run.facts.get("command", {}).get("command") or flags.get("algo") or flags.get("exp_name")


def _renamed(side: Side, rename: Callable[[Run], Run]) -> Side:
    runs = list(map(rename, side.runs))
    cases = {old.case: new.case for old, new in zip(side.runs, runs, strict=True)}
    metrics = {cases[case]: found for case, found in side.metrics.items()}
    policy = side.policy and replace(
        side.policy, watch=tuple(cases[c] for c in side.policy.watch if c in cases)
    )
    return replace(side, runs=runs, metrics=metrics, policy=policy)


Scored = tuple[Run, Curve, Origin]


def with_doubts_settled(sides: list[Side]) -> list[Side]:
    """Raises where only the user can settle one. The sides gain notes on how they were read."""
    by_case: dict[tuple[str, int], list[Scored]] = {}
    for side in sides:
        for position, scored in _scored(side):
            by_case.setdefault((scored[0].case, position), []).append(scored)
    for found in by_case.values():
        _require_one_axis(found)
        _require_plain_reruns(found)
    return [replace(side, notes=[*side.notes, *_notes(side)]) for side in _with_twins_read(sides)]


def _scored(side: Side) -> Iterator[tuple[int, Scored]]:
    for run in side.runs:
        origins = Curves.of(run.curves).origins
        for position, metric in enumerate(side.metrics[run.case]):
            if metric.key in run.curves:
                yield (
                    position,
                    (run, run.curves[metric.key], origins.get(metric.key, Origin("", ""))),
                )


def _require_one_axis(found: list[Scored]) -> None:
    counted = [(curve, origin) for _, curve, origin in found if _counts_no_steps(origin)]
    if not counted:
        return
    most, first = max(curve.steps[-1] for curve, _ in counted), counted[0][1]
    for run, curve, origin in found:
        if not _counts_no_steps(origin) and curve.steps[-1] > 2 * max(most, len(curve.steps)):
            raise Question(
                f"{first.path} has no step, so it is read by {first.step_key}, while "
                f"{origin.path or run.case} has steps up to {curve.steps[-1]:,.0f}. Give the first "
                f"a column `step` or, if both can be read so, add "
                f"--step-key {shlex.quote(first.step_key)}."
            )


def _counts_no_steps(origin: Origin) -> bool:
    return bool(among([origin.step_key], (ROWS, *COUNTER_KEYS)))


def _require_plain_reruns(found: list[Scored]) -> None:
    """An attempt that gets further than the one before, and as far as other runs, is a rerun."""
    if not any(origin.restart for _, _, origin in found):
        return
    ends = [curve.steps[-1] for _, curve, origin in found if not origin.restart]
    full_length = np.median(ends) if ends else max(curve.steps[-1] for _, curve, _ in found)
    for run, curve, origin in found:
        if not origin.restart:
            continue
        end, (reached, went_back_to) = curve.steps[-1], origin.restart
        interval = np.median(np.diff(curve.steps)) if len(curve.steps) > 1 else 0
        was_abandoned = reached < end - max(interval / 2, 0.01 * end)
        if not was_abandoned or end < SAME_END * full_length:
            raise Question(
                f"In {origin.path} ({run.case}, seed {run.seed}) the step goes back from "
                f"{reached:,.0f} to {went_back_to:,.0f}. If the run was resumed and counts from "
                "the start again, add --restarts continue. If the later rows replace the earlier, "
                "add --restarts replace. (In a suite, that is `restarts`.) If they are two runs, "
                "give each its own seed."
            )


def _notes(side: Side) -> Iterator[Note]:
    found = [scored for _, scored in _scored(side)]
    if any(origin.step_key == ROWS for _, _, origin in found):
        yield notes.steps_are_rows()
    monitored = [run for run, _, origin in found if origin.step_key == EPISODE_LENGTHS]
    if any(DEFAULT_METRIC in run.curves for run in monitored):
        yield notes.return_from_monitor(key=DEFAULT_METRIC)
    if reruns := [f"{run.case} seed {run.seed}" for run, _, origin in found if origin.restart]:
        yield notes.abandoned_attempts(side=side.label, runs=list(dict.fromkeys(reruns)))
    if unread := [message for run in side.runs for message in Curves.of(run.curves).unread]:
        yield notes.left_out(
            side.label, f"{counted(len(unread), 'log')} that cannot be read", unread[0]
        )


def _with_twins_read(sides: Sequence[Side]) -> list[Side]:
    """Where two runs have the same scores, only their other series can tell them apart."""
    alike = defaultdict(list)
    for run in (run for side in sides for run in side.runs):
        for position, curve in enumerate(run.curves.values()):
            alike[run.case, position, hash(curve.values.tobytes())].append((run, curve))
    twins, cases_met = set(), set()
    for (case, position, _), found in alike.items():
        seeds = Counter(run.seed for run, _ in found)
        repeated = [seed for seed, count in seeds.items() if count > 1]
        if len(seeds) > 1 and len(set(found[0][1].values)) > 1:  # the seed may have been ignored
            twins |= {(case, seed) for seed in seeds}
        elif repeated and (case, position) not in cases_met:
            twins.add((case, min(repeated)))
        cases_met |= {(case, position)} if repeated else set()

    def read(run: Run) -> Run:
        is_twin = run.curves and (run.case, run.seed) in twins
        return replace(run, all_curves=run.series(None)) if is_twin else run

    return [replace(side, runs=list(map(read, side.runs))) for side in sides]


def noting_packages(before: Side, after: Side) -> Side:
    """The after side, with a note if what both imported differed in its version."""

    def versions(side: Side) -> dict[str, set[str]]:
        found = defaultdict(set)
        for run in side.runs:
            for name in run.imported or ():
                found[name].add(str(run.facts["packages"].get(name)))
        return found

    old, new = versions(before), versions(after)
    changes = [
        f"{name} {min(old[name])} → {min(new[name])}"
        for name in sorted(old.keys() & new.keys())
        if old[name].isdisjoint(new[name])
    ]
    return (
        replace(after, notes=[*after.notes, notes.packages_differ(changes)]) if changes else after
    )

"""What only sides together can tell: which cases pair up, and whether their steps mean the same."""

import itertools
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.base import notes
from harness.base.metrics import DEFAULT_METRIC, fold
from harness.base.notes import Note
from harness.base.runs import Curve, Run, Side
from harness.base.text import counted, number
from harness.sources.formats.known import EPISODE_LENGTHS, ROWS, Question, is_count
from harness.sources.identity import UNNAMED_ENV
from harness.sources.logs import Curves, Origin
from harness.sources.options import REPEATS_ARE_SEEDS, narrowed
from harness.sources.paths import gym_id, without_algorithm

SAME_END = 0.95  # of the step at which other runs end


def with_shared_names(before: Side, after: Side) -> tuple[Side, Side]:
    return _with_shared_commands(*_with_shared_env(*_without_algorithms(before, after)))


def _without_algorithms(before: Side, after: Side) -> tuple[Side, Side]:
    """Pair up environments such as `SAC-Hopper-v2` and `TD3-Hopper-v2`, as `Hopper-v2`.

    If the names differ by a first word that is not a known algorithm, ask for a path pattern.
    """
    old, new = ({run.env_id for run in side.runs} for side in (before, after))
    if old & new or all(run.folder for run in (*before.runs, *after.runs)):
        return before, after
    short_old, short_new = (set(map(without_algorithm, names)) for names in (old, new))
    if short_old & short_new and (len(short_old), len(short_new)) == (len(old), len(new)):
        first, second = (
            _renamed(side, lambda run: replace(run, env_id=without_algorithm(run.env_id)))
            for side in (before, after)
        )
        return first, second
    for old_id, new_id in itertools.product(sorted(old), sorted(new)):
        old_endings, new_endings = ({name, name.partition("-")[2]} for name in (old_id, new_id))
        if env_id := next(filter(gym_id, sorted(old_endings & new_endings)), None):
            prefix = max(old_id, new_id, key=len).removesuffix(env_id)
            raise Question(
                f"The sides share no environment: {before.label} has {old_id}, and {after.label} "
                f"has {new_id}. If both are {env_id}, name each side with a path pattern that "
                f"marks the environment, in the form 'logs/{prefix}{{env_id}}/*'."
            )
    return before, after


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
    runs = (run for run in (*before.runs, *after.runs) if run.command_name)
    known = {(run.env_id, _command(run)): run.command_name for run in runs}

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
    watch = tuple(cases[c] for c in side.policy.watch if c in cases) if side.policy else ()
    policy = side.policy and replace(side.policy, watch=watch)
    return replace(side, runs=runs, metrics=metrics, policy=policy)


class Scored(NamedTuple):
    side: int
    run: Run
    curve: Curve
    origin: Origin


def _scored(sides: Sequence[Side]) -> dict[tuple[str, int], list[Scored]]:
    """By case, and by the position of the metric."""
    found = defaultdict(list)
    for index, side in enumerate(sides):
        for run in side.runs:
            for position, key in enumerate(metric.key for metric in side.metrics[run.case]):
                if key in run.curves:
                    origin = Curves.of(run.curves).origins.get(key, Origin(run.case, "step"))
                    found[run.case, position].append(Scored(index, run, run.curves[key], origin))
    return found


def shared_steps(sides: Sequence[Side]) -> dict[str, str]:
    """The cases whose runs must be read again to have the same step, and its column."""
    chosen: dict[str, str] = {}
    for (case, position), found in _scored(sides).items():
        own = {scored.origin.step_key for scored in found}
        shared = _shared_counters(found)
        if position or any(scored.origin.is_step_named for scored in found):
            continue
        # Steps under two names are the same thing, and better than any count of iterations.
        column = next((c for c in shared if any(map(is_count, own)) or not is_count(c)), None)
        # If seeds end at different steps and at the same iteration, the budget is in iterations.
        ends = [[s.curve.steps[-1] for s in found if s.side == i] for i in {s.side for s in found}]
        if any(min(side) < 0.99 * max(side) for side in ends):
            even = (c for c in shared if len({s.origin.counters[c] for s in found}) == 1)
            column = next(even, column)
        chosen |= {case: column} if column and own != {column} else {}
    return chosen


def _shared_counters(found: list[Scored]) -> list[str]:
    return [c for c in found[0].origin.counters if all(c in s.origin.counters for s in found)]


def with_doubts_settled(sides: list[Side]) -> list[Side]:
    """Raises where only the user can settle one. The sides gain notes on how they were read."""
    for found in _scored(sides).values():
        _require_one_axis(found)
        _require_one_rate(found)
        _require_single_runs(found, sides)
        _require_plain_reruns(found)
    return [replace(side, notes=[*side.notes, *_notes(side)]) for side in _with_twins_read(sides)]


def _require_one_axis(found: list[Scored]) -> None:
    """Iterations are held against something else only if they plainly are the same."""
    first = next((s for s in found if is_count(s.origin.step_key)), None)
    if not first or all(scored.origin.is_step_named for scored in found):
        return
    for other in found:
        low, high = sorted(s.curve.steps[-1] for s in (first, other))
        if fold(other.origin.step_key) == fold(first.origin.step_key) or low >= SAME_END * high:
            continue
        pair = sorted((first, other), key=lambda scored: scored.side)
        old, new = (shlex.quote(scored.origin.step_key) for scored in pair)
        advice = ""
        if first.origin.step_key == ROWS and other.origin.counters:
            advice = " or, if both were logged equally often, add --step-key rows"
        elif first.side != other.side and not first.run.folder:
            advice = f" or, if they are alike, add --before-step-key {old} --after-step-key {new}"
        axes = (f"{s.origin.path} counts {s.origin.step_key}" for s in pair)
        raise Question(f"{', and '.join(axes)}. Give both a column `step`{advice}.")


def _require_one_rate(found: list[Scored]) -> None:
    if all(scored.origin.step_key == ROWS for scored in found):
        for column in _shared_counters(found)[:1]:
            rates = [s.origin.counters[column] / s.curve.steps[-1] for s in found]
            if min(rates) < 0.8 * max(rates):
                raise Question(
                    f"In some runs of {found[0].run.case} a row is {number(min(rates))} of {column}"
                    f", and in others {number(max(rates))}. Use --step-key {shlex.quote(column)}."
                )


def _require_single_runs(found: list[Scored], sides: Sequence[Side]) -> None:
    """A side's only run may be a table of several, with no column of seeds."""
    for index, run, curve, origin in found:
        is_table = origin.counters and not (run.seed or run.folder or origin.is_step_named)
        if not is_table or sum(scored.side == index for scored in found) > 1:
            continue
        take_turns = is_count(origin.step_key) and 2 * len(set(curve.steps)) <= len(curve.steps)
        if take_turns or (origin.restart and origin.restart.reached >= curve.steps[-1]):
            flags = ["--step-key", origin.step_key] if take_turns else ["--restarts", "continue"]
            raise Question(
                f"{origin.path} has several rows for each {origin.step_key}. If they are separate "
                f"runs, say so with {narrowed(sides[index].label, *REPEATS_ARE_SEEDS)}. If they "
                f"are all of one run, add {shlex.join(flags)}."
            )


def _require_plain_reruns(found: list[Scored]) -> None:
    """An attempt that gets further than the one before, and as far as other runs, is a rerun."""
    ends = [scored.curve.steps[-1] for scored in found if not scored.origin.restart]
    full_length = np.median(ends) if ends else max(scored.curve.steps[-1] for scored in found)
    for _, run, curve, origin in found:
        if not origin.restart:
            continue
        end, (reached, went_back_to) = curve.steps[-1], origin.restart
        interval = np.median(np.diff(curve.steps)) if len(curve.steps) > 1 else 0
        was_abandoned = reached < end - max(interval / 2, 0.01 * end)
        if not was_abandoned or end < SAME_END * full_length:
            raise Question(
                f"In {origin.path} ({run.case}, seed {run.seed}) the step goes back from "
                f"{number(reached)} to {number(went_back_to)}. If the run was resumed and counts "
                "from the start again, add --restarts continue. If the later rows replace the "
                "earlier, add --restarts replace. (In a suite, that is `restarts`.) If they are "
                "two runs, give each its own seed."
            )


def _notes(side: Side) -> Iterator[Note]:
    found = [(s.run, s.origin) for scored in _scored([side]).values() for s in scored]
    chosen = {o.step_key for _, o in found if not o.is_step_named or o.step_key == ROWS}
    for key in sorted(chosen - {"step", EPISODE_LENGTHS}):
        yield notes.steps_are_rows() if key == ROWS else notes.step_column(key, is_count(key))
    monitored = [run for run, origin in found if origin.step_key == EPISODE_LENGTHS]
    if any(DEFAULT_METRIC in run.curves for run in monitored):
        yield notes.return_from_monitor(key=DEFAULT_METRIC)
    if reruns := [f"{run.case} seed {run.seed}" for run, origin in found if origin.restart]:
        yield notes.abandoned_attempts(side=side.label, runs=list(dict.fromkeys(reruns)))
    if unread := [message for run in side.runs for message in Curves.of(run.curves).unread]:
        what = f"{counted(len(unread), 'log')} that cannot be read"
        yield notes.left_out(side.label, what, unread[0])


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
    noted = [notes.packages_differ(changes)] if changes else []
    return replace(after, notes=[*after.notes, *noted])

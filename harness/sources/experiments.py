"""Are the runs that were found for a case one experiment, and is each seed there once?"""

import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.base.errors import UserError
from harness.base.runs import require_one_experiment
from harness.base.text import listing
from harness.sources.identity import UNNAMED_ENV, Found
from harness.sources.options import ReadOptions, narrowed
from harness.sources.settings import as_flags
from harness.sources.vocabulary import defines_experiment


def one_for_each_seed(
    runs: list[Found], case: str, root: Path, options: ReadOptions
) -> tuple[list[Found], list[int]]:
    """Also returns the seeds of which only the newest run is used."""
    logged = [run for run in runs if run.files and not run.is_repeat]
    _require_one_name(logged, case, root, options)
    _require_real_seeds(runs, root)
    runs, has_seeds = _numbered(runs)
    by_seed = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.seed, run.name.time, run.place)):
        by_seed[run.seed or 0].append(run)
    chosen, repeated = [], []
    for seed, attempts in by_seed.items():
        are_reruns = (
            all(run.name.time for run in attempts) and len({r.name.parents for r in attempts}) == 1
        )
        attempts = (
            attempts if are_reruns else [run for run in attempts if run.files] or attempts[:1]
        )
        if len(attempts) > 1 and not are_reruns and not options.restarts:
            _require_one_setting(attempts, case, options, any_setting=True)
            raise _same_seed(attempts, case, root)
        if len(attempts) > 1 and options.restarts == "continue":
            chosen.append(replace(attempts[-1], files=[f for run in attempts for f in run.files]))
        else:
            chosen.append(attempts[-1])
            repeated += [seed] if len(attempts) > 1 else []
    _require_one_setting([run for run in chosen if not run.is_repeat], case, options, not has_seeds)
    return chosen, repeated


def _require_one_name(runs: list[Found], case: str, root: Path, options: ReadOptions) -> None:
    by_words = {run.experiment or "unnamed": run for run in runs if run.experiment is not None}
    by_marks = {" ".join(sorted(run.marks)): run for run in runs if run.marks}
    for names in by_words, by_marks:
        if len(names) > 1:
            advice = _how_to_pick([names[name] for name in sorted(names)], root, options)
            require_one_experiment(options.side, case, sorted(names), advice)


def _how_to_pick(runs: list[Found], root: Path, options: ReadOptions) -> str:
    last = runs[-1]
    if not last.name.pattern and last.place != root:  # the runs are columns of one file
        name = (
            re.sub(r"\d+", "*", last.place.name) if last.name.seed is not None else last.place.name
        )
        return f"Pick one, as in {narrowed(options, 'name', name)}."
    patterns = list(dict.fromkeys(run.name.pattern for run in runs if run.name.pattern))
    if len(patterns) == 1 and last.files:  # they differ below the runs' own folders
        patterns = [f"{patterns[0]}/{last.files[-1].path.relative_to(last.place).parts[0]}"]
    advice = (
        f"Pick one with a pattern, such as {_quoted(root, patterns[-1])}. If they are repeats of "
        f"one, say so with {_as_repeats(runs, root)}."
    )
    if last.env_id == UNNAMED_ENV and last.experiment and last.experiment in patterns[-1]:
        by_env = patterns[-1].replace(last.experiment, "{env_id}", 1)
        advice += f" If they are environments, use {_quoted(root, by_env)}."
    return advice


def _require_real_seeds(runs: list[Found], root: Path) -> None:
    """agent_1 to agent_5 count repeats. agent_64 and agent_256 may be anything."""
    doubtful = [
        run for run in runs if run.name.is_doubtful and not (run.is_seed_stated or run.is_repeat)
    ]
    numbers = [run.name.seed or 0 for run in doubtful]
    if numbers and max(numbers) - min(numbers) >= 2 * len(numbers):
        raise UserError(
            f"Cannot tell whether the numbers in {listing((run.place for run in doubtful), 3)} are "
            "seeds or the values of a setting, which must not be pooled. If they are seeds, say so "
            f"with {_quoted(root, doubtful[0].name.pattern)}."
        )


def _numbered(runs: list[Found]) -> tuple[list[Found], bool]:
    """Numbers the runs that name no seed, such as dated folders. Also says if all named one."""
    seeds = [run.seed for run in runs if run.files]

    def has_seed(run: Found) -> bool:
        only_counts = (
            run.name.is_counter and not run.is_seed_stated and (run.name.is_dated or run.home)
        )
        may_clash = run.is_repeat or only_counts
        return run.seed is not None and not (may_clash and len(set(seeds)) < len(seeds))

    seeded = [run for run in runs if has_seed(run)]
    others = sorted((run for run in runs if not has_seed(run)), key=lambda run: run.place)
    first = max((run.seed or 0 for run in seeded), default=0 if len(runs) > 1 else -1) + 1
    return seeded + [replace(run, seed=n) for n, run in enumerate(others, first)], not others


def _require_one_setting(
    runs: list[Found], case: str, options: ReadOptions, any_setting: bool
) -> None:
    """With distinct seeds, only a setting that surely matters tells experiments apart."""
    values: dict[str, list[object]] = defaultdict(list)
    for run in runs:
        for key, value in as_flags(run.settings, run.place, run.seed or 0).items():
            values[key].append(value)
    for key, found in values.items():
        kinds = list(dict.fromkeys(map(str, found)))
        may_be_a_name = isinstance(found[0], str) and len(kinds) == len(runs)
        if len(kinds) > 1 and (defines_experiment(key) or (any_setting and not may_be_a_name)):
            advice = f"Pick one, as in {narrowed(options, key, kinds[0])}."
            require_one_experiment(options.side, case, [f"{key} = {kinds[0]}", *kinds[1:]], advice)


def _same_seed(runs: Sequence[Found], case: str, root: Path) -> UserError:
    patterns = list(dict.fromkeys(run.name.pattern for run in runs))
    advice = f"If they are separate runs, say so with {_as_repeats(runs, root)}."
    if len(patterns) > 1:
        advice = f"Pick one with a pattern, such as {_quoted(root, patterns[-1])}. {advice}"
    return UserError(
        f"{listing(run.place for run in runs)} all look like {case}, seed {runs[0].seed}. {advice} "
        "If they are attempts at one run, add --restarts replace to use the last, or "
        "--restarts continue to join them."
    )


def _as_repeats(runs: Sequence[Found], root: Path) -> str:
    """A pattern for them all, with {run} where their paths first differ."""
    paths = [Path(run.name.pattern.replace("{seed}", "*") or ".").parts for run in runs]
    parts = [names[0] if len(set(names)) == 1 else "*" for names in itertools.zip_longest(*paths)]
    last = max((i for i, part in enumerate(parts) if "*" in part), default=len(parts))
    has_env = last < len(parts) and "{env_id}" in parts[last]
    parts[last : last + 1] = ["{run}".join(parts[last].rsplit("*", 1)) if has_env else "{run}"]
    return _quoted(root, "/".join(parts))


def _quoted(root: Path, pattern: str) -> str:
    return shlex.quote(str(root / pattern))

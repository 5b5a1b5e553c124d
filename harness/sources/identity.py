"""Which run each log is of, and whether a case's runs are one experiment with each seed once.

A pattern decides, else what the run says of itself, else its path.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.base.runs import require_one_experiment
from harness.base.text import listing
from harness.sources import paths, settings
from harness.sources.formats.known import CONSOLE, MLFLOW, MONITOR, WANDB_FILE, LogFile, Part
from harness.sources.options import NAMES_ARE_ENVS, NAMES_ARE_SEEDS, ReadOptions, narrowed
from harness.sources.paths import STAMP, Match, PathName, gym_id, marks, parse_path, telling_part
from harness.sources.settings import Settings, env_in, seed_in, task_in

UNNAMED_ENV = "env"
ENV_IN_HEADER = re.compile(r'#.*env_id"+: *"+(?!None")([^"]+)"')  # a Monitor file's
ENV_IN_NAME = re.compile(r"(progress|metrics)[-_]", re.I)

T = TypeVar("T")


class Entry(NamedTuple):
    """A file or one run in it, with what the pattern says."""

    file: LogFile
    match: Match
    has_siblings: bool = False  # the file holds other runs too


@dataclass
class Found:
    """A run, or at first one of its files."""

    name: PathName
    place: Path
    marks: frozenset[str]
    experiment: str | None  # None where something better than the path tells experiments apart
    env_in_path: str | None
    algorithm: str  # in the zoo's folder
    files: list[LogFile] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    home: Path | None = None  # the folder that has its settings
    env_id: str = ""
    seed: int | None = None
    started: int = 0  # if a tracker says
    is_seed_stated: bool = False
    is_repeat: bool = False  # of the others, whatever its settings: the user said so

    @property
    def labels(self) -> tuple[str, str]:
        """Two names for its experiment: all the words of its path, and the telling ones."""
        words = "" if self.experiment is None else self.experiment or "unnamed"
        return words, " ".join(sorted(self.marks))


class Identifier:
    def __init__(self, root: Path) -> None:
        self.root, self.root_name = root, root.resolve().name
        self.settings_in = functools.cache(settings.settings_in_folder)
        self.wandb_folders: dict[str, Path] = {}

    def runs(self, entries: list[Entry]) -> list[Found]:
        items = [self._by_path(entry) for entry in entries]
        places_below = defaultdict(set)
        for item in items:
            for folder in item.place.parents:
                places_below[folder].add(item.place)
        by_place = defaultdict(list)
        for item, entry in zip(items, entries, strict=True):
            # Settings in a folder above several runs are not those of any one.
            folders = [
                folder
                for folder in entry.file.path.parents
                if folder.is_relative_to(self.root)
                if folder.is_relative_to(item.place) or len(places_below[folder]) == 1
            ]
            logged = settings.settings_in_log(entry.file)
            logged |= entry.file.part.settings if entry.file.part else {}
            self._ask_run(item, folders, logged, entry.file.head)
            _ask_user(item, entry.match)
            _ask_columns(item, entry.file.part)
            by_place[item.place].append(item)
        for place in sorted(by_place, key=lambda place: -len(place.parts)):
            outer = next((p for p in place.parents if p in by_place and p != self.root), None)
            if outer and not any(item.is_seed_stated for item in by_place[place]):
                inner = parse_path(str(place.relative_to(outer)))
                if inner.seed is None and not inner.is_dated:
                    by_place[outer] += by_place.pop(place)
        return [run for items in by_place.values() for run in self._together(items)]

    def without_logs(self, match: Match) -> Found:
        item = self._named(self._below(match.path))
        self._ask_run(item, [match.path], {}, "")
        _ask_user(item, match)
        return self._together([item])[0]

    def _below(self, folder: Path) -> str:
        return "" if folder == self.root else os.path.relpath(folder, self.root)

    def _named(self, path: str) -> Found:
        name, env_id, zoo = parse_path(path), gym_id(path), paths.ZOO.search(path)
        if not name.time and (whole_side := parse_path(self.root_name)).time:
            name = whole_side._replace(place="")
        env_id = name.env_id if name.time else env_id
        rest = STAMP.sub("", path).replace(env_id or "\0", "")
        place, algorithm = self.root / name.place, zoo[1] if zoo else ""
        return Found(name, place, marks(rest), name.experiment, env_id, algorithm)

    def _by_path(self, entry: Entry) -> Found:
        file, folder = entry.file, entry.file.path.parent
        if file.format is WANDB_FILE:  # a resumed run has a new folder, and the same id
            folder = self.wandb_folders.setdefault(file.path.name, folder)
        name, seed = (file.part.name, file.part.seed) if file.part else (None, None)
        label = name or (telling_part(file.path.stem) if file.format.is_text else "")
        below = self._below(folder)
        item, by_file = self._named(below), self._named(f"{below}/{label}".strip("/"))
        is_in_a_run = item.name.seed is not None or item.name.is_dated
        is_results = seed is not None and bool(label or entry.has_siblings) and not is_in_a_run
        is_verls = file.format is CONSOLE or file.columns[:2] == ("step", "data")
        is_a_run = (is_verls and not is_in_a_run) or _names_a_run(by_file.name, item.name, file)
        if name or (label and (is_results or is_a_run)):
            item = by_file
        elif label and (gym_id(label) or ENV_IN_NAME.match(file.path.name)):
            item.env_in_path = gym_id(label) or (None if label.isdigit() else label)
        if is_results and not entry.match.is_whole_side:  # such a table is named for its env
            item.name = item.name._replace(parents=item.name.place)
        item.files = [file]
        return item

    def _ask_run(self, item: Found, folders: list[Path], logged: Settings, head: str) -> None:
        """`folders` may hold its settings, the nearest first."""
        homes = [folder for folder in folders if self.settings_in(folder)]
        item.settings, item.home = logged, next(iter(homes), None)
        for folder in reversed(homes):
            item.settings = item.settings | self.settings_in(folder)
        env_id, item.seed = env_in(item.settings), seed_in(item.settings)
        in_header = ENV_IN_HEADER.search(head)
        item.env_id = env_id or (in_header[1] if in_header and not item.name.time else "")
        item.is_seed_stated = item.seed is not None
        if item.home and item.home in item.place.parents and item.is_seed_stated:
            item.place = item.home
        knows_env = env_id or task_in(item.settings)
        if knows_env and (item.is_seed_stated or item.name.seed is None) and not item.name.time:
            item.experiment = None

    def _together(self, items: list[Found]) -> list[Found]:
        """The files of one place are one run, unless they say otherwise."""
        stated_env, path_env = _only(i.env_id for i in items), _only(i.env_in_path for i in items)
        seed = _only(item.seed for item in items)
        homes = {item.home for item in items} - {None}
        are_apart = len(homes) > 1 and items[0].place not in homes
        groups = defaultdict(list)
        for item in items:
            env_id = item.env_id or stated_env or item.env_in_path or path_env
            own_seed = seed if item.seed is None else item.seed
            part = item.files[0].part if item.files else None
            location = part.location if part else ""
            groups[env_id, own_seed, item.home if are_apart else None, location].append(item)
        runs = []
        for (env_id, seed, home, _), group in groups.items():
            first = group[0]
            found: Settings = {}
            for item in reversed(group):
                found |= item.settings
            env_id = env_id or gym_id(self.root_name) or task_in(found) or first.name.parents
            run = replace(
                first,
                place=home or first.place,
                files=[file for item in group for file in item.files],
                marks=frozenset().union(*(item.marks for item in group)),
                settings=found,
                env_id=env_id or UNNAMED_ENV,
                seed=first.name.seed if seed is None else seed,
                is_seed_stated=seed is not None,
            )
            runs.append(run)
        return runs


def _names_a_run(by_file: PathName, by_folder: PathName, file: LogFile) -> bool:
    """seed3.csv does. But 0.monitor.csv and 1.monitor.csv are the envs of one run."""
    if by_file.place == by_folder.place or (by_file.seed == by_folder.seed is not None):
        return False
    if by_file.seed is not None and (not by_file.is_counter or gym_id(file.path.name)):
        return True
    if by_folder.seed is not None or by_folder.is_dated:
        return False
    return by_file.is_dated or (by_file.is_counter and file.format is not MONITOR)


def _ask_user(item: Found, match: Match) -> None:
    if match.env_id and fold(match.env_id) != fold(item.env_id):  # the zoo spells ALE/ as ALE-
        item.env_id = match.env_id
    if match.seed is not None or match.run:
        item.place = match.path if match.run or match.path.is_dir() else match.path.parent
        item.home, item.is_repeat = None, bool(match.run)
        item.experiment = item.experiment if item.name.time and not match.run else None
    if match.seed is not None:
        item.seed, item.is_seed_stated = match.seed, True


def _ask_columns(item: Found, part: Part | None) -> None:
    item.env_id = (part and part.env_id) or item.env_id
    if part and part.seed is not None:
        item.seed, item.is_seed_stated = part.seed, True
        item.experiment = None if item.env_id else item.experiment


def tracked_runs(place: Path | str, options: ReadOptions) -> list[Found]:
    """Runs in MLflow, whose settings or else whose names say all."""
    runs = []
    for part in MLFLOW.function("split")(place, options):
        found, name = part.settings, parse_path(part.settings["run_name"] or "")
        run = Found(PathName(""), Path(part.name), frozenset(), found["experiment"], None, "")
        run.files, run.settings = [LogFile(Path(place), MLFLOW, part=part)], found
        run.env_id = env_in(found) or task_in(found) or name.env_id or UNNAMED_ENV
        seed = name.seed if seed_in(found) is None and not name.is_counter else seed_in(found)
        runs.append(replace(run, seed=seed, started=found["start_time"]))
    return runs


def _only(values: Iterable[T | None]) -> T | None:
    stated = set(values) - {None, ""}
    return stated.pop() if len(stated) == 1 else None


def one_for_each_seed(
    runs: list[Found], case: str, options: ReadOptions
) -> tuple[list[Found], list[int]]:
    """Also returns the seeds of which only the newest run is used."""
    _require_one_name([run for run in runs if run.files and not run.is_repeat], case, options.side)
    _require_real_seeds(runs, options.side)
    runs, has_seeds = _numbered(runs)
    by_seed = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.seed, run.name.time, run.started, run.place)):
        by_seed[run.seed or 0].append(run)
    chosen, repeated = [], []
    for seed, attempts in by_seed.items():
        names = [run.name for run in attempts]
        are_reruns = all(name.time and name.parents == names[0].parents for name in names)
        attempts = [run for run in attempts if run.files or are_reruns] or attempts[:1]
        if len(attempts) > 1 and not are_reruns and not options.restarts:
            _require_one_setting(attempts, case, options.side, any_setting=True)
            raise UserError(
                f"{listing(run.place for run in attempts)} all look like {case}, seed {seed}. If "
                f"they are separate runs, say so with {narrowed(options.side, *NAMES_ARE_SEEDS)}. "
                "If they are attempts at one run, add --restarts replace to use the last, or "
                "--restarts continue to join them."
            )
        if len(attempts) > 1 and options.restarts == "continue":
            chosen.append(replace(attempts[-1], files=[f for run in attempts for f in run.files]))
        else:
            chosen.append(attempts[-1])
            repeated += [seed] if len(attempts) > 1 else []
    _require_one_setting([r for r in chosen if not r.is_repeat], case, options.side, not has_seeds)
    return chosen, repeated


def _require_one_name(runs: list[Found], case: str, side: str) -> None:
    for labels in zip(*(run.labels for run in runs), strict=True):
        names = sorted(set(labels) - {""})
        advice = (
            f"Pick one, such as {narrowed(side, 'experiment', max(labels))}. If they are repeats "
            f"of one, say so with {narrowed(side, *NAMES_ARE_SEEDS)}."
        )
        if runs[0].env_id == UNNAMED_ENV and len({run.experiment for run in runs}) > 1:
            advice += f" If they are environments, use {narrowed(side, *NAMES_ARE_ENVS)}."
        require_one_experiment(side, case, names, advice)


def with_names_as_told(runs: list[Found], options: ReadOptions) -> list[Found]:
    """An environment is then the words of a name that not all runs have."""
    if NAMES_ARE_ENVS in options.where:
        names = [(run.experiment or "").split() for run in runs]
        shared = set(names[0]).intersection(*names)
        own = ("-".join(word for word in words if word not in shared) for words in names)
        for run, name in zip(runs, own, strict=True):
            run.env_id, run.experiment = name or run.env_id, None
    return [replace(r, is_repeat=True) for r in runs] if NAMES_ARE_SEEDS in options.where else runs


def _require_real_seeds(runs: list[Found], side: str) -> None:
    """agent_1 to agent_5 count repeats. agent_64 and agent_256 may be anything."""
    unsure = (run for run in runs if not run.is_seed_stated and not run.is_repeat)
    doubtful = [run for run in unsure if run.name.is_doubtful]
    numbers = [run.name.seed or 0 for run in doubtful]
    if numbers and max(numbers) - min(numbers) >= 2 * len(numbers):
        raise UserError(
            f"Cannot tell whether the numbers in {listing((run.place for run in doubtful), 3)} are "
            "seeds or the values of a setting, which must not be pooled. If they are seeds, say so "
            f"with {narrowed(side, *NAMES_ARE_SEEDS)}."
        )


def _numbered(runs: list[Found]) -> tuple[list[Found], bool]:
    """Numbers the runs that name no seed, such as dated folders. Also says if all named one."""
    seeds = [run.seed for run in runs if run.files]

    def has_seed(run: Found) -> bool:
        only_counts = run.name.is_counter and not run.is_seed_stated
        may_clash = run.is_repeat or (only_counts and (run.name.is_dated or run.home))
        return run.seed is not None and not (may_clash and len(set(seeds)) < len(seeds))

    seeded = [run for run in runs if has_seed(run)]
    others = sorted((run for run in runs if not has_seed(run)), key=lambda run: run.place)
    first = max((run.seed or 0 for run in seeded), default=0 if len(runs) > 1 else -1) + 1
    return seeded + [replace(run, seed=n) for n, run in enumerate(others, first)], not others


def _require_one_setting(runs: list[Found], case: str, side: str, any_setting: bool) -> None:
    """With distinct seeds, only a setting that surely matters tells experiments apart."""
    values: dict[str, list[object]] = defaultdict(list)
    for run in runs:
        for key, value in settings.as_flags(run.settings, run.place, run.seed or 0).items():
            values[key].append(value)
    for key, found in values.items():
        kinds = list(dict.fromkeys(map(str, found)))
        may_be_a_name = isinstance(found[0], str) and len(kinds) == len(runs)
        is_telling = any_setting or key == "name"  # PyMARL's is the algorithm
        if len(kinds) > 1 and (
            settings.defines_experiment(key) or (is_telling and not may_be_a_name)
        ):
            advice = f"Pick one, as in {narrowed(side, key, kinds[0])}."
            require_one_experiment(side, case, [f"{key} = {kinds[0]}", *kinds[1:]], advice)

"""Which run each log is of. A pattern decides, else what the run says of itself, else its path."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from harness.base.metrics import fold
from harness.sources.formats.known import MONITOR, WANDB_FILE, LogFile
from harness.sources.paths import ZOO, Match, PathName, gym_id, parse_path, telling_part
from harness.sources.settings import (
    Settings,
    env_in,
    seed_in,
    settings_in_folder,
    settings_in_log,
    task_in,
)
from harness.sources.vocabulary import STAMP, marks

UNNAMED_ENV = "env"
ENV_IN_HEADER = re.compile(r'#.*env_id"+: *"+(?!None")([^"]+)"')  # a Monitor file's
ENV_IN_NAME = re.compile(r"(progress|metrics)[-_]", re.I)

T = TypeVar("T")


class Entry(NamedTuple):
    """A file or one run in it, with what the pattern and the file's own columns say."""

    file: LogFile
    match: Match
    env_id: str | None = None
    seed: int | None = None
    name: str | None = None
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
    is_seed_stated: bool = False
    is_repeat: bool = False  # of the others, whatever its settings: the user said so


class Identifier:
    def __init__(self, root: Path) -> None:
        self.root, self.root_name = root, root.resolve().name
        self.settings_in = functools.cache(settings_in_folder)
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
            self._ask_run(item, folders, settings_in_log(entry.file), entry.file.head)
            _ask_user(item, entry.match)
            _ask_columns(item, entry)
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
        name, env_id, zoo = parse_path(path), gym_id(path), ZOO.search(path)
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
        label = entry.name or (telling_part(file.path.stem) if file.format.is_text else "")
        below = self._below(folder)
        item, by_file = self._named(below), self._named(f"{below}/{label}".strip("/"))
        is_in_a_run = item.name.seed is not None or item.name.is_dated
        is_results = (
            entry.seed is not None and bool(label or entry.has_siblings) and not is_in_a_run
        )
        if entry.name or (label and (is_results or _names_a_run(by_file.name, item.name, file))):
            item = by_file
            prefix, _, suffix = file.path.name.partition(label)
            above, slash, last = item.name.pattern.rpartition("/")
            pattern = f"{above}{slash}{prefix}{last}{suffix}"
            item.name = item.name._replace(pattern="" if entry.name else pattern)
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
            groups[env_id, own_seed, item.home if are_apart else None].append(item)
        runs = []
        for (env_id, seed, home), group in groups.items():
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


def _ask_columns(item: Found, entry: Entry) -> None:
    item.env_id = entry.env_id or item.env_id
    if entry.seed is not None:
        item.seed, item.is_seed_stated = entry.seed, True
        item.experiment = None if item.env_id else item.experiment


def _only(values: Iterable[T | None]) -> T | None:
    stated = set(values) - {None, ""}
    return stated.pop() if len(stated) == 1 else None

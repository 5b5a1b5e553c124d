"""Groups log files into runs, and checks that a case's runs are one experiment with unique seeds.

A run's environment and seed come from the first of these that gives them: the columns of its
table, the user's path pattern, its own settings, and its path.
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
from harness.sources.formats.common import CONSOLE, MLFLOW, MONITOR, WANDB_FILE, FilePart, LogFile
from harness.sources.options import NAMES_ARE_ENVS, NAMES_ARE_SEEDS, ReadOptions, with_filter
from harness.sources.paths import (
    STAMP,
    ZOO_RUN,
    ParsedPath,
    PathMatch,
    experiment_markers,
    gym_id,
    parse_path,
    without_generic_words,
)
from harness.sources.settings import (
    Settings,
    comparable_settings,
    defines_experiment,
    env_in,
    seed_in,
    settings_in_folder,
    settings_in_log,
    task_in,
)

UNNAMED_ENV = "env"  # The environment id of runs whose logs name none.
ENV_IN_MONITOR_HEADER = re.compile(r'#.*env_id"+: *"+(?!None")([^"]+)"')
PREFIX_BEFORE_ENV = re.compile(r"(progress|metrics)[-_]", re.I)  # As in progress-chaser.csv

T = TypeVar("T")


class MatchedLog(NamedTuple):
    """A log file, or one run's part of it, with the pattern match under which it was found."""

    file: LogFile
    match: PathMatch
    has_siblings: bool = False  # The file holds other runs too.


@dataclass
class DiscoveredRun:
    """A run found in external logs. Until files are grouped into runs, each file has its own."""

    parsed: ParsedPath
    path: Path  # The run's folder or, if it has none, its file without the suffix.
    markers: frozenset[str]  # The algorithms and hyperparameter values in its path.
    experiment: str | None  # The words of its path, or None if better evidence makes them moot.
    env_in_path: str | None
    algorithm: str  # Set only for the RL Zoo's ALGO/ENV_N folders.
    files: list[LogFile] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    config_folder: Path | None = None  # The nearest folder that has its settings.
    env_id: str = ""
    seed: int | None = None
    start_time: int = 0  # Set only for MLflow's runs.
    is_seed_stated: bool = False  # The seed was given explicitly, and not guessed from the path.
    is_repeat: bool = False  # The user said that it repeats the others, whatever its settings.

    @property
    def experiment_labels(self) -> tuple[str, str]:
        """Two labels for the run's experiment: all the words of its path, and only its markers."""
        words = "" if self.experiment is None else self.experiment or "unnamed"
        return words, " ".join(sorted(self.markers))


# Grouping files into runs


class RunIdentifier:
    """Works out which run each log file below one root folder belongs to."""

    def __init__(self, root: Path) -> None:
        self.root, self.root_name = root, root.resolve().name
        self.folder_settings = functools.cache(settings_in_folder)
        self.wandb_folders: dict[str, Path] = {}  # The first folder seen for each W&B run id.

    def group_into_runs(self, logs: list[MatchedLog]) -> list[DiscoveredRun]:
        """Return the runs that these logs form, each with its environment, seed and files."""
        drafts = [self._draft_from_log_path(log) for log in logs]
        run_paths_below = defaultdict(set)
        for draft in drafts:
            for folder in draft.path.parents:
                run_paths_below[folder].add(draft.path)
        drafts_by_path = defaultdict(list)
        for draft, log in zip(drafts, logs, strict=True):
            # Settings in a folder above several runs describe the sweep, and not any one run.
            config_folders = [
                folder
                for folder in log.file.path.parents
                if folder.is_relative_to(self.root)
                if folder.is_relative_to(draft.path) or len(run_paths_below[folder]) == 1
            ]
            logged_settings = settings_in_log(log.file)
            logged_settings |= log.file.part.settings if log.file.part else {}
            self._apply_settings(draft, config_folders, logged_settings, log.file.first_line)
            _apply_pattern_fields(draft, log.match)
            _apply_table_labels(draft, log.file.part)
            drafts_by_path[draft.path].append(draft)
        self._merge_subfolders(drafts_by_path)
        return [run for group in drafts_by_path.values() for run in self._merge_drafts(group)]

    def run_without_logs(self, match: PathMatch) -> DiscoveredRun:
        """Return the run that a folder without logs stands for, so that it can count as failed."""
        draft = self._draft_from_name(self._relative(match.path))
        self._apply_settings(draft, [match.path], {}, "")
        _apply_pattern_fields(draft, match)
        return self._merge_drafts([draft])[0]

    def _relative(self, folder: Path) -> str:
        return "" if folder == self.root else os.path.relpath(folder, self.root)

    def _draft_from_name(self, relative_path: str) -> DiscoveredRun:
        """Return a run described only by a path relative to the root."""
        parsed = parse_path(relative_path)
        if not parsed.cleanrl_time and (parsed_root := parse_path(self.root_name)).cleanrl_time:
            parsed = parsed_root._replace(run_path="")  # The side is a single CleanRL run.
        env_id = parsed.env_id if parsed.cleanrl_time else gym_id(relative_path)
        remainder = STAMP.sub("", relative_path).replace(env_id or "\0", "")
        zoo_run = ZOO_RUN.search(relative_path)
        return DiscoveredRun(
            parsed,
            path=self.root / parsed.run_path,
            markers=experiment_markers(remainder),
            experiment=parsed.experiment,
            env_in_path=env_id,
            algorithm=zoo_run[1] if zoo_run else "",
        )

    def _draft_from_log_path(self, log: MatchedLog) -> DiscoveredRun:
        """Return a run with this one file, named after either the file or its folder."""
        file, folder = log.file, log.file.path.parent
        if file.format is WANDB_FILE:  # A resumed run gets a new folder, but keeps its file name.
            folder = self.wandb_folders.setdefault(file.path.name, folder)
        part_name, part_seed = (file.part.name, file.part.seed) if file.part else (None, None)
        label = part_name or ""
        if not label and file.format.is_named_freely:
            label = without_generic_words(file.path.stem)
        relative_folder = self._relative(folder)
        by_folder = self._draft_from_name(relative_folder)
        by_file = self._draft_from_name(f"{relative_folder}/{label}".strip("/"))

        is_in_run_folder = by_folder.parsed.seed is not None or by_folder.parsed.has_stamp
        has_seed_column = part_seed is not None
        is_result_table = has_seed_column and (label or log.has_siblings) and not is_in_run_folder
        is_verl_log = file.format is CONSOLE or file.columns[:2] == ("step", "data")
        file_is_a_run = (is_verl_log and not is_in_run_folder) or _file_names_a_run(
            by_file.parsed, by_folder.parsed, file
        )
        draft = by_folder
        if part_name or (label and (is_result_table or file_is_a_run)):
            draft = by_file
        elif label and (gym_id(label) or PREFIX_BEFORE_ENV.match(file.path.name)):
            draft.env_in_path = gym_id(label) or (None if label.isdigit() else label)
        # In a folder of result tables, each table is named after its environment.
        if is_result_table and not log.match.is_whole_side:
            draft.parsed = draft.parsed._replace(parents=draft.parsed.run_path)
        draft.files = [file]
        return draft

    def _apply_settings(
        self, draft: DiscoveredRun, folders: list[Path], logged_settings: Settings, first_line: str
    ) -> None:
        """Update a draft from its own settings. `folders` may hold them, and go nearest first."""
        config_folders = [folder for folder in folders if self.folder_settings(folder)]
        draft.config_folder = next(iter(config_folders), None)
        draft.settings = logged_settings
        for folder in reversed(config_folders):
            draft.settings = draft.settings | self.folder_settings(folder)
        env_id = env_in(draft.settings)
        is_cleanrl = bool(draft.parsed.cleanrl_time)
        header = None if is_cleanrl else ENV_IN_MONITOR_HEADER.search(first_line)
        draft.env_id = env_id or (header[1] if header else "")
        draft.seed = seed_in(draft.settings)
        draft.is_seed_stated = draft.seed is not None
        if (
            draft.is_seed_stated
            and draft.config_folder
            and draft.config_folder in draft.path.parents
        ):
            draft.path = draft.config_folder
        # If the settings identify the run, a different name does not make it another experiment.
        has_env = env_id or task_in(draft.settings)
        seed_is_from_path = not draft.is_seed_stated and draft.parsed.seed is not None
        if has_env and not seed_is_from_path and not is_cleanrl:
            draft.experiment = None

    def _merge_subfolders(self, drafts_by_path: dict[Path, list[DiscoveredRun]]) -> None:
        """Move the logs in a run's subfolder to that run, unless they have a seed or a stamp."""
        for path in sorted(drafts_by_path, key=lambda path: -len(path.parts)):
            enclosing = (p for p in path.parents if p in drafts_by_path and p != self.root)
            outer = next(enclosing, None)
            if outer and not any(draft.is_seed_stated for draft in drafts_by_path[path]):
                subfolder = parse_path(str(path.relative_to(outer)))
                if subfolder.seed is None and not subfolder.has_stamp:
                    drafts_by_path[outer] += drafts_by_path.pop(path)

    def _merge_drafts(self, drafts: list[DiscoveredRun]) -> list[DiscoveredRun]:
        """Merge the drafts at one path into one run, or several if their envs or seeds differ."""
        stated_env = _unique(draft.env_id for draft in drafts)
        path_env = _unique(draft.env_in_path for draft in drafts)
        stated_seed = _unique(draft.seed for draft in drafts)
        config_folders = {draft.config_folder for draft in drafts} - {None}
        has_separate_configs = len(config_folders) > 1 and drafts[0].path not in config_folders
        groups = defaultdict(list)
        for draft in drafts:
            env_id = draft.env_id or stated_env or draft.env_in_path or path_env
            seed = stated_seed if draft.seed is None else draft.seed
            config_folder = draft.config_folder if has_separate_configs else None
            part = draft.files[0].part if draft.files else None
            groups[env_id, seed, config_folder, part.location if part else ""].append(draft)
        runs = []
        for (env_id, seed, config_folder, _), group in groups.items():
            first = group[0]
            settings: Settings = {}
            for draft in reversed(group):
                settings |= draft.settings
            env_id = env_id or gym_id(self.root_name) or task_in(settings) or first.parsed.parents
            run = replace(
                first,
                path=config_folder or first.path,
                files=[file for draft in group for file in draft.files],
                markers=frozenset().union(*(draft.markers for draft in group)),
                settings=settings,
                env_id=env_id or UNNAMED_ENV,
                seed=first.parsed.seed if seed is None else seed,
                is_seed_stated=seed is not None,
            )
            runs.append(run)
        return runs


def _file_names_a_run(by_file: ParsedPath, by_folder: ParsedPath, file: LogFile) -> bool:
    """Return whether a file's name identifies a run of its own, as `seed3.csv` does.

    `0.monitor.csv` and `1.monitor.csv` do not: they are the parallel environments of one run.
    """
    has_folders_seed = by_file.seed is not None and by_file.seed == by_folder.seed
    if by_file.run_path == by_folder.run_path or has_folders_seed:
        return False
    if by_file.seed is not None and (not by_file.is_counter or gym_id(file.path.name)):
        return True
    if by_folder.seed is not None or by_folder.has_stamp:
        return False
    return by_file.has_stamp or (by_file.is_counter and file.format is not MONITOR)


def _apply_pattern_fields(draft: DiscoveredRun, match: PathMatch) -> None:
    """Update a draft from the `{env_id}`, `{seed}` and `{run}` of the user's path pattern."""
    # The RL Zoo's folders spell ALE/Pong-v5 as ALE-Pong-v5, and the settings' spelling is better.
    if match.env_id and fold(match.env_id) != fold(draft.env_id):
        draft.env_id = match.env_id
    if match.seed is not None or match.run:
        draft.path = match.path if match.run or match.path.is_dir() else match.path.parent
        draft.config_folder, draft.is_repeat = None, bool(match.run)
        if match.run or not draft.parsed.cleanrl_time:
            draft.experiment = None
    if match.seed is not None:
        draft.seed, draft.is_seed_stated = match.seed, True


def _apply_table_labels(draft: DiscoveredRun, part: FilePart | None) -> None:
    """Update a draft from the environment and seed that its rows are labelled with."""
    if part and part.env_id:
        draft.env_id = part.env_id
    if part and part.seed is not None:
        draft.seed, draft.is_seed_stated = part.seed, True
        draft.experiment = None if draft.env_id else draft.experiment


def _unique(values: Iterable[T | None]) -> T | None:
    """Return the value that all non-empty values share, or None if there is not exactly one."""
    distinct = set(values) - {None, ""}
    return distinct.pop() if len(distinct) == 1 else None


def mlflow_runs(source: Path | str, options: ReadOptions) -> list[DiscoveredRun]:
    """Return the runs in an MLflow store, identified by their parameters or else their names."""
    runs = []
    for part in MLFLOW.function("split")(source, options):
        settings = part.settings
        parsed_name = parse_path(settings["run_name"] or "")
        seed = seed_in(settings)
        if seed is None and not parsed_name.is_counter:
            seed = parsed_name.seed
        run = DiscoveredRun(
            ParsedPath(""),
            path=Path(part.name),
            markers=frozenset(),
            experiment=settings["experiment"],
            env_in_path=None,
            algorithm="",
            files=[LogFile(Path(source), MLFLOW, part=part)],
            settings=settings,
            env_id=env_in(settings) or task_in(settings) or parsed_name.env_id or UNNAMED_ENV,
            seed=seed,
            start_time=settings["start_time"],
        )
        runs.append(run)
    return runs


def apply_name_hints(runs: list[DiscoveredRun], options: ReadOptions) -> list[DiscoveredRun]:
    """Apply the side's `?names=envs` or `?names=seeds` hint to its runs.

    With `names=envs`, a run's environment is the words of its name that not every run has.
    """
    if NAMES_ARE_ENVS in options.where:
        words_of_runs = [(run.experiment or "").split() for run in runs]
        common_words = set(words_of_runs[0]).intersection(*words_of_runs)
        for run, words in zip(runs, words_of_runs, strict=True):
            env_id = "-".join(word for word in words if word not in common_words)
            run.env_id, run.experiment = env_id or run.env_id, None
    if NAMES_ARE_SEEDS in options.where:
        return [replace(run, is_repeat=True) for run in runs]
    return runs


# Validating the runs of one case


def one_run_for_each_seed(
    runs: list[DiscoveredRun], case: str, options: ReadOptions
) -> tuple[list[DiscoveredRun], list[int]]:
    """Return one run for each seed of a case, and the seeds whose older runs were dropped.

    Raises if the runs belong to different experiments, or share a seed without an explanation.
    """
    side = options.side
    _require_same_name([run for run in runs if run.files and not run.is_repeat], case, side)
    _require_plausible_seeds(runs, side)
    runs, all_had_seeds = _assign_missing_seeds(runs)
    runs_by_seed = defaultdict(list)
    for run in sorted(runs, key=lambda r: (r.seed, r.parsed.cleanrl_time, r.start_time, r.path)):
        runs_by_seed[run.seed or 0].append(run)
    chosen, repeated_seeds = [], []
    for seed, attempts in runs_by_seed.items():
        parents = attempts[0].parsed.parents
        are_cleanrl_reruns = all(
            run.parsed.cleanrl_time and run.parsed.parents == parents for run in attempts
        )
        attempts = [run for run in attempts if run.files or are_cleanrl_reruns] or attempts[:1]
        if len(attempts) > 1 and not are_cleanrl_reruns and not options.restarts:
            _require_same_settings(attempts, case, side, any_setting=True)
            raise UserError(
                f"{listing(run.path for run in attempts)} all look like {case}, seed {seed}. If "
                f"they are separate runs, say so with {with_filter(side, *NAMES_ARE_SEEDS)}. "
                "If they are attempts at one run, add --restarts replace to use the last, or "
                "--restarts continue to join them."
            )
        if len(attempts) > 1 and options.restarts == "continue":
            all_files = [file for run in attempts for file in run.files]
            chosen.append(replace(attempts[-1], files=all_files))
        else:
            chosen.append(attempts[-1])
            repeated_seeds += [seed] if len(attempts) > 1 else []
    unvouched = [run for run in chosen if not run.is_repeat]
    _require_same_settings(unvouched, case, side, any_setting=not all_had_seeds)
    return chosen, repeated_seeds


def _require_same_name(runs: list[DiscoveredRun], case: str, side: str) -> None:
    """Refuse runs whose paths name different experiments, such as `ppo_1` and `dqn_2`."""
    for labels in zip(*(run.experiment_labels for run in runs), strict=True):
        advice = (
            f"Pick one, such as {with_filter(side, 'experiment', max(labels))}. If they are "
            f"repeats of one experiment, say so with {with_filter(side, *NAMES_ARE_SEEDS)}."
        )
        if runs[0].env_id == UNNAMED_ENV and len({run.experiment for run in runs}) > 1:
            advice += f" If they are environments, use {with_filter(side, *NAMES_ARE_ENVS)}."
        require_one_experiment(side, case, sorted(set(labels) - {""}), advice)


def _require_plausible_seeds(runs: list[DiscoveredRun], side: str) -> None:
    """Refuse unlabelled numbers that are too far apart to be counting repeats.

    `agent_1` to `agent_5` are taken for seeds, but `agent_64` and `agent_256` could be sizes.
    """
    guessed = (run for run in runs if not run.is_seed_stated and not run.is_repeat)
    uncertain = [run for run in guessed if run.parsed.may_be_setting]
    numbers = [run.parsed.seed or 0 for run in uncertain]
    if numbers and max(numbers) - min(numbers) >= 2 * len(numbers):
        raise UserError(
            f"Cannot tell whether the numbers in {listing((run.path for run in uncertain), 3)} are "
            "seeds or the values of a setting. Runs with different settings must not be pooled. "
            f"If the numbers are seeds, say so with {with_filter(side, *NAMES_ARE_SEEDS)}."
        )


def _assign_missing_seeds(runs: list[DiscoveredRun]) -> tuple[list[DiscoveredRun], bool]:
    """Give the runs without a seed, such as dated folders, the next free numbers in path order.

    Also returns whether every run already had a seed.
    """
    seeds = [run.seed for run in runs if run.files]
    has_duplicates = len(set(seeds)) < len(seeds)

    def keeps_seed(run: DiscoveredRun) -> bool:
        # In DATE_1/PPO_1 and DATE_2/PPO_1 the number restarts in each folder, so it is no seed.
        is_only_counter = run.parsed.is_counter and not run.is_seed_stated
        is_local_counter = is_only_counter and (run.parsed.has_stamp or run.config_folder)
        return run.seed is not None and not (has_duplicates and (run.is_repeat or is_local_counter))

    seeded = [run for run in runs if keeps_seed(run)]
    unseeded = sorted((run for run in runs if not keeps_seed(run)), key=lambda run: run.path)
    # Numbering starts at 1, except that a lone run gets the seed 0.
    highest_seed = max((run.seed or 0 for run in seeded), default=0 if len(runs) > 1 else -1)
    numbered = [replace(run, seed=seed) for seed, run in enumerate(unseeded, highest_seed + 1)]
    return seeded + numbered, not unseeded


def _require_same_settings(
    runs: list[DiscoveredRun], case: str, side: str, any_setting: bool
) -> None:
    """Refuse runs that differ in a hyperparameter or an algorithm.

    With `any_setting`, other settings count too. That is for runs that have no distinct seeds to
    explain why there are several.
    """
    values_by_key: dict[str, list[object]] = defaultdict(list)
    for run in runs:
        for key, value in comparable_settings(run.settings, run.path, run.seed or 0).items():
            values_by_key[key].append(value)
    for key, values in values_by_key.items():
        distinct = list(dict.fromkeys(map(str, values)))
        may_be_run_name = isinstance(values[0], str) and len(distinct) == len(runs)
        is_checked = any_setting or key == "name"  # In PyMARL, `name` is the algorithm.
        if len(distinct) > 1 and (defines_experiment(key) or (is_checked and not may_be_run_name)):
            advice = f"Pick one, as in {with_filter(side, key, distinct[0])}."
            require_one_experiment(side, case, [f"{key} = {distinct[0]}", *distinct[1:]], advice)

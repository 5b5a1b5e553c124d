"""Builds a side from external logs: a file, a folder, a path pattern or an MLflow server."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from harness.base.cases import case_name
from harness.base.errors import UserError
from harness.base.findings import Finding, InputLeftOut, NewestOfSeed
from harness.base.metrics import RESULT_KEYS, RETURN_KEYS, fold
from harness.base.runs import Run, Side
from harness.base.text import listing
from harness.sources import identity
from harness.sources.formats import common
from harness.sources.formats.common import MLFLOW, OTHER_JSON, OTHER_TABLE, WANDB_CSV, LogFile
from harness.sources.identity import DiscoveredRun, MatchedLog, RunIdentifier
from harness.sources.logs import MAX_FILES, RunLogs, find_logs
from harness.sources.options import HINTS, REPEATS_ARE_SEEDS, ReadOptions, matches_filter
from harness.sources.paths import (
    EXPERIMENT_KEYS,
    STAMP,
    PathMatch,
    match_pattern,
    parse_path,
    pattern_root,
)
from harness.sources.settings import comparable_settings, settings_in_log

SERVER_URL = re.compile(r"https?://")
# The columns that say which run a row belongs to.
RUN_LABEL_COLUMNS = set(map(fold, (*common.ENV_KEYS, *common.SEED_KEYS, *common.REPEAT_KEYS)))


def side_from_logs(source: str, options: ReadOptions) -> Side:
    """Return the side formed by the logs at a path, a path pattern or an MLflow address."""
    discovered, unused_files = _find_runs(source, options)
    if not discovered:
        raise UserError(f"No runs match {options.side}. Check the names and values after the ?.")
    discovered = _select_command(_apply_filters(discovered, options), options)
    discovered = identity.apply_name_hints(discovered, options)

    has_several_algorithms = len({run.algorithm for run in discovered if run.files} - {""}) > 1
    runs_by_case = defaultdict(list)
    for run in discovered:
        runs_by_case[run.algorithm if has_several_algorithms else "", run.env_id].append(run)
    runs, repeated = [], []
    for (command_name, env_id), candidates in sorted(runs_by_case.items()):
        case = case_name(command_name, env_id)
        chosen, repeated_seeds = identity.one_run_for_each_seed(candidates, case, options)
        runs += [_to_run(run, command_name, options) for run in chosen]
        repeated += [f"{case} seed {seed}" for seed in repeated_seeds]
    findings: list[Finding] = [NewestOfSeed(side=options.side, runs=repeated)] if repeated else []
    if unused_files:
        description = f"{listing(unused_files)}, which could not be assigned to a run"
        advice = "To include them, name the side with a path pattern."
        findings.append(InputLeftOut(options.side, description, advice))
    are_results = all(_is_result_file(run.files[0]) for run in discovered if run.files)
    return_keys = RESULT_KEYS if are_results else RETURN_KEYS
    return Side(options.side, runs, findings=findings, return_keys=return_keys)


# Finding the runs


def _find_runs(source: str, options: ReadOptions) -> tuple[list[DiscoveredRun], list[str]]:
    """Return the runs at a source, and the paths of possible logs that belong to none of them."""
    if SERVER_URL.match(source):
        return identity.mlflow_runs(source, options), []
    path = Path(source).expanduser()
    if path.exists():
        root = path if path.is_dir() else path.parent
        matches = [PathMatch(path, is_whole_side=not path.is_dir())]
    else:
        root, matches = pattern_root(str(path)), match_pattern(str(path))
    logs, empty_folders = _matched_logs(matches, options, arrays=False)
    # Beside other logs, .npy files are more likely to be data than scores.
    if not logs:
        logs, empty_folders = _matched_logs(matches, options, arrays=True)
    if not logs:
        raise _no_logs_error(matches, options)

    # The files of the most trusted formats define the runs. The other files only add to them.
    best_rank = min(log.file.format.rank for log in logs)
    main_logs = [log for log in logs if log.file.format.rank == best_rank]
    other_logs = [log for log in logs if log.file.format.rank > best_rank]
    if all(log.file.format is MLFLOW for log in main_logs):
        stores = [log.file.path for log in main_logs]
        return [run for store in stores for run in identity.mlflow_runs(store, options)], []
    identifier = RunIdentifier(root)
    runs = identifier.group_into_runs([one for log in main_logs for one in _split(log, options)])
    if matches[0].path == root:
        empty_folders = [PathMatch(folder) for folder in _run_folders_without_logs(runs, root)]
    runs += filter(_is_named_like_a_run, map(identifier.run_without_logs, empty_folders))

    unattached = _attach_to_runs(other_logs, runs)
    extra = identifier.group_into_runs([log for log in unattached if log.file.format.rank == 1])
    runs = _without_summary_tables(runs + _additional_runs(extra, runs), root)
    used_paths = {file.path for run in runs for file in run.files}
    unused = [log.file for log in logs if log.file.path not in used_paths and not options.where]
    # These formats usually duplicate a run's other logs, so leaving them out needs no note.
    duplicating_formats = common.WANDB_FILE, MLFLOW, common.CONSOLE
    return runs, [str(file.path) for file in unused if file.format not in duplicating_formats]


def _matched_logs(
    matches: list[PathMatch], options: ReadOptions, arrays: bool
) -> tuple[list[MatchedLog], list[PathMatch]]:
    """Return each log file with the match that holds it, and the matched folders without logs."""
    match_of_file: dict[LogFile, PathMatch] = {}
    empty_folders = []
    for match in matches:
        files = _logs_at(match, bool(options.log_pattern), arrays)
        match_of_file |= {file: match for file in files if file not in match_of_file}
        if not files and match.path.is_dir():
            empty_folders.append(match)
        if len(match_of_file) > MAX_FILES:
            raise UserError(f"{options.side} has over {MAX_FILES:,} log files. Narrow the pattern.")
    files = common.without_earlier_checkpoints([*match_of_file])
    return [MatchedLog(file, match_of_file[file]) for file in files], empty_folders


def _logs_at(match: PathMatch, printed: bool, arrays: bool = False) -> list[LogFile]:
    """Return the logs below a matched folder, or the matched file itself if it is a log."""
    if match.path.is_dir():
        return find_logs(match.path, follow_links=True, printed=printed, arrays=arrays)
    file = common.classify(match.path, printed, named_by_user=True)
    return [file] if file else []


def _no_logs_error(matches: list[PathMatch], options: ReadOptions) -> UserError:
    """Return the error for a side without logs. It suggests a --log-pattern if there is text."""
    text_files = (file.path for match in matches for file in _logs_at(match, printed=True))
    sample = itertools.islice(text_files, 100)
    if largest := max(sample, key=lambda path: path.stat().st_size, default=None):
        advice = common.PRINTED.function("advise_on")(largest, options.printed_as)
        return UserError(f"{largest} is not in a format that curvediff recognizes. {advice}")
    return UserError(
        f"There are no logs at {options.side}. Looked for TensorBoard events, tables, JSON, text, "
        ".npy arrays, and the files of Stable-Baselines3, W&B and MLflow. Check the path. "
        "A path pattern needs quotes around it, and may contain {env_id}, {seed} or *."
    )


def _split(log: MatchedLog, options: ReadOptions) -> list[MatchedLog]:
    """Return one entry for each run in a file that holds several, or else the file unchanged."""
    file, match = log.file, log.match
    label_columns = RUN_LABEL_COLUMNS.intersection(map(fold, file.columns))
    # A named table with one column or none is split only so that it gets a helpful error.
    is_malformed = file.format is OTHER_TABLE and len(file.columns) < 2
    is_whole_side = match.is_whole_side and (
        is_malformed or bool(label_columns & {"seed", "envid"})
    )
    # Splitting parses the whole file, so it is tried only if there is a sign of several runs.
    may_hold_several = (
        label_columns
        or is_whole_side
        or REPEATS_ARE_SEEDS in options.where
        or _has_any_column(file, dict(options.where))
        or file.format is WANDB_CSV
        or (file.format is OTHER_JSON and match.is_whole_side)
        or any(common.seed_in_label(name) is not None for name in file.columns)
        or common.seed_columns(file.columns)
    )
    split = may_hold_several and file.format.is_named_freely and file.format.function("split")
    parts = split(file.path, options, is_whole_side) if split else None
    # If the pattern gives the file's seed, a varying `seed` column is about something else.
    if parts is None or (match.seed is not None and len({part.seed for part in parts}) > 1):
        return [log]
    return [MatchedLog(file._replace(part=part), match, len(parts) > 1) for part in parts]


def _is_named_like_a_run(run: DiscoveredRun) -> bool:
    """Return whether a seed, a stamp or the pattern's `{run}` marks this as a run."""
    return run.seed is not None or run.parsed.has_stamp or run.is_repeat


def _run_folders_without_logs(runs: list[DiscoveredRun], root: Path) -> list[Path]:
    """Return the folders of runs that died before they logged anything.

    Such a folder is named like a neighbour that has logs, apart from a number or a date.
    """

    def name_template(folder: Path) -> tuple[Path, str]:
        return folder.parent, re.sub(r"\d+", "0", STAMP.sub("*", folder.name))

    run_paths = {run.path for run in runs}
    folders_with_logs = {folder for run in runs for f in run.files for folder in f.path.parents}
    templates = set()
    for folder in folders_with_logs:
        is_date_group = folder not in run_paths and STAMP.search(folder.name)
        is_inside_a_run = run_paths.intersection(folder.parents) - {root}
        if root in folder.parents and not is_date_group and not is_inside_a_run:
            templates.add(name_template(folder))
    parents = sorted({parent for parent, _ in templates})
    return [
        folder
        for parent in parents
        for folder in sorted(parent.iterdir())
        if folder not in folders_with_logs
        and name_template(folder) in templates
        and folder.is_dir()
    ]


def _attach_to_runs(logs: list[MatchedLog], runs: list[DiscoveredRun]) -> list[MatchedLog]:
    """Add each log to the run whose folder contains it, and return the logs that fit no run."""
    runs_by_path, unattached = defaultdict(list), []
    for run in runs:
        runs_by_path[run.path].append(run)
    for log in logs:
        run_folders = (folder for folder in log.file.path.parents if folder in runs_by_path)
        owners = next((runs_by_path[folder] for folder in run_folders), [])
        if len(owners) == 1 and not _names_another_run(log.file, owners[0]):
            owners[0].files.append(log.file)
            owners[0].settings = settings_in_log(log.file) | owners[0].settings
        else:
            unattached.append(log)
    return unattached


def _names_another_run(file: LogFile, run: DiscoveredRun) -> bool:
    """Return whether a file's path has a seed, while nothing identifies the enclosing run."""
    path_in_run = parse_path(str(file.path.relative_to(run.path).with_suffix("")))
    is_identified = run.seed is not None or run.parsed.has_stamp or run.settings
    return path_in_run.seed is not None and not is_identified


def _additional_runs(
    candidates: list[DiscoveredRun], runs: list[DiscoveredRun]
) -> list[DiscoveredRun]:
    """Return the runs found in a second log format whose env and seed `runs` does not have yet."""
    existing = {(run.env_id, run.seed) for run in runs}
    env_ids = {env_id for env_id, _ in existing}
    return [
        run
        for run in candidates
        if run.seed is not None and (run.env_id, run.seed) not in existing
        if run.env_id in env_ids or run.env_in_path or run.settings
    ]


def _without_summary_tables(runs: list[DiscoveredRun], root: Path) -> list[DiscoveredRun]:
    """Drop loose tables without a seed if other runs have seeds, since they are summaries."""

    def is_summary(run: DiscoveredRun) -> bool:
        if _is_named_like_a_run(run) or run.settings:
            return False
        log_format = run.files[0].format
        is_table = log_format.is_named_freely and log_format is not common.MONITOR
        return (is_table and run.path == root) or log_format in (OTHER_TABLE, OTHER_JSON)

    has_seeds = any(run.seed is not None for run in runs)
    return [run for run in runs if not (has_seeds and is_summary(run))]


# Selecting runs


def _apply_filters(runs: list[DiscoveredRun], options: ReadOptions) -> list[DiscoveredRun]:
    """Return the runs that satisfy the side's `?NAME=VALUE` filters, and raise if none does.

    A filter on a table's column keeps the run here, and selects rows when the table is read.
    """
    for name, wanted in options.where:
        if (name, wanted) in HINTS:
            continue
        kept, seen_values = [], set[str]()
        for run in runs:
            labels = {"seed": run.seed, "env_id": run.env_id}
            # Error messages quote the comparable form of a setting, so both forms must match.
            raw = run.settings | labels
            comparable = comparable_settings(run.settings, run.path, run.seed or 0) | labels
            values = [settings[name] for settings in (raw, comparable) if name in settings]
            if name == "experiment":
                values += filter(None, run.experiment_labels)
            is_column = name not in raw and any(_has_any_column(f, [name]) for f in run.files)
            is_for_chart = not values and any(file.format is WANDB_CSV for file in run.files)
            is_match = any(matches_filter(name, value, wanted) for value in values)
            if is_column or is_for_chart or is_match:
                kept.append(run)
            seen_values.update(map(str, values))
        if not kept:
            advice = "Check the name."
            if seen_values:
                advice = f"Its runs have {listing(sorted(seen_values))}."
            raise UserError(f"No run of {options.side} has {name} = {wanted}. {advice}")
        runs = kept
    return runs


def _has_any_column(file: LogFile, names: Iterable[str]) -> bool:
    return not set(map(fold, file.columns)).isdisjoint(map(fold, names))


def _select_command(runs: list[DiscoveredRun], options: ReadOptions) -> list[DiscoveredRun]:
    """Return the runs that --command selects. In external logs it matches the experiment's name."""
    wanted, names = options.command, sorted({_experiment_name(run) for run in runs if run.files})
    if not wanted or len(names) < 2:
        return runs
    containing = [name for name in names if wanted.lower() in name.lower()]
    chosen = [wanted] if wanted in names else containing
    if not chosen:
        raise UserError(
            f"No experiment in {options.side} has a name that contains {wanted!r}. "
            f"It has: {listing(names)}"
        )
    return [run for run in runs if _experiment_name(run) in chosen]


def _experiment_name(run: DiscoveredRun) -> str:
    """Return the run's algorithm or experiment name, from its settings or its path."""
    names = (run.algorithm, *(run.settings.get(key) for key in EXPERIMENT_KEYS), run.experiment)
    return next((name for name in names if name and isinstance(name, str)), "")


def _to_run(discovered: DiscoveredRun, command_name: str, options: ReadOptions) -> Run:
    """Return a `Run` that reads the discovered files on demand, or a failed one if it has none."""
    seed, name = discovered.seed or 0, _experiment_name(discovered)
    flags = comparable_settings(discovered.settings, discovered.path, seed)
    flags = flags or ({"exp_name": name} if name else {})
    run = Run(discovered.env_id, seed, command_name=command_name, facts={"flags": flags})
    if not discovered.files:
        return replace(run, failure=f"logged nothing in {discovered.path}")
    logs, part = RunLogs(discovered.files, options), discovered.files[-1].part
    return replace(run, series=logs, by_step=logs.by_step, **(part.state if part else {}))


def _is_result_file(file: LogFile) -> bool:
    """Return whether a file holds exported results, where a plain `reward` means the score."""
    if file.format is common.TENSORBOARD_CSV:
        return "-tag-" not in file.path.name
    is_exported = file.format in (OTHER_TABLE, OTHER_JSON, common.ARRAY)
    return is_exported or (file.part is not None and file.format is not MLFLOW)

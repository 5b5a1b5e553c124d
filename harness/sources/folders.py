"""Other people's logs as a side: a file, a folder, a path pattern, or an MLflow server."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from harness.base import notes
from harness.base.cases import case_name
from harness.base.errors import UserError
from harness.base.metrics import RESULT_KEYS, RETURN_KEYS, fold
from harness.base.runs import Run, Side
from harness.base.text import listing
from harness.sources import identity
from harness.sources.formats import known
from harness.sources.formats.known import MLFLOW, OTHER_JSON, OTHER_TABLE, WANDB_CSV, LogFile
from harness.sources.identity import Entry, Found, Identifier
from harness.sources.logs import MAX_FILES, RunLogs, find_logs
from harness.sources.options import READINGS, REPEATS_ARE_SEEDS, ReadOptions, matches
from harness.sources.paths import NAME_KEYS, STAMP, Match, fixed_folder, match_pattern, parse_path
from harness.sources.settings import as_flags, settings_in_log

SERVER = re.compile(r"https?://")
LABELS = set(map(fold, (*known.ENV_KEYS, *known.SEED_KEYS, *known.REPEAT_KEYS)))


def side_from_logs(text: str, options: ReadOptions) -> Side:
    found, unused = _find_runs(text, options)
    if not found:
        raise UserError(f"No runs match {options.side}. Check the names and values after the ?.")
    found = identity.with_names_as_told(_of_command(_where(found, options), options), options)

    has_algorithms = len({run.algorithm for run in found if run.files} - {""}) > 1
    by_case = defaultdict(list)
    for run in found:
        by_case[run.algorithm if has_algorithms else "", run.env_id].append(run)
    runs, repeated = [], []
    for (name, env_id), candidates in sorted(by_case.items()):
        chosen, seeds = identity.one_for_each_seed(candidates, case_name(name, env_id), options)
        runs += [_as_run(run, name, options) for run in chosen]
        repeated += [f"{case_name(name, env_id)} seed {seed}" for seed in seeds]
    noted = [notes.newest_of_seed(side=options.side, runs=repeated)] if repeated else []
    if unused:
        what = f"{listing(unused)}, of no run that was found"
        noted.append(notes.left_out(options.side, what, "A pattern can name them."))
    is_results = all(_holds_results(file) for run in found for file in run.files[:1])
    keys = RESULT_KEYS if is_results else RETURN_KEYS
    return Side(options.side, runs, notes=noted, return_keys=keys)


def _logs_at(match: Match, printed: bool, arrays: bool = False) -> list[LogFile]:
    if match.path.is_dir():
        return find_logs(match.path, follow_links=True, printed=printed, arrays=arrays)
    return list(filter(None, [known.classify(match.path, printed, is_named=True)]))


def _no_logs(matched: list[Match], options: ReadOptions) -> UserError:
    texts = (file.path for match in matched for file in _logs_at(match, printed=True))
    if text := max(itertools.islice(texts, 100), key=lambda p: p.stat().st_size, default=None):
        advice = known.PRINTED.function("advise_on")(text, options.printed_as)
        return UserError(f"{text} is in no format that curvediff knows. {advice}")
    return UserError(
        f"There are no logs at {options.side}. Looked for TensorBoard events, tables, JSON, text, "
        ".npy arrays, and the files of Stable-Baselines3, W&B and MLflow. Check the path. "
        "A pattern goes in quotes, and has {env_id}, {seed} or *."
    )


def _find_runs(text: str, options: ReadOptions) -> tuple[list[Found], list[str]]:
    """The runs, and the files that may be logs but are of none of them."""
    if SERVER.match(text):
        return identity.tracked_runs(text, options), []
    path = Path(text).expanduser()
    if path.exists():
        root = path if path.is_dir() else path.parent
        matched = [Match(path, is_whole_side=not path.is_dir())]
    else:
        root, matched = fixed_folder(str(path)), match_pattern(str(path))
    files, empty = _matched_files(matched, options, arrays=False)
    # Beside other logs, .npy files are more likely to be data than scores.
    if not files:
        files, empty = _matched_files(matched, options, arrays=True)
    if not files:
        raise _no_logs(matched, options)

    identifier, rank = Identifier(root), min(file.format.rank for file, _ in files)
    main = [pair for pair in files if pair[0].format.rank == rank]
    if all(file.format is MLFLOW for file, _ in main):
        return [run for file, _ in main for run in identity.tracked_runs(file.path, options)], []
    runs = identifier.runs([entry for pair in main for entry in _entries(*pair, options)])
    if matched[0].path == root:
        empty = [Match(folder) for folder in _folders_without_logs(runs, root)]
    dead = [identifier.without_logs(match) for match in empty]
    runs += [run for run in dead if run.seed is not None or run.name.is_dated or run.is_repeat]

    others = _attach([pair for pair in files if pair[0].format.rank > rank], runs)
    extra = identifier.runs([Entry(file, match) for file, match in others if file.format.rank == 1])
    runs = _without_summaries(runs + _not_yet_found(extra, runs), root)
    used = {file.path for run in runs for file in run.files}
    unused = [file for file, _ in files if file.path not in used]
    copies = known.WANDB_FILE, MLFLOW, known.CONSOLE
    return runs, [str(f.path) for f in unused if f.format not in copies and not options.where]


def _matched_files(
    matched: list[Match], options: ReadOptions, arrays: bool
) -> tuple[list[tuple[LogFile, Match]], list[Match]]:
    """Return each log file with the match that holds it, and the matched folders without logs."""
    matched_by: dict[LogFile, Match] = {}
    empty = []
    for match in matched:
        logs = _logs_at(match, bool(options.log_pattern), arrays)
        matched_by |= {file: match for file in logs if file not in matched_by}
        empty += [match] if not logs and match.path.is_dir() else []
        if len(matched_by) > MAX_FILES:
            raise UserError(f"{options.side} has over {MAX_FILES:,} log files. Narrow the pattern.")
    files = known.without_earlier_checkpoints([*matched_by])
    return [(file, matched_by[file]) for file in files], empty


def _not_yet_found(extra: list[Found], runs: list[Found]) -> list[Found]:
    """A seed or an environment that only logs in another format is still one of the side's."""
    known = {(run.env_id, run.seed) for run in runs}
    env_ids = {env_id for env_id, _ in known}
    return [
        run
        for run in extra
        if run.seed is not None and (run.env_id, run.seed) not in known
        if run.env_id in env_ids or run.env_in_path or run.settings
    ]


def _entries(file: LogFile, match: Match, options: ReadOptions) -> list[Entry]:
    labels = LABELS.intersection(map(fold, file.columns))
    is_odd = file.format is OTHER_TABLE and len(file.columns) < 2
    is_whole_side = match.is_whole_side and (is_odd or bool(labels & {"seed", "envid"}))
    is_narrowed = REPEATS_ARE_SEEDS in options.where or _filters_rows(file, dict(options.where))
    has_seed_keys = any(known.seed_in_label(name) is not None for name in file.columns)
    has_seed_keys = has_seed_keys or bool(known.seed_columns(file.columns))
    is_document = file.format is OTHER_JSON and match.is_whole_side
    may_hold_several = labels or is_whole_side or is_narrowed or file.format is WANDB_CSV
    may_hold_several = may_hold_several or has_seed_keys or is_document
    split = may_hold_several and file.format.is_text and file.format.function("split")
    parts = split(file.path, options, is_whole_side) if split else None
    if parts is None or (match.seed is not None and len({part.seed for part in parts}) > 1):
        return [Entry(file, match)]
    return [Entry(file._replace(part=part), match, len(parts) > 1) for part in parts]


def _without_summaries(runs: list[Found], root: Path) -> list[Found]:
    """Beside runs with seeds, a loose table that names none is someone's notes."""

    def is_summary(run: Found) -> bool:
        if run.seed is not None or run.name.is_dated or run.is_repeat or run.settings:
            return False
        kind = run.files[0].format
        is_loose = run.place == root and kind.is_text and kind is not known.MONITOR
        return is_loose or kind in (OTHER_TABLE, OTHER_JSON)

    has_seeds = any(run.seed is not None for run in runs)
    return [run for run in runs if not (has_seeds and is_summary(run))]


def _folders_without_logs(runs: list[Found], root: Path) -> list[Path]:
    """Named like their neighbours but for a number or a date: a run died there before logging."""

    def shape(folder: Path) -> tuple[Path, str]:
        return folder.parent, re.sub(r"\d+", "0", STAMP.sub("*", folder.name))

    places = {run.place for run in runs}
    logged = {folder for run in runs for file in run.files for folder in file.path.parents}
    inside = (f for f in logged if root in f.parents and (f in places or not STAMP.search(f.name)))
    shapes = {shape(f) for f in inside if not places.intersection(f.parents) - {root}}
    parents = sorted({parent for parent, _ in shapes})
    neighbours = (f for parent in parents for f in sorted(parent.iterdir()))
    return [f for f in neighbours if f not in logged and shape(f) in shapes and f.is_dir()]


def _attach(files: list[tuple[LogFile, Match]], runs: list[Found]) -> list[tuple[LogFile, Match]]:
    """Adds each file to the run in whose folder it is. Returns the others."""
    by_place, others = defaultdict(list), []
    for run in runs:
        by_place[run.place].append(run)
    for file, match in files:
        owners = next((by_place[folder] for folder in file.path.parents if folder in by_place), [])
        if len(owners) == 1 and not _is_another_run(file, owners[0]):
            owners[0].files.append(file)
            owners[0].settings = settings_in_log(file) | owners[0].settings
        else:
            others.append((file, match))
    return others


def _is_another_run(file: LogFile, run: Found) -> bool:
    inner = parse_path(str(file.path.relative_to(run.place).with_suffix("")))
    return inner.seed is not None and run.seed is None and not (run.name.is_dated or run.settings)


def _filters_rows(file: LogFile, names: Iterable[str]) -> bool:
    return not set(map(fold, file.columns)).isdisjoint(map(fold, names))


def _where(runs: list[Found], options: ReadOptions) -> list[Found]:
    """Rows are filtered as their table is read."""
    for name, wanted in options.where:
        if (name, wanted) in READINGS:
            continue
        kept, seen = [], set[str]()
        for run in runs:
            own = {"seed": run.seed, "env_id": run.env_id}
            sources = run.settings | own, as_flags(run.settings, run.place, run.seed or 0) | own
            values = [found[name] for found in sources if name in found]
            values += filter(None, run.labels) if name == "experiment" else []
            is_in_rows = name not in sources[0] and any(_filters_rows(f, [name]) for f in run.files)
            is_in_chart = not values and any(file.format is WANDB_CSV for file in run.files)
            if is_in_rows or is_in_chart or any(matches(name, value, wanted) for value in values):
                kept.append(run)
            seen.update(map(str, values))
        if not kept:
            has = f"Its runs have {listing(sorted(seen))}." if seen else "Check the name."
            raise UserError(f"No run of {options.side} has {name} = {wanted}. {has}")
        runs = kept
    return runs


def _experiment_name(run: Found) -> str:
    names = (run.algorithm, *(run.settings.get(key) for key in NAME_KEYS), run.experiment)
    return next((name for name in names if name and isinstance(name, str)), "")


def _of_command(runs: list[Found], options: ReadOptions) -> list[Found]:
    """In a folder, the name of an experiment or an algorithm stands for its command."""
    text, names = options.command, sorted({_experiment_name(run) for run in runs if run.files})
    if not text or len(names) < 2:
        return runs
    chosen = [text] if text in names else [name for name in names if text.lower() in name.lower()]
    if not chosen:
        raise UserError(
            f"No experiment in {options.side} is called or contains {text!r}. "
            f"It has: {listing(names)}"
        )
    return [run for run in runs if _experiment_name(run) in chosen]


def _as_run(run: Found, command_name: str, options: ReadOptions) -> Run:
    seed, name = run.seed or 0, _experiment_name(run)
    flags = as_flags(run.settings, run.place, seed) or ({"exp_name": name} if name else {})
    found = Run(run.env_id, seed, command_name=command_name, facts={"flags": flags})
    if not run.files:
        return replace(found, failure=f"logged nothing in {run.place}")
    logs, part = RunLogs(run.files, options), run.files[-1].part
    return replace(found, series=logs, by_step=logs.by_step, **(part.state if part else {}))


def _holds_results(file: LogFile) -> bool:
    """Such a table is about the score, so its column may have a name as plain as `reward`."""
    if file.format is known.TENSORBOARD_CSV:
        return "-tag-" not in file.path.name
    is_table = file.format in (OTHER_TABLE, OTHER_JSON, known.ARRAY)
    return is_table or (file.part is not None and file.format is not MLFLOW)

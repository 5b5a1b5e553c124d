"""Other people's logs, a file, a folder or a path pattern, as a side."""

import re
from collections import defaultdict
from pathlib import Path

from harness.base import notes
from harness.base.cases import case_name
from harness.base.errors import UserError
from harness.base.metrics import RESULT_KEYS, RETURN_KEYS, fold
from harness.base.runs import Run, Side
from harness.base.text import listing
from harness.sources.experiments import one_for_each_seed
from harness.sources.formats.known import (
    MONITOR,
    OTHER_TABLE,
    TENSORBOARD_CSV,
    WANDB_CSV,
    WANDB_FILE,
    LogFile,
    classify,
)
from harness.sources.formats.log import ENV_KEYS, REPEAT_KEYS, SEED_KEYS
from harness.sources.identity import Entry, Found, Identifier
from harness.sources.logs import MAX_FILES, RunLogs, find_logs
from harness.sources.options import ReadOptions, matches
from harness.sources.paths import Match, fixed_folder, match_pattern, parse_path
from harness.sources.settings import as_flags, settings_in_log
from harness.sources.vocabulary import NAME_KEYS, STAMP

LABELS = set(map(fold, (*ENV_KEYS, *SEED_KEYS, *REPEAT_KEYS)))


def side_from_logs(text: str, options: ReadOptions) -> Side:
    path = Path(text).expanduser()
    if path.exists():
        root = path if path.is_dir() else path.parent
        matched = [Match(path, is_whole_side=not path.is_dir())]
    else:
        root, matched = fixed_folder(str(path)), match_pattern(str(path))
    found, unused = _find_runs(matched, root, options)
    if not found and options.where and matched:
        raise UserError(f"No rows match {options.side}. Check the names and values after the ?.")
    if not any(run.files for run in found):
        raise UserError(
            f"There are no logs at {options.side}. Looked for TensorBoard events, tables, JSON "
            "lines, Monitor files, evaluations.npz and W&B's files. Check the path. A pattern goes "
            "in quotes, and has {env_id}, {seed} or *."
        )
    found = _of_command(_where(found, options), options)

    has_algorithms = len({run.algorithm for run in found if run.files} - {""}) > 1
    by_case = defaultdict(list)
    for run in found:
        by_case[run.algorithm if has_algorithms else "", run.env_id].append(run)
    runs, repeated = [], []
    for (name, env_id), candidates in sorted(by_case.items()):
        chosen, seeds = one_for_each_seed(candidates, case_name(name, env_id), root, options)
        runs += [_as_run(run, name, options) for run in chosen]
        repeated += [f"{case_name(name, env_id)} seed {seed}" for seed in seeds]
    noted = [notes.newest_of_seed(side=options.side, runs=repeated)] if repeated else []
    noted += (
        [
            notes.left_out(
                options.side,
                f"{listing(unused)}, of no run that was found",
                "A pattern can name them.",
            )
        ]
        if unused
        else []
    )
    is_results = all(_holds_results(file) for run in found for file in run.files[:1])
    return Side(
        options.side,
        runs,
        notes=noted,
        return_keys=RESULT_KEYS if is_results else RETURN_KEYS,
    )


def _find_runs(
    matched: list[Match], root: Path, options: ReadOptions
) -> tuple[list[Found], list[str]]:
    """The runs, and the files that may be logs but are of none of them."""
    files: dict[Path, tuple[LogFile, Match]] = {}
    printed, empty = bool(options.log_pattern), []
    for match in matched:
        if match.path.is_dir():
            logs = find_logs(match.path, follow_links=True, printed=printed)
        else:
            logs = list(filter(None, [classify(match.path, printed, is_named=True)]))
        files |= {file.path: (file, match) for file in logs if file.path not in files}
        empty += [match] if not logs and match.path.is_dir() else []
        if len(files) > MAX_FILES:
            raise UserError(f"{options.side} has over {MAX_FILES:,} log files. Narrow the pattern.")
    if not files:
        return [], []

    identifier, rank = Identifier(root), min(file.format.rank for file, _ in files.values())
    main = [pair for pair in files.values() if pair[0].format.rank == rank]
    runs = identifier.runs([entry for pair in main for entry in _entries(*pair, options)])
    if matched[0].path == root:
        empty = [Match(folder) for folder in _folders_without_logs(runs, root)]
    dead = [identifier.without_logs(match) for match in empty]
    runs += [run for run in dead if run.seed is not None or run.name.is_dated or run.is_repeat]

    others = _attach([pair for pair in files.values() if pair[0].format.rank > rank], runs)
    extra = identifier.runs([Entry(file, match) for file, match in others if file.format.rank == 1])
    runs = _without_summaries(runs + _not_yet_found(extra, runs), root)
    used = {file.path for run in runs for file in run.files}
    unused = [file for file, _ in files.values() if file.path not in used]
    return runs, [str(f.path) for f in unused if f.format is not WANDB_FILE and not options.where]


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
    may_hold_several = labels or is_whole_side or file.format is WANDB_CSV
    if not may_hold_several or not hasattr(file.format.module, "split"):
        return [Entry(file, match)]
    parts = file.format.module.split(file.path, options, is_whole_side)
    if parts is None or (match.seed is not None and len({part.seed for part in parts}) > 1):
        return [Entry(file, match)]
    return [
        Entry(
            file._replace(part=part.read), match, part.env_id, part.seed, part.name, len(parts) > 1
        )
        for part in parts
    ]


def _without_summaries(runs: list[Found], root: Path) -> list[Found]:
    """Beside runs with seeds, a loose table that names none is someone's notes."""

    def is_summary(run: Found) -> bool:
        if run.seed is not None or run.name.is_dated or run.is_repeat or run.settings:
            return False
        kind = run.files[0].format
        return kind is OTHER_TABLE or (run.place == root and kind.is_text and kind is not MONITOR)

    has_seeds = any(run.seed is not None for run in runs)
    return [run for run in runs if not (has_seeds and is_summary(run))]


def _folders_without_logs(runs: list[Found], root: Path) -> list[Path]:
    """Named like their neighbours but for a number or a date: a run died there before logging."""

    def shape(folder: Path) -> tuple[Path, str]:
        return folder.parent, re.sub(r"\d+", "0", STAMP.sub("*", folder.name))

    places = {run.place for run in runs}
    logged = {folder for run in runs for file in run.files for folder in file.path.parents}
    shapes = {
        shape(f) for f in logged if root in f.parents and (f in places or not STAMP.search(f.name))
    }
    shapes = {
        found for found in shapes if not places.intersection([found[0], *found[0].parents]) - {root}
    }
    neighbours = (
        f for parent in sorted({parent for parent, _ in shapes}) for f in sorted(parent.iterdir())
    )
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
    return (
        run.seed is None and not run.name.is_dated and not run.settings and inner.seed is not None
    )


def _where(runs: list[Found], options: ReadOptions) -> list[Found]:
    """Rows are filtered as their table is read."""
    for name, wanted in options.where:
        kept, seen = [], set()
        for run in runs:
            known = run.settings | {"seed": run.seed, "env_id": run.env_id}
            columns = {fold(column) for file in run.files for column in file.columns}
            is_in_rows = fold(name) in columns or any(f.format is WANDB_CSV for f in run.files)
            if matches(name, known[name], wanted) if name in known else is_in_rows:
                kept.append(run)
            seen |= {str(known[name])} if name in known else set()
        if not kept:
            has = f"Its runs have {listing(sorted(seen))}." if seen else "Check the name."
            raise UserError(
                f"No run of {options.side} has the setting or column {name} = {wanted}. {has}"
            )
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
    return Run(
        run.env_id,
        seed,
        series=RunLogs(run.files, options),
        command_name=command_name,
        failure=None if run.files else f"logged nothing in {run.place}",
        facts={"flags": flags},
    )


def _holds_results(file: LogFile) -> bool:
    """Such a table is about the score, so its column may have a name as plain as `reward`."""
    if file.format is TENSORBOARD_CSV:
        return "-tag-" not in file.path.name
    return file.part is not None or file.format is OTHER_TABLE

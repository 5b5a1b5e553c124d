"""Runs in the store: what each left in its folder, and all of a name as a side."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from harness.base import notes
from harness.base.errors import UserError
from harness.base.files import digest
from harness.base.git import Repository
from harness.base.metrics import usual_return
from harness.base.notes import Note
from harness.base.runs import Curve, Run, Series, Side, require_one_experiment
from harness.base.suite import Policy
from harness.base.text import counted, listing
from harness.sources.formats.known import CONSOLE, EVENTS, OTHER_TABLE, PRINTED, LogFile, Question
from harness.sources.logs import RunLogs, UnreadableRun, find_logs
from harness.sources.options import ReadOptions
from harness.sources.settings import Settings, as_flags, settings_in_run
from harness.store.record import RunRecord, latest_attempts
from harness.store.secret_places import recall_secrets
from harness.store.store import Store
from harness.store.trace import Trace

OUR_FILES = re.compile(r"manifest\.json|upload\.log|slurm\.log|lock|cancel|\..*")


def side_from_store(store: Store, name: str, options: ReadOptions) -> Side:
    store.damaged.clear()
    attempts = _under_newest_names(store.named(name))
    if options.command:
        attempts = _of_command(attempts, options.command, name)
    attempts, noted = _one_experiment(attempts, name)
    kept = by_packages(store, attempts)[-1]
    if earlier := len(attempts) - len(kept):
        what = f"{counted(earlier, 'earlier run')} that had other packages"
        attempts, noted = kept, [*noted, notes.left_out(name, what)]
    noted += _what_the_name_stands_for(name, attempts)
    side = side_from_attempts(store, name, attempts, options)
    # Nothing passes while a run that may belong here cannot be read.
    unreadable = []
    for run_id, message in store.damaged.items():
        runs = _missing_for(run_id, message, attempts)
        unreadable += runs
        noted += [] if runs else [notes.damaged(message=message)]
    return replace(side, runs=side.runs + unreadable, notes=noted + side.notes)


def side_from_attempts(
    store: Store, label: str, attempts: list[RunRecord], options: ReadOptions
) -> Side:
    """Each case is read and scored as its newest run's suite said."""
    newest = {run.case: run for run in sorted(attempts, key=lambda run: run.created)}
    latest = latest_attempts(attempts)
    runs = [_as_run(store, run, newest[run.case], options) for run in latest.values()]

    noted = []
    earlier = [run for run in attempts if run.id != latest[run.case, run.seed].id]
    if failed := [f"{run.case} seed {run.seed} {run.failure}" for run in earlier if run.failure]:
        noted.append(notes.failed_attempts(side=label, runs=failed))
    if repeats := sum(run.succeeded for run in earlier):
        noted.append(notes.ran_twice(side=label, seeds=repeats))
    if len({run.fingerprint.environment_hash for run in latest.values()} - {None}) > 1:
        noted.append(notes.launched_in_parts(side=label))
    watch = tuple(case for case, run in newest.items() if run.scoring.watched)
    last = max(attempts, key=lambda run: run.created)
    return Side(
        label,
        runs,
        metrics={case: run.scored_by for case, run in newest.items()},
        notes=noted,
        policy=Policy(gate=last.scoring.gate, guard=last.scoring.guard, watch=watch),
        experiment_hash=digest(sorted({run.spec.experiment for run in attempts}, key=str)),
    )


def by_packages(store: Store, runs: list[RunRecord]) -> list[list[RunRecord]]:
    """Each case's runs, parted by the versions of what they imported. The newest come last."""
    by_case: dict[str, dict[str, list[RunRecord]]] = defaultdict(dict)
    traces = [_trace(name, store) for name in {run.fingerprint.trace for run in runs} - {None}]
    is_known = traces and all(trace and trace.packages for trace in traces)
    imported = {name for trace in traces if trace for name in trace.packages or ()}
    for run in sorted(runs, key=lambda run: run.created):
        versions = run.fingerprint.packages
        key = str([versions.get(name) for name in sorted(imported if is_known else versions)])
        by_case[run.case][key] = [*by_case[run.case].pop(key, []), run]
    newest_first = zip_longest(
        *(reversed(found.values()) for found in by_case.values()), fillvalue=[]
    )
    return [[run for group in groups for run in group] for groups in newest_first][::-1]


@functools.lru_cache(maxsize=64)
def _trace(name: str | None, store: Store) -> Trace | None:
    return Trace.named(name, store)


def _under_newest_names(attempts: list[RunRecord]) -> list[RunRecord]:
    """A command that was given a name since is still the same case."""
    names = {run.spec.command: run.spec.command_name for run in attempts if run.spec.command_name}
    return [
        run if run.spec.command_name else run.with_(command_name=names.get(run.spec.command, ""))
        for run in attempts
    ]


def _of_command(attempts: list[RunRecord], text: str, side: str) -> list[RunRecord]:
    runs = (
        [run for run in attempts if run.spec.command_name == text]
        or [run for run in attempts if run.spec.command == text]
        or [run for run in attempts if text in run.spec.command]
    )
    if not runs:
        known = listing(sorted({run.spec.command_name or run.spec.command for run in attempts}))
        raise UserError(
            f"No command under {side!r} is called or contains {text!r}. It has: {known}"
        )
    return runs


def _series(
    folder: Path, newest: RunRecord, options: ReadOptions, step: str | None = None
) -> Series:
    logs = functools.cache(
        lambda: stored_series(folder, newest, replace(options, shared_step=step))
    )

    def read(keys: Collection[str] | None) -> Mapping[str, Curve]:
        try:
            return logs()(keys)
        except UserError as error:
            raise error if isinstance(error, Question) else UnreadableRun(error) from None

    return read


def _as_run(store: Store, record: RunRecord, newest: RunRecord, options: ReadOptions) -> Run:
    folder = store.folder(record.id)
    trace = _trace(record.fingerprint.trace, store)
    is_finished = record.status == "finished"
    return Run(
        record.spec.env_id,
        record.seed,
        series=_series(folder, newest, options),
        by_step=functools.partial(_series, folder, newest, options),
        logged=record.outcome.logged or (),
        command_name=record.spec.command_name,
        failure=None if is_finished else record.failure,
        unfinished=not is_finished and not record.failure,
        cancelled=record.status == "cancelled",
        facts={
            "command": {"command": record.spec.command},
            "variables": record.spec.suite_variables,
            "flags": read_config(folder, record.seed, with_logs=is_finished),
            "packages": record.fingerprint.packages,
            "hardware": record.fingerprint.hardware,
            "inputs": _inputs(trace) if trace else {},
        },
        imported=trace.packages if trace else None,
        seconds=record.seconds,
        batch_size=record.outcome.batch_size,
        folder=folder,
    )


def _inputs(trace: Trace) -> dict[str, str]:
    """The files outside git and the variables that a run read, each by the start of a hash."""
    files = {name: trace.files[name] for name in trace.untracked if name in trace.files}
    states = files | {f"${name}": state or "missing" for name, state in trace.variables.items()}
    return {name: s if s == "missing" else f"hash {s[:4]}" for name, s in states.items()}


def _one_experiment(attempts: list[RunRecord], name: str) -> tuple[list[RunRecord], list[Note]]:
    """Refuse to pool different commands or code. An earlier false start is only noted."""
    by_case: dict[str, dict[tuple, list[RunRecord]]] = defaultdict(lambda: defaultdict(list))
    for run in attempts:
        by_case[run.case][run.spec.experiment].append(run)
    kept, false_starts = [], []
    for case, kinds in by_case.items():
        *older, newest = sorted(kinds.values(), key=lambda runs: runs[-1].created)
        rivals = [runs[0] for runs in older if any(run.succeeded for run in runs)]
        names = (
            f"`{r.spec.command}` in {r.id}, as {listing(r.tags)}" for r in (*rivals, newest[0])
        )
        advice = "Use a tag that only one of them has, or pick one with --command TEXT."
        require_one_experiment(repr(name), case, names, advice)
        kept += newest
        false_starts += [run for runs in older for run in runs]
    runs_left_out = counted(len(false_starts), "failed or unfinished run")
    note = notes.left_out(
        name, f"{runs_left_out} of an earlier command or code, none of whose runs succeeded"
    )
    return kept, [note] if false_starts else []


def _what_the_name_stands_for(name: str, attempts: list[RunRecord]) -> list[Note]:
    used = latest_attempts(attempts).values()
    if all(name in run.tags and run.spec.describe != name for run in used):
        repository = Repository.around(Path.cwd())
        tree = repository.resolve(name, "tree") if repository else None
        clash = tree and any(run.spec.tree_hash != tree for run in used)
        return [notes.tag_is_not_ref(side=name)] if clash else []
    chosen = sorted(
        {
            t
            for run in used
            if run.fingerprint.environment_hash
            for t in run.tags
            if t != run.spec.describe
        }
    )
    return [notes.ref_by_tags(side=name, tags=chosen)] if chosen else []


def _missing_for(run_id: str, message: str, others: list[RunRecord]) -> list[Run]:
    """A failed run for each case that may lack a damaged one, whose id gives only env and seed."""
    prefix, _, digits = run_id.rpartition("-")[0].rpartition("-s")
    seed = int(digits) if digits.isdigit() else -1
    alike = [run for run in others if run.id.startswith(f"{prefix}-s")]
    cases = {(run.spec.env_id, run.spec.command_name) for run in alike} or {(prefix or run_id, "")}
    cases -= {
        (run.spec.env_id, run.spec.command_name)
        for run in alike
        if run.seed == seed and run.succeeded
    }
    failure = f"cannot be read. {message}"
    return [Run(env_id, seed, command_name=name, failure=failure) for env_id, name in sorted(cases)]


def run_logs(folder: Path, options: ReadOptions) -> list[LogFile]:
    files, output = find_logs(folder), folder / "output.log"
    if LogFile(output, CONSOLE) in files:  # any other is what `tee` kept of it
        files = [file for file in files if file.format is not CONSOLE or file.path == output]
    return files + [LogFile(output, PRINTED)] * bool(options.log_pattern)


def stored_series(folder: Path, run: RunRecord, options: ReadOptions | None = None) -> RunLogs:
    """Read as the run's suite said, where the options say nothing."""
    options = options or ReadOptions()
    options = replace(
        options,
        step_key=options.step_key or run.scoring.step_key,
        restarts=options.restarts or run.scoring.restarts,
        log_pattern=options.log_pattern or run.scoring.log_pattern,
    )
    key = run.scored_by[0].key
    if options.log_pattern:  # what was printed is the first metric, unless a log file has that
        is_logged = key and key in RunLogs(find_logs(folder), options)(None).logged
        options = replace(options, printed_as="value" if is_logged else key)
    return RunLogs(run_logs(folder, options), options)


def with_logs_read(folder: Path, run: RunRecord) -> RunRecord:
    """With what it logged as its scoring finds it now, even if a file has gone. Writes nothing."""
    if run.status != "finished":
        return run
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    theirs = (file for file in files if file.parent != folder or not OUR_FILES.fullmatch(file.name))
    listed = sorted((str(file.relative_to(folder)), file.lstat().st_size) for file in theirs)
    listing_hash = digest(listed, run.scoring.log_pattern, [m.key for m in run.scoring.metrics])
    if run.outcome.logged is not None and run.outcome.listing_hash == listing_hash:
        return run
    try:
        return run.with_(logged=_logged_keys(folder, run), listing_hash=listing_hash)
    except UserError as error:
        return run.with_(status="crashed", reason=f"left logs that cannot be read: {error}")


def preload_readers() -> None:
    _ = EVENTS.function(), OTHER_TABLE.function()


def _logged_keys(folder: Path, run: RunRecord) -> list[str]:
    """Raises if something that is scored cannot be read. A question can wait for a verdict."""
    series = stored_series(folder, run)
    everything = series(None)
    logged = set(everything.logged)
    for metric in run.scoring.metrics:
        key = metric.key or usual_return(everything.logged) or ""
        with contextlib.suppress(Question):
            logged |= set(series([key]))  # also as the suite spells it
        if key not in logged and everything.unread:
            raise UserError(everything.unread[0])
    return sorted(logged)


def read_config(folder: Path, seed: int = -1, with_logs: bool = True) -> Settings:
    """The run's settings, without those that only name it."""
    recall_secrets(folder)
    found = settings_in_run(folder, find_logs(folder) if with_logs else ())
    return as_flags(found, folder, seed)

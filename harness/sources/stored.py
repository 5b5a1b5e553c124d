"""Read runs from the store: the logs in each run's folder, and all runs of a name as one side."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from harness.base.errors import UserError
from harness.base.files import digest
from harness.base.findings import (
    DamagedRecord,
    FailedAttempts,
    Finding,
    InputLeftOut,
    LaunchedInParts,
    RefFoundByTags,
    SeedsRanTwice,
    TagIsNotRef,
)
from harness.base.git import Repository
from harness.base.metrics import usual_return
from harness.base.runs import Curve, Run, Series, Side, require_one_experiment
from harness.base.suite import Policy
from harness.base.text import counted, listing
from harness.sources.formats.common import (
    CONSOLE,
    EVENTS,
    OTHER_TABLE,
    PRINTED,
    AmbiguityError,
    LogFile,
)
from harness.sources.logs import RunLogs, UnreadableRun, find_logs
from harness.sources.options import ReadOptions
from harness.sources.settings import Settings, comparable_settings, settings_in_run
from harness.store.record import RunRecord, latest_attempts
from harness.store.secret_places import recall_secrets
from harness.store.store import Store
from harness.store.trace import Trace

# The files that curvediff itself writes at the top of a run's folder.
HARNESS_FILES = re.compile(r"manifest\.json|upload\.log|slurm\.log|lock|cancel|\..*")


def side_from_store(store: Store, name: str, options: ReadOptions) -> Side:
    """Build a side from the stored runs that a tag or a git ref names."""
    store.damaged.clear()
    attempts = _with_current_command_names(store.named(name))
    if options.command:
        attempts = _select_command(attempts, options.command, name)
    attempts, findings = _newest_experiment(attempts, name)
    newest_runs = by_packages(store, attempts)[-1]
    if earlier_count := len(attempts) - len(newest_runs):
        description = f"{counted(earlier_count, 'earlier run')} that had other packages"
        attempts, findings = newest_runs, [*findings, InputLeftOut(name, description)]
    findings += _notes_on_name(name, attempts)
    side = side_from_attempts(store, name, attempts, options)
    # A damaged run that may belong to this side counts as failed, so that it blocks a pass.
    unreadable = []
    for run_id, message in store.damaged.items():
        runs = _runs_for_damaged_record(run_id, message, attempts)
        unreadable += runs
        findings += [] if runs else [DamagedRecord(message=message)]
    return replace(side, runs=side.runs + unreadable, findings=[*findings, *side.findings])


def side_from_attempts(
    store: Store, label: str, attempts: list[RunRecord], options: ReadOptions
) -> Side:
    """Build a side from the latest attempt at each case and seed.

    Each case is read and scored with the suite settings of its newest run.
    """
    newest_by_case = {run.case: run for run in sorted(attempts, key=lambda run: run.created)}
    latest = latest_attempts(attempts)
    runs = [_as_run(store, run, newest_by_case[run.case], options) for run in latest.values()]

    findings: list[Finding] = []
    earlier_attempts = [run for run in attempts if run.id != latest[run.case, run.seed].id]
    if failed := [
        f"{run.case} seed {run.seed} {run.failure}" for run in earlier_attempts if run.failure
    ]:
        findings.append(FailedAttempts(side=label, runs=failed))
    if repeats := sum(run.succeeded for run in earlier_attempts):
        findings.append(SeedsRanTwice(side=label, seeds=repeats))
    if len({run.fingerprint.environment_hash for run in latest.values()} - {None}) > 1:
        findings.append(LaunchedInParts(side=label))
    watch = tuple(case for case, run in newest_by_case.items() if run.scoring.watched)
    newest_run = max(attempts, key=lambda run: run.created)
    return Side(
        label,
        runs,
        metrics={case: run.scored_by for case, run in newest_by_case.items()},
        findings=findings,
        policy=Policy(gate=newest_run.scoring.gate, guard=newest_run.scoring.guard, watch=watch),
        experiment_hash=digest(sorted({run.spec.experiment for run in attempts}, key=str)),
    )


def by_packages(store: Store, runs: list[RunRecord]) -> list[list[RunRecord]]:
    """Group runs by the versions of the packages that they imported, oldest group first.

    Cases are grouped separately, so the last group has the newest runs of every case.
    """
    by_case: dict[str, dict[str, list[RunRecord]]] = defaultdict(dict)
    traces = [
        _cached_trace(name, store) for name in {run.fingerprint.trace for run in runs} - {None}
    ]
    imports_are_recorded = traces and all(trace and trace.packages for trace in traces)
    imported = {name for trace in traces if trace for name in trace.packages or ()}
    for run in sorted(runs, key=lambda run: run.created):
        versions = run.fingerprint.packages
        key = str(
            [versions.get(name) for name in sorted(imported if imports_are_recorded else versions)]
        )
        by_case[run.case][key] = [*by_case[run.case].pop(key, []), run]
    newest_first = zip_longest(
        *(reversed(case_groups.values()) for case_groups in by_case.values()), fillvalue=[]
    )
    return [[run for group in groups for run in group] for groups in newest_first][::-1]


@functools.lru_cache(maxsize=64)
def _cached_trace(name: str | None, store: Store) -> Trace | None:
    return Trace.named(name, store)


def _with_current_command_names(attempts: list[RunRecord]) -> list[RunRecord]:
    """Give older runs the name that their command has now, so that they count as the same case."""
    names = {run.spec.command: run.spec.command_name for run in attempts if run.spec.command_name}
    return [
        run if run.spec.command_name else run.with_(command_name=names.get(run.spec.command, ""))
        for run in attempts
    ]


def _select_command(attempts: list[RunRecord], text: str, side: str) -> list[RunRecord]:
    """Select runs by their command's name, or else its exact text, or else a part of its text."""
    runs = (
        [run for run in attempts if run.spec.command_name == text]
        or [run for run in attempts if run.spec.command == text]
        or [run for run in attempts if text in run.spec.command]
    )
    if not runs:
        commands = listing(sorted({run.spec.command_name or run.spec.command for run in attempts}))
        raise UserError(
            f"No command under {side!r} is named or contains {text!r}. Its commands are: {commands}"
        )
    return runs


def _lazy_series(
    folder: Path, newest: RunRecord, options: ReadOptions, step: str | None = None
) -> Series:
    """Return a function that reads a run's curves when they are first needed."""
    logs = functools.cache(
        lambda: stored_series(folder, newest, replace(options, shared_step=step))
    )

    def read(keys: Collection[str] | None) -> Mapping[str, Curve]:
        try:
            return logs()(keys)
        except UserError as error:
            raise error if isinstance(error, AmbiguityError) else UnreadableRun(error) from None

    return read


def _as_run(store: Store, record: RunRecord, newest: RunRecord, options: ReadOptions) -> Run:
    """Convert a stored record to a `Run`, read with the settings of its case's newest record."""
    folder = store.folder(record.id)
    trace = _cached_trace(record.fingerprint.trace, store)
    is_finished = record.status == "finished"
    return Run(
        record.spec.env_id,
        record.seed,
        series=_lazy_series(folder, newest, options),
        by_step=functools.partial(_lazy_series, folder, newest, options),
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
    """Describe the untracked files and the variables that a run read, each by a short hash."""
    files = {name: trace.files[name] for name in trace.untracked if name in trace.files}
    states = files | {f"${name}": state or "missing" for name, state in trace.variables.items()}
    return {name: s if s == "missing" else f"hash {s[:4]}" for name, s in states.items()}


def _newest_experiment(
    attempts: list[RunRecord], name: str
) -> tuple[list[RunRecord], list[Finding]]:
    """Keep each case's newest experiment, and refuse to pool different commands or code.

    An earlier experiment in which no run succeeded is left out, with a finding.
    """
    by_case: dict[str, dict[tuple, list[RunRecord]]] = defaultdict(lambda: defaultdict(list))
    for run in attempts:
        by_case[run.case][run.spec.experiment].append(run)
    kept, false_starts = [], []
    for case, experiments in by_case.items():
        *older, newest = sorted(experiments.values(), key=lambda runs: runs[-1].created)
        conflicting = [runs[0] for runs in older if any(run.succeeded for run in runs)]
        names = (
            f"`{r.spec.command}` in {r.id}, as {listing(r.tags)}" for r in (*conflicting, newest[0])
        )
        advice = "Use a tag that only one of them has, or pick one with --command TEXT."
        require_one_experiment(repr(name), case, names, advice)
        kept += newest
        false_starts += [run for runs in older for run in runs]
    runs_left_out = counted(len(false_starts), "failed or unfinished run")
    finding = InputLeftOut(
        name, f"{runs_left_out} of an earlier command or code, none of whose runs succeeded"
    )
    return kept, [finding] if false_starts else []


def _notes_on_name(name: str, attempts: list[RunRecord]) -> list[Finding]:
    """Return findings on which runs a name selected, if it could be a tag or a git ref."""
    runs = latest_attempts(attempts).values()
    if all(name in run.tags and run.spec.describe != name for run in runs):
        repository = Repository.around(Path.cwd())
        tree = repository.resolve(name, "tree") if repository else None
        ref_has_other_code = tree and any(run.spec.tree_hash != tree for run in runs)
        return [TagIsNotRef(side=name)] if ref_has_other_code else []
    tags = sorted(
        {
            tag
            for run in runs
            if run.fingerprint.environment_hash
            for tag in run.tags
            if tag != run.spec.describe
        }
    )
    return [RefFoundByTags(side=name, tags=tags)] if tags else []


def _runs_for_damaged_record(run_id: str, message: str, others: list[RunRecord]) -> list[Run]:
    """Return a failed run for each case that a damaged record may belong to.

    Only the record's id can be read, which gives the environment and the seed but no command.
    """
    prefix, _, digits = run_id.rpartition("-")[0].rpartition("-s")
    seed = int(digits) if digits.isdigit() else -1
    same_env_runs = [run for run in others if run.id.startswith(f"{prefix}-s")]
    cases = {(run.spec.env_id, run.spec.command_name) for run in same_env_runs} or {
        (prefix or run_id, "")
    }
    cases -= {
        (run.spec.env_id, run.spec.command_name)
        for run in same_env_runs
        if run.seed == seed and run.succeeded
    }
    failure = f"cannot be read. {message}"
    return [Run(env_id, seed, command_name=name, failure=failure) for env_id, name in sorted(cases)]


def run_logs(folder: Path, options: ReadOptions) -> list[LogFile]:
    """List the log files in a stored run's folder."""
    files, output = find_logs(folder), folder / "output.log"
    # Any other console log is a copy of this output, such as one written by `tee`.
    if LogFile(output, CONSOLE) in files:
        files = [file for file in files if file.format is not CONSOLE or file.path == output]
    return files + [LogFile(output, PRINTED)] * bool(options.log_pattern)


def stored_series(folder: Path, run: RunRecord, options: ReadOptions | None = None) -> RunLogs:
    """Open a stored run's logs. Options that are not given come from the run's suite."""
    options = options or ReadOptions()
    options = replace(
        options,
        step_key=options.step_key or run.scoring.step_key,
        restarts=options.restarts or run.scoring.restarts,
        log_pattern=options.log_pattern or run.scoring.log_pattern,
    )
    key = run.scored_by[0].key
    # Printed scores count as the first metric, unless a log file already has that key.
    if options.log_pattern:
        is_logged = key and key in RunLogs(find_logs(folder), options)(None).logged
        options = replace(options, printed_as="value" if is_logged else key)
    return RunLogs(run_logs(folder, options), options)


def with_logs_read(folder: Path, run: RunRecord) -> RunRecord:
    """Return the record with an up-to-date list of the keys that the run logged.

    The logs are read again only if the folder's files or the scoring have changed. A run whose logs
    cannot be read is returned as crashed. Nothing is written to the store.
    """
    if run.status != "finished":
        return run
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    script_files = (
        file for file in files if file.parent != folder or not HARNESS_FILES.fullmatch(file.name)
    )
    file_sizes = sorted(
        (str(file.relative_to(folder)), file.lstat().st_size) for file in script_files
    )
    listing_hash = digest(file_sizes, run.scoring.log_pattern, [m.key for m in run.scoring.metrics])
    if run.outcome.logged is not None and run.outcome.listing_hash == listing_hash:
        return run
    try:
        return run.with_(logged=_logged_keys(folder, run), listing_hash=listing_hash)
    except UserError as error:
        return run.with_(status="crashed", reason=f"left logs that cannot be read: {error}")


def preload_readers() -> None:
    """Import the usual log readers ahead of their first use."""
    _ = EVENTS.function(), OTHER_TABLE.function()


def _logged_keys(folder: Path, run: RunRecord) -> list[str]:
    """Return the keys that a run logged, and raise if a scored metric cannot be read.

    An ambiguous log is not the run's fault, so that error is left until the runs are judged.
    """
    series = stored_series(folder, run)
    everything = series(None)
    logged = set(everything.logged)
    for metric in run.scoring.metrics:
        key = metric.key or usual_return(everything.logged) or ""
        with contextlib.suppress(AmbiguityError):
            logged |= set(series([key]))  # Also list the key in the suite's spelling.
        if key not in logged and everything.unread:
            raise UserError(everything.unread[0])
    return sorted(logged)


def read_config(folder: Path, seed: int = -1, with_logs: bool = True) -> Settings:
    """Return a run's settings, without those that only identify it, such as its seed."""
    recall_secrets(folder)
    settings = settings_in_run(folder, find_logs(folder) if with_logs else ())
    return comparable_settings(settings, folder, seed)

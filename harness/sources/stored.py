"""Runs in the store: what each left in its folder, and all of a name as a side."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.files import digest
from harness.base.git import Repository
from harness.base.metrics import usual_return
from harness.base.runs import Curve, Finding, Run, Side, require_one_experiment
from harness.base.text import listing
from harness.sources.curves import UnreadableRun
from harness.sources.formats.known import PRINTED, LogFile
from harness.sources.formats.log import LIKE_A_RETURN, Question, StepQuestion
from harness.sources.logs import RunLogs, find_logs
from harness.sources.options import ReadOptions
from harness.sources.settings import (
    Settings,
    as_flags,
    settings_in_run,
)
from harness.store.manifest import Manifest, latest_attempts
from harness.store.store import Store


def side_from_store(store: Store, name: str, options: ReadOptions) -> Side:
    store.damaged.clear()
    attempts = store.named(name)
    if options.command:
        attempts = _of_command(attempts, options.command, name)
    attempts, findings = _one_kind_of_work(attempts, name)
    findings += _what_the_name_stands_for(name, attempts)
    side = side_from_attempts(store, name, attempts, options)
    # Nothing passes while a run that may belong here cannot be read.
    unreadable = []
    for run_id, message in store.damaged.items():
        runs = _missing_for(run_id, message, attempts)
        unreadable += runs
        findings += [] if runs else [Finding("damaged", message=message)]
    return replace(side, runs=side.runs + unreadable, findings=findings + side.findings)


def side_from_attempts(
    store: Store, label: str, attempts: list[Manifest], options: ReadOptions
) -> Side:
    """Each case is read and scored as its newest run's suite said."""
    newest = {run.case: run for run in sorted(attempts, key=lambda run: run.created)}
    latest = latest_attempts(attempts)
    runs = [_as_run(store, run, newest[run.case], options) for run in latest.values()]

    findings = []
    earlier = [run for run in attempts if run.id != latest[run.case, run.seed].id]
    if failed := [f"{run.case} seed {run.seed} {run.failure}" for run in earlier if run.failure]:
        findings.append(Finding("failed_attempts", side=label, runs=failed))
    if repeats := sum(run.succeeded for run in earlier):
        findings.append(Finding("ran_twice", side=label, seeds=repeats))
    if len({run.variables for run in latest.values()} - {None}) > 1:
        findings.append(Finding("launched_in_parts", side=label))
    last = max(attempts, key=lambda run: run.created)
    return Side(
        label,
        runs,
        metrics={case: run.scored_by for case, run in newest.items()},
        findings=findings,
        gate=last.gate,
        guard=last.guard,
        watch=[case for case, run in newest.items() if run.watched],
        work=digest(sorted({run.work for run in attempts}, key=str)),
    )


def _of_command(attempts: list[Manifest], text: str, side: str) -> list[Manifest]:
    runs = (
        [run for run in attempts if run.command_name == text]
        or [run for run in attempts if run.command == text]
        or [run for run in attempts if text in run.command]
    )
    if not runs:
        known = listing(sorted({run.command_name or run.command for run in attempts}))
        raise UserError(
            f"No command under {side!r} is called or contains {text!r}. It has: {known}"
        )
    return runs


def _as_run(store: Store, manifest: Manifest, newest: Manifest, options: ReadOptions) -> Run:
    folder = store.folder(manifest.id)
    logs = functools.cache(lambda: stored_series(folder, newest, options))

    def read(keys: Collection[str] | None) -> Mapping[str, Curve]:
        try:
            return logs()(keys)
        except UserError as error:
            raise error if isinstance(error, Question) else UnreadableRun(error) from None

    is_finished = manifest.status == "finished"
    return Run(
        manifest.env_id,
        manifest.seed,
        series=read,
        logged=manifest.logged or (),
        command_name=manifest.command_name,
        failure=None if is_finished else manifest.failure,
        unfinished=not is_finished and not manifest.failure,
        cancelled=manifest.status == "cancelled",
        facts={
            "command": {"command": manifest.command},
            "variables": manifest.suite_variables,
            "flags": read_config(folder, manifest.seed, with_logs=is_finished),
            "packages": manifest.packages,
            "hardware": manifest.hardware,
        },
        seconds=manifest.seconds,
        batch_size=manifest.batch_size,
        folder=folder,
    )


def _one_kind_of_work(attempts: list[Manifest], name: str) -> tuple[list[Manifest], list[Finding]]:
    """Refuse to pool different commands or code. An earlier false start is only noted."""
    by_case: dict[str, dict[tuple, list[Manifest]]] = defaultdict(lambda: defaultdict(list))
    for run in attempts:
        by_case[run.case][run.work].append(run)
    kept, false_starts = [], []
    for case, kinds in by_case.items():
        *older, newest = sorted(kinds.values(), key=lambda runs: runs[-1].created)
        rivals = [runs[0] for runs in older if any(run.succeeded for run in runs)]
        names = (f"`{r.command}` in {r.id}, as {listing(r.tags)}" for r in (*rivals, newest[0]))
        advice = "Use a tag that only one of them has, or pick one with --command TEXT."
        require_one_experiment(repr(name), case, names, advice)
        kept += newest
        false_starts += [run for runs in older for run in runs]
    note = Finding("false_starts", side=name, runs=len(false_starts))
    return kept, [note] if false_starts else []


def _what_the_name_stands_for(name: str, attempts: list[Manifest]) -> list[Finding]:
    used = latest_attempts(attempts).values()
    if all(name in run.tags and run.describe != name for run in used):
        repository = Repository.around(Path.cwd())
        tree = repository.resolve(name, "tree") if repository else None
        clash = tree and any(run.code != tree for run in used)
        return [Finding("tag_is_not_ref", side=name)] if clash else []
    chosen = sorted({t for run in used if run.variables for t in run.tags if t != run.describe})
    return [Finding("ref_by_tags", side=name, tags=chosen)] if chosen else []


def _missing_for(run_id: str, message: str, others: list[Manifest]) -> list[Run]:
    """A failed run for each case that may lack a damaged one, whose id gives only env and seed."""
    prefix, _, digits = run_id.rpartition("-")[0].rpartition("-s")
    seed = int(digits) if digits.isdigit() else -1
    alike = [run for run in others if run.id.startswith(f"{prefix}-s")]
    cases = {(run.env_id, run.command_name) for run in alike} or {(prefix or run_id, "")}
    cases -= {(run.env_id, run.command_name) for run in alike if run.seed == seed and run.succeeded}
    failure = f"cannot be read. {message}"
    return [Run(env_id, seed, command_name=name, failure=failure) for env_id, name in sorted(cases)]


def _files(folder: Path, options: ReadOptions) -> list[LogFile]:
    printed = [LogFile(folder / "output.log", PRINTED)] if options.log_pattern else []
    return find_logs(folder) + printed


def stored_series(folder: Path, run: Manifest, options: ReadOptions | None = None) -> RunLogs:
    """Read as the run's suite said, where the options say nothing."""
    options = options or ReadOptions()
    options = replace(
        options,
        step_key=options.step_key or run.step_key,
        restarts=options.restarts or run.restarts,
        log_pattern=options.log_pattern or run.log_pattern,
    )
    key = run.scored_by[0].key
    if options.log_pattern:  # what was printed is the first metric, unless a log file has that
        is_logged = key and key in RunLogs(find_logs(folder), options)(None).logged
        options = replace(options, printed_as="value" if is_logged else key)
    return RunLogs(_files(folder, options), options)


def logged_keys(folder: Path, run: Manifest) -> list[str]:
    """Raises if something that is scored cannot be read. A question can wait for a verdict."""
    series = stored_series(folder, run)
    everything = series(None)
    logged = set(everything.logged)
    for metric in run.scored_by:
        key = metric.key or usual_return(everything.logged) or ""
        with contextlib.suppress(Question):
            logged |= set(series([key]))  # also as the suite spells it
        if key not in logged and everything.unread:
            raise UserError(everything.unread[0])
    return sorted(logged)


def read_config(folder: Path, seed: int = -1, with_logs: bool = True) -> Settings:
    """The run's settings, without those that only name it."""
    found = settings_in_run(folder, find_logs(folder) if with_logs else ())
    return as_flags(found, folder, seed)


class Survey(NamedTuple):
    files: list[Path]  # relative to the run's folder
    keys: list[str]
    return_key: str | None  # what is scored if the suite names no metric
    return_candidates: list[str]
    step_candidates: list[str]  # if the suite must name one
    problems: list[str]
    points: int = 0  # of the metric, or the return
    last_step: float | None = None


def survey_run(
    folder: Path, options: ReadOptions | None = None, metric: str | None = None
) -> Survey:
    """What a suite needs to know of a script's logs. Bad logs raise nothing."""
    options = options or ReadOptions()
    files = _files(folder, options)
    curves = RunLogs(files, options)(None)
    keys, usual = sorted(curves.logged), usual_return(curves.logged)
    alike = sorted(filter(LIKE_A_RETURN.search, keys), key=len)
    candidates = list(dict.fromkeys(filter(None, [usual, *alike])))
    key = metric or next(iter(candidates), "")
    problem, origin = curves.problems.get(key), curves.origins.get(key)
    steps = list(problem.candidates) if isinstance(problem, StepQuestion) else []
    return Survey(
        [file.path.relative_to(folder) for file in files],
        keys,
        usual,
        candidates,
        steps,
        curves.unread + ([str(problem)] if problem and not steps else []),
        len(curves[key].steps) if origin else 0,
        float(curves[key].steps[-1]) if origin else None,
    )

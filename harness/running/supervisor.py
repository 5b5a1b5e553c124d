"""Sees one process to its end and records its runs' outcomes, with or without a launcher alive."""

import contextlib
import json
import math
import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from harness.base import redaction
from harness.base.cases import with_seeds
from harness.base.errors import UserError
from harness.base.files import file_hash, write_atomically
from harness.base.text import listing
from harness.running.observer import Observer
from harness.running.pair_supervisor import supervise_pair, was_stopped_by_lockstep
from harness.running.process import GRACE_SECONDS, run_process
from harness.sources.stored import read_config, with_logs_read
from harness.store.record import CANCELLED, Handle, Outcome, now
from harness.store.secret_places import record_secret_places
from harness.store.store import Store
from harness.store.trace import Lines
from harness.workspace.checkout import keep_checkout
from harness.workspace.machine import hardware
from harness.workspace.workdir import WorkdirLayout, share_line, without_old_rows, working_directory

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
BATCH_FOLDER = ".batch"  # in the first run's folder; the process's $CURVEDIFF_RUN_DIR


@dataclass(frozen=True)
class Job:
    """All that a supervisor needs."""

    store: str
    run_id: str
    argv: list[str]
    env: dict[str, str]  # added to the inherited environment; an empty value unsets
    home: str  # of the checkout. `HOME/work` stands for the working directory in `argv` and `env`
    outside_scripts: dict[str, str]
    timeout: float | None
    threads: int
    companions: list[str] | None  # with {seeds}, the other runs that its process trains
    variables: dict[str, str]  # the states of the launcher's
    secrets: dict[str, str]
    lines: Lines  # for the probe to watch
    with_probe: bool = True
    lockstep: dict[str, Any] | None = None  # for the probe
    base: "Job | None" = None  # to run beside it, as a pair

    def hand_over(self, store: Store, handle: Handle) -> Path:
        """Record who has the run. Returns the file for `run_saved_job`, wherever that is called."""
        for job in filter(None, [self, self.base]):
            keep_checkout(Path(job.home), self.run_id)
        path = Path(self.home, f"{self.run_id}.job")
        path.touch(0o600)
        path.write_text(json.dumps({"job": asdict(self), "handle": asdict(handle)}))
        store.update(self.run_id, handle=handle)
        return path


def run_saved_job(
    job_file: str, cause_of_end: Callable[[Path], Outcome | None] = lambda _: None
) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    saved = json.loads(Path(job_file).read_text())
    base = saved["job"].pop("base")
    job, handle = Job(**saved["job"], base=base and Job(**base)), Handle(**saved["handle"])
    store = Store(Path(job.store))
    with store.locked():
        run = store.read(job.run_id)
        if not run or run.status != "queued" or run.handle != handle:  # it may be started twice
            return
        start(store, job)
    supervise(store, job, lambda: cause_of_end(store.folder(job.run_id)))


def start(store: Store, job: Job) -> None:
    store.start(job.run_id, hardware(job.threads, os.environ | job.env))


def supervise(
    store: Store, job: Job, stopped_by: Callable[[], Outcome | None] = lambda: None
) -> None:
    """Run a started run. The caller has blocked `STOP_SIGNALS`, and may know why one was sent."""
    folder = store.folder(job.run_id)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    redaction.learn(job.secrets)
    runs = store.members(job.run_id, job.companions or [])
    if job.base:
        outcome = _run_pair(job.base, job, store, runs[0].seed, signals)
        store.end(job.run_id, (outcome.status != "finished" and stopped_by()) or outcome)
        return

    reserve = folder / ".reserve"  # room for the last manifest, should the run fill the disk
    with contextlib.suppress(OSError):
        reserve.write_bytes(os.urandom(2 * (folder / "manifest.json").stat().st_size + 2**14))
    folders = {run.seed: store.folder(run.id) for run in runs}
    outcome, trace = _run_and_tidy(job, store, folder, folders, signals)
    if outcome.status != "finished" and (cause := stopped_by()):
        outcome = replace(cause, exit_status=outcome.exit_status)
    if outcome.reason and shutil.disk_usage(folder).free < 2**20:  # its log had no room to say so
        outcome = replace(outcome, reason=f"{outcome.reason}; the disk is full")
    outcome = replace(outcome, started=runs[0].outcome.started, ended=now(), batch_size=len(runs))

    outcomes = {}
    for run in reversed(runs):  # the first last, since the others go by it until they end
        own = outcome if job.companions is None else outcome_of_seed(outcome, store.folder(run.id))
        outcomes[run.id] = with_logs_read(store.folder(run.id), run.with_(outcome=own)).outcome
    reserve.unlink(missing_ok=True)
    shared = {"trace": trace, "hardware": runs[0].fingerprint.hardware, "handle": runs[0].handle}
    with store.locked():
        for run_id, own in outcomes.items():
            store.end(run_id, own, **shared)


def _run_pair(base: Job, head: Job, store: Store, seed: int, signals: list[int]) -> Outcome:
    """Run the base and the head side by side, on the same GPU."""
    gpu = {name: value for name, value in head.env.items() if name == "CUDA_VISIBLE_DEVICES"}
    jobs = {"base": replace(base, env=base.env | gpu), "head": head}

    def run_side(role: str, folder: Path, channel: str) -> tuple[Outcome, str | None]:
        job = jobs[role]
        if job.lockstep:
            job = replace(job, lockstep=job.lockstep | {"folder": str(folder), "channel": channel})
        outcome, trace = _run_and_tidy(job, store, folder, {seed: folder}, signals)
        return outcome if job.companions is None else outcome_of_seed(outcome, folder), trace

    folder, has_timeout = store.folder(head.run_id), bool(head.timeout)
    return supervise_pair(folder, run_side, has_timeout, lambda: bool(signals))


def _run_and_tidy(
    job: Job, store: Store, folder: Path, folders: Mapping[int, Path], signals: list[int]
) -> tuple[Outcome, str | None]:
    """`folders` are by seed."""
    try:
        outcome, trace = _run(job, store, folder, list(folders), signals)
        _take_secrets_out(folder / "output.log")
        if job.companions is not None:
            hand_out_logs(folder, folders)
    except OSError as error:
        return Outcome("crashed", f"could not start: {error}"), None
    for run_folder in folders.values():
        with contextlib.suppress(OSError):  # on a full disk, the outcome matters more
            record_secret_places(run_folder)
    return outcome, trace


def _take_secrets_out(log: Path) -> None:
    """Now, since only this process knows those that the run set for itself."""
    with contextlib.suppress(OSError, UserError):
        read_config(log.parent, with_logs=False)  # learns those among its settings
        text = log.read_bytes().decode(errors="surrogateescape")
        if (clean := redaction.without_known_secrets(text)) != text:
            write_atomically(log, clean.encode(errors="surrogateescape"))


def _run(
    job: Job, store: Store, folder: Path, seeds: list[int], signals: list[int]
) -> tuple[Outcome, str | None]:
    """Returns the outcome, and the name of the run's trace."""
    if edited := _edited_script(job):
        return edited, None
    output = folder if job.companions is None else folder / BATCH_FOLDER
    for seed in () if job.companions is None else seeds:
        (output / f"seed-{seed}").mkdir(parents=True)
    layout = WorkdirLayout.load(Path(job.home, "layout.json"))
    timeout = (job.timeout or math.inf) * len(seeds)
    with working_directory(layout, output / "work") as work:
        deadline = time.monotonic() + timeout

        def filled_in(text: str) -> str:
            return redaction.reveal(text).replace(f"{job.home}/work", str(work))

        def should_stop() -> bool:
            nonlocal deadline
            if job.lockstep and was_stopped_by_lockstep(folder):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            return bool(signals) or time.monotonic() > deadline or (folder / "cancel").exists()

        argv, cwd = list(map(filled_in, with_seeds(job.argv, seeds))), work / layout.directory
        env = _environment(job, filled_in) | {"PWD": str(cwd)}
        observer = Observer(layout, work, store.root, argv, job.lines)
        if job.with_probe:
            env |= observer.install(env, job.lockstep)
        exit_status, stopped = run_process(argv, cwd, env, folder, should_stop)
        observer.read_log()
        outcome = _outcome(exit_status, stopped, bool(signals), folder, timeout)
        if job.lockstep and was_stopped_by_lockstep(folder):  # whatever followed is no failure
            outcome = Outcome("finished", None, 0)
        if outcome.status in ("finished", "crashed") and (reason := _distrust(observer, outcome)):
            outcome = Outcome("crashed", reason, exit_status)
        if outcome.status != "finished":
            return outcome, None
        trace, trace_name = observer.trace(job.variables), None
        with contextlib.suppress(OSError):  # on a full disk the run still counts, in doubt
            trace_name = trace.save(store)
        appended = observer.appended_logs()
    for name in appended:
        if (log := output / "work" / name).is_file() and not log.is_symlink():
            without_old_rows(log, Path(layout.template, name))
    return _edited_script(job) or outcome, trace_name


def _distrust(observer: Observer, outcome: Outcome) -> str | None:
    if missed := observer.missed_extras():
        return (
            f"looked for {listing(missed)}, which is too large to copy. To let runs use it in "
            f"place, put in the suite: {share_line(observer.layout, missed)}"
        )
    if outcome.status == "finished" and (borrowed := observer.borrowed_file()):
        return (
            f"cannot be trusted: it used {borrowed}, and its own version of that file differs. "
            "Have the command and its scripts use paths from the working directory"
        )
    return None


def _environment(job: Job, filled_in: Callable[[str], str]) -> dict[str, str]:
    # The user's OMP_NUM_THREADS speaks for all three, since torch lets MKL's overrule it.
    threads = (os.environ | job.env).get("OMP_NUM_THREADS") or str(job.threads)
    env = dict.fromkeys(THREAD_VARIABLES, threads) | {"PYTHONFAULTHANDLER": "1"} | dict(os.environ)
    env |= {name: filled_in(value) for name, value in job.env.items()}
    return {name: value for name, value in env.items() if job.env.get(name) != ""}


def _outcome(
    exit_status: int, stopped: bool, was_signalled: bool, folder: Path, timeout: float
) -> Outcome:
    if (stopped or exit_status) and (folder / "cancel").exists():
        return replace(CANCELLED, exit_status=exit_status)
    if was_signalled and (stopped or exit_status):  # a script may answer SIGTERM by leaving with 0
        return Outcome("killed", "was stopped by a signal", exit_status)
    if stopped:
        return Outcome("timeout", f"reached its timeout of {timeout:g} s", exit_status)
    if exit_status < 0:
        name = signal.strsignal(-exit_status)
        if -exit_status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
            return Outcome("killed", f"was killed by signal {-exit_status} ({name})", exit_status)
        return Outcome("crashed", f"crashed with signal {-exit_status} ({name})", exit_status)
    if exit_status:
        return Outcome("crashed", f"crashed with exit status {exit_status}", exit_status)
    return Outcome("finished", None, 0)


def _edited_script(job: Job) -> Outcome | None:
    for path, expected in job.outside_scripts.items():
        if file_hash(Path(path)) != expected:
            reason = f"cannot be trusted: {path} is outside git and was edited during the sweep"
            return Outcome("crashed", reason)
    return None


def hand_out_logs(first: Path, folders: Mapping[int, Path]) -> None:
    """Make each seed's folder whole: its own logs, the process's output and its settings."""
    shared = first / BATCH_FOLDER
    for seed, folder in folders.items():
        for path in list((shared / f"seed-{seed}").glob("*")):
            if not (folder / path.name).exists():
                path.rename(folder / path.name)
        for path in (first / "output.log", shared / "config.json"):
            if path.exists() and not (folder / path.name).exists():
                shutil.copy(path, folder)


def outcome_of_seed(process: Outcome, folder: Path) -> Outcome:
    """A script fails one seed, and goes on with the others, by leaving it an error.txt."""
    error = folder / "error.txt"
    if process.status == "finished" and error.is_file():
        reason = " ".join(redaction.redact(error.read_text(errors="replace")).split())[-300:]
        return replace(
            process, status="crashed", reason=f"failed: {reason or 'it left an error.txt'}"
        )
    if process.reason and process.batch_size > 1:
        return replace(
            process, reason=f"{process.reason}, in a batch of {process.batch_size} seeds"
        )
    return process

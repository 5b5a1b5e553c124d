"""Run one training process and record the outcome of its runs.

A supervisor is a process of its own, so it finishes this work even if the launcher dies.
"""

import contextlib
import json
import math
import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.base import redaction
from harness.base.cases import Case, with_seeds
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
from harness.workspace.checkout import Checkout, keep_checkout
from harness.workspace.machine import hardware
from harness.workspace.workdir import WorkdirLayout, share_line, without_old_rows, working_directory

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
BATCH_FOLDER = ".batch"  # A batch's $CURVEDIFF_RUN_DIR, inside the folder of its first run.


@dataclass(frozen=True)
class Job:
    """Everything that a supervisor needs to start one training process."""

    store: str
    run_id: str
    argv: list[str]
    env: dict[str, str]  # Added to the inherited environment. An empty value unsets a variable.
    # The checkout's folder. In `argv` and `env`, `{home}/work` stands for the working directory.
    home: str
    outside_scripts: dict[str, str]
    secrets: dict[str, str]
    timeout: float | None = None
    threads: int = 1
    # With {seeds} in the command, the other runs that this process trains.
    companions: list[str] | None = None
    # The hash of each of the launcher's environment variables.
    variables: dict[str, str] = field(default_factory=dict)
    lines: Lines = field(default_factory=dict)  # The changed lines that the probe should trace.
    with_probe: bool = True
    lockstep: dict[str, Any] | None = None  # The probe's lockstep settings.
    audit: dict[str, Any] | None = None  # The probe's audit settings.
    # Seeds that the process trains after its runs' own, and whose logs are not kept.
    extra_seeds: list[int] = field(default_factory=list)
    base: "Job | None" = None  # The base version's job, if the two run together as a lockstep pair.

    @classmethod
    def of(cls, checkout: Checkout, case: Case, seed: int, run_id: str, run_dir: Path) -> "Job":
        """Return the job that runs one seed of a case in a private copy of the checkout."""
        checkout.prepare()
        work = checkout.home / "work"
        roots = [str(work / root) for root in checkout.import_roots]
        search_path = [*roots, (os.environ | checkout.suite.variables).get("PYTHONPATH")]
        argv = case.argv(seed, str(run_dir))
        return cls(
            store=str(checkout.store.root),
            run_id=run_id,
            # An env id must not be rewritten as a path, even if a file has the same name.
            argv=[word if word == case.env_id else checkout.relocate(word, work) for word in argv],
            env={
                **checkout.environment.variables,
                "CURVEDIFF_RUN_DIR": str(run_dir),
                "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
                "PYTHONUNBUFFERED": "1",
            },
            home=str(checkout.home),
            outside_scripts=checkout.outside_scripts,
            secrets=redaction.learn({}),
        )

    def hand_over(self, store: Store, handle: Handle) -> Path:
        """Save the job for another process to run, and record the executor's handle for it.

        Returns the file to pass to `run_saved_job`, on any machine that sees the store.
        """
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
    """Run a job that `Job.hand_over` saved.

    `cause_of_end` takes the run's folder, and returns the outcome if the executor stopped the job.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    saved = json.loads(Path(job_file).read_text())
    base = saved["job"].pop("base")
    job, handle = Job(**saved["job"], base=base and Job(**base)), Handle(**saved["handle"])
    store = Store(Path(job.store))
    with store.locked():
        run = store.read(job.run_id)
        # A scheduler may start a job twice.
        if not run or run.status != "queued" or run.handle != handle:
            return
        start(store, job)
    supervise(store, job, lambda: cause_of_end(store.folder(job.run_id)))


def start(store: Store, job: Job) -> None:
    """Mark a run as started, and record this machine's hardware."""
    store.start(job.run_id, hardware(job.threads, os.environ | job.env))


def supervise(
    store: Store, job: Job, stopped_by: Callable[[], Outcome | None] = lambda: None
) -> None:
    """Execute a job whose run is marked as started, and record the outcome of each seed.

    The caller must have blocked `STOP_SIGNALS`. `stopped_by` returns the outcome to record if the
    executor knows why the job was stopped.
    """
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

    # Reserve disk space for the final manifest, in case the run fills the disk.
    reserve = folder / ".reserve"
    with contextlib.suppress(OSError):
        reserve.write_bytes(os.urandom(2 * (folder / "manifest.json").stat().st_size + 2**14))
    folders = {run.seed: store.folder(run.id) for run in runs}
    outcome, trace = _run_and_tidy(job, store, folder, folders, signals)
    if outcome.status != "finished" and (cause := stopped_by()):
        outcome = replace(cause, exit_status=outcome.exit_status)
    # The run's log had no room for the real error.
    if outcome.reason and shutil.disk_usage(folder).free < 2**20:
        outcome = replace(outcome, reason=f"{outcome.reason}; the disk is full")
    outcome = replace(outcome, started=runs[0].outcome.started, ended=now(), batch_size=len(runs))

    outcomes = {}
    # End the first run last, since the other runs of a batch take their status from it.
    for run in reversed(runs):
        seed_outcome = (
            outcome if job.companions is None else outcome_of_seed(outcome, store.folder(run.id))
        )
        outcomes[run.id] = with_logs_read(
            store.folder(run.id), run.with_(outcome=seed_outcome)
        ).outcome
    reserve.unlink(missing_ok=True)
    shared = {"trace": trace, "hardware": runs[0].fingerprint.hardware, "handle": runs[0].handle}
    with store.locked():
        for run_id, seed_outcome in outcomes.items():
            store.end(run_id, seed_outcome, **shared)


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


def run_unrecorded(job: Job, store: Store, folder: Path, seed: int) -> Outcome:
    """Run a job that has no record in the store. A file named `cancel` in `folder` ends it."""
    return _run_and_tidy(job, store, folder, {seed: folder}, [])[0]


def _run_and_tidy(
    job: Job, store: Store, folder: Path, folders: Mapping[int, Path], signals: list[int]
) -> tuple[Outcome, str | None]:
    """Run the process, redact its log, and distribute a batch's output among its seeds.

    `folders` maps each seed to its run's folder. Returns the outcome and the trace's blob name.
    """
    try:
        outcome, trace = _run(job, store, folder, [*folders, *job.extra_seeds], signals)
        _redact_log(folder / "output.log")
        if job.companions is not None:
            hand_out_logs(folder, folders)
    except OSError as error:
        return Outcome("crashed", f"could not start: {error}"), None
    for run_folder in folders.values():
        with contextlib.suppress(OSError):  # If the disk is full, still record the outcome.
            record_secret_places(run_folder)
    return outcome, trace


def _redact_log(log: Path) -> None:
    """Remove secrets from a run's output. Only this process knows those that the run set."""
    with contextlib.suppress(OSError, UserError):
        read_config(log.parent, with_logs=False)  # This registers secrets in the run's settings.
        text = log.read_bytes().decode(errors="surrogateescape")
        if (clean := redaction.without_known_secrets(text)) != text:
            write_atomically(log, clean.encode(errors="surrogateescape"))


def _run(
    job: Job, store: Store, folder: Path, seeds: list[int], signals: list[int]
) -> tuple[Outcome, str | None]:
    """Run the process in a private working directory.

    Returns the outcome and, if the run finished, the name of the blob that holds its trace.
    """
    if edited := _edited_script(job):
        return edited, None
    output = folder if job.companions is None else folder / BATCH_FOLDER
    for seed in () if job.companions is None else seeds:
        (output / f"seed-{seed}").mkdir(parents=True)
    layout = WorkdirLayout.load(Path(job.home, "layout.json"))
    timeout = (job.timeout or math.inf) * len(seeds)
    with working_directory(layout, output / "work") as work:
        deadline = time.monotonic() + timeout

        def expand(text: str) -> str:
            return redaction.reveal(text).replace(f"{job.home}/work", str(work))

        def should_stop() -> bool:
            nonlocal deadline
            if job.lockstep and was_stopped_by_lockstep(folder):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            return bool(signals) or time.monotonic() > deadline or (folder / "cancel").exists()

        argv, cwd = list(map(expand, with_seeds(job.argv, seeds))), work / layout.directory
        env = _environment(job, expand) | {"PWD": str(cwd)}
        observer = Observer(layout, work, store.root, argv, job.lines)
        if job.with_probe:
            env |= observer.install(env, job.lockstep, job.audit)
        exit_status, stopped = run_process(argv, cwd, env, folder, should_stop)
        observer.read_log()
        outcome = _outcome(exit_status, stopped, bool(signals), folder, timeout)
        # Lockstep ended this run on purpose, so its exit status is not a failure.
        if job.lockstep and was_stopped_by_lockstep(folder):
            outcome = Outcome("finished", None, 0)
        if outcome.status in ("finished", "crashed") and (
            reason := _reason_to_distrust(observer, outcome)
        ):
            outcome = Outcome("crashed", reason, exit_status)
        if outcome.status != "finished" or job.audit:
            return outcome, None
        trace, trace_name = observer.trace(job.variables), None
        # If the disk is full, the run still counts, but has no trace to justify reuse.
        with contextlib.suppress(OSError):
            trace_name = trace.save(store)
        appended = observer.appended_logs()
    for name in appended:
        if (log := output / "work" / name).is_file() and not log.is_symlink():
            without_old_rows(log, Path(layout.template, name))
    return _edited_script(job) or outcome, trace_name


def _reason_to_distrust(observer: Observer, outcome: Outcome) -> str | None:
    """Return why a run is invalid, if it lacked a large input or used the wrong version's file."""
    if missed := observer.missed_extras():
        return (
            f"looked for {listing(missed)}, which is too large to copy. To let runs use it in "
            f"place, put in the suite: {share_line(observer.layout, missed)}"
        )
    if outcome.status == "finished" and (borrowed := observer.borrowed_file()):
        return (
            f"cannot be trusted: it used {borrowed} from your working tree, which differs from "
            "that file in the version under test. Make the command and its scripts use relative "
            "paths"
        )
    return None


def _environment(job: Job, expand: Callable[[str], str]) -> dict[str, str]:
    """Return the complete environment for the training process."""
    # Apply the user's OMP_NUM_THREADS to all three, because torch lets MKL's variable override it.
    threads = (os.environ | job.env).get("OMP_NUM_THREADS") or str(job.threads)
    env = dict.fromkeys(THREAD_VARIABLES, threads) | {"PYTHONFAULTHANDLER": "1"} | dict(os.environ)
    env |= {name: expand(value) for name, value in job.env.items()}
    return {name: value for name, value in env.items() if job.env.get(name) != ""}


def _outcome(
    exit_status: int, stopped: bool, was_signalled: bool, folder: Path, timeout: float
) -> Outcome:
    """Classify how a process ended. `stopped` says that the supervisor terminated it."""
    if (stopped or exit_status) and (folder / "cancel").exists():
        return replace(CANCELLED, exit_status=exit_status)
    # A script may handle SIGTERM and exit with status 0.
    if was_signalled and (stopped or exit_status):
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
    """Return a failed outcome if an untracked script has changed since the sweep began."""
    for path, expected in job.outside_scripts.items():
        if file_hash(Path(path)) != expected:
            reason = f"cannot be trusted: {path} is outside git and was edited during the sweep"
            return Outcome("crashed", reason)
    return None


def hand_out_logs(first: Path, folders: Mapping[int, Path]) -> None:
    """Give each seed of a batch its own logs, and a copy of the shared output and settings."""
    shared = first / BATCH_FOLDER
    for seed, folder in folders.items():
        for path in list((shared / f"seed-{seed}").glob("*")):
            if not (folder / path.name).exists():
                path.rename(folder / path.name)
        for path in (first / "output.log", shared / "config.json"):
            if path.exists() and not (folder / path.name).exists():
                shutil.copy(path, folder)


def outcome_of_seed(process: Outcome, folder: Path) -> Outcome:
    """Derive one seed's outcome from that of its batch's process.

    A script reports that a single seed failed by writing `error.txt` in that seed's folder.
    """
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

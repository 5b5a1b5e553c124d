"""Supervises one run and writes its outcome to the store, with or without a launcher alive."""

import contextlib
import math
import os
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.base import redaction
from harness.base.cases import with_seeds
from harness.base.files import file_hash
from harness.running.batches import BATCH_FOLDER, hand_out_logs, outcome_of_seed
from harness.running.layout import Layout
from harness.running.observer import Observer
from harness.running.process import run_process
from harness.running.trace import Lines
from harness.running.workdir import working_directory
from harness.store.manifest import CANCELLED, Outcome
from harness.store.store import Store

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Job:
    argv: list[str]  # with secrets hidden, as in `env`: a job may be written to disk
    env: dict[str, str]  # added to the inherited environment; an empty value unsets
    layout: str  # the checkout's list of files
    outside_scripts: dict[str, str]
    timeout: float | None
    threads: int
    companions: list[str] | None = None  # with {seeds}, the other runs that its process trains
    work: str | None = None  # stands for the top of its working directory in `argv` and `env`
    variables: dict[str, str] = field(default_factory=dict)  # the states of the launcher's
    lines: Lines = field(default_factory=dict)  # for the probe to watch


def supervise(
    store: Store, run_id: str, job: Job, stopped_by: Callable[[], Outcome | None] = lambda: None
) -> None:
    """Run a started run. The caller has blocked `STOP_SIGNALS`, and may know why one was sent."""
    folder = store.folder(run_id)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    runs = store.members(run_id, job.companions or [])
    reserve = folder / ".reserve"  # room for the last manifest, should the run fill the disk
    trace = None
    try:
        reserve.write_bytes(os.urandom(2 * (folder / "manifest.json").stat().st_size + 2**14))
        outcome, trace = _run(job, store, folder, [run.seed for run in runs], signals)
        if job.companions is not None:
            hand_out_logs(folder, {run.seed: store.folder(run.id) for run in runs})
    except OSError as error:
        outcome = Outcome("crashed", f"could not start: {error}")
    if outcome.status != "finished" and (cause := stopped_by()):
        outcome = cause._replace(exit_status=outcome.exit_status)
    if outcome.reason and shutil.disk_usage(folder).free < 2**20:  # its log had no room to say so
        outcome = outcome._replace(reason=f"{outcome.reason}; the disk is full")
    reserve.unlink(missing_ok=True)
    shared = runs[0].model_dump(include={"started", "hardware", "slurm_batch", "slurm_task"})
    with store.locked():
        for run in reversed(runs):  # the first last, since the others go by it until they end
            own = outcome
            if job.companions is not None:
                own = outcome_of_seed(outcome, store.folder(run.id), len(runs))
            store.end(run.id, own, batch_size=len(runs), trace=trace, **shared)


def _run(
    job: Job, store: Store, folder: Path, seeds: list[int], signals: list[int]
) -> tuple[Outcome, str | None]:
    """Returns the outcome, and the name of the run's trace."""
    if edited := _edited_script(job):
        return edited, None
    output = folder if job.companions is None else folder / BATCH_FOLDER
    for seed in () if job.companions is None else seeds:
        (output / f"seed-{seed}").mkdir(parents=True)
    layout, timeout = Layout.load(Path(job.layout)), (job.timeout or math.inf) * len(seeds)
    with working_directory(layout, output / "work") as work:

        def filled_in(text: str) -> str:
            return redaction.reveal(text).replace(job.work or str(folder / "work"), str(work))

        argv, cwd = list(map(filled_in, with_seeds(job.argv, seeds))), work / layout.directory
        env = _environment(job, filled_in) | {"PWD": str(cwd)}
        observer = Observer(layout, work, store.root, argv, job.lines)
        env |= observer.install(env)
        deadline = time.monotonic() + timeout
        exit_status, stopped = run_process(
            argv,
            cwd,
            env,
            folder,
            lambda: bool(signals) or time.monotonic() > deadline or (folder / "cancel").exists(),
        )
        outcome = _outcome(exit_status, stopped, bool(signals), folder, timeout)
        if outcome.status != "finished":
            return outcome, None
        observer.read_log()
        if borrowed := observer.borrowed_file():
            reason = (
                f"cannot be trusted: it used {borrowed}, and its own version of that file differs. "
                "Have the command and its scripts use paths from the working directory"
            )
            return Outcome("crashed", reason, 0), None
        trace = observer.trace(job.variables)
        name = None
        with contextlib.suppress(OSError):  # on a full disk the run still counts, in doubt
            name = trace.save(store)
        return _edited_script(job) or outcome, name


def _environment(job: Job, filled_in: Callable[[str], str]) -> dict[str, str]:
    # The user's OMP_NUM_THREADS speaks for all three, since torch lets MKL's overrule it.
    threads = os.environ.get("OMP_NUM_THREADS") or str(job.threads)
    env = dict.fromkeys(THREAD_VARIABLES, threads) | dict(os.environ)
    env |= {name: filled_in(value) for name, value in job.env.items()}
    return {name: value for name, value in env.items() if job.env.get(name) != ""}


def _outcome(
    exit_status: int, stopped: bool, was_signalled: bool, folder: Path, timeout: float
) -> Outcome:
    if (stopped or exit_status) and (folder / "cancel").exists():
        return CANCELLED._replace(exit_status=exit_status)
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

"""Supervises one run and writes its outcome to the store, with or without a launcher alive.

Slurm starts it as `python -m harness.executors.job RUN_FOLDER`; the local executor forks it.
"""

import json
import math
import os
import re
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from harness import machine, redaction
from harness.executors.process import run_process
from harness.executors.workdir import working_directory
from harness.files import file_hash
from harness.manifest import Status, now
from harness.store import Store

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Outcome = tuple[Status, str | None, int | None]  # status, reason, exit status


@dataclass(frozen=True)
class Job:
    argv: list[str]  # with secrets hidden, as in `env`: a Slurm job is written to disk
    env: dict[str, str]  # added to the inherited environment; an empty value unsets
    layout: str  # the checkout's list of files
    outside_scripts: dict[str, str]
    timeout: float | None
    threads: int


def slurm_outcome(folder: Path) -> Outcome | None:
    """Why Slurm ended a job, from its notice in the job's output: this needs no accounting."""
    log = folder / "slurm.log"
    text = log.read_text(errors="replace") if log.exists() else ""
    notice = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+( DUE TO [A-Za-z ]+)?", text)
    if not notice:
        return None
    cause = notice[1] or ""
    if "TIME LIMIT" in cause:
        return "timeout", "reached Slurm's time limit; raise --slurm-time", None
    if "PREEMPTION" in cause or "REQUEUE" in cause:
        return "preempted", "was preempted by Slurm", None
    if "NODE FAILURE" in cause:
        return "lost", "was lost: its node failed", None
    return "cancelled", "was cancelled", None


def supervise(store: Store, run_id: str, job: Job) -> None:
    """Run a run that is marked as running. The caller has blocked `STOP_SIGNALS`."""
    folder = store.folder(run_id)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    reserve = folder / ".reserve"  # room for the last manifest, should the run fill the disk
    try:
        reserve.write_bytes(os.urandom(2 * (folder / "manifest.json").stat().st_size + 2**14))
        status, reason, exit_status = _run(job, folder, signals)
    except OSError as error:
        status, reason, exit_status = "crashed", f"could not start: {error}", None
    if reason and shutil.disk_usage(folder).free < 2**20:  # its log had no room to say so
        reason += "; the disk is full"
    reserve.unlink(missing_ok=True)
    hidden = reason and redaction.hide(reason)
    store.update(run_id, status=status, reason=hidden, exit_status=exit_status, ended=now())


def _run(job: Job, folder: Path, signals: list[int]) -> Outcome:
    # The user's OMP_NUM_THREADS speaks for all three, since torch lets MKL's overrule it.
    threads = os.environ.get("OMP_NUM_THREADS") or str(job.threads)
    env = dict.fromkeys(THREAD_VARIABLES, threads) | dict(os.environ)
    env |= {name: redaction.reveal(value) for name, value in job.env.items()}
    env = {name: value for name, value in env.items() if job.env.get(name) != ""}
    argv = [redaction.reveal(word) for word in job.argv]
    with working_directory(Path(job.layout), folder / "work") as cwd:
        if edited := _edited_script(job):
            return edited
        deadline = time.monotonic() + (job.timeout or math.inf)
        exit_status, stopped = run_process(
            argv,
            cwd,
            env | {"PWD": str(cwd)},
            folder,
            lambda: bool(signals) or time.monotonic() > deadline or (folder / "cancel").exists(),
        )

    if exit_status and "SLURM_JOB_ID" in os.environ and (outcome := slurm_outcome(folder)):
        return outcome[0], outcome[1], exit_status
    if (stopped or exit_status) and (folder / "cancel").exists():
        return "cancelled", "was cancelled", exit_status
    if signals and (stopped or exit_status):  # a script may answer SIGTERM by leaving with 0
        return slurm_outcome(folder) or ("killed", "was stopped by a signal", exit_status)
    if stopped:
        return "timeout", f"reached its timeout of {job.timeout:g} s", exit_status
    if exit_status < 0:
        name = signal.strsignal(-exit_status)
        if -exit_status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
            return "killed", f"was killed by signal {-exit_status} ({name})", exit_status
        return "crashed", f"crashed with signal {-exit_status} ({name})", exit_status
    if exit_status:
        return "crashed", f"crashed with exit status {exit_status}", exit_status
    return _edited_script(job) or ("finished", None, 0)


def _edited_script(job: Job) -> Outcome | None:
    for path, expected in job.outside_scripts.items():
        if file_hash(Path(path)) != expected:
            reason = f"cannot be trusted: {path} is outside git and was edited during the sweep"
            return "crashed", reason, None
    return None


def main(folder: Path) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    store = Store(folder.parents[1])
    job = Job(**json.loads((folder / "job.json").read_text()))
    with store.locked():
        run = store.read(folder.name)
        # Slurm may start a task twice, or one whose run has since gone to another batch.
        if not run or run.status != "queued" or run.slurm_batch != os.environ["SLURM_JOB_NAME"]:
            return
        hardware = machine.hardware() | {"threads": job.threads}
        store.update(run.id, status="running", started=now(), hardware=hardware)
    supervise(store, run.id, job)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

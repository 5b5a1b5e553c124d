"""Runs the audit's experiments on one case, each in a private copy and none of them stored.

A lane keeps one launch of the command alive. If the script can be forked after its imports, that
launch serves all of the lane's experiments. If not, the lane launches it again for each.
"""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from harness.base.cases import Case
from harness.base.files import write_atomically
from harness.base.runs import log_tail
from harness.judging.audit.captures import RunCapture
from harness.probe.audit.protocol import Experiment, write_file
from harness.running.audit_files import read_capture
from harness.running.process import GRACE_SECONDS
from harness.running.supervisor import Job, run_unrecorded
from harness.store.record import Outcome
from harness.workspace.checkout import Checkout

POLL_SECONDS = 0.02
DEFAULT_TIMEOUT = 900  # seconds for one experiment, where the suite sets none
AUDIT_VARIABLES = {
    "CURVEDIFF_TRACK": "",
    "WANDB_MODE": "disabled",  # these runs learn nothing, and must not look like results
    "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork
    "TORCHDYNAMO_DISABLE": "1",  # compiled code would hide its layers
}


class Lane:
    def __init__(self, checkout: Checkout, case: Case, seed: int, folder: Path) -> None:
        self.checkout, self.case, self.seed, self.folder = checkout, case, seed, folder
        self.numbers = itertools.count()
        self.supervisor: int | None = None  # its process id
        self.lifeline = -1  # a pipe, whose closing tells the supervisor that this process is gone
        self.launch_folder, self.experiment_folder = folder, folder
        self.deadline = 0.0

    def launch(self) -> None:
        """Start the command, unless it is running. It waits for an experiment after its imports."""
        if self._is_running():
            return
        self.launch_folder = self.folder / f"launch-{next(self.numbers)}"
        (self.launch_folder / "run").mkdir(parents=True)
        lifeline, self.lifeline = os.pipe()
        self.supervisor = os.fork()
        if not self.supervisor:
            os.close(self.lifeline)
            self._supervise(lifeline)
        os.close(lifeline)

    def assign(self, experiment: Experiment) -> None:
        self.experiment_folder = self.folder / f"experiment-{next(self.numbers)}"
        self.experiment_folder.mkdir(parents=True)
        experiment.save(str(self.experiment_folder))
        write_file(str(self.folder / "current"), str(self.experiment_folder))
        self.deadline = time.monotonic() + (self.checkout.suite.timeout or DEFAULT_TIMEOUT)
        self.launch()

    def poll(self) -> RunCapture | None:
        """Return what the current experiment captured, once it is over."""
        folder = self.experiment_folder
        if (folder / "exit").exists():
            return read_capture(folder)
        if (folder / "stopped").exists():  # other ranks may wait in vain for the one that stopped
            self.deadline = min(self.deadline, time.monotonic() + GRACE_SECONDS)
        is_overdue = time.monotonic() > self.deadline
        if self._is_running() and not is_overdue:
            return None
        self.close()
        (folder / "exit").touch()
        capture = read_capture(folder)
        if capture.stop_reason or is_overdue:
            return replace(capture, has_timed_out=not capture.stop_reason)
        outcome = self._read_outcome()
        if outcome.status == "finished":
            return capture
        return replace(capture, failure=outcome.reason, output=log_tail(self.launch_folder))

    def wait(self) -> RunCapture:
        while not (capture := self.poll()):
            time.sleep(POLL_SECONDS)
        return capture

    def cancel(self) -> None:
        if self.supervisor:
            (self.launch_folder / "cancel").touch()

    def close(self) -> None:
        self.cancel()
        while self._is_running():
            time.sleep(POLL_SECONDS)

    def _is_running(self) -> bool:
        if self.supervisor and os.waitpid(self.supervisor, os.WNOHANG)[0]:
            self.supervisor = None
            os.close(self.lifeline)
        return self.supervisor is not None

    def _read_outcome(self) -> Outcome:
        try:
            return Outcome(**json.loads((self.launch_folder / "outcome").read_text()))
        except FileNotFoundError:
            return Outcome("lost", "was lost: its process vanished without a result")

    def _job(self) -> Job:
        """Return the job for the calling process to supervise."""
        run_folder = self.launch_folder / "run"
        job = Job.of(self.checkout, self.case, self.seed, "audit", run_folder)
        settings = {"lane": str(self.folder), "run": str(run_folder), "supervisor": os.getpid()}
        return replace(job, env=job.env | AUDIT_VARIABLES, audit=settings)

    def _supervise(self, lifeline: int) -> None:
        def cancel_when_orphaned() -> None:
            os.read(lifeline, 1)
            (self.launch_folder / "cancel").touch()

        try:
            os.setsid()  # Ctrl-C is for the launcher, which then ends its lanes in good order
            signal.signal(signal.SIGTERM, lambda *_: (self.launch_folder / "cancel").touch())
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            threading.Thread(target=cancel_when_orphaned, daemon=True).start()
            outcome = run_unrecorded(
                self._job(), self.checkout.store, self.launch_folder, self.seed
            )
            write_atomically(self.launch_folder / "outcome", json.dumps(asdict(outcome)).encode())
        finally:
            os._exit(0)


@contextlib.contextmanager
def open_lanes(checkout: Checkout, case: Case, seeds: Sequence[int]) -> Iterator[list[Lane]]:
    """Yield a lane for each seed. No process of theirs is left afterwards."""
    checkout.prepare()
    home = checkout.home / "audit" / str(list(checkout.cases).index(case.name))
    lanes = [Lane(checkout, case, seed, home / str(number)) for number, seed in enumerate(seeds)]
    try:
        yield lanes
    finally:
        for lane in lanes:
            lane.cancel()
        for lane in lanes:
            lane.close()


def run_experiments(experiments: Sequence[Experiment], lanes: Sequence[Lane]) -> list[RunCapture]:
    """Run each experiment on the next lane that is free, and return the captures in their order."""
    waiting, busy = list(enumerate(experiments)), dict[Lane, int]()
    captures = {}
    while waiting or busy:
        for lane in lanes:
            if lane in busy and (capture := lane.poll()):
                captures[busy.pop(lane)] = capture
            if lane not in busy and waiting:
                busy[lane], experiment = waiting.pop(0)
                lane.assign(experiment)
        time.sleep(POLL_SECONDS)
    return [captures[number] for number in range(len(experiments))]

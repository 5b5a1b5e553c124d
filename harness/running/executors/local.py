"""Runs on this machine, each under a forked supervisor that can outlive the launcher."""

import contextlib
import dataclasses
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.files import safe_name, try_lock
from harness.base.suite import Suite
from harness.running import machine
from harness.running.job import STOP_SIGNALS, Job, supervise
from harness.store.manifest import Manifest, Outcome
from harness.store.store import Store


class Worker(NamedTuple):
    run_id: str
    pid: int


class LocalExecutor:
    def __init__(self, store: Store, suite: Suite) -> None:
        self.store = store
        self.gpu_places = [(str(gpu), n) for n in range(suite.runs_per_gpu) for gpu in suite.gpus]
        limits = filter(None, [suite.workers, len(self.gpu_places)])
        self.workers = min(limits, default=machine.cores())
        self.busy: dict[int, Worker] = {}  # by a pipe that closes when the supervisor exits
        self.adopted: list[str] = []  # running under an earlier launcher, or under another

    def at_once(self, runs: int) -> int:
        return min(runs, self.workers)

    def threads(self, runs: int | None) -> int:
        return max(1, machine.cores() // self.at_once(runs or self.workers))

    def ran_on_our_hardware(self, run: Manifest) -> bool:
        return machine.kind(run.hardware) == machine.kind(machine.hardware())

    def start(
        self,
        queued: Collection[Manifest],
        watched: list[Manifest],
        job_for: Callable[[Manifest], Job],
    ) -> list[str]:
        if any(run.is_submitted for run in (*queued, *watched)):
            raise UserError(
                "Some of these runs are on Slurm. Re-attach with --executor slurm, "
                "or end them with: curvediff cancel"
            )
        ours = {worker.run_id for worker in self.busy.values()}
        self.adopted = [run.id for run in watched if run.id not in ours]
        taken = []
        for run in queued:
            if len(self.busy) + len(self.adopted) >= self.workers:
                break
            with self._take_gpu() as variables:
                if variables is None:
                    break
                job = job_for(run)
                if self._claim_and_fork(run.id, dataclasses.replace(job, env=job.env | variables)):
                    taken.append(run.id)
        return taken

    def wait(self, watched: list[Manifest]) -> None:
        for pipe in select.select(list(self.busy), [], [], 0.2)[0]:
            worker = self.busy.pop(pipe)
            os.waitpid(worker.pid, 0)
            os.close(pipe)
            if (run := self.store.read(worker.run_id)) and run.status == "queued":
                # Its supervisor could not even record a start. On a full disk this fails too.
                self.store.end(run.id, Outcome("lost", "was lost before it started"))

    def interrupt(self) -> str:
        for run_id in (*self.adopted, *(worker.run_id for worker in self.busy.values())):
            (self.store.folder(run_id) / "cancel").touch()
        while self.busy:
            self.wait([])
        return "Finished runs are kept, and the same command goes on from here."

    @contextlib.contextmanager
    def _take_gpu(self) -> Iterator[dict[str, str] | None]:
        """The variables for a free place, or None. A supervisor forked meanwhile keeps its lock."""
        for gpu, number in self.gpu_places:
            path = self.store.root / "gpus" / safe_name(f"{socket.gethostname()}-{gpu}-{number}")
            path.parent.mkdir(exist_ok=True)
            if lock := try_lock(path):
                with lock:
                    yield {"CUDA_VISIBLE_DEVICES": gpu}
                return
        yield None if self.gpu_places else {}

    def _claim_and_fork(self, run_id: str, job: Job) -> bool:
        """True once this launcher or another has started the run."""
        lock = try_lock(self.store.folder(run_id) / "lock")
        with lock or contextlib.nullcontext():
            current = self.store.read(run_id)
            if not current or current.status != "queued":
                return True
            if not lock:  # somebody is starting it, or is only looking
                return False
            hardware = machine.hardware() | {"threads": job.threads}
            exit_signal, held_open = os.pipe()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                pid = os.fork()
                if pid == 0:
                    self._be_supervisor(run_id, job, hardware)
                self.busy[exit_signal] = Worker(run_id, pid)
                os.close(held_open)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return True

    def _be_supervisor(self, run_id: str, job: Job, hardware: dict[str, object]) -> None:
        try:
            # Away from the launcher's terminal and pipes, so that its death changes nothing here.
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            self.store.start(run_id, hardware)
            supervise(self.store, run_id, job)
        except BaseException:
            with (self.store.folder(run_id) / "output.log").open("a") as log:
                traceback.print_exc(file=log)
        finally:
            os._exit(0)

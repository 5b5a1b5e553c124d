"""Execute runs on this machine, each under a forked supervisor that can outlive the launcher."""

import contextlib
import dataclasses
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from harness.base.errors import UserError
from harness.base.files import safe_name, try_lock
from harness.base.suite import Suite
from harness.base.text import counted
from harness.running.executors.executor import Executor, JobFor
from harness.running.supervisor import STOP_SIGNALS, Job, start, supervise
from harness.sources.stored import preload_readers
from harness.store.record import Outcome, RunRecord
from harness.store.store import Store
from harness.workspace.machine import allowed_gpus, cores, hardware


class Worker(NamedTuple):
    run_id: str
    pid: int


class LocalExecutor(Executor):
    name = "local"

    def __init__(self, store: Store, suite: Suite, say: Callable[[str], None] = print) -> None:
        super().__init__(store, suite, say)
        gpus = _devices(
            [str(gpu) for gpu in suite.gpus], allowed_gpus(os.environ | suite.variables)
        )
        self.gpu_slots = [(gpu, n) for n in range(suite.runs_per_gpu) for gpu in gpus]
        limits = filter(None, [suite.workers, len(self.gpu_slots)])
        self.capacity = self.workers = min(limits, default=cores())
        # Keyed by a pipe that closes when the worker's supervisor exits.
        self.busy: dict[int, Worker] = {}
        self.adopted: list[str] = []  # Active runs that another launcher started.

    def threads(self, runs: int | None) -> int:
        return max(1, cores() // min(runs or self.workers, self.workers))

    def expected_hardware(self) -> dict[str, Any]:
        gpu = {"CUDA_VISIBLE_DEVICES": self.gpu_slots[0][0]} if self.gpu_slots else {}
        return hardware(self.threads(None), os.environ | self.suite.variables | gpu)

    def stop(self, runs: list[RunRecord]) -> None:
        """Do nothing, since a local run never waits in an external queue."""

    def submit(
        self, queued: Collection[RunRecord], active: list[RunRecord], job_for: JobFor
    ) -> list[str]:
        preload_readers()  # Import the log readers once, rather than in every supervisor.
        own_run_ids = {worker.run_id for worker in self.busy.values()}
        self.adopted = [run.id for run in active if run.id not in own_run_ids]
        started_ids = []
        for run in queued:
            if len(self.busy) + len(self.adopted) >= self.workers:
                break
            with self._take_gpu() as variables:
                if variables is None:
                    break
                job = job_for(run)
                if self._claim_and_fork(run.id, dataclasses.replace(job, env=job.env | variables)):
                    started_ids.append(run.id)
        return started_ids

    def poll(self, active: list[RunRecord]) -> None:
        for pipe in select.select(list(self.busy), [], [], 0.2)[0]:
            worker = self.busy.pop(pipe)
            os.waitpid(worker.pid, 0)
            os.close(pipe)
            if (run := self.store.read(worker.run_id)) and run.status == "queued":
                # Its supervisor could not even record a start. On a full disk this fails too.
                self.store.end(run.id, Outcome("lost", "was lost before it started"))

    def join(self) -> None:
        # A supervisor outlives its run's record by a moment. Until it exits, it holds the
        # checkout's lock, and so the checkout could not be deleted.
        while self.busy:
            self.poll([])

    def interrupt(self) -> str:
        for run_id in (*self.adopted, *(worker.run_id for worker in self.busy.values())):
            (self.store.folder(run_id) / "cancel").touch()
        self.join()
        return "Finished runs are kept. Repeat the command to continue from here."

    @contextlib.contextmanager
    def _take_gpu(self) -> Iterator[dict[str, str] | None]:
        """Lock a free GPU slot and yield its variables, or yield None if all slots are taken.

        A supervisor that is forked inside this context inherits the lock, and holds it until it
        exits.
        """
        for gpu, number in self.gpu_slots:
            path = self.store.root / "gpus" / safe_name(f"{socket.gethostname()}-{gpu}-{number}")
            path.parent.mkdir(exist_ok=True)
            if lock := try_lock(path):
                with lock:
                    yield {"CUDA_VISIBLE_DEVICES": gpu}
                return
        yield None if self.gpu_slots else {}

    def _claim_and_fork(self, run_id: str, job: Job) -> bool:
        """Start a run's supervisor, and return whether this or another launcher has started it."""
        lock = try_lock(self.store.folder(run_id) / "lock")
        with lock or contextlib.nullcontext():
            current = self.store.read(run_id)
            if not current or current.status != "queued":
                return True
            if not lock:  # Another process is starting the run, or is checking its status.
                return False
            exit_signal, held_open = os.pipe()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                pid = os.fork()
                if pid == 0:
                    self._run_supervisor(job)
                self.busy[exit_signal] = Worker(run_id, pid)
                os.close(held_open)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return True

    def _run_supervisor(self, job: Job) -> None:
        try:
            # Detach from the launcher's terminal and pipes, so that the run survives the launcher.
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            start(self.store, job)
            supervise(self.store, job)
        except BaseException:
            with (self.store.folder(job.run_id) / "output.log").open("a") as log:
                traceback.print_exc(file=log)
        finally:
            os._exit(0)


def _devices(requested: list[str], allowed: list[str] | None) -> list[str]:
    """Map the numbers in --gpus to devices. As in CUDA, they index CUDA_VISIBLE_DEVICES if set."""
    if allowed is None:
        return requested
    if all(gpu.isdigit() and int(gpu) < len(allowed) for gpu in requested):
        return [allowed[int(gpu)] for gpu in requested]
    if set(requested) <= set(allowed):
        return requested
    raise UserError(
        f"--gpus {' '.join(requested)} is outside CUDA_VISIBLE_DEVICES={','.join(allowed)}, which "
        f"allows {counted(len(allowed), 'GPU')}. Number those from 0, or change the variable."
    )

"""Runs on this machine, each under a forked supervisor that can outlive the launcher."""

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
        self.gpu_places = [(gpu, n) for n in range(suite.runs_per_gpu) for gpu in gpus]
        limits = filter(None, [suite.workers, len(self.gpu_places)])
        self.capacity = self.workers = min(limits, default=cores())
        self.busy: dict[int, Worker] = {}  # by a pipe that closes when the supervisor exits
        self.adopted: list[str] = []  # running under an earlier launcher, or under another

    def threads(self, runs: int | None) -> int:
        return max(1, cores() // min(runs or self.workers, self.workers))

    def expected_hardware(self) -> dict[str, Any]:
        gpu = {"CUDA_VISIBLE_DEVICES": self.gpu_places[0][0]} if self.gpu_places else {}
        return hardware(self.threads(None), os.environ | self.suite.variables | gpu)

    def stop(self, runs: list[RunRecord]) -> None:
        """None is ever handed over."""

    def submit(
        self, queued: Collection[RunRecord], active: list[RunRecord], job_for: JobFor
    ) -> list[str]:
        preload_readers()  # once, rather than in every supervisor
        ours = {worker.run_id for worker in self.busy.values()}
        self.adopted = [run.id for run in active if run.id not in ours]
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

    def poll(self, active: list[RunRecord]) -> None:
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
            self.poll([])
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
            exit_signal, held_open = os.pipe()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                pid = os.fork()
                if pid == 0:
                    self._be_supervisor(job)
                self.busy[exit_signal] = Worker(run_id, pid)
                os.close(held_open)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return True

    def _be_supervisor(self, job: Job) -> None:
        try:
            # Away from the launcher's terminal and pipes, so that its death changes nothing here.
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


def _devices(asked: list[str], allowed: list[str] | None) -> list[str]:
    """Numbers count within CUDA_VISIBLE_DEVICES, as they do for any CUDA program."""
    if allowed is None:
        return asked
    if all(gpu.isdigit() and int(gpu) < len(allowed) for gpu in asked):
        return [allowed[int(gpu)] for gpu in asked]
    if set(asked) <= set(allowed):
        return asked
    raise UserError(
        f"--gpus {' '.join(asked)} is outside CUDA_VISIBLE_DEVICES={','.join(allowed)}, which "
        f"allows {counted(len(allowed), 'GPU')}. Number those from 0, or change the variable."
    )

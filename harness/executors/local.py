"""Runs on this machine, each under a forked supervisor that can outlive the launcher."""

import dataclasses
import os
import select
import signal
import traceback
from collections.abc import Callable, Collection
from typing import NamedTuple

from harness import machine
from harness.executors.job import STOP_SIGNALS, Job, supervise
from harness.files import try_lock
from harness.manifest import Manifest, now
from harness.store import Store


class Worker(NamedTuple):
    run: Manifest
    pid: int


class LocalExecutor:
    def __init__(self, store: Store, workers: int, gpus: list[str]) -> None:
        self.store, self.workers, self.gpus = store, workers, gpus
        self.busy: dict[int, Worker] = {}  # by a pipe that closes when the supervisor exits
        self.adopted: list[Manifest] = []  # running under an earlier launcher, or under another

    def start(
        self,
        queued: Collection[Manifest],
        watched: list[Manifest],
        job_for: Callable[[Manifest], Job],
    ) -> list[str]:
        ours = {worker.run.id for worker in self.busy.values()}
        self.adopted = [run for run in watched if run.id not in ours]
        taken = []
        for run in queued:
            if len(self._under_way()) >= self.workers:
                break
            if self._claim_and_fork(run, job_for(run)):
                taken.append(run.id)
        return taken

    def wait(self, watched: list[Manifest]) -> None:
        for pipe in select.select(list(self.busy), [], [], 0.2)[0]:
            worker = self.busy.pop(pipe)
            os.waitpid(worker.pid, 0)
            os.close(pipe)
            if (run := self.store.read(worker.run.id)) and run.status == "queued":
                # Its supervisor could not even record a start. On a full disk this fails too.
                self.store.update(run.id, status="lost", reason="was lost before it started")

    def interrupt(self) -> None:
        for run in self._under_way():
            (self.store.folder(run.id) / "cancel").touch()
        while self.busy:
            self.wait([])

    def _under_way(self) -> list[Manifest]:
        return [*self.adopted, *(worker.run for worker in self.busy.values())]

    def _claim_and_fork(self, run: Manifest, job: Job) -> bool:
        """True once this launcher or another has started the run."""
        lock = try_lock(self.store.folder(run.id) / "lock")
        if not lock:  # somebody is starting it, or is only looking
            current = self.store.read(run.id)
            return not current or current.status != "queued"
        in_use = [other.gpu for other in self._under_way()]
        gpu = min(self.gpus, key=in_use.count, default=None)
        if gpu is not None:
            job = dataclasses.replace(job, env=job.env | {"CUDA_VISIBLE_DEVICES": gpu})
        with lock:
            current = self.store.read(run.id)
            if not current or current.status != "queued":
                return True
            hardware = machine.hardware() | {"threads": job.threads}
            run = dataclasses.replace(run, hardware=hardware, gpu=gpu)
            exit_signal, held_open = os.pipe()
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                pid = os.fork()
                if pid == 0:
                    self._be_supervisor(run, job)
                self.busy[exit_signal] = Worker(run, pid)
                os.close(held_open)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return True

    def _be_supervisor(self, run: Manifest, job: Job) -> None:
        try:
            # Away from the launcher's terminal and pipes, so that its death changes nothing here.
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            self.store.update(
                run.id, status="running", started=now(), hardware=run.hardware, gpu=run.gpu
            )
            supervise(self.store, run.id, job)
        except BaseException:
            with (self.store.folder(run.id) / "output.log").open("a") as log:
                traceback.print_exc(file=log)
        finally:
            os._exit(0)

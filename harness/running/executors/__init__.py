"""Where runs run. An executor starts queued runs; each run then records its own outcome."""

from collections.abc import Callable, Collection
from typing import Protocol

from harness.base.suite import Suite
from harness.running.executors.local import LocalExecutor
from harness.running.executors.slurm import SlurmExecutor
from harness.running.executors.slurm_commands import cancel_jobs
from harness.running.job import Job
from harness.store.manifest import Manifest
from harness.store.store import Store


class Executor(Protocol):
    def at_once(self, runs: int) -> int:
        """How many of so many runs would run at the same time."""

    def threads(self, runs: int | None) -> int:
        """For each of so many runs; with None, for each of a full set of workers."""

    def ran_on_our_hardware(self, run: Manifest) -> bool:
        """Whether a run that was made earlier can be expected to do the same arithmetic now."""

    def start(
        self,
        queued: Collection[Manifest],
        watched: list[Manifest],
        job_for: Callable[[Manifest], Job],
    ) -> list[str]:
        """Start as many as there is room for. Returns the ids that need no further start."""

    def wait(self, watched: list[Manifest]) -> None:
        """Return when one of these may have changed, having recorded any that vanished."""

    def interrupt(self) -> str:
        """Do what Ctrl-C means here, and say what becomes of the runs."""


def executor_for(store: Store, suite: Suite, say: Callable[[str], None] = print) -> Executor:
    if suite.executor == "slurm":
        return SlurmExecutor(store, suite, say)
    return LocalExecutor(store, suite)


def cancel_runs(store: Store, runs: list[Manifest]) -> None:
    """End runs from outside the launcher that started them, wherever they are."""
    for run in runs:
        (store.folder(run.id) / "cancel").touch()
    store.cancel_queued(runs)
    cancel_jobs(runs)

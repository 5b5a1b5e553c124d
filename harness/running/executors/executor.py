"""The interface of an executor. docs/architecture.md explains how to write one."""

import abc
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from harness.base.suite import Suite
from harness.running.supervisor import Job
from harness.store.record import RunRecord
from harness.store.store import Store

JobFor = Callable[[RunRecord], Job]


class Executor(abc.ABC):
    """Starts runs somewhere. Defining a subclass makes its `name` valid as a suite's `executor`."""

    name: ClassVar[str]
    by_name: ClassVar[dict[str, type["Executor"]]] = {}
    capacity: int | None = None  # The most runs that can execute at once, if there is a limit.

    def __init_subclass__(cls) -> None:
        cls.by_name[cls.name] = cls

    def __init__(self, store: Store, suite: Suite, say: Callable[[str], None] = print) -> None:
        self.store, self.suite, self.say = store, suite, say

    @abc.abstractmethod
    def submit(
        self, queued: Collection[RunRecord], active: list[RunRecord], job_for: JobFor
    ) -> list[str]:
        """Start as many queued runs as fit, and return the ids of those that are now started."""

    @abc.abstractmethod
    def poll(self, active: list[RunRecord]) -> None:
        """Wait until an active run may have changed. Call `Store.end` on any that vanished."""

    @abc.abstractmethod
    def stop(self, runs: list[RunRecord]) -> None:
        """Cancel submitted runs that are still waiting. A run that has started stops itself."""

    def threads(self, runs: int | None) -> int:
        """Return the threads for each run when `runs` are wanted. None means all workers."""
        return 1

    def expected_hardware(self) -> dict[str, Any]:
        """Return what is known about the hardware before a run starts."""
        return {}

    def join(self) -> None:  # noqa: B027 - most executors have no child processes
        """Wait for this executor's child processes to exit, once all their runs have ended."""

    def interrupt(self) -> str:
        """Handle Ctrl-C, and return a message that tells the user what happens to the runs."""
        return (
            "The jobs keep running. Repeat the command to follow them, or end them with: "
            "curvediff cancel"
        )

"""What an executor is. docs/architecture.md says how to write one."""

import abc
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from harness.base.suite import Suite
from harness.running.supervisor import Job
from harness.store.record import RunRecord
from harness.store.store import Store

JobFor = Callable[[RunRecord], Job]


class Executor(abc.ABC):
    """A subclass can be named as a suite's `executor` as soon as it is defined."""

    name: ClassVar[str]
    by_name: ClassVar[dict[str, type["Executor"]]] = {}
    capacity: int | None = None  # how many runs can run at once, if that is limited

    def __init_subclass__(cls) -> None:
        cls.by_name[cls.name] = cls

    def __init__(self, store: Store, suite: Suite, say: Callable[[str], None] = print) -> None:
        self.store, self.suite, self.say = store, suite, say

    @abc.abstractmethod
    def submit(
        self, queued: Collection[RunRecord], active: list[RunRecord], job_for: JobFor
    ) -> list[str]:
        """Start as many as there is room for. Returns the ids that need no further start."""

    @abc.abstractmethod
    def poll(self, active: list[RunRecord]) -> None:
        """Wait until one of these may have changed, and `Store.end` any that has vanished."""

    @abc.abstractmethod
    def stop(self, runs: list[RunRecord]) -> None:
        """Take back runs that were handed over. One that has started stops by itself."""

    def threads(self, runs: int | None) -> int:
        """For each of so many runs; with None, for each of a full set of workers."""
        return 1

    def expected_hardware(self) -> dict[str, Any]:
        """What can be known of it before a run starts."""
        return {}

    def interrupt(self) -> str:
        """Do what Ctrl-C means here, and say what becomes of the runs."""
        return "The jobs go on. Re-attach with the same command, or end them with: curvediff cancel"

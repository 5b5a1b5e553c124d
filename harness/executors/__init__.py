"""Where runs run. An executor starts queued runs; each run then records its own outcome."""

from collections.abc import Callable, Collection
from typing import Protocol

from harness.executors.job import Job
from harness.manifest import Manifest


class Executor(Protocol):
    def start(
        self,
        queued: Collection[Manifest],
        watched: list[Manifest],
        job_for: Callable[[Manifest], Job],
    ) -> list[str]:
        """Start as many as there is room for. Returns the ids that need no further start."""

    def wait(self, watched: list[Manifest]) -> None:
        """Return when one of these may have changed, having recorded any that vanished."""

    def interrupt(self) -> None:
        """Do what Ctrl-C means here."""

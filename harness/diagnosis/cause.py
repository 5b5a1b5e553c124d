"""Narrows a change down to the part that causes a difference, by bisection."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

Part = TypeVar("Part", bound=Hashable)


class OutOfTime(Exception):
    """An experiment raises this to end the search."""


class Search(Generic[Part]):
    """Finds a small set of parts that still reproduces what all of them do.

    `experiment` applies some parts, and returns whether they give the same difference. It returns
    False too if they do not start. `with_requirements` adds the parts that others depend on.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        experiment: Callable[[frozenset[Part]], bool],
        with_requirements: Callable[[Iterable[Part]], frozenset[Part]] = frozenset,
    ) -> None:
        self.parts, self.experiment, self.with_requirements = parts, experiment, with_requirements
        self.smallest = frozenset(parts)
        self.results = {frozenset(): False, self.smallest: True}

    def run(self, likely: Sequence[Part]) -> list[Part]:
        """Return the smallest set that was shown to reproduce the difference, in order."""
        try:
            if not self._bisect(likely):
                self._remove_chunks()
        except OutOfTime:
            pass
        return self._ordered(self.smallest)

    def _ordered(self, chosen: frozenset[Part]) -> list[Part]:
        return [part for part in self.parts if part in chosen]

    def _reproduces(self, parts: Iterable[Part]) -> bool:
        chosen = self.with_requirements(parts)
        if chosen not in self.results:
            self.results[chosen] = self.experiment(chosen)
        if self.results[chosen] and len(chosen) < len(self.smallest):
            self.smallest = chosen
        return self.results[chosen]

    def _bisect(self, suspects: Sequence[Part]) -> bool:
        """Assume that one part is the cause, and return whether an experiment confirmed it."""
        while len(suspects) > 1:
            half, rest = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = half if self._reproduces(half) else rest
        if not self._reproduces(suspects):
            return False
        # The cause may be something that the suspect only requires.
        return len(self.with_requirements(suspects)) == 1

    def _remove_chunks(self) -> None:
        """Leave out ever smaller chunks, for a difference that takes several parts."""
        size = len(self.smallest) // 2
        while size:
            parts = self._ordered(self.smallest)
            for start in range(0, len(parts), size):
                self._reproduces(self.smallest - set(parts[start : start + size]))
            size = min(size // 2, len(self.smallest) // 2) or int(size > 1)

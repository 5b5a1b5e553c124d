"""The head's record of how far the sides were apart, and of the first real difference."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from .comparator import AMBIGUOUS, CHANGED, EXACT_UPDATES, TOLERATED, Gap
from .protocol import Difference, Moment, TrailPoint

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

TRAIL_POINTS = 256
MAX_NAMED_TENSORS = 20
AFTER_A_FLIP = "rounding may have flipped an action earlier, and the script kept its own"


class Recorder:
    def __init__(self, reached_lines: list[tuple[str, int]], assumes_rounding: bool) -> None:
        self.reached_lines = reached_lines
        self.updates = 0  # of the base, that have been compared
        self.is_exact = not assumes_rounding
        self.exact_updates = 0
        self.has_rounded = assumes_rounding  # in anything but a flipped action
        self.spikes = self.flipped_actions = 0
        self.difference: Difference | None = None  # the first that is certain, which ends the run
        self.ambiguity: Difference | None = None  # the first that is not
        self.found_at = 0.0
        self.trail: list[TrailPoint] = []
        self.updates_per_point = 1
        self.largest_sizes: dict[str, float] = {}  # since the last update

    @property
    def was_exact(self) -> bool:
        """Whether the sides agreed bit for bit up to the update that is under way."""
        return self.exact_updates == self.updates >= EXACT_UPDATES

    def add(
        self,
        gaps: Iterable[Gap],
        moment: Moment,
        identify: Callable[[list[int]], tuple[list[int], list[str]]] | None = None,
    ) -> None:
        """Record gaps. `identify` gives the base's numbers and the names of a gap's tensors."""
        for gap in gaps:
            self.is_exact = False
            is_current = gap.since in (None, moment)
            if is_current and gap.size and gap.size > self.largest_sizes.get(gap.quantity, 0):
                self.largest_sizes[gap.quantity] = gap.size
            is_flip = gap.severity == TOLERATED and gap.quantity == "actions"
            self.has_rounded |= not is_flip
            self.flipped_actions += is_flip
            self.spikes += gap.severity == TOLERATED and not is_flip
            if gap.severity == CHANGED and not self.difference:
                self.difference = self._describe(gap, moment, identify)
                self.found_at = time.monotonic()
            elif gap.severity == AMBIGUOUS and not self.ambiguity:
                self.ambiguity = self._describe(gap, moment, identify)

    def add_mismatch(self, quantity: str, moment: Moment) -> None:
        """Record a difference that has no size, such as in the number of updates."""
        self.add([Gap(quantity, None, CHANGED)], moment)

    def _describe(
        self,
        gap: Gap,
        moment: Moment,
        identify: Callable[[list[int]], tuple[list[int], list[str]]] | None,
    ) -> Difference:
        tensors, names = identify(list(gap.tensors)) if identify else ([], [])
        # The env got the base's action, but the script may have stored the head's.
        is_tainted = self.flipped_actions and gap.quantity != "actions"
        return Difference(
            *(gap.since or moment),
            gap.quantity,
            gap.size,
            doubt=gap.doubt or (AFTER_A_FLIP if is_tainted else None),
            tensors=tensors,
            tensor_names=names[:MAX_NAMED_TENSORS],
            follows_exact_agreement=self.was_exact or gap.follows_exact_agreement,
            reached_lines=list(self.reached_lines),
        )

    def finish_update(self, moment: Moment) -> None:
        """Close the base's update, which may be for a second time if the head has split it."""
        if self.difference and self.difference.detected_at is None:
            self.difference = replace(self.difference, detected_at=moment.update)
        self.updates = max(self.updates, moment.update)
        self.exact_updates = self.updates if self.is_exact else self.exact_updates
        if not self.trail or self.updates >= self.trail[-1].update + self.updates_per_point:
            if len(self.trail) == 2 * TRAIL_POINTS:
                self._halve_trail()
            self.trail.append(TrailPoint(*moment, {}))
        _keep_largest(self.trail[-1].sizes, self.largest_sizes)
        self.largest_sizes = {}

    def _halve_trail(self) -> None:
        """Let each point stand for twice as many updates, so that memory stays bounded."""
        for kept, dropped in zip(self.trail[::2], self.trail[1::2]):
            _keep_largest(kept.sizes, dropped.sizes)
        self.trail, self.updates_per_point = self.trail[::2], 2 * self.updates_per_point


def _keep_largest(largest: dict[str, float], sizes: dict[str, float]) -> None:
    for quantity, size in sizes.items():
        largest[quantity] = max(largest.get(quantity, 0), size)

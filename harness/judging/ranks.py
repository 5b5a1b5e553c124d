"""Compares the ranks of one run with each other, and the batches of two runs. All of it is pure.

The input is what `probe/ranks.py` records: for each update, one line for each rank.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

RankLines = Sequence[Mapping[str, Any]]
Sketch = Sequence[float]

RANK_LIMIT = 1e-4  # of the norm; ranks that are kept in step normally agree bit for bit
BATCH_LIMIT = 1e-5  # of the summed magnitudes, in which the inputs' rounding errors cancel


@dataclass(frozen=True)
class RankDrift:
    """The ranks of one run hold different values, where they should hold copies."""

    update: int  # from which they do
    normalizer: str | None = None  # its class; None for the weights


def find_drift(updates: Iterable[RankLines]) -> list[RankDrift]:
    """Return the drift in the weights and in each normalizer, if any.

    Ranks that apply different gradients count as drifting, since their weights never meet again.
    A normalizer may be synchronized only now and then, so it must differ for the last half of the
    run.
    """
    weights_differ_since, count = None, 0
    normalizer_differs_since: dict[str, int] = {}
    for count, lines in enumerate(updates, 1):
        if weights_differ_since is None and not all(
            _agree(lines[0][key], line[key]) for key in ("weights", "gradient") for line in lines
        ):
            weights_differ_since = count
        for name in lines[0]["normalizers"]:
            at_update = _instances_agree([line["normalizers"].get(name) for line in lines])
            in_rollout = [line["normalizers_in_rollout"].get(name) for line in lines]
            if at_update or (all(in_rollout) and _instances_agree(in_rollout)):
                normalizer_differs_since.pop(name, None)
            else:
                normalizer_differs_since.setdefault(name, count)
    drifts = [RankDrift(weights_differ_since)] if weights_differ_since else []
    return drifts + [
        RankDrift(since, name)
        for name, since in normalizer_differs_since.items()
        if since <= count // 2 + 1
    ]


def _agree(first: Sketch, second: Sketch) -> bool:
    limit = RANK_LIMIT * max(first[0], second[0])
    return not any(abs(a - b) > limit for a, b in zip(first, second, strict=True))


def _instances_agree(sketches_by_rank: Sequence[Sequence[Sketch] | None]) -> bool:
    """One rank may have more instances than the others, such as one for its evaluations."""
    fewest = min((sketches or () for sketches in sketches_by_rank), key=len)
    return all(
        any(_agree(sketch, other) for other in sketches or ())
        for sketch in fewest
        for sketches in sketches_by_rank
    )


class Division(NamedTuple):
    """How a side divides the data behind one update."""

    ranks: int = 1
    backward_passes: int = 0  # that each rank accumulates; 0 if the framework has no such thing


class GlobalBatch(NamedTuple):
    """The data behind one update, summed over its ranks and its accumulation steps."""

    elements: int
    total: float
    magnitude: float
    draws_random_numbers: bool  # inside a forward pass, as dropout does

    @classmethod
    def of(cls, lines: RankLines) -> "GlobalBatch":
        parts = [cls(**line["batch"]) for line in lines]
        return cls(
            sum(part.elements for part in parts),
            sum(part.total for part in parts),
            sum(part.magnitude for part in parts),
            any(part.draws_random_numbers for part in parts),
        )

    def has_same_data(self, other: "GlobalBatch") -> bool:
        tolerance = BATCH_LIMIT * self.magnitude
        return (
            self.elements == other.elements
            and math.isclose(self.total, other.total, abs_tol=tolerance)
            and math.isclose(self.magnitude, other.magnitude, abs_tol=tolerance)
        )

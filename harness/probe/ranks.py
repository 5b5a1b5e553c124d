"""Records what each rank of a distributed script holds, so that the ranks can be compared later.

Each rank appends one line to a file of its own at each update. The ranks never wait for each
other on the probe's account, and a rank that is killed has lost nothing. `judging/ranks.py` reads
the result.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import sys
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Iterator

    # The norm of an array, and its projection on a fixed direction. The projections of two arrays
    # differ by about the distance between them.
    Sketch = tuple[float, float]

LOG_PREFIX = ".rank-"
DIRECTION = np.sin(np.arange(1, 1010) ** 2) * np.sqrt(2)  # of prime length, repeated as needed
# Searching all of Python's objects takes a fraction of a second, so it is done only twice.
SEARCH_AT_UPDATES = (1, 16)
NORMALIZER_CLASS = re.compile("norm|running|rms|scaler|standardi|moment|whiten|welford", re.I)
MEAN = re.compile(r"(^|_)(mean|mu|sum)($|_)", re.I)
SPREAD = re.compile(r"(^|_)(var|variance|std|sigma|m2|ssq|sq|sumsq)($|_)", re.I)


class Rank(NamedTuple):
    number: int
    total: int


def current_rank() -> Rank:
    """Return this process's rank. A launcher's variables count until the process group exists."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE"):
        return Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Rank(0, 1)


def sharding_scheme(optimizer: Any) -> str | None:
    """Return the name of the scheme by which each rank holds only a part of the parameters."""
    if any(c.__name__ == "ZeroRedundancyOptimizer" for c in type(optimizer).__mro__):
        return "ZeRO"
    frame: Any = sys._getframe()
    while frame:  # DeepSpeed gives a plain optimizer this rank's partition, and steps it itself
        if frame.f_globals.get("__name__", "").startswith("deepspeed.runtime.zero"):
            return "ZeRO"
        frame = frame.f_back
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            is_flattened = hasattr(parameter, "_fsdp_flattened")
            if is_flattened or type(parameter).__name__ in ("DTensor", "FlatParameter"):
                return "FSDP or tensor parallelism"
    return None


def sketch(values: np.ndarray) -> Sketch:
    values = np.nan_to_num(values.ravel(), posinf=0, neginf=0)
    whole = values.size - values.size % DIRECTION.size
    folded = values[:whole].reshape(-1, DIRECTION.size).sum(0, dtype=np.float64)
    folded[: values.size - whole] += values[whole:]
    return float(np.linalg.norm(values)), float(folded @ DIRECTION)


class RankLog:
    """One rank's file, with a line of JSON for each update.

    | Key | Value |
    |---|---|
    | `weights`, `gradient` | A sketch of each, as the optimizer was about to use them |
    | `normalizers` | For each class, a sketch of each instance's statistics, at that time |
    | `normalizers_in_rollout` | The same, at the first env step since the previous update |
    | `batch` | What the caller knows about the data, or null |
    """

    def __init__(self, folder: str, rank: Rank) -> None:
        self.path = os.path.join(folder, f"{LOG_PREFIX}{rank.number}")
        self.updates = 0
        self.normalizers: list[weakref.ref[Any]] = []
        self.normalizers_in_rollout: dict[str, list[Sketch]] | None = None

    def on_env_step(self) -> None:
        """Look at the normalizers here too, as a script may synchronize them after its updates."""
        if self.normalizers_in_rollout is None:
            self.normalizers_in_rollout = self._normalizer_sketches()

    def on_update(self, weights: np.ndarray, gradient: np.ndarray, batch: Any = None) -> None:
        self.updates += 1
        if self.updates in SEARCH_AT_UPDATES:
            self.normalizers = list(map(weakref.ref, find_normalizers()))
        line = {
            "weights": sketch(weights),
            "gradient": sketch(gradient),
            "normalizers": self._normalizer_sketches(),
            "normalizers_in_rollout": self.normalizers_in_rollout or {},
            "batch": batch,
        }
        self.normalizers_in_rollout = None
        with open(self.path, "a") as file:
            file.write(json.dumps(line) + "\n")

    def _normalizer_sketches(self) -> dict[str, list[Sketch]]:
        sketches: dict[str, list[Sketch]] = {}
        for normalizer in (reference() for reference in self.normalizers):
            if normalizer is not None and (statistics := _statistics_of(normalizer)):
                name = type(normalizer).__name__
                sketches.setdefault(name, []).append(sketch(np.concatenate(statistics)))
        return sketches


def read_rank_logs(folder: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the ranks' lines for each update that all of them have recorded."""
    names = sorted(name for name in os.listdir(folder) if name.startswith(LOG_PREFIX))
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(os.path.join(folder, name))) for name in names]
        for lines in zip(*files):
            if all(line.endswith("\n") for line in lines):  # a rank may be killed in mid-line
                yield list(map(json.loads, lines))


def find_normalizers() -> list[Any]:
    """Return the objects that keep a running mean and spread, and that torch does not synchronize.

    Such an object has both as attributes, and has a count or a class name that says what it is.
    """
    torch: Any = sys.modules["torch"]
    objects = gc.get_objects()
    classes = {c for c in set(map(type, objects)) if c.__dictoffset__ and c.__weakrefoffset__}
    instances = [o for o in objects if type(o) in classes and not issubclass(type(o), type)]
    # DistributedDataParallel overwrites these modules' buffers with rank 0's, at each forward pass.
    broadcast = {
        id(module)
        for wrapper in instances
        if issubclass(type(wrapper), torch.nn.parallel.DistributedDataParallel)
        for module in wrapper.modules()
        if getattr(wrapper, "broadcast_buffers", False) and module._buffers
    }
    # A batch norm does not use its running statistics while it trains.
    excluded = (torch.nn.modules.batchnorm._NormBase, type(sys), type(sketch))
    return [
        instance
        for instance in instances
        if not issubclass(type(instance), excluded)
        and id(instance) not in broadcast
        and _is_normalizer(instance)
    ]


def _attributes_of(instance: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(instance, "__dict__")
        merged = {**attributes, **attributes.get("_buffers", {})}
        merged.update(attributes.get("_parameters", {}))
    except (AttributeError, TypeError):  # it is a proxy, or its `_buffers` are something else
        return {}
    return {name: value for name, value in merged.items() if type(name) is str}


def _is_normalizer(instance: Any) -> bool:
    names = _attributes_of(instance)
    has_count = "count" in names or "_count" in names
    if not has_count and not NORMALIZER_CLASS.search(type(instance).__name__):
        return False
    return any(map(MEAN.search, names)) and any(map(SPREAD.search, names))


def _statistics_of(normalizer: Any) -> list[np.ndarray]:
    statistics = []
    for name, value in sorted(_attributes_of(normalizer).items()):
        if not MEAN.search(name) and not SPREAD.search(name):
            continue
        if isinstance(value, sys.modules["torch"].Tensor) and not value.requires_grad:
            statistics.append(value.double().cpu().numpy().ravel())
        elif isinstance(value, (float, np.floating, np.ndarray)):
            statistics.append(np.ravel(value).astype(np.float64))
    return statistics

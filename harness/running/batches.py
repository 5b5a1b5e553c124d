"""Seeds that one process trains together: how they are grouped, and parted again."""

import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from harness.store.manifest import Outcome

BATCH_FOLDER = ".batch"  # in the first run's folder; the process's $CURVEDIFF_RUN_DIR

Item = TypeVar("Item")


def split_into_batches(
    groups: Sequence[Sequence[Item]], workers: int | None, largest: int
) -> list[Sequence[Item]]:
    """As few as keep the workers busy. Each group, the seeds of one case, is split evenly."""
    total = sum(map(len, groups))
    size = min(largest, math.ceil(total / workers)) if workers else largest
    batches = []
    for group in groups:
        count = math.ceil(len(group) / size)
        edges = [len(group) * number // count for number in range(count + 1)]
        batches += [group[edges[i] : edges[i + 1]] for i in range(count)]
    return batches


def hand_out_logs(first: Path, folders: Mapping[int, Path]) -> None:
    """Make each seed's folder whole: its own logs, the process's output and its settings."""
    shared = first / BATCH_FOLDER
    for seed, folder in folders.items():
        for path in list((shared / f"seed-{seed}").glob("*")):
            if not (folder / path.name).exists():
                path.rename(folder / path.name)
        for path in (first / "output.log", shared / "config.json"):
            if path.exists() and not (folder / path.name).exists():
                shutil.copy(path, folder)


def outcome_of_seed(process: Outcome, folder: Path, seeds: int) -> Outcome:
    """A script fails one seed, and goes on with the others, by leaving it an error.txt."""
    error = folder / "error.txt"
    if process.status == "finished" and error.is_file():
        reason = " ".join(error.read_text(errors="replace").split())[-300:]
        return Outcome("crashed", f"failed: {reason or 'it left an error.txt'}", 0)
    if process.reason and seeds > 1:
        return process._replace(reason=f"{process.reason}, in a batch of {seeds} seeds")
    return process

"""What in a store is in use, what nothing refers to, and how either is removed."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.base.files import is_folder, is_locked
from harness.store.record import RunRecord
from harness.store.store import Store

REPORT_FOLDERS = ("report", "baseline", "plot")
ARTIFACT_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".zip", ".pkl", ".h5", ".keras", ".msgpack"),
    *(".onnx", ".cleanrl_model", ".mp4", ".webm", ".avi", ".mov", ".mkv", ".gif"),
)


class Activity(NamedTuple):
    """The sweeps that are going on."""

    trees: set[str | None]  # None stands for a sweep that has not yet said which it has
    since: float  # when the first began


def activity(store: Store, runs: list[RunRecord]) -> Activity:
    trees: set[str | None] = {run.spec.tree_hash or "" for run in runs if run.is_under_way}
    since = math.inf
    for lock in filter(is_locked, store.root.glob("code/*/lock")):
        record = lock.with_name("code")
        trees.add(record.read_text() if record.exists() else None)
        since = min(since, lock.stat().st_mtime)
    return Activity(trees, since)


def last_used(store: Store, run: RunRecord) -> float:
    """A sweep touches the manifest of each run that it reuses."""
    return (store.folder(run.id) / "manifest.json").stat().st_mtime


def artifacts_of(store: Store, run: RunRecord) -> list[Path]:
    """Its checkpoints and videos, which no verdict reads."""
    return [file for file in _files(store.folder(run.id)) if file.suffix in ARTIFACT_SUFFIXES]


def leftovers(store: Store, kept: list[RunRecord], before: float) -> list[Path]:
    """What the kept runs do not need. Only right while no sweep is going on."""
    root = store.root
    present = {run.id for run in kept} | store.damaged.keys()
    # A run that index/all lists is trusted to have its other entries, so that one goes first.
    index = sorted(root.glob("index/*/*"), key=lambda entry: entry.parent.name != "all")
    found = [entry for entry in index if entry.name not in present]
    found += [lock.parent for lock in root.glob("code/*/lock")]
    found += [folder for folder in root.glob("runs/.*") if folder.is_dir()]

    if not store.damaged:  # there is no telling what a damaged manifest refers to
        blobs = {blob for run in kept for blob in (run.spec.diff_blob, run.fingerprint.trace)}
        found += [blob for blob in root.glob("blobs/*") if blob.name not in blobs]
        batches = {run.handle.address.partition("/")[0] for run in kept if run.handle}
        for script in root.glob("slurm/curvediff-*.sh"):
            if script.stem not in batches:
                found += sorted(script.parent.glob(f"{script.stem}*"), key=script.__eq__)

    remade = [*root.glob("cache/curves/*.npz"), *root.glob("checks/*-*")]
    found += [file for file in remade if file.stat().st_mtime < before]
    for report in (root / name for name in REPORT_FOLDERS):
        times = [file.lstat().st_mtime for file in _files(report)]
        if times and max(times) < before:
            found.append(report)
    return found


def withdraw(store: Store, run: RunRecord) -> Path:
    """Take a run out of the store in one step. Returns the hidden folder that it has become."""
    hidden = store.folder(f".{run.id}-{os.urandom(4).hex()}")
    return store.folder(run.id).rename(hidden)


def disk_usage(path: Path) -> int:
    """In bytes. What a link points to is not counted, as it is not removed."""
    total = 0
    for file in _files(path) if is_folder(path) else [path]:
        with contextlib.suppress(FileNotFoundError):
            total += file.lstat().st_size
    return total


def remove_empty_index_folders(store: Store) -> None:
    for folder in store.root.glob("index/*"):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder) if is_folder(folder) else ():
        yield from (Path(parent, name) for name in names)

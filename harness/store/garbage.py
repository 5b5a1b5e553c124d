"""Find out which parts of a store are in use, and remove those that are not."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.base.files import is_folder, is_locked
from harness.store.record import RunRecord
from harness.store.store import Store

REPORT_FOLDERS = ("report", "audit", "baseline", "plot")
ARTIFACT_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".zip", ".pkl", ".h5", ".keras", ".msgpack"),
    *(".onnx", ".cleanrl_model", ".mp4", ".webm", ".avi", ".mov", ".mkv", ".gif"),
)


class Activity(NamedTuple):
    """The sweeps that are running now."""

    # Their git trees. None stands for a sweep that has not recorded its tree yet.
    trees: set[str | None]
    since: float  # The Unix time at which the earliest of them began.


def activity(store: Store, runs: list[RunRecord]) -> Activity:
    """Return the code that running sweeps and unfinished runs are using."""
    trees: set[str | None] = {run.spec.tree_hash or "" for run in runs if run.is_under_way}
    since = math.inf
    for lock in filter(is_locked, store.root.glob("code/*/lock")):
        record = lock.with_name("code")
        trees.add(record.read_text() if record.exists() else None)
        since = min(since, lock.stat().st_mtime)
    return Activity(trees, since)


def last_used(store: Store, run: RunRecord) -> float:
    """Return when a run was last written or reused. Reusing a run touches its manifest."""
    return (store.folder(run.id) / "manifest.json").stat().st_mtime


def artifacts_of(store: Store, run: RunRecord) -> list[Path]:
    """List a run's checkpoints and videos, which are not needed for any verdict."""
    return [file for file in _files(store.folder(run.id)) if file.suffix in ARTIFACT_SUFFIXES]


def leftovers(store: Store, kept: list[RunRecord], before: float) -> list[Path]:
    """List the files and folders that none of the kept runs needs.

    Caches and reports are listed only if they are older than `before`. The result is valid only
    while no sweep is running.
    """
    root = store.root
    present = {run.id for run in kept} | store.damaged.keys()
    # A run that is listed in index/all is assumed to have its other index entries too, so that
    # entry must be deleted first.
    index = sorted(root.glob("index/*/*"), key=lambda entry: entry.parent.name != "all")
    unused = [entry for entry in index if entry.name not in present]
    unused += [lock.parent for lock in root.glob("code/*/lock")]
    unused += [folder for folder in root.glob("runs/.*") if folder.is_dir()]

    if not store.damaged:  # A damaged manifest could refer to any blob or Slurm file.
        blobs = {blob for run in kept for blob in (run.spec.diff_blob, run.fingerprint.trace)}
        unused += [blob for blob in root.glob("blobs/*") if blob.name not in blobs]
        batches = {run.handle.address.partition("/")[0] for run in kept if run.handle}
        for script in root.glob("slurm/curvediff-*.sh"):
            if script.stem not in batches:
                unused += sorted(script.parent.glob(f"{script.stem}*"), key=script.__eq__)

    caches = [*root.glob("cache/curves/*.npz"), *root.glob("checks/*-*")]
    unused += [file for file in caches if file.stat().st_mtime < before]
    for report in (root / name for name in REPORT_FOLDERS):
        times = [file.lstat().st_mtime for file in _files(report)]
        if times and max(times) < before:
            unused.append(report)
    return unused


def withdraw(store: Store, run: RunRecord) -> Path:
    """Remove a run from the store atomically, by hiding its folder. Return the new path."""
    hidden = store.folder(f".{run.id}-{os.urandom(4).hex()}")
    return store.folder(run.id).rename(hidden)


def disk_usage(path: Path) -> int:
    """Return the size of a file or folder in bytes, without following links."""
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

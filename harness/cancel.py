"""Ends runs from outside the launcher that started them."""

from harness.executors.slurm import cancel_jobs
from harness.manifest import ACTIVE, Manifest
from harness.store import Store


def cancel(store: Store, name: str | None) -> list[Manifest]:
    """End the unfinished runs of a tag, or all of them, and return those."""
    runs = [
        run for run in (store.named(name) if name else store.all_runs()) if run.status in ACTIVE
    ]
    for run in runs:
        (store.folder(run.id) / "cancel").touch()
    store.cancel_queued(runs)
    if on_slurm := [run for run in runs if run.slurm_batch]:
        cancel_jobs(on_slurm)
    return runs

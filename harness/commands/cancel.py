"""Ends runs from outside the launcher that started them."""

from harness.running.executors import cancel_runs
from harness.store.manifest import ACTIVE, Manifest
from harness.store.store import Store


def cancel(store: Store, name: str | None) -> list[Manifest]:
    """End the unfinished runs of a tag, or all of them, and return those."""
    runs = [
        run for run in (store.named(name) if name else store.all_runs()) if run.status in ACTIVE
    ]
    cancel_runs(store, runs)
    return runs

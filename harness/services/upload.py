"""Upload stored runs to Weights & Biases: `python -m harness.services.upload RUN_FOLDER ...`.

This is a separate process, so that a hang or crash of the W&B client cannot affect the launcher.
"""

import fcntl
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb

from harness.base.runs import Curve
from harness.services.tracking import OFFLINE_MODES
from harness.sources.formats.wandb_file import wandb_address
from harness.sources.stored import read_config, stored_series
from harness.store.record import RunRecord
from harness.store.store import Store

TIMEOUT_PER_RUN = 600  # In seconds. The client would otherwise retry forever.
SECONDS_TO_SHOW_FINISHED = 3


def upload(folder: Path) -> None:
    """Upload one run, and mark it as uploaded once the server shows that it arrived.

    The server is asked because the client reports no error when it cannot send a run's data. A run
    that the script logged to W&B by itself only gets its tags and config completed.
    """
    store = Store(folder.parents[1])
    with (folder / ".upload-lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another launcher may be uploading the same run.
        run = store.read(folder.name)
        if not run or run.uploaded:
            return
        if wandb.setup().settings.mode in OFFLINE_MODES:
            _log_to_wandb(run, folder)
            return
        addresses = filter(None, map(wandb_address, folder.rglob("run-*.wandb")))
        if live := next(filter(None, (_on_server(address, run) for address in addresses)), None):
            _add_tags_and_config(live, run)
        elif not _on_server(address := _log_to_wandb(run, folder), run):
            raise wandb.errors.CommError(f"W&B does not show {address} as finished.")
        store.update(run.id, uploaded=True)


def _on_server(address: str, run: RunRecord) -> Any:
    """Return the W&B run at this address, or None if it did not arrive completely."""
    deadline = time.monotonic() + SECONDS_TO_SHOW_FINISHED
    while True:
        try:
            remote = wandb.Api().run(address)
        except wandb.errors.CommError:
            return None
        if remote.state == "finished" or run.failure:
            return remote
        if remote.state != "running" or time.monotonic() > deadline:
            return None
        time.sleep(1)


def _add_tags_and_config(remote: Any, run: RunRecord) -> None:
    """Add any missing tags, env id and seed to a run that the script logged by itself.

    A script that passes `tags=` to `wandb.init` erases the tags in WANDB_TAGS.
    """
    wanted_tags = filter(None, os.environ.get("WANDB_TAGS", "").split(","))
    tags = [tag for tag in wanted_tags if tag not in remote.tags]
    config = {key: value for key, value in _identity(run).items() if key not in remote.config}
    if tags or config:
        remote.tags += tags
        remote.config.update(config)
        remote.update()


def _identity(run: RunRecord) -> dict[str, object]:
    return {"env_id": run.spec.env_id, "seed": run.seed}


def _log_to_wandb(run: RunRecord, folder: Path) -> str:
    """Create a W&B run from the stored curves and videos, and return its address.

    In offline mode, the W&B files are left in the run's folder for `wandb sync`.
    """
    rows = _rows(stored_series(folder, run)(None))
    config = read_config(folder, run.seed) | _identity(run)
    videos = [
        v for v in sorted(folder.rglob("*.mp4")) if "wandb" not in v.relative_to(folder).parts
    ]
    with tempfile.TemporaryDirectory() as scratch:
        remote = wandb.init(
            dir=scratch,
            project=os.environ.get("WANDB_PROJECT", "curvediff"),
            name=run.id,
            config=config | {"curvediff_command": run.spec.command},
            reinit="create_new",
            settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True),
        )
        remote.define_metric("*", step_metric="global_step")
        for row in rows:
            remote.log(row)
        for video in videos:
            remote.log({"videos": wandb.Video(str(video), format="mp4")})
        address = remote.path
        remote.finish(exit_code=int(bool(run.failure)))
        for offline in Path(scratch).glob("wandb/offline-run-*"):
            shutil.move(offline, folder / "wandb" / offline.name)
    return address


def _rows(curves: Mapping[str, Curve]) -> list[dict[str, float]]:
    """Convert curves to W&B history rows, in order of step.

    Several values of one metric at the same step each get their own row. Different metrics share
    rows.
    """
    rows: dict[float, list[dict[str, float]]] = defaultdict(list)
    for key, curve in curves.items():
        previous, repeat = None, 0
        for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
            repeat, previous = repeat + 1 if step == previous else 0, step
            if repeat == len(rows[step]):
                rows[step].append({"global_step": int(step) if step % 1 == 0 else step})
            rows[step][repeat].setdefault(key, value)
    return [row for step in sorted(rows) for row in rows[step]]


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        signal.alarm(TIMEOUT_PER_RUN)
        try:
            upload(Path(argument))
        except Exception:  # The other runs may still succeed.
            traceback.print_exc()

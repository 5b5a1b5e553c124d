"""Log a run live to Weights & Biases. A W&B failure during training only causes a warning."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .cli import RunArgs, ScriptError


class Tracker:
    def __init__(
        self, args: RunArgs, name: str, config: dict[str, Any], folder: Path, alone: bool
    ) -> None:
        import wandb

        self.run: Any = None
        with self._warning_on_failure():
            folder.mkdir(parents=True, exist_ok=True)
            try:
                # Passing `tags` or `group` would override the variables that curvediff sets.
                self.run = wandb.init(
                    project=args.wandb_project_name or os.environ.get("WANDB_PROJECT", "curvediff"),
                    entity=args.wandb_entity,
                    name=name,
                    config=config,
                    dir=os.environ.get("WANDB_DIR", folder),
                    reinit=None if alone else "create_new",
                )
            except wandb.errors.UsageError as error:
                if "CURVEDIFF_RUN_DIR" in os.environ:  # Under curvediff, warn and keep training.
                    raise
                raise ScriptError(
                    f"--track cannot start: {error} To log offline and sync later, set "
                    "WANDB_MODE=offline."
                ) from error
            self.run.define_metric("*", step_metric="global_step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        # Log a row for each call. TensorBoard sync would keep only one of the episodes that end
        # together.
        if self.run:
            with self._warning_on_failure():
                self.run.log({**values, "global_step": step})

    def finish(self, video_dir: Path | None, failed: bool) -> None:
        import wandb

        if self.run:
            with self._warning_on_failure():
                videos = video_dir.glob("*.mp4") if video_dir else ()
                for path in sorted(videos, key=lambda path: path.stat().st_mtime):
                    self.run.log({"videos": wandb.Video(str(path), format="mp4")})
                self.run.finish(exit_code=int(failed))

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ScriptError:
            raise
        except Exception as error:
            self.run = None
            print(f"warning: W&B failed, so this run logs locally only: {error}", file=sys.stderr)

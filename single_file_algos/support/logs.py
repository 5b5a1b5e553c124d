"""Write a run's folder: its settings, TensorBoard events and checkpoint. Optionally log to W&B."""

import copy
import json
import math
import os
import re
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from .cli import RunArgs, ScriptError
from .events import EventFile
from .tracking import Tracker

SECONDS_BETWEEN_PROGRESS_LINES = 5
CHECKPOINT_VERSION = 2


class Diverged(ScriptError):
    """One seed's loss became non-finite. Other ScriptErrors concern settings that all share."""


class RunLog:
    """The log of one run. Nothing is written before `open`, so a refused run leaves no folder."""

    def __init__(self, args: RunArgs, script: str, seed: int | None = None) -> None:
        """Pass `seed` for a run that is one of several in `--seeds`."""
        self.alone = seed is None
        self.args = copy.copy(args)
        self.args.seed = args.seed if seed is None else seed
        self.args.exp_name = args.exp_name or script
        name = f"{args.env_id}__{self.args.exp_name}__{self.args.seed}__{int(time.time())}"
        self.name = re.sub(r"[/\\:]", "-", name)
        self.folder = Path("runs", self.name)
        self.tracked = args.track or bool(os.environ.get("CURVEDIFF_TRACK"))
        if run_dir := os.environ.get("CURVEDIFF_RUN_DIR"):
            self.folder = Path(run_dir) if self.alone else Path(run_dir, f"seed-{seed}")
            self.tracked &= self.alone  # With --seeds, curvediff uploads each run afterwards.
        self.prefix = "" if self.alone else f"seed {seed}: "
        self.failed = False
        self.video_dir = self.folder / "videos" if args.capture_video else None
        self.tracker: Tracker | None = None
        self.recent_returns: deque[float] = deque(maxlen=100)

    def flags(self) -> dict[str, Any]:
        """Return the run's flags, except `seeds`: the other seeds do not affect this run."""
        return {name: value for name, value in vars(self.args).items() if name != "seeds"}

    def open(self, envs: VectorEnv, device: torch.device, **facts: Any) -> "RunLog":
        """Start logging.

        The flags and `facts` are saved in `config.json`, which `compare` reads.
        """
        config = self.flags() | dict(device=device.type, engine=envs.metadata.get("engine")) | facts
        if self.tracked:
            self.tracker = Tracker(self.args, self.name, config, self.folder, self.alone)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "error.txt").unlink(missing_ok=True)  # Left by an earlier attempt.
        (self.folder / "config.json").write_text(json.dumps(config, indent=2, default=str))
        self.events = EventFile(self.folder)
        self.started = self.last_printed = time.perf_counter()
        print(f"Logging to {self.folder}", flush=True)
        return self

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.events.add_scalars(step, values)
        if self.tracker:
            # Rounded to float32 as in the event file, so that both give the same score.
            self.tracker.log(step, {tag: float(np.float32(x)) for tag, x in values.items()})

    def episode(self, step: int, raw_return: float, length: int) -> None:
        self.recent_returns.append(raw_return)
        self.scalars(step, {"charts/episodic_return": raw_return, "charts/episodic_length": length})

    def iteration(self, step: int, values: Mapping[str, float], quiet: bool = False) -> None:
        """Log one iteration's metrics together, with steps a second since the run began."""
        now = time.perf_counter()
        speed = step / (now - self.started)
        self.scalars(step, {**values, "charts/SPS": speed})
        self.events.flush()
        if not quiet and now - self.last_printed >= SECONDS_BETWEEN_PROGRESS_LINES:
            self.last_printed = now
            print(f"{self.prefix}step {step:,}: {self._recent()}, {speed:,.0f} steps/s", flush=True)

    def require_finite(self, step: int, metrics: Mapping[str, float]) -> None:
        """Raise Diverged if any loss is NaN or infinite."""
        if all(math.isfinite(value) for tag, value in metrics.items() if tag.endswith("loss")):
            return
        if not self.alone:
            self.scalars(step, {"charts/episodic_return": math.nan})
        raise Diverged(
            f"Training diverged to NaN by step {step:,}. Check that the env's rewards and "
            "observations are finite, or lower --learning-rate."
        )

    def save_checkpoint(
        self,
        algorithm: str,
        weights: Mapping[str, Tensor],
        obs_moments: Any,
        reward_sums: Any,
        image_scale: float = 1.0,
    ) -> None:
        obs_names = ("mean", "var", "count") if obs_moments else ()
        reward_names = ("gamma", "count", "sum", "sum_of_squares")
        checkpoint = {
            "format_version": CHECKPOINT_VERSION,
            "algorithm": algorithm,
            "args": self.flags(),
            "agent": {name: weight.detach().cpu().clone() for name, weight in weights.items()},
            "image_scale": image_scale,
            "obs_statistics": {
                name: torch.tensor(np.asarray(getattr(obs_moments, name))) for name in obs_names
            },
            "reward_statistics": {name: float(getattr(reward_sums, name)) for name in reward_names},
        }
        torch.save(checkpoint, self.folder / "checkpoint.pt")

    def fail(self, reason: str) -> None:
        """Mark one of several seeds as failed, by writing the `error.txt` that curvediff reads."""
        self.failed = True
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "error.txt").write_text(f"{reason}\n", encoding="utf-8")
        print(f"warning: {self.prefix}{reason}", file=sys.stderr)

    def discard(self) -> None:
        """Delete what this attempt logged, so that the run can start again."""
        if hasattr(self, "events"):
            self.events.path.unlink(missing_ok=True)
        self.recent_returns.clear()
        self.failed = False

    def _recent(self) -> str:
        if not self.recent_returns:
            return "no episode has ended"
        count, mean = len(self.recent_returns), np.mean(self.recent_returns)
        return f"mean return {mean:.2f} over the last {count} episodes"

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.events.close()
        self.failed |= error_type is not None
        if not self.failed:
            print(f"{self.prefix}Done: {self._recent()}", flush=True)
        if self.tracker:
            self.tracker.finish(self.video_dir, self.failed)


def means(logged: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
    """Return each metric's mean over all samples (its last axis) of several minibatches."""
    return {
        tag: torch.cat([metrics[tag] for metrics in logged], -1).double().mean(-1).tolist()
        for tag in logged[0]
    }

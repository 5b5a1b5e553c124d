"""A run's folder: its settings, its TensorBoard events, and optionally a copy in W&B."""

import dataclasses
import json
import os
import re
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from single_file_algos.support.cli import RunArgs
from single_file_algos.support.tracking import Tracker

SECONDS_BETWEEN_PROGRESS_LINES = 5


class RunLog:
    """Nothing is written until `open`, so a refused run leaves no folder behind."""

    def __init__(self, args: RunArgs, script: str) -> None:
        self.args = dataclasses.replace(args, exp_name=args.exp_name or script)
        name = f"{args.env_id}__{self.args.exp_name}__{args.seed}__{int(time.time())}"
        self.name = re.sub(r"[/\\:]", "-", name)
        self.folder = Path(os.environ.get("CURVEDIFF_RUN_DIR") or Path("runs", self.name))
        self.video_dir = self.folder / "videos" if args.capture_video else None
        self.tracker: Tracker | None = None
        self.recent_returns: deque[float] = deque(maxlen=100)

    def open(self, **facts: Any) -> "RunLog":
        """Start logging. `facts` join the flags in `config.json`, which `compare` reads."""
        config = dataclasses.asdict(self.args) | facts
        if self.args.track or os.environ.get("CURVEDIFF_TRACK"):
            self.tracker = Tracker(self.args, self.name, config, self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(config, indent=2, default=str))
        self.events = EventFileWriter(str(self.folder), max_queue_size=1000, flush_secs=5)
        self.started = self.last_printed = time.perf_counter()
        print(f"Logging to {self.folder}", flush=True)
        return self

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self.events.add_event(event)
        if self.tracker:
            # Rounded to float32 as in the event file, so that both give the same score.
            self.tracker.log(step, {item.tag: item.simple_value for item in event.summary.value})

    def episode(self, step: int, raw_return: float, length: int) -> None:
        self.recent_returns.append(raw_return)
        self.scalars(step, {"charts/episodic_return": raw_return, "charts/episodic_length": length})

    def iteration(self, step: int, values: Mapping[str, float]) -> None:
        """Log one iteration's metrics together, with steps a second since the run began."""
        now = time.perf_counter()
        speed = step / (now - self.started)
        self.scalars(step, {**values, "charts/SPS": speed})
        if now - self.last_printed >= SECONDS_BETWEEN_PROGRESS_LINES:
            self.last_printed = now
            print(f"step {step:,}: {self._recent()}, {speed:,.0f} steps/s", flush=True)

    def _recent(self) -> str:
        if not self.recent_returns:
            return "no episode has ended"
        count, mean = len(self.recent_returns), np.mean(self.recent_returns)
        return f"mean return {mean:.2f} over the last {count} episodes"

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.events.close()
        if not error_type:
            print(f"Done: {self._recent()}", flush=True)
        if self.tracker:
            self.tracker.finish(self.video_dir, failed=error_type is not None)


class EpisodeTotals:
    """Logs the raw return and the length of every episode that a vector env finishes."""

    def __init__(self, num_envs: int, log: RunLog) -> None:
        self.log = log
        self.step = 0
        self.returns = np.zeros(num_envs)
        self.started_at = np.zeros(num_envs, np.int64)

    def add(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        num_envs = len(self.returns)
        self.step += num_envs
        self.returns += rewards
        for env in ended.nonzero()[0]:
            length = (self.step - self.started_at[env]) // num_envs
            self.log.episode(self.step, self.returns[env], length)
            self.returns[env], self.started_at[env] = 0, self.step

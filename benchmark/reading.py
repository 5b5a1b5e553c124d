"""Measure how fast logs are read, compared with TensorBoard's reader, and how that scales.

python -m benchmark.reading

All times are CPU seconds.
"""

import json
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmark.scratch import CURVEDIFF
from harness.base.metrics import DEFAULT_METRIC, MetricChoice
from harness.sources.logs import read_logs
from harness.sources.options import ReadOptions
from harness.sources.sides import read_side

ENVS, SEEDS = 16, 10
EVENTS = "events.out.tfevents.0"


def returns(points: int, seed: int) -> list[float]:
    values = np.linspace(1, 100, points) + np.random.default_rng(seed).normal(0, 5, points)
    return values.astype(np.float32).tolist()


def write_events(path: Path, values: list[float], tags: int = 1) -> Path:
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for point, value in enumerate(values):
            step, tag = divmod(point, tags)
            event = Event(wall_time=1e9 + step, step=step // 2)  # Episodes end in pairs.
            event.summary.value.add(
                tag=f"other/{tag}" if tag else DEFAULT_METRIC, simple_value=value
            )
            writer.write(event.SerializeToString())
    return path


def write_texts(folder: Path, values: list[float]) -> list[Path]:
    lines = {
        "progress.csv": [f"step,{DEFAULT_METRIC}", *(f"{s},{v}" for s, v in enumerate(values))],
        "monitor.csv": ["r,l,t", *(f"{v},100,{s}" for s, v in enumerate(values))],
        "metrics.jsonl": [json.dumps({"step": s, DEFAULT_METRIC: v}) for s, v in enumerate(values)],
    }
    for name, rows in lines.items():
        (folder / name).write_text("\n".join(rows) + "\n")
    return [folder / name for name in lines]


def timed(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def read_with_tensorboard(path: Path) -> dict[str, list[float]]:
    reader = EventAccumulator(str(path), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [point.value for point in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def read_with_curvediff(path: Path) -> dict[str, list[float]]:
    return {key: curve.values.tolist() for key, curve in read_logs([path], None).items()}


def against_tensorboard(folder: Path, points: int) -> None:
    values = returns(points, seed=0)
    for tags in (50, 1):
        path, expected = write_events(folder / EVENTS, values, tags), {}
        tensorboard_seconds = timed(lambda: expected.update(read_with_tensorboard(path)))  # noqa: B023
        if read_with_curvediff(path) != expected:
            raise SystemExit("The readers disagree.")
        print(f"{points:,} points under {tags} tags: EventAccumulator {tensorboard_seconds:.2f} s")
        for log in [path, *(write_texts(folder, values) if tags == 1 else [])]:
            if not np.allclose(read_with_curvediff(log)[DEFAULT_METRIC], expected[DEFAULT_METRIC]):
                raise SystemExit(f"{log.name} was misread.")
            seconds = np.median([timed(partial(read_with_curvediff, log)) for _ in range(3)])
            print(f"  {log.name}: {seconds:.2f} s, {tensorboard_seconds / seconds:.1f}x")


def whole_comparison(folder: Path, points: int) -> float:
    """Return the CPU seconds of an uncached `compare`, including its figures."""
    # Hard-link a few distinct files into all run folders, which saves disk space but no reading.
    files = [write_events(folder / f"model{n}", returns(points, n)) for n in range(SEEDS + 1)]
    sides = [folder / "before", folder / "after"]
    for shift, side in enumerate(sides):
        for env in range(ENVS):
            for seed in range(SEEDS):
                run = side / f"Env{env}-v0__ppo__{seed}__1"
                run.mkdir(parents=True)
                (run / EVENTS).hardlink_to(files[seed + shift])
    variables = os.environ | {"CURVEDIFF_STORE": str(folder / "store")}
    earlier = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [*CURVEDIFF, "compare", *map(str, sides)]
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = used.ru_utime + used.ru_stime - earlier.ru_utime - earlier.ru_stime
    print(
        f"{ENVS} envs x {SEEDS} seeds x 2 sides x {points:,} points: {seconds:.1f} s, "
        f"peak {used.ru_maxrss / 2**10:,.0f} MiB"
    )
    return seconds


def main(points: int = 5_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "logs")
        folder.mkdir()
        against_tensorboard(folder, 20 * points)
        small = whole_comparison(folder, points)
        options = ReadOptions(cache=folder / "cache")
        first, second = (
            timed(lambda: read_side(folder / "after", options, MetricChoice())) for _ in range(2)
        )
        print(f"Loading a side: {first:.2f} s, then {second:.2f} s: {first / second:.0f}x")
        shutil.rmtree(folder)
        folder.mkdir()
        large = whole_comparison(folder, 10 * points)
        print(f"Ten times the data takes {large / small:.1f}x the time")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""Measure the time and memory to load Procgen-sized frames from an npz and a dataset folder.

python -m benchmark.demo_loading
"""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import tyro

from single_file_algos.support.demos import load_demos

SHAPE, EPISODE = (64, 64, 3), 500
SHARD = 34  # Episodes per file. The `datasets` library starts a new file at 500 MB.


def peak_bytes() -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else 0


def load(path: Path) -> tuple[float, int]:
    before, started = peak_bytes(), time.perf_counter()
    load_demos(
        path, gym.spaces.Box(0, 255, (3, 64, 64), np.uint8), gym.spaces.Discrete(15)
    ).digest()
    return time.perf_counter() - started, peak_bytes() - before


def write(folder: Path, frames: int) -> None:
    episode = np.random.default_rng(0).integers(256, size=(EPISODE + 1, *SHAPE), dtype=np.uint8)
    np.savez(
        folder / "demos.npz",
        obs=np.tile(episode[1:], (frames // EPISODE, 1, 1, 1)),
        actions=np.zeros(frames, int),
    )
    nested = pa.array(episode.ravel())
    for size in reversed(episode.shape):
        nested = pa.ListArray.from_arrays(
            np.arange(0, len(nested) + 1, size, dtype=np.int32), nested
        )
    batch = pa.record_batch({"obs": nested, "acts": [[0] * EPISODE]})
    (folder / "dataset").mkdir()
    episodes = pa.Table.from_batches([batch] * (frames // EPISODE))
    for first in range(0, len(episodes), SHARD):
        path = folder / "dataset" / f"data-{first:05}.arrow"
        with pa.ipc.new_stream(str(path), batch.schema) as stream:
            stream.write_table(episodes.slice(first, SHARD).combine_chunks())


def main(frames: int = 100_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), frames)
        for name in ("demos.npz", "dataset"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, memory = process.submit(load, Path(scratch, name)).result()
            ratio = memory / (frames * np.prod(SHAPE))
            print(
                f"{name}: {frames:,} frames loaded and hashed in {seconds:.1f} s, in "
                f"{ratio:.2f}x their raw size"
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

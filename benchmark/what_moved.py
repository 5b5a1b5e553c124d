"""How often "what moved" is empty, and what it costs.

python -m benchmark.what_moved rates FOLDER   on the runs that benchmark.real_changes left there
python -m benchmark.what_moved cost           `compare` with and without 50 other metrics
"""

import argparse
import struct
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from benchmark.patches import PATCHES
from benchmark.real_changes import curvediff, true_runs
from curvediff import compare
from harness.base.metrics import DEFAULT_METRIC
from harness.base.runs import Curve
from harness.diagnosis.clues import find_clues
from harness.diagnosis.moved import examine_metrics, find_moves
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side

SIZES = ((3, 3), (5, 5), (10, 10), (40, 3), (40, 8))  # seeds before and after
CASES, SEEDS, METRICS, POINTS = 12, 10, 50, 200

Pool = list[Mapping[str, Curve]]


def read_pool(folder: Path, branch: str) -> Pool:
    side = load_side(true_runs(folder, branch), branch, ReadOptions())
    return [run.series(None) for run in side.runs]


def share_with_moves(before: Pool, after: Pool, sizes: tuple[int, int], trials: int) -> float:
    """From one pool, the sides are disjoint draws."""
    rng, found = np.random.default_rng(0), 0
    for _ in range(trials):
        order = rng.permutation(len(before))
        later = order[sizes[0] :] if after is before else rng.permutation(len(after))
        sides = [before[i] for i in order[: sizes[0]]], [after[i] for i in later[: sizes[1]]]
        found += bool(find_moves(examine_metrics("", *sides, {DEFAULT_METRIC}), tail=0.025))
    return found / trials


def rates(folder: Path) -> None:
    print("Patch", *(f"{n} v {m}" for n, m in SIZES), sep=" | ")
    base = read_pool(folder, "main")
    unchanged = base + read_pool(folder, "random-stream")
    shares = (share_with_moves(unchanged, unchanged, sizes, 400) for sizes in SIZES)
    print("Nothing changed", *(f"{share:.1%}" for share in shares), sep=" | ", flush=True)
    for patch in (patch for patch in PATCHES if patch.is_bug):
        pool = read_pool(folder, patch.name)
        shares = (share_with_moves(base, pool, sizes, 40) for sizes in SIZES)
        print(patch.summary, *(f"{share:.0%}" for share in shares), sep=" | ", flush=True)


def record(event: Event) -> bytes:
    """As TensorBoard frames it. Its own writer takes minutes for this many."""

    def with_checksum(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    data = event.SerializeToString()
    return with_checksum(struct.pack("<Q", len(data))) + with_checksum(data)


def write_side(folder: Path, others: int, rng: np.random.Generator) -> None:
    """One event for each scalar, as torch writes them. The cases share their seeds' files."""
    keys = [DEFAULT_METRIC, *(f"losses/metric_{i}" for i in range(others))]
    for seed in range(SEEDS):
        records = []
        for point, values in enumerate(rng.normal(size=(POINTS, len(keys))).tolist(), 1):
            for key, value in zip(keys, values, strict=True):
                event = Event(step=1000 * point, wall_time=point)
                event.summary.value.add(tag=key, simple_value=point + value)
                records.append(record(event))
        for case in range(CASES):
            (run := folder / f"env{case}" / f"seed{seed}").mkdir(parents=True)
            (run / "events.out.tfevents.0").write_bytes(b"".join(records))


def cost() -> None:
    rng = np.random.default_rng(0)
    for others in (0, METRICS):
        with tempfile.TemporaryDirectory() as folder:
            for side in ("before", "after"):
                write_side(Path(folder, side), others, rng)
            sides = [f"{folder}/{side}/{{env_id}}/seed{{seed}}" for side in ("before", "after")]
            _, seconds = curvediff(Path(folder), "compare", *sides)
            comparison = compare(sides[0], sides[1])
            started = time.process_time()
            find_clues(comparison.result)
            ours = time.process_time() - started
            print(f"{others} other metrics: {seconds:.1f} CPU seconds, {ours:.1f} in what moved")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("rates", "cost"))
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    args = parser.parse_args()
    if args.what == "rates":
        rates(args.folder)
    else:
        cost()


if __name__ == "__main__":
    main()

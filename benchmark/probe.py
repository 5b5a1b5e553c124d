"""Measure the probe's CPU overhead on PPO, and check that it changes no logged value.

python -m benchmark.probe
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tyro

from harness.judging.sameness import is_clock
from harness.running.observer import Observer
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side
from harness.store.trace import Lines
from harness.workspace.workdir import WorkdirLayout

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = "single_file_algos/ppo.py"


def train(lines: Lines | None, steps: int) -> tuple[float, list[np.ndarray]]:
    """Return the CPU seconds and logged values of one run. If `lines` is None, it has no probe."""
    argv = [sys.executable, SCRIPT, "--no-cuda", "--total-timesteps", str(steps)]
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch, "logs", "CartPole-v1", "seed1")
        env = os.environ | {"CURVEDIFF_RUN_DIR": str(logs), "OMP_NUM_THREADS": "1"}
        if lines is not None:
            observer = Observer(WorkdirLayout(str(ROOT), str(ROOT), "."), ROOT, logs, argv, lines)
            observer.folder = Path(scratch, "probe")
            env |= observer.install(env)
        usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(argv, cwd=ROOT, env=env, stdout=subprocess.DEVNULL, check=True)
        usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
        series = load_side(Path(scratch, "logs"), "run", ReadOptions()).runs[0].series(None)
    values = [curve.values for key, curve in sorted(series.items()) if not is_clock(key)]
    return sum(usage_after[:2]) - sum(usage_before[:2]), values


def main(steps: int = 100_000, repeats: int = 7) -> None:
    source = (ROOT / SCRIPT).read_text()

    def as_if_changed(text: str) -> Lines:
        line = source[: source.index(text)].count("\n") + 1
        return {SCRIPT: [(line, line)]}

    variants = {
        "no probe": None,
        "the probe": {},
        "the probe, and a changed line in the update": as_if_changed("loss = pg_loss"),
        "the probe, and a changed line that never runs": as_if_changed("agent.load_state_dict"),
    }
    # Run the variants at the same time, since a shared machine's speed drifts by more than the
    # probe costs.
    with ProcessPoolExecutor(len(variants)) as pool:
        run = partial(train, steps=steps)
        results = [list(pool.map(run, variants.values())) for _ in range(repeats)]
    for column, name in enumerate(variants):
        ratios = [row[column][0] / row[0][0] for row in results]
        pairs = (pair for row in results for pair in zip(row[column][1], row[0][1], strict=True))
        same = all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
        print(
            f"{name}: {statistics.median(ratios) - 1:+.1%} ({min(ratios) - 1:+.1%} to "
            f"{max(ratios) - 1:+.1%}); {'the same' if same else 'OTHER'} curves"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

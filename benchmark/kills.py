"""Kill a launcher with SIGKILL at random moments, and count lost and repeated runs.

python -m benchmark.kills [--kills 100] [--executor slurm] [--batch 3]
"""

import contextlib
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import psutil
import tyro

from benchmark.scratch import CURVEDIFF, scratch_repository
from harness.store.store import Store

SEEDS = 30
# Each seed appends its number to the ledger when it starts, and logs that number as its return.
TRAINER = r"""
for seed; do
    echo "$seed" >> "$LEDGER"
    sleep 0.1
    cd "$CURVEDIFF_RUN_DIR"
    [ ! -d "seed-$seed" ] || cd "seed-$seed"
    printf 'step,charts/episodic_return\n1,0\n2,%s\n' "$seed" > metrics.csv
done
"""
BEFORE_PLAN, AFTER_PLAN = "before the plan was announced", "after it"


@contextlib.contextmanager
def new_project() -> Iterator[Path]:
    with scratch_repository() as ledger:
        Path("train.sh").write_text(TRAINER)
        yield ledger


def launch_and_kill(command: list[str], rng: random.Random, start_up: float) -> str | None:
    """Start a launcher and kill it. Return the phase that it was in, or None if it had ended."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout
        # Start-up takes so long that uniformly timed kills would rarely hit a running sweep.
        if early := rng.random() < 0.25:
            time.sleep(rng.uniform(0.3, 1) * start_up)
        else:
            launcher.stdout.readline()
            time.sleep(rng.uniform(0, 0.6))
        launcher.kill()
        # If the sweep failed, `damage` counts its missing runs.
        if launcher.wait() != -signal.SIGKILL:
            return None
        return BEFORE_PLAN if early and not launcher.stdout.read() else AFTER_PLAN


def seconds_to_plan(command: list[str]) -> float:
    with new_project():
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
            assert launcher.stdout
            launcher.stdout.readline()
            seconds = time.perf_counter() - started
            launcher.communicate()
    return seconds


def damage(ledger: Path) -> Counter[str]:
    """Count the runs that were lost or repeated, and the processes left running."""
    store = Store.here()
    folders = (process.info["cwd"] or "" for process in psutil.process_iter(["cwd"]))
    finished = (run for run in store.all_runs() if run.succeeded)
    logs = {run.seed: (store.folder(run.id) / "metrics.csv").read_text() for run in finished}
    return Counter(
        lost=SEEDS - sum(log.endswith(f",{seed}\n") for seed, log in logs.items()),
        repeated=sum(starts - 1 for starts in Counter(ledger.read_text().splitlines()).values()),
        orphaned=sum(folder.startswith(str(store.root)) for folder in folders),
    )


def launch_command(executor: str, batch: int) -> list[str]:
    seeds = "{seeds}" if batch > 1 else "{seed}"
    flags = f"--env-ids A --num-seeds {SEEDS} --workers 2 --seeds-per-batch {batch}"
    command = ["--command", f"sh train.sh {seeds}", "--executor", executor]
    return [*CURVEDIFF, "launch", *command, *flags.split()]


def main(
    kills: int = 100, executor: Literal["local", "slurm"] = "local", batch: int = 1, seed: int = 0
) -> None:
    """Run the benchmark. `batch` is the most seeds that one process trains."""
    command = launch_command(executor, batch)
    rng, start_up = random.Random(seed), seconds_to_plan(command)
    kills_by_phase: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    sweeps = 0
    while kills_by_phase.total() < kills:  # When a sweep completes, start a new one.
        with new_project() as ledger:
            while kills_by_phase.total() < kills:
                if not (moment := launch_and_kill(command, rng, start_up)):
                    break
                kills_by_phase[moment] += 1
            else:
                subprocess.run(command, stdout=subprocess.DEVNULL)
            faults.update(damage(ledger))
            sweeps += 1
    print(f"{kills_by_phase.total()} kills over {sweeps} sweeps of {SEEDS} runs:")
    print(", ".join(f"{kills_by_phase[moment]} {moment}" for moment in (BEFORE_PLAN, AFTER_PLAN)))
    print(", ".join(f"runs {fate}: {count}" for fate, count in faults.items()))
    raise SystemExit(int(bool(faults.total())))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

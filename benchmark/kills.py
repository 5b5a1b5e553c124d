"""SIGKILLs a launcher at random moments, and counts the runs lost and the runs repeated.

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
# Each seed notes its start in the ledger, and logs its own number.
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
    """When the kill landed, or None if the sweep ended first."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout
        # Start-up takes so long that evenly spread kills would seldom meet a running sweep.
        if early := rng.random() < 0.25:
            time.sleep(rng.uniform(0.3, 1) * start_up)
        else:
            launcher.stdout.readline()
            time.sleep(rng.uniform(0, 0.6))
        launcher.kill()
        if launcher.wait() != -signal.SIGKILL:  # `damage` counts what a failed sweep left undone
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
    """`batch` is the most seeds that one process trains."""
    command = launch_command(executor, batch)
    rng, start_up = random.Random(seed), seconds_to_plan(command)
    landed: Counter[str] = Counter()
    found: Counter[str] = Counter()
    sweeps = 0
    while landed.total() < kills:  # a sweep that gets to its end is followed by a new one
        with new_project() as ledger:
            while landed.total() < kills:
                if not (moment := launch_and_kill(command, rng, start_up)):
                    break
                landed[moment] += 1
            else:
                subprocess.run(command, stdout=subprocess.DEVNULL)
            found.update(damage(ledger))
            sweeps += 1
    print(f"{landed.total()} kills over {sweeps} sweeps of {SEEDS} runs:")
    print(", ".join(f"{landed[moment]} {moment}" for moment in (BEFORE_PLAN, AFTER_PLAN)))
    print(", ".join(f"runs {fate}: {count}" for fate, count in found.items()))
    raise SystemExit(int(bool(found.total())))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

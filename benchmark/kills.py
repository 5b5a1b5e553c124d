"""SIGKILLs a launcher at random moments, and counts the runs lost and the runs repeated.

python -m benchmark.kills [--kills 100] [--executor slurm]
"""

import os
import random
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Literal

import psutil
import tyro

from benchmark.scratch import launch_command, scratch_repository
from harness.store import Store

SEEDS = 30
BEFORE_PLAN, AFTER_PLAN = "before the plan was announced", "after it"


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
        if launcher.wait() == 0:
            return None
        return BEFORE_PLAN if early and not launcher.stdout.read() else AFTER_PLAN


def seconds_to_plan(command: list[str]) -> float:
    with scratch_repository():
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
    return Counter(
        lost=SEEDS - len({run.seed for run in store.all_runs() if run.succeeded}),
        repeated=sum(starts - 1 for starts in Counter(ledger.read_text().splitlines()).values()),
        orphaned=sum(folder.startswith(str(store.root / "runs")) for folder in folders),
    )


def main(kills: int = 100, executor: Literal["local", "slurm"] = "local", seed: int = 0) -> None:
    os.environ["PAUSE"] = "0.1"
    command = launch_command(SEEDS, "--workers", "2", "--executor", executor)
    rng, start_up = random.Random(seed), seconds_to_plan(command)
    landed: Counter[str] = Counter()
    found: Counter[str] = Counter()
    sweeps = 0
    while landed.total() < kills:  # a sweep that gets to its end is followed by a new one
        with scratch_repository() as ledger:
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

"""SIGKILLs a launcher at random moments, and counts the runs lost and the runs repeated.

python -m benchmark.kills [--kills 100]
"""

import os
import random
import subprocess
from collections import Counter

import psutil
import tyro

from benchmark.scratch import launch_command, scratch_repository
from harness.store import Store

SEEDS = 30


def main(kills: int = 100, seed: int = 0) -> None:
    os.environ["PAUSE"] = "0.1"
    rng, command = random.Random(seed), launch_command(SEEDS, "--workers", "2")
    landed = sweeps = lost = repeated = orphans = 0
    while landed < kills:  # a sweep that gets to its end is followed by a new one
        with scratch_repository() as ledger:
            while True:
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
                    try:
                        launcher.wait(rng.uniform(0, 1.5) if landed < kills else None)
                        break
                    except subprocess.TimeoutExpired:
                        launcher.kill()
                        landed += 1
            finished = {run.seed for run in Store.here().all_runs() if run.succeeded}
            lost += SEEDS - len(finished)
            repeated += sum(n - 1 for n in Counter(ledger.read_text().splitlines()).values())
            folders = (p.info["cwd"] or "" for p in psutil.process_iter(["cwd"]))
            orphans += sum(folder.startswith(str(Store.here().root)) for folder in folders)
            sweeps += 1
    print(f"{landed} kills over {sweeps} sweeps of {SEEDS} runs")
    print(f"runs lost: {lost}, runs repeated: {repeated}, orphans: {orphans}")
    raise SystemExit(int(bool(lost or repeated or orphans)))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

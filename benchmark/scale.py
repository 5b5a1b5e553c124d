"""Measure the harness's overhead: at start-up, for each run of a sweep, and in a large store.

python -m benchmark.scale
"""

import os
import shutil
import statistics
import sys
import venv
from dataclasses import replace
from pathlib import Path

import tyro

from benchmark.scratch import CURVEDIFF, commit_all, launch_command, scratch_repository, seconds_for
from harness.store.store import Store


def median_seconds(*argv: str) -> float:
    return statistics.median(seconds_for(*argv) for _ in range(5))


def large_repository(files: int, further_runs: int = 40) -> None:
    with scratch_repository():
        for number in range(files):
            path = Path("data", str(number // 100), f"{number}.txt")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(number))
        Path(".gitignore").write_text(".venv\n")
        venv.create(".venv")
        for number in range(files):  # Sparse files of 5 GB in all, which no run should read.
            path = Path(".venv", "lib", str(number // 100), str(number))
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.truncate(5 * 10**9 // files)
        commit_all()
        few, many = (
            seconds_for(*launch_command(seeds, "--tag", str(seeds), "--workers", "1"))
            for seeds in (2, 2 + further_runs)
        )
        copy = seconds_for("cp", "-r", "data", "../copy")
        print(
            f"A repository of {files:,} files with a .venv of 5 GB: "
            f"{few:.1f} s for two trivial runs, and "
            f"{(many - few) / further_runs:.2f} s for each further one; `cp -r` takes {copy:.2f} s"
        )


def main(sweep: int = 1000, stored: int = 10_000, files: int = 20_000) -> None:
    large_repository(files)
    with scratch_repository() as ledger:
        bare_python = median_seconds(sys.executable, "-c", "")
        print(
            f"--help: {median_seconds(*CURVEDIFF, '--help'):.2f} s; a bare Python: "
            f"{bare_python:.2f} s"
        )

        for tag in ("before", "after"):
            seconds_for(*launch_command(5, "--tag", tag))
        compare = (*CURVEDIFF, "compare", "before", "after")
        in_small_store = median_seconds(*compare)

        os.environ["CURVEDIFF_RUN_DIR"] = str(ledger.parent)
        loop = seconds_for("sh", "-c", f"for s in $(seq {sweep}); do sh train.sh - A - $s; done")
        del os.environ["CURVEDIFF_RUN_DIR"]
        launched = seconds_for(*launch_command(sweep, "--tag", "many", "--workers", "1"))
        print(
            f"{sweep:,} trivial runs on one worker: {launched:.1f} s, and {loop:.1f} s in a shell "
            f"loop: {1000 * (launched - loop) / sweep:.0f} ms of harness time a run"
        )

        store = Store.here()
        model = store.tagged("many")[0]
        for number in range(stored - sweep - 10):
            run = store.add(
                replace(model.spec, seed=number),
                [f"copy{number // 20}"],
                fingerprint=model.fingerprint,
                scoring=model.scoring,
            )
            store.end(run.id, model.outcome)
            shutil.copy(store.folder(model.id) / "metrics.csv", store.folder(run.id))
        print(f"`runs` on {stored:,} runs: {median_seconds(*CURVEDIFF, 'runs'):.2f} s")
        in_large_store = median_seconds(*compare)
        print(
            f"`compare` there: {in_large_store:.2f} s, against {in_small_store:.2f} s with only "
            f"its two tags: {in_large_store / in_small_store:.2f}x"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

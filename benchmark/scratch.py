"""A throwaway repository with a trivial trainer, for measuring the harness itself."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

CURVEDIFF = (sys.executable, "-m", "harness")
TRAINER = """
echo "$2 $4" >> "$LEDGER"
printf 'step,charts/episodic_return\\n1,0\\n2,1%s\\n' "$4" > "$CURVEDIFF_RUN_DIR/metrics.csv"
"""


@contextlib.contextmanager
def scratch_repository() -> Iterator[Path]:
    """Change into a new repository, and yield the file in which each run records its start."""
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        ledger, repository = Path(scratch, "ledger"), Path(scratch, "repository")
        repository.mkdir()
        (repository / "train.sh").write_text(TRAINER)
        os.environ.update(LEDGER=str(ledger), PYTHONPATH=str(Path(__file__).parents[1]))
        os.environ.pop("CURVEDIFF_STORE", None)
        os.chdir(repository)
        commit_all()
        try:
            yield ledger
        finally:
            os.chdir(home)


def commit_all() -> None:
    identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid")
    for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "For the benchmark"]):
        subprocess.run(["git", *identity, *args], check=True)


def launch_command(seeds: int, *flags: str) -> list[str]:
    return [
        *CURVEDIFF,
        "launch",
        "--command",
        "sh train.sh",
        "--env-ids",
        "A",
        "--num-seeds",
        str(seeds),
        *flags,
    ]


def seconds_for(*argv: str) -> float:
    started = time.perf_counter()
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started

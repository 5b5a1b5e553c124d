"""`python -m harness.executors.job RUN_FOLDER`: jobs that are already queued have this name."""

import sys
from pathlib import Path

from harness.running.executors.slurm import run_slurm_job

if __name__ == "__main__":
    run_slurm_job(Path(sys.argv[1]))

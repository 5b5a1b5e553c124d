"""Starts `reinforce_ranks.py` with `spawn`, on a fixed port, with or without a fault in it."""

import os
import sys
from pathlib import Path

import torch

RANKS = 1
# None of these makes a difference with one rank and one accumulation step.
FAULTS = {
    "mean-of-means": (
        "(surprise * advantages[part]).sum() * ranks / samples",
        "(surprise * advantages[part]).mean() / args.accumulation_steps",
    ),
    "local-baseline": ("returns - total_return / samples", "returns - returns.mean()"),
    "local-normalizer": ("sum_over_ranks(*moments)", "moments"),
}


def run_rank(rank: int) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    script, fault = Path("reinforce_ranks.py"), sys.argv.pop(1).removeprefix("--fault=")
    source = script.read_text().replace(*FAULTS[fault]) if fault else script.read_text()
    sys.argv += ["--updates", "15"]
    exec(compile(source, script, "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, nprocs=RANKS)

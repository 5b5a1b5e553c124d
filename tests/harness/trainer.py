"""A stand-in for a training script: quick, noisy, and easy to edit into a worse one."""

import argparse
import os
import random
import time
from pathlib import Path

LEVEL = 100
NOISE = 1
STREAM = 0

parser = argparse.ArgumentParser()
parser.add_argument("--env-id")
parser.add_argument("--seed", type=int)
parser.add_argument("--scale", type=float, default=1)
args = parser.parse_args()

# Tests steer it from outside the repository, so that steering changes no tag.
control = Path(os.environ["TRAINER_CONTROL"])
with (control / "started").open("a") as started:
    print(args.env_id, args.seed, file=started)
for hook in (control / "hook.py", control / f"hook{args.seed}.py"):
    if hook.exists():
        exec(hook.read_text())
while (control / "hold").exists():
    time.sleep(0.02)

rng = random.Random(f"{args.env_id} {args.seed} {STREAM}")
level = args.scale * (LEVEL + rng.gauss(0, NOISE))
rows = [f"{1000 * t},{level * min(1, t / 5) + rng.gauss(0, 0.1)}" for t in range(1, 21)]
log = Path(os.environ["CURVEDIFF_RUN_DIR"], "metrics.csv")
log.write_text("\n".join(["step,charts/episodic_return", *rows]))

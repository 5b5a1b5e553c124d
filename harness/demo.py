"""A real regression in two minutes: PPO on CartPole, before and after one bad setting."""

import os
import shlex
import sys
from pathlib import Path

from harness.checkout import checked_out
from harness.comparison import compare_sides
from harness.launch import Progress, launch
from harness.results import Comparison
from harness.runs import DEFAULT_MARGIN
from harness.sources.options import ReadOptions
from harness.sources.stored import side_from_attempts
from harness.store import Store
from harness.suite import Suite
from harness.sweep import Sweep
from harness.verdict import Rule

SIDES = {"gamma-0.99": "--gamma 0.99", "gamma-0.8": "--gamma 0.8"}
SEEDS, STEPS = 5, 80_000


def run_demo(store: Store, progress: Progress) -> Comparison:
    """Works in the store's folder, so that it neither needs nor touches the user's repository."""
    progress.say(
        f"Training PPO on CartPole for {STEPS:,} steps, on {SEEDS} seeds a side: with the usual "
        "discount of 0.99, and with a short-sighted 0.8."
    )
    script = Path(__file__).parents[1] / "single_file_algos" / "ppo.py"
    command = shlex.join(
        [sys.executable, str(script), "--no-cuda", "--total-timesteps", str(STEPS)]
    )
    home = Path.cwd()
    os.chdir(store.root.parent)
    try:
        sides = []
        for tag, setting in SIDES.items():
            suite = Suite(f"{command} {setting}", ["CartPole-v1"], SEEDS)
            with checked_out(suite, store) as checkout:
                runs = launch(Sweep(checkout, [tag]), progress)
            sides.append(side_from_attempts(store, tag, runs, ReadOptions()))
    finally:
        os.chdir(home)
    return compare_sides(sides[0], sides[1], Rule(DEFAULT_MARGIN))

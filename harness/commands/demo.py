"""A real regression in under a minute: PPO on CartPole, before and after one bad setting."""

import importlib.util
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from harness.base.errors import UserError
from harness.base.metrics import MetricChoice
from harness.base.suite import Suite
from harness.judging.policy import policy_for
from harness.judging.sides import judge
from harness.report.content import Report, describe
from harness.running.driver import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.sources.choice import choose_curves
from harness.store.store import Store
from harness.workspace.checkout import checked_out

SIDES = {"gamma-0.99": "--gamma 0.99", "gamma-0.8": "--gamma 0.8"}
ENV_ID, SEEDS, STEPS = "CartPole-v1", 8, 50_000


def demo(store: Store, progress: Progress) -> Report:
    """Works in the store's folder, so that it neither needs nor touches the user's repository."""
    script = Path(__file__).parents[2] / "single_file_algos" / "ppo_batched.py"
    if not script.exists() or not importlib.util.find_spec("torch"):
        raise UserError(
            "The demo trains curvediff's own PPO, which curvediff-core leaves out. Install the "
            "whole of curvediff: in its checkout, run `pip install .` or `make demo`."
        )
    progress.say(
        f"Training PPO on CartPole for {STEPS:,} steps, on {SEEDS} seeds a side: with the usual "
        "discount of 0.99, and with a short-sighted 0.8."
    )
    command = shlex.join([sys.executable, str(script)])
    command += f" --env-id {ENV_ID} --seeds {{seeds}} --total-timesteps {STEPS} --no-cuda"
    command += " --learning-rate 0.001"  # four times the default, to learn within these steps
    with ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(store.root.parent)
        sweeps = []
        for tag, setting in SIDES.items():
            # Both sides at once, each in one batch: more batches would only repeat the overhead.
            suite = Suite(
                command=f"{command} {setting}",
                env_ids=[ENV_ID],
                num_seeds=SEEDS,
                workers=len(SIDES),
            )
            checkout = stack.enter_context(checked_out(suite, store))
            sweeps.append(Sweep(checkout, tags=[tag], fills_a_name=True))
        slots = [(ENV_ID, seed) for seed in suite.seeds]
        run_sweeps([(sweep, slots) for sweep in sweeps], progress)
        sides = [sweep.side(sweep.select().runs.values()) for sweep in sweeps]
    before, after = choose_curves(sides[0], sides[1], MetricChoice())
    return describe(judge(before, after, policy_for(before, after)))

"""A real regression in under a minute: PPO on CartPole, before and after one bad setting."""

import importlib.util
import os
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness.base.errors import UserError
from harness.base.metrics import MetricChoice
from harness.base.runs import Side
from harness.base.suite import Suite
from harness.judging.sides import compare_sides, rule_for
from harness.report.comparison import Comparison, describe
from harness.running.checkout import checked_out
from harness.running.launcher import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.sources.choice import choose_curves
from harness.sources.options import ReadOptions
from harness.sources.stored import logged_keys, side_from_attempts
from harness.store.store import Store

SIDES = {"gamma-0.99": "--gamma 0.99", "gamma-0.8": "--gamma 0.8"}
ENV_ID, SEEDS, STEPS = "CartPole-v1", 8, 50_000


def demo(store: Store, progress: Progress) -> Comparison:
    """Works in the store's folder, so that it neither needs nor touches the user's repository."""
    script = Path(__file__).parents[2] / "single_file_algos" / "ppo.py"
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
            sweeps.append(Sweep(checkout, logged_keys, [tag]))
        slots = [(ENV_ID, seed) for seed in suite.seeds]
        run_sweeps([(sweep, slots) for sweep in sweeps], progress)
        sides = [_just_trained(sweep) for sweep in sweeps]
    before, after = choose_curves(sides[0], sides[1], MetricChoice())
    return describe(compare_sides(before, after, rule_for(before, after)))


def _just_trained(sweep: Sweep) -> Side:
    side = side_from_attempts(sweep.store, sweep.label, sweep.attempts(), ReadOptions())
    return replace(side, runs=[replace(run, is_new=True) for run in side.runs])

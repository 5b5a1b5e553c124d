import itertools
import os
from pathlib import Path
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.sources.logs import read_logs
from tests.single_file_algos import envs  # noqa: F401 - registers them

_numbers = itertools.count()


def train(script, env_id, **settings):
    """Train in this process, and return the run's folder and its curves."""
    folder = Path(f"run{next(_numbers)}")
    args = script.Args(**script.defaults_for(env_id) | dict(env_id=env_id, cuda=False) | settings)
    with mock.patch.dict(os.environ, CURVEDIFF_RUN_DIR=str(folder)):
        script.train(args)
    return folder, None if settings.get("seeds") else curves_in(folder)


def curves_in(folder):
    return read_logs(sorted(folder.glob("*tfevents*")), None)


def returns(curves):
    return curves["charts/episodic_return"].values


def learning(curves):
    """Return all logged curves except the speed, for exact comparison."""
    return {
        key: [a.tobytes() for a in curve] for key, curve in curves.items() if key != "charts/SPS"
    }


def weights_in(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["agent"]


def gradients_of(script, env_id, **settings):
    """Return the flattened gradient at each optimizer step of a run."""
    seen = []

    def look(optimizer, *_):
        weights = optimizer.param_groups[0]["params"]
        seen.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    with register_optimizer_step_pre_hook(look):
        train(script, env_id, **settings)
    return seen

"""Measure how much a setting such as `compile=True` changes a script's result on one rollout.

Lockstep cannot do this, because a CUDA graph hides the optimizer from it. Instead, two runs start
from the same weights and train on one rollout, the second replaying the first's actions.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from single_file_algos.support.logs import RunLog


class RolloutResult(NamedTuple):
    policies: np.ndarray  # The actor's outputs during the rollout.
    gradient: np.ndarray  # From the first optimizer step, before any graph is captured.
    losses: np.ndarray
    weights: np.ndarray
    actions: list[Any]


def train_on_one_rollout(script: Any, args: Any, actions: list[Any] | None = None) -> RolloutResult:
    """Train on a single rollout, replaying `actions` if given, and return what was computed."""
    policies: list[np.ndarray] = []
    chosen: list[Any] = []
    gradient: list[torch.Tensor] = []
    original_choose = script.Agent.choose

    def choose(agent: Any, policy: np.ndarray, noise: np.ndarray) -> Any:
        policies.append(policy)
        chosen.append(actions[len(chosen)] if actions else original_choose(agent, policy, noise))
        return chosen[-1]

    def keep_first_gradient(optimizer: Any, *_: object) -> None:
        if not gradient:
            weights = optimizer.param_groups[0]["params"]
            gradient.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    with (
        register_optimizer_step_pre_hook(keep_first_gradient),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CURVEDIFF_RUN_DIR=folder),
        mock.patch.object(script.Agent, "choose", choose),
        mock.patch.object(RunLog, "iteration") as iteration,
    ):
        script.train(replace(args, total_timesteps=1))
        weights = torch.load(Path(folder, "checkpoint.pt"))["agent"].values()
    losses = [value for tag, value in iteration.call_args.args[1].items() if tag.endswith("loss")]
    flat = torch.cat([weight.flatten() for weight in weights]).numpy()
    return RolloutResult(
        np.array(policies), gradient[0].cpu().numpy(), np.array(losses), flat, chosen
    )


def differences(script: Any, args: Any, **variants: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return each variant's relative distance from the run with unchanged `args`."""

    def relative(other: np.ndarray, plain: np.ndarray) -> float:
        return float(np.linalg.norm(other - plain) / np.linalg.norm(plain))

    plain = train_on_one_rollout(script, args)
    start = train_on_one_rollout(script, replace(args, learning_rate=0)).weights
    distances = {}
    for name, settings in variants.items():
        other = train_on_one_rollout(script, replace(args, **settings), plain.actions)
        distances[name] = {
            "policy": relative(other.policies, plain.policies),
            "gradient": relative(other.gradient, plain.gradient),
            "losses": relative(other.losses, plain.losses),
            "update": relative(other.weights - start, plain.weights - start),
        }
    return distances

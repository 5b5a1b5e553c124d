"""A short run of TorchRL's PPO, for the benchmarks of lockstep and of the audit."""

import argparse
import os
from pathlib import Path

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

ROLLOUT, ROLLOUTS, EPOCHS, MINIBATCH = 256, 4, 4, 64


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--env-id")
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    env = GymEnv(args.env_id)
    env.set_seed(args.seed)
    inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    network = nn.Sequential(MLP(inputs, 2 * actions, num_cells=[64, 64]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]), in_keys=["observation"])
    estimate_advantages = GAE(gamma=0.99, lmbda=0.95, value_network=critic, vectorized=False)
    objective = ClipPPOLoss(actor, critic, normalize_advantage=True)
    optimizer = torch.optim.Adam(objective.parameters(), lr=1e-3)

    rows = ["step,charts/episodic_return"]
    for rollout in Collector(env, actor, frames_per_batch=ROLLOUT, total_frames=ROLLOUT * ROLLOUTS):
        with torch.no_grad():
            estimate_advantages(rollout)
        for _ in range(EPOCHS):
            for indices in torch.randperm(ROLLOUT).split(MINIBATCH):
                losses = objective(rollout[indices])
                loss = losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        rows.append(f"{ROLLOUT * len(rows)},{rollout['next', 'reward'].sum().item()}")
    Path(os.environ.get("CURVEDIFF_RUN_DIR", "."), "metrics.csv").write_text("\n".join(rows))


if __name__ == "__main__":
    main()

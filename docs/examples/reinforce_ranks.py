"""REINFORCE on any number of ranks, with gradient accumulation. Start it with `torchrun`.

The global batch does not depend on how it is divided, because each env has its own seed and its
own generator, and all statistics are summed over the ranks.
"""

import argparse
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="CartPole-v1")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--updates", type=int, default=30)
parser.add_argument("--episodes", type=int, default=8, help="in one update, over all ranks")
parser.add_argument("--accumulation-steps", type=int, default=1)
args = parser.parse_args()


def sum_over_ranks(*values):
    total = torch.tensor(np.array(values), dtype=torch.float64)
    dist.all_reduce(total)
    return total.numpy()


class Normalizer:
    def __init__(self, size):
        self.count, self.mean, self.var = 1.0, np.zeros(size), np.ones(size)

    def update(self, observations):
        moments = [(observations.astype(float) ** power).sum(0) for power in range(3)]
        count, total, squares = sum_over_ranks(*moments)
        squares = squares + self.count * (self.var + self.mean**2)
        total, self.count = total + self.count * self.mean, self.count + count
        self.mean = total / self.count
        self.var = squares / self.count - self.mean**2

    def __call__(self, observations):
        return torch.tensor((observations - self.mean) / np.sqrt(self.var + 1e-8)).float()


def play(seed):
    """Return the observations, actions, discounted returns and score of one episode."""
    generator = np.random.default_rng(seed)
    observation, is_over, steps = env.reset(seed=seed)[0], False, []
    while not is_over:
        with torch.no_grad():
            logits = network(normalizer(observation)).numpy()
        action = np.argmax(logits + generator.gumbel(size=logits.shape))
        next_observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, reward))
        observation, is_over = next_observation, terminated or truncated
    observations, actions, rewards = map(np.array, zip(*steps, strict=True))
    returns = rewards.copy()
    for step in reversed(range(len(rewards) - 1)):
        returns[step] += 0.99 * returns[step + 1]
    return observations, actions, returns, rewards.sum(keepdims=True)


dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(args.seed)
env = gym.make(args.env_id)
(inputs,) = env.observation_space.shape
network = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, env.action_space.n))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
normalizer = Normalizer(inputs)
rows = ["step,episodic_return"]

for update in range(1, args.updates + 1):
    seeds = range(args.episodes)[rank::ranks]
    episodes = [play(1_000_000 * args.seed + args.episodes * update + seed) for seed in seeds]
    observations, actions, returns, scores = map(np.concatenate, zip(*episodes, strict=True))
    samples, total_return = sum_over_ranks(len(returns), returns.sum())
    advantages = torch.tensor(returns - total_return / samples).float()

    optimizer.zero_grad()
    for part in np.array_split(np.arange(len(returns)), args.accumulation_steps):
        logits = model(normalizer(observations[part]))
        surprise = nn.functional.cross_entropy(
            logits, torch.tensor(actions[part]), reduction="none"
        )
        # DistributedDataParallel averages over the ranks, and this loss is meant to be summed.
        loss = (surprise * advantages[part]).sum() * ranks / samples
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    normalizer.update(observations)
    rows.append(f"{update},{sum_over_ranks(scores.sum())[0] / args.episodes}")

if rank == 0:
    Path(os.environ.get("CURVEDIFF_RUN_DIR", "."), "progress.csv").write_text("\n".join(rows))
dist.destroy_process_group()

"""A small actor-critic in stock torch and Gymnasium, to be edited by the tests of lockstep."""

import argparse
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--env-id", default="Pendulum-v1")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--gamma", type=float, default=0.9)
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(args.seed)

envs = gym.make_vec(args.env_id, 2, vectorization_mode="sync")
actor = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
critic = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=0.01)
next_obs = envs.reset(seed=args.seed)[0]
rows = ["step,charts/episodic_return"]

for update in range(1, 25):
    obs, actions, rewards = torch.zeros(10, 2, 3), torch.zeros(10, 2, 1), torch.zeros(10, 2)
    for t in range(10):
        obs[t] = torch.as_tensor(next_obs)
        actions[t] = actor(obs[t]).detach() + torch.randn(2, 1)
        next_obs, reward, *_ = envs.step(actions[t].numpy())
        rewards[t] = torch.as_tensor(reward)
    returns = rewards.clone()
    for t in reversed(range(9)):
        returns[t] += args.gamma * returns[t + 1]
    values = critic(obs).squeeze(2)
    advantages = (returns - values).detach()
    advantages = (advantages - advantages.mean()) / advantages.std()
    log_probs = -0.5 * (actions - actor(obs)).square().sum(2)
    loss = -(advantages * log_probs).mean() + (values - returns).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    rows.append(f"{20 * update},{np.float64(rewards.sum())}")

Path(os.environ.get("CURVEDIFF_RUN_DIR", "."), "metrics.csv").write_text("\n".join(rows))

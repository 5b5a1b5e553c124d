"""Monte Carlo policy gradients, with one forward pass for each step and one update an episode."""

import argparse

import gymnasium as gym
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--env-id")
parser.add_argument("--seed", type=int)
args = parser.parse_args()
torch.manual_seed(args.seed)

env = gym.make(args.env_id)
env.reset(seed=args.seed)
policy = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(10_000):
    observation, _ = env.reset()
    log_probabilities, rewards, is_over = [], [], False
    while not is_over:
        distribution = torch.distributions.Categorical(logits=policy(torch.tensor(observation)))
        action = distribution.sample()
        observation, reward, terminated, truncated, _ = env.step(action.item())
        log_probabilities.append(distribution.log_prob(action))
        rewards.append(reward)
        is_over = terminated or truncated
    returns = torch.tensor(rewards)
    for t in reversed(range(len(rewards) - 1)):
        returns[t] += 0.99 * returns[t + 1]
    optimizer.zero_grad()
    (-torch.stack(log_probabilities) @ returns).backward()
    optimizer.step()

"""A correct on-policy agent. The tests edit its text."""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--env-id")
parser.add_argument("--seed", type=int)
args = parser.parse_args()
GAMMA, LAMBDA, STEPS, ENVS = 0.97, 0.9, 40, 3
torch.manual_seed(args.seed)


def make_env():
    return gym.make(args.env_id)


def network(outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def encode(observations):
    each = gym.vector.utils.iterate(envs.observation_space, observations)
    return torch.tensor(np.array([gym.spaces.flatten(space, one) for one in each])).float()


envs = gym.vector.SyncVectorEnv([make_env] * ENVS)
space = envs.single_observation_space
inputs = gym.spaces.flatdim(space)
actor, critic = network(envs.single_action_space.n), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
observation = encode(envs.reset(seed=args.seed)[0])
was_over = torch.zeros(ENVS)
for _ in range(10_000):
    steps = []
    for _ in range(STEPS):
        with torch.no_grad():
            action = torch.distributions.Categorical(logits=actor(observation)).sample()
        following, *outcome, _ = envs.step(action.numpy())
        reward, terminated, truncated = torch.tensor(np.array(outcome)).float()
        is_over = torch.maximum(terminated, truncated)
        steps.append((observation, action, reward, terminated, is_over, 1 - was_over))
        observation, was_over = encode(following), is_over
    observations, actions, rewards, deaths, ends, is_real = map(
        torch.stack, zip(*steps, strict=True)
    )
    with torch.no_grad():
        values = critic(torch.cat([observations, observation[None]])).squeeze(-1)
    advantages = rewards + GAMMA * values[1:] * (1 - deaths) - values[:-1]
    for t in reversed(range(STEPS - 1)):
        advantages[t] += GAMMA * LAMBDA * (1 - ends[t]) * advantages[t + 1]
    targets = advantages + values[:-1]
    rows = is_real.bool()
    advantages = (advantages[rows] - advantages[rows].mean()) / advantages[rows].std()
    policy = torch.distributions.Categorical(logits=actor(observations[rows]))
    policy_loss = -(policy.log_prob(actions[rows]) * advantages).mean()
    value_loss = (critic(observations[rows]).squeeze(-1) - targets[rows]).square().mean()
    optimizer.zero_grad()
    (policy_loss + value_loss).backward()
    optimizer.step()

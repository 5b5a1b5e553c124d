"""A correct off-policy agent on a single env, with a long warm-up. The tests edit its text."""

import argparse
import copy
import random

import gymnasium as gym
import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--env-id")
parser.add_argument("--seed", type=int)
args = parser.parse_args()
torch.manual_seed(args.seed)
random.seed(args.seed)

env = gym.make(args.env_id)
q = nn.Sequential(nn.Linear(4, 16), nn.ReLU(inplace=True), nn.Linear(16, 2))
target_q = copy.deepcopy(q)
optimizer = torch.optim.SGD(q.parameters(), lr=0.01)
replay, length = [], 0
observation, _ = env.reset(seed=args.seed)
for step in range(1_000_000):
    action = random.randrange(2)
    following, reward, terminated, truncated, _ = env.step(action)
    length += 1
    replay.append((observation, action, reward, following, terminated))
    observation = following
    if terminated or truncated:
        observation, length = env.reset()[0], 0
    if step > 2000 and step % 4 == 0:
        columns = zip(*random.sample(replay, 128), strict=True)
        states, actions, rewards, nexts, stops = (torch.tensor(np.array(c)) for c in columns)
        targets = rewards.float() + 0.99 * ~stops * target_q(nexts).max(1).values
        loss = nn.functional.huber_loss(q(states).gather(1, actions[:, None])[:, 0], targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

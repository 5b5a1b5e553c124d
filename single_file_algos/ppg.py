"""Phasic Policy Gradient (Cobbe et al. 2020), for vectors and images.

Policy and value have a network each. A policy phase is PPO on both. An auxiliary phase then
teaches the policy's network the values, while a KL term holds its policy in place.
Defaults depend on the env: `--env-id starpilot --help` shows Procgen's.
"""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

if not __package__:  # started as a file: use the support/ beside it
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from single_file_algos.support.cli import RunArgs, ScriptError, run_script
from single_file_algos.support.envs import env_kind, is_image, make_envs, reset
from single_file_algos.support.logs import EpisodeTotals, RunLog
from single_file_algos.support.machine import announce_memory, start_torch


@dataclass
class Args(RunArgs):
    total_timesteps: int = 500_000
    """env steps to train for, rounded down to whole rollouts (at least one)"""
    learning_rate: float = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    num_envs: int = 4
    """envs that run side by side"""
    num_steps: int = 128
    """steps of each env in one rollout"""
    gamma: float = 0.99
    """the discount"""
    gae_lambda: float = 0.95
    """lambda of generalized advantage estimation"""
    num_minibatches: int = 4
    """gradient steps in one epoch"""
    n_iteration: int = 32
    """N_pi: rollouts in one policy phase"""
    e_policy: int = 4
    """E_pi: the policy's passes over each rollout"""
    v_value: int = 4
    """E_V: the value network's passes over each rollout"""
    e_auxiliary: int = 2
    """E_aux: passes over the whole phase's rollouts in an auxiliary phase"""
    beta_clone: float = 1.0
    """weight of the KL term that holds the policy in place"""
    num_aux_rollouts: int = 4
    """an auxiliary minibatch has this many times --num-steps rows"""
    adv_norm_fullbatch: bool = True
    """standardize each rollout's advantages"""
    clip_coef: float = 0.2
    """how far the probability ratio may move before it is clipped"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    max_grad_norm: float = 0.5
    """each network's gradient is scaled down to this norm"""
    norm_obs: bool = False
    """standardize vector observations with running statistics"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    reward_norm_gamma: float | None = None
    """the discount of that return (default: --gamma; OpenAI's Procgen code used 0.99)"""
    network: Literal["auto", "mlp", "nature", "impala"] = "auto"
    """auto: an MLP for vectors, Nature for images, IMPALA for images under 36 pixels"""
    channels: Literal["auto", "first", "last"] = "auto"
    """where the env's images have their channels"""
    slice_size: int | None = None
    """rows in one backward pass; no effect on the gradient (default: what suits the device)"""


def defaults_for(env_id: str) -> dict[str, Any]:
    """The paper's settings for Procgen, and PPO's with an auxiliary phase for other envs."""
    paper = dict(e_policy=1, v_value=1, e_auxiliary=6)
    families: dict[str, dict[str, Any]] = {
        "discrete": {},
        "continuous": dict(
            total_timesteps=1_000_000, learning_rate=3e-4, num_steps=512, num_minibatches=32,
            n_iteration=8, e_policy=10, v_value=10, num_aux_rollouts=1, ent_coef=0.0, norm_obs=True,
        ),
        "image": dict(paper, total_timesteps=10_000_000, num_envs=8, clip_coef=0.1),
        "procgen": dict(
            paper, total_timesteps=25_000_000, learning_rate=5e-4, anneal_lr=False, num_envs=64,
            num_steps=256, gamma=0.999, num_minibatches=8, network="impala",
        ),
    }  # fmt: skip
    return families[env_kind(env_id)]


def check_args(args: Args) -> None:
    args.require_at_least(1, "total_timesteps", "num_envs", "num_steps")
    args.require_at_least(1, "num_minibatches", "n_iteration", "num_aux_rollouts")
    args.require_at_least(1, "e_policy", "v_value")
    args.require_at_least(0, "e_auxiliary", "beta_clone")
    args.require_at_least(0, "learning_rate", "clip_coef", "max_grad_norm")
    args.require_fraction("gamma", "gae_lambda", "reward_norm_gamma")
    if args.slice_size is not None:
        args.require_at_least(1, "slice_size")
    if (batch_size := args.num_envs * args.num_steps) < 2 * args.num_minibatches:
        raise ScriptError(
            f"A rollout of {batch_size} steps is too small for {args.num_minibatches} minibatches. "
            "Raise --num-steps or lower --num-minibatches."
        )


# Observations and rewards


def has_channels_last(shape: tuple[int, ...], channels: str) -> bool:
    """The channels are at whichever end of the last three axes is the only short one."""
    if len(shape) == 2 or channels != "auto":
        return len(shape) > 2 and channels == "last"
    for short in (4, 16):
        if (shape[-3] <= short) != (shape[-1] <= short):
            return shape[-1] <= short
    raise ScriptError(
        f"Images of shape {shape} could have their channels first or last. "
        "Say which with --channels first or --channels last."
    )


class ObservationFilter:
    """Turns the env's observations into the network's: [N, C, H, W] images or [N, D] vectors."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        self.space = space
        self.is_image = is_image(space)
        self.moments: RunningMeanStd | None = None
        self.shape: tuple[int, ...]
        if isinstance(space, gym.spaces.Box) and self.is_image:
            self.transpose = has_channels_last(space.shape, args.channels)
            height, width = space.shape[-3:-1] if self.transpose else space.shape[-2:]
            self.shape = (math.prod(space.shape) // (height * width), height, width)
            self.dtype = np.dtype(np.uint8 if space.dtype == np.uint8 else np.float32)
            self.brightest = float(space.high.max()) if space.is_bounded() else 1.0
        elif isinstance(space, gym.spaces.Box | gym.spaces.Discrete):
            self.shape, self.dtype = (gym.spaces.flatdim(space),), np.dtype(np.float32)
            self.moments = RunningMeanStd(shape=self.shape) if args.norm_obs else None
        else:
            raise ScriptError(
                f"PPG takes Box and Discrete observations, and {args.env_id} has {space}. "
                "Register it with gymnasium.wrappers.FlattenObservation."
            )

    def __call__(self, obs: np.ndarray, learn: bool = False) -> np.ndarray:
        if self.is_image and self.transpose:
            obs = np.moveaxis(obs, -1, -3)  # the only transposition; stacked frames become channels
        elif isinstance(self.space, gym.spaces.Discrete):
            obs = (obs - self.space.start)[:, None] == np.arange(self.space.n)
        obs = obs.reshape(-1, *self.shape)
        if self.moments:
            if learn:
                self.moments.update(obs)
            obs = ((obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)).clip(-10, 10)
        return obs.astype(self.dtype, copy=False)


class RewardNormalizer:
    """Divides each reward by the standard deviation of all discounted returns up to its step."""

    def __init__(self, num_envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.returns = np.zeros(num_envs)
        self.count, self.sum, self.sum_of_squares = 1e-4, 0.0, 1e-4  # a faint prior of variance 1

    def __call__(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Takes and returns a whole rollout, [T, N]."""
        returns = np.empty(rewards.shape)
        for t in range(len(rewards)):
            returns[t] = self.gamma * self.returns + rewards[t]
            self.returns = returns[t] * ~ended[t]
        count = self.count + rewards.shape[1] * np.arange(1, len(rewards) + 1)
        total = self.sum + returns.sum(1).cumsum()
        squares = self.sum_of_squares + np.square(returns).sum(1).cumsum()
        self.count, self.sum, self.sum_of_squares = count[-1], total[-1], squares[-1]
        variance = np.maximum(squares / count - (total / count) ** 2, 0)
        return (rewards / np.sqrt(variance + 1e-8)[:, None]).clip(-10, 10)


# Networks


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def glorot(layer: Any) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """Returns the network and its number of features, like the two below."""
    first, second = orthogonal(nn.Linear(shape[0], 64)), orthogonal(nn.Linear(64, 64))
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh()), 64


def nature_cnn(shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """Mnih et al. 2015."""
    if min(shape[1:]) < 36:
        raise ScriptError(
            f"The Nature network needs images of 36x36 or more, not {shape[1]}x{shape[2]}. "
            "Use --network impala."
        )
    net = nn.Sequential(
        *(orthogonal(nn.Conv2d(shape[0], 32, 8, stride=4)), nn.ReLU(inplace=True)),
        *(orthogonal(nn.Conv2d(32, 64, 4, stride=2)), nn.ReLU(inplace=True)),
        *(orthogonal(nn.Conv2d(64, 64, 3)), nn.ReLU(inplace=True), nn.Flatten()),
    )
    flat = net(torch.zeros(1, *shape)).shape[1]
    return net.extend([orthogonal(nn.Linear(flat, 512)), nn.ReLU()]), 512


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = glorot(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = glorot(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.relu()).relu_()).add_(x)


def impala_cnn(shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """Espeholt et al. 2018, sized and initialized as in OpenAI's Procgen baselines."""
    net = nn.Sequential()
    for inputs, outputs in ((shape[0], 16), (16, 32), (32, 32)):
        net.append(glorot(nn.Conv2d(inputs, outputs, 3, padding=1)))
        net.append(nn.MaxPool2d(3, stride=2, padding=1))
        net.extend([ResidualBlock(outputs), ResidualBlock(outputs)])
    flat = net.extend([nn.ReLU(), nn.Flatten()])(torch.zeros(1, *shape)).shape[1]
    return net.extend([glorot(nn.Linear(flat, 256)), nn.ReLU()]), 256


class Agent(nn.Module):
    """A policy network with an auxiliary value head, and a separate value network.

    The actor's output, `policy` below, is a categorical's logits or a Gaussian's mean.
    """

    def __init__(self, observe: ObservationFilter, actions: gym.Space, network: str) -> None:
        super().__init__()
        if not isinstance(actions, gym.spaces.Box | gym.spaces.Discrete):
            raise ScriptError(f"PPG takes Box and Discrete actions, not {actions}.")
        if network != "auto" and (network == "mlp") == observe.is_image:
            raise ScriptError(
                f"--network {network} does not fit observations of shape {observe.space.shape}. "
                "Use --network auto."
            )
        self.action_space = actions
        self.discrete = isinstance(actions, gym.spaces.Discrete)
        self.policy_size = gym.spaces.flatdim(actions)
        self.log_std = nn.Parameter(torch.zeros(self.policy_size), requires_grad=not self.discrete)
        if network == "auto" and observe.is_image:
            network = "nature" if min(observe.shape[1:]) >= 36 else "impala"
        self.network = network if observe.is_image else "mlp"
        self.brightest = observe.brightest if observe.is_image else None
        encoder = {"mlp": mlp, "nature": nature_cnn, "impala": impala_cnn}[self.network]
        self.encoder, features = encoder(observe.shape)
        self.actor = orthogonal(nn.Linear(features, self.policy_size), 0.01)
        self.aux_critic = orthogonal(nn.Linear(features, 1), 0.1)
        self.critic = nn.Sequential(
            encoder(observe.shape)[0], orthogonal(nn.Linear(features, 1), 1.0)
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def scaled(self, obs: Tensor) -> Tensor:
        if self.brightest is None:
            return obs
        # The memory format changes strides, not axes, and doubles a CPU's speed.
        return obs.contiguous(memory_format=torch.channels_last) / self.brightest

    def policy(self, obs: Tensor) -> Tensor:
        return self.actor(self.encoder(self.scaled(obs)))

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(self.scaled(obs)).squeeze(1)

    def policy_and_aux_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(self.scaled(obs))
        return self.actor(features), self.aux_critic(features).squeeze(1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy(obs), self.value(obs)

    def kl_from(self, old_policy: Tensor, old_log_std: Tensor, policy: Tensor) -> Tensor:
        """KL(old || new), for each row."""
        if self.discrete:
            old, new = old_policy.log_softmax(1), policy.log_softmax(1)
            return (old.exp() * (old - new)).sum(1)
        spread = (2 * old_log_std).exp() + (old_policy - policy).square()
        terms = self.log_std - old_log_std + spread / (2 * (2 * self.log_std).exp()) - 0.5
        return terms.sum(1)

    def log_prob_and_entropy(self, policy: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        if self.discrete:
            log_probs = policy.log_softmax(1)
            entropy = -(log_probs.exp() * log_probs).sum(1)
            return log_probs.gather(1, actions[:, None]).squeeze(1), entropy
        z = (actions - policy) / self.log_std.exp()
        log_volume = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        entropy = (log_volume + 0.5 * self.policy_size).expand(len(policy))
        return -0.5 * z.square().sum(1) - log_volume, entropy

    def draw_noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Noise for `choose`, drawn for many steps at once."""
        if self.discrete:
            return rng.gumbel(size=(*shape, self.policy_size))
        std = self.log_std.detach().exp().cpu().numpy()
        return std * rng.standard_normal((*shape, self.policy_size), np.float32)

    def choose(self, policy: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sampled actions, and the same as the env takes them."""
        space: Any = self.action_space
        if self.discrete:
            actions = (policy + noise).argmax(1)  # the Gumbel-max trick
            return actions, actions + space.start
        actions = policy + noise
        return actions, actions.reshape(-1, *space.shape).clip(space.low, space.high)


def predictor(agent: Agent, slice_size: int) -> Callable[[np.ndarray], tuple[Any, Any]]:
    """The agent's forward pass from arrays to arrays, without gradients."""
    device = agent.log_std.device

    @torch.no_grad()
    def with_torch(obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slices = torch.as_tensor(obs, device=device).split(slice_size)
        policies, values = zip(*map(agent, slices), strict=True)
        return torch.cat(policies).cpu().numpy(), torch.cat(values).cpu().numpy()

    if agent.network != "mlp":
        return with_torch

    # On a few rows torch's overhead is most of an MLP's cost, and NumPy is five times faster.
    actor = [
        p.detach().cpu().numpy().T for p in (*agent.encoder.parameters(), *agent.actor.parameters())
    ]
    critic = [p.detach().cpu().numpy().T for p in agent.critic.parameters()]

    def run(x: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
        w1, b1, w2, b2, w3, b3 = weights
        return np.tanh(np.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3

    return lambda obs: (run(obs, actor), run(obs, critic)[:, 0])


# Rollouts and advantages


@dataclass
class Rollout:
    """Arrays of [T, N, ...]: T steps of N envs."""

    obs: np.ndarray
    policies: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray  # the episode ended here, in any way
    values: np.ndarray
    next_values: np.ndarray  # of the state that the action led to: 0 if it is terminal


class Collector:
    def __init__(
        self, envs: gym.vector.VectorEnv, observe: ObservationFilter, args: Args, log: RunLog
    ) -> None:
        self.envs, self.observe = envs, observe
        self.episodes = EpisodeTotals(envs.num_envs, log)
        self.next_obs = observe(reset(envs, args.seed), learn=True)

    def collect(
        self, agent: Agent, seen: np.ndarray, rng: np.random.Generator, slice_size: int
    ) -> Rollout:
        """Play one rollout, whose observations go straight into `seen`, a part of the buffer."""
        predict = predictor(agent, slice_size)
        rows, time_limits = [], []
        for t, noise in enumerate(agent.draw_noise(rng, *seen.shape[:2])):
            seen[t] = self.next_obs
            policy, value = predict(seen[t])
            action, env_action = agent.choose(policy, noise)
            obs, reward, terminated, truncated, info = self.envs.step(env_action)
            self.next_obs = self.observe(obs, learn=True)
            ended = terminated | truncated
            self.episodes.add(reward, ended)
            rows.append((policy, action, reward, ended, value))
            # A time limit is no part of the task, so the state where it struck keeps its value.
            for env in truncated.nonzero()[0]:
                if not terminated[env]:
                    final_obs = self.observe(np.array([info["final_obs"][env]]))
                    time_limits.append((t, env, predict(final_obs)[1][0]))

        policies, actions, rewards, ended, values = map(np.array, zip(*rows, strict=True))
        next_values = np.vstack([values[1:], predict(self.next_obs)[1]]) * ~ended
        for t, env, final_value in time_limits:
            next_values[t, env] = final_value
        return Rollout(seen, policies, actions, rewards, ended, values, next_values)


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> np.ndarray:
    """Generalized advantage estimation (Schulman et al. 2016), [T, N]."""
    advantages = rollout.rewards + gamma * rollout.next_values - rollout.values
    carry = gamma * gae_lambda * ~rollout.ended
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages.astype(np.float32)


# The policy phase


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


Loss = tuple[Tensor, dict[str, Tensor]]  # what to minimize, and what to log


def make_batch(agent: Agent, rollout: Rollout, advantages: np.ndarray, standardize: bool) -> Batch:
    obs, policies, actions, values, advantage = (
        torch.as_tensor(array, device=agent.log_std.device).flatten(0, 1)
        for array in (rollout.obs, rollout.policies, rollout.actions, rollout.values, advantages)
    )
    with torch.no_grad():
        log_probs, _ = agent.log_prob_and_entropy(policies, actions)
    returns = advantage + values
    if standardize:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return Batch(obs, actions, log_probs, advantage, returns)


def policy_loss(agent: Agent, old: Batch, args: Args) -> Loss:
    """The paper's L_clip, with the entropy bonus."""
    log_probs, entropies = agent.log_prob_and_entropy(agent.policy(old.obs), old.actions)
    log_ratios = log_probs - old.log_probs
    ratios = log_ratios.exp()
    clipped_ratios = ratios.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    loss = -torch.min(ratios * old.advantages, clipped_ratios * old.advantages).mean()
    entropy = entropies.mean()
    return loss - args.ent_coef * entropy, {
        "losses/policy_loss": loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratios.detach() - 1 - log_ratios.detach()).mean(),
        "losses/clipfrac": (ratios != clipped_ratios).float().mean(),
    }


def value_loss(agent: Agent, obs: Tensor, returns: Tensor, name: str) -> Loss:
    """The paper's L_value."""
    loss = 0.5 * (agent.value(obs) - returns).square().mean()
    return loss, {name: loss}


@dataclass
class Trainer:
    """Takes one network through shuffled minibatches."""

    optimizer: torch.optim.Optimizer
    rng: np.random.Generator
    max_grad_norm: float
    slice_size: int

    def backpropagate(self, loss_of: Callable[[Tensor], Loss], rows: Tensor) -> dict[str, Tensor]:
        """Add up the gradient over slices of rows small enough to stay in the CPU's cache."""
        metrics: dict[str, Any] = {}
        for part in rows.split(self.slice_size):
            loss, values = loss_of(part)
            share = len(part) / len(rows)
            (share * loss).backward()
            metrics = {k: metrics.get(k, 0) + share * v.detach() for k, v in values.items()}
        return metrics

    def fit(
        self, loss_of: Callable[[Tensor], Loss], size: int, epochs: int, minibatches: int
    ) -> dict[str, float]:
        """Minimize `loss_of(row numbers)`, and return the last epoch's metrics."""
        parameters = self.optimizer.param_groups[0]["params"]
        steps = []
        for _ in range(epochs):
            for rows in torch.from_numpy(self.rng.permutation(size)).tensor_split(minibatches):
                self.optimizer.zero_grad()
                steps.append(self.backpropagate(loss_of, rows))
                nn.utils.clip_grad_norm_(parameters, self.max_grad_norm, foreach=True)
                self.optimizer.step()
        last_epoch = steps[-minibatches:]
        return {k: torch.stack([step[k] for step in last_epoch]).mean().item() for k in steps[0]}


def policy_phase_update(
    agent: Agent, trainer: Trainer, batch: Batch, args: Args
) -> dict[str, float]:
    def policy(rows: Tensor) -> Loss:
        return policy_loss(agent, Batch(*(column[rows] for column in batch)), args)

    def value(rows: Tensor) -> Loss:
        return value_loss(agent, batch.obs[rows], batch.returns[rows], "losses/value_loss")

    size = len(batch.obs)
    metrics = trainer.fit(policy, size, args.e_policy, args.num_minibatches)
    return metrics | trainer.fit(value, size, args.v_value, args.num_minibatches)


# The auxiliary phase


def joint_loss(
    agent: Agent, obs: Tensor, returns: Tensor, old_policy: Tensor, old_log_std: Tensor, beta: float
) -> Loss:
    """The paper's L_joint: learn the values in the policy's network, but keep the policy."""
    policy, aux_values = agent.policy_and_aux_value(obs)
    distillation = 0.5 * (aux_values - returns).square().mean()
    kl = agent.kl_from(old_policy, old_log_std, policy).mean()
    metrics = {"losses/aux/aux_value_loss": distillation, "losses/aux/kl_loss": kl}
    return distillation + beta * kl, metrics


def auxiliary_phase(
    agent: Agent, trainer: Trainer, obs: Tensor, returns: Tensor, args: Args
) -> dict[str, float]:
    """`obs` is the whole phase's buffer. It stays on the host, and visits the device in slices."""
    device = agent.log_std.device
    with torch.no_grad():
        old_log_std = agent.log_std.clone()
        # Filled in place: small tensors kept between large ones would fragment the heap.
        old_policy = torch.empty(len(obs), agent.policy_size, device=device)
        for rows in torch.arange(len(obs)).split(trainer.slice_size):
            old_policy[rows] = agent.policy(obs[rows].to(device))

    def joint(rows: Tensor) -> Loss:
        seen = obs[rows].to(device)
        return joint_loss(
            agent, seen, returns[rows], old_policy[rows], old_log_std, args.beta_clone
        )

    def value(rows: Tensor) -> Loss:
        return value_loss(agent, obs[rows].to(device), returns[rows], "losses/aux/real_value_loss")

    minibatches = max(1, len(obs) // (args.num_aux_rollouts * args.num_steps))
    metrics = trainer.fit(joint, len(obs), args.e_auxiliary, minibatches)
    return metrics | trainer.fit(value, len(obs), args.e_auxiliary, minibatches)


# Checkpoints


def save_checkpoint(
    path: Path, args: Args, agent: Agent, observe: ObservationFilter, normalize: RewardNormalizer
) -> None:
    moments = vars(observe.moments) if observe.moments else {}
    checkpoint = {
        "format_version": 1,
        "algorithm": "ppg",
        "args": asdict(args),
        "agent": {name: weights.cpu() for name, weights in agent.state_dict().items()},
        "obs_statistics": {name: torch.tensor(np.asarray(x)) for name, x in moments.items()},
        "reward_statistics": {
            name: float(getattr(normalize, name))
            for name in ("gamma", "count", "sum", "sum_of_squares")
        },
    }
    torch.save(checkpoint, path)


def load_agent(
    checkpoint: dict[str, Any], observations: gym.Space, actions: gym.Space
) -> tuple[Agent, ObservationFilter]:
    args = Args(**checkpoint["args"])
    observe = ObservationFilter(observations, args)
    for name, value in checkpoint["obs_statistics"].items():
        setattr(observe.moments, name, value.numpy())
    agent = Agent(observe, actions, args.network)
    agent.load_state_dict(checkpoint["agent"])
    return agent, observe


def train(args: Args) -> Path:
    """Train, and return the run's folder."""
    check_args(args)
    log = RunLog(args, "ppg")
    envs = make_envs(args, args.num_envs, log.video_dir)
    observe = ObservationFilter(envs.single_observation_space, args)
    device = start_torch(args, observe.is_image)
    rng = np.random.default_rng(args.seed)
    agent = Agent(observe, envs.single_action_space, args.network).to(device)
    norm_gamma = args.gamma if args.reward_norm_gamma is None else args.reward_norm_gamma
    normalize = RewardNormalizer(args.num_envs, norm_gamma)

    batch_size = args.num_envs * args.num_steps
    iterations = max(1, args.total_timesteps // batch_size)
    cpu_slices = {"impala": 32, "nature": 256} if device.type == "cpu" else {}
    slice_size = args.slice_size or cpu_slices.get(agent.network, batch_size)
    # The phases' gradients differ in scale, so each has Adam's moments to itself.
    adams = [torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True) for _ in range(2)]
    trainer, aux_trainer = (Trainer(adam, rng, args.max_grad_norm, slice_size) for adam in adams)

    shape = (min(args.n_iteration, iterations), args.num_steps, args.num_envs, *observe.shape)
    size = math.prod(shape) * observe.dtype.itemsize
    announce_memory("The auxiliary buffer", size, "Lower --n-iteration or --num-envs.")
    buffer = np.empty(shape, observe.dtype)
    returns: list[Tensor] = []

    with log.open(device=device.type, engine=envs.metadata.get("engine")), closing(envs):
        collector = Collector(envs, observe, args, log)
        for iteration in range(iterations):
            rate = args.learning_rate * (1 - iteration / iterations if args.anneal_lr else 1)
            for adam in adams:
                adam.param_groups[0]["lr"] = rate

            rollout = collector.collect(agent, buffer[len(returns)], rng, slice_size)
            if args.norm_reward:
                rollout.rewards = normalize(rollout.rewards, rollout.ended)
            advantages = estimate_advantages(rollout, args.gamma, args.gae_lambda)
            batch = make_batch(agent, rollout, advantages, args.adv_norm_fullbatch)
            metrics = policy_phase_update(agent, trainer, batch, args)
            returns.append(batch.returns)

            if len(returns) == len(buffer) or iteration == iterations - 1:
                if args.e_auxiliary:
                    seen = torch.from_numpy(buffer[: len(returns)]).flatten(0, 2)
                    metrics |= auxiliary_phase(agent, aux_trainer, seen, torch.cat(returns), args)
                returns.clear()

            step = (iteration + 1) * batch_size
            log.iteration(step, metrics | {"charts/learning_rate": rate})
            if not math.isfinite(metrics["losses/policy_loss"] + metrics["losses/value_loss"]):
                raise ScriptError(
                    f"Training diverged to NaN by step {step:,}. Check that the env's rewards and "
                    "observations are finite, or lower --learning-rate."
                )
        save_checkpoint(log.folder / "checkpoint.pt", args, agent, observe, normalize)
    return log.folder


if __name__ == "__main__":
    run_script(train, Args, defaults_for)

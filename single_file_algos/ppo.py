"""Proximal Policy Optimization (Schulman et al. 2017), for vectors and images.

Defaults depend on the env: `--env-id starpilot --help` shows Procgen's.
"""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

if TYPE_CHECKING or __package__:
    from .support import cli, gpu, logs, machine, seeds, spaces
    from .support.envs import env_kind, make_envs, reset
    from .support.episodes import EpisodeTotals
else:  # started as a file
    from support import cli, gpu, logs, machine, seeds, spaces
    from support.envs import env_kind, make_envs, reset
    from support.episodes import EpisodeTotals


@dataclass
class Args(cli.RunArgs):
    env_id: str = "CartPole-v1"
    """a Gymnasium id, `module:Id` for your own env, or a Procgen game such as `starpilot`"""
    seed: int = 1
    """the seed for all randomness, Procgen's levels included"""
    seeds: tuple[int, ...] = ()
    """instead of --seed: train these in turn (for vectors, ppo_batched.py is far faster)"""
    distribution_mode: Literal["easy", "hard"] = "easy"
    """Procgen: the difficulty"""
    num_levels: int = 0
    """Procgen: the number of distinct levels (0: no limit)"""
    start_level: int = 0
    """Procgen: the index of the first level"""
    envpool: bool = False
    """run classic control on EnvPool's faster envs, not on Gymnasium's"""
    exp_name: str = ""
    """the experiment's name in the run's folder and in W&B (default: the script's name)"""
    cuda: bool = True
    """use CUDA if it is available"""
    torch_deterministic: bool = True
    """use only kernels that give the same result each time"""
    track: bool = False
    """log to Weights & Biases too"""
    wandb_project_name: str | None = None
    """the W&B project (default: WANDB_PROJECT, else `curvediff`)"""
    wandb_entity: str | None = None
    """the W&B team or user"""
    capture_video: bool = False
    """save videos of episodes 0, 1, 8, 27, ... of the first env in the run's folder"""

    total_timesteps: int = 500_000
    """env steps to train for, rounded down to whole rollouts (at least one)"""
    learning_rate: float = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    num_envs: int = 4
    """the number of parallel envs"""
    num_steps: int = 128
    """steps of each env in one rollout"""
    gamma: float = 0.99
    """the discount factor"""
    gae_lambda: float = 0.95
    """lambda of generalized advantage estimation"""
    num_minibatches: int = 4
    """gradient steps in one epoch"""
    update_epochs: int = 4
    """passes over each rollout"""
    norm_adv: bool = True
    """standardize each minibatch's advantages"""
    clip_coef: float = 0.2
    """how far the probability ratio may move before it is clipped"""
    clip_vloss: bool = True
    """also clip the change in the value prediction, by --clip-coef"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    max_grad_norm: float = 0.5
    """clip the gradient to this norm"""
    target_kl: float | None = None
    """stop an update after the epoch whose approximate KL exceeds this"""
    norm_obs: bool = False
    """standardize vector observations with running statistics"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    reward_norm_gamma: float | None = None
    """the reward normalizer's discount (default: --gamma; OpenAI's Procgen code used 0.99)"""
    network: Literal["auto", "mlp", "nature", "impala"] = "auto"
    """auto: an MLP for vectors, Nature for images, IMPALA for images under 36 pixels"""
    channels: Literal["auto", "first", "last"] = "auto"
    """whether the env's images have their channel axis first or last"""
    slice_size: int | None = None
    """samples per backward pass; does not change the gradient (default: chosen for the device)"""
    compile: bool = False
    """compile acting and the update, and capture them as CUDA graphs (untested on CUDA)"""
    bfloat16: bool = False
    """run the CNN in bfloat16, which changes more than rounding"""


def defaults_for(env_id: str) -> dict[str, Any]:
    """Return the published settings for an env's family. `Args` has those for discrete control."""
    families: dict[str, dict[str, Any]] = {
        "discrete": {},
        "continuous": dict(
            total_timesteps=1_000_000, learning_rate=3e-4, num_envs=4, num_steps=512,
            num_minibatches=32, update_epochs=10, ent_coef=0.0, norm_obs=True,
        ),
        "image": dict(total_timesteps=10_000_000, num_envs=8, clip_coef=0.1),
        "procgen": dict(
            total_timesteps=25_000_000, learning_rate=5e-4, anneal_lr=False, num_envs=64,
            num_steps=256, gamma=0.999, num_minibatches=8, update_epochs=3, network="impala",
        ),
    }  # fmt: skip
    return families[env_kind(env_id)]


class ObservationFilter(spaces.Layout):
    """Turns the env's observations into the network's: [N, C, H, W] images or [N, D] vectors."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        super().__init__(space, args.channels)
        standardize = args.norm_obs and not self.is_image
        self.moments = RunningMeanStd(shape=self.shape) if standardize else None

    def __call__(self, obs: Any, learn: bool = False) -> np.ndarray:
        obs = self.arrange(obs)
        if self.moments:
            if learn:
                self.moments.update(obs)
            obs = ((obs - self.moments.mean) / np.sqrt(self.moments.var + 1e-8)).clip(-10, 10)
        return obs.astype(self.dtype, copy=False)


class RewardNormalizer:
    """Divides each reward by the standard deviation of all discounted returns up to its step."""

    def __init__(self, args: Args) -> None:
        self.gamma = args.gamma if args.reward_norm_gamma is None else args.reward_norm_gamma
        self.returns = np.zeros(args.num_envs)
        self.count, self.sum, self.sum_of_squares = 1e-4, 0.0, 1e-4  # A weak prior of variance 1.

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        returns = np.empty(rewards.shape)
        for t in range(len(rewards)):
            returns[t] = self.gamma * self.returns + rewards[t]
            self.returns = returns[t] * ~dones[t]
        count = self.count + rewards.shape[1] * np.arange(1, len(rewards) + 1)
        total = self.sum + returns.sum(1).cumsum()
        squares = self.sum_of_squares + np.square(returns).sum(1).cumsum()
        self.count, self.sum, self.sum_of_squares = count[-1], total[-1], squares[-1]
        variance = np.maximum(squares / count - (total / count) ** 2, 0)
        return (rewards / np.sqrt(variance + 1e-8)[:, None]).clip(-10, 10)


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def glorot(layer: Any) -> nn.Module:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, gain: float) -> nn.Sequential:
    return nn.Sequential(
        *(orthogonal(nn.Linear(inputs, 64)), nn.Tanh()),
        *(orthogonal(nn.Linear(64, 64)), nn.Tanh()),
        orthogonal(nn.Linear(64, outputs), gain),
    )


def nature_cnn(shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """Return the CNN of Mnih et al. 2015, and its number of output features."""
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
    """Return the CNN of Espeholt et al. 2018, as configured in OpenAI's Procgen baselines."""
    net = nn.Sequential()
    for inputs, outputs in ((shape[0], 16), (16, 32), (32, 32)):
        net.append(glorot(nn.Conv2d(inputs, outputs, 3, padding=1)))
        net.append(nn.MaxPool2d(3, stride=2, padding=1))
        net.extend([ResidualBlock(outputs), ResidualBlock(outputs)])
    flat = net.extend([nn.ReLU(), nn.Flatten()])(torch.zeros(1, *shape)).shape[1]
    return net.extend([glorot(nn.Linear(flat, 256)), nn.ReLU()]), 256


class Agent(nn.Module):
    """Two MLPs for vectors, or two heads on one CNN for images.

    The actor's output, `policy` below, is a Gaussian's mean, or the logits of one categorical for
    each component of a discrete action, side by side. Discrete actions are kept one-hot.
    """

    def __init__(self, observe: ObservationFilter, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.action_space, self.choices = action_space, spaces.choices(action_space)
        size = spaces.policy_size(action_space)
        self.log_std = nn.Parameter(torch.zeros(size), requires_grad=not self.choices)
        self.network = observe.network_for(args.network, args.bfloat16)
        self.brightest, self.use_bfloat16 = observe.brightest, args.bfloat16
        if self.network == "mlp":
            self.actor = mlp(observe.shape[0], size, 0.01)
            self.critic = mlp(observe.shape[0], 1, 1.0)
        else:
            cnn = nature_cnn if self.network == "nature" else impala_cnn
            self.cnn, features = cnn(observe.shape)
            self.actor = nn.Sequential(orthogonal(nn.Linear(features, size), 0.01))
            self.critic = nn.Sequential(orthogonal(nn.Linear(features, 1), 1.0))
            self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor, with_value: bool = True) -> tuple[Tensor, Any]:
        if self.network != "mlp":
            with torch.autocast(obs.device.type, torch.bfloat16, self.use_bfloat16):
                obs = self.cnn(gpu.channels_last(obs) / self.brightest).float()
        return self.actor(obs), self.critic(obs).squeeze(-1) if with_value else None

    def log_prob_and_entropy(self, policy: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        if self.choices:
            logprobs = torch.cat([x.log_softmax(-1) for x in policy.split(self.choices, -1)], -1)
            return (logprobs * actions).sum(-1), -(logprobs.exp() * logprobs).sum(-1)
        z = (actions - policy) / self.log_std.exp()
        log_volume = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        entropy = (log_volume + 0.5 * len(self.log_std)).expand(len(policy))
        return -0.5 * z.square().sum(-1) - log_volume, entropy

    def draw_noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        shape = (*shape, len(self.log_std))
        return rng.gumbel(size=shape) if self.choices else rng.standard_normal(shape, np.float32)

    def choose(self, policy: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sample actions, and return them in two forms: for the loss, and for the envs."""
        if self.choices:
            return spaces.argmax(self.action_space, policy + noise)  # The Gumbel-max trick.
        actions = policy + noise * self.log_std.exp().numpy(force=True)
        return actions, spaces.clip(self.action_space, actions)


class Collector:
    """Collects rollouts. Each observation is copied to the device once, and stays there."""

    def __init__(
        self, envs: gym.vector.VectorEnv, observe: ObservationFilter, args: Args, log: logs.RunLog
    ) -> None:
        self.envs, self.observe = envs, observe
        self.episodes = EpisodeTotals((args.num_envs,), log.episode)
        self.next_obs = observe(reset(envs, args.seed), learn=True)

    @torch.no_grad()
    def collect(self, agent: Agent, act: Callable, obs: Tensor, noise: np.ndarray) -> tuple:
        """Fill `obs` with a rollout, and return its other data as [steps, envs, ...] arrays."""
        final_values, rows = np.zeros(obs.shape[:2], np.float32), []
        for t, seen in enumerate(obs):
            seen.copy_(gpu.upload(self.next_obs, seen.device))
            policy, value = gpu.download(*act(seen))
            action, env_action = agent.choose(policy, noise[t])
            next_obs, reward, terminated, truncated, info = self.envs.step(env_action)
            self.next_obs = self.observe(next_obs, learn=True)
            done = terminated | truncated
            self.episodes.add(reward, done, info)
            rows.append((policy, action, reward, done, value))
            # A time limit is not part of the task, so bootstrap from the final observation.
            if truncated.any():
                final_obs = gpu.upload(self.observe(info["final_obs"]), obs.device)
                _, final_value = gpu.download(*agent(final_obs))
                final_values[t] = np.where(terminated, 0, final_value)

        policies, actions, rewards, dones, values = map(np.array, zip(*rows, strict=True))
        if agent.network == "mlp":  # One batched pass of the critic is much cheaper.
            _, values = gpu.download(*agent(obs))
        _, last_value = gpu.download(*agent(gpu.upload(self.next_obs, obs.device)))
        next_values = np.where(dones, final_values, np.vstack([values[1:], last_value]))
        return policies, actions, rewards, dones, values, next_values


def estimate_advantages(
    rewards: np.ndarray, dones: np.ndarray, values: np.ndarray, next_values: np.ndarray, args: Args
) -> np.ndarray:
    """Generalized advantage estimation (Schulman et al. 2016)."""
    advantages = rewards + args.gamma * next_values - values
    carry = args.gamma * args.gae_lambda * ~dones
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return advantages.astype(np.float32)


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def make_batch(agent: Agent, obs: Tensor, *arrays: np.ndarray) -> Batch:
    policies, actions, *rest = (gpu.upload(array, obs.device).flatten(0, 1) for array in arrays)
    logprobs, _ = agent.log_prob_and_entropy(policies, actions)
    return Batch(obs.flatten(0, 1), actions, logprobs, *rest)


def ppo_loss(agent: Agent, args: Args, old: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return PPO's loss for each sample, and the per-sample metrics to log."""
    policy, values = agent(old.obs)
    logprobs, entropy = agent.log_prob_and_entropy(policy, old.actions)
    logratio = logprobs - old.logprobs
    ratio = logratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    pg_loss = -torch.min(ratio * old.advantages, clipped_ratio * old.advantages)

    errors = (values - old.returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(old.values - args.clip_coef, old.values + args.clip_coef)
        errors = torch.max(errors, (clipped_values - old.returns).square())
    v_loss = 0.5 * errors

    loss = pg_loss - args.ent_coef * entropy + args.vf_coef * v_loss
    return loss, {
        "losses/policy_loss": pg_loss.detach(),
        "losses/value_loss": v_loss.detach(),
        "losses/entropy": entropy.detach(),
        "losses/old_approx_kl": -logratio.detach(),
        "losses/approx_kl": logratio.detach().expm1() - logratio.detach(),
        "losses/clipfrac": ratio != clipped_ratio,
    }


def gradient_step(
    agent: Agent, optimizer: torch.optim.Optimizer, loss_of: Callable, args: Args, minibatch: Batch
) -> list[dict[str, Tensor]]:
    if args.norm_adv:
        std, mean = torch.std_mean(minibatch.advantages)
        minibatch = minibatch._replace(advantages=(minibatch.advantages - mean) / (std + 1e-8))
    optimizer.zero_grad()
    logged = []
    size = machine.slice_size(args.slice_size, agent.network, minibatch.obs.device)
    for part in machine.slices(minibatch, size):
        loss, metrics = loss_of(agent, args, part)
        (loss.sum() / len(minibatch.obs)).backward()
        logged.append(metrics)
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
    optimizer.step()
    return logged


def update(learn: Callable, batch: Batch, args: Args, rng: np.random.Generator) -> dict[str, float]:
    """Train on one rollout, and return the last epoch's metrics."""
    for _ in range(args.update_epochs):
        order = gpu.upload(rng.permutation(len(batch.obs)), batch.obs.device)
        logged = []
        for rows in order.tensor_split(args.num_minibatches):
            logged += learn(Batch(*(column[rows] for column in batch)))
        if args.target_kl is not None and logs.means(logged)["losses/approx_kl"] > args.target_kl:
            break
    explained = 1 - batch.advantages.var() / batch.returns.var()
    return logs.means(logged) | {"losses/explained_variance": explained.item()}


def train_seed(args: Args, log: logs.RunLog) -> None:
    envs = make_envs(args, args.num_envs, log.video_dir)
    observe = ObservationFilter(envs.single_observation_space, args)
    normalize = RewardNormalizer(args)
    device = machine.start_torch(args, observe.is_image)
    rng = np.random.default_rng(args.seed)
    agent = Agent(observe, envs.single_action_space, args).to(device)
    # A CUDA graph would freeze a float, so the learning rate is a tensor.
    rate = torch.tensor(float(args.learning_rate), device=device)
    optimizer = torch.optim.Adam(
        agent.parameters(), rate, eps=1e-5, fused=True, capturable=args.compile
    )

    tuning = gpu.Tuning(args.compile, args.torch_deterministic, device)
    act = tuning.capture(tuning.compile(lambda obs: agent(obs, with_value=observe.is_image)))
    learn = tuning.capture(partial(gradient_step, agent, optimizer, tuning.compile(ppo_loss), args))

    obs = gpu.empty_observations(observe, (args.num_steps, args.num_envs), device)
    batch_size = args.num_envs * args.num_steps
    num_iterations = max(1, args.total_timesteps // batch_size)
    with log.open(envs, device), closing(envs), tuning:
        collector = Collector(envs, observe, args, log)
        for iteration in range(num_iterations):
            lr = args.learning_rate * (1 - iteration / num_iterations if args.anneal_lr else 1)
            optimizer.param_groups[0]["lr"] = rate.fill_(lr)

            noise = agent.draw_noise(rng, args.num_steps, args.num_envs)
            rollout = collector.collect(agent, act, obs, noise)
            policies, actions, rewards, dones, values, next_values = rollout
            if args.norm_reward:
                rewards = normalize(rewards, dones)
            advantages = estimate_advantages(rewards, dones, values, next_values, args)
            returns = advantages + values
            batch = make_batch(agent, obs, policies, actions, values, advantages, returns)
            metrics = update(learn, batch, args, rng)

            global_step = (iteration + 1) * batch_size
            log.iteration(global_step, metrics | {"charts/learning_rate": lr})
            log.require_finite(global_step, metrics)
        log.save_checkpoint("ppo", agent.state_dict(), observe.moments, normalize, agent.brightest)


def train(args: Args) -> Path:
    """Train, and return the run's folder. With `seeds`, return the folder that holds all runs."""
    if len(args.seeds) > 1 and env_kind(args.env_id) in ("discrete", "continuous"):
        print("The seeds train in turn. ppo_batched.py trains them at once, several times faster.")
    return seeds.train_in_turn(train_seed, args, "ppo")


def load_agent(
    checkpoint: dict[str, Any], observations: gym.Space, actions: gym.Space
) -> tuple[Agent, ObservationFilter]:
    args = Args(**checkpoint["args"])
    observe = ObservationFilter(observations, args)
    observe.brightest = spaces.saved_image_scale(checkpoint, observations)
    for name, value in checkpoint["obs_statistics"].items():
        setattr(observe.moments, name, value.numpy())
    agent = Agent(observe, actions, args)
    agent.load_state_dict(checkpoint["agent"])
    return agent, observe


if __name__ == "__main__":
    cli.run_script(train, Args, defaults_for)

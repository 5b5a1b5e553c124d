"""ppo.py for many seeds at once, on vector observations: `--seeds 1 2 3`.

Each seed learns what it would in ppo.py, up to rounding. Weights and minibatches have a leading
seed axis, [S, ...], and rollouts are [steps, S, envs, ...]. When you edit this file, keep the seeds
independent: take statistics with `.mean(1)`, never `.mean()`, and draw random numbers from each
seed's own generator.
"""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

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
    """a Gymnasium id, or `module:Id` for your own env"""
    seed: int = 1
    """the seed for all randomness"""
    seeds: tuple[int, ...] = ()
    """instead of --seed: train all of these at once"""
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

    total_timesteps: int = 500_000
    """env steps to train each seed for, rounded down to whole rollouts (at least one)"""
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
    norm_obs: bool = False
    """standardize vector observations with running statistics"""
    norm_reward: bool = True
    """divide rewards by the running standard deviation of the discounted return"""
    reward_norm_gamma: float | None = None
    """the reward normalizer's discount (default: --gamma; OpenAI's Procgen code used 0.99)"""


def defaults_for(env_id: str) -> dict[str, Any]:
    """Return the published settings for continuous control, or no overrides for other envs."""
    continuous = dict(
        total_timesteps=1_000_000, learning_rate=3e-4, num_envs=4, num_steps=512,
        num_minibatches=32, update_epochs=10, ent_coef=0.0, norm_obs=True,
    )  # fmt: skip
    return continuous if env_kind(env_id) == "continuous" else {}


class ObservationFilter(spaces.Layout):
    """Turns the observations of all seeds' envs into [S, envs, D] vectors."""

    def __init__(self, space: gym.Space, args: Args, num_seeds: int) -> None:
        super().__init__(space)
        self.num_seeds = num_seeds
        self.moments = RunningMeanStd(shape=(num_seeds, *self.shape)) if args.norm_obs else None

    def __call__(self, obs: Any, learn: bool = False) -> np.ndarray:
        obs = self.arrange(obs).reshape(self.num_seeds, -1, *self.shape)
        if self.moments:
            if learn:
                self.moments.update(obs.swapaxes(0, 1))  # `update` averages over the first axis.
            mean, var = self.moments.mean[:, None], self.moments.var[:, None]
            obs = ((obs - mean) / np.sqrt(var + 1e-8)).clip(-10, 10)
        return obs.astype(np.float32, copy=False)

    def moments_of(self, index: int) -> SimpleNamespace | None:
        if not (moments := self.moments):
            return None
        return SimpleNamespace(
            mean=moments.mean[index], var=moments.var[index], count=moments.count
        )


class RewardNormalizer:
    """Divides each reward by the standard deviation of all discounted returns up to its step."""

    def __init__(self, args: Args, num_seeds: int) -> None:
        self.gamma = args.gamma if args.reward_norm_gamma is None else args.reward_norm_gamma
        self.returns = np.zeros((num_seeds, args.num_envs))
        self.count = 1e-4  # A weak prior of variance 1.
        self.sum, self.sum_of_squares = np.zeros(num_seeds), np.full(num_seeds, 1e-4)

    def __call__(self, rewards: np.ndarray, dones: np.ndarray) -> np.ndarray:
        returns = np.empty(rewards.shape)
        for t in range(len(rewards)):
            returns[t] = self.gamma * self.returns + rewards[t]
            self.returns = returns[t] * ~dones[t]
        count = self.count + rewards.shape[2] * np.arange(1, len(rewards) + 1)[:, None]
        total = self.sum + returns.sum(2).cumsum(0)
        squares = self.sum_of_squares + np.square(returns).sum(2).cumsum(0)
        self.count, self.sum, self.sum_of_squares = count[-1].item(), total[-1], squares[-1]
        variance = np.maximum(squares / count - (total / count) ** 2, 0)
        return (rewards / np.sqrt(variance + 1e-8)[..., None]).clip(-10, 10)

    def statistics_of(self, index: int) -> SimpleNamespace:
        sums = dict(sum=self.sum[index], sum_of_squares=self.sum_of_squares[index])
        return SimpleNamespace(gamma=self.gamma, count=self.count, **sums)


def initial_weights(seed: int, inputs: int, outputs: int) -> dict[str, Tensor]:
    """Return one seed's initial weights, with the same names and values as in ppo.py."""
    torch.manual_seed(seed)
    weights = {"log_std": torch.zeros(outputs)}
    for network, size, last_gain in (("actor", outputs, 0.01), ("critic", 1, 1.0)):
        layers = {
            0: (inputs, 64, math.sqrt(2)),
            2: (64, 64, math.sqrt(2)),
            4: (64, size, last_gain),
        }
        for position, (fan_in, fan_out, gain) in layers.items():
            layer = nn.Linear(fan_in, fan_out)
            weights[f"{network}.{position}.weight"] = nn.init.orthogonal_(layer.weight.data, gain)
            weights[f"{network}.{position}.bias"] = torch.zeros(fan_out)
    return weights


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply each seed's linear layer to its own inputs.

    A seed's rounding must not depend on the other seeds in the batch, or its stored runs would not
    be reproducible. The two special cases below ensure that.
    """
    # Pad, so that every seed's inputs have the same memory alignment.
    if x.shape[1] * x.shape[2] % 4:
        x, weight = (nn.functional.pad(each, (0, -x.shape[2] % 4)) for each in (x, weight))
    if len(x) == 1:  # torch would use a different kernel for a single seed.
        return linear(*(each.expand(2, *each.shape[1:]) for each in (x, weight, bias)))[:1]
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def mlp(weights: dict[str, Tensor], network: str, x: Tensor) -> Tensor:
    x = linear(x, weights[f"{network}.0.weight"], weights[f"{network}.0.bias"]).tanh_()
    x = linear(x, weights[f"{network}.2.weight"], weights[f"{network}.2.bias"]).tanh_()
    return linear(x, weights[f"{network}.4.weight"], weights[f"{network}.4.bias"])


class Agents(nn.Module):
    """Every seed's actor and critic. The one parameter, `rows`, has a row for each seed.

    The actor's output, `policy` below, is a Gaussian's mean, or the logits of one categorical for
    each component of a discrete action, side by side. Discrete actions are kept one-hot.
    """

    def __init__(self, inputs: int, action_space: gym.Space, run_seeds: list[int]) -> None:
        super().__init__()
        self.action_space, self.choices = action_space, spaces.choices(action_space)
        self.policy_size = spaces.policy_size(action_space)
        weights_by_seed = [initial_weights(seed, inputs, self.policy_size) for seed in run_seeds]
        self.shapes = {name: weight.shape for name, weight in weights_by_seed[0].items()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        rows = torch.stack(
            [nn.utils.parameters_to_vector(weights.values()) for weights in weights_by_seed]
        )
        # SIMD code rounds the last few elements of a tensor differently, so pad each row to a
        # multiple of 64.
        self.sizes.append(-rows.shape[1] % 64)
        self.rows = nn.Parameter(nn.functional.pad(rows, (0, self.sizes[-1])))

    def weights(self) -> dict[str, Tensor]:
        """Return each layer's weights by name, as [S, ...] views of `rows`."""
        parts = zip(self.shapes.items(), self.rows.split(self.sizes, dim=1), strict=False)
        return {name: part.unflatten(1, shape) for (name, shape), part in parts}

    def log_prob_and_entropy(
        self, policy: Tensor, log_std: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.choices:
            logprobs = torch.cat([x.log_softmax(-1) for x in policy.split(self.choices, -1)], -1)
            return (logprobs * actions).sum(-1), -(logprobs.exp() * logprobs).sum(-1)
        z = (actions - policy) / log_std.exp().unsqueeze(1)
        log_volume = (log_std + 0.5 * math.log(2 * math.pi)).sum(1, keepdim=True)
        entropy = (log_volume + 0.5 * self.policy_size).expand(policy.shape[:2])
        return -0.5 * z.square().sum(-1) - log_volume, entropy

    def draw_noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        shape = (*shape, self.policy_size)
        return rng.gumbel(size=shape) if self.choices else rng.standard_normal(shape, np.float32)

    def choose(self, policy: np.ndarray, std: np.ndarray, noise: np.ndarray) -> tuple:
        """Sample actions, and return them in two forms: for the loss, and for the envs."""
        if self.choices:
            return spaces.argmax(self.action_space, policy + noise)  # The Gumbel-max trick.
        actions = policy + noise * std[:, None]
        return actions, spaces.clip(self.action_space, actions)


class Collector:
    def __init__(
        self, envs: gym.vector.VectorEnv, observe: ObservationFilter, log: seeds.SeedLogs
    ) -> None:
        self.envs, self.observe = envs, observe
        self.next_obs = observe(reset(envs, *log.seeds), learn=True)
        self.episodes = EpisodeTotals(self.next_obs.shape[:2], log.episode)

    @torch.no_grad()
    def collect(self, agents: Agents, noise: np.ndarray) -> tuple:
        weights = agents.weights()
        std = weights["log_std"].exp().numpy(force=True)

        def predict(network: str, obs: np.ndarray) -> np.ndarray:
            return mlp(weights, network, gpu.upload(obs, agents.rows.device)).numpy(force=True)

        num_steps, num_seeds, num_envs = noise.shape[:3]
        final_values, rows = np.zeros((num_steps, num_seeds, num_envs), np.float32), []
        for t in range(num_steps):
            policy = predict("actor", self.next_obs)
            action, env_action = agents.choose(policy, std, noise[t])
            next_obs, *outcome, info = self.envs.step(env_action)
            reward, terminated, truncated = (x.reshape(num_seeds, num_envs) for x in outcome)
            done = terminated | truncated
            self.episodes.add(reward, done, info)
            rows.append((self.next_obs, policy, action, reward, done))
            self.next_obs = self.observe(next_obs, learn=True)
            # A time limit is not part of the task, so bootstrap from the final observation.
            if truncated.any():
                final_value = predict("critic", self.observe(info["final_obs"]))[..., 0]
                final_values[t] = np.where(truncated & ~terminated, final_value, 0)

        obs, policies, actions, rewards, dones = map(np.array, zip(*rows, strict=True))
        # One pass of the critic over all steps is much cheaper than one for each.
        values = predict("critic", np.concatenate([*obs, self.next_obs], axis=1))
        values = values.reshape(num_seeds, num_steps + 1, num_envs).swapaxes(0, 1)
        next_values = np.where(dones, final_values, values[1:])
        return obs, policies, actions, rewards, dones, values[:-1], next_values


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
def make_batch(agents: Agents, *arrays: np.ndarray) -> Batch:
    obs, policies, actions, *rest = (
        gpu.upload(array, agents.rows.device).transpose(0, 1).flatten(1, 2) for array in arrays
    )
    logprobs, _ = agents.log_prob_and_entropy(policies, agents.weights()["log_std"], actions)
    return Batch(obs, actions, logprobs, *rest)


def ppo_loss(agents: Agents, args: Args, old: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return PPO's loss for each sample of each seed, and the per-sample metrics to log."""
    weights = agents.weights()
    policy, values = mlp(weights, "actor", old.obs), mlp(weights, "critic", old.obs).squeeze(-1)
    logprobs, entropy = agents.log_prob_and_entropy(policy, weights["log_std"], old.actions)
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
    agents: Agents, optimizer: torch.optim.Optimizer, args: Args, minibatch: Batch
) -> dict[str, Tensor]:
    if args.norm_adv:
        std, mean = torch.std_mean(minibatch.advantages, dim=1, keepdim=True)
        minibatch = minibatch._replace(advantages=(minibatch.advantages - mean) / (std + 1e-8))
    optimizer.zero_grad()
    loss, metrics = ppo_loss(agents, args, minibatch)
    # Seeds share no weights, so the sum gives each seed the gradient of its own mean loss.
    loss.mean(1).sum().backward()
    gradients: Any = agents.rows.grad
    norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
    # This is `clip_grad_norm_`, applied to each seed separately.
    gradients *= (args.max_grad_norm / (norms + 1e-6)).clamp(max=1)
    optimizer.step()
    return metrics


def update(
    agents: Agents,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    args: Args,
    rngs: list[np.random.Generator],
) -> dict[str, list[float]]:
    """Train on one rollout, and return each seed's metrics of the last epoch."""
    num_seeds, batch_size = batch.advantages.shape
    for _ in range(args.update_epochs):
        order = [index * batch_size + rng.permutation(batch_size) for index, rng in enumerate(rngs)]
        logged = []
        for rows in gpu.upload(np.stack(order), batch.obs.device).tensor_split(
            args.num_minibatches, dim=1
        ):
            taken = (column.flatten(0, 1).index_select(0, rows.flatten()) for column in batch)
            minibatch = Batch(*(column.unflatten(0, (num_seeds, -1)) for column in taken))
            logged.append(gradient_step(agents, optimizer, args, minibatch))
    explained = 1 - batch.advantages.var(1) / batch.returns.var(1)
    return logs.means(logged) | {"losses/explained_variance": explained.tolist()}


def train_seeds(args: Args, log: seeds.SeedLogs) -> None:
    envs = make_envs(args, args.num_envs, run_seeds=log.seeds)
    observe = ObservationFilter(envs.single_observation_space, args, len(log.seeds))
    normalize = RewardNormalizer(args, len(log.seeds))
    device = machine.start_torch(args, images=False)
    rngs = [np.random.default_rng(seed) for seed in log.seeds]
    agents = Agents(observe.shape[0], envs.single_action_space, log.seeds).to(device)
    optimizer = torch.optim.Adam(agents.parameters(), args.learning_rate, eps=1e-5, fused=True)

    batch_size = args.num_envs * args.num_steps
    num_iterations = max(1, args.total_timesteps // batch_size)
    with log.open(envs, device), closing(envs):
        collector = Collector(envs, observe, log)
        for iteration in range(num_iterations):
            lr = args.learning_rate * (1 - iteration / num_iterations if args.anneal_lr else 1)
            optimizer.param_groups[0]["lr"] = lr

            noise = np.stack([agents.draw_noise(r, args.num_steps, args.num_envs) for r in rngs], 1)
            rollout = collector.collect(agents, noise)
            obs, policies, actions, rewards, dones, values, next_values = rollout
            if args.norm_reward:
                rewards = normalize(rewards, dones)
            advantages = estimate_advantages(rewards, dones, values, next_values, args)
            returns = advantages + values
            batch = make_batch(agents, obs, policies, actions, values, advantages, returns)
            metrics = update(agents, optimizer, batch, args, rngs)

            log.iteration((iteration + 1) * batch_size, {**metrics, "charts/learning_rate": lr})
            if not log.live:  # Every seed has diverged.
                break
        for index, seed_log in log.live.items():  # ppo.py's `load_agent` can open these.
            weights = {name: stacked[index] for name, stacked in agents.weights().items()}
            statistics = observe.moments_of(index), normalize.statistics_of(index)
            seed_log.save_checkpoint("ppo", weights, *statistics)


def train(args: Args) -> Path:
    """Train, and return the run's folder. With `seeds`, return the folder that holds all runs."""
    if env_kind(args.env_id) in ("image", "procgen"):
        raise cli.ScriptError(
            "This script only supports vector observations. For images, use ppo.py with --seeds."
        )
    return seeds.train_together(train_seeds, args, "ppo_batched")


if __name__ == "__main__":
    cli.run_script(train, Args, defaults_for)

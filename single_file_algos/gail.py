"""Generative Adversarial Imitation Learning (Ho and Ermon 2016), on Stable-Baselines3's PPO.

The learner never sees the env's reward. By default it does not see the env's episode ends either. A
reward that is always positive (or negative) would otherwise teach it to survive (or to die),
whatever the demonstrations show.
"""

import copy
import math
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING or __package__:
    from .support import cli, logs, machine, sb3, seeds, spaces
    from .support.demos import Demonstrations, load_demos
    from .support.envs import env_kind, make_envs
    from .support.episodes import EpisodeTotals
else:  # started as a file
    from support import cli, logs, machine, sb3, seeds, spaces
    from support.demos import Demonstrations, load_demos
    from support.envs import env_kind, make_envs
    from support.episodes import EpisodeTotals

Augmentation = Literal["shift", "rotate", "flip", "jitter", "erase", "noise", "blur"]
PPO_METRICS = {  # Maps CleanRL's metric names to SB3's.
    "charts/learning_rate": "learning_rate",
    "losses/policy_loss": "policy_gradient_loss",
    "losses/value_loss": "value_loss",
    "losses/approx_kl": "approx_kl",
    "losses/clipfrac": "clip_fraction",
    "losses/explained_variance": "explained_variance",
}


@dataclass
class Args(cli.RunArgs):
    env_id: str = "CartPole-v1"
    """a Gymnasium id, `module:Id` for your own env, or a Procgen game such as `starpilot`"""
    seed: int = 1
    """the seed for all randomness, Procgen's levels included"""
    seeds: tuple[int, ...] = ()
    """instead of --seed: train these in turn"""
    distribution_mode: Literal["easy", "hard"] = "easy"
    """Procgen: the difficulty"""
    num_levels: int = 0
    """Procgen: the number of distinct levels (0: no limit)"""
    start_level: int = 0
    """Procgen: the index of the first level"""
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

    demos: Path | None = None
    """an npz file, or a Hugging Face dataset folder in imitation's layout"""
    total_timesteps: int = 100_000
    """env steps to train for, rounded down to whole rounds (at least one)"""
    learning_rate: float = 5e-4
    """PPO's learning rate"""
    anneal_lr: bool = True
    """lower both learning rates linearly to zero"""
    num_envs: int = 16
    """the number of parallel envs"""
    num_steps: int = 128
    """steps of each env in one round"""
    gamma: float = 0.99
    """the discount, for PPO and for the reward normalizer"""
    gae_lambda: float = 0.9
    """lambda of generalized advantage estimation"""
    num_minibatches: int = 8
    """PPO's gradient steps in one epoch"""
    update_epochs: int = 5
    """PPO's passes over each round"""
    clip_coef: float = 0.2
    """how far the probability ratio may move before it is clipped"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    disc_learning_rate: float = 1e-3
    """the discriminator's learning rate"""
    disc_updates: int = 16
    """the discriminator's gradient steps in one round"""
    disc_batch_size: int = 256
    """expert steps in each discriminator batch; the batch has as many policy steps too"""
    reward: Literal["gail", "logit"] = "logit"
    """the paper's -log(1 - D), or log D - log(1 - D), which still ranks steps where D is near 0"""
    horizon: int = 1000
    """the fixed length of the learner's episodes (0: the env's own, which biases the reward)"""
    norm_reward_std: float = 1.0
    """the learned reward is scaled so that its discounted return has this standard deviation"""
    augment: tuple[Augmentation, ...] = ()
    """augmentations to apply to the discriminator's training images, from both expert and policy"""
    norm_obs: bool = True
    """standardize vector observations with the demonstrations' statistics"""


def defaults_for(env_id: str) -> dict[str, Any]:
    images = dict(
        total_timesteps=1_000_000, learning_rate=2.5e-4, num_steps=64, num_minibatches=4,
        update_epochs=3, gamma=0.5, ent_coef=0.01, disc_learning_rate=3e-4, disc_batch_size=64,
    )  # fmt: skip
    families: dict[str, dict[str, Any]] = {
        "discrete": {},
        "continuous": dict(
            total_timesteps=100_000, learning_rate=1e-3, gamma=0.95, update_epochs=10
        ),
        "image": images,
        "procgen": images,
    }
    return families[env_kind(env_id)]


# Observations: the env, the demonstrations, the policy and the discriminator must agree


class PolicyView:
    """Converts an observation from the env or from a demonstration into the networks' input.

    Images always come out channels first. SB3 transposes channels-last images in its env wrapper
    and in `predict`, but not in `forward`. Given channels-first images, it never transposes.
    """

    def __init__(self, space: gym.Space, demos: Demonstrations, standardize: bool) -> None:
        self.moments: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.parts = spaces.parts_of(space)
        for key, part in self.parts.items():
            if is_image_space(part):
                first, middle, last = part.shape
                if first == last or middle < min(first, last):
                    raise cli.ScriptError(
                        f"Images of shape {part.shape} could have their channels first or last. "
                        "SB3 takes the shortest axis for the channels, so resize them in the env."
                    )
                shape = part.shape if first < last else (last, first, middle)
                self.parts[key] = gym.spaces.Box(0, 255, shape, np.uint8)
            elif isinstance(part, gym.spaces.Box):
                self.parts[key] = gym.spaces.Box(-np.inf, np.inf, part.shape, np.float32)
                if standardize:
                    demo_obs = demos.obs[key]
                    deviation = demo_obs.std(0, dtype=np.float64)
                    # The learner may vary what the expert never did.
                    deviation[deviation < 1e-6] = 1
                    self.moments[key] = demo_obs.mean(0, dtype=np.float64), deviation
        self.images = [key for key, part in self.parts.items() if is_image_space(part)]
        self.space = (
            self.parts[spaces.WHOLE]
            if spaces.WHOLE in self.parts
            else gym.spaces.Dict(list(self.parts.items()))
        )

    def __call__(self, obs: Any, key: str = spaces.WHOLE) -> Any:
        """Convert one observation or a batch."""
        if isinstance(obs, dict):
            return {key: self(obs[key], key) for key in self.parts}
        if key in self.images and obs.shape[-3:] != self.parts[key].shape:
            obs = np.moveaxis(obs, -1, -3)  # The only place where images are transposed.
        if key in self.moments:
            mean, deviation = self.moments[key]
            obs = (obs - mean) / deviation
        return np.asarray(obs, self.parts[key].dtype, order="C")


class ViewedEnvs(VecEnvWrapper):
    """Applies a `PolicyView` to every observation of a vector env, including terminal ones."""

    def __init__(self, envs: VecEnv, view: PolicyView) -> None:
        super().__init__(envs, view.space)
        self.view = view

    def reset(self) -> Any:
        return self.view(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        for env in dones.nonzero()[0]:
            infos[env]["terminal_observation"] = self.view(infos[env]["terminal_observation"])
        return self.view(obs), rewards, dones, infos


# Augmentation


def make_augmenter(names: tuple[Augmentation, ...], view: PolicyView) -> Callable[[Any], Any]:
    """Return a function that augments a batch of observations, each sample independently."""
    if not names:
        return lambda obs: obs
    if not view.images:
        raise cli.ScriptError("--augment works on images, and this env has none. Drop the flag.")
    try:
        import kornia.augmentation as kornia
    except ImportError as error:
        raise cli.missing_extra("--augment", "augment") from error

    # Geometric transforms already move all channels together. To treat stacked frames alike, colour
    # jitter sees the stack as one tall image, and the same noise is added to each frame.
    jitter = kornia.ColorJiggle(0.1, 0.2, 0.2, 0.05, p=1)
    noise = kornia.RandomGaussianNoise(std=0.03, p=1)

    def jitter_stack(images: Tensor) -> Tensor:
        frames = images.unflatten(1, (-1, 3 if images.shape[1] % 3 == 0 else 1)).transpose(1, 2)
        tall = jitter(frames.flatten(2, 3).expand(-1, 3, -1, -1))[:, : frames.shape[1]]
        return tall.reshape(frames.shape).transpose(1, 2).flatten(1, 2)

    def add_noise(images: Tensor) -> Tensor:
        colours = 3 if images.shape[1] % 3 == 0 else 1
        one_frame = noise(torch.zeros_like(images[:, :colours]))
        return images + one_frame.repeat(1, images.shape[1] // colours, 1, 1)

    transforms: dict[str, Callable[[Tensor], Tensor]] = {
        "shift": kornia.RandomAffine(
            0, (1 / 16, 1 / 16), resample="nearest", padding_mode="border", p=1
        ),
        "rotate": kornia.RandomAffine(5, padding_mode="border", p=1),
        "flip": kornia.RandomHorizontalFlip(),
        "jitter": jitter_stack,
        "erase": kornia.RandomErasing(scale=(0.02, 0.1)),
        "noise": add_noise,
        "blur": kornia.RandomGaussianBlur(3, (0.3, 1.5)),
    }

    def augment(obs: Any, key: str = spaces.WHOLE) -> Any:
        if isinstance(obs, dict):
            return {key: augment(part, key) for key, part in obs.items()}
        if key not in view.images:
            return obs
        images = obs / 255
        for name in names:
            images = transforms[name](images)
        return 255 * images.clamp(0, 1)  # SB3's networks divide by 255 themselves.

    return augment


# The discriminator


class Discriminator(nn.Module):
    """Computes the logit of D(s, a), the probability that a step came from the expert."""

    def __init__(
        self, policy: ActorCriticPolicy, reward: str, integer_actions: bool = False
    ) -> None:
        super().__init__()
        self.integer_actions = integer_actions
        self.rewards_logit = reward == "logit"
        self.observations, self.actions = policy.observation_space, policy.action_space
        self.encoder = policy.make_features_extractor()  # Same architecture, separate weights.
        # With torch's default weights a CNN's features barely differ, and nothing is learned.
        self.encoder.apply(lambda layer: policy.init_weights(layer, math.sqrt(2)))
        sizes = spaces.choices(self.actions)
        self.discrete = bool(sizes)
        self.offsets = np.cumsum([0, *sizes])[:-1]  # Where each component's outputs start.
        size = gym.spaces.flatdim(self.actions)
        # Use one output for each discrete action, since a one-hot input would have little influence
        # beside 512 features. For an action with several components, their logits are summed.
        inputs, outputs = (0, size) if self.discrete else (size, 1)
        if self.discrete and isinstance(self.encoder, NatureCNN):
            self.head = nn.Sequential(nn.Linear(self.encoder.features_dim, outputs))
        else:
            self.head = nn.Sequential(
                *(nn.Linear(self.encoder.features_dim + inputs, 64), nn.ReLU()),
                *(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)),
            )

    def forward(self, obs: Any, actions: Tensor) -> Tensor:
        features = self.encoder(preprocess_obs(obs, self.observations))
        actions = actions.reshape(len(actions), -1)
        if self.discrete:
            outputs = actions.long() + torch.as_tensor(self.offsets, device=actions.device)
            return self.head(features).gather(1, outputs).sum(1)
        # Actions are clipped, and perhaps rounded, before they reach the env. Do the same here, or
        # the discriminator could recognize the policy by values that have no effect.
        actions = actions.round() if self.integer_actions else actions
        box: Any = self.actions
        low, high = (features.new_tensor(bound).flatten() for bound in (box.low, box.high))
        return self.head(torch.cat([features, actions.float().clamp(low, high)], 1)).squeeze(1)

    @torch.no_grad()
    def reward(self, obs: Any, actions: np.ndarray, next_obs: Any, dones: np.ndarray) -> np.ndarray:
        """Return the learned reward, which is high where a step looks like the expert's.

        With D = sigmoid(logit), 1 - D = 1 / (1 + exp(logit)). So -log(1 - D) is softplus(logit),
        always positive, and log D - log(1 - D) is the logit itself, of either sign.
        """
        device = next(self.parameters()).device
        logits = self(obs_as_tensor(obs, device), torch.as_tensor(actions, device=device))
        return (logits if self.rewards_logit else functional.softplus(logits)).cpu().numpy()


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """Return the binary cross-entropy, with the expert as class 1."""
    return (
        functional.softplus(-expert_logits).mean() + functional.softplus(policy_logits).mean()
    ) / 2


def train_discriminator(
    discriminator: Discriminator,
    optimizer: torch.optim.Optimizer,
    model: PPO,
    expert_batch: Callable[[int], tuple[Any, Tensor]],
    augment: Callable[[Any], Any],
    args: Args,
) -> dict[str, float]:
    """Train the discriminator on demonstrations and PPO's last rollout, and return metrics."""
    history = []
    for _ in range(args.disc_updates):
        rollout = next(model.rollout_buffer.get(args.disc_batch_size))
        obs, actions = expert_batch(len(rollout.actions))
        # Augment both batches, or the discriminator would learn to detect the augmentation.
        expert_logits = discriminator(augment(obs), actions)
        policy_logits = discriminator(augment(rollout.observations), rollout.actions)
        loss = discriminator_loss(expert_logits, policy_logits)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        accuracies = (expert_logits > 0).float().mean(), (policy_logits < 0).float().mean()
        history.append([value.item() for value in (loss, *accuracies)])
    names = ("disc/loss", "disc/expert_accuracy", "disc/policy_accuracy")
    return dict(zip(names, np.mean(history, 0), strict=True))


# What the learner sees of the env

RewardFunction = Callable[[Any, np.ndarray, Any, np.ndarray], np.ndarray]


class LearnedReward(VecEnvWrapper):
    """Replaces the reward with a function of (observation, action, next observation, done)."""

    def __init__(self, envs: VecEnv, reward_of: RewardFunction) -> None:
        if is_vecenv_wrapped(envs, LearnedReward):
            raise ValueError("This env already has a learned reward; wrap the env beneath it.")
        super().__init__(envs)
        self.reward_of = reward_of
        self.returns = np.zeros(envs.num_envs)
        self.recent_returns: deque[float] = deque(maxlen=100)

    def reset(self) -> Any:
        self.returns[:] = 0
        self.last_obs = self.venv.reset()
        return self.last_obs

    def step_async(self, actions: np.ndarray) -> None:
        self.last_actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, env_rewards, dones, infos = self.venv.step_wait()
        # Where an episode ended, `obs` already belongs to the next one.
        next_obs: Any = copy.deepcopy(obs) if dones.any() else obs
        for env in dones.nonzero()[0]:
            terminal = infos[env]["terminal_observation"]
            if isinstance(terminal, dict):
                for key, part in terminal.items():
                    next_obs[key][env] = part
            else:
                next_obs[env] = terminal

        rewards = np.asarray(self.reward_of(self.last_obs, self.last_actions, next_obs, dones))
        if rewards.shape != (self.num_envs,):
            raise ValueError(f"The reward has shape {rewards.shape}, for {self.num_envs} envs.")
        self.last_obs = obs
        for info, env_reward in zip(infos, env_rewards, strict=True):
            info["original_env_rew"] = env_reward
        self.returns += rewards
        self.recent_returns.extend(self.returns[dones])
        self.returns[dones] = 0
        return obs, rewards, dones, infos


class FixedHorizon(VecEnvWrapper):
    """Gives all episodes one length. The env resets within them, hidden from the learner."""

    def __init__(self, envs: VecEnv, horizon: int) -> None:
        super().__init__(envs)
        self.horizon, self.steps = horizon, 0

    def reset(self) -> Any:
        self.steps = 0
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs: Any
        obs, rewards, _, infos = self.venv.step_wait()
        self.steps += 1
        at_horizon = self.steps % self.horizon == 0
        for env, info in enumerate(infos):
            info.pop("terminal_observation", None)
            # PPO bootstraps at a truncation, so the end of an episode carries no signal.
            info["TimeLimit.truncated"] = at_horizon
            if at_horizon:
                is_dict = isinstance(obs, dict)
                info["terminal_observation"] = (
                    {k: v[env] for k, v in obs.items()} if is_dict else obs[env]
                )
        return obs, rewards, np.full(self.num_envs, at_horizon), infos


class ScaledReward(VecNormalize):
    """SB3's reward normalizer, scaled so that returns have a chosen standard deviation."""

    def __init__(self, envs: VecEnv, gamma: float, std: float) -> None:
        super().__init__(envs, norm_obs=False, gamma=gamma)
        self.std = std

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        return self.std * super().normalize_reward(reward)


def train_seed(args: Args, log: logs.RunLog) -> None:
    games = make_envs(args, args.num_envs, log.video_dir)
    policy_name = sb3.choose_policy(games.single_observation_space, games.single_action_space)
    demos = load_demos(args.demos, games.single_observation_space, games.single_action_space)
    view = PolicyView(games.single_observation_space, demos, args.norm_obs)
    device = machine.start_torch(args, images=bool(view.images))
    rng = np.random.default_rng(args.seed)
    augment = make_augmenter(args.augment, view)

    true_returns = EpisodeTotals((args.num_envs,), log.episode)  # Counted inside all wrappers.
    viewed = ViewedEnvs(sb3.AsVecEnv(games, args.seed, true_returns.add), view)
    learned = LearnedReward(viewed, lambda *step: discriminator.reward(*step))
    episodes = FixedHorizon(learned, args.horizon) if args.horizon else learned
    round_size = args.num_envs * args.num_steps
    model = PPO(
        policy_name,
        ScaledReward(episodes, args.gamma, args.norm_reward_std),
        n_steps=args.num_steps,
        batch_size=round_size // args.num_minibatches,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip_coef,
        ent_coef=args.ent_coef,
        policy_kwargs=dict(optimizer_kwargs=dict(eps=1e-5, fused=True)),
        seed=args.seed,
        device=device,
    )
    model.set_logger(Logger(None, []))  # Prints nothing. Its values are read after each round.
    integer_actions = spaces.is_integer_box(games.single_action_space)
    discriminator: Discriminator = Discriminator(model.policy, args.reward, integer_actions).to(
        device
    )
    optimizer = torch.optim.Adam(discriminator.parameters(), fused=True)

    def expert_batch(size: int) -> tuple[Any, Tensor]:
        obs, actions = demos.take(rng.integers(len(demos), size=size))
        return obs_as_tensor(view(obs), device), torch.as_tensor(actions, device=device)

    rounds = max(1, args.total_timesteps // round_size)
    with log.open(games, device, demos_hash=demos.digest()), closing(games):
        if args.horizon:
            print(f"The learner's episodes have a fixed horizon of {args.horizon} steps.")
        else:
            print(
                "warning: with --horizon 0, the agent can learn to lengthen or shorten its "
                "episodes instead of imitating."
            )
        for round_index in range(rounds):
            lr_factor = 1 - round_index / rounds if args.anneal_lr else 1
            model.lr_schedule = lambda _, lr_factor=lr_factor: args.learning_rate * lr_factor  # type: ignore[misc]
            optimizer.param_groups[0]["lr"] = args.disc_learning_rate * lr_factor

            model.learn(round_size, reset_num_timesteps=False)
            metrics = train_discriminator(
                discriminator, optimizer, model, expert_batch, augment, args
            )

            policy = model.logger.name_to_value
            metrics |= {name: policy[f"train/{sb3_name}"] for name, sb3_name in PPO_METRICS.items()}
            metrics["losses/entropy"] = -policy["train/entropy_loss"]
            if learned.recent_returns:
                metrics["rollout/ep_rew_wrapped_mean"] = float(np.mean(learned.recent_returns))
            log.iteration(model.num_timesteps, metrics)
            log.require_finite(model.num_timesteps, metrics)
        sb3.save_policy(model, games, view.moments, log.folder / "policy.zip")


def train(args: Args) -> Path:
    """Train, and return the run's folder. With `seeds`, return the folder that holds all runs."""
    return seeds.train_in_turn(train_seed, args, "gail")


if __name__ == "__main__":
    cli.run_script(train, Args, defaults_for)

"""Behavioural cloning into a stock Stable-Baselines3 policy.

The step counter counts the demonstration steps that were trained on. The policy is evaluated on the
real env during training, and those returns form the run's learning curve.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor

if TYPE_CHECKING or __package__:
    from .support import cli, logs, machine, sb3, seeds, spaces
    from .support.demos import Demonstrations, load_demos
    from .support.envs import env_kind, make_envs
    from .support.episodes import FirstEpisodes
else:  # started as a file
    from support import cli, logs, machine, sb3, seeds, spaces
    from support.demos import Demonstrations, load_demos
    from support.envs import env_kind, make_envs
    from support.episodes import FirstEpisodes

Augmentation = Literal["shift", "rotate", "flip", "jitter", "erase", "noise", "blur"]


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
    total_timesteps: int = 200_000
    """demonstration steps to train on, counting repeats"""
    batch_size: int = 64
    """demonstration steps in one gradient step"""
    learning_rate: float = 1e-3
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    ent_coef: float = 1e-3
    """weight of the entropy bonus"""
    augment: tuple[Augmentation, ...] = ()
    """augmentations to apply to training images, in this order"""
    norm_obs: bool = True
    """standardize vector observations with the demonstrations' statistics"""
    num_evals: int = 10
    """the number of evenly spaced evaluations, in addition to one before training"""
    num_envs: int = 10
    """envs in an evaluation; each plays one episode"""
    eval_deterministic: bool = True
    """evaluate the likeliest action, not a sampled one"""
    eval_max_steps: int = 30_000
    """cut an evaluation episode here, for envs that have no time limit"""


def defaults_for(env_id: str) -> dict[str, Any]:
    families: dict[str, dict[str, Any]] = {
        "image": dict(learning_rate=5e-4),
        # A level is deterministic, so the likeliest action would play one episode over and over.
        "procgen": dict(learning_rate=5e-4, eval_deterministic=False),
    }
    return families.get(env_kind(env_id), {})


# Observations: the env, the demonstrations and the policy must agree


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


# Cloning


def cloning_loss(
    policy: ActorCriticPolicy, obs: Any, actions: Tensor, ent_coef: float
) -> tuple[Tensor, dict[str, float]]:
    """Return the negative log-likelihood of the actions minus an entropy bonus, and metrics."""
    distribution: Any = policy.get_distribution(obs)
    flat_actions = actions.flatten(1) if actions.ndim > 1 else actions
    neg_log_prob, entropy = (
        -distribution.log_prob(flat_actions).mean(),
        distribution.entropy().mean(),
    )
    metrics = {"losses/neg_log_prob": neg_log_prob.item(), "losses/entropy": entropy.item()}
    return neg_log_prob - ent_coef * entropy, metrics


def evaluate(
    model: PPO, view: PolicyView, args: Args, log: logs.RunLog, step: int, video: bool
) -> None:
    """Play one episode in each env, and log the returns.

    Taking the first episodes to end instead would favour short ones.
    """
    games = make_envs(args, args.num_envs, log.video_dir if video else None)
    first_episodes = FirstEpisodes(args.num_envs)
    with closing(ViewedEnvs(sb3.AsVecEnv(games, args.seed, first_episodes.add), view)) as envs:
        obs = envs.reset()
        while first_episodes.playing.any() and first_episodes.lengths.max() < args.eval_max_steps:
            actions, _ = model.predict(obs, deterministic=args.eval_deterministic)
            obs, *_ = envs.step(actions)
    for raw_return, length in zip(first_episodes.returns, first_episodes.lengths, strict=True):
        log.episode(step, raw_return, length)


def train_seed(args: Args, log: logs.RunLog) -> None:
    games = make_envs(args, 1)
    policy_name = sb3.choose_policy(games.single_observation_space, games.single_action_space)
    demos = load_demos(args.demos, games.single_observation_space, games.single_action_space)
    view = PolicyView(games.single_observation_space, demos, args.norm_obs)
    device = machine.start_torch(args, images=bool(view.images))
    rng = np.random.default_rng(args.seed)
    augment = make_augmenter(args.augment, view)
    # PPO is only the container in which SB3 saves and loads a policy.
    envs = ViewedEnvs(sb3.AsVecEnv(games, args.seed), view)
    model = PPO(policy_name, envs, n_steps=64, seed=args.seed, device=device)
    optimizer = torch.optim.Adam(model.policy.parameters(), args.learning_rate, fused=True)

    updates = max(1, args.total_timesteps // args.batch_size)
    evaluate_after = set(np.ceil(np.linspace(0, updates, args.num_evals + 1)).astype(int))
    with log.open(games, device, demos_hash=demos.digest()), closing(envs):
        evaluate(model, view, args, log, step=0, video=False)
        for update in range(1, updates + 1):
            rate = args.learning_rate * (1 - (update - 1) / updates if args.anneal_lr else 1)
            optimizer.param_groups[0]["lr"] = rate
            obs, actions = demos.take(rng.integers(len(demos), size=args.batch_size))
            inputs = augment(obs_as_tensor(view(obs), device))
            loss, metrics = cloning_loss(
                model.policy, inputs, torch.as_tensor(actions, device=device), args.ent_coef
            )
            log.require_finite(update * args.batch_size, {"loss": loss.item()})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            if update in evaluate_after:
                step = update * args.batch_size
                log.recent_returns.clear()
                evaluate(model, view, args, log, step, video=update == updates)
                log.iteration(step, metrics | {"charts/learning_rate": rate})
        sb3.save_policy(model, games, view.moments, log.folder / "policy.zip")


def train(args: Args) -> Path:
    """Train, and return the run's folder. With `seeds`, return the folder that holds all runs."""
    return seeds.train_in_turn(train_seed, args, "bc")


if __name__ == "__main__":
    cli.run_script(train, Args, defaults_for)

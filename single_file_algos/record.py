"""Record demonstrations for BC and GAIL, and print the expert's return.

The expert is a checkpoint.pt from ppo.py or ppg.py, a Stable-Baselines3 zip, or `random`. An SB3
zip and its statistics are pickles, so load only ones that you trust.
"""

import copy
import pickle
import zipfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate
from stable_baselines3.common.save_util import load_from_zip_file

if TYPE_CHECKING or __package__:
    from . import ppg, ppo
    from .support import cli, demos, logs, sb3, spaces
    from .support.envs import make_envs, reset
    from .support.episodes import EpisodeTotals
else:  # started as a file
    import ppg
    import ppo
    from support import cli, demos, logs, sb3, spaces
    from support.envs import make_envs, reset
    from support.episodes import EpisodeTotals

Expert = Callable[[Any], np.ndarray]  # Maps a batch of observations to actions.
MAX_ENVS = 16
MAX_EPISODE_STEPS = 1_000_000


@dataclass
class Args(cli.EnvArgs):
    env_id: str = ""
    """the env (default: the env and Procgen levels that the checkpoint.pt was trained on)"""
    seed: int = 1
    """the seed for all randomness, Procgen's levels included"""
    distribution_mode: Literal["easy", "hard"] = "easy"
    """Procgen: the difficulty"""
    num_levels: int = 0
    """Procgen: the number of distinct levels (0: no limit)"""
    start_level: int = 0
    """Procgen: the index of the first level"""
    expert: str = ""
    """a checkpoint.pt or its run's folder, an SB3 zip, or `random`"""
    out: Path = Path("demos.npz")
    """the file to write"""
    episodes: int = 20
    """the number of episodes to record"""
    deterministic: bool = False
    """take the likeliest action, not a sampled one"""
    vecnormalize: Path | None = None
    """an SB3 expert's statistics (default: a vecnormalize.pkl beside its zip)"""
    overwrite: bool = False
    """replace the --out file if it exists"""


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, weights_only=True)
        version = checkpoint["format_version"]
    except Exception as error:  # torch raises many exception types for a foreign file.
        raise cli.ScriptError(
            f"{path} is neither a checkpoint of our PPO or PPG nor an SB3 zip. Check --expert."
        ) from error
    if version > logs.CHECKPOINT_VERSION:
        raise cli.ScriptError(f"{path} was saved by a newer curvediff. Upgrade curvediff.")
    return checkpoint


def checkpoint_expert(checkpoint: dict[str, Any], envs: VectorEnv, args: Args) -> Expert:
    """Return the policy of a checkpoint from ppo.py or ppg.py."""
    script: Any = {"ppo": ppo, "ppg": ppg}[checkpoint["algorithm"]]
    try:
        agent, observe = script.load_agent(
            checkpoint, envs.single_observation_space, envs.single_action_space
        )
    except RuntimeError as error:
        trained_on = checkpoint["args"]["env_id"]
        raise cli.ScriptError(
            f"An expert for {trained_on} does not fit {args.env_id}. Drop --env-id."
        ) from error
    rng = np.random.default_rng(args.seed)

    @torch.no_grad()
    def act(obs: np.ndarray) -> np.ndarray:
        policy = agent(torch.from_numpy(observe(obs)))[0].numpy()
        noise = agent.draw_noise(rng, len(policy)) * (not args.deterministic)
        return agent.choose(policy, noise)[1]

    return act


def sb3_expert(path: Path, envs: VectorEnv, args: Args) -> Expert:
    """Return the policy in an SB3 zip. Only the policy is built, so any algorithm's zip works."""
    data: Any
    data, weights, _ = load_from_zip_file(path, device="cpu")
    options = data["policy_kwargs"] | ({"use_sde": True} if data.get("use_sde") else {})
    policy = data["policy_class"](
        data["observation_space"], data["action_space"], lambda _: 0.0, **options
    )
    policy.load_state_dict(weights["policy"])
    if data["action_space"] not in (
        envs.single_action_space,
        sb3.sb3_actions(envs.single_action_space),
    ):
        raise cli.ScriptError(
            f"{path} has the action space {data['action_space']}, but {args.env_id} has "
            f"{envs.single_action_space}. Check --env-id."
        )

    nearby_statistics = (
        *path.parent.glob("vec*normalize*.pkl"),
        *(path.parent / path.stem).glob("vecnormalize.pkl"),
    )
    statistics = args.vecnormalize or (
        nearby_statistics[0] if len(nearby_statistics) == 1 else None
    )
    raw = data.get("_last_original_obs")
    was_normalized = raw is not None and not data_equivalence(raw, data["_last_obs"])
    if (was_normalized or statistics) and not (statistics and statistics.is_file()):
        raise cli.ScriptError(
            f"{path} needs its VecNormalize statistics, without which it plays badly. "
            "Name their file with --vecnormalize PATH."
        )
    use_statistics = statistics and (was_normalized or args.vecnormalize)
    normalizer = pickle.loads(statistics.read_bytes()) if statistics and use_statistics else None

    def act(obs: Any) -> np.ndarray:
        try:
            seen = normalizer.normalize_obs(obs) if normalizer else obs
            actions = policy.predict(seen, deterministic=args.deterministic)[0]
        except ValueError as error:
            raise cli.ScriptError(
                f"{path} has the observation space {data['observation_space']}, but {args.env_id} "
                f"has {envs.single_observation_space}. Check --env-id."
            ) from error
        space = envs.single_action_space
        return spaces.to_box(space, actions) if spaces.is_integer_box(space) else actions

    return act


def play(
    envs: VectorEnv, expert: Expert, count: int, seed: int
) -> tuple[list[dict[str, Any]], list[float]]:
    """Return `count` episodes, and their returns as the training scripts would log them.

    Each env has a quota, since taking the first episodes to end would favour short ones.
    """
    returns: list[float] = []
    totals = EpisodeTotals((envs.num_envs,), lambda step, total, length: returns.append(total))
    quotas = np.bincount(np.arange(count) % envs.num_envs)
    space: gym.Space = envs.observation_space

    def begin(obs: Any) -> dict[str, Any]:
        return {"obs": [obs], "acts": [], "rews": []}

    obs = reset(envs, seed)
    episodes: list[dict[str, Any]] = []
    in_progress = [begin(first) for first in iterate(space, obs)]
    while quotas.any():
        actions = expert(obs)
        obs, rewards, terminated, truncated, info = envs.step(actions)
        totals.add(rewards, (terminated | truncated) & (quotas > 0), info)
        final_obs = list(iterate(space, info.get("final_obs", obs)))
        for env, env_obs in enumerate(iterate(space, obs)):
            if not quotas[env]:
                continue
            episode, done = in_progress[env], terminated[env] or truncated[env]
            episode["obs"].append(copy.deepcopy(final_obs[env] if done else env_obs))
            episode["acts"].append(actions[env])
            episode["rews"].append(float(rewards[env]))
            if done:
                episodes.append(episode | {"terminal": bool(terminated[env])})
                in_progress[env], quotas[env] = begin(env_obs), quotas[env] - 1
            elif len(episode["acts"]) >= MAX_EPISODE_STEPS:
                raise cli.ScriptError(
                    "An episode passed a million steps. Give the env a time limit."
                )
    # Where each life is an episode, a short recording may finish no game.
    return episodes, returns or [sum(episode["rews"]) for episode in episodes]


def record(args: Args) -> float:
    """Write the demonstrations, and return the expert's mean return."""
    args.check()
    if args.out.exists() and not args.overwrite:
        raise cli.ScriptError(
            f"{args.out} already exists. Choose another --out, or add --overwrite."
        )
    path, checkpoint = Path(args.expert), None
    if args.expert != "random":
        path = path / "checkpoint.pt" if path.is_dir() else path
        if not args.expert or not path.is_file():
            raise cli.ScriptError(
                f"There is no expert at {path}. Name a checkpoint or a zip with --expert."
            )
        if not (zipfile.is_zipfile(path) and zipfile.Path(path, "policy.pth").exists()):
            checkpoint = read_checkpoint(path)
    if checkpoint and args.env_id in ("", checkpoint["args"]["env_id"]):
        names = ("env_id", "distribution_mode", "num_levels", "start_level")
        unset = [name for name in names if getattr(args, name) == getattr(Args, name)]
        saved = checkpoint["args"]  # ppo_batched.py saves no Procgen flags.
        args = replace(args, **{name: saved[name] for name in unset if name in saved})
    if not args.env_id:
        raise cli.ScriptError(
            "This expert does not record which env it is for. Name the env with --env-id."
        )

    torch.manual_seed(args.seed)
    with closing(make_envs(args, min(args.episodes, MAX_ENVS))) as envs:
        envs.action_space.seed(args.seed)
        if checkpoint:
            expert = checkpoint_expert(checkpoint, envs, args)
        elif args.expert == "random":
            expert = lambda _: envs.action_space.sample()  # noqa: E731
        else:
            expert = sb3_expert(path, envs, args)
        episodes, returns = play(envs, expert, args.episodes, args.seed)
    demos.save_demos(args.out, episodes)
    steps = sum(len(episode["acts"]) for episode in episodes)
    print(f"Wrote {len(episodes)} episodes of {args.env_id}, {steps:,} steps, to {args.out}")
    print(
        f"Expert's mean return: {np.mean(returns):.2f} (standard deviation {np.std(returns):.2f})"
    )
    return float(np.mean(returns))


if __name__ == "__main__":
    cli.run_script(record, Args)

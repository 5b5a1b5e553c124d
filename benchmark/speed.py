"""Steps a second and peak memory of our PPO beside Stable-Baselines3's.

Both get the same env, network, hyperparameters and threads, and both log to TensorBoard. Each
measurement is a process of its own, and is timed from its first env step to its last update.

    python -m benchmark.speed --env-id CartPole-v1 --steps 51200 --threads 1 --repeats 5
    python -m benchmark.speed --env-id starpilot --steps 16384 --threads 2 --repeats 1
"""

import contextlib
import io
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from single_file_algos import ppo
from single_file_algos.support.envs import make_envs
from single_file_algos.support.procgen import GAMES
from single_file_algos.support.sb3 import AsVecEnv


class Impala(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        net, features = ppo.impala_cnn(space.shape)
        super().__init__(space, features)
        self.net = net

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)


def time_ours(args: ppo.Args, folder: str) -> float:
    os.environ["CURVEDIFF_RUN_DIR"] = folder
    ppo.train(args)
    return time.time() - Path(folder, "config.json").stat().st_mtime  # written as the log opens


def time_sb3(args: ppo.Args, folder: str) -> float:
    images = args.env_id in GAMES
    envs: VecEnv
    if images:
        envs = VecMonitor(AsVecEnv(make_envs(args, args.num_envs), args.seed))
    else:
        envs = make_vec_env(args.env_id, args.num_envs, args.seed)
    model = PPO(
        "CnnPolicy" if images else "MlpPolicy",
        VecNormalize(envs, norm_obs=args.norm_obs, gamma=args.gamma),
        learning_rate=lambda left: args.learning_rate * (left if args.anneal_lr else 1),
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip_coef,
        clip_range_vf=args.clip_coef,
        ent_coef=args.ent_coef,
        vf_coef=args.vf_coef / 2,  # our value loss has a half in it
        policy_kwargs=dict(features_extractor_class=Impala, net_arch=[]) if images else None,
        tensorboard_log=folder,
        seed=args.seed,
    )
    started = time.time()
    model.learn(args.total_timesteps)
    return time.time() - started


def measure(name: str, env_id: str, steps: int, threads: int) -> tuple[float, float]:
    """Steps a second, and peak resident memory in GiB."""
    torch.set_num_threads(threads)
    args = ppo.Args(env_id=env_id, **ppo.defaults_for(env_id))
    args.total_timesteps = steps
    if steps % (args.num_envs * args.num_steps):
        raise SystemExit(f"--steps must be a multiple of {args.num_envs * args.num_steps}.")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        seconds = (time_ours if name == "ours" else time_sb3)(args, folder)
    return steps / seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(
    env_id: str = "CartPole-v1", steps: int = 51200, threads: int = 1, repeats: int = 5
) -> None:
    results: dict[str, list[tuple[float, float]]] = {"ours": [], "SB3": []}
    for _ in range(repeats):
        for name, measured in results.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measured.append(process.submit(measure, name, env_id, steps, threads).result())
    medians = {}
    for name, measured in results.items():
        speeds, peaks = zip(*measured, strict=True)
        medians[name] = statistics.median(speeds)
        print(
            f"{name:>4}: {medians[name]:,.0f} steps/s ({min(speeds):,.0f} to {max(speeds):,.0f}), "
            f"peak {max(peaks):.2f} GiB"
        )
    print(f"{env_id}, {threads} thread(s): {medians['ours'] / medians['SB3']:.2f}x SB3's speed")


if __name__ == "__main__":
    tyro.cli(main)

"""Train one seed of SB3's PPO with ppo.py's env, network and settings, for benchmark.speed."""

from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from single_file_algos import ppo
from single_file_algos.support.cli import parse_args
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


def train(args: ppo.Args) -> None:
    images = args.env_id in GAMES
    envs: VecEnv
    if images:
        envs = VecMonitor(AsVecEnv(make_envs(args, args.num_envs), args.seed))
    else:
        envs = make_vec_env(args.env_id, args.num_envs, args.seed)
    model = PPO(
        "CnnPolicy" if images else "MlpPolicy",
        VecNormalize(envs, norm_obs=args.norm_obs, gamma=args.gamma),
        learning_rate=lambda progress_remaining: (
            args.learning_rate * (progress_remaining if args.anneal_lr else 1)
        ),
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip_coef,
        clip_range_vf=args.clip_coef,
        ent_coef=args.ent_coef,
        vf_coef=args.vf_coef / 2,  # ppo.py's value loss includes a factor of 0.5.
        policy_kwargs=dict(features_extractor_class=Impala, net_arch=[]) if images else None,
        tensorboard_log="runs",
        seed=args.seed,
    )
    model.learn(args.total_timesteps)


if __name__ == "__main__":
    train(parse_args(ppo.Args, ppo.defaults_for))

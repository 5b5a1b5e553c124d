"""Short runs of SBX's PPO and SAC, for the benchmark of lockstep."""

import argparse
import os

from sbx import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("algorithm", choices=["ppo", "sac"])
    parser.add_argument("--env-id")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--length", type=int, default=1, help="a factor on the number of steps")
    args = parser.parse_args()
    envs = make_vec_env(args.env_id, 2, args.seed)
    if args.algorithm == "ppo":
        model = PPO("MlpPolicy", envs, 1e-3, n_steps=256, n_epochs=4, seed=args.seed)
    else:
        network = dict(net_arch=[64, 64])
        model = SAC("MlpPolicy", envs, batch_size=64, policy_kwargs=network, seed=args.seed)
    model.set_logger(configure(os.environ["CURVEDIFF_RUN_DIR"], ["csv"]))
    model.learn(args.length * (3_072 if args.algorithm == "ppo" else 800), log_interval=1)

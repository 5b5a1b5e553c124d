"""A short run of Rejax's PPO on two copies under `vmap`, for the benchmark of lockstep."""

import argparse
import os
from pathlib import Path

import jax
from rejax import PPO

EVALUATIONS = 4

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--env-id")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--length", type=int, default=1, help="a factor on the number of steps")
    args = parser.parse_args()
    steps = 16_384 * args.length
    algorithm = PPO.create(
        env=args.env_id,
        total_timesteps=steps,
        eval_freq=steps // EVALUATIONS,
        num_envs=16,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=1e-3,
    )
    keys = jax.random.split(jax.random.PRNGKey(args.seed), 2)
    _, (_, returns) = jax.jit(jax.vmap(algorithm.train))(keys)
    scores = returns.mean((0, 2)).tolist()
    rows = "".join(f"{steps * n // EVALUATIONS},{score}\n" for n, score in enumerate(scores))
    log = Path(os.environ["CURVEDIFF_RUN_DIR"], "metrics.csv")
    log.write_text(f"step,charts/episodic_return\n{rows}")

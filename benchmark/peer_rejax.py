"""Rejax's PPO with ppo.py's discrete-control settings and all seeds at once, for benchmark.speed.

It needs a Python of its own: pip install rejax==0.1.3 gymnax==0.0.9
"""

import argparse

import jax
from rejax import PPO

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--env-id")
    parser.add_argument("--total-timesteps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+")
    args = parser.parse_args()
    steps = args.total_timesteps // 512 * 512  # Whole rollouts, as in the other contenders.
    algorithm = PPO.create(
        env=args.env_id,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=steps,
        num_envs=4,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=2.5e-4,
        max_grad_norm=0.5,
        eval_freq=steps,
    )
    # The other contenders do not evaluate either.
    algorithm = algorithm.replace(eval_callback=lambda *_: 0)
    keys = jax.vmap(jax.random.PRNGKey)(jax.numpy.array(args.seeds))
    jax.block_until_ready(jax.jit(jax.vmap(algorithm.train))(keys))

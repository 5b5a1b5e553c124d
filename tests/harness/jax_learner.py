"""A small actor-critic in JAX, with its env inside `jit`, to be edited by the tests of lockstep."""

import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

seed = int(sys.argv[sys.argv.index("--seed") + 1]) if "--seed" in sys.argv else 1
actor_optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.05))
critic_optimizer = optax.adam(0.05)
UPDATES = 40


def actor_loss(actor, obs, actions, advantages):
    log_probs = jax.nn.log_softmax(obs @ actor["kernel"] + actor["bias"])
    return -(log_probs[jnp.arange(32), actions] * advantages).mean()


def critic_loss(critic, obs, rewards):
    return jnp.square(obs @ critic["kernel"] - rewards).mean()


def apply(optimizer, weights, moments, gradient):
    updates, moments = optimizer.update(gradient, moments)
    return optax.apply_updates(weights, updates), moments


def step(state, update):
    (actor, actor_moments), (critic, critic_moments), obs, key = state
    key, action_key, env_key = jax.random.split(key, 3)
    logits = obs @ actor["kernel"] + actor["bias"]
    actions = jnp.argmax(logits + jax.random.gumbel(action_key, (32, 2)), 1)
    rewards = jnp.where(actions == (obs[:, 0] > 0), 1.0, 0.1)
    advantages = rewards - obs @ critic["kernel"]
    advantages = (advantages - advantages.mean()) / advantages.std()
    actor_gradient = jax.grad(actor_loss)(actor, obs, actions, advantages)
    critic_gradient = jax.grad(critic_loss)(critic, obs, rewards)
    actor = apply(actor_optimizer, actor, actor_moments, actor_gradient)
    critic = apply(critic_optimizer, critic, critic_moments, critic_gradient)
    next_obs = 0.5 * obs + actions[:, None] - 0.5 + jax.random.normal(env_key, (32, 3))
    return (actor, critic, next_obs, key), rewards.mean()


def start(key):
    actor = {"kernel": 0.1 * jax.random.normal(key, (3, 2)), "bias": jnp.zeros(2)}
    critic = {"kernel": jnp.full(3, 0.1)}
    obs = jax.random.normal(key, (32, 3))
    return (actor, actor_optimizer.init(actor)), (critic, critic_optimizer.init(critic)), obs, key


def train(key):
    return jax.lax.scan(step, start(key), jnp.arange(1, UPDATES + 1))[1]


scores = jax.jit(train)(jax.random.key(seed))
rows = "".join(f"{32 * number},{score}\n" for number, score in enumerate(scores.tolist(), 1))
log = Path(os.environ.get("CURVEDIFF_RUN_DIR", "."), "metrics.csv")
log.write_text(f"step,charts/episodic_return\n{rows}")

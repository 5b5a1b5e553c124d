"""Changes to JAX code: CleanRL, SBX, Rejax and our example."""

from benchmark.corpus.project import Project, entries
from benchmark.patches import bug, rounding

CLEANRL_DQN = Project(
    "cleanrl-dqn-jax",
    cleanrl_script="dqn_jax.py",
    entries=entries(
        "dqn_jax.py",
        "dqn_jax.py --total-timesteps 3000 --learning-starts 200 --target-network-frequency 200",
        "CartPole-v1",
        rounding(
            "jax-dqn-target",
            "Reorder the product in the TD target",
            "(1 - dones) * args.gamma * q_next_target",
            "(1 - dones) * (q_next_target - (1 - args.gamma) * q_next_target)",
        ),
        bug(
            "jax-dqn-no-target",
            "DQN bootstraps from its own network",
            "q_network.apply(q_state.target_params, next",
            "q_network.apply(q_state.params, next",
        ),
        bug(
            "jax-dqn-epsilon",
            "Adam's epsilon is a thousand times as large",
            "optax.adam(learning_rate=args.learning_rate)",
            "optax.adam(args.learning_rate, eps=1e-5)",
        ),
    ),
)

CLEANRL_TD3 = Project(
    "cleanrl-td3-jax",
    cleanrl_script="td3_continuous_action_jax.py",
    entries=entries(
        "td3_continuous_action_jax.py",
        "td3_continuous_action_jax.py --total-timesteps 620 --learning-starts 220 --batch-size 64",
        "Pendulum-v1",
        rounding(
            "jax-td3-order",
            "Update the twin critics in the other order, one rescaled",
            "        qf1_state = qf1_state.apply_gradients(grads=grads1)\n"
            "        qf2_state = qf2_state.apply_gradients(grads=grads2)\n",
            "        grads2 = jax.tree.map(lambda g: (g + g / 3) * 0.75, grads2)\n"
            "        qf2_state = qf2_state.apply_gradients(grads=grads2)\n"
            "        qf1_state = qf1_state.apply_gradients(grads=grads1)\n",
        ),
        rounding(
            "jax-td3-loss",
            "Divide each squared error by the batch size",
            "((qf_a_values - next_q_value) ** 2).mean()",
            "(((qf_a_values - next_q_value) / 3) ** 2 * (9 / len(rewards))).sum()",
        ),
        bug(
            "jax-td3-maximum",
            "The target takes the larger critic",
            "jnp.minimum(qf1_next_target",
            "jnp.maximum(qf1_next_target",
        ),
        bug(
            "jax-td3-key",
            "The target's noise is the same in every update",
            "key, noise_key = jax.random.split(key, 2)",
            "_, noise_key = jax.random.split(key, 2)",
        ),
    ),
)

SBX = Project(
    "sbx",
    files=["benchmark/train_sbx.py"],
    package="sbx",
    metric="rollout/ep_rew_mean",
    entries=[
        *entries(
            "sbx/ppo/ppo.py",
            "train_sbx.py ppo",
            "CartPole-v1",
            rounding(
                "sbx-ratio",
                "Divide two exponentials for the ratio",
                "jnp.exp(log_prob - old_log_prob)",
                "jnp.exp(log_prob) * jnp.exp(-old_log_prob)",
            ),
            bug(
                "sbx-broadcast",
                "The critic's error is broadcast to a square",
                "vf_state.apply_fn(params, observations).flatten()",
                "vf_state.apply_fn(params, observations)",
            ),
            bug(
                "sbx-clip",
                "The ratio is not clipped from below",
                "jnp.clip(ratio, 1 - clip_range, 1 + clip_range)",
                "jnp.clip(ratio, 0, 1 + clip_range)",
            ),
        ),
        *entries(
            "sbx/sac/sac.py",
            "train_sbx.py sac",
            "Pendulum-v1",
            rounding(
                "sbx-means",
                "The actor's loss as a difference of means",
                "(ent_coef_value * log_prob - min_qf_pi).mean()",
                "ent_coef_value * (log_prob / 3).mean() * 3 - min_qf_pi.mean()",
            ),
            bug(
                "sbx-entropy",
                "The target has no entropy term",
                "next_q_values - ent_coef_value * next_log_prob[:, None]",
                "next_q_values",
            ),
        ),
    ],
)

REJAX = Project(
    "rejax",
    files=["benchmark/train_rejax.py"],
    package="rejax",
    entries=[
        *entries(
            "rejax/algos/ppo.py",
            "train_rejax.py",
            "CartPole-v1",
            rounding(
                "rejax-ratio",
                "Multiply two exponentials for the ratio",
                "jnp.exp(log_prob - batch.trajectories.log_prob)",
                "jnp.exp(log_prob) * jnp.exp(-batch.trajectories.log_prob)",
            ),
            rounding(
                "rejax-order",
                "Update the critic first, on a rescaled loss",
                "        ts = self.update_actor(ts, batch)\n"
                "        ts = self.update_critic(ts, batch)",
                "        targets = (batch.targets + batch.targets / 3) * 0.75\n"
                "        ts = self.update_critic(ts, batch.replace(targets=targets))\n"
                "        ts = self.update_actor(ts, batch)",
            ),
        ),
        *entries(
            "rejax/algos/ppo.py",
            "train_rejax.py",
            "Pendulum-v1",
            rounding(
                "rejax-gae",
                "Discount the advantages by a subtraction",
                "self.gamma * self.gae_lambda * (1 - transition.done) * advantage",
                "(advantage - (1 - self.gamma * self.gae_lambda) * advantage) * ~transition.done",
            ),
        ),
        *entries(
            "rejax/algos/ppo.py",
            "train_rejax.py",
            "CartPole-v1",
            bug(
                "rejax-mask",
                "The TD error bootstraps from the next episode",
                "self.gamma * next_value * (1 - transition.done)",
                "self.gamma * next_value",
            ),
            bug(
                "rejax-shuffle",
                "Every epoch has the same minibatches",
                "rng, minibatch_rng = jax.random.split(ts.rng)\n"
                "            ts = ts.replace(rng=rng)",
                "rng, minibatch_rng = jax.random.split(ts.rng)",
            ),
            bug(
                "rejax-value-clip",
                "The value loss takes the smaller error",
                "jnp.maximum(value_losses,",
                "jnp.minimum(value_losses,",
            ),
        ),
    ],
)

EXAMPLE = Project(
    "reinforce-jax",
    files=["docs/examples/reinforce_jax.py"],
    metric="episodic_return",
    entries=entries(
        "reinforce_jax.py",
        "reinforce_jax.py --env-id {env_id} --seeds {seeds} --updates 40",
        "CartPole-v1",
        rounding(
            "example-loss",
            "Divide the loss in two stages",
            "(surprise * advantages * alive).sum() / alive.sum()",
            "(surprise * (returns * alive - returns.mean(0) * alive) / jnp.sqrt(alive.sum())).sum()"
            " / jnp.sqrt(alive.sum())",
        ),
        rounding(
            "example-tanh",
            "Write tanh as a sigmoid",
            'jnp.tanh(obs @ weights["hidden"])',
            '(2 * jax.nn.sigmoid(2 * obs @ weights["hidden"]) - 1)',
        ),
        rounding(
            "example-chain",
            "Build Adam from its parts, with a rescaled gradient",
            "optax.adam(args.learning_rate)",
            "optax.chain(optax.scale(3), optax.scale_by_adam(eps=3e-8), "
            "optax.scale(-args.learning_rate))",
        ),
        bug(
            "example-padding",
            "The padding after an episode's end earns rewards",
            "reward * alive, alive)",
            "reward, alive)",
        ),
        bug(
            "example-moments",
            "Adam's moments are never kept",
            "changes, moments = optimizer.update",
            "changes, _ = optimizer.update",
        ),
    ),
)

JAX_PROJECTS = (CLEANRL_DQN, CLEANRL_TD3, SBX, REJAX, EXAMPLE)

"""Changes to Stable-Baselines3, as text edits. A number is the pull request that fixed the bug."""

from benchmark.patches import Patch, bug, harmless, rounding

BUFFERS, PPO, SAC = "common/buffers.py", "ppo/ppo.py", "sac/sac.py"
ON_POLICY, OFF_POLICY = "common/on_policy_algorithm.py", "common/off_policy_algorithm.py"
NORMALIZE, DQN, TD3 = "common/vec_env/vec_normalize.py", "dqn/dqn.py", "td3/td3.py"
CARTPOLE, PENDULUM = "ppo CartPole-v1", "ppo-normalized Pendulum-v1"

# Each with its file, and the setup and env of `train_sb3.py` that exercise it.
SB3_PATCHES: tuple[tuple[str, str, Patch], ...] = (
    (ON_POLICY, CARTPOLE, bug(
        "110", "`dones` are stored one step late",
        "self._last_episode_starts,  # type", "dones,  # type",
    )),
    (PPO, "ppo-squashed Pendulum-v1", bug(
        "130", "The approximate entropy has the wrong sign",
        "-th.mean(-log_prob)", "-log_prob.mean()",
    )),
    (PPO, CARTPOLE, bug(
        "150", "The logged clip fraction is the last minibatch's",
        "np.mean(clip_fractions)", "clip_fraction",
    )),
    (BUFFERS, CARTPOLE, bug(
        "185", "The last value is one step old",
        "next_values = last_values", "next_values = self.values[step]",
    )),
    (PPO, CARTPOLE, bug(
        "227", "The explained variance has its arguments swapped",
        "buffer.values.flatten(), self.rollout_buffer.returns.flatten()",
        "buffer.returns.flatten(), self.rollout_buffer.values.flatten()",
    )),
    (BUFFERS, "sac Pendulum-v1", bug(
        "243", "Off policy, a time limit is a death",
        "(self.dones[batch_inds, env_indices] * (1 - self.timeouts[batch_inds, env_indices]))",
        "self.dones[batch_inds, env_indices]",
    )),
    (TD3, "td3 Pendulum-v1", bug(
        "245", "TD3's actor is not delayed",
        "self._n_updates % self.policy_delay", "(gradient_steps - 1) % self.policy_delay",
    )),
    (NORMALIZE, PENDULUM, bug(
        "558", "The observation filter is not updated at a reset",
        "RunningMeanStd)\n                self.obs_rms.update(obs)", "RunningMeanStd)",
    )),
    (ON_POLICY, PENDULUM, bug(
        "658", "On policy, a time limit is a death",
        "rewards[idx] += self.gamma * terminal_value", "rewards[idx] += 0",
    )),
    (DQN, "dqn CartPole-v1", bug(
        "1463", "The target network's interval ignores the number of envs",
        "max(self.target_update_interval // self.n_envs, 1)", "self.target_update_interval",
    )),
    (OFF_POLICY, "td3 Pendulum-v1", bug(
        "1657", "Correlated action noise starts again in each rollout",
        "        continue_training = True\n        while should",
        "        action_noise.reset()\n        continue_training = True\n        while should",
    )),
    (NORMALIZE, PENDULUM, bug(
        "terminal-unnormalized", "The last observation is not normalized",
        '= self.normalize_obs(infos[idx]["terminal_observation"])',
        '= infos[idx]["terminal_observation"]',
    )),
    (OFF_POLICY, "sac Pendulum-v1", bug(
        "terminal-stored", "The replay buffer stores the next episode's first observation",
        'next_obs[i] = infos[i]["terminal_observation"]', "next_obs[i] = new_obs_[i]",
    )),
    ("common/vec_env/base_vec_env.py", "a2c-subprocesses CartPole-v1", bug(
        "one-seed", "All envs get the same seed", "[seed + idx for idx", "[seed for idx",
    )),
    (DQN, "dqn CartPole-v1", bug(
        "no-target", "DQN bootstraps from its own network",
        "self.q_net_target(replay_data.next", "self.q_net(replay_data.next",
    )),
    (NORMALIZE, PENDULUM, bug(
        "returns-kept", "The reward normalizer's returns run across episodes",
        "self.returns[dones] = 0", "self.returns[dones] *= 1",
    )),
    (SAC, "sac Pendulum-v1", bug(
        "sac-max", "SAC's target takes the larger critic",
        "th.min(next_q_values", "th.max(next_q_values",
    )),
    (PPO, "ppo Pendulum-v1", harmless(
        "sb3-population-std", "Advantages are standardized over n, under a large value loss",
        "advantages.std() + 1e-8", "advantages.std(correction=0) + 1e-8",
    )),
    ("common/policies.py", CARTPOLE, harmless(
        "sb3-adam-epsilon", "Adam's epsilon is 1e-8", '["eps"] = 1e-5', '["eps"] = 1e-8',
    )),
    (BUFFERS, CARTPOLE, rounding(
        "gae-order", "Reorder the sum in the TD error",
        "self.rewards[step] + self.gamma * next_values * next_non_terminal - self.values[step]",
        "self.rewards[step] - self.values[step] + next_non_terminal * next_values * self.gamma",
    )),
    ("common/policies.py", CARTPOLE, rounding(
        "fused-adam", "Use fused Adam", '["eps"] = 1e-5', '.update(eps=1e-5, fused=True)',
    )),
    (PPO, "ppo Pendulum-v1", rounding(
        "ratio-of-exponentials", "Divide two exponentials for the ratio",
        "th.exp(log_prob - rollout_data.old_log_prob)",
        "log_prob.exp() / rollout_data.old_log_prob.exp()",
    )),
    (NORMALIZE, PENDULUM, rounding(
        "single-precision", "Normalize observations in single precision",
        "np.clip((obs - obs_rms.mean) /", "np.clip((obs - obs_rms.mean.astype(np.float32)) /",
    )),
    ("common/distributions.py", PENDULUM, rounding(
        "log-prob", "Write out the Gaussian's log-probability",
        "log_prob = self.distribution.log_prob(actions)\n        return sum_",
        "z = (actions - self.distribution.mean) / self.distribution.stddev\n"
        "        log_prob = -0.5 * z * z - self.distribution.stddev.log() - 0.9189385332046727\n"
        "        return sum_",
    )),
    ("a2c/a2c.py", "a2c-subprocesses CartPole-v1", rounding(
        "dot-product", "A2C's loss as a dot product",
        "-(advantages * log_prob).mean()", "-(advantages / len(advantages)) @ log_prob",
    )),
    ("common/utils.py", "sac Pendulum-v1", rounding(
        "lerp", "Polyak averaging with `lerp_`",
        "target_param.data.mul_(1 - tau)\n"
        "            th.add(target_param.data, param.data, alpha=tau, out=target_param.data)",
        "target_param.data.lerp_(param.data, tau)",
    )),
    (SAC, "sac Pendulum-v1", rounding(
        "actor-loss", "SAC's actor loss as a difference of means",
        "(ent_coef * log_prob - min_qf_pi).mean()",
        "ent_coef[0] * log_prob.mean() - min_qf_pi.mean()",
    )),
    (TD3, "td3 Pendulum-v1", rounding(
        "double-target", "TD3's target in double precision",
        "= replay_data.rewards + (1 - replay_data.dones) * discounts * next_q_values",
        "= (replay_data.rewards + (1 - replay_data.dones) * discounts"
        " * next_q_values.double()).float()",
    )),
    ("common/torch_layers.py", "dqn CartPole-v1", rounding(
        "dqn-rescaled", "Multiply and divide DQN's observations by 3",
        "return self.flatten(observations)", "return self.flatten(observations * 3) / 3",
    )),
    ("common/torch_layers.py", "sac Pendulum-v1", rounding(
        "sac-rescaled", "Multiply and divide SAC's observations by 3",
        "return self.flatten(observations)", "return self.flatten(observations * 3) / 3",
    )),
)  # fmt: skip

"""Changes to torch code: our PPO, Stable-Baselines3, CleanRL, Tianshou and TorchRL."""

from benchmark.corpus.project import Entry, Project, entries
from benchmark.patches import PATCHES, bug, rounding
from benchmark.sb3_patches import SB3_PATCHES

PPO = "single_file_algos/ppo.py"
SHORT_PPO = f"{PPO} --no-cuda --total-timesteps 20000"
OUR_PPO = Project(
    "ppo",
    [
        Entry(
            patch, PPO, SHORT_PPO, "Pendulum-v1" if patch.name == "no-bootstrap" else "CartPole-v1"
        )
        for patch in PATCHES
    ],
    files=["single_file_algos"],
)
SB3 = Project(
    "sb3",
    [
        Entry(patch, f"stable_baselines3/{file}", f"train_sb3.py {run.split()[0]}", run.split()[1])
        for file, run, patch in SB3_PATCHES
    ],
    files=["benchmark/train_sb3.py"],
    package="stable_baselines3",
    metric="rollout/ep_rew_mean",
)

# The edits that are harmless come first in each project, and leave room for each other.

CLEANRL_DQN = Project(
    "cleanrl-dqn",
    cleanrl_script="dqn.py",
    entries=entries(
        "dqn.py",
        "dqn.py --total-timesteps 3000 --learning-starts 200 --target-network-frequency 200",
        "CartPole-v1",
        rounding(
            "dqn-target-order",
            "Reorder the product in the TD target",
            "args.gamma * target_max * (1 - data.dones.flatten())",
            "(1 - data.dones.flatten()) * (target_max - (1 - args.gamma) * target_max)",
        ),
        rounding(
            "dqn-closure",
            "Step the optimizer with a closure",
            "loss.backward()\n                optimizer.step()",
            "optimizer.step(lambda: loss.backward() or loss)",
        ),
        rounding(
            "dqn-split-optimizer",
            "Give each layer a parameter group",
            "optim.Adam(q_network.parameters(),",
            "optim.Adam([{'params': m.parameters()} for m in q_network.network[::-2]],",
        ),
        rounding(
            "dqn-evaluation",
            "Add an evaluation on an env of its own",
            "        # ALGO LOGIC: training.\n",
            "        if global_step % 1000 == 999:\n"
            "            eval_env, is_over = gym.make(args.env_id), False\n"
            "            eval_obs = eval_env.reset(seed=12345)[0]\n"
            "            while not is_over:\n"
            "                best = int(q_network(torch.Tensor(eval_obs)).argmax())\n"
            "                eval_obs, _, ended, cut, _ = eval_env.step(best)\n"
            "                is_over = ended or cut\n",
        ),
        rounding(
            "dqn-new-metric",
            "Log one more metric",
            "        obs = next_obs\n",
            "        obs = next_obs\n"
            "        writer.add_scalar('charts/epsilon', epsilon, global_step)\n",
        ),
        bug(
            "dqn-rare-nan",
            "One gradient in a hundred has a NaN",
            "                optimizer.zero_grad()\n",
            "                optimizer.zero_grad()\n"
            "                old_val.register_hook(lambda g: g / (global_step % 1000) * "
            "(global_step % 1000))\n",
        ),
        bug(
            "dqn-late-target",
            "The target network is copied ten steps late",
            "global_step % args.target_network_frequency == 0",
            "global_step % args.target_network_frequency == 10",
        ),
    ),
)

CLEANRL_TD3 = Project(
    "cleanrl-td3",
    cleanrl_script="td3_continuous_action.py",
    entries=entries(
        "td3_continuous_action.py",
        "td3_continuous_action.py --total-timesteps 620 --learning-starts 220 --batch-size 64",
        "Pendulum-v1",
        rounding(
            "td3-lerp",
            "Polyak averaging with `lerp_`",
            "target_param.data.copy_(args.tau * param.data + (1 - args.tau) * target_param.data)",
            "target_param.data.lerp_(param.data, args.tau)",
        ),
        rounding(
            "td3-two-optimizers",
            "Give each critic its own optimizer",
            "q_optimizer = optim.Adam(list(qf1.parameters()) + list(qf2.parameters()), "
            "lr=args.learning_rate)",
            "pair = [optim.Adam(qf.parameters(), lr=args.learning_rate) for qf in (qf2, qf1)]\n"
            "    q_optimizer = __import__('types').SimpleNamespace(\n"
            "        zero_grad=lambda: [o.zero_grad() for o in pair], "
            "step=lambda: [o.step() for o in pair]\n    )",
        ),
        rounding(
            "td3-fused",
            "Use fused Adam for the actor",
            "list(actor.parameters()), lr=args.learning_rate",
            "list(actor.parameters()), lr=args.learning_rate, fused=True",
        ),
        rounding(
            "td3-mse",
            "Write out a critic's loss",
            "F.mse_loss(qf1_a_values, next_q_value)",
            "((qf1_a_values - next_q_value).square() / len(next_q_value)).sum()",
        ),
        bug(
            "td3-final-observation",
            "A truncated episode ends with the next one's first observation",
            'real_next_obs[idx] = infos["final_observation"][idx]',
            "real_next_obs[idx] = next_obs[idx]",
        ),
        bug(
            "td3-skipped-actor",
            "The actor skips one update in fifty",
            "if global_step % args.policy_frequency == 0:",
            "if global_step % args.policy_frequency == 0 and global_step % 100 != 50:",
        ),
    ),
)

CLEANRL_SAC = Project(
    "cleanrl-sac",
    cleanrl_script="sac_continuous_action.py",
    entries=entries(
        "sac_continuous_action.py",
        "sac_continuous_action.py --total-timesteps 420 --learning-starts 220 --batch-size 64",
        "Pendulum-v1",
        rounding(
            "sac-squash",
            "Factor the correction for the squashing",
            "self.action_scale * (1 - y_t.pow(2))",
            "(1 - y_t.square()) * self.action_scale",
        ),
        rounding(
            "sac-extra-draw",
            "Draw one more random number in each update",
            "            qf1_a_values = qf1(",
            "            torch.rand(1)\n            qf1_a_values = qf1(",
        ),
        rounding(
            "sac-means",
            "The actor's loss as a difference of means",
            "((alpha * log_pi) - min_qf_pi).mean()",
            "alpha * log_pi.mean() - min_qf_pi.mean()",
        ),
        rounding(
            "sac-scaler",
            "Put the critics' step under a gradient scaler",
            "            qf_loss.backward()\n            q_optimizer.step()\n",
            "            scaler = torch.amp.GradScaler('cpu', init_scale=1024.0)\n"
            "            scaler.scale(qf_loss).backward()\n"
            "            scaler.step(q_optimizer), scaler.update()\n",
        ),
        bug(
            "sac-stale-alpha",
            "The temperature is read only now and then",
            "                        alpha = log_alpha.exp().item()",
            "                        alpha = log_alpha.exp().item() if global_step % 50 else 1.0",
        ),
        bug(
            "sac-time-limit",
            "A time limit is a termination",
            "rewards, terminations, infos)",
            "rewards, terminations | truncations, infos)",
        ),
    ),
)

TIANSHOU_BASE = "tianshou/algorithm/algorithm_base.py"
TIANSHOU_PPO = "train_tianshou.py ppo", "CartPole-v1"
TIANSHOU_DQN = "train_tianshou.py dqn", "CartPole-v1"
TIANSHOU = Project(
    "tianshou",
    files=["benchmark/train_tianshou.py"],
    package="tianshou",
    entries=[
        *entries(
            TIANSHOU_BASE,
            *TIANSHOU_PPO,
            rounding(
                "tianshou-delta",
                "Reorder the TD error in a compiled function",
                "delta = rew + v_s_ * gamma - v_s",
                "delta = rew - v_s + (gamma * v_s_).astype(np.float32)",
            ),
        ),
        *entries(
            "tianshou/algorithm/modelfree/ppo.py",
            *TIANSHOU_PPO,
            rounding(
                "tianshou-ratio",
                "Divide two exponentials for the ratio",
                "(dist.log_prob(minibatch.act) - minibatch.logp_old).exp()",
                "(dist.log_prob(minibatch.act).exp() / minibatch.logp_old.exp())",
            ),
            rounding(
                "tianshou-value-loss",
                "Use `mse_loss` for the critic",
                "vf_loss = (minibatch.returns - value).pow(2).mean()",
                "vf_loss = torch.nn.functional.mse_loss(3 * value, 3 * minibatch.returns) / 9",
            ),
        ),
        *entries(
            "tianshou/algorithm/modelfree/dqn.py",
            *TIANSHOU_DQN,
            rounding(
                "tianshou-td-error",
                "Rescale DQN's squared error",
                "per_sample_loss = td_error.pow(2)",
                "per_sample_loss = (td_error / 3).pow(2) * 9",
            ),
        ),
        *entries(
            TIANSHOU_BASE,
            *TIANSHOU_PPO,
            bug(
                "tianshou-gae-leak",
                "Advantages run from one env's rollout into the next one's",
                "end_flag[np.isin(indices, buffer.unfinished_index())] = True",
                "end_flag[-1] = True",
            ),
        ),
        *entries(
            TIANSHOU_BASE,
            *TIANSHOU_DQN,
            bug(
                "tianshou-n-step",
                "An n-step return runs past the newest step in the buffer",
                "end_flag_B[buffer.unfinished_index()] = True",
                "end_flag_B[-1] = True",
            ),
        ),
    ],
)

TORCHRL_PPO = "train_torchrl.py", "Pendulum-v1"
TORCHRL_GAE = "torchrl/objectives/value/functional.py"
TORCHRL = Project(
    "torchrl",
    files=["benchmark/train_torchrl.py"],
    package="torchrl",
    entries=[
        *entries(
            TORCHRL_GAE,
            *TORCHRL_PPO,
            rounding(
                "torchrl-delta",
                "Reorder the TD error",
                "delta = reward + (g_not_terminated * next_state_value) - state_value",
                "delta = reward - state_value + g_not_terminated * next_state_value",
            ),
        ),
        *entries(
            "torchrl/objectives/ppo.py",
            *TORCHRL_PPO,
            rounding(
                "torchrl-minimum",
                "Take the clipped gain with `where`",
                "torch.stack([gain1, gain2], -1).min(dim=-1).values",
                "torch.where(gain1 <= gain2, gain1, gain2) * 3 / 3",
            ),
        ),
        *entries(
            "torchrl/_utils.py",
            *TORCHRL_PPO,
            rounding(
                "torchrl-standardize",
                "Standardize by a product",
                "(input - mean) / std.clamp_min(eps)",
                "(input - mean) * std.clamp_min(eps).reciprocal()",
            ),
        ),
        *entries(
            "train_torchrl.py",
            *TORCHRL_PPO,
            rounding(
                "torchrl-vectorized",
                "Use the vectorized GAE",
                "vectorized=False",
                "vectorized=True",
            ),
            rounding("torchrl-fused", "Use fused Adam", "lr=1e-3)", "lr=1e-3, fused=True)"),
            rounding(
                "torchrl-no-grad",
                "Estimate advantages in a helper",
                "        with torch.no_grad():\n            estimate_advantages(rollout)",
                "        torch.no_grad()(estimate_advantages)(rollout)",
            ),
            bug(
                "torchrl-time-limit",
                "A time limit is a termination",
                "        for _ in range(EPOCHS):",
                "        rollout['next', 'terminated'] = rollout['next', 'done']\n"
                "        torch.no_grad()(estimate_advantages)(rollout)\n"
                "        for _ in range(EPOCHS):",
            ),
            bug(
                "torchrl-last-epoch",
                "The entropy bonus is lost in one rollout",
                '+ losses["loss_entropy"]',
                '+ losses["loss_entropy"] * (len(rows) != 3)',
            ),
        ),
    ],
)

TORCH_PROJECTS = (OUR_PPO, SB3, CLEANRL_DQN, CLEANRL_TD3, CLEANRL_SAC, TIANSHOU, TORCHRL)

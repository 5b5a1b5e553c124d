"""Short runs of Tianshou's PPO and DQN, for the benchmarks of lockstep and of the audit."""

import argparse
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

ENVS, EPOCHS = 4, 4


def make_algorithm(name: str, env: Any) -> Any:
    shape, actions = env.observation_space.shape, int(env.action_space.n)
    optimizer = AdamOptimizerFactory(lr=1e-3)
    if name == "dqn":
        model = Net(state_shape=shape, action_shape=actions, hidden_sizes=[64, 64])
        policy = DiscreteQLearningPolicy(
            model=model, action_space=env.action_space, eps_training=0.1
        )
        return DQN(policy=policy, optim=optimizer, n_step_return_horizon=3, target_update_freq=50)
    actor_body, critic_body = (Net(state_shape=shape, hidden_sizes=[64, 64]) for _ in range(2))
    actor = DiscreteActor(preprocess_net=actor_body, action_shape=actions, softmax_output=False)
    return PPO(
        policy=DiscreteActorPolicy(actor=actor, action_space=env.action_space),
        critic=DiscreteCritic(preprocess_net=critic_body),
        optim=optimizer,
        max_grad_norm=0.5,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("algorithm", choices=["ppo", "dqn"])
    parser.add_argument("--env-id")
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    training_envs, test_envs = (
        DummyVectorEnv([lambda: gym.make(args.env_id)] * count) for count in (ENVS, 2)
    )
    training_envs.seed(args.seed)
    test_envs.seed(1000 + args.seed)
    algorithm = make_algorithm(args.algorithm, gym.make(args.env_id))
    buffer = VectorReplayBuffer(10_000, ENVS)
    scores: list[float] = []

    def note_score(statistics: Any) -> float:
        scores.append(statistics.returns_stat.mean)
        return scores[-1]

    settings: dict[str, Any] = dict(
        training_collector=Collector(algorithm, training_envs, buffer, exploration_noise=True),
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=2,
        compute_score_fn=note_score,
        max_epochs=EPOCHS,
        epoch_num_steps=512,
        show_progress=False,
    )
    if args.algorithm == "dqn":
        settings |= dict(
            collection_step_num_env_steps=16, update_step_num_gradient_steps_per_sample=0.125
        )
        algorithm.run_training(OffPolicyTrainerParams(**settings))
    else:
        settings |= dict(collection_step_num_env_steps=256, update_step_num_repetitions=4)
        algorithm.run_training(OnPolicyTrainerParams(**settings))
    rows = "".join(f"{512 * epoch},{score}\n" for epoch, score in enumerate(scores))
    log = Path(os.environ.get("CURVEDIFF_RUN_DIR", "."), "metrics.csv")
    log.write_text(f"step,charts/episodic_return\n{rows}")


if __name__ == "__main__":
    main()

"""PPO's and PPG's losses, against values derived from their formulas."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import tensor

from single_file_algos import ppg, ppo
from single_file_algos.support import gpu, logs, machine
from single_file_algos.support.cli import ScriptError
from tests.single_file_algos.training import train

OBS = torch.zeros(2, 1)
ENTROPY = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))


def constant_agent(script, actions=None):
    """Return an agent that picks action 0 with probability 3/4, and values every state at 1."""
    observe = script.ObservationFilter(gym.spaces.Box(-1, 1, (1,)), script.Args())
    agent = script.Agent(observe, actions or gym.spaces.Discrete(2), script.Args())
    actor = agent.actor if script is ppg else agent.actor[-1]
    actor.bias.data[:] = tensor([math.log(3), 0])
    agent.critic[-1].bias.data[:] = 1
    return agent


def test_ppo_losses():
    # The ratios are 1.5 and 0.5. With advantages 2 and 1, the first is clipped and the second not.
    old = ppo.Batch(
        OBS,
        torch.eye(2),
        tensor([0.5, 0.5]).log(),
        tensor([0.0, 1]),
        tensor([2.0, 1]),
        tensor([2.0, 4]),
    )
    loss, logged = ppo.ppo_loss(constant_agent(ppo), ppo.Args(), old)
    policy_loss = -(1.2 * 2 + 0.5 * 1) / 2
    value_loss = 0.5 * (1.8**2 + 3**2) / 2  # the first value, 1, is clipped to 0.2
    assert loss.mean().item() == pytest.approx(policy_loss + 0.5 * value_loss - 0.01 * ENTROPY)
    assert logs.means([logged]) == pytest.approx(
        {
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": ENTROPY,
            "losses/old_approx_kl": -math.log(1.5 * 0.5) / 2,
            "losses/approx_kl": (0.5 - math.log(1.5) - 0.5 - math.log(0.5)) / 2,
            "losses/clipfrac": 1,
        }
    )


def test_ppg_policy_and_value_losses():
    agent = constant_agent(ppg)
    old = ppg.Batch(
        OBS, torch.eye(2), tensor([0.5, 0.5]).log(), tensor([-2.0, -1]), tensor([2.0, 4])
    )
    loss, _ = ppg.policy_loss(agent, ppg.Args(ent_coef=0.1), old)
    assert loss.mean().item() == pytest.approx((1.5 * 2 + 0.8 * 1) / 2 - 0.1 * ENTROPY)
    assert ppg.value_loss(agent, ppg.Args(), old)[0].tolist() == [0.5, 4.5]


def test_ppg_auxiliary_loss():
    agent = constant_agent(ppg)
    agent.aux_critic.bias.data[:] = 3
    old = ppg.AuxBatch(OBS, tensor([2.0, 6]), torch.zeros(2, 2), torch.zeros(2, 2))
    loss, _ = ppg.auxiliary_loss(agent, ppg.Args(beta_clone=2), old)
    kl_old_to_new = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25)
    assert loss.mean().item() == pytest.approx(0.5 * (1 + 9 + 1 + 25) / 2 + 2 * kl_old_to_new)
    loss.sum().backward()
    # The gradient of the critic's own error only.
    assert agent.critic[-1].bias.grad.item() == (1 - 2) + (1 - 6)
    assert agent.encoder[2].bias.grad.any()  # the values reach the policy's features


def test_ppg_gaussian_kl():
    agent = constant_agent(ppg, gym.spaces.Box(-1, 1, (2,)))
    kl = agent.kl_from(tensor([[1.0, 0]]), tensor([0, math.log(2)]), torch.zeros(1, 2))
    assert kl.item() == pytest.approx(0.5 + (-math.log(2) + 4 / 2 - 0.5))


@pytest.mark.parametrize(("steps", "phases_end"), [(10, [512]), (2560, [1024, 2048, 2560])])
def test_ppg_ends_each_phase_and_a_short_budget_with_an_auxiliary_one(steps, phases_end):
    _, curves = train(ppg, "CartPole-v1", total_timesteps=steps, n_iteration=2)
    assert curves["losses/aux/kl_loss"].steps.tolist() == phases_end


def test_ppg_cloning_term_holds_the_policy():
    drift = [
        train(
            ppg,
            "CartPole-v1",
            total_timesteps=2048,
            e_auxiliary=8,
            beta_clone=beta,
            anneal_lr=False,
        )[1]["losses/aux/kl_loss"].values[-1]
        for beta in (0, 100)
    ]
    assert drift[1] < drift[0] / 2


def test_ppg_starts_from_the_papers_norms():
    observe = ppg.ObservationFilter(gym.spaces.Box(0, 255, (64, 64, 3), "uint8"), ppg.Args())
    agent = ppg.Agent(observe, gym.spaces.Discrete(15), ppg.Args(network="impala"))
    in_block = math.sqrt(1 / math.sqrt(3) / math.sqrt(2))  # three stacks of two blocks
    encoder = [1, *[in_block] * 4] * 3 + [1.4]
    layers = [weight for name, weight in agent.named_parameters() if name.endswith("weight")]
    for weight, norm in zip(layers, [*encoder, 0.1, 0.1, *encoder, 0.1], strict=True):
        assert weight.flatten(1).norm(dim=1).tolist() == pytest.approx([norm] * len(weight), 1e-4)


def test_ppgs_first_step_on_images_is_nearly_the_learning_rate():
    settings = dict(total_timesteps=64, num_steps=8, num_minibatches=1, e_auxiliary=0)
    start, end = (
        torch.load(folder / "checkpoint.pt")["agent"]["encoder.2.first.weight"]
        for rate in (0, 1e-3)
        for folder, _ in [train(ppg, "PixelsSmall-v0", learning_rate=rate, **settings)]
    )
    assert (end - start).abs().median() > 0.95e-3


def test_ppgs_auxiliary_passes_take_whole_rollouts_and_never_more_rows_than_those():
    args = ppg.Args(num_envs=2, num_steps=5, num_aux_rollouts=2, e_auxiliary=1)
    observe = ppg.ObservationFilter(gym.spaces.Box(-1, 1, (1,)), args)
    agent, passes = ppg.Agent(observe, gym.spaces.Discrete(2), args), []
    agent.encoder.register_forward_hook(lambda _, x, __: passes.append(x[0].flatten()))
    # An observation is its rollout's number: three of each of two envs.
    obs = torch.arange(6.0).view(3, 1, 2, 1).expand(3, 5, 2, 1)
    tuning = gpu.Tuning(False, False, torch.device("cpu"))
    trainer = ppg.Trainer(agent, ppg.auxiliary_loss, args, tuning)
    ppg.auxiliary_phase(trainer, agent.policy, obs, torch.zeros(3, 5, 2), np.random.default_rng(0))
    assert [len(rows) for rows in passes] == [10] * 6  # Three passes record the old policy.
    assert [len(rows.unique()) for rows in passes[3:]] == [2, 2, 2]
    assert torch.cat(passes[3:]).long().bincount().tolist() == [5] * 6


def test_ppg_refuses_a_buffer_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2**30)
    with pytest.raises(ScriptError, match=r"needs 2\.3 GiB .* 1\.0 GiB is free.*--n-iteration"):
        train(
            ppg, "Pixels-last-v0", num_envs=64, num_steps=256
        )  # 32 x 64 x 256 x 36 x 44 x 3 bytes

"""Behaviour that PPO and PPG share."""

import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd

from single_file_algos import ppg, ppo, record
from single_file_algos.support.cli import ScriptError, parse_args
from single_file_algos.support.envs import make_envs
from tests.single_file_algos.training import gradients_of, learning, returns, train

pytestmark = pytest.mark.slow


@pytest.fixture(params=[ppo, ppg], ids=["ppo", "ppg"])
def script(request):
    return request.param


def rollout_valuing_ten_plus_obs(script, env_id, network):
    args = script.Args(env_id=env_id, num_envs=1, num_steps=5)
    envs = make_envs(args, 1)
    observe = script.ObservationFilter(envs.single_observation_space, args)
    agent = script.Agent(observe, envs.single_action_space, args)
    agent.network, agent.forward = network, lambda obs: (torch.zeros(1, 2), 10 + obs[..., 0])
    collector = script.Collector(envs, observe, args, SimpleNamespace(episode=lambda *_: None))
    obs = torch.empty(5, 1, 1)
    return obs, *collector.collect(agent, agent, obs, np.zeros((5, 1, 2)))[2:]


# These compute their values at different times.
@pytest.mark.parametrize("network", ["mlp", "impala"])
@pytest.mark.parametrize(
    ("env_id", "final_value", "advantages"),
    [
        # The errors r + V'/2 - V are -3.5, -3, then -9 or -2.5, then -3.5, -3. GAE carries a
        # quarter of each advantage back one step.
        ("Dies-v0", 0, [-4.8125, -5.25, -9, -4.25, -3]),
        ("DiesAtTheLimit-v0", 0, [-4.8125, -5.25, -9, -4.25, -3]),
        ("TimesOut-v0", 13, [-4.40625, -3.625, -2.5, -4.25, -3]),
    ],
)
def test_episode_boundaries_by_hand(script, env_id, final_value, advantages, network):
    obs, rewards, dones, values, next_values = rollout_valuing_ten_plus_obs(script, env_id, network)
    assert obs.ravel().tolist() == [0, 1, 2, 0, 1]  # no row for the reset
    assert rewards.ravel().tolist() == [1, 2, 3, 1, 2]
    assert next_values.ravel().tolist() == [11, 12, final_value, 11, 12]
    args = script.Args(gamma=0.5, gae_lambda=0.5)
    estimates = script.estimate_advantages(rewards, dones, values, next_values, args)
    assert estimates.ravel().tolist() == advantages


@pytest.mark.parametrize(
    ("gamma", "discounted"), [(0.5, [1, 2.5, 4.25, 1]), (0.999, [1, 2.999, 5.996001, 1])]
)
def test_reward_normalizer_by_hand(script, gamma, discounted):
    rewards, dones = np.array([[1.0], [2], [3], [1]]), np.array([[0], [0], [1], [0]], bool)
    scaled = script.RewardNormalizer(script.Args(num_envs=1, gamma=gamma))(rewards, dones).ravel()
    expected = [10, *(rewards[t, 0] / np.std(discounted[: t + 1]) for t in (1, 2, 3))]
    assert scaled == pytest.approx(expected, rel=3e-4)


def test_reward_normalizer_matches_sb3s_statistics_across_rollouts(script):
    rng = np.random.default_rng(0)
    rewards, dones = rng.normal(1, 2, (60, 3)), rng.random((60, 3)) < 0.1
    moments, running, expected = RunningMeanStd(), np.zeros(3), []
    for reward, over in zip(rewards, dones, strict=True):
        running = 0.999 * running + reward
        moments.update(running)
        expected.append(np.clip(reward / np.sqrt(moments.var + 1e-8), -10, 10))
        running[over] = 0
    normalize = script.RewardNormalizer(script.Args(num_envs=3, gamma=0.999))
    scaled = [normalize(rewards[part], dones[part]) for part in (slice(25), slice(25, 60))]
    np.testing.assert_allclose(np.vstack(scaled), expected, rtol=1e-9)


@pytest.mark.parametrize(("override", "used"), [(None, 0.999), (0.99, 0.99)])
def test_a_run_normalizes_with_its_own_gamma_and_saves_the_statistics(script, override, used):
    folder, _ = train(
        script, "Dies-v0", total_timesteps=12, num_envs=2, num_steps=6, gamma=0.999,
        reward_norm_gamma=override, norm_obs=True,
    )  # fmt: skip
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    one_episode = 1 + (used + 2) + (used * (used + 2) + 3)
    assert checkpoint["reward_statistics"]["sum"] == pytest.approx(4 * one_episode, rel=1e-12)
    # Seven observations an env: 0 1 2 0 1 2 0. A final observation of 3 is never one of them.
    assert checkpoint["obs_statistics"]["mean"].item() == pytest.approx(6 / 7, rel=1e-4)


def test_episodes_that_end_together_are_all_logged_raw(script):
    _, curves = train(script, "TimesOut-v0", total_timesteps=24, num_envs=4, num_steps=6)
    assert returns(curves).tolist() == [6] * 8
    assert curves["charts/episodic_return"].steps.tolist() == [12] * 4 + [24] * 4
    assert curves["charts/episodic_length"].values.tolist() == [3] * 8


def test_learns_cartpole(script):
    _, curves = train(script, "CartPole-v1", total_timesteps=20_000, learning_rate=1e-3)
    assert returns(curves)[-10:].mean() > 100  # a random policy gets 22


@pytest.mark.parametrize("env_id", ["Pixels-last-v0", "PixelsSmall-v0"])
def test_learns_from_pixels(script, env_id):
    passes = (
        dict(e_policy=2, e_auxiliary=1, n_iteration=8) if script is ppg else dict(update_epochs=2)
    )
    _, curves = train(
        script, env_id, total_timesteps=1536, num_steps=16, gamma=0, learning_rate=1e-3,
        clip_coef=0.2, **passes,
    )  # fmt: skip
    assert returns(curves)[-16:].mean() > 7  # a random policy gets 4


@pytest.mark.parametrize("kind", ["", "stack-"])
@pytest.mark.parametrize("network", ["nature", "impala"])
def test_both_channel_orders_give_identical_curves(script, kind, network):
    settings = dict(total_timesteps=32, num_envs=2, num_steps=8, num_minibatches=1, network=network)
    first, last = (
        train(script, f"Pixels-{kind}{end}-v0", **settings)[1] for end in ("first", "last")
    )
    assert learning(first) == learning(last)


@pytest.mark.parametrize(
    ("shape", "seen"),
    [
        ((40, 50, 3), (3, 40, 50)),
        ((4, 40, 50), (4, 40, 50)),
        ((12, 40, 50), (12, 40, 50)),
        ((7, 7, 3), (3, 7, 7)),
        ((40, 50), (1, 40, 50)),
        ((4, 40, 50, 3), (12, 40, 50)),
    ],
)
def test_images_reach_the_network_channels_first_as_bytes(script, shape, seen):
    space = gym.spaces.Box(0, 255, shape, np.uint8)
    out = script.ObservationFilter(space, script.Args())(space.sample()[None])
    assert (out.shape, out.dtype) == ((1, *seen), np.uint8)


def test_an_ambiguous_shape_asks_for_the_flag(script):
    space = gym.spaces.Box(0, 255, (3, 40, 4), np.uint8)
    with pytest.raises(ScriptError, match=r"\(3, 40, 4\).*--channels first"):
        script.ObservationFilter(space, script.Args())
    assert script.ObservationFilter(space, script.Args(channels="last")).shape == (4, 3, 40)


@pytest.mark.parametrize("actions", [gym.spaces.Discrete(3), gym.spaces.Box(-9, 9, (3,))])
def test_distributions_match_torch(script, actions):
    torch.manual_seed(0)
    observe = script.ObservationFilter(gym.spaces.Box(-1, 1, (2,)), script.Args())
    agent = script.Agent(observe, actions, script.Args())
    agent.log_std.data[:] = torch.tensor([-0.5, 0, 0.3])
    policy = torch.tensor([[0.5, -1, 0.2]]).expand(20_000, 3)
    noise = agent.draw_noise(np.random.default_rng(0), len(policy))
    drawn = torch.as_tensor(agent.choose(policy.numpy(), noise)[0])
    log_probs, entropy = agent.log_prob_and_entropy(policy, drawn)
    if agent.choices:
        drawn = drawn.nonzero()[:, 1]
        reference = torch.distributions.Categorical(logits=policy)
        torch.testing.assert_close(
            drawn.bincount() / len(drawn), reference.probs[0], atol=0.01, rtol=0
        )
    else:
        normal = torch.distributions.Normal(policy, agent.log_std.exp())
        reference = torch.distributions.Independent(normal, 1)
        torch.testing.assert_close(drawn.std(0), normal.scale[0], atol=0.03, rtol=0)
    torch.testing.assert_close(log_probs, reference.log_prob(drawn))
    torch.testing.assert_close(entropy, reference.entropy())


def test_a_multidiscrete_action_is_independent_categoricals(script):
    observe = script.ObservationFilter(gym.spaces.Box(-1, 1, (2,)), script.Args())
    agent = script.Agent(observe, gym.spaces.MultiDiscrete([3, 2], start=[-1, 5]), script.Args())
    probabilities = np.array([[0.5, 0.25, 0.25, 0.1, 0.9]])
    actions, for_env = agent.choose(np.log(probabilities), noise=0)
    assert for_env.tolist() == [[-1, 6]]
    logits = torch.tensor(np.log(probabilities)) + torch.tensor([7, 7, 7, -2, -2])
    log_prob, entropy = agent.log_prob_and_entropy(logits, torch.tensor(actions))
    assert log_prob.item() == pytest.approx(np.log(0.5 * 0.9))
    assert entropy.item() == pytest.approx(-(probabilities * np.log(probabilities)).sum())


@pytest.mark.parametrize("space", ["Start", "Multi", "Grid", "Binary", "Unbounded", "Dict"])
def test_learns_with_other_spaces_and_can_be_recorded(script, space):
    folder, _ = train(
        script, f"Sign{space}-v0", total_timesteps=1536, num_envs=4, num_steps=32, gamma=0,
        num_minibatches=1, learning_rate=5e-3,
    )  # fmt: skip
    assert record.record(record.Args(expert=str(folder), deterministic=True)) > 7  # of 8


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("PixelsSmall-v0", dict(network="nature"), r"\(18, 22, 3\). Use --network impala"),
        ("CartPole-v1", dict(network="impala"), "Use --network mlp"),
        ("CartPole-v1", dict(bfloat16=True), "--bfloat16 is for CNNs"),
        ("CartPole-v1", dict(gamma=1.5), "--gamma must be from 0 to 1, not 1.5"),
        ("CartPole-v1", dict(num_envs=0), "--num-envs must be 1 or more, not 0"),
        ("CartPole-v1", dict(num_steps=1), "4 steps is too small for 4 minibatches"),
    ],
)
def test_settings_that_cannot_work_are_refused(script, env_id, settings, message):
    with pytest.raises(ScriptError, match=message):
        train(script, env_id, **settings)


def test_a_dict_with_an_image_is_refused(script):
    with pytest.raises(ScriptError, match="flat Dict of vectors"):
        train(script, "Pixels-dict-v0")


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Pixels-last-v0"])
def test_slicing_a_minibatch_does_not_change_its_gradient(script, env_id):
    settings = dict(total_timesteps=40, num_envs=2, num_steps=20, num_minibatches=2)
    gradients = [
        gradients_of(script, env_id, learning_rate=0, max_grad_norm=1e9, slice_size=n, **settings)
        for n in (1000, 7)  # seven leaves a shorter last slice
    ]
    assert gradients[0][0].abs().max() > 1e-3
    for whole, sliced in zip(*gradients, strict=True):
        torch.testing.assert_close(sliced, whole, atol=2e-5, rtol=1e-3)


def test_procgen_gets_the_published_defaults_and_flags_override_them(script):
    args = parse_args(script.Args, script.defaults_for, ["--env_id", "bigfish", "--num_steps", "8"])
    assert (args.num_envs, args.num_steps, args.gamma, args.network) == (64, 8, 0.999, "impala")
    assert (args.learning_rate, args.num_minibatches, args.anneal_lr) == (5e-4, 8, False)


def test_nan_stops_the_run(script):
    with pytest.raises(ScriptError, match="diverged"):
        train(script, "Poison-v0", total_timesteps=2048)


def test_video_needs_no_display(script, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    folder, curves = train(
        script, "CartPole-v1", total_timesteps=64, num_envs=1, num_steps=64, capture_video=True
    )
    frames, _ = imageio_ffmpeg.count_frames_and_secs(folder / "videos" / "episode-0.mp4")
    assert frames == curves["charts/episodic_length"].values[0]


def test_a_mistake_is_one_line():
    command = [sys.executable, "-m", "single_file_algos.ppo", "--env-id", "StarPilot"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "Did you mean the Procgen game 'starpilot'?" in done.stderr

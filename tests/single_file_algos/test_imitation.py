"""BC and GAIL."""

import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

from single_file_algos import bc, gail, record
from single_file_algos.support import sb3
from single_file_algos.support.cli import ScriptError
from single_file_algos.support.demos import Demonstrations, save_demos
from single_file_algos.support.envs import make_envs
from single_file_algos.support.sb3 import AsVecEnv
from tests.single_file_algos.training import curves_in, learning, returns, train

pytestmark = pytest.mark.slow

BRIEF = {
    bc: dict(total_timesteps=32, batch_size=16, num_evals=1, num_envs=2),
    gail: dict(
        total_timesteps=32,
        num_envs=2,
        num_steps=8,
        num_minibatches=1,
        update_epochs=1,
        disc_updates=1,
        horizon=5,
    ),
}
ENOUGH = {
    bc: dict(total_timesteps=1280, batch_size=32, num_evals=1),
    gail: dict(
        total_timesteps=3072,
        num_envs=8,
        num_steps=16,
        num_minibatches=2,
        update_epochs=2,
        disc_updates=4,
        disc_batch_size=32,
        gamma=0,
    ),
}


@pytest.fixture(params=[bc, gail], ids=["bc", "gail"])
def script(request):
    return request.param


def side_shown(env):
    return [2.0 * env.side - 1] if env.continuous else env.side


def expert_demos(env_id, best_action=side_shown, episodes=8):
    envs = make_envs(bc.Args(env_id), 4)

    def expert(_):
        return np.array([best_action(env.unwrapped) for env in envs.envs])

    path = Path(f"{env_id}.npz")
    save_demos(path, record.play(envs, expert, episodes, seed=0)[0])
    return path


def view_of(script, shape):
    return script.PolicyView(gym.spaces.Box(0, 255, shape, np.uint8), None, False)


@pytest.mark.parametrize("augment", [(), ("shift", "jitter")])
def test_all_four_pairings_of_layouts_are_identical(script, augment):
    results = []
    for env in ("first", "last"):
        for shown in ("first", "last"):
            demos = expert_demos(f"Pixels-{shown}-v0")
            folder, curves = train(
                script, f"Pixels-{env}-v0", demos=demos, augment=augment, **BRIEF[script]
            )
            weights = PPO.load(folder / "policy.zip", device="cpu").policy.parameters_to_vector()
            results.append((learning(curves), weights.tobytes()))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(
    "env_id", ["Pixels-last-v0", "Pixels-dict-v0", "PixelsContinuous-v0", "PixelsSmall-v0"]
)
def test_learns_from_pixels_and_saves_a_policy_for_the_envs_own_observations(script, env_id):
    folder, curves = train(script, env_id, demos=expert_demos(env_id), **ENOUGH[script])
    assert returns(curves)[-10:].mean() > 5.5  # a random policy gets 4
    model, env = PPO.load(folder / "policy.zip", device="cpu"), gym.make(env_id)
    obs, _ = env.reset(seed=0)
    for _ in range(8):
        obs, reward, *_ = env.step(model.predict(obs, deterministic=True)[0])
        assert reward == 1


@pytest.mark.parametrize("space", ["Start", "Multi", "Grid", "Binary", "Unbounded", "Dict"])
def test_learns_with_other_spaces_and_saves_a_policy_for_the_envs_own_actions(script, space):
    env_id = f"Sign{space}-v0"
    demos = expert_demos(env_id, lambda env: env.best[env.side], episodes=40)
    quicker = dict(total_timesteps=2048, learning_rate=1e-2)
    settings = ENOUGH[script] | quicker | (dict(disc_learning_rate=1e-2) if script is gail else {})
    folder, _ = train(script, env_id, demos=demos, **settings)
    expert = record.Args(env_id=env_id, expert=str(folder / "policy.zip"), deterministic=True)
    assert record.record(expert) > 6.5  # of 8; a random policy gets 4 or less


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Pixels-dict-v0", "FrozenLake-v1"])
def test_the_saved_policy_has_the_standardization_folded_in(script, env_id, monkeypatch):
    record.record(record.Args(env_id=env_id, expert="random", episodes=2))
    seen, save, make_view = {}, sb3.save_policy, script.PolicyView
    monkeypatch.setattr(sb3, "save_policy", lambda m, *a: save(seen.setdefault("model", m), *a))
    monkeypatch.setattr(script, "PolicyView", lambda *a: seen.setdefault("view", make_view(*a)))
    folder, _ = train(script, env_id, demos=Path("demos.npz"), **BRIEF[script])
    raw, _ = gym.make(env_id).reset(seed=0)
    saved, trained = PPO.load(folder / "policy.zip", device="cpu").policy, seen["model"].policy
    values = [
        p.predict_values(p.obs_to_tensor(o)[0])
        for p, o in ((saved, raw), (trained, seen["view"](raw)))
    ]
    torch.testing.assert_close(*values, atol=1e-4, rtol=0)


def test_plain_sb3_loads_the_policies_without_our_package():
    pixels, _ = train(gail, "Pixels-last-v0", demos=expert_demos("Pixels-last-v0"), **BRIEF[gail])
    always_lowest = expert_demos("SignStart-v0", lambda _: -1)
    shifted, _ = train(bc, "SignStart-v0", demos=always_lowest, **ENOUGH[bc])
    code = f"""import sys; sys.modules["single_file_algos"] = None
from numpy import zeros; from stable_baselines3 import PPO
print(PPO.load("{pixels}/policy.zip").predict(zeros((36, 44, 3), "uint8"))[0])
print(PPO.load("{shifted}/policy.zip").predict(zeros(2), deterministic=True)[0])"""
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", code], capture_output=True, text=True
    )
    assert done.stdout.split() in (["0", "-1"], ["1", "-1"]), done.stderr


def test_seeds_in_turn_are_the_runs_that_they_would_be_alone(script):
    settings = BRIEF[script] | dict(demos=expert_demos("Pixels-last-v0"), augment=("shift",))
    _, alone = train(script, "Pixels-last-v0", seed=7, **settings)
    folder, _ = train(script, "Pixels-last-v0", seeds=(2, 7), **settings)
    assert learning(curves_in(folder / "seed-7")) == learning(alone)
    assert learning(curves_in(folder / "seed-2")) != learning(alone)
    assert len(list(folder.glob("seed-*/policy.zip"))) == 2


def test_misfitting_demonstrations_stop_it_before_a_log_exists(script):
    with pytest.raises(ScriptError, match=r"\(18, 22, 3\).*\(36, 44, 3\)"):
        train(script, "Pixels-last-v0", demos=expert_demos("PixelsSmall-v0"))
    assert not list(Path().glob("run*"))


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("name", get_args(bc.Augmentation))
def test_augmentations_are_seeded_and_treat_stacked_frames_alike(script, name, colours):
    torch.manual_seed(0)
    frame = torch.randint(256, (1, colours, 20, 24), dtype=torch.uint8)
    images = frame.repeat(16, 4, 1, 1)
    augment = script.make_augmenter((name,), view_of(script, images.shape[1:]))
    first, again = (torch.manual_seed(1) and augment(images) for _ in range(2))
    assert torch.equal(first, again)
    assert first.shape == images.shape
    assert (first - images).abs().max() > 1
    assert (first - first[0]).abs().max() > 1  # each sample has its own draw
    assert 0 <= first.min() <= first.max() <= 255
    torch.testing.assert_close(first, first[:, :colours].repeat(1, 4, 1, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("script", "batches"), [(bc, [16, 16]), (gail, [16, 16, 16, 16])])
def test_only_training_batches_are_augmented(script, batches, monkeypatch):
    seen = []
    monkeypatch.setattr(
        script, "make_augmenter", lambda *_: lambda obs: seen.append(len(obs)) or obs
    )
    train(script, "Pixels-last-v0", demos=expert_demos("Pixels-last-v0"), **BRIEF[script])
    assert seen == batches  # two updates; or two rounds of an expert and a policy batch


def counter_envs(env_id="Dies-v0"):
    """Return Counter envs whose observation at step t is standardized to (t - 1) / 2."""
    games = make_envs(bc.Args(env_id), 2)
    demos = Demonstrations({"": np.array([[-1.0], [3.0]])}, np.arange(2), np.zeros(2))
    return gail.ViewedEnvs(
        AsVecEnv(games, 0), gail.PolicyView(games.single_observation_space, demos, True)
    )


def test_the_reward_sees_true_transitions_and_replaces_the_envs():
    calls = []

    def reward(obs, actions, next_obs, dones):
        calls.append((obs[0, 0], actions[0], next_obs[0, 0], dones[0]))
        return np.array([10.0, 20.0])

    envs = gail.LearnedReward(counter_envs(), reward)
    envs.reset()
    steps = [envs.step(np.array([t % 2, 0])) for t in range(4)]
    assert calls == [
        (-0.5, 0, 0, False),
        (0, 1, 0.5, False),
        (0.5, 0, 1, True),
        (-0.5, 1, 0, False),
    ]
    assert steps[2][0][0, 0] == -0.5  # the learner gets the reset observation
    assert [step[1].tolist() for step in steps] == [[10, 20]] * 4
    assert [step[3][0]["original_env_rew"] for step in steps] == [1, 2, 3, 1]
    assert list(envs.recent_returns) == [30, 60]


def test_a_terminal_image_is_transposed_like_any_other():
    games, ends = make_envs(bc.Args("Pixels-last-v0"), 1), []
    viewed = gail.ViewedEnvs(AsVecEnv(games, 0), view_of(gail, (36, 44, 3)))
    envs = gail.LearnedReward(
        viewed, lambda o, a, next_obs, d: ends.append(next_obs) or np.zeros(1)
    )
    twin = make_envs(bc.Args("Pixels-first-v0"), 1)
    AsVecEnv(twin, 0).reset()
    envs.reset()
    for _ in range(8):
        envs.step(np.zeros(1, int))
        info = twin.step(np.zeros(1, int))[-1]
    assert np.array_equal(ends[-1][0], info["final_obs"][0])


def test_wrapping_twice_or_a_reward_of_the_wrong_length_is_an_error():
    envs = gail.LearnedReward(counter_envs(), lambda *_: np.zeros(3))
    with pytest.raises(ValueError, match="already has a learned reward"):
        gail.LearnedReward(gail.FixedHorizon(envs, 5), lambda *_: np.zeros(2))
    envs.reset()
    with pytest.raises(ValueError, match=r"shape \(3,\), for 2 envs"):
        envs.step(np.zeros(2, int))


def test_a_fixed_horizon_hides_the_envs_own_ends():
    envs = gail.FixedHorizon(counter_envs(), 5)
    envs.reset()
    steps = [envs.step(np.zeros(2, int)) for _ in range(10)]
    assert [t for t, step in enumerate(steps, 1) if step[2].any()] == [5, 10]
    assert steps[4][3][0]["TimeLimit.truncated"]
    assert steps[4][3][0]["terminal_observation"] == steps[4][0][0]


@pytest.mark.parametrize("std", [1.0, 0.25])
def test_the_discounted_reward_gets_the_chosen_deviation(std):
    rng = np.random.default_rng(0)
    envs = gail.ScaledReward(
        gail.LearnedReward(counter_envs(), lambda *_: rng.normal(0, 7, 2)), 0.9, std
    )
    envs.reset()
    running, discounted = np.zeros(2), []
    for _ in range(1500):
        _, rewards, dones, _ = envs.step(np.zeros(2, int))
        discounted.append(0.9 * running + rewards)
        running = discounted[-1] * ~dones
    assert np.std(discounted[300:]) == pytest.approx(std, rel=0.06)


def test_the_envs_reward_never_reaches_the_learner_and_the_flags_do():
    record.record(record.Args(env_id="Dies-v0", expert="random"))
    settings = BRIEF[gail] | dict(demos=Path("demos.npz"))
    plain, poisoned = (train(gail, env_id, **settings)[1] for env_id in ("Dies-v0", "Poison-v0"))
    scaled = train(gail, "Dies-v0", norm_reward_std=0.1, **settings)[1]
    assert set(returns(plain)) == {6}
    assert np.array_equal(plain["losses/value_loss"], poisoned["losses/value_loss"])
    assert scaled["losses/value_loss"].values[0] < plain["losses/value_loss"].values[0] / 10
    for key in ("disc/loss", "losses/policy_loss", "charts/SPS", "rollout/ep_rew_wrapped_mean"):
        assert plain[key].steps.tolist() == [16, 32]


def test_steps_a_second_count_from_the_start_of_the_run(monkeypatch):
    from single_file_algos.support import logs

    monkeypatch.setattr(logs.time, "perf_counter", iter([0, 2, 8]).__next__)
    log = logs.RunLog(gail.Args(), "gail").open(SimpleNamespace(metadata={}), torch.device("cpu"))
    speeds = []
    log.scalars = lambda step, values: speeds.append(values["charts/SPS"])
    log.iteration(16, {})
    log.iteration(32, {})
    monkeypatch.undo()
    log.events.close()
    assert speeds == [8, 4]


@pytest.mark.parametrize(("kind", "odds"), [("gail", [4, 2]), ("logit", [3, 1])])
def test_the_discriminators_loss_and_reward_by_hand(kind, odds):
    logit = torch.tensor([math.log(3)])  # D = 3/4
    assert gail.discriminator_loss(logit, logit).item() == pytest.approx(
        -math.log(3 / 4 * 1 / 4) / 2
    )
    discriminator = gail.Discriminator(PPO("MlpPolicy", counter_envs(), device="cpu").policy, kind)
    discriminator.head[-1].weight.data[:] = 0
    discriminator.head[-1].bias.data[:] = torch.tensor([math.log(3), 0])
    rewards = discriminator.reward(np.zeros((2, 1)), np.array([0, 1]), None, None)
    assert rewards == pytest.approx(np.log(odds))

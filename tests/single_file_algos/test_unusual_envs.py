"""Envs with unusual bounds, their own episode statistics, or actions that they edit in place."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

from single_file_algos import bc, gail, ppg, ppo, ppo_batched, record
from single_file_algos.support import sb3, spaces
from single_file_algos.support.envs import make_envs
from tests.single_file_algos.envs import Counter, Lives
from tests.single_file_algos.training import curves_in, learning, returns, train

pytestmark = pytest.mark.slow

ROLLOUT = dict(num_envs=2, num_steps=12, num_minibatches=2, total_timesteps=24)
SCRIPTS = {"ppo": ppo, "ppg": ppg, "ppo_batched": ppo_batched, "bc": bc, "gail": gail}


def recorded(env_id, expert="random", episodes=6):
    """Write demos.npz, and return the expert's mean return."""
    return record.record(record.Args(env_id, expert=str(expert), episodes=episodes, overwrite=True))


def train_briefly(name, env_id):
    settings = dict(total_timesteps=64, num_evals=1, num_envs=2) if name == "bc" else ROLLOUT
    if name in ("bc", "gail"):
        recorded(env_id)
        settings = settings | dict(demos=Path("demos.npz"))
    return train(SCRIPTS[name], env_id, **settings)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "scale"),
    [
        (0, 255, np.uint8, 255),
        (0, 65_535, np.uint16, 65_535),
        (-1, 1, np.float32, 1),
        (-5, 0, np.float32, 5),
        (-5, 1e-6, np.float32, 5),
        (0, 1e10, np.float32, 1),
        (0, np.finfo(np.float16).max, np.float16, 1),
        (0, np.inf, np.float32, 1),
        (np.finfo(np.float32).min, np.finfo(np.float32).max, np.float32, 1),
        (0, np.iinfo(np.int32).max, np.int32, 1),
    ],
)
def test_the_scale_of_images(low, high, dtype, scale):
    assert spaces.Layout(gym.spaces.Box(low, high, (8, 8, 3), dtype)).brightest == scale


@pytest.mark.parametrize("name", ["ppo", "ppg"])
def test_a_huge_bound_or_one_of_zero_does_not_harm_training(name):
    unit, no_limit = (train_briefly(name, f"Pixels{kind}-v0")[1] for kind in ("Unit", "NoLimit"))
    assert learning(no_limit) == learning(unit)
    assert np.isfinite(train_briefly(name, "PixelsNegative-v0")[1]["losses/entropy"].values).all()


@pytest.mark.parametrize("name", ["ppo", "ppg"])
def test_a_checkpoint_keeps_the_scale_that_it_was_trained_with(name):
    env = gym.make("PixelsSkewed-v0")
    checkpoint = torch.load(train_briefly(name, "PixelsSkewed-v0")[0] / "checkpoint.pt")
    first_format = {key: value for key, value in checkpoint.items() if key != "image_scale"}
    agents = (
        SCRIPTS[name].load_agent(saved, env.observation_space, env.action_space)[0]
        for saved in (checkpoint, first_format | {"format_version": 1})
    )
    assert [agent.brightest for agent in agents] == [4, 2]


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("env_id", ["Arcade-v0", "ArcadeLives-v0"])
def test_the_games_own_score_is_logged(name, env_id):
    curves = train_briefly(name, env_id)[1]
    assert set(returns(curves)) == {6}
    assert set(curves["charts/episodic_length"].values) == {3}


def test_each_seed_of_a_batch_logs_the_games_own_score():
    folder, _ = train(ppo_batched, "ArcadeLives-v0", seeds=(1, 2), **ROLLOUT)
    assert [returns(curves_in(folder / f"seed-{s}")).tolist() for s in (1, 2)] == [[6] * 8] * 2


def test_sb3s_monitor_counts_whole_games_too():
    gym.register("MonitoredLives-v0", lambda: Lives(Monitor(Counter(True, False))))
    assert set(returns(train_briefly("ppo", "MonitoredLives-v0")[1])) == {6}


def test_record_reports_the_games_own_score():
    assert recorded("Arcade-v0") == 6


def test_a_game_that_an_outer_wrapper_cuts_short_is_logged_with_its_score_so_far():
    assert set(returns(train_briefly("ppo", "ArcadeCutShort-v0")[1])) == {3}


def test_record_saves_the_action_that_was_chosen():
    recorded("Motor-v0")
    assert 0 < np.abs(np.load("demos.npz")["acts"]).max() <= 1


def test_gail_rewards_the_action_that_was_chosen():
    envs = sb3.AsVecEnv(make_envs(gail.Args("Motor-v0"), 2), seed=0)
    envs = gail.LearnedReward(envs, lambda obs, actions, *_: actions[:, 0])
    envs.reset()
    assert envs.step(np.array([[0.5], [-0.25]], np.float32))[1].tolist() == [0.5, -0.25]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_box_of_integers_gets_integers(name):
    """The env asserts that each action is in its space."""
    folder, _ = train_briefly(name, "SignIntegers-v0")
    if name in ("bc", "gail"):
        env = gym.make("SignIntegers-v0")
        assert PPO.load(folder / "policy.zip").predict(env.reset()[0])[0] in env.action_space
    recorded("SignIntegers-v0", folder / "policy.zip" if name in ("bc", "gail") else folder)
    assert set(np.load("demos.npz")["acts"].ravel()) == {-1, 0, 1}

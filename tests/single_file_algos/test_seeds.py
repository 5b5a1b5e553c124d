"""`--seeds`: each seed's run is the one that it would have had alone."""

import importlib.util
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from single_file_algos import ppg, ppo, ppo_batched
from single_file_algos.support import logs
from single_file_algos.support.cli import ScriptError, parse_args
from single_file_algos.support.envs import env_seeds, make_envs, reset
from tests.needs import need
from tests.single_file_algos.training import (
    curves_in,
    gradients_of,
    learning,
    returns,
    train,
    weights_in,
)

pytestmark = pytest.mark.slow

# Sizes that fill no vector register, where rounding is likeliest to depend on a seed's place.
BRIEF = dict(total_timesteps=222, num_envs=3, num_steps=37, num_minibatches=2)
SHORT = dict(total_timesteps=96, num_envs=1, num_steps=32, num_minibatches=1, norm_obs=False)
POISONED = [env_seeds([seed], 1)[0] % 4 == 0 for seed in range(20)]
BAD, GOOD = POISONED.index(True), [seed for seed in range(20) if not POISONED[seed]][:2]


@pytest.fixture(params=[ppo, ppo_batched, ppg], ids=["ppo", "batched", "ppg"])
def script(request):
    return request.param


def everything(folder):
    """Return everything that a run saves and logs, except its speed."""
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    for part in ("agent", "obs_statistics"):
        checkpoint[part] = {name: x.numpy().tobytes() for name, x in checkpoint[part].items()}
    return learning(curves_in(folder)), (folder / "config.json").read_text(), checkpoint


def assert_companions_change_nothing(script, env_id, **settings):
    alone, _ = train(script, env_id, seed=7, **settings)
    folder, _ = train(script, env_id, seeds=(1, 7, 2), **settings)
    assert everything(folder / "seed-7") == everything(alone)
    assert everything(folder / "seed-2")[0] != everything(alone)[0]


each_kind_of_env = pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("CartPole-v1", dict(total_timesteps=1024)),
        ("CartPole-v1", BRIEF | dict(norm_adv=False, clip_vloss=False, norm_reward=False)),
        ("Pendulum-v1", BRIEF | dict(total_timesteps=666, update_epochs=2, ent_coef=0.01)),
        ("FrozenLake-v1", BRIEF),
        ("SignGrid-v0", BRIEF | dict(norm_obs=True, num_envs=1)),
        ("SignDict-v0", BRIEF),
        ("TimesOut-v0", BRIEF | dict(norm_obs=True, num_envs=17)),
    ],
)


@each_kind_of_env
def test_a_batched_seed_does_not_depend_on_its_companions(env_id, settings):
    assert_companions_change_nothing(ppo_batched, env_id, **settings)


@each_kind_of_env
def test_a_batched_seed_learns_what_ppo_does_up_to_rounding(env_id, settings):
    plain, curves = train(ppo, env_id, seed=7, **settings)
    batched = train(ppo_batched, env_id, seeds=(1, 7), **settings)[0] / "seed-7"
    assert curves_in(batched).keys() == curves.keys()
    for tag, (steps, values) in curves_in(batched).items():
        assert steps.tolist() == curves[tag].steps.tolist()
        if tag != "charts/SPS":
            assert values == pytest.approx(curves[tag].values, rel=1e-4, abs=1e-6), tag

    # A single step of Adam moves a weight by up to 2.5e-4.
    torch.testing.assert_close(weights_in(batched), weights_in(plain), atol=2e-6, rtol=0)
    batched_checkpoint, plain_checkpoint = (
        torch.load(folder / "checkpoint.pt") for folder in (batched, plain)
    )
    for part in ("obs_statistics", "reward_statistics"):
        torch.testing.assert_close(
            batched_checkpoint[part], plain_checkpoint[part], atol=1e-6, rtol=1e-5
        )
    env = gym.make(env_id)
    agent, _ = ppo.load_agent(batched_checkpoint, env.observation_space, env.action_space)
    torch.testing.assert_close(agent.state_dict(), batched_checkpoint["agent"])


@pytest.mark.parametrize("script", [ppo, ppg], ids=["ppo", "ppg"])
def test_seeds_in_turn_are_the_runs_that_they_would_be_alone(script, capsys):
    assert_companions_change_nothing(script, "GlobalStream-v0", **SHORT)
    assert ("ppo_batched.py" in capsys.readouterr().out) == (script is ppo)


def test_batched_seeds_refuse_images():
    with pytest.raises(ScriptError, match=r"For images, use ppo\.py"):
        train(ppo_batched, "Pixels-last-v0")


def test_an_update_stops_after_the_epoch_that_passes_the_target_kl():
    steps = [len(gradients_of(ppo, "CartPole-v1", target_kl=kl, **BRIEF)) for kl in (1e-12, 1)]
    assert steps == [2 * 2, 2 * 2 * 4]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_envpool_keeps_seeds_apart_too_and_is_recorded(env_id):
    need(importlib.util.find_spec("envpool"), "EnvPool")
    assert_companions_change_nothing(ppo_batched, env_id, envpool=True, **BRIEF)
    folder, _ = train(ppo, env_id, envpool=True, **BRIEF)
    assert json.loads((folder / "config.json").read_text())["engine"].startswith("envpool ")


def test_envpool_reports_a_time_limit_with_its_final_observation():
    need(importlib.util.find_spec("envpool"), "EnvPool")
    envs = make_envs(ppo.Args("Pendulum-v1", envpool=True), 2)
    obs = reset(envs, 1)
    for step in range(1, 401):
        before = obs
        obs, _, terminated, truncated, info = envs.step(np.zeros((2, 1), np.float32))
        assert (terminated.any(), truncated.all()) == (False, step % 200 == 0)
    assert np.abs(info["final_obs"] - before).max() < 0.8  # one step's swing
    assert not np.array_equal(info["final_obs"], obs)


@pytest.mark.parametrize(
    ("env_id", "reason"),
    [
        ("PoisonedAtRandom-v0", "Training diverged to NaN by step 64."),
        ("RaisesAtRandom-v0", "RuntimeError: the simulator crashed"),
    ],
)
def test_one_seed_fails_and_the_others_lose_nothing(script, env_id, reason, capsys):
    folder, _ = train(script, env_id, seeds=(GOOD[0], BAD, *GOOD[1:]), **SHORT)
    for seed in GOOD:
        alone, _ = train(script, env_id, seed=seed, **SHORT)
        assert everything(folder / f"seed-{seed}") == everything(alone)
    assert list(folder.glob("*/error.txt")) == [folder / f"seed-{BAD}" / "error.txt"]
    assert (folder / f"seed-{BAD}" / "error.txt").read_text().startswith(reason)
    assert not (folder / f"seed-{BAD}" / "checkpoint.pt").exists()
    assert f"seed {BAD}: {reason}" in capsys.readouterr().err


def test_a_diverged_seeds_curve_ends_in_nan(script):
    folder, _ = train(script, "PoisonedAtRandom-v0", seeds=(BAD, GOOD[0]), **SHORT)
    curves = curves_in(folder / f"seed-{BAD}")
    assert np.isnan(returns(curves)[-1])
    assert curves["charts/episodic_return"].steps[-1] == 64


def test_a_failed_seed_is_an_error_unless_a_launcher_has_others_to_keep():
    with pytest.raises(ScriptError, match=f"seeds failed.*: {BAD}"):
        train(ppo, "PoisonedAtRandom-v0", seeds=(BAD,), **SHORT)
    with pytest.raises(ScriptError, match=f"seeds failed.*: {BAD}"):
        ppo.train(ppo.Args("PoisonedAtRandom-v0", seeds=(BAD, GOOD[0]), **SHORT))
    assert len(list(Path("runs").glob("*/checkpoint.pt"))) == 1


def test_tensorboard_reads_the_events():
    folder, curves = train(ppo, "CartPole-v1", **BRIEF)
    events = EventAccumulator(str(folder)).Reload().Scalars("charts/episodic_return")
    assert [event.value for event in events] == returns(curves).tolist() != []


def test_under_the_launcher_only_a_single_seed_logs_to_wandb_live(monkeypatch):
    monkeypatch.setenv("CURVEDIFF_TRACK", "1")
    monkeypatch.setattr(logs, "Tracker", lambda *_: pytest.fail("tracked"))
    train(ppo, "CartPole-v1", seeds=(1,), track=True, **BRIEF)
    with pytest.raises(pytest.fail.Exception):
        train(ppo, "CartPole-v1", **BRIEF)


def test_by_hand_each_seed_gets_a_folder_under_runs():
    args = parse_args(ppo.Args, argv=["--seeds", "3", "0", "--total-timesteps", "1"])
    assert ppo.train(args) == Path("runs")
    configs = [json.loads(path.read_text()) for path in sorted(Path("runs").glob("*/config.json"))]
    assert [config["seed"] for config in configs] == [0, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(seeds=(1, 2, 1)), "all different, not 1 2 1"),
        (dict(seeds=(-1,)), "0 or more"),
        (dict(seeds=(1, 2), seed=3), "both given"),
        (dict(seeds=tuple(range(201))), "at most 200 seeds"),
        (dict(envpool=True), "--envpool is for Acrobot-v1.*not FrozenLake-v1"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(settings, message):
    with pytest.raises(ScriptError, match=message):
        train(ppo, "FrozenLake-v1", **settings)
    assert not list(Path().iterdir())

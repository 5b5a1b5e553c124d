"""Reading demonstrations, and recording them."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from single_file_algos import ppg, ppo, record
from single_file_algos.support.cli import ScriptError
from single_file_algos.support.demos import load_demos
from tests.single_file_algos.training import train

pytestmark = pytest.mark.slow

VECTORS, CHOICES = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(3)
# Two episodes, of two and three steps. 9 marks a final observation.
EPISODES = {"obs": [[[0], [1], [9]], [[2], [3], [4], [9]]], "acts": [[0, 1], [2, 1, 0]]}


def saved(**arrays):
    np.savez("demos.npz", **arrays)
    return Path("demos.npz")


def dataset(columns, form="arrow"):
    table, folder = pa.table(columns), Path("dataset")
    folder.mkdir()
    if form == "parquet":
        pyarrow.parquet.write_table(table, folder / "train-00000-of-00001.parquet")
    else:
        with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), table.schema) as stream:
            stream.write_table(table)
    return folder


class Bomb:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    "write",
    [
        lambda: saved(
            obs=np.concatenate(EPISODES["obs"]), acts=[0, 1, 2, 1, 0], indices=[2], infos=[Bomb()]
        ),
        lambda: saved(obs=np.arange(5.0)[:, None], actions=[0, 1, 2, 1, 0]),
        lambda: saved(Observations=np.arange(5)[:, None], Actions=[[0.0], [1], [2], [1], [0]]),
        lambda: dataset(EPISODES),
        lambda: dataset(EPISODES, "parquet"),
    ],
    ids=["imitation", "plain", "loosely typed", "arrow", "parquet"],
)
def test_every_layout_pairs_each_action_with_its_observation(write):
    obs, actions = load_demos(write(), VECTORS, CHOICES).take(np.arange(5))
    assert obs.ravel().tolist() == [0, 1, 2, 3, 4]
    assert actions.tolist() == [0, 1, 2, 1, 0]
    assert not Path("unpickled").exists()


def test_a_datasets_images_come_out_as_bytes():
    frames = np.random.default_rng(0).integers(256, size=(3, 6, 8, 3))
    space = gym.spaces.Box(0, 255, (3, 6, 8), np.uint8)
    obs, _ = load_demos(dataset({"obs": [frames.tolist()], "acts": [[0, 1]]}), space, CHOICES).take(
        np.arange(2)
    )
    assert obs.dtype == np.uint8
    assert np.array_equal(obs, frames[:2])


@pytest.mark.parametrize("pixel", [-1, 256])
def test_a_pixel_that_is_no_byte_does_not_wrap_around(pixel):
    folder = dataset({"obs": [[[0], [0]], [[0], [pixel]]], "acts": [[0], [1]]})
    with pytest.raises(ScriptError, match=f"{pixel}.*from 0 to 255"):
        load_demos(folder, gym.spaces.Box(0, 255, (1,), np.uint8), CHOICES)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(obs=np.zeros((2, 4)), actions=[0, 1]), r"shape \(4,\), and the env's are \(1,\)"),
        (
            dict(obs=np.zeros((2, 1)), actions=np.zeros((2, 2))),
            r"shape \(2,\), and the env's are \(\)",
        ),
        (dict(obs=np.zeros((2, 1)), actions=[0, 3]), "from 0 to 3.*from 0 to 2"),
        (dict(obs=np.zeros((2, 1)), actions=[0.5, 1]), "whole numbers"),
        (dict(obs=np.zeros((3, 1)), actions=[0, 1]), "3 rows, for 2 actions"),
        (dict(obs=[[np.nan]], actions=[0]), "not finite"),
        (dict(obs=np.zeros((0, 1)), actions=[]), "no steps"),
        (dict(states=[1]), "holds states"),
        (dict(obs=[Bomb()], actions=[0]), "pickled"),
        (dict(obs=np.zeros((4, 1)), acts=[0, 1], indices=[5]), "indices"),
    ],
)
def test_misfits_are_refused_by_name(arrays, message):
    with pytest.raises(ScriptError, match=message):
        load_demos(saved(**arrays), VECTORS, CHOICES)


def test_a_cut_off_file_is_refused():
    path = saved(obs=np.zeros((99, 1)), actions=np.zeros(99))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ScriptError, match="not a complete npz"):
        load_demos(path, VECTORS, CHOICES)


def test_the_hash_follows_the_contents():
    hashes = [
        load_demos(saved(obs=[[x]], actions=[0]), VECTORS, CHOICES).digest() for x in (1, 1, 2)
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_recording_writes_imitations_layout_and_never_overwrites(capsys):
    args = record.Args(env_id="Dies-v0", expert="random", episodes=2)
    assert record.record(args) == 6
    assert "mean return: 6.00" in capsys.readouterr().out
    with np.load("demos.npz") as file:
        assert file["obs"].ravel().tolist() == [0, 1, 2, 3] * 2
        assert (file["indices"].tolist(), file["terminal"].tolist()) == ([3], [True, True])
    with pytest.raises(ScriptError, match="--overwrite"):
        record.record(args)


@pytest.mark.parametrize("script", [ppo, ppg])
def test_our_expert_plays_with_its_statistics(script):
    folder, _ = train(
        script, "CartPole-v1", total_timesteps=12_000, learning_rate=2e-3, norm_obs=True
    )
    assert record.record(record.Args(expert=str(folder), episodes=4, deterministic=True)) > 200


def test_an_sb3_expert_plays_with_its_statistics_and_not_without():
    envs = VecNormalize(make_vec_env("Pendulum-v1"))
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    model.save("expert.zip")
    args = record.Args(env_id="Pendulum-v1", expert="expert.zip", episodes=1, deterministic=True)
    with pytest.raises(ScriptError, match="--vecnormalize"):
        record.record(args)
    envs.save("vecnormalize.pkl")
    record.record(args)
    with np.load("demos.npz") as file:
        expected, _ = model.predict(envs.normalize_obs(file["obs"][:-1]), deterministic=True)
        np.testing.assert_allclose(file["acts"], expected, atol=1e-6)


def test_any_sb3_algorithm_can_be_the_expert():
    DQN("MlpPolicy", "CartPole-v1", buffer_size=1, device="cpu").save("dqn.zip")
    assert record.record(record.Args(env_id="CartPole-v1", expert="dqn.zip", episodes=1)) >= 8
    with pytest.raises(ScriptError, match=r"Discrete.2.*Discrete.3"):
        record.record(record.Args(env_id="Acrobot-v1", expert="dqn.zip", overwrite=True))

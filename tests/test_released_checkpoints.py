"""Checkpoints and demonstrations that released versions wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from single_file_algos import bc, record

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).with_name("released")
RETURNS = json.loads((RELEASED / "59333b4/returns.json").read_text())


def play(expert, episodes, **settings):
    args = record.Args(expert=str(RELEASED / expert), episodes=episodes, deterministic=True)
    vars(args).update(settings)
    record.record(args)
    return np.load(args.out)


def test_ppg_plays_as_it_did():
    then, now = np.load(RELEASED / "demos.npz"), play("checkpoints/ppg.pt", 3)
    assert np.array_equal(then["acts"], now["acts"])


def test_ppo_plays_as_it_did_with_its_observation_statistics():
    assert play("checkpoints/ppo.pt", 1)["rews"].sum() == pytest.approx(-1295.16, abs=0.1)


def test_a_cloned_policy_plays_and_the_demonstrations_train():
    assert len(play("checkpoints/bc.zip", 2, env_id="CartPole-v1")["terminal"]) == 2
    args = bc.Args(demos=RELEASED / "demos.npz", total_timesteps=256, cuda=False)
    assert load_from_zip_file(bc.train(args) / "policy.zip")[1]["policy"]


@pytest.mark.parametrize("name", RETURNS)
def test_each_script_s_checkpoint_earns_the_return_that_it_did(name):
    env = {"env_id": "CartPole-v1"} if name.endswith(".zip") else {}
    played = play(f"59333b4/checkpoints/{name}", 2, **env)
    assert played["rews"].sum() == pytest.approx(RETURNS[name], abs=0.2)

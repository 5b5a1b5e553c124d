"""Whichever engine is installed. This file needs no torch, so CI runs it on Python 3.10 too."""

import importlib.util
import os
import sys
from dataclasses import dataclass

import imageio_ffmpeg
import numpy as np
import pytest

from single_file_algos.support.cli import ScriptError
from single_file_algos.support.envs import make_envs, reset
from single_file_algos.support.procgen import GAMES, env_threads
from tests.needs import need

pytestmark = pytest.mark.slow

ENGINE = "procgen" if sys.version_info < (3, 11) else "envpool"


@dataclass
class EnvArgs:
    env_id: str
    seed: int = 1
    distribution_mode: str = "easy"
    num_levels: int = 0
    start_level: int = 0


@pytest.fixture
def engine():
    need(importlib.util.find_spec(ENGINE), "the procgen extra")


def first_frames(**settings):
    args = EnvArgs(**{"env_id": "coinrun"} | settings)
    return reset(make_envs(args, 4), args.seed)


def test_every_game_starts_and_names_its_engine(engine):
    for game in GAMES:
        envs = make_envs(EnvArgs(game), 2)
        reset(envs, 1)
        obs, rewards, *_ = envs.step(np.array([0, 14]))
        assert envs.observation_space.contains(obs)
        assert rewards.shape == (2,)
        assert envs.metadata["engine"].startswith(f"{ENGINE} ")


def test_the_seed_and_the_flags_decide_the_levels(engine):
    frames = first_frames(seed=1)
    assert np.array_equal(frames, first_frames(seed=1))
    assert not {f.tobytes() for f in frames} & {f.tobytes() for f in first_frames(seed=2)}
    single = first_frames(num_levels=1)
    assert (single == single[0]).all()
    assert not np.array_equal(single, first_frames(num_levels=1, start_level=5))
    assert not np.array_equal(frames, first_frames(seed=1, distribution_mode="hard"))


def test_an_episode_ends_and_the_next_begins_in_one_step(engine):
    envs = make_envs(EnvArgs("starpilot", num_levels=1), 3)
    start = reset(envs, 1)[0].copy()
    rng, lengths, age = np.random.default_rng(0), [], 0
    for _ in range(600):
        obs, _, terminated, truncated, info = envs.step(np.array([4, *rng.integers(15, size=2)]))
        age += 1
        for env in np.flatnonzero(terminated | truncated):
            assert np.array_equal(obs[env], start)
            assert not np.array_equal(info["final_obs"][env], start)
            if env == 0:
                lengths, age = [*lengths, age], 0
    # The same actions on the same level: an extra reset row would lengthen all but the first.
    assert len(lengths) > 1
    assert len(set(lengths)) == 1


@pytest.mark.parametrize(("share", "threads"), [("", 12), ("3", 3), ("99", 64), ("0", 1)])
def test_the_envs_get_a_thread_for_each_core_of_the_run(share, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    assert env_threads(64) == threads


def test_video(engine, tmp_path):
    envs = make_envs(EnvArgs("starpilot"), 1, tmp_path)
    reset(envs, 1)
    for _ in range(9):
        envs.step(np.array([4]))
    envs.close()
    assert imageio_ffmpeg.count_frames_and_secs(str(tmp_path / "episode-0.mp4"))[0] == 10


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "procgen", None)
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ScriptError, match=r"pip install '\.\[procgen\]'"):
        make_envs(EnvArgs("starpilot"), 1)


def test_a_missing_system_library_gives_the_command(monkeypatch, tmp_path):
    (tmp_path / f"{ENGINE}.py").write_text("raise ImportError('libQt5Gui.so.5: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, ENGINE, raising=False)
    with pytest.raises(ScriptError, match=r"libQt5Gui.*apt-get install lib"):
        make_envs(EnvArgs("starpilot"), 1)

"""Each suggestion in an error message works when pasted, and never widens the selection."""

import json
import random
import re
import shlex

import pytest

from harness import UserError
from tests.harness.made_up import METRIC
from tests.harness.project import curvediff, report
from tests.harness.sources.files import csv, read, written

NAMES = (
    *("{a}_{e}_{s}_20260304102015", "{e}/{a}/seed{s}", "{a}/{e}_{s}", "{e}/{a}_{s}00"),
    *("{e}__{a}__{s}__1700000000", "{a} {e}/2026-03-0{s}_10-20-15", "{e}/lr0.{s}_{a}", "{a}&{s}%"),
)
SETTINGS = (
    *(None, {}, {"seed": 1}, {"lr": [0.1, 0.2]}, {"layers": [[64, 64], None]}),
    *({"exp_name": ["a_seed1", "b & c"], "seed": 1}, {"note": ["x", "x", "y"], "env": "E"}),
)


def make_runs(rng):
    """Write runs that score their own number, and return a side that selects those below 100."""
    name, settings = rng.choice(NAMES), rng.choice(SETTINGS)
    algorithms = rng.sample(["ppo", "dqn", "mine"], rng.randint(1, 2))
    envs = rng.sample(["Hop-v0", "Ant-v4", "walker"], rng.randint(1, 2))
    places = sorted({name.format(a=a, e=e, s=s) for a in algorithms for e in envs for s in (1, 2)})
    has_labels = rng.random() < 0.3
    for prefix, first in (("ours_", 0), ("theirs_", 100)):
        for number, place in enumerate(places, first):
            rows = [(step, number, label) for label in "ab"[: 1 + has_labels] for step in (1, 2, 3)]
            csv(f"logs/{prefix}{place}/progress.csv", f"step,{METRIC},variant", rows)
            own = {
                k: rng.choice(v) if isinstance(v, list) else v for k, v in (settings or {}).items()
            }
            if settings is not None:
                written(f"logs/{prefix}{place}/config.json", json.dumps(own | {"who": prefix}))
    return rng.choice(["logs/ours_*", "logs?who=ours_"][: 1 + (settings is not None)])


def follow(source, options, earlier):
    """Try every suggestion in an error, and then the suggestions of any errors that result."""
    try:
        curves = read(source, **options).values()
    except UserError as error:
        message = str(error)
    else:
        assert curves
        assert all(curve[1][0] < 100 for curve in curves), source
        return 0
    cause = message.replace(source, "").partition(". ")[0]
    assert cause not in earlier, message
    sides = re.findall(r"(?:such as|as in|say so with|environments, use) ('[^']*')", message)
    answers = [(shlex.split(text)[0], options) for text in sides]
    answers += [(source, {"restarts": how}) for how in re.findall(r"--restarts (\w+)", message)]
    assert answers, message
    return 1 + sum(follow(*answer, [*earlier, cause]) for answer in answers)


def test_suggested_sides(tmp_path, monkeypatch):
    refusals = 0
    for seed in range(25):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        refusals += follow(make_runs(random.Random(seed)), {}, [])
    assert refusals > 25


def test_the_suggested_score_range():
    for name, floor in (("old", 0.01), ("new", 0.02)):
        rows = [("A 1", s, t, floor + s / 1e4 + 2 * (t < 2)) for s in (1, 2, 3) for t in range(20)]
        csv(f"{name}.csv", "env_id,seed,step,loss", rows)
    command = "compare", "old.csv", "new.csv", "--metric", "loss", "--out", "out"
    flags = re.search("`compare (.*) LOW HIGH`", curvediff(*command, expect=1))[1]
    curvediff(*command, *shlex.split(flags), 0, 2)
    assert report()["envs"][0]["final"]["relative"] == pytest.approx(0.005)

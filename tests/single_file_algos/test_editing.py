"""The scripts are there to be copied and changed."""

import ast
import dataclasses
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmark.patches import PATCHES
from single_file_algos import bc, gail, ppg, ppo, ppo_batched, record
from tests.single_file_algos.test_seeds import BRIEF
from tests.single_file_algos.training import learning, train, weights_in

pytestmark = pytest.mark.slow


def edited(script, old, new, monkeypatch):
    source = Path(script.__file__).read_text()
    assert old in source
    Path("edited.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("single_file_algos.edited", "edited.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("script", [ppo, ppg], ids=["ppo", "ppg"])
@pytest.mark.parametrize(
    "layers", ["nn.ReLU()", "nn.SiLU(inplace=True)", "nn.LayerNorm(64), nn.Linear(64, 64)"]
)
def test_an_edited_network_both_acts_and_learns(script, layers, monkeypatch):
    changed = edited(script, "nn.Tanh()", layers, monkeypatch)
    # While the weights stand still, the policy that acted is the one in the loss: the KL is zero.
    before, after = (
        train(s, "Pendulum-v1", learning_rate=0, **BRIEF)[1] for s in (script, changed)
    )
    assert learning(after) != learning(before)
    assert abs(after["losses/approx_kl"].values).max() < 1e-7

    start, end = (
        weights_in(train(changed, "CartPole-v1", learning_rate=rate, **BRIEF)[0])
        for rate in (0, 1e-3)
    )
    assert [name for name in start if torch.equal(start[name], end[name])] == ["log_std"]


def test_another_optimizer_takes_adams_place_and_is_annealed(monkeypatch):
    adam = "Adam(\n        agent.parameters(), rate, eps=1e-5, fused=True, capturable=args.compile"
    changed = edited(ppo, adam, "SGD(agent.parameters(), 0.0", monkeypatch)
    settings = BRIEF | dict(total_timesteps=1, num_minibatches=1, update_epochs=1)
    start, end = (
        weights_in(train(changed, "CartPole-v1", learning_rate=r, max_grad_norm=0.1, **settings)[0])
        for r in (0, 2)
    )
    moved = torch.cat([(end[name] - start[name]).flatten() for name in start])
    assert moved.norm().item() == pytest.approx(2 * 0.1, rel=1e-4)


def test_the_benchmarks_patches_fit():
    for patch in PATCHES:
        ast.parse(patch.apply(Path(ppo.__file__).read_text()))


@pytest.mark.parametrize("patch", [p for p in PATCHES if p.is_bug], ids=lambda patch: patch.name)
def test_each_of_the_benchmarks_bugs_changes_what_is_learned(patch, monkeypatch):
    changed, settings = edited(ppo, patch.old, patch.new, monkeypatch), dict(learning_rate=0.05)
    before, after = (train(s, "SignStart-v0", **BRIEF, **settings)[1] for s in (ppo, changed))
    assert learning(before) != learning(after)


@pytest.mark.parametrize(
    "script", [ppo, ppo_batched, ppg, bc, gail, record], ids=lambda s: s.__name__[18:]
)
def test_a_script_declares_all_of_its_flags(script):
    tree = ast.parse(Path(script.__file__).read_text())
    (args,) = (node for node in tree.body if getattr(node, "name", "") == "Args")
    declared = [line.target.id for line in args.body if isinstance(line, ast.AnnAssign)]
    assert declared == [field.name for field in dataclasses.fields(script.Args)]
    assert declared[:2] == ["env_id", "seed"]


def test_copies_beside_support_run_without_curvediff():
    folder, names = Path("my copy.v2"), ["bc", "gail", "ppg", "ppo", "ppo_batched"]
    shutil.copytree(Path(ppo.__file__).with_name("support"), folder / "support")
    for name in [*names, "record"]:
        shutil.copy(Path(ppo.__file__).with_name(f"{name}.py"), folder)
    code = f"""import runpy, sys
sys.modules.update(single_file_algos=None, harness=None)  # as if they were not installed
sys.path[0] = "{folder}"  # as Python does for a file that it starts
sys.argv[1:] = "--env-id CartPole-v1 --expert random --episodes 1".split()
runpy.run_path("{folder}/record.py", run_name="__main__")
for name in {names}:
    sys.argv[1:] = ["--total_timesteps", "1", "--num-envs", "1"]
    sys.argv += ["--demos", "demos.npz"] if name in ("bc", "gail") else []
    runpy.run_path(f"{folder}/{{name}}.py", run_name="__main__")"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert sorted(run.name.split("__")[1] for run in Path("runs").iterdir()) == names

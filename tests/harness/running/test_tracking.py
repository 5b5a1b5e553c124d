"""Launched runs and Weights & Biases, with the real client against a loopback server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.base.runs import short_tag
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side
from tests.harness.made_up import METRIC
from tests.harness.project import git
from tests.harness.running.test_batches import BATCH_TRAINER
from tests.harness.wandb_server import KEY, URL, logged_in_server

pytestmark = pytest.mark.slow

ONE = ("--env-ids", "A", "--num-seeds", "1")

LOGGING_SCRIPT = """
import wandb
wandb.init(project="curvediff", tags=["its-own"])
for step in range(1, 11):
    wandb.log({"charts/episodic_return": step * step, "global_step": 10 * step})
"""
SYNCING_SCRIPT = """
import sys, wandb
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer import event_file_writer
wandb.tensorboard.patch(root_logdir="runs/mine")
wandb.init(project="curvediff", config={"env_id": sys.argv[2], "seed": int(sys.argv[4])})
writer = event_file_writer.EventFileWriter("runs/mine")
for episode in range(6):
    value = {"tag": "charts/episodic_return", "simple_value": 10 * episode + 10}
    writer.add_event(Event(wall_time=1, step=episode // 2 + 1, summary={"value": [value]}))
writer.close()
wandb.finish()
"""
PRINTING_HOOK = "print(*(os.getenv(f'WANDB_{name}') for name in ('MODE', 'BASE_URL', 'TAGS')))"


@pytest.fixture
def server(monkeypatch):
    with logged_in_server(monkeypatch) as server:
        yield server


def wandb_command(*words):
    subprocess.run([sys.executable, "-m", "wandb", *words], check=True, timeout=120)


def printed(project):
    return (project.store.folder(project.runs[-1].id) / "output.log").read_text().split()


def test_each_seed_of_each_command_is_tracked_and_comes_back_identical(
    project, server, monkeypatch
):
    Path("batch.py").write_text(BATCH_TRAINER)
    commands = 'ppo = "python train.py"\ndqn = "python batch.py {env_id} {seeds}"'
    Path("suite.toml").write_text(f'env_ids = ["A"]\nnum_seeds = 2\n[commands]\n{commands}')
    project.commit("two commands")
    long = "x" * 80
    monkeypatch.setenv("WANDB_TAGS", "mine,")
    monkeypatch.setenv("WANDB_RUN_ID", "left-over")
    monkeypatch.setenv("GITHUB_REF", "refs/pull/12/merge")
    output = project.launch("--track", "--tag", long, "--wandb-project-name", "p", "--workers", "1")
    assert "A 1 2" in project.started
    assert "did not reach" not in output
    shared = {git("rev-parse", "--short=7", "HEAD"), "pr-12", short_tag(long), "mine"}
    own = [(*set(run["tags"]) - shared, run["config"]["seed"]) for run in server.runs.values()]
    assert sorted(own) == [(f"command:{name}", s) for name in ("dqn", "ppo") for s in (1, 2)]
    assert all(shared < set(run["tags"]) for run in server.runs.values())
    assert len(short_tag(long)) == 64
    assert short_tag(long) != short_tag(long + "x")
    assert len({run["group"] for run in server.runs.values()}) == 2
    assert {(run["project"], run["state"]) for run in server.runs.values()} == {("p", "finished")}

    monkeypatch.delenv("WANDB_RUN_ID")
    envs = harness.compare(f"wandb://team/p?tag={long}&tag=pr-12", long).envs
    assert sorted((env.case, env.verdict) for env in envs) == [
        ("dqn/A", "identical"),
        ("ppo/A", "identical"),
    ]
    monkeypatch.setenv("WANDB_MODE", "offline")  # This only skips the login check.
    assert "4 runs from an earlier launch" in project.launch("--track", "--tag", long)


def test_our_ppo_logs_live_with_episodes_that_end_together_and_videos(project, server):
    command = "python -m single_file_algos.ppo --total-timesteps 2048 --capture-video"
    command += " --num-envs 16 --num-steps 16"
    project.launch("--command", command, "--env-ids", "CartPole-v1", *ONE[2:], "--track", "--tag=t")
    (run,) = server.runs.values()
    steps = [row["global_step"] for row in run["history"] if METRIC in row]
    assert len(set(steps)) < len(steps)
    assert run["config"]["num_envs"] == 16
    assert "curvediff_command" not in run["config"]  # The script logged this run itself.
    assert any(name.endswith(".mp4") for name in run["files"])
    assert harness.compare(URL + "t", "t").verdict == "identical"


def test_a_script_that_syncs_tensorboard_keeps_its_episodes_that_end_together(
    project, server, tmp_path
):
    Path("train.py").write_text(SYNCING_SCRIPT)
    project.launch("--tag", "t", *ONE)
    (run,) = server.runs.values()
    assert [row[METRIC] for row in run["history"] if METRIC in row] == [20, 40, 60]

    def returns(cache):
        (read,) = load_side(URL + "t", "", ReadOptions(cache=cache)).runs
        return read.series([METRIC])[METRIC].values.tolist()

    server.fault = lambda operation: operation == "RunFiles" and 403
    assert returns(tmp_path) == [20, 40, 60]
    server.fault = lambda _: None
    assert returns(tmp_path) == [10, 20, 30, 40, 50, 60]  # the refusal was not cached

    (name,) = (name for name in run["files"] if "tfevents" in name)
    for upload in (run["files"][name][:-120], b"damaged" + run["files"][name]):
        run["files"][name] = upload
        assert returns(None) == [20, 40, 60]


def test_a_script_that_only_calls_wandb_log_needs_no_account(project, server):
    Path("train.py").write_text(LOGGING_SCRIPT)
    project.launch("--tag", "t", *ONE, env=os.environ | {"WANDB_API_KEY": ""})
    assert not server.operations
    assert harness.load("t").value.tolist() == [step * step for step in range(1, 11)]

    # Once it is synced, --track makes no copy, but adds what the script left out.
    wandb_command("sync", *Path().glob(".curvediff/runs/*/wandb/offline-run-*"))
    project.launch("--tag", "t", "--track", "--no-auto-tag", *ONE)
    (run,) = server.runs.values()
    assert (run["tags"], run["config"]["seed"]) == (["its-own", "t"], 1)
    assert harness.compare(URL + "t", "t").verdict == "identical"


def test_after_wandb_offline_nothing_leaves_and_runs_sync_later(project, server):
    wandb_command("offline")
    project.hook(PRINTING_HOOK)
    assert "did not reach" not in project.launch("--track", "--tag", "later", *ONE)
    assert printed(project)[0] == "offline"
    assert not server.operations
    assert "W&B has" not in project.launch("--track", "--tag", "later", *ONE)
    Path("wandb/settings").unlink()
    (folder,) = Path().glob(".curvediff/runs/*/wandb/offline-run-*")
    wandb_command("sync", folder)
    assert harness.compare(URL + "later", "later").verdict == "identical"


@pytest.mark.parametrize("place", ["wandb", ".wandb", "$WANDB_CONFIG_DIR"])
def test_after_wandb_disabled_nothing_leaves(project, server, place):
    settings = Path(os.path.expandvars(place), "settings")
    settings.parent.mkdir()
    settings.write_text("[default]\nmode = disabled\n")
    project.hook(PRINTING_HOOK)
    project.launch("--track", "--tag", "t", "--auto-tag", "False", *ONE)
    assert printed(project) == ["disabled", server.url, "t"]
    assert not server.operations


def test_the_client_is_asked_for_a_login_before_any_run(project, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "short")
    assert "WANDB_API_KEY invalid" in project.launch("--track", expect=2)
    assert "commas" in project.launch("--track", "--tag", "a,b", expect=2)
    assert not project.started

    # What `wandb login --host` leaves, for a self-hosted server.
    monkeypatch.setenv("WANDB_API_KEY", "")
    settings = Path(os.environ["WANDB_CONFIG_DIR"], "settings")
    settings.parent.mkdir(exist_ok=True)
    settings.write_text(f"[default]\nbase_url = {server.url}\n")
    monkeypatch.delenv("WANDB_BASE_URL")
    host = server.url.removeprefix("http://")
    Path(os.environ["NETRC"]).write_text(f"machine {host} login user password local-{KEY}\n")
    project.hook(PRINTING_HOOK)
    project.launch("--command", "sh -c 'python train.py --seed {seed}' --track", *ONE)
    assert printed(project)[:2] == ["None", server.url]
    assert not server.operations


def test_a_live_run_that_did_not_arrive_is_reported_and_uploaded_later(project, server):
    Path("train.py").write_text(LOGGING_SCRIPT)

    def refuse_data(operation):
        for run in server.runs.values():
            run["state"] = "crashed"  # W&B gives this state to a run that stops reporting.
        return operation == "stream" and 403

    server.fault = refuse_data
    assert "1 run did not reach W&B" in project.launch("--track", "--tag", "t", *ONE)
    assert [(run.status, run.uploaded) for run in project.runs] == [("finished", False)]
    server.fault = lambda _: None
    assert "W&B" not in project.launch("--track", "--tag", "t", *ONE)
    assert [run.uploaded for run in project.runs] == [True]
    assert harness.compare(URL + "t", "t").verdict == "identical"

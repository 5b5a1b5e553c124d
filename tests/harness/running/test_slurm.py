"""The Slurm executor, against a real Slurm."""

import getpass
import os
import signal
import subprocess
from pathlib import Path

import pytest

import harness
from harness.running.executors.slurm_commands import task_of
from tests.harness.conftest import ROOT
from tests.harness.project import CURVEDIFF, curvediff, report, wait_until
from tests.harness.running.test_batches import BATCH_TRAINER, SUITE
from tests.harness.slurm_cluster import Site, slurm

pytestmark = pytest.mark.slow

SLURM = ("--executor", "slurm")
ONE = (*SLURM, "--env-ids", "A", "--num-seeds", "1")


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def config(site):
    return site.add_cluster()


@pytest.fixture(scope="module", autouse=True)
def launcher_out_of_time(site, tmp_path_factory):
    """Start a job that exceeds its time limit. Slurm takes 30 s to notice, so other tests go on."""
    script = "scontrol update JobId=$SLURM_JOB_ID EndTime=now+2; sleep 200"
    flags = (*ONE, "--slurm-time", "5", "--tag", "t", "--command", f"sh -c '{script}'")
    env = dict(PATH=os.environ["PATH"], PYTHONPATH=str(ROOT), SLURM_CONF=site.add_cluster("timed"))
    with subprocess.Popen(
        [*CURVEDIFF, "launch", *flags],
        cwd=tmp_path_factory.mktemp("timed"), env=env, stdout=subprocess.PIPE, text=True,
    ) as launcher:  # fmt: skip
        yield launcher
        subprocess.run(["scancel", "--user", getpass.getuser()], env=env, check=True)


@pytest.fixture(autouse=True)
def cluster(config, project, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", config)
    yield
    slurm("scancel", "--user", getpass.getuser())
    wait_until(lambda: not slurm("squeue", "-h"))


def held_launch(project, *flags):
    release = project.hold()
    launcher = project.start("launch", "suite.toml", *flags)
    wait_until(lambda: project.started)
    return launcher, release


def test_a_split_sweep_runs_the_submitted_code_after_the_user_has_left(project, monkeypatch):
    secret = "s3cr3t" * 8
    monkeypatch.setenv("WANDB_API_KEY", secret)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    project.hook(
        "assert os.environ['OMP_NUM_THREADS'] == '2' and 'CUDA_VISIBLE_DEVICES' not in os.environ"
    )
    flags = (
        *SLURM,
        "--slurm-cpus",
        "2",
        "--slurm-memory",
        "100M",
        "--slurm-time",
        "7",
        "--slurm-max-parallel",
        "3",
        "--slurm-options=--comment=extra",
    )
    launcher, release = held_launch(project, *flags)
    wait_until(lambda: len(project.started) == 3)
    launcher.send_signal(signal.SIGINT)
    assert "The jobs keep running" in launcher.communicate()[0]
    assert slurm("squeue", "-hr", "-o%C %m %l %k").splitlines() == ["2 100M 7:00 extra"] * 6
    assert len(slurm("squeue", "-ht", "running").splitlines()) == 3
    project.edit(LEVEL=5)
    release()
    wait_until(lambda: project.statuses() == ["finished"] * 6)
    project.edit(LEVEL=100)
    assert "0 runs to do" in project.launch(*flags)
    assert len({task_of(run)[0] for run in project.runs}) == 2
    assert harness.compare("HEAD", "HEAD").envs[0].after.scores[:, 0].min() > 90
    files = [path for path in project.store.root.rglob("*") if path.is_file()]
    assert not [path for path in files if secret.encode() in path.read_bytes()]
    assert not list((project.store.root / "code").iterdir())


def test_each_job_sees_its_own_gpu_and_the_users_variables_with_cleanrls_flags(
    project, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")  # the trainer needs $TRAINER_CONTROL
    monkeypatch.setenv("SBATCH_WAIT", "1")
    project.hook("print(os.environ['CUDA_VISIBLE_DEVICES'])")
    flags = (*SLURM, "--env-ids", "A", "--num-seeds", "2", "--slurm-gpus-per-task", "1")
    flags += ("--slurm-total-cpus", "3", "--slurm-ntasks", "1", "--workers", "2")
    launcher, release = held_launch(project, *flags)
    wait_until(lambda: len(project.started) == 2)
    assert slurm("squeue", "-h", "-o%C") == "3\n3"
    release()
    assert launcher.wait(60) == 0
    logs = [(project.store.folder(run.id) / "output.log").read_text() for run in project.runs]
    assert sorted(logs) == ["0\n", "1\n"]


def test_the_users_filters_and_a_percent_sign_lose_no_job(project, monkeypatch, tmp_path):
    monkeypatch.setenv("CURVEDIFF_STORE", str(tmp_path / "a%j" / "store"))
    project.hook("time.sleep(2)")
    project.launch(*ONE, env=os.environ | {"SQUEUE_PARTITION": "urgent"})
    assert project.statuses() == ["finished"]
    assert (project.store.folder(project.runs[0].id) / "slurm.log").exists()


def test_waiting_jobs_keep_their_tag_from_other_code(project):
    launcher = project.start("launch", "suite.toml", *ONE, "--tag", "t", "--slurm-options=--hold")
    assert any("its reason: JobHeldUser" in line for line in launcher.stdout)
    launcher.kill()
    launcher.communicate()
    project.edit(LEVEL=5)
    assert "curvediff cancel t" in project.launch(*ONE, "--tag", "t", expect=2)
    curvediff("cancel", "t")
    project.launch(*ONE, "--tag", "t")


def test_a_kill_just_before_submission_costs_no_attempt(project, tmp_path):
    (tmp_path / "sbatch").write_text("#!/bin/sh\nkill -9 $PPID")
    (tmp_path / "sbatch").chmod(0o755)
    project.launch(*ONE, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, expect=-9)
    project.launch(*ONE, "--retries", "0")
    assert project.statuses() == ["finished"]


def test_the_same_command_reattaches_after_a_kill(project):
    launcher, release = held_launch(project, *ONE)
    launcher.kill()
    launcher.communicate()
    assert "--executor slurm" in project.launch(*ONE[2:], expect=2)
    again = project.start("launch", "suite.toml", *ONE)
    assert "1 run to do" in again.stdout.readline()
    release()
    assert again.wait(60) == 0
    assert project.started == ["A 1"]


@pytest.mark.parametrize(
    "cancel",
    [lambda: curvediff("cancel"), lambda: slurm("scancel", "--user", getpass.getuser())],
    ids=["ours", "scancel"],
)
def test_cancelling_running_and_waiting_jobs(project, cancel):
    flags = ("--env-ids", "A", "--slurm-max-parallel", "1", "--slurm-options=--error=/dev/null")
    launcher, _ = held_launch(project, *SLURM, *flags)
    cancel()
    assert launcher.wait(60) == 4
    assert project.statuses() == ["cancelled"] * 3


def test_a_preempted_run_is_tried_again(project):
    launcher, release = held_launch(project, *ONE)
    slurm("sbatch", "-p", "urgent", "-c", "8", "-o", "/dev/null", "--wrap", "true")
    wait_until(lambda: "preempted" in project.statuses())
    release()
    assert launcher.wait(60) == 0
    assert [run.status for run in project.runs] == ["preempted", "finished"]


def test_a_job_that_vanishes_is_lost(project):
    project.hook("os.kill(os.getppid(), 9); exit()")
    assert "left no result" in project.launch(*ONE, "--retries", "0", expect=4)
    assert project.statuses() == ["lost"]


def test_an_impossible_request_is_reported_and_can_be_corrected(project):
    for flags, words in (
        ("--slurm-cpus 99", "PartitionConfig"),
        ("--slurm-partition small --slurm-memory 200M", "can never start"),
        ("--slurm-partition nope", "invalid partition"),
    ):
        assert words in project.launch(*ONE, *flags.split(), expect=2)
    project.launch(*ONE)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--slurm-template-path=a.slurm_template", "--slurm-partition"),
        ("--slurm-ntasks=2", "--slurm-options=--ntasks=2"),
        ("--slurm_nodes=3", "--slurm-options=--nodes=3"),
        ("--slurm-options=--wait", "Remove it from the Slurm options"),
    ],
)
def test_a_flag_that_cannot_work_is_explained(project, flag, words):
    assert words in project.launch(*ONE, flag, expect=2)


def test_retries_run_side_by_side_within_max_parallel(project):
    project.hook(
        "if not (control / str(args.seed)).exists():\n"
        "    (control / str(args.seed)).touch(); time.sleep(args.seed / 2); os.kill(os.getpid(), 9)"
    )
    flags = (*SLURM, "--env-ids", "A", "--slurm-max-parallel", "2")
    launcher, release = held_launch(project, *flags)
    wait_until(lambda: project.statuses() == ["killed"] * 3 + ["queued"] + ["running"] * 2)
    assert slurm("squeue", "-hr", "-t", "running,pending", "-o%T") == "RUNNING\nRUNNING"
    release()
    assert launcher.wait(60) == 0


def test_a_check_in_batches_of_seeds_comes_to_a_verdict(project):
    Path("train.py").write_text(BATCH_TRAINER)
    Path("suite.toml").write_text(SUITE)
    project.commit("batches")
    project.edit(LEVEL=50)
    curvediff("check", "suite.toml", "--base", "main", "--out", "out", *SLURM, expect=1)
    assert report()["envs"][0]["after"]["seeds"][:3] == [1, 2, 3]
    assert len({run.handle for run in project.runs}) < len(project.runs)


def test_a_time_limit(launcher_out_of_time):
    output = launcher_out_of_time.communicate(timeout=120)[0]
    assert output.count("reached Slurm's time limit") == 1
    assert launcher_out_of_time.returncode == 4


def test_a_pair_in_lockstep_is_one_job(project):
    project.edit(LEVEL="50 + 50")
    project.hook("print(os.environ['SLURM_JOB_ID'], file=(control / 'jobs').open('a'))")
    flags = ("--base", "main", "--env-ids", "A", "--expect", "same", "--out", "out")
    curvediff("check", "suite.toml", *SLURM, *flags)
    jobs = (project.control / "jobs").read_text().split()
    assert (report()["verdict"], len(jobs), len(set(jobs))) == ("identical", 6, 3)

"""Submission limits and --clusters, against two real Slurm clusters with accounting."""

import getpass
import time

import pytest

from tests.harness.project import curvediff, wait_until
from tests.harness.slurm_cluster import Site, slurm

pytestmark = pytest.mark.slow

LAUNCH = ("launch", "suite.toml", "--executor", "slurm", "--env-ids", "A")


@pytest.fixture(scope="module")
def configs():
    with Site() as site:
        site.add_accounting()
        yield {
            "near": site.add_cluster("near"),
            "far": site.add_cluster("far"),
            "tiny": site.add_cluster("tiny", "MaxJobCount=3"),
        }


@pytest.fixture(autouse=True)
def near(configs, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", configs["near"])


def limit_jobs(count):
    user = ("user", getpass.getuser(), "cluster=near")
    slurm("sacctmgr", "-i", "modify", *user, "set", f"MaxSubmitJobs={count}")
    wait_until(lambda: f"MaxSubmitJobs={count}(" in slurm("scontrol", "show", "assoc_mgr"))


def test_at_the_users_limit_what_fits_is_submitted_and_the_rest_follows(project):
    limit_jobs(2)
    release = project.hold()
    launcher = project.start(*LAUNCH)
    assert any("(AssocMaxSubmitJobLimit). 1 job will be" in line for line in launcher.stdout)
    assert len(slurm("squeue", "-hr").splitlines()) == 2
    release()
    assert launcher.wait(60) == 0
    assert (project.statuses(), len(project.started)) == (["finished"] * 3, 3)

    limit_jobs(0)
    assert "refuses all your jobs" in curvediff(*LAUNCH, "--num-seeds", "4", expect=2)


def test_at_the_clusters_limit_the_launcher_says_so_and_lets_its_jobs_run(
    project, configs, monkeypatch
):
    monkeypatch.setenv("SLURM_CONF", configs["tiny"])
    launcher = project.start(*LAUNCH, "--num-seeds", "4")
    assert any("accepts no more jobs for now (MaxJobCount)" in line for line in launcher.stdout)
    wait_until(lambda: "finished" in project.statuses())  # A job needs the store's lock to finish.
    curvediff("cancel")
    assert launcher.wait(60) == 4


def test_jobs_on_another_cluster_are_watched_and_cancelled_there(project):
    project.hold()
    flags = ("--num-seeds", "2", "--slurm-max-parallel", "1", "--slurm-options=-M far")
    launcher = project.start(*LAUNCH, *flags)
    wait_until(lambda: project.started)
    time.sleep(1.5)  # Give the launcher time to poll the jobs.
    assert project.statuses() == ["queued", "running"]
    assert not slurm("squeue", "-h")
    curvediff("cancel")
    assert not slurm("squeue", "-h", "-M", "far", "-t", "pending")
    assert launcher.wait(60) == 4
    assert project.statuses() == ["cancelled"] * 2

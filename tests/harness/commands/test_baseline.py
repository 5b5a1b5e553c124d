"""`baseline`, and what `check` makes of one."""

import os
import shutil
from pathlib import Path

import pytest

import harness
from tests.harness.project import curvediff, git

pytestmark = pytest.mark.slow


def baseline(*flags, expect=0):
    return curvediff("baseline", "--env-ids", "A", "--out", "out", *flags, expect=expect)


def test_a_baseline_resumes_extends_and_survives_a_refactor(project):
    said = baseline("--num-seeds", "3")
    assert project.started.count("A 1") == 2  # once more, to see whether it repeats
    assert "4 new runs, and 0 reused" in said
    assert Path("out/baseline.png").exists()
    assert not git("status", "--porcelain")
    assert "7 new runs, and 3 reused" in baseline("--num-seeds", "10")
    project.commit("a refactor", NOISE="2 - 1")
    assert "3 new runs, and 7 reused" in baseline("--num-seeds", "10")

    Path("suite.toml").write_text('command = "python train.py"\nenv_ids = ["A"]')
    project.edit(STREAM=1)
    result = harness.check()
    assert (result.verdict, result.runs) == ("pass", {"new": 8, "reused": 10})


def test_a_check_starts_on_a_seed_that_the_baseline_has(project):
    baseline("--num-seeds", "3", "--start-seed", "7")
    project.edit(NOISE="2 - 1")
    curvediff("check", "--env-ids", "A")
    assert sorted(project.started[4:]) == ["A 7", "A 8", "A 9"]


def test_a_failed_run_fails_the_baseline(project):
    project.hook("exit(1)", seed=2)
    assert "1 failed" in baseline("--num-seeds", "3", expect=4)


def test_a_script_that_is_not_pushed_costs_one_run_and_a_hint(project):
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    git("mv", "train.py", "newer.py")
    suite = Path("suite.toml")
    suite.write_text(suite.read_text().replace("train.py", "newer.py"))
    git("commit", "-qam", "a script")
    said = baseline(expect=4)
    assert "--ref HEAD" in said and "has no newer.py" in said
    assert project.statuses() == ["crashed"]
    baseline("--ref", "HEAD", "--num-seeds", "2")

    shutil.copy("newer.py", "..")
    flags = "--command", "python ../newer.py", "--env-ids", "A"
    assert "identical" in curvediff("check", "--base", "HEAD~1", *flags)


def test_launch_and_history_find_the_suite_from_below(project):
    Path("below").mkdir()
    os.chdir("below")
    curvediff("launch", "--env-ids", "A", "--num-seeds", "1")
    assert [run.spec.directory for run in project.runs] == ["."]
    Path("../suite.toml").write_text('command = "python other.py"\nenv_ids = ["A"]')
    assert "this suite's command" in curvediff("history", expect=2)

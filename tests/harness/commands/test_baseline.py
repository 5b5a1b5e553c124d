"""`baseline`, and what `check` makes of one."""

from pathlib import Path

import harness
from tests.harness.project import curvediff, git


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

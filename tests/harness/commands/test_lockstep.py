"""`check` in lockstep. Torch takes seconds to start, so probe/ has most of the cases."""

import signal
from pathlib import Path

import psutil
import pytest

import harness
from harness.base.errors import UserError
from tests.harness.probe.test_lockstep import LEARNER, REORDERED, STEP, edited
from tests.harness.project import TRAINER, curvediff, report, wait_until

SAME = ("--expect", "same")


def check(*flags, expect=0):
    return curvediff("check", "suite.toml", "--base", "main", "--out", "out", *flags, expect=expect)


def learner(project, *edits, before=()):
    Path("suite.toml").write_text('command = "python train.py"\nenv_ids = ["Pendulum-v1"]\n')
    Path("train.py").write_text(source := edited(LEARNER, before))
    project.commit("a learner")
    Path("train.py").write_text(edited(source, edits))


def test_rounding_passes_a_plain_check_and_no_run_in_lockstep_is_stored(project):
    learner(project, REORDERED)
    check("--max-seeds", "1")
    found = report()
    assert (found["verdict"], found["runs"]["new"]) == ("pass", 4)
    assert (found["computation"]["status"], found["computation"]["updates"]) == ("rounding", 24)
    assert [env["verdict"] for env in found["envs"]] == ["pass"]
    assert [run.spec.command for run in project.runs] == ["python train.py"] * 2
    trees = {run.spec.tree_hash for run in project.runs}
    assert any({run.spec.tree_hash, *run.reused_for} == trees for run in project.runs)
    check("--max-seeds", "1")
    assert (report()["verdict"], report()["runs"]["new"]) == ("pass", 0)


def test_a_plain_check_says_that_the_computation_changed(project):
    learner(project)
    check("--max-seeds", "1", "--head-args=--gamma 0.8", expect=3)
    assert "The computation changed at update 1 (env step 20)" in report()["sentence"]
    assert "args.gamma (0.9 → 0.8)" in Path("out/report.md").read_text()


def test_a_script_that_is_not_seeded_is_not_called_changed(project):
    learner(project, REORDERED, before=[("seed=args.seed)", "seed=None)")])
    check(*SAME, "--max-seeds", "1", expect=3)
    assert "does not repeat itself" in report()["sentence"]


def test_only_the_first_updates_are_compared_and_the_verdict_says_so(project):
    learner(project, ("args.gamma *", "(args.gamma if update < 11 else 0.5) *"))
    result = harness.check(base="main", max_seeds=1, expect="same", updates=10)
    assert (result.verdict, result.computation.updates) == ("pass", 10)
    assert "in the first 10 updates" in result.sentence


def test_a_side_that_is_killed_ends_both(project):
    learner(project, (STEP, STEP + "    update < 3 or os.kill(os.getpid(), 9)\n"))
    check(*SAME, "--max-seeds", "1", expect=4)
    assert report()["sentence"].startswith("The head was killed by signal 9")
    assert [failure["side"] for failure in report()["failures"]] == ["after"]


# The trainer has no torch, so these fall back on its logs.


@pytest.mark.parametrize(
    ("constants", "status", "says"),
    [
        (dict(LEVEL="50 + 50"), 0, "exactly the same in 4 runs"),
        (dict(LEVEL=99), 5, "the logged charts/episodic_return differs"),
        (dict(LEVEL=100.000001), 3, "may be rounding or a bug"),
        (dict(LEVEL="1 / 0"), 4, "The head crashed"),
    ],
)
def test_without_torch_the_logs_decide(project, constants, status, says):
    project.edit(**constants)
    check(*SAME, expect=status)
    assert says in report()["sentence"]
    assert report()["computation"]["status"] != "rounding"
    assert len(project.runs) == (status == 4)  # only a failure's logs are kept


def test_logs_that_never_repeat_cannot_tell(project):
    project.commit("unseeded", STREAM="random.random()")
    project.edit(LEVEL=101)
    check(*SAME, expect=3)
    assert report()["computation"]["status"] == "unknown"


def test_the_same_computation_does_not_pass_a_change_that_was_not_run(project):
    curvediff("check", "suite.toml", *SAME, expect=3)
    Path("train.py").write_text(TRAINER + "if args.seed < 0:\n    print('never')\n")
    check(*SAME)
    assert "untested" in report()["sentence"]
    check(*SAME, "--strict", expect=3)


def test_a_hang_ends_at_the_suite_s_timeout(project):
    project.edit(LEVEL="time.sleep(60)")
    check(*SAME, "--timeout", "0.5", expect=4)
    assert "The head reached its timeout" in report()["sentence"]


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
def test_a_pair_can_be_stopped_and_leaves_nothing(project, how):
    project.edit(LEVEL=99)
    project.hold()
    checker = project.start("check", "suite.toml", "--base", "main", *SAME)
    wait_until(lambda: len(project.started) >= 2)
    curvediff("cancel") if how == "cancel" else checker.send_signal(signal.SIGINT)
    assert checker.wait(30) == (4 if how == "cancel" else 130)
    assert not project.runs
    folders = (p.info["cwd"] or "" for p in psutil.process_iter(["cwd"]))
    assert not [folder for folder in folders if folder.startswith(f"{Path.cwd()}/.curvediff")]


def test_bisect_finds_the_first_commit_that_changed_the_computation(project):
    first = project.commit("0")
    commits = [project.commit(str(n), LEVEL=f"{100 + (n > 2)} + 0 * {n}") for n in range(1, 6)]
    said = curvediff("bisect", "suite.toml", first, "HEAD", *SAME, "--max-seeds", "1", expect=5)
    assert f"The first bad commit is {commits[2][:7]}" in said


def test_its_flags_are_checked_before_any_run(project):
    assert "Give it with --expect same" in check("--updates", "5", expect=2)
    assert "at least 1" in check(*SAME, "--updates", "0", expect=2)
    with pytest.raises(UserError, match="can only be `same`"):
        harness.check(expect="better")
    project.edit(LEVEL=99)
    assert "would start 8 runs" in check(*SAME, "--dry-run")
    assert not project.started

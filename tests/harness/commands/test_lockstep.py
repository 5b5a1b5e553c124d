"""`check` in lockstep. Torch takes seconds to start, so probe/ has most of the cases."""

import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import harness
from harness.base.errors import UserError
from tests.harness.probe.test_lockstep import (
    BACKWARD,
    LEARNER,
    REORDERED,
    STEP,
    before_training,
    edited,
)
from tests.harness.project import TRAINER, curvediff, report, wait_until

pytestmark = pytest.mark.slow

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
    result = report()
    assert (result["verdict"], result["runs"]["new"]) == ("pass", 4)
    assert (result["computation"]["status"], result["computation"]["updates"]) == ("rounding", 24)
    assert [env["verdict"] for env in result["envs"]] == ["pass"]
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


def test_a_result_for_one_seed_is_not_reused_for_three(project):
    learner(project, REORDERED, ("args.gamma *", "(args.gamma if args.seed == 1 else 0.5) *"))
    check("--max-seeds", "1")
    curvediff(
        "check",
        "suite.toml",
        "--base",
        "main",
        "--out",
        "out",
        "--min-seeds",
        "3",
        "--max-seeds",
        "3",
        expect=3,
    )
    computation = report()["computation"]
    assert (computation["status"], computation["first_difference"]["seed"] > 1) == ("changed", True)


def test_an_extra_draw_passes_with_aligned_generators(project):
    learner(project, (BACKWARD, "    torch.rand(1)\n" + BACKWARD))
    check(*SAME, "--max-seeds", "1")
    assert (report()["verdict"], report()["computation"]["random_streams"]) == ("pass", "aligned")


def test_the_cause_is_found_among_harmless_edits_and_clocks_are_no_evidence(project):
    clock = before_training("import time; speed = 1 / (time.time() % 1)")
    harmless = [REORDERED, ("rows", "lines"), ("import os", "import os  # a comment")]
    learner(project, *harmless, ("returns[t + 1]", "returns[t + 1] * 0.99"), before=[clock])
    check(*SAME, "--max-seeds", "1", expect=5)
    first = report()["computation"]["first_difference"]
    line = Path("train.py").read_text().splitlines()[int(first["where"].split(":")[1]) - 1].strip()
    assert (first["confirmed"], line) == (True, "returns[t] += args.gamma * returns[t + 1] * 0.99")
    assert "returns" in first["variables"] and "speed" not in first["variables"]
    markdown = Path("out/report.md").read_text()
    assert f"`{line}`" in markdown and "![The relative difference" in markdown


def test_a_gradient_that_is_all_rounding_is_learned_from_the_control(project):
    shift = (
        "values = critic(obs).squeeze(2)",
        "values = critic(obs).squeeze(2); values = values - values.mean()",
    )
    learner(project, ("- values.mean()", "- values.sum() / 20 * 3 / 3"), before=[shift])
    check(*SAME, "--max-seeds", "1")
    assert (report()["computation"]["status"], report()["runs"]["new"]) == ("rounding", 8)


def test_sides_that_wait_for_each_other_are_stopped(project, tmp_path):
    path = str(tmp_path / "lock")
    lock = f"import fcntl; lock = open({path!r}, 'w'); fcntl.flock(lock, fcntl.LOCK_EX)"
    learner(project, REORDERED, before=[before_training(lock)])
    check(*SAME, "--max-seeds", "1", expect=3)
    assert "may have been waiting for a lock" in report()["sentence"]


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


def test_a_pair_that_is_deleted_while_it_runs_is_an_error_and_no_endless_wait(project):
    project.edit(LEVEL="50 + 50")
    release = project.hold()
    process = project.start("check", "suite.toml", "--base", "main", *SAME, "--max-seeds", "1")
    wait_until(lambda: len(project.started) >= 2)
    shutil.rmtree(project.store.root / "runs")
    release()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 2 and "Traceback" not in output, output


def test_a_script_among_the_ignored_files_gets_three_seeds(project):
    Path("docs").mkdir()
    Path("docs/train.py").write_text(TRAINER)
    Path("suite.toml").write_text('command = "python docs/train.py"\nenv_ids = ["A"]\n')
    project.commit("an example")
    Path("docs/notes.md").write_text("No run reads this.")
    check(*SAME)
    assert report()["runs"]["new"] == 2
    Path("docs/train.py").write_text(TRAINER.replace("{args.seed} {STREAM}", "1 {STREAM}"))
    check(*SAME, expect=5)


BATCHED_LEARNER = """import os, pathlib, sys, torch
seeds = [int(seed) for seed in sys.argv[1:]]
generators = [torch.Generator().manual_seed(seed) for seed in seeds]
weights = torch.zeros(len(seeds), requires_grad=True)
optimizer, history = torch.optim.SGD([weights], 0.1), []
for _ in range(20):
    targets = torch.stack([torch.rand((), generator=generator) for generator in generators])
    optimizer.zero_grad()
    (weights - targets).square().sum().backward()
    optimizer.step()
    history.append(weights.tolist())
for seed, curve in zip(seeds, zip(*history)):
    rows = "".join(f"{step},{value}\\n" for step, value in enumerate(curve, 1))
    log = pathlib.Path(os.environ["CURVEDIFF_RUN_DIR"], f"seed-{seed}", "metrics.csv")
    log.write_text("step,charts/episodic_return\\n" + rows)
"""


def test_a_bug_that_mixes_the_seeds_of_a_batch_is_changed(project):
    Path("suite.toml").write_text('command = "python train.py {seeds}"\nenv_ids = ["A"]\n')
    Path("train.py").write_text(BATCHED_LEARNER)
    project.commit("a learner of several seeds")
    Path("train.py").write_text(BATCHED_LEARNER.replace("- targets)", "- targets.mean())"))
    check(*SAME, "--max-seeds", "1", expect=5)
    assert "targets.mean()" in report()["computation"]["first_difference"]["line"]
    assert "update 1 of the batch of seeds 1 and 2" in report()["sentence"]


def test_the_cause_may_be_in_a_data_file(project):
    Path("level.txt").write_text("# the level\n100\n")
    project.commit("data", LEVEL="int(open('level.txt').readlines()[1])")
    Path("level.txt").write_text("# the level\n90\n")
    Path("train.py").write_text(Path("train.py").read_text() + "print('done')\n")
    check(*SAME, "--max-seeds", "1", expect=5)
    first = report()["computation"]["first_difference"]
    assert (first["where"], first["line"], first["confirmed"]) == ("level.txt:2", "90", True)
    assert not project.runs


def test_two_edits_that_only_act_together_are_both_candidates(project):
    Path("train.py").write_text("A = 0\n\nB = 0\n\nC = 0\n" + TRAINER)
    project.commit("switches", LEVEL="100 - 10 * A * C")
    project.edit(A=1, B=1, C=1)
    check(*SAME, "--max-seeds", "1", expect=5)
    first = report()["computation"]["first_difference"]
    assert (first["where"], first["confirmed"]) == (None, False)
    assert first["candidates"] == ["train.py:1", "train.py:5"]


def test_an_argument_is_not_blamed_on_the_only_hunk(project):
    project.commit("by argument", LEVEL="100 + ('--seed=1' in __import__('sys').argv)")
    Path("train.py").write_text(Path("train.py").read_text() + "print('done')\n")
    check(*SAME, "--max-seeds", "1", "--head-args=--seed=1", expect=5)
    first = report()["computation"]["first_difference"]
    assert (first["where"], first["candidates"][0][:11]) == (None, "the command")


def test_equal_logs_in_a_plain_check_are_not_called_a_compared_computation(project):
    project.edit(LEVEL="50 + 50")
    check()
    assert "Only the logs were compared" in Path("out/report.md").read_text()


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


def test_a_harmless_line_is_not_blamed_for_the_bug_beside_it(project):
    block = "if LEVEL:\n    assert LEVEL > 0\n"
    Path("train.py").write_text(source := re.sub(r"(?m)^LEVEL = .*\n", rf"\g<0>{block}", TRAINER))
    project.commit("a check of the level")
    rewritten = source.replace(block, "print('starting')\nLEVEL /= 2\n")
    Path("train.py").write_text(rewritten + "print('done')\n")
    check(*SAME, "--max-seeds", "1", expect=5)
    assert report()["computation"]["first_difference"]["line"] == "LEVEL /= 2"

"""check, bisect and history, on throwaway histories."""

import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import harness
from tests.harness.project import TRAINER, curvediff, git, report, wait_until

LOG = "open(os.environ['CURVEDIFF_RUN_DIR'] + '/metrics.csv', 'w').write({}); exit()"


def check(*flags, expect=0):
    return curvediff("check", "suite.toml", "--base", "main", "--out", "out", *flags, expect=expect)


def test_a_refactor_costs_one_run_a_side_and_the_base_is_reused(project):
    Path("train.py").write_text(TRAINER + "# renamed\n")
    git("add", "train.py")
    Path("untracked.py").touch()
    state = git("status", "--porcelain"), Path(".git/index").read_bytes()
    check()
    assert (report()["verdict"], len(project.started)) == ("identical", 4)
    assert state[1] == Path(".git/index").read_bytes()
    assert state[0] == git("status", "--porcelain")
    project.edit(LEVEL=70)
    assert "Round 2: regression" in check(expect=1)
    assert len(project.started) == 4 + 4 + 6


def test_seeds_go_only_where_the_answer_is_open(project):
    project.commit("noisy", NOISE="{'A': 0.3, 'B': 25}[__import__('sys').argv[2]]")
    project.edit(STREAM=1)
    check("--max-seeds", "8", expect=3)
    assert Counter(line[0] for line in project.started) == {"A": 8, "B": 16}
    assert "stopped at --max-seeds 8" in report()["notes"][-1]


def test_a_time_budget_and_an_interruption_both_resume(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or fewer workers would mean more threads
    project.edit(STREAM=1)
    check("--time-budget", "0", expect=3)
    assert "time budget" in report()["notes"][-1]
    hook = project.hook("time.sleep(600)", seed=3)
    checker = project.start("check", "suite.toml", "--base", "main", "--workers", "1")
    wait_until(lambda: "A 3" in project.started)
    checker.send_signal(signal.SIGINT)
    assert checker.wait(30) == 130
    hook.unlink()
    check()
    assert report()["verdict"] == "pass"
    assert len(project.started) == 16 + 1


def test_compare_says_why_it_differs_from_check(project):
    project.hook(LOG.format("'step,charts/episodic_return\\n1,-200\\n2,-200'"))
    project.commit("base")
    git("switch", "-qc", "change")
    project.commit("head", STREAM=1)
    assert "only because they are flat" in check(expect=3)
    result = harness.compare("main", "change")
    assert result.verdict == "identical"
    assert "`check` called this change 'inconclusive'" in result.notes[-1]


@pytest.mark.parametrize(
    ("change", "verdict", "status"), [("NOISE", "identical", 0), ("STREAM", "inconclusive", 3)]
)
def test_flat_curves_are_judged_by_the_other_metrics(project, change, verdict, status):
    rows = "f'step,charts/episodic_return,loss,fps\\n1,-200,{STREAM},{time.time()}\\n2,-200,9,1'"
    project.hook(LOG.format(rows))
    project.edit(**{change: 2})
    check("--env-ids", "A", expect=status)
    assert report()["verdict"] == verdict


@pytest.mark.parametrize("layout", [".", "src"])
def test_an_editable_install_does_not_leak_the_head_into_the_base(project, tmp_path, layout):
    package = Path(layout, "agent")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("LEVEL = 100")
    Path("scripts").mkdir()
    Path("scripts/train.py").write_text(TRAINER.replace("LEVEL = 100", "from agent import LEVEL"))
    Path("pyproject.toml").write_text(
        '[project]\nname = "agent"\nversion = "1"\n[tool.setuptools]\npackages = ["agent"]\n'
        + ('package-dir = {"" = "src"}' if layout == "src" else "")
    )
    project.commit("a package")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    site = next((tmp_path / "venv").glob("lib/*/site-packages"))
    install = [
        "-m",
        "pip",
        "install",
        "-q",
        "--no-build-isolation",
        "--no-index",
        "--prefix",
        tmp_path / "venv",
        "-e",
        ".",
    ]
    subprocess.run([sys.executable, *install], check=True)
    assert list(site.glob("__editable__*"))
    (package / "__init__.py").write_text("LEVEL = 50 ")
    seen = subprocess.check_output([python, "-c", "import agent; print(agent.LEVEL)"], cwd="/")
    assert seen == b"50\n"
    check("--command", f"{python} scripts/train.py", "--env-ids", "A", expect=1)
    assert round(report()["envs"][0]["before"]["mean"], -1) == 100


def test_a_base_that_lacks_the_package_does_not_borrow_the_heads(project, monkeypatch):
    Path("agent").mkdir()
    Path("agent/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    project.hook("import agent")
    assert "agent does not exist at" in check("--env-ids", "A", expect=4)


def test_the_heads_suite_and_set_up_serve_both_sides(project):
    Path("requirements.txt").write_text("100")
    project.commit("base")
    git("switch", "-qc", "change")
    Path("requirements.txt").write_text("50")
    assert "Dependency files differ (requirements.txt)" in check()
    Path("suite.toml").write_text(
        'command = "python train.py"\nenv_ids = ["C"]\nsetup = "cp requirements.txt built"'
    )
    project.commit("head")
    git("switch", "-q", "main")
    project.hook("LEVEL = int(open('built').read())")
    assert "Dependency files" not in check("--head", "change", expect=1)
    assert report()["envs"][0]["env_id"] == "C"
    assert not Path("built").exists()


def test_a_tagged_ablation_is_not_the_baseline(project, monkeypatch):
    project.hook("LEVEL = int(os.environ.get('LEVEL', LEVEL))")
    with monkeypatch.context() as patch:
        patch.setenv("LEVEL", "50")
        project.launch("--tag", "ablation", "--env-ids", "A")
    project.edit(LEVEL=50)
    check("--env-ids", "A", expect=1)


def test_a_seed_known_to_crash_is_not_passed_over(project):
    project.hook("exit(1)", seed=3)
    project.launch("--env-ids", "A", expect=4)
    check("--env-ids", "A", expect=4)


def sixteen_commits(project, broken=()):
    return [
        project.commit(
            f"commit {n}",
            STREAM=n,
            NOISE="1 / 0" if n in broken else 3,
            LEVEL=100 if n < 11 else 70,
        )
        for n in range(16)
    ]


def bisect(good, bad, expect):
    return curvediff("bisect", "suite.toml", good, bad, "--env-ids", "A", expect=expect)


def test_bisect_finds_the_commit_past_one_that_does_not_run(project):
    commits = sixteen_commits(project, broken=[7])
    assert f"The first bad commit is {commits[11][:7]} commit 11" in bisect(commits[0], "HEAD", 1)
    assert {run.spec.commit for run in project.runs if run.seed > 20} == {commits[10], commits[11]}
    started = len(project.started)
    assert "no regression" in bisect(commits[0], commits[10], 0)
    assert len(project.started) == started  # from stored runs
    assert "not an ancestor" in bisect("HEAD", commits[0], 2)


def test_bisect_gives_a_range_when_it_cannot_tell(project):
    commits = sixteen_commits(project, broken=[10])
    suspects = bisect(commits[8], "HEAD", 3).rpartition("one of these commits:\n")[2].splitlines()
    assert suspects == [
        f"  {commits[10][:7]} commit 10 (does not run)",
        f"  {commits[11][:7]} commit 11 (bad)",
    ]


def test_history_starts_after_the_trial_of_init_and_says_how_to_start_later(project):
    Path("suite.toml").unlink()
    project.commit("no suite yet")
    curvediff("init", "--command", "python train.py", "--env-ids", "A")
    project.commit("a suite", STREAM=1)
    project.launch("--num-seeds", "3")
    project.commit("worse", LEVEL=50)
    project.launch("--num-seeds", "3")
    assert "--baseline" not in curvediff("history", expect=1)
    project.commit("one seed", STREAM=2)
    project.launch("--num-seeds", "1")
    assert "--baseline NAME" in curvediff("history", expect=3)


def test_history_marks_a_jump_and_sees_a_creep(project):
    levels = [100, 97, 94, 91, 88, 130]
    for number, level in enumerate(levels):
        project.commit(f"level {level}", LEVEL=level, STREAM=number, NOISE=0.5)
        project.launch("--env-ids", "A")
    curvediff("history", "--out", "out")
    points = json.loads(Path("out/history.json").read_text())["envs"][0]["points"]
    assert [point["commit"]["subject"] for point in points] == [f"level {n}" for n in levels]
    assert [point["moved"] for point in points] == [None] * 5 + ["up"]
    assert Path("out/history.png").exists()
    git("switch", "-q", "--detach", "HEAD~1")
    curvediff("history", "suite.toml", "--out", "out", expect=1)
    curvediff("tag", "HEAD~1", "baseline")
    assert "Verdict: pass" in curvediff("history")

"""launch, runs and tag, with real git and real processes."""

import os
import pty
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import harness
from harness.running.executors import local
from harness.workspace import machine
from tests.harness.project import CURVEDIFF, curvediff, git, report, wait_until

pytestmark = pytest.mark.slow

ONE = ("--env-ids", "A", "--num-seeds", "1")

CLEANRL = """
import sys, time
from pathlib import Path
from tests.harness.made_up import write_events
env_id, seed = sys.argv[2], int(sys.argv[4])
folder = Path(f"runs/{env_id}__ppo__{seed}__{int(time.time())}")
write_events(folder / "events.out.tfevents.1", [(1, 0), (9, seed)])
"""


def finals(tag):
    return harness.compare(tag, tag).envs[0].after.scores[:, 0].tolist()


def test_from_two_commits_to_a_verdict(project):
    git("tag", "v1")
    assert "6 of 6 runs finished, tagged v1." in project.launch()
    project.commit("worse", LEVEL=70)
    project.launch()
    curvediff("compare", "v1", "HEAD", "--out", "out", expect=1)
    assert [env["verdict"] for env in report()["envs"]] == ["regression"] * 2
    assert git("describe", "--tags") in curvediff("runs")
    assert curvediff("runs", "v1").count("finished") == 6
    assert "Nearest: v1 (6 runs)" in curvediff("compare", "V1.", "HEAD", expect=2)
    assert not git("status", "--porcelain")
    run = project.runs[-1]
    assert (run.spec.commit, run.outcome.exit_status, run.spec.diff_blob) == (
        git("rev-parse", "HEAD"),
        0,
        None,
    )
    assert "numpy" in run.fingerprint.packages
    assert run.outcome.started < run.outcome.ended
    assert not list((project.store.root / "code").iterdir())


def test_the_checkout_is_deleted_even_if_a_supervisor_is_slow_to_exit(project, monkeypatch):
    supervise = local.supervise
    monkeypatch.setattr(local, "supervise", lambda *job: (supervise(*job), time.sleep(1)))
    project.launch(*ONE)
    assert not list((project.store.root / "code").iterdir())


def test_failures_show_their_logs_and_only_they_run_again(project):
    crash = project.hook("raise ValueError('the cause')", seed=2)
    wrong = project.hook("open('metrics.csv', 'w').write('step,loss\\n1,2'); exit()", seed=3)
    output = project.launch("--env-ids", "A", expect=4)
    assert "| ValueError: the cause" in output
    assert "did not log 'charts/episodic_return'; it logged loss" in output
    assert len(project.started) == 3  # a crash is not retried
    assert harness.compare("HEAD", "HEAD").verdict == "broken"
    crash.unlink()
    wrong.unlink()
    project.launch("--env-ids", "A")
    project.launch("--env-ids", "A")
    assert sorted(project.started[3:]) == ["A 2", "A 3"]
    assert "2 other attempts failed" in harness.compare("HEAD", "HEAD").notes[0]


def test_a_missing_program_is_a_failed_run_and_can_be_corrected(project):
    assert "could not start" in project.launch("--command", "no-such-program", *ONE, expect=4)
    project.launch(*ONE)
    assert harness.compare("HEAD", "HEAD").verdict == "identical"


def test_each_uncommitted_state_has_its_own_tag_and_git_is_untouched(project):
    index, objects = Path(".git/index").read_bytes(), git("count-objects")
    for change in (
        lambda: project.edit(LEVEL=1),
        lambda: project.edit(LEVEL=2),
        lambda: Path("new.py").write_text("a"),
        lambda: Path("new.py").write_text("b"),
        Path(".gitignore").unlink,
    ):
        change()
        project.launch(*ONE)
    Path("train.log").write_text("not code")
    project.launch(*ONE)
    assert len({run.spec.describe for run in project.runs}) == len(project.runs) == 5
    assert b"+LEVEL = 2" in project.store.blob(project.runs[1].spec.diff_blob)
    assert (Path(".git/index").read_bytes(), git("count-objects")) == (index, objects)
    Path("train.log").unlink()
    project.commit("the same code")
    assert len(project.store.named("HEAD")) == 1


def test_editing_during_a_sweep_changes_nothing(project):
    release = project.hold()
    launcher = project.start("launch", "suite.toml", "--workers", "1", "--env-ids", "A")
    wait_until(lambda: project.started)
    project.edit(LEVEL=5)
    release()
    assert launcher.wait() == 0
    assert min(finals("HEAD")) > 90


def test_a_shallow_clone_a_subfolder_and_ignored_data(project, tmp_path, monkeypatch):
    Path("sub").mkdir()
    Path("sub/keep").touch()
    project.commit("second")
    git("clone", "-q", "--depth=1", Path.cwd().as_uri(), str(tmp_path / "clone"))
    monkeypatch.chdir(tmp_path / "clone" / "sub")
    Path("../out").mkdir()
    Path("../out/data").write_text("42")
    project.hook("assert open('../out/data').read() == '42'; open('model.pt', 'w').close()")
    curvediff("launch", "--command", "python ../train.py", *ONE)
    (run,) = project.runs
    assert run.tags == [git("rev-parse", "--short=7", "HEAD")]
    work = project.store.folder(run.id) / "work"
    assert sorted(work.rglob("*")) == [work / "sub", work / "sub/model.pt"]


def test_a_run_neither_overwrites_ignored_files_nor_appends_to_old_logs(project):
    Path(".gitignore").write_text("*.pt\n*.csv")
    Path("model.pt").write_text("precious")
    Path("metrics.csv").write_text("step,charts/episodic_return\n1,999\n")
    project.hook("assert not Path('metrics.csv').exists(); Path('model.pt').write_text('new')")
    project.launch(*ONE)
    assert Path("model.pt").read_text() == "precious"
    assert (project.store.folder(project.runs[0].id) / "work/model.pt").read_text() == "new"


def test_a_submodules_changes_are_run_and_named(project, tmp_path):
    git("clone", "-q", ".", str(tmp_path / "library"))
    git(
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "add",
        "-q",
        str(tmp_path / "library"),
        "lib",
    )
    project.commit("submodule")
    project.launch("--command", "python lib/train.py", *ONE)
    Path("lib/train.py").write_text(
        Path("train.py").read_text().replace("LEVEL = 100", "LEVEL = 5")
    )
    project.launch("--command", "python lib/train.py", *ONE)
    assert [round(finals(run.spec.describe)[0], -2) for run in project.runs] == [100, 0]


def test_outside_git_a_tag_is_asked_for_and_an_edit_is_noticed(project):
    shutil.rmtree(".git")
    assert "--tag NAME" in project.launch(expect=2)
    project.launch("--tag", "mine", *ONE)
    project.edit(LEVEL=5)
    assert "edited" in project.launch("--tag", "mine", expect=2)
    project.hook(f"open({str(Path('train.py').resolve())!r}, 'a').write('#')")
    assert "edited during the sweep" in project.launch("--tag", "other", *ONE, expect=4)


def test_different_commands_are_never_pooled(project):
    project.launch("--tag", "a", *ONE)
    other = ("--command", "python train.py --scale 0.5", *ONE)
    assert "another command" in project.launch("--tag", "a", *other, expect=2)
    assert "another command" in project.launch(*other, expect=2)
    project.launch("--tag", "b", *other)
    assert "must not be pooled" in curvediff("compare", "HEAD", "a", expect=2)
    curvediff("compare", "HEAD", "b", "--command", "0.5")
    assert [d.name for d in harness.compare("a", "b").differences] == ["--scale"]


def test_a_tag_filled_under_other_variables_says_so(project):
    project.launch("--tag", "t", *ONE)
    assert not harness.compare("t", "t").notes
    project.launch("--tag", "t", *ONE, "--start-seed", "2", env=os.environ | {"SETTING": "1"})
    assert "different environment variables" in harness.compare("t", "t").notes[0]


def test_slurm_flags_never_start_a_run_here(project):
    assert "Add --executor slurm" in project.launch("--slurm-gpus", "1", expect=2)
    unclosed = ("--executor", "slurm", "--slurm-options=--comment=it's")
    assert "quoted as for a shell" in project.launch(*unclosed, expect=2)
    assert not project.started


def test_a_name_can_be_moved_and_no_run_is_lost(project):
    project.launch("--tag", "baseline", *ONE)
    project.commit("second", LEVEL=5)
    project.launch(*ONE)
    assert "still there as" in curvediff("tag", "HEAD", "baseline")
    assert finals("baseline")[0] < 10 < finals("HEAD~1")[0]
    assert len(project.runs) == 2
    assert "git's name for other code" in curvediff(
        "tag", "HEAD", project.runs[0].spec.describe, expect=2
    )


def test_ctrl_c_stops_the_children_and_keeps_what_finished(project):
    project.hook("time.sleep(600)", seed=2)
    launcher = project.start()
    wait_until(lambda: len(project.started) == 4)
    launcher.send_signal(signal.SIGINT)
    assert "Finished runs are kept" in launcher.communicate(timeout=30)[0]
    assert launcher.returncode == 130
    assert project.statuses() == ["cancelled"] * 2 + ["finished"] * 2 + ["queued"] * 2
    assert harness.compare("HEAD", "HEAD").verdict == "inconclusive"
    project.hook("", seed=2)
    project.launch()
    assert len(project.started) == 8


def test_workers_share_the_cores_and_the_gpus(project):
    project.hook("print(os.environ['OMP_NUM_THREADS'], os.environ['CUDA_VISIBLE_DEVICES'])")
    release = project.hold()
    launcher = project.start("launch", "suite.toml", "--gpus", "3", "5", "--runs-per-gpu", "2")
    wait_until(lambda: len(project.started) == 4)
    running = [run for run in project.runs if run.status == "running"]
    release()
    assert launcher.wait() == 0
    logs = sorted((project.store.folder(run.id) / "output.log").read_text() for run in running)
    assert logs == [f"{max(1, machine.cores() // 4)} {gpu}\n" for gpu in (3, 3, 5, 5)]


def test_the_users_thread_count_holds_for_every_library(project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    project.hook("assert os.environ['MKL_NUM_THREADS'] == '7'")
    assert "1 of 1 run finished" in project.launch(*ONE)


def test_a_cleanrl_script_and_its_benchmark_line_work_unchanged(project):
    Path("ppo.py").write_text(CLEANRL)
    subprocess.run(["python", "ppo.py", "--env-id", "ALE/Pong-v5", "--seed", "77"], check=True)
    line = (
        "launch",
        "--env-ids",
        "ALE/Pong-v5",
        "--command",
        "python ppo.py",
        "--num_seeds",
        "3",
        "--start-seed",
        "4",
        "--no-auto-tag",
    )
    assert curvediff(*line, "--workers", "0").splitlines() == [
        f"python ppo.py --env-id ALE/Pong-v5 --seed {seed}" for seed in (4, 5, 6)
    ]
    curvediff(*line, "--workers", "3")
    assert finals(project.runs[0].spec.describe) == [4, 5, 6]
    assert len(list(Path("runs/ALE").iterdir())) == 1


def test_log_dir_names_a_folder_that_is_already_there(project):
    Path("ppo.py").write_text(CLEANRL.replace("runs/", "out/"))
    Path("suite.toml").write_text('command = "python ppo.py"\nenv_ids = ["A"]\nlog_dir = "out"')
    Path("out").mkdir()
    Path("out/old").touch()
    project.launch("--tag", "t")
    assert finals("t") == [1, 2, 3]


def test_a_terminal_gets_a_live_bar_and_a_pipe_plain_lines(project, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    project.hook("time.sleep(0.5)")
    reader, writer = pty.openpty()
    subprocess.run([*CURVEDIFF, "launch", "suite.toml", *ONE], stdout=writer, check=True)
    os.set_blocking(reader, False)
    shown = b""
    while b"1 of 1 run finished" not in shown:
        shown += os.read(reader, 2**16)
    assert b"0/1 runs" in shown
    assert "\x1b" not in project.launch("--tag", "piped", *ONE)


def test_stores_merge_by_copying(project, tmp_path, monkeypatch):
    for seed in (1, 2, 3):
        monkeypatch.setenv("CURVEDIFF_STORE", str(tmp_path / f"store{seed}"))
        project.launch("--tag", "t", "--start-seed", seed, *ONE)
    shutil.copytree(tmp_path / "store1", tmp_path / "store3", dirs_exist_ok=True)
    shutil.copytree(tmp_path / "store2/runs", tmp_path / "store3/runs", dirs_exist_ok=True)
    assert len(finals("t")) == 3


def test_a_suites_margin_and_score_ranges_reach_the_verdict(project):
    suite = Path("suite.toml").read_text()
    Path("suite.toml").write_text(suite + "margin = 0.2\n[score_ranges]\nB = [0, 1000]")
    project.launch("--tag", "before")
    project.edit(LEVEL=85)
    project.launch("--tag", "after")
    envs = harness.compare("before", "after").envs
    assert [(env.env_id, env.verdict) for env in envs] == [("A", "regression"), ("B", "pass")]
    assert [round(env.change.margin) for env in envs] == [20, 200]


def test_the_same_command_ending_sooner_has_stopped_early(project):
    project.launch("--tag", "before", "--env-ids", "A")
    project.hook("range = lambda first, last, whole=range: whole(first, last - 8)")
    project.launch("--tag", "after", "--env-ids", "A")
    assert "stopped early, at step 12,000 of 20,000" in harness.compare("before", "after").sentence


@pytest.mark.parametrize(
    ("asked", "given"), [("0 1", ["2", "3"]), ("3 2", ["2", "3"]), ("1", ["3"])]
)
def test_gpus_stay_within_the_users_allocation(project, monkeypatch, asked, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    project.hook("print(os.environ['CUDA_VISIBLE_DEVICES'], end=''); time.sleep(0.3)")
    project.launch("--num-seeds", 1, "--gpus", *asked.split())
    logs = {(project.store.folder(run.id) / "output.log").read_text() for run in project.runs}
    assert sorted(logs) == given
    assert "outside CUDA_VISIBLE_DEVICES=2,3" in project.launch("--gpus", 0, 5, expect=2)

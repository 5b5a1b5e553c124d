"""Crashes, kills, timeouts and full disks during a sweep, with real processes."""

import json
import os
import random
import re
import shutil
import subprocess
import time
from argparse import Namespace
from pathlib import Path

import psutil
import pytest

import harness
from harness.cli.housekeeping import run_runs
from tests.harness.project import CURVEDIFF, curvediff, wait_until
from tests.needs import need

pytestmark = pytest.mark.slow

ONE = ("--env-ids", "A", "--num-seeds", "1")
EACH_ONCE = [f"{env} {seed}" for env in "AB" for seed in (1, 2, 3)]
RECORD_PID = "print(os.getpid(), file=(control / 'pids').open('a'), flush=True)"


def survivors(project):
    pids = set(map(int, (project.control / "pids").read_text().split()))
    return [p for p in psutil.process_iter() if p.pid in pids and p.status() != "zombie"]


def test_a_killed_launcher_loses_and_repeats_nothing(project):
    project.hook(f"{RECORD_PID}; time.sleep(0.3)")
    rng = random.Random(0)
    for _ in range(5):
        launcher = project.start()
        time.sleep(rng.uniform(0.2, 1.2))
        launcher.kill()
        launcher.communicate()
    project.launch()
    assert sorted(project.started) == EACH_ONCE
    assert project.statuses() == ["finished"] * 6
    assert not survivors(project)


def test_a_gpu_stays_taken_by_the_run_of_a_killed_launcher(project):
    project.hook("print(os.environ['CUDA_VISIBLE_DEVICES'])")
    release = project.hold()
    sweep = ("launch", "suite.toml", "--gpus", "3", "5")
    first = project.start(*sweep, "--workers", "1")
    wait_until(lambda: project.started)
    first.kill()
    first.communicate()
    second = project.start(*sweep)
    wait_until(lambda: len(project.started) == 2)
    release()
    assert second.wait() == 0
    logs = [(project.store.folder(run.id) / "output.log").read_text() for run in project.runs]
    assert logs[:2] == ["3\n", "5\n"]


def test_two_sweeps_take_turns_on_a_gpu(project):
    project.hook("(control / 'gpu').mkdir(); time.sleep(0.3); (control / 'gpu').rmdir()")
    sweep = ("launch", "suite.toml", "--gpus", "0", "--env-ids")
    launchers = [project.start(*sweep, env_id) for env_id in "AB"]
    assert [launcher.wait() for launcher in launchers] == [0, 0]


def test_a_run_whose_supervisor_dies_is_ended_and_tried_again(project):
    project.hook(
        f"{RECORD_PID}\nif not (control / 'once').exists():\n"
        "    (control / 'once').touch(); os.kill(os.getppid(), 9); time.sleep(600)"
    )
    assert "was lost" in project.launch(*ONE)
    assert [(run.status, run.attempt) for run in project.runs] == [("lost", 1), ("finished", 2)]
    wait_until(lambda: not survivors(project))


def test_a_kill_is_retried_as_often_as_asked_and_on_record(project):
    project.hook("os.kill(os.getpid(), 9)")
    assert "killed by signal 9" in project.launch("--retries", "2", *ONE, expect=4)
    assert [(run.status, run.attempt) for run in project.runs] == [("killed", n) for n in (1, 2, 3)]


def test_two_launchers_share_the_work_and_compare_waits_for_none(project):
    release = project.hold()
    launchers = [project.start(), project.start()]
    wait_until(lambda: len(project.started) >= 2)
    assert "not finished" in curvediff("compare", "HEAD", "HEAD", expect=3)
    release()
    assert [launcher.wait() for launcher in launchers] == [0, 0]
    assert sorted(project.started) == EACH_ONCE


def test_cancel_stops_a_sweep_from_another_terminal(project):
    project.hold()
    launcher = project.start()
    wait_until(lambda: len(project.started) == 2)
    curvediff("cancel")
    assert launcher.wait(30) == 4
    assert project.statuses() == ["cancelled"] * 6


def test_a_hung_child_that_ignores_sigterm_is_stopped(project):
    project.hook(f"import signal; signal.signal(15, signal.SIG_IGN); {RECORD_PID}; time.sleep(600)")
    assert "timeout of 2 s" in project.launch("--timeout", "2", *ONE, expect=4)
    assert project.statuses() == ["timeout"]
    assert not survivors(project)


def test_grandchildren_end_with_the_run(project):
    project.hook(
        "import subprocess\nfor escapes in (0, 1):\n"
        "    child = subprocess.Popen(['sleep', '600'], start_new_session=escapes, env={})\n"
        "    print(child.pid, file=(control / 'pids').open('a'), flush=True)"
    )
    project.launch(*ONE)
    wait_until(lambda: not survivors(project))


def test_gigabytes_of_invalid_output_leave_a_small_log_with_both_ends(project):
    project.hook(
        "print('first words')\nfor _ in range(2048): os.write(1, b'\\xff\\x1b' * 2**19)\n"
        "exit('\\nlast words')"
    )
    output = project.launch(*ONE, expect=4)
    assert "| last words" in output
    assert len(output) < 3000
    log = (project.store.folder(project.runs[0].id) / "output.log").read_bytes()
    assert len(log) < 17 * 2**20
    assert log.startswith(b"first words")


def test_a_damaged_manifest_is_named_and_the_rest_open(project):
    project.launch()
    victim = project.runs[0]
    (project.store.folder(victim.id) / "manifest.json").write_text('{"format_ver')
    listing = curvediff("runs")
    assert "5 finished" in listing
    assert f"{victim.id}/manifest.json is damaged" in listing
    assert [env.verdict for env in harness.compare("HEAD", "HEAD").envs] == ["broken", "identical"]
    project.launch()
    assert len(project.started) == 7
    assert harness.compare("HEAD", "HEAD").verdict == "identical"


def test_no_value_in_a_manifest_can_stop_the_listing(project, capsys):
    project.launch("--tag", "t", *ONE)
    path = project.store.folder(project.runs[0].id) / "manifest.json"
    sound = json.loads(path.read_text())
    # A wrong version or step key is refused with a message of its own.
    for name in sorted(sound.keys() - {"format_version", "step_key"}):
        for value in (None, 7, "text", [[]], {"a": []}):
            path.write_text(json.dumps(sound | {name: value}))
            run_runs(Namespace(tag=None))
            if project.runs:
                run_runs(Namespace(tag="t"))
                assert harness.compare("t", "t").envs
            else:
                assert "manifest.json is damaged" in capsys.readouterr().err


def test_a_newer_store_is_left_alone(project):
    project.launch(*ONE)
    path = project.store.folder(project.runs[0].id) / "manifest.json"
    path.write_text(text := json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    for command in (["runs"], ["launch", "suite.toml"], ["compare", "HEAD", "HEAD"]):
        assert "Upgrade curvediff" in curvediff(*command, expect=2)
    assert (path.read_text(), len(project.started)) == (text, 1)


def test_the_first_released_format_still_opens(monkeypatch, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "released/early_store", tmp_path / "store")
    monkeypatch.setenv("CURVEDIFF_STORE", str(tmp_path / "store"))
    (env,) = harness.compare("old", "old").envs
    assert (env.env_id, env.after.scores[0, 0]) == ("CartPole-v1", 30)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """Mount a real 2 MB file system for the store, and return a function that remounts it."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    allowed = not sudo or (os.environ.get("TESTS_MUST_RUN") and shutil.which("sudo"))
    need(allowed and subprocess.run([*sudo, *mount]).returncode == 0, "the right to mount a tmpfs")
    monkeypatch.setenv("CURVEDIFF_STORE", str(disk / "store"))
    yield lambda options: subprocess.run(
        [*sudo, "mount", "-o", f"remount,{options}", disk], check=True
    )
    subprocess.run([*sudo, "umount", "--lazy", disk], check=True)


def test_a_full_disk_loses_nothing(project, small_disk):
    fill = "open(os.environ['CURVEDIFF_STORE'] + '/../filler', 'wb', 0).write(bytes(2**22))"
    # Tidying up after seed 2 can free enough for seed 3 to start.
    hooks = (
        project.hook(f"import atexit; atexit.register(lambda: {fill})", 2),
        project.hook(fill, 3),
    )
    command = [*CURVEDIFF, "launch", "suite.toml", "--env-ids", "A", "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (2, 4)
    assert re.search("the disk is full|No space left", done.stdout + done.stderr)
    assert project.statuses().count("finished") == 2
    for hook in hooks:
        hook.unlink()
    small_disk("size=20m")
    project.launch("--env-ids", "A")
    assert [project.started.count(f"A {seed}") for seed in (1, 2)] == [1, 1]
    assert not project.store.damaged


def test_a_read_only_store_compares_and_refuses_to_launch(project, small_disk):
    project.launch(*ONE)
    small_disk("ro")
    assert "1 finished" in curvediff("runs")
    assert "Use --out DIR" in curvediff("compare", "HEAD", "HEAD")
    curvediff("compare", "HEAD", "HEAD", "--out", "out")
    assert "CURVEDIFF_STORE" in project.launch(expect=2)


def test_secrets_reach_the_script_and_nothing_that_we_write(project, monkeypatch):
    secret = "0123456789abcdef" * 3
    monkeypatch.setenv("WANDB_API_KEY", secret)
    Path(".env").write_text(f"WANDB_API_KEY={secret}")
    project.hook("assert args.env_id and os.environ['COPY'] == os.environ['WANDB_API_KEY']")
    output = project.launch("--command", f"env COPY={secret} python train.py", "--tag", "t", *ONE)
    output += curvediff("runs") + curvediff("compare", "t", "t")
    files = [path for path in project.store.root.rglob("*") if path.is_file()]
    assert "${WANDB_API_KEY}" in output
    assert secret not in output
    assert not [path for path in files if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("command", ["baseline", "check --base main"])
def test_after_cancel_no_further_run_starts(project, command):
    project.edit(LEVEL=50)
    project.hook("time.sleep(600)", seed=3)
    process = project.start(*command.split(), "--env-ids", "A", "--workers", "1")
    wait_until(lambda: "A 3" in project.started)
    started = project.started
    curvediff("cancel")
    assert (process.wait(30), project.started) == (4, started)

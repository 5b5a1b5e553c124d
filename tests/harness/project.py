"""A throwaway git repository with a trainer in it, and curvediff run there as a user would."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from harness.store.store import Store
from tests.harness.forked import run_forked

CURVEDIFF = (sys.executable, "-m", "harness")
TRAINER = Path(__file__).with_name("trainer.py").read_text()


def curvediff(*args, expect=0, env=os.environ, draws=False):
    status, output = run_forked(list(map(str, args)), env, draws)
    assert status == expect, output
    assert "curvediff itself failed" not in output, output
    return output


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def git(*args):
    identity = ("-c", "user.name=tests", "-c", "user.email=tests@example.invalid")
    return subprocess.check_output(["git", *identity, *args], text=True).strip()


def report(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


class Project:
    def __init__(self, control):
        self.control = control
        Path("train.py").write_text(TRAINER)
        Path("suite.toml").write_text('command = "python train.py"\nenv_ids = ["A", "B"]\n')
        Path(".gitignore").write_text("out/\n")
        git("init", "-q", "-b", "main")
        self.commit("first")

    def edit(self, **constants):
        text = Path("train.py").read_text()
        for name, value in constants.items():
            text = re.sub(rf"(?m)^{name} = .*", f"{name} = {value}", text)
        Path("train.py").write_text(text)

    def commit(self, message, **constants):
        self.edit(**constants)
        git("add", "-A")
        git("commit", "-q", "--allow-empty", "-m", message)
        return git("rev-parse", "HEAD")

    def launch(self, *args, **options):
        return curvediff("launch", "suite.toml", *args, **options)

    def start(self, *args):
        """In the background."""
        command = [*CURVEDIFF, *(args or ("launch", "suite.toml", "--workers", "2"))]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def hook(self, code, seed=""):
        path = self.control / f"hook{seed}.py"
        path.write_text(code)
        return path

    def hold(self):
        (self.control / "hold").touch()
        return (self.control / "hold").unlink

    @property
    def started(self):
        log = self.control / "started"
        return log.read_text().splitlines() if log.exists() else []

    @property
    def store(self):
        return Store.here()

    @property
    def runs(self):
        return self.store.all_runs()

    def statuses(self):
        return sorted(run.status for run in self.runs)

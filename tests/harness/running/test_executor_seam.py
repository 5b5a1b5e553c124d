"""A third executor, written as docs/architecture.md says."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import harness
from harness.running.driver import cancel
from harness.running.executors.executor import Executor
from harness.store.record import Handle, Outcome
from tests.harness.project import curvediff, wait_until

pytestmark = pytest.mark.slow

SUPERVISOR = "import sys, harness.running.supervisor as s; s.run_saved_job(sys.argv[1])"


class Queue(Executor):
    """Starts one job at a time, as a scheduler might."""

    name = "queue"
    stopped = []

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.waiting, self.running = {}, {}

    def submit(self, queued, active, job_for):
        for run in queued:
            self.waiting[run.id] = job_for(run).hand_over(self.store, Handle(self.name, run.id))
        return [run.id for run in queued]

    def poll(self, active):
        time.sleep(0.02)
        for run_id, process in list(self.running.items()):
            if process.poll() is not None:
                del self.running[run_id]
                self.store.end(run_id, Outcome("lost", "was lost by the queue"))
        if self.waiting and not self.running:
            run_id, job_file = self.waiting.popitem()
            self.running[run_id] = subprocess.Popen([sys.executable, "-c", SUPERVISOR, job_file])

    def stop(self, runs):
        for run in runs:
            self.stopped.append(run.handle.address)


def on_the_queue(project):
    Path("suite.toml").write_text(
        'command = "python train.py"\nenv_ids = ["A"]\nexecutor = "queue"'
    )
    project.commit("on the queue")


def test_its_runs_are_judged_and_one_that_vanishes_is_tried_again(project):
    on_the_queue(project)
    Path("train.py").write_text(Path("train.py").read_text() + "# a comment")
    project.hook(
        "if not (control / 'once').exists():\n"
        "    (control / 'once').mkdir(); os.kill(os.getppid(), 9); exit()"
    )
    assert harness.check(base="main").verdict == "identical"
    assert project.statuses() == ["finished", "finished", "lost"]


def test_cancel_reaches_it_and_a_running_job_is_not_lost(project):
    on_the_queue(project)
    project.edit(LEVEL=50)
    project.hold()
    errors = []

    def check():
        try:
            harness.check(base="main")
        except harness.UserError as error:
            errors.append(str(error))

    checker = threading.Thread(target=check)
    checker.start()
    wait_until(lambda: project.started)
    assert project.statuses() == ["queued", "running"]
    cancel(project.store, None)
    checker.join()
    wait_until(lambda: project.statuses() == ["cancelled"] * 2)
    assert sorted(Queue.stopped) == sorted(run.id for run in project.runs)
    assert "cancelled" in errors[0]


def test_an_unknown_executor_is_refused(project):
    assert "local, slurm" in curvediff("launch", "suite.toml", "--executor", "pbs", expect=2)
    assert not project.runs

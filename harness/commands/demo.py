"""Two edits to PPO, told apart: a bug that returns would not show, and a harmless rewrite."""

import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.git import Repository
from harness.base.suite import Suite
from harness.commands.check import check_versions
from harness.commands.versions import Effort, Request
from harness.report.content import Report
from harness.running.driver import Progress
from harness.store.store import Store

SCRIPTS = Path(__file__).parents[2] / "single_file_algos"
ENV_ID, STEPS = "CartPole-v1", 10_000


class DemoEdit(NamedTuple):
    folder: str  # of its report
    summary: str
    old: str
    new: str


EDITS = (
    DemoEdit(
        "",
        "A bug: the reward normalizer discounts by 0.9, and not by gamma",
        "self.gamma * self.returns",
        "0.9 * self.returns",
    ),
    DemoEdit(
        "rewrite",
        "A harmless rewrite: the log-softmax is written out",
        "x.log_softmax(-1)",
        "x - x.logsumexp(-1, keepdim=True)",
    ),
)


def demo(store: Store, progress: Progress) -> Iterator[tuple[DemoEdit, Report]]:
    """Works beside the store, so that it neither needs nor touches the user's repository."""
    if not SCRIPTS.exists() or not importlib.util.find_spec("torch"):
        raise UserError(
            "The demo trains curvediff's own PPO, which curvediff-core leaves out. Install the "
            "whole of curvediff: in its checkout, run `pip install .` or `make demo`."
        )
    home, folder = Path.cwd(), store.root.parent
    shutil.copytree(SCRIPTS, folder / SCRIPTS.name, ignore=shutil.ignore_patterns("__pycache__"))
    script = Path(SCRIPTS.name, "ppo.py")
    source, repository = (folder / script).read_text(), Repository(folder, is_copy=True)
    settings = ("user.name=demo", "user.email=demo@example.invalid", "commit.gpgsign=false")
    repository.ask("init", "--template=")
    repository.ask("add", "--force", SCRIPTS.name)
    options = (word for setting in (*settings, "core.hooksPath=") for word in ("-c", setting))
    repository.ask(*options, "commit", "-m", "PPO")

    command = f"{shlex.quote(sys.executable)} {script} --no-cuda --total-timesteps {STEPS}"
    suite = Suite(command=command, env_ids=[ENV_ID])
    request = Request(suite, lambda commit: suite, base="HEAD")
    os.chdir(folder)
    try:
        for edit in EDITS:
            script.write_text(source.replace(edit.old, edit.new))
            progress.say(f"\n{edit.summary}.\n  - {edit.old}\n  + {edit.new}")
            progress.say("$ curvediff check --expect same --max-seeds 1")
            yield edit, check_versions(request, store, Effort(max_seeds=1, expect="same"), progress)
    finally:
        os.chdir(home)

"""The demo's script: which edits to our PPO it makes, and which commands it runs on them."""

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.git import Repository

SCRIPTS = Path(__file__).parents[2] / "single_file_algos"
PPO, BATCHED_PPO = (f"{SCRIPTS.name}/{name}" for name in ("ppo.py", "ppo_batched.py"))
# The suite files of the demo's repository. The second trains all its seeds in one process.
SUITES = {
    "short.toml": (f"{PPO} --total-timesteps 4096", ["CartPole-v1"]),
    "curves.toml": (
        f"{BATCHED_PPO} --total-timesteps 10240 --learning-rate 3e-3 "
        "--env-id {env_id} --seeds {seeds}",
        ["CartPole-v1", "Acrobot-v1"],
    ),
}


class SourceEdit(NamedTuple):
    file: str
    old: str
    new: str


class DemoStep(NamedTuple):
    title: str
    edits: Sequence[SourceEdit]
    arguments: str  # of curvediff
    folder: str  # of its report
    picture: str  # what its `summary.png` shows


REWRITE = SourceEdit(PPO, "x.log_softmax(-1)", "x - x.logsumexp(-1, keepdim=True)")
STEPS = (
    DemoStep(
        "1. Find a bug with no baseline. The reward normalizer gets the wrong discount.",
        [SourceEdit(PPO, "self.gamma * self.returns", "0.9 * self.returns")],
        "audit short.toml",
        "audit",
        "which steps each reward and observation trains",
    ),
    DemoStep(
        "2a. Check a refactor. The log-softmax is written out, which only changes rounding.",
        [REWRITE],
        "check short.toml --expect same --max-seeds 1",
        "rewrite",
        "the rewrite's differences, all within rounding",
    ),
    DemoStep(
        "2b. The same refactor, with a slip in it: the entropy bonus has the wrong sign.",
        [REWRITE, SourceEdit(PPO, "pg_loss - args.ent_coef", "pg_loss + args.ent_coef")],
        "check short.toml --expect same --max-seeds 1",
        "bug",
        "the update at which the slip changes the computation",
    ),
    DemoStep(
        "3. Does the agent learn worse? The mask of episode ends is inverted in the advantages.",
        [SourceEdit(BATCHED_PPO, "args.gae_lambda * ~dones", "args.gae_lambda * dones")],
        "check curves.toml --min-seeds 6 --max-seeds 6",
        "",
        "the learning curves before and after the regression",
    ),
)


@contextlib.contextmanager
def demo_repository() -> Iterator[None]:
    """Enter a temporary repository with our scripts, so that the user's own is not touched."""
    if not SCRIPTS.exists() or not importlib.util.find_spec("torch"):
        raise UserError(
            "The demo trains curvediff's own PPO, which curvediff-core leaves out. Install the "
            "whole of curvediff: in its checkout, run `pip install .` or `make demo`."
        )
    home, environment = Path.cwd(), dict(os.environ)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(SCRIPTS, folder / SCRIPTS.name, ignore=shutil.ignore_patterns("*.pyc"))
        for name, (script, env_ids) in SUITES.items():
            command = f"{shlex.quote(sys.executable)} {script} --no-cuda"
            (folder / name).write_text(f"command = {json.dumps(command)}\nenv_ids = {env_ids}\n")
        _commit_everything(Repository(folder, is_copy=True))
        os.chdir(folder)
        os.environ["CURVEDIFF_STORE"] = str(folder / ".curvediff")
        try:
            yield
        finally:
            os.chdir(home)
            os.environ.pop("CURVEDIFF_STORE")
            os.environ.update(environment)


def _commit_everything(repository: Repository) -> None:
    """Commit whatever the user's own git settings are."""
    settings = ("user.name=demo", "user.email=demo@example.invalid", "commit.gpgsign=false")
    repository.ask("init", "--template=")
    repository.ask("add", "--force", ".")
    options = (word for setting in (*settings, "core.hooksPath=") for word in ("-c", setting))
    repository.ask(*options, "commit", "-m", "PPO")


@contextlib.contextmanager
def applied(edits: Sequence[SourceEdit]) -> Iterator[None]:
    """Make these edits in the working tree, and undo them afterwards."""
    originals = {edit.file: Path(edit.file).read_text() for edit in edits}
    for file, old, new in edits:
        Path(file).write_text(Path(file).read_text().replace(old, new))
    yield
    for file, text in originals.items():
        Path(file).write_text(text)

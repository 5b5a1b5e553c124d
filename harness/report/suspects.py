"""A run that deserves a look, with the end of its log and the command that repeats it."""

import shlex
from dataclasses import dataclass

from harness.base import redaction
from harness.base.cases import Case, with_seeds
from harness.base.files import log_tail
from harness.base.runs import Run
from harness.diagnosis.clues import Suspect

RERUN_FOLDER = "rerun"


@dataclass(frozen=True)
class RunDetails:
    side: str  # "before" or "after"
    case: str
    seed: int
    failure: str | None
    log_tail: list[str]  # if it failed, and is in the store
    command: str | None  # for a shell, in a checkout of that side


def details_of(suspect: Suspect, with_log: bool) -> RunDetails:
    run = suspect.run
    tail = log_tail(run.folder) if with_log and suspect.failure and run.folder else []
    lines = list(map(redaction.hide, tail))
    return RunDetails(suspect.side, run.case, run.seed, suspect.failure, lines, _command(run))


def command_of(run: Run) -> str | None:
    """With its placeholders. Only the store knows it."""
    return run.facts.get("command", {}).get("command") if run.folder else None


def _command(run: Run) -> str | None:
    """This seed alone, and in a new folder, so that the stored run stays as it is."""
    if not (template := command_of(run)):
        return None
    case = Case(run.command_name, run.env_id, tuple(shlex.split(template)), (), None, False)
    variables = {**run.facts.get("variables", {}), "CURVEDIFF_RUN_DIR": RERUN_FOLDER}
    settings = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    argv = with_seeds(case.argv(run.seed, RERUN_FOLDER), [run.seed])
    return f"mkdir -p {RERUN_FOLDER} && {settings} {shlex.join(argv)}"

"""The trace of a run: what it read, wrote and executed, which decides if it can be reused."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.base import redaction
from harness.base.suite import is_log_name
from harness.store.record import Inputs, RunRecord
from harness.store.store import Store

# The file name of a compiled extension module.
EXTENSION = re.compile(r"\.(so(\.\d+)*|pyd|dylib)$")
# For each file, the first and last lines of the statements to watch.
Lines = dict[str, list[tuple[int, int]]]


@dataclass(frozen=True)
class Trace:
    """What the probe observed during one run.

    Paths are relative to the top of the checkout, or absolute if they are outside it.
    """

    # The command appears to start Python, but the probe was not loaded into it.
    python_unseen: bool
    # False if the run may have read inputs that the probe could not see.
    is_complete: bool
    # A hash of each variable that the run read, or None if it was not set.
    variables: dict[str, str | None]
    # The run may have read any variable, so `variables` lists all that were set.
    every_variable: bool
    # The state of each file that the run read, or that its code mentions.
    files: dict[str, str]
    # The `files` that appear in a string in the code, but were not seen to be read.
    only_named: list[str]
    code: list[str]  # The `files` that ran as Python code, apart from installed packages.
    # The files written outside the run's own copy, and whether it also read each.
    wrote: dict[str, bool]
    # For each file, the first lines of the statements that were watched.
    traced: dict[str, list[int]]
    # The same, for the watched statements that ran.
    reached: dict[str, list[int]]
    was_sampled: bool = False  # Tracing had to pause, so it may have missed a line.
    # A hash of the syntax tree of each file in `code`.
    syntax: dict[str, str] = field(default_factory=dict)
    # The packages that the run imported, or None if they are unknown.
    packages: list[str] | None = None
    # The `files` that belong to the user, but are not tracked by git.
    untracked: list[str] = field(default_factory=list)
    # The run was repeated without the probe, after a fault signal.
    without_probe: bool = False

    @property
    def inputs(self) -> Inputs:
        """The state of each file and variable that the run depended on."""
        files: Inputs = {("file", name): state for name, state in self.files.items()}
        return {**files, **{("variable", name): state for name, state in self.variables.items()}}

    def save(self, store: Store) -> str:
        """Store the trace as a blob, and return the blob's name."""
        return store.put_blob(
            redaction.without_known_secrets(json.dumps(vars(self), sort_keys=True)).encode()
        )

    @classmethod
    def named(cls, name: str | None, store: Store) -> "Trace | None":
        """Load a trace from the blob with this name. Return None if it is missing or damaged."""
        try:
            return cls(**json.loads(store.blob(name or "none") or b""))
        except (ValueError, TypeError):
            return None


def logs_elsewhere(run: RunRecord, store: Store) -> list[Path]:
    """For a run that logged nothing in its folder, list the likely logs that it wrote elsewhere."""
    trace = Trace.named(run.fingerprint.trace, store)
    if not trace or run.outcome.logged:
        return []
    tables = (".csv", ".tsv", ".jsonl")
    return [Path(name) for name in trace.wrote if is_log_name(name) or name.endswith(tables)]

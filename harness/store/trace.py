"""What a run read, wrote and reached: the record that says when it can be reused."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.base import redaction
from harness.base.suite import is_log_name
from harness.store.record import Inputs, RunRecord
from harness.store.store import Store

EXTENSION = re.compile(r"\.(so(\.\d+)*|pyd|dylib)$")
Lines = dict[str, list[tuple[int, int]]]  # by file, the first and last line of some statements


@dataclass(frozen=True)
class Trace:
    """Files are named from the top of the code, or by an absolute path if they are outside it."""

    python_unseen: bool  # the command seems to start a Python, and the probe was not in it
    is_complete: bool
    variables: dict[str, str | None]  # a hash of each value, or None for one that was not set
    every_variable: bool  # it may have read any, so `variables` has all that were set
    files: dict[str, str]  # the state of each that it read, or that its code names
    only_named: list[str]  # of those, the ones that only a string in its Python suggests
    code: list[str]  # of those, the Python that ran, but for installed packages
    wrote: dict[str, bool]  # outside its own copy, and whether it read that file too
    traced: dict[str, list[int]]  # by file, the first lines of the statements that were watched
    reached: dict[str, list[int]]
    was_sampled: bool = False  # tracing had to pause, so it may have missed a line
    syntax: dict[str, str] = field(default_factory=dict)  # a hash of each file of `code`
    packages: list[str] | None = None  # that it imported, if that is known
    untracked: list[str] = field(default_factory=list)  # of `files`, the user's that are not code
    without_probe: bool = False  # the run was repeated without the probe, after a fault signal

    @property
    def inputs(self) -> Inputs:
        files: Inputs = {("file", name): state for name, state in self.files.items()}
        return {**files, **{("variable", name): state for name, state in self.variables.items()}}

    def save(self, store: Store) -> str:
        return store.put_blob(
            redaction.without_known_secrets(json.dumps(vars(self), sort_keys=True)).encode()
        )

    @classmethod
    def named(cls, name: str | None, store: Store) -> "Trace | None":
        try:
            return cls(**json.loads(store.blob(name or "none") or b""))
        except (ValueError, TypeError):
            return None


def logs_elsewhere(run: RunRecord, store: Store) -> list[Path]:
    """What a run that has no logs of its own wrote: from the top of the code, or absolute."""
    trace = Trace.named(run.fingerprint.trace, store)
    if not trace or run.outcome.logged:
        return []
    tables = (".csv", ".tsv", ".jsonl")
    return [Path(name) for name in trace.wrote if is_log_name(name) or name.endswith(tables)]

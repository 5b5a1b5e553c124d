"""A suite's `setup`, run once in a copy of the code."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

from harness.base import redaction
from harness.base.errors import UserError
from harness.running.snapshot import Snapshot, add_git_history


class SetupError(UserError):
    pass


def set_up(
    command: str, snapshot: Snapshot, directory: Path, env: Mapping[str, str]
) -> dict[Path, Path]:
    """Returns what it made, by the path from the top of the code."""
    here = snapshot.folder / directory if snapshot.code else Path.cwd()
    here.mkdir(parents=True, exist_ok=True)
    if snapshot.commit:
        add_git_history(snapshot)
    done = subprocess.run(
        command, shell=True, cwd=here, env=env, errors="replace",
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    if done.returncode:
        output = "\n".join(done.stdout.splitlines()[-15:])
        raise SetupError(
            redaction.hide(
                f"The set-up command failed with exit status {done.returncode} for "
                f"{snapshot.describe or here}. Correct the suite's `setup`: {command}\n{output}"
            )
        )
    if not snapshot.code:
        return {Path(path.name): path for path in here.iterdir()}
    files = set(map(Path, snapshot.files))
    folders = {Path(), directory, *(parent for file in files for parent in file.parents)}
    present = (path for folder in folders for path in (snapshot.folder / folder).iterdir())
    names = {path.relative_to(snapshot.folder) for path in present if path.name != ".git"}
    return {name: snapshot.folder / name for name in names - files - folders}

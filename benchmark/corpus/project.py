"""A piece of training code, with the changes that are to be tried on it."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmark.patches import Patch


class Entry(NamedTuple):
    """A change, and the command that exercises it."""

    patch: Patch
    file: str
    arguments: str  # of Python
    env_id: str


class Project(NamedTuple):
    name: str
    entries: Sequence[Entry]
    files: Sequence[str] = ()  # to copy from this repository into the root of the project
    package: str | None = None  # an installed one, to copy as the project's own source
    cleanrl_script: str | None = None
    metric: str | None = None


def entries(file: str, arguments: str, env_id: str, *patches: Patch) -> list[Entry]:
    return [Entry(patch, file, arguments, env_id) for patch in patches]

"""Handle extras: the files in the working tree that are not code, such as ignored data.

An extra is copied for each run, linked if the suite lists it under `share`, or left out if it is
too large. Only a shared extra can be modified by a run.
"""

import contextlib
import glob
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.base.files import copy_file
from harness.probe.hooks import below
from harness.workspace.python import is_environment
from harness.workspace.snapshot import Snapshot
from harness.workspace.workdir import is_outside, place_in_copy

MAX_COPIED_BYTES, MAX_COPIED_FILES = 256 * 2**20, 20_000  # For all extras together.


@dataclass
class Contents:
    """Everything inside one file or folder, as paths from the repository's root."""

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    # Symlinks within the tree, and their targets.
    links: dict[str, str] = field(default_factory=dict)
    environments: list[str] = field(default_factory=list)
    size: int = 0

    @property
    def share_of_limit(self) -> float:
        """The fraction of the size limit or of the file limit that is used, whichever is larger."""
        count = len(self.files) + len(self.folders) + len(self.links)
        return max(self.size / MAX_COPIED_BYTES, count / MAX_COPIED_FILES)


def what_fits(
    root: Path, names: Iterable[str], is_skipped: Callable[[str], bool]
) -> tuple[list[Contents], list[str]]:
    """Choose which paths can be copied within the limits, taking the smallest first.

    Returns the contents of the paths that fit, and the names of those that do not.
    """
    contents = {name: _contents(str(root), name, is_skipped) for name in _outermost(names)}
    fitting, too_large, total = [], [], 0.0
    for name in sorted(contents, key=lambda name: contents[name].share_of_limit):
        total += contents[name].share_of_limit
        if total <= 1:
            fitting.append(contents[name])
        else:
            too_large.append(name)
    return fitting, sorted(too_large)


def copy_contents(contents: Contents, origin: Path, tree: Path) -> None:
    """Copy files, folders and symlinks from the user's working tree into the template."""
    for name in contents.folders:
        with _if_free(tree, name) as destination:
            destination.mkdir(parents=True)
    for name in contents.files:
        with _if_free(tree, name) as destination:
            destination.parent.mkdir(parents=True, exist_ok=True)
            copy_file(str(origin / name), str(destination))
    for name, target in contents.links.items():
        with _if_free(tree, name) as destination:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.symlink_to(os.path.relpath(tree / target, destination.parent))


def shared_names(patterns: Iterable[str], snapshot: Snapshot) -> dict[str, list[str]]:
    """Return the extras that each pattern of the suite's `share` matches.

    A pattern is tried relative to the working directory, and then to the repository's root.
    """
    matches = {}
    for pattern in patterns:
        roots = (Path.cwd(), snapshot.origin)
        typed = os.path.expanduser(pattern.strip().replace("\\", "/"))
        full_patterns = [
            os.path.join(glob.escape(str(p)), t) for t in (typed, typed.lstrip("/")) for p in roots
        ]
        paths = next(
            filter(
                None, (glob.glob(full_pattern, recursive=True) for full_pattern in full_patterns)
            ),
            [],
        )
        names = [os.path.relpath(path, snapshot.origin) for path in paths]
        matches[pattern] = _outermost(
            # Inside the repository, a shared folder may also hold code, which stays a copy.
            name if is_outside(name) else max(name, extra, key=len)
            for name in names
            for extra in snapshot.extras
            if _overlap(name, extra)
        )
    return matches


def _overlap(name: str, extra: str) -> bool:
    """Return whether either of two paths from the repository's root contains the other."""
    if name == ".":
        return not is_outside(extra)
    name, extra = place_in_copy(name), place_in_copy(extra)
    return below([name], extra) is not None or below([extra], name) is not None


@contextlib.contextmanager
def _if_free(tree: Path, name: str) -> Iterator[Path]:
    """Yield a path's destination in the template, and ignore a failure to create it.

    A file that the code or `setup` already put there is kept, and an unreadable source is skipped.
    """
    with contextlib.suppress(
        FileExistsError, NotADirectoryError, FileNotFoundError, PermissionError
    ):
        yield tree / place_in_copy(name)


def _outermost(names: Iterable[str]) -> list[str]:
    """Return the paths that do not lie inside another of the given paths."""
    by_place = {Path(place_in_copy(name)): name for name in names}
    return sorted(
        name for place, name in by_place.items() if by_place.keys().isdisjoint(place.parents)
    )


def _contents(root: str, top: str, is_skipped: Callable[[str], bool]) -> Contents:
    """List everything under `top`, stopping once the copy limit is exceeded.

    A symlink that points outside the tree is treated as the file or folder that it points to.
    """
    contents, pending = Contents(), [top]
    while pending and contents.share_of_limit <= 1:
        name = pending.pop()
        path = f"{root}/{name}"
        if is_skipped(name):
            continue
        with contextlib.suppress(OSError):
            inside = below([root], os.path.realpath(path)) if os.path.islink(path) else None
            if inside is not None:
                contents.links[name] = inside
            elif stat.S_ISREG((status := os.stat(path)).st_mode):
                contents.files.append(name)
                contents.size += status.st_size
            elif is_environment(path):
                contents.environments.append(name)
            else:
                pending += [f"{name}/{inner}" for inner in os.listdir(path)]
                contents.folders.append(name)
    return contents


def names_in(root: Path) -> set[str]:
    """Return the relative path of everything under a folder, except `.git` and `__pycache__`."""
    names = (path.relative_to(root) for path in root.rglob("*"))
    return {str(name) for name in names if not {".git", "__pycache__"} & set(name.parts)}

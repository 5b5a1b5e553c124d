"""What is in the working tree and is not code: it is copied, shared or left out, never exposed."""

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

MAX_COPIED_BYTES, MAX_COPIED_FILES = 256 * 2**20, 20_000  # of all extras together


@dataclass
class Contents:
    """Of one file or folder. Names are from the top of the tree."""

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # to other names
    environments: list[str] = field(default_factory=list)
    size: int = 0

    @property
    def share_of_limit(self) -> float:
        count = len(self.files) + len(self.folders) + len(self.links)
        return max(self.size / MAX_COPIED_BYTES, count / MAX_COPIED_FILES)


def what_fits(
    root: Path, names: Iterable[str], is_skipped: Callable[[str], bool]
) -> tuple[list[Contents], list[str]]:
    """The contents of as many as the limit allows, smallest first, and the names of the rest."""
    found = {name: _contents(str(root), name, is_skipped) for name in _outermost(names)}
    fitting, too_large, total = [], [], 0.0
    for name in sorted(found, key=lambda name: found[name].share_of_limit):
        total += found[name].share_of_limit
        if total <= 1:
            fitting.append(found[name])
        else:
            too_large.append(name)
    return fitting, sorted(too_large)


def copy_contents(contents: Contents, origin: Path, tree: Path) -> None:
    for name in contents.folders:
        with _if_free(tree, name) as place:
            place.mkdir(parents=True)
    for name in contents.files:
        with _if_free(tree, name) as place:
            place.parent.mkdir(parents=True, exist_ok=True)
            copy_file(str(origin / name), str(place))
    for name, target in contents.links.items():
        with _if_free(tree, name) as place:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(os.path.relpath(tree / target, place.parent))


def shared_names(patterns: Iterable[str], snapshot: Snapshot) -> dict[str, list[str]]:
    """For each of a suite's `share`, from the working directory or else the top: its extras."""
    found = {}
    for pattern in patterns:
        places = (Path.cwd(), snapshot.origin)
        typed = os.path.expanduser(pattern.strip().replace("\\", "/"))
        forms = [
            os.path.join(glob.escape(str(p)), t) for t in (typed, typed.lstrip("/")) for p in places
        ]
        paths = next(filter(None, (glob.glob(form, recursive=True) for form in forms)), [])
        names = [os.path.relpath(path, snapshot.origin) for path in paths]
        found[pattern] = _outermost(
            # Inside the repository, a shared folder may also hold code, which stays a copy.
            name if is_outside(name) else max(name, extra, key=len)
            for name in names
            for extra in snapshot.extras
            if _overlap(name, extra)
        )
    return found


def _overlap(name: str, extra: str) -> bool:
    """Return whether one of two paths from the top holds the other."""
    if name == ".":
        return not is_outside(extra)
    name, extra = place_in_copy(name), place_in_copy(extra)
    return below([name], extra) is not None or below([extra], name) is not None


@contextlib.contextmanager
def _if_free(tree: Path, name: str) -> Iterator[Path]:
    """What the code or its set-up has there stays, and what cannot be read is passed over."""
    with contextlib.suppress(
        FileExistsError, NotADirectoryError, FileNotFoundError, PermissionError
    ):
        yield tree / place_in_copy(name)


def _outermost(names: Iterable[str]) -> list[str]:
    by_place = {Path(place_in_copy(name)): name for name in names}
    return sorted(
        name for place, name in by_place.items() if by_place.keys().isdisjoint(place.parents)
    )


def _contents(root: str, top: str, is_skipped: Callable[[str], bool]) -> Contents:
    """A link out of the tree counts as what it leads to. The walk ends at the limit."""
    found, pending = Contents(), [top]
    while pending and found.share_of_limit <= 1:
        name = pending.pop()
        path = f"{root}/{name}"
        if is_skipped(name):
            continue
        with contextlib.suppress(OSError):
            inside = below([root], os.path.realpath(path)) if os.path.islink(path) else None
            if inside is not None:
                found.links[name] = inside
            elif stat.S_ISREG((status := os.stat(path)).st_mode):
                found.files.append(name)
                found.size += status.st_size
            elif is_environment(path):
                found.environments.append(name)
            else:
                pending += [f"{name}/{inner}" for inner in os.listdir(path)]
                found.folders.append(name)
    return found


def names_in(root: Path) -> set[str]:
    names = (path.relative_to(root) for path in root.rglob("*"))
    return {str(name) for name in names if not {".git", "__pycache__"} & set(name.parts)}

"""Give each run a private working directory, which is a copy of its version's template.

Afterwards, whatever the script wrote there is moved to the run's folder in the store. The directory
is then restored, so that the next run can use it without another full copy.
"""

import contextlib
import glob
import itertools
import json
import marshal
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.base.files import copy_file, remove, try_lock

Stamp = tuple[int, int]  # A file's size and ctime, which show whether it was modified.
FOLDER: Stamp = (-1, 0)
TOP = "tree"  # The copy is nested in a folder of its own, so that `..` is private too.
# The folder of a copy that holds the paths from outside the repository.
OUTSIDE = "curvediff-outside"


@dataclass(frozen=True)
class WorkdirLayout:
    """Describes a template, so that each run's supervisor can build a working directory from it."""

    template: str
    origin: str  # The user's working tree.
    directory: str  # Where the command runs, relative to the repository's root.
    name: str = ""
    worktrees: list[str] = field(default_factory=list)  # Empty outside a git repository.
    # `files` and `folders` are copied from the template.
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)  # The user's files that are not code.
    # Paths that are symlinked rather than copied, with their targets.
    links: dict[str, str] = field(default_factory=dict)
    # Virtual environments that a run sees only as forwarding scripts.
    environments: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # Extras that are too large to copy.
    # For each top-level module, the packages that provide it.
    modules: dict[str, list[str]] = field(default_factory=dict)
    share: list[str] = field(default_factory=list)  # The suite's `share` patterns.

    @classmethod
    def load(cls, path: Path) -> "WorkdirLayout":
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    def locate(self, name: str) -> str:
        """Return the real file that a run sees under a path relative to the repository's root.

        An absolute path is returned unchanged.
        """
        if os.path.isabs(name):
            return name
        if link := entry_over(name, self.links):
            return self.links[link] + name[len(link) :]
        if entry_over(name, self.environments):
            return f"{self.origin}/{name}"
        return f"{self.template}/{place_in_copy(name)}"


def is_outside(name: str) -> bool:
    """Return whether a normalized path from the repository's root points outside the repository."""
    return name.partition("/")[0] == ".."


def place_in_copy(name: str) -> str:
    """Return where a copy stores a path. For example, `../../data` is in `OUTSIDE/2/data`."""
    if not is_outside(name):
        return name
    parts = name.split("/")
    levels = parts.count("..")
    return "/".join([OUTSIDE, str(levels), *parts[levels:]])


def name_of_place(place: str) -> str:
    """Convert a path in a copy back to the user's path. This inverts `place_in_copy`."""
    match = re.fullmatch(rf"{OUTSIDE}/(\d+)(/.*)?", place, re.S)
    return "/".join([".."] * int(match[1])) + (match[2] or "") if match else place


def share_line(layout: WorkdirLayout, names: Collection[str]) -> str:
    """Return the `share = [...]` line that would add these paths to the suite's shared ones."""
    paths = [
        glob.escape(os.path.relpath(name, layout.directory))
        + "/" * os.path.isdir(f"{layout.origin}/{name}")
        for name in names
    ]
    return f"share = {json.dumps([*layout.share, *paths], ensure_ascii=False)}"


def entry_over(name: str, entries: Collection[str]) -> str | None:
    """Return the entry that equals this path or is one of its parent folders, if any."""
    while name and name not in entries:
        name = name.rpartition("/")[0]
    return name or None


@contextlib.contextmanager
def working_directory(layout: WorkdirLayout, output: Path) -> Iterator[Path]:
    """Yield a clean copy of the template, and afterwards move new or changed files to `output`."""
    for number in itertools.count():
        home = Path(layout.template).with_name(f"work-{number}")
        if lock := try_lock(home.with_suffix(".lock")):
            break
    assert lock
    with lock:
        stamps_file = home.with_suffix(".stamps")  # This file exists only while the copy is clean.
        if stamps_file.exists():
            stamps = marshal.loads(stamps_file.read_bytes())
            stamps_file.unlink()
        else:
            remove(home)
            stamps = _restore(layout, home, {})
        try:
            yield home / TOP
        finally:
            untouched = _move_changes(str(home), "", stamps, output)
            # If the disk is full, the next run makes a new copy.
            with contextlib.suppress(OSError):
                stamps = _restore(layout, home, untouched)
                (draft := home.with_suffix(".draft")).write_bytes(marshal.dumps(stamps))
                draft.rename(stamps_file)


def without_old_rows(log: Path, old: Path) -> None:
    """Remove from a log the rows that it already had before the run, but keep its header."""
    before, after = old.read_bytes(), log.read_bytes()
    if len(after) > len(before) and after.startswith(before):
        header = re.match(rb"(#.*\n)*([^\d{\n-].*\n)?", before)
        assert header
        log.write_bytes(header[0] + after[len(before) :].removeprefix(header[0]))


def _restore(layout: WorkdirLayout, home: Path, present: dict[str, Stamp]) -> dict[str, Stamp]:
    """Copy whatever is not in `present` from the template, and return the stamps of all files."""
    stamps = dict(present)
    for name in ("", *layout.folders):
        if (key := f"{TOP}/{name}".rstrip("/")) not in stamps:
            (home / key).mkdir(parents=True)
            stamps[key] = FOLDER
    for name in (*layout.files, *layout.links):
        if (key := f"{TOP}/{place_in_copy(name)}") not in stamps:
            source, destination = f"{layout.template}/{name}", f"{home}/{key}"
            if name in layout.links or os.path.islink(source):
                os.symlink(layout.links.get(name) or os.readlink(source), destination)
            else:
                copy_file(source, destination)
            stamps[key] = _stamp(os.lstat(destination))
    return stamps


def _move_changes(home: str, folder: str, stamps: dict[str, Stamp], output: Path) -> dict:
    """Move new and modified files to `output`, and return the stamps of the untouched ones."""
    untouched = {}
    for entry in list(os.scandir(f"{home}/{folder}")):
        name, is_folder = folder + entry.name, entry.is_dir(follow_symlinks=False)
        if is_folder and not os.access(entry.path, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(entry.path, 0o755)
        if is_folder and stamps.get(name) == FOLDER:
            untouched[name] = FOLDER
            untouched |= _move_changes(home, f"{name}/", stamps, output)
        elif stamps.get(name) == _stamp(entry.stat(follow_symlinks=False)):
            untouched[name] = stamps[name]
        elif "/.git/" in f"{name}/":
            remove(Path(entry.path))
        elif entry.name != "__pycache__":
            target = output / (name[len(TOP) + 1 :] if folder else f"outside/{name}")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(entry.path, target)
    return untouched


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_size, stat.st_ctime_ns  # Unlike mtime, ctime cannot be set by a script.

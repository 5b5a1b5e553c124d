"""A run's own working directory: a copy of its side's template, which no other run is using.

Whatever a script writes there is moved to its run's folder afterwards. The directory is then put
back as it was, and serves the next run without another copy.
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

Stamp = tuple[int, int]
FOLDER: Stamp = (-1, 0)
TOP = "tree"  # in a folder of its own, so that `..` is private too
OUTSIDE = "curvediff-outside"  # in a copy; holds what the command names above the top


@dataclass(frozen=True)
class WorkdirLayout:
    """Written once for a checkout, and read by the supervisor of each of its runs."""

    template: str
    origin: str  # the working tree
    directory: str  # where the command runs, from the top
    name: str = ""
    worktrees: list[str] = field(default_factory=list)  # of the repository; none outside git
    files: list[str] = field(default_factory=list)  # these two are copied from the template
    folders: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)  # the user's, and not code
    links: dict[str, str] = field(default_factory=dict)  # what is used in place, and where it is
    environments: list[str] = field(default_factory=list)  # of which a run has only a stand-in
    left_out: list[str] = field(default_factory=list)
    modules: dict[str, list[str]] = field(default_factory=dict)  # the packages that have each
    share: list[str] = field(default_factory=list)  # as the suite has it

    @classmethod
    def load(cls, path: Path) -> "WorkdirLayout":
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    def locate(self, name: str) -> str:
        """The file that a run gets for a path from the top. An absolute path is itself."""
        if os.path.isabs(name):
            return name
        if link := entry_over(name, self.links):
            return self.links[link] + name[len(link) :]
        if entry_over(name, self.environments):
            return f"{self.origin}/{name}"
        return f"{self.template}/{place_in_copy(name)}"


def is_outside(name: str) -> bool:
    """Return whether a normalized path from the top leads out of the working tree."""
    return name.partition("/")[0] == ".."


def place_in_copy(name: str) -> str:
    """Return where a copy keeps a path from the top: `../../data` is in `OUTSIDE/2/data`."""
    if not is_outside(name):
        return name
    parts = name.split("/")
    levels = parts.count("..")
    return "/".join([OUTSIDE, str(levels), *parts[levels:]])


def name_of_place(place: str) -> str:
    """Return the path from the top that a place in a copy stands for."""
    match = re.fullmatch(rf"{OUTSIDE}/(\d+)(/.*)?", place, re.S)
    return "/".join([".."] * int(match[1])) + (match[2] or "") if match else place


def share_line(layout: WorkdirLayout, names: Collection[str]) -> str:
    """For the suite, so that runs get these too."""
    paths = [
        glob.escape(os.path.relpath(name, layout.directory))
        + "/" * os.path.isdir(f"{layout.origin}/{name}")
        for name in names
    ]
    return f"share = {json.dumps([*layout.share, *paths], ensure_ascii=False)}"


def entry_over(name: str, entries: Collection[str]) -> str | None:
    """The entry that is this file, or a folder above it."""
    while name and name not in entries:
        name = name.rpartition("/")[0]
    return name or None


@contextlib.contextmanager
def working_directory(layout: WorkdirLayout, output: Path) -> Iterator[Path]:
    """Yields its top. What is written ends up in `output`."""
    for number in itertools.count():
        home = Path(layout.template).with_name(f"work-{number}")
        if lock := try_lock(home.with_suffix(".lock")):
            break
    assert lock
    with lock:
        record = home.with_suffix(".stamps")  # there only while the copy is known to be clean
        if record.exists():
            stamps = marshal.loads(record.read_bytes())
            record.unlink()
        else:
            remove(home)
            stamps = _restore(layout, home, {})
        try:
            yield home / TOP
        finally:
            untouched = _move_changes(str(home), "", stamps, output)
            with contextlib.suppress(OSError):  # on a full disk, the next run starts afresh
                stamps = _restore(layout, home, untouched)
                (draft := home.with_suffix(".draft")).write_bytes(marshal.dumps(stamps))
                draft.rename(record)


def without_old_rows(log: Path, old: Path) -> None:
    """Of a log that a run appended to, keep the header and what the run added."""
    before, after = old.read_bytes(), log.read_bytes()
    if len(after) > len(before) and after.startswith(before):
        header = re.match(rb"(#.*\n)*([^\d{\n-].*\n)?", before)
        assert header
        log.write_bytes(header[0] + after[len(before) :].removeprefix(header[0]))


def _restore(layout: WorkdirLayout, home: Path, present: dict[str, Stamp]) -> dict[str, Stamp]:
    stamps = dict(present)
    for name in ("", *layout.folders):
        if (key := f"{TOP}/{name}".rstrip("/")) not in stamps:
            (home / key).mkdir(parents=True)
            stamps[key] = FOLDER
    for name in (*layout.files, *layout.links):
        if (key := f"{TOP}/{place_in_copy(name)}") not in stamps:
            source, place = f"{layout.template}/{name}", f"{home}/{key}"
            if name in layout.links or os.path.islink(source):
                os.symlink(layout.links.get(name) or os.readlink(source), place)
            else:
                copy_file(source, place)
            stamps[key] = _stamp(os.lstat(place))
    return stamps


def _move_changes(home: str, folder: str, stamps: dict[str, Stamp], output: Path) -> dict:
    """Returns the stamps of what is still as it was placed."""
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
    return stat.st_size, stat.st_ctime_ns  # unlike the time of modification, no script can set it

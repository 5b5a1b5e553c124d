"""A run's own working directory: the snapshot's files, and links to everything that is not code.

Whatever a script writes by a relative path, short of a linked folder, is moved to its run's folder
afterwards. The directory is then as it was, and serves the next run without another copy.
"""

import contextlib
import itertools
import marshal
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from harness.base.files import try_lock
from harness.base.suite import is_log_name
from harness.running.layout import Layout
from harness.running.probe import below

MAX_COPIED_BYTES = 16 * 2**20  # larger files are data, which the runs share

Stamp = tuple[int, int]
FOLDER: Stamp = (-1, 0)


@contextlib.contextmanager
def working_directory(layout: Layout, output: Path) -> Iterator[Path]:
    """Yields the top of a copy that no other run is using. What is written ends up in `output`."""
    for number in itertools.count():
        work = Path(layout.folder).with_name(f"work-{number}")
        if lock := try_lock(work.with_suffix(".lock")):
            break
    assert lock
    with lock:
        record = work.with_suffix(".stamps")  # there only while the copy is known to be clean
        if record.exists():
            code = marshal.loads(record.read_bytes())
            record.unlink()
        else:
            shutil.rmtree(work, ignore_errors=True)
            code = _place_code(layout, layout.files, work)
        links = _place_links(layout, work)
        try:
            yield work
        finally:
            stamps = code | links
            untouched = _move_changes(str(work), "", stamps, output)
            for name in links.keys() & untouched:
                if links[name] != FOLDER:
                    (work / name).unlink()
            changed = [name for name in code.keys() - untouched if code[name] != FOLDER]
            with contextlib.suppress(OSError):  # on a full disk, the next run starts afresh
                restored = code | _place_code(layout, changed, work)
                (draft := work.with_suffix(".draft")).write_bytes(marshal.dumps(restored))
                draft.rename(record)


def _place_code(layout: Layout, names: list[str], work: Path) -> dict[str, Stamp]:
    # A committed log is left out, lest a script append to it.
    names = [name for name in names if not is_log_name(name)]
    stamps = _make_folders(work, {layout.directory, *(name.rpartition("/")[0] for name in names)})
    for name in names:
        source = Path(layout.folder, name)
        if source.is_symlink():
            (work / name).symlink_to(source.readlink())
        else:
            _copy_or_link(source, work / name)
        stamps[name] = _stamp((work / name).lstat())
    return stamps


def _place_links(layout: Layout, work: Path) -> dict[str, Stamp]:
    stamps: dict[str, Stamp] = {}
    for name, target in sorted(layout.links.items()):
        place, real = work / name, Path(target).resolve()
        if is_log_name(name) or os.path.lexists(place):
            continue
        if place.parent.resolve().is_relative_to(work):
            stamps |= _make_folders(work, {name.rpartition("/")[0]})
            inside = below(layout.worktrees, str(real))
            is_code = inside is not None and Path(layout.folder, inside).exists()
            if is_code and Path(target).is_symlink():
                place.symlink_to(work / str(inside))
            else:
                _copy_or_link(Path(target), place)
            stamps[name] = _stamp(place.lstat())
    return stamps


def _make_folders(work: Path, names: set[str]) -> dict[str, Stamp]:
    for name in names:
        (work / name).mkdir(parents=True, exist_ok=True)
    return {str(folder): FOLDER for name in names for folder in (Path(name), *Path(name).parents)}


def _copy_or_link(original: Path, place: Path) -> None:
    """A script that overwrites a file should overwrite only its own copy."""
    is_small = original.is_file() and original.stat().st_size <= MAX_COPIED_BYTES
    if is_small and not original.is_symlink() and os.access(original, os.R_OK):
        shutil.copy2(original, place)
    else:
        place.symlink_to(original)


def _move_changes(work: str, folder: str, stamps: dict[str, Stamp], output: Path) -> set[str]:
    """Returns the names that are still as they were placed."""
    untouched = set()
    for entry in list(os.scandir(f"{work}/{folder}")):
        name, is_folder = folder + entry.name, entry.is_dir(follow_symlinks=False)
        if is_folder and stamps.get(name) == FOLDER:
            untouched |= _move_changes(work, f"{name}/", stamps, output)
        elif stamps.get(name) == _stamp(entry.stat(follow_symlinks=False)):
            untouched.add(name)
        elif entry.name != "__pycache__":
            (output / folder).mkdir(parents=True, exist_ok=True)
            shutil.move(entry.path, output / name)
    return untouched


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_size, stat.st_mtime_ns ^ stat.st_mode

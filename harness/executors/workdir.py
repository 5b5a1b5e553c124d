"""A run's own working directory: the snapshot's files, and links to everything that is not code.

Whatever a script writes by a relative path therefore lands in its run's folder, where no other
run can mix with it.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

MAX_COPIED_BYTES = 2**20  # larger files are data, which the runs share


@contextlib.contextmanager
def working_directory(layout_file: Path, work: Path) -> Iterator[Path]:
    """Yields the folder to run in. Afterwards only what the script wrote is left."""
    layout = json.loads(layout_file.read_text())
    source, origin = Path(layout["folder"]), Path(layout["origin"])
    for folder in {os.path.dirname(name) for name in layout["files"]} | {layout["directory"]}:  # noqa: PTH120
        (work / folder).mkdir(parents=True, exist_ok=True)

    for name in layout["files"]:
        if (source / name).is_symlink():
            target = (source / name).readlink()
            leaves_tree = os.path.normpath(Path(name).parent / target).startswith("..")
            (work / name).symlink_to((origin / name).parent / target if leaves_tree else target)
        elif (source / name).stat().st_size > MAX_COPIED_BYTES:
            (work / name).symlink_to(source / name)
        else:
            shutil.copy(source / name, work / name)
    placed = list(layout["files"])
    for name, target in sorted(layout["links"].items()):
        place = work / name
        if not os.path.lexists(place) and place.parent.resolve().is_relative_to(work):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(target)
            placed.append(name)
    stamps = {name: _stamp(work / name) for name in placed}
    try:
        yield work / layout["directory"]
    finally:
        for name, stamp in stamps.items():
            with contextlib.suppress(OSError):
                if _stamp(work / name) == stamp:
                    (work / name).unlink()
        for parent, _, _ in os.walk(work, topdown=False):
            with contextlib.suppress(OSError):
                (shutil.rmtree if parent.endswith("/__pycache__") else os.rmdir)(parent)


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.lstat()
    return stat.st_size, stat.st_mtime_ns

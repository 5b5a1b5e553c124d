"""A snapshot made ready to run a suite's command, and only its own code."""

import contextlib
import functools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.base import redaction
from harness.base.files import digest, file_hash, path_matcher, try_lock, write_atomically
from harness.base.git import Repository
from harness.base.suite import Suite
from harness.running import machine
from harness.running.inputs import is_library_cache
from harness.running.layout import Layout
from harness.running.probe import below, is_installed
from harness.running.setup_command import set_up
from harness.running.snapshot import Snapshot, snapshot_outside_git, take_snapshot
from harness.store.manifest import ACTIVE
from harness.store.store import Store

LOG_FOLDERS = ("runs", "wandb", "videos")  # each run starts with its own, empty


class Checkout:
    def __init__(self, snapshot: Snapshot, suite: Suite, store: Store) -> None:
        self.snapshot, self.suite, self.store = snapshot, suite, store
        self.home = snapshot.folder.parent
        self.directory = Path.cwd().relative_to(snapshot.origin)
        names = [*LOG_FOLDERS, suite.log_dir] if suite.log_dir else LOG_FOLDERS
        self.log_folders = [self.directory / name for name in names]
        self.cases = suite.cases()
        self.path = machine.search_path(suite.variables.get("PATH"), [Path.cwd(), snapshot.origin])
        self.setup = suite.setup and redaction.hide(suite.setup)
        self.worktrees = Repository(snapshot.origin).worktrees() if snapshot.code else []
        self.outside_scripts = self._outside_scripts()

    @property
    def name(self) -> str | None:
        """Git's name for the code, and what an ablation adds to the command."""
        describe = self.snapshot.describe
        return describe and f"{describe} {redaction.hide(self.suite.arguments)}".strip()

    @property
    def scripts(self) -> str:
        return digest(sorted(self.outside_scripts.values())) if self.outside_scripts else ""

    @functools.cached_property
    def is_ignored(self) -> Callable[[str], bool]:
        """Whether a file is no code. Nor is the suite's file: its runs record what it told them."""
        matches = path_matcher(self.suite.ignore)
        return lambda name: name == self.suite_file or matches(name)

    def is_local_input(self, name: str) -> bool:
        """Whether a file of a trace is the user's own, but outside what git tracks here."""
        if name in self.snapshot.files or is_installed(name):
            return False
        if Path(name).is_absolute():
            return not is_library_cache(name)
        if link := self.layout.link_over(name):
            return self.layout.links[link] == self.snapshot.links.get(link)  # or `setup` made it
        return Repository(self.snapshot.origin).ignores(self.snapshot.origin / name)  # it has gone

    @functools.cached_property
    def suite_file(self) -> str | None:
        inside = self.suite.path and self._inside(str(self.suite.path))
        return str(inside) if inside else None

    @functools.cached_property
    def program(self) -> str:
        code = [entry for entry in self.snapshot.files.items() if not self.is_ignored(entry[0])]
        return digest(sorted(code), self.snapshot.large_data, length=40)

    def prepare(self) -> None:
        """Run the suite's set-up, and ask the command's Python what it has. Both happen once."""
        _ = self.python

    @functools.cached_property
    def layout(self) -> Layout:
        snapshot = self.snapshot
        links = {
            path: target
            for path, target in snapshot.links.items()
            if not self._is_private(Path(path)) and not os.path.lexists(snapshot.folder / path)
        }
        self._redirect_symlinks()
        if self.suite.setup:
            env = os.environ | self.suite.variables
            env |= {"PATH": self.path, "CURVEDIFF_CACHE": str(self.store.cache)}
            made = set_up(self.suite.setup, snapshot, self.directory, env)
            links |= {
                str(name): str(path) for name, path in made.items() if not self._is_private(name)
            }
            if (venv := made.get(self.directory / ".venv")) and (venv / "bin").is_dir():
                self.path = f"{venv / 'bin'}{os.pathsep}{self.path}"
        layout = Layout(
            str(snapshot.folder),
            str(snapshot.origin),
            str(self.directory),
            list(snapshot.files),
            links,
            [str(root) for root in self.worktrees],
            snapshot.describe or "",
        )
        layout.save(self.home / "layout.json")
        return layout

    @functools.cached_property
    def python(self) -> machine.Python:
        folder = Path(self.layout.folder)
        words = list(next(iter(self.cases.values())).words)
        here = folder / self.directory if self.suite.setup else Path.cwd()
        return machine.probe_python(words, self.path, here)

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        """Without the project itself, whose installed version says nothing about this code."""
        own = {name for name, folder in self.python.editable.items() if self._inside(folder)}
        return {name: v for name, v in sorted(self.python.packages.items()) if name not in own}

    @functools.cached_property
    def imports(self) -> str:
        """Versions do not say which folder an editable install or a .pth file leads to."""
        folders = (*self.python.editable.values(), *self.python.path)
        usual = re.compile(
            r"^$|/(site|dist)-packages$|/lib(64)?/python[\d.]+t?(\.zip|/lib-dynload)?$"
        )
        return digest([f for f in folders if not usual.search(f) and not self._inside(f)])

    @functools.cached_property
    def import_roots(self) -> list[Path]:
        """Folders to put first on Python's path, ahead of any editable install of the original."""
        if not self.snapshot.code:
            return []
        projects = [Path(), *filter(None, map(self._inside, self.python.editable.values()))]
        roots = [folder for project in projects for folder in (project, project / "src")]
        roots += filter(None, map(self._inside, self.python.path))
        return [root for root in dict.fromkeys(roots) if (self.snapshot.folder / root).is_dir()]

    def relocate(self, word: str, work: Path) -> str:
        """Keep a path in the command meaning what it did, from the run's own working directory."""
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        if not value or not os.path.lexists(value):
            return word
        path = Path(os.path.abspath(value))  # noqa: PTH100 - links must stay unresolved
        inside = self._inside(str(path))
        if not Path(value).is_absolute():
            is_input = inside and self._is_private(inside) and inside not in self.log_folders
            return f"{flag}{equals}{path}" if inside is None or is_input else word
        for name in (inside, self._inside(str(path.resolve()))):
            if name and str(name) in self.snapshot.files:
                return f"{flag}{equals}{work / name}"
        return word

    def _redirect_symlinks(self) -> None:
        """A committed link into the repository leads into the copy, and any other where it did."""
        snapshot = self.snapshot
        for name in (name for name, entry in snapshot.files.items() if entry.startswith("120")):
            link = snapshot.folder / name
            if link.is_symlink():
                target = os.path.normpath((snapshot.origin / name).parent / link.readlink())
                if inside := self._inside(target):
                    target = os.path.relpath(snapshot.folder / inside, link.parent)
                link.unlink()
                link.symlink_to(target)

    def _inside(self, path: str) -> Path | None:
        if not Path(path).is_absolute():
            return None
        place = Path(path).parent.resolve() / Path(path).name
        roots = (self.snapshot.folder, self.snapshot.origin, *self.worktrees)
        inside = below([str(root) for root in roots], str(place))
        return None if inside is None else Path(inside)

    def _is_private(self, path: Path) -> bool:
        in_store = (self.snapshot.origin / path).is_relative_to(self.store.root)
        in_logs = any(path.is_relative_to(folder) for folder in self.log_folders)
        return in_store or in_logs or "__pycache__" in path.parts

    def _outside_scripts(self) -> dict[str, str]:
        """Scripts that the command names and the snapshot lacks. They can only be watched."""
        scripts = {}
        for words in (case.words for case in self.cases.values()):
            for previous, word in zip(["", *words], words, strict=False):
                name = f"{word.replace('.', '/')}.py" if previous == "-m" else word
                if name.endswith((".py", ".sh")) and os.path.isfile(name):  # noqa: PTH113
                    path = Path(name).absolute()
                    inside = self._inside(str(path))
                    links = self.snapshot.links
                    if not inside or any(str(p) in links for p in (inside, *inside.parents)):
                        scripts[str(path)] = file_hash(path)
        return scripts


@contextlib.contextmanager
def checked_out(suite: Suite, store: Store, ref: str | None = None) -> Iterator[Checkout]:
    """A checkout of a commit, or of the working tree as it is now, for as long as it is needed."""
    store.create()
    home = store.root / "code" / uuid.uuid4().hex[:12]
    with store.locked():
        home.mkdir(parents=True)
        lock = try_lock(home / "lock")
    assert lock
    try:
        with lock:
            if repository := Repository.around(Path.cwd(), must_open=True):
                snapshot = take_snapshot(repository, ref, home / "tree")
            else:
                snapshot = snapshot_outside_git(Path.cwd(), home / "tree")
            write_atomically(home / "code", (snapshot.code or "").encode())  # for `gc`
            yield Checkout(snapshot, suite, store)
    finally:
        _remove_unneeded(store)


def keep_checkout(home: Path, run_id: str) -> None:
    """Let it outlive this launcher, until that run is over."""
    with (home / "needed-by").open("a") as file:
        print(run_id, file=file)


def _remove_unneeded(store: Store) -> None:
    with store.locked():
        for home in (store.root / "code").iterdir():
            needed_by = home / "needed-by"
            runs = map(store.read, needed_by.read_text().split()) if needed_by.exists() else ()
            if not any(run and run.status in ACTIVE for run in runs) and (
                lock := try_lock(home / "lock")
            ):
                with lock:
                    shutil.rmtree(home, ignore_errors=True)

"""Prepare a snapshot of the code so that a suite's command can run in it, in isolation."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.base import redaction
from harness.base.files import digest, file_hash, remove, try_lock, write_atomically
from harness.base.git import Repository
from harness.base.suite import Suite, is_log_name, path_matcher
from harness.base.text import listing
from harness.probe.hooks import below, is_installed
from harness.store.record import ACTIVE
from harness.store.store import Store
from harness.workspace.arguments import data_paths, program_words, split_flag
from harness.workspace.environment import Environment
from harness.workspace.extras import copy_contents, names_in, shared_names, what_fits
from harness.workspace.machine import file_state, is_library_cache, syntax_hash
from harness.workspace.python import (
    Python,
    is_python,
    make_stand_in,
)
from harness.workspace.snapshot import (
    Snapshot,
    add_git_history,
    snapshot_outside_git,
    take_snapshot,
)
from harness.workspace.workdir import (
    OUTSIDE,
    WorkdirLayout,
    entry_over,
    is_outside,
    place_in_copy,
    share_line,
)

LOG_FOLDERS = ("runs", "wandb", "videos")  # Each run starts with these folders empty.


class Checkout:
    """One version of the code, with its Python environment, ready to run a suite.

    The checkout's folder is the template from which each run's working directory is copied. It
    links to the user's files only where the suite's `share` asks for that.
    """

    def __init__(self, snapshot: Snapshot, suite: Suite, store: Store) -> None:
        self.snapshot, self.suite, self.store = snapshot, suite, store
        self.home = snapshot.folder.parent
        self.directory = Path.cwd().relative_to(snapshot.origin)
        self.log_folders = {str(self.directory / name) for name in (*LOG_FOLDERS, *suite.log_dirs)}
        self.cases = suite.cases()
        self.programs = program_words(self.cases.values())
        self.setup = suite.setup and redaction.redact(suite.setup)
        self.worktrees = Repository(snapshot.origin).worktrees() if snapshot.tree_hash else []
        self.outside_scripts = self._outside_scripts()
        self.notices: list[str] = []  # Warnings to show the user before training starts.
        self.environment = Environment(suite, snapshot.origin, self.home, store)
        redaction.learn_env_files([Path(), snapshot.origin])

    @property
    def name(self) -> str | None:
        """The version's `git describe` name, followed by any arguments that an ablation adds."""
        describe = self.snapshot.describe
        return describe and f"{describe} {redaction.redact(self.suite.arguments)}".strip()

    @property
    def scripts(self) -> str:
        """A hash of the untracked scripts that the commands name, or "" if there are none."""
        return digest(sorted(self.outside_scripts.values())) if self.outside_scripts else ""

    @functools.cached_property
    def is_ignored(self) -> Callable[[str], bool]:
        """A predicate for the files that do not count as code.

        These are the files that match the suite's `ignore`, and the suite file itself, since each
        run records the settings that it took from that file.
        """
        matches = path_matcher(self.suite.ignore)
        return lambda name: name == self.suite_file or matches(name)

    @functools.cached_property
    def suite_file(self) -> str | None:
        """The suite file's path from the repository's root, or None if it lies elsewhere."""
        inside = self.suite.path and self._inside(str(self.suite.path))
        return str(inside) if inside else None

    @functools.cached_property
    def code_hash(self) -> str:
        """A hash of all the files that count as code, and of large untracked data."""
        code = [entry for entry in self.snapshot.files.items() if not self.is_ignored(entry[0])]
        return digest(sorted(code), self.snapshot.large_data, length=40)

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        """The versions of the installed packages, by name.

        The project's own editable install is left out, because its version number says nothing
        about the code in this checkout.
        """
        own_packages = {
            name for name, folder in self.python.editable.items() if self._inside(folder)
        }
        return {
            name: version
            for name, version in sorted(self.python.packages.items())
            if name not in own_packages
        }

    @functools.cached_property
    def imports(self) -> str:
        """A hash of the non-standard folders outside the checkout that Python imports from.

        Package versions alone do not show where an editable install or a .pth file points.
        """
        folders = (*self.python.editable.values(), *self.python.path)
        standard_folder = re.compile(
            r"^$|/(site|dist)-packages$|/lib(64)?/python[\d.]+t?(\.zip|/lib-dynload)?$"
        )
        return digest([f for f in folders if not standard_folder.search(f) and not self._inside(f)])

    @functools.cached_property
    def import_roots(self) -> list[Path]:
        """Folders to put first on Python's path, ahead of any editable install of the original."""
        if not self.snapshot.tree_hash:
            return []
        projects = [Path(), *filter(None, map(self._inside, self.python.editable.values()))]
        roots = [folder for project in projects for folder in (project, project / "src")]
        roots += filter(None, map(self._inside, self.python.path))
        return [root for root in dict.fromkeys(roots) if (self.snapshot.folder / root).is_dir()]

    def is_local_input(self, name: str) -> bool:
        """Return whether a file that a run read is the user's own but not tracked by git.

        Ignored data files are an example. Installed packages and library caches are not.
        """
        if name in self.snapshot.files or is_installed(name):
            return False
        if Path(name).is_absolute():
            return not is_library_cache(name)
        if os.path.lexists(self.layout.locate(name)):
            return bool(entry_over(name, self.layout.extras))  # Otherwise `setup` created it.
        return Repository(self.snapshot.origin).ignores(self.snapshot.origin / name)

    def is_own_module(self, path: str) -> bool:
        """Return whether an installed file belongs to this project's editable install."""
        top_module = re.split(r"[/.]", path.rpartition("-packages/")[2])[0]
        return any(name not in self.packages for name in self.python.modules.get(top_module, ()))

    def has_own_install(self, package: str) -> bool:
        """Return whether `setup` or uv installed a package privately for this version."""
        private_folders = (Path(f) for f in self.python.path if Path(f).is_relative_to(self.home))
        infos = (
            info.name.lower() for folder in private_folders for info in folder.glob("*.dist-info")
        )
        return any(name.startswith(f"{package.replace('-', '_')}-") for name in infos)

    def file_state(self, name: str) -> str:
        """Return the current hash of a file that a stored run read.

        A file of an installed package is also looked up in this Python's site-packages, because the
        run may come from a machine that installs packages in another folder.
        """
        paths = [self.layout.locate(name)]
        if is_installed(name):
            paths += [
                f"{folder}/{name.rpartition('-packages/')[2]}"
                for folder in self.python.path
                if is_installed(f"{folder}/")
            ]
        return file_state(next(filter(os.path.exists, paths), paths[0]))

    def syntax_hash(self, name: str) -> str | None:
        return syntax_hash(self.layout.locate(name))

    def relocate(self, word: str, work: Path) -> str:
        """Rewrite one word of a command so that its path is valid in the working directory `work`.

        Data and tracked files are redirected to the run's own copy. Programs outside the repository
        get absolute paths. Any other word is returned unchanged.
        """
        if self.suite.python and is_python(word):
            return self.suite.python
        flag, value = split_flag(word)
        if value and not os.path.isabs(value) and word not in self.programs:
            # Data always comes from the run's own copy, whatever links lead to the original.
            if not is_outside(os.path.normpath(self.directory / value)):
                return word
            copied_path = work / place_in_copy(self._relative_to_root(value))
            return f"{flag}{copied_path}{'/' * value.endswith('/')}"
        if not value or not os.path.lexists(value):
            return word
        path = os.path.abspath(value)  # Unlike `resolve`, this does not follow symlinks.
        inside = self._inside(path)
        if not os.path.isabs(value):
            is_conda_prefix = os.path.isdir(f"{path}/conda-meta")
            return flag + path if inside is None or is_conda_prefix else word
        for name in (inside, self._inside(os.path.realpath(path))):
            if name and str(name) in self.snapshot.files:
                return f"{flag}{work / name}"
        return word

    # The template is built once, when `layout` or `python` is first used.

    @property
    def layout(self) -> WorkdirLayout:
        return self._prepared[0]

    @property
    def python(self) -> Python:
        return self._prepared[1]

    def prepare(self) -> None:
        """Build the template now, rather than on first use."""
        _ = self._prepared

    @functools.cached_property
    def _prepared(self) -> tuple[WorkdirLayout, Python]:
        """Build the template: add git history, run `setup`, and copy the untracked files."""
        snapshot, tree = self.snapshot, self.snapshot.folder
        (tree / self.directory).mkdir(parents=True, exist_ok=True)
        snapshot.extras += self._redirect_symlinks()
        snapshot.extras += filter(is_outside, self._named_data)
        layout = WorkdirLayout(
            str(tree),
            str(snapshot.origin),
            str(self.directory),
            snapshot.describe or "",
            [str(root) for root in self.worktrees],
            share=self.suite.share,
        )
        if snapshot.tree_hash:
            for name, commit in {"": snapshot.commit, **snapshot.submodules}.items():
                add_git_history(Repository(snapshot.origin / name), tree / name, commit)
            # Run `setup` before adding untracked files, so that it cannot use stale build output.
            self._set_up(layout)
            self._add_extras(layout)
        else:
            self._add_extras(layout)
            self._set_up(layout)
        python = self.environment.enter(
            tree / self.directory, lambda word: self.relocate(word, tree)
        )
        layout.modules.update(python.modules)
        if python.is_too_old:
            self.notices.append(
                f"The command's Python is {python.packages['python']}. curvediff needs 3.8 or "
                "later to see which files a run reads, so it cannot pass a change to Python "
                "files."
            )
        for name in self._scripts_named():
            inside = self._inside(os.path.abspath(name))
            if inside and not os.path.lexists(layout.locate(str(inside))):
                self.notices.append(
                    f"{snapshot.describe} has no {name}. To run commits that are older than a "
                    "script, copy it out of the repository, and name that copy in --command."
                )
        for parent, folders, files in os.walk(tree):
            prefix = f"{parent}/".removeprefix(f"{tree}/")
            links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
            skipped = {"__pycache__", *links}
            folders[:] = [n for n in folders if n not in skipped and prefix + n not in layout.links]
            layout.folders.extend(prefix + name for name in folders)
            layout.files.extend(
                prefix + n for n in (*files, *links) if prefix + n not in layout.links
            )
        layout.save(self.home / "layout.json")
        return layout, python

    def _redirect_symlinks(self) -> list[str]:
        """Redirect committed symlinks into the copy, and return those that leave the repository.

        The returned links are removed from the copy. Their targets are then copied like ignored
        files.
        """
        snapshot, external_links = self.snapshot, []
        for name in (name for name, entry in snapshot.files.items() if entry.startswith("120")):
            link = snapshot.folder / name
            if link.is_symlink():
                inside = self._inside(
                    os.path.normpath((snapshot.origin / name).parent / link.readlink())
                )
                link.unlink()
                if inside:
                    link.symlink_to(os.path.relpath(snapshot.folder / inside, link.parent))
                else:
                    external_links.append(name)
        return external_links

    def _set_up(self, layout: WorkdirLayout) -> None:
        """Run the suite's `setup` command in the template.

        The files that it creates are copied for each run. Virtual environments, and anything too
        large to copy, are linked instead.
        """
        if self.suite.setup:
            tree, version = self.snapshot.folder, self.snapshot.describe or "the copy"
            names_before = names_in(tree)
            self.environment.set_up(self.suite.setup, tree / self.directory, version)
            fitting, too_large = what_fits(tree, names_in(tree) - names_before, lambda name: False)
            in_place = [
                *too_large,
                *(name for contents in fitting for name in contents.environments),
            ]
            layout.links.update({name: str(tree / name) for name in in_place})

    def _add_extras(self, layout: WorkdirLayout) -> None:
        """Copy the untracked files into the template, and link the paths listed in `share`."""
        origin, tree = self.snapshot.origin, self.snapshot.folder
        for pattern, names in shared_names(self.suite.share, self.snapshot).items():
            absent = [name for name in names if not os.path.lexists(tree / place_in_copy(name))]
            layout.links.update({name: str(origin / name) for name in absent})
            if not names:
                self.notices.append(
                    f"`share` has {pattern!r}, which matches no path that git ignores or that the "
                    "command names. Correct it or remove it."
                )
        inputs = self._inputs_among_logs()

        def is_skipped(name: str) -> bool:
            is_old_log = entry_over(name, self._initially_empty) and not entry_over(name, inputs)
            is_old_log = is_old_log or (is_log_name(name) and Path(name).parent == self.directory)
            is_tool_folder = name.rpartition("/")[2] in ("__pycache__", ".git", ".curvediff")
            return bool(is_old_log or is_tool_folder or entry_over(name, layout.links))

        wanted = [name for name in self.snapshot.extras if not is_skipped(name)] + inputs
        wanted = [
            name
            for name in wanted
            if os.path.lexists(origin / name)
            if is_outside(name) or not os.path.lexists(tree / name) or self._is_code_folder(name)
        ]
        wanted = [
            name for name in wanted if (tree / place_in_copy(name)).resolve().is_relative_to(tree)
        ]
        fitting, too_large = what_fits(origin, wanted, is_skipped)
        for contents in fitting:
            copy_contents(contents, origin, tree)
            for name in contents.environments:
                make_stand_in(
                    tree / place_in_copy(name),
                    origin / name,
                    self.environment.overlay_of(origin / name / "bin/python"),
                )
                layout.environments.append(name)
        for name in layout.links:
            (tree / place_in_copy(name)).parent.mkdir(parents=True, exist_ok=True)
        self._make_folders_for_outputs(layout)
        layout.extras.extend(
            [*wanted, *(n for n, target in layout.links.items() if target == str(origin / n))]
        )
        layout.left_out.extend(too_large)
        if too_large:
            self.notices.append(
                f"Too large to copy for each run, and so left out: {listing(too_large)}. If runs "
                "need these paths, let them use the originals by adding this to the suite: "
                f"{share_line(layout, too_large)}"
            )

    def _make_folders_for_outputs(self, layout: WorkdirLayout) -> None:
        """Create the parent folder of each `../` path in the copy, so that runs can write there."""
        origin, tree = self.snapshot.origin, self.snapshot.folder
        for name in filter(is_outside, self._named_data):
            if os.path.isdir((origin / name).parent) and not entry_over(name, layout.links):
                (tree / place_in_copy(name)).parent.mkdir(parents=True, exist_ok=True)
        if (tree / OUTSIDE).is_dir():
            (tree / OUTSIDE / ".gitignore").write_text("*\n")

    @functools.cached_property
    def _named_data(self) -> list[str]:
        """The commands' arguments as paths from the repository's root. They need not exist."""
        paths = data_paths(self.cases.values(), self.programs)
        return sorted({self._relative_to_root(path) for path in paths if not os.path.isabs(path)})

    def _relative_to_root(self, path: str) -> str:
        return os.path.relpath(path, self.snapshot.origin)  # Symlinks are not followed.

    @functools.cached_property
    def _initially_empty(self) -> set[str]:
        """The folders that are not copied for a run: the log folders and the store."""
        return {*self.log_folders, str(self._inside(str(self.store.root)))}

    def _is_code_folder(self, name: str) -> bool:
        return any(file.startswith(f"{name}/") for file in self.snapshot.files)

    def _inputs_among_logs(self) -> list[str]:
        """Return the paths inside log folders that a command names, such as a checkpoint."""
        return [
            name
            for name in (*self._named_data, *map(self._relative_to_root, self._scripts_named()))
            if name not in self._initially_empty and entry_over(name, self._initially_empty)
        ]

    def _inside(self, path: str) -> Path | None:
        """Return an absolute path relative to the repository's root, or None if it is outside."""
        if not Path(path).is_absolute():
            return None
        resolved = Path(path).parent.resolve() / Path(path).name
        roots = (self.snapshot.folder, self.snapshot.origin, *self.worktrees)
        inside = below([str(root) for root in roots], str(resolved))
        return None if inside is None else Path(inside)

    def _outside_scripts(self) -> dict[str, str]:
        """Return the hash of each script that a command names and git does not track."""
        scripts = {}
        for path in map(os.path.abspath, self._scripts_named()):
            if not (inside := self._inside(path)) or entry_over(str(inside), self.snapshot.extras):
                scripts[path] = file_hash(Path(path))
        return scripts

    def _scripts_named(self) -> Iterator[str]:
        for words in (case.words for case in self.cases.values()):
            for previous, word in zip(["", *words], words, strict=False):
                name = f"{word.replace('.', '/')}.py" if previous == "-m" else word
                if name.endswith((".py", ".sh")) and os.path.isfile(name):
                    yield name


@contextlib.contextmanager
def checked_out(suite: Suite, store: Store, ref: str | None = None) -> Iterator[Checkout]:
    """Yield a temporary checkout of a commit, or of the working tree if `ref` is None."""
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
            write_atomically(home / "code", (snapshot.tree_hash or "").encode())  # `gc` reads this.
            yield Checkout(snapshot, suite, store)
    finally:
        _remove_unneeded(store)


def keep_checkout(home: Path, run_id: str) -> None:
    """Keep a checkout on disk until the given run ends, even if this process exits first."""
    with (home / "needed-by").open("a") as file:
        print(run_id, file=file)


def _remove_unneeded(store: Store) -> None:
    """Delete the checkouts that no process holds and no active run needs."""
    with store.locked():
        for home in (store.root / "code").iterdir():
            needed_by = home / "needed-by"
            runs = map(store.read, needed_by.read_text().split()) if needed_by.exists() else ()
            if not any(run and run.status in ACTIVE for run in runs) and (
                lock := try_lock(home / "lock")
            ):
                with lock, contextlib.suppress(OSError):
                    remove(home)

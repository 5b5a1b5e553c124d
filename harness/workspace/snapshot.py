"""Make a frozen copy of a commit or of the working tree, and give that version a name."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from harness.base import redaction
from harness.base.errors import UserError
from harness.base.files import digest
from harness.base.git import Repository
from harness.base.runs import DIRTY
from harness.base.text import listing

MAX_UNTRACKED_FILES = 20_000
MAX_COPIED_BYTES = 32 * 2**20  # A larger untracked file is data, identified by its size and mtime.
MAX_DIFF_CHARACTERS = 1_000_000

# Files that training and its tools leave behind. If untracked, they do not count as a change to the
# code.
LEFTOVERS = re.compile(
    r"(^|/)(__pycache__|\.curvediff|\.\w+_cache|[^/]+\.egg-info)/"
    r"|(^|/)(runs|wandb|videos)/(?!.*\.py$)"
    r"|(^|/)(nohup\.out|slurm-[\d_]+\.out|events\.out\.tfevents[^/]*|\.DS_Store)$"
    r"|\.(log|pyc|swp)$"
)


@dataclass
class Snapshot:
    """A copy of one version of the code, with what git knows about that version."""

    origin: Path  # The repository's root or, outside git, the working directory.
    folder: Path
    describe: str | None = None
    commit: str | None = None
    tree_hash: str | None = None
    diff: str = ""
    files: dict[str, str] = field(default_factory=dict)  # Each copied file's git mode and hash.
    # What `tree_hash` covers besides git's tree: large untracked files and modified submodules.
    large_data: list[object] = field(default_factory=list)
    clones: list[str] = field(default_factory=list)  # Untracked repositories inside this one.
    extras: list[str] = field(default_factory=list)  # Ignored files, leftovers and large data.
    submodules: dict[str, str | None] = field(default_factory=dict)  # The commit of each submodule.


def snapshot_outside_git(origin: Path, folder: Path) -> Snapshot:
    """Return an empty snapshot for a folder without git, treating all its files as extras."""
    folder.mkdir()
    return Snapshot(origin, folder, extras=[path.name for path in origin.iterdir()])


def take_snapshot(repository: Repository, ref: str | None, folder: Path) -> Snapshot:
    """Copy a commit, or the working tree if `ref` is None.

    git hashes the files once, into a private index and object folder. The copy and its name both
    come from those objects, so they agree even if the user edits a file meanwhile.
    """
    commit = repository.commit(ref) if ref else repository.resolve("HEAD")
    snapshot = Snapshot(repository.root, folder, commit=commit)
    folder.mkdir(parents=True, exist_ok=True)
    untracked, leftovers, large = _sort_untracked(repository)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        env = _private_git(repository, Path(scratch))
        if ref:
            repository.ask("read-tree", str(commit), env=env)
        else:
            index = _git_path(repository, "index")
            if index.exists():
                # Its file times let git skip unchanged files.
                shutil.copy2(index, env["GIT_INDEX_FILE"])
            _add_working_tree(repository, untracked, env)
        tree = repository.ask("write-tree", env=env)
        # Keep the committed line endings, since a shell script with CRLF would not run.
        as_committed = ("-c", "core.autocrlf=false", "-c", "core.eol=lf")
        repository.ask(*as_committed, "checkout-index", "--all", f"--prefix={folder}/", env=env)
        entries = [entry.split("\t", 1) for entry in repository.paths("--stage", env=env)]
        clean_tree = repository.resolve(commit, "tree") if commit else None
        if tree != clean_tree:
            base = clean_tree or repository.ask("mktree", env=env)
            snapshot.diff = repository.ask("diff-tree", "-p", base, tree, env=env) + "\n"
            # The name that marks a literal as a secret may lie outside a hunk's usual context.
            wide_diff = repository.ask("diff-tree", "-p", "-U40", base, tree, env=env)
            for file_diff in wide_diff[: 10 * MAX_DIFF_CHARACTERS].split("\ndiff --git "):
                redaction.learn_from_source(file_diff)

    outside_tree = snapshot.large_data
    for details, path in entries:
        mode, pinned, _ = details.split()
        if mode != "160000":
            snapshot.files[path] = f"{mode} {pinned}"
        elif (repository.root / path / ".git").exists():
            outside_tree += _add_submodule(snapshot, path, pinned if ref else None)
    if not ref:
        stats = {path: (repository.root / path).stat() for path in large}
        outside_tree += [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]

    ignored = repository.paths("--others", "--ignored", "--exclude-standard", "--directory")
    snapshot.extras += [path.rstrip("/") for path in (*ignored, *leftovers, *large)]
    snapshot.clones += [p for p in leftovers if (repository.root / p / ".git").exists()]
    snapshot.tree_hash = digest(tree, outside_tree, length=40) if outside_tree else tree
    snapshot.describe = repository.describe(commit) if commit else "unborn"
    if snapshot.tree_hash != clean_tree:
        snapshot.describe += DIRTY + snapshot.tree_hash[:10]
    if len(snapshot.diff) > MAX_DIFF_CHARACTERS:
        snapshot.diff = snapshot.diff[:MAX_DIFF_CHARACTERS] + "\n[the rest was cut]\n"
    return snapshot


def _add_working_tree(repository: Repository, untracked: list[str], env: dict[str, str]) -> None:
    """Add the working tree's files to the private index.

    Files marked assume-unchanged or skip-worktree are added too, because they are still code. Files
    that a sparse checkout omits keep their committed contents.
    """
    states = {line[2:]: line[0] for line in repository.paths("-v", env=env)}
    hidden = [path for path, state in states.items() if state.islower() or state == "S"]
    absent = {p for p in hidden if states[p] in "Ss" and not os.path.lexists(repository.root / p)}
    present = [path for path in (*states, *untracked) if path not in absent]
    for options, paths in (
        (["--no-assume-unchanged"], hidden),
        (["--no-skip-worktree"], hidden),
        (["--add", "--remove", "--replace"], present),
    ):
        if paths:
            listed = "".join(f"{path}\0" for path in paths)
            repository.ask("update-index", *options, "-z", "--stdin", env=env, stdin=listed)


def add_git_history(original: Repository, folder: Path, commit: str | None) -> None:
    """Turn a copy into a git repository at `commit`, borrowing the original's objects."""
    copy, git = Repository(folder, is_copy=True), folder / ".git"
    hashes = original.ask("rev-parse", "--show-object-format")
    object_format = [f"--object-format={hashes}"] * (hashes == "sha256")
    # The refs are written as `packed-refs` below, which a reftable repository would ignore.
    copy.ask("init", "-q", "--template=", *object_format, env={"GIT_DEFAULT_REF_FORMAT": "files"})
    (git / "objects/info/alternates").write_bytes(bytes(_git_path(original, "objects")))
    refs = original.ask("for-each-ref", "--format=%(objectname) %(refname)%0a", "refs/[htr]*/**")
    (git / "packed-refs").write_bytes(os.fsencode(refs.replace("\n\n", "\n")))
    if (shallow := _git_path(original, "shallow")).exists():
        shutil.copy(shallow, git)
    # Scripts often log the remote's URL, but they must not be able to push to it.
    with contextlib.suppress(UserError):
        copy.ask("config", "remote.origin.url", original.ask("config", "remote.origin.url"))
        copy.ask("config", "remote.origin.pushurl", os.devnull)
    # Put both versions on a branch, or a script that asks for the branch's name would fail on one.
    branch = original.ask("branch", "--show-current") or "detached"
    copy.ask("symbolic-ref", "HEAD", f"refs/heads/{branch}")
    if commit:
        copy.ask("update-ref", "HEAD", commit)
        copy.ask("read-tree", "HEAD")


def _git_path(repository: Repository, name: str) -> Path:
    return repository.root / repository.ask("rev-parse", "--git-path", name)


def _private_git(repository: Repository, scratch: Path) -> dict[str, str]:
    """Return the variables that make git use an index and object folder under `scratch`."""
    (scratch / "objects" / "info").mkdir(parents=True)
    (scratch / "objects/info/alternates").write_bytes(bytes(_git_path(repository, "objects")))
    # Each of these settings lets git skip a file, or keeps part of the index in another file.
    disabled = ("core.sparseCheckout", "index.sparse", "core.ignoreStat", "core.splitIndex")
    inherited = os.environ.get("GIT_CONFIG_PARAMETERS", "")
    return {
        "GIT_CONFIG_PARAMETERS": " ".join(
            [*filter(None, [inherited]), *(f"'{k}=false'" for k in disabled)]
        ),
        "GIT_INDEX_FILE": str(scratch / "index"),
        "GIT_OBJECT_DIRECTORY": str(scratch / "objects"),
    }


def _sort_untracked(repository: Repository) -> tuple[list[str], list[str], list[str]]:
    """Split the untracked, unignored files into code, leftovers and large data."""
    paths = repository.paths("--others", "--exclude-standard")
    present = set(paths)
    # Virtual environments, curvediff's reports and nested repositories are not part of the code.
    folders = tuple(
        path.removesuffix(marker)
        for path in paths
        for marker, proof in (("pyvenv.cfg", "pyvenv.cfg"), ("report.json", "report.md"))
        if path.endswith(f"/{marker}") and path.removesuffix(marker) + proof in present
    ) + tuple(path for path in paths if path.endswith("/"))
    code, leftovers, large = [], set(folders), []
    for path in paths:
        if path.startswith(folders):
            continue
        if match := LEFTOVERS.search(path):
            leftovers.add(path[: match.end()])
        elif (repository.root / path).lstat().st_size > MAX_COPIED_BYTES:
            large.append(path)
        else:
            code.append(path)
    if len(code) > MAX_UNTRACKED_FILES:
        top_folders = listing(sorted({path.split("/")[0] for path in code}))
        raise UserError(
            f"{len(code):,} files are neither tracked nor ignored (in {top_folders}), and at most "
            f"{MAX_UNTRACKED_FILES:,} can count as code. Add the data and logs to .gitignore."
        )
    return code, sorted(leftovers), large


def _add_submodule(snapshot: Snapshot, path: str, pinned: str | None) -> list[object]:
    """Copy a submodule into the snapshot, and return its path and hash if it is modified."""
    repository = Repository(snapshot.origin / path)
    if pinned and not repository.resolve(pinned):
        raise UserError(
            f"The submodule {path} lacks its commit {pinned[:7]}. Get it with: "
            f"git -C {shlex.quote(os.path.relpath(repository.root))} fetch origin {pinned}"
        )
    inner = take_snapshot(repository, pinned, snapshot.folder / path)
    snapshot.files |= {f"{path}/{file}": entry for file, entry in inner.files.items()}
    snapshot.clones += [f"{path}/{clone}" for clone in inner.clones]
    snapshot.extras += [f"{path}/{extra}" for extra in inner.extras]
    snapshot.submodules |= {path: inner.commit}
    snapshot.submodules |= {f"{path}/{name}": commit for name, commit in inner.submodules.items()}
    snapshot.diff += inner.diff
    return [(path, inner.tree_hash)] if DIRTY in str(inner.describe) else []

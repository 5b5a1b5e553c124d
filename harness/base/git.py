"""Read-only git queries. Nothing here writes to the user's repository, index or working tree."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.base.errors import UserError
from harness.base.text import listing

GIT_LOCATION = re.compile(r"GIT_(DIR|WORK_TREE|COMMON_DIR|INDEX_FILE|OBJECT_DIRECTORY|PREFIX)$")


def without_git_location(variables: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables that point git at one repository, such as those that it sets for hooks."""
    return {name: value for name, value in variables.items() if not GIT_LOCATION.match(name)}


@dataclass(frozen=True)
class Repository:
    """A git repository, identified by the top folder of its working tree."""

    root: Path
    # True for curvediff's own copies, where variables such as GIT_DIR must be ignored.
    is_copy: bool = False

    @classmethod
    def around(cls, folder: Path, must_open: bool = False) -> "Repository | None":
        """Return the repository that contains a folder, or None.

        With `must_open`, a repository that git refuses to open raises an error with git's advice.
        """
        try:
            return cls(Path(cls(folder).ask("rev-parse", "--show-toplevel")))
        except UserError:
            if must_open and any(
                (parent / ".git").exists() for parent in (folder, *folder.parents)
            ):
                raise
            return None

    @classmethod
    def required(cls, command: str) -> "Repository":
        """Return the current repository, or raise an error that says `command` needs one."""
        repository = cls.around(Path.cwd(), must_open=True)
        if not repository:
            raise UserError(f"`{command}` works on commits. Run it inside a git repository.")
        return repository

    def ask(self, *args: str, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
        """Run git with these arguments and return its output. Raise a `UserError` if it fails."""
        try:
            result = subprocess.run(
                ["git", "-C", str(self.root), *args],
                input=os.fsencode(stdin),
                capture_output=True,
                env={
                    **(without_git_location(os.environ) if self.is_copy else os.environ),
                    "GIT_OPTIONAL_LOCKS": "0",
                    **(env or {}),
                },
            )
        except FileNotFoundError as error:
            raise UserError("git is not installed. Install it and try again.") from error
        if result.returncode:
            raise UserError(f"git failed in {self.root}: {os.fsdecode(result.stderr).strip()}")
        return os.fsdecode(result.stdout).removesuffix("\n")

    def paths(self, *args: str, env: Mapping[str, str] | None = None) -> list[str]:
        """Return the paths that `git ls-files` lists with these arguments."""
        return self.ask("ls-files", "-z", *args, env=env).split("\0")[:-1]

    def ignores(self, path: Path) -> bool:
        """Return whether git ignores this path."""
        try:
            return bool(self.ask("check-ignore", "--", str(path)))
        except UserError:
            return False

    def resolve(self, ref: str, kind: str = "commit") -> str | None:
        """Return the hash of a ref's commit or tree, or None if the ref does not exist."""
        try:
            return self.ask("rev-parse", "-q", "--verify", "--end-of-options", f"{ref}^{{{kind}}}")
        except UserError:
            return None

    def commit(self, ref: str) -> str:
        """Return the hash of a ref's commit, or raise an error with advice if it does not exist."""
        commit = self.resolve(ref)
        if commit:
            return commit
        if self.ask("rev-parse", "--is-shallow-repository") == "true":
            advice = "This clone is shallow; get the rest with: git fetch --unshallow --tags"
        elif self.resolve(f"origin/{ref}"):
            advice = f"Did you mean origin/{ref}?"
        else:
            advice = "List the branches with: git branch --all"
        raise UserError(f"There is no git commit called {ref!r}. {advice}")

    def base_commit(self, base: str | None, head: str) -> str:
        """Return the commit that --base selects.

        As in `git diff`, `main...` means the commit where the head branched off main.
        """
        if base is None:
            return self.fork_point(head)
        branch, dots, other = base.partition("...")
        if not dots:
            return self.commit(base)
        return self._merge_base(other or head, [branch or "HEAD"])

    def fork_point(self, head: str = "HEAD") -> str:
        """Return the last commit that `head` shares with the default branch, local or remote."""
        name = self._default_branch()
        local, remote = f"refs/heads/{name}", f"refs/remotes/origin/{name}"
        branch_refs = [ref for ref in (remote, local) if self.resolve(ref)]
        # On the default branch itself, the change consists of everything that has not been pushed.
        is_on_default_branch = self.ask("rev-parse", "--symbolic-full-name", head).split()[-1:] == [
            local
        ]
        return self._merge_base(head, branch_refs[:1] if is_on_default_branch else branch_refs)

    def _default_branch(self) -> str:
        """Return the default branch's name, or raise if it would have to be guessed."""
        refs = self.ask("for-each-ref", "--format=%(refname) %(symref)").split("\n")
        targets = dict(line.split(" ") for line in refs if line)
        if origin_head := targets.get("refs/remotes/origin/HEAD"):
            return origin_head.removeprefix("refs/remotes/origin/")
        branches = {re.sub("^refs/(heads|remotes/origin)/", "", ref) for ref in targets}
        local_branches = [
            ref.removeprefix("refs/heads/") for ref in targets if ref.startswith("refs/heads/")
        ]
        has_remote = any(ref.startswith("refs/remotes/") for ref in targets)
        conventional_names = [name for name in ("main", "master", "trunk") if name in branches]
        if len(conventional_names) == 1 or (
            not conventional_names and len(local_branches) == 1 and not has_remote
        ):
            return (conventional_names or local_branches)[0]
        raise UserError(
            "Cannot tell which of "
            f"{listing(conventional_names or local_branches) or 'the branches'} is the default "
            "branch. Name the base, as in: --base main..."
        )

    def _merge_base(self, head: str, branches: list[str]) -> str:
        commits = [self.commit(ref) for ref in (head, *branches)]
        try:
            return self.ask("merge-base", *commits)
        except UserError:
            raise UserError(
                f"{head} and {branches[0]} have no commit in common. If this clone is shallow, run "
                "`git fetch --unshallow --tags`; otherwise name a commit with --base."
            ) from None

    def commits_between(self, older: str, newer: str) -> list[str]:
        """Return the commits that `newer` contains and `older` does not."""
        return self.ask("rev-list", f"{older}..{newer}", "--").split()

    def chain(self, first: str, last: str) -> list["Commit"]:
        """Return a path of commits from `first` to its descendant `last`, including both.

        Each commit is a parent of the next. First parents are preferred at merges.
        """
        lines = self.ask("rev-list", "--ancestry-path", "--parents", f"{first}..{last}", "--")
        parents = {line.split()[0]: line.split()[1:] for line in lines.splitlines()}
        ids = [last]
        while ids[-1] != first:
            ids.append(next(p for p in parents[ids[-1]] if p in parents or p == first))
        commits = {c.id: c for c in (*self.log("-1", first), *self.log(f"{first}..{last}"))}
        return [commits[commit] for commit in reversed(ids)]

    def worktrees(self) -> list[Path]:
        """Return the top folders of the repository's worktrees, starting with the main one."""
        common = (self.root / self.ask("rev-parse", "--git-common-dir")).resolve()
        if not (common / "worktrees").is_dir():
            return [self.root]
        lines = self.ask("worktree", "list", "--porcelain").split("\n")
        return [Path(line[9:]).resolve() for line in lines if line.startswith("worktree ")]

    def file_at(self, ref: str, path: Path) -> bytes | None:
        """Return a file's content at a commit, or None if the commit does not have the file."""
        commit = self.commit(ref)
        try:
            return os.fsencode(
                self.ask("show", f"{commit}:{path.resolve().relative_to(self.root)}")
            )
        except (UserError, ValueError):
            return None

    def describe(self, commit: str) -> str:
        """Return a commit's name from `git describe`, such as v1.2.0-3-g1a2b3c4."""
        # The length is fixed because git's default grows with the repository.
        return self.ask("describe", "--tags", "--always", "--abbrev=7", commit)

    def log(self, *revisions: str) -> list["Commit"]:
        """Return the commits that `git log` lists for these revisions, oldest first."""
        lines = self.ask(
            "log", "--reverse", "--format=%H %T %s", "--no-show-signature", *revisions, "--"
        )
        return [Commit(*line.split(" ", 2)) for line in lines.split("\n") if line]


@dataclass(frozen=True)
class Commit:
    """A commit's hash, the hash of its tree, and the first line of its message."""

    id: str
    tree: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:7]} {self.subject}"

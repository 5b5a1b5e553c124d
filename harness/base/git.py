"""Questions to git. Nothing here writes to the user's repository, index or working tree."""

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
    """As git sets them for a hook."""
    return {name: value for name, value in variables.items() if not GIT_LOCATION.match(name)}


@dataclass(frozen=True)
class Repository:
    root: Path
    is_copy: bool = False  # so that what points git at the user's repository does not apply

    @classmethod
    def around(cls, folder: Path, must_open: bool = False) -> "Repository | None":
        """With `must_open`, one that git refuses is an error, with git's advice in it."""
        try:
            return cls(Path(cls(folder).ask("rev-parse", "--show-toplevel")))
        except UserError:
            if must_open and any((place / ".git").exists() for place in (folder, *folder.parents)):
                raise
            return None

    @classmethod
    def required(cls, command: str) -> "Repository":
        repository = cls.around(Path.cwd(), must_open=True)
        if not repository:
            raise UserError(f"`{command}` works on commits. Run it inside a git repository.")
        return repository

    def ask(self, *args: str, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
        try:
            done = subprocess.run(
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
        if done.returncode:
            raise UserError(f"git failed in {self.root}: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def paths(self, *args: str, env: Mapping[str, str] | None = None) -> list[str]:
        return self.ask("ls-files", "-z", *args, env=env).split("\0")[:-1]

    def ignores(self, path: Path) -> bool:
        try:
            return bool(self.ask("check-ignore", "--", str(path)))
        except UserError:
            return False

    def resolve(self, ref: str, kind: str = "commit") -> str | None:
        try:
            return self.ask("rev-parse", "-q", "--verify", "--end-of-options", f"{ref}^{{{kind}}}")
        except UserError:
            return None

    def commit(self, ref: str) -> str:
        commit = self.resolve(ref)
        if commit:
            return commit
        if self.ask("rev-parse", "--is-shallow-repository") == "true":
            advice = "This clone is shallow; get the rest with: git fetch --unshallow --tags"
        elif self.resolve(f"origin/{ref}"):
            advice = f"Did you mean origin/{ref}?"
        else:
            advice = "List the branches with: git branch --all"
        raise UserError(f"git knows no commit called {ref!r}. {advice}")

    def base_commit(self, base: str | None, head: str) -> str:
        """What --base stands for. As in `git diff`, `main...` is where the head left main."""
        if base is None:
            return self.fork_point(head)
        branch, dots, other = base.partition("...")
        if not dots:
            return self.commit(base)
        return self._merge_base(other or head, [branch or "HEAD"])

    def fork_point(self, head: str = "HEAD") -> str:
        """The last commit that `head` shares with the default branch, here or on origin."""
        name = self._default_branch()
        local, remote = f"refs/heads/{name}", f"refs/remotes/origin/{name}"
        known = [ref for ref in (remote, local) if self.resolve(ref)]
        # On the default branch itself, the change is all that has not been pushed.
        is_on_it = self.ask("rev-parse", "--symbolic-full-name", head).split()[-1:] == [local]
        return self._merge_base(head, known[:1] if is_on_it else known)

    def _default_branch(self) -> str:
        refs = self.ask("for-each-ref", "--format=%(refname) %(symref)").split("\n")
        targets = dict(line.split(" ") for line in refs if line)
        if named := targets.get("refs/remotes/origin/HEAD"):
            return named.removeprefix("refs/remotes/origin/")
        branches = {re.sub("^refs/(heads|remotes/origin)/", "", ref) for ref in targets}
        local = [
            ref.removeprefix("refs/heads/") for ref in targets if ref.startswith("refs/heads/")
        ]
        has_remote = any(ref.startswith("refs/remotes/") for ref in targets)
        usual = [name for name in ("main", "master", "trunk") if name in branches]
        if len(usual) == 1 or (not usual and len(local) == 1 and not has_remote):
            return (usual or local)[0]
        raise UserError(
            f"git does not say which of {listing(usual or local) or 'the branches'} is the default "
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
        """Those that `newer` has and `older` lacks."""
        return self.ask("rev-list", f"{older}..{newer}", "--").split()

    def chain(self, first: str, last: str) -> list["Commit"]:
        """From a commit to its descendant, each the parent of the next: a first one if possible."""
        lines = self.ask("rev-list", "--ancestry-path", "--parents", f"{first}..{last}", "--")
        parents = {line.split()[0]: line.split()[1:] for line in lines.splitlines()}
        ids = [last]
        while ids[-1] != first:
            ids.append(next(p for p in parents[ids[-1]] if p in parents or p == first))
        commits = {c.id: c for c in (*self.log("-1", first), *self.log(f"{first}..{last}"))}
        return [commits[commit] for commit in reversed(ids)]

    def worktrees(self) -> list[Path]:
        """The main one first."""
        common = (self.root / self.ask("rev-parse", "--git-common-dir")).resolve()
        if not (common / "worktrees").is_dir():
            return [self.root]
        lines = self.ask("worktree", "list", "--porcelain").split("\n")
        return [Path(line[9:]).resolve() for line in lines if line.startswith("worktree ")]

    def file_at(self, ref: str, path: Path) -> bytes | None:
        commit = self.commit(ref)
        try:
            return os.fsencode(
                self.ask("show", f"{commit}:{path.resolve().relative_to(self.root)}")
            )
        except (UserError, ValueError):
            return None

    def describe(self, commit: str) -> str:
        # A fixed length, since git's default grows with the repository.
        return self.ask("describe", "--tags", "--always", "--abbrev=7", commit)

    def log(self, *revisions: str) -> list["Commit"]:
        """Oldest first."""
        lines = self.ask(
            "log", "--reverse", "--format=%H %T %s", "--no-show-signature", *revisions, "--"
        )
        return [Commit(*line.split(" ", 2)) for line in lines.split("\n") if line]


@dataclass(frozen=True)
class Commit:
    id: str
    tree: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:7]} {self.subject}"

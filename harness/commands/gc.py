"""`gc`: decide which stored runs are no longer needed, and delete them."""

import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from harness.base.errors import UserError
from harness.base.files import remove
from harness.base.git import Repository
from harness.store.garbage import (
    Activity,
    activity,
    artifacts_of,
    disk_usage,
    last_used,
    leftovers,
    remove_empty_index_folders,
    withdraw,
)
from harness.store.record import RunRecord
from harness.store.store import Store

# Why a run is kept. `harness/cli/housekeeping.py` has the wording of each reason.
Reason = Literal["in_use", "named", "baseline", "recent", "foreign", "history"]


@dataclass(frozen=True)
class Retention:
    """The options of `gc`, which say what may be deleted."""

    older_than_days: float = 30
    artifacts_only: bool = False
    include_history: bool = False
    include_foreign: bool = False

    @property
    def cutoff(self) -> float:
        return time.time() - self.older_than_days * 24 * 3600

    def keeps(self, reason: Reason) -> bool:
        """Return whether this reason protects a run under these options."""
        if reason == "history":  # `history` needs a run's curves, but not its checkpoints.
            return not (self.include_history or self.artifacts_only)
        return not (reason == "foreign" and self.include_foreign)


@dataclass
class Collection:
    """The result of `gc`: what it kept, and what it deleted or would delete."""

    kept: dict[Reason, list[RunRecord]]
    is_busy: bool  # A sweep is running, so caches and other leftover files were not touched.
    runs: list[tuple[RunRecord, int]] = field(default_factory=list)  # Each with the bytes freed.
    leftover_files: int = 0
    leftover_bytes: int = 0


def collect_garbage(store: Store, retention: Retention, delete: bool) -> Collection:
    """Find the unneeded runs and leftover files, and remove them if `delete` is true."""
    # A sweep claims its runs under the same lock, so it never sees a half-deleted run.
    with store.locked() if delete else contextlib.nullcontext():
        runs = store.all_runs()
        sweeps = activity(store, runs)
        kept, unneeded = _sort_runs(store, runs, sweeps, retention)
        collection = Collection(kept, is_busy=bool(sweeps.trees))
        folders = {run.id: store.folder(run.id) for run in unneeded}
        if not retention.artifacts_only:
            needed = [run for members in kept.values() for run in members]
            leftover_paths = (
                [] if collection.is_busy else leftovers(store, needed, retention.cutoff)
            )
            if delete:
                folders = {run.id: withdraw(store, run) for run in unneeded}
            collection.leftover_files = len(leftover_paths)
            collection.leftover_bytes = _free(leftover_paths, delete)
            if delete:
                remove_empty_index_folders(store)

    for run in unneeded:  # Deleting files is slow, so it happens outside the lock.
        paths = artifacts_of(store, run) if retention.artifacts_only else [folders[run.id]]
        if paths:
            collection.runs.append((run, _free(paths, delete)))
    return collection


def _free(paths: list[Path], delete: bool) -> int:
    """Return the disk usage of these paths, and remove them if `delete` is true."""
    size = sum(map(disk_usage, paths))
    for path in paths if delete else ():
        remove(path)
    return size


def _sort_runs(
    store: Store, runs: list[RunRecord], sweeps: Activity, retention: Retention
) -> tuple[dict[Reason, list[RunRecord]], list[RunRecord]]:
    """Return the runs to keep, grouped by the first reason that applies, and the unneeded runs."""
    repository = Repository.around(Path.cwd())
    graph = CommitGraph(repository)
    baselines = _baselines(runs, graph)
    foreign = _foreign_commits(store, runs, repository)
    # All runs of a sweep have the same age, so that its seeds are deleted together.
    last_use: dict[tuple, float] = defaultdict(float)
    for run in runs:
        last_use[run.spec.experiment] = max(last_use[run.spec.experiment], last_used(store, run))

    kept: dict[Reason, list[RunRecord]] = defaultdict(list)
    unneeded: list[RunRecord] = []
    for run in runs:
        reasons: dict[Reason, bool] = {
            "in_use": bool({None, run.spec.tree_hash or ""} & sweeps.trees)
            or last_use[run.spec.experiment] >= sweeps.since,
            "named": bool(run.user_tags),
            "baseline": run.id in baselines,
            "recent": last_use[run.spec.experiment] > retention.cutoff,
            "foreign": run.spec.commit in foreign,
            "history": not run.spec.arguments and bool(_trees(run) & graph.trees),
        }
        reason = next((r for r, holds in reasons.items() if holds and retention.keeps(r)), None)
        (kept[reason] if reason else unneeded).append(run)
    return kept, unneeded


class CommitGraph:
    """The commits that can be reached from any branch, git tag or worktree."""

    def __init__(self, repository: Repository | None) -> None:
        self.tree_of: dict[str, str] = {}
        self.parents_of: dict[str, list[str]] = {}
        self.tips: list[str] = []
        if repository:
            refs = ("--exclude=refs/stash", "--all")
            self.tips = repository.ask("rev-list", "--no-walk", *refs).split()
            self.tips += _fork_points(repository)
            log = repository.ask("log", "--format=%H %T %P", "--no-show-signature", *refs, "--")
            for commit, tree, *parents in map(str.split, log.splitlines()):
                self.tree_of[commit], self.parents_of[commit] = tree, parents
        self.trees = set(self.tree_of.values())

    def newest_among(self, trees: set[str]) -> set[str]:
        """Return those of these git trees that come first when walking back from each tip."""
        newest, seen, pending = set(), set(), list(self.tips) if trees & self.trees else []
        while pending:
            commit = pending.pop()
            if commit in seen:
                continue
            seen.add(commit)
            if self.tree_of[commit] in trees:
                newest.add(self.tree_of[commit])
            else:
                pending += self.parents_of[commit]
        return newest


def _fork_points(repository: Repository) -> list[str]:
    """Return the commit that `check` would use as the base of each local branch."""
    points = []
    for ref in ("HEAD", *repository.ask("rev-parse", "--symbolic-full-name", "--branches").split()):
        with contextlib.suppress(UserError):  # `check` has no default base for this branch either.
            points.append(repository.fork_point(ref))
    return points


def _baselines(runs: list[RunRecord], graph: CommitGraph) -> set[str]:
    """Return the ids of the runs in each branch's most recent sweep of each case.

    That sweep is the baseline of the branch's tip, or may be carried over to it.
    """
    by_case = defaultdict(list)
    for run in runs:
        if not run.spec.arguments:
            by_case[run.spec.command, run.spec.env_id, run.spec.directory].append(run)
    ids = set()
    for members in by_case.values():
        trees = {tree for run in members if run.succeeded for tree in _trees(run)}
        newest = graph.newest_among(trees)
        # Keep a tip's failed runs too, so that `check` knows which seeds to retry.
        newest |= {graph.tree_of[tip] for tip in graph.tips}
        ids |= {run.id for run in members if _trees(run) & newest}
    return ids


def _foreign_commits(
    store: Store, runs: list[RunRecord], repository: Repository | None
) -> set[str]:
    """Return the commits of stored runs that may belong to another repository.

    These are the commits that this repository does not have. If the store is inside a complete
    clone, a missing commit was simply dropped, as by a rebase, and is not foreign.
    """
    commits = sorted({run.spec.commit for run in runs if run.spec.commit})
    if not repository:
        return set(commits)
    is_shallow = repository.ask("rev-parse", "--is-shallow-repository") == "true"
    if store.root.parent in repository.worktrees() and not is_shallow:
        return set()
    answers = repository.ask("cat-file", "--batch-check", stdin="\n".join([*commits, ""]))
    return {line.split()[0] for line in answers.splitlines() if line.endswith(" missing")}


def _trees(run: RunRecord) -> set[str]:
    """Return the git trees that a run represents: its own, and those for which it was reused."""
    return {run.spec.tree_hash or "", *run.reused_for}

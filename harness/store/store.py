"""The run store: a folder for each run, and an index of empty files for finding runs quickly."""

import fcntl
import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from harness.base import redaction
from harness.base.errors import UserError
from harness.base.files import digest, is_locked, safe_name, write_atomically
from harness.base.git import Repository
from harness.base.runs import check_tag
from harness.base.text import counted, nearest
from harness.store.record import (
    ACTIVE,
    CANCELLED,
    Outcome,
    RunRecord,
    RunSpec,
    from_manifest,
    now,
    time_at,
    to_manifest,
)

# The most trees to keep in a run's `reused_for`.
REMEMBERED_TREES = 50
# A finished record is immutable, except for these fields.
MUTABLE_FIELDS = {"tags", "also_describe", "command_name", "reused_for", "uploaded"}


class Store:
    """Reads and writes the runs under one root folder. Several processes can use it at once."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.cache = self.root / "cache"
        # An error message for each damaged manifest found so far, by run id.
        self.damaged: dict[str, str] = {}
        self._holds_lock = False

    @classmethod
    def here(cls) -> "Store":
        """Return the store for the current folder: $CURVEDIFF_STORE, or the repository's
        `.curvediff`.
        """
        if chosen := os.environ.get("CURVEDIFF_STORE"):
            return cls(Path(chosen).expanduser())
        repository = Repository.around(Path.cwd())
        if not repository:
            return cls(Path.cwd() / ".curvediff")
        # Worktrees share the main worktree's store, unless another of them already has runs.
        worktrees = [root / ".curvediff" for root in repository.worktrees()]
        candidates = (repository.root / ".curvediff", *worktrees)
        return cls(
            next((place for place in candidates if _list_folder(place / "runs")), worktrees[0])
        )

    def folder(self, run_id: str) -> Path:
        """Return the folder that holds a run's manifest and logs."""
        return self.root / "runs" / run_id

    # Reading

    def read(self, run_id: str) -> RunRecord | None:
        """Return a run's current record, or None if its manifest is damaged (see `damaged`).

        A local run that is marked as running, but whose process has died, is returned as lost.
        """
        run = self._decode(run_id)
        if run and run.batch and run.status == "queued":
            return self._with_batch_status(run)
        is_running_locally = run and run.status == "running" and not run.handle
        if is_running_locally and not is_locked(self.folder(run_id) / "lock"):
            # The run may have finished just before the lock was tested.
            run = self._decode(run_id)
            if run and run.status == "running":
                reason = "was lost: its process vanished without a result"
                return run.with_(status="lost", reason=reason)
        return run

    def all_runs(self) -> list[RunRecord]:
        """Return every readable run, oldest first."""
        return self._read_all(_list_folder(self.root / "runs"))

    def tagged(self, tag: str) -> list[RunRecord]:
        """Return the runs that have this tag."""
        return [run for run in self._indexed(f"tag-{tag}") if tag in run.tags]

    def of_tree(self, tree: str, or_code_hash: str | None = None) -> list[RunRecord]:
        """Return the runs of a git tree, and optionally of trees with the same code hash."""
        keys = [f"code-{tree}", *([f"program-{or_code_hash}"] if or_code_hash else [])]
        candidates = self._indexed(*keys)
        return [
            run
            for run in candidates
            if run.spec.tree_hash == tree or (run.spec.code_hash or "") == or_code_hash
        ]

    def of_env(self, env_id: str, seed: int | None = None) -> list[RunRecord]:
        """Return the runs on an environment, optionally only those with one seed."""
        prefix = f"{safe_name(env_id)}-s" if seed is None else _id_prefix(env_id, seed)
        runs = self._read_all(n for n in _list_folder(self.root / "runs") if n.startswith(prefix))
        return [run for run in runs if run.spec.env_id == env_id]

    def named(self, name: str) -> list[RunRecord]:
        """Return the runs that have this tag or, failing that, the code of this git ref."""
        runs = self.tagged(name)
        repository = Repository.around(Path.cwd(), must_open=not runs)
        tree = repository.resolve(name, "tree") if repository else None
        # A name from `git describe` selects all runs of that code, whatever their tags.
        if tree and all(run.spec.describe == name for run in runs):
            runs = [
                run
                for run in self.of_tree(tree) or self._reused_for(tree)
                if not run.spec.arguments
            ]
        if not runs:
            raise UserError(self._nothing_named(name, is_ref=bool(tree)))
        return runs

    def check_verdict(self, before: str | None, after: str | None) -> str | None:
        """Return the verdict that `check` last gave for this pair of experiment hashes, if any."""
        path = self.root / "checks" / f"{before}-{after}"
        return path.read_text() if path.exists() else None

    def baseline_of(self, spec: RunSpec) -> list[str] | None:
        """Return the ids of the runs that `baseline` last chose for this command, if any."""
        path = self.root / "baselines" / digest(spec.invocation)
        return path.read_text().split() if path.exists() else None

    def baselines(self) -> dict[str, tuple[list[str], str]]:
        """Return each baseline's run ids and recording time, by the hash of its command."""
        paths = (self.root / "baselines" / name for name in _list_folder(self.root / "baselines"))
        return {
            path.name: (path.read_text().split(), time_at(path.stat().st_mtime)) for path in paths
        }

    def intended_batch(self, run_id: str) -> str | None:
        """Return the batch that a run is assigned to, even if that batch has not started.

        `read` shows a run's batch only after the batch has started or been submitted.
        """
        run = self._decode(run_id)
        return run.batch if run else None

    def blob(self, name: str) -> bytes | None:
        """Return a blob's content, or None if it does not exist."""
        path = self.root / "blobs" / safe_name(name)
        return path.read_bytes() if path.exists() else None

    def _with_batch_status(self, run: RunRecord) -> RunRecord | None:
        """Give a batched run the status of its batch's first run, until it has its own outcome."""
        first = self._decode(str(run.batch))
        first = self.read(first.id) if first and not first.batch else None
        if not first or (first.status == "queued" and not first.handle):
            return run.with_(batch=None)  # The batch never started.
        # The first run is marked finished last, so this run has ended too, or was left out.
        if first.status == "finished":
            current = self._decode(run.id)
            return current.with_(batch=None) if current and current.status == "queued" else current
        hardware = first.fingerprint.hardware
        return run.with_(outcome=first.outcome, handle=first.handle, hardware=hardware)

    def _reused_for(self, tree: str) -> list[RunRecord]:
        """Return the runs that `check` reused for this tree, from the tree that gave most."""
        runs = [run for run in self.all_runs() if tree in run.reused_for]
        largest = Counter(run.spec.tree_hash for run in runs).most_common(1)
        return [run for run in runs if run.spec.tree_hash == largest[0][0]]

    def _nothing_named(self, name: str, is_ref: bool) -> str:
        """Return the error message for a name that selects no runs."""
        tags = [tag for run in self.all_runs() for tag in run.tags]
        cause = f"The git ref {name!r} has no runs." if is_ref else f"No runs are tagged {name!r}."
        if self.damaged:
            cause += f" {next(iter(self.damaged.values()))}"
        if similar_tag := nearest(name, set(tags)):
            runs = counted(tags.count(similar_tag), "run")
            return f"{cause} Nearest: {similar_tag} ({runs}). List them all with: curvediff runs"
        return f"{cause} The store {self.root} has none yet. Start some with: curvediff launch"

    def _decode(self, run_id: str) -> RunRecord | None:
        """Read a manifest as it is stored. If it is damaged, record that and return None."""
        path = f"{self.root}/runs/{run_id}/manifest.json"
        try:
            with open(path, "rb") as file:  # noqa: PTH123 - pathlib would double the time
                run = from_manifest(file.read(), path)
        except (OSError, ValueError) as error:
            self.damaged[run_id] = (
                f"The manifest {path} is damaged ({error}). Restore it, or delete that run's "
                "folder and launch again."
            )
            return None
        return run if run.id == run_id else run.with_(id=run_id)

    def _read_all(self, run_ids: Iterable[str]) -> list[RunRecord]:
        return sorted(filter(None, map(self.read, run_ids)), key=lambda run: run.created)

    def _indexed(self, *keys: str) -> list[RunRecord]:
        """Return the runs that may match these index keys. Callers must still filter them."""
        # The index only saves time. Run folders that were copied in without it are read too.
        present = _list_folder(self.root / "runs")
        unindexed = present - _list_folder(self.root / "index" / "all")
        listed = {name for key in keys for name in _list_folder(self._index_folder(key))}
        return self._read_all(unindexed | (present & listed))

    def _index_folder(self, key: str) -> Path:
        return self.root / "index" / digest(key, length=16)

    # Writing

    def create(self) -> None:
        """Create the store's folder if necessary, and hide it from git."""
        (self.root / "runs").mkdir(parents=True, exist_ok=True)
        if not (self.root / ".gitignore").exists():
            write_atomically(self.root / ".gitignore", b"*\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store's write lock, which can be nested. Readers never wait for it."""
        if self._holds_lock:
            yield
            return
        with (self.root / "lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False

    def add(self, spec: RunSpec, tags: list[str], **fields: Any) -> RunRecord:
        """Create a queued run, and return its record."""
        run_id = _id_prefix(spec.env_id, spec.seed) + uuid.uuid4().hex[:10]
        run = RunRecord(run_id, now(), tags, spec, **fields)
        (hidden := self.folder(f".{run_id}")).mkdir()
        self.insert(run, hidden)
        return run

    def insert(self, run: RunRecord, hidden: Path) -> None:
        """Add a run that was prepared in a hidden folder, so that it never appears without a
        manifest.
        """
        self._index(run)
        write_atomically(hidden / "manifest.json", json.dumps(to_manifest(run), indent=1).encode())
        hidden.rename(self.folder(run.id))

    def update(self, run_id: str, **changes: Any) -> RunRecord:
        """Change some fields of a stored run, and return the new record.

        Only the changed keys are written, so a manifest keeps its format version.
        """
        path = self.folder(run_id) / "manifest.json"
        with self.locked():
            if not (old := self._decode(run_id)):
                raise UserError(self.damaged[run_id])
            assert old.status in ACTIVE or changes.keys() <= MUTABLE_FIELDS, f"{run_id} has ended"
            new = old.with_(**changes)
            if "tags" in changes:
                self._index(new)
            before = to_manifest(old)
            changed = {key: v for key, v in to_manifest(new).items() if v != before[key]}
            manifest = json.loads(path.read_bytes()) | changed
            write_atomically(path, json.dumps(manifest, indent=1).encode())
        return new

    def start(self, run_id: str, hardware: dict[str, Any]) -> RunRecord:
        """Mark a run as running on this hardware."""
        return self.update(run_id, status="running", started=now(), hardware=hardware)

    def end(self, run_id: str, outcome: Outcome, **facts: Any) -> RunRecord:
        """Record a run's outcome, unless it already has one."""
        with self.locked():
            if (run := self._decode(run_id)) and run.status not in ACTIVE:
                return run
            outcome = replace(
                outcome,
                reason=outcome.reason and redaction.redact(outcome.reason),
                started=outcome.started or (run.outcome.started if run else None),
                ended=outcome.ended or now(),
            )
            return self.update(run_id, outcome=outcome, **facts)

    def form_batch(self, first: str, others: Iterable[str]) -> list[str]:
        """Assign queued runs to the process of the run `first`, and return the ids that joined.

        Runs that another launcher has already claimed are left out.
        """
        with self.locked():
            runs = filter(None, map(self.read, [first, *others]))
            unclaimed = [r.id for r in runs if r.status == "queued" and not (r.handle or r.batch)]
            if unclaimed[:1] != [first]:
                return []
            for run_id in unclaimed:
                self.update(run_id, batch=None if run_id == first else first)
        return unclaimed[1:]

    def members(self, first: str, others: Iterable[str]) -> list[RunRecord]:
        """Return the runs that the process of `first` should train, as it starts."""
        with self.locked():
            runs = filter(None, map(self._decode, [first, *others]))
            return [r for r in runs if r.id == first or (r.batch, r.status) == (first, "queued")]

    def put_blob(self, data: bytes) -> str:
        """Store data under the hash of its content, so that runs can share it. Return its name."""
        path = self.root / "blobs" / hashlib.sha256(data).hexdigest()[:32]
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            write_atomically(path, data)
        path.touch()  # `gc` keeps blobs that were used recently.
        return path.name

    def note_reuse(self, run_id: str, *trees: str | None) -> bool:
        """Record that a run was reused for these trees, so that `gc` keeps it.

        Return False if the run has been deleted in the meantime.
        """
        with self.locked():
            if not self.folder(run_id).exists() or not (run := self._decode(run_id)):
                return False
            if new_trees := [
                t for t in trees if t and t not in (run.spec.tree_hash, *run.reused_for)
            ]:
                self.update(run_id, reused_for=[*run.reused_for, *new_trees][-REMEMBERED_TREES:])
            (self.folder(run_id) / "manifest.json").touch()
        return True

    def cancel_queued(self, runs: list[RunRecord]) -> list[RunRecord]:
        """Cancel those of these runs that have not started, and return them."""
        with self.locked():
            current = filter(None, (self.read(run.id) for run in runs))
            return [self.end(run.id, CANCELLED) for run in current if run.status == "queued"]

    def record_check(self, before: str | None, after: str | None, verdict: str) -> None:
        """Remember the verdict of `check` for a pair of experiment hashes."""
        (self.root / "checks").mkdir(exist_ok=True)
        write_atomically(self.root / "checks" / f"{before}-{after}", verdict.encode())

    def record_baseline(self, spec: RunSpec, run_ids: Iterable[str]) -> None:
        """Make these runs the baseline for a command, as of now."""
        self.import_baseline(digest(spec.invocation), run_ids, now())

    def import_baseline(self, key: str, run_ids: Iterable[str], time: str) -> None:
        """Store a baseline, unless a newer one exists. Its time is kept as the file's mtime."""
        path = self.root / "baselines" / safe_name(key)
        seconds = datetime.fromisoformat(time).timestamp()
        if not path.exists() or not seconds < path.stat().st_mtime < datetime.now().timestamp():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, " ".join(run_ids).encode())
            os.utime(path, (seconds, seconds))

    def _index(self, run: RunRecord) -> None:
        keys = [
            f"code-{run.spec.tree_hash}",
            f"program-{run.spec.code_hash}",
            *(f"tag-{tag}" for tag in run.tags),
        ]
        for folder in (*map(self._index_folder, keys), self.root / "index" / "all"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / run.id).touch()

    def move_tag(self, existing: str, new: str) -> tuple[list[RunRecord], list[RunRecord]]:
        """Move the tag `new` to exactly the runs that `existing` names.

        Return those runs, and the runs that lost the tag.
        """
        check_tag(new)
        # Report an unknown name first, because there may be no store to lock.
        self.named(existing)
        with self.locked():
            runs = self.named(existing)
            return runs, self.name(runs, new)

    def name(self, runs: list[RunRecord], new: str) -> list[RunRecord]:
        """Put a tag on exactly these runs, and return the runs that lost it. The caller holds the
        lock.
        """
        ids = {run.id for run in runs}
        previously_tagged = [run for run in self.tagged(new) if run.id not in ids]
        if any(run.spec.describe == new for run in previously_tagged):
            raise UserError(
                f"{new!r} is git's name for other code, so it cannot be moved. Pick another tag."
            )
        for run in runs:
            if new not in run.tags:
                self.update(run.id, tags=[*run.tags, new])
        # Runs that would lose their only user tag get a dated one, so they can still be selected.
        dated_tag = f"{new}@{now()[:19]}"
        untagged = []
        for run in previously_tagged:
            tags = [tag for tag in run.tags if tag != new]
            loses_only_tag = run.user_tags == [new]
            untagged.append(
                self.update(run.id, tags=[*tags, dated_tag] if loses_only_tag else tags)
            )
        return untagged


def _id_prefix(env_id: str, seed: int) -> str:
    return f"{safe_name(env_id)}-s{seed}-"


def _list_folder(folder: Path) -> set[str]:
    """List the names in a folder, without hidden ones. A missing folder is empty."""
    try:
        return {name for name in os.listdir(folder) if name[0] != "."}  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return set()

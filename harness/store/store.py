"""The run store: a folder for each run, and an index of empty files to find them by."""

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

REMEMBERED_TREES = 50
# All that a run gains once it is over.
NAMES = {"tags", "also_describe", "command_name", "reused_for", "uploaded"}


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.cache = self.root / "cache"
        self.damaged: dict[str, str] = {}  # run id -> message, for each bad manifest met so far
        self._holds_lock = False

    @classmethod
    def here(cls) -> "Store":
        if chosen := os.environ.get("CURVEDIFF_STORE"):
            return cls(Path(chosen).expanduser())
        repository = Repository.around(Path.cwd())
        if not repository:
            return cls(Path.cwd() / ".curvediff")
        # Worktrees share the main one's store, unless another is there already.
        worktrees = [root / ".curvediff" for root in repository.worktrees()]
        places = (repository.root / ".curvediff", *worktrees)
        return cls(next((place for place in places if _names(place / "runs")), worktrees[0]))

    def folder(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    # Reading

    def read(self, run_id: str) -> RunRecord | None:
        """None for a damaged manifest, which is then named in `damaged`."""
        run = self._decode(run_id)
        if run and run.batch and run.status == "queued":
            return self._as_its_batch(run)
        local = run and run.status == "running" and not run.handle
        if local and not is_locked(self.folder(run_id) / "lock"):
            run = self._decode(run_id)  # it may have finished just before the lock was tried
            if run and run.status == "running":
                reason = "was lost: its process vanished without a result"
                return run.with_(status="lost", reason=reason)
        return run

    def all_runs(self) -> list[RunRecord]:
        return self._read_all(_names(self.root / "runs"))

    def tagged(self, tag: str) -> list[RunRecord]:
        return [run for run in self._indexed(f"tag-{tag}") if tag in run.tags]

    def of_tree(self, tree: str, or_code_hash: str | None = None) -> list[RunRecord]:
        keys = [f"code-{tree}", *([f"program-{or_code_hash}"] if or_code_hash else [])]
        found = self._indexed(*keys)
        return [
            run
            for run in found
            if run.spec.tree_hash == tree or (run.spec.code_hash or "") == or_code_hash
        ]

    def of_env(self, env_id: str, seed: int | None = None) -> list[RunRecord]:
        prefix = f"{safe_name(env_id)}-s" if seed is None else _id_prefix(env_id, seed)
        runs = self._read_all(n for n in _names(self.root / "runs") if n.startswith(prefix))
        return [run for run in runs if run.spec.env_id == env_id]

    def named(self, name: str) -> list[RunRecord]:
        """The runs of a tag or, failing that, of a git ref."""
        runs = self.tagged(name)
        repository = Repository.around(Path.cwd(), must_open=not runs)
        tree = repository.resolve(name, "tree") if repository else None
        # A name from `git describe` stands for the code, under whichever name that was launched.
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
        """What `check` last said of this experiment against that."""
        path = self.root / "checks" / f"{before}-{after}"
        return path.read_text() if path.exists() else None

    def baseline_of(self, spec: RunSpec) -> list[str] | None:
        """The ids of the runs that `baseline` last settled on for this command, if it ever did."""
        path = self.root / "baselines" / digest(spec.invocation)
        return path.read_text().split() if path.exists() else None

    def baselines(self) -> dict[str, tuple[list[str], str]]:
        """By a hash of the command: the ids of the runs, and when they were settled on."""
        paths = (self.root / "baselines" / name for name in _names(self.root / "baselines"))
        return {
            path.name: (path.read_text().split(), time_at(path.stat().st_mtime)) for path in paths
        }

    def intended_batch(self, run_id: str) -> str | None:
        """`read` shows a run's batch only once that has started, or been submitted."""
        run = self._decode(run_id)
        return run.batch if run else None

    def blob(self, name: str) -> bytes | None:
        path = self.root / "blobs" / safe_name(name)
        return path.read_bytes() if path.exists() else None

    def _as_its_batch(self, run: RunRecord) -> RunRecord | None:
        """Until it has an outcome of its own, a seed of a batch fares as the batch's first does."""
        first = self._decode(str(run.batch))
        first = self.read(first.id) if first and not first.batch else None
        if not first or (first.status == "queued" and not first.handle):
            return run.with_(batch=None)  # nothing came of that batch
        if first.status == "finished":  # the others end first, so this one has, or was left out
            again = self._decode(run.id)
            return again.with_(batch=None) if again and again.status == "queued" else again
        hardware = first.fingerprint.hardware
        return run.with_(outcome=first.outcome, handle=first.handle, hardware=hardware)

    def _reused_for(self, tree: str) -> list[RunRecord]:
        """What `check` took for a tree that has no runs of its own: those of one other tree."""
        runs = [run for run in self.all_runs() if tree in run.reused_for]
        largest = Counter(run.spec.tree_hash for run in runs).most_common(1)
        return [run for run in runs if run.spec.tree_hash == largest[0][0]]

    def _nothing_named(self, name: str, is_ref: bool) -> str:
        tags = [tag for run in self.all_runs() for tag in run.tags]
        cause = f"The git ref {name!r} has no runs." if is_ref else f"No runs are tagged {name!r}."
        if self.damaged:
            cause += f" {next(iter(self.damaged.values()))}"
        if near := nearest(name, set(tags)):
            runs = counted(tags.count(near), "run")
            return f"{cause} Nearest: {near} ({runs}). List them all with: curvediff runs"
        return f"{cause} The store {self.root} has none yet. Make some with: curvediff launch"

    def _decode(self, run_id: str) -> RunRecord | None:
        path = f"{self.root}/runs/{run_id}/manifest.json"
        try:
            with open(path, "rb") as file:  # noqa: PTH123 - pathlib would double a large listing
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
        # The index is only a shortcut: run folders that were copied in without it are read too.
        present = _names(self.root / "runs")
        unindexed = present - _names(self.root / "index" / "all")
        listed = {name for key in keys for name in _names(self._index_folder(key))}
        return self._read_all(unindexed | (present & listed))

    def _index_folder(self, key: str) -> Path:
        return self.root / "index" / digest(key, length=16)

    # Writing

    def create(self) -> None:
        (self.root / "runs").mkdir(parents=True, exist_ok=True)
        if not (self.root / ".gitignore").exists():
            write_atomically(self.root / ".gitignore", b"*\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from changing any manifest. Readers never wait."""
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
        run_id = _id_prefix(spec.env_id, spec.seed) + uuid.uuid4().hex[:10]
        run = RunRecord(run_id, now(), tags, spec, **fields)
        (hidden := self.folder(f".{run_id}")).mkdir()
        self.insert(run, hidden)
        return run

    def insert(self, run: RunRecord, hidden: Path) -> None:
        """A run's folder appears with its manifest in it, or not at all."""
        self._index(run)
        write_atomically(hidden / "manifest.json", json.dumps(to_manifest(run), indent=1).encode())
        hidden.rename(self.folder(run.id))

    def update(self, run_id: str, **changes: Any) -> RunRecord:
        """Writes only the keys that change, so a manifest stays in the format that it has."""
        path = self.folder(run_id) / "manifest.json"
        with self.locked():
            if not (old := self._decode(run_id)):
                raise UserError(self.damaged[run_id])
            assert old.status in ACTIVE or changes.keys() <= NAMES, f"{run_id} is over"
            new = old.with_(**changes)
            if "tags" in changes:
                self._index(new)
            before = to_manifest(old)
            changed = {key: v for key, v in to_manifest(new).items() if v != before[key]}
            manifest = json.loads(path.read_bytes()) | changed
            write_atomically(path, json.dumps(manifest, indent=1).encode())
        return new

    def start(self, run_id: str, hardware: dict[str, Any]) -> RunRecord:
        return self.update(run_id, status="running", started=now(), hardware=hardware)

    def end(self, run_id: str, outcome: Outcome, **facts: Any) -> RunRecord:
        """The first outcome stands."""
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
        """Have one run's process train the others too. Returns those that nobody else has taken."""
        with self.locked():
            runs = filter(None, map(self.read, [first, *others]))
            free = [r.id for r in runs if r.status == "queued" and not (r.handle or r.batch)]
            if free[:1] != [first]:
                return []
            for run_id in free:
                self.update(run_id, batch=None if run_id == first else first)
        return free[1:]

    def members(self, first: str, others: Iterable[str]) -> list[RunRecord]:
        """The runs that a process is to train, as it starts."""
        with self.locked():
            runs = filter(None, map(self._decode, [first, *others]))
            return [r for r in runs if r.id == first or (r.batch, r.status) == (first, "queued")]

    def put_blob(self, data: bytes) -> str:
        """Store what many runs share, once."""
        path = self.root / "blobs" / hashlib.sha256(data).hexdigest()[:32]
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            write_atomically(path, data)
        path.touch()  # `gc` spares what was wanted lately
        return path.name

    def note_reuse(self, run_id: str, *trees: str | None) -> bool:
        """Tell `gc` for which code the run is wanted. False if it has gone."""
        with self.locked():
            if not self.folder(run_id).exists() or not (run := self._decode(run_id)):
                return False
            if new := [t for t in trees if t and t not in (run.spec.tree_hash, *run.reused_for)]:
                self.update(run_id, reused_for=[*run.reused_for, *new][-REMEMBERED_TREES:])
            (self.folder(run_id) / "manifest.json").touch()
        return True

    def cancel_queued(self, runs: list[RunRecord]) -> list[RunRecord]:
        """Cancel, and return, those that have still not started."""
        with self.locked():
            current = filter(None, (self.read(run.id) for run in runs))
            return [self.end(run.id, CANCELLED) for run in current if run.status == "queued"]

    def record_check(self, before: str | None, after: str | None, verdict: str) -> None:
        (self.root / "checks").mkdir(exist_ok=True)
        write_atomically(self.root / "checks" / f"{before}-{after}", verdict.encode())

    def record_baseline(self, spec: RunSpec, run_ids: Iterable[str]) -> None:
        self.take_baseline(digest(spec.invocation), run_ids, now())

    def take_baseline(self, key: str, run_ids: Iterable[str], time: str) -> None:
        """Unless a later one is here. The file's time is that of the baseline."""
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
        """Make `new` name exactly the runs of `existing`. Returns those, and the ones it left."""
        check_tag(new)
        self.named(existing)  # a wrong name is explained even where there is no store to lock
        with self.locked():
            runs = self.named(existing)
            return runs, self.name(runs, new)

    def name(self, runs: list[RunRecord], new: str) -> list[RunRecord]:
        """Under the lock, make a tag name exactly these. Returns the runs that it left."""
        ids = {run.id for run in runs}
        former = [run for run in self.tagged(new) if run.id not in ids]
        if any(run.spec.describe == new for run in former):
            raise UserError(f"{new!r} is git's name for other code, and stays. Pick another.")
        for run in runs:
            if new not in run.tags:
                self.update(run.id, tags=[*run.tags, new])
        # Runs with no other name of the user's get one, so that they can still be told apart.
        keepsake = f"{new}@{now()[:19]}"
        left = []
        for run in former:
            tags = [tag for tag in run.tags if tag != new]
            nameless = run.user_tags == [new]
            left.append(self.update(run.id, tags=[*tags, keepsake] if nameless else tags))
        return left


def _id_prefix(env_id: str, seed: int) -> str:
    return f"{safe_name(env_id)}-s{seed}-"


def _names(folder: Path) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name[0] != "."}  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return set()

"""The run store: a folder for each run, and an index of empty files to find them by."""

import fcntl
import hashlib
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.base import redaction
from harness.base.errors import UserError
from harness.base.files import digest, is_locked, safe_name, write_atomically
from harness.base.git import Repository
from harness.base.tags import check_tag
from harness.base.text import counted, nearest
from harness.store.manifest import CANCELLED, Manifest, Outcome, now

REMEMBERED_TREES = 50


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

    def read(self, run_id: str) -> Manifest | None:
        """None for a damaged manifest, which is then named in `damaged`."""
        run = self._decode(run_id)
        if run and run.batch and run.status == "queued":
            return self._as_its_batch(run)
        local = run and run.status == "running" and not run.is_submitted
        if local and not is_locked(self.folder(run_id) / "lock"):
            run = self._decode(run_id)  # it may have finished just before the lock was tried
            if run and run.status == "running":
                reason = "was lost: its process vanished without a result"
                return run.with_(status="lost", reason=reason)
        return run

    def all_runs(self) -> list[Manifest]:
        return self._read_all(_names(self.root / "runs"))

    def tagged(self, tag: str) -> list[Manifest]:
        return [run for run in self._indexed(f"tag-{tag}") if tag in run.tags]

    def of_code(self, code: str, or_program: str | None = None) -> list[Manifest]:
        keys = [f"code-{code}", *([f"program-{or_program}"] if or_program else [])]
        found = self._indexed(*keys)
        return [run for run in found if run.code == code or (run.program or "") == or_program]

    def of_env(self, env_id: str, seed: int | None = None) -> list[Manifest]:
        prefix = f"{safe_name(env_id)}-s" if seed is None else _id_prefix(env_id, seed)
        runs = self._read_all(n for n in _names(self.root / "runs") if n.startswith(prefix))
        return [run for run in runs if run.env_id == env_id]

    def named(self, name: str) -> list[Manifest]:
        """The runs of a tag or, failing that, of a git ref."""
        runs = self.tagged(name)
        repository = Repository.around(Path.cwd(), must_open=not runs)
        tree = repository.resolve(name, "tree") if repository else None
        # A name from `git describe` stands for the code, under whichever name that was launched.
        if tree and all(run.describe == name for run in runs):
            runs = [
                run for run in self.of_code(tree) or self._reused_for(tree) if not run.arguments
            ]
        if not runs:
            raise UserError(self._nothing_named(name, is_ref=bool(tree)))
        return runs

    def check_verdict(self, before: str, after: str) -> str | None:
        """What `check` last said of this work against that."""
        path = self.root / "checks" / f"{before}-{after}"
        return path.read_text() if path.exists() else None

    def intended_batch(self, run_id: str) -> str | None:
        """`read` shows a run's batch only once that has started, or been submitted."""
        run = self._decode(run_id)
        return run.batch if run else None

    def blob(self, name: str) -> bytes | None:
        path = self.root / "blobs" / safe_name(name)
        return path.read_bytes() if path.exists() else None

    def _as_its_batch(self, run: Manifest) -> Manifest | None:
        """Until it has an outcome of its own, a seed of a batch fares as the batch's first does."""
        first = self._decode(str(run.batch))
        first = self.read(first.id) if first and not first.batch else None
        if not first or (first.status == "queued" and not first.is_submitted):
            return run.with_(batch=None)  # nothing came of that batch
        if first.status == "finished":  # the others end first, so this one has, or was left out
            again = self._decode(run.id)
            return again.with_(batch=None) if again and again.status == "queued" else again
        shared = ("status", "reason", "started", "ended", "hardware", "slurm_batch", "slurm_task")
        return run.with_(**{name: getattr(first, name) for name in shared})

    def _reused_for(self, tree: str) -> list[Manifest]:
        """What `check` took for a tree that has no runs of its own: those of one other tree."""
        runs = [run for run in self.all_runs() if tree in run.also_code]
        largest = Counter(run.code for run in runs).most_common(1)
        return [run for run in runs if run.code == largest[0][0]]

    def _nothing_named(self, name: str, is_ref: bool) -> str:
        tags = [tag for run in self.all_runs() for tag in run.tags]
        cause = f"The git ref {name!r} has no runs." if is_ref else f"No runs are tagged {name!r}."
        if self.damaged:
            cause += f" {next(iter(self.damaged.values()))}"
        if near := nearest(name, set(tags)):
            runs = counted(tags.count(near), "run")
            return f"{cause} Nearest: {near} ({runs}). List them all with: curvediff runs"
        return f"{cause} The store {self.root} has none yet. Make some with: curvediff launch"

    def _decode(self, run_id: str) -> Manifest | None:
        path = f"{self.root}/runs/{run_id}/manifest.json"
        try:
            with open(path, "rb") as file:  # noqa: PTH123 - pathlib would double a large listing
                run = Manifest.decode(file.read(), path)
        except (OSError, ValueError) as error:
            self.damaged[run_id] = (
                f"The manifest {path} is damaged ({error}). Restore it, or delete that run's "
                "folder and launch again."
            )
            return None
        return run if run.id == run_id else run.with_(id=run_id)

    def _read_all(self, run_ids: Iterable[str]) -> list[Manifest]:
        return sorted(filter(None, map(self.read, run_ids)), key=lambda run: run.created)

    def _indexed(self, *keys: str) -> list[Manifest]:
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

    def add(self, **fields: Any) -> Manifest:
        run_id = _id_prefix(fields["env_id"], fields["seed"]) + uuid.uuid4().hex[:10]
        run = Manifest(id=run_id, created=now(), status="queued", **fields)
        self._index(run)
        # A run's folder appears with its manifest in it, or not at all.
        hidden = self.folder(f".{run_id}")
        hidden.mkdir()
        write_atomically(hidden / "manifest.json", run.encode())
        hidden.rename(self.folder(run_id))
        return run

    def update(self, run_id: str, **changes: Any) -> Manifest:
        with self.locked():
            run = self._decode(run_id)
            if not run:
                raise UserError(self.damaged[run_id])
            run = run.with_(**changes)
            if "tags" in changes:
                self._index(run)
            write_atomically(self.folder(run_id) / "manifest.json", run.encode())
        return run

    def start(self, run_id: str, hardware: dict[str, Any]) -> Manifest:
        return self.update(run_id, status="running", started=now(), hardware=hardware)

    def end(self, run_id: str, outcome: Outcome, **facts: Any) -> Manifest:
        reason = outcome.reason and redaction.hide(outcome.reason)
        return self.update(
            run_id, **outcome._replace(reason=reason)._asdict(), ended=now(), **facts
        )

    def form_batch(self, first: str, others: Iterable[str]) -> list[str]:
        """Have one run's process train the others too. Returns those that nobody else has taken."""
        with self.locked():
            runs = filter(None, map(self.read, [first, *others]))
            free = [r.id for r in runs if r.status == "queued" and not (r.is_submitted or r.batch)]
            if free[:1] != [first]:
                return []
            for run_id in free:
                self.update(run_id, batch=None if run_id == first else first)
        return free[1:]

    def members(self, first: str, others: Iterable[str]) -> list[Manifest]:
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

    def note_reuse(self, run_id: str, code: str | None) -> bool:
        """Tell `gc` for which code the run is wanted. False if it has gone."""
        with self.locked():
            if not self.folder(run_id).exists() or not (run := self._decode(run_id)):
                return False
            if code and code not in (run.code, *run.also_code):
                self.update(run_id, also_code=[*run.also_code, code][-REMEMBERED_TREES:])
            (self.folder(run_id) / "manifest.json").touch()
        return True

    def cancel_queued(self, runs: list[Manifest]) -> list[Manifest]:
        """Cancel, and return, those that have still not started."""
        with self.locked():
            current = filter(None, (self.read(run.id) for run in runs))
            return [self.end(run.id, CANCELLED) for run in current if run.status == "queued"]

    def record_check(self, before: str | None, after: str | None, verdict: str) -> None:
        (self.root / "checks").mkdir(exist_ok=True)
        write_atomically(self.root / "checks" / f"{before}-{after}", verdict.encode())

    def _index(self, run: Manifest) -> None:
        keys = [f"code-{run.code}", f"program-{run.program}", *(f"tag-{tag}" for tag in run.tags)]
        for folder in (*map(self._index_folder, keys), self.root / "index" / "all"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / run.id).touch()

    def move_tag(self, existing: str, new: str) -> tuple[list[Manifest], list[Manifest]]:
        """Make `new` name exactly the runs of `existing`. Returns those, and the ones it left."""
        check_tag(new)
        self.named(existing)  # a wrong name is explained even where there is no store to lock
        with self.locked():
            runs = self.named(existing)
            ids = {run.id for run in runs}
            former = [run for run in self.tagged(new) if run.id not in ids]
            if any(run.describe == new for run in former):
                raise UserError(f"{new!r} is git's name for other code, and stays. Pick another.")
            for run in runs:
                self.update(run.id, tags=list(dict.fromkeys([*run.tags, new])))
            # Runs with no other name of the user's get one, so that they can still be told apart.
            keepsake = f"{new}@{now()[:19]}"
            left = []
            for run in former:
                tags = [tag for tag in run.tags if tag != new]
                nameless = run.user_tags == [new]
                left.append(self.update(run.id, tags=[*tags, keepsake] if nameless else tags))
        return runs, left


def _id_prefix(env_id: str, seed: int) -> str:
    return f"{safe_name(env_id)}-s{seed}-"


def _names(folder: Path) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if name[0] != "."}  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return set()

"""`push` and `pull`: runs and their names, to and from any address that fsspec knows.

Each run is one archive there, which appears whole, so no lock is needed. Only an archive that was
cut off is ever replaced.
"""

import contextlib
import json
import re
import struct
import tempfile
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from errno import EACCES, EDQUOT, ENOSPC, EROFS
from pathlib import Path
from typing import Any, Literal

import fsspec
from pydantic import BaseModel, TypeAdapter

from harness.base import redaction
from harness.base.errors import UserError
from harness.base.files import digest, remove
from harness.base.git import Repository
from harness.base.runs import check_tag
from harness.base.suite_file import find_suite, load_suite
from harness.judging.sameness import equal
from harness.sources.formats.common import EVENTS, MLFLOW, LogFile
from harness.sources.logs import find_logs
from harness.sources.options import ReadOptions
from harness.sources.stored import read_config, stored_series, with_logs_read
from harness.store.garbage import ARTIFACT_SUFFIXES, artifacts_of
from harness.store.record import ACTIVE, RunRecord, Time, from_manifest, now, to_manifest
from harness.store.secret_places import secrets_in
from harness.store.store import Store
from harness.store.trace import Trace

MAX_BYTES = {"runs": 2**30, "artifacts": 2**36, "names": 2**24}  # of one file there, unpacked too
MAX_FILES, MAX_RECORD_BYTES = 100_000, 2**25
PLAIN_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)
# The record that ends a zip file: its signature, and the size and start of the file index.
ZIP_END, ZIP64_END_SIZE = struct.Struct("<4s8xII2x"), 76
TRACE, HAS_ARTIFACTS = ".trace", ".has-artifacts"  # hidden files are no part of what a run wrote


class Name(BaseModel):
    """The runs that a tag or a baseline stood for at some time."""

    kind: Literal["tag", "baseline"]
    name: str
    runs: list[str]
    time: Time
    reused_for: dict[str, list[str]] = {}  # by run, since its archive knows only of earlier trees


@dataclass
class Transfer:
    moved: int = 0
    present: int = 0  # runs that were there already
    notices: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class Remote:
    """Holds runs/TREE/ID.zip, artifacts/TREE/ID.zip and names/KIND_HASH/TIME-HASH.json."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.failures: list[str] = []  # a message for each folder that could not be listed
        with self._reaching():
            self.fs, root = fsspec.core.url_to_fs(url)
            self.root = f"{root.rstrip('/')}/curvediff-1"
            # An object store lists everything at once, and raises if it may not.
            is_flat = self.fs.async_impl
            found = self.fs.find(self.root, detail=True) if is_flat else self._walk(self.root)
        files = {path: entry["size"] for path, entry in found.items() if entry["type"] == "file"}
        self.sizes = {path.removeprefix(f"{self.root}/"): size for path, size in files.items()}

    def _walk(self, folder: str) -> dict[str, dict[str, Any]]:
        """Return the entries below a folder. fsspec's `find` hides unreadable folders."""
        try:
            entries = {entry["name"]: entry for entry in self.fs.ls(folder, detail=True)}
        except FileNotFoundError:
            return {}
        except OSError as error:
            if folder == self.root:
                raise
            self.failures.append(f"{folder} cannot be read: {error.strerror or error}")
            return {}
        for path, entry in list(entries.items()):
            if entry["type"] == "directory" and path.rstrip("/") != folder:
                entries |= self._walk(path.rstrip("/"))
        return entries

    def has_whole(self, key: str) -> bool:
        """Return whether a file is there and complete. A copy of the folder may have cut it off."""
        size, path = self.sizes.get(key, 0), f"{self.root}/{key}"
        if size < ZIP_END.size:
            return False
        with self._reaching():
            if key.endswith(".json"):  # only the last field of a `Name` is an object
                return self.fs.cat_file(path, start=size - 2, end=size) == b"}}"
            end = self.fs.cat_file(path, start=size - ZIP_END.size, end=size)
        signature, index_size, index_start = ZIP_END.unpack(end)
        # A checkpoint inside the archive ends in the same way, but with offsets of its own.
        gap = size - ZIP_END.size - index_start - index_size
        return signature == b"PK\5\6" and (gap in (0, ZIP64_END_SIZE) or index_start == 2**32 - 1)

    def keys(self, kind: str) -> list[str]:
        pattern = re.compile(rf"{kind}/\w+/{PLAIN_NAME.pattern}\.(zip|json)", re.ASCII)
        return sorted(filter(pattern.fullmatch, self.sizes))

    def put(self, file: Path, key: str) -> None:
        path = f"{self.root}/{key}"
        with self._reaching():
            if self.fs.async_impl:  # an object store shows an upload only once it is complete
                self.fs.put_file(str(file), path)
                return
            folder = path.rpartition("/")[0]
            self.fs.makedirs(folder, exist_ok=True)
            self.fs.put_file(str(file), draft := f"{folder}/.{uuid.uuid4().hex}")
            self.fs.mv(draft, path)

    @contextlib.contextmanager
    def fetched(self, key: str, transfer: Transfer) -> Iterator[Path]:
        """A copy. Whatever is wrong with it fails that file alone."""
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "file")
            file.touch()
            if fits := self.sizes[key] <= MAX_BYTES[key.partition("/")[0]]:
                with self._reaching():
                    self.fs.get_file(f"{self.root}/{key}", str(file))
            try:
                yield file
            except Exception as error:  # zipfile alone raises a dozen kinds
                if getattr(error, "errno", None) in (ENOSPC, EDQUOT, EACCES, EROFS):
                    raise  # the fault is the store's
                cause = str(error).partition("\n")[0][:300] if fits else "it is too large"
                transfer.failures.append(f"{self.root}/{key} was left out: {cause}")

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise UserError(
                f"{self.url} needs another package ({error}). Install the `s3` or `gcs` extra of "
                "curvediff-core, or with pipx: pipx inject curvediff-core s3fs"
            ) from None
        except Exception as error:  # each service's client has errors of its own
            raise UserError(
                f"Cannot use {self.url} ({error}). Check the address and your credentials. The "
                "same command goes on from here."
            ) from None


def push(store: Store, url: str, tags: list[str], artifacts: bool) -> Transfer:
    """Failed runs go too, or only the seeds that survived would be judged."""
    repository = Repository.around(Path.cwd())
    named = _runs_of(store, tags, repository) if tags else store.all_runs()
    runs = {run.id: run for run in named if run.outcome.ended and run.status != "cancelled"}
    if not runs:
        raise UserError(
            f"There is no finished run to push in {store.root}. Make some with: curvediff baseline"
        )
    with contextlib.suppress(UserError):
        load_suite(find_suite())  # for the secrets in it
    redaction.learn_env_files([Path(), *([repository.root] if repository else [])])
    remote = Remote(url)
    transfer = Transfer(failures=[*store.damaged.values(), *remote.failures])
    for run in runs.values():
        key = f"{digest(run.spec.tree_hash)}/{run.id}.zip"
        try:
            if remote.has_whole(f"runs/{key}"):
                transfer.present += 1
            else:
                _push_run(store, run, remote, f"runs/{key}")
                transfer.moved += 1
            if artifacts and not remote.has_whole(f"artifacts/{key}"):
                _push_artifacts(store, run, remote, f"artifacts/{key}", transfer)
        except ValueError as error:
            transfer.failures.append(f"{store.folder(run.id)} was left out: {error}")

    # A name that was there once is sent again only if asked for, lest an old clone move it back.
    sent = {Path(key).stem.rpartition("-")[2]: key for key in remote.keys("names")}
    for name in _names_of(store, runs):
        content = digest(name.model_dump(exclude={"time"}))
        keys = [sent[content]] if content in sent and not remote.has_whole(sent[content]) else []
        if content not in sent or name.name in tags:
            order = re.sub(r"\D", "", name.time + now())
            keys.append(f"names/{name.kind}_{digest(name.name)}/{order}-{content}.json")
        for key in keys:
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_text(name.model_dump_json(), encoding="utf-8")
                remote.put(Path(file.name), key)
    return transfer


def _runs_of(store: Store, tags: list[str], repository: Repository | None) -> list[RunRecord]:
    """A commit's baseline may have been carried over from others, whose runs then belong to it."""
    named = [run for tag in tags for run in store.named(tag)]
    trees = {repository.resolve(tag, "tree") for tag in tags} if repository else set()
    runs = store.all_runs()
    carried = {run.spec.experiment for run in runs if trees.intersection(run.reused_for)}
    return named + [run for run in runs if run.spec.experiment in carried]


def _names_of(store: Store, runs: dict[str, RunRecord]) -> Iterator[Name]:
    for tag in {tag for run in runs.values() for tag in run.user_tags}:
        ids = sorted(run.id for run in store.tagged(tag))
        yield Name(kind="tag", name=tag, runs=ids, time=now())
    for key, (ids, time) in store.baselines().items():
        if runs.keys() & ids:
            trees = {i: runs[i].reused_for for i in ids if i in runs}
            yield Name(kind="baseline", name=key, runs=ids, time=time, reused_for=trees)


def _push_run(store: Store, run: RunRecord, remote: Remote, key: str) -> None:
    """Only what a verdict reads. Uncommitted changes, and all else that it wrote, stay here."""
    folder = store.folder(run.id)
    settings = read_config(folder, run.seed)  # first, since that learns the secrets among them
    paths = [folder / "output.log", *(p for log in find_logs(folder) for p in _parts_of(log))]
    logs = _own_files(folder, list(dict.fromkeys(paths)))
    _require_size("runs", [path.stat().st_size for path in logs])
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, run.id)
        copy.mkdir()
        (copy / "config.json").write_text(json.dumps(settings, default=str))
        for path in (*filter(Path.is_dir, paths), *(log.parent for log in logs)):
            (copy / path.relative_to(folder)).mkdir(parents=True, exist_ok=True)
        for path in logs:
            if (data := _without_secrets(path)) is not None:
                (copy / path.relative_to(folder)).write_bytes(data)
        old, new = (stored_series(place, run)(None) for place in (folder, copy))
        if not all(metric in new and equal(old[metric], new[metric]) for metric in old):
            raise ValueError("its curves are in a file that holds a secret, or outside its folder")
        if trace := store.blob(run.fingerprint.trace or "none"):
            (copy / TRACE).write_text(redaction.without_known_secrets(trace.decode()))
        run = with_logs_read(copy, run).with_(
            setup=run.fingerprint.setup and redaction.redact(run.fingerprint.setup),
            reason=run.outcome.reason and redaction.redact(run.outcome.reason),
        )
        manifest = redaction.without_known_secrets(json.dumps(to_manifest(run)))
        (copy / "manifest.json").write_text(manifest)
        _send(copy, list(copy.rglob("*")), remote, key)


def _parts_of(log: LogFile) -> list[Path]:
    """MLflow has settings of its own, which may be secret, and its folders have a file a metric."""
    if log.format is not MLFLOW:
        return [log.path]
    with contextlib.suppress(UserError):
        for part in MLFLOW.function("split")(log.path, ReadOptions()):
            redaction.learn(part.settings)
    if log.path.suffix == ".db":
        return [log.path]
    run = log.path.parent
    return [run.with_name(log.path.name), *run.glob("*"), *run.glob("metrics/**/*")]


def _push_artifacts(
    store: Store, run: RunRecord, remote: Remote, key: str, transfer: Transfer
) -> None:
    folder = store.folder(run.id)
    read_config(folder)  # learns the secrets that a checkpoint may have with its settings
    files = _own_files(folder, artifacts_of(store, run))
    for path in [path for path in files if any(secrets_in(path))]:
        transfer.notices.append(f"{path} holds a secret, and stays here.")
        files.remove(path)
    if files:
        _send(folder, files, remote, key)


def _own_files(folder: Path, paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(folder)]


def _without_secrets(path: Path) -> bytes | None:
    """None for a binary file from which they cannot be taken."""

    def redacted(data: bytes) -> bytes:
        text = data.decode(errors="surrogateescape")
        return redaction.redact(text).encode(errors="surrogateescape")

    data = path.read_bytes()
    if (clean := redacted(data)) == data or b"\0" not in data:
        return clean
    if not re.search(EVENTS.path_regex, path.name):
        return None
    records, start = [], 0
    while start + 8 <= len(data):  # each has its length, its payload, and a checksum of both
        end = start + 16 + struct.unpack_from("<Q", data, start)[0]
        records.append(data[start:end])
        start = end
    return b"".join(record for record in records if redacted(record) == record)


def _send(folder: Path, files: list[Path], remote: Remote, key: str) -> None:
    kind = key.partition("/")[0]
    _require_size(kind, [path.stat().st_size for path in files])
    method = zipfile.ZIP_DEFLATED if kind == "runs" else zipfile.ZIP_STORED
    with tempfile.NamedTemporaryFile() as file:
        with zipfile.ZipFile(file.name, "w", method, strict_timestamps=False) as archive:
            for path in files:
                archive.write(path, path.relative_to(folder))
        remote.put(Path(file.name), key)


def _require_size(kind: str, sizes: list[int]) -> None:
    if sum(sizes) > MAX_BYTES[kind] or len(sizes) > MAX_FILES:
        raise ValueError(f"it has over {MAX_BYTES[kind] >> 30} GiB, or {MAX_FILES:,} files")


def pull(store: Store, url: str, artifacts: bool, only_baselines: bool) -> Transfer:
    remote = Remote(url)
    transfer = Transfer(failures=list(remote.failures))
    if not (keys := remote.keys("runs")) and not remote.failures:
        raise UserError(
            f"There are no runs at {url}. Check the address, or `curvediff push` first."
        )
    histories = defaultdict(list)
    for name in sorted(_names_at(remote, transfer), key=lambda name: name.time):
        histories[name.kind, name.name].append(name)
    if only_baselines:  # with all other runs of their code, such as the seeds that failed
        ids = {i for (kind, _), names in histories.items() if kind != "tag" for i in names[-1].runs}
        folders = {Path(key).parent for key in keys if Path(key).stem in ids}
        keys = [key for key in keys if Path(key).parent in folders]

    store.create()
    for key in keys:
        if store.folder(run_id := Path(key).stem).exists():
            transfer.present += 1
        else:
            with remote.fetched(key, transfer) as archive, store.locked():
                transfer.moved += _take_run(store, run_id, archive)
        key = key.replace("runs/", "artifacts/", 1)
        if artifacts and key in remote.sizes and _lacks_artifacts(store, run_id):
            with remote.fetched(key, transfer) as archive:
                _take_artifacts(store, run_id, archive)
    with store.locked():
        for (kind, _), names in histories.items():
            if kind == "tag":
                transfer.notices += _take_tag(store, names)
            else:
                store.import_baseline(names[-1].name, names[-1].runs, min(names[-1].time, now()))
                for run_id, trees in names[-1].reused_for.items():
                    store.note_reuse(run_id, *trees)
    return transfer


def _names_at(remote: Remote, transfer: Transfer) -> Iterator[Name]:
    """Every state of each tag, and the newest of each baseline."""
    keys = remote.keys("names")
    for key in {Path(k).parent if "/baseline_" in k else k: k for k in keys}.values():
        with remote.fetched(key, transfer) as file:
            name = Name.model_validate_json(file.read_bytes())
            check_tag(name.name)
            if not all(map(PLAIN_NAME.fullmatch, [*name.runs, *name.reused_for])):
                raise ValueError("it names what is no run")
            yield name


@contextlib.contextmanager
def _unpacked(store: Store, file: Path, kind: str) -> Iterator[Path]:
    """In a hidden folder of the store. zipfile makes no links, and nothing executable."""
    folder = store.folder(f".{uuid.uuid4().hex}")
    try:
        with zipfile.ZipFile(file) as archive:
            _require_size(kind, [member.file_size for member in archive.infolist()])
            for member in archive.infolist():
                if {"", ".."} & set(member.filename.rstrip("/").split("/")):
                    raise ValueError(f"{member.filename!r} leads out of its folder")
                if member.compress_type > zipfile.ZIP_DEFLATED:  # others unpack without a bound
                    raise ValueError("`push` did not write it")
            archive.extractall(folder)
        yield folder
    finally:
        remove(folder)


def _take_run(store: Store, run_id: str, archive: Path) -> bool:
    if store.folder(run_id).exists():  # another pull was quicker
        return False
    with _unpacked(store, archive, "runs") as folder:
        manifest, trace = folder / "manifest.json", folder / TRACE
        if any(
            path.stat().st_size > MAX_RECORD_BYTES for path in (manifest, trace) if path.exists()
        ):
            raise ValueError("its record is too large")
        run = from_manifest(manifest.read_bytes(), "It")
        if run.id != run_id or run.status in ACTIVE:
            raise ValueError("it is not the finished run that its name says")
        tags = [tag for tag in run.tags if tag not in run.user_tags]
        for tag in tags:
            check_tag(tag)
        blob = None
        if trace.exists():
            TypeAdapter(Trace).validate_json(trace.read_bytes())
            blob = store.put_blob(trace.read_bytes())
            trace.unlink()
        # A clock that is ahead must not make it count as a new run.
        created = min(run.created, now())
        store.insert(run.with_(tags=tags, trace=blob, diff_blob=None, created=created), folder)
    return True


def _lacks_artifacts(store: Store, run_id: str) -> bool:
    run = store.read(run_id) if store.folder(run_id).exists() else None
    return bool(
        run and not ((store.folder(run_id) / HAS_ARTIFACTS).exists() and artifacts_of(store, run))
    )


def _take_artifacts(store: Store, run_id: str, archive: Path) -> None:
    home = store.folder(run_id)
    with store.locked(), _unpacked(store, archive, "artifacts") as folder:
        for path in list(filter(Path.is_file, folder.rglob("*"))):
            target = home / path.relative_to(folder)
            is_free = not target.exists() and target.resolve().is_relative_to(home)
            if is_free and path.suffix in ARTIFACT_SUFFIXES:
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
        (home / HAS_ARTIFACTS).touch()


def _take_tag(store: Store, names: list[Name]) -> list[str]:
    """It goes to the experiments that were last pushed under it, unless it has others here."""
    tag, ids = names[-1].name, {run_id for name in names for run_id in name.runs}
    known = list(filter(None, (store.read(i) for i in ids if store.folder(i).exists())))
    newest = {run.spec.experiment for run in known if run.id in names[-1].runs}
    if not (runs := [run for run in known if run.spec.experiment in newest]):
        return []
    ours = [run for run in store.tagged(tag) if run.id not in ids or run.spec.describe == tag]
    if any(run.spec.experiment not in newest for run in ours):
        store.name(runs, other := f"{tag}@{names[-1].time[:19]}")
        return [f"{tag} names other runs here, so the pulled ones are {other}."]
    left = store.name([*ours, *runs], tag)
    return [f"{tag} has moved to {runs[0].spec.describe}."] if left else []

"""`push` and `pull`: copy runs, tags and baselines to and from any URL that fsspec supports.

Each run is one zip archive that appears atomically, so the remote needs no lock. An archive is
replaced only if it is truncated.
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

# The size limit for each kind of remote file, both packed and unpacked.
MAX_BYTES = {"runs": 2**30, "artifacts": 2**36, "names": 2**24}
MAX_FILES, MAX_RECORD_BYTES = 100_000, 2**25
PLAIN_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)
# The record that ends a zip file: its signature, and the size and start of the file index.
ZIP_END, ZIP64_END_SIZE = struct.Struct("<4s8xII2x"), 76
# These names are hidden so that they are not mistaken for the run's own output.
TRACE, HAS_ARTIFACTS = ".trace", ".has-artifacts"


class NamedRuns(BaseModel):
    """The runs that a tag or a baseline referred to at one point in time."""

    kind: Literal["tag", "baseline"]
    name: str
    runs: list[str]
    time: Time
    # The git trees for which each run was reused. Its archive lacks those added after the first
    # push.
    reused_for: dict[str, list[str]] = {}


@dataclass
class Transfer:
    """The result of a push or a pull: counts of runs, and messages for the user."""

    moved: int = 0
    present: int = 0  # Runs that the destination already had.
    notices: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class Remote:
    """A folder or bucket that runs are pushed to.

    It holds runs/TREE/ID.zip, artifacts/TREE/ID.zip and names/KIND_HASH/TIME-HASH.json.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.failures: list[str] = []  # A message for each folder that could not be listed.
        with self._explaining_errors():
            self.fs, root = fsspec.core.url_to_fs(url)
            self.root = f"{root.rstrip('/')}/curvediff-1"
            # An object store lists everything at once, and raises if it may not.
            is_flat = self.fs.async_impl
            entries = self.fs.find(self.root, detail=True) if is_flat else self._walk(self.root)
        files = {path: entry["size"] for path, entry in entries.items() if entry["type"] == "file"}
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
        """Return whether a remote file exists and is not truncated, as by an interrupted copy."""
        size, path = self.sizes.get(key, 0), f"{self.root}/{key}"
        if size < ZIP_END.size:
            return False
        with self._explaining_errors():
            if key.endswith(".json"):  # Only the last field of `NamedRuns` is an object.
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
        """Upload a file so that it appears under its key atomically."""
        path = f"{self.root}/{key}"
        with self._explaining_errors():
            if self.fs.async_impl:  # An object store shows an upload only once it is complete.
                self.fs.put_file(str(file), path)
                return
            folder = path.rpartition("/")[0]
            self.fs.makedirs(folder, exist_ok=True)
            self.fs.put_file(str(file), draft := f"{folder}/.{uuid.uuid4().hex}")
            self.fs.mv(draft, path)

    @contextlib.contextmanager
    def fetched(self, key: str, transfer: Transfer) -> Iterator[Path]:
        """Download a file and yield its temporary path.

        An error while the caller reads the file is added to `transfer.failures` instead of being
        raised, so that one damaged file does not stop the others.
        """
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "file")
            file.touch()
            if fits := self.sizes[key] <= MAX_BYTES[key.partition("/")[0]]:
                with self._explaining_errors():
                    self.fs.get_file(f"{self.root}/{key}", str(file))
            try:
                yield file
            except Exception as error:  # zipfile alone raises a dozen exception types.
                if getattr(error, "errno", None) in (ENOSPC, EDQUOT, EACCES, EROFS):
                    raise  # The local disk is at fault, not this file.
                cause = str(error).partition("\n")[0][:300] if fits else "it is too large"
                transfer.failures.append(f"{self.root}/{key} was left out: {cause}")

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Convert the errors of a storage client into a UserError with advice."""
        try:
            yield
        except ImportError as error:
            raise UserError(
                f"{self.url} needs another package ({error}). Install the `s3` or `gcs` extra of "
                "curvediff-core, or with pipx: pipx inject curvediff-core s3fs"
            ) from None
        except Exception as error:  # Each service's client has its own exception types.
            raise UserError(
                f"Cannot use {self.url} ({error}). Check the address and your credentials, then "
                "repeat the command to continue from here."
            ) from None


def push(store: Store, url: str, tags: list[str], artifacts: bool) -> Transfer:
    """Upload the runs with these tags, or all runs, along with their tags and baselines.

    Failed runs are uploaded too, or a later comparison would see only the seeds that survived.
    """
    repository = Repository.around(Path.cwd())
    named = _runs_of(store, tags, repository) if tags else store.all_runs()
    runs = {run.id: run for run in named if run.outcome.ended and run.status != "cancelled"}
    if not runs:
        raise UserError(
            f"There is no finished run to push in {store.root}. Make some with: curvediff baseline"
        )
    with contextlib.suppress(UserError):
        load_suite(find_suite())  # Loading the suite registers the secrets in it.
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

    # A tag or baseline that was pushed before is pushed again only if the user names it. Otherwise
    # an outdated clone could move it back.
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
    """Return the runs with these tags, and the sweeps that were reused for those commits."""
    named = [run for tag in tags for run in store.named(tag)]
    trees = {repository.resolve(tag, "tree") for tag in tags} if repository else set()
    runs = store.all_runs()
    carried = {run.spec.experiment for run in runs if trees.intersection(run.reused_for)}
    return named + [run for run in runs if run.spec.experiment in carried]


def _names_of(store: Store, runs: dict[str, RunRecord]) -> Iterator[NamedRuns]:
    """Yield the current state of each tag and baseline that includes any of these runs."""
    for tag in {tag for run in runs.values() for tag in run.user_tags}:
        ids = sorted(run.id for run in store.tagged(tag))
        yield NamedRuns(kind="tag", name=tag, runs=ids, time=now())
    for key, (ids, time) in store.baselines().items():
        if runs.keys() & ids:
            trees = {i: runs[i].reused_for for i in ids if i in runs}
            yield NamedRuns(kind="baseline", name=key, runs=ids, time=time, reused_for=trees)


def _push_run(store: Store, run: RunRecord, remote: Remote, key: str) -> None:
    """Upload a run's manifest, trace, settings and logs, with secrets removed.

    Its uncommitted diff and all its other output are not uploaded.
    """
    folder = store.folder(run.id)
    # Read the settings first, because that registers the secrets among them.
    settings = read_config(folder, run.seed)
    paths = [folder / "output.log", *(p for log in find_logs(folder) for p in _parts_of(log))]
    logs = _files_inside(folder, list(dict.fromkeys(paths)))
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
        original_curves, copied_curves = (
            stored_series(source, run)(None) for source in (folder, copy)
        )
        if not all(
            metric in copied_curves and equal(original_curves[metric], copied_curves[metric])
            for metric in original_curves
        ):
            raise ValueError(
                "its curves cannot be copied, because their file holds a secret or is outside "
                "the run's folder"
            )
        if trace := store.blob(run.fingerprint.trace or "none"):
            (copy / TRACE).write_text(redaction.without_known_secrets(trace.decode()))
        run = with_logs_read(copy, run).with_(
            setup=run.fingerprint.setup and redaction.redact(run.fingerprint.setup),
            reason=run.outcome.reason and redaction.redact(run.outcome.reason),
        )
        manifest = redaction.without_known_secrets(json.dumps(to_manifest(run)))
        (copy / "manifest.json").write_text(manifest)
        _upload_archive(copy, list(copy.rglob("*")), remote, key)


def _parts_of(log: LogFile) -> list[Path]:
    """Return the paths that make up one log, which for MLflow's folder format are several.

    MLflow also stores the run's parameters, so any secrets among them are registered here.
    """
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
    read_config(folder)  # This registers secret settings, which a checkpoint may also contain.
    files = _files_inside(folder, artifacts_of(store, run))
    for path in [path for path in files if any(secrets_in(path))]:
        transfer.notices.append(f"{path} holds a secret, so it was not pushed.")
        files.remove(path)
    if files:
        _upload_archive(folder, files, remote, key)


def _files_inside(folder: Path, paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(folder)]


def _without_secrets(path: Path) -> bytes | None:
    """Return a file's bytes with secrets removed, or None if that would corrupt a binary file.

    In a TensorBoard event file, the records that contain a secret are dropped.
    """

    def redacted(data: bytes) -> bytes:
        text = data.decode(errors="surrogateescape")
        return redaction.redact(text).encode(errors="surrogateescape")

    data = path.read_bytes()
    if (clean := redacted(data)) == data or b"\0" not in data:
        return clean
    if not re.search(EVENTS.path_regex, path.name):
        return None
    records, start = [], 0
    while start + 8 <= len(data):  # Each record is a length, a payload and two checksums.
        end = start + 16 + struct.unpack_from("<Q", data, start)[0]
        records.append(data[start:end])
        start = end
    return b"".join(record for record in records if redacted(record) == record)


def _upload_archive(folder: Path, files: list[Path], remote: Remote, key: str) -> None:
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
    """Download the runs that the store lacks, and then apply the pushed tags and baselines."""
    remote = Remote(url)
    transfer = Transfer(failures=list(remote.failures))
    if not (keys := remote.keys("runs")) and not remote.failures:
        raise UserError(
            f"There are no runs at {url}. Check the address, or `curvediff push` first."
        )
    histories = defaultdict(list)
    for name in sorted(_names_at(remote, transfer), key=lambda name: name.time):
        histories[name.kind, name.name].append(name)
    # Include all other runs of the baselines' code, such as the seeds that failed.
    if only_baselines:
        ids = {i for (kind, _), names in histories.items() if kind != "tag" for i in names[-1].runs}
        folders = {Path(key).parent for key in keys if Path(key).stem in ids}
        keys = [key for key in keys if Path(key).parent in folders]

    store.create()
    for key in keys:
        if store.folder(run_id := Path(key).stem).exists():
            transfer.present += 1
        else:
            with remote.fetched(key, transfer) as archive, store.locked():
                transfer.moved += _import_run(store, run_id, archive)
        key = key.replace("runs/", "artifacts/", 1)
        if artifacts and key in remote.sizes and _lacks_artifacts(store, run_id):
            with remote.fetched(key, transfer) as archive:
                _import_artifacts(store, run_id, archive)
    with store.locked():
        for (kind, _), names in histories.items():
            if kind == "tag":
                transfer.notices += _import_tag(store, names)
            else:
                store.import_baseline(names[-1].name, names[-1].runs, min(names[-1].time, now()))
                for run_id, trees in names[-1].reused_for.items():
                    store.note_reuse(run_id, *trees)
    return transfer


def _names_at(remote: Remote, transfer: Transfer) -> Iterator[NamedRuns]:
    """Yield every pushed state of each tag, and the newest state of each baseline."""
    keys = remote.keys("names")
    for key in {Path(k).parent if "/baseline_" in k else k: k for k in keys}.values():
        with remote.fetched(key, transfer) as file:
            name = NamedRuns.model_validate_json(file.read_bytes())
            check_tag(name.name)
            if not all(map(PLAIN_NAME.fullmatch, [*name.runs, *name.reused_for])):
                raise ValueError("it contains an invalid run id")
            yield name


@contextlib.contextmanager
def _unpacked(store: Store, file: Path, kind: str) -> Iterator[Path]:
    """Extract an untrusted archive into a temporary, hidden folder of the store.

    zipfile creates no symlinks and no executable files.
    """
    folder = store.folder(f".{uuid.uuid4().hex}")
    try:
        with zipfile.ZipFile(file) as archive:
            _require_size(kind, [member.file_size for member in archive.infolist()])
            for member in archive.infolist():
                if {"", ".."} & set(member.filename.rstrip("/").split("/")):
                    raise ValueError(f"{member.filename!r} leads out of its folder")
                # Other compression methods can use unbounded memory.
                if member.compress_type > zipfile.ZIP_DEFLATED:
                    raise ValueError("it uses a compression method that `push` never writes")
            archive.extractall(folder)
        yield folder
    finally:
        remove(folder)


def _import_run(store: Store, run_id: str, archive: Path) -> bool:
    """Validate a run's archive and add the run to the store. Return False if it already exists."""
    if store.folder(run_id).exists():  # Another pull imported it meanwhile.
        return False
    with _unpacked(store, archive, "runs") as folder:
        manifest, trace = folder / "manifest.json", folder / TRACE
        if any(
            path.stat().st_size > MAX_RECORD_BYTES for path in (manifest, trace) if path.exists()
        ):
            raise ValueError("its record is too large")
        run = from_manifest(manifest.read_bytes(), "It")
        if run.id != run_id or run.status in ACTIVE:
            raise ValueError("its manifest has another run id, or is of an unfinished run")
        tags = [tag for tag in run.tags if tag not in run.user_tags]
        for tag in tags:
            check_tag(tag)
        blob = None
        if trace.exists():
            TypeAdapter(Trace).validate_json(trace.read_bytes())
            blob = store.put_blob(trace.read_bytes())
            trace.unlink()
        # If the other machine's clock was ahead, the run must not appear to be newly made.
        created = min(run.created, now())
        store.insert(run.with_(tags=tags, trace=blob, diff_blob=None, created=created), folder)
    return True


def _lacks_artifacts(store: Store, run_id: str) -> bool:
    run = store.read(run_id) if store.folder(run_id).exists() else None
    return bool(
        run and not ((store.folder(run_id) / HAS_ARTIFACTS).exists() and artifacts_of(store, run))
    )


def _import_artifacts(store: Store, run_id: str, archive: Path) -> None:
    """Add an archive's checkpoints and videos to a run's folder, without overwriting any file."""
    home = store.folder(run_id)
    with store.locked(), _unpacked(store, archive, "artifacts") as folder:
        for path in list(filter(Path.is_file, folder.rglob("*"))):
            target = home / path.relative_to(folder)
            is_free = not target.exists() and target.resolve().is_relative_to(home)
            if is_free and path.suffix in ARTIFACT_SUFFIXES:
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
        (home / HAS_ARTIFACTS).touch()


def _import_tag(store: Store, names: list[NamedRuns]) -> list[str]:
    """Point a tag at the runs that were last pushed under it, and return notices for the user.

    If the tag already names different runs locally, the pulled runs get a dated tag instead.
    """
    tag, ids = names[-1].name, {run_id for name in names for run_id in name.runs}
    pulled = list(filter(None, (store.read(i) for i in ids if store.folder(i).exists())))
    newest = {run.spec.experiment for run in pulled if run.id in names[-1].runs}
    if not (runs := [run for run in pulled if run.spec.experiment in newest]):
        return []
    local_runs = [run for run in store.tagged(tag) if run.id not in ids or run.spec.describe == tag]
    if any(run.spec.experiment not in newest for run in local_runs):
        store.name(runs, dated_tag := f"{tag}@{names[-1].time[:19]}")
        return [
            f"{tag} already names other runs in this store, so the pulled runs are tagged "
            f"{dated_tag}."
        ]
    untagged = store.name([*local_runs, *runs], tag)
    return [f"{tag} has moved to {runs[0].spec.describe}."] if untagged else []

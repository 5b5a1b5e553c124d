"""`push` and `pull`, to a folder and to a real S3 server on loopback."""

import io
import json
import os
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import fsspec
import pytest
from tensorboard.compat.proto.event_pb2 import Event

from harness.base.errors import UserError
from harness.commands import transfer
from harness.commands.transfer import pull, push
from harness.sources.stored import stored_series
from harness.store.record import Outcome, RunSpec, now
from harness.store.store import Store
from tests.harness.made_up import METRIC, write_events
from tests.harness.project import curvediff, git, report
from tests.needs import need

pytestmark = pytest.mark.slow

SECRET = "correct-horse-battery"


def store_with(name, seeds=(), tree="a", tags=(), status="finished"):
    store = Store(Path(name))
    store.create()
    for seed in seeds:
        spec = RunSpec("train", "A", seed, tree_hash=tree, describe=tree)
        run = store.add(spec, [tree, *tags], outcome=Outcome(status, ended=now()))
        (store.folder(run.id) / "metrics.csv").write_text(f"step,{METRIC}\n1,0\n2,{seed}\n")
    return store


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def pulled(name="destination", artifacts=False, only_baselines=False):
    store = Store(Path(name))
    return store, pull(store, "remote", artifacts, only_baselines)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    need(shutil.which("minio"), "minio")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in dict(
        ACCESS_KEY_ID="tests",
        SECRET_ACCESS_KEY=SECRET,
        ENDPOINT_URL=f"http://{address}",
        EC2_METADATA_DISABLED="true",
        CONFIG_FILE=os.devnull,
        SHARED_CREDENTIALS_FILE=os.devnull,
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "s3/bucket").mkdir(parents=True)
    settings = dict(ROOT_USER="tests", ROOT_PASSWORD=SECRET, UPDATE="off", BROWSER="off")
    env = os.environ | {f"MINIO_{k}": v for k, v in settings.items()} | {"HOME": str(tmp_path)}
    command = ["minio", "server", "--address", address, tmp_path / "s3"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as s:
        try:
            assert any(b"API:" in line for line in s.stdout)
            yield "s3://bucket/runs"
        finally:
            s.kill()


def test_a_baseline_serves_a_clone_through_s3(project, s3, tmp_path, monkeypatch):
    curvediff("launch", "suite.toml", "--env-ids", "A", "--num-seeds", 4, "--tag", "v1")
    assert "Pushed 4 runs." in curvediff("push", s3, "v1")
    git("clone", "-q", ".", str(tmp_path / "clone"))
    monkeypatch.chdir(tmp_path / "clone")
    assert "Pulled 4 runs." in curvediff("pull", s3)
    assert len(project.store.tagged("v1")) == 4
    project.edit(LEVEL=50)
    curvediff("check", "--env-ids", "A", "--out", "out", expect=1)
    assert report()["runs"] == {"new": 3, "reused": 4}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    assert "credentials" in curvediff("push", s3, expect=2)


def test_packages_in_another_folder_raise_no_doubt(project):
    project.hook("import pathspec")
    project.launch("--env-ids", "A", "--num-seeds", 1, "--workers", 1)
    (blob,) = project.store.root.glob("blobs/*")
    assert "-packages/pathspec/" in blob.read_text()
    blob.write_text(blob.read_text().replace("/site-packages/", "/other/site-packages/"))
    assert "start 0 runs" in curvediff("check", "--env-ids", "A", "--dry-run", "--workers", 1)


def test_a_ref_brings_the_runs_that_were_carried_over_to_it(project):
    tree = git("rev-parse", "HEAD^{tree}")
    store = store_with("../source", [1, 2], tree="older")
    store.note_reuse(store.all_runs()[1].id, tree)
    for other in (tree, "unrelated"):
        store_with("../source", [1], tree=other)
    assert push(store, "../remote", ["main"], False).moved == 3


def test_only_curves_travel_unless_asked_and_failures_go_along():
    store = store_with("source", [1])
    (run,) = store.all_runs()
    for name in ("model.pt", "buffer.npy", ".env"):
        (store.folder(run.id) / name).write_text(name)
    Path("private.csv").write_text("step,salary\n1,2\n")
    for status in ("crashed", "cancelled"):
        store_with("source", [2], status=status)
    store.add(run.spec, [])
    assert push(store, "remote", [], False).moved == 2
    destination, _ = pulled()
    assert [run.status for run in destination.all_runs()] == ["finished", "crashed"]
    assert files_in(destination.folder(run.id)).keys() == {
        "manifest.json",
        "config.json",
        "metrics.csv",
    }

    before = files_in(Path("remote"))
    (store.folder(run.id) / "metrics.csv").write_text("changed since")
    (store.folder(run.id) / "link.pt").symlink_to(Path("private.csv").resolve())
    assert push(store, "remote", [], True).present == 2
    assert before.items() <= files_in(Path("remote")).items()
    assert "model.pt" not in files_in(pulled()[0].folder(run.id))
    pulled(artifacts=True)
    assert [path.read_text() for path in destination.folder(run.id).glob("*.pt")] == ["model.pt"]


def test_no_secret_travels_and_the_curves_stay_whole():
    store = store_with("source", [1])
    (run,) = store.all_runs()
    folder, text = store.folder(run.id), Event()
    text.summary.value.add(tag="settings").tensor.string_val.append(f"|{SECRET}|".encode())
    write_events(folder / "events.out.tfevents.1", [(1, 2.0), (2, 3.0)], "loss", extra=[text])
    (folder / "config.json").write_text(json.dumps({"api_key": SECRET, "rate": 0.1}))
    (folder / "log.jsonl").write_text('{"step": 1, "password": "short", "time/token": 0.25}\n')
    for name in ("output.log", "model.pt"):
        (folder / name).write_text(f"logged in with {SECRET}")
    done = push(store, "remote", [], True)
    assert (done.failures, done.notices) == (
        [],
        [f"{folder}/model.pt holds a secret, so it was not pushed."],
    )
    destination, _ = pulled(artifacts=True)
    everything = b"".join(files_in(destination.root).values())
    assert SECRET.encode() not in everything and b"short" not in everything
    curves = stored_series(destination.folder(run.id), run)(None)
    assert (list(curves["loss"].values), list(curves["time/token"].values)) == ([2, 3], [0.25])


def test_a_push_that_dies_leaves_whole_runs_and_another_may_run_meanwhile(monkeypatch):
    store, calls = store_with("source", [1, 2, 3]), []
    local = type(fsspec.filesystem("file"))

    def dies_in_its_second_file(self, source, target):
        calls.append(target)
        data = Path(source).read_bytes()
        Path(target).write_bytes(data[:100] if len(calls) == 2 else data)
        if len(calls) == 2:
            assert len(pulled()[0].all_runs()) == 1
            assert push(store_with("source", [4]), "remote", [], False).moved == 3
            raise KeyboardInterrupt

    monkeypatch.setattr(local, "put_file", dies_in_its_second_file)
    with pytest.raises(KeyboardInterrupt):
        push(store, "remote", [], False)
    destination, done = pulled()
    assert ([run.seed for run in destination.all_runs()], done.failures) == ([1, 2, 3, 4], [])


def rewritten(data, members=(), **manifest):
    old = zipfile.ZipFile(io.BytesIO(data))
    changed = json.dumps(json.loads(old.read("manifest.json")) | manifest)
    with zipfile.ZipFile(new := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"manifest.json": changed, **dict(members)}.items():
            archive.writestr(name, content)
    return new.getvalue()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-30], "not a zip file"),
        (lambda data: data * 1000, "too large"),
        (lambda data: rewritten(data, {"big": "0" * 10**6}), "it has over"),
        (lambda data: rewritten(data, {"../../../out": "x"}), "leads out"),
        (lambda data: rewritten(data, {str(Path("out").resolve()): "x"}), "leads out"),
        (lambda data: rewritten(data, {".trace": '{"files": 1}'}), "Trace"),
        (
            lambda data: rewritten(data, id="../../out"),
            "another run id, or is of an unfinished run",
        ),
        (
            lambda data: rewritten(data, status="running"),
            "another run id, or is of an unfinished run",
        ),
        (lambda data: rewritten(data, seed="one"), "`seed`"),
        (lambda data: rewritten(data, format_version=99), "Upgrade curvediff"),
    ],
)
def test_a_bad_archive_is_named_and_the_others_arrive(damage, cause, monkeypatch):
    monkeypatch.setitem(transfer.MAX_BYTES, "runs", 10**5)
    push(store_with("source", [1, 2]), "remote", [], False)
    (archive,) = Path("remote").rglob("A-s1-*")
    archive.write_bytes(damage(archive.read_bytes()))
    destination, done = pulled()
    (failure,) = done.failures
    assert archive.name in failure and cause in failure
    assert [folder.name[:4] for folder in destination.root.glob("runs/*")] == ["A-s2"]
    assert not Path("out").exists()


def test_a_tag_follows_the_newest_push_but_never_leaves_runs_that_were_not_pushed():
    def seeds(store, tag="best"):
        return sorted(run.seed for run in store.tagged(tag))

    for name, seed in (("one", 1), ("two", 2)):
        push(store_with(name, [seed], tags=["best"]), "remote", [], False)
    assert seeds(pulled()[0]) == [1, 2]
    store_with("one", [3], tree="b").move_tag("b", "best")
    for name in ("one", "two"):  # The second store does not know that the tag moved.
        push(store_with(name), "remote", [], False)
    destination, done = pulled()
    assert (seeds(destination), seeds(destination, "a"), done.notices) == (
        [3],
        [1, 2],
        ["best has moved to b."],
    )
    store_with("mine", [9], tree="c", tags=["best"])
    mine, done = pulled("mine")
    assert (seeds(mine), seeds(mine, done.notices[0].split()[-1][:-1])) == ([9], [3])


def test_the_newest_baseline_wins_and_can_be_pulled_alone():
    for name in ("old", "new"):
        runs = store_with(name, [1, 2], tree=name).all_runs()
        Store(Path(name)).record_baseline(runs[0].spec, [runs[0].id])
    for name in ("new", "old", "new"):
        push(store_with(name), "remote", [], False)
        store_with("new").note_reuse(runs[0].id, "later")
    destination, _ = pulled(only_baselines=True)
    assert destination.read(runs[0].id).reused_for == ["later"]
    assert {run.id for run in destination.all_runs()} == {run.id for run in runs}
    assert pulled("old")[0].baseline_of(runs[0].spec) == [runs[0].id]


@pytest.mark.parametrize(("url", "cause"), [("absent", "no runs at"), ("s4://x", "not known")])
def test_a_wrong_address(url, cause):
    with pytest.raises(UserError, match=cause):
        pull(Store(Path("store")), url, False, False)


@pytest.mark.parametrize("kind", ["runs", "artifacts", "names"])
@pytest.mark.parametrize("share_left", [0, 0.5, 0.99])
def test_push_replaces_a_file_that_was_cut_off(kind, share_left):
    store = store_with("source", [1], tags=["best"])
    (store.folder(store.all_runs()[0].id) / "model.pt").write_bytes(b"weights")
    push(store, "remote", [], True)
    (file,) = Path("remote").glob(f"*/{kind}/*/*")
    os.truncate(file, int(file.stat().st_size * share_left))
    assert pulled("early", artifacts=True)[1].failures
    push(store, "remote", [], True)
    destination, done = pulled(artifacts=True)
    assert (done.failures, len(destination.tagged("best"))) == ([], 1)
    repaired = files_in(Path("remote"))
    assert push(store, "remote", [], True).present == 1
    assert files_in(Path("remote")) == repaired


def test_pull_names_a_folder_that_it_cannot_read(monkeypatch):
    push(store_with("first", [1], tree="a"), "remote", [], False)
    (locked,) = Path("remote").resolve().glob("*/runs/*")
    push(store_with("second", [2], tree="b"), "remote", [], False)

    def scandir(path, original=os.scandir):  # File permissions would not stop root.
        if path == str(locked):
            raise PermissionError(13, "Permission denied")
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    _, done = pulled()
    assert (done.moved, done.failures) == (1, [f"{locked} cannot be read: Permission denied"])

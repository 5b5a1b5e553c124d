import json
import os
import shutil
import time
from pathlib import Path

import pytest

from harness.base.suite_file import load_suite
from harness.cli import main
from harness.commands import gc as policy
from harness.store.record import Handle, Outcome, RunRecord, RunSpec
from harness.store.store import Store
from harness.workspace.checkout import checked_out
from tests.harness.project import curvediff, git, wait_until

pytestmark = pytest.mark.slow

DAY = 24 * 3600
LONG_AGO = time.time() - 40 * DAY


def stored(project, ref=None, days=40, seed=1, status="finished", **fields):
    """Add a run to the store: of a commit or, without one, of uncommitted work that is gone."""
    store = project.store
    store.create()
    code = git("rev-parse", f"{ref}^{{tree}}") if ref else "d" * 40
    name = git("describe", "--always", ref or "HEAD") + ("" if ref else "-dirty-dddddddddd")
    usual = dict(command="python train.py", env_id="A", seed=seed, tree_hash=code, describe=name)
    usual |= dict(tags=[name], commit=git("rev-parse", ref or "HEAD"))
    draft = RunRecord("", "", [], RunSpec("", "", 0)).with_(**usual | fields)
    added = store.add(
        draft.spec,
        draft.tags,
        fingerprint=draft.fingerprint,
        handle=draft.handle,
        also_describe=draft.also_describe,
        reused_for=draft.reused_for,
    )
    run = store.end(added.id, Outcome(status))
    for file, size in {"metrics.csv": 100, "model.pt": 2_000_000, "work/a.mp4": 500_000}.items():
        (store.folder(run.id) / file).parent.mkdir(exist_ok=True)
        (store.folder(run.id) / file).write_bytes(bytes(size))
    os.utime(store.folder(run.id) / "manifest.json", (time.time() - days * DAY,) * 2)
    return run.id


@pytest.fixture
def gc(capsys):
    def run(*args, expect=0):
        status = main(["gc", *args])
        output = "".join(capsys.readouterr())
        assert status == expect, output
        return output

    return run


def ids(project):
    return {run.id for run in project.runs}


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_it_shows_first_and_deletes_only_old_runs_that_nothing_needs(project, gc):
    drawn = stored(project, "HEAD")
    project.commit("second", LEVEL=90)
    needed = {
        drawn,
        stored(project, "HEAD"),
        stored(project, tree_hash="e" * 40, tags=["paper"]),
        stored(project, tree_hash="f" * 40, days=29),
        # Part of the same sweep, which is deleted as a whole.
        stored(project, tree_hash="f" * 40, seed=2),
    }
    ablation = dict(command="python train.py --scale 2", arguments="--scale 2")
    old = {stored(project, tags=["v2"], also_describe=["v2"]), stored(project, "HEAD", **ablation)}
    before = files(project.store.root)

    assert "Would delete 2 runs and unneeded" in (output := gc())
    assert "free 5 MB" in output
    assert files(project.store.root) == before

    assert "freed 5 MB" in gc("--yes")
    assert ids(project) == needed
    assert not [path for path in project.store.root.rglob("*") if any(i in path.name for i in old)]
    assert "Nothing to delete" in gc("--yes")

    gc("--yes", "--include-history")
    assert ids(project) == needed - {drawn}
    assert "Deleted 2 runs" in gc("--yes", "--older-than", "28.5")


def test_each_branch_keeps_its_newest_sweep_of_each_case(project, gc):
    superseded = stored(project, "HEAD")
    needed = {stored(project, "HEAD", env_id="B")}
    needed |= {stored(project, env_id="C", reused_for=[git("rev-parse", "HEAD^{tree}")])}
    for number, mark in enumerate([("branch", "release"), ("tag", "-am", "v1", "v1"), ("status",)]):
        project.commit("next", LEVEL=number)
        needed |= {stored(project, "HEAD"), stored(project, "HEAD", seed=2, status="crashed")}
        git(*mark)
    project.commit("broken", LEVEL=7)
    stored(project, "HEAD", status="crashed")
    project.commit("not yet checked", LEVEL=8)

    gc("--yes", "--include-history")
    assert ids(project) == needed, superseded


def test_the_base_of_a_branch_stays_when_both_have_moved_on(project, gc):
    superseded = stored(project, "HEAD")
    project.commit("the fork", LEVEL=1)
    stored(project, "HEAD")
    git("branch", "feature")
    for level, branch in enumerate(("feature", "main"), 2):
        git("switch", "-q", branch)
        project.commit("later", LEVEL=level)
        stored(project, "HEAD")
    needed = ids(project) - {superseded}
    gc("--yes", "--include-history")
    assert ids(project) == needed


def test_artifacts_only_keeps_every_curve_and_what_links_point_to(project, gc, tmp_path):
    drawn, old = stored(project, "HEAD"), stored(project)
    project.commit("second", LEVEL=90)
    baseline, named = stored(project, "HEAD"), stored(project, tags=["expert"])
    (tmp_path / "data").mkdir()
    (tmp_path / "data/expert.zip").write_text("precious")
    (project.store.folder(old) / "data").symlink_to(tmp_path / "data")

    assert "checkpoints and videos of 2 runs, which freed 5 MB" in gc("--artifacts-only", "--yes")
    for run in (drawn, old, baseline, named):
        names = {path.name for path in project.store.folder(run).glob("*.*")}
        assert ("model.pt" in names) == (run in (baseline, named))
        assert {"manifest.json", "metrics.csv"} <= names
    gc("--yes")
    assert old not in ids(project)
    assert (tmp_path / "data/expert.zip").exists()


def test_leftovers_go_but_what_a_setup_keeps_stays(project, gc):
    root = project.store.root
    stored(project, "HEAD", handle=Handle("slurm", "curvediff-b/0"), trace="b")
    old = [
        "cache/curves/a.npz",
        "report/report.md",
        "audit/report.md",
        "baseline/a.png",
        "checks/a-b",
        "code/a/lock",
        "blobs/a",
    ]
    old += ["slurm/curvediff-a.sh", "slurm/curvediff-a.id", "runs/.half-made/manifest.json"]
    needed = ["blobs/b", "cache/build/lib.so", "slurm/curvediff-b.sh", "cache/curves/new.npz"]
    for name in (*old, *needed):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
        os.utime(root / name, None if "new" in name else (LONG_AGO, LONG_AGO))
    gc("--yes")
    assert [name for name in (*old, *needed) if (root / name).exists()] == needed


def test_a_sweep_that_is_about_to_reuse_an_old_run_still_finds_it(project, gc):
    project.edit(LEVEL=90)
    with checked_out(load_suite(Path("suite.toml")), project.store) as checkout:
        reusable = stored(project, tree_hash=checkout.snapshot.tree_hash)
        adopted, _ = stored(project, tree_hash="e" * 40), stored(project)
        project.store.update(adopted, reused_for=["f" * 40])
        assert "in use by a running sweep" in gc("--yes", "--older-than", "0")
        assert ids(project) == {reusable, adopted}
    gc("--yes", "--older-than", "0")
    assert not ids(project)


def test_runs_go_on_beside_it_even_without_their_launcher(project, gc):
    project.edit(LEVEL=90)
    project.launch("--num-seeds", 1, "--env-ids", "A")
    release = project.hold()
    launcher = project.start("launch", "suite.toml", "--num-seeds", "1")
    wait_until(lambda: len(project.started) == 2)
    launcher.kill()
    launcher.communicate()
    gc("--yes", "--older-than", "0")
    release()
    wait_until(lambda: project.statuses() == ["finished"] * 2)
    assert "2 already done" in curvediff("launch", "suite.toml", "--num-seeds", 1)


@pytest.mark.parametrize("step", ["withdraw", "remove"])
@pytest.mark.parametrize("calls", [0, 1, 7])
def test_when_stopped_it_leaves_whole_runs_and_goes_on_later(project, gc, monkeypatch, step, calls):
    baseline = stored(project, "HEAD")
    for seed in range(8):
        stored(project, seed=seed)
    real, turns = getattr(policy, step), iter(range(calls))

    def stopping(*args):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(policy, step, stopping)
        gc("--yes", expect=130)
    store = project.store
    assert len(store.of_tree("d" * 40)) == len(store.all_runs()) - 1
    assert all((store.folder(run.id) / "model.pt").exists() for run in store.all_runs())
    assert not store.damaged
    gc("--yes")
    assert [path.name for path in (store.root / "runs").iterdir()] == [baseline]


def test_a_shared_store_keeps_the_runs_of_other_repositories(project, gc, monkeypatch, tmp_path):
    # In the repository's own store, an unknown commit is one that was dropped.
    stored(project, commit="a" * 40)
    assert "Deleted 1 run" in gc("--yes")

    monkeypatch.setenv("CURVEDIFF_STORE", str(tmp_path / "shared"))
    own_run, foreign_run = stored(project, "HEAD"), stored(project, commit="a" * 40)
    with monkeypatch.context() as outside:
        outside.chdir(tmp_path)
        assert "Keeping 2 runs of commits that this repository does not have" in gc("--yes")
    gc("--yes")
    assert ids(project) == {own_run, foreign_run}
    gc("--yes", "--include-foreign")
    assert ids(project) == {own_run}


def test_what_it_cannot_read_it_leaves_alone(project, gc):
    damaged, newer = stored(project), stored(project, seed=2)
    (project.store.folder(damaged) / "manifest.json").write_text("{")
    manifest = project.store.folder(newer) / "manifest.json"
    original = manifest.read_text()
    manifest.write_text(json.dumps(json.loads(original) | {"format_version": 99}))
    assert "newer curvediff" in gc("--yes", expect=2)
    manifest.write_text(original)
    assert "is damaged" in gc("--yes", "--older-than", "0")
    assert [path.name for path in (project.store.root / "runs").iterdir()] == [damaged]


def test_a_released_store_outside_its_repository_loses_nothing(gc):
    shutil.copytree(Path(__file__).parents[2] / "released/store", ".curvediff")
    runs = Store.here().all_runs()
    gc("--yes", "--older-than", "0")
    assert runs
    assert Store.here().all_runs() == runs


def test_no_store_and_bad_ages(gc):
    assert "no store" in gc("--yes")
    assert not list(Path().iterdir())
    for age in ("-1", "nan"):
        assert "0 or more" in gc(f"--older-than={age}", expect=2)

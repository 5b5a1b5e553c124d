"""Real MLflow: its folder, its database, and its server on loopback."""

import math
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest

import harness
from harness.commands.transfer import push
from harness.sources.logs import RunLogs, find_logs
from harness.sources.options import ReadOptions
from tests.harness.commands.test_transfer import pulled, store_with
from tests.harness.made_up import METRIC
from tests.harness.sources.files import advised, read, refusal, side


def add_run(client, experiment, name, level, status="FINISHED", **params):
    from mlflow.entities import Metric, Param

    existing = client.get_experiment_by_name(experiment)
    experiment_id = existing.experiment_id if existing else client.create_experiment(experiment)
    run_id = client.create_run(experiment_id, run_name=name).info.run_id
    points = [Metric(METRIC, level * step / 4, step, 10 * step) for step in (1, 2, 3, 4)]
    points += [Metric("unstepped", time, time, 0) for time in (1, 2)]
    points += [Metric("loss", value, n, n) for n, value in enumerate((1, math.nan), 1)]
    client.log_batch(run_id, points, [Param(key, str(value)) for key, value in params.items()])
    if status:
        client.set_terminated(run_id, status)
    return run_id


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.chdir(folder)
        from mlflow import MlflowClient

        for uri in (folder / "mlruns").as_uri(), f"sqlite:///{folder}/mlflow.db":
            client = MlflowClient(uri)
            client.delete_run(add_run(client, "old", "deleted", 0, env_id="A", seed=9))
            add_run(client, "odd", "Hop-v0_seed1", 1, "FAILED")
            add_run(client, "odd", "Hop-v0_seed2", 1, None)
            for name, level, rate in (("old", 200, 0.1), ("new", 100, 0.5)):
                for seed in (1, 2, 3):
                    add_run(
                        client, name, f"calm-{seed}", level + seed, env_id="A", seed=seed, lr=rate
                    )
    shutil.rmtree(folder / "mlruns/.trash")  # git does not copy this empty folder either.
    return folder


@pytest.fixture
def server(stores, monkeypatch):
    """Serve MLflow's real application from this process, to avoid importing it again."""
    monkeypatch.setenv(
        "_MLFLOW_SERVER_FILE_STORE", f"sqlite:///{shutil.copy(stores / 'mlflow.db', Path.cwd())}"
    )
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", str(Path.cwd()))
    from mlflow.server import app
    from werkzeug.serving import make_server

    running = make_server("127.0.0.1", 0, app)
    threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
    yield f"http://127.0.0.1:{running.port}"
    running.shutdown()
    running.server_close()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", ["mlruns", "mlflow.db", "server"])
def test_a_store_is_read_and_left_as_it_was(kind, stores, request):
    place = request.getfixturevalue("server") if kind == "server" else stores / kind
    before = contents(stores)
    result = harness.compare(f"{place}?experiment=old", f"{place}?lr=0.5")
    assert result.verdict == "regression"
    assert result.envs[0].after.scores[:, 0].tolist() == [101, 102, 103]
    assert list(result.envs[0].before.good) == [1, 2, 3]
    assert ("lr", "0.1", "0.5") in [(d.name, d.before, d.after) for d in result.differences]
    curves = result.result.sides[0].runs[0].series(None)
    assert curves["unstepped"].steps.tolist() == [1, 2]
    assert math.isnan(curves["loss"].values[-1])

    failed, running = side(f"{place}?experiment=odd").runs
    assert (failed.case, failed.seed, running.seed, running.unfinished) == ("Hop-v0", 1, 2, True)
    assert "FAILED" in failed.failure
    assert contents(stores) == before


def test_experiments_are_not_pooled(stores):
    picked = read(advised(refusal(f"sqlite:///{stores}/mlflow.db"), "such as"))
    assert picked["A", 1] == [[10, 20, 30, 40], [50.25, 100.5, 150.75, 201]]


def test_a_launched_run_is_the_newest_in_its_database(stores):
    shutil.copy(stores / "mlflow.db", ".")
    curves = RunLogs(find_logs(Path()), ReadOptions())([METRIC])
    assert curves[METRIC].values[-1] == 103


def test_another_database_is_refused_and_not_migrated():
    database = sqlite3.connect("other.db")
    database.execute("create table runs (name)")
    database.close()
    before = contents(Path())
    assert "MLflow cannot read other.db" in refusal("other.db")
    assert contents(Path()) == before


def test_a_stored_run_that_logged_to_a_folder_can_be_pushed(stores):
    store = store_with("ours", [1])
    (run,) = store.all_runs()
    source = next(stores.glob("mlruns/*/*/params/lr")).parents[1]
    target = store.folder(run.id) / "work/mlruns" / source.parent.name
    shutil.copytree(source, target / source.name)
    shutil.copy(source.with_name("meta.yaml"), target)
    assert not push(store, "remote", [], False).failures
    curves = RunLogs(find_logs(pulled()[0].folder(run.id)), ReadOptions())(None)
    assert list(curves["unstepped"].values) == [1, 2]


@pytest.mark.parametrize(
    ("revision", "advice"),
    [("ffffffffffff", "install --upgrade mlflow-skinny"), ("451aebb31d03", "mlflow db upgrade")],
    ids=["newer", "older"],
)
def test_a_database_of_another_version_gets_the_advice_that_fits(stores, revision, advice):
    shutil.copy(stores / "mlflow.db", "mlflow.db")
    with sqlite3.connect("mlflow.db") as database:
        database.execute("UPDATE alembic_version SET version_num = ?", [revision])
    message = refusal("mlflow.db")
    assert advice in message
    assert "Check the path" not in message

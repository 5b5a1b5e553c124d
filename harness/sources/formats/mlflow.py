"""MLflow's folder, database and server, through its own client."""

import contextlib
import importlib.util
import logging
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.base.errors import UserError
from harness.base.text import shorten
from harness.sources.formats.events import by_named_step
from harness.sources.formats.known import ROWS, Log, Part, Points, require_small
from harness.sources.options import ReadOptions, matches

MAX_RUNS = 50_000
# By default the client reports its use, refuses folders, and tries a dead server for minutes.
VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}


def read_mlflow(paths: list[Path], options: ReadOptions) -> list[Log]:
    """As part of one run, whose database may have been copied with earlier runs in it."""
    return [part.read(options) for path in paths for part in split_mlflow(path, options)[-1:]]


def split_mlflow(place: Path | str, options: ReadOptions) -> list[Part]:
    """The runs of a database, a run's meta.yaml or a server, oldest first."""
    if not all(map(importlib.util.find_spec, ("mlflow", "sqlalchemy", "alembic"))):
        raise UserError(f"{place} is read through MLflow. Install curvediff's `mlflow` extra.")
    with _calling(place):
        client = _client(place)
        names = {found.experiment_id: found.name for found in _all(client.search_experiments)}
        wanted = dict(options.where).get("experiment")
        ids = [key for key, name in names.items() if wanted and matches("", name, wanted)]
        if isinstance(place, Path) and place.suffix == ".yaml":
            runs = [client.get_run(place.parent.name)]
        else:
            runs = _all(partial(client.search_runs, ids or list(names)))
    parents = {run.data.tags.get("mlflow.parentRunId") for run in runs if run.data.metrics}
    parts = []
    for run in sorted(runs, key=lambda run: run.info.start_time):
        info, tags = run.info, run.data.tags
        if info.lifecycle_stage != "active" or (info.run_id in parents and not run.data.metrics):
            continue
        settings = {f"tags.{key}": tags[key] for key in tags if not key.startswith("mlflow.")}
        settings |= run.data.params | {"run_name": info.run_name, "start_time": info.start_time}
        settings["experiment"] = names.get(info.experiment_id)
        failure = f"is marked {info.status} in MLflow ({info.run_id})"
        state: dict[str, Any] = {"unfinished": info.status in ("RUNNING", "SCHEDULED")}
        state["failure"] = failure if info.status in ("FAILED", "KILLED") else None
        name = f"{info.run_name} ({info.run_id[:8]})"
        parts.append(Part(partial(_log, place, client, run), None, None, name, settings, state))
    return parts


def _client(place: Path | str) -> Any:
    """The client writes to a folder that it opens, and migrates a database, so it gets neither."""
    from mlflow import MlflowClient

    if isinstance(place, str):
        return MlflowClient(place)
    scratch = tempfile.TemporaryDirectory()
    if place.suffix == ".yaml":
        experiment = place.resolve().parents[1]
        Path(scratch.name, experiment.name).symlink_to(experiment)
        client = MlflowClient(Path(scratch.name).as_uri())
    else:
        require_small(place)
        uri = f"{place.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as original:
            original.execute("VACUUM INTO ?", [f"{scratch.name}/db"])
        _require_supported_schema(place, Path(scratch.name, "db"))
        client = MlflowClient(f"sqlite:///{scratch.name}/db")
    client.scratch = scratch  # type: ignore[attr-defined]  # removed when the client is
    return client


def _require_supported_schema(place: Path, copy: Path) -> None:
    """Refuse another version's database. MLflow's own message calls a newer one out of date."""
    import mlflow
    from alembic.script import ScriptDirectory

    with contextlib.closing(sqlite3.connect(copy)) as database:
        try:
            (revision,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
        except (sqlite3.OperationalError, TypeError):  # the client says what else it may be
            return
    migrations = ScriptDirectory(str(Path(mlflow.__file__).parent / "store" / "db_migrations"))
    if revision not in {script.revision for script in migrations.walk_revisions()}:
        raise UserError(
            f"{place} was written by a newer MLflow than the {mlflow.__version__} that curvediff "
            "has. Upgrade the client with `pip install --upgrade mlflow-skinny`, or with pipx: "
            "pipx runpip curvediff-core install --upgrade mlflow-skinny"
        )
    if revision != migrations.get_current_head():
        raise UserError(
            f"{place} was written by an older MLflow than the {mlflow.__version__} that curvediff "
            "has. Copy it, run `mlflow db upgrade sqlite:///COPY.db` with that version, and name "
            "the copy."
        )


def _all(search: Callable[..., Any]) -> list[Any]:
    found = list(page := search())
    while page.token:
        found += (page := search(page_token=page.token))
        if len(found) > MAX_RUNS:
            raise UserError(f"MLflow has over {MAX_RUNS:,} runs there. Add ?experiment=NAME.")
    return found


def _log(place: Path | str, client: Any, run: Any, options: ReadOptions) -> Log:
    log = Log(Path(str(place), run.info.run_id))
    for key in (key for key in run.data.metrics if not key.startswith("system/")):
        with _calling(place):
            history = client.get_metric_history(run.info.run_id, key)
        points = sorted(((m.timestamp, m.step, m.value) for m in history), key=lambda p: p[:2])
        times, steps, values = np.array(points, float).reshape(-1, 3).T
        # A script that passes no step logs all at 0.
        steps, step_key = (steps, "step") if steps.any() else (np.arange(len(steps)) + 1.0, ROWS)
        log.series[key] = Points(steps, values, (times - run.info.start_time) / 1000, step_key)
    return by_named_step([log], options)[0]


@contextlib.contextmanager
def _calling(place: Path | str) -> Iterator[None]:
    """Its variables are set only meanwhile, so that no launched run inherits them."""
    added = {name: value for name, value in VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # its warnings are about the copy
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # its own, its database's and its connection's
        cause = shorten(" ".join(str(error).split()), 300)
        raise UserError(f"MLflow cannot read {place}: {cause} Check the path or address.") from None
    finally:
        logging.disable(level)
        for name in added:
            del os.environ[name]

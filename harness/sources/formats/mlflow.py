"""Read runs from an MLflow folder, database or server, using MLflow's own client."""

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
from harness.sources.formats.common import ROWS, FilePart, ParsedLog, Points, require_size_limit
from harness.sources.formats.events import apply_step_key
from harness.sources.options import ReadOptions, matches_filter

MAX_RUNS = 50_000
# By default the client sends telemetry, refuses folders, and retries a dead server for minutes.
CLIENT_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}


def read_mlflow(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read the newest run of each database, which may have been copied with earlier runs in it."""
    return [part.read(options) for path in paths for part in split_mlflow(path, options)[-1:]]


def split_mlflow(source: Path | str, options: ReadOptions) -> list[FilePart]:
    """List the runs of a database, a run's meta.yaml or a server, oldest first."""
    if not all(map(importlib.util.find_spec, ("mlflow", "sqlalchemy", "alembic"))):
        raise UserError(
            f"Reading {source} needs MLflow's client. Install curvediff's `mlflow` extra."
        )
    with _mlflow_call(source):
        client = _open_client(source)
        names = {
            experiment.experiment_id: experiment.name
            for experiment in _all_pages(client.search_experiments)
        }
        wanted_experiment = dict(options.where).get("experiment")
        ids = [
            key
            for key, name in names.items()
            if wanted_experiment and matches_filter("", name, wanted_experiment)
        ]
        if isinstance(source, Path) and source.suffix == ".yaml":
            runs = [client.get_run(source.parent.name)]
        else:
            runs = _all_pages(partial(client.search_runs, ids or list(names)))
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
        parts.append(
            FilePart(partial(_read_run, source, client, run), None, None, name, settings, state)
        )
    return parts


def _open_client(source: Path | str) -> Any:
    """Open a client on a temporary copy or link, so that the user's files stay unchanged.

    MLflow's client writes to any folder that it opens, and migrates any database.
    """
    from mlflow import MlflowClient

    if isinstance(source, str):
        return MlflowClient(source)
    scratch = tempfile.TemporaryDirectory()
    if source.suffix == ".yaml":
        experiment = source.resolve().parents[1]
        Path(scratch.name, experiment.name).symlink_to(experiment)
        client = MlflowClient(Path(scratch.name).as_uri())
    else:
        require_size_limit(source)
        uri = f"{source.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as original:
            original.execute("VACUUM INTO ?", [f"{scratch.name}/db"])
        _require_supported_schema(source, Path(scratch.name, "db"))
        client = MlflowClient(f"sqlite:///{scratch.name}/db")
    # Keep the folder for as long as the client exists.
    client.scratch = scratch  # type: ignore[attr-defined]
    return client


def _require_supported_schema(source: Path, copy: Path) -> None:
    """Refuse another version's database. MLflow's own message calls a newer one out of date."""
    import mlflow
    from alembic.script import ScriptDirectory

    with contextlib.closing(sqlite3.connect(copy)) as database:
        try:
            (revision,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
        # Not MLflow's database. Its client will report the problem.
        except (sqlite3.OperationalError, TypeError):
            return
    migrations = ScriptDirectory(str(Path(mlflow.__file__).parent / "store" / "db_migrations"))
    if revision not in {script.revision for script in migrations.walk_revisions()}:
        raise UserError(
            f"{source} was written by a newer MLflow than the {mlflow.__version__} that curvediff "
            "has. Upgrade the client with `pip install --upgrade mlflow-skinny`, or with pipx: "
            "pipx runpip curvediff-core install --upgrade mlflow-skinny"
        )
    if revision != migrations.get_current_head():
        raise UserError(
            f"{source} was written by an older MLflow than the {mlflow.__version__} that curvediff "
            "has. Copy it, run `mlflow db upgrade sqlite:///COPY.db` with that version, and name "
            "the copy."
        )


def _all_pages(search: Callable[..., Any]) -> list[Any]:
    """Return the results from every page of a search."""
    results = list(page := search())
    while page.token:
        results += (page := search(page_token=page.token))
        if len(results) > MAX_RUNS:
            raise UserError(
                f"The MLflow store has more than {MAX_RUNS:,} runs. Select one experiment by "
                "adding ?experiment=NAME."
            )
    return results


def _read_run(source: Path | str, client: Any, run: Any, options: ReadOptions) -> ParsedLog:
    log = ParsedLog(Path(str(source), run.info.run_id))
    for key in (key for key in run.data.metrics if not key.startswith("system/")):
        with _mlflow_call(source):
            history = client.get_metric_history(run.info.run_id, key)
        points = sorted(((m.timestamp, m.step, m.value) for m in history), key=lambda p: p[:2])
        times, steps, values = np.array(points, float).reshape(-1, 3).T
        # If a script passes no step, MLflow records every value at step 0.
        steps, step_key = (steps, "step") if steps.any() else (np.arange(len(steps)) + 1.0, ROWS)
        log.series[key] = Points(steps, values, (times - run.info.start_time) / 1000, step_key)
    return apply_step_key([log], options)[0]


@contextlib.contextmanager
def _mlflow_call(source: Path | str) -> Iterator[None]:
    """Configure MLflow for the duration of a call, and turn its errors into a `UserError`.

    The variables are removed afterwards, so that runs launched later do not inherit them.
    """
    added = {name: value for name, value in CLIENT_VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Its warnings would refer to the temporary copy.
    try:
        yield
    except UserError:
        raise
    # MLflow passes on the exceptions of many database and HTTP libraries.
    except Exception as error:
        cause = shorten(" ".join(str(error).split()), 300)
        raise UserError(
            f"MLflow cannot read {source}: {cause} Check the path or address."
        ) from None
    finally:
        logging.disable(level)
        for name in added:
            del os.environ[name]

"""The entry point for reading a side: works out what kind of source the user named."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from harness.base.errors import UserError
from harness.base.metrics import RESULT_KEYS, Metric, MetricChoice
from harness.base.runs import Run, Side
from harness.sources.choice import read_curves
from harness.sources.folders import SERVER_URL, side_from_logs
from harness.sources.formats.common import OTHER_TABLE, LogFile
from harness.sources.identity import UNNAMED_ENV
from harness.sources.logs import RunLogs
from harness.sources.options import ReadOptions, split_filters
from harness.sources.paths import is_pattern
from harness.sources.remote import SCHEME, side_from_wandb
from harness.sources.stored import side_from_store
from harness.store.store import Store

if TYPE_CHECKING:
    import pandas as pd

SideLike: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Side"


def load_side(source: SideLike, role: str, options: ReadOptions) -> Side:
    """Find the runs that a tag, git ref, path, URL or DataFrame names, without their curves.

    Ambiguous text is tried as a tag, then as a path, and then as a git ref. `role`, such as
    "before", is the label for a DataFrame, which has no name of its own.
    """
    if isinstance(source, Side):
        return source
    if not isinstance(source, str | os.PathLike):
        return _side_from_frame(source, role, options)

    text = os.fspath(source)
    if text.startswith(SCHEME):
        return side_from_wandb(text, options)
    path, where = (text, ()) if _exists(text) else split_filters(text)
    path = path.removeprefix("sqlite:///").removeprefix("file://")  # MLflow's tracking URIs
    if SERVER_URL.match(path):
        return side_from_logs(path, replace(options, side=text, where=where))
    if isinstance(source, str):
        store = Store.here()
        looks_like_path = _exists(path) or is_pattern(path) or path.lower().endswith(".csv")
        if not looks_like_path or store.tagged(text):
            return side_from_store(store, text, options)
    if not _exists(path) and not is_pattern(path):
        raise UserError(f"There is no file or folder {path}. Check the path.")
    return side_from_logs(path, replace(options, side=text, where=where))


def read_side(source: SideLike, options: ReadOptions, choice: MetricChoice) -> Side:
    """Load one side and read its curves, for commands that have no other side to compare with."""
    side = load_side(source, "side", options)
    metrics_by_case = {
        case: choice.applied_to(side.metrics.get(case) or (Metric(),)) for case in side.by_case()
    }
    return read_curves(side, metrics_by_case, user_named=bool(choice.keys))


def _side_from_frame(frame: "pd.DataFrame", label: str, options: ReadOptions) -> Side:
    """Return a side with one run for each environment and seed in a pandas DataFrame."""
    # These modules import pandas, which is slow to load and not needed for most sides.
    from harness.sources.formats.columns import split_runs
    from harness.sources.formats.table import LogTable

    if not hasattr(frame, "columns"):
        type_name = type(frame).__name__
        raise UserError(f"`{label}` must be text, a path or a DataFrame, not {type_name}.")
    frame = frame.reset_index(drop=True).rename(columns=str)
    table = LogTable(f"The DataFrame {label!r}", frame, row_word="row")
    runs = []
    for part in split_runs(table, options, is_whole_side=True) or ():
        logs = RunLogs([LogFile(Path(label), OTHER_TABLE, part=part)], options)
        env_id = part.env_id or UNNAMED_ENV
        runs.append(Run(env_id, part.seed or 0, series=logs, by_step=logs.by_step))
    return Side(label, runs, return_keys=RESULT_KEYS)


def _exists(text: str) -> bool:
    """Return whether text names an existing path. Unlike pathlib, this accepts any text."""
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111

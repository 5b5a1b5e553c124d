"""A DataFrame as a side."""

import functools
from collections.abc import Callable, Collection
from functools import partial

import pandas as pd

from harness.base.metrics import RESULT_KEYS
from harness.base.runs import Run, Side
from harness.sources.curves import Curves
from harness.sources.formats.log import Log
from harness.sources.formats.table import Table
from harness.sources.formats.tidy import split_runs
from harness.sources.identity import UNNAMED_ENV
from harness.sources.logs import as_curves, pick
from harness.sources.options import ReadOptions


def side_from_frame(frame: pd.DataFrame, label: str, options: ReadOptions) -> Side:
    frame = frame.reset_index(drop=True).rename(columns=str)
    table = Table(f"The DataFrame {label!r}", frame, unit="row")

    @functools.cache
    def parse(read: Callable[[], Log]) -> Curves:
        return as_curves([read()], options)

    def series(read: Callable[[], Log], keys: Collection[str] | None) -> Curves:
        return parse(read) if keys is None else pick(keys, [parse(read)])

    runs = [
        Run(part.env_id or UNNAMED_ENV, part.seed or 0, series=partial(series, part.read))
        for part in split_runs(table, options, is_whole_side=True) or ()
    ]
    return Side(label, runs, return_keys=RESULT_KEYS)

"""Refuses rows that hold several runs under one seed, which would otherwise be averaged."""

import re

import numpy as np
import pandas as pd

from harness.base.text import listing
from harness.sources.formats.log import LIKE_A_RETURN, Question
from harness.sources.formats.table import Table
from harness.sources.options import ReadOptions, narrowed
from harness.sources.resumes import differ_in_level
from harness.sources.vocabulary import NAME_KEYS

LABELS = (*NAME_KEYS, "lr", "learning_rate", "gamma")
# These tell apart the episodes, workers or attempts of one run.
WITHIN_A_RUN = re.compile(
    r"^(episode|ep|worker|actor|rank|env)([\W_]?(id|idx|index|num|number))?$"
    r"|^(seed|pid|hostname|node_ip|attempt|experiment_id|done)$|len(gth)?$",
    re.I,
)


def refuse_mixed_runs(
    table: Table,
    rows: np.ndarray,
    steps: np.ndarray,
    columns: list[str],
    is_results: bool,
    options: ReadOptions,
) -> None:
    """`columns` may tell runs apart. A table of results is one with a column of seeds."""
    steps_repeat = (np.diff(steps) <= 0).any()
    for column in columns:
        is_label = is_results and column.lower() in LABELS
        if not (is_label or steps_repeat) or WITHIN_A_RUN.search(column):
            continue
        cells = table.frame[column].iloc[rows]
        if LIKE_A_RETURN.search(column) or cells.ndim > 1:
            continue
        codes, kinds = pd.factorize(cells, use_na_sentinel=False)
        if not 1 < len(kinds) <= len(rows) // 2 or not _cover_the_same_steps(codes, steps):
            continue
        is_label |= is_results and not pd.api.types.is_numeric_dtype(cells)
        in_blocks = np.count_nonzero(np.diff(codes)) == len(kinds) - 1
        if is_label or in_blocks or _take_turns(codes, steps):
            advice = "Keep the rows of one."
            if options.side:
                advice = f"Pick one, as in {narrowed(options, column, cells.dropna().iloc[0])}."
            raise Question(
                f"{table.origin} holds several runs of one seed ({column} = {listing(kinds)}), "
                f"which must not be averaged. {advice}"
            )


def _cover_the_same_steps(codes: np.ndarray, steps: np.ndarray) -> bool:
    spans = pd.Series(steps).groupby(codes).agg(["min", "max"])
    shared = spans["max"].min() - spans["min"].max()
    return shared > 0.5 * (spans["max"] - spans["min"]).min()


def _take_turns(codes: np.ndarray, steps: np.ndarray) -> bool:
    """Whether each kind has the same number of rows at nearly every step."""
    _, counts = np.unique([steps, codes], axis=1, return_counts=True)
    usual = np.count_nonzero(counts == np.median(counts))
    return usual >= 0.8 * len(np.unique(steps)) * (codes.max() + 1)


def refuse_interleaved_runs(
    table: Table, steps: np.ndarray, values: np.ndarray, columns: list[str]
) -> None:
    """Episodes that end together come in any order. Of two runs, the same one is always ahead."""
    repeated = np.flatnonzero(steps[1:] == steps[:-1])
    if len(repeated) < 5:
        return
    firsts = repeated[np.diff(repeated, prepend=-2) > 1]
    if len(firsts) < max(5, 0.8 * len(np.unique(steps))):
        return
    first, second = values[firsts], values[firsts + 1]
    is_always_ahead = abs(np.sign(second - first).mean()) > 0.8
    if (
        is_always_ahead
        and differ_in_level(first, second)
        and not any(map(WITHIN_A_RUN.search, columns))
    ):
        raise Question(
            f"{table.origin} seems to hold several runs of one seed: each step is there again, at "
            f"another level ({first[-1]:g} and {second[-1]:g} at step {steps[firsts[-1]]:,.0f}). "
            "Give each run its own seed or, if they are episodes, add a column `episode`."
        )

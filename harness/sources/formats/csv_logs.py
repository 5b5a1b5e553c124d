"""Readers for CSV logs: a column for each metric, a file for each metric, or W&B's chart export."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from harness.base.errors import UserError
from harness.base.text import listing
from harness.sources.formats.columns import split_runs, table_to_log
from harness.sources.formats.common import (
    AXIS_KEYS,
    AmbiguityError,
    FilePart,
    ParsedLog,
    Points,
    matching_columns,
)
from harness.sources.formats.table import LogTable, read_table
from harness.sources.options import ReadOptions
from harness.sources.paths import experiment_markers

WANDB_RANDOM_NAME = re.compile(r"^[a-z]{3,}-[a-z]{3,}-(\d+)$")  # Such as brave-sun-3.
WANDB_GROUP_NAME = re.compile(r"[\w./]+: ")  # Such as "exp_name: ppo".


def read_csv(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read tables that have a column for each metric."""
    return [table_to_log(read_table(path), options) for path in paths]


def split_csv(path: Path, options: ReadOptions, is_whole_side: bool) -> list[FilePart] | None:
    """Return the runs in a table, or None if no column tells runs apart."""
    return split_runs(read_table(path), options, is_whole_side)


def read_scalars(paths: list[Path], options: ReadOptions) -> Iterator[ParsedLog]:
    """Read headerless files that each hold one metric and are named after it.

    TorchRL's `scalars/KEY.csv` has a step and a value. d3rlpy's `KEY.csv` has an epoch first.
    """
    for path in paths:
        run_folder, is_torchrl, key = f"/{path.with_suffix('')}".rpartition("/scalars/")
        if is_torchrl:
            log, columns = ParsedLog(Path(run_folder[1:], "scalars")), ["step", "value"]
        else:
            log, columns, key = ParsedLog(path), ["epoch", "step", "value"], path.stem
        step_index = columns.index("step")
        try:
            table = read_table(path, columns)
            if len(table.frame) and len(table.columns) > 1:
                steps, has_step = table.numbers(table.columns[step_index], integers=True)
                values, has_value = table.numbers(table.columns[step_index + 1])
                log.series[key] = Points(steps[has_step & has_value], values[has_step & has_value])
        except UserError as error:
            log.problems[key] = error
        yield log


def read_download(paths: list[Path], options: ReadOptions) -> Iterator[ParsedLog]:
    """Read TensorBoard's `run-RUN-tag-TAG.csv` downloads, under both the key TAG and `Value`."""
    for path in paths:
        table = read_table(path)
        log, column = table_to_log(table, options), str(table.find_column("Value"))
        tags = re.findall(r"-tag-(.+?)(?: ?\(\d+\))?$", path.stem)  # Browsers may append " (1)".
        keys = [*tags, column]
        log.series = {key: log.series[column] for key in keys if column in log.series}
        log.problems = {key: log.problems[column] for key in keys if column in log.problems}
        yield log


def read_chart(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read every run in charts that were exported from W&B."""
    return [part.read(options) for path in paths for part in split_chart(path, options, False)]


def split_chart(path: Path, options: ReadOptions, is_whole_side: bool) -> list[FilePart]:
    """Return the runs in a W&B chart export, whose columns are the x axis and each `RUN - KEY`."""
    table = read_table(path)
    name_patterns = [wanted for name, wanted in options.where if name == "name"]
    columns_by_run: dict[str, dict[str, str]] = defaultdict(dict)
    for column in table.columns:
        run_name, _, key = column.rpartition(" - ")
        is_run = run_name and column != _x_axis(table)
        is_selected = is_run and all(fnmatchcase(run_name, pattern) for pattern in name_patterns)
        if is_selected and not key.endswith(("__MIN", "__MAX")):
            columns_by_run[run_name][key] = column
    if groups := list(filter(WANDB_GROUP_NAME.match, columns_by_run)):
        raise AmbiguityError(
            f"{path} holds the means of groups of runs ({listing(groups, 3)}), and not each seed. "
            "Turn grouping off in W&B, and export the chart again."
        )
    if table.frame.columns.has_duplicates:
        raise AmbiguityError(
            f"{path} has several runs with the same name. Rename them in W&B, and export it again."
        )
    return [
        FilePart(partial(_read_chart_run, table, columns), name=_without_random_words(run_name))
        for run_name, columns in columns_by_run.items()
    ]


def _x_axis(table: LogTable) -> str:
    """Return the column that a W&B chart was plotted against, which belongs to no run."""
    candidates = [column for column in table.columns if " - " not in column] or table.columns
    return (matching_columns(candidates, AXIS_KEYS) or candidates)[0]


def _read_chart_run(table: LogTable, columns: dict[str, str], options: ReadOptions) -> ParsedLog:
    """Read one run of a W&B chart. `columns` maps each of its keys to a column of the table."""
    log, x_axis = ParsedLog(Path(table.origin)), _x_axis(table)
    is_time_axis = "time" in x_axis.lower().split()
    is_elapsed_time = is_time_axis and x_axis.lower().startswith("relative")
    step_key = options.step_key if options.step_key in columns else None
    step_column = columns[step_key] if step_key else x_axis
    steps, has_step = table.numbers(step_column, integers=not is_time_axis)
    for key, column in columns.items():
        try:
            if is_time_axis and not (options.wall_time or step_key):
                raise AmbiguityError(
                    f"{table.origin} is plotted against {x_axis}. Export it against steps."
                )
            values, has_value = table.numbers(column)
        except UserError as error:
            log.problems[key] = error
            continue
        is_kept = has_value & has_step
        if key not in ("_step", step_key) and is_kept.any():
            times = steps[is_kept] if is_elapsed_time else None
            log.series[key] = Points(steps[is_kept], values[is_kept], times, step_key or x_axis)
    return log


def _without_random_words(name: str) -> str:
    """Return `run3` for W&B's generated name `brave-sun-3`, and any other name unchanged."""
    is_meaningful = experiment_markers(name) or "-seed-" in name
    return name if is_meaningful else WANDB_RANDOM_NAME.sub(r"run\1", name)

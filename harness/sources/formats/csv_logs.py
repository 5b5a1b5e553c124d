"""Logs in CSV: a column for each metric, a file for each metric, or a column for each run."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from harness.base.errors import UserError
from harness.base.text import listing
from harness.sources.formats.columns import as_log, split_runs
from harness.sources.formats.known import Log, Part, Points, Question
from harness.sources.formats.table import Table, read_table
from harness.sources.options import ReadOptions
from harness.sources.paths import marks

RANDOM_NAME = re.compile(r"^[a-z]{3,}-[a-z]{3,}-(\d+)$")  # W&B's own, such as brave-sun-3


def read_csv(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [as_log(read_table(path), options) for path in paths]


def split_csv(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part] | None:
    return split_runs(read_table(path), options, is_whole_side)


def read_scalars(paths: list[Path], options: ReadOptions) -> Iterator[Log]:
    """KEY.csv, with no header: step and value in TorchRL's scalars/, and in d3rlpy epoch first."""
    for path in paths:
        folder, is_torchrl, key = f"/{path.with_suffix('')}".rpartition("/scalars/")
        log = Log(Path(folder[1:], "scalars") if is_torchrl else path)
        key, first = (key, 0) if is_torchrl else (path.stem, 1)
        try:
            table = read_table(path, ("epoch", "step", "value")[1 - first :])
            if len(table.frame) and len(table.columns) > 1:
                steps, has_step = table.numbers(table.columns[first], whole=True)
                values, has_value = table.numbers(table.columns[first + 1])
                log.series[key] = Points(steps[has_step & has_value], values[has_step & has_value])
        except UserError as error:
            log.problems[key] = error
        yield log


def read_download(paths: list[Path], options: ReadOptions) -> Iterator[Log]:
    """TensorBoard's run-RUN-tag-TAG.csv. The values are under `Value`, and under their tag too."""
    for path in paths:
        table = read_table(path)
        log, column = as_log(table, options), str(table.find("Value"))
        keys = [*re.findall(r"-tag-(.+?)(?: ?\(\d+\))?$", path.stem), column]
        log.series = {key: log.series[column] for key in keys if column in log.series}
        log.problems = {key: log.problems[column] for key in keys if column in log.problems}
        yield log


def read_chart(paths: list[Path], options: ReadOptions) -> list[Log]:
    """W&B's export: the x axis, then the columns `RUN - KEY`, with __MIN and __MAX."""
    return [part.read(options) for path in paths for part in split_chart(path, options, False)]


def split_chart(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part]:
    table = read_table(path)
    runs: dict[str, dict[str, str]] = defaultdict(dict)
    for column in table.columns[1:]:
        name, _, key = column.rpartition(" - ")
        is_chosen = all(fnmatchcase(name, wanted) for by, wanted in options.where if by == "name")
        if is_chosen and not key.endswith(("__MIN", "__MAX")):
            runs[name][key] = column
    if groups := [name for name in runs if re.match(r"[\w./]+: ", name)]:
        raise Question(
            f"{path} holds the means of groups ({listing(groups, 3)}), which hide the seeds. "
            "Turn grouping off in W&B, and export the chart again."
        )
    if table.frame.columns.has_duplicates:
        raise Question(f"{path} has several runs of one name. Rename them, and export it again.")
    return [
        Part(partial(_chart_log, table, columns), name=_telling(name))
        for name, columns in runs.items()
    ]


def _chart_log(table: Table, columns: dict[str, str], options: ReadOptions) -> Log:
    log, axis = Log(Path(table.origin)), table.columns[0]
    is_time = "time" in axis.lower().split()
    step_key = options.step_key if options.step_key in columns else None
    steps, has_step = table.numbers(columns[step_key] if step_key else axis, whole=not is_time)
    for key, column in columns.items():
        try:
            if is_time and not (options.wall_time or step_key):
                raise Question(
                    f"{table.origin} is plotted against {axis}. Export it against steps."
                )
            values, kept = table.numbers(column)
        except UserError as error:
            log.problems[key] = error
            continue
        kept = kept & has_step
        if key not in ("_step", step_key) and kept.any():
            times = steps[kept] if is_time and axis.lower().startswith("relative") else None
            log.series[key] = Points(steps[kept], values[kept], times, step_key or axis)
    return log


def _telling(name: str) -> str:
    is_random = RANDOM_NAME.match(name) and not marks(name) and "-seed-" not in name
    return RANDOM_NAME.sub(r"run\1", name) if is_random else name

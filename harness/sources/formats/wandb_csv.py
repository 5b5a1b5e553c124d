"""A chart exported from W&B: its x axis, then the columns `RUN - KEY`, with __MIN and __MAX."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from harness.base.errors import UserError
from harness.base.text import listing
from harness.sources.formats.log import Log, Part, Points, Question
from harness.sources.formats.table import Table, read_table
from harness.sources.options import ReadOptions
from harness.sources.vocabulary import marks

RANDOM_NAME = re.compile(r"^[a-z]{3,}-[a-z]{3,}-(\d+)$")  # W&B's own, such as brave-sun-3


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [part.read() for path in paths for part in split(path, options, is_whole_side=False)]


def split(path: Path, options: ReadOptions, is_whole_side: bool) -> list[Part]:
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
        Part(partial(_log, table, columns, options), name=_telling(name))
        for name, columns in runs.items()
    ]


def _log(table: Table, columns: dict[str, str], options: ReadOptions) -> Log:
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

"""TorchRL's CSVLogger: scalars/KEY.csv, with a step and a value on each line and no header."""

from pathlib import Path

from harness.base.errors import UserError
from harness.sources.formats.log import Log, Points
from harness.sources.formats.table import read_table
from harness.sources.options import ReadOptions


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [_read_file(path) for path in paths]


def _read_file(path: Path) -> Log:
    folder, _, key = f"/{path.with_suffix('')}".rpartition("/scalars/")
    log = Log(Path(folder[1:], "scalars"))
    try:
        table = read_table(path, ("step", "value"))
        if len(table.frame) and len(table.columns) > 1:
            steps, has_step = table.numbers(table.columns[0], whole=True)
            values, has_value = table.numbers(table.columns[1])
            log.series[key] = Points(steps[has_step & has_value], values[has_step & has_value])
    except UserError as error:
        log.problems[key] = error
    return log

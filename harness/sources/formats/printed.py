"""What a script printed, through a regular expression with the groups `step` and `value`."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import DEFAULT_METRIC
from harness.base.suite import LOST_MIDDLE
from harness.sources.formats.log import Log, Points, read_text
from harness.sources.options import ReadOptions

COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
    logs = [_read_file(path, options) for path in paths]
    if not any(log.series or log.problems for log in logs):
        last = read_text(paths[0], errors="replace").strip().rpartition("\n")[2][-200:]
        raise UserError(f"log_pattern matches nothing in {paths[0]}, which ends with {last!r}.")
    return logs


def _read_file(path: Path, options: ReadOptions) -> Log:
    """Any other named group is a series of its own."""
    text = COLOURS.sub("", read_text(path, errors="replace"))
    if LOST_MIDDLE in text:
        raise UserError(
            f"{path} grew past 16 MiB and lost its middle. Print less, or log to a file."
        )
    log, found, pattern = Log(path), defaultdict(list), re.compile(str(options.log_pattern), re.M)
    is_a_group = options.printed_as in pattern.groupindex.keys() - {"value"}
    value_key = "value" if is_a_group else options.printed_as or DEFAULT_METRIC
    # A kill can cut the last line short, and its last number with it.
    for match in pattern.finditer(text[: text.rfind("\n") + 1]):
        for group, cell in match.groupdict().items():
            key = value_key if group == "value" else group
            try:
                if group != "step" and cell is not None and key not in log.problems:
                    found[key].append((_number(match["step"] or ""), _number(cell)))
            except ValueError:
                line = text.count("\n", 0, match.start()) + 1
                log.problems[key] = UserError(
                    f"{path}, line {line}: log_pattern finds the step {match['step']!r} and the "
                    f"{group} {cell!r}, and both must be numbers. Narrow its groups."
                )
    for key in found.keys() - log.problems.keys():
        log.series[key] = Points(*np.array(found[key]).T)
    return log


def _number(text: str) -> float:
    text = text.strip().rstrip(",;")
    return float(text.replace(",", "") if THOUSANDS.fullmatch(text) else text)

"""What a script printed: verl's lines, or any through a pattern with a `step` and a `value`."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import DEFAULT_METRIC, fold, goal_by_name, usual_return
from harness.base.suite import LOST_MIDDLE
from harness.sources.formats.columns import as_log
from harness.sources.formats.known import (
    AXIS_KEYS,
    CONSOLE_LINE,
    LIKE_A_RETURN,
    Log,
    Points,
    among,
    read_text,
)
from harness.sources.formats.table import table_of
from harness.sources.options import ReadOptions

COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
VALUE = r"-?(?:\d[\d.,]*(?:e[-+]?\d+)?|nan|NaN|inf\b)"
CONSOLE_CELL = re.compile(rf" - ([^\s:][^:]*):(?:np\.\w+\()?({VALUE})")
NAMED_NUMBER = re.compile(rf"(?<![\w/])([A-Za-z][\w/@]{{0,80}})[^\w\n]{{1,40}}?{VALUE}")
SAMPLE_CHARACTERS = 2**20


def _whole_lines(path: Path) -> str:
    """A kill can cut the last line short, and its last number with it."""
    text = COLOURS.sub("", read_text(path, errors="replace"))
    if LOST_MIDDLE in text:
        raise UserError(
            f"{path} grew past 16 MiB and lost its middle. Print less, or log to a file."
        )
    return text[: text.rfind("\n") + 1]


def read_console(paths: list[Path], options: ReadOptions) -> Iterator[Log]:
    for path in paths:
        lines = re.findall(CONSOLE_LINE, _whole_lines(path))
        rows = ({"step": step} | dict(CONSOLE_CELL.findall(rest)) for step, rest in lines)
        yield as_log(table_of(path, dict(enumerate(rows, 1)), options.step_key), options)


def read_printed(paths: list[Path], options: ReadOptions) -> list[Log]:
    logs = [_read_file(path, options) for path in paths]
    if not any(log.series or log.problems for log in logs):
        last = read_text(paths[0], errors="replace").strip().rpartition("\n")[2][-200:]
        raise UserError(
            f"log_pattern matches nothing in {paths[0]}, which ends with {last!r}. "
            + advise_on_printed(paths[0], options.printed_as)
        )
    return logs


def _read_file(path: Path, options: ReadOptions) -> Log:
    """Any other named group is a series of its own."""
    text = _whole_lines(path)
    log, found, pattern = Log(path), defaultdict(list), re.compile(str(options.log_pattern), re.M)
    is_a_group = options.printed_as in pattern.groupindex.keys() - {"value"}
    value_key = "value" if is_a_group else options.printed_as or DEFAULT_METRIC
    for match in pattern.finditer(text):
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
    text = text.strip().rstrip(",;.")
    return float(text.replace(",", "") if THOUSANDS.fullmatch(text) else text)


def advise_on_printed(path: Path, metric: str | None) -> str:
    """With a pattern that is made from the file's own lines, if they name a step and a value."""
    text = COLOURS.sub("", read_text(path, errors="replace")[-SAMPLE_CHARACTERS:])
    names = [name for name, count in Counter(NAMED_NUMBER.findall(text)).most_common() if count > 1]
    steps = among(names, AXIS_KEYS)

    def promise(name: str) -> tuple[object, ...]:
        is_score = bool(usual_return([name])), bool(LIKE_A_RETURN.search(name))
        is_loss = goal_by_name(name) == "min"
        return fold(name) == fold(metric), *is_score, is_loss, bool(re.match("e?val|test", name))

    flags = r"'step (?P<step>\d+): return (?P<value>\S+)'"
    if steps and (name := max((n for n in names if n not in steps), key=promise, default=None)):
        step = rf"(?<![\w/]){steps[0]}\W+?(?P<step>\d[\d.,]*)"
        value = rf"(?<![\w/]){name}\W+?(?P<value>{VALUE})"
        pair = sorted((step, value), key=lambda part: [m.start() for m in re.finditer(part, text)])
        patterns = f"{step}.*?{value}", f"{value}.*?{step}", r"[\s\S]*?".join(pair)
        if pattern := next((found for found in patterns if re.search(found, text)), None):
            flags = shlex.join([pattern, *([] if metric else ["--metric", name])])
    return f"If its scores are printed, describe those lines. Start from: --log-pattern {flags}"

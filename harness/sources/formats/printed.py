"""Readers for a script's printed output: verl's console lines, or any lines via a log pattern."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import DEFAULT_METRIC, fold, goal_by_name, usual_return
from harness.base.suite import LOG_CUT_MARKER
from harness.sources.formats.columns import table_to_log
from harness.sources.formats.common import (
    AXIS_KEYS,
    LIKE_A_RETURN,
    VERL_LINE,
    ParsedLog,
    Points,
    matching_columns,
    read_text,
)
from harness.sources.formats.table import table_from_records
from harness.sources.options import ReadOptions

ANSI_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
NUMBER_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
PRINTED_NUMBER = r"-?(?:\d[\d.,]*(?:e[-+]?\d+)?|nan|NaN|inf\b)"
VERL_METRIC = re.compile(rf" - ([^\s:][^:]*):(?:np\.\w+\()?({PRINTED_NUMBER})")
NAMED_NUMBER = re.compile(rf"(?<![\w/])([A-Za-z][\w/@]{{0,80}})[^\w\n]{{1,40}}?{PRINTED_NUMBER}")
SAMPLE_CHARACTERS = 2**20  # How much of the end of a file is used to suggest a pattern.


def read_console(paths: list[Path], options: ReadOptions) -> Iterator[ParsedLog]:
    """Read verl's console lines, which look like `step:10 - key:value - key:value`."""
    for path in paths:
        lines = re.findall(VERL_LINE, _read_complete_lines(path))
        rows = ({"step": step} | dict(VERL_METRIC.findall(metrics)) for step, metrics in lines)
        table = table_from_records(path, dict(enumerate(rows, 1)), options.step_key)
        yield table_to_log(table, options)


def read_printed(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read one run's text files with the user's log pattern, and raise if it matches nothing."""
    logs = [_read_with_pattern(path, options) for path in paths]
    if not any(log.series or log.problems for log in logs):
        last_line = read_text(paths[0], errors="replace").strip().rpartition("\n")[2][-200:]
        raise UserError(
            f"log_pattern matches nothing in {paths[0]}, which ends with {last_line!r}. "
            + advise_on_printed(paths[0], options.printed_as)
        )
    return logs


def _read_complete_lines(path: Path) -> str:
    """Return a file's text without colour codes, or an unfinished line that may cut a number."""
    text = ANSI_ESCAPE.sub("", read_text(path, errors="replace"))
    if LOG_CUT_MARKER in text:
        raise UserError(
            f"{path} grew past 16 MiB and lost its middle, so its scores are incomplete. Print "
            "less, or log to a file."
        )
    return text[: text.rfind("\n") + 1]


def _read_with_pattern(path: Path, options: ReadOptions) -> ParsedLog:
    """Return a series for each named group of the log pattern, against its `step` group.

    The `value` group is stored under the scored metric's key, unless another group has that name.
    """
    text = _read_complete_lines(path)
    pattern = re.compile(str(options.log_pattern), re.M)
    metric_has_own_group = options.printed_as in pattern.groupindex.keys() - {"value"}
    value_key = "value" if metric_has_own_group else options.printed_as or DEFAULT_METRIC
    log, points_by_key = ParsedLog(path), defaultdict(list)
    for match in pattern.finditer(text):
        for group, cell in match.groupdict().items():
            key = value_key if group == "value" else group
            if group == "step" or cell is None or key in log.problems:
                continue
            try:
                points_by_key[key].append((_parse_number(match["step"] or ""), _parse_number(cell)))
            except ValueError:
                line = text.count("\n", 0, match.start()) + 1
                log.problems[key] = UserError(
                    f"{path}, line {line}: log_pattern finds the step {match['step']!r} and the "
                    f"{group} {cell!r}, but both must be numbers. Make its groups match only "
                    "numbers."
                )
    for key in points_by_key.keys() - log.problems.keys():
        log.series[key] = Points(*np.array(points_by_key[key]).T)
    return log


def _parse_number(text: str) -> float:
    """Parse a printed number, which may have thousands separators or punctuation after it."""
    text = text.strip().rstrip(",;.")
    return float(text.replace(",", "") if NUMBER_WITH_THOUSANDS.fullmatch(text) else text)


def advise_on_printed(path: Path, metric: str | None) -> str:
    """Return advice with a --log-pattern built from the file's own lines, or else an example."""
    text = ANSI_ESCAPE.sub("", read_text(path, errors="replace")[-SAMPLE_CHARACTERS:])
    name_counts = Counter(NAMED_NUMBER.findall(text))
    names = [name for name, count in name_counts.most_common() if count > 1]
    step_names = matching_columns(names, AXIS_KEYS)

    def score_likelihood(name: str) -> tuple[bool, ...]:
        return (
            fold(name) == fold(metric),
            bool(usual_return([name])),
            bool(LIKE_A_RETURN.search(name)),
            goal_by_name(name) == "min",
            bool(re.match("e?val|test", name)),
        )

    value_names = [name for name in names if name not in step_names]
    arguments = r"'step (?P<step>\d+): return (?P<value>\S+)'"
    if step_names and value_names:
        value_name = max(value_names, key=score_likelihood)
        if pattern := _suggest_pattern(text, step_names[0], value_name):
            arguments = shlex.join([pattern, *([] if metric else ["--metric", value_name])])
    return (
        "If the scores are printed in it, give a regular expression for those lines. "
        f"Start from: --log-pattern {arguments}"
    )


def _suggest_pattern(text: str, step_name: str, value_name: str) -> str | None:
    """Return a pattern that finds the named step and value in the text, on one line if possible."""
    step = rf"(?<![\w/]){step_name}\W+?(?P<step>\d[\d.,]*)"
    value = rf"(?<![\w/]){value_name}\W+?(?P<value>{PRINTED_NUMBER})"

    def positions(regex: str) -> list[int]:
        return [match.start() for match in re.finditer(regex, text)]

    across_lines = r"[\s\S]*?".join(sorted((step, value), key=positions))
    patterns = f"{step}.*?{value}", f"{value}.*?{step}", across_lines
    return next((pattern for pattern in patterns if re.search(pattern, text)), None)

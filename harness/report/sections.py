"""The details of a report, as blocks that the terminal, Markdown and HTML each draw their way."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.base.text import counted, listing, number, shorten, shorten_apart
from harness.diagnosis.moved import FALSE_DISCOVERY_RATE
from harness.report import tables
from harness.report.comparison import Comparison
from harness.report.reasons import MAX_FILES, change_text, run_name, telling_first
from harness.report.suspects import RunDetails

MAX_ROWS, MAX_LOGS = 25, 3
LONGEST_CELL = 80


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Items(NamedTuple):
    lines: Sequence[str]


class Code(NamedTuple):
    lines: Sequence[str]


Block = Table | Items | Code | str


class Section(NamedTuple):
    title: str
    blocks: list[Block]  # none if there is nothing to show


def scores(comparison: Comparison) -> Section:
    envs = comparison.envs
    rows = [*tables.mean_rows(comparison), *map(tables.env_row, envs)]
    blocks: list[Block] = [Table(tables.columns(comparison), rows)]
    if len(envs) > 1:
        blocks.append(Items([f"{env.name}: {env.sentence}" for env in envs]))
    return Section("Scores", blocks)


def what_changed(comparison: Comparison) -> Section:
    rows = []
    for difference in telling_first(comparison.differences):
        where = f" ({listing(difference.cases, 2)})" if difference.cases else ""
        name = shorten(f"{difference.kind} {difference.name}{where}", LONGEST_CELL)
        rows.append([name, *shorten_apart([difference.before, difference.after], LONGEST_CELL)])
    blocks = _capped_table(("What differs", "Before", "After"), rows)
    if len(files := comparison.changed_files) > MAX_FILES:  # else a line above has them all
        blocks.append(f"Files: {listing((shorten(f, LONGEST_CELL) for f in files), MAX_ROWS)}")
    return Section("What changed", blocks)


def what_moved(comparison: Comparison) -> Section:
    if not comparison.moved:
        return Section("What moved", [])
    case, steps = tables.columns(comparison)[0], f"{tables.step_noun(comparison.findings)}s".title()
    columns = ("Metric", case, "Before", "After", "Change", steps, "p")
    rows = [
        [
            *(shorten(name, LONGEST_CELL) for name in (move.metric, move.case)),
            *map(number, (move.before, move.after)),
            change_text(move),
            f"{number(move.from_step)} to {number(move.to_step)}",
            f"{move.p_value:.1g}" if move.p_value >= 1e-9 else "<1e-09",
        ]
        for move in comparison.moved
    ]
    method = (
        f"Of {counted(comparison.metrics_tested, 'other metric')}, at a {FALSE_DISCOVERY_RATE:.0%} "
        "false discovery rate. Means are over the steps where the sides are apart. This is "
        "advice, and no part of the verdict."
    )
    return Section("What moved", [*_capped_table(columns, rows), method])


def failed_runs(comparison: Comparison) -> Section:
    """One log for each way of failing."""
    by_ending: dict[str, RunDetails] = {}
    for run in comparison.failures:
        if run.log_tail:
            by_ending.setdefault(f"{run.side} {run.failure}", run)
    blocks: list[Block] = []
    for run in list(by_ending.values())[:MAX_LOGS]:
        failure = shorten(str(run.failure).rstrip("."), 200)
        blocks += [f"The log of {run_name(run)}, which {failure}, ends:", Code(run.log_tail)]
    return Section("Failed runs", blocks)


def reproduce(comparison: Comparison) -> Section:
    title, run = "Reproduce the worst run", comparison.worst_run
    if not run or not run.command:
        return Section(title, [])
    label = shorten(getattr(comparison, run.side), 120)
    lead = f"To repeat the worst run, {run_name(run)}, with the code of {label}:"
    return Section(title, [lead, Code([run.command])])


def method(comparison: Comparison) -> Section:
    commands = list(dict.fromkeys([*comparison.commands["before"], *comparison.commands["after"]]))
    blocks: list[Block] = [*tables.routine_remarks(comparison), tables.method_line(comparison)]
    if commands:
        blocks.append(Code(shorten_apart(commands[:MAX_ROWS], 400)))
    return Section("How it was judged", blocks)


def all_sections(comparison: Comparison) -> list[Section]:
    makers = (scores, what_changed, what_moved, failed_runs, reproduce, method)
    return [section for make in makers if (section := make(comparison)).blocks]


def _capped_table(columns: Sequence[str], rows: list[list[str]]) -> list[Block]:
    blocks: list[Block] = [Table(columns, rows[:MAX_ROWS])] if rows else []
    if len(rows) > MAX_ROWS:
        blocks.append(left_out(len(rows) - MAX_ROWS))
    return blocks


def left_out(count: int) -> str:
    return f"And {count:,} more, in report.json."

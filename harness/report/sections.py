"""The content under a report's verdict: a few reasons, and sections of details for renderers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from harness.base.text import counted, listing, number, numbers_apart, shorten, shorten_apart
from harness.diagnosis.clues import RunDetails
from harness.diagnosis.differences import NOT_SET, Discrepancy
from harness.diagnosis.first_difference import FirstDifference
from harness.diagnosis.moved import FALSE_DISCOVERY_RATE, Move
from harness.report import computation, tables
from harness.report.computation import Reason
from harness.report.content import Report
from harness.report.tables import step_noun

MAX_REASONS, MAX_MOVES, MAX_FILES = 5, 3, 3
LONGEST_NAME, LONGEST_VALUE = 60, 30
KINDS_BY_RELEVANCE = ("setting", "command", "variable", "input", "package", "hardware")
NOT_TRAINING = re.compile(r"^\.|(^|/)(docs?/|tests?[/_])|\.(md|rst|png|ipynb)$")
MAX_ROWS, MAX_LOGS = 25, 3
LONGEST_CELL = 80
SAME_CURVES = "The same seeds gave exactly the same curves."


def summary_description(report: Report) -> str:
    """Return the alternative text of summary.png."""
    if report.computation and not report.result.has_statistics:
        return computation.figure_description(report.computation)
    return "Learning curves before and after"


def reasons(report: Report) -> list[Reason]:
    """Return the few labelled lines that best explain the verdict, such as what changed."""
    located = computation.reasons(report.computation)
    first = [*_failed(report), *_changed(report)]
    last = []
    if (difference := report.clues.first_difference) and not located:
        last = [Reason("First difference", _first_difference(difference, report))]
    room = min(MAX_MOVES, MAX_REASONS - len(first) - len(last))
    return [*located, *first, *_moved(report, room), *last]


def moves_by_metric(report: Report) -> list[list[Move]]:
    """Group the shifts in other metrics by metric, with the most significant first."""
    groups = defaultdict(list)
    for move in report.clues.moved:
        groups[move.metric].append(move)
    return list(groups.values())


def change_text(move: Move) -> str:
    """Return the size of a shift as a percentage or, from tenfold up, as a factor."""
    if move.change.scale and move.after / move.before >= 10:
        return f"{number(move.after / move.before)}-fold"
    return move.change.show(move.change.estimate)


def steps_text(move: Move, report: Report) -> str:
    start = f"from {step_noun(report.result.findings)} {number(move.from_step)}"
    lasts_to_the_end = move.to_step >= move.steps[-len(move.steps) // 10]
    return start if lasts_to_the_end else f"{start} to {number(move.to_step)}"


def run_name(run: RunDetails) -> str:
    return f"seed {run.seed} of {shorten(run.case, LONGEST_NAME)} ({run.side})"


def most_relevant_first(differences: list[Discrepancy]) -> list[Discrepancy]:
    """Sort differences so that those most likely to affect training come first."""

    def rank(difference: Discrepancy) -> tuple[bool, bool, int]:
        is_label = difference.name.endswith(("name", "dir", "path", "tags"))
        # Between two libraries, most settings exist on one side only.
        is_one_sided = difference.kind == "setting" and NOT_SET in vars(difference).values()
        return is_label, is_one_sided, KINDS_BY_RELEVANCE.index(difference.kind)

    return sorted(differences, key=rank)


def _failed(report: Report) -> list[Reason]:
    run = next((run for run in report.clues.failures if run.log_tail), None)
    if not run:
        return []
    last_line = shorten(run.log_tail[-1], 160)
    return [Reason("Failed", f"the log of {run_name(run)} ends with: {last_line}")]


def _changed(report: Report) -> list[Reason]:
    def setting(difference: Discrepancy) -> str:
        before, after = shorten_apart([difference.before, difference.after], LONGEST_VALUE)
        return f"{shorten(difference.name, LONGEST_VALUE)} {before} → {after}"

    code_first = sorted(report.changed_files, key=lambda name: bool(NOT_TRAINING.search(name)))
    files = listing(shorten_apart(code_first[:MAX_FILES], LONGEST_NAME))
    if (more := len(report.changed_files) - MAX_FILES) > 0:
        files += f" and {counted(more, 'more file')}"
    settings = listing(map(setting, most_relevant_first(report.clues.differences)), 3)
    text = "; ".join(filter(None, [settings, files]))
    return [Reason("Changed", f"{text}.")] if text else []


def _moved(report: Report, room: int) -> list[Reason]:
    groups = moves_by_metric(report)
    lines = [_move(moves, report) for moves in groups[:room]]
    if (more := len(groups) - room) > 0:
        lines[-1] += f" {counted(more, 'other metric')} moved too."
    if not groups and report.clues.metrics_tested and report.verdict != "identical":
        others = counted(report.clues.metrics_tested, "other metric")
        lines = [f"nothing beyond seed noise, in {others}."]
    return [Reason("Moved", line) for line in lines]


def _move(moves: list[Move], report: Report) -> str:
    move = moves[0]
    where = _where(move.case, report)
    others = f"; it moved on {counted(len(moves) - 1, 'other case')} too" if len(moves) > 1 else ""
    return (
        f"{shorten(move.metric, LONGEST_NAME)} {'rose' if move.after > move.before else 'fell'} "
        f"from {' to '.join(numbers_apart(move.before, move.after))} ({change_text(move)}){where}, "
        f"{steps_text(move, report)}{others}."
    )


def _first_difference(first: FirstDifference, report: Report) -> str:
    size = (
        f"by {first.size:.0e} of its size, which may be rounding or the first sign of a bug"
        if first.is_rounding
        else "{} against {}, which is more than rounding".format(
            *numbers_apart(first.before, first.after)
        )
    )
    return (
        f"seed {first.seed}{_where(first.case, report)}, at {step_noun(report.result.findings)} "
        f"{number(first.step)}, in {shorten(first.metric, LONGEST_NAME)}: {size}."
    )


def _where(case: str, report: Report) -> str:
    is_only_case = all(env.case == case for env in report.envs)
    return "" if is_only_case else f" on {shorten(case, LONGEST_NAME)}"


class TableBlock(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Items(NamedTuple):
    lines: Sequence[str]


class Code(NamedTuple):
    lines: Sequence[str]


Block = TableBlock | Items | Code | str


class Section(NamedTuple):
    title: str
    blocks: list[Block]  # empty if there is nothing to show


def untested_line(report: Report) -> str:
    if len(report.untested) > 1:
        return f"{len(report.untested):,} parts of the change. The report's details list them."
    return "".join(report.untested)


def untested(report: Report) -> Section:
    return Section("What was not tested", [Items(report.untested)] if report.untested[1:] else [])


def scores(report: Report) -> Section:
    if not report.result.has_statistics:
        return Section("Scores", [])
    envs, same = tables.apart_from_identical(report)
    rows = [*tables.mean_rows(report), *map(tables.env_row, envs)]
    lines = [f"{env.name}: {env.sentence}" for env in envs]
    if same:
        rows.append([f"{len(same)} others", tables.verdict_text(same[0]), *[""] * 5])
        lines.append(f"{listing((env.name for env in same), MAX_ROWS)}: {SAME_CURVES}")
    blocks: list[Block] = [TableBlock(tables.columns(report), rows)]
    blocks += [Items(lines)] if len(lines) > 1 else []
    return Section("Scores", blocks)


def what_changed(report: Report) -> Section:
    rows = []
    for difference in most_relevant_first(report.clues.differences):
        where = f" ({listing(difference.cases, 2)})" if difference.cases else ""
        name = shorten(f"{difference.kind} {difference.name}{where}", LONGEST_CELL)
        rows.append([name, *shorten_apart([difference.before, difference.after], LONGEST_CELL)])
    blocks = _capped_table(("What differs", "Before", "After"), rows)
    if len(files := report.changed_files) > MAX_FILES:  # fewer are all named under the verdict
        blocks.append(f"Files: {listing((shorten(f, LONGEST_CELL) for f in files), MAX_ROWS)}")
    return Section("What changed", blocks)


def what_moved(report: Report) -> Section:
    if not report.clues.moved:
        return Section("What moved", [])
    case, steps = tables.columns(report)[0], f"{tables.step_noun(report.result.findings)}s".title()
    columns = ("Metric", case, "Before", "After", "Change", steps, "p")
    rows = [
        [
            *(shorten(name, LONGEST_CELL) for name in (move.metric, move.case)),
            *numbers_apart(move.before, move.after),
            change_text(move),
            f"{number(move.from_step)} to {number(move.to_step)}",
            f"{move.p_value:.1g}" if move.p_value >= 1e-9 else "<1e-09",
        ]
        for move in report.clues.moved
    ]
    method = (
        f"Tested {counted(report.clues.metrics_tested, 'other metric')}, at a "
        f"{FALSE_DISCOVERY_RATE:.0%} false discovery rate. Means are taken over the steps where "
        "the sides differ. This does not affect the verdict."
    )
    return Section("What moved", [*_capped_table(columns, rows), method])


def failed_runs(report: Report) -> Section:
    """Return the section that quotes the end of one log for each kind of failure."""
    by_ending: dict[str, RunDetails] = {}
    for run in report.clues.failures:
        if run.log_tail:
            by_ending.setdefault(f"{run.side} {run.failure}", run)
    blocks: list[Block] = []
    for run in list(by_ending.values())[:MAX_LOGS]:
        failure = shorten(str(run.failure).rstrip("."), 200)
        blocks += [f"The log of {run_name(run)}, which {failure}, ends:", Code(run.log_tail)]
    return Section("Failed runs", blocks)


def reproduce(report: Report) -> Section:
    title, run = "Reproduce the worst run", report.clues.worst_run
    if not run or not run.command:
        return Section(title, [])
    label = shorten(getattr(report, run.side), 120)
    lead = f"To repeat the worst run, {run_name(run)}, with the code of {label}:"
    return Section(title, [lead, Code([run.command])])


def method(report: Report) -> Section:
    commands = list(
        dict.fromkeys([*report.clues.commands["before"], *report.clues.commands["after"]])
    )
    blocks: list[Block] = [*tables.routine_remarks(report), *computation.method(report.computation)]
    blocks += [tables.method_line(report)] if report.result.has_statistics else []
    if commands:
        blocks.append(Code(shorten_apart(commands[:MAX_ROWS], 400)))
    return Section("How it was judged", blocks)


def all_sections(report: Report) -> list[Section]:
    makers = (scores, untested, what_changed, what_moved, failed_runs, reproduce, method)
    return [section for make in makers if (section := make(report)).blocks]


def _capped_table(columns: Sequence[str], rows: list[list[str]]) -> list[Block]:
    blocks: list[Block] = [TableBlock(columns, rows[:MAX_ROWS])] if rows else []
    if len(rows) > MAX_ROWS:
        blocks.append(left_out(len(rows) - MAX_ROWS))
    return blocks


def left_out(count: int) -> str:
    return f"And {count:,} more, in report.json."

"""The few lines under the verdict that say where to look."""

import re
from collections import defaultdict
from typing import NamedTuple

from harness.base.text import counted, listing, number, shorten, shorten_apart
from harness.diagnosis.differences import NOT_SET, Discrepancy
from harness.diagnosis.first_difference import FirstDifference
from harness.diagnosis.moved import Move
from harness.report.comparison import Comparison
from harness.report.numbers import Change
from harness.report.suspects import RunDetails
from harness.report.tables import step_noun

MAX_REASONS, MAX_MOVES, MAX_FILES = 5, 3, 3
LONGEST_NAME, LONGEST_VALUE = 60, 30
LEAST_TELLING_LAST = ("setting", "command", "variable", "package", "hardware")
NOT_TRAINING = re.compile(r"^\.|(^|/)(docs?/|tests?[/_])|\.(md|rst|png|ipynb)$")


class Reason(NamedTuple):
    label: str
    text: str


def reasons(comparison: Comparison) -> list[Reason]:
    first = [*_failed(comparison), *_changed(comparison)]
    last = []
    if difference := comparison.first_difference:
        last = [Reason("First difference", _first_difference(difference, comparison))]
    room = min(MAX_MOVES, MAX_REASONS - len(first) - len(last))
    return [*first, *_moved(comparison, room), *last]


def moves_by_metric(comparison: Comparison) -> list[list[Move]]:
    """Clearest first, both the metrics and each metric's cases."""
    groups = defaultdict(list)
    for move in comparison.moved:
        groups[move.metric].append(move)
    return list(groups.values())


def change_text(move: Move) -> str:
    """Past tenfold, a factor reads better than a percentage."""
    if move.change.scale and move.after / move.before >= 10:
        return f"{number(move.after / move.before)}-fold"
    return Change(**vars(move.change)).show(move.change.estimate)


def steps_text(move: Move, comparison: Comparison) -> str:
    start = f"from {step_noun(comparison.findings)} {number(move.from_step)}"
    lasts_to_the_end = move.to_step >= move.steps[-len(move.steps) // 10]
    return start if lasts_to_the_end else f"{start} to {number(move.to_step)}"


def run_name(run: RunDetails) -> str:
    return f"seed {run.seed} of {shorten(run.case, LONGEST_NAME)} ({run.side})"


def telling_first(differences: list[Discrepancy]) -> list[Discrepancy]:
    def rank(difference: Discrepancy) -> tuple[bool, bool, int]:
        is_label = difference.name.endswith(("name", "dir", "path", "tags"))
        # Between two libraries, most settings exist on one side only.
        is_one_sided = difference.kind == "setting" and NOT_SET in vars(difference).values()
        return is_label, is_one_sided, LEAST_TELLING_LAST.index(difference.kind)

    return sorted(differences, key=rank)


def _failed(comparison: Comparison) -> list[Reason]:
    run = next((run for run in comparison.failures if run.log_tail), None)
    if not run:
        return []
    last_line = shorten(run.log_tail[-1], 160)
    return [Reason("Failed", f"the log of {run_name(run)} ends with: {last_line}")]


def _changed(comparison: Comparison) -> list[Reason]:
    def setting(difference: Discrepancy) -> str:
        before, after = shorten_apart([difference.before, difference.after], LONGEST_VALUE)
        return f"{shorten(difference.name, LONGEST_VALUE)} {before} → {after}"

    code_first = sorted(comparison.changed_files, key=lambda name: bool(NOT_TRAINING.search(name)))
    files = listing(shorten_apart(code_first[:MAX_FILES], LONGEST_NAME))
    if (more := len(comparison.changed_files) - MAX_FILES) > 0:
        files += f" and {counted(more, 'more file')}"
    settings = listing(map(setting, telling_first(comparison.differences)), 3)
    text = "; ".join(filter(None, [settings, files]))
    return [Reason("Changed", f"{text}.")] if text else []


def _moved(comparison: Comparison, room: int) -> list[Reason]:
    groups = moves_by_metric(comparison)
    lines = [_move(moves, comparison) for moves in groups[:room]]
    if (more := len(groups) - room) > 0:
        lines[-1] += f" {counted(more, 'other metric')} moved too."
    if not groups and comparison.metrics_tested and comparison.verdict != "identical":
        others = counted(comparison.metrics_tested, "other metric")
        lines = [f"nothing beyond seed noise, in {others}."]
    return [Reason("Moved", line) for line in lines]


def _move(moves: list[Move], comparison: Comparison) -> str:
    move = moves[0]
    where = _where(move.case, comparison)
    others = f"; it moved on {counted(len(moves) - 1, 'other case')} too" if len(moves) > 1 else ""
    return (
        f"{shorten(move.metric, LONGEST_NAME)} {'rose' if move.after > move.before else 'fell'} "
        f"from {number(move.before)} to {number(move.after)} ({change_text(move)}){where}, "
        f"{steps_text(move, comparison)}{others}."
    )


def _first_difference(first: FirstDifference, comparison: Comparison) -> str:
    size = (
        f"by {first.size:.0e} of its size, as rounding would (but so can a bug at first)"
        if first.is_rounding
        else "{} against {}, which is more than rounding".format(*_apart(first.before, first.after))
    )
    return (
        f"seed {first.seed}{_where(first.case, comparison)}, at {step_noun(comparison.findings)} "
        f"{number(first.step)}, in {shorten(first.metric, LONGEST_NAME)}: {size}."
    )


def _apart(first: float, second: float) -> tuple[str, str]:
    """With enough digits to differ."""
    if number(first) != number(second):
        return number(first), number(second)
    return f"{first:.6g}", f"{second:.6g}"


def _where(case: str, comparison: Comparison) -> str:
    is_only_case = all(env.case == case for env in comparison.envs)
    return "" if is_only_case else f" on {shorten(case, LONGEST_NAME)}"

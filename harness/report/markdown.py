"""Render report.md, which is ready to paste into a pull request."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from harness.base.text import shorten, shorten_apart
from harness.report import tables
from harness.report.computation import Reason
from harness.report.content import Report
from harness.report.sections import (
    Block,
    Code,
    Items,
    Section,
    TableBlock,
    all_sections,
    left_out,
    reasons,
    summary_description,
    untested_line,
)

LONGEST_REPORT = 50_000  # characters; a GitHub comment takes 65,536
LONGEST_BLOCK, LONGEST_LINE = 8_000, 900


def escape(text: str) -> str:
    """Escape text so that GitHub shows it literally. Underscores inside words are left alone."""
    return re.sub(
        r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines())
    )


def code(text: str) -> str:
    """Return text as inline code, whatever backticks it contains."""
    fence = "`" * (1 + _longest_backticks(text))
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{' '.join(text.splitlines())}{pad}{fence}"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(_table_lines(columns, rows))


def render_markdown(report: Report) -> str:
    """Return report.md: the verdict, the figure and the main reasons, then collapsed details."""
    verdict = report.verdict
    before, after = shorten_apart([report.before, report.after], 200)
    untested = untested_line(report)
    parts = [
        f"## {tables.SYMBOLS[verdict]} curvediff: {verdict}",
        f"**{_line(report.sentence)}** {_line(tables.overall_line(report))}",
        f"> [!WARNING]\n> **Not tested:** {_line(untested)}" if untested else "",
        f"Before: {code(before)}. After: {code(after)}.",
        f"![{summary_description(report)}](summary.png)",
        "\n".join(map(_reason, reasons(report))),
        _within([f"> {_line(text)}\n" for text in tables.warnings(report)], LONGEST_BLOCK),
    ]
    sections = all_sections(report)
    room = LONGEST_REPORT - sum(map(len, parts))
    # The scores come first and can be the longest, so they get the remaining space.
    others = [folded_section(section, room // (len(sections) + 1)) for section in sections[1:]]
    parts += [folded_section(sections[0], room - sum(map(len, others))), *others]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _reason(reason: Reason) -> str:
    source = f": {code(reason.code)}" if reason.code else ""
    return f"- **{reason.label}:** {_line(reason.text)}{source}"


def _line(text: str) -> str:
    return escape(shorten(text, LONGEST_LINE))


def _table_lines(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    header, *lines = (f"| {' | '.join(map(_line, row))} |" for row in (columns, *rows))
    return [f"{header}\n{'|---' * len(columns)}|", *lines]


def folded_section(section: Section, room: int) -> str:
    blocks = []
    for remaining, block in zip(range(len(section.blocks), 0, -1), section.blocks, strict=True):
        blocks.append(_block(block, room // remaining))
        room -= len(blocks[-1])
    return "\n\n".join([f"<details><summary>{section.title}</summary>", *blocks, "</details>"])


def _block(block: Block, room: int) -> str:
    match block:
        case TableBlock(columns, rows):
            return _within(_table_lines(columns, rows), room)
        case Items(lines):
            return _within([f"- {_line(line)}" for line in lines], room)
        case Code(lines):
            text = shorten("\n".join(lines), min(room, LONGEST_BLOCK) // 2)
            fence = "`" * max(3, 1 + _longest_backticks(text))
            return f"{fence}text\n{text}\n{fence}"
    return _within([_line(block)], room)


def _within(lines: list[str], room: int) -> str:
    """Join as many lines as fit into `room` characters, and say how many were left out."""
    kept = sum(end <= room for end in accumulate(len(line) + 1 for line in lines))
    more = ["", left_out(len(lines) - kept)] if kept < len(lines) else []
    return "\n".join([*lines[:kept], *more])


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)

"""Renders an audit for a terminal, and as report.md, report.html and report.json."""

import html
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from harness.base.files import write_atomically
from harness.base.text import listing, shorten
from harness.base.verdicts import SYMBOLS
from harness.judging.audit.results import CheckStatus
from harness.report import markdown, page
from harness.report.audit import AuditReport, CheckResult
from harness.report.audit_figure import DESCRIPTION, audit_figure
from harness.report.data import FORMAT_VERSION, to_json
from harness.report.sections import Block, Code, Section, TableBlock
from harness.report.tables import COLOURS
from harness.report.terminal import STYLES

STATUS_SYMBOLS = {
    "failed": "✘",
    "unknown": "?",
    "allowed": "!",
    "passed": "✔",
    "not-applicable": "-",
}
STATUS_STYLES = {"failed": "bold red", "unknown": "yellow", "allowed": "yellow", "passed": "green"}
MOST_EXPLAINED = 20


def _grouped(report: AuditReport, *statuses: CheckStatus) -> list[tuple[str, CheckResult]]:
    """Return a title and a check for each different sentence. One cause can cover many checks."""
    groups = defaultdict(list)
    for status in statuses:
        for check in (check for check in report.checks if check.status == status):
            groups[check.sentence, check.where].append(check)
    titled = []
    for checks in groups.values():
        title = listing(dict.fromkeys(check.name for check in checks), 12)
        if len(report.cases) > 1:
            title += f" on {listing(dict.fromkeys(check.case for check in checks), 3)}"
        titled.append((title, checks[0]))
    return titled


def _sections(report: AuditReport) -> list[Section]:
    columns = ["Check", "Status", "What was found"]
    tables: list[Block] = []
    for case in report.cases:
        checks = (check for check in report.checks if check.case == case)
        rows = [[c.name, f"{STATUS_SYMBOLS[c.status]} {c.status}", c.sentence] for c in checks]
        tables += [f"{case}:"] * (len(report.cases) > 1) + [TableBlock(columns, rows)]
    crashes: list[Block] = []
    for crash in report.failures:
        crashes += [f"{crash.case} {crash.reason}:", Code([f"$ {crash.command}", *crash.output])]
    return [Section("All checks", tables), *([Section("Failed runs", crashes)] if crashes else [])]


def print_audit(report: AuditReport, console: Console) -> None:
    """A terminal shows what came last, so the failures and the verdict follow the rest."""
    console.print()
    statuses: tuple[CheckStatus, ...] = ("passed", "not-applicable", "allowed", "unknown", "failed")
    for title, check in (
        () if report.verdict == "broken" and len(report.cases) == 1 else _grouped(report, *statuses)
    ):
        heading = Text(
            f"{STATUS_SYMBOLS[check.status]} {title}", STATUS_STYLES.get(check.status, "dim")
        )
        if check.status in ("passed", "not-applicable"):
            console.print(Text.assemble(heading, ": ", check.sentence), soft_wrap=True)
        else:
            place = f" at {check.where}" if check.where else ""
            console.print(Text.assemble("\n", heading, f" ({check.status}){place}"))
            console.print(Padding(Text(check.sentence), (0, 0, 0, 2), expand=False))
    for crash in report.failures:
        console.print("\n".join([f"$ {crash.command}", *crash.output]), soft_wrap=True)
    verdict = Text(f"\nVerdict: {report.verdict}.", STYLES[report.verdict])
    console.print(Text.assemble(verdict, " ", report.sentence))


def render_audit_markdown(report: AuditReport) -> str:
    explained = _grouped(report, "failed", "unknown", "allowed")[:MOST_EXPLAINED]
    lines = [
        f"- {STATUS_SYMBOLS[check.status]} **{markdown.escape(shorten(title, 300))}** "
        f"({check.status}{f', at {markdown.code(check.where)}' if check.where else ''}): "
        f"{markdown.escape(shorten(check.sentence, markdown.LONGEST_LINE))}"
        for title, check in explained
    ]
    version = f" Version: {markdown.code(report.version)}." if report.version else ""
    parts = [
        f"## {SYMBOLS[report.verdict]} curvediff audit: {report.verdict}",
        f"**{markdown.escape(shorten(report.sentence, markdown.LONGEST_LINE))}**{version}",
        "\n".join(lines),
        f"![{DESCRIPTION}](summary.png)" if report.examples else "",
    ]
    sections = _sections(report)
    room = (markdown.LONGEST_REPORT - sum(map(len, parts))) // len(sections)
    parts += [markdown.folded_section(section, room) for section in sections]
    return "\n\n".join(filter(None, parts)) + "\n"


def render_audit_fragment(report: AuditReport, figure: bytes) -> str:
    """Return the body of the page, with no style that could leak into a notebook."""
    items = [
        f"<li>{STATUS_SYMBOLS[check.status]} <strong>{html.escape(title)}</strong> ({check.status}"
        f"{f', at <code>{html.escape(check.where)}</code>' if check.where else ''}): "
        f"{html.escape(check.sentence)}</li>"
        for title, check in _grouped(report, "failed", "unknown", "allowed")
    ]
    parts = [
        f"<ul>{''.join(items)}</ul>",
        page.embedded_image(figure, f"{DESCRIPTION}. {report.sentence}"),
        *map(page.folded_section, _sections(report)),
    ]
    return "\n".join(parts)


def render_audit_json(report: AuditReport) -> str:
    return to_json(
        {
            "format_version": FORMAT_VERSION,
            "verdict": report.verdict,
            "sentence": report.sentence,
            "version": report.version,
            "checks": list(map(asdict, report.checks)),
            "failures": list(map(asdict, report.failures)),
        }
    )


def write_audit(report: AuditReport, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figure, verdict = audit_figure(report), report.verdict
    start = page.page_start(
        f"curvediff audit: {verdict}", SYMBOLS[verdict], COLOURS[verdict], report.sentence
    )
    texts = {
        "report.md": render_audit_markdown(report),
        "report.html": f"{start}\n{render_audit_fragment(report, figure)}\n</html>\n",
        "report.json": render_audit_json(report),
    }
    write_atomically(folder / "summary.png", figure)
    for name, text in texts.items():
        write_atomically(folder / name, text.encode(errors="replace"))

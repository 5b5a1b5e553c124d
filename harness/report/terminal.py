"""Print a report in a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.report import sections, tables
from harness.report.content import Report
from harness.report.sections import reasons

STYLES = {
    "broken": "bold magenta", "regression": "bold red", "inconclusive": "bold yellow",
    "changed": "bold red", "improvement": "bold green", "pass": "green", "identical": "green",
    "failed": "bold red",
}  # fmt: skip


def make_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # do not wrap lines in a log file
    return console


def print_report(report: Report, console: Console) -> None:
    """Print the details first and the verdict last, so that the verdict stays on the screen."""
    console.print(f"\nBefore: {report.before}\nAfter:  {report.after}\n", soft_wrap=True)
    details = [sections.scores, sections.what_changed, sections.failed_runs]
    details += [] if report.passed else [sections.reproduce]
    for section in details:
        for block in section(report).blocks:
            print_block(block, console)
    for remark in (*tables.routine_remarks(report), *tables.warnings(report)):
        console.print(remark)
    console.print(tables.overall_line(report))
    if text := sections.untested_line(report):
        console.print(Text.assemble(("Not tested:", "bold yellow"), " ", text))
    verdict = Text(f"Verdict: {report.verdict}.", STYLES[report.verdict])
    console.print(Text.assemble(verdict, " ", report.sentence))
    for reason in reasons(report):
        console.print(Text.assemble("  ", (f"{reason.label}:", "bold"), " ", reason.plain_text))


def print_block(block: sections.Block, console: Console) -> None:
    match block:
        case sections.TableBlock(columns, rows):
            console.print(_table(columns, rows, is_narrow=console.width < 120), "")
        case sections.Items(lines):
            console.print("\n".join(lines) + "\n")
        case sections.Code(lines):  # not wrapped, so that it can be copied
            console.print("".join(f"    {line}\n" for line in lines), soft_wrap=True)
        case _:
            console.print(block if block.endswith(":") else f"{block}\n")


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]], is_narrow: bool) -> Table:
    def cell(column: str, text: str) -> Text:
        style = STYLES[text.split()[1]] if text and column == "Verdict" else ""
        return Text(text.replace(" (", "\n(") if is_narrow else text, style)

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name, overflow="fold", no_wrap=name == "Verdict")
    for row in rows:
        table.add_row(*map(cell, columns, row))
    return table

"""Render report.html as a single file, with embedded figures and no scripts."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from harness.report import tables
from harness.report.computation import Reason, figure_description
from harness.report.content import Report
from harness.report.sections import (
    Block,
    Code,
    Items,
    Section,
    TableBlock,
    all_sections,
    reasons,
    summary_description,
    untested_line,
)

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
       max-width: 1000px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } img { max-width: 100% } .lead { font-size: 1.15em; margin-top: .3rem }
.scroll { overflow-x: auto; margin: 1.5rem 0 }
table { border-collapse: collapse; overflow-wrap: normal; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .35rem .7rem; border-bottom: 1px solid #d8dee4 }
td:nth-child(2) { white-space: nowrap }
.envs { display: grid; gap: 1rem;
        grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
figure { margin: 0 } figcaption { color: #57606a; font-size: .9em }
summary { cursor: pointer; font-weight: 600; padding: .3rem 0 }
pre { background: #f6f8fa; padding: .8rem; white-space: pre-wrap }
.untested { border-left: 4px solid #8a6a00; background: #fff8c5; padding: .5rem .8rem }
.note { border-left: 3px solid #d8dee4; padding-left: .8rem }
"""


def embedded_image(png: bytes, description: str) -> str:
    data = base64.b64encode(png).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in columns)
    body = "".join(f"<tr>{''.join(f'<td>{escape(c)}</td>' for c in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _block(block: Block) -> str:
    match block:
        case TableBlock(columns, rows):
            return _table(columns, rows)
        case Items(lines):
            return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"
        case Code(lines):
            text = "\n".join(lines)
            return f"<pre>{escape(text)}</pre>"
    return f"<p>{escape(block)}</p>"


def _reason(reason: Reason) -> str:
    source = f": <code>{escape(reason.code)}</code>" if reason.code else ""
    return f"<strong>{reason.label}:</strong> {escape(reason.text)}{source}"


def _folded(title: str, parts: Iterable[str]) -> str:
    return "\n".join([f"<details><summary>{escape(title)}</summary>", *parts, "</details>"])


def folded_section(section: Section) -> str:
    return _folded(section.title, map(_block, section.blocks))


def page_start(title: str, symbol: str, colour: str, sentence: str) -> str:
    """Return a page up to the end of its headline and its first sentence."""
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<h1 style="color: {colour}">',
        f"{symbol} {title}</h1>",
        f'<p class="lead">{escape(sentence)}</p>',
    ]
    return "\n".join(lines)


def render_fragment(report: Report, summary: bytes) -> str:
    """Return the report's body as HTML with no style sheet, so that a notebook can embed it."""
    why = map(_reason, reasons(report))
    untested = escape(untested_line(report))
    parts = [
        f'<p class="untested"><strong>Not tested:</strong> {untested}</p>' if untested else "",
        f"<p>Before: <code>{escape(report.before)}</code>. After: "
        f"<code>{escape(report.after)}</code>.<br>{escape(tables.overall_line(report))}</p>",
        embedded_image(
            summary, f"{summary_description(report)}. {report.verdict}: {report.sentence}"
        ),
        f"<ul>{''.join(f'<li>{line}</li>' for line in why)}</ul>",
        *(f'<p class="note">{escape(text)}</p>' for text in tables.warnings(report)),
        *map(folded_section, all_sections(report)),
    ]
    return "\n".join(parts)


def render_page(
    report: Report, summary: bytes, pictures: Mapping[str, bytes], trail: bytes | None = None
) -> str:
    verdict = report.verdict
    figures = "".join(
        f"<figure>{embedded_image(pictures[env.name], env.name)}"
        f"<figcaption>{escape(env.sentence)}</figcaption></figure>"
        for env in report.envs
    )
    parts = [
        page_start(
            f"curvediff: {verdict}",
            tables.SYMBOLS[verdict],
            tables.COLOURS[verdict],
            report.sentence,
        ),
        render_fragment(report, summary),
        _folded(f"Each {tables.case_noun(report)}", [f'<div class="envs">{figures}</div>'])
        * bool(figures),
        _folded("Lockstep", [embedded_image(trail, figure_description(report.computation))])
        if trail and trail != summary and report.computation
        else "",
        "</html>",
    ]
    return "\n".join(parts) + "\n"

"""Write the files of a report into one folder."""

import contextlib
import json
from pathlib import Path

from harness.base.files import digest, safe_name, write_atomically
from harness.report.content import Report
from harness.report.data import render_json
from harness.report.drawing import env_figure
from harness.report.markdown import render_markdown
from harness.report.page import render_fragment, render_page
from harness.report.summary import summary_figure
from harness.report.trail import lockstep_figure

TRAIL = "lockstep.png"


def write_report(report: Report, folder: Path) -> None:
    """Write report.md, report.html, report.json and the figures, replacing any earlier report."""
    folder.mkdir(parents=True, exist_ok=True)
    names = _figure_names([env.name for env in report.envs])
    summary = _summary(report)
    pictures = {env.name: env_figure(report, env) for env in report.envs}
    trail = None
    if report.computation and report.computation.trail:
        trail = lockstep_figure(report) if report.result.has_statistics else summary
    files = {
        "summary.png": summary,
        **({TRAIL: trail} if trail is not None else {}),
        **{names[row]: png for row, png in pictures.items()},
        "report.md": render_markdown(report).encode(errors="replace"),
        "report.html": render_page(report, summary, pictures, trail).encode(errors="replace"),
        "report.json": render_json(report, names).encode(errors="replace"),
    }
    # Delete an earlier report's figures, which could be mistaken for part of this report.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        for env in json.loads((folder / "report.json").read_bytes())["envs"]:
            (folder / f"{Path(env['figure']).stem}.png").unlink(missing_ok=True)
    (folder / TRAIL).unlink(missing_ok=True)
    for name, data in files.items():
        write_atomically(folder / name, data)


def _summary(report: Report) -> bytes:
    return (summary_figure if report.result.has_statistics else lockstep_figure)(report)


def _figure_names(rows: list[str]) -> dict[str, str]:
    """Return a file name for each row, unique even on a case-insensitive file system."""
    taken, names = {"summary", "history", Path(TRAIL).stem}, {}
    for row in sorted(rows):
        name = safe_name(row)
        if name.casefold() in taken:
            name += f"-{digest(row, length=6)}"
        taken.add(name.casefold())
        names[row] = f"{name}.png"
    return names


def render_for_notebook(report: Report) -> str:
    return render_fragment(report, _summary(report))

"""Keeps one pull request comment up to date, with the reports of all of a workflow's jobs.

A report may come from a fork's code, so it is only ever read as text and as a picture. Which
pull request gets it follows from the commit, which GitHub vouches for.
"""

import contextlib
import html
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from harness.base.errors import UserError
from harness.base.verdicts import PASSES, PICTURE, SYMBOLS, WORST_FIRST
from harness.services.github import GitHub

MAX_COMMENT_BYTES = 65_000  # GitHub takes 65,536 characters
MAX_FILE_BYTES = 10 * 2**20
MAX_REPORTS = 256  # the jobs of one matrix
MAX_PICTURES = 10
MAX_HEADING_BYTES = 150
TITLE_FILE = "title.txt"  # the check action writes it first, so even a job that fails leaves one
NO_REPORT = "no report; see the job's log"
CUT_SHORT = "*Cut short to fit a comment.*"


@dataclass(frozen=True)
class JobReport:
    folder: Path
    title: str
    text: str
    verdict: str | None

    @property
    def headline(self) -> str:
        return f"{SYMBOLS[self.verdict]} {self.verdict}" if self.verdict else NO_REPORT

    @property
    def rank(self) -> int:
        """Without a verdict, it comes first."""
        return WORST_FIRST.index(self.verdict) if self.verdict else -1

    @property
    def passed(self) -> bool:
        return self.verdict in PASSES


def post_comment(
    folder: Path, repo: str, sha: str, run_url: str, image_branch: str | None
) -> list[str]:
    """Returns what was done, as lines for the log."""
    reports = sorted(_reports_in(folder.resolve()), key=lambda report: (report.rank, report.title))
    github, lines = GitHub(repo), []
    pulls = github.pull_requests_at(sha)
    if not pulls:
        return [
            f"No open pull request is at {sha[:7]} any more, so there is nothing to comment on."
        ]

    addresses = {}
    if image_branch:
        try:
            addresses = _host_pictures(github, reports, image_branch)
        except UserError as error:
            lines.append(
                f"The picture is linked, not shown (hosting needs `contents: write`). {error}"
            )
    reports = [_with_picture(r, addresses.get(r.folder), run_url) for r in reports]
    footer = f"\n\n<sub>Checked at {sha[:7]}. [All reports and logs]({run_url})</sub>\n"
    body = _combined(reports, MAX_COMMENT_BYTES - _size(footer)) + footer
    for number in pulls:
        done = "Updated" if github.keep_comment(number, body) else "Posted"
        lines.append(f"{done} the comment on pull request {number}.")
    return lines


def _reports_in(folder: Path) -> list[JobReport]:
    """The folder's own report, or one for each of its subfolders."""

    def has_report(place: Path) -> bool:
        return (place / "report.md").exists() or (place / TITLE_FILE).exists()

    places = [folder] if has_report(folder) else list(filter(has_report, folder.glob("*")))
    if not places:
        raise UserError(f"{folder} holds no report.md. Name the folder that --out wrote.")
    if len(places) > MAX_REPORTS:
        raise UserError(f"{folder} holds {len(places):,} reports. A comment takes {MAX_REPORTS}.")
    return [
        JobReport(
            place,
            _text(place / TITLE_FILE) or place.name,
            _text(place / "report.md") or NO_REPORT,
            _verdict(place),
        )
        for place in places
    ]


def _verdict(folder: Path) -> str | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        verdict = json.loads(_text(folder / "report.json"))["verdict"]
        return verdict if verdict in WORST_FIRST else None
    return None


def _text(path: Path) -> str:
    return _read(path).decode(errors="replace").strip() if path.exists() else ""


def _read(path: Path) -> bytes:
    is_link = path.is_symlink() or path.parent.is_symlink()
    if is_link or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"{path} is not a plain file of up to 10 MiB. Name the folder that --out wrote."
        )
    return path.read_bytes()


def _host_pictures(github: GitHub, reports: list[JobReport], branch: str) -> dict[Path, str]:
    folders = [report.folder for report in reports if PICTURE.search(report.text)][:MAX_PICTURES]
    pngs = {folder: _read(folder / "summary.png") for folder in folders}
    if not all(png.startswith(b"\x89PNG\r\n\x1a\n") for png in pngs.values()):
        raise UserError("summary.png is not a PNG.")
    addresses = github.host_pictures(pngs.values(), branch) if pngs else {}
    return {folder: addresses[png] for folder, png in pngs.items()}


def _with_picture(report: JobReport, address: str | None, run_url: str) -> JobReport:
    def hosted(picture: re.Match[str]) -> str:
        link = f"[The pictures and the whole report]({run_url})"
        image = picture[0].removesuffix("(summary.png)")
        return f"{image}({address})\n\n{link}" if address else link

    return replace(report, text=PICTURE.sub(hosted, report.text, count=1))


def _combined(reports: list[JobReport], room: int) -> str:
    """Every job's verdict always shows. The texts share what room is left."""
    if len(reports) == 1 and reports[0].text != NO_REPORT:
        return _shortened(reports[0].text, room)
    passed = sum(report.passed for report in reports)
    top = f"## curvediff: {passed} of {len(reports)} checks passed\n\n"
    room -= _size(top) + sum(_size(_section(report, "")) for report in reports)
    texts = {}
    shortest_first = sorted(reports, key=lambda report: _size(report.text))
    for done, report in enumerate(shortest_first):
        below_headline = report.text.partition("\n")[2].strip()
        texts[report] = _shortened(below_headline, room // (len(reports) - done))
        room -= _size(texts[report])
    return top + "".join(_section(report, texts[report]) for report in reports)


def _section(report: JobReport, text: str) -> str:
    heading = html.escape(" ".join(f"{report.headline}: {report.title}".split()), quote=False)
    state = "" if report.passed else " open"
    summary = f"<summary><b>{_first_bytes(heading, MAX_HEADING_BYTES)}</b></summary>"
    return f"<details{state}>{summary}\n\n{text}\n\n</details>\n\n"


def _shortened(text: str, room: int) -> str:
    """Whole lines, with what they open closed again, lest it swallow the next report."""
    if _size(text) <= room:
        return text
    kept = text
    while kept:
        is_in_code = sum(line.startswith("```") for line in kept.split("\n")) % 2
        ending = "\n```" * is_in_code
        ending += "\n\n</details>" * (kept.count("<details") - kept.count("</details>"))
        ending += f"\n\n{CUT_SHORT}"
        if _size(kept + ending) <= room:
            return kept + ending
        kept = _first_bytes(kept, room - _size(ending)).rpartition("\n")[0]
    return CUT_SHORT if _size(CUT_SHORT) <= room else ""


def _first_bytes(text: str, size: int) -> str:
    return text.encode()[: max(0, size)].decode(errors="ignore")


def _size(text: str) -> int:
    return len(text.encode())

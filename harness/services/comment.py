"""Post or update one pull request comment that holds the reports of all of a workflow's jobs.

A report may have been written by a fork's code, so it is only read as text and as a picture. The
pull request is found from the commit hash that GitHub supplies, never from the report.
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

MAX_COMMENT_BYTES = 65_000  # GitHub's limit is 65,536 characters.
MAX_FILE_BYTES = 10 * 2**20
MAX_REPORTS = 256  # GitHub's limit on the jobs of one matrix.
MAX_PICTURES = 10
MAX_HEADING_BYTES = 150
# The check action writes this file first, so that even a failed job leaves one.
TITLE_FILE = "title.txt"
VERDICTS = (WORST_FIRST[0], "failed", *WORST_FIRST[1:])  # with that of an audit
NO_REPORT = "no report; see the job's log"
CUT_SHORT = "*Cut short to fit a comment.*"


@dataclass(frozen=True)
class JobReport:
    """The report of one workflow job. `verdict` is None if the job did not get that far."""

    folder: Path
    title: str
    text: str
    verdict: str | None

    @property
    def headline(self) -> str:
        return f"{SYMBOLS[self.verdict]} {self.verdict}" if self.verdict else NO_REPORT

    @property
    def rank(self) -> int:
        """The sort key that puts the worst verdict first, after the jobs that have no verdict."""
        return VERDICTS.index(self.verdict) if self.verdict else -1

    @property
    def passed(self) -> bool:
        return self.verdict in PASSES


def post_comment(
    folder: Path, repo: str, sha: str, run_url: str, image_branch: str | None
) -> list[str]:
    """Comment on each open pull request whose head is `sha`, and return lines for the log."""
    reports = sorted(_reports_in(folder.resolve()), key=lambda report: (report.rank, report.title))
    github, lines = GitHub(repo), []
    pulls = github.pull_requests_at(sha)
    if not pulls:
        return [
            f"No open pull request is at {sha[:7]} any more, so there is nothing to comment on."
        ]

    picture_urls = {}
    if image_branch:
        try:
            picture_urls = _host_pictures(github, reports, image_branch)
        except UserError as error:
            lines.append(
                "The picture could not be uploaded, so the comment only links to it. Uploading "
                f"needs the permission `contents: write`. {error}"
            )
    reports = [_with_picture(r, picture_urls.get(r.folder), run_url) for r in reports]
    footer = f"\n\n<sub>Checked at {sha[:7]}. [All reports and logs]({run_url})</sub>\n"
    body = _combined(reports, MAX_COMMENT_BYTES - _size(footer)) + footer
    for number in pulls:
        action = "Updated" if github.upsert_comment(number, body) else "Posted"
        lines.append(f"{action} the comment on pull request {number}.")
    return lines


def _reports_in(folder: Path) -> list[JobReport]:
    """Read the report in a folder or, if it has none, the report in each of its subfolders."""

    def has_report(candidate: Path) -> bool:
        return (candidate / "report.md").exists() or (candidate / TITLE_FILE).exists()

    report_folders = [folder] if has_report(folder) else list(filter(has_report, folder.glob("*")))
    if not report_folders:
        raise UserError(f"{folder} holds no report.md. Name the folder that --out wrote.")
    if len(report_folders) > MAX_REPORTS:
        raise UserError(
            f"{folder} holds {len(report_folders):,} reports, and one comment can show at most "
            f"{MAX_REPORTS}. Name a folder with fewer."
        )
    return [
        JobReport(
            candidate,
            _text(candidate / TITLE_FILE) or candidate.name,
            _text(candidate / "report.md") or NO_REPORT,
            _verdict(candidate),
        )
        for candidate in report_folders
    ]


def _verdict(folder: Path) -> str | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        verdict = json.loads(_text(folder / "report.json"))["verdict"]
        return verdict if verdict in VERDICTS else None
    return None


def _text(path: Path) -> str:
    return _read(path).decode(errors="replace").strip() if path.exists() else ""


def _read(path: Path) -> bytes:
    """Read an untrusted file, refusing symlinks and very large files."""
    is_link = path.is_symlink() or path.parent.is_symlink()
    if is_link or not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"{path} is not a plain file of up to 10 MiB. Name the folder that --out wrote."
        )
    return path.read_bytes()


def _host_pictures(github: GitHub, reports: list[JobReport], branch: str) -> dict[Path, str]:
    """Upload each report's summary picture to a branch, and return the URLs by report folder."""
    folders = [report.folder for report in reports if PICTURE.search(report.text)][:MAX_PICTURES]
    pngs = {folder: _read(folder / "summary.png") for folder in folders}
    if not all(png.startswith(b"\x89PNG\r\n\x1a\n") for png in pngs.values()):
        raise UserError("summary.png is not a PNG.")
    urls = github.host_pictures(pngs.values(), branch) if pngs else {}
    return {folder: urls[png] for folder, png in pngs.items()}


def _with_picture(report: JobReport, picture_url: str | None, run_url: str) -> JobReport:
    """Replace the report's local picture with the uploaded one, or with a link to the run."""

    def replacement(picture: re.Match[str]) -> str:
        link = f"[The pictures and the whole report]({run_url})"
        image = picture[0].removesuffix("(summary.png)")
        return f"{image}({picture_url})\n\n{link}" if picture_url else link

    return replace(report, text=PICTURE.sub(replacement, report.text, count=1))


def _combined(reports: list[JobReport], room: int) -> str:
    """Join the reports into one comment of at most `room` bytes.

    Every job's verdict is always shown. The remaining space is divided among the report texts.
    """
    if len(reports) == 1 and reports[0].text != NO_REPORT:
        return _shortened(reports[0].text, room)
    passed = sum(report.passed for report in reports)
    heading = f"## curvediff: {passed} of {len(reports)} checks passed\n\n"
    room -= _size(heading) + sum(_size(_section(report, "")) for report in reports)
    texts = {}
    shortest_first = sorted(reports, key=lambda report: _size(report.text))
    for position, report in enumerate(shortest_first):
        below_headline = report.text.partition("\n")[2].strip()
        texts[report] = _shortened(below_headline, room // (len(reports) - position))
        room -= _size(texts[report])
    return heading + "".join(_section(report, texts[report]) for report in reports)


def _section(report: JobReport, text: str) -> str:
    heading = html.escape(" ".join(f"{report.headline}: {report.title}".split()), quote=False)
    state = "" if report.passed else " open"
    summary = f"<summary><b>{_first_bytes(heading, MAX_HEADING_BYTES)}</b></summary>"
    return f"<details{state}>{summary}\n\n{text}\n\n</details>\n\n"


def _shortened(text: str, room: int) -> str:
    """Cut Markdown to at most `room` bytes, at the end of a line.

    Code blocks and <details> elements that the cut leaves open are closed, so that they do not
    swallow the next report.
    """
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

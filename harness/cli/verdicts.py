"""Reporting and exit statuses, for the commands that end in a verdict."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.base.errors import UserError
from harness.base.verdicts import PICTURE
from harness.report.content import Report
from harness.report.folder import write_report
from harness.report.terminal import make_console, print_report
from harness.store.store import Store

EXIT_STATUS = {"regression": 1, "failed": 1, "inconclusive": 3, "broken": 4, "changed": 5}


def add_report(parser: ArgumentParser, has_verdict: bool = True) -> None:
    """Add --out and, for a command that gives a verdict, --allow-inconclusive."""
    parser.add_argument(
        "--out", help="the report's folder (default: in the store)", type=Path, metavar="DIR"
    )
    if has_verdict:
        parser.add_argument(
            "--allow-inconclusive",
            help="exit 0 rather than 3 if the verdict is inconclusive",
            action="store_true",
        )


def add_summary(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--summary",
        help="append the report to this file, as for a CI job",
        type=Path,
        metavar="FILE",
    )


def append_summary(args: Namespace, markdown: str) -> None:
    """Append a report to the file of --summary, without the figure, which does not travel."""
    if args.summary:
        with args.summary.open("a", encoding="utf-8") as file:
            file.write(PICTURE.sub("", markdown, count=1))


def exit_status(verdict: str, args: Namespace) -> int:
    return (
        0 if verdict == "inconclusive" and args.allow_inconclusive else EXIT_STATUS.get(verdict, 0)
    )


def out_folder(args: Namespace, store: Store, default: str = "report") -> Path:
    """Return the report's folder. It is created now, so that a bad --out fails before training."""
    if args.out and args.out.exists() and not args.out.is_dir():
        raise UserError(f"--out {args.out} is a file. Name a folder.")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    return args.out or store.root / default


def show(report: Report, out: Path, store: Store) -> None:
    """Print a report and write its files. A read-only store only causes a warning."""
    print_report(report, make_console())
    in_store = out.is_relative_to(store.root)
    try:
        if in_store:
            store.create()
        write_report(report, out)
    except OSError as error:
        if not in_store:
            raise
        print(
            f"warning: no report was written to {out} ({error.strerror}). Use --out DIR.",
            file=sys.stderr,
        )
        return
    print(f"Report: {out / 'report.md'}, with summary.png, report.html and report.json beside it")

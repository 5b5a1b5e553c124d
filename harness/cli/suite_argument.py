"""The suite that a command finds by itself."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.base import SUITE_NAME, find_suite


def add_suite(parser: ArgumentParser) -> None:
    parser.add_argument(
        "suite", help=f"default: {SUITE_NAME}", type=Path, nargs="?", metavar="SUITE"
    )


def enter_suite(args: Namespace) -> None:
    """A suite that is found in a folder above runs from there."""
    if args.suite or (args.command and args.env_ids and not Path(SUITE_NAME).exists()):
        return
    found = find_suite()
    if found.parent != Path.cwd():
        for name, value in vars(args).items():
            setattr(args, name, value.absolute() if isinstance(value, Path) else value)
        os.chdir(found.parent)
    args.suite = Path(found.name)

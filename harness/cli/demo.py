"""The `demo` command, which runs curvediff's other commands as a user would type them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.cli import parse
from harness.cli.verdicts import EXIT_STATUS
from harness.commands.demo import STEPS, applied, demo_repository


def add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        help="the reports' folder (default: %(default)s)",
        type=Path,
        default=Path("curvediff-demo"),
        metavar="DIR",
    )


def run_demo(args: Namespace) -> int:
    out, statuses = args.out.absolute(), []
    out.mkdir(parents=True, exist_ok=True)
    with demo_repository():
        for step in STEPS:
            print(f"\n{step.title}")
            for edit in step.edits:
                print(f"  {edit.file}:\n    - {edit.old}\n    + {edit.new}")
            print(f"$ curvediff {step.arguments}", flush=True)
            command = parse([*step.arguments.split(), "--out", str(out / step.folder)])
            with applied(step.edits):
                statuses.append(command.run(command))
    print("\nPictures to open:")
    for step in reversed(STEPS):
        print(f"  {args.out / step.folder / 'summary.png'}: {step.picture}")
    return EXIT_STATUS["broken"] if EXIT_STATUS["broken"] in statuses else 0

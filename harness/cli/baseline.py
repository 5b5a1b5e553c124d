"""`curvediff baseline`."""

from argparse import ArgumentParser, Namespace

from harness.base import counted
from harness.cli.flags import add_running, suite_from, tracking_from
from harness.cli.progress import SweepProgress, report_failures
from harness.cli.suite_argument import add_suite, enter_suite
from harness.cli.verdicts import add_report, out_folder
from harness.commands.baseline import DEFAULT_SEEDS, fill_baseline
from harness.report import make_console, print_audit, word, write_audit
from harness.store import Store


def add_arguments(parser: ArgumentParser) -> None:
    add_suite(parser)
    parser.add_argument(
        "--ref", help="the commit to run (default: the base that `check` takes)", metavar="REF"
    )
    parser.add_argument(
        "--num-seeds",
        help=f"how many seeds (default: {DEFAULT_SEEDS})",
        type=int,
        default=DEFAULT_SEEDS,
        metavar="N",
    )
    parser.add_argument("--fresh", help="reuse no stored run", action="store_true")
    add_report(parser, has_verdict=False)
    add_running(parser)


def run(args: Namespace) -> int:
    enter_suite(args)
    suite, store = suite_from(args), Store.here()
    out = out_folder(args, store, "baseline")
    with SweepProgress(store) as progress:
        found = fill_baseline(suite, store, args.ref, progress, tracking_from(args), args.fresh)
    for finding in found.findings:
        print(word(finding))
    print(f"{counted(found.new, 'new run')}, and {found.reused:,} reused.")
    status = report_failures(found.failed)
    if found.audit:
        print(f"Figure: {write_audit(found.audit, out)}")
        print("Next, make your change and run: curvediff check")
        print_audit(found.audit, make_console())
    return status

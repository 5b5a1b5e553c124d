"""The `audit` command."""

from argparse import ArgumentParser, Namespace

from harness.base.suite import Suite
from harness.cli.flags import add_keys, add_suite, enter_suite
from harness.cli.progress import SweepProgress
from harness.cli.verdicts import add_report, add_summary, append_summary, exit_status, out_folder
from harness.commands.audit import audit_suite, load_audited_suite
from harness.report.audit_formats import print_audit, render_audit_markdown, write_audit
from harness.report.terminal import make_console
from harness.store.store import Store

EXIT_STATUSES = """exit status:
  0  no check failed           3  one of the first six checks is unknown
  1  a check failed            4  the script crashed
  2  a usage or input error"""


def add_audit_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EXIT_STATUSES
    add_suite(parser)
    add_report(parser)
    add_summary(parser)
    work = parser.add_argument_group("what to run (these override the suite)")
    add_keys(work, Suite, "command", "env_ids", "start_seed", "share", "workers", "timeout")


def run_audit(args: Namespace) -> int:
    enter_suite(args)
    suite, store = load_audited_suite(args.suite, vars(args)), Store.here()
    out = out_folder(args, store, "audit")
    with SweepProgress(store) as progress:
        report = audit_suite(suite, store, progress)
    print_audit(report, make_console())
    write_audit(report, out)
    print(f"Report: {out / 'report.md'}, with summary.png, report.html and report.json beside it")
    append_summary(args, render_audit_markdown(report))
    return exit_status(report.verdict, args)

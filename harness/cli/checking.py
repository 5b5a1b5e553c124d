"""The commands that both start runs and judge them: baseline, check and bisect."""

import math
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.base import redaction
from harness.base.text import counted, duration, ranges
from harness.cli import EXIT_CODES
from harness.cli.flags import add_running, add_suite, enter_suite, suite_from, tracking_from
from harness.cli.progress import SweepProgress, print_table, report_failures
from harness.cli.verdicts import (
    add_report,
    add_summary,
    append_summary,
    exit_status,
    out_folder,
    show,
)
from harness.commands.baseline import DEFAULT_SEEDS, fill_baseline
from harness.commands.bisect import bisect
from harness.commands.check import check_versions
from harness.commands.check_plan import plan_lockstep, plan_seeds, seconds_for, with_shared_runs
from harness.commands.versions import Effort, Request, Versions, checked_out_versions
from harness.judging.cost import DEFAULT_MAX_SEEDS
from harness.planning.seeds import RoundPlan
from harness.report.markdown import render_markdown
from harness.report.messages import message
from harness.report.noise import print_noise_analysis, write_noise_figure
from harness.report.terminal import make_console
from harness.store.store import Store


def add_baseline_arguments(parser: ArgumentParser) -> None:
    add_suite(parser)
    parser.add_argument(
        "--ref", help="the commit to run (default: the base that `check` would use)", metavar="REF"
    )
    parser.add_argument(
        "--num-seeds",
        help=f"the number of seeds (default: {DEFAULT_SEEDS})",
        type=int,
        default=DEFAULT_SEEDS,
        metavar="N",
    )
    parser.add_argument("--fresh", help="reuse no stored run", action="store_true")
    add_report(parser, has_verdict=False)
    add_running(parser)


def run_baseline(args: Namespace) -> int:
    enter_suite(args)
    suite, store = suite_from(args), Store.here()
    out = out_folder(args, store, "baseline")
    with SweepProgress(store) as progress:
        baseline = fill_baseline(suite, store, args.ref, progress, tracking_from(args), args.fresh)
    for finding in baseline.findings:
        print(message(finding))
    print(f"{counted(baseline.new, 'new run')}, and {baseline.reused:,} reused.")
    status = report_failures(baseline.failed)
    if baseline.analysis:
        print(f"Figure: {write_noise_figure(baseline.analysis, out)}")
        print("Next, make your change and run: curvediff check")
        print_noise_analysis(baseline.analysis, make_console())
    return status


def add_check_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EXIT_CODES
    add_suite(parser)
    parser.add_argument(
        "--base",
        help=(
            "the version before the change; REF... means the commit where the head branched off "
            "REF (default: where it branched off the default branch)"
        ),
        metavar="REF",
    )
    parser.add_argument(
        "--head", help="the version after the change (default: the working tree)", metavar="REF"
    )
    for side in ("base", "head"):
        parser.add_argument(
            f"--{side}-args",
            help=f"arguments to append to the {side}'s commands, as in --{side}-args=--flag",
            default="",
            metavar="TEXT",
        )
        parser.add_argument(
            f"--{side}-python",
            help=f"run the {side} with this Python and its packages",
            metavar="PATH",
        )
    add_summary(parser)
    for flag, help_text in (
        ("--strict", "exit 3 rather than 0 if any part of the change was not tested"),
        ("--dry-run", "list the runs that would be started or reused, and start none"),
    ):
        parser.add_argument(flag, help=help_text, action="store_true")
    add_rounds(parser)
    add_report(parser)
    add_running(parser)


def run_check(args: Namespace) -> int:
    enter_suite(args)
    request = Request(
        suite_from(args, at=args.head),
        lambda commit: suite_from(args, at=commit),
        *(args.base, args.head, args.base_args, args.head_args, args.base_suite),
        *(args.base_python, args.head_python),
    )
    store, effort = Store.here(), _effort_from(args, args.strict)
    if args.dry_run:
        with checked_out_versions(request, store, effort) as versions:
            _print_plan(versions, effort)
        return 0
    out = out_folder(args, store)
    with SweepProgress(store) as progress:
        report = check_versions(request, store, effort, progress)
    show(report, out, store)
    append_summary(args, render_markdown(report))
    return exit_status(report.verdict, args)


def add_bisect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suite", type=Path, metavar="SUITE.toml")
    parser.add_argument("good", metavar="GOOD")
    parser.add_argument("bad", metavar="BAD")
    add_rounds(parser)
    add_report(parser)
    add_running(parser)


def run_bisect(args: Namespace) -> int:
    request = Request(
        suite_from(args), lambda commit: suite_from(args, at=commit), args.good, args.bad
    )
    request, store = request._replace(base_suite=args.base_suite), Store.here()
    out = out_folder(args, store)
    with SweepProgress(store) as progress:
        bisection = bisect(request, store, _effort_from(args), progress)
    show(bisection.report, out, store)
    print(f"\n{redaction.redact(bisection.conclusion)}")
    return exit_status(bisection.verdict, args)


def add_rounds(parser: ArgumentParser) -> None:
    """Add the flags that control how many seeds are run, and whether lockstep decides."""
    parser.add_argument(
        "--expect",
        help=(
            "use lockstep instead of statistics, and exit 5 unless both versions compute the "
            "same, up to rounding"
        ),
        choices=["same"],
        type=str.lower,
    )
    parser.add_argument(
        "--updates",
        help="with --expect same, compare only the first N optimizer steps",
        type=int,
        metavar="N",
    )
    parser.add_argument(
        "--max-seeds",
        help=f"the most seeds for each version (default: {DEFAULT_MAX_SEEDS})",
        type=int,
        metavar="N",
    )
    parser.add_argument(
        "--min-seeds",
        help="run at least N seeds, even if the first is identical",
        type=int,
        default=1,
        metavar="N",
    )
    parser.add_argument("--fresh", help="reuse no stored run", action="store_true")
    parser.add_argument(
        "--base-suite",
        help="run the base with its own suite's commands and metric names",
        action="store_true",
    )
    parser.add_argument(
        "--time-budget",
        help="start no new round of seeds that would exceed this time",
        type=float,
        metavar="MINUTES",
    )


def _effort_from(args: Namespace, strict: bool = False) -> Effort:
    """Collect the flags that limit how much work a check does."""
    max_seeds = max(DEFAULT_MAX_SEEDS, args.min_seeds) if args.max_seeds is None else args.max_seeds
    deadline = time.monotonic() + 60 * (math.inf if args.time_budget is None else args.time_budget)
    limits = args.min_seeds, max_seeds, args.fresh, strict, deadline
    return Effort(*limits, tracking_from(args), args.expect, args.updates)


def _print_plan(versions: Versions, effort: Effort) -> None:
    """Print what a check would run and reuse, for --dry-run."""
    if effort.expect:
        slots = plan_lockstep(versions, versions.cases, effort)
        rows = [[case, ranges(s for c, s in slots if c == case)] for case in versions.cases]
        print_table([["CASE", "WOULD FOLLOW SEEDS"], *rows])
        print(f"\nLockstep would start {counted(2 * len(slots), 'run')}, and store none.")
        return
    versions = with_shared_runs(versions)
    first_round, last_round = (
        plan_seeds(versions, dict.fromkeys(versions.cases, seeds), effort)
        for seeds in (effort.min_seeds, effort.max_seeds)
    )
    rows = [["SIDE", "CASE", "WOULD START SEEDS", "WOULD REUSE", "IF THOSE REPEAT"]]
    for role, sweep, plan in (
        ("base", versions.base, first_round.base),
        ("head", versions.head, first_round.head),
    ):
        selection = sweep.select()
        for case in versions.cases:
            starts = {seed for name, seed in plan.pending if name == case}
            reuses, candidate = (
                selection.of_case(case).keys() - starts,
                selection.worth_testing(case),
            )
            unverified = set(candidate.runs if candidate else ()) - starts - reuses
            seeds = (ranges(seeds) or "-" for seeds in (starts, reuses, unverified))
            rows.append([f"{role} {sweep.version.label}", case, *seeds])
    print_table(rows)

    def cost(plan: RoundPlan, noun: str) -> str:
        seconds = seconds_for(versions, plan)
        runs = counted(len(plan.base.pending + plan.head.pending), noun)
        return f"{runs}, in about {duration(seconds)}" if seconds else runs

    print(f"\nThe first round would start {cost(first_round, 'run')}.")
    print(f"Up to --max-seeds, there could be {cost(last_round, 'new run')}.")
    if seconds_for(versions, last_round) is None:
        print("The time cannot be estimated, because no run of these commands is stored.")
    for notice in dict.fromkeys(versions.base.checkout.notices + versions.head.checkout.notices):
        print(notice)

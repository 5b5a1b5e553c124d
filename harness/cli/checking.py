"""The commands that run and judge: baseline, check, bisect and demo."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.base.text import counted, duration, ranges
from harness.cli import EXIT_CODES
from harness.cli.flags import add_running, add_suite, enter_suite, suite_from, tracking_from
from harness.cli.progress import SweepProgress, print_table, report_failures
from harness.cli.verdicts import EXIT_STATUS, add_report, exit_status, out_folder, show
from harness.commands.baseline import DEFAULT_SEEDS, fill_baseline
from harness.commands.bisect import bisect
from harness.commands.check import Checker, Request, check_versions
from harness.commands.demo import demo
from harness.commands.dry_run import Plan, plan_check
from harness.judging.cost import DEFAULT_MAX_SEEDS
from harness.judging.rounds import Round
from harness.report.audit import print_audit, write_audit
from harness.report.comparison import describe
from harness.report.findings import word
from harness.report.markdown import render_markdown
from harness.report.numbers import Change
from harness.report.terminal import make_console
from harness.services.comment import PICTURE
from harness.store.store import Store


def add_baseline_arguments(parser: ArgumentParser) -> None:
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


def run_baseline(args: Namespace) -> int:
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


def add_check_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EXIT_CODES
    add_suite(parser)
    parser.add_argument(
        "--base",
        help="the version before the change; REF... is where the head left REF (default: where it "
        "left the default branch)",
        metavar="REF",
    )
    parser.add_argument(
        "--head", help="the version after it (default: the working tree)", metavar="REF"
    )
    for side in ("base", "head"):
        parser.add_argument(
            f"--{side}-args",
            help=f"add to the {side}'s commands: --{side}-args=--flag",
            default="",
            metavar="TEXT",
        )
    parser.add_argument(
        "--summary",
        help="append the report to this file, as for a CI job",
        type=Path,
        metavar="FILE",
    )
    for flag, words in (
        ("--base-suite", "run the base with its own suite's commands and metric names"),
        ("--strict", "exit 3 rather than 0 if any part of the change was not tested"),
        ("--dry-run", "list the runs that it would start and reuse"),
    ):
        parser.add_argument(flag, help=words, action="store_true")
    add_rounds(parser)
    add_report(parser)
    add_running(parser)


def run_check(args: Namespace) -> int:
    enter_suite(args)
    request = Request(
        suite_from(args, at=args.head),
        lambda commit: suite_from(args, at=commit),
        *(args.base, args.head, args.base_args, args.head_args, args.base_suite, args.strict),
    )
    store = Store.here()
    if args.dry_run:
        _print_plan(plan_check(request, store, checker_from(args, SweepProgress(store))))
        return 0
    out = out_folder(args, store)
    with SweepProgress(store) as progress:
        judgement = check_versions(request, store, checker_from(args, progress))
    comparison = describe(judgement)
    show(comparison, out, store)
    if args.summary:
        with args.summary.open("a", encoding="utf-8") as file:
            file.write(render_markdown(comparison).replace(f"{PICTURE}\n\n", ""))
    return exit_status(comparison.verdict, args)


def _print_plan(plan: Plan) -> None:
    def about(seconds: float | None) -> str:
        return f", in about {duration(seconds)}" if seconds else ""

    rows = [
        [row.side, row.case, *(ranges(seeds) or "-" for seeds in row[2:])] for row in plan.cases
    ]
    print_table([["SIDE", "CASE", "WOULD START SEEDS", "WOULD REUSE", "IF ONE REPEATS"], *rows])
    starts = sum(len(row.starts) for row in plan.cases)
    print(
        f"\nThe first round would start {counted(starts, 'run')}{about(plan.first_seconds)}; that "
        "is all if the sides are identical.\nUp to --max-seeds, there could be "
        f"{counted(plan.most_runs, 'new run')}{about(plan.most_seconds)}."
    )
    if plan.most_seconds is None:
        print("No run of these commands is stored, so there is no estimate of the time.")


def add_bisect_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suite", type=Path, metavar="SUITE.toml")
    parser.add_argument("good", metavar="GOOD")
    parser.add_argument("bad", metavar="BAD")
    add_rounds(parser)
    add_report(parser)
    add_running(parser)


def run_bisect(args: Namespace) -> int:
    suite, store = suite_from(args), Store.here()
    out = out_folder(args, store)
    with SweepProgress(store) as progress:
        found = bisect(suite, store, args.good, args.bad, checker_from(args, progress))
    show(describe(found.judgement), out, store, also_written=word(found.conclusion))
    print(f"\n{word(found.conclusion)}")
    return exit_status(found.verdict, args)


def add_demo_arguments(parser: ArgumentParser) -> None:
    add_report(parser, has_verdict=False)


def run_demo(args: Namespace) -> int:
    args.out = args.out or Path("curvediff-demo")
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(Path(scratch, ".curvediff"))
        out = out_folder(args, store)
        with SweepProgress(store) as progress:
            comparison = demo(store, progress)
        show(comparison, out, store)
    return EXIT_STATUS["broken"] if comparison.verdict == "broken" else 0


def add_rounds(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max-seeds", help=f"for each side (default: {DEFAULT_MAX_SEEDS})", type=int, metavar="N"
    )
    parser.add_argument(
        "--min-seeds", help="even if the first is identical", type=int, default=1, metavar="N"
    )
    parser.add_argument("--fresh", help="reuse no stored run", action="store_true")
    parser.add_argument(
        "--time-budget", help="start no round that would overrun it", type=float, metavar="MINUTES"
    )


def checker_from(args: Namespace, progress: SweepProgress) -> Checker:
    def on_round(round_: Round) -> None:
        states = (
            f"{env.name} {env.verdict} at {len(env.before.good)} and {len(env.after.good)} seeds"
            + (
                f", {Change(**vars(env.changes[env.measure]))}"
                if env.changes and env.verdict != "identical"
                else ""
            )
            for env in round_.judgement.envs
        )
        progress.say(f"Round {round_.number}: {round_.judgement.verdict}", "bold")
        progress.say("\n".join(f"  {state}" for state in states))

    tracking = tracking_from(args)
    return Checker(
        progress, tracking, args.min_seeds, args.max_seeds, args.fresh, args.time_budget, on_round
    )

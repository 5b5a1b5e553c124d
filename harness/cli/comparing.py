"""The commands that read existing runs: compare, plot and history."""

import contextlib
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.base.errors import UserError
from harness.base.keys import validated
from harness.base.suite import Suite
from harness.base.suite_file import find_suite, load_suite
from harness.cli import EXIT_CODES
from harness.cli.flags import add_scoring, add_suite, choice_from
from harness.cli.progress import print_table
from harness.cli.verdicts import add_report, exit_status, out_folder, show
from harness.commands.compare import Source, compare_sources, plot
from harness.commands.history import history
from harness.report.content import describe
from harness.report.messages import message
from harness.report.overview import overview_notes, overview_tables, write_overview
from harness.report.terminal import make_console
from harness.report.timeline import history_rows, write_history
from harness.sources.choice import OnProgress
from harness.sources.options import ReadOptions
from harness.store.store import Store

SIDES = """a side is one of:
  a tag, or a git ref that has runs     v1.2.0, main, HEAD~1
  a CSV of env_id,seed,step,value       before.csv
  a folder of logs                      runs/
  a path pattern, in quotes             'logs/run{seed}/progress-{env_id}.csv'
  a selection of seeds or settings      'logs/PPO_{seed:1-3}', 'runs?lr=0.01'
  runs in Weights & Biases              'wandb://ENTITY/PROJECT?tag=TAG'
  runs in MLflow                        'mlflow.db?experiment=NAME', mlruns/, 'http://HOST?lr=0.01'
"""


def add_compare_arguments(parser: ArgumentParser) -> None:
    parser.epilog = f"{SIDES}\n{EXIT_CODES}"
    parser.add_argument("before", metavar="BEFORE")
    parser.add_argument("after", metavar="AFTER")
    add_report(parser)
    scoring = add_scoring(parser, "gate", "guard", "watch")
    _add_ranges(
        scoring, "the range of scores that counts as 100%%", "the before side's score is 100%%"
    )
    add_reading(parser)
    for side in ("before", "after"):
        group = parser.add_argument_group(f"for the {side} side only")
        group.add_argument(
            f"--{side}-metric",
            help="this side's name for each --metric",
            action="append",
            default=[],
            metavar="KEY",
        )
        group.add_argument(f"--{side}-step-key", help="this side's --step-key", metavar="KEY")
        group.add_argument(f"--{side}-command", help="this side's --command", metavar="TEXT")


def run_compare(args: Namespace) -> int:
    store, flags = Store.here(), vars(args)

    def source(side: str) -> Source:
        overrides = {key: flags[f"{side}_{key}"] or flags[key] for key in ("step_key", "command")}
        return Source(
            flags[side], replace(read_options(args, store), **overrides), flags[f"{side}_metric"]
        )

    suite_keys = {key: flags[key] for key in ("gate", "guard", "watch")}
    suite_keys["score_ranges"] = {env: _score_range(*bounds) for env, *bounds in args.score_range}
    with reading(store) as on_progress:
        report = compare_sources(
            source("before"), source("after"), choice_from(args), suite_keys, on_progress
        )
    show(report, out_folder(args, store), store)
    return exit_status(report.verdict, args)


def add_plot_arguments(parser: ArgumentParser) -> None:
    parser.epilog = SIDES
    parser.add_argument("sides", nargs="+", metavar="SIDE")
    parser.add_argument(
        "--x", help="the x axis (default: steps)", choices=("steps", "time"), default="steps"
    )
    parser.add_argument("--labels", help="a name for each side", nargs="+", metavar="NAME")
    add_report(parser, has_verdict=False)
    meaning = "the scores that are 0 and 1 in the summaries"
    _add_ranges(add_scoring(parser), meaning, "the curves' extremes")
    add_reading(parser)


def _add_ranges(group: Any, meaning: str, fallback: str) -> None:
    """Add the --score-range flag, with help that explains its meaning and its default."""
    group.add_argument(
        "--score-range",
        help=f"{meaning}; may be repeated (default: the suite's, or else {fallback})",
        nargs=3,
        action="append",
        default=[],
        metavar=("ENV", "LOW", "HIGH"),
    )


def run_plot(args: Namespace) -> int:
    store = Store.here()
    out = out_folder(args, store, default="plot")
    options = replace(read_options(args, store), wall_time=args.x == "time")
    ranges = {env: _score_range(low, high) for env, low, high in args.score_range}
    with reading(store):
        overview = plot(args.sides, args.labels or args.sides, options, choice_from(args), ranges)
    for columns, rows in overview_tables(overview):
        print_table([list(row) for row in (columns, *rows)])
        print()
    for note in overview_notes(overview):
        print(note)
    print(f"Wrote to {out}: {', '.join(write_overview(overview, out))}")
    return 0


def _score_range(low: str, high: str) -> tuple[float, float]:
    with contextlib.suppress(ValueError):
        if -math.inf < float(low) < float(high) < math.inf:
            return float(low), float(high)
    raise UserError(f"--score-range needs two numbers with the lower first, not {low} {high}.")


def add_history_arguments(parser: ArgumentParser) -> None:
    add_suite(parser)
    parser.add_argument(
        "--baseline",
        help="compare the newest commit with this (default: the tag `baseline`, else the oldest)",
        metavar="NAME",
    )
    add_report(parser)
    add_scoring(parser)


def run_history(args: Namespace) -> int:
    store = Store.here()
    # Without a suite, `history` chooses the commands from the stored runs.
    with contextlib.suppress(UserError):
        args.suite = args.suite or find_suite()
    suite = load_suite(args.suite, vars(args)) if args.suite else None
    options = ReadOptions(args.step_key, cache=store.cache, restarts=args.restarts)
    with reading(store):
        timeline = history(store, suite, args.baseline, options, choice_from(args))
    print_table(history_rows(timeline))
    print(*(message(finding) for finding in timeline.findings), sep="\n")
    out = out_folder(args, store)
    report = describe(timeline.against_baseline) if timeline.against_baseline else None
    write_history(timeline, report, out)
    if report:
        show(report, out, store)
    print(f"History: {out / 'history.png'}")
    return exit_status(report.verdict, args) if report else 0


def add_reading(parser: ArgumentParser) -> None:
    """Add the flags that select runs and say how to read their logs."""
    parser.add_argument(
        "--command",
        help="use only the runs whose command or experiment has this name, or contains this text",
        metavar="TEXT",
    )
    parser.add_argument(
        "--log-pattern",
        help=(
            "read scores from printed output, with a regular expression that has groups named "
            "`step` and `value`"
        ),
        metavar="REGEX",
    )


def read_options(args: Namespace, store: Store) -> ReadOptions:
    """Validate the flags for reading logs, and collect them as `ReadOptions`."""
    checked = validated(Suite, {"log_pattern": args.log_pattern}, lambda _: "--log-pattern")
    options = ReadOptions(args.step_key, args.command, store.cache, args.restarts)
    metric = next(iter(choice_from(args).keys), None)
    return replace(options, log_pattern=checked.log_pattern, printed_as=metric)


@contextlib.contextmanager
def reading(store: Store) -> Iterator[OnProgress]:
    """Show progress while runs are read, and yield the callback that updates it."""
    console = make_console()
    last_tenth_shown: dict[str, int] = {}

    def on_progress(side: str, done: int, total: int) -> None:
        if console.is_terminal:
            status.update(f"Reading {side}: {done} of {total} runs")
        elif side.startswith("wandb://") and last_tenth_shown.get(side) != 10 * done // total:
            last_tenth_shown[side] = 10 * done // total
            print(f"Reading {side}: {done} of {total} runs", file=sys.stderr)

    with contextlib.suppress(OSError):  # A read-only store can still be read.
        store.create()
    status = console.status("Reading")
    with status if console.is_terminal else contextlib.nullcontext():
        yield on_progress

"""The commands that end in a verdict."""

import contextlib
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from harness.bisect import bisect as run_bisect
from harness.check import Checker
from harness.check import check as run_check
from harness.cli.progress import SweepProgress
from harness.cli.sweeps import suite_from, tracking_from
from harness.cli.text import print_table
from harness.comparison import compare_sources
from harness.demo import run_demo
from harness.errors import UserError
from harness.history import history as read_history
from harness.report import PICTURE
from harness.report.folder import write_report
from harness.report.markdown import render_markdown
from harness.report.terminal import make_console, print_comparison
from harness.report.timeline import history_rows, write_history
from harness.results import Comparison
from harness.rounds import Round
from harness.sources.options import ReadOptions
from harness.store import Store
from harness.suite import load_suite
from harness.verdict import Verdict

EXIT_STATUS = {"regression": 1, "inconclusive": 3, "broken": 4}


def _exit_status(verdict: Verdict, args: Namespace) -> int:
    return (
        0 if verdict == "inconclusive" and args.allow_inconclusive else EXIT_STATUS.get(verdict, 0)
    )


def _out_folder(args: Namespace, store: Store) -> Path:
    """Checked first, so that a bad --out does not come to light after hours of training."""
    if args.out and args.out.exists() and not args.out.is_dir():
        raise UserError(f"--out {args.out} is a file. Name a folder.")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    return args.out or store.root / "report"


def _show(comparison: Comparison, out: Path, store: Store, also_written: str = "") -> None:
    print_comparison(comparison, make_console())
    comparison.notes.extend(filter(None, [also_written]))
    in_store = out.is_relative_to(store.root)
    try:
        if in_store:
            store.create()
        write_report(comparison, out)
    except OSError as error:
        if not in_store:
            raise
        print(
            f"warning: no report was written to {out} ({error.strerror}). Use --out DIR.",
            file=sys.stderr,
        )
        return
    print(f"Report: {out / 'report.md'}, with summary.png, report.html and report.json beside it")


@contextlib.contextmanager
def _read_options(args: Namespace, store: Store) -> Iterator[ReadOptions]:
    console = make_console()
    tenths: dict[str, int] = {}

    def on_progress(side: str, done: int, total: int) -> None:
        if console.is_terminal:
            status.update(f"Reading {side}: {done} of {total} runs")
        elif side.startswith("wandb://") and tenths.get(side) != 10 * done // total:
            tenths[side] = 10 * done // total
            print(f"Reading {side}: {done} of {total} runs", file=sys.stderr)

    with contextlib.suppress(OSError):  # a read-only store is only read
        store.create()
    status = console.status("Reading")
    with status if console.is_terminal else contextlib.nullcontext():
        yield ReadOptions(
            args.metric, args.step_key, getattr(args, "command", None), store.cache, on_progress
        )


def compare(args: Namespace) -> int:
    store = Store.here()
    with _read_options(args, store) as options:
        comparison = compare_sources(args.before, args.after, options, args.margin)
    _show(comparison, _out_folder(args, store), store)
    return _exit_status(comparison.verdict, args)


def demo(args: Namespace) -> int:
    args.out = args.out or Path("curvediff-demo")
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(Path(scratch, ".curvediff"))
        out = _out_folder(args, store)
        with SweepProgress(store) as progress:
            comparison = run_demo(store, progress)
        _show(comparison, out, store)
    return EXIT_STATUS["broken"] if comparison.verdict == "broken" else 0


def _checker(args: Namespace, progress: SweepProgress) -> Checker:
    def on_round(round_: Round) -> None:
        states = (
            f"{env.env_id} {env.verdict} at {round_.seeds[env.env_id]} a side"
            + (f", {env.change}" if env.change and env.verdict != "identical" else "")
            for env in round_.comparison.envs
        )
        progress.say(f"Round {round_.number}: {round_.comparison.verdict}", "bold")
        progress.say("\n".join(f"  {state}" for state in states))

    if args.workers == 0:
        raise UserError("--workers 0 prints the commands of `launch` only. Give 1 or more here.")
    return Checker(progress, on_round, args.max_seeds, args.time_budget, tracking_from(args))


def check(args: Namespace) -> int:
    suite, store = suite_from(args, at=args.head), Store.here()
    out = _out_folder(args, store)
    with SweepProgress(store) as progress:
        comparison = run_check(suite, store, args.base, args.head, _checker(args, progress))
    _show(comparison, out, store)
    if args.summary:
        with args.summary.open("a", encoding="utf-8") as file:
            file.write(render_markdown(comparison).replace(f"{PICTURE}\n\n", ""))
    return _exit_status(comparison.verdict, args)


def bisect(args: Namespace) -> int:
    suite, store = suite_from(args), Store.here()
    out = _out_folder(args, store)
    with SweepProgress(store) as progress:
        found = run_bisect(suite, store, args.good, args.bad, _checker(args, progress))
    _show(found.comparison, out, store, also_written=found.conclusion)
    print(f"\n{found.conclusion}")
    return _exit_status(found.verdict, args)


def history(args: Namespace) -> int:
    store = Store.here()
    suite = load_suite(args.suite, vars(args)) if args.suite else None
    with _read_options(args, store) as options:
        found = read_history(
            store, suite, args.baseline, options, suite.margin if suite else args.margin
        )
    print_table(history_rows(found))
    print(*found.notes, sep="\n")
    out = _out_folder(args, store)
    write_history(found, out)
    if found.against_baseline:
        _show(found.against_baseline, out, store)
    print(f"History: {out / 'history.png'}")
    return _exit_status(found.against_baseline.verdict, args) if found.against_baseline else 0

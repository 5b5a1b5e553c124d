"""The commands that make and manage runs: launch, runs, tag and cancel."""

import shlex
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from harness.cli.progress import SweepProgress, time_taken
from harness.errors import counted, listing
from harness.manifest import Manifest
from harness.store import Store
from harness.suite import Suite, load_suite

if TYPE_CHECKING:
    from harness.tracking import Tracking

RUN_FAILED = 4


def suite_from(args: Namespace, at: str | None = None) -> Suite:
    suite = load_suite(args.suite, vars(args), at)
    if suite.executor == "slurm":
        args.after_interrupt = (
            "The jobs go on. Re-attach with the same command, or end them with: curvediff cancel"
        )
    return suite


def tracking_from(args: Namespace) -> "Tracking":
    from harness.tracking import Tracking, pull_request_in_ci

    number = args.pr or pull_request_in_ci()
    return Tracking(
        args.track, args.wandb_project_name, args.wandb_entity, number, not args.no_auto_tag
    )


def launch(args: Namespace) -> int:
    from harness.checkout import checked_out
    from harness.launch import launch as run_sweep
    from harness.sweep import Sweep

    suite = suite_from(args)
    if suite.workers == 0:
        for seed in suite.seeds:
            for env_id in suite.env_ids:
                print(shlex.join(suite.argv(env_id, seed, f"runs/{env_id}__{seed}")))
        return 0
    store = Store.here()
    with checked_out(suite, store) as checkout, SweepProgress(store) as progress:
        # CleanRL's launcher takes --no-auto-tag to mean that no git is needed.
        nameless = args.no_auto_tag and not args.tag and not checkout.snapshot.describe
        sweep = Sweep(checkout, ["untagged"] if nameless else args.tag, tracking_from(args))
        runs = run_sweep(sweep, progress)
    failed = sum(not run.succeeded for run in runs)
    print(
        f"{len(runs) - failed:,} of {counted(len(runs), 'run')} finished, tagged "
        f"{listing(sweep.all_tags)}."
    )
    if failed:
        print(f"{failed:,} failed or stopped. The same command runs only those again.")
    return RUN_FAILED if failed else 0


def _state(run: Manifest) -> str:
    return "failed" if run.status == "finished" and run.failure else run.status


def print_table(rows: list[list[str]]) -> None:
    """Never wrapped or cut, so that a tag can be copied and a line can be searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def runs(args: Namespace) -> int:
    store = Store.here()
    if args.tag:
        found = sorted(store.named(args.tag), key=lambda run: (run.command, run.env_id, run.seed))
        for command in dict.fromkeys(run.command for run in found):
            print(command)
            rows = [
                [run.env_id, str(run.seed), _state(run), time_taken(run), run.id, run.failure or ""]
                for run in found
                if run.command == command
            ]
            print_table([["ENVIRONMENT", "SEED", "STATUS", "TIME", "FOLDER", ""], *rows])
            print()
        print(f"Folders are in {store.root / 'runs'}")
    elif found := store.all_runs():
        sweeps: dict[tuple[str, str], list[Manifest]] = defaultdict(list)
        for run in found:
            for name in run.tags:
                sweeps[name, run.command].append(run)
        rows = [
            [
                name,
                ", ".join(f"{n} {state}" for state, n in Counter(map(_state, members)).items()),
                listing(dict.fromkeys(run.env_id for run in members), 3),
                members[-1].created[:16].replace("T", " "),
                command,
            ]
            for (name, command), members in sweeps.items()
        ]
        print_table([["TAG", "RUNS", "ENVIRONMENTS", "LAUNCHED (UTC)", "COMMAND"], *rows])
    else:
        print(f"There are no runs in {store.root}. Make some with: curvediff launch")
    for message in store.damaged.values():
        print(f"warning: {message}", file=sys.stderr)
    return 0


def tag(args: Namespace) -> int:
    named, left = Store.here().move_tag(args.existing, args.new)
    print(f"{args.new} now names the {counted(len(named), 'run')} of {args.existing}.")
    if left:
        others = listing(dict.fromkeys(name for run in left for name in run.tags))
        print(f"It no longer names {counted(len(left), 'other run')}, still there as {others}.")
    return 0


def cancel(args: Namespace) -> int:
    from harness.launch import cancel as cancel_runs

    print(cancel_runs(Store.here(), args.tag))
    return 0

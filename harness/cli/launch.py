"""`curvediff launch`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.base import Suite, counted, listing, with_seeds
from harness.cli.flags import add_keys, add_running, suite_from, tracking_from
from harness.cli.progress import SweepProgress, report_failures
from harness.running import Sweep, checked_out, launch
from harness.sources import logged_keys
from harness.store import Store


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suite", type=Path, nargs="?", metavar="SUITE.toml")
    add_keys(parser, Suite, "num_seeds", "seeds_per_batch")
    parser.add_argument(
        "--tag",
        help="a name besides git's; may be repeated",
        action="append",
        default=[],
        metavar="NAME",
    )
    add_running(parser)


def run(args: Namespace) -> int:
    suite = suite_from(args, may_only_print=True)
    if suite.workers == 0:
        for seed in suite.seeds:
            for case in suite.cases().values():
                print(shlex.join(with_seeds(case.argv(seed, f"runs/{case.name}__{seed}"), [seed])))
        return 0
    store = Store.here()
    with checked_out(suite, store) as checkout, SweepProgress(store) as progress:
        # CleanRL's launcher takes --no-auto-tag to mean that no git is needed.
        nameless = args.no_auto_tag and not args.tag and not checkout.snapshot.describe
        sweep = Sweep(
            checkout, logged_keys, ["untagged"] if nameless else args.tag, tracking_from(args)
        )
        runs = launch(sweep, progress)
    failed = sum(not run.succeeded for run in runs)
    print(
        f"{len(runs) - failed:,} of {counted(len(runs), 'run')} finished, tagged "
        f"{listing(sweep.all_tags)}."
    )
    return report_failures(failed)

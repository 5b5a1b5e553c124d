"""The commands that start runs without judging them: init and launch."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from harness.base.cases import with_seeds
from harness.base.git import Repository
from harness.base.suite import Suite
from harness.base.suite_file import SUITE_NAME
from harness.base.text import counted, listing
from harness.cli.flags import (
    add_keys,
    add_running,
    add_scoring,
    add_suite,
    choice_from,
    enter_suite,
    suite_from,
    tracking_from,
)
from harness.cli.progress import SweepProgress, report_failures, time_taken
from harness.commands.init import init
from harness.commands.launch import launch
from harness.running.sweep import Sweep
from harness.running.version import Version
from harness.store.record import RunRecord
from harness.store.store import Store
from harness.workspace.checkout import checked_out

DEFAULT_SUITE_PATH = Path(SUITE_NAME)


class TrialProgress(SweepProgress):
    """Shows the progress of the single trial run that `init` makes."""

    def planned(self, label: str, to_run: int, reused: int) -> None:
        self.total = to_run
        if to_run:
            self.say("Running one seed, to see what it logs and how long it takes.")

    def ended(self, run: RunRecord, retried: bool) -> None:
        # No metric has been chosen yet, so a missing one is not a failure.
        if run.status != "finished":
            super().ended(run, retried)


def add_init_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        help="the file to write (default: %(default)s)",
        type=Path,
        default=DEFAULT_SUITE_PATH,
        metavar="SUITE.toml",
    )
    add_keys(parser, Suite, "command", "env_ids", "timeout", "share")
    parser.add_argument(
        "--setup", help="a command that builds or installs the code first", metavar="TEXT"
    )
    scoring = add_scoring(parser)
    scoring.add_argument(
        "--log-pattern", help="for a script that only prints its scores", metavar="REGEX"
    )
    scoring.add_argument(
        "--log-dir",
        help="the folder that the script logs to; each run starts with it empty",
        metavar="DIR",
    )


def run_init(args: Namespace) -> int:
    store = Store.here()
    with TrialProgress(store) as progress:
        run, metric, survey = init(args.out, vars(args), choice_from(args), store, progress)
    print(f"{run.case} seed {run.seed} took {time_taken(run)}. Its folder: {store.folder(run.id)}")
    print(f"It logged {counted(len(survey.keys), 'metric')} to {listing(survey.files, 2)}.")
    extent = f"{counted(survey.points, 'point')}, to step {survey.last_step or 0:,.0f}"
    print(f"The suite scores {metric}: {extent}.")
    if others := [key for key in survey.return_candidates if key != metric]:
        print(f"It could also score {listing(others)}.")

    print(f"\nWrote {args.out}. Next:")
    if not Repository.around(Path.cwd()):
        print("  git init && git add -A && git commit    # curvediff compares versions in git")
    elif run.spec.diff_blob:
        print("  git add -A && git commit    # the baseline leaves out uncommitted changes")
    suite = "" if args.out == DEFAULT_SUITE_PATH else f" {shlex.quote(str(args.out))}"
    print(f"  curvediff audit{suite}       # now: look for bugs in the script as it is")
    print(f"  curvediff baseline{suite}    # once: many seeds of the code as it is committed")
    print(f"  curvediff check{suite}       # after each change")
    return 0


def add_launch_arguments(parser: ArgumentParser) -> None:
    add_suite(parser)
    add_keys(parser, Suite, "num_seeds", "seeds_per_batch")
    parser.add_argument(
        "--tag",
        help="a tag to add besides the git name; may be repeated",
        action="append",
        default=[],
        metavar="NAME",
    )
    add_running(parser)


def run_launch(args: Namespace) -> int:
    # A full command with --env-ids needs no suite file. A single word may instead be the name of an
    # entry in [commands].
    if not (args.env_ids and re.search(r"[\s/]", args.command or "")):
        enter_suite(args)
    suite = suite_from(args, may_only_print=True)
    if suite.workers == 0:
        for seed in suite.seeds:
            for case in suite.cases().values():
                print(shlex.join(with_seeds(case.argv(seed, f"runs/{case.name}__{seed}"), [seed])))
        return 0
    store = Store.here()
    with checked_out(suite, store) as checkout, SweepProgress(store) as progress:
        # As in CleanRL's launcher, --no-auto-tag allows launching outside a git repository.
        nameless = args.no_auto_tag and not args.tag and not checkout.snapshot.describe
        tags = ["untagged"] if nameless else args.tag
        sweep = Sweep.of(Version.of(checkout, tracking_from(args), tags), is_launch=True)
        runs = launch(sweep, progress)
    failed = sum(not run.succeeded for run in runs)
    print(
        f"{len(runs) - failed:,} of {counted(len(runs), 'run')} finished, tagged "
        f"{listing(sweep.version.all_tags)}."
    )
    return report_failures(failed)

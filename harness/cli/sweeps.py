"""The commands that start and stop runs: launch and cancel."""

import shlex
from argparse import Namespace

from harness.cancel import cancel as cancel_runs
from harness.checkout import checked_out
from harness.cli.progress import SweepProgress
from harness.errors import UserError, counted, listing
from harness.launch import launch as run_sweep
from harness.store import Store
from harness.suite import Suite, load_suite
from harness.sweep import Sweep
from harness.tracking import Tracking, pull_request_in_ci

RUN_FAILED = 4


def suite_from(args: Namespace, at: str | None = None) -> Suite:
    suite = load_suite(args.suite, vars(args), at)
    for_slurm = [k for k, v in vars(args).items() if k.startswith("slurm_") and v is not None]
    if for_slurm and suite.executor == "local" and not args.executor:
        raise UserError(
            f"--{for_slurm[0].replace('_', '-')} is for Slurm, and these runs would start on this "
            "machine. Add --executor slurm."
        )
    if suite.executor == "slurm":
        args.after_interrupt = (
            "The jobs go on. Re-attach with the same command, or end them with: curvediff cancel"
        )
    return suite


def tracking_from(args: Namespace) -> Tracking:
    number = args.pr or pull_request_in_ci()
    return Tracking(
        args.track, args.wandb_project_name, args.wandb_entity, number, not args.no_auto_tag
    )


def launch(args: Namespace) -> int:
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


def cancel(args: Namespace) -> int:
    runs = cancel_runs(Store.here(), args.tag)
    print(f"Cancelled {counted(len(runs), 'run')}. Finished runs are kept.")
    return 0

"""The flags and the progress of commands that add seeds in rounds."""

from argparse import ArgumentParser, Namespace

from harness.cli.flags import tracking_from
from harness.cli.progress import SweepProgress
from harness.commands.check import Checker
from harness.judging import DEFAULT_MAX_SEEDS, Round
from harness.report import Change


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

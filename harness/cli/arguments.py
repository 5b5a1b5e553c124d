"""Every command and flag."""

import argparse
import re
from pathlib import Path
from typing import Any

EXIT_CODES = """exit status:
  0  identical, pass or improvement    3  inconclusive
  1  regression                        4  broken, or a run of `launch` failed
  2  a usage or input error"""

SIDES = """a side is one of:
  a tag, or a git ref that has runs     v1.2.0, main, HEAD~1
  a CSV of env_id,seed,step,value       before.csv
  a folder of logs                      runs/
  a path pattern, in quotes             'logs/run{seed}/progress-{env_id}.csv'
  runs in Weights & Biases              'wandb://ENTITY/PROJECT?tag=TAG'
"""


def _add_scoring(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scoring")
    group.add_argument(
        "--metric", help="what to score (default: charts/episodic_return)", metavar="KEY"
    )
    group.add_argument("--step-key", help="the key or column that holds the step", metavar="KEY")
    group.add_argument(
        "--margin", help="the drop that matters (default: 0.1)", type=float, metavar="FRACTION"
    )


def _add_report(parser: argparse.ArgumentParser, has_verdict: bool = True) -> None:
    parser.add_argument(
        "--out", help="the report's folder (default: in the store)", type=Path, metavar="DIR"
    )
    if has_verdict:
        parser.add_argument(
            "--allow-inconclusive", help="exit 0 rather than 3", action="store_true"
        )


def _add_running(parser: argparse.ArgumentParser) -> None:
    work = parser.add_argument_group("what to run (these override the suite)")
    work.add_argument(
        "--command", help="gets --env-id ID --seed N, or has {env_id}, {seed} and {run_dir}"
    )
    work.add_argument(
        "--env-ids", help="the environments", nargs="+", action="extend", metavar="ID"
    )
    work.add_argument("--start-seed", help="the first seed (default: 1)", type=int, metavar="N")
    _add_scoring(parser)

    how = parser.add_argument_group("how to run it")
    how.add_argument("--workers", help="runs at once (default: one a core)", type=int, metavar="N")
    how.add_argument("--gpus", help="spread the runs over these GPUs", nargs="+", metavar="ID")
    how.add_argument(
        "--runs-per-gpu", help="runs at once on each (default: 1)", type=int, metavar="N"
    )
    how.add_argument("--timeout", help="stop a run after this long", type=float, metavar="SECONDS")
    how.add_argument(
        "--retries", help="after a kill or a preemption (default: 1)", type=int, metavar="N"
    )
    how.add_argument(
        "--executor", help="where the runs go (default: local)", choices=["local", "slurm"]
    )

    slurm = parser.add_argument_group("with --executor slurm, for each run")
    slurm.add_argument("--slurm-partition", help="the partition", metavar="NAME")
    slurm.add_argument("--slurm-time", help="the time limit, as sbatch takes it", metavar="TIME")
    slurm.add_argument("--slurm-cpus", help="CPUs (default: 1)", type=int, metavar="N")
    slurm.add_argument("--slurm-gpus", help="GPUs (default: 0)", type=int, metavar="N")
    slurm.add_argument("--slurm-memory", help="memory, such as 8G", metavar="SIZE")
    slurm.add_argument("--slurm-max-parallel", help="jobs at once", type=int, metavar="N")
    slurm.add_argument(
        "--slurm-options",
        help="more for sbatch: --slurm-options=--qos=low",
        action="append",
        metavar="TEXT",
    )

    wandb = parser.add_argument_group("Weights & Biases")
    wandb.add_argument("--track", help="log every run there too", action="store_true")
    wandb.add_argument(
        "--wandb-project-name", help="the project (default: curvediff)", metavar="NAME"
    )
    wandb.add_argument("--wandb-entity", help="the team or user", metavar="NAME")
    wandb.add_argument("--pr", help="add the tag pr-N (default: from CI)", type=int, metavar="N")
    wandb.add_argument("--no-auto-tag", help="send neither git's tag nor pr-N", action="store_true")
    wandb.add_argument(
        "--auto-tag",
        help=argparse.SUPPRESS,
        action="store_false",
        dest="no_auto_tag",
        default=False,
    )
    parser.set_defaults(
        after_interrupt="Finished runs are kept, and the same command goes on from here."
    )


def _add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-seeds", help="for each side (default: 20)", type=int, default=20, metavar="N"
    )
    parser.add_argument(
        "--time-budget", help="start no round that would overrun it", type=float, metavar="MINUTES"
    )


def parse(argv: list[str]) -> argparse.Namespace:
    """Flags may be spelled with underscores, as CleanRL allows."""
    dashed = (re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv)
    return _build_parser().parse_args(list(dashed))


def _build_parser() -> argparse.ArgumentParser:
    plain: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        prog="curvediff",
        description="A diff for learning curves: did this change make the agent learn worse?",
        epilog=EXIT_CODES,
        **plain,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, help: str, epilog: str = "") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help, epilog=epilog, **plain)
        added.set_defaults(handler=handler)
        return added

    demo = command(
        "demo", "verdicts:demo", "train PPO before and after a harmful change, and compare"
    )
    _add_report(demo, has_verdict=False)

    check = command(
        "check",
        "verdicts:check",
        "run a suite on two versions until there is a verdict",
        EXIT_CODES,
    )
    check.add_argument("suite", type=Path, metavar="SUITE.toml")
    check.add_argument("--base", help="the version before the change", required=True, metavar="REF")
    check.add_argument(
        "--head", help="the version after it (default: the working tree)", metavar="REF"
    )
    check.add_argument(
        "--summary",
        help="append the report to this file, as for a CI job",
        type=Path,
        metavar="FILE",
    )
    _add_rounds(check)
    _add_report(check)
    _add_running(check)

    launch = command("launch", "sweeps:launch", "run a command across seeds and environments")
    launch.add_argument("suite", type=Path, nargs="?", metavar="SUITE.toml")
    launch.add_argument("--num-seeds", help="how many seeds (default: 3)", type=int, metavar="N")
    launch.add_argument(
        "--tag",
        help="a name besides git's; may be repeated",
        action="append",
        default=[],
        metavar="NAME",
    )
    _add_running(launch)

    compare = command(
        "compare", "verdicts:compare", "judge two sets of runs", f"{SIDES}\n{EXIT_CODES}"
    )
    compare.add_argument("before", metavar="BEFORE")
    compare.add_argument("after", metavar="AFTER")
    compare.add_argument(
        "--command", help="only the stored runs whose command contains this", metavar="TEXT"
    )
    _add_report(compare)
    _add_scoring(compare)

    bisect = command("bisect", "verdicts:bisect", "find the commit that brought a regression")
    bisect.add_argument("suite", type=Path, metavar="SUITE.toml")
    bisect.add_argument("good", metavar="GOOD")
    bisect.add_argument("bad", metavar="BAD")
    _add_rounds(bisect)
    _add_report(bisect)
    _add_running(bisect)

    history = command(
        "history", "verdicts:history", "draw the scores over the commits that have runs"
    )
    history.add_argument("suite", type=Path, nargs="?", metavar="SUITE.toml")
    history.add_argument(
        "--baseline",
        help="judge the newest against this (default: the tag `baseline`, else the oldest)",
        metavar="NAME",
    )
    _add_report(history)
    _add_scoring(history)

    runs = command("runs", "stored:runs", "list the tags, or the runs of one")
    runs.add_argument("tag", nargs="?", metavar="TAG")

    tag = command("tag", "stored:tag", "name a baseline, or move the name; deletes no run")
    tag.add_argument("existing", metavar="EXISTING")
    tag.add_argument("new", metavar="NEW")

    cancel = command("cancel", "sweeps:cancel", "stop unfinished runs, here or on Slurm")
    cancel.add_argument("tag", nargs="?", metavar="TAG", help="default: all of them")

    comment = command(
        "comment", "comment:comment", "keep one pull request comment up to date, through gh"
    )
    comment.add_argument("report", type=Path, metavar="DIR", help="a report's folder")
    comment.add_argument("--repo", help="the repository", required=True, metavar="OWNER/NAME")
    comment.add_argument(
        "--sha", help="the commit checked, which finds the pull request", required=True
    )
    comment.add_argument(
        "--run-url", help="where the whole report can be had", required=True, metavar="URL"
    )
    comment.add_argument("--image-branch", help="host the picture on this branch", metavar="NAME")
    return parser

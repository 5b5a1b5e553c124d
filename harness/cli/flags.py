"""Flags that several commands share, and the functions that interpret them."""

import argparse
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from harness.base.errors import UserError
from harness.base.keys import declared, expectation
from harness.base.metrics import Goal, MetricChoice, goal_by_name
from harness.base.suite import SlurmOptions, Suite
from harness.base.suite_file import SUITE_NAME, find_suite, load_suite
from harness.services.tracking import Tracking, pull_request_in_ci


def add_keys(group: Any, model: Any, *keys: str, prefix: str = "", **options: Any) -> None:
    """Add a flag for each of a model's keys, with the help, default and type that it declares."""
    for key in keys:
        field = model.model_fields[key]
        parts = declared(field.annotation)
        is_list = isinstance(field.default, list)
        number = next((kind for kind in (int, float) if kind in parts and str not in parts), None)
        group.add_argument(
            f"--{prefix}{key}".replace("_", "-"),
            help=field.description + (f" (default: {field.default})" if field.default else ""),
            metavar=expectation(model, key).metavar,
            type=number or str,
            **({"nargs": "+", "action": "extend"} if is_list else options),
        )


class _AppendInOrder(argparse.Action):
    """Collects --metric and --goal in one ordered list, since a goal refers to the preceding
    metric.
    """

    def __call__(self, parser: Any, args: Namespace, value: Any, flag: Any = None) -> None:
        args.scored = [*args.scored, (self.option_strings[0], value)]


def add_scoring(parser: ArgumentParser, *more_keys: str) -> Any:
    """Add the flags that say how runs are scored, and return their argument group."""
    group = parser.add_argument_group("scoring")
    add_keys(group, Suite, "metric", "goal", action=_AppendInOrder)
    add_keys(group, Suite, "step_key", "restarts", "margin", *more_keys)
    parser.set_defaults(scored=[])
    return group


def choice_from(args: Namespace) -> MetricChoice:
    """Pair each --metric with its --goal. A --goal before any --metric applies to all."""
    keys = [value for flag, value in args.scored if flag == "--metric"]
    goals = [value for flag, value in args.scored if flag == "--goal"]
    if len(goals) == len(keys):
        return MetricChoice(dict(zip(keys, goals, strict=True)), None, args.margin)
    goals_by_key: dict[str, Goal | None] = {}
    default_goal, keys_without_goal = None, []
    for flag, value in args.scored:
        if flag == "--metric":
            goals_by_key[value] = None
            keys_without_goal.append(value)
        elif keys_without_goal:
            *earlier, last = keys_without_goal
            goals_by_key |= {key: _goal_of_earlier(key, value) for key in earlier} | {last: value}
            keys_without_goal = []
        else:
            default_goal = value
    return MetricChoice(goals_by_key, default_goal, args.margin)


def _goal_of_earlier(key: str, later_goal: str) -> Goal | None:
    """Raise if it is unclear whether the goal in `--metric A --metric B --goal min` covers A."""
    if later_goal != "min" or goal_by_name(key):
        return None
    raise UserError(f"Is --goal min meant for {key!r} too? Put a --goal after each --metric.")


def add_running(parser: ArgumentParser) -> None:
    """Add the flags that say what to run, how to score it, and where to run and track it."""
    selection = parser.add_argument_group("what to run (these override the suite)")
    add_keys(selection, Suite, "command", "env_ids", "start_seed", "share")
    add_scoring(parser, "gate", "guard", "watch")
    execution = parser.add_argument_group("how to run it")
    add_keys(execution, Suite, "workers", "gpus", "runs_per_gpu", "timeout", "retries", "executor")
    slurm = parser.add_argument_group("with --executor slurm, for each run")
    add_keys(slurm, SlurmOptions, *SlurmOptions.model_fields, prefix="slurm_")
    # These flags are accepted because CleanRL's launcher has them.
    for flag in ("gpus-per-task", "total-cpus", "ntasks", "nodes"):
        slurm.add_argument(f"--slurm-{flag}", help=argparse.SUPPRESS, type=int)
    slurm.add_argument("--slurm-template-path", help=argparse.SUPPRESS)

    wandb = parser.add_argument_group("Weights & Biases")
    wandb.add_argument("--track", help="also log every run to W&B", action="store_true")
    wandb.add_argument(
        "--wandb-project-name", help="the project (default: curvediff)", metavar="NAME"
    )
    wandb.add_argument("--wandb-entity", help="the team or user", metavar="NAME")
    wandb.add_argument("--pr", help="add the tag pr-N (default: from CI)", type=int, metavar="N")
    wandb.add_argument(
        "--no-auto-tag", help="add neither the git tag nor pr-N", action="store_true"
    )
    wandb.add_argument(
        "--auto-tag",
        help=argparse.SUPPRESS,
        action="store_false",
        dest="no_auto_tag",
        default=False,
    )


def suite_from(args: Namespace, at: str | None = None, may_only_print: bool = False) -> Suite:
    """Load the suite with the flags applied. `at` is a git ref to read the file from.

    `may_only_print` allows `--workers 0`, with which `launch` only prints its commands.
    """
    if args.workers == 0 and not may_only_print:
        raise UserError(
            "--workers 0 only works with `launch`, where it prints the commands. Use 1 or more."
        )
    suite = load_suite(args.suite, vars(args) | _from_cleanrl(args), at, choice_from(args))
    slurm_flags = [k for k, v in vars(args).items() if k.startswith("slurm_") and v is not None]
    if slurm_flags and suite.executor == "local" and not args.executor:
        raise UserError(
            f"--{slurm_flags[0].replace('_', '-')} is for Slurm, and these runs would start on "
            "this machine. Add --executor slurm."
        )
    return suite


def _from_cleanrl(args: Namespace) -> dict[str, Any]:
    """Translate the Slurm flags of CleanRL's launcher into curvediff's own."""
    if args.slurm_template_path:
        raise UserError(
            "curvediff writes the job script itself, so it takes no --slurm-template-path. Pass "
            "--executor slurm, and the template's #SBATCH lines as --slurm-partition, "
            "--slurm-time, --slurm-memory and --slurm-options=--OPTION=VALUE."
        )
    for name, count in (("ntasks", args.slurm_ntasks), ("nodes", args.slurm_nodes)):
        if count not in (None, 1):
            raise UserError(
                f"Each run is one task on one node, so --slurm-{name} can only be 1. To limit how "
                "many run at once, use --slurm-max-parallel. If the command starts its own tasks "
                f"with srun, use --slurm-options=--{name}={count}."
            )
    translated = {"slurm_gpus": args.slurm_gpus_per_task, "slurm_cpus": args.slurm_total_cpus}
    if any(
        value is not None for value in (*translated.values(), args.slurm_ntasks, args.slurm_nodes)
    ):
        translated["slurm_max_parallel"] = args.workers or None
    return {name: value for name, value in translated.items() if getattr(args, name) is None}


def tracking_from(args: Namespace) -> Tracking:
    """Collect the flags for Weights & Biases."""
    number = args.pr or pull_request_in_ci()
    return Tracking(
        args.track, args.wandb_project_name, args.wandb_entity, number, not args.no_auto_tag
    )


def add_suite(parser: ArgumentParser) -> None:
    parser.add_argument(
        "suite", help=f"default: {SUITE_NAME}", type=Path, nargs="?", metavar="SUITE"
    )


def enter_suite(args: Namespace) -> None:
    """Find the default suite file, and change to its folder so that its commands run from there."""
    if args.suite or (args.command and args.env_ids and not Path(SUITE_NAME).exists()):
        return
    suite_path = find_suite()
    if suite_path.parent != Path.cwd():
        for name, value in vars(args).items():
            setattr(args, name, value.absolute() if isinstance(value, Path) else value)
        os.chdir(suite_path.parent)
    args.suite = Path(suite_path.name)

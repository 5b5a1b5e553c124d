"""The flags that all scripts share, and how a script starts and fails."""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import tyro


class ScriptError(Exception):
    """Something the user can put right; shown without a traceback."""


@dataclass
class EnvArgs:
    env_id: str = "CartPole-v1"
    """a Gymnasium id, `module:Id` for your own env, or a Procgen game such as `starpilot`"""
    seed: int = 1
    """decides everything that is random, Procgen's levels included"""
    distribution_mode: Literal["easy", "hard"] = "easy"
    """Procgen: the difficulty"""
    num_levels: int = 0
    """Procgen: how many different levels there are (0: no limit)"""
    start_level: int = 0
    """Procgen: the first of those levels"""

    def require_at_least(self, lowest: float, *names: str) -> None:
        for name in names:
            if not getattr(self, name) >= lowest:
                flag = name.replace("_", "-")
                raise ScriptError(f"--{flag} must be {lowest} or more, not {getattr(self, name)}.")

    def require_fraction(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 <= value <= 1:
                raise ScriptError(f"--{name.replace('_', '-')} must be from 0 to 1, not {value}.")


@dataclass
class RunArgs(EnvArgs):
    exp_name: str = ""
    """the experiment's name in the run's folder and in W&B (default: the script's name)"""
    cuda: bool = True
    """use CUDA when it is there"""
    torch_deterministic: bool = True
    """use only cuDNN's deterministic kernels"""
    track: bool = False
    """log to Weights & Biases too"""
    wandb_project_name: str | None = None
    """the W&B project (default: WANDB_PROJECT, else `curvediff`)"""
    wandb_entity: str | None = None
    """the W&B team or user"""
    capture_video: bool = False
    """save videos of episodes 0, 1, 8, 27, ... of the first env in the run's folder"""


ArgsT = TypeVar("ArgsT", bound=EnvArgs)


def parse_args(
    args_class: type[ArgsT],
    defaults_for: Callable[[str], Mapping[str, Any]] = lambda env_id: {},
    argv: list[str] | None = None,
    description: str | None = None,
) -> ArgsT:
    """Parse flags over the defaults of the chosen env, which `--help` then shows."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--env-id", "--env_id", default=args_class.env_id)
    defaults = args_class(**defaults_for(peek.parse_known_args(argv)[0].env_id))
    args = tyro.cli(args_class, default=defaults, args=argv, description=description)
    args.require_at_least(0, "seed", "num_levels", "start_level")
    return args


def run_script(
    main: Callable[[ArgsT], object],
    args_class: type[ArgsT],
    defaults_for: Callable[[str], Mapping[str, Any]] = lambda env_id: {},
) -> None:
    try:
        main(parse_args(args_class, defaults_for, description=sys.modules[main.__module__].__doc__))
    except ScriptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def missing_extra(what: str, extra: str) -> ScriptError:
    return ScriptError(
        f"{what} needs the `{extra}` extra. In curvediff's checkout, run: pip install '.[{extra}]'"
    )

"""Parse and validate a script's flags, and report its errors without a traceback."""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tyro

AT_LEAST = {
    0: """seed num_levels start_level learning_rate clip_coef max_grad_norm e_auxiliary beta_clone
        horizon disc_learning_rate""",
    1e-8: "norm_reward_std",
    1: """total_timesteps num_envs num_steps num_minibatches update_epochs slice_size n_iteration
        num_aux_rollouts e_policy v_value batch_size num_evals eval_max_steps disc_updates
        disc_batch_size episodes""",
}
FRACTIONS = ("gamma", "gae_lambda", "reward_norm_gamma")


class ScriptError(Exception):
    """An error that the user can fix. It is shown without a traceback."""


class EnvArgs:
    """The flags that support/ needs to make envs. Each script declares them again in its `Args`."""

    env_id: str
    seed: int
    distribution_mode: str
    num_levels: int
    start_level: int
    envpool = False

    def check(self) -> None:
        """Raise ScriptError if any flag that this script has is out of range."""
        flags = {name: value for name, value in vars(self).items() if value is not None}
        for name, value in flags.items():
            flag = f"--{name.replace('_', '-')}"
            for lowest, names in AT_LEAST.items():
                if name in names.split() and not value >= lowest:
                    raise ScriptError(f"{flag} must be {lowest} or more, not {value}.")
            if name in FRACTIONS and not 0 <= value <= 1:
                raise ScriptError(f"{flag} must be from 0 to 1, not {value}.")
        if minibatches := flags.get("num_minibatches"):
            steps = flags["num_envs"] * flags["num_steps"]
            if steps < 2 * minibatches:
                raise ScriptError(
                    f"A rollout of {steps} steps is too small for {minibatches} minibatches. "
                    "Raise --num-steps or lower --num-minibatches."
                )


class RunArgs(EnvArgs):
    """The flags that support/ needs to start a run and log it."""

    exp_name: str
    cuda: bool
    torch_deterministic: bool
    track: bool
    wandb_project_name: str | None
    wandb_entity: str | None
    capture_video = False


ArgsT = TypeVar("ArgsT", bound=EnvArgs)


def parse_args(
    args_class: type[ArgsT],
    defaults_for: Callable[[str], Mapping[str, Any]] = lambda env_id: {},
    argv: list[str] | None = None,
    description: str | None = None,
) -> ArgsT:
    """Parse the flags, using the defaults for the chosen env, which `--help` also shows."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--env-id", "--env_id", default=args_class.env_id)
    defaults = args_class(**defaults_for(peek.parse_known_args(argv)[0].env_id))
    return tyro.cli(args_class, default=defaults, args=argv, description=description)


def run_script(
    main: Callable[[ArgsT], object],
    args_class: type[ArgsT],
    defaults_for: Callable[[str], Mapping[str, Any]] = lambda env_id: {},
) -> None:
    """Call `main` with the parsed flags. Exit with status 2 on a ScriptError."""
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

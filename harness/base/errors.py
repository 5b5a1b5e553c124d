"""The one error that users see."""

import importlib.util


class UserError(Exception):
    """Bad input or a bad state. The message gives the cause, the values and the next step."""

    exit_status = 2


def require_wandb(what: str) -> None:
    if not importlib.util.find_spec("wandb"):
        raise UserError(
            f"{what} needs the wandb package beside curvediff. Install the `wandb` extra of "
            "curvediff-core, or with pipx: pipx inject curvediff-core wandb"
        )

"""The exception that is shown to users as a plain message, without a traceback."""

import importlib.util


class UserError(Exception):
    """Bad input or a bad state. The message gives the cause, the values and the next step."""

    exit_status = 2


def require_wandb(feature: str) -> None:
    """Raise if the wandb package is missing. `feature` names what needs it, for the message."""
    if not importlib.util.find_spec("wandb"):
        raise UserError(
            f"{feature} needs the wandb package in curvediff's own environment. Install the "
            "`wandb` extra of curvediff-core, or with pipx: pipx inject curvediff-core wandb"
        )

"""Options for reading a side, and the `SIDE?NAME=VALUE` filters that select runs or rows."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.base.suite import Restarts

FILTERED_SIDE = re.compile(r"(?P<path>.+?)\?(?P<query>[^=&?]+=[^&]*(&[^=&]+=[^&]*)*)", re.S)
# Hints are written like filters, but select nothing. They say how to tell runs apart.
NAMES_ARE_SEEDS = "names", "seeds"  # Differently named runs are repeats of one experiment.
NAMES_ARE_ENVS = "names", "envs"  # Differently named runs are on different environments.
REPEATS_ARE_SEEDS = "repeats", "seeds"  # Rows of a table that repeat a step are separate runs.
HINTS = NAMES_ARE_SEEDS, NAMES_ARE_ENVS, REPEATS_ARE_SEEDS
SEED_RANGE = re.compile(r"(\d+)(?:(?:-|\.\.)(\d+))?")


@dataclass(frozen=True)
class ReadOptions:
    """The settings that control how one side's runs are selected and their logs are read."""

    step_key: str | None = None  # The step column, if the user named one.
    command: str | None = None  # Keep only the runs whose command has this name or this text.
    cache: Path | None = None  # The folder for parsed curves. With None, nothing is written.
    restarts: Restarts | None = None  # What to do when a run's step counter starts again.
    wall_time: bool = False  # Use the seconds since a run began as its x axis, instead of steps.
    log_pattern: str | None = None  # A regular expression for scores in printed output.
    printed_as: str | None = None  # The metric key for the `value` group of `log_pattern`.
    where: tuple[tuple[str, str], ...] = ()  # The side's filters and hints, as (name, value).
    side: str = ""  # The side as the user typed it, so that advice can be pasted into a shell.
    shared_step: str | None = None  # The step column to prefer, because every run has it.


def split_filters(text: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Split `logs?lr=0.1&seed=1` into the path and its (name, value) filters."""
    if not (match := FILTERED_SIDE.fullmatch(text)):
        return text, ()
    pairs = (pair.partition("=") for pair in match["query"].split("&"))
    return match["path"], tuple((unquote(name), unquote(value)) for name, _, value in pairs)


def with_filter(side: str, name: str, value: object) -> str:
    """Return the side with one more `name=value` filter, quoted for a shell.

    Error messages suggest sides built this way, because adding a filter can never select a run
    that the user's own side left out.
    """
    pair = "=".join(quote(str(part), safe="/[],*@ ") for part in (name, value))
    separator = "&" if FILTERED_SIDE.fullmatch(side) else "?"
    return shlex.quote(f"{side}{separator}{pair}")


def matches_filter(name: str, value: object, wanted: str) -> bool:
    """Return whether a setting or a cell satisfies the filter `name=wanted`.

    A seed is tested against ranges, numbers are compared as numbers, and text ignores case.
    """
    text = str(value).strip()
    if fold(name) == "seed" and (integer := re.fullmatch(r"(\d+)(\.0*)?", text)):
        return is_in_seed_ranges(int(integer[1]), wanted)
    try:
        return float(text) == float(wanted)
    except ValueError:
        return text.casefold() == wanted.casefold()


def is_in_seed_ranges(seed: int, ranges: str) -> bool:
    """Return whether a seed is in a list of ranges such as `1-3` or `1,4,7-9`."""
    is_included = False
    for item in ranges.split(","):
        match = SEED_RANGE.fullmatch(item.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(
                f"{ranges!r} is not a valid range of seeds. Write one such as 1-3 or 1,4,7-9."
            )
        is_included |= int(match[1]) <= seed <= int(match[2] or match[1])
    return is_included

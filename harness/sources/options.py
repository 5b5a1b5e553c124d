"""How to read a side, and `SIDE?NAME=VALUE`: only the runs or rows with that value."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from harness.base.errors import UserError
from harness.base.metrics import fold
from harness.base.suite import Restarts

FILTERED = re.compile(r"(?P<path>.+?)\?(?P<query>[^=&?]+=[^&]*(&[^=&]+=[^&]*)*)", re.S)
# These select nothing, and say what runs differ by: only their seed, or their environment.
NAMES_ARE_SEEDS, NAMES_ARE_ENVS = ("names", "seeds"), ("names", "envs")
REPEATS_ARE_SEEDS = "repeats", "seeds"  # of a table's steps
READINGS = NAMES_ARE_SEEDS, NAMES_ARE_ENVS, REPEATS_ARE_SEEDS
SEED_RANGE = re.compile(r"(\d+)(?:(?:-|\.\.)(\d+))?")


@dataclass(frozen=True)
class ReadOptions:
    step_key: str | None = None
    command: str | None = None  # of a side's runs, those whose command has this name or this text
    cache: Path | None = None  # None: write nothing
    restarts: Restarts | None = None
    wall_time: bool = False  # a curve's steps are then seconds since its run began
    log_pattern: str | None = None
    printed_as: str | None = None  # the metric that the value in `log_pattern` stands for
    where: tuple[tuple[str, str], ...] = ()  # only the runs or rows with these names and values
    side: str = ""  # as the user typed it, for advice that can be pasted
    shared_step: str | None = None  # the step of the tables in which it could be


def split_filters(text: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    if not (match := FILTERED.fullmatch(text)):
        return text, ()
    pairs = (pair.partition("=") for pair in match["query"].split("&"))
    return match["path"], tuple((unquote(name), unquote(value)) for name, _, value in pairs)


def narrowed(side: str, name: str, value: object) -> str:
    """As it is typed in a shell. All advice about runs adds to a side, so none selects others."""
    pair = "=".join(quote(str(part), safe="/[],*@ ") for part in (name, value))
    return shlex.quote(f"{side}{'&' if FILTERED.fullmatch(side) else '?'}{pair}")


def matches(name: str, value: object, wanted: str) -> bool:
    text = str(value).strip()
    if fold(name) == "seed" and (whole := re.fullmatch(r"(\d+)(\.0*)?", text)):
        return is_among_seeds(int(whole[1]), wanted)
    try:
        return float(text) == float(wanted)
    except ValueError:
        return text.casefold() == wanted.casefold()


def is_among_seeds(seed: int, seeds: str) -> bool:
    """`seeds` is such as 1-3 or 1,4,7-9."""
    is_among = False
    for item in seeds.split(","):
        match = SEED_RANGE.fullmatch(item.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(f"{seeds!r} is no range of seeds. Write one such as 1-3 or 1,4,7-9.")
        is_among |= int(match[1]) <= seed <= int(match[2] or match[1])
    return is_among

"""What other layers need to know of logs: their names, and the keys that say how to read them."""

import os
import re
from typing import Annotated, Literal

from harness.base.keys import Expect, where

LOST_MIDDLE = "\n[curvediff cut the middle of this log]\n"  # in an output.log that grew too long
# Only what a logger writes. Other names that can be read, such as metrics_list.csv, may be inputs.
LOG_NAME = re.compile(
    r"(^|/)((metrics|progress)\.csv|(metrics|scores)\.jsonl|progress\.(txt|json)|evaluations\.npz)$"
    r"|monitor\.csv$|tfevents[^/]*$|(^|/)run-[^/]+\.wandb$"
)


def is_log_name(path: str | os.PathLike[str]) -> bool:
    """Whether this is unmistakably a log, to which a script might append."""
    return bool(LOG_NAME.search(os.fspath(path)))


def _names_step_and_value(pattern: str) -> bool:
    try:
        return re.compile(pattern).groupindex.keys() >= {"step", "value"}
    except re.error:
        return False


LogPattern = Annotated[
    str,
    where(_names_step_and_value),
    Expect(
        "a regular expression with groups named `step` and `value`, such as "
        r"'step (?P<step>\d+): (?P<value>\S+)'",
        "REGEX",
    ),
]
Restarts = Annotated[
    Literal["continue", "replace"], Expect('"continue" or "replace"', "continue|replace")
]

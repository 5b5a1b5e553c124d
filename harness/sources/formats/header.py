"""Where a CSV's header is, below any title or comment."""

import csv
import re
from typing import NamedTuple

from harness.base.metrics import RESULT_KEYS, fold
from harness.sources.formats.log import COUNTER_KEYS, ENV_KEYS, MONITOR_KEYS, SEED_KEYS, STEP_KEYS

SEPARATORS = ",;\t|"
WITHIN_LINES = 50
KNOWN = set(map(fold, (*STEP_KEYS, *COUNTER_KEYS, *ENV_KEYS, *SEED_KEYS, *RESULT_KEYS)))
NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.I)


class Header(NamedTuple):
    line: int  # from 0
    separator: str
    names: list[str]

    @property
    def is_data(self) -> bool:
        """Whether the file has no header, so that this is its first row."""
        return all(NUMBER.fullmatch(name) for name in self.names[:2])


def find_header(lines: list[str]) -> Header | None:
    """Of the lines above the first numbers, the widest that has a known name, or else any."""
    candidates: list[Header] = []
    for number, line in enumerate(lines[:WITHIN_LINES]):
        if not line.strip(SEPARATORS + ' "\0') or line.lstrip('"').startswith("#"):
            continue
        separator = max(SEPARATORS, key=re.sub(r'"[^"]*"', "", line).count)
        candidate = Header(number, separator, cells_of(line, separator))
        if candidate.is_data and len(candidate.names) > 1:
            candidates = candidates or [candidate]
            break
        candidates.append(candidate)
        if len(set(candidate.names)) > 3 and _has_known_name(candidate):
            break
    return max(candidates, key=lambda c: (_has_known_name(c), len(set(c.names))), default=None)


def cells_of(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()].replace("\0", "")
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]


def _has_known_name(header: Header) -> bool:
    names = set(map(fold, header.names))
    return bool(names & KNOWN) or names >= set(MONITOR_KEYS)

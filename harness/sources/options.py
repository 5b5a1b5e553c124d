"""How to read a side."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ReadOptions:
    metric: str | None = None  # None: the one that the runs were launched with, else the default
    step_key: str | None = None
    command: str | None = None  # of a tag's stored runs, take those whose command contains this
    cache: Path | None = None  # None: write nothing
    on_progress: Callable[[str, int, int], None] = lambda side, done, total: None

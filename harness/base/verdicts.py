"""The verdicts and their symbols. `curvediff comment` imports these without loading NumPy."""

import re
from typing import Literal

Verdict = Literal[
    "broken", "regression", "changed", "inconclusive", "improvement", "pass", "identical"
]


WORST_FIRST: tuple[Verdict, ...] = (
    "broken", "regression", "changed", "inconclusive", "improvement", "pass", "identical",
)  # fmt: skip


ALARMS: tuple[Verdict, ...] = ("regression", "changed")
PASSES: tuple[Verdict, ...] = ("improvement", "pass", "identical")


# The line of report.md that shows the figure. It is replaced when the report is posted elsewhere.
PICTURE = re.compile(r"^!\[.*\]\(summary\.png\)$", re.MULTILINE)
SYMBOLS = {
    "broken": "✖", "regression": "▼", "changed": "≠", "inconclusive": "?",
    "improvement": "▲", "pass": "✔", "identical": "=", "failed": "✘",
}  # fmt: skip

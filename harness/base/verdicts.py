"""The verdicts, and how a report marks them. A comment needs these without NumPy."""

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


# The line of report.md that whoever posts the text replaces, since the file does not travel.
# The line of report.md that shows its figure. Others replace it where the file cannot be shown.
PICTURE = re.compile(r"^!\[.*\]\(summary\.png\)$", re.MULTILINE)
SYMBOLS = {
    "broken": "✖", "regression": "▼", "changed": "≠", "inconclusive": "?",
    "improvement": "▲", "pass": "✔", "identical": "=", "failed": "✘",
}  # fmt: skip

"""The verdicts, and how a report marks them. A comment needs these without NumPy."""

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
PICTURE = "![Learning curves before and after](summary.png)"
SYMBOLS = {
    "broken": "✖", "regression": "▼", "changed": "≠", "inconclusive": "?",
    "improvement": "▲", "pass": "✔", "identical": "=",
}  # fmt: skip

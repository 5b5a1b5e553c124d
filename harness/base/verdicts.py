"""The verdicts, and how a report marks them. A comment needs these without NumPy."""

from typing import Literal

Verdict = Literal["broken", "regression", "inconclusive", "improvement", "pass", "identical"]


WORST_FIRST: tuple[Verdict, ...] = (
    "broken", "regression", "inconclusive", "improvement", "pass", "identical",
)  # fmt: skip


PASSES: tuple[Verdict, ...] = ("improvement", "pass", "identical")


# The line of report.md that whoever posts the text replaces, since the file does not travel.
PICTURE = "![Learning curves before and after](summary.png)"
SYMBOLS = {
    "broken": "✖", "regression": "▼", "inconclusive": "?",
    "improvement": "▲", "pass": "✔", "identical": "=",
}  # fmt: skip

"""Puts a `Finding` into words.

Each module in `words` has a `WORDS` table. An entry is a function of the finding's facts, or a
template, in which a list stands for a short listing of its items.
"""

from typing import Any

from harness.base.runs import Finding
from harness.base.text import listing
from harness.report.words import commands, evidence, overview, sources, untested

WORDS: dict[str, Any] = {
    **commands.WORDS,
    **evidence.WORDS,
    **overview.WORDS,
    **sources.WORDS,
    **untested.WORDS,
}


def word(finding: Finding) -> str:
    words = WORDS[finding.kind]
    if callable(words):
        return words(**finding.facts)
    facts = finding.facts.items()
    return words.format_map({k: listing(v) if isinstance(v, list) else v for k, v in facts})

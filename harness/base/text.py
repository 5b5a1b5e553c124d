"""Formatting of numbers, lists and long names for people to read."""

import difflib
import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import takewhile


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that is most similar to a word, ignoring case."""
    by_folded = {name.casefold(): name for name in candidates}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.0)
    return by_folded[matches[0]] if matches else None


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Join items with commas. Items beyond the limit become "and N more"."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def ranges(numbers: Iterable[int]) -> str:
    """Format integers as a list of ranges, such as "1-3, 7"."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda item: item[1] - item[0])
    spans = ([number for _, number in run] for _, run in runs)
    return listing((f"{s[0]}-{s[-1]}" if len(s) > 1 else s[0] for s in spans), 30)


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float, sign: str = "") -> str:
    """Format a number with about three digits, using an exponent only for extreme sizes."""
    if abs(value) >= 1e9 or 0 < abs(value) < 1e-3:
        return _with_exponent(value, sign, digits=3)
    return f"{value:{sign},.0f}" if abs(value) >= 99.95 else f"{value + 0.0:{sign}.3g}"


def numbers_apart(first: float, second: float) -> tuple[str, str]:
    """Format two numbers with enough digits to show their difference, up to seven."""
    gap, size = abs(first - second), max(abs(first), abs(second))
    if not 1e-7 * size < gap < 0.02 * size or size >= 1e9:
        return number(first), number(second)
    whole_digits = math.floor(math.log10(size)) + 1
    decimals = max(3 - whole_digits, math.ceil(-math.log10(gap / 2)), 0)
    return f"{first:,.{decimals}f}", f"{second:,.{decimals}f}"


def mean_of(scores: Sequence[float]) -> str:
    """Format the mean of some scores, with enough digits to show how the scores differ."""
    mean = sum(scores) / len(scores)
    return numbers_apart(mean, mean + max(scores) - min(scores))[0]


def percent(share: float, sign: str = "") -> str:
    """Format a fraction as a percentage with two digits, or with one digit below 0.1%."""
    if abs(share) < 1e-6:
        return "0%"
    if abs(share) >= 1000:
        return _with_exponent(100 * share, sign, digits=2) + "%"
    if abs(share) < 0.00095:
        return f"{100 * share:{sign}.1g}%"
    decimals = sum(abs(share) < limit for limit in (0.0995, 0.00995))
    return f"{share:{sign},.{decimals}%}"


def exact_percent(share: float, sign: str = "") -> str:
    """Format a fraction as a percentage without rounding, for a setting or an axis tick."""
    return f"{100 * share:{sign}g}%" if abs(share) > 1e-12 else "0%"


def _with_exponent(value: float, sign: str, digits: int) -> str:
    """Format a number with a compact exponent, such as 2.5e-4 or 1e300."""
    return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{value:{sign}.{digits - 1}e}")


def duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever is easiest to read."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def shorten(text: str, length: int) -> str:
    """Shorten text by removing its middle, because similar names usually differ at their ends."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"


def shorten_apart(names: Sequence[str], length: int) -> list[str]:
    """Shorten several names, while keeping them distinguishable.

    Names that `shorten` would make equal keep the part where they first differ.
    """
    short = [shorten(name, length) for name in names]

    def distinct(name: str, shortened: str) -> str:
        twins = {other for other, s in zip(names, short, strict=True) if s == shortened} - {name}
        if not twins:
            return shortened
        start = max(0, max(_shared_start(name, twin) for twin in twins) - length // 4)
        return f"…{name[start : start + length - 2]}…"

    return list(map(distinct, names, short))


def _shared_start(first: str, second: str) -> int:
    """Return the length of two strings' common prefix."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def wrap(text: str, width: int, lines: int) -> list[str]:
    """Wrap text into at most this many lines, ending with an ellipsis if it was cut."""
    return textwrap.wrap(text, width, max_lines=lines, placeholder=" …", break_on_hyphens=False)

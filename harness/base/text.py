"""Numbers, lists and long names, as a reader wants them."""

import difflib
import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import takewhile


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_folded = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.0)
    return by_folded[matches[0]] if matches else None


def listing(items: Iterable[object], limit: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def ranges(numbers: Iterable[int]) -> str:
    """As in 1-3, 7."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda item: item[1] - item[0])
    spans = ([number for _, number in run] for _, run in runs)
    return listing((f"{s[0]}-{s[-1]}" if len(s) > 1 else s[0] for s in spans), 30)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float, sign: str = "") -> str:
    """About three digits, and never an exponent for a score of ordinary size."""
    if abs(value) >= 1e9 or 0 < abs(value) < 1e-3:
        return _with_exponent(value, sign, digits=3)
    return f"{value:{sign},.0f}" if abs(value) >= 99.95 else f"{value + 0.0:{sign}.3g}"


def numbers_apart(first: float, second: float) -> tuple[str, str]:
    """With the digits that it takes to show their difference, up to seven."""
    gap, size = abs(first - second), max(abs(first), abs(second))
    if not 1e-7 * size < gap < 0.02 * size or size >= 1e9:
        return number(first), number(second)
    whole_digits = math.floor(math.log10(size)) + 1
    decimals = max(3 - whole_digits, math.ceil(-math.log10(gap / 2)), 0)
    return f"{first:,.{decimals}f}", f"{second:,.{decimals}f}"


def mean_of(scores: Sequence[float]) -> str:
    """With the digits in which the scores differ."""
    mean = sum(scores) / len(scores)
    return numbers_apart(mean, mean + max(scores) - min(scores))[0]


def percent(share: float, sign: str = "") -> str:
    """Two digits, or from 0.1% down, one."""
    if abs(share) < 1e-6:
        return "0%"
    if abs(share) >= 1000:
        return _with_exponent(100 * share, sign, digits=2) + "%"
    if abs(share) < 0.00095:
        return f"{100 * share:{sign}.1g}%"
    decimals = sum(abs(share) < limit for limit in (0.0995, 0.00995))
    return f"{share:{sign},.{decimals}%}"


def exact_percent(share: float, sign: str = "") -> str:
    """For a setting, which is shown as it was given, or a tick."""
    return f"{100 * share:{sign}g}%" if abs(share) > 1e-12 else "0%"


def _with_exponent(value: float, sign: str, digits: int) -> str:
    """2.5e-4 and 1e300, as people write them."""
    return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{value:{sign}.{digits - 1}e}")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def shorten(text: str, length: int) -> str:
    """Names differ at their ends, so it is the middle that goes."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"


def shorten_apart(names: Sequence[str], length: int) -> list[str]:
    """Like `shorten`, but names that would come out alike keep the place where they part."""
    short = [shorten(name, length) for name in names]

    def distinct(name: str, shortened: str) -> str:
        twins = {other for other, s in zip(names, short, strict=True) if s == shortened} - {name}
        if not twins:
            return shortened
        start = max(0, max(_shared_start(name, twin) for twin in twins) - length // 4)
        return f"…{name[start : start + length - 2]}…"

    return list(map(distinct, names, short))


def _shared_start(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def wrap(text: str, width: int, lines: int) -> list[str]:
    return textwrap.wrap(text, width, max_lines=lines, placeholder=" …", break_on_hyphens=False)

"""Numbers as a reader wants them."""

import re
from dataclasses import dataclass

from harness.judging import Estimate


def number(value: float, sign: str = "") -> str:
    """About three digits, and never an exponent for a score of ordinary size."""
    if abs(value) >= 1e9 or 0 < abs(value) < 1e-3:
        return _with_exponent(value, sign, digits=3)
    return f"{value:{sign},.0f}" if abs(value) >= 99.95 else f"{value + 0.0:{sign}.3g}"


def percent(share: float, sign: str = "") -> str:
    if abs(share) < 0.0005:
        return "0%"
    if abs(share) >= 1000:
        return _with_exponent(100 * share, sign, digits=2) + "%"
    return f"{share:{sign},.1%}" if abs(share) < 0.0995 else f"{share:{sign},.0%}"


def exact_percent(share: float) -> str:
    """For a setting, which is shown as it was given."""
    return f"{100 * share:g}%"


def _with_exponent(value: float, sign: str, digits: int) -> str:
    """2.5e-4 and 1e300, as people write them."""
    return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{value:{sign}.{digits - 1}e}")


@dataclass(frozen=True)
class Change(Estimate):
    """A change that can be shown: in percent where that means something, else in its units."""

    def show(self, value: float, sign: str = "+") -> str:
        return percent(value / self.scale, sign) if self.scale else number(value, sign)

    @property
    def interval_text(self) -> str:
        return (
            f"{self.show(self.low)} to {self.show(self.high)}"
            if self.has_interval
            else "no interval"
        )

    def __str__(self) -> str:
        return f"{self.show(self.estimate)} ({self.interval_text})"

"""Numbers as a reader wants them."""

from dataclasses import dataclass

from harness.base.text import number, percent
from harness.judging.result import Estimate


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

"""A diff for learning curves: did this change make the agent learn worse?

>>> import curvediff
>>> result = curvediff.check("suite.toml", base="main")
>>> assert result.passed, result.sentence
"""

from typing import TYPE_CHECKING

from harness import __dir__, __getattr__  # noqa: F401

if TYPE_CHECKING:
    from harness import Audit, Comparison, UserError, audit, check, compare, load

__all__ = ["Audit", "Comparison", "UserError", "audit", "check", "compare", "load"]

"""curvediff: did this change make the agent learn worse?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import Audit, Comparison, UserError, audit, check, compare, load

__all__ = ["Audit", "Comparison", "UserError", "audit", "check", "compare", "load"]


def __getattr__(name: str) -> Any:
    # On first use: every command imports this package, and `--help` should not wait for SciPy.
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(importlib.import_module("harness.api"), name)


def __dir__() -> list[str]:
    return __all__

"""curvediff: did this change make the agent learn worse?"""

from typing import TYPE_CHECKING, Any

from harness.errors import UserError

if TYPE_CHECKING:
    from harness.comparison import compare
    from harness.results import Comparison

__all__ = ["Comparison", "UserError", "compare"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    from harness import comparison  # on first use, so that `curvediff --help` loads no NumPy

    return getattr(comparison, name)

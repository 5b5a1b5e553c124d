"""Calls a function on a module as soon as the script has imported it.

The probe patches torch, Gymnasium and other libraries, but must not import them itself: that
would cost seconds, and would come before the script has set its environment variables.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class ImportWatcher:
    """A finder for `sys.meta_path` that leaves the finding to the others."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later_finders if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_notify(module: Any) -> None:
            execute(module)
            for callback in self.callbacks.pop(module.__name__, ()):
                callback(module)

        spec.loader.exec_module = execute_and_notify
        return spec


_watcher = ImportWatcher()


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback` with the named module once it has been imported, or now if it has been."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.callbacks.setdefault(name, []).append(callback)

"""Starts the probe, and then the user's own `sitecustomize`. Any Python must be able to read it."""

import os
import sys

if __name__ == "sitecustomize":
    folder = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info >= (3, 8):  # noqa: UP036
        try:  # noqa: SIM105
            __import__("_curvediff_probe.hooks").hooks.install()
        except Exception:  # the run then counts as unseen
            pass
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)

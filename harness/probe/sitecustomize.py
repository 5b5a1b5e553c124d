"""Start the probe, and then import the user's own `sitecustomize`, if there is one.

Any Python that the command starts imports this file, so it must use only very old syntax.
"""

import os
import sys

if __name__ == "sitecustomize":
    folder = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info >= (3, 8):  # noqa: UP036
        try:  # noqa: SIM105
            __import__("_curvediff_probe.hooks").hooks.install()
        except Exception:  # The run is then reported as having run without the probe.
            pass
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)

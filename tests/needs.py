import os

import pytest


def need(available, what):
    """Skip on a user's machine. CI installs everything, so there it is a failure."""
    if not available:
        (pytest.fail if os.environ.get("TESTS_MUST_RUN") else pytest.skip)(f"needs {what}")

"""Names the line of the script that is responsible for a call."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..hooks import STANDARD_LIBRARY

# A fault in how these are called lies with their caller.
PLUMBING = ("torch", "tensordict", "numpy", "gymnasium", "gym", "accelerate", "typing_extensions")


def calling_frames() -> list[Any]:
    """Return the frames of the script and its RL library, innermost first."""
    frames, frame = [], sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        _, is_installed, within = path.rpartition("-packages/")
        is_standard = not is_installed and path.startswith(STANDARD_LIBRARY)
        if not is_standard and not (is_installed and within.partition("/")[0] in PLUMBING):
            frames.append(frame)
        frame = frame.f_back  # type: ignore[assignment]
    return frames


def calling_line() -> str | None:
    """Return the innermost of those frames as FILE:LINE, with an absolute path."""
    for frame in calling_frames():
        return f"{os.path.abspath(frame.f_code.co_filename)}:{frame.f_lineno}"
    return None

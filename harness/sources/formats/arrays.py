"""Reader for NumPy's .npy files that hold one run's scores, one for each evaluation."""

import re
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.base.metrics import LOWER_IS_BETTER, words_of
from harness.sources.formats.common import (
    LIKE_A_RETURN,
    ROWS,
    AmbiguousStepError,
    ParsedLog,
    Points,
    require_size_limit,
)
from harness.sources.options import ReadOptions
from harness.sources.paths import without_generic_words


def read_array(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read each array as one series, whose step is the position in the array, counted from 1."""
    logs = []
    for path in paths:
        if options.step_key not in (None, ROWS):
            raise AmbiguousStepError(
                f"{path} holds only scores, so it has no column {options.step_key!r} for the "
                "step. Leave out --step-key for this side."
            )
        values = _load_scores(path)
        points = Points(np.arange(1.0, len(values) + 1), values, step_key=ROWS)
        logs.append(ParsedLog(path, dict.fromkeys(_metric_keys(path.stem), points)))
    return logs


def _load_scores(path: Path) -> np.ndarray:
    """Return the file's numbers as a one-dimensional array, or raise if it holds anything else."""
    require_size_limit(path)
    try:
        # A memory map cannot hold Python objects, so nothing is ever unpickled.
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        is_pickled = "objects" in str(error)
        cause = "it holds pickled objects, which are never loaded" if is_pickled else error
        raise UserError(
            f"{path} cannot be read ({cause}). Save it again as an array of numbers."
        ) from None
    if array.dtype.kind not in "biuf":
        raise UserError(f"{path} holds {array.dtype} values. Save it again as an array of numbers.")
    if array.squeeze().ndim > 1:
        raise UserError(
            f"{path} has the shape {array.shape}, and does not say which axis is steps, seeds or "
            "episodes. Save a one-dimensional array for each run, or a CSV with the columns "
            "seed, step and value."
        )
    return np.array(array, float).ravel()


def _metric_keys(stem: str) -> list[str]:
    """Return the metric keys that a file's name gives to its array.

    `TD3_Hopper-v2_0` names a run, so its array is the score, `value`. `entropy` names a metric.
    `returns` names a metric that is also the score.
    """
    names_a_run = bool(re.search(r"\d", stem))
    loss_words = [word for word in words_of(stem) if LOWER_IS_BETTER.search(word)]
    if names_a_run:
        return loss_words[-1:] or ["value"]
    is_score = not loss_words and (LIKE_A_RETURN.search(stem) or not without_generic_words(stem))
    return [stem, "value"] if is_score else [stem]

"""The evaluations.npz of Stable-Baselines3's EvalCallback, under the keys that it logs."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from harness.base.errors import UserError
from harness.sources.formats.log import MAX_BYTES, Log, Points
from harness.sources.options import ReadOptions

ARRAYS = {
    "eval/mean_reward": "results",
    "eval/mean_ep_length": "ep_lengths",
    "eval/success_rate": "successes",
}
UNREADABLE = (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


def read(paths: list[Path], options: ReadOptions) -> list[Log]:
    return [_read_file(path) for path in paths]


def _read_file(path: Path) -> Log:
    log = Log(path)
    try:
        # Unpickling would run whatever code the file holds.
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as arrays:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError("it unpacks to over 2 GiB")
            steps = arrays["timesteps"].astype(float).ravel()
            for key, name in ARRAYS.items():
                try:
                    if name in arrays and len(steps):
                        means = arrays[name].astype(float).reshape(len(steps), -1).mean(1)
                        log.series[key] = Points(steps, means, step_key="timesteps")
                except UNREADABLE as error:
                    log.problems[key] = _unreadable(path, error)
    except UNREADABLE as error:
        raise _unreadable(path, error) from None
    return log


def _unreadable(path: Path, error: Exception) -> UserError:
    cause = "it holds pickled objects, which are never loaded" if "pickle" in str(error) else error
    return UserError(f"{path} cannot be read ({cause}). Save it again as arrays of numbers.")

"""Implement `--seeds`: each seed gets its own run, and can fail without stopping the others."""

import os
import random
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from .cli import ScriptError
from .logs import Diverged, RunLog

MAX_SEEDS = 200  # Each seed keeps a file open, and 256 open files is a common limit.


class SeedLogs:
    """The logs of seeds that train together. `live` has those that have not failed, by index."""

    def __init__(self, logs: Sequence[RunLog]) -> None:
        self.live = dict(enumerate(logs))
        self.seeds = [log.args.seed for log in logs]

    def open(self, envs: VectorEnv, device: torch.device) -> ExitStack:
        with ExitStack() as opened:
            for log in self.live.values():
                opened.enter_context(log.open(envs, device))
            return opened.pop_all()

    def episode(self, step: int, raw_return: float, length: int, index: int) -> None:
        if index in self.live:
            self.live[index].episode(step, raw_return, length)

    def iteration(self, step: int, values: Mapping[str, Any]) -> None:
        """Log one iteration for every live seed, and fail any seed that has diverged.

        Each value is either a list with an element for each seed, or a scalar for all of them.
        """
        for position, (index, log) in enumerate(list(self.live.items())):
            seed_values = {tag: x[index] if isinstance(x, list) else x for tag, x in values.items()}
            log.iteration(step, seed_values, quiet=position > 0)
            try:
                log.require_finite(step, seed_values)
            except Diverged as error:
                if log.alone:
                    raise
                log.fail(str(error))
                del self.live[index]


Train = Callable[[Any, Sequence[RunLog]], None]


def train_in_turn(train_seed: Callable[[Any, RunLog], None], args: Any, script: str) -> Path:
    """Train each seed separately. Return the run's folder or, with `--seeds`, their parent."""
    return train_all(
        lambda seed_args, logs: train_seed(seed_args, logs[0]), args, script, group_size=1
    )


def train_together(train: Callable[[Any, SeedLogs], None], args: Any, script: str) -> Path:
    """Train all seeds in one call. Return the run's folder or, with `--seeds`, their parent."""
    return train_all(
        lambda seed_args, logs: train(seed_args, SeedLogs(logs)), args, script, MAX_SEEDS
    )


def train_all(train: Train, args: Any, script: str, group_size: int) -> Path:
    args.check()
    if not args.seeds:
        log = RunLog(args, script)
        start(train, args, [log])
        return log.folder

    check_seeds(args)
    logs = [RunLog(args, script, seed) for seed in args.seeds]
    for first in range(0, len(logs), group_size):
        train_group(train, args, logs[first : first + group_size])

    failed = [str(log.args.seed) for log in logs if log.failed]
    # Under curvediff, each seed's outcome is read from its folder, and a nonzero exit status would
    # fail all seeds.
    if len(failed) == len(logs) or (failed and "CURVEDIFF_RUN_DIR" not in os.environ):
        raise ScriptError(f"These seeds failed, for the reasons above: {' '.join(failed)}.")
    return logs[0].folder.parent


def check_seeds(args: Any) -> None:
    seeds = args.seeds
    if args.seed != type(args).seed:
        raise ScriptError("--seed and --seeds were both given. Keep one.")
    if min(seeds) < 0 or len(set(seeds)) < len(seeds):
        listed = " ".join(map(str, seeds))
        raise ScriptError(f"--seeds must be 0 or more and all different, not {listed}.")
    if len(seeds) > MAX_SEEDS:
        raise ScriptError(
            f"One process can train at most {MAX_SEEDS} seeds, not {len(seeds)}. Split --seeds."
        )


def start(train: Train, args: Any, logs: Sequence[RunLog]) -> None:
    seed = logs[0].args.seed
    random.seed(seed)
    np.random.seed(seed % 2**32)
    train(replace(args, seed=seed), logs)


def train_group(train: Train, args: Any, logs: Sequence[RunLog]) -> None:
    """Train a group of seeds together, and isolate any seed that raises an exception.

    An exception does not say which seed caused it, so the group is split in half and each half is
    restarted, until the failing seed is alone.
    """
    try:
        return start(train, args, logs)
    except Diverged as error:
        return logs[0].fail(str(error))
    except ScriptError:
        raise  # The settings are wrong, which affects all seeds.
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if len(logs) == 1:
            traceback.print_exc()
            return logs[0].fail(reason)
    print(f"warning: {len(logs)} seeds start again in two halves, after {reason}", file=sys.stderr)
    for log in logs:
        log.discard()
    middle = len(logs) // 2
    train_group(train, args, logs[:middle])
    train_group(train, args, logs[middle:])

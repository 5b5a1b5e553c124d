"""`--seeds`: each seed gets a run of its own, and fails by itself."""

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

MAX_SEEDS = 200  # each keeps a file open, and 256 is a common limit


class SeedLogs:
    """The logs of seeds that train together. `live` has those still going, by index."""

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
        """A value is one for all seeds, or a list. The log of a seed that has diverged ends."""
        for place, (index, log) in enumerate(list(self.live.items())):
            own = {tag: x[index] if isinstance(x, list) else x for tag, x in values.items()}
            log.iteration(step, own, quiet=place > 0)
            try:
                log.require_finite(step, own)
            except Diverged as error:
                if log.alone:
                    raise
                log.fail(str(error))
                del self.live[index]


Train = Callable[[Any, Sequence[RunLog]], None]


def train_in_turn(train_seed: Callable[[Any, RunLog], None], args: Any, script: str) -> Path:
    """Train `args.seed` and return its folder, or `args.seeds` and the folder that holds theirs."""
    return train_all(lambda own, logs: train_seed(own, logs[0]), args, script, group_size=1)


def train_together(train: Callable[[Any, SeedLogs], None], args: Any, script: str) -> Path:
    """The same, in one call of `train`."""
    return train_all(lambda own, logs: train(own, SeedLogs(logs)), args, script, MAX_SEEDS)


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
    # A launcher reads each seed's outcome from its folder, and would take an error for all of them.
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
        raise ScriptError(f"One process takes {MAX_SEEDS} seeds, not {len(seeds)}. Split --seeds.")


def start(train: Train, args: Any, logs: Sequence[RunLog]) -> None:
    seed = logs[0].args.seed
    random.seed(seed)
    np.random.seed(seed % 2**32)
    train(replace(args, seed=seed), logs)


def train_group(train: Train, args: Any, logs: Sequence[RunLog]) -> None:
    """An exception does not say whose it is, so each half starts again until one seed is left."""
    try:
        return start(train, args, logs)
    except Diverged as error:
        return logs[0].fail(str(error))
    except ScriptError:
        raise  # about the settings, which all seeds share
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

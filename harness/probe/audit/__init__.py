"""Runs one experiment of `curvediff audit` inside the script. docs/audit.md describes the method.

The probe only captures. What an experiment shows is decided in `judging/audit/`.

| Part | Modules |
|---|---|
| What the harness asks for, and the files that it gets back | `protocol` |
| Running many experiments for the price of one `import torch` | `fork_server` |
| The episodes that replace the env's own | `recording`, `spaces`, `playback`, `envs` |
| Frozen optimizers, and when to stop | `learner` |
| The gradient of each row of a batch | `layers` |
| Faults that can be seen directly | `optimizers`, `broadcasts`, `discounts` |

Only this module and `fork_server` are loaded when Python starts. The others need NumPy and much of
the standard library, and so wait until the script has imported torch or called an env.
"""

from __future__ import annotations

import os
import sys

from ..env_classes import intercept_env_calls
from ..imports import after_import
from .fork_server import after_importing_torch, can_fork, serve_experiments

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .envs import EnvReplacer
    from .learner import Learner
    from .protocol import Capture

ENV_METHODS = ("step", "reset", "recv")


class AuditProbe:
    """The state of the audit in one process, which learns its experiment as late as possible."""

    def __init__(self, lane: str, supervisor: int, private_folders: list[str]) -> None:
        self.lane, self.supervisor, self.private_folders = lane, supervisor, private_folders
        self.capture: Capture | None = None
        self.envs: EnvReplacer | None = None
        self.learner: Learner | None = None

    def begin_experiment(self) -> Capture:
        if self.capture is None:
            from .protocol import wait_for_experiment

            self.capture = wait_for_experiment(self.lane)
            if self.capture.experiment.seeds_generators:
                from .generators import seed_generators

                seed_generators()
        return self.capture

    def on_imports_done(self) -> None:
        if self.capture is None and can_fork(self.supervisor):
            serve_experiments(self.lane, self.private_folders)  # returns only in a forked child
        self.begin_experiment()

    def on_torch_import(self, torch: Any) -> None:
        try:
            from .learner import Learner
        except ImportError:  # torch works without NumPy, but the audit does not
            return
        self.learner = Learner(torch, self.begin_experiment, lambda: self.envs)

    def on_optax_import(self, optax: Any) -> None:
        def give_up(*arguments: Any, **options: Any) -> None:
            self.begin_experiment().stop("jax")

        optax.apply_updates = give_up

    def on_numba_import(self, numba: Any) -> None:
        # Tianshou compiles its returns anew in every run, which takes longer than the run itself.
        if "tianshou" in sys.modules:
            numba.config.DISABLE_JIT = True

    def on_env_call(self, method: Any, env: Any, arguments: Any, options: Any) -> Any:
        if self.begin_experiment().experiment.is_passive:
            return method(env, *arguments, **options)
        if self.envs is None:
            from .envs import EnvReplacer

            self.envs = EnvReplacer(self.begin_experiment())
        return self.envs.call(method, env, arguments, options)

    def on_fork(self) -> None:
        """Let a worker of a vector env number its envs afresh, outside any call of its parent's."""
        self.envs = None


def install(settings: dict[str, Any], work: str) -> None:
    """Start watching this process.

    `settings` has the `lane` and `run` folders, and the id of the `supervisor`, the process that
    started the command.
    """
    probe = AuditProbe(settings["lane"], settings["supervisor"], [work, settings["run"]])
    intercept_env_calls(ENV_METHODS, probe.on_env_call)
    after_import("torch", probe.on_torch_import)
    after_import("optax", probe.on_optax_import)
    after_import("numba", probe.on_numba_import)
    os.register_at_fork(after_in_child=probe.on_fork)
    if "torch" not in sys.modules:
        after_importing_torch(probe.on_imports_done)

"""Keeps a script in step with its other version. docs/lockstep.md describes the method.

The base reports each env step and each update. The head compares them with its own, and is then
given the base's actions, gradient and weights, so that no difference can grow.

| Part | Modules |
|---|---|
| The typed messages, and their transport | `protocol`, `channel`, `ports` |
| Adapters, which capture and replace a script's state | `*_adapter`, `envs`, `generators` |
| The comparator: pure functions of arrays | `comparator` |
| Which of the base's envs and tensors is which of the head's | `matching`, `timeline` |
| What each side does with an event | `session`, `base`, `head`, `head_envs`, `recorder` |

Only this module and `generators` are loaded when Python starts. The others need NumPy and much
of the standard library, and so wait until the script has imported an env library or a framework.
"""

from __future__ import annotations

import sys

from ..env_classes import intercept_env_calls
from ..imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .protocol import Framework
    from .session import Session

ENV_METHODS = ("step", "step_async", "send", "act", "reset")


class Probe:
    """The state of lockstep in one process. A session starts with the script's first optimizer."""

    def __init__(self, settings: dict[str, Any], reached_lines: list[tuple[str, int]]) -> None:
        self.settings, self.reached_lines = settings, reached_lines
        self.session: Session | None = None
        self.env_adapter: Any = None

    def start_session(self, framework: Framework) -> Session:
        from .base import BaseSession
        from .head import HeadSession
        from .protocol import Plan

        if self.session:
            self.session.stop_script("it has optimizers of both torch and optax")
        session_class = HeadSession if self.settings["role"] == "head" else BaseSession
        plan = Plan(**self.settings["plan"])
        self.session = session_class(self.settings, plan, framework, self.reached_lines)
        self.session.start()
        return self.session

    def on_env_call(self, method: Any, env: Any, arguments: Any, options: Any) -> Any:
        if self.env_adapter is None:
            if "numpy" not in sys.modules:
                return method(env, *arguments, **options)
            from .envs import EnvAdapter

            self.env_adapter = EnvAdapter()
        return self.env_adapter.call(self.session, method, env, arguments, options)

    def on_torch_import(self, optimizer_module: Any) -> None:
        try:
            from .torch_adapter import TorchAdapter
        except ImportError:  # torch works without NumPy, but lockstep does not
            return
        TorchAdapter(sys.modules["torch"], self.start_session).install(optimizer_module)

    def on_distributed_import(self, distributed: Any) -> None:
        from .ports import use_private_ports

        if hasattr(distributed, "TCPStore"):
            prefix = "{channel}/port-of-{role}-".format(**self.settings)
            use_private_ports(distributed.TCPStore, prefix)

    def on_optax_import(self, optax: Any) -> None:
        from .jax_adapter import JaxAdapter

        JaxAdapter(sys.modules["jax"], self.start_session).install(optax)


def install(settings: dict[str, Any], reached_lines: list[tuple[str, int]]) -> None:
    """Start watching this process.

    `settings` has this side's `role` and `folder`, the `channel` folder that both sides share, and
    the fields of the `plan`, which is None if the sides are to run freely. `reached_lines` grows as
    the script first runs each changed line.
    """
    probe = Probe(settings, reached_lines)
    after_import("torch.distributed", probe.on_distributed_import)
    if not settings["plan"]:
        return
    intercept_env_calls(ENV_METHODS, probe.on_env_call)
    after_import("torch.optim.optimizer", probe.on_torch_import)
    after_import("optax", probe.on_optax_import)
    if settings["plan"]["aligns_generators"]:
        from .generators import record_seeding

        record_seeding()

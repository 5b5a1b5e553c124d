"""The adapter for envs: passes the script's calls of `reset` and `step` to the session."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from ..env_classes import InterceptedMethod
from .arrays import pack_leaves

if TYPE_CHECKING:
    from .protocol import Array
    from .session import Session

CALLER_DEPTH = 3  # from `EnvAdapter.call` to the line that called the env


class EnvRecord:
    """One env instance, through whichever wrappers the script reaches it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.steps = 0  # also counted before the session starts, which the sides may do apart
        self.reset_observation: list[Array] | None = None  # until the next step
        self.session_state: Any = None


class EnvCall(NamedTuple):
    env: EnvRecord
    site: str  # the calling line, as FILE:LINE


def pack_results(result: Any) -> list[list[Array]]:
    """Return the arrays that `step` returned, without the infos, which hold clocks."""
    return [pack_leaves(part) for part in result[:-1][:4]] if type(result) is tuple else []


class EnvAdapter:
    def __init__(self) -> None:
        self.records: dict[int, EnvRecord] = {}
        self.envs_seen = 0

    def call(
        self, session: Session | None, method: Any, env: Any, arguments: Any, options: Any
    ) -> Any:
        """Call one of an env's methods.

        Only the outermost call counts, so wrappers and an env's own workers are left alone.
        """
        if session and (session.is_over or session.pid != os.getpid()):
            return method(env, *arguments, **options)
        if session and not session.follows_env_call():
            session = None
        caller = sys._getframe(CALLER_DEPTH)
        site = f"{caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}"
        call = EnvCall(self._record_of(env), site)
        InterceptedMethod.is_suspended = True
        try:
            handle = self._reset if method.__name__ == "reset" else self._step
            return handle(session, call, lambda *a, **o: method(env, *a, **o), arguments, options)
        finally:
            InterceptedMethod.is_suspended = False

    def _record_of(self, env: Any) -> EnvRecord:
        try:
            innermost = env.unwrapped
        except Exception:  # it has no such attribute, or is still being constructed
            innermost = env
        key = id(innermost)
        if key not in self.records:
            self.records[key] = EnvRecord(self.envs_seen)
            self.envs_seen += 1
            with contextlib.suppress(TypeError):
                weakref.finalize(innermost, self.records.pop, key, None).atexit = False
        return self.records[key]

    def _reset(
        self, session: Session | None, call: EnvCall, reset: Any, arguments: Any, options: Any
    ) -> Any:
        if session:
            session.guarded(session.before_reset, call)
        result = reset(*arguments, **options)
        has_info = type(result) is tuple and len(result) == 2 and _is_info(result[1])
        try:
            call.env.reset_observation = pack_leaves(result[0] if has_info else result)
        except Exception:  # it is no array, and there may be no session yet to say so
            call.env.reset_observation = []
        if session:
            session.guarded(session.after_reset, call)
        return result

    def _step(
        self, session: Session | None, call: EnvCall, step: Any, arguments: Any, options: Any
    ) -> Any:
        if not session or not (arguments or options):
            result = step(*arguments, **options)
        else:
            if arguments:
                actions = session.guarded(session.before_step, call, arguments[0])
                arguments = (actions, *arguments[1:])
            else:
                name = next(iter(options))
                options[name] = session.guarded(session.before_step, call, options[name])
            result = step(*arguments, **options)
            session.guarded(session.after_step, call, result)
        call.env.steps += 1
        call.env.reset_observation = None
        return result


def _is_info(value: Any) -> bool:
    infos = value if isinstance(value, (list, tuple)) and value else [value]
    return all(isinstance(info, dict) for info in infos)

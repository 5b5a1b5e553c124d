"""Log which of the changed statements execute, at a bounded cost and invisibly to the script."""

from __future__ import annotations

import sys
from _thread import get_ident
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType, ModuleType
    from typing import Any

    Lines = dict[str, list[tuple[int, int]]]

MONITORING_TOOL = 4  # A tool id that is not reserved for debuggers, coverage or profilers.
# Before Python 3.12, tracing has a budget of call and line events.
MAX_EVENTS = 300_000  # The initial budget, which is also its maximum.
EVENTS_PER_SECOND = 10_000  # The rate at which the budget refills.
EVENTS_PER_IMPORT = 2_000  # Added for each import, so that start-up does not use up the budget.
PAUSE_SECONDS = 1.0  # The shortest pause after the budget has run out.
NEVER = float("inf")


def watcher_for(lines: Lines, log: Callable[..., None]) -> Watcher:
    """Return the cheapest line watcher that this version of Python supports."""
    return (Monitor if hasattr(sys, "monitoring") else Tracer)(lines, log)


class Watcher:
    """Logs the first execution of each watched statement. Subclasses supply the mechanism."""

    def __init__(self, lines: Lines, log: Callable[..., None]) -> None:
        self.log = log
        # The statements that have not run yet. For each file, this maps a line to the first line of
        # its statement.
        self.waiting = {
            name: {line: first for first, last in spans for line in range(first, last + 1)}
            for name, spans in lines.items()
        }
        self.loaded: dict[str, str] = {}  # Maps `co_filename` to the file's path in the project.
        self.paused_until: dict[int, float] = {}  # When each untraced thread may resume tracing.

    def on_load(self, name: str | None, code: CodeType) -> None:
        """Start watching a module that is about to run, if it has watched statements."""
        if name and self.waiting.get(name):
            self.loaded[code.co_filename] = name
            self.watch(code)

    def watch(self, code: CodeType) -> None:
        raise NotImplementedError

    def on_import(self, loader: Any, is_library: bool) -> None:
        """Handle the news that `loader` is about to execute a module."""

    def on_audit_event(self, event: str) -> None:
        """Handle an audit event. This is called in the thread that raised it."""

    def reach(self, code: CodeType, line: int) -> bool:
        """Log that a line ran, and return whether it was in a statement that had not run before."""
        name = self.loaded[code.co_filename]
        if first := self.waiting[name].get(line):
            self.log("line", name, first)
            self.waiting[name] = {n: f for n, f in self.waiting[name].items() if f != first}
        return bool(first)


class Monitor(Watcher):
    """Watches lines with `sys.monitoring` (Python 3.12+), at no cost after a line's first run."""

    monitoring: Any = getattr(sys, "monitoring", None)

    def watch(self, code: CodeType) -> None:
        monitoring, line_event = self.monitoring, self.monitoring.events.LINE
        if monitoring.get_tool(MONITORING_TOOL) != "curvediff":
            monitoring.use_tool_id(MONITORING_TOOL, "curvediff")
            monitoring.register_callback(MONITORING_TOOL, line_event, self.on_line)
        monitoring.set_local_events(MONITORING_TOOL, code, line_event)
        for inner in code.co_consts:
            if isinstance(inner, type(code)):
                self.watch(inner)

    def on_line(self, code: CodeType, line: int) -> Any:
        self.reach(code, line)
        return self.monitoring.DISABLE


class Tracer(Watcher):
    """Watches lines with `sys.settrace`, which slows all Python code while it is on.

    A thread's tracing therefore pauses when the budget of events runs out, and the log then says
    "sampled". Only a thread itself can switch its tracing back on, and interrupting it for that is
    not safe. So it resumes at one of its own audit events, such as opening a file or calling `id`,
    which torch's optimizers do at each step. A loop that raises no audit event stays untraced.
    """

    def __init__(self, lines: Lines, log: Callable[..., None]) -> None:
        super().__init__(lines, log)
        self.lines_of: dict[int, tuple[CodeType, set[int | None]]] = {}
        self.events_left = MAX_EVENTS
        self.refilled_at = monotonic()
        self.traced_threads: set[int] = set()
        # Threads inside the probe's call to `sys.settrace`.
        self.switching_threads: set[int] = set()
        self.get_trace, self.set_trace = sys.gettrace, sys.settrace
        # Patch these even if no line is watched, so that both versions see the same `sys`.
        sys.gettrace, sys.settrace = self.scripts_trace, self.set_scripts_trace

    def scripts_trace(self) -> Any:
        """Replace `sys.gettrace`: return the script's trace function, and hide the probe's."""
        function = self.get_trace()
        return None if getattr(function, "__self__", None) is self else function

    def set_scripts_trace(self, function: Any) -> None:
        """Replace `sys.settrace`: let a debugger or a coverage tool displace the probe's tracer."""
        if getattr(function, "__self__", None) is self:  # `threading` is starting a thread
            self.switch(on=True)
        elif function or self.scripts_trace():
            self.set_trace(function)

    def switch(self, on: bool) -> None:
        """Switch this thread's tracing on or off, unless the script has a tracer of its own."""
        thread = get_ident()
        if self.scripts_trace():
            self.pause(thread)
            return
        (self.traced_threads.add if on else self.traced_threads.discard)(thread)
        self.switching_threads.add(thread)
        try:
            self.set_trace(self.on_call if on else None)
        finally:
            self.switching_threads.discard(thread)

    def pause(self, thread: int) -> None:
        """Record that a thread is untraced, and may miss a line, until it can resume."""
        self.traced_threads.discard(thread)
        if not self.is_done():
            self.paused_until[thread] = monotonic() + PAUSE_SECONDS
            self.log("sampled")

    def resume(self) -> None:
        """Trace this thread, including the functions that it entered while untraced."""
        self.paused_until.pop(get_ident(), None)
        if self.is_done():
            return
        now = monotonic()
        earned = int((now - self.refilled_at) * EVENTS_PER_SECOND)
        self.events_left = min(MAX_EVENTS, max(self.events_left, 0) + earned)
        self.refilled_at = now
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_trace is None and self.awaits(frame.f_code):
                frame.f_trace = self.on_line
            frame = frame.f_back
        self.switch(on=True)

    def watch(self, code: CodeType) -> None:
        import dis  # noqa: F401 - `awaits` needs it, and must not start an import mid-trace
        import threading

        threading.settrace(self.on_call)  # This affects only threads that start later.
        for thread in threading.enumerate():
            if thread.ident and thread.ident not in (get_ident(), *self.traced_threads):
                self.pause(thread.ident)
        self.resume()

    def on_audit_event(self, event: str) -> None:
        if event == "sys.settrace":  # Tracers written in C raise this event too.
            if get_ident() not in self.switching_threads:
                self.pause(get_ident())
        elif self.paused_until.get(get_ident(), NEVER) <= monotonic():
            self.resume()

    def on_import(self, loader: Any, is_library: bool) -> None:
        """Run a library's module untraced, since tracing doubles the time to import torch."""
        if get_ident() not in self.traced_threads:
            return
        self.events_left += EVENTS_PER_IMPORT
        # A loader of this type serves one module only, so no other import is affected.
        if not is_library or type(loader).__name__ != "SourceFileLoader":
            return

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self.switch(on=False)
            try:
                loader.exec_module(module)
            finally:
                self.resume()

        loader.exec_module = exec_module

    def on_call(self, frame: FrameType, event: str, value: object) -> Any:
        self.count_event()
        code = frame.f_code  # Most calls are to other files, so rule those out first.
        return self.on_line if code.co_filename in self.loaded and self.awaits(code) else None

    def on_line(self, frame: FrameType, event: str, value: object) -> Any:
        self.count_event()
        if event == "line" and self.reach(frame.f_code, frame.f_lineno) and self.is_done():
            self.switch(on=False)
        return self.on_line

    def count_event(self) -> None:
        self.events_left -= 1
        if self.events_left <= 0:
            self.switch(on=False)
            self.pause(get_ident())

    def awaits(self, code: CodeType) -> bool:
        """Return whether this function has a watched line that has not run yet."""
        if code.co_filename not in self.loaded:
            return False
        if id(code) not in self.lines_of:  # Keyed by id, since hashing a code object is slow.
            import dis

            self.lines_of[id(code)] = code, {line for _, line in dis.findlinestarts(code)}
        waiting = self.waiting[self.loaded[code.co_filename]]
        return not waiting.keys().isdisjoint(self.lines_of[id(code)][1])

    def is_done(self) -> bool:
        return not any(self.waiting[name] for name in list(self.loaded.values()))

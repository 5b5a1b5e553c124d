"""Logs which of some statements run, at a bounded cost, and unseen by the script."""

from __future__ import annotations

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    Lines = dict[str, list[tuple[int, int]]]

MONITORING_TOOL = 4  # one that no debugger, coverage tool or profiler is assigned
# Before Python 3.12: how many events are traced in full, and then in each sample.
FIRST_EVENTS, SAMPLED_EVENTS = 300_000, 10_000
PAUSE_SECONDS = 0.5


def watcher_for(lines: Lines, log: Callable[..., None]) -> Watcher:
    return (Monitor if hasattr(sys, "monitoring") else Tracer)(lines, log)


class Watcher:
    def __init__(self, lines: Lines, log: Callable[..., None]) -> None:
        self.log = log
        # By file, then by line: the first line of the statement that it is part of.
        self.waiting = {
            name: {line: first for first, last in spans for line in range(first, last + 1)}
            for name, spans in lines.items()
        }
        self.loaded: dict[str, str] = {}  # a file's name in the project, by Python's name for it
        self.own_files: set[str] = set()  # the project's, watched or not

    def on_load(self, name: str | None, code: CodeType) -> None:
        if name:
            self.own_files.add(code.co_filename)
        if name and self.waiting.get(name):
            self.loaded[code.co_filename] = name
            self.watch(code)

    def watch(self, code: CodeType) -> None:
        raise NotImplementedError

    def reach(self, code: CodeType, line: int) -> bool:
        """Whether that was a statement that had yet to run."""
        name = self.loaded[code.co_filename]
        if first := self.waiting[name].get(line):
            self.log("line", name, first)
            self.waiting[name] = {n: f for n, f in self.waiting[name].items() if f != first}
        return bool(first)


class Monitor(Watcher):
    """With `sys.monitoring`, each line is reported once and then costs nothing."""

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
    """`sys.settrace` slows every call, so after a while it is on only for short samples."""

    def __init__(self, lines: Lines, log: Callable[..., None]) -> None:
        super().__init__(lines, log)
        self.lines_of: dict[int, tuple[CodeType, set[int | None]]] = {}
        self.events_left = FIRST_EVENTS
        self.importing: FrameType | None = None  # imports end by themselves, so they are free
        self.is_paused = False
        self.get_trace, self.set_trace = sys.gettrace, sys.settrace
        # On both sides of a check, whether or not this one has a line to watch.
        sys.gettrace, sys.settrace = self.scripts_trace, self.set_scripts_trace
        os.register_at_fork(after_in_child=lambda: self.resume_later() if self.is_paused else None)

    def scripts_trace(self) -> Any:
        function = self.get_trace()
        return None if getattr(function, "__self__", None) is self else function

    def set_scripts_trace(self, function: Any) -> None:
        """A debugger or a coverage tool takes our place."""
        if function and getattr(function, "__self__", None) is not self:
            self.waiting = {name: {} for name in self.waiting}
        if function or self.scripts_trace():
            self.set_trace(function)

    def watch(self, code: CodeType) -> None:
        import threading

        if not self.scripts_trace():
            self.events_left = max(self.events_left, SAMPLED_EVENTS)
            threading.settrace(self.on_call)
            self.set_trace(self.on_call)

    def on_call(self, frame: FrameType, event: str, value: object) -> Any:
        code = frame.f_code
        if code.co_name == "<module>" and code.co_filename not in self.own_files:
            self.skip_import(frame.f_globals.get("__name__"))
        elif self.importing is None:
            if code.co_name == "_find_and_load":
                self.importing, frame.f_trace_lines = frame, False
                return self.on_end_of_import
            self.count_event(frame)
        return self.on_line if code.co_filename in self.loaded and self.awaits(code) else None

    def skip_import(self, module: str | None) -> None:
        """Any trace function doubles the time that torch takes to import, so there is none.

        The end shows when the module's lock is released, which adds no frame to a traceback.
        """
        reference = sys.modules["_frozen_importlib"]._module_locks.get(module)
        lock = reference and reference()
        if not lock or lock.owner != _thread.get_ident() or "release" in vars(lock):
            return

        def release() -> None:
            if lock.count == 1:  # a circular import takes it again
                del lock.release
                if not self.scripts_trace():
                    self.set_trace(self.on_call)
            type(lock).release(lock)

        lock.release = release
        self.set_trace(None)

    def on_end_of_import(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "return":
            self.importing = None
        return self.on_end_of_import

    def on_line(self, frame: FrameType, event: str, value: object) -> Any:
        self.count_event(frame)
        has_reached_one = event == "line" and self.reach(frame.f_code, frame.f_lineno)
        if has_reached_one and self.is_done():
            self.set_trace(None)
            self.importing = None
        return self.on_line

    def awaits(self, code: CodeType) -> bool:
        """Lines are traced only in a function that has one still to run."""
        if id(code) not in self.lines_of:  # by id, since hashing code is slow
            import dis

            self.lines_of[id(code)] = code, {line for _, line in dis.findlinestarts(code)}
        waiting = self.waiting[self.loaded[code.co_filename]]
        return not waiting.keys().isdisjoint(self.lines_of[id(code)][1])

    def is_done(self) -> bool:
        return not any(self.waiting[name] for name in list(self.loaded.values()))

    def count_event(self, frame: FrameType | None) -> None:
        self.events_left -= 1
        if self.is_paused and self.events_left > 0:  # the first event of a sample
            self.is_paused = False
            while frame:  # these may have been entered during the pause
                if frame.f_code.co_filename in self.loaded and self.awaits(frame.f_code):
                    frame.f_trace = self.on_line
                frame = frame.f_back
        elif self.events_left <= 0:
            self.set_trace(None)
            self.importing = None
            if not self.is_paused and not self.is_done():
                self.log("sampled")
                self.is_paused = True
                self.resume_later()

    def resume_later(self) -> None:
        """Only the main thread can switch its own tracing on, so the interpreter is asked to.

        What it is handed is all C, since it runs amid the script's code, and even torch.compile's.
        """
        try:
            import ctypes
            from functools import partial

            def request() -> None:
                time.sleep(PAUSE_SECONDS)
                if not self.is_done():
                    switch_on = partial(any, map(self.set_trace, [self.on_call]))
                    self.request = ctypes.py_object(type("Resume", (), {"__bool__": switch_on})())
                    self.events_left = SAMPLED_EVENTS
                    api = ctypes.pythonapi
                    api.Py_AddPendingCall(api.PyObject_IsTrue, self.request)

            _thread.start_new_thread(request, ())
        except Exception:  # tracing then stays off
            return

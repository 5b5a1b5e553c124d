"""Runs inside a run's own Python, as `sitecustomize`, and logs what the run reads and reaches.

It also sends imports from the working tree to the run's own copy. That Python may be any from 3.8
on and need not have curvediff, and a module imported here would hide a project's of the same name:
so this uses only what every interpreter has loaded already. `observer.py` reads the log.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType, FrameType
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen", HERE + os.sep)
UNINTERESTING = ("/proc/", "/sys/", "/dev/", "<")
# These go through the whole environment, but heed only variables that count in any case, or none
# that could matter. Any other library that does so may be reading the project's settings.
FRAMEWORKS = (
    *("torch", "triton", "jax", "jaxlib", "tensorflow", "numpy", "numba", "ray"),
    *("wandb", "tqdm", "fsspec", "networkx", "rich"),
)
MAX_ENTRIES = 50_000
real_folders: dict[str, str] = {}


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def real_path(path: str) -> str:
    """`os.path.realpath`, for thousands of files in a few folders."""
    folder, name = os.path.split(path)
    if name in ("", ".", "..") or os.path.islink(path):
        return os.path.realpath(path)
    if folder not in real_folders:
        real_folders[folder] = os.path.realpath(folder)
    return os.path.join(real_folders[folder], name)


def below(roots: list[str], path: str) -> str | None:
    """The path from the innermost of these roots that holds it."""
    holders = [root for root in roots if (path + "/").startswith(root + "/")]
    return path[len(max(holders, key=len)) + 1 :] if holders else None


def caller() -> str:
    """Who asked for the call that is being logged: "project", "framework", "library", "python"."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        path = frame.f_code.co_filename
        if is_installed(path):
            package = path.rpartition("-packages/")[2].partition("/")[0]
            return "framework" if package in FRAMEWORKS else "library"
        if not path.startswith(STANDARD_LIBRARY):
            return "project"
        frame = frame.f_back
    return "python"


class Log:
    """Each entry goes out at once, since a process may end without warning."""

    def __init__(self) -> None:
        self.path = os.path.join(HERE, "log")
        self.seen: set[tuple[object, ...]] = set()

    def add(self, *entry: Any) -> None:
        if len(self.seen) > MAX_ENTRIES and entry[0] != "line":
            entry = ("overflow",)
        if entry not in self.seen:
            self.seen.add(entry)
            try:  # opened each time, since a script may close descriptors that it does not know
                file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
                os.write(file, marshal.dumps(entry, 2).hex().encode() + b"\n")
                os.close(file)
            except OSError:
                return

    def add_file(self, kind: str, path: Any) -> None:
        if isinstance(path, int) or path == self.path:
            return
        name = os.fsdecode(path or ".")
        is_standard = name.startswith(STANDARD_LIBRARY) and not is_installed(name)
        if not (is_standard or name.startswith(UNINTERESTING) or "__pycache__" in name):
            self.add(kind, os.path.abspath(name), "python" if kind == "code" else caller())


class OwnCopyFinder:
    """However a module of the working tree was found, the run gets its own version of it."""

    def __init__(self, plan: dict[str, Any], log: Log) -> None:
        self.plan, self.log = plan, log

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if not spec or not spec.has_location or not spec.origin:
            return spec
        if not spec.origin.endswith(".py"):
            self.log.add_file("read", spec.origin)
        own = self.own_copy(real_path(spec.origin))
        if not own:
            return spec
        if not os.path.exists(own):
            raise ModuleNotFoundError(f"{name} does not exist at {self.plan['name']}", name=name)
        return sys.modules["_frozen_importlib_external"].spec_from_file_location(name, own)

    def own_copy(self, path: str) -> str | None:
        inside = below(self.plan["worktrees"], path)
        if inside is None or is_installed(path) or below([self.plan["store"]], path) is not None:
            return None
        own = os.path.join(self.plan["work"], inside)
        return None if real_path(own) == path else own


class LineTracer:
    """Logs the changed statements that run. Tracing is slow, so it ends once they all have."""

    def __init__(self, plan: dict[str, Any], log: Log) -> None:
        self.log, self.work = log, plan["work"]
        # By file, then by line: the first line of the statement that it is part of.
        self.waiting = {
            name: {line: first for first, last in spans for line in range(first, last + 1)}
            for name, spans in plan["lines"].items()
        }
        self.loaded: dict[str, str] = {}  # a file's name in the project, by Python's name for it
        self.lines_of: dict[int, tuple[CodeType, set[int | None]]] = {}

    def on_load(self, code: CodeType) -> None:
        if not self.waiting or is_installed(code.co_filename):
            return
        name = below([self.work], real_path(os.path.abspath(code.co_filename)))
        if name and name in self.waiting:
            self.loaded[code.co_filename] = name
            if not sys.gettrace():  # a debugger or coverage tool keeps its place
                self.set_trace(self.on_call)

    def set_trace(self, function: Any) -> None:
        import threading

        threading.settrace(function)
        sys.settrace(function)

    def on_call(self, frame: FrameType, event: str, value: object) -> Any:
        """Lines are traced only in a function that has a changed one still to run."""
        code = frame.f_code
        if code.co_filename not in self.loaded:
            return None
        if not hasattr(code, "co_lines"):  # before Python 3.10
            return self.on_line
        if id(code) not in self.lines_of:  # by id, since hashing code is slow
            self.lines_of[id(code)] = code, {line for _, _, line in code.co_lines()}
        waiting = self.waiting[self.loaded[code.co_filename]]
        return None if waiting.keys().isdisjoint(self.lines_of[id(code)][1]) else self.on_line

    def on_line(self, frame: FrameType, event: str, value: object) -> Any:
        name = self.loaded.get(frame.f_code.co_filename)
        lines = self.waiting[name] if name else {}
        if event == "line" and (first := lines.get(frame.f_lineno)):
            self.log.add("line", name, first)
            self.waiting[name] = {line: f for line, f in lines.items() if f != first}
            if not any(self.waiting[name] for name in list(self.loaded.values())):
                self.set_trace(None)
        return self.on_line


class WatchedStat:
    """`os.stat`, which `exists` goes through and no audit event covers. It is no function, since
    a class that keeps it as an attribute would make a method of it."""

    def __init__(self, log: Log) -> None:
        self.log, self.stat, self.__name__ = log, os.stat, "stat"

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        try:
            return self.stat(path, **options)
        except FileNotFoundError:
            if caller() == "project":
                self.log.add_file("read", path)
            raise


def with_probe(search_path: str | None) -> str:
    others = [folder for folder in (search_path or "").split(os.pathsep) if folder != HERE]
    return os.pathsep.join([HERE, *others] if search_path else [HERE])


def is_being_compiled() -> bool:
    """torch.compile follows a call into the probe, and cannot compile what that does."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()  # type: ignore[union-attr]


def watch_variables(log: Log) -> None:
    kind: Any = type(os.environ)
    get, put, names = kind.__getitem__, kind.__setitem__, kind.__iter__

    def watched_get(self: Any, name: Any) -> Any:
        if isinstance(name, (str, bytes)) and not is_being_compiled():
            log.add("variable", os.fsdecode(name), caller())
        return get(self, name)

    def watched_put(self: Any, name: Any, value: Any) -> None:
        put(self, name, with_probe(value) if name == "PYTHONPATH" else value)

    def watched_names(self: Any) -> Iterator[Any]:
        log.add("variables", caller())
        return names(self)

    kind.__getitem__, kind.__setitem__, kind.__iter__ = watched_get, watched_put, watched_names


def audit_hook(log: Log, tracer: LineTracer) -> Callable[[str, tuple[Any, ...]], None]:
    def on_open(path: Any, mode: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            log.add_file("read", path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            log.add_file("wrote", path)

    def on_exec(code: Any) -> None:
        if hasattr(code, "co_filename"):
            log.add_file("code", code.co_filename)
            tracer.on_load(code)

    def on_listing(path: Any) -> None:
        if caller() == "project":
            log.add_file("listed", path)

    def on_program(program: object, words: Any, folder: object = None, env: Any = None) -> None:
        if type(env) is dict:
            env["PYTHONPATH"] = with_probe(env.get("PYTHONPATH"))
        if caller() == "project":
            words = words if isinstance(words, (list, tuple)) else [words]
            log.add("program", *map(os.fsdecode, words))

    handlers: dict[str, Callable[..., None]] = {
        "open": on_open,
        "exec": on_exec,
        "os.listdir": on_listing,
        "os.scandir": on_listing,
        "os.rename": lambda source, target, *_: log.add_file("wrote", target),
        "sqlite3.connect": lambda path: log.add_file("read", path),
        "subprocess.Popen": on_program,
        "os.system": lambda command: on_program(None, command),
        "os.exec": lambda program, words, env: on_program(program, words),
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            try:
                handlers[event](*arguments)
            except Exception:  # never the script's problem; its run is only not trusted for reuse
                log.add("overflow")

    return hook


def install() -> None:
    with open(os.path.join(HERE, "plan"), "rb") as file:
        plan = marshal.load(file)
    log = Log()
    log.add("python")
    sys.meta_path.insert(0, OwnCopyFinder(plan, log))
    watch_variables(log)
    stat = WatchedStat(log)
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        functions.update([stat] if os.stat in functions else [])
    os.stat = stat
    sys.addaudithook(audit_hook(log, LineTracer(plan, log)))


def run_users_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if hasattr(sys, "addaudithook"):
        install()
    run_users_sitecustomize()

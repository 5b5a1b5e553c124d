"""Hooks that run inside the training process and log the files and variables that it uses.

They also redirect imports of the user's working tree to the run's own copy of the code.
"""

from __future__ import annotations

import marshal
import os
import sys

from .lines import Watcher, watcher_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import FrameType
    from typing import Any

HERE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen", HERE + os.sep)
# The modules that implement `os.environ`. A read by any other standard module, such as argparse
# reading COLUMNS, is not attributed to the script.
ENVIRON = (os.__file__, sys.modules["_collections_abc"].__file__ or "<", "<frozen", HERE + os.sep)
UNINTERESTING = ("/proc/", "/sys/", "/dev/", "<")
# These libraries iterate over the whole environment, but use only variables that are always tracked
# or that cannot affect training. Any other library that iterates over it may be reading the
# project's settings.
FRAMEWORKS = (
    *("torch", "triton", "jax", "jaxlib", "tensorflow", "numpy", "numba", "ray"),
    *("wandb", "tqdm", "fsspec", "networkx", "rich"),
)
MAX_ENTRIES = 50_000
real_folders: dict[str, str] = {}


def is_installed(path: str) -> bool:
    """Return whether a path belongs to an installed package."""
    return "/site-packages/" in path or "/dist-packages/" in path


def real_path(path: str) -> str:
    """Resolve symlinks like `os.path.realpath`, but faster, by caching the result for folders."""
    folder, name = os.path.split(path)
    if name in ("", ".", "..") or os.path.islink(path):
        return os.path.realpath(path)
    if folder not in real_folders:
        real_folders[folder] = os.path.realpath(folder)
    return os.path.join(real_folders[folder], name)


def below(roots: list[str], path: str) -> str | None:
    """Return a path relative to the innermost root that contains it, or None if none does."""
    containing_roots = [root for root in roots if (path + "/").startswith(root + "/")]
    return path[len(max(containing_roots, key=len)) + 1 :] if containing_roots else None


def caller(passes_through: tuple[str, ...] = STANDARD_LIBRARY) -> str:
    """Classify the code that made the current call: "project", "framework", "library" or "python".

    Frames in the standard modules listed in `passes_through` are skipped.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        path = frame.f_code.co_filename
        if is_installed(path):
            package = path.rpartition("-packages/")[2].partition("/")[0]
            return "framework" if package in FRAMEWORKS else "library"
        if not path.startswith(STANDARD_LIBRARY):
            return "project"
        if not path.startswith(passes_through):
            return "python"
        frame = frame.f_back
    return "python"


class ProbeLog:
    """The probe's log file. Entries are written at once, since the process may die at any time."""

    def __init__(self) -> None:
        self.path = os.path.join(HERE, "log")
        self.seen: set[tuple[object, ...]] = set()
        self.reached: list[tuple[str, int]] = []  # The watched lines, in order of first execution.

    def add(self, *entry: Any) -> None:
        # A subclass of str, such as an enum, could not be marshalled.
        entry = tuple(str.__str__(part) if isinstance(part, str) else part for part in entry)
        if len(self.seen) > MAX_ENTRIES and entry[0] != "line":
            entry = ("overflow",)
        if entry not in self.seen:
            self.seen.add(entry)
            self.reached += [entry[1:]] if entry[0] == "line" else []
            # Reopen the file each time, since a script may close descriptors that it did not open.
            try:
                file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
                os.write(file, marshal.dumps(entry, 2).hex().encode() + b"\n")
                os.close(file)
            except OSError:
                return

    def safely(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a logging function without letting an exception reach the script.

        A failure marks the log as incomplete, which only prevents the run from being reused.
        """
        try:
            function(*arguments)
        except Exception:
            self.add("overflow")

    def add_file(self, kind: str, path: Any) -> None:
        if isinstance(path, int) or path == self.path:
            return
        name = os.fsdecode(path or ".")
        is_standard = name.startswith(STANDARD_LIBRARY) and not is_installed(name)
        if not (is_standard or name.startswith(UNINTERESTING) or "__pycache__" in name):
            self.add(kind, os.path.abspath(name), "python" if kind == "code" else caller())


class OwnCopyFinder:
    """An import finder that replaces modules in the working tree with the run's own copies."""

    def __init__(self, plan: dict[str, Any], log: ProbeLog, lines: Watcher) -> None:
        self.plan, self.log, self.lines = plan, log, lines

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later_finders if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if not spec or not spec.has_location or not spec.origin:
            return spec
        if not spec.origin.endswith(".py"):
            self.log.safely(self.log.add_file, "read", spec.origin)
        origin = real_path(spec.origin)
        own_path = self.own_copy(origin)
        is_library = not own_path and (
            is_installed(origin) or not below([self.plan["work"]], origin)
        )
        self.log.safely(self.lines.on_import, spec.loader, is_library)
        if not own_path:
            return spec
        if not os.path.exists(own_path):
            raise ModuleNotFoundError(f"{name} does not exist at {self.plan['name']}", name=name)
        return sys.modules["_frozen_importlib_external"].spec_from_file_location(name, own_path)

    def own_copy(self, path: str) -> str | None:
        """Return the run's own copy of a module's file, or None if no redirection is needed."""
        # `setup` may have installed the project from the template.
        inside = below([self.plan["template"]], path)
        if inside is None and below([self.plan["store"]], path) is None:
            inside = below(self.plan["worktrees"], path)
        if inside is None or is_installed(path) or below(self.plan["environments"], path):
            return None
        own_path = os.path.join(self.plan["work"], inside)
        return None if real_path(own_path) == path else own_path


class WatchedStat:
    """A replacement for `os.stat` that logs lookups of missing files.

    Checks such as `exists` use `os.stat`, which raises no audit event. This is an object rather
    than a function, because a function stored as a class attribute would become a bound method.
    """

    def __init__(self, log: ProbeLog) -> None:
        self.log, self.stat, self.__name__ = log, os.stat, "stat"

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        try:
            return self.stat(path, **options)
        except FileNotFoundError:
            self.log.safely(self.missed, path)
            raise

    def missed(self, path: Any) -> None:
        self.log.add_file("read" if caller() == "project" else "sought", path)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("__import__('os').stat",)


def with_probe(search_path: str | None) -> str:
    """Return a PYTHONPATH value that has the probe's folder first."""
    others = [folder for folder in (search_path or "").split(os.pathsep) if folder != HERE]
    return os.pathsep.join([HERE, *others] if search_path else [HERE])


def is_being_compiled() -> bool:
    """Return whether torch.compile is tracing this call. It cannot compile the probe's code."""
    compiler = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()  # type: ignore[union-attr]


def watch_variables(log: ProbeLog) -> None:
    """Patch `os.environ` to log reads, writes and iteration, and to keep the probe's path."""
    environ_class: Any = type(os.environ)
    get, put, names = environ_class.__getitem__, environ_class.__setitem__, environ_class.__iter__

    def on_read(name: Any) -> None:
        if isinstance(name, (str, bytes)):
            log.add("variable", os.fsdecode(name), caller(ENVIRON))

    def watched_get(self: Any, name: Any) -> Any:
        if not is_being_compiled():
            log.safely(on_read, name)
        return get(self, name)

    def watched_put(self: Any, name: Any, value: Any) -> None:
        is_search_path = name == "PYTHONPATH" and isinstance(value, str)
        put(self, name, with_probe(value) if is_search_path else value)
        # The value may be a secret that the run prints later.
        log.safely(log.add, "set", name, value)

    def watched_names(self: Any) -> Iterator[Any]:
        log.safely(log.add, "variables", caller())
        return names(self)

    environ_class.__getitem__, environ_class.__setitem__, environ_class.__iter__ = (
        watched_get,
        watched_put,
        watched_names,
    )


def audit_hook(
    log: ProbeLog, plan: dict[str, Any], lines: Watcher
) -> Callable[[str, tuple[Any, ...]], None]:
    """Return a `sys.addaudithook` callback that logs files, loaded code and subprocesses."""

    def on_open(path: Any, mode: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            log.add_file("read", path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            log.add_file("wrote", path)
        if flags & os.O_TRUNC:
            log.add_file("emptied", path)

    def on_exec(code: Any) -> None:
        if hasattr(code, "co_filename"):
            log.add_file("code", code.co_filename)
            if plan["lines"] and not is_installed(code.co_filename):
                path = real_path(os.path.abspath(code.co_filename))
                lines.on_load(below([plan["work"]], path), code)

    def on_listing(path: Any) -> None:
        log.add_file("listed" if caller() == "project" else "sought", path)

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
        "glob.glob": lambda pattern, *_: log.add_file("glob", pattern),
        "pathlib.Path.glob": lambda folder, pattern: log.add_file("glob", folder / pattern),
        "tempfile.mkstemp": lambda path: log.add_file("temporary", path),
        "tempfile.mkdtemp": lambda path: log.add_file("temporary", path),
        "ctypes.dlopen": lambda path: log.add_file("read", path) if "/" in str(path) else None,
        "subprocess.Popen": on_program,
        "os.system": lambda command: on_program(None, command),
        "os.exec": lambda program, words, env: on_program(program, words),
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            log.safely(handlers[event], *arguments)
        # Audit events are frequent, so skip the call for most of them.
        if lines.paused_until or event == "sys.settrace":
            log.safely(lines.on_audit_event, event)

    return hook


def install() -> None:
    """Install all hooks, as directed by the plan file that the supervisor wrote."""
    with open(os.path.join(HERE, "plan"), "rb") as file:
        plan = marshal.load(file)
    log = ProbeLog()
    lines = watcher_for(plan["lines"], log.add)
    sys.meta_path.insert(0, OwnCopyFinder(plan, log, lines))
    watch_variables(log)
    stat = WatchedStat(log)
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        functions.update([stat] if os.stat in functions else [])
    os.stat = stat
    if plan["lockstep"]:
        from . import lockstep

        lockstep.install(plan["lockstep"], log.reached)
        log.add("temporary", plan["lockstep"]["channel"], "python")
    if plan["audit"]:
        from . import audit

        audit.install(plan["audit"], plan["work"])
    sys.addaudithook(audit_hook(log, plan, lines))
    log.add("python")

"""Install the probe in a run, and afterwards turn the probe's log into a `Trace`."""

import contextlib
import fnmatch
import functools
import marshal
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from harness.base import redaction
from harness.base.suite import is_log_name
from harness.probe import hooks
from harness.probe.hooks import below, is_installed, real_path
from harness.store.trace import EXTENSION, Lines, Trace
from harness.workspace.machine import (
    INCIDENTAL_VARIABLES,
    MISSING,
    file_state,
    is_library_cache,
    may_affect_run,
    syntax_hash,
)
from harness.workspace.python import is_python
from harness.workspace.workdir import WorkdirLayout, entry_over, name_of_place, place_in_copy

QUOTED = re.compile(r"""["']([^"'\s]{1,300})["']""")
VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
SHELL_WORD = re.compile(r"[^\s\"'`=:,;()<>|&$]{1,300}")
DOCUMENT_SUFFIXES = (
    ".md",
    ".rst",
)  # Compiled code does not read these, even if the source mentions them.
MAX_SCRIPT_BYTES = 2**20
# These caches are keyed by a hash of the source, so they cannot leak results between versions.
COMPILER_CACHE = re.compile(r"/(torchinductor_[^/]*|\.triton)(/|$)")
# This goes first on the PATH of a wrapper script, which may reset PYTHONPATH and lose the probe.
SHIM = """#!/bin/sh
PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}} exec {python} "$@"
"""


class Observer:
    """Sets up the probe for one run, and interprets what the probe logged.

    Paths are reported as names: relative to the repository's root if they are in the run's copy,
    and absolute otherwise.
    """

    def __init__(
        self, layout: WorkdirLayout, work: Path, store: Path, argv: list[str], lines: Lines
    ):
        self.layout, self.work, self.store = layout, str(work), str(store)
        self.argv, self.lines = argv, lines
        self.folder = work.parent.with_suffix(".probe")
        self.started, self._extras = time.time_ns(), set(layout.extras)
        self.is_installed = False
        self.entries: dict[str, list[tuple]] = defaultdict(list)

    def install(
        self, env: Mapping[str, str], lockstep: dict | None = None, audit: dict | None = None
    ) -> dict[str, str]:
        """Write the probe's files, and return the environment variables that activate it."""
        self.is_installed = True
        shutil.rmtree(self.folder / "bin", ignore_errors=True)
        (self.folder / "bin").mkdir(parents=True)
        if not (package := self.folder / "_curvediff_probe").exists():
            shutil.copytree(Path(hooks.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
            shutil.copy(package / "sitecustomize.py", self.folder)
        layout = self.layout
        plan = {
            "work": self.work,
            "store": self.store,
            "lines": self.lines,
            "template": layout.template,
            "worktrees": layout.worktrees,
            "environments": [f"{layout.origin}/{name}" for name in layout.environments],
            "name": layout.name,
            "lockstep": lockstep,
            "audit": audit,
        }
        (self.folder / "plan").write_bytes(marshal.dumps(plan, 2))
        (self.folder / "log").write_bytes(b"")
        variables = {"PYTHONPATH": str(self.folder)}
        for name in () if is_python(self.argv[0]) else ("python", "python3"):
            if python := shutil.which(name, path=env.get("PATH")):
                shim = self.folder / "bin" / name
                quoted = {"folder": shlex.quote(str(self.folder)), "python": shlex.quote(python)}
                shim.write_text(SHIM.format_map(quoted))
                shim.chmod(0o755)
                variables["PATH"] = str(shim.parent)
        return {k: os.pathsep.join(filter(None, [v, env.get(k)])) for k, v in variables.items()}

    def read_log(self) -> None:
        """Load the probe's log into `entries`, and register any secrets that the run set."""
        if not self.is_installed:
            return
        for line in dict.fromkeys((self.folder / "log").read_bytes().split()):
            try:
                kind, *details = marshal.loads(bytes.fromhex(line.decode()))
            except (ValueError, EOFError, TypeError):  # A kill or a full disk cut the line off.
                kind, details = "overflow", []
            self.entries[kind].append(tuple(details))
        redaction.learn(dict(self.entries["set"]))

    def missed_extras(self) -> list[str]:
        """Return the paths that the run looked for, but that were too large to copy for it."""
        left_out, origin = self.layout.left_out, self.layout.origin
        if not left_out:
            return []
        commands = self._commands()
        self._named_in_commands(commands)
        sought = self._names("read") | self._names("sought")
        sought |= self._names_in(word for text in commands for word in SHELL_WORD.findall(text))
        quoted = self._names_in(self._quoted(self._names("code")))
        sought |= {name for name in quoted if os.path.isfile(f"{origin}/{name}")}
        # A file that the run created itself is output, not a missing input.
        sought = {name for name in sought if not os.path.lexists(self._own_path(name))}
        sought = (sought - self._names("wrote")) | (listed := self._names("listed"))
        missed = {
            entry_over(name, left_out) for name in sought if os.path.lexists(f"{origin}/{name}")
        }
        missed |= {name for name in left_out if name.rpartition("/")[0] in listed}
        missed |= {name for name in left_out if self._was_globbed(name)}
        return sorted(filter(None, missed))

    def appended_logs(self) -> list[str]:
        """Return the log files that were copied with the code and that the run did not truncate."""
        old = (name for name in self.layout.files if is_log_name(name))
        return [name for name in old if name_of_place(name) not in self._names("emptied")]

    def borrowed_file(self) -> str | None:
        """Return a file that the run read from the user's working tree instead of its own copy.

        Only a file whose contents differ between the two counts. Returns None if there is none.
        """
        for kind in ("code", "read"):
            for path, _ in self.entries[kind]:
                real = real_path(path)
                name = None if self._is_in_store(real) else below(self.layout.worktrees, real)
                if not name or is_installed(real) or self._is_in_place(name):
                    continue
                own_state = file_state(self.layout.locate(name))
                # Data that exists only in the working tree is the same for both versions.
                if own_state != file_state(real) and (kind == "code" or own_state != MISSING):
                    return real
        return None

    def trace(self, variables: Mapping[str, str]) -> Trace:
        """Summarize the files, variables, packages and changed lines that the run used.

        `variables` holds the hash of each of the launcher's environment variables.
        """
        ran = self._names("code")
        code = sorted(name for name in ran if not is_installed(name))
        read = ran | self._names("read") | {f"{name}/" for name in self._listed()}
        wrote = self._names("wrote")
        texts = self._commands()
        in_commands = self._named_in_commands(texts)
        # The probe cannot see what compiled code reads, but the calling Python code usually has the
        # path in a string literal.
        quoted = self._quoted(code)
        in_code = {name for word in quoted for name in self._files_named_by(word, or_missing=False)}
        only_named = {
            n for n in in_code - in_commands - read - wrote if not n.endswith(DOCUMENT_SUFFIXES)
        }
        named = (in_commands - read - wrote) | only_named
        read -= {name for name in read if EXTENSION.search(name) and self._was_rebuilt(name)}
        files = {}
        for name in read | {name for name in named if not self._was_changed_during_run(name)}:
            is_unsteady = name not in wrote and self._was_changed_during_run(name)
            files[name] = "unsteady" if is_unsteady else file_state(self.layout.locate(name))
        programs = [self.argv[0], *(words[0] for words in self.entries["program"] if words)]
        probe_started = bool(self.entries["python"])
        every_variable = not probe_started or not all(map(is_python, programs))
        every_variable |= ("project",) in self.entries["variables"]
        every_variable |= ("library",) in self.entries["variables"]
        reached = defaultdict(list)
        for name, line in sorted(self.entries["line"]):
            reached[name].append(line)
        return Trace(
            python_unseen=not probe_started
            and any("python" in text or ".py" in text for text in texts),
            is_complete=self.is_installed and not self.entries["overflow"],
            without_probe=not self.is_installed,
            variables={
                name: variables.get(name)
                for name in self._variable_names(variables, every_variable, quoted)
            },
            every_variable=every_variable,
            files={name: s for name, s in files.items() if name not in wrote or s != MISSING},
            only_named=sorted(only_named),
            code=code,
            wrote={name: name in read for name in self._written_to_shared_folders()},
            traced={name: [first for first, _ in spans] for name, spans in self.lines.items()},
            reached=dict(reached),
            packages=self._imported_packages(read) if probe_started else None,
            untracked=sorted(filter(self._is_untracked, files.keys() - only_named - wrote)),
            was_sampled=bool(self.entries["sampled"]),
            syntax={name: h for name in code if (h := syntax_hash(self.layout.locate(name)))},
        )

    def _variable_names(
        self, present: Mapping[str, str], every_variable: bool, quoted: set[str]
    ) -> set[str]:
        """Return the names of the environment variables that may have affected the run."""
        named_in_source = {
            w for w in quoted if VARIABLE.fullmatch(w) and not INCIDENTAL_VARIABLES.match(w)
        }
        asks_by_name = ("project",) not in self.entries["variables"]
        return (
            named_in_source
            | {name for name in present if may_affect_run(name, every_variable)}
            | {
                name
                for name, caller in self.entries["variable"]
                if caller != "framework"
                if (caller == "project" and asks_by_name) or not INCIDENTAL_VARIABLES.match(name)
            }
        )

    def _names(self, kind: str) -> set[str]:
        """Return the names of the files that the probe logged under one kind of event."""
        return {name for path, _ in self.entries[kind] for name in self._names_of(path)}

    def _names_in(self, words: Iterable[str]) -> set[str]:
        """Interpret words as paths, and return the names of those inside the run's copy."""
        here = os.path.join(self.work, self.layout.directory)
        paths = (os.path.normpath(os.path.join(here, word)) for word in words if "\0" not in word)
        return set(map(name_of_place, filter(None, (below([self.work], path) for path in paths))))

    def _own_path(self, name: str) -> str:
        return f"{self.work}/{place_in_copy(name)}"

    def _was_globbed(self, name: str) -> bool:
        patterns = (pattern for pattern, _ in self.entries["glob"])
        return any(fnmatch.fnmatch(self._own_path(name), pattern) for pattern in patterns)

    def _imported_packages(self, names: Iterable[str]) -> list[str]:
        top_modules = {
            re.split(r"[/.]", n.rpartition("-packages/")[2])[0] for n in names if is_installed(n)
        }
        return sorted(
            {"python", *(p for top in top_modules for p in self.layout.modules.get(top, ()))}
        )

    def _is_untracked(self, name: str) -> bool:
        if os.path.isabs(name) or is_installed(name):
            return not is_installed(name) and not is_library_cache(name)
        return bool(entry_over(name, self._extras))

    def _was_rebuilt(self, name: str) -> bool:
        """Return whether the run rebuilt a file, as `make` does, and so ignored the copied one."""
        if self._is_shared(name) or is_installed(name):
            return False
        return file_state(self._own_path(name)) != file_state(self.layout.locate(name))

    def _commands(self) -> list[str]:
        return [" ".join(words) for words in (self.argv, *self.entries["program"])]

    def _quoted(self, code: Iterable[str]) -> set[str]:
        """Return the short string literals in the project's source files that the run loaded."""
        return {
            w for name in code if not is_installed(name) for w in QUOTED.findall(self._text(name))
        }

    @functools.cached_property
    def _temporary(self) -> set[str]:
        return {form for path, _ in self.entries["temporary"] for form in (path, real_path(path))}

    def _is_in_place(self, name: str) -> bool:
        """Return whether runs use the user's original of this path, rather than a copy."""
        return bool(entry_over(name, [*self.layout.links, *self.layout.environments]))

    def _names_of(self, path: str) -> set[str]:
        """Return the names of a path, both as given and with symlinks resolved.

        Both are recorded, because either the link or its target may change later.
        """
        names = set()
        for form in {path, real_path(path)}:
            name = below([self.work, self.layout.template], form)
            if name is not None:
                names.add(name_of_place(name))
            elif not self._is_in_store(form) and not self._is_scratch(form):
                name = below([self.layout.origin], form)
                names.add(name if name and self._is_in_place(name) else form)
        return {name for name in names if name and ".git" not in name.split("/")}

    def _is_in_store(self, path: str) -> bool:
        return below([self.store], path) is not None

    def _is_scratch(self, path: str) -> bool:
        return bool(entry_over(path, self._temporary) or COMPILER_CACHE.search(path))

    def _is_shared(self, name: str) -> bool:
        return os.path.isabs(name) or bool(entry_over(name, self.layout.links))

    def _listed(self) -> Iterator[str]:
        return (n for n in self._names("listed") if self._is_shared(n) or self._is_untracked(n))

    def _written_to_shared_folders(self) -> set[str]:
        """Return the files that the run wrote outside its own copy, except library caches."""
        return {
            name
            for path, caller in self.entries["wrote"]
            for name in self._names_of(path)
            if self._is_shared(name) and os.path.isfile(self.layout.locate(name))
            if caller == "project" or not is_library_cache(name)
        }

    def _was_changed_during_run(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            mtime = os.stat(self.layout.locate(name)).st_mtime_ns
            return self.started < mtime <= time.time_ns()
        return False

    def _named_in_commands(self, texts: list[str]) -> set[str]:
        """Return the files that shell commands mention, and so may have read.

        Each shell script among those files is appended to `texts`, and is searched in turn.
        """
        named: set[str] = set()
        for text in texts:
            for word in set(SHELL_WORD.findall(text)):
                for name in self._files_named_by(word, or_missing="." in word[1:]) - named:
                    named.add(name)
                    script = self._text(name)
                    if not name.endswith(".py") and (name.endswith(".sh") or script[:2] == "#!"):
                        texts.append(script)
        return named

    def _files_named_by(self, word: str, or_missing: bool) -> set[str]:
        """Return the names of the file that a word refers to, if that file exists.

        With `or_missing`, a path that does not exist counts too.
        """
        path = os.path.normpath(os.path.join(self.work, self.layout.directory, word))
        if "\0" in path or path.startswith(hooks.UNINTERESTING):
            return set()
        is_wanted = os.path.isfile(path) or (or_missing and not os.path.lexists(path))
        return self._names_of(path) if is_wanted else set()

    def _text(self, name: str) -> str:
        with contextlib.suppress(OSError), open(self.layout.locate(name), errors="replace") as file:
            return file.read(MAX_SCRIPT_BYTES)
        return ""

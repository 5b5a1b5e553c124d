"""Puts the probe into a run, and afterwards turns its log into a `Trace`."""

import contextlib
import marshal
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.running import probe
from harness.running.inputs import (
    INCIDENTAL_VARIABLES,
    MISSING,
    counts_unseen,
    file_state,
    is_library_cache,
)
from harness.running.layout import Layout
from harness.running.machine import is_python
from harness.running.probe import below, is_installed, real_path
from harness.running.trace import Lines, Trace

QUOTED = re.compile(r"""["']([^"'\s]{1,300})["']""")
VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
SHELL_WORD = re.compile(r"[^\s\"'`=:,;()<>|&$]{1,300}")
MAX_SCRIPT_BYTES = 2**20
# First on a wrapper's PATH, since the wrapper may reset PYTHONPATH.
SHIM = """#!/bin/sh
PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}} exec {python} "$@"
"""


class Observer:
    def __init__(self, layout: Layout, work: Path, store: Path, argv: list[str], lines: Lines):
        self.layout, self.work, self.store = layout, str(work), str(store)
        self.argv, self.lines = argv, lines
        self.folder = work.with_suffix(".probe")
        self.started = time.time_ns()
        self.entries: dict[str, list[tuple]] = defaultdict(list)

    def install(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that switch the probe on."""
        shutil.rmtree(self.folder / "bin", ignore_errors=True)
        (self.folder / "bin").mkdir(parents=True)
        # With its time, so that the last run's bytecode still holds.
        shutil.copy2(probe.__file__, self.folder / "sitecustomize.py")
        plan = {"work": self.work, "store": self.store, "lines": self.lines}
        plan |= {"worktrees": self.layout.worktrees, "name": self.layout.name}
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
        for line in dict.fromkeys((self.folder / "log").read_bytes().split()):
            try:
                kind, *details = marshal.loads(bytes.fromhex(line.decode()))
            except (ValueError, EOFError, TypeError):  # cut off by a kill or a full disk
                kind, details = "overflow", []
            self.entries[kind].append(tuple(details))

    def borrowed_file(self) -> str | None:
        """A file that the run took from a working tree, although its own version is another."""
        for kind in ("code", "read"):
            for path, _ in self.entries[kind]:
                real = real_path(path)
                name = None if self._is_ours(real) else below(self.layout.worktrees, real)
                if not name or is_installed(real) or self.layout.link_over(name):
                    continue
                own = file_state(self.layout.locate(name))
                # Data that only the working tree has is the same for both sides.
                if own != file_state(real) and (kind == "code" or own != MISSING):
                    return real
        return None

    def trace(self, variables: Mapping[str, str]) -> Trace:
        """`variables` are the states of the launcher's."""
        ran = self._names("code")
        code = sorted(name for name in ran if not is_installed(name))
        read = ran | self._names("read") | {f"{name}/" for name in self._listed()}
        wrote = self._names("wrote")
        texts = [" ".join(words) for words in (self.argv, *self.entries["program"])]
        in_commands = self._named_in_commands(texts)
        # What compiled code reads, the Python around it has usually spelled out.
        quoted = {word for name in code for word in QUOTED.findall(self._text(name))}
        in_code = {name for word in quoted for name in self._files_called(word, or_missing=False)}
        only_named = in_code - in_commands - read - wrote
        named = (in_commands - read - wrote) | only_named

        files = {}
        for name in read | {name for name in named if not self._was_changed_meanwhile(name)}:
            is_unsteady = name not in wrote and self._was_changed_meanwhile(name)
            files[name] = "unsteady" if is_unsteady else file_state(self.layout.locate(name))
        programs = [self.argv[0], *(words[0] for words in self.entries["program"] if words)]
        is_seen = bool(self.entries["python"])
        every_variable = not is_seen or not all(map(is_python, programs))
        every_variable |= ("project",) in self.entries["variables"]
        every_variable |= ("library",) in self.entries["variables"]
        reached = defaultdict(list)
        for name, line in sorted(self.entries["line"]):
            reached[name].append(line)
        return Trace(
            python_unseen=not is_seen and any("python" in text or ".py" in text for text in texts),
            is_complete=not self.entries["overflow"],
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
        )

    def _variable_names(
        self, present: Mapping[str, str], every_variable: bool, quoted: set[str]
    ) -> set[str]:
        spelled_out = {
            w for w in quoted if VARIABLE.fullmatch(w) and not INCIDENTAL_VARIABLES.match(w)
        }
        asks_by_name = ("project",) not in self.entries["variables"]
        return (
            spelled_out
            | {name for name in present if counts_unseen(name, every_variable)}
            | {
                name
                for name, caller in self.entries["variable"]
                if caller != "framework"
                if (caller == "project" and asks_by_name) or not INCIDENTAL_VARIABLES.match(name)
            }
        )

    def _names(self, kind: str) -> set[str]:
        return {name for path, _ in self.entries[kind] for name in self._names_of(path)}

    def _names_of(self, path: str) -> set[str]:
        """As given and with links followed, since either the link or its target may change."""
        names = set()
        for form in {path, real_path(path)}:
            name = below([self.work, self.layout.folder], form)
            if name is not None:
                names.add(name)
            elif not self._is_ours(form):
                name = below([self.layout.origin], form)
                names.add(name if name and self.layout.link_over(name) else form)
        return {name for name in names if name and ".git" not in name.split("/")}

    def _is_ours(self, path: str) -> bool:
        return below([self.store], path) is not None

    def _is_shared(self, name: str) -> bool:
        link = self.layout.link_over(name)
        return os.path.isabs(name) or bool(link and os.path.islink(f"{self.work}/{link}"))

    def _listed(self) -> Iterator[str]:
        return filter(self._is_shared, self._names("listed"))

    def _written_to_shared_folders(self) -> set[str]:
        """But for libraries' own caches."""
        return {
            name
            for path, caller in self.entries["wrote"]
            for name in self._names_of(path)
            if self._is_shared(name) and os.path.exists(self.layout.locate(name))
            if caller == "project" or not is_library_cache(name)
        }

    def _was_changed_meanwhile(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            changed = os.stat(self.layout.locate(name)).st_mtime_ns
            return self.started < changed <= time.time_ns()
        return False

    def _named_in_commands(self, texts: list[str]) -> set[str]:
        """What a shell may have read. The shell scripts among them are added to `texts`."""
        named: set[str] = set()
        for text in texts:
            for word in set(SHELL_WORD.findall(text)):
                for name in self._files_called(word, or_missing="." in word[1:]) - named:
                    named.add(name)
                    script = self._text(name)
                    if not name.endswith(".py") and (name.endswith(".sh") or script[:2] == "#!"):
                        texts.append(script)
        return named

    def _files_called(self, word: str, or_missing: bool) -> set[str]:
        path = os.path.normpath(os.path.join(self.work, self.layout.directory, word))
        if "\0" in path or path.startswith(probe.UNINTERESTING):
            return set()
        is_wanted = os.path.isfile(path) or (or_missing and not os.path.lexists(path))
        return self._names_of(path) if is_wanted else set()

    def _text(self, name: str) -> str:
        with contextlib.suppress(OSError), open(self.layout.locate(name), errors="replace") as file:
            return file.read(MAX_SCRIPT_BYTES)
        return ""

"""Find and inspect the Python that a command uses, and build a private overlay on it."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.base import redaction
from harness.base.errors import UserError

OLDEST_PYTHON = (3, 8)  # The oldest version that the probe supports.
# Options of `uv run` that take the next word as their value, and that its help does not list.
UNLISTED_UV_VALUE_OPTIONS = (
    *("--config-settings", "--max-recursion-depth", "--preview-feature", "--preview-features"),
    *("--python-fetch", "--python-preference", "--torch-backend", "--trusted-host"),
)
# These say how to run the command itself, so they do not apply to a bare Python.
UV_COMMAND_OPTIONS = ("-m", "--module", "-s", "--script", "--gui-script")
# This script runs in the command's Python, where curvediff may not be installed. It avoids
# `dist.metadata`, which also parses each package's description and is several times slower.
INSPECTION_SCRIPT = """
import json, platform, re, sys
packages, editable, modules = {"python": platform.python_version()}, {}, {}
if sys.version_info >= (3, 8):
    import importlib.metadata, urllib.parse
for dist in importlib.metadata.distributions() if sys.version_info >= (3, 8) else ():
    text = dist.read_text("METADATA") or dist.read_text("PKG-INFO") or dist.read_text("") or ""
    about = dict(re.findall(r"(?m)^(Name|Version): *(.*)", text.partition("\\n\\n")[0])[:2])
    name = about.get("Name", "").lower().replace("_", "-")
    packages.setdefault(name, about.get("Version"))
    tops = dist.read_text("top_level.txt") or dist.read_text("RECORD") or name.replace("-", "_")
    for top in set(re.findall(r"(?m)^\\w+(?=$|/|\\.(?:py|so|abi3|cpython))", tops)):
        modules.setdefault(top, []).append(name)
    origin = json.loads(dist.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        editable[name] = urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path)
print(json.dumps({"packages": packages, "editable": editable, "path": sys.path,
                  "executable": sys.executable, "modules": modules}))
"""


@dataclass(frozen=True)
class Python:
    """What an interpreter reports about itself: its packages, its path and its executable."""

    packages: dict[str, str] = field(default_factory=dict)
    editable: dict[str, str] = field(default_factory=dict)  # Each editable package's source folder.
    path: list[str] = field(default_factory=list)
    executable: str = ""
    # For each top-level module, the packages that provide it.
    modules: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_too_old(self) -> bool:
        version = tuple(map(int, re.findall(r"\d+", self.packages.get("python", ""))))
        return bool(version) and version < OLDEST_PYTHON


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program).name))


def uses(tool: str, words: Sequence[str]) -> bool:
    """Return whether a command goes through `TOOL run`, as in `uv run` and `poetry run`."""
    return any(Path(word).name == tool and "run" in words[i:] for i, word in enumerate(words))


def interpreter_of(words: Sequence[str]) -> list[str]:
    """Return the words that start a bare Python in the same environment as this command."""
    if uses("uv", words) or uses("poetry", words):
        start = words.index("run") + 1
        uv = next((word for word in words[:start] if Path(word).name == "uv"), None)
        options, command = _split_options(words[start:], _value_options(uv) if uv else ())
        is_nested = uses("uv", command) or uses("poetry", command)
        python = interpreter_of(command) if is_nested else [*filter(is_python, command[:1])]
        return [*words[:start], *options, *(python or ["python"])]
    for position, word in enumerate(words):
        if is_python(word) and words[position - 1] not in ("--python", "-p"):
            return list(words[: position + 1]) if "run" in words[:position] else [word]
    return ["python3"]


@functools.cache
def _value_options(uv: str) -> frozenset[str]:
    """Ask uv which options of `uv run` take a value, since its releases keep adding some."""
    if not shutil.which(uv):  # the run itself will then say that it is missing
        return frozenset()
    usage = subprocess.run([uv, "run", "--help"], capture_output=True, text=True).stdout
    options = re.findall(r"(?m)^ +(?:(-\w), )?(--[\w-]+) <", usage)
    return frozenset(name for names in options for name in names).union(UNLISTED_UV_VALUE_OPTIONS)


def _split_options(
    words: Sequence[str], value_options: Collection[str]
) -> tuple[list[str], Sequence[str]]:
    """Split what follows `uv run` into the options for the environment, and the command."""
    end = 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        is_cluster = re.fullmatch("-[qvnUms]*.", words[end])  # as in -qp 3.11
        end += 2 if (f"-{words[end][-1]}" if is_cluster else words[end]) in value_options else 1
    options = [
        re.sub("[ms]", "", word) if re.fullmatch("-[qvnUms]+[pwifPC]?", word) else word
        for word in words[:end]
        if word not in UV_COMMAND_OPTIONS
    ]
    return options, words[end + 1 :] if "--" in words[end : end + 1] else words[end:]


def ask_python(interpreter: Sequence[str], env: Mapping[str, str], folder: Path) -> Python:
    """Run an interpreter to learn its packages and its path.

    If it cannot be run, the result is empty, since the command may not use Python at all. A failure
    of `uv run` raises SetupError.
    """
    with contextlib.suppress(OSError, ValueError, IndexError):
        result = _run([*interpreter, "-c", INSPECTION_SCRIPT], env, folder)
        if result.returncode and uses("uv", interpreter):
            raise SetupError(f"`{shlex.join(interpreter)}` fails in a copy of the code:", result)
        return Python(**json.loads(re.findall(r'(?m)^\{.*"packages".*', result.stdout)[-1]))
    return Python()


def poetry_python(poetry: str, env: Mapping[str, str]) -> Path | None:
    """Return the interpreter of Poetry's environment for the current folder, if it has one.

    Poetry picks an environment by the project's path, so in a copy it would create an empty one.
    """
    with contextlib.suppress(OSError, IndexError):
        result = _run([poetry, "env", "info", "--executable"], env, Path.cwd())
        executable = shutil.which(result.stdout.splitlines()[-1])
        return Path(executable) if executable else None
    return None


def is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{marker}") for marker in ("pyvenv.cfg", "conda-meta"))


def make_overlay(executable: str, home: Path, env: Mapping[str, str]) -> bool:
    """Create a virtual environment that sees an interpreter's packages and receives new ones.

    Returns whether it was created.
    """
    python = ask_python([executable], env, home.parent)
    if not python.executable or python.is_too_old:
        return False
    if _run([executable, "-m", "venv", "--without-pip", str(home)], env, home.parent).returncode:
        return False
    sites = [folder for folder in python.path if folder.endswith("-packages")]
    (next(home.glob("lib/*/site-packages")) / "_users_environment.pth").write_text(
        "".join(f"import site; site.addsitedir({folder!a})\n" for folder in sites)
    )
    scripts = Path(python.executable).parent
    for script in scripts.glob("*" if is_environment(str(scripts.parent)) else "pip*"):
        if not (home / "bin" / script.name).exists() and _is_python_script(script):
            write_forwarder(home / "bin" / script.name, home / "bin" / "python", script)
    return True


def make_stand_in(destination: Path, environment: Path, overlay: Path) -> None:
    """Create a substitute for a user's virtual environment, inside a copy of the code.

    It has only a `bin` folder, whose scripts forward to the overlay where possible.
    """
    (destination / "bin").mkdir(parents=True)
    for program in (environment / "bin").glob("*"):
        private = overlay / "bin" / program.name
        if program.name.startswith("activate") and private.exists():
            shutil.copy(private, destination / "bin")
        elif os.access(program, os.X_OK):
            write_forwarder(
                destination / "bin" / program.name, private if private.exists() else program
            )


def write_forwarder(path: Path, *command: Path) -> None:
    """Write a shell script that runs `command` with the script's own arguments."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def _is_python_script(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(re.match(rb"#!(/bin/sh\n'" rb"''exec' )?[^\n]*python", file.read(1024)))
    return False


class SetupError(UserError):
    """A command that prepares a copy failed. The message ends with the command's last output."""

    def __init__(self, message: str, result: subprocess.CompletedProcess[str]) -> None:
        super().__init__(redaction.redact("\n".join([message, *result.stdout.splitlines()[-15:]])))


def run_setup(command: str, env: Mapping[str, str], folder: Path, version: str) -> None:
    result = _run(["sh", "-c", command], env, folder)
    if result.returncode:
        raise SetupError(
            f"The set-up command failed with exit status {result.returncode} for {version}. "
            f"Correct the suite's `setup`: {command}",
            result,
        )


def _run(argv: list[str], env: Mapping[str, str], folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        argv, cwd=folder, env=env, errors="replace",
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip

"""The environment variables and the Python environment of one version of the code.

Packages that a version installs go into its overlay: a private virtual environment that also sees
all of the user's packages. The user's own environment is never modified.
"""

import functools
import importlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from harness.base.files import digest
from harness.base.git import GIT_LOCATION
from harness.base.suite import Suite
from harness.store.store import Store
from harness.workspace.extras import names_in
from harness.workspace.python import (
    Python,
    ask_python,
    interpreter_of,
    is_python,
    make_overlay,
    poetry_python,
    run_setup,
    uses,
)


class Environment:
    """Builds the variables under which one version's `setup` and runs are executed."""

    def __init__(self, suite: Suite, origin: Path, home: Path, store: Store) -> None:
        self.origin, self.home, self.store = origin, home, store
        self.commands = [case.words for case in suite.cases().values()]
        # Overrides for `setup` and the runs. An empty value unsets a variable.
        self.variables = suite.variables | {
            "PATH": search_path(suite.variables.get("PATH"), [Path.cwd(), origin]),
            "GIT_CEILING_DIRECTORIES": str(store.root),
            **dict.fromkeys(filter(GIT_LOCATION.match, os.environ), ""),
        }
        if suite.python:
            self._activate(Path(suite.python).parent.parent, is_private=False)

    def set_up(self, command: str, folder: Path, version: str) -> None:
        """Run the `setup` command, and activate the environment that it installed packages into.

        That environment is the overlay, unless the command creates a `.venv` of its own.
        """
        overlay, local_venv = self._overlay, folder / ".venv"
        overlay_files, had_local_venv = names_in(overlay), local_venv.exists()
        env = self._all_variables() | {"CURVEDIFF_CACHE": str(self.store.cache)}
        env |= {"PATH": f"{overlay / 'bin'}{os.pathsep}{env['PATH']}"}
        env |= {"POETRY_VIRTUALENVS_IN_PROJECT": "true"}
        env = {k: v for k, v in env.items() if k not in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")}
        run_setup(command, env, folder, version)
        if not had_local_venv and (local_venv / "bin").is_dir():
            self._activate(local_venv)
        elif names_in(overlay) != overlay_files:
            self._activate(overlay)

    def enter(self, folder: Path, relocate: Callable[[str], str]) -> Python:
        """Point uv and Poetry at the overlay, and return a description of the command's Python."""
        uses_uv = any(uses("uv", words) for words in self.commands)
        if "UV_PROJECT_ENVIRONMENT" not in self.variables:  # It is set if `setup` made a .venv.
            # Set this even if the command does not use uv, since a shell script may start it.
            self.variables["UV_PROJECT_ENVIRONMENT"] = str(self.overlay_of(self._uv_python))
            if uses_uv or self._poetry_python:
                self.variables["VIRTUAL_ENV"] = str(self._overlay)
        interpreters = dict.fromkeys(
            tuple(map(relocate, interpreter_of(words)))
            for words in (self.commands if uses_uv else self.commands[:1])
        )
        pythons = [
            ask_python(interpreter, self._all_variables(), folder) for interpreter in interpreters
        ]
        if uses_uv:  # Querying through uv has already installed this version's dependencies.
            self.variables["UV_NO_SYNC"] = "1"
        return pythons[0]

    @functools.cached_property
    def _uv_python(self) -> Path | None:
        name = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
        pythons = (root / name / "bin/python" for root in (Path.cwd(), self.origin))
        return next(filter(Path.exists, pythons), None)

    @functools.cached_property
    def _poetry_python(self) -> Path | None:
        words = [word for command in self.commands for word in command]
        poetry = next((word for word in words if Path(word).name == "poetry"), None)
        may_use_poetry = Path("poetry.lock").exists() and not is_python(words[0])
        return (
            poetry_python(poetry or "poetry", self._all_variables())
            if poetry or may_use_poetry
            else None
        )

    @functools.cached_property
    def _project_python(self) -> Path | None:
        """The interpreter that the user's command would use if it ran without curvediff."""
        if any(uses("uv", words) for words in self.commands):
            return self._uv_python
        path = self.variables["PATH"]
        on_path = shutil.which("python", path=path) or shutil.which("python3", path=path)
        return self._poetry_python or (Path(on_path) if on_path else None)

    @property
    def _overlay(self) -> Path:
        return self.overlay_of(self._project_python)

    def overlay_of(self, python: Path | None) -> Path:
        """Return the folder of an interpreter's overlay, creating the overlay if necessary.

        The project's overlay is named `.venv` and lies just above the copy, so that uv finds it
        before the user's environment when it searches upward.
        """
        home = self.home / (".venv" if python == self._project_python else digest(python))
        if python and not home.exists():
            make_overlay(str(python), home, self._all_variables())
        return home

    def _activate(self, environment: Path, is_private: bool = True) -> None:
        self.variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{self.variables['PATH']}"
        self.variables["VIRTUAL_ENV"] = str(environment)
        if is_private:
            self.variables["UV_PROJECT_ENVIRONMENT"] = str(environment)

    def _all_variables(self) -> dict[str, str]:
        return {name: value for name, value in (os.environ | self.variables).items() if value}


def search_path(path: str | None, project: list[Path]) -> str:
    """Return a PATH on which `python` is the project's, even if its environment is not active."""
    folders = (path or os.environ.get("PATH", os.defpath)).split(os.pathsep)
    own_bin = Path(sys.executable).parent
    if "VIRTUAL_ENV" in os.environ or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base":
        prepended = []
    elif sys.prefix != sys.base_prefix and not _is_isolated(project):
        prepended = [own_bin]
    else:
        prepended = [root / name / "bin" for root in project for name in (".venv", "venv")]
        prepended = [folder for folder in prepended if (folder / "python").exists()][:1]
    if _is_isolated(project) and Path(os.environ.get("VIRTUAL_ENV", "/")) != Path(sys.prefix):
        folders = [folder for folder in folders if Path(folder).resolve() != own_bin.resolve()]
    return os.pathsep.join([*map(str, prepended), *folders])


def _is_isolated(project: list[Path]) -> bool:
    """Return whether curvediff is installed in a virtual environment of its own, as by pipx."""
    home = Path(sys.prefix)
    if any((home / marker).exists() for marker in ("pipx_metadata.json", "uv-receipt.toml")):
        return True
    is_project_venv = any(home == root / name for root in project for name in (".venv", "venv"))
    has_ml_library = any(
        map(importlib.util.find_spec, ("torch", "jax", "tensorflow", "gymnasium", "gym"))
    )
    return sys.prefix != sys.base_prefix and not is_project_venv and not has_ml_library

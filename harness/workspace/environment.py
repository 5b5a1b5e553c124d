"""The variables and the Python environment of one side. What it installs stays its own."""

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
    poetrys_python,
    run_setup,
    uses,
)


class Environment:
    def __init__(self, suite: Suite, origin: Path, home: Path, store: Store) -> None:
        self.origin, self.home, self.store = origin, home, store
        self.commands = [case.words for case in suite.cases().values()]
        # For the set-up and the runs. An empty value unsets a variable.
        self.variables = suite.variables | {
            "PATH": search_path(suite.variables.get("PATH"), [Path.cwd(), origin]),
            "GIT_CEILING_DIRECTORIES": str(store.root),
            **dict.fromkeys(filter(GIT_LOCATION.match, os.environ), ""),
        }
        if suite.python:
            self._activate(Path(suite.python).parent.parent, is_private=False)

    def set_up(self, command: str, folder: Path, version: str) -> None:
        """What it installs goes to the overlay, or to a .venv that it makes."""
        overlay, own = self._overlay, folder / ".venv"
        installed, had_one = names_in(overlay), own.exists()
        env = self._all_variables() | {"CURVEDIFF_CACHE": str(self.store.cache)}
        env |= {"PATH": f"{overlay / 'bin'}{os.pathsep}{env['PATH']}"}
        env |= {"POETRY_VIRTUALENVS_IN_PROJECT": "true"}
        env = {k: v for k, v in env.items() if k not in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")}
        run_setup(command, env, folder, version)
        if not had_one and (own / "bin").is_dir():
            self._activate(own)
        elif names_in(overlay) != installed:
            self._activate(overlay)

    def enter(self, folder: Path, relocate: Callable[[str], str]) -> Python:
        """Point uv and Poetry away from the user's environment, and ask the command's Python."""
        uses_uv = any(uses("uv", words) for words in self.commands)
        if "UV_PROJECT_ENVIRONMENT" not in self.variables:  # or `setup` has made one
            # A script of the project may start either tool too.
            self.variables["UV_PROJECT_ENVIRONMENT"] = str(self.overlay_of(self._uv_python))
            if uses_uv or self._poetrys_python:
                self.variables["VIRTUAL_ENV"] = str(self._overlay)
        interpreters = dict.fromkeys(
            tuple(map(relocate, interpreter_of(words)))
            for words in (self.commands if uses_uv else self.commands[:1])
        )
        pythons = [
            ask_python(interpreter, self._all_variables(), folder) for interpreter in interpreters
        ]
        if uses_uv:  # asking has installed this side's dependencies
            self.variables["UV_NO_SYNC"] = "1"
        return pythons[0]

    @functools.cached_property
    def _uv_python(self) -> Path | None:
        name = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
        pythons = (root / name / "bin/python" for root in (Path.cwd(), self.origin))
        return next(filter(Path.exists, pythons), None)

    @functools.cached_property
    def _poetrys_python(self) -> Path | None:
        words = [word for command in self.commands for word in command]
        poetry = next((word for word in words if Path(word).name == "poetry"), None)
        may_start_it = Path("poetry.lock").exists() and not is_python(words[0])
        return (
            poetrys_python(poetry or "poetry", self._all_variables())
            if poetry or may_start_it
            else None
        )

    @functools.cached_property
    def _project_python(self) -> Path | None:
        """That of the environment in which the user's own command would run."""
        if any(uses("uv", words) for words in self.commands):
            return self._uv_python
        path = self.variables["PATH"]
        found = shutil.which("python", path=path) or shutil.which("python3", path=path)
        return self._poetrys_python or (Path(found) if found else None)

    @property
    def _overlay(self) -> Path:
        return self.overlay_of(self._project_python)

    def overlay_of(self, python: Path | None) -> Path:
        """The project's lies where uv, looking upward from a copy, meets it before the user's."""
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
    """PATH for a command, so that `python` is the user's, whether or not it is activated."""
    folders = (path or os.environ.get("PATH", os.defpath)).split(os.pathsep)
    own = Path(sys.executable).parent
    if "VIRTUAL_ENV" in os.environ or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base":
        first = []
    elif sys.prefix != sys.base_prefix and not _is_isolated(project):
        first = [own]
    else:
        first = [root / name / "bin" for root in project for name in (".venv", "venv")]
        first = [folder for folder in first if (folder / "python").exists()][:1]
    if _is_isolated(project) and Path(os.environ.get("VIRTUAL_ENV", "/")) != Path(sys.prefix):
        folders = [folder for folder in folders if Path(folder).resolve() != own.resolve()]
    return os.pathsep.join([*map(str, first), *folders])


def _is_isolated(project: list[Path]) -> bool:
    """Whether curvediff's virtual environment is its own, and not one that trains anything."""
    home = Path(sys.prefix)
    if any((home / marker).exists() for marker in ("pipx_metadata.json", "uv-receipt.toml")):
        return True
    is_projects = any(home == root / name for root in project for name in (".venv", "venv"))
    trains = any(map(importlib.util.find_spec, ("torch", "jax", "tensorflow", "gymnasium", "gym")))
    return sys.prefix != sys.base_prefix and not is_projects and not trains

"""The two distributions as users get them. The tests marked `installs` download packages."""

import json
import os
import pydoc
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import tomllib

import curvediff
import harness
from tests.harness.project import Project, git, report

ROOT = Path(__file__).parents[1]
PUBLIC = ["Comparison", "UserError", "check", "compare", "load"]
TRAINING = {"torch", "gymnasium", "stable-baselines3", "wandb"}
# The trainer says which environment ran it, and fails unless that has the user's own package.
NOTE_PYTHON = "import sys, users_package; (control / 'prefix').write_text(sys.prefix)"


def run(*command, expect=0, **variables):
    """As from a new shell: nothing is activated, and this checkout is on no path."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("VIRTUAL_ENV", "CONDA_DEFAULT_ENV", "PYTHONPATH")
    }
    done = subprocess.run(
        list(map(str, command)),
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout


@pytest.mark.parametrize("package", [curvediff, harness])
def test_the_api_shows_in_dir_and_help(package):
    assert set(PUBLIC) <= set(dir(package))
    shown = pydoc.plain(pydoc.render_doc(package))
    for name in PUBLIC:
        assert getattr(package, name).__doc__.splitlines()[0] in shown


def test_core_needs_what_the_whole_does_but_for_training_and_wandb():
    whole, core = (
        tomllib.loads((ROOT / f / "pyproject.toml").read_text())["project"] for f in (".", "core")
    )
    assert core["version"] == whole["version"]
    differing = {*whole["dependencies"]} ^ {*core["dependencies"]}
    assert {line.partition(">")[0] for line in differing} == {*TRAINING, "threadpoolctl", "tyro"}


def built_wheel(source, folder):
    """By way of the sdist, which therefore has to be complete too."""
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def assert_ships(wheel, *packages):
    tracked = git("-C", ROOT, "ls-files", *packages).splitlines()
    names = zipfile.ZipFile(wheel).namelist()
    assert set(tracked) <= set(names)
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == set(packages)
    assert any(name.endswith("/LICENSE") for name in names)


def assert_checks_with_the_users_python(program, tmp_path, monkeypatch):
    control = tmp_path / "control"
    control.mkdir()
    monkeypatch.setenv("TRAINER_CONTROL", str(control))
    project = Project(control)
    project.hook(NOTE_PYTHON)
    project.edit(LEVEL=50)

    def check(home, **variables):
        venv.create(home)
        (home / ".gitignore").write_text("*")
        (next(home.glob("lib/*/site-packages")) / "users_package.py").touch()
        arguments = ("check", "suite.toml", "--base", "main", "--out", "out")
        run(
            program,
            *arguments,
            expect=1,
            CURVEDIFF_STORE=f"{tmp_path / home.name}-runs",
            **variables,
        )
        assert report()["verdict"] == "regression"
        assert Path((control / "prefix").read_text()) == home

    own, rest = program.resolve().parent, os.environ["PATH"]
    on_path, activated = tmp_path / "on-path", tmp_path / "activated"
    check(on_path, PATH=f"{own}:{on_path / 'bin'}:{rest}")
    check(Path.cwd() / ".venv", PATH=f"{own}:{rest}")
    check(activated, PATH=f"{activated / 'bin'}:{own}:{rest}", VIRTUAL_ENV=activated)

    assert "pip install" in run(program, "demo", expect=2)
    assert "`wandb` extra" in run(program, "launch", "suite.toml", "--track", expect=2)


@pytest.mark.installs
def test_core_from_a_wheel(tmp_path, monkeypatch):
    wheel = built_wheel(ROOT / "core", tmp_path / "dist")
    assert_ships(wheel, "curvediff", "harness")
    venv.create(tmp_path / "core")
    python = tmp_path / "core/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", wheel)
    listed = run(*pip, "list", "--format=json", "--disable-pip-version-check").splitlines()[-1]
    installed = {package["name"].replace("_", "-") for package in json.loads(listed)}
    assert "numpy" in installed
    assert not installed & TRAINING

    assert_checks_with_the_users_python(python.with_name("curvediff"), tmp_path, monkeypatch)

    Path("typed.py").write_text("import curvediff\nreveal_type(curvediff.compare('a', 'b').passed)")
    typed = run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py")
    assert 'bool"' in typed


@pytest.mark.installs
def test_core_with_pipx_from_a_git_url(tmp_path, monkeypatch):
    places = {f"PIPX_{name}": tmp_path / name for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    url = f"git+{ROOT.as_uri()}#subdirectory=core"
    run(sys.executable, "-m", "pipx", "install", url, **places)
    assert_checks_with_the_users_python(tmp_path / "BIN_DIR/curvediff", tmp_path, monkeypatch)


@pytest.mark.installs
def test_the_whole_ships_the_scripts_too(tmp_path):
    wheel = built_wheel(ROOT, tmp_path / "dist")
    assert_ships(wheel, "curvediff", "harness", "single_file_algos")

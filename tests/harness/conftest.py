import sys
from pathlib import Path

import pytest

from tests.harness.project import Project

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def this_checkout(isolated, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """In a folder with a space and an accent, as is every test that uses it."""
    control, home = tmp_path / "control", tmp_path / "mon projet é"
    control.mkdir()
    home.mkdir()
    monkeypatch.setenv("TRAINER_CONTROL", str(control))
    monkeypatch.chdir(home)
    yield Project(control)
    (control / "hold").unlink(missing_ok=True)

import gc
import os

import pytest


def pytest_collection_finish():
    gc.freeze()  # or each full collection, in every forked child too, walks all of torch


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has a folder of its own, and none of the developer's accounts or settings."""
    for name in list(os.environ):
        ours = name.startswith(("WANDB_", "CURVEDIFF_", "GITHUB_", "GH_", "GIT_", "SLURM_"))
        ours |= name.startswith("MLFLOW_")
        if ours or name.endswith("_NUM_THREADS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

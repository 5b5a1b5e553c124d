"""What a run ran on: the hardware, and the packages of the Python that its command starts."""

import functools
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from harness.base.files import digest
from harness.running.inputs import INCIDENTAL_VARIABLES

# Runs in the command's Python, which need not have curvediff. `dist.metadata` would parse every
# package's description too, at several times the cost.
PROBE = """
import importlib.metadata, json, platform, re, sys, urllib.parse
packages, editable = {"python": platform.python_version()}, {}
for dist in importlib.metadata.distributions():
    text = dist.read_text("METADATA") or dist.read_text("PKG-INFO") or dist.read_text("") or ""
    about = dict(re.findall(r"(?m)^(Name|Version): *(.*)", text.partition("\\n\\n")[0])[:2])
    name = about.get("Name", "").lower().replace("_", "-")
    packages.setdefault(name, about.get("Version"))
    origin = json.loads(dist.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        editable[name] = urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path)
print(json.dumps({"packages": packages, "editable": editable, "path": sys.path}))
"""


@dataclass(frozen=True)
class Python:
    packages: dict[str, str] = field(default_factory=dict)
    editable: dict[str, str] = field(default_factory=dict)  # package -> its project's folder
    path: list[str] = field(default_factory=list)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    gpus = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        gpus = answer.stdout.splitlines() if answer.returncode == 0 else []
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.processor(),
        "gpu": ", ".join(sorted(set(gpus))) or "none",
        "cores": cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }


def kind(hardware: Mapping[str, Any]) -> list[object]:
    """Machines of one kind can be expected to do the same arithmetic."""
    return [hardware.get(key) for key in ("system", "cpu", "gpu")]


def variables_hash() -> str:
    return digest(sorted(v for v in os.environ.items() if not INCIDENTAL_VARIABLES.match(v[0])))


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


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program).name))


def probe_python(words: list[str], path: str, directory: Path) -> Python:
    """Ask the command's Python what it has. A command with no Python to ask has no packages."""
    interpreter = ["python3"]
    for position, word in enumerate(words):
        if is_python(word):
            through_tool = "run" in words[:position]  # uv run, poetry run, conda run
            interpreter = words[: position + 1] if through_tool else [word]
            break
    try:
        answer = subprocess.run(
            [*interpreter, "-c", PROBE],
            cwd=directory,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        return Python(**json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError):
        return Python()

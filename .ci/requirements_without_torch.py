"""Print the project's requirements, with Procgen and the test tools, but not torch or its users."""

from pathlib import Path

import tomllib

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (
    *project["dependencies"],
    *extras["procgen"],
    *extras["video"],
    *extras["test"],
):
    if not requirement.startswith(("torch", "stable-baselines3", "curvediff")):
        print(requirement)

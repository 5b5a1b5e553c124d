"""Check that each side ran with the package versions that its own dependency files require."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.base.findings import Finding, RequirementsNotInstalled
from harness.base.suite import path_matcher
from harness.base.suite_file import tomllib
from harness.workspace.checkout import Checkout

DEPENDENCY_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "**/requirements/*.txt"),
    *("constraints*.txt", "environment*.y*ml", "Pipfile", "*.lock", "pylock*.toml"),
)


QUOTED = re.compile(r""""([^"\n]+)"|'([^'\n]+)'""")
PINNED_BY_CONDA = re.compile(r"^([\w.-]+)=([\d.]+).*")


def uninstalled_requirements(
    checkouts: tuple[Checkout, Checkout],
    changed_files: list[str],
    imported: Collection[str],
    installed: tuple[Mapping[str, str], Mapping[str, str]],
) -> list[Finding]:
    """Return a finding if a changed requirement of an imported package was not met on both sides.

    `installed` has the package versions of the base's runs, and then of the head's.
    """
    files = list(filter(path_matcher(DEPENDENCY_FILES), changed_files))
    old, new = (_requirements(side.snapshot.folder, files) for side in checkouts)
    unmet = []
    for package in imported:
        name = canonicalize_name(package)
        if old[name] != new[name]:
            sides = zip(checkouts, (old[name], new[name]), installed, strict=True)
            if not all(
                _is_met(wanted, has.get(package), package, side) for side, wanted, has in sides
            ):
                unmet.append(f"{package} {installed[1].get(package)}")
    return [RequirementsNotInstalled(sorted(unmet))] if unmet else []


def _is_met(
    wanted: set[tuple[str, str]], version: str | None, package: str, side: Checkout
) -> bool:
    """Return whether a version meets each file's requirement. Any one entry of a file is enough."""
    by_file = defaultdict(list)
    for file, text in wanted:
        requirement = Requirement(text)
        if requirement.url:  # no version says which commit is installed
            by_file[file].append(side.has_own_install(package))
        else:
            by_file[file].append(
                bool(version) and requirement.specifier.contains(str(version), True)
            )
    return all(map(any, by_file.values()))


def _requirements(root: Path, files: list[str]) -> dict[str, set[tuple[str, str]]]:
    by_package: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for file in files:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            for text in _entries(root / file):
                with contextlib.suppress(InvalidRequirement):
                    requirement = Requirement(text)
                    if requirement.specifier or requirement.url:
                        by_package[canonicalize_name(requirement.name)].add(
                            (file, str(requirement))
                        )
    return by_package


def _entries(path: Path) -> Iterator[str]:
    """Yield the strings in a dependency file that may be requirements."""
    text = path.read_text("utf-8-sig", "replace")
    if path.name == "Pipfile.lock":
        locked = json.loads(text)["default"]
        yield from (name + entry.get("version", "") for name, entry in locked.items())
    elif path.suffix == ".lock" or path.name.startswith("pylock"):
        lock = tomllib.loads(text)
        for entry in lock.get("package") or lock.get("packages", ()):
            source = entry.get("source", {})
            commit = source.get("git") or source.get("resolved_reference")
            pin = f" @ git+{commit}" if commit else f"=={entry.get('version', '*')}"
            yield entry["name"] + pin
    elif path.suffix in (".toml", ".py"):
        yield from ("".join(match) for match in QUOTED.findall(text))
    else:
        for line in text.splitlines():
            line = re.sub(r"(^|\s)(#|--hash|\\$).*", "", line).strip(" \t-")
            line = re.sub(r"^(?:e )?(\S+://\S+)#egg=([\w.-]+)", r"\2 @ \1", line)
            yield PINNED_BY_CONDA.sub(r"\1==\2.*", line)

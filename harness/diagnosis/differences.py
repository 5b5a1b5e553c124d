"""Find what differs between two sides besides their scores: flags, packages, hardware and speed."""

import re
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from harness.base.runs import Run
from harness.base.text import listing

EXPECTED_TO_VARY = re.compile(r"(^|\.)(seed|env_id|run_dir|run_name)$")
KIND_NAMES = {
    "command": "command",
    "variables": "variable",
    "flags": "setting",
    "inputs": "input",
    "packages": "package",
    "hardware": "hardware",
}
NOT_SET = "(not set)"
FLAG = re.compile(r"--.|-(?![mc]$)[A-Za-z]")  # Python's -m and -c name the program
OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./]*=")  # as Hydra takes them

Values = dict[str, list[str]]  # by name, one for each run that has it


@dataclass(frozen=True)
class Discrepancy:
    """A setting, variable, input, package or piece of hardware that differs between the sides."""

    kind: str
    name: str
    before: str
    after: str
    cases: tuple[str, ...] = ()  # empty if it differs in every case


@dataclass(frozen=True)
class Throughput:
    """Each side's steps per second: the geometric mean over cases of the median over runs."""

    before: float
    after: float

    @property
    def change(self) -> float:
        return self.after / self.before - 1


def find_discrepancies(before: list[Run], after: list[Run]) -> list[Discrepancy]:
    """Return the differences in what the two sides' runs recorded about their conditions."""
    earlier, later = _facts_by_case(before), _facts_by_case(after)
    shared = sorted(earlier.keys() & later.keys())
    cases = defaultdict(list)
    for case in shared:
        for kind, label in KIND_NAMES.items():
            old, new = earlier[case][kind], later[case][kind]
            if kind == "inputs":  # what only one side reads is part of the change
                old, new = (
                    {name: side[name] for name in old.keys() & new.keys()} for side in (old, new)
                )
            if (old and new) or kind == "variables":  # otherwise one side recorded nothing
                for difference in _differing(old, new):
                    cases[(label, *difference)].append(case)
    # A flag that the script also records as a setting is shown once, with its default.
    settings = {_plain_name(name) for kind, name, *_ in cases if kind == "setting"}
    return [
        Discrepancy(
            kind,
            name,
            old,
            new,
            () if where == shared else tuple(where),
        )
        for (kind, name, old, new), where in cases.items()
        if kind != "command" or _plain_name(name) not in settings
    ]


def _differing(old: Values, new: Values) -> Iterator[tuple[str, str, str]]:
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name, [NOT_SET]), new.get(name, [NOT_SET])
        if set(before) == set(after) or EXPECTED_TO_VARY.search(name):
            continue
        # Skip a value that is different in every run, such as a time stamp or a run's path.
        varies_by_run = len({*before, *after}) > 2 and not any(map(_repeats, (before, after)))
        if not varies_by_run and set(map(_as_number, before)) != set(map(_as_number, after)):
            yield name, _shown(before), _shown(after)


def _repeats(values: list[str]) -> bool:
    return len(set(values)) < len(values)


def _shown(values: list[str]) -> str:
    return listing(sorted(set(values)), 3)


def _as_number(text: str) -> float | str:
    """Parse a number, so that 1e-3 equals 0.001. A version such as 2.10 stays text."""
    is_number = re.fullmatch(r"-?(\d{1,15}|\d*\.(0|\d*[1-9]))([eE][-+]?\d+)?", text)
    return float(text) if is_number else text


def _plain_name(flag: str) -> str:
    return flag.lstrip("-+").replace("-", "_").removeprefix("no_")


def _facts_by_case(runs: list[Run]) -> dict[str, dict[str, Values]]:
    facts: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in runs:
        for kind, values in run.facts.items():
            named = _split(values["command"]).items() if kind == "command" else _flatten(values)
            for name, value in named:
                facts[run.case][kind][name].append(value)
    return facts


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", str(value)


def _split(command: str) -> dict[str, str]:
    """Split a command into its program and the value of each flag."""
    parts: dict[str, list[str]] = {"program": []}
    name = "program"
    for word in shlex.split(command):
        if FLAG.match(word) or OVERRIDE.match(word):
            flag, _, value = word.partition("=")
            name = flag.replace("_", "-") if flag.startswith("-") else flag
            parts[name] = [value] if value else []
        else:
            parts[name].append(word)
    return {name: " ".join(words) or "on" for name, words in parts.items()}


def find_throughput(before: list[Run], after: list[Run]) -> Throughput | None:
    """Compare the sides' speeds, using only runs whose batches have the same number of seeds."""
    if all(run.folder for run in after) and {r.folder for r in after} <= {r.folder for r in before}:
        return None  # the sides share their runs
    sides: list[dict[tuple[str, int], list[float]]] = [defaultdict(list), defaultdict(list)]
    for speeds, runs in zip(sides, (before, after), strict=True):
        for run in runs:
            if run.steps_per_second and 0 < run.steps_per_second < float("inf"):
                speeds[run.case, run.batch_size].append(run.steps_per_second)
    shared = sorted(sides[0].keys() & sides[1].keys())
    if not shared:
        return None
    return Throughput(
        *(statistics.geometric_mean(statistics.median(side[e]) for e in shared) for side in sides)
    )

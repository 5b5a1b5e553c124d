"""Chooses which of the script's variables a report shows for a first difference."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from harness.judging.computation import Divergence
from harness.judging.sameness import is_clock
from harness.probe.lockstep.protocol import VariableComparison

MAX_VARIABLES = 200
# The path of the data through training. The earliest stage that differs is nearest to the cause.
STAGES = (
    r"obs|state", "action", "reward", "done|termin|trunc|episode_start", "value|(^|_)q", "prob",
    "advantage|return|target", "ratio", "loss|entropy",
)  # fmt: skip
# A coarse timer can agree between two runs by chance. Gymnasium keeps one in `info["episode"]`.
KNOWN_CLOCKS = re.compile(r"\['_?t'\]$|episode_start_times?$|(collect|train|update)_speed$")


def with_variables(
    divergence: Divergence, comparison: VariableComparison, unsteady: Collection[str]
) -> Divergence:
    """Add the variables that differ and that agree, the most telling first.

    `unsteady` are those that also differ between two runs of the base, such as clocks.
    """
    # The probe adds a prime to a name that another function has too.
    differing = {
        name.rstrip("'"): values
        for name, values in comparison.differing.items()
        if name not in unsteady and not _is_clock(name.rstrip("'"))
    }
    agreeing = [
        name
        for name in comparison.agreeing
        if name not in differing and not name.endswith("'") and not _is_clock(name)
    ]
    names = _most_telling_first(list(differing))
    return replace(
        divergence,
        variables=names,
        values={name: values for name in names if (values := differing[name])},
        agreeing=_most_telling_first(agreeing),
    )


def _is_clock(name: str) -> bool:
    return bool(KNOWN_CLOCKS.search(name)) or is_clock(_last_word(name))


def _last_word(name: str) -> str:
    return re.findall(r"[^\W\d]\w*", name)[-1]


def _stage(name: str) -> int:
    word = _last_word(name).lower()
    stages = [stage for stage, pattern in enumerate(STAGES) if re.search(pattern, word)]
    return stages[-1] if stages and not word.startswith("_") else len(STAGES)


def _most_telling_first(names: Sequence[str]) -> list[str]:
    """Sort by stage, with one name for each last word ahead of the names that repeat it."""
    firsts = set({_last_word(name): name for name in reversed(names)}.values())
    return sorted(names, key=lambda name: (name not in firsts, _stage(name)))[:MAX_VARIABLES]

"""Where in a report the message of each finding appears."""

import enum
from collections.abc import Iterable

from harness.base import findings as f
from harness.base.findings import Finding
from harness.judging.blockers import is_untested


class Placement(enum.Enum):
    """A part of a report that shows findings."""

    SENTENCE = enum.auto()  # appended to the verdict's sentence
    WARNING = enum.auto()  # directly under the verdict; the default
    UNTESTED = enum.auto()  # in the list of what was not tested, and summarized in the sentence
    METHOD = enum.auto()  # in the closing section about the method


IN_SENTENCE = (
    f.SameCode,
    f.OnlyIgnoredFiles,
    f.BaseIsAhead,
    f.PackagesDiffer,
    f.UpgradeIsToBlame,
    f.StricterSuiteUsed,
    f.DropAccepted,
    f.RanWithoutProbe,
)
IN_METHOD = (f.StepColumn, f.RoundsEnded, f.RunsReused, f.AcceptanceExpired)


def placement(finding: Finding) -> Placement:
    """Return the part of a report that shows a finding."""
    if is_untested(finding):
        return Placement.UNTESTED
    if isinstance(finding, IN_SENTENCE):
        return Placement.SENTENCE
    return Placement.METHOD if isinstance(finding, IN_METHOD) else Placement.WARNING


def placed_in(findings: Iterable[Finding], *placements: Placement) -> list[Finding]:
    """Return the findings that are shown in the given parts of a report, in their order."""
    return [finding for finding in findings if placement(finding) in placements]

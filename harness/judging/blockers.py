"""The table of findings that block a pass. A finding that is not listed never affects a verdict."""

import enum
from collections.abc import Sequence

from harness.base import findings as f
from harness.base.findings import Finding


class Blocks(enum.Enum):
    """When a finding blocks a pass."""

    ALWAYS = enum.auto()
    IF_STRICT = enum.auto()  # reports list these findings as "untested"


PASS_BLOCKERS: dict[type[Finding], Blocks] = {
    # One case has runs that failed or are missing, so its verdict is `broken`.
    f.FailedSeeds: Blocks.ALWAYS,
    f.NoHeadRuns: Blocks.ALWAYS,
    # The scores of one case cannot be trusted to show a drop.
    f.UnfinishedSeeds: Blocks.ALWAYS,
    f.AllSeedsEqual: Blocks.ALWAYS,
    f.CopiesHideADrop: Blocks.ALWAYS,
    f.FlatCurves: Blocks.ALWAYS,
    f.TurnedNan: Blocks.ALWAYS,
    f.NoSharedSteps: Blocks.ALWAYS,
    f.TooFewSteps: Blocks.ALWAYS,
    f.HeadEndsSooner: Blocks.ALWAYS,
    f.LostTrainingGain: Blocks.ALWAYS,
    f.LoggingGap: Blocks.ALWAYS,
    f.WorseAfterScoredSteps: Blocks.ALWAYS,
    # The runs may not have compared the two versions at all.
    f.SuiteChanged: Blocks.ALWAYS,
    f.RequirementsNotInstalled: Blocks.ALWAYS,
    f.SharedExtension: Blocks.ALWAYS,
    f.BaseIsHead: Blocks.ALWAYS,
    f.StaleBaseline: Blocks.ALWAYS,
    f.PythonNotObserved: Blocks.ALWAYS,
    f.NeverRanWithProbe: Blocks.ALWAYS,
    f.DifferentGpus: Blocks.ALWAYS,
    f.NestedRepository: Blocks.ALWAYS,
    f.UntestedInStrictMode: Blocks.ALWAYS,
    # Part of the change was not tested.
    f.UnreachedLines: Blocks.IF_STRICT,
    f.FilesNeverLoaded: Blocks.IF_STRICT,
    f.DependencyFilesUnused: Blocks.IF_STRICT,
    f.BaseSuiteUnreadable: Blocks.IF_STRICT,
    f.CasesDropped: Blocks.IF_STRICT,
    f.SidesSharedFiles: Blocks.IF_STRICT,
    f.UntrackedInputsChanged: Blocks.IF_STRICT,
}


def always_blocks(finding: Finding) -> bool:
    """Return whether a finding blocks a pass even without --strict."""
    return PASS_BLOCKERS.get(type(finding)) is Blocks.ALWAYS


def is_untested(finding: Finding) -> bool:
    """Return whether a finding is about an untested part of the change."""
    return PASS_BLOCKERS.get(type(finding)) is Blocks.IF_STRICT


def first_blocker(findings: Sequence[Finding], strict: bool) -> Finding | None:
    """Return the first finding that blocks a pass, or None if a pass is allowed."""
    if blocker := next(filter(always_blocks, findings), None):
        return blocker
    return f.UntestedInStrictMode() if strict and any(map(is_untested, findings)) else None

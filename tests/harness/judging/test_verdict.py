"""The verdict, as a table of its inputs: the statistics, the lockstep result and the findings."""

from dataclasses import replace

import pytest

from harness.base.findings import (
    FilesNeverLoaded,
    PythonNotObserved,
    SameCode,
    SuiteChanged,
    UntestedInStrictMode,
)
from harness.base.verdicts import PASSES
from harness.judging.computation import Computation
from harness.judging.statistics import Statistics
from harness.judging.verdict import decide

UNDECIDED = Statistics()
NO_DROP = Statistics(rules_out_drop=True)
GAIN = Statistics(rules_out_drop=True, shows_improvement=True)
EQUAL_SCORES = Statistics(is_identical=True)
DROP = Statistics(shows_regression=True)
CRASH = Statistics(has_broken_case=True)
LOOKS_WORSE = Statistics(estimates_large_drop=True)
TIMED = Statistics(judges_timing=True)

EXACT = Computation("identical", 100, slots=[("A", 1)])
ROUNDING = replace(EXACT, status="rounding")
CHANGED = replace(EXACT, status="changed")
UNKNOWN = replace(EXACT, status="unknown")
FAILED = replace(UNKNOWN, is_broken=True)
EQUAL_LOGS = Computation("identical")  # lockstep did not run

BLOCKER, UNTESTED, REMARK = PythonNotObserved(), FilesNeverLoaded(["a.py"]), SameCode()

# The statistics, the lockstep result, the verdict, and whether lockstep decided it.
TABLE = [
    # `compare`
    (UNDECIDED, None, "inconclusive", False),
    (NO_DROP, None, "pass", False),
    (GAIN, None, "improvement", False),
    (replace(GAIN, rules_out_drop=False), None, "inconclusive", False),
    (EQUAL_SCORES, None, "identical", False),
    (DROP, None, "regression", False),
    (replace(GAIN, shows_regression=True), None, "regression", False),
    (replace(DROP, has_broken_case=True), None, "broken", False),
    # `check --expect same`
    (None, EXACT, "identical", True),
    (None, replace(EXACT, is_partial=True), "pass", True),
    (None, replace(EXACT, random_streams="aligned"), "pass", True),
    (None, ROUNDING, "pass", True),
    (None, CHANGED, "changed", True),
    (None, UNKNOWN, "inconclusive", True),
    (None, FAILED, "broken", True),
    # `check`: lockstep can settle what the statistics leave open.
    (UNDECIDED, ROUNDING, "pass", True),
    (UNDECIDED, replace(EXACT, random_streams="aligned"), "pass", True),
    (EQUAL_SCORES, ROUNDING, "pass", True),
    (LOOKS_WORSE, ROUNDING, "pass", True),
    (UNDECIDED, replace(ROUNDING, spikes=1), "pass", True),
    # `check`: otherwise the statistics decide.
    (LOOKS_WORSE, replace(ROUNDING, spikes=1), "inconclusive", False),
    (LOOKS_WORSE, replace(ROUNDING, flipped_actions=1), "inconclusive", False),
    (UNDECIDED, EXACT, "inconclusive", False),  # it has not seen why the scores differ
    (TIMED, ROUNDING, "inconclusive", False),
    (DROP, ROUNDING, "regression", False),
    (CRASH, ROUNDING, "broken", False),
    (GAIN, ROUNDING, "improvement", False),
    (UNDECIDED, CHANGED, "inconclusive", False),
    (NO_DROP, CHANGED, "pass", False),
    (UNDECIDED, UNKNOWN, "inconclusive", False),
    (NO_DROP, FAILED, "pass", False),
    (EQUAL_SCORES, EQUAL_LOGS, "identical", False),
    (UNDECIDED, EQUAL_LOGS, "inconclusive", False),
]


@pytest.mark.parametrize(("statistics", "computation", "verdict", "by_lockstep"), TABLE)
def test_the_verdict_when_nothing_blocks_a_pass(statistics, computation, verdict, by_lockstep):
    decision = decide(statistics, computation, [REMARK, UNTESTED])
    assert (decision.verdict, decision.by_lockstep, decision.blocker) == (
        verdict,
        by_lockstep,
        None,
    )


@pytest.mark.parametrize(("statistics", "computation", "verdict"), [row[:3] for row in TABLE])
@pytest.mark.parametrize(
    ("findings", "strict", "blocker"),
    [
        ([REMARK, BLOCKER], False, BLOCKER),
        ([SuiteChanged(["command"]), BLOCKER], False, SuiteChanged(["command"])),
        ([UNTESTED], True, UntestedInStrictMode()),
        ([UNTESTED, BLOCKER], True, BLOCKER),
    ],
)
def test_a_blocker_takes_away_a_pass_and_nothing_else(
    statistics, computation, verdict, findings, strict, blocker
):
    decision = decide(statistics, computation, findings, strict)
    expected = ("inconclusive", blocker) if verdict in PASSES else (verdict, None)
    assert (decision.verdict, decision.blocker) == expected


def test_strict_mode_passes_a_change_that_was_fully_tested():
    assert decide(NO_DROP, None, [REMARK], strict=True).verdict == "pass"


@pytest.mark.parametrize(
    ("statistics", "computation", "reason"),
    [
        (TIMED, replace(ROUNDING, is_partial=True), "the first 100 updates of only 1 run"),
        (LOOKS_WORSE, replace(ROUNDING, spikes=1), "a drop beyond the margin"),
    ],
)
def test_the_decision_says_why_agreement_in_lockstep_was_not_enough(
    statistics, computation, reason
):
    assert reason in decide(statistics, computation).why_not_settled

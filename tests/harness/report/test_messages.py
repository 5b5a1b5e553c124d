"""Every kind of finding has a message, and a place in the report."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import pytest

from harness.base import findings
from harness.base.findings import DropAccepted, Finding, ReuseFinding
from harness.judging.blockers import PASS_BLOCKERS, is_untested
from harness.report.messages import message, untested_clause
from harness.report.placement import IN_METHOD, IN_SENTENCE

KINDS = [
    kind
    for kind in vars(findings).values()
    if isinstance(kind, type) and issubclass(kind, Finding) and kind not in (Finding, ReuseFinding)
]
# A finding with a field of another type needs one more entry here.
SAMPLE_VALUES = {
    str: "Text.",
    str | None: "Text.",
    bool: True,
    int: 3,
    int | None: 3,
    float: 0.5,
    findings.Names: ["A", "B"],
    findings.Changes: [("packages", "numpy")],
    Sequence[int]: [1],
    Sequence[tuple[int, int]]: [(1, 2)],
    Mapping[int, str]: {1: "crashed"},
    tuple[float, ...]: (1.0, 2.0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_finding_has_a_message_that_ends_in_a_full_stop(kind):
    finding = kind(*(SAMPLE_VALUES[field.type] for field in fields(kind)))
    assert message(finding).endswith(".")
    if is_untested(finding):
        assert untested_clause(finding)


def test_a_finding_that_blocks_a_pass_is_not_shown_as_a_mere_remark():
    assert not PASS_BLOCKERS.keys() & {*IN_SENTENCE, *IN_METHOD}


def test_a_secret_that_only_the_whole_message_reveals_is_masked():
    assert "hunter2hunter2" not in message(
        DropAccepted("A", 0.1, "--password\n hunter2hunter2", "max")
    )

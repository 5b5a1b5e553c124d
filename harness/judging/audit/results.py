"""The result of one check, and the verdict that follows from all of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from harness.base.suite import AuditCheck

CheckStatus = Literal["passed", "failed", "allowed", "not-applicable", "unknown"]
AuditVerdict = Literal["broken", "failed", "inconclusive", "pass"]

CHECKS: tuple[AuditCheck, ...] = get_args(AuditCheck)
# These say which value trains which step. An audit that could not settle them does not pass.
FLOW_CHECKS = CHECKS[:6]


@dataclass(frozen=True)
class Judgment:
    """What one check found. `report/audit_sentences.py` has a sentence for each `reason`."""

    status: CheckStatus
    reason: str
    values: Mapping[str, Any] = field(default_factory=dict)  # for that sentence
    where: str | None = None  # FILE:LINE


def passed(reason: str, **values: Any) -> Judgment:
    return Judgment("passed", reason, values)


def failed(reason: str, where: str | None = None, **values: Any) -> Judgment:
    return Judgment("failed", reason, values, where)


def unknown(reason: str, **values: Any) -> Judgment:
    return Judgment("unknown", reason, values)


def not_applicable(reason: str, **values: Any) -> Judgment:
    return Judgment("not-applicable", reason, values)


def audit_verdict(statuses: Iterable[tuple[str, CheckStatus]], has_crashed: bool) -> AuditVerdict:
    """Return the verdict on the name and status of every check of every case."""
    statuses = list(statuses)
    if has_crashed:
        return "broken"
    if any(status == "failed" for _, status in statuses):
        return "failed"
    is_open = any(status == "unknown" and name in FLOW_CHECKS for name, status in statuses)
    return "inconclusive" if is_open else "pass"

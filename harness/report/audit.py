"""The result of an audit in words: all that any of its reports shows. It holds no secret."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.base import redaction
from harness.base.suite import AuditCheck
from harness.base.text import counted, listing
from harness.judging.audit.captures import RunCapture
from harness.judging.audit.examples import EditExample
from harness.judging.audit.results import (
    CHECKS,
    FLOW_CHECKS,
    AuditVerdict,
    CheckStatus,
    Judgment,
    audit_verdict,
)
from harness.report.audit_sentences import judgment_sentence


class CaseAudit(NamedTuple):
    """What the experiments on one case showed."""

    name: str
    command: str
    judgments: Mapping[AuditCheck, Judgment]
    examples: list[EditExample]
    crash: RunCapture | None = None


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one of the audit's checks on one case, with its explanation."""

    name: AuditCheck
    case: str
    status: CheckStatus
    sentence: str
    where: str | None  # FILE:LINE


@dataclass(frozen=True)
class AuditCrash:
    case: str
    command: str
    reason: str
    output: Sequence[str]  # its last lines


@dataclass(frozen=True, repr=False)
class AuditReport:
    verdict: AuditVerdict
    sentence: str
    version: str | None  # git's name for the code
    checks: list[CheckResult]
    failures: list[AuditCrash]
    # The figure shows one case: the first with a failed check, or else the first with any edits.
    shown_case: str | None
    examples: list[EditExample]

    @property
    def passed(self) -> bool:
        """Whether the command would exit 0."""
        return self.verdict == "pass"

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(check.case for check in self.checks))


def describe_audit(
    cases: Sequence[CaseAudit], allowed: Mapping[AuditCheck, str], version: str | None
) -> AuditReport:
    """Apply the suite's `[allow]`, word the results and take out secrets."""
    checks = [
        _check_result(name, case, allowed.get(name) if not case.crash else None)
        for case in cases
        for name in CHECKS
    ]
    crashes = [
        AuditCrash(case.name, case.command, str(case.crash.failure), case.crash.output)
        for case in cases
        if case.crash
    ]
    verdict = audit_verdict(((check.name, check.status) for check in checks), bool(crashes))
    failing = {c.case for c in checks if c.status == "failed" and c.name in FLOW_CHECKS}
    with_examples = (case for case in cases if case.examples)
    shown = min(with_examples, key=lambda case: case.name not in failing, default=None)
    report = AuditReport(
        verdict,
        _overall_sentence(verdict, checks, crashes),
        version,
        checks,
        crashes,
        shown.name if shown else None,
        shown.examples if shown else [],
    )
    return redaction.redacted(report, keep=EditExample)


def _check_result(name: AuditCheck, case: CaseAudit, allowed_because: str | None) -> CheckResult:
    judgment = case.judgments[name]
    status, sentence = judgment.status, judgment_sentence(judgment)
    if allowed_because and status in ("failed", "unknown"):
        status, sentence = "allowed", f'Allowed: "{allowed_because}". {sentence}'
    return CheckResult(name, case.name, status, sentence, judgment.where)


def _overall_sentence(
    verdict: AuditVerdict, checks: list[CheckResult], crashes: list[AuditCrash]
) -> str:
    def names(status: str) -> list[str]:
        return list(dict.fromkeys(check.name for check in checks if check.status == status))

    if verdict == "broken":
        return f"The run of {crashes[0].case} {crashes[0].reason}."
    if verdict == "failed":
        return f"{counted(len(names('failed')), 'check')} failed: {listing(names('failed'), 12)}."
    if verdict == "inconclusive":
        first = next(c for c in checks if c.status == "unknown" and c.name in FLOW_CHECKS)
        count = counted(len(names("unknown")), "check")
        return f"No fault was found, but {count} could not be made. {first.sentence}"
    remarks = [
        f" {label}: {listing(names(status), 12)}."
        for label, status in (("Allowed", "allowed"), ("Unknown", "unknown"))
        if names(status)
    ]
    return f"{counted(len(names('passed')), 'check')} passed, and none failed.{''.join(remarks)}"

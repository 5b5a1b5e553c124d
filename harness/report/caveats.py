"""What a verdict must say in the same breath."""

from harness.judging.result import Judgement
from harness.report.findings import word
from harness.report.words.untested import BRIEFLY

ABOUT_THE_SIDES = ("base_is_ahead", "same_code", "only_ignored_files")
MOST_NAMED = 3


def caveat(judgement: Judgement) -> str:
    parts = [word(finding) for finding in judgement.findings if finding.kind in ABOUT_THE_SIDES]
    untested = [BRIEFLY[finding.kind](**finding.facts) for finding in judgement.not_exercised]
    if untested and judgement.verdict not in ("regression", "broken"):
        more = "; and more" if len(untested) > MOST_NAMED else ""
        parts.insert(
            0, f"Part of the change is untested: {'; '.join(untested[:MOST_NAMED])}{more}."
        )
    return "".join(f" {part}" for part in parts)

"""The sentences that state a verdict, for one row and for the whole comparison."""

from collections.abc import Sequence

from harness.base.findings import DropAccepted
from harness.base.text import counted, exact_percent, listing, numbers_apart
from harness.base.verdicts import PASSES
from harness.judging.inference import MOST_SEEDS
from harness.judging.result import CaseResult, Result
from harness.judging.scores import AREA, MAIN
from harness.judging.statistics import different_seeds
from harness.report import computation
from harness.report.messages import message, messages, untested_clause
from harness.report.placement import Placement, placed_in

MOST_UNTESTED = 3  # untested parts of the change that the verdict's sentence names
MEASURE_NAMES = ("final score", "area under the curve")


def _seeds(needed: int, base_seeds: int) -> str:
    """Return a phrase for a number of seeds. Only the head needs them if the base has enough."""
    amount = f"over {MOST_SEEDS:,}" if needed >= MOST_SEEDS else f"about {needed}"
    return f"{amount} seeds {'after the change' if needed < base_seeds else 'per version'}"


def _harm(goal: str) -> str:
    """Return the word for a change in the wrong direction."""
    return "drop" if goal == "max" else "rise"


def case_sentence(case: CaseResult) -> str:
    """Return the sentence that explains the verdict on one case in one metric."""
    if case.verdict == "identical":
        shared = min(len(case.before.good), len(case.after.good))
        return f"The same {'seed' if shared == 1 else f'{shared} seeds'} gave {_sameness([case])}."
    if case.verdict == "pass" and not case.changes:
        return "Both versions compute the same, so any difference in scores is only seed noise."
    if case.problem and case.verdict != "regression":
        return message(case.problem)

    change, name = case.changes[case.measure], MEASURE_NAMES[case.measure]
    old, new = numbers_apart(*(s.scores[:, case.measure].mean() for s in (case.before, case.after)))
    harm, moved = _harm(case.goal), "rose" if change.estimate > 0 else "fell"
    if case.verdict in ("regression", "improvement"):
        is_slower = case.verdict == "regression" and case.measure == AREA and case.group == MAIN
        lead = "Learning is slower: the" if is_slower else "The"
        judged = "worse" if case.verdict == "regression" else "better"
        which = "which is" if case.goal == "max" else f"which is {judged}, and"
        return f"{lead} {name} {moved} from {old} to {new}, {which} more than seed noise."
    if case.verdict == "pass":
        size = (
            f"A {harm} of {change.show(change.margin, sign='')} or more"
            if change.margin
            else f"Any {harm}"
        )
        return f"{size} is ruled out, in both the final score and the area under the curve."

    needed = _seeds(case.seeds_needed or 0, len(case.before.good))
    if case.detectable_drop is None:
        return f"With one seed, a {harm} cannot be told apart from seed noise. Run {needed}."
    advice = f"An answer would take {needed}."
    if case.could_be_luck:
        return (
            f"The {name} went from {old} to {new}, but that could be luck: on other environments, "
            f"seeds of the base differ as much from each other. {advice}"
        )
    if not case.holds_up_pass and not case.watched:
        return (
            f"A {harm} of {exact_percent(case.margin)} cannot be ruled out, although the larger "
            f"{harm} that the suite's `guard` forbids is ruled out. {advice}"
        )
    if _is_beyond_any_drop(case, case.detectable_drop):
        return f"There are too few seeds to detect a drop of any size in the {name}. {advice}"
    detectable = case.changes[case.measure].show(case.detectable_drop, sign="")
    return f"These seeds could only detect a {harm} of {detectable} or more in the {name}. {advice}"


def _is_beyond_any_drop(case: CaseResult, drop: float) -> bool:
    """Return whether a drop is 100% or more of a positive score, which no real drop exceeds."""
    scale = case.changes[case.measure].scale
    is_positive = case.before.scores[:, case.measure].mean() > 0
    return bool(case.goal == "max" and is_positive and scale and drop >= scale)


def _sameness(rows: Sequence[CaseResult]) -> str:
    differing = list(dict.fromkeys(key for row in rows for key in row.differing_metrics))
    if not differing:
        return "exactly the same curves"
    verb = "differs" if len(differing) == 1 else "differ"
    return f"equal scores, but {listing(differing, 3)} {verb}, so training did change"


def overall_sentence(result: Result) -> str:
    """Return the verdict's sentence, with the caveats that must accompany it."""
    parts = [_outcome(result)]
    if result.has_statistics and result.computation and result.computation.first_difference:
        parts.append(computation.sentence(result.computation))
    untested = list(
        dict.fromkeys(map(untested_clause, placed_in(result.findings, Placement.UNTESTED)))
    )
    if untested and result.verdict not in ("regression", "changed", "broken"):
        more = "; and more" if len(untested) > MOST_UNTESTED else ""
        parts.append(
            f"Part of the change is untested: {'; '.join(untested[:MOST_UNTESTED])}{more}."
        )
    caveats = placed_in(result.findings, Placement.SENTENCE)
    # A pass holds only beyond an accepted drop, so the reader must hear of that drop first.
    accepted = [finding for finding in caveats if isinstance(finding, DropAccepted)]
    opening = messages(accepted) if result.verdict in PASSES else []
    return " ".join(dict.fromkeys([*opening, *parts, *messages(caveats)]))


def _outcome(result: Result) -> str:
    rows, verdict = result.rows, result.verdict
    if result.decision.blocker:
        return message(result.decision.blocker)
    if result.computation and not result.has_statistics:
        return computation.verdict_sentence(result.computation, result.sides)
    if verdict == "inconclusive":
        return _inconclusive(result)
    if len(rows) == 1:
        return case_sentence(rows[0])
    matching = [row for row in rows if row.verdict == verdict]
    if verdict == "broken":
        regressed = [row for row in rows if row.verdict == "regression"]
        also = f", and learning got worse on {_names(regressed, 3)}" if regressed else ""
        return f"Runs failed or are missing on {_among(matching, rows)}{also}."
    if verdict == "regression" and matching:
        subject = "Learning" if all(row.group == MAIN for row in matching) else "Results"
        return f"{subject} got worse on {_among(matching, rows)}."
    if verdict == "regression" and result.statistics.pooled_drop:
        group, measure = result.statistics.pooled_drop
        pooled = [row for row in rows if row.group == group and row.changes]
        worse = sum(row.sign * row.changes[measure].estimate < 0 for row in pooled)
        return (
            f"The {MEASURE_NAMES[measure]}{f' of {group}' if group else ''} is "
            f"{'lower' if pooled[0].goal == 'max' else 'worse'} on {worse} of {len(pooled)} "
            f"{_noun(rows)}. No single difference is significant, but together they are more "
            "than seed noise."
        )
    if verdict == "identical":
        if any(row.differing_metrics for row in rows):
            return f"{_everywhere(rows).capitalize()}, the same seeds gave {_sameness(rows)}."
        return f"The same seeds gave {_sameness(rows)} {_everywhere(rows)}."
    return _passed(result, matching)


def _passed(result: Result, matching: Sequence[CaseResult]) -> str:
    gated = [row for row in result.rows if not row.watched]
    where = _everywhere(gated)
    if len(gated) < len(result.rows):
        where = f"{where} that are not watched" if _count(gated) > 1 else f"on {gated[0].case}"
    claim = f"{_margin(gated)} or more is ruled out {where}"
    changed = [row for row in gated if row.verdict != "identical" and not row.accepted]
    if result.policy.gate == "suite" and _count(changed) > 1:
        which = "other cases that" if result.policy.accepted else "that"
        where = where if len(changed) == len(gated) else f"the {_count(changed)} {which} changed"
        claim = (
            f"{_margin(gated)} or more is ruled out in the mean over {where.removeprefix('on ')}, "
            f"and one of {exact_percent(result.policy.guard)} on each"
        )
    if result.verdict == "improvement":
        gain = f"on {_names(matching, 5)}" if matching else "over all of them together"
        claim += f", and the gain {gain} is more than seed noise"
    if still_open := [row for row in gated if row.verdict == "inconclusive"]:
        names = listing(result.margin_open, len(still_open))
        return f"{claim}. {_margin(still_open)} is not ruled out on {names} alone."
    return f"{claim}."


def _inconclusive(result: Result) -> str:
    rows, policy = result.rows, result.policy
    if all(row.watched for row in rows):
        return "Every case is only watched, so nothing can pass. Remove a case from `watch`."
    open_rows = [row for row in rows if row.holds_up_pass]
    if len(rows) == 1 and rows[0].verdict == "inconclusive":
        return case_sentence(rows[0])

    clauses = []
    open_means = [mean for mean in result.means if policy.gate == "suite" and not mean.ruled_out]
    if open_means:
        averaged = [row for row in rows if any(row.name in mean.names for mean in open_means)]
        metrics = f" of {listing({row.metric: None for row in averaged})}" * (len(result.means) > 1)
        clauses.append(
            f"{_margin(averaged)} in the mean{metrics} can be neither confirmed nor ruled out"
        )
    if open_rows:
        in_means = {name for mean in result.means for name in mean.names}
        is_guard = policy.gate == "suite" and all(row.name in in_means for row in open_rows)
        size = _margin(open_rows, policy.guard if is_guard else None)
        if all(row.problem for row in open_rows):
            clauses.append(f"A problem with the runs prevents a pass on {_among(open_rows, rows)}")
        else:
            clauses.append(
                f"{size} can be neither confirmed nor ruled out on {_among(open_rows, rows)}"
            )
    if not clauses:
        seeds = different_seeds(result.statistics.head_seeds)
        return (
            f"No drop was seen in {counted(seeds, 'seed')} of the head, but a pass needs "
            f"{seeds + result.statistics.seeds_missing}, because fewer could miss a training "
            "failure that affects only some seeds."
        )
    advice = ""
    if result.statistics.seeds_needed:
        stored = min(len(row.before.good) for row in open_rows or rows)
        advice = f". An answer would take {_seeds(result.statistics.seeds_needed, stored)}"
    return f"{'. '.join(clauses)}{advice}."


def _count(rows: Sequence[CaseResult]) -> int:
    return len({row.case for row in rows})


def _noun(rows: Sequence[CaseResult]) -> str:
    return "environments" if all(row.case == row.env_id for row in rows) else "cases"


def _names(rows: Sequence[CaseResult], limit: int) -> str:
    return listing((row.name for row in rows), limit)


def _among(matching: Sequence[CaseResult], rows: Sequence[CaseResult]) -> str:
    """Return a phrase such as "2 of 5 environments: A, B"."""
    if _count(rows) == 1:
        return _names(matching, 5)
    return f"{_count(matching)} of {_count(rows)} {_noun(rows)}: {_names(matching, 5)}"


def _everywhere(rows: Sequence[CaseResult]) -> str:
    total, noun = _count(rows), _noun(rows)
    return {1: "in every metric", 2: f"on both {noun}"}.get(total, f"on all {total} {noun}")


def _margin(rows: Sequence[CaseResult], guard: float | None = None) -> str:
    """Return the subject of a sentence about the margin, such as "A drop of 10%"."""
    lead = "A further" if any(row.accepted for row in rows) else "A"
    sizes = {f"{lead} {_harm(row.goal)} of {exact_percent(guard or row.margin)}" for row in rows}
    if len(sizes) == 1:
        return sizes.pop()
    size = exact_percent(guard) if guard else "each metric's margin"
    return f"{lead} change for the worse of {size}"

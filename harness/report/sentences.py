"""The plain sentence that goes with each verdict."""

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

MOST_UNTESTED = 3
MEASURE_NAMES = ("final score", "area under the curve")


def _seeds(count: int, stored: int) -> str:
    """`stored` is how many the before side has."""
    amount = f"over {MOST_SEEDS:,}" if count >= MOST_SEEDS else f"about {count}"
    return f"{amount} seeds {'after the change' if count < stored else 'a side'}"


def _harm(goal: str) -> str:
    return "drop" if goal == "max" else "rise"


def case_sentence(case: CaseResult) -> str:
    if case.verdict == "identical":
        shared = min(len(case.before.good), len(case.after.good))
        return f"The same {'seed' if shared == 1 else f'{shared} seeds'} gave {_sameness([case])}."
    if case.verdict == "pass" and not case.changes:
        return "The computation is the same, so its scores differ only as two seeds' would."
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
        return f"{size} is ruled out, in the final score and along the curve."

    needed = _seeds(case.seeds_needed or 0, len(case.before.good))
    if case.detectable_drop is None:
        return f"One seed cannot tell any {harm} from luck; run {needed}."
    if case.could_be_luck:
        return (
            f"The {name} went from {old} to {new}, but the base's own seeds land that far apart "
            f"on other environments, so it could be luck; {needed} would tell."
        )
    if not case.holds_up_pass and not case.watched:
        return (
            f"A {harm} as large as the guard is ruled out, but not one of "
            f"{exact_percent(case.margin)}; {needed} would tell."
        )
    if _is_beyond_any_drop(case, case.detectable_drop):
        return f"These seeds could not have shown any drop in the {name}; {needed} would tell."
    seen = change.show(case.detectable_drop, sign="")
    return (
        f"These seeds could only have shown a {harm} of {seen} in the {name}; {needed} would tell."
    )


def _is_beyond_any_drop(case: CaseResult, drop: float) -> bool:
    """Negative returns and losses can get worse by more than 100%. A positive score cannot."""
    scale = case.changes[case.measure].scale
    is_positive = case.before.scores[:, case.measure].mean() > 0
    return bool(case.goal == "max" and is_positive and scale and drop >= scale)


def _sameness(envs: Sequence[CaseResult]) -> str:
    differing = list(dict.fromkeys(key for env in envs for key in env.differing_metrics))
    if not differing:
        return "exactly the same curves"
    verb = "differs" if len(differing) == 1 else "differ"
    return f"equal scores, but {listing(differing, 3)} {verb}, so training did change"


def overall_sentence(result: Result) -> str:
    """With what must be said in the same breath."""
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
    envs, verdict = result.rows, result.verdict
    if result.decision.blocker:
        return message(result.decision.blocker)
    if result.computation and not result.has_statistics:
        return computation.verdict_sentence(result.computation, result.sides)
    if verdict == "inconclusive":
        return _inconclusive(result)
    if len(envs) == 1:
        return case_sentence(envs[0])
    named = [env for env in envs if env.verdict == verdict]
    if verdict == "broken":
        fallen = [env for env in envs if env.verdict == "regression"]
        also = f", and learning got worse on {_names(fallen, 3)}" if fallen else ""
        return f"Runs failed or are missing on {_among(named, envs)}{also}."
    if verdict == "regression" and named:
        subject = "Learning" if all(env.group == MAIN for env in named) else "Results"
        return f"{subject} got worse on {_among(named, envs)}."
    if verdict == "regression" and result.statistics.pooled_drop:
        group, measure = result.statistics.pooled_drop
        pooled = [env for env in envs if env.group == group and env.changes]
        worse = sum(env.sign * env.changes[measure].estimate < 0 for env in pooled)
        return (
            f"The {MEASURE_NAMES[measure]}{f' of {group}' if group else ''} is "
            f"{'lower' if pooled[0].goal == 'max' else 'worse'} on {worse} of {len(pooled)} "
            f"{_noun(envs)}; no one of them is clear alone, but together they are more than seed "
            "noise."
        )
    if verdict == "identical":
        if any(env.differing_metrics for env in envs):
            return f"{_everywhere(envs).capitalize()}, the same seeds gave {_sameness(envs)}."
        return f"The same seeds gave {_sameness(envs)} {_everywhere(envs)}."
    return _passed(result, named)


def _passed(result: Result, named: Sequence[CaseResult]) -> str:
    gated = [env for env in result.rows if not env.watched]
    where = _everywhere(gated)
    if len(gated) < len(result.rows):
        where = f"{where} that are not watched" if _count(gated) > 1 else f"on {gated[0].case}"
    claim = f"{_margin(gated)} or more is ruled out {where}"
    changed = [env for env in gated if env.verdict != "identical" and not env.accepted]
    if result.policy.gate == "suite" and _count(changed) > 1:
        which = "other cases that" if result.policy.accepted else "that"
        where = where if len(changed) == len(gated) else f"the {_count(changed)} {which} changed"
        claim = (
            f"{_margin(gated)} or more is ruled out in the mean over {where.removeprefix('on ')}, "
            f"and one of {exact_percent(result.policy.guard)} on each"
        )
    if result.verdict == "improvement":
        gain = f"on {_names(named, 5)}" if named else "across them"
        claim += f", and the gain {gain} is more than seed noise"
    if still_open := [env for env in gated if env.verdict == "inconclusive"]:
        names = listing(result.margin_open, len(still_open))
        return f"{claim}. {_margin(still_open)} is still open on {names}."
    return f"{claim}."


def _inconclusive(result: Result) -> str:
    envs, policy = result.rows, result.policy
    if all(env.watched for env in envs):
        return "Every case is only watched, so nothing can earn a pass; take one out of `watch`."
    holding = [env for env in envs if env.holds_up_pass]
    if len(envs) == 1 and envs[0].verdict == "inconclusive":
        return case_sentence(envs[0])

    clauses = []
    open_means = [mean for mean in result.means if policy.gate == "suite" and not mean.ruled_out]
    if open_means:
        averaged = [env for env in envs if any(env.name in mean.names for mean in open_means)]
        metrics = f" of {listing({env.metric: None for env in averaged})}" * (len(result.means) > 1)
        clauses.append(f"{_margin(averaged)} in the mean{metrics} is neither shown nor ruled out")
    if holding:
        in_means = {name for mean in result.means for name in mean.names}
        is_guard = policy.gate == "suite" and all(env.name in in_means for env in holding)
        size = _margin(holding, policy.guard if is_guard else None)
        if all(env.problem for env in holding):
            clauses.append(f"The runs do not allow a pass on {_among(holding, envs)}")
        else:
            clauses.append(f"{size} is neither shown nor ruled out on {_among(holding, envs)}")
    if not clauses:
        seeds = different_seeds(result.statistics.head_seeds)
        return (
            f"No drop shows in {counted(seeds, 'seed')} of the head, but a pass needs "
            f"{seeds + result.statistics.seeds_missing}, since a few can miss seeds that collapse."
        )
    advice = ""
    if result.statistics.seeds_needed:
        stored = min(len(env.before.good) for env in holding or envs)
        advice = f"; {_seeds(result.statistics.seeds_needed, stored)} would tell"
    return f"{'. '.join(clauses)}{advice}."


def _count(envs: Sequence[CaseResult]) -> int:
    return len({env.case for env in envs})


def _noun(envs: Sequence[CaseResult]) -> str:
    return "environments" if all(env.case == env.env_id for env in envs) else "cases"


def _names(envs: Sequence[CaseResult], limit: int) -> str:
    return listing((env.name for env in envs), limit)


def _among(named: Sequence[CaseResult], envs: Sequence[CaseResult]) -> str:
    if _count(envs) == 1:
        return _names(named, 5)
    return f"{_count(named)} of {_count(envs)} {_noun(envs)}: {_names(named, 5)}"


def _everywhere(envs: Sequence[CaseResult]) -> str:
    total, noun = _count(envs), _noun(envs)
    return {1: "in every metric", 2: f"on both {noun}"}.get(total, f"on all {total} {noun}")


def _margin(envs: Sequence[CaseResult], guard: float | None = None) -> str:
    lead = "A further" if any(env.accepted for env in envs) else "A"
    sizes = {f"{lead} {_harm(env.goal)} of {exact_percent(guard or env.margin)}" for env in envs}
    if len(sizes) == 1:
        return sizes.pop()
    size = exact_percent(guard) if guard else "each metric's margin"
    return f"{lead} change for the worse of {size}"

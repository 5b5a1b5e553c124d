"""The use of lockstep in a plain `check`, after its first round of ordinary runs."""

from collections.abc import Callable
from dataclasses import replace

from harness.base.files import digest
from harness.base.runs import CaseSeed
from harness.base.text import counted
from harness.commands.lockstep import NO_OPTIMIZER, Lockstep, recall, remember
from harness.judging.computation import Computation
from harness.judging.result import Result
from harness.planning.seeds import RoundPlan

FIRST_UPDATES = 200  # of a lockstep that can only explain the verdict


def lockstep_after_first_round(
    lockstep: Lockstep,
    plan: RoundPlan,
    result: Result,
    min_seeds: int,
    choose_slots: Callable[[list[str]], list[CaseSeed]],
    has_time_for: Callable[[list[str]], bool],
) -> tuple[Computation, bool]:
    base, head = lockstep.base, lockstep.head
    differing = (r.case for r in result.rows if not r.has_equal_logs and r.changes)
    cases = [case for case in dict.fromkeys(differing) if case in head.cases]
    if all(row.has_equal_logs for row in result.rows) and result.verdict != "broken":
        return Computation("identical"), False
    if result.verdict == "broken" or not cases:
        return Computation("unknown", reason="runs failed or are missing"), False
    runs = {c: [run for run in plan.head.keeps.values() if run.case == c] for c in cases}
    if not all(any("torch" in (t.packages or ()) for t in head.traces(runs[c])) for c in cases):
        return Computation("unknown", reason=NO_OPTIMIZER), False

    # Only statistics can judge a timing, and they may have spoken already.
    is_timed = any(case.is_timed for case in head.cases.values())
    could_settle = result.verdict in ("inconclusive", "identical") and not is_timed
    oldest = (
        min((run.created, run.id) for run in side.keeps.values() if run.case == case)
        for side in (plan.base, plan.head)
        for case in cases
    )
    key = digest(list(oldest), base.checkout.code_hash, head.checkout.code_hash)
    if not (found := recall(head.store, key)):
        if not has_time_for(cases):
            return Computation("unknown", reason="the time budget left no room"), False
        slots = choose_slots(cases)
        updates = None if could_settle else FIRST_UPDATES
        base.lines, head.lines = {}, dict.fromkeys(cases, lockstep.change.lines)
        lockstep.progress.say(
            "Logged metrics differ. Lockstep will tell whether that is only rounding."
        )
        found = lockstep.follow(slots if could_settle else slots[:min_seeds], updates, False)
        if found.is_same and not could_settle:
            reason = f"only {counted(found.updates, 'update')} of one run were compared, and agree"
            found = replace(found, status="unknown", reason=reason)
        remember(head.store, key, found)
    return found, found.is_same and could_settle

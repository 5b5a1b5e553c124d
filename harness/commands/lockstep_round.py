"""The use of lockstep in a plain `check`, after its first round of ordinary runs."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from harness.base import redaction
from harness.base.files import digest
from harness.base.runs import CaseSeed
from harness.commands.lockstep import NO_OPTIMIZER, Lockstep
from harness.judging.computation import Computation, merged
from harness.judging.result import Result
from harness.judging.verdict import lockstep_can_settle
from harness.planning.seeds import RoundPlan
from harness.running.pairs import NAME
from harness.store.store import Store

FIRST_UPDATES = 200  # of a lockstep that can only explain the verdict
ONLY_LOGS = "the ordinary runs logged equal values, so lockstep was not run"


def lockstep_after_first_round(
    lockstep: Lockstep,
    plan: RoundPlan,
    result: Result,
    min_seeds: int,
    choose_slots: Callable[[list[str]], list[CaseSeed]],
    has_time_for: Callable[[list[str]], bool],
) -> Computation:
    """Run lockstep on the cases whose logs differ, to tell rounding from a real change."""
    base, head = lockstep.base, lockstep.head
    differing = (row.case for row in result.rows if not row.has_equal_logs and row.changes)
    cases = [case for case in dict.fromkeys(differing) if case in head.cases]
    if all(row.has_equal_logs for row in result.rows) and result.verdict != "broken":
        return Computation("identical", reason=ONLY_LOGS)
    if result.verdict == "broken" or not cases:
        return Computation("unknown", reason="runs failed or are missing")
    for case in cases:
        traces = head.traces(run for run in plan.head.keeps.values() if run.case == case)
        if not any({"torch", "optax"} & set(trace.packages or ()) for trace in traces):
            return Computation("unknown", reason=NO_OPTIMIZER)

    could_settle = lockstep_can_settle(result.statistics, result.findings, result.policy.strict)
    updates = None if could_settle else FIRST_UPDATES
    slots = choose_slots(cases)[: None if could_settle else min_seeds]

    keys = {slot: _cache_key(lockstep, plan, slot, updates) for slot in slots}
    cached = {slot: part for slot in slots if (part := _recall(head.store, keys[slot]))}
    parts = list(cached.values())
    missing = [slot for slot in slots if slot not in cached]
    if missing and all(part.is_same for part in parts):
        if not has_time_for(cases):
            return Computation("unknown", reason="the time budget left no room")
        base.lines, head.lines = {}, dict.fromkeys(cases, lockstep.change.lines)
        lockstep.progress.say("Logged metrics differ. Lockstep will tell if that is only rounding.")
        for part in lockstep.follow_each(missing, updates, falls_back=False):
            _remember(head.store, keys[part.slots[0]], part)
            parts.append(part)

    return replace(merged(parts), runs=lockstep.runs)


def _cache_key(lockstep: Lockstep, plan: RoundPlan, slot: CaseSeed, updates: int | None) -> str:
    """A result holds for as long as the ordinary runs that called for it are reused."""
    oldest_runs = [
        min((run.created, run.id) for run in side.keeps.values() if run.case == slot[0])
        for side in (plan.base, plan.head)
    ]
    code = [sweep.checkout.code_hash for sweep in (lockstep.base, lockstep.head)]
    return digest(oldest_runs, code, slot, updates)


def _remember(store: Store, key: str, computation: Computation) -> None:
    if computation.status != "unknown":
        store.record_check(NAME, key, json.dumps(asdict(redaction.redacted(computation))))


def _recall(store: Store, key: str) -> Computation | None:
    with contextlib.suppress(ValueError):
        saved = json.loads(store.check_verdict(NAME, key) or "")
        return TypeAdapter(Computation).validate_python(saved)
    return None

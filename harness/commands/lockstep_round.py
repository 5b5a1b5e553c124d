"""Run lockstep after the first round of a plain `check`, and cache what it finds."""

import contextlib
import json
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from harness.base import redaction
from harness.base.files import digest
from harness.base.runs import CaseSeed
from harness.commands.check_plan import has_time_for, plan_lockstep
from harness.commands.lockstep import NO_OPTIMIZER, Lockstep
from harness.commands.versions import Effort, Versions
from harness.judging.computation import Computation, merged
from harness.judging.result import Result
from harness.judging.verdict import lockstep_can_settle
from harness.planning.reuse import VERIFICATION_SEEDS
from harness.planning.seeds import RoundPlan
from harness.running.driver import Progress
from harness.running.pairs import NAME
from harness.store.store import Store

FIRST_UPDATES = 200  # the number of updates to compare if lockstep cannot change the verdict
ONLY_LOGS = "the ordinary runs logged equal values, so lockstep was not run"


def lockstep_after_first_round(
    versions: Versions, plan: RoundPlan, result: Result, effort: Effort, progress: Progress
) -> Computation:
    """Run lockstep on the cases whose logs differ, to tell rounding from a real change."""
    base, head, change = versions.base, versions.head, versions.change
    differing = (row.case for row in result.rows if not row.has_equal_logs and row.changes)
    cases = [case for case in dict.fromkeys(differing) if case in head.cases]
    if all(row.has_equal_logs for row in result.rows) and result.verdict != "broken":
        return Computation("identical", reason=ONLY_LOGS)
    if result.verdict == "broken" or not cases:
        return Computation("unknown", reason="runs failed or are missing")
    for case in cases:
        traces = head.cache.traces(run for run in plan.head.keeps.values() if run.case == case)
        if not any({"torch", "optax"} & set(trace.packages or ()) for trace in traces):
            return Computation("unknown", reason=NO_OPTIMIZER)

    could_settle = lockstep_can_settle(result.statistics, result.findings, result.policy.strict)
    updates = None if could_settle else FIRST_UPDATES
    # If the scores were equal, several seeds have already shown that, so lockstep needs fewer.
    max_seeds = effort.min_seeds if result.verdict == "identical" else effort.max_seeds
    slots = plan_lockstep(versions, cases, replace(effort, max_seeds=max_seeds))
    slots = slots if could_settle else slots[: effort.min_seeds]
    lockstep = Lockstep(base, head, change, progress, effort.deadline, ({}, change.lines))

    keys = {slot: _cache_key(lockstep, plan, slot, updates) for slot in slots}
    cached = {slot: part for slot in slots if (part := _load_result(head.store, keys[slot]))}
    parts = list(cached.values())
    missing = [slot for slot in slots if slot not in cached]
    if missing and all(part.is_same for part in parts):
        if not has_time_for(versions, dict.fromkeys(cases, VERIFICATION_SEEDS), effort):
            return Computation("unknown", reason="the time budget left no room")
        progress.say("Logged metrics differ. Lockstep will tell if that is only rounding.")
        for part in lockstep.follow_each(missing, updates, falls_back=False):
            _save_result(head.store, keys[part.slots[0]], part)
            parts.append(part)

    return replace(merged(parts), runs=lockstep.runs)


def _cache_key(lockstep: Lockstep, plan: RoundPlan, slot: CaseSeed, updates: int | None) -> str:
    """Return a key for a lockstep result that stays valid while the same runs are reused."""
    oldest_runs = [
        min((run.created, run.id) for run in side.keeps.values() if run.case == slot[0])
        for side in (plan.base, plan.head)
    ]
    code = [sweep.checkout.code_hash for sweep in (lockstep.base, lockstep.head)]
    return digest(oldest_runs, code, slot, updates)


def _save_result(store: Store, key: str, computation: Computation) -> None:
    if computation.status != "unknown":
        store.record_check(NAME, key, json.dumps(asdict(redaction.redacted(computation))))


def _load_result(store: Store, key: str) -> Computation | None:
    with contextlib.suppress(ValueError):
        saved = json.loads(store.check_verdict(NAME, key) or "")
        return TypeAdapter(Computation).validate_python(saved)
    return None

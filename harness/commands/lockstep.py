"""Follow seeds of two versions in lockstep, and make sure that a difference is the change's."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from harness.base import redaction
from harness.base.metrics import usual_return
from harness.base.runs import CaseSeed, Curve, Side
from harness.base.text import counted
from harness.diagnosis.changes import Change
from harness.diagnosis.culprit import explained
from harness.judging.computation import (
    CEILING,
    LIMITS,
    LOGGED_LIMIT,
    Computation,
    Divergence,
    Limits,
    LoggedDifference,
    Status,
    TrailPoint,
    logged_differences,
    merged,
    own_limits,
)
from harness.judging.sameness import likeness
from harness.running.driver import Progress
from harness.running.pairs import NAME, Pair, PairRun, run_pairs
from harness.running.sweep import Sweep
from harness.store.store import Store
from harness.store.trace import Trace

CONTROL_UPDATES = 30  # beyond the one in question
MOST_RAISES = 3
NO_OPTIMIZER = "the script uses no torch.optim optimizer"
UNREPEATABLE = "the base does not repeat itself"


class Lockstep:
    """`falls_back`: where a script cannot be followed, compare its logs."""

    def __init__(
        self,
        base: Sweep,
        head: Sweep,
        change: Change,
        progress: Progress,
        deadline: float,
    ) -> None:
        self.base, self.head, self.change, self.progress = base, head, change, progress
        self.deadline = deadline
        self.limits: dict[str, Limits | None] = dict.fromkeys(head.cases, LIMITS)
        self.obstacles: dict[str, str] = {}  # by case, why it runs free
        self.ended: list[PairRun] = []  # the last of each slot
        self.runs = 0

    def follow(
        self, slots: Sequence[CaseSeed], updates: int | None, falls_back: bool
    ) -> Computation:
        """Stops at the first that changed or broke."""
        self.updates, self.falls_back = updates, falls_back
        extent = f", for up to {counted(self.updates, 'update')}" if self.updates else ""
        self.progress.say(f"Running {counted(len(slots), 'seed')} in lockstep{extent}.")
        parts = []
        with contextlib.closing(
            run_pairs(map(self._pair, slots), self.head, self.progress)
        ) as ends:
            for ended in ends:
                self.runs += 2
                parts.append(part := self._settle(ended))
                self.progress.followed(part)
                if part.status == "changed" or part.is_broken:
                    break
                if part.status == "unknown" and not self.falls_back:
                    break
        return replace(merged(parts), runs=self.runs)

    def side(self, index: int) -> Side:
        sides = [ended.sides[index] for ended in self.ended]
        return replace(sides[0], runs=[side.runs[0] for side in sides])

    def traces(self, index: int) -> list[Trace]:
        return [trace for ended in self.ended for trace in ended.traces[index]]

    def _pair(self, slot: CaseSeed) -> Pair:
        return Pair(self.base, self.head, slot, self.limits[slot[0]], self.updates)

    def _run(self, pair: Pair) -> PairRun:
        self.runs += 2
        (ended,) = run_pairs([pair], self.head, self.progress)
        return ended

    def _settle(self, ended: PairRun) -> Computation:
        """Runs the pair again if it has to run free, or with its script's own limits."""
        case, raises = ended.pair.slot[0], 0
        while True:
            if ended.gave_up and not ended.has_failed and self.falls_back:
                self.limits[case], self.obstacles[case] = None, ended.gave_up
                self.progress.say(f"Lockstep cannot follow {case}: {ended.gave_up}.")
            elif found := self._judge(ended, may_raise=raises < MOST_RAISES):
                self.ended.append(ended)
                return found
            raises += 1
            ended = self._run(self._pair(ended.pair.slot))

    def _judge(self, ended: PairRun, may_raise: bool) -> Computation | None:
        """None if the script's own rounding is larger than was allowed for."""
        findings, (case, seed) = ended.findings or {}, ended.pair.slot
        so_far = Computation(
            "unknown",
            findings.get("updates", 0),
            slots=[ended.pair.slot],
            is_partial=ended.was_stopped,
            trail=_trail(ended),
            limits=ended.pair.limits or LIMITS,
        )
        if ended.has_failed or ended.gave_up:
            reason = "a side failed in lockstep" if ended.has_failed else ended.gave_up
            return replace(so_far, is_broken=ended.has_failed, reason=reason)
        if not findings and not self.falls_back:
            return replace(so_far, reason=NO_OPTIMIZER)
        if not (first := findings.get("difference")):
            return self._judge_logs(ended, so_far)
        if first["doubt"]:
            return replace(so_far, reason=f"at update {first['update']:,}, {first['doubt']}")

        self.progress.say(f"The sides differ at update {first['update']:,}. Is it the change?")
        lenient = dict.fromkeys(LIMITS, CEILING)
        updates = first["update"] + CONTROL_UPDATES
        control = self._run(Pair(self.base, self.base, (case, seed), lenient, updates, nudges=True))
        own = (control.findings or {}).get("difference")
        if own and not own["doubt"] and own["update"] <= first["update"]:
            where = f"its {own['quantity']} at update {own['update']:,}"
            return replace(so_far, reason=f"{UNREPEATABLE} in {where}; is all of it seeded?")
        if control.has_failed or not control.findings:
            return replace(so_far, reason="the base failed when it was run against itself")
        limits = own_limits(_trail(control), self.limits[case] or LIMITS)
        if first["size"] and first["size"] <= limits[first["quantity"]] and not first["was_exact"]:
            self.limits[case] = limits
            reason = "the script's own rounding is too large to tell"
            return None if may_raise else replace(so_far, reason=reason)

        place = (first[key] for key in ("update", "env_step", "quantity", "size"))
        found = Divergence(case, seed, *place)
        return self._changed(so_far, found, ended)

    def _judge_logs(self, ended: PairRun, so_far: Computation) -> Computation:
        """Of sides whose updates agreed, or that ran free."""
        findings, (case, seed) = ended.findings, ended.pair.slot
        obstacle = None if findings else self.obstacles.get(case, NO_OPTIMIZER)
        so_far = replace(so_far, reason=obstacle)
        if differences := _logged(ended, LOGGED_LIMIT if findings else 0):
            self.progress.say(f"The sides' {differences[0].key} differs. Is it the change?")
            control = self._run(ended.pair._replace(head=self.base, nudges=True))
            unsteady = {found.key for found in _logged(control, LOGGED_LIMIT if findings else 0)}
            if control.has_failed or unsteady & _judged(ended)[0].keys():
                return replace(so_far, reason=_both(obstacle, UNREPEATABLE))
            differences = [found for found in differences if found.key not in unsteady]
        if differences:
            step, size, key = differences[0]
            if size is not None and size <= LIMITS["update"]:
                why = f"{key} first differs by only {size:.0e}, which may be rounding or a bug"
                return replace(so_far, reason=_both(obstacle, why))
            later = [point.update for point in so_far.trail if point.env_step >= step]
            update = min(later, default=so_far.updates) if findings else None
            return self._changed(
                so_far, Divergence(case, seed, update, step, key, size, True), ended
            )

        old, new = (side.runs[0] for side in ended.sides)
        if not findings and not likeness(old, new).is_telling:
            return replace(so_far, reason=_both(obstacle, "nothing that it logs varies"))
        is_exact = not findings or (findings["is_exact"] and not _logged(ended, 0))
        status: Status = "identical" if is_exact else "rounding"
        return replace(so_far, status=status)

    def _changed(self, so_far: Computation, found: Divergence, ended: PairRun) -> Computation:
        seen = (ended.findings or {}).get("difference") or {}
        versions = self.base.checkout.snapshot, self.head.checkout.snapshot
        found = explained(found, seen, self.change, versions, ended.traces[1])
        return replace(so_far, status="changed", first_difference=found)


def remember(store: Store, key: str, found: Computation) -> None:
    if found.status != "unknown":
        saved = asdict(redaction.redacted(replace(found, runs=0)))
        store.record_check(NAME, key, json.dumps(saved))


def recall(store: Store, key: str) -> Computation | None:
    with contextlib.suppress(ValueError):
        saved = json.loads(store.check_verdict(NAME, key) or "")
        return TypeAdapter(Computation).validate_python(saved)
    return None


def _both(obstacle: str | None, reason: str) -> str:
    return f"{obstacle}, and {reason}" if obstacle else reason


def _trail(ended: PairRun) -> list[TrailPoint]:
    return [TrailPoint(*point) for point in (ended.findings or {}).get("trail", ())]


def _judged(ended: PairRun) -> tuple[dict[str, str], list[dict[str, Curve]]]:
    """The head's name for each of the base's metrics that is no timing; and both sides' curves."""
    curves = [dict(side.runs[0].all_curves) for side in ended.sides]
    keys = (
        [
            m.key or usual_return(list(logged)) or ""
            for m in side.metrics[ended.pair.slot[0]]
            if not m.timing
        ]
        for side, logged in zip(ended.sides, curves, strict=True)
    )
    return dict(zip(*keys, strict=False)), curves


def _logged(ended: PairRun, limit: float) -> list[LoggedDifference]:
    names, (old, new) = _judged(ended)
    new |= {name: new[theirs] for name, theirs in names.items() if theirs in new}
    return logged_differences(old, new, names, limit, is_whole=not ended.was_stopped)

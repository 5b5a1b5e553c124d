"""What a check would run and reuse, without running it."""

from typing import NamedTuple

from harness.commands.check import Checker, Request, prepared
from harness.commands.pair import Pair
from harness.commands.reuse import Version
from harness.judging.rounds import Seeds
from harness.store.store import Store


class PlannedCase(NamedTuple):
    side: str
    case: str
    starts: list[int]  # seeds, in the first round
    reuses: list[int]
    in_doubt: list[int]  # reused if one of them comes out the same


class Plan(NamedTuple):
    cases: list[PlannedCase]
    first_seconds: float | None  # None if no run of these commands has been timed
    most_runs: int
    most_seconds: float | None


def plan_check(request: Request, store: Store, checker: Checker) -> Plan:
    with prepared(request, store, checker) as (pair, _, _):
        first, most = (
            pair.missing(dict.fromkeys(pair.cases, Seeds(seeds, seeds)))
            for seeds in (checker.min_seeds, checker.max_seeds)
        )
        cases = [
            *_planned("base", pair, pair.base, first[0]),
            *_planned("head", pair, pair.head, first[1]),
        ]
        return Plan(cases, pair.seconds_for(first), sum(map(len, most)), pair.seconds_for(most))


def _planned(
    role: str, pair: Pair, version: Version, slots: list[tuple[str, int]]
) -> list[PlannedCase]:
    runs, planned = version.runs, []
    for case in pair.cases:
        starts = [seed for name, seed in slots if name == case]
        reuses = sorted(s for (name, s), run in runs.items() if name == case and run.succeeded)
        doubtful = next((group.runs.keys() for group in version.groups if group.case == case), ())
        in_doubt = sorted(set(doubtful) - {*starts, *reuses})
        planned.append(PlannedCase(f"{role} {version.sweep.label}", case, starts, reuses, in_doubt))
    return planned

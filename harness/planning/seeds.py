"""Which seeds the two sides of a check run in a round."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.base.runs import CaseSeed
from harness.planning.reuse import Plan, Selection, plan_runs, witnesses_for_each

FinalScores = Mapping[str, float]  # by run id; higher is better


@dataclass(frozen=True)
class RoundPlan:
    base: Plan
    head: Plan

    @property
    def has_work(self) -> bool:
        return bool(self.base.pending or self.head.pending)


def plan_round(
    base: Selection,
    head: Selection,
    counts: Mapping[str, int],
    scores: FinalScores,
    first_seed: int,
    witnesses: int = 1,
) -> RoundPlan:
    """`counts` are the seeds that each case is to have; `witnesses`, if its sides seem identical.

    Stored runs come along beyond that: all of the base's, and the head's of the same seeds.
    """
    known = {case: _scores_by_seed(base, case, scores, first_seed) for case in counts}
    counts = {
        case: max(count, witnesses if _seem_identical(base, head, case, scores) else 0)
        for case, count in counts.items()
    }
    done = {case: [seed for seed in head.of_case(case) if seed >= first_seed] for case in counts}
    chosen = choose_seeds(known, done, counts, first_seed)
    slots = [(case, seed) for case, seeds in chosen.items() for seed in seeds]
    stored = [(case, seed) for case in counts for seed in base.of_case(case)]
    paired = [(case, seed) for case, seed in stored if seed in head.of_case(case)]
    old = [*slots, *slots_that_test(base, list(counts), scores), *_failed(base, counts)]
    new = [*slots, *_failed(head, counts), *_seen_to_differ(base, head, counts, scores)]
    return RoundPlan(_with_stored(base, old, stored), _with_stored(head, new, paired))


def slots_that_test(side: Selection, cases: Sequence[str], scores: FinalScores) -> list[CaseSeed]:
    """Those that would show whether each case's largest set of doubtful runs still holds."""
    candidates = {case: found for case in cases if (found := side.worth_testing(case))}
    known = {
        case: {seed: scores.get(found.runs[seed].id, 0) for seed in found.good_seeds}
        for case, found in candidates.items()
    }
    counts = {
        case: min(1 if found.is_cosmetic else witnesses_for_each(len(candidates)), len(known[case]))
        for case, found in candidates.items()
    }
    chosen = choose_seeds(known, dict.fromkeys(known, ()), counts, 0)
    return [(case, seed) for case, seeds in chosen.items() for seed in seeds]


def _scores_by_seed(
    base: Selection, case: str, scores: FinalScores, first_seed: int
) -> dict[int, float]:
    """Of the runs that the base has, or is likely to take over."""
    hopeful = base.worth_testing(case)
    runs = {**(hopeful.runs if hopeful else {}), **base.of_case(case)}
    return {s: scores.get(r.id, 0) for s, r in runs.items() if r.succeeded and s >= first_seed}


def _seem_identical(base: Selection, head: Selection, case: str, scores: FinalScores) -> bool:
    old, new = base.of_case(case), head.of_case(case)
    shared = old.keys() & new.keys()
    return bool(shared) and all(scores.get(old[s].id) == scores.get(new[s].id) for s in shared)


def choose_seeds(
    known: Mapping[str, Mapping[int, float]],
    done: Mapping[str, Sequence[int]],
    counts: Mapping[str, int],
    first_seed: int,
) -> dict[str, list[int]]:
    """The cases pick in turns. Each takes, of what suits it, the seed that others have used least,
    since cases that share a seed are not independent."""
    uses: Counter[int] = Counter()
    chosen: dict[str, list[int]] = {case: [] for case in counts}
    for turn in range(max(counts.values(), default=0)):
        for case in (case for case in counts if turn < counts[case]):
            taken = set(chosen[case])
            untried = (s for s in itertools.count(first_seed) if s not in taken and not uses[s])
            for seeds in _preferences(known[case], done[case], turn):
                if free := [seed for seed in seeds if seed not in taken]:
                    break
            seed = min(free, key=uses.__getitem__) if free else next(untried)
            chosen[case].append(seed)
            uses[seed] += 1
    return chosen


def _preferences(
    scores: Mapping[int, float], done: Sequence[int], turn: int
) -> Iterator[list[int]]:
    """The first three span the base's runs: its best, its worst, and a middling one.

    A bug may show only in a seed that finds the reward, or only in one that struggles.
    """
    best_first = sorted(scores, key=lambda seed: (-scores[seed], seed))
    middle = (len(best_first) - 1) / 2
    distance = {seed: abs(rank - middle) for rank, seed in enumerate(best_first)}
    spanning = (best_first, best_first[::-1], sorted(best_first, key=distance.__getitem__))
    if turn < len(spanning):
        yield spanning[turn]
    yield [seed for seed in done if seed in scores]
    yield sorted(scores)
    yield list(done)


def _seen_to_differ(
    base: Selection, head: Selection, cases: Iterable[str], scores: FinalScores
) -> Iterator[CaseSeed]:
    """A doubtful run of the head that differs from the base's is run again before `identical`."""
    for found in head.candidates:
        if found.case in cases and _seem_identical(base, head, found.case, scores):
            old, new = base.of_case(found.case), head.of_case(found.case)
            untried = (seed for seed in found.good_seeds if seed in old and seed not in new)
            differing = (
                s for s in untried if scores.get(found.runs[s].id) != scores.get(old[s].id)
            )
            yield from ((found.case, seed) for seed in itertools.islice(differing, 1))


def _failed(side: Selection, cases: Iterable[str]) -> list[CaseSeed]:
    """A seed that is known to fail is tried too, lest the others hide it."""
    return [slot for slot, run in side.runs.items() if run.failure and slot[0] in cases]


def _with_stored(side: Selection, slots: list[CaseSeed], stored: list[CaseSeed]) -> Plan:
    wanted = {*slots, *side.target.renewed_slots}
    plan = plan_runs(side, sorted(wanted, key=lambda slot: slot[::-1]))
    plan.keeps.update({slot: side.runs[slot] for slot in stored if slot not in plan.starts})
    return plan

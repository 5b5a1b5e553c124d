"""Which seeds the two sides of a check run in a round."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.base.runs import CaseSeed
from harness.planning.reuse import RunPlan, Selection, plan_runs, witnesses_for_each
from harness.store.record import RunRecord

FinalScores = Mapping[str, float]  # by run id; higher is better


@dataclass(frozen=True)
class RoundPlan:
    base: RunPlan
    head: RunPlan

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
    # Only a run made here can be identical to the head's, so kept ones wait until the sides differ.
    differing = [case for case in counts if _seem_identical(base, head, case, scores) is False]
    kept = base.kept(differing)
    done = {case: [seed for seed in head.of_case(case) if seed >= first_seed] for case in counts}
    chosen = choose_seeds(known, done, counts, first_seed)
    slots = [(case, seed) for case, seeds in chosen.items() for seed in seeds]
    stored = [(case, seed) for case in counts for seed in base.of_case(case)]
    paired = [(case, seed) for case, seed in (*stored, *kept) if seed in head.of_case(case)]
    old = [*slots, *slots_that_test(base, list(counts), scores), *_failed(base, counts)]
    new = [*slots, *_failed(head, counts), *_seen_to_differ(base, head, counts, scores)]
    old = [slot for slot in old if slot not in kept or slot[0] in base.target.renewed_cases]
    plan = _with_stored(base, old + failed_beside(base, kept), stored)
    plan.keeps.update({slot: run for slot, run in kept.items() if slot not in plan.starts})
    return RoundPlan(plan, _with_stored(head, new, paired))


def slots_to_follow(
    base: Selection,
    head: Selection,
    counts: Mapping[str, int],
    scores: FinalScores,
    first_seed: int,
) -> list[CaseSeed]:
    """For lockstep. Each case's first is a seed whose stored runs differ, or else its best."""
    known = {case: _scores_by_seed(base, case, scores, first_seed) for case in counts}
    chosen = choose_seeds(known, dict.fromkeys(counts, ()), counts, first_seed)
    for case, seeds in chosen.items():
        old, new = base.of_case(case), head.of_case(case)
        differing = [s for s in new if s in old and scores[old[s].id] != scores[new[s].id]]
        if differing and not set(differing) & set(seeds):
            chosen[case] = [differing[0], *seeds[:-1]]
    turns = sorted(
        ((turn, (case, seed)) for case, seeds in chosen.items() for turn, seed in enumerate(seeds)),
        key=lambda item: item[0],
    )
    return [slot for _, slot in turns]


def failed_beside(side: Selection, kept: Iterable[CaseSeed]) -> list[CaseSeed]:
    """Seeds that failed beside the kept runs. They run again, lest only the survivors count."""
    candidates = filter(None, map(side.worth_testing, {case for case, _ in kept}))
    return [run.slot for found in candidates for run in found.runs.values() if run.failure]


def slots_that_test(
    side: Selection, cases: Sequence[str], scores: FinalScores, least: int = 1
) -> list[CaseSeed]:
    """Those that would show whether each case's largest set of doubtful runs still holds.

    One that does not repeat, and may be kept, gets at least `least`.
    """
    candidates = {case: found for case in cases if (found := side.worth_testing(case))}
    known = {
        case: _ranking(side, case, {s: found.runs[s] for s in found.good_seeds}, scores)
        for case, found in candidates.items()
    }
    counts = {
        case: min(1 if found.is_cosmetic else witnesses_for_each(len(candidates)), len(known[case]))
        for case, found in candidates.items()
    }
    counts |= {
        case: max(counts[case], least) for case, c in candidates.items() if c.repeats is False
    }
    chosen = choose_seeds(known, dict.fromkeys(known, ()), counts, 0)
    return [(case, seed) for case, seeds in chosen.items() for seed in seeds]


def _scores_by_seed(
    base: Selection, case: str, scores: FinalScores, first_seed: int
) -> dict[int, float]:
    """Of the runs that the base has, or is likely to take over."""
    hopeful = base.worth_testing(case)
    runs = base.of_case(case) | (
        {s: hopeful.runs[s] for s in hopeful.good_seeds} if hopeful else {}
    )
    return _ranking(base, case, {s: run for s, run in runs.items() if s >= first_seed}, scores)


def _ranking(
    side: Selection, case: str, runs: Mapping[int, RunRecord], scores: FinalScores
) -> dict[int, float]:
    """New runs of a timed case replace kept ones, so those must not be picked by their scores."""
    found = side.worth_testing(case)
    is_blind = found and found.may_be_kept and case in side.target.renewed_cases
    return {seed: 0 if is_blind else scores.get(run.id, 0) for seed, run in runs.items()}


def _seem_identical(
    base: Selection, head: Selection, case: str, scores: FinalScores
) -> bool | None:
    """None until they share a seed."""
    old, new = base.of_case(case), head.of_case(case)
    shared = old.keys() & new.keys()
    return all(scores.get(old[s].id) == scores.get(new[s].id) for s in shared) if shared else None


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
    for found in () if head.target.one_run_suffices else head.candidates:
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


def _with_stored(side: Selection, slots: list[CaseSeed], stored: list[CaseSeed]) -> RunPlan:
    wanted = {*slots, *side.target.renewed_slots}
    plan = plan_runs(side, sorted(wanted, key=lambda slot: slot[::-1]))
    plan.keeps.update({slot: side.runs[slot] for slot in stored if slot not in plan.starts})
    return plan

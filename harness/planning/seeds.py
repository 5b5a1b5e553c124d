"""Choose which seeds the base and the head run in each round of a check."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.base.runs import CaseSeed
from harness.planning.reuse import RunPlan, Selection, plan_runs, verification_seeds_per_case
from harness.store.record import RunRecord

FinalScores = Mapping[str, float]  # by run id; higher is better


@dataclass(frozen=True)
class RoundPlan:
    """The runs that each version starts or reuses in one round."""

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
    verification_seeds: int = 1,
) -> RoundPlan:
    """Plan a round in which each case has at least the number of seeds given by `counts`.

    A case whose sides look identical so far gets at least `verification_seeds`. The plan also
    includes all usable stored runs of the base, and the head's stored runs of the same seeds.
    """
    base_scores = {case: _scores_by_seed(base, case, scores, first_seed) for case in counts}
    counts = {
        case: max(count, verification_seeds if _seem_identical(base, head, case, scores) else 0)
        for case, count in counts.items()
    }
    # Kept runs do not repeat here, so they are used only once the sides are known to differ.
    differing = [case for case in counts if _seem_identical(base, head, case, scores) is False]
    kept = base.kept(differing)
    done = {case: [seed for seed in head.of_case(case) if seed >= first_seed] for case in counts}
    chosen = choose_seeds(base_scores, done, counts, first_seed)
    slots = [(case, seed) for case, seeds in chosen.items() for seed in seeds]
    stored = [(case, seed) for case in counts for seed in base.of_case(case)]
    paired = [(case, seed) for case, seed in (*stored, *kept) if seed in head.of_case(case)]
    base_slots = [*slots, *verification_slots(base, list(counts), scores), *_failed(base, counts)]
    head_slots = [*slots, *_failed(head, counts), *_seen_to_differ(base, head, counts, scores)]
    base_slots = [
        slot for slot in base_slots if slot not in kept or slot[0] in base.target.renewed_cases
    ]
    plan = _with_stored(base, base_slots + failed_slots_beside(base, kept), stored)
    plan.keeps.update({slot: run for slot, run in kept.items() if slot not in plan.starts})
    return RoundPlan(plan, _with_stored(head, head_slots, paired))


def slots_to_follow(
    base: Selection,
    head: Selection,
    counts: Mapping[str, int],
    scores: FinalScores,
    first_seed: int,
) -> list[CaseSeed]:
    """Return the case and seed of each lockstep pair, taking the cases in turn.

    Each case starts with a seed whose stored runs differ between the sides, or else with its
    best-scoring seed.
    """
    base_scores = {case: _scores_by_seed(base, case, scores, first_seed) for case in counts}
    chosen = choose_seeds(base_scores, dict.fromkeys(counts, ()), counts, first_seed)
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


def failed_slots_beside(side: Selection, kept: Iterable[CaseSeed]) -> list[CaseSeed]:
    """Return the seeds that failed among the kept runs. Rerunning them avoids survivorship bias."""
    candidates = filter(None, map(side.worth_testing, {case for case, _ in kept}))
    return [run.slot for candidate in candidates for run in candidate.runs.values() if run.failure]


def verification_slots(
    side: Selection, cases: Sequence[str], scores: FinalScores, minimum: int = 1
) -> list[CaseSeed]:
    """Return the seeds to run again in order to test each case's largest candidate for reuse.

    A candidate that is known not to repeat, but may be kept as a sample, gets `minimum` seeds.
    """
    candidates = {case: candidate for case in cases if (candidate := side.worth_testing(case))}
    stored_scores = {
        case: _ranking(side, case, {s: candidate.runs[s] for s in candidate.good_seeds}, scores)
        for case, candidate in candidates.items()
    }
    counts = {
        case: min(
            1 if candidate.is_cosmetic else verification_seeds_per_case(len(candidates)),
            len(stored_scores[case]),
        )
        for case, candidate in candidates.items()
    }
    counts |= {
        case: max(counts[case], minimum) for case, c in candidates.items() if c.repeats is False
    }
    chosen = choose_seeds(stored_scores, dict.fromkeys(stored_scores, ()), counts, 0)
    return [(case, seed) for case, seeds in chosen.items() for seed in seeds]


def _scores_by_seed(
    base: Selection, case: str, scores: FinalScores, first_seed: int
) -> dict[int, float]:
    """Return the final score of each seed that the base has, or is likely to reuse."""
    candidate = base.worth_testing(case)
    runs = base.of_case(case) | (
        {s: candidate.runs[s] for s in candidate.good_seeds} if candidate else {}
    )
    return _ranking(base, case, {s: run for s, run in runs.items() if s >= first_seed}, scores)


def _ranking(
    side: Selection, case: str, runs: Mapping[int, RunRecord], scores: FinalScores
) -> dict[int, float]:
    """Return the scores by which seeds are chosen.

    In a timed case, new runs replace kept ones. Choosing those seeds by their scores would bias the
    sample, so all of them score 0.
    """
    candidate = side.worth_testing(case)
    is_blind = candidate and candidate.may_be_kept and case in side.target.renewed_cases
    return {seed: 0 if is_blind else scores.get(run.id, 0) for seed, run in runs.items()}


def _seem_identical(
    base: Selection, head: Selection, case: str, scores: FinalScores
) -> bool | None:
    """Return whether all shared seeds have equal final scores, or None if no seed is shared."""
    old, new = base.of_case(case), head.of_case(case)
    shared = old.keys() & new.keys()
    return all(scores.get(old[s].id) == scores.get(new[s].id) for s in shared) if shared else None


def choose_seeds(
    base_scores: Mapping[str, Mapping[int, float]],
    done: Mapping[str, Sequence[int]],
    counts: Mapping[str, int],
    first_seed: int,
) -> dict[str, list[int]]:
    """Choose seeds for each case, preferring seeds that other cases do not use.

    Cases that share a seed are not independent. So the cases choose in turn, and each takes the
    least used of the seeds that suit it. `base_scores` has the base's final scores by case and
    seed, and `done` has the seeds that the head has already run.
    """
    uses: Counter[int] = Counter()
    chosen: dict[str, list[int]] = {case: [] for case in counts}
    for turn in range(max(counts.values(), default=0)):
        for case in (case for case in counts if turn < counts[case]):
            taken = set(chosen[case])
            untried = (s for s in itertools.count(first_seed) if s not in taken and not uses[s])
            for seeds in _preferences(base_scores[case], done[case], turn):
                if free := [seed for seed in seeds if seed not in taken]:
                    break
            seed = min(free, key=uses.__getitem__) if free else next(untried)
            chosen[case].append(seed)
            uses[seed] += 1
    return chosen


def _preferences(
    scores: Mapping[int, float], done: Sequence[int], turn: int
) -> Iterator[list[int]]:
    """Yield lists of suitable seeds for a case's next choice, the most suitable list first.

    The first three choices are the base's best, worst and median seeds, because a bug may show only
    in a seed that finds the reward, or only in one that struggles.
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
    """Yield seeds whose earlier head runs, made under other conditions, differed from the base.

    They must run again before the sides can be called identical.
    """
    for candidate in () if head.target.one_run_suffices else head.candidates:
        if candidate.case in cases and _seem_identical(base, head, candidate.case, scores):
            old, new = base.of_case(candidate.case), head.of_case(candidate.case)
            untried = (seed for seed in candidate.good_seeds if seed in old and seed not in new)
            differing = (
                s for s in untried if scores.get(candidate.runs[s].id) != scores.get(old[s].id)
            )
            yield from ((candidate.case, seed) for seed in itertools.islice(differing, 1))


def _failed(side: Selection, cases: Iterable[str]) -> list[CaseSeed]:
    """Return the slots that are known to fail, so that successful seeds cannot hide them."""
    return [slot for slot, run in side.runs.items() if run.failure and slot[0] in cases]


def _with_stored(side: Selection, slots: list[CaseSeed], stored: list[CaseSeed]) -> RunPlan:
    wanted = {*slots, *side.target.renewed_slots}
    plan = plan_runs(side, sorted(wanted, key=lambda slot: slot[::-1]))
    plan.keeps.update({slot: side.runs[slot] for slot in stored if slot not in plan.starts})
    return plan

"""Which stored runs one side may call its own. docs/reuse.md gives the reasons."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.base.runs import DIRTY, CaseSeed
from harness.store.record import ACTIVE, FingerprintMismatch, RunRecord, RunSpec, latest_attempts

VERIFICATION_SEEDS = (
    3  # different seeds in all, on which `identical` and carrying runs over must rest
)
FEWEST_TO_KEEP = 5  # stored seeds, for there to be a spread
MOST_CANDIDATES = 10  # of each case; each costs the reading of a few logs

Retries = tuple[tuple[str, str], ...]  # the ids of stored runs, and of their seeds' runs here


@dataclass(frozen=True)
class Target:
    """What one side wants."""

    specs: Mapping[str, RunSpec]  # by case, for any seed
    began: str  # a run that was created after this is new
    # `launch` fills in a name, whatever has changed since. Other commands take any run that
    # leaves no doubt that it would come out the same today.
    is_launch: bool = False
    tags: Sequence[str] = ()
    environment_hash: str | None = None
    fresh: bool = False  # only new runs count
    renewed_cases: Collection[str] = ()  # stored runs count, but what is asked for runs anew
    renewed_slots: Collection[CaseSeed] = ()
    lowest_seed: int = 0
    borrows: bool = False  # the runs of other commits
    under_test: Collection[str] = ()  # commits and trees, whose runs it never borrows
    tracked: Collection[str] = ()  # the files of its tree
    # The sides differ only in ignored files that no run is known to read. One run of each case
    # then stands for both sides, so its scores, its timings and its CPU do not matter.
    one_run_suffices: bool = False


@dataclass(frozen=True)
class CacheState:
    """What the store holds, and what was found out about it. All is by run id."""

    records: Sequence[RunRecord]  # of the target's cases, named and scored as it has them
    doubts: Mapping[str, tuple[FingerprintMismatch, ...]] = field(
        default_factory=dict
    )  # of the fingerprint
    repeats: Mapping[tuple[str, str], bool] = field(default_factory=dict)  # old and new run
    within_spread: Mapping[Retries, bool] = field(default_factory=dict)
    started_here: Collection[str] = ()  # so under today's conditions, whatever their traces say
    baselines: Mapping[str, Collection[str] | None] = field(default_factory=dict)  # by case


@dataclass(frozen=True)
class Candidate:
    """Stored runs of one case that the same doubts hang over."""

    case: str
    doubts: tuple[FingerprintMismatch, ...]
    runs: Mapping[int, RunRecord]  # by seed
    retried: Mapping[int, tuple[str, str]]  # by seed: its run, and one that is beyond doubt
    is_baseline: bool  # which stands until `baseline` has been run again
    differs_only_by_rounding: (
        bool  # today's runs would be the same computation, rounded in another way
    )
    repeats: bool | None = None  # None until enough of them have been tried
    within_spread: bool | None = None  # likewise: whether the retried seeds score as these do

    @property
    def may_be_kept(self) -> bool:
        """Though they do not repeat. Other rounding is like another seed."""
        is_enough = len(self.good_seeds) >= FEWEST_TO_KEEP
        return (
            self.differs_only_by_rounding
            and is_enough
            and not self.repeats
            and self.within_spread is not False
        )

    @property
    def retries(self) -> Retries:
        return tuple(self.retried.values())

    @property
    def good_seeds(self) -> list[int]:
        return sorted(seed for seed, run in self.runs.items() if run.succeeded)

    @property
    def is_of_other_code(self) -> bool:
        return any(doubt.kind == "code" for doubt in self.doubts)

    @property
    def is_cosmetic(self) -> bool:
        return all(doubt.is_cosmetic or doubt.kind == "code" for doubt in self.doubts)

    @property
    def changes(self) -> tuple[tuple[str, str], ...]:
        return tuple(dict.fromkeys((doubt.kind, doubt.name) for doubt in self.doubts))


@dataclass(frozen=True)
class Selection:
    target: Target
    attempts: Sequence[RunRecord]  # all that are beyond doubt
    runs: Mapping[CaseSeed, RunRecord]  # the one that counts, even if it failed or was carried over
    candidates: Sequence[Candidate]  # of each case, the most promising first

    def of_case(self, case: str) -> dict[int, RunRecord]:
        """The runs that succeeded, by seed."""
        return {s: run for (c, s), run in sorted(self.runs.items()) if c == case and run.succeeded}

    def largest_candidate(self, case: str) -> Candidate | None:
        return next((found for found in self.candidates if found.case == case), None)

    def worth_testing(self, case: str) -> Candidate | None:
        """The largest, if it may yet serve, and would add to the runs that count."""
        if self.target.one_run_suffices:
            return None
        found, own = self.largest_candidate(case), self.of_case(case)
        if found and found.may_be_kept and set(found.good_seeds) - own.keys():
            return found
        return (
            found if found and found.repeats is None and len(found.good_seeds) > len(own) else None
        )

    def kept(self, cases: Iterable[str]) -> dict[CaseSeed, RunRecord]:
        """Stored runs that do not repeat here, and still serve as a sample of the scores.

        They stand in for the retried seeds too. Those were picked as the best and the worst, and
        without them the rest would seem to spread less than they do. Only a timing needs new runs.
        """
        candidates = (found for found in map(self.worth_testing, cases) if found)
        return {
            run.slot: run
            for found in candidates
            if found.within_spread
            for run in found.runs.values()
            if run.succeeded
            if not (own := self.runs.get(run.slot))
            or (own.succeeded and run.case not in self.target.renewed_cases)
        }

    def stale_baselines(self) -> list[Candidate]:
        """For each case, the baseline if it no longer repeats."""
        stale = [
            found
            for found in self.candidates
            if found.is_baseline and found.repeats is False and not found.within_spread
        ]
        return list({found.case: found for found in reversed(stale)}.values())

    def is_new(self, run: RunRecord) -> bool:
        return run.created > self.target.began


@dataclass(frozen=True)
class RunPlan:
    """For some slots of one side."""

    starts: list[CaseSeed]
    keeps: dict[CaseSeed, RunRecord]  # over, or under way

    @property
    def pending(self) -> list[CaseSeed]:
        return [*self.starts, *(slot for slot, run in self.keeps.items() if run.status in ACTIVE)]


def select(target: Target, stock: CacheState) -> Selection:
    ours = [
        run
        for run in stock.records
        if run.spec.invocation == target.specs[run.case].invocation
        and run.seed >= target.lowest_seed
        and (run.created > target.began or not target.fresh)
    ]
    attempts = [run for run in ours if _counts(run, target, stock)]
    own = latest_attempts(attempts) | latest_attempts(
        r for r in attempts if r.created > target.began
    )
    counting = {run.id for run in attempts}
    others = [] if target.is_launch else [run for run in ours if run.id not in counting]
    candidates = _candidates(others, own, target, stock)
    carried = {
        run.slot: run
        for candidate in reversed(candidates)
        if candidate.repeats
        for run in candidate.runs.values()
    }
    return Selection(target, attempts, carried | own, candidates)


def plan_runs(selection: Selection, slots: Iterable[CaseSeed], retry: bool = False) -> RunPlan:
    """A failure is final only once it has happened anew, and with `retry` not even then."""
    target, plan = selection.target, RunPlan([], {})
    for slot in slots:
        run = selection.runs.get(slot)
        is_usable = bool(run and (run.succeeded or run.status in ACTIVE))
        if run and selection.is_new(run):
            is_usable = is_usable or not retry
        elif slot[0] in target.renewed_cases or slot in target.renewed_slots:
            is_usable = is_usable and target.one_run_suffices
        if run and is_usable:
            plan.keeps[slot] = run
        else:
            plan.starts.append(slot)
    return plan


def witnesses_for_each(cases: int) -> int:
    return math.ceil(VERIFICATION_SEEDS / cases)


def _counts(run: RunRecord, target: Target, stock: CacheState) -> bool:
    has_our_code = run.spec.version == target.specs[run.case].version
    if not target.is_launch:
        return (run.id in stock.started_here and has_our_code) or not _doubts(run, target, stock)
    if target.tags:
        return has_our_code and set(target.tags) <= set(run.tags)
    return has_our_code and run.fingerprint.environment_hash in (None, target.environment_hash)


def _doubts(run: RunRecord, target: Target, stock: CacheState) -> tuple[FingerprintMismatch, ...]:
    """Runs with equal doubts ran under the same conditions, so a few can speak for all."""
    spec, wanted, found = run.spec, target.specs[run.case], []
    # Only a trace can say that the run read none of the ignored files that differ.
    is_same_code = run.succeeded and run.fingerprint.trace and spec.code_hash == wanted.code_hash
    if spec.tree_hash != wanted.tree_hash and not is_same_code:
        found.append(
            FingerprintMismatch("code", spec.describe or "", spec.code_hash or spec.tree_hash)
        )
    if spec.scripts != wanted.scripts:
        found.append(FingerprintMismatch("file", "a script outside git", spec.scripts))
    doubts = (*found, *stock.doubts.get(run.id, ()))
    return tuple(d for d in doubts if not (target.one_run_suffices and d.differs_only_by_rounding))


def _may_take(spec: RunSpec, wanted: RunSpec, target: Target) -> bool:
    if spec.tree_hash == wanted.tree_hash or spec.code_hash == wanted.code_hash:
        return True
    is_of_a_commit = bool(spec.commit) and DIRTY not in str(spec.describe)
    is_under_test = any(
        n in target.under_test for n in (spec.commit, spec.tree_hash, spec.code_hash)
    )
    return target.borrows and is_of_a_commit and not is_under_test


def _candidates(
    others: list[RunRecord], own: Mapping[CaseSeed, RunRecord], target: Target, stock: CacheState
) -> list[Candidate]:
    by_doubts, failures = defaultdict(list), defaultdict(list)
    for run in others:
        if run.succeeded and _may_take(run.spec, target.specs[run.case], target):
            by_doubts[run.case, _doubts(run, target, stock)].append(run)
        elif run.failure:
            failures[run.case, run.spec.tree_hash].append(run)

    by_case = defaultdict(list)
    for (case, doubts), runs in by_doubts.items():
        # The seeds that failed beside them come along, lest only the survivors be kept.
        failed = [run for tree in {r.spec.tree_hash for r in runs} for run in failures[case, tree]]
        latest = {run.seed: run for run in latest_attempts([*runs, *failed]).values()}
        retried = {
            seed: (run.id, own[run.slot].id)
            for seed, run in latest.items()
            if run.succeeded and run.slot in own and own[run.slot].succeeded
        }
        if (named := stock.baselines.get(case)) is None:
            is_baseline = len(latest) >= max(
                VERIFICATION_SEEDS, sum(name == case for name, _ in own)
            )
        else:
            is_baseline = 2 * sum(run.id in named for run in runs) >= len(named)
        found = Candidate(
            case, doubts, latest, retried, is_baseline, _only_rounds(runs, doubts, target)
        )
        by_case[case].append(replace(found, within_spread=stock.within_spread.get(found.retries)))
    best = [
        candidate
        for found in by_case.values()
        for candidate in sorted(found, key=_promise, reverse=True)[:MOST_CANDIDATES]
    ]
    return [replace(found, repeats=_repeats(found, best, target, stock)) for found in best]


def _only_rounds(
    runs: list[RunRecord], doubts: Sequence[FingerprintMismatch], target: Target
) -> bool:
    """They may already have been shown to hold for this code: by repeating, or by lockstep."""
    tree = target.specs[runs[0].case].tree_hash
    if any(tree in run.reused_for for run in runs):
        doubts = [d for d in doubts if d.kind != "code" and d.name not in target.tracked]
    return all(doubt.differs_only_by_rounding for doubt in doubts)


def _promise(candidate: Candidate) -> tuple[int, bool, str]:
    newest = max(run.created for run in candidate.runs.values())
    return len(candidate.runs), not candidate.is_of_other_code, newest


def _repeats(
    candidate: Candidate, everyone: list[Candidate], target: Target, stock: CacheState
) -> bool | None:
    outcomes = [stock.repeats.get(pair) for pair in candidate.retried.values()]
    if False in outcomes:
        return False
    if not outcomes or None in outcomes:
        return None
    if candidate.is_cosmetic or len(outcomes) >= min(VERIFICATION_SEEDS, len(candidate.good_seeds)):
        return True
    # Other cases' seeds count too, where they have come through the same change.
    seeds = {
        seed
        for other in everyone
        if other.changes == candidate.changes
        for seed, pair in other.retried.items()
        if stock.repeats.get(pair)
    }
    has_its_share = len(outcomes) >= witnesses_for_each(len(target.specs))
    return (has_its_share and len(seeds) >= VERIFICATION_SEEDS) or None

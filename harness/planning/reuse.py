"""Decide which stored runs a version may reuse. docs/reuse.md gives the reasons."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.base.runs import DIRTY, CaseSeed
from harness.store.record import ACTIVE, FingerprintMismatch, RunRecord, RunSpec, latest_attempts

# The number of distinct seeds that must repeat exactly, over all cases, before two versions count
# as identical or before stored runs are reused despite a fingerprint mismatch.
VERIFICATION_SEEDS = 3
FEWEST_TO_KEEP = 5  # with fewer stored seeds, their spread cannot be estimated
MOST_CANDIDATES = 10  # per case, because each candidate costs the reading of a few logs

Reruns = tuple[tuple[str, str], ...]  # pairs of ids: a stored run, and a new run of the same seed


@dataclass(frozen=True)
class Target:
    """The runs that one version needs, and the rules for which stored runs may stand in."""

    specs: Mapping[str, RunSpec]  # by case, for any seed
    began: str  # a run that was created after this time counts as new
    # `launch` accepts any run of the same code and tags, even if packages or hardware have changed.
    # Other commands accept only runs that would give the same result today.
    is_launch: bool = False
    tags: Sequence[str] = ()
    environment_hash: str | None = None
    fresh: bool = False  # only new runs are used
    # Stored runs of these cases and slots are used, but any that a plan asks for are run again.
    renewed_cases: Collection[str] = ()
    renewed_slots: Collection[CaseSeed] = ()
    lowest_seed: int = 0
    borrows: bool = False  # runs of other commits may be reused, if their seeds repeat
    under_test: Collection[str] = ()  # the commits and trees whose runs are never borrowed
    tracked: Collection[str] = ()  # the files in this version's git tree
    # The sides differ only in ignored files that no run is known to read. One run of each case
    # then stands for both sides, so its scores, its timings and its CPU do not matter.
    one_run_suffices: bool = False


@dataclass(frozen=True)
class CacheState:
    """The stored runs, and the facts about them that took I/O to find out. Keys are run ids."""

    records: Sequence[RunRecord]  # with the target's case names and scoring
    mismatches: Mapping[str, tuple[FingerprintMismatch, ...]] = field(default_factory=dict)
    repeats: Mapping[tuple[str, str], bool] = field(default_factory=dict)  # by stored run and rerun
    within_spread: Mapping[Reruns, bool] = field(default_factory=dict)
    started_here: Collection[str] = ()  # these ran under today's conditions by definition
    baselines: Mapping[str, Collection[str] | None] = field(default_factory=dict)  # ids by case


@dataclass(frozen=True)
class Candidate:
    """Stored runs of one case with the same fingerprint mismatches, which may still be reusable.

    They all ran under the same conditions, so running a few of their seeds again tests them all.
    """

    case: str
    mismatches: tuple[FingerprintMismatch, ...]
    runs: Mapping[int, RunRecord]  # by seed
    rerun_by_seed: Mapping[int, tuple[str, str]]  # the ids of the stored run and of its rerun
    is_baseline: bool  # these runs are the case's baseline, until `baseline` is run again
    differs_only_by_rounding: bool  # a new run would do the same computation, rounded differently
    repeats: bool | None = None  # the reruns were exactly equal; None until there are enough
    within_spread: bool | None = None  # the reruns scored like the stored runs; None likewise

    @property
    def may_be_kept(self) -> bool:
        """Whether the runs may serve as a sample of the scores even if they do not repeat.

        Different rounding changes a run no more than a different seed does.
        """
        return (
            self.differs_only_by_rounding
            and len(self.good_seeds) >= FEWEST_TO_KEEP
            and not self.repeats
            and self.within_spread is not False
        )

    @property
    def reruns(self) -> Reruns:
        return tuple(self.rerun_by_seed.values())

    @property
    def good_seeds(self) -> list[int]:
        return sorted(seed for seed, run in self.runs.items() if run.succeeded)

    @property
    def is_of_other_code(self) -> bool:
        return any(mismatch.kind == "code" for mismatch in self.mismatches)

    @property
    def is_cosmetic(self) -> bool:
        """Whether the files that the runs read differ only in comments and formatting."""
        return all(mismatch.is_cosmetic or mismatch.kind == "code" for mismatch in self.mismatches)

    @property
    def changes(self) -> tuple[tuple[str, str], ...]:
        """The distinct kinds and names of the mismatches."""
        return tuple(dict.fromkeys((mismatch.kind, mismatch.name) for mismatch in self.mismatches))


@dataclass(frozen=True)
class Selection:
    """The stored runs that a version can use now, and the candidates that it may come to use."""

    target: Target
    attempts: Sequence[RunRecord]  # every run without a mismatch, including earlier attempts
    runs: Mapping[CaseSeed, RunRecord]  # the run to use for each slot, even if it failed
    candidates: Sequence[Candidate]  # within each case, the most promising comes first

    def of_case(self, case: str) -> dict[int, RunRecord]:
        """Return the selected runs of a case that succeeded, by seed."""
        return {s: run for (c, s), run in sorted(self.runs.items()) if c == case and run.succeeded}

    def largest_candidate(self, case: str) -> Candidate | None:
        return next((candidate for candidate in self.candidates if candidate.case == case), None)

    def worth_testing(self, case: str) -> Candidate | None:
        """Return the case's largest candidate, if it may prove reusable and would add seeds."""
        if self.target.one_run_suffices:
            return None
        candidate, selected = self.largest_candidate(case), self.of_case(case)
        if candidate and candidate.may_be_kept and set(candidate.good_seeds) - selected.keys():
            return candidate
        return (
            candidate
            if candidate and candidate.repeats is None and len(candidate.good_seeds) > len(selected)
            else None
        )

    def kept(self, cases: Iterable[str]) -> dict[CaseSeed, RunRecord]:
        """Return the stored runs that do not repeat exactly, but still serve as a sample of scores.

        They are used even for the seeds that ran again. Those seeds were chosen as the best and the
        worst, so replacing them would understate the spread. Only a timing needs the new runs.
        """
        candidates = (candidate for candidate in map(self.worth_testing, cases) if candidate)
        return {
            run.slot: run
            for candidate in candidates
            if candidate.within_spread
            for run in candidate.runs.values()
            if run.succeeded
            if not (selected := self.runs.get(run.slot))
            or (selected.succeeded and run.case not in self.target.renewed_cases)
        }

    def stale_baselines(self) -> list[Candidate]:
        """Return the baselines that no longer repeat and cannot be kept, at most one per case."""
        stale = [
            candidate
            for candidate in self.candidates
            if candidate.is_baseline and candidate.repeats is False and not candidate.within_spread
        ]
        return list({candidate.case: candidate for candidate in reversed(stale)}.values())

    def is_new(self, run: RunRecord) -> bool:
        """Return whether a run was created after the current sweep began."""
        return run.created > self.target.began


@dataclass(frozen=True)
class RunPlan:
    """For some slots of one version, which need a new run and which already have one."""

    starts: list[CaseSeed]
    keeps: dict[CaseSeed, RunRecord]  # runs that have ended or are active

    @property
    def pending(self) -> list[CaseSeed]:
        """The slots that have to be waited for: those to start, and those with an active run."""
        return [*self.starts, *(slot for slot, run in self.keeps.items() if run.status in ACTIVE)]


def select(target: Target, cache: CacheState) -> Selection:
    """Choose the stored run to use for each slot, and group the other runs into candidates."""
    eligible = [
        run
        for run in cache.records
        if run.spec.invocation == target.specs[run.case].invocation
        and run.seed >= target.lowest_seed
        and (run.created > target.began or not target.fresh)
    ]
    attempts = [run for run in eligible if _is_usable(run, target, cache)]
    selected = latest_attempts(attempts) | latest_attempts(
        r for r in attempts if r.created > target.began
    )
    attempt_ids = {run.id for run in attempts}
    others = [] if target.is_launch else [run for run in eligible if run.id not in attempt_ids]
    candidates = _candidates(others, selected, target, cache)
    verified = {
        run.slot: run
        for candidate in reversed(candidates)
        if candidate.repeats
        for run in candidate.runs.values()
    }
    return Selection(target, attempts, verified | selected, candidates)


def plan_runs(selection: Selection, slots: Iterable[CaseSeed], retry: bool = False) -> RunPlan:
    """Decide for each slot whether to start a run or to keep the selected one.

    A run that failed in an earlier command is started again. A run that failed in this command is
    started again only with `retry`.
    """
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


def verification_seeds_per_case(cases: int) -> int:
    """Return each case's share of the verification seeds, rounded up."""
    return math.ceil(VERIFICATION_SEEDS / cases)


def _is_usable(run: RunRecord, target: Target, cache: CacheState) -> bool:
    """Return whether a stored run can be used as it is, without running any seed again."""
    has_same_code = run.spec.version == target.specs[run.case].version
    if not target.is_launch:
        return (run.id in cache.started_here and has_same_code) or not _mismatches(
            run, target, cache
        )
    if target.tags:
        return has_same_code and set(target.tags) <= set(run.tags)
    return has_same_code and run.fingerprint.environment_hash in (None, target.environment_hash)


def _mismatches(
    run: RunRecord, target: Target, cache: CacheState
) -> tuple[FingerprintMismatch, ...]:
    """Return how a run's code and fingerprint differ from those of a run started now."""
    spec, wanted, in_code = run.spec, target.specs[run.case], []
    # Equal code hashes leave out ignored files. Only a trace shows whether the run read those.
    is_same_code = run.succeeded and run.fingerprint.trace and spec.code_hash == wanted.code_hash
    if spec.tree_hash != wanted.tree_hash and not is_same_code:
        in_code.append(
            FingerprintMismatch("code", spec.describe or "", spec.code_hash or spec.tree_hash)
        )
    if spec.scripts != wanted.scripts:
        in_code.append(FingerprintMismatch("file", "a script outside git", spec.scripts))
    mismatches = (*in_code, *cache.mismatches.get(run.id, ()))
    return tuple(
        d for d in mismatches if not (target.one_run_suffices and d.differs_only_by_rounding)
    )


def _may_borrow(spec: RunSpec, wanted: RunSpec, target: Target) -> bool:
    """Return whether a stored run may become a candidate, given the code that it ran."""
    if spec.tree_hash == wanted.tree_hash or spec.code_hash == wanted.code_hash:
        return True
    is_of_a_commit = bool(spec.commit) and DIRTY not in str(spec.describe)
    is_under_test = any(
        n in target.under_test for n in (spec.commit, spec.tree_hash, spec.code_hash)
    )
    return target.borrows and is_of_a_commit and not is_under_test


def _candidates(
    others: list[RunRecord],
    selected: Mapping[CaseSeed, RunRecord],
    target: Target,
    cache: CacheState,
) -> list[Candidate]:
    """Group the runs that are not usable as they are by their case and their mismatches."""
    by_mismatches, failures = defaultdict(list), defaultdict(list)
    for run in others:
        if run.succeeded and _may_borrow(run.spec, target.specs[run.case], target):
            by_mismatches[run.case, _mismatches(run, target, cache)].append(run)
        elif run.failure:
            failures[run.case, run.spec.tree_hash].append(run)

    by_case = defaultdict(list)
    for (case, mismatches), runs in by_mismatches.items():
        # Include the seeds that failed on the same code, to avoid survivorship bias.
        failed = [run for tree in {r.spec.tree_hash for r in runs} for run in failures[case, tree]]
        latest = {run.seed: run for run in latest_attempts([*runs, *failed]).values()}
        reruns = {
            seed: (run.id, selected[run.slot].id)
            for seed, run in latest.items()
            if run.succeeded and run.slot in selected and selected[run.slot].succeeded
        }
        if (baseline_ids := cache.baselines.get(case)) is None:
            is_baseline = len(latest) >= max(
                VERIFICATION_SEEDS, sum(name == case for name, _ in selected)
            )
        else:
            is_baseline = 2 * sum(run.id in baseline_ids for run in runs) >= len(baseline_ids)
        candidate = Candidate(
            case,
            mismatches,
            latest,
            reruns,
            is_baseline,
            _differs_only_by_rounding(runs, mismatches, target),
        )
        by_case[case].append(
            replace(candidate, within_spread=cache.within_spread.get(candidate.reruns))
        )
    best = [
        candidate
        for of_case in by_case.values()
        for candidate in sorted(of_case, key=_priority, reverse=True)[:MOST_CANDIDATES]
    ]
    return [replace(c, repeats=_repeats(c, best, target, cache)) for c in best]


def _differs_only_by_rounding(
    runs: list[RunRecord], mismatches: Sequence[FingerprintMismatch], target: Target
) -> bool:
    """Return whether all of the mismatches can only change how numbers are rounded.

    A change of code is disregarded if an earlier check showed that these runs hold for this code,
    either by repeating them or by lockstep.
    """
    tree = target.specs[runs[0].case].tree_hash
    if any(tree in run.reused_for for run in runs):
        mismatches = [d for d in mismatches if d.kind != "code" and d.name not in target.tracked]
    return all(mismatch.differs_only_by_rounding for mismatch in mismatches)


def _priority(candidate: Candidate) -> tuple[int, bool, str]:
    newest = max(run.created for run in candidate.runs.values())
    return len(candidate.runs), not candidate.is_of_other_code, newest


def _repeats(
    candidate: Candidate, all_candidates: list[Candidate], target: Target, cache: CacheState
) -> bool | None:
    """Return whether a candidate's seeds repeat exactly, or None if too few have run again."""
    outcomes = [cache.repeats.get(pair) for pair in candidate.rerun_by_seed.values()]
    if False in outcomes:
        return False
    if not outcomes or None in outcomes:
        return None
    if candidate.is_cosmetic or len(outcomes) >= min(VERIFICATION_SEEDS, len(candidate.good_seeds)):
        return True
    # Seeds of other cases count too, if they repeated despite the same mismatches.
    seeds = {
        seed
        for other in all_candidates
        if other.changes == candidate.changes
        for seed, pair in other.rerun_by_seed.items()
        if cache.repeats.get(pair)
    }
    has_its_share = len(outcomes) >= verification_seeds_per_case(len(target.specs))
    return (has_its_share and len(seeds) >= VERIFICATION_SEEDS) or None

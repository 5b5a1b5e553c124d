"""Which stored runs a version of the code may call its own. docs/reuse.md gives the reasons."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from harness.base.metrics import MetricChoice
from harness.base.runs import CaseSeed, Finding, Run, Side
from harness.base.tags import DIRTY
from harness.judging.sameness import equal, likeness
from harness.running.doubts import Doubt
from harness.running.sweep import Sweep
from harness.running.trace import Trace
from harness.sources.choice import choose_curves
from harness.sources.options import ReadOptions
from harness.sources.stored import side_from_attempts
from harness.store.manifest import Manifest, latest_attempts

MOST_GROUPS = 10  # of each case; each costs the reading of one log


@dataclass
class Group:
    """Stored runs of one case that the same doubts hang over."""

    case: str
    doubts: tuple[Doubt, ...]
    runs: dict[int, Manifest]  # by seed
    repeats: bool | None = None  # whether one of them came out the same today

    @property
    def is_of_other_code(self) -> bool:
        return any(doubt.kind == "code" for doubt in self.doubts)

    @property
    def changes(self) -> tuple[tuple[str, str], ...]:
        return tuple(dict.fromkeys((doubt.kind, doubt.name) for doubt in self.doubts))


@dataclass
class Version:
    """One side of a check: its sweep, and the stored runs that it may take over."""

    sweep: Sweep
    may_borrow: Callable[[Manifest], bool] = lambda run: False  # from other code
    seed_counts: Callable[[int], bool] = lambda seed: True
    fresh: bool = False
    stored: list[Manifest] = field(init=False)  # of its commands, in any code
    runs: dict[CaseSeed, Manifest] = field(init=False)  # all that count, failed ones too
    groups: list[Group] = field(init=False)  # of each case, the most promising first

    def __post_init__(self) -> None:
        counting = self.sweep.attempts()
        self._claim(counting)
        self.stored = self.sweep.of_any_code()
        self.groups = [] if self.fresh else self._find_groups({run.id for run in counting})
        self._trace = functools.cache(lambda name: Trace.named(name, self.sweep.store))
        self.refresh()
        self._at_first = self.runs

    def refresh(self) -> None:
        """One that is beyond doubt goes before one that was carried over."""
        own = [self.sweep.settle(r) for r in self.sweep.attempts() if self.seed_counts(r.seed)]
        latest = latest_attempts(own)
        for group in (group for group in self.groups if group.repeats):
            for seed, run in group.runs.items():
                if (group.case, seed) not in latest:
                    latest[group.case, seed] = self.sweep.settle(run)
        self.runs = latest

    def first_seed(self, case: str, lowest: int) -> int:
        """One that is stored: if it can be, one whose run also settles the largest doubt."""
        ours = {
            seed for (name, seed), run in self._at_first.items() if name == case and run.succeeded
        }
        group = self._worth_testing(case, ours)
        hopeful = {seed for seed, run in group.runs.items() if run.succeeded} if group else set()
        choices = (hopeful & ours, hopeful, ours, {lowest})
        return next(min(found) for seeds in choices if (found := {s for s in seeds if s >= lowest}))

    def carry_over(self) -> None:
        """Hold each doubtful group against a run of the same seed that is beyond doubt."""
        ours = latest_attempts(self.sweep.attempts())
        for group in self.groups:
            pairs = (
                (old, ours.get((group.case, seed))) for seed, old in sorted(group.runs.items())
            )
            pair = next(((o, n) for o, n in pairs if n and n.succeeded and o.succeeded), None)
            if pair and group.repeats is None:
                old, new = map(self.sweep.settle, pair)
                is_beyond_doubt = not group.doubts
                group.repeats = is_beyond_doubt or (old.succeeded and self.is_repeat(old, new))
        self.refresh()
        code = self.sweep.checkout.snapshot.code
        for run in self.runs.values():
            self.sweep.store.note_reuse(run.id, code)

    def is_repeat(self, first: Manifest, second: Manifest) -> bool:
        """Equal in all that they logged but clocks, and not just by being flat."""
        sides = choose_curves(self.side([first]), self.side([second]), MetricChoice())
        old, new = (side.runs[0] for side in sides)
        scored = [m.key for m in sides[1].metrics[new.case] if not m.timing]
        both = old.curves.keys() & new.curves.keys()
        same_scores = all(key in both and equal(old.curves[key], new.curves[key]) for key in scored)
        return same_scores and likeness(old, new).repeats

    def side(self, runs: Iterable[Manifest]) -> Side:
        sweep, runs = self.sweep, list(runs)
        side = side_from_attempts(
            sweep.store, sweep.label, runs, ReadOptions(cache=sweep.store.cache)
        )
        new = {run.id for run in runs if sweep.is_new(run)}

        def marked(run: Run) -> Run:
            is_new = bool(run.folder and run.folder.name in new)
            return replace(run, is_new=is_new, fair_timing=is_new)

        return replace(side, runs=list(map(marked, side.runs)), findings=[])

    def traces(self, runs: Iterable[Manifest]) -> list[Trace]:
        """Of those that ran this very program."""
        program = self.sweep.checkout.program
        names = dict.fromkeys(run.trace for run in runs if run.trace and run.program == program)
        return list(filter(None, map(self._trace, names)))

    def findings(self, used: Iterable[Manifest]) -> list[Finding]:
        """What became of the stored runs that were in doubt."""
        ids = {run.id for run in used}
        counts: dict[tuple[str, tuple], int] = defaultdict(int)
        for case in self.sweep.cases:
            groups = [group for group in self.groups if group.case == case and group.doubts]
            for group in groups:
                if group.repeats:
                    carried = sum(run.id in ids for run in group.runs.values())
                    counts["carried_over", group.changes] += carried
                elif group.repeats is False and group is groups[0] and self._was_tested_now(group):
                    counts["not_carried_over", group.changes] += len(group.runs)
        return [
            Finding(kind, side=self.sweep.label, runs=runs, changes=changes)
            for (kind, changes), runs in counts.items()
            if runs
        ]

    def stale_baseline(self) -> Finding | None:
        """What has changed, if a case's largest set of stored runs no longer repeats."""
        for group in filter(self._outnumbers_ours, self._stale_groups()):
            commit = next(iter(group.runs.values())).commit if group.is_of_other_code else None
            seeds = len(group.runs)
            return Finding("stale_baseline", changes=group.changes, commit=commit, seeds=seeds)
        return None

    def changed_inputs(self) -> list[Finding]:
        """Edited files outside the code, which may be why the stored runs no longer repeat."""
        edited: set[str] = set()
        seeds = 0
        for group in self._stale_groups():
            trace = self._trace(next(run.trace for run in group.runs.values() if run.succeeded))
            if trace and (self._outnumbers_ours(group) or self._was_tested_now(group)):
                names = {name for kind, name in group.changes if kind == "file"}
                edited |= (names & trace.files.keys()) - trace.wrote.keys()
                seeds = max(seeds, len(group.runs))
        files = sorted(filter(self.sweep.checkout.is_local_input, edited))
        return [Finding("changed_inputs", files=files, seeds=seeds)] if files else []

    def _stale_groups(self) -> list[Group]:
        """Each case's largest, if it no longer repeats."""
        largest = {group.case: group for group in reversed(self.groups)}
        return [group for _, group in sorted(largest.items()) if group.repeats is False]

    def _outnumbers_ours(self, group: Group) -> bool:
        return len(group.runs) > sum(case == group.case for case, _ in self.runs)

    def _was_tested_now(self, group: Group) -> bool:
        return not any((group.case, seed) in self._at_first for seed in group.runs)

    def _worth_testing(self, case: str, ours: set[int]) -> Group | None:
        groups = (group for group in self.groups if group.case == case)
        return next((group for group in groups if len(group.runs) > len(ours)), None)

    def _find_groups(self, counting: set[str]) -> list[Group]:
        sweep = self.sweep
        code, program = sweep.checkout.snapshot.code, sweep.checkout.program
        by_doubts: dict[tuple[str, tuple[Doubt, ...]], list[Manifest]] = defaultdict(list)
        failures = defaultdict(list)
        for run in self.stored:
            is_ours = run.code == code or run.program == program
            if run.id in counting or not self.seed_counts(run.seed):
                continue
            if run.succeeded and (is_ours or self.may_borrow(run)):
                by_doubts[run.case, sweep.conditions.doubts(run)].append(run)
            elif run.failure:
                failures[run.case, run.code].append(run)
        by_case = defaultdict(list)
        for (case, doubts), runs in by_doubts.items():
            # The seeds that failed beside them come along, lest only the survivors be kept.
            failed = [run for tree in {run.code for run in runs} for run in failures[case, tree]]
            latest = latest_attempts([*runs, *failed])
            by_case[case].append(Group(case, doubts, {run.seed: run for run in latest.values()}))
        best = (
            sorted(found, key=_promise, reverse=True)[:MOST_GROUPS] for found in by_case.values()
        )
        return [group for groups in best for group in groups if self._claim(group.runs.values())]

    def _claim(self, runs: Iterable[Manifest]) -> bool:
        """Keep `gc` from these runs. False if it has already taken one."""
        return all(self.sweep.store.note_reuse(run.id, None) for run in runs)


def _promise(group: Group) -> tuple[int, bool, str]:
    return len(group.runs), not group.is_of_other_code, max(r.created for r in group.runs.values())


def is_of_a_commit(run: Manifest) -> bool:
    return bool(run.commit) and DIRTY not in str(run.describe)

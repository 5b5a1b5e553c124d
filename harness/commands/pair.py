"""The two sides of a check: which seeds each runs, and which stored runs each brings."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable

from harness.base.cases import Case
from harness.base.metrics import MetricChoice
from harness.base.runs import CaseSeed, Finding, Side
from harness.base.text import counted
from harness.commands.reuse import Version
from harness.diagnosis.changes import changed_files
from harness.diagnosis.untested import runs_the_same, unreached, untested_code, unverified_code
from harness.judging.rounds import SeedCounts, Seeds
from harness.running.checkout import Checkout
from harness.running.launcher import Progress, run_sweeps
from harness.running.sweep import Sweep
from harness.running.trace import Lines, Trace
from harness.services.tracking import Tracking
from harness.sources.choice import choose_curves
from harness.sources.stored import logged_keys
from harness.store.manifest import ACTIVE, Manifest, now

BySide = tuple[list[CaseSeed], list[CaseSeed]]


@dataclasses.dataclass(frozen=True)
class Reuse:
    """What a comparison may take from the store."""

    first_seed: int
    may_borrow: Callable[[Manifest], bool]  # runs of other code, for the base
    fresh: bool = False  # nothing at all
    from_first_seed: bool = False  # no lower seeds, even for the base


class Pair:
    def __init__(
        self,
        checkouts: tuple[Checkout, Checkout],
        cases: list[str],
        reuse: Reuse,
        lines: Lines,
        tracking: Tracking,
    ) -> None:
        self.cases, self.reuse, self.lines = cases, reuse, lines
        self._checkouts = checkouts
        self.changed_files = changed_files(*(checkout.snapshot for checkout in checkouts))
        self.used: tuple[list[Manifest], list[Manifest]] = [], []
        self._retraced: set[CaseSeed] = set()
        self._unreached, self._has_begun = lines, False
        self.timed = {name for name, case in checkouts[1].cases.items() if case.is_timed}
        began, made = now(), set[str]()

        def version(checkout: Checkout, is_head: bool) -> Version:
            def must_be_new(slot: CaseSeed) -> bool:
                return reuse.fresh or slot[0] in self.timed or (is_head and slot in self._retraced)

            own = tracking if is_head else dataclasses.replace(tracking, pull_request=None)
            sweep = Sweep(checkout, logged_keys, [], own, True, began, must_be_new, made)
            if is_head:
                sweep.lines = self._lines_to_watch
            return Version(
                sweep,
                may_borrow=lambda run: not is_head and reuse.may_borrow(run),
                seed_counts=lambda seed: seed >= reuse.first_seed or not reuse.from_first_seed,
                fresh=reuse.fresh,
            )

        self.base, self.head = version(checkouts[0], False), version(checkouts[1], True)
        self.first_seeds = {case: self.base.first_seed(case, reuse.first_seed) for case in cases}
        self._orders = {case: [seed] for case, seed in self.first_seeds.items()}
        self._retrace_if_needed()

    def sides(self, counts: SeedCounts, progress: Progress) -> tuple[Side, Side]:
        """Run what is missing. The base brings every stored seed, and the head only these."""
        if not self._has_begun:
            self._begin(progress)
        self._run(self.missing(counts), progress)
        before, after = self.base.runs, self.head.runs
        wanted = self._wanted(counts)
        stored = [s for s, run in before.items() if s[0] in self.cases and run.succeeded]
        self.used = (
            [before[slot] for slot in dict.fromkeys([*wanted[0], *stored])],
            [after[slot] for slot in wanted[1]],
        )
        self._unreached = unreached(self.lines, self.head.traces(after.values()))
        return choose_curves(
            self.base.side(self.used[0]), self.head.side(self.used[1]), MetricChoice()
        )

    def missing(self, counts: SeedCounts) -> BySide:
        def of(version: Version, wanted: list[CaseSeed]) -> list[CaseSeed]:
            return [s for s in wanted if not self._is_settled(version, version.runs.get(s))]

        old, new = self._wanted(counts)
        return of(self.base, old), of(self.head, new)

    def seconds_for(self, slots: BySide) -> float | None:
        """By the stored runs of the same commands, if there are any."""
        known = [r for r in (*self.base.stored, *self.head.stored, *self.used[1]) if r.succeeded]
        times = {c: [r.seconds for r in known if r.case == c and r.seconds] for c in self.cases}
        overall = [seconds for found in times.values() for seconds in found]
        runs = [case for case, _ in (*slots[0], *slots[1])]
        if not runs or not overall:
            return None if runs else 0
        typical = {case: statistics.median(times[case] or overall) for case in set(runs)}
        turns = math.ceil(len(runs) / self.head.sweep.executor.at_once(len(runs)))
        return turns * statistics.fmean(typical[case] for case in runs)

    def untested(self, cut_short: bool) -> list[Finding]:
        """A run that failed leaves no record of how far it got."""
        found = untested_code(*self._checkouts, self.changed_files, self.lines, *self._traces())
        unknown = ("never_loaded", "unreached_lines") if cut_short else ()
        return [finding for finding in found if finding.kind not in unknown]

    def unverified(self) -> Finding | None:
        before, after = self._traces()
        return unverified_code(*self._checkouts, self.changed_files, before + after)

    def findings(self) -> list[Finding]:
        return [*self.base.findings(self.used[0]), *self.head.findings(self.used[1])]

    def _traces(self) -> tuple[list[Trace], list[Trace]]:
        # A run that filled a shared folder may since have been replaced.
        base = [*self.base.stored, *self.used[0]]
        wrote = [t for t in self.base.traces(base) if t.wrote]
        return [*self.base.traces(self.used[0]), *wrote], self.head.traces(self.head.runs.values())

    def _begin(self, progress: Progress) -> None:
        """One seed of each side says which stored runs carry over, and so which seeds are next."""
        stored = counted(sum(run.succeeded for run in self.base.runs.values()), "stored run")
        progress.say(
            f"The base is {self.base.sweep.label} ({stored}), and the head {self.head.sweep.label}."
        )
        self._run(self.missing(dict.fromkeys(self.cases, Seeds(1, 1))), progress)
        self.base.carry_over()
        self.head.carry_over()
        for (case, seed), run in sorted(self.base.runs.items()):
            if case in self.cases and run.succeeded and seed >= self.reuse.first_seed:
                self._orders[case] += [seed] if seed != self.first_seeds[case] else []
        self._has_begun = True

    def _seeds(self, case: str, count: int) -> list[int]:
        """First those that the base has."""
        stored = self._orders[case]
        further = (seed for seed in itertools.count(self.reuse.first_seed) if seed not in stored)
        return list(itertools.islice(itertools.chain(stored, further), count))

    def _wanted(self, counts: SeedCounts) -> BySide:
        old: list[CaseSeed] = []
        new: list[CaseSeed] = []
        for case, count in counts.items():
            if case in self.timed:  # the two sides' runs take turns
                count = Seeds(max(count), max(count))
            old += [(case, seed) for seed in self._seeds(case, count.before)]
            new += [(case, seed) for seed in self._seeds(case, count.after)]

        def with_failures(slots: list[CaseSeed], runs: dict[CaseSeed, Manifest]) -> list[CaseSeed]:
            """A seed that is known to fail is tried too, lest the others hide it."""
            failed = [slot for slot, run in runs.items() if run.failure and slot[0] in counts]
            return sorted({*slots, *failed}, key=lambda slot: slot[::-1])

        return with_failures(old, self.base.runs), with_failures(new, self.head.runs)

    def _is_settled(self, version: Version, run: Manifest | None) -> bool:
        """A failure counts only once it has happened again, now."""
        if not run:
            return False
        return (version.sweep.is_new(run) and run.status not in ACTIVE) or (
            run.succeeded and run.case not in self.timed
        )

    def _run(self, slots: BySide, progress: Progress) -> None:
        sweeps = self.base.sweep, self.head.sweep
        work = [(sweep, seeds) for sweep, seeds in zip(sweeps, slots, strict=True) if seeds]
        # If only ignored files differ, the head can take the base's runs once it has seen them.
        turns = [[side] for side in work] if runs_the_same(*self._checkouts) else [work]
        for turn in filter(None, turns):
            run_sweeps(turn, progress)
            self.base.refresh()
            self.head.refresh()

    def _lines_to_watch(self, case: Case) -> Lines:
        return {} if case.is_timed and self._has_begun else self._unreached  # tracing takes time

    def _retrace_if_needed(self) -> None:
        """A stored run of the head may not have been asked about these lines."""
        runs = self.head.runs
        self._unreached = unreached(self.lines, self.head.traces(runs.values()))
        for case, seed in self.first_seeds.items():
            traces = self.head.traces(run for run in runs.values() if run.case == case)
            ran = {name for trace in traces for name in trace.code}
            traced = {(n, line) for t in traces for n, found in t.traced.items() for line in found}
            wanted = {(n, s[0]) for n, spans in self._unreached.items() if n in ran for s in spans}
            if wanted - traced:
                self._retraced.add((case, seed))
        self.head.refresh()

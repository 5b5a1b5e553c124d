"""Has sweeps' runs run, in batches where they can, and sees each to its end."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from harness.base.errors import UserError
from harness.base.runs import CaseSeed
from harness.base.suite import Suite
from harness.judging.computation import Computation
from harness.judging.result import Result
from harness.running.supervisor import Job
from harness.running.sweep import Sweep, executor_named
from harness.store.record import ACTIVE, MACHINE_FAULTS, RunRecord
from harness.store.store import Store


class Progress:
    """Hears how a sweep goes. This one shows nothing."""

    def planned(self, label: str, to_run: int, reused: int) -> None: ...
    def running(self, runs: list[RunRecord]) -> None: ...
    def ended(self, run: RunRecord, retried: bool) -> None: ...
    def judged(self, round_number: int, result: Result) -> None: ...
    def followed(self, found: Computation) -> None: ...
    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...


class Cancelled(UserError):
    exit_status = 4  # as for any run that failed


def run_sweeps(work: Sequence[tuple[Sweep, list[CaseSeed]]], progress: Progress) -> None:
    """Give each sweep a run of these slots, on one set of workers. Raises if any is cancelled."""
    driver = _Driver(work[0][0], len(work[0][1]), progress)
    planned = []
    for sweep, slots in work:
        runs = sweep.queue(slots)
        reused = sum(run.succeeded for run in runs)
        progress.planned(sweep.label, len(runs) - reused, reused)
        planned += [(position, run, sweep) for position, run in enumerate(runs)]
        for message in (*sweep.checkout.notices, *driver.store.damaged.values()):
            progress.warn(message)
    for _, run, sweep in sorted(planned, key=lambda item: item[0]):  # the sides take turns
        driver.add(run, sweep, sweep.suite.retries)
    try:
        driver.finish()
    except KeyboardInterrupt:  # on any other error the runs go on, and record themselves
        raise KeyboardInterrupt(driver.executor.interrupt()) from None
    for sweep, _ in work:
        for warning in sweep.tracking.finish():
            progress.say(warning)
    if driver.was_cancelled:
        raise Cancelled(
            "Runs were cancelled, so no more start. The same command goes on from here."
        )


def cancel(store: Store, name: str | None) -> list[RunRecord]:
    """End the unfinished runs of a tag, or all of them, wherever they are. Returns those."""
    runs = [r for r in (store.named(name) if name else store.all_runs()) if r.status in ACTIVE]
    cancel_runs(store, runs)
    return runs


def cancel_runs(store: Store, runs: list[RunRecord]) -> None:
    for run in runs:
        (store.folder(run.id) / "cancel").touch()
    store.cancel_queued(runs)
    for executor in {run.handle.executor for run in runs if run.handle}:
        its_own = [run for run in runs if run.handle and run.handle.executor == executor]
        executor_named(executor)(store, Suite()).stop(its_own)


class _Driver:
    def __init__(self, sweep: Sweep, slots: int, progress: Progress) -> None:
        self.store, self.progress = sweep.store, progress
        self.queued: dict[str, RunRecord] = {}  # of a batch, only the first
        self.unbatched: list[RunRecord] = []
        self.companions: dict[str, list[RunRecord]] = {}  # by the first of their batch
        self.watched: dict[str, RunRecord] = {}  # handed to the executor, or found running
        self.following: set[str] = set()  # of those, the ones left to another run's process
        self.owners: dict[str, Sweep] = {}
        self.retries_left: dict[str, int] = {}
        self.without_probe: set[str] = set()  # the ids of retries after a fault signal
        self.executor = type(sweep.executor)(self.store, sweep.suite, progress.say)
        self.was_cancelled = False
        self.largest_batch = sweep.suite.seeds_per_batch
        # Threads change the arithmetic, so their number does not follow what is left to run.
        self.threads = self.executor.threads(slots if sweep.target.is_launch else None)

    def add(self, run: RunRecord, sweep: Sweep, retries: int, alone: bool = False) -> None:
        if run.succeeded:
            sweep.tracking.upload(self.store, run, sweep.tags)
        elif run.id not in self.owners:  # two sides of the same code share their runs
            self.owners[run.id], self.retries_left[run.id] = sweep, retries
            self._place(run, alone)

    def _place(self, run: RunRecord, alone: bool = False) -> None:
        if run.handle and run.handle.executor != self.executor.name:
            other = run.handle.executor
            raise UserError(
                f"Some of these runs are on {other.title()}. Re-attach with --executor {other}, or "
                "end them with: curvediff cancel"
            )
        can_be_batched = self.owners[run.id].cases[run.case].trains_in_batches
        if run.status != "queued" or run.batch:
            self.watched[run.id] = run
            self.following |= {run.id} if run.batch else set()
        elif can_be_batched and not alone and not run.handle:
            self.unbatched.append(run)
        else:
            self.queued[run.id] = run

    def finish(self) -> None:
        while self.queued or self.unbatched or self.watched:
            ended = self._look()
            self._form_batches()
            for run_id in self.executor.submit(self.queued.values(), self._processes(), self._job):
                companions = self.companions.pop(run_id, [])
                self.watched |= {run.id: run for run in (self.queued.pop(run_id), *companions)}
                self.following |= {run.id for run in companions}
            for run in ended:  # only now, so that no worker waits while logs are read
                self._end(run)
            self.progress.running([r for r in self.watched.values() if r.status == "running"])
            if self.queued or self.watched:
                self.executor.poll(self._processes())

    def _form_batches(self) -> None:
        groups = defaultdict(list)
        for run in self.unbatched:
            groups[id(self.owners[run.id]), run.case].append(run)
        self.unbatched = []
        for first, *others in split_into_batches(
            list(groups.values()), self.executor.capacity, self.largest_batch
        ):
            self.queued[first.id], self.companions[first.id] = first, others

    def _processes(self) -> list[RunRecord]:
        """What the executor sees of the watched runs: of a batch, only the first."""
        firsts = {run.batch for run in self.watched.values() if run.batch} - self.watched.keys()
        elsewhere = (run for run in map(self.store.read, firsts) if run and run.status in ACTIVE)
        return [*(run for run in self.watched.values() if run.id not in self.following), *elsewhere]

    def _job(self, run: RunRecord) -> Job:
        sweep, companions = self.owners[run.id], []
        if sweep.cases[run.case].trains_in_batches:
            wanted = (other.id for other in self.companions.get(run.id, []))
            companions = self.store.form_batch(run.id, wanted)
        job = sweep.job(run, self.threads, companions)
        return replace(job, with_probe=run.id not in self.without_probe)

    def _look(self) -> list[RunRecord]:
        """Refresh the watched runs, and hand over those that have ended."""
        ended = []
        for run_id, seen in list(self.watched.items()):
            first = self.watched.get(seen.batch or "")
            if first and first.status == seen.status:  # its batch is as it was
                continue
            run = self.store.read(run_id)
            if not run:
                raise UserError(self.store.damaged[run_id])
            if run.status not in ACTIVE:
                del self.watched[run_id]
                ended.append(run)
            elif run.batch:
                self.watched[run_id] = run
                self.following.add(run_id)
            elif run_id not in self.following:
                self.watched[run_id] = run
            elif not self._is_about_to_start(run_id):  # another launcher's batch left it out
                del self.watched[run_id]
                self.following.remove(run_id)
                self._place(run)
        return ended

    def _is_about_to_start(self, run_id: str) -> bool:
        first = self.watched.get(self.store.intended_batch(run_id) or "")
        return bool(first and first.status in ACTIVE)

    def _end(self, run: RunRecord) -> None:
        sweep, retries = self.owners[run.id], self.retries_left[run.id]
        run = sweep.ended(run)
        self.was_cancelled |= run.status == "cancelled"
        # One seed can bring a whole batch down, and only running each alone shows which.
        alone = run.outcome.batch_size > 1 and run.status in ("crashed", "timeout")
        alone = alone and run.outcome.exit_status != 0
        # The probe itself may be what crashed the interpreter, and the change must not be blamed.
        had_probe = run.id not in self.without_probe
        drop_probe = had_probe and run.outcome.died_from_fault and not alone
        is_free_retry = alone or drop_probe
        again = is_free_retry or (run.status in MACHINE_FAULTS and retries > 0)
        again = again and not self.was_cancelled
        self.progress.ended(run, again)
        if again:
            (retry,) = sweep.queue([run.slot])
            if drop_probe or not had_probe:
                self.without_probe.add(retry.id)
            runs_alone = alone or retry.id in self.without_probe
            self.add(retry, sweep, retries - (not is_free_retry), runs_alone)
        else:
            sweep.tracking.upload(self.store, run, sweep.tags)


def split_into_batches(
    groups: Sequence[Sequence[RunRecord]], workers: int | None, largest: int
) -> list[Sequence[RunRecord]]:
    """As few as keep the workers busy. Each group, the seeds of one case, is split evenly."""
    total = sum(map(len, groups))
    size = min(largest, math.ceil(total / workers)) if workers else largest
    batches = []
    for group in groups:
        count = math.ceil(len(group) / size)
        edges = [len(group) * number // count for number in range(count + 1)]
        batches += [group[edges[i] : edges[i + 1]] for i in range(count)]
    return batches

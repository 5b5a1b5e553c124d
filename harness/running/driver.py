"""Schedule the runs of one or two sweeps, in batches where possible, and wait for them to end."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.base.errors import UserError
from harness.base.runs import CaseSeed
from harness.base.suite import Suite
from harness.judging.computation import Computation
from harness.judging.result import Result
from harness.running.supervisor import Job
from harness.running.sweep import Sweep
from harness.running.version import executor_named
from harness.store.record import ACTIVE, MACHINE_FAULTS, RunRecord
from harness.store.store import Store
from harness.store.trace import Lines


class Progress:
    """Receives progress events from a running command. This base class ignores them all."""

    def planned(self, label: str, to_run: int, reused: int) -> None: ...
    def running(self, runs: list[RunRecord]) -> None: ...
    def ended(self, run: RunRecord, retried: bool) -> None: ...
    def judged(self, round_number: int, result: Result) -> None: ...
    def followed(self, computation: Computation) -> None: ...
    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...


class Cancelled(UserError):
    exit_status = 4  # the same status as for a failed run


@dataclass(frozen=True)
class SweepWork:
    """The slots that one sweep should run, and the changed lines that those runs should trace."""

    sweep: Sweep
    slots: Sequence[CaseSeed]
    lines: Mapping[str, Lines] = field(default_factory=dict)  # by case


def run_sweep(
    sweep: Sweep,
    slots: Sequence[CaseSeed],
    progress: Progress,
    lines: Mapping[str, Lines] | None = None,
) -> None:
    """Make sure that a sweep has a finished or failed run for each slot."""
    run_sweeps([SweepWork(sweep, slots, lines or {})], progress)


def run_sweeps(all_work: Sequence[SweepWork], progress: Progress) -> None:
    """Run several sweeps on one set of workers. Raises `Cancelled` if any run is cancelled."""
    driver = _Driver(all_work[0].sweep, len(all_work[0].slots), progress)
    planned = []
    for work in all_work:
        runs = work.sweep.queue(work.slots)
        reused = sum(run.succeeded for run in runs)
        progress.planned(work.sweep.version.label, len(runs) - reused, reused)
        planned += [(position, run, work) for position, run in enumerate(runs)]
        for message in (*work.sweep.checkout.notices, *driver.store.damaged.values()):
            progress.warn(message)
    # Interleave the sweeps, so that both run under the same load.
    for _, run, work in sorted(planned, key=lambda item: item[0]):
        driver.add(run, work, work.sweep.suite.retries)
    try:
        driver.finish()
    except KeyboardInterrupt:  # after any other error, the runs continue and record themselves
        raise KeyboardInterrupt(driver.executor.interrupt()) from None
    for work in all_work:
        for warning in work.sweep.version.tracking.finish():
            progress.say(warning)
    if driver.was_cancelled:
        raise Cancelled(
            "Runs were cancelled, so no more are started. Run the same command again to continue."
        )


def cancel(store: Store, name: str | None) -> list[RunRecord]:
    """Cancel the unfinished runs with this tag, or all unfinished runs, and return them."""
    runs = [r for r in (store.named(name) if name else store.all_runs()) if r.status in ACTIVE]
    cancel_runs(store, runs)
    return runs


def cancel_runs(store: Store, runs: list[RunRecord]) -> None:
    for run in runs:
        (store.folder(run.id) / "cancel").touch()
    store.cancel_queued(runs)
    for executor in {run.handle.executor for run in runs if run.handle}:
        executor_runs = [run for run in runs if run.handle and run.handle.executor == executor]
        executor_named(executor)(store, Suite()).stop(executor_runs)


class _Driver:
    """Submits queued runs to an executor, polls them, and retries those that may be retried."""

    def __init__(self, sweep: Sweep, slots: int, progress: Progress) -> None:
        self.store, self.progress = sweep.store, progress
        self.queued: dict[str, RunRecord] = {}  # for a batch, only its first run
        self.unbatched: list[RunRecord] = []
        self.companions: dict[str, list[RunRecord]] = {}  # by the id of their batch's first run
        self.watched: dict[str, RunRecord] = {}  # submitted here, or by another launcher
        self.following: set[str] = set()  # watched runs that another run's process trains
        self.owners: dict[str, SweepWork] = {}
        self.retries_left: dict[str, int] = {}
        self.without_probe: set[str] = set()  # the ids of retries after a fault signal
        self.executor = type(sweep.version.executor)(self.store, sweep.suite, progress.say)
        self.was_cancelled = False
        self.largest_batch = sweep.suite.seeds_per_batch
        # The thread count affects rounding, so it must not depend on how many runs are left.
        self.threads = self.executor.threads(slots if sweep.target.is_launch else None)

    def add(self, run: RunRecord, work: SweepWork, retries: int, alone: bool = False) -> None:
        if run.succeeded:
            work.sweep.version.tracking.upload(self.store, run, work.sweep.version.tags)
        elif run.id not in self.owners:  # two sides of the same code share their runs
            self.owners[run.id], self.retries_left[run.id] = work, retries
            self._place(run, alone)

    def _place(self, run: RunRecord, alone: bool = False) -> None:
        if run.handle and run.handle.executor != self.executor.name:
            other = run.handle.executor
            raise UserError(
                f"Some of these runs are on {other.title()}. Re-attach with --executor {other}, or "
                "end them with: curvediff cancel"
            )
        can_be_batched = self.owners[run.id].sweep.cases[run.case].trains_in_batches
        if run.status != "queued" or run.batch:
            self.watched[run.id] = run
            self.following |= {run.id} if run.batch else set()
        elif can_be_batched and not alone and not run.handle:
            self.unbatched.append(run)
        else:
            self.queued[run.id] = run

    def finish(self) -> None:
        while self.queued or self.unbatched or self.watched:
            ended = self._refresh()
            self._form_batches()
            for run_id in self.executor.submit(self.queued.values(), self._processes(), self._job):
                companions = self.companions.pop(run_id, [])
                self.watched |= {run.id: run for run in (self.queued.pop(run_id), *companions)}
                self.following |= {run.id for run in companions}
            for run in ended:  # after submitting, so that no worker idles while logs are read
                self._end(run)
            self.progress.running([r for r in self.watched.values() if r.status == "running"])
            if self.queued or self.watched:
                self.executor.poll(self._processes())
        self.executor.join()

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
        """Return one run for each active process. A batch is represented by its first run."""
        firsts = {run.batch for run in self.watched.values() if run.batch} - self.watched.keys()
        elsewhere = (run for run in map(self.store.read, firsts) if run and run.status in ACTIVE)
        return [*(run for run in self.watched.values() if run.id not in self.following), *elsewhere]

    def _job(self, run: RunRecord) -> Job:
        work, companions = self.owners[run.id], []
        sweep = work.sweep
        if sweep.cases[run.case].trains_in_batches:
            wanted = (other.id for other in self.companions.get(run.id, []))
            companions = self.store.form_batch(run.id, wanted)
        sweep.cache.started.update([run.id, *companions])
        job = sweep.version.job(run, self.threads, companions, work.lines.get(run.case, {}))
        return replace(job, with_probe=run.id not in self.without_probe)

    def _refresh(self) -> list[RunRecord]:
        """Reread the records of the watched runs, and return the runs that have ended."""
        ended = []
        for run_id, seen in list(self.watched.items()):
            first = self.watched.get(seen.batch or "")
            if first and first.status == seen.status:  # its batch has not changed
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
        """Handle a run that has ended: queue a retry if one is due, or else upload the run."""
        work, retries = self.owners[run.id], self.retries_left[run.id]
        sweep = work.sweep
        run = sweep.finalize(run)
        self.was_cancelled |= run.status == "cancelled"
        # One seed can crash a whole batch. Retrying each seed alone shows which one it was.
        alone = run.outcome.batch_size > 1 and run.status in ("crashed", "timeout")
        alone = alone and run.outcome.exit_status != 0
        # The probe itself may be what crashed the interpreter, and the change must not be blamed.
        had_probe = run.id not in self.without_probe
        drop_probe = had_probe and run.outcome.died_from_fault and not alone
        is_free_retry = alone or drop_probe
        is_retried = is_free_retry or (run.status in MACHINE_FAULTS and retries > 0)
        is_retried = is_retried and not self.was_cancelled
        self.progress.ended(run, is_retried)
        if is_retried:
            (retry,) = sweep.queue([run.slot])
            if drop_probe or not had_probe:
                self.without_probe.add(retry.id)
            runs_alone = alone or retry.id in self.without_probe
            self.add(retry, work, retries - (not is_free_retry), runs_alone)
        else:
            sweep.version.tracking.upload(self.store, run, sweep.version.tags)


def split_into_batches(
    groups: Sequence[Sequence[RunRecord]], workers: int | None, largest: int
) -> list[Sequence[RunRecord]]:
    """Split each case's runs evenly into the fewest batches that keep all workers busy."""
    total = sum(map(len, groups))
    size = min(largest, math.ceil(total / workers)) if workers else largest
    batches = []
    for group in groups:
        count = math.ceil(len(group) / size)
        edges = [len(group) * number // count for number in range(count + 1)]
        batches += [group[edges[i] : edges[i + 1]] for i in range(count)]
    return batches

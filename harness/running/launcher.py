"""Has a sweep's runs run, and sees each to its end."""

from collections import defaultdict

from harness.base.errors import UserError
from harness.base.runs import CaseSeed
from harness.running.batches import split_into_batches
from harness.running.executors import executor_for
from harness.running.job import Job
from harness.running.sweep import Sweep
from harness.store.manifest import ACTIVE, MACHINE_FAULTS, Manifest, latest_attempts

UNLIMITED = 1_000_000  # runs at once


class Progress:
    """Hears how a sweep goes. This one shows nothing."""

    def planned(self, label: str, to_run: int, reused: int) -> None: ...
    def running(self, runs: list[Manifest]) -> None: ...
    def ended(self, run: Manifest, retried: bool) -> None: ...
    def say(self, message: str) -> None: ...


def launch(sweep: Sweep, progress: Progress) -> list[Manifest]:
    """Run what is missing or failed, and return the run that counts for each seed."""
    sweep.refuse_to_pool()
    # Seed by seed, so that an interrupted sweep has something on every case.
    slots = [(case, seed) for seed in sweep.suite.seeds for case in sweep.cases]
    run_sweeps([(sweep, slots)], progress)
    latest = latest_attempts(sweep.attempts())
    return [latest[slot] for slot in slots]


def run_sweeps(work: list[tuple[Sweep, list[CaseSeed]]], progress: Progress) -> None:
    """Give each sweep a run of these seeds, on one set of workers."""
    driver = _Driver(work[0][0], len(work[0][1]), progress)
    planned = []
    for sweep, seeds in work:
        runs = sweep.plan(seeds)
        reused = sum(run.succeeded for run in runs)
        progress.planned(sweep.label, len(runs) - reused, reused)
        planned += [(position, run, sweep) for position, run in enumerate(runs)]
    for message in driver.store.damaged.values():
        progress.say(message)
    for _, run, sweep in sorted(planned, key=lambda item: item[0]):  # the sides take turns
        driver.add(run, sweep, sweep.suite.retries)
    try:
        driver.finish()
    except KeyboardInterrupt:  # on any other error the runs go on, and record themselves
        raise KeyboardInterrupt(driver.executor.interrupt()) from None
    for sweep, _ in work:
        for warning in sweep.tracking.finish():
            progress.say(warning)


class _Driver:
    def __init__(self, sweep: Sweep, slots: int, progress: Progress) -> None:
        self.store, self.progress = sweep.store, progress
        self.queued: dict[str, Manifest] = {}  # of a batch, only the first
        self.unbatched: list[Manifest] = []
        self.companions: dict[str, list[Manifest]] = {}  # by the first of their batch
        self.watched: dict[str, Manifest] = {}  # handed to the executor, or found running
        self.following: set[str] = set()  # of those, the ones left to another run's process
        self.owners: dict[str, Sweep] = {}
        self.retries_left: dict[str, int] = {}
        self.executor = executor_for(self.store, sweep.suite, progress.say)
        self.largest_batch = sweep.suite.seeds_per_batch
        # Threads change the arithmetic, so their number does not follow what is left to run.
        self.threads = self.executor.threads(None if sweep.same_conditions else slots)

    def add(self, run: Manifest, sweep: Sweep, retries: int, alone: bool = False) -> None:
        if run.succeeded:
            sweep.tracking.upload(self.store, run, sweep.tags)
        elif run.id not in self.owners:  # two sides of the same code share their runs
            self.owners[run.id], self.retries_left[run.id] = sweep, retries
            self._place(run, alone)

    def _place(self, run: Manifest, alone: bool = False) -> None:
        can_be_batched = self.owners[run.id].cases[run.case].trains_in_batches
        if run.status != "queued" or run.batch:
            self.watched[run.id] = run
            self.following |= {run.id} if run.batch else set()
        elif can_be_batched and not alone and not run.is_submitted:
            self.unbatched.append(run)
        else:
            self.queued[run.id] = run

    def finish(self) -> None:
        while self.queued or self.unbatched or self.watched:
            ended = self._look()
            self._form_batches()
            for run_id in self.executor.start(self.queued.values(), self._processes(), self._job):
                companions = self.companions.pop(run_id, [])
                self.watched |= {run.id: run for run in (self.queued.pop(run_id), *companions)}
                self.following |= {run.id for run in companions}
            for run in ended:  # only now, so that no worker waits while logs are read
                self._end(run)
            self.progress.running([r for r in self.watched.values() if r.status == "running"])
            if self.queued or self.watched:
                self.executor.wait(self._processes())

    def _form_batches(self) -> None:
        groups = defaultdict(list)
        for run in self.unbatched:
            groups[id(self.owners[run.id]), run.case].append(run)
        self.unbatched = []
        workers = self.executor.at_once(UNLIMITED)
        for first, *others in split_into_batches(
            list(groups.values()), workers if workers < UNLIMITED else None, self.largest_batch
        ):
            self.queued[first.id], self.companions[first.id] = first, others

    def _processes(self) -> list[Manifest]:
        """What the executor sees of the watched runs: of a batch, only the first."""
        firsts = {run.batch for run in self.watched.values() if run.batch} - self.watched.keys()
        elsewhere = (run for run in map(self.store.read, firsts) if run and run.status in ACTIVE)
        return [*(run for run in self.watched.values() if run.id not in self.following), *elsewhere]

    def _job(self, run: Manifest) -> Job:
        sweep, companions = self.owners[run.id], []
        if sweep.cases[run.case].trains_in_batches:
            wanted = (other.id for other in self.companions.get(run.id, []))
            companions = self.store.form_batch(run.id, wanted)
        return sweep.job(run, self.threads, companions)

    def _look(self) -> list[Manifest]:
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

    def _end(self, run: Manifest) -> None:
        sweep, retries = self.owners[run.id], self.retries_left[run.id]
        run = sweep.settle(sweep.write_off(run))
        # One seed can bring a whole batch down, and only running each alone shows which.
        alone = run.batch_size > 1 and run.status in ("crashed", "timeout") and run.exit_status != 0
        again = alone or (run.status in MACHINE_FAULTS and retries > 0)
        self.progress.ended(run, again)
        if again:
            self.add(sweep.retry(run), sweep, retries - (not alone), alone)
        else:
            sweep.tracking.upload(self.store, run, sweep.tags)

"""Runs one seed of two versions as one job, and reads what lockstep found.

A pair has a record only so that executors and `cancel` can see it. Its head was fed by its base, so
it is never stored as a run of either, and is deleted once it has been read.
"""

from collections.abc import Generator, Iterable
from dataclasses import asdict, replace
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.files import remove
from harness.base.runs import CaseSeed, Side
from harness.judging.computation import merged_over_ranks
from harness.judging.ranks import Division, GlobalBatch, RankDrift, find_drift
from harness.probe.lockstep.protocol import Difference, Measurements, Plan, Status
from harness.probe.ranks import read_rank_logs
from harness.running.driver import Cancelled, Progress, cancel_runs
from harness.running.pair_supervisor import ROLES, Ending, read_ending, read_statuses
from harness.running.supervisor import Job
from harness.running.sweep import Sweep
from harness.store.garbage import withdraw
from harness.store.record import ACTIVE, MACHINE_FAULTS, RunRecord, RunSpec
from harness.store.trace import Lines, Trace

NAME = "lockstep"


class Pair(NamedTuple):
    base: Sweep
    head: Sweep
    slot: CaseSeed
    plan: Plan | None  # None lets both sides run freely
    # Set for an experiment, which may well fail or hang, and whose logs are of no use to anyone.
    experiment_timeout: float | None = None
    lines: tuple[Lines, Lines] = ({}, {})  # the changed lines that each side traces

    @property
    def extra_seeds(self) -> list[int]:
        """A second seed, for a script that trains in batches.

        A bug that mixes a batch's seeds, such as a mean over the wrong axis, does nothing to one.
        """
        case, seed = self.slot
        are_batched = all(
            sweep.cases[case].trains_in_batches and sweep.suite.seeds_per_batch > 1
            for sweep in (self.base, self.head)
        )
        return [seed + 1] if are_batched else []


class PairRun(NamedTuple):
    """A pair that has ended. Its lists have the base first, and then the head."""

    pair: Pair
    sides: list[Side]  # with one run each, and all its curves
    traces: list[list[Trace]]
    measurements: Measurements | None  # if lockstep followed the sides
    obstacle: str | None  # why it could not, after it had begun to
    deadlock: str | None  # why the supervisor ended both sides
    was_stopped: bool
    divisions: list[Division]
    drifts: list[list[RankDrift]]
    batches: list[list[GlobalBatch]]  # one for each update, if the plan asked for them

    @property
    def has_failed(self) -> bool:
        return any(side.runs[0].failure for side in self.sides)

    @property
    def difference(self) -> Difference | None:
        """The first difference beyond the limits, if lockstep followed the sides and saw one."""
        return self.measurements.difference if self.measurements else None


def run_pairs(
    pairs: Iterable[Pair], head: Sweep, progress: Progress
) -> Generator[PairRun, None, None]:
    """Yields each as it ends. A pair is taken only when there is room, and closing ends them."""
    store, waiting = head.store, iter(pairs)
    executor = type(head.version.executor)(store, head.suite, progress.say)
    room = max(1, executor.capacity // 2) if executor.capacity else None
    queued: dict[str, RunRecord] = {}
    under_way: dict[str, tuple[Pair, int]] = {}  # with its retries left

    def add(pair: Pair, retries: int) -> None:
        spec = replace(pair.head.target.specs[pair.slot[0]], seed=pair.slot[1])
        own = RunSpec(f"{NAME}: {spec.command}", spec.env_id, spec.seed, spec.command_name)
        run = store.add(replace(own, describe=NAME), [NAME])
        queued[run.id], under_way[run.id] = run, (pair, retries)

    def job_for(run: RunRecord) -> Job:
        return _job(under_way[run.id][0], run, executor.threads(None))

    def records() -> list[RunRecord]:
        return list(filter(None, map(store.read, under_way)))

    try:
        while True:
            while len(under_way) != room and (pair := next(waiting, None)):
                add(pair, head.suite.retries)
            if not under_way:
                return
            started = [run for run in records() if run.id not in queued]
            for run_id in executor.submit(queued.values(), started, job_for):
                del queued[run_id]
            executor.poll([run for run in records() if run.id not in queued])
            current = records()
            if unreadable := under_way.keys() - {run.id for run in current}:
                raise UserError(store.damaged[unreadable.pop()])
            for run in (run for run in current if run.status not in ACTIVE):
                pair, retries = under_way.pop(run.id)
                queued.pop(run.id, None)
                pair_run = _read(pair, head.finalize(run))
                if run.status == "cancelled" or pair.experiment_timeout or not pair_run.has_failed:
                    remove(withdraw(store, run))
                if run.status == "cancelled":
                    raise Cancelled("The lockstep was cancelled.")
                if run.status in MACHINE_FAULTS and retries:
                    add(pair, retries - 1)
                else:
                    yield pair_run
    finally:
        cancel_runs(store, records())
        while running := [run for run in records() if run.status in ACTIVE]:
            executor.poll(running)
        executor.join()
        for run in records():
            remove(withdraw(store, run))


def _side_record(pair: Pair, run: RunRecord, role: str) -> RunRecord:
    """As its run would be, but in a folder within the pair's."""
    sweep: Sweep = getattr(pair, role)
    case, seed = pair.slot
    spec = replace(sweep.target.specs[case], seed=seed)
    return RunRecord(
        f"{run.id}/{role}",
        run.created,
        [],
        spec,
        sweep.version.fingerprint,
        sweep.version.scoring[case],
    )


def _job(pair: Pair, run: RunRecord, threads: int) -> Job:
    jobs = []
    for role, lines in zip(ROLES, pair.lines, strict=True):
        sweep: Sweep = getattr(pair, role)
        job = sweep.version.job(_side_record(pair, run, role), threads, [], lines)
        job = replace(job, extra_seeds=pair.extra_seeds)
        mode = "disabled" if job.env.get("WANDB_MODE") == "disabled" else "offline"
        env = job.env | {"WANDB_MODE": mode, "CURVEDIFF_TRACK": ""}
        # Each side also waits for the other.
        timeout = pair.experiment_timeout or (job.timeout and 2 * job.timeout)
        settings = {"role": role, "plan": pair.plan and asdict(pair.plan)}
        jobs.append(replace(job, env=env, timeout=timeout, lockstep=settings))
    return replace(jobs[1], run_id=run.id, base=jobs[0])


def _read(pair: Pair, run: RunRecord) -> PairRun:
    sides, traces, statuses, drifts, batches = [], [], [], [], []
    describes_batches = pair.plan and pair.plan.describes_batches
    has_finished = run.status == "finished"
    for role in ROLES:
        sweep: Sweep = getattr(pair, role)
        folder = sweep.store.folder(f"{run.id}/{role}")
        ending = read_ending(folder) if has_finished else Ending(run.outcome, None)
        record = _side_record(pair, run, role).with_(outcome=ending.outcome, trace=ending.trace)
        side = sweep.side([record])
        curves = side.runs[0].series(None) if ending.outcome.status == "finished" else {}
        sides.append(replace(side, runs=[replace(side.runs[0], all_curves=curves)]))
        traces.append(sweep.cache.traces([record]))
        statuses.append(read_statuses(folder) if has_finished else [])
        drifts.append(find_drift(read_rank_logs(str(folder))) if has_finished else [])
        lines = read_rank_logs(str(folder)) if has_finished and describes_batches else ()
        batches.append(list(map(GlobalBatch.of, lines)))

    base, head = statuses
    by_rank = [
        s.measurements for s in sorted(head, key=lambda status: status.rank) if s.measurements
    ]
    measurements = merged_over_ranks(by_rank) if by_rank else None
    return PairRun(
        pair,
        sides,
        traces,
        measurements,
        _obstacle(base, head, measurements),
        deadlock=run.outcome.reason if has_finished else None,
        was_stopped=any(status.was_stopped for status in (*base, *head)),
        divisions=[
            max((Division(s.ranks, s.backward_passes) for s in side), default=Division())
            for side in statuses
        ],
        drifts=drifts,
        batches=batches,
    )


def _obstacle(
    base: list[Status], head: list[Status], measurements: Measurements | None
) -> str | None:
    """Return why sides that lockstep began to follow were not compared to the end."""
    obstacle = next((status.obstacle for status in (*base, *head) if status.obstacle), None)
    # A side that gives up leaves the other with a difference in the number of updates or steps.
    if (
        measurements
        and measurements.difference
        and not (obstacle and measurements.difference.size is None)
    ):
        return None
    if obstacle or (not base and not head):
        return obstacle
    if not base or not head:
        return "only one side has an optimizer of torch or optax"
    if len(head) < head[0].ranks:
        return "not every rank has an optimizer"
    if not measurements or not all(
        status.measurements and status.measurements.is_complete for status in head
    ):
        return "the script ended without its exit handlers"
    return None if measurements.updates else "no optimizer of torch or optax took a step"

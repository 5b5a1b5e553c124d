"""Runs one seed of two versions as one job, and reads what lockstep found.

A pair has a record only so that executors and `cancel` can see it. Its head was fed by its base, so
it is never stored as a run of either, and is deleted once it has been read.
"""

import json
import marshal
from collections.abc import Generator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.base.files import remove
from harness.base.runs import CaseSeed, Side
from harness.judging.computation import Limits
from harness.running.driver import Cancelled, Progress, cancel_runs
from harness.running.pair_supervisor import ROLES
from harness.running.supervisor import Job
from harness.running.sweep import Sweep
from harness.store.garbage import withdraw
from harness.store.record import ACTIVE, MACHINE_FAULTS, Outcome, RunRecord, RunSpec
from harness.store.trace import Trace

NAME = "lockstep"
PATIENCE_SECONDS = 900  # for the other side, where the suite has no timeout


class Pair(NamedTuple):
    base: Sweep
    head: Sweep
    slot: CaseSeed
    limits: Limits | None  # None to let both run free
    updates: int | None = None  # after which to stop
    nudges: bool = False


class PairRun(NamedTuple):
    pair: Pair
    sides: list[Side]  # with one run each, and all its curves
    traces: list[list[Trace]]
    findings: dict[str, Any] | None  # the probe's, if it followed the sides
    gave_up: str | None  # why it could not, after it had begun to
    was_stopped: bool

    @property
    def has_failed(self) -> bool:
        return any(side.runs[0].failure for side in self.sides)


def run_pairs(
    pairs: Iterable[Pair], head: Sweep, progress: Progress
) -> Generator[PairRun, None, None]:
    """Yields each as it ends. A pair is taken only when there is room, and closing ends them."""
    store, waiting = head.store, iter(pairs)
    executor = type(head.executor)(store, head.suite, progress.say)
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
            for run in (run for run in records() if run.status not in ACTIVE):
                pair, retries = under_way.pop(run.id)
                queued.pop(run.id, None)
                ended = _read(pair, head.ended(run))
                if run.status == "cancelled" or not ended.has_failed:
                    remove(withdraw(store, run))
                if run.status == "cancelled":
                    raise Cancelled("The lockstep was cancelled.")
                if run.status in MACHINE_FAULTS and retries:
                    add(pair, retries - 1)
                else:
                    yield ended
    finally:
        cancel_runs(store, records())
        while running := [run for run in records() if run.status in ACTIVE]:
            executor.poll(running)
        for run in records():
            remove(withdraw(store, run))


def _side_record(pair: Pair, run: RunRecord, role: str) -> RunRecord:
    """As its run would be, but in a folder within the pair's."""
    sweep: Sweep = getattr(pair, role)
    case, seed = pair.slot
    spec = replace(sweep.target.specs[case], seed=seed)
    return RunRecord(
        f"{run.id}/{role}", run.created, [], spec, sweep.fingerprint, sweep.scoring[case]
    )


def _job(pair: Pair, run: RunRecord, threads: int) -> Job:
    jobs = []
    for role in ROLES:
        job = getattr(pair, role).job(_side_record(pair, run, role), threads, [])
        mode = "disabled" if job.env.get("WANDB_MODE") == "disabled" else "offline"
        settings = {
            "role": role,
            "limits": dict(pair.limits or {}),
            "updates": pair.updates,
            "nudges": pair.nudges,
            "patience": None if job.timeout else PATIENCE_SECONDS,
        }
        env = job.env | {"WANDB_MODE": mode, "CURVEDIFF_TRACK": ""}
        timeout = job.timeout and 2 * job.timeout  # each side also waits for the other
        jobs.append(
            replace(job, env=env, timeout=timeout, lockstep=settings if pair.limits else None)
        )
    return replace(jobs[1], run_id=run.id, base=jobs[0])


def _read(pair: Pair, run: RunRecord) -> PairRun:
    base, head = folders = [pair.head.store.folder(f"{run.id}/{role}") for role in ROLES]
    sides, traces = [], []
    for role, folder in zip(ROLES, folders, strict=True):
        sweep: Sweep = getattr(pair, role)
        outcome, trace = run.outcome, None
        if run.status == "finished":
            ending = json.loads((folder / ".ending").read_text())
            outcome, trace = Outcome(**ending["outcome"]), ending["trace"]
        record = _side_record(pair, run, role).with_(outcome=outcome, trace=trace)
        side = sweep.side([record])
        curves = side.runs[0].series(None) if outcome.status == "finished" else {}
        sides.append(replace(side, runs=[replace(side.runs[0], all_curves=curves)]))
        traces.append(sweep.traces([record]))

    engaged = [(folder / ".engaged").exists() for folder in folders]
    findings = _left(head / ".findings") if all(engaged) else None
    gave_up = _left(base / ".gave-up") or _left(head / ".gave-up")
    if findings and findings["difference"]:
        gave_up = None
    elif any(engaged) and not all(engaged):
        gave_up = gave_up or "only one side uses torch.optim"
    elif any(engaged) and not (head / ".concluded").exists():
        gave_up = gave_up or "the script ended without its exit handlers"
    elif findings and not findings["updates"]:
        gave_up = gave_up or "no torch.optim optimizer took a step"
    was_stopped = any((folder / ".stopped").exists() for folder in folders)
    return PairRun(pair, sides, traces, findings, gave_up, was_stopped)


def _left(path: Path) -> Any:
    return marshal.loads(path.read_bytes()) if path.exists() else None

"""Execute runs as Slurm job arrays.

Each job records its own outcome. `squeue` is used only to notice jobs that vanished or are stuck.
"""

import math
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from harness.base.errors import UserError
from harness.base.suite import SlurmOptions, Suite
from harness.base.text import counted
from harness.running.executors import slurm_commands
from harness.running.executors.executor import Executor, JobFor
from harness.running.supervisor import run_saved_job
from harness.store.record import ACTIVE, CANCELLED, Handle, Outcome, RunRecord
from harness.store.store import Store

# Slurm gives a reason why each job is waiting. These reasons mean that it will never start.
NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit|MinNodes|MaxNodes)|BadConstraints|Invalid(Account|QOS)"
    r"|Max\w+Per(Job|Node|Limit)|QOSMin|(Account|QOS)NotAllowed|not permitted to use this partition"
    r"|DependencyNeverSatisfied|Reservation ?Deleted|JobHoldMaxRequeue|requeued held",
    re.IGNORECASE,
)
ORDINARY_REASONS = ("None", "Priority", "Resources", "Dependency", "JobArrayTaskLimit", "Prolog")
LONGEST_POLL_SECONDS = 30
JOB_SCRIPT = """#!/bin/bash
ids=({ids})
jobs=({jobs})
folder={runs}/"${{ids[$SLURM_ARRAY_TASK_ID]}}"
ln -sf "../../slurm/$SLURM_JOB_NAME-$SLURM_ARRAY_TASK_ID.log" "$folder/slurm.log"
# Without GPUs of its own, the job would inherit the submitter's.
[ -n "$SLURM_JOB_GPUS" ] || unset CUDA_VISIBLE_DEVICES
cd {library} && exec {python} -m harness.running.executors.slurm "${{jobs[$SLURM_ARRAY_TASK_ID]}}"
"""
UNUSABLE_OPTIONS = {"-W", "--wait", "--wrap", "--test-only", "-Q", "--quiet"}


class SlurmExecutor(Executor):
    name = "slurm"

    def __init__(self, store: Store, suite: Suite, say: Callable[[str], None] = print) -> None:
        super().__init__(store, suite, say)
        self.options, self.capacity = suite.slurm, suite.slurm.max_parallel
        self.arrays = ArraySubmitter(store, suite.slurm)
        self.poll_seconds, self.next_poll = 0.5, 0.0
        self.array_size = math.inf  # The largest array that the queue is expected to accept.
        self.next_submission = 0.0
        self.held_back = 0  # Jobs not yet submitted, for lack of room on Slurm.
        self.refused_while_idle = False
        self.reported_topics: set[str] = set()

    def threads(self, runs: int | None) -> int:
        return self.options.cpus

    def expected_hardware(self) -> dict[str, Any]:
        return {"threads": self.options.cpus}  # The nodes' hardware is unknown on the login node.

    def stop(self, runs: list[RunRecord]) -> None:
        slurm_commands.cancel_jobs(runs)

    def submit(
        self, queued: Collection[RunRecord], active: list[RunRecord], job_for: JobFor
    ) -> list[str]:
        if all(run.handle for run in (*queued, *active)):
            return [run.id for run in queued]
        if time.monotonic() < self.next_submission:
            return []
        # Hold the lock, so that two launchers neither submit a run twice nor mark it as lost.
        with self.store.locked():
            runs = list(filter(None, (self.store.read(run.id) for run in (*active, *queued))))
            unsubmitted = [r for r in runs if r.status == "queued" and not (r.handle or r.batch)]
            on_slurm = sum(r.is_under_way and not r.batch for r in runs)
            # Slurm enforces `max_parallel` only within one array, so enforce it here across arrays.
            room = len(unsubmitted)
            if on_slurm and self.options.max_parallel:
                room = max(0, self.options.max_parallel - on_slurm)
            submitted = self._submit_what_fits(unsubmitted[:room], job_for)
        remaining = {run.id for run in unsubmitted[submitted:]}
        self.held_back = len(remaining)
        self.next_submission = time.monotonic() + self.poll_seconds if remaining else 0
        return [run.id for run in queued if run.id not in remaining]

    def _submit_what_fits(self, runs: list[RunRecord], job_for: JobFor) -> int:
        """Submit runs in arrays until the queue is full, and return how many were submitted.

        Slurm does not say how much room it has, so a refused array is retried at half the size.
        """
        largest = slurm_commands.largest_array(self.arrays.clusters) if runs else 0
        submitted, earlier_arrays = 0, list[str]()
        while submitted < len(runs):
            array = runs[submitted : submitted + int(min(largest, self.array_size))]
            must_wait = submitted + len(array) > (self.options.max_parallel or math.inf)
            try:
                job_id = self.arrays.submit(
                    array, job_for, after=earlier_arrays if must_wait else ()
                )
            except slurm_commands.QueueFull as limit:
                self.array_size = max(1, len(array) // 2)
                if len(array) == 1:
                    self._explain_full_queue(str(limit), len(runs) - submitted)
                    break
            else:
                earlier_arrays = [job_id] if must_wait else [*earlier_arrays, job_id]
                submitted += len(array)
                self.array_size = min(largest, 2 * self.array_size)
                self.poll_seconds, self.refused_while_idle = 0.5, False
        return submitted

    def _explain_full_queue(self, limit: str, waiting: int) -> None:
        """Tell the user that the queue is full, or raise if it would never accept a job."""
        is_per_user_limit = limit in ("AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit")
        if is_per_user_limit and not slurm_commands.user_has_jobs(self.arrays.clusters):
            if self.refused_while_idle:  # After one refusal, the last job may only just have ended.
                raise UserError(
                    f"Slurm refuses all your jobs ({limit}), though you have none queued. Choose "
                    "another account or QOS, as with --slurm-options=--account=NAME."
                )
            self.refused_while_idle = True
            return
        self.refused_while_idle = False
        self._say_once(
            limit,
            f"Slurm accepts no more jobs for now ({limit}). {counted(waiting, 'job')} will be "
            "submitted as room appears, so leave this command running.",
        )

    def poll(self, active: list[RunRecord]) -> None:
        time.sleep(min(self.poll_seconds / 4, 2))
        if time.monotonic() < self.next_poll:
            return
        self.poll_seconds = min(1.2 * self.poll_seconds, LONGEST_POLL_SECONDS)
        self.next_poll = time.monotonic() + self.poll_seconds
        try:
            with self.store.locked():  # Wait for any submission by another launcher to finish.
                pass
            jobs = slurm_commands.queued_jobs(active)
            for run in active:
                if run.handle and run.id not in jobs:
                    self._record_vanished(run)
        except UserError as error:  # A busy controller does not mean that the jobs failed.
            self._say_once(
                "squeue", f"{error}\nThe jobs keep running, and Slurm will be asked again."
            )
            return
        for reason in {job.reason for job in jobs.values()}.difference(ORDINARY_REASONS):
            if NEVER_STARTS.search(reason):
                slurm_commands.cancel_jobs(self.store.cancel_queued(active))
                raise UserError(
                    f"Slurm can never start these jobs (its reason: {reason}), so they were "
                    "cancelled. Ask for CPUs, GPUs, memory and time that the partition and your "
                    "account allow; see: sinfo -o '%P %c %G %m %l'"
                )
            self._say_once(
                reason,
                f"Slurm is holding jobs back (its reason: {reason}). If that will not clear up by "
                "itself, end them with: curvediff cancel",
            )

    def _record_vanished(self, seen: RunRecord) -> None:
        """Record the outcome of a run whose job left the queue without recording one."""
        with self.store.locked():
            run = self.store.read(seen.id)
            if not run or run.status not in ACTIVE or run.handle != seen.handle:
                return
            outcome = outcome_from_notice(self.store.folder(run.id))
            started = (self.store.folder(run.id) / "slurm.log").is_symlink()
            if not outcome and not started and run.status == "queued":
                if slurm_commands.was_cancelled(slurm_commands.task_of(run)[0]):
                    outcome = CANCELLED
                elif not self.arrays.was_accepted(slurm_commands.task_of(run)[0]):
                    self.arrays.withdraw([run])  # Its launcher died before sbatch answered.
                    return
            lost = Outcome("lost", "was lost: its Slurm job left no result")
            self.store.end(run.id, outcome or lost)

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self.reported_topics:
            self.reported_topics.add(topic)
            self.say(message)

    def interrupt(self) -> str:
        waiting = f", except {self.held_back:,} not yet submitted" if self.held_back else ""
        return (
            f"The jobs keep running{waiting}. Repeat the command to follow them, or end them "
            "with: curvediff cancel"
        )


class ArraySubmitter:
    """Writes the script of a job array, and submits it with `sbatch`."""

    def __init__(self, store: Store, options: SlurmOptions) -> None:
        self.store, self.options = store, options
        self.folder = store.root / "slurm"
        self.user_words = [word for option in options.options for word in shlex.split(option)]
        if unusable := UNUSABLE_OPTIONS & {word.partition("=")[0] for word in self.user_words}:
            raise UserError(
                f"With {min(unusable)}, sbatch would not return the id of a job that runs the "
                "command. Remove it from the Slurm options."
            )
        self.clusters = slurm_commands.clusters_asked_for(self.user_words)

    def submit(self, runs: list[RunRecord], job_for: JobFor, after: Sequence[str]) -> str:
        """Submit runs as one array that waits for the jobs in `after`, and return its job id."""
        name = slurm_commands.new_array_name(self.clusters)
        jobs = [
            job_for(run).hand_over(self.store, Handle(SlurmExecutor.name, f"{name}/{task}"))
            for task, run in enumerate(runs)
        ]
        script = self.folder / f"{name}.sh"
        script.parent.mkdir(exist_ok=True)
        script.write_text(self._script(runs, jobs))
        try:
            options = self._sbatch_options(name, len(runs), after)
            job_id, cluster = slurm_commands.submit(*options, str(script))
        except (UserError, slurm_commands.QueueFull):
            script.unlink()
            self.withdraw(runs)
            raise
        (self.folder / f"{name}.id").write_text(job_id)
        if cluster:  # Send later arrays to the same cluster, since a job id is only valid there.
            self.clusters = [cluster]
        return job_id

    def withdraw(self, runs: list[RunRecord]) -> None:
        """Mark runs as not submitted, so that they can be submitted again."""
        for run in runs:
            self.store.update(run.id, handle=None)

    def was_accepted(self, name: str) -> bool:
        return (self.folder / f"{name}.id").exists()

    def _script(self, runs: list[RunRecord], jobs: list[Path]) -> str:
        return JOB_SCRIPT.format(
            ids=shlex.join(run.id for run in runs),
            jobs=shlex.join(map(str, jobs)),
            runs=shlex.quote(str(self.store.root / "runs")),
            python=shlex.quote(sys.executable),
            library=shlex.quote(str(Path(__file__).resolve().parents[3])),
        )

    def _sbatch_options(self, name: str, tasks: int, after: Sequence[str]) -> list[str]:
        options = self.options
        # With a site's SBATCH_EXPORT=NONE, a run would lose the variables that it has locally.
        assignments = [part for part in os.getenv("SBATCH_EXPORT", "").split(",") if "=" in part]
        defaults = {
            "partition": options.partition,
            "time": options.time,
            "cpus-per-task": options.cpus,
            "gres": options.gpus and f"gpu:{options.gpus}",
            "mem": options.memory,
            "dependency": after and ":".join(["afterany", *after]),
            "export": ",".join(["ALL", *assignments]),
        }
        throttle = f"%{options.max_parallel}" if options.max_parallel else ""
        log = f"{str(self.folder).replace('%', '%%')}/{name}-%a.log"
        return [
            *(f"--{option}={value}" for option, value in defaults.items() if value),
            *self.user_words,  # These override the defaults, since sbatch uses the last value.
            *slurm_commands.cluster_flags(self.clusters),
            "--no-requeue",  # curvediff retries a preempted run itself, and records the attempt.
            f"--job-name={name}",
            f"--array=0-{tasks - 1}{throttle}",
            f"--chdir={self.folder}",
            f"--output={log}",
            f"--error={log}",  # Slurm writes its reason for ending a job to this file.
        ]


def outcome_from_notice(folder: Path) -> Outcome | None:
    """Read why Slurm ended a job from the notice in its log, which needs no accounting daemon."""
    log = folder / "slurm.log"
    text = log.read_text(errors="replace") if log.exists() else ""
    notice = re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+( DUE TO [A-Za-z ]+)?", text)
    if not notice:
        return None
    cause = notice[1] or ""
    if "TIME LIMIT" in cause:
        return Outcome("timeout", "reached Slurm's time limit; raise --slurm-time")
    if "PREEMPTION" in cause or "REQUEUE" in cause:
        return Outcome("preempted", "was preempted by Slurm")
    if "NODE FAILURE" in cause:
        return Outcome("lost", "was lost: its node failed")
    return CANCELLED


if __name__ == "__main__":  # The job script runs this on a compute node.
    run_saved_job(sys.argv[1], outcome_from_notice)

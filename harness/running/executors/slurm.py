"""Runs as Slurm job arrays. Jobs record their own outcome; `squeue` only shows which vanished."""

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

# Slurm's reasons for waiting: those that no amount of waiting ends, and the everyday ones.
NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit|MinNodes|MaxNodes)|BadConstraints|Invalid(Account|QOS)"
    r"|Max\w+Per(Job|Node|Limit)|QOSMin|(Account|QOS)NotAllowed|not permitted to use this partition"
    r"|DependencyNeverSatisfied|Reservation ?Deleted|JobHoldMaxRequeue|requeued held",
    re.IGNORECASE,
)
EVERYDAY = ("None", "Priority", "Resources", "Dependency", "JobArrayTaskLimit", "Prolog")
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
        self.array_size = math.inf  # what the queue last had room for
        self.next_submission = 0.0
        self.held_back = 0  # jobs that wait here for room on Slurm
        self.refused_while_idle = False
        self.said: set[str] = set()

    def threads(self, runs: int | None) -> int:
        return self.options.cpus

    def expected_hardware(self) -> dict[str, Any]:
        return {"threads": self.options.cpus}  # the nodes cannot be seen from here

    def stop(self, runs: list[RunRecord]) -> None:
        slurm_commands.cancel_jobs(runs)

    def submit(
        self, queued: Collection[RunRecord], active: list[RunRecord], job_for: JobFor
    ) -> list[str]:
        if all(run.handle for run in (*queued, *active)):
            return [run.id for run in queued]
        if time.monotonic() < self.next_submission:
            return []
        # Under the lock, so that two launchers neither submit a run twice nor call it lost.
        with self.store.locked():
            runs = list(filter(None, (self.store.read(run.id) for run in (*active, *queued))))
            fresh = [r for r in runs if r.status == "queued" and not (r.handle or r.batch)]
            on_slurm = sum(r.is_under_way and not r.batch for r in runs)
            # Slurm keeps `max_parallel` within an array, so beside other arrays it is kept here.
            room = len(fresh)
            if on_slurm and self.options.max_parallel:
                room = max(0, self.options.max_parallel - on_slurm)
            submitted = self._submit_what_fits(fresh[:room], job_for)
        left = {run.id for run in fresh[submitted:]}
        self.held_back = len(left)
        self.next_submission = time.monotonic() + self.poll_seconds if left else 0
        return [run.id for run in queued if run.id not in left]

    def _submit_what_fits(self, runs: list[RunRecord], job_for: JobFor) -> int:
        """Slurm does not say how much room it has, so an array that it refuses is halved."""
        largest = slurm_commands.largest_array(self.arrays.clusters) if runs else 0
        done, earlier = 0, list[str]()
        while done < len(runs):
            array = runs[done : done + int(min(largest, self.array_size))]
            takes_turns = done + len(array) > (self.options.max_parallel or math.inf)
            try:
                job_id = self.arrays.submit(array, job_for, after=earlier if takes_turns else ())
            except slurm_commands.QueueFull as limit:
                self.array_size = max(1, len(array) // 2)
                if len(array) == 1:
                    self._explain_full_queue(str(limit), len(runs) - done)
                    break
            else:
                earlier = [job_id] if takes_turns else [*earlier, job_id]
                done += len(array)
                self.array_size = min(largest, 2 * self.array_size)
                self.poll_seconds, self.refused_while_idle = 0.5, False
        return done

    def _explain_full_queue(self, limit: str, waiting: int) -> None:
        is_the_users_own = limit in ("AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit")
        if is_the_users_own and not slurm_commands.user_has_jobs(self.arrays.clusters):
            if self.refused_while_idle:  # the first time, the last job may just have ended
                raise UserError(
                    f"Slurm takes no job of yours ({limit}), though you have none queued. Choose "
                    "another account or QOS, as with --slurm-options=--account=NAME."
                )
            self.refused_while_idle = True
            return
        self.refused_while_idle = False
        self._say_once(
            limit,
            f"Slurm takes no more jobs for now ({limit}). {counted(waiting, 'job')} will be "
            "submitted as room appears, so leave this running.",
        )

    def poll(self, active: list[RunRecord]) -> None:
        time.sleep(min(self.poll_seconds / 4, 2))
        if time.monotonic() < self.next_poll:
            return
        self.poll_seconds = min(1.2 * self.poll_seconds, LONGEST_POLL_SECONDS)
        self.next_poll = time.monotonic() + self.poll_seconds
        try:
            with self.store.locked():  # waits out a submission by another launcher
                pass
            jobs = slurm_commands.queued_jobs(active)
            for run in active:
                if run.handle and run.id not in jobs:
                    self._record_vanished(run)
        except UserError as error:  # a busy controller says nothing about the jobs
            self._say_once("squeue", f"{error}\nThe jobs go on, and Slurm will be asked again.")
            return
        for reason in {job.reason for job in jobs.values()}.difference(EVERYDAY):
            if NEVER_STARTS.search(reason):
                slurm_commands.cancel_jobs(self.store.cancel_queued(active))
                raise UserError(
                    f"Slurm can never start these jobs (its reason: {reason}), so they were "
                    "cancelled. Ask for CPUs, GPUs, memory and time that the partition and your "
                    "account allow; see: sinfo -o '%P %c %G %m %l'"
                )
            self._say_once(
                reason,
                f"Slurm is holding jobs back (its reason: {reason}). If that will not pass, end "
                "them with: curvediff cancel",
            )

    def _record_vanished(self, seen: RunRecord) -> None:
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
                    self.arrays.withdraw([run])  # its launcher died before sbatch answered
                    return
            lost = Outcome("lost", "was lost: its Slurm job left no result")
            self.store.end(run.id, outcome or lost)

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self.said:
            self.said.add(topic)
            self.say(message)

    def interrupt(self) -> str:
        waiting = f", except {self.held_back:,} not yet submitted" if self.held_back else ""
        return (
            f"The jobs go on{waiting}. Re-attach with the same command, or end them with: "
            "curvediff cancel"
        )


class ArraySubmitter:
    def __init__(self, store: Store, options: SlurmOptions) -> None:
        self.store, self.options = store, options
        self.folder = store.root / "slurm"
        self.user_words = [word for option in options.options for word in shlex.split(option)]
        if unusable := UNUSABLE_OPTIONS & {word.partition("=")[0] for word in self.user_words}:
            raise UserError(
                f"With {min(unusable)}, sbatch would not hand back a job that runs the command. "
                "Take it out of the Slurm options."
            )
        self.clusters = slurm_commands.clusters_asked_for(self.user_words)

    def submit(self, runs: list[RunRecord], job_for: JobFor, after: Sequence[str]) -> str:
        """Returns Slurm's id for the array, which starts once the jobs `after` have ended."""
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
        if cluster:  # later arrays go there too: a job id means nothing on another cluster
            self.clusters = [cluster]
        return job_id

    def withdraw(self, runs: list[RunRecord]) -> None:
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
        # A site's SBATCH_EXPORT=NONE would give a run other variables than it has locally.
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
            *self.user_words,  # the last of each option counts
            *slurm_commands.cluster_flags(self.clusters),
            "--no-requeue",  # a preempted run is retried as a new attempt, on record
            f"--job-name={name}",
            f"--array=0-{tasks - 1}{throttle}",
            f"--chdir={self.folder}",
            f"--output={log}",
            f"--error={log}",  # Slurm says there why it ended a job
        ]


def outcome_from_notice(folder: Path) -> Outcome | None:
    """Why Slurm ended a job, from its notice in the job's output: this needs no accounting."""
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


if __name__ == "__main__":  # on a node
    run_saved_job(sys.argv[1], outcome_from_notice)

"""Run `sbatch`, `squeue`, `scancel` and `scontrol`, and parse their output."""

import argparse
import os
import re
import subprocess
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness.base.errors import UserError
from harness.store.record import RunRecord

# Settings in the user's shell that would hide healthy jobs, or keep sbatch from returning.
IGNORED_VARIABLES = re.compile(r"SQUEUE_|SCANCEL_|SBATCH_WAIT$|S(BATCH|LURM)_CLUSTERS$")
QUEUE_IS_FULL = re.compile(r"\w*(Max|Grp)SubmitJob\w*")
# At MaxJobCount, sbatch prints this and retries for two minutes.
SBATCH_SLEEPS = ", sleeping and retrying"
SQUEUE = ("squeue", "--me", "--all", "--noheader")  # --all includes hidden partitions.
DEFAULT_ARRAY_SIZE = 1000


class QueueFull(Exception):
    """Slurm accepts no more jobs for now. The exception's argument is the name of the limit."""


class QueuedJob(NamedTuple):
    id: str
    cluster: str
    reason: str  # Slurm's reason why the job is waiting.


def clusters_asked_for(sbatch_words: Sequence[str]) -> list[str]:
    """Return the clusters that sbatch's options or the environment select, if any."""
    parser = argparse.ArgumentParser(add_help=False)
    inherited = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    parser.add_argument("-M", "--clusters", nargs="?", default=inherited)
    names = parser.parse_known_args(sbatch_words)[0].clusters
    return names.split(",") if names else []


def new_array_name(clusters: Sequence[str]) -> str:
    """Return a unique name for a job array.

    The name includes the clusters, so that a later command can find the jobs from a manifest alone.
    """
    return "@".join([f"curvediff-{uuid.uuid4().hex[:10]}", *clusters])


def task_of(run: RunRecord) -> tuple[str, str]:
    """Return the name of a run's job array, and the run's index in that array."""
    array, _, index = run.handle.address.partition("/") if run.handle else ("", "", "")
    return array, index


def clusters_of(array: str) -> list[str]:
    return array.split("@")[1:]


def cluster_flags(clusters: Sequence[str]) -> list[str]:
    return [f"--clusters={','.join(clusters)}"] if clusters else []


def largest_array(clusters: Sequence[str]) -> int:
    """Return the largest job array that all of these clusters accept."""
    flags_per_cluster = [cluster_flags([name]) for name in clusters if name != "all"] or [[]]
    configs = "".join(_call("scontrol", *flags, "show", "config") for flags in flags_per_cluster)
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", configs, re.IGNORECASE)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_SIZE))


def submit(*arguments: str) -> tuple[str, str]:
    """Run `sbatch`, and return the job's id and, if clusters were named, the chosen cluster."""
    with _start("sbatch", "--parsable", *arguments) as sbatch:
        assert sbatch.stdout and sbatch.stderr
        errors = ""
        for line in sbatch.stderr:
            if SBATCH_SLEEPS in line:
                sbatch.kill()
                raise QueueFull("MaxJobCount")
            errors += line
        job, _, cluster = sbatch.stdout.read().strip().partition(";")
    if sbatch.returncode and (limit := QUEUE_IS_FULL.search(errors)):
        raise QueueFull(limit[0])
    if sbatch.returncode or not job:
        raise UserError(
            f"sbatch failed: {errors.strip() or 'it named no job'}\n"
            "Correct the Slurm options and launch again."
        )
    return job, cluster


def user_has_jobs(clusters: Sequence[str]) -> bool:
    return bool(_call(*SQUEUE, *cluster_flags(clusters), "--format=%i").strip())


def queued_jobs(runs: Iterable[RunRecord]) -> dict[str, QueuedJob]:
    """Return the waiting or running Slurm job of each of these runs, by run id."""
    run_id_by_task = {task_of(run): run.id for run in runs if run.handle}
    columns = "--Format=Name:|,ArrayTaskID:|,JobArrayID:|,Cluster:|,Reason:"
    jobs = {}
    for clusters in {tuple(clusters_of(array)) for array, _ in run_id_by_task}:
        for row in _call(*SQUEUE, *cluster_flags(clusters), "--array", columns).splitlines():
            fields = row.split("|", 4)
            if run_id := run_id_by_task.get((fields[0], "".join(fields[1:2]))):
                job, cluster, reason = fields[2:]
                jobs[run_id] = QueuedJob(job, cluster if clusters else "", reason.strip())
    return jobs


def was_cancelled(array: str) -> bool:
    """Return whether a job array was cancelled. Slurm forgets this after a few minutes."""
    filters = ("--states=CANCELLED", f"--name={array}", *cluster_flags(clusters_of(array)))
    return bool(_call(*SQUEUE, *filters, "--format=%i").strip())


def cancel_jobs(runs: Iterable[RunRecord]) -> None:
    by_cluster = defaultdict(list)  # Job ids are only unique within a cluster.
    for job in queued_jobs(runs).values():
        by_cluster[job.cluster].append(job.id)
    for cluster, ids in by_cluster.items():
        _call("scancel", *cluster_flags([cluster] if cluster else []), *ids)


def _call(*argv: str) -> str:
    with _start(*argv) as process:
        output, errors = process.communicate()
    if process.returncode:
        raise UserError(f"{argv[0]} failed: {errors.strip()}")
    return output


def _start(*argv: str) -> subprocess.Popen[str]:
    env = {name: value for name, value in os.environ.items() if not IGNORED_VARIABLES.match(name)}
    try:
        return subprocess.Popen(
            argv, env=env, text=True, errors="replace",
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip
    except FileNotFoundError as error:
        raise UserError(
            f"Slurm's `{argv[0]}` is not on the PATH. Run this on a cluster's login node, "
            "or drop --executor slurm."
        ) from error

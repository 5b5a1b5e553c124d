"""How `curvediff audit` judges the correct scripts and the bugs of `corpus/audit_scripts.py`.

python -m benchmark.audit scripts          # each library as released: false alarms, reach and time
python -m benchmark.audit bugs sb3-110     # whether each bug fails the check that it should

Name a part of a script's or a bug's name to run only those. `--python` must have the libraries.
CleanRL's scripts need a checkout, and Gymnasium 0.29: pip install --target DIR gymnasium==0.29.1
"""

import argparse
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmark.corpus.audit_scripts import BUGS, SUBJECTS, Subject
from benchmark.patches import Patch
from benchmark.scratch import CURVEDIFF, commit_all, scratch_repository
from harness.judging.audit.results import FLOW_CHECKS

ROOT = Path(__file__).parents[1]


class AuditRun(NamedTuple):
    statuses: dict[str, str]  # by check
    sentences: dict[str, str]
    seconds: float
    cpu_seconds: float

    def checks(self, status: str) -> list[str]:
        return [name for name, value in self.statuses.items() if value == status]

    def describe(self) -> str:
        statuses = ("failed", "unknown", "not-applicable")
        parts = [f"{s}: {' '.join(self.checks(s))}" for s in statuses if self.checks(s)]
        return f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} s of CPU; {'; '.join(parts)}"


def copy_sources(subject: Subject, options: argparse.Namespace, is_patched: bool) -> None:
    """Put the script, and any library that is to be patched, into the current repository."""
    script = subject.arguments.removeprefix("-O ").split()[0]
    if subject.library == "cleanrl":
        if not options.cleanrl or not options.old_gymnasium:
            sys.exit(f"{subject.name} needs --cleanrl and --old-gymnasium.")
        shutil.copy(options.cleanrl / "cleanrl" / script, ".")
        search_path = [options.cleanrl, *[options.old_gymnasium] * (not subject.has_new_gymnasium)]
        os.environ["PYTHONPATH"] += "".join(f"{os.pathsep}{path}" for path in search_path)
    elif subject.library == "curvediff":
        shutil.copytree(ROOT / "single_file_algos", "single_file_algos")
        if "demos.npz" in subject.arguments:
            if not options.demos:
                sys.exit(f"{subject.name} needs --demos.")
            shutil.copy(options.demos, "demos.npz")
    else:
        shutil.copy(ROOT / "benchmark" / script, ".")
        if is_patched:
            code = f"import importlib.util as u; print(u.find_spec({subject.library!r}).origin)"
            origin = subprocess.check_output([options.python, "-c", code], text=True)
            shutil.copytree(Path(origin.strip()).parent, subject.library)


def run_audit(
    subject: Subject, options: argparse.Namespace, file: str = "", patches: Sequence[Patch] = ()
) -> AuditRun:
    with scratch_repository():
        copy_sources(subject, options, bool(patches))
        for patch in patches:
            Path(file).write_text(patch.apply(Path(file).read_text()))
        commit_all()
        command = f"{shlex.quote(options.python)} {subject.arguments}"
        flags = ["--command", command, "--env-ids", subject.env_id, "--out", "../report"]
        flags += ["--start-seed", str(options.seed)]
        started, cpu_before = time.perf_counter(), cpu_seconds_of_children()
        subprocess.run([*CURVEDIFF, "audit", *flags], stdout=subprocess.DEVNULL)
        seconds, cpu_seconds = time.perf_counter() - started, cpu_seconds_of_children() - cpu_before
        checks = json.loads(Path("../report/report.json").read_text())["checks"]
    statuses, sentences = ({c["name"]: c[key] for c in checks} for key in ("status", "sentence"))
    return AuditRun(statuses, sentences, seconds, cpu_seconds)


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def is_wanted(name: str, options: argparse.Namespace) -> bool:
    return not options.names or any(part in name for part in options.names)


def measure_scripts(options: argparse.Namespace) -> None:
    subjects = [subject for subject in SUBJECTS if is_wanted(subject.name, options)]
    false_alarms, settled = 0, 0
    for subject in subjects:
        run = run_audit(subject, options)
        unexpected = set(run.checks("failed")) - set(subject.known_faults)
        false_alarms += bool(unexpected)
        settled += not set(run.checks("unknown")) & set(FLOW_CHECKS)
        print(f"{subject.name}: {run.describe()}", flush=True)
        for sentence in {run.sentences[name] for name in (*unexpected, *run.checks("unknown"))}:
            print(f"    {sentence}")
    print(
        f"Of {len(subjects)} scripts, {false_alarms} had a false alarm, and {settled} had a result "
        "for each of the first six checks."
    )


def measure_bugs(options: argparse.Namespace) -> None:
    bugs = [bug for bug in BUGS if is_wanted(bug.name, options)]
    found = []
    for bug in bugs:
        run = run_audit(bug.subject, options, bug.file, bug.patches)
        is_found = bug.check in run.checks("failed")
        found += [bug] * is_found
        print(f"{'found ' if is_found else 'MISSED'} {bug.name}: {run.describe()}", flush=True)
    real, real_found = (sum(bug.is_from_real_fix for bug in each) for each in (bugs, found))
    print(
        f"{len(found)} of {len(bugs)} bugs failed the right check, among them {real_found} of the "
        f"{real} from real fixes."
    )


def main() -> None:
    measures = {"scripts": measure_scripts, "bugs": measure_bugs}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument("names", nargs="*", help="what to measure (default: all)")
    parser.add_argument("--python", default=sys.executable, help="for the training runs")
    parser.add_argument("--seed", type=int, default=1, help="that the scripts are given")
    for flag, meaning in (
        ("--cleanrl", "a checkout of CleanRL"),
        ("--old-gymnasium", "a folder with Gymnasium 0.29"),
        ("--demos", "demonstrations of CartPole-v1, for GAIL"),
    ):
        parser.add_argument(flag, type=lambda text: Path(text).resolve(), help=meaning)
    options = parser.parse_args()
    measures[options.what](options)


if __name__ == "__main__":
    main()

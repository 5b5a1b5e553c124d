"""How lockstep judges real bugs and harmless changes. `corpus/` has the changes.

python -m benchmark.lockstep bugs torch      # `check --expect same`, each amid harmless edits
python -m benchmark.lockstep harmless jax    # `check --expect same`, each alone, on one seed
python -m benchmark.lockstep plain sb3       # a plain `check` of each change
python -m benchmark.lockstep cost            # the CPU time of a pair, against two ordinary runs

Name groups (torch, jax, ranks), projects or single changes. `--python` must have the libraries.
CleanRL's scripts need a checkout, and Gymnasium 0.29: pip install --target DIR gymnasium==0.29.1
"""

import argparse
import contextlib
import difflib
import json
import os
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.corpus import jax_projects, torch_projects
from benchmark.corpus.project import Entry, Project
from benchmark.corpus.rank_projects import DIVISIONS, RANK_PROJECTS, TRL
from benchmark.scratch import CURVEDIFF, commit_all, scratch_repository

ROOT = Path(__file__).parents[1]
GROUPS = {
    "torch": torch_projects.TORCH_PROJECTS,
    "jax": jax_projects.JAX_PROJECTS,
    "ranks": RANK_PROJECTS,
}
VERDICT_LINE = "The change has altered the computation."
PPO = f"{torch_projects.PPO} --no-cuda"
# The command, its env, and a harmless edit after which few values are equal bit for bit, so that
# the comparisons take their slow way.
COSTS = {
    "ppo": (f"{PPO} --total-timesteps 100000", "CartPole-v1", "logsumexp"),
    "sb3-sac": ("train_sb3.py sac", "Pendulum-v1", "sac-rescaled"),
    "impala": (
        f"{PPO} --num-envs 16 --num-steps 32 --total-timesteps 2048",
        "starpilot",
        "logsumexp",
    ),
    "rejax": ("train_rejax.py --length 128", "CartPole-v1", "rejax-ratio"),
    "sbx-sac": ("train_sbx.py sac --length 12", "Pendulum-v1", "sbx-means"),
}


class CheckRun(NamedTuple):
    report: dict[str, Any]
    exit_status: int
    seconds: float
    seconds_to_verdict: float
    places: set[str]  # the lines of the last change, as FILE:LINE


class Workbench:
    """Runs curvediff in a scratch repository that holds one project."""

    def __init__(self, project: Project, options: argparse.Namespace) -> None:
        self.project, self.options = project, options

    @contextlib.contextmanager
    def entered(self) -> Iterator["Workbench"]:
        project, options = self.project, self.options
        sources = [ROOT / file for file in project.files]
        search_path = [options.harness]
        if project.package:
            code = f"import importlib.util as u; print(u.find_spec({project.package!r}).origin)"
            origin = subprocess.check_output([options.python, "-c", code], text=True)
            sources.append(Path(origin.strip()).parent)
        if project.cleanrl_script:
            if not options.cleanrl or not options.old_gymnasium:
                sys.exit(f"{project.name} needs --cleanrl and --old-gymnasium.")
            sources.append(options.cleanrl / "cleanrl" / project.cleanrl_script)
            search_path += [options.old_gymnasium, options.cleanrl]
        with scratch_repository():
            os.environ["PYTHONPATH"] = os.pathsep.join(map(str, search_path))
            for source in sources:
                if source.is_dir():
                    shutil.copytree(source, source.name, ignore=shutil.ignore_patterns("*.pyc"))
                else:
                    shutil.copy(source, ".")
            commit_all()
            yield self

    def curvediff(
        self, command: str, arguments: str, env_id: str, *flags: str
    ) -> tuple[int, float]:
        """Return the exit status, and the time at which the verdict was known."""
        suite = [
            "--command",
            f"{shlex.quote(self.options.python)} {arguments}",
            "--env-ids",
            env_id,
        ]
        suite += ["--metric", self.project.metric] if self.project.metric else []
        output, verdict_at = [], None
        with subprocess.Popen(
            [*CURVEDIFF, command, *suite, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            for line in process.stdout or ():
                output.append(line)
                verdict_at = time.perf_counter() if VERDICT_LINE in line else verdict_at
        if process.returncode == 2:
            sys.exit("".join(output))
        if process.returncode == 4:
            print("".join(output))
        return process.returncode, verdict_at or time.perf_counter()

    def check(self, entries: Sequence[Entry], *flags: str) -> CheckRun:
        """Check these changes together, with the last one's command."""
        for entry in entries:
            old = Path(entry.file).read_text()
            Path(entry.file).write_text(new := entry.patch.apply(old))
        started = time.perf_counter()
        exit_status, verdict_at = self.curvediff(
            "check", entry.arguments, entry.env_id, "--base", "HEAD", *flags
        )
        seconds = time.perf_counter() - started
        subprocess.run(["git", "checkout", "-q", "."], check=True)
        places = {f"{entry.file}:{line}" for line in changed_lines(old, new)}
        return CheckRun(read_report(), exit_status, seconds, verdict_at - started, places)

    def harmless_edits_beside(self, bug: Entry) -> list[Entry]:
        """Return the project's harmless edits that leave room for each other, and for the bug."""
        if self.project in (DIVISIONS, TRL):  # their harmless edits are what exposes their bugs
            return []
        chosen, texts = [], dict[str, str]()
        for entry in (entry for entry in self.project.entries if entry.patch.is_rounding):
            with contextlib.suppress(ValueError):
                text = entry.patch.apply(texts.get(entry.file) or Path(entry.file).read_text())
                if entry.file != bug.file or bug.patch.old in text:
                    texts[entry.file] = text
                    chosen.append(entry)
        return chosen


def read_report() -> dict[str, Any]:
    return json.loads(Path(".curvediff/report/report.json").read_text())


def changed_lines(old: str, new: str) -> Iterator[int]:
    """Yield the new text's lines that differ. A deletion counts as the lines on both its sides."""
    matcher = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines())
    for kind, _, _, start, end in matcher.get_opcodes():
        if kind != "equal":
            yield from range(start + 1, end + 1) if start < end else (start, start + 1)


def chosen_entries(options: argparse.Namespace) -> Iterator[tuple[Workbench, Entry]]:
    for group, projects in GROUPS.items():
        for project in projects:
            entries = [
                entry
                for entry in project.entries
                if not options.names or {group, project.name, entry.patch.name} & {*options.names}
                if options.what == "plain" or entry.patch.is_rounding == (options.what != "bugs")
            ]
            if entries:
                with Workbench(project, options).entered() as bench:
                    yield from ((bench, entry) for entry in entries)


def show(entry: Entry, run: CheckRun, *facts: str) -> None:
    times = f"{run.seconds_to_verdict:.0f} s, {run.seconds:.0f} s"
    line = entry.patch.name, run.report["verdict"], *facts, times, run.report["sentence"]
    print(*line, sep=" | ", flush=True)


def measure_bugs(options: argparse.Namespace) -> None:
    runs, namings = [], []
    for bench, bug in chosen_entries(options):
        others = bench.harmless_edits_beside(bug)
        runs.append(run := bench.check([*others, bug], "--expect", "same"))
        where = ((run.report["computation"] or {}).get("first_difference") or {}).get("where")
        namings.append("no line" if not where else "right" if where in run.places else "WRONG")
        show(bug, run, f"amid {len(others)} edits", f"{namings[-1]} {where or ''}")
    changed = sum(run.report["verdict"] == "changed" for run in runs)
    print(f"{len(runs)} bugs: {changed} changed, {sum(not r.exit_status for r in runs)} exit 0")
    print(f"lines: {namings.count('right')} right, {namings.count('WRONG')} wrong")
    to_verdict = statistics.median(run.seconds_to_verdict for run in runs)
    to_line = statistics.median(run.seconds for run in runs)
    print(f"median: {to_verdict:.0f} s to the verdict, {to_line:.0f} s to the line")


def measure_harmless(options: argparse.Namespace) -> None:
    statuses = []
    for bench, entry in chosen_entries(options):
        run = bench.check([entry], "--expect", "same", "--max-seeds", "1")
        statuses.append((run.report["computation"] or {}).get("status"))
        show(entry, run, str(statuses[-1]))
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    print(f"{len(statuses)} harmless changes: {counts}")


def measure_plain_checks(options: argparse.Namespace) -> None:
    """Check each change against a stored baseline."""
    for bench, entry in chosen_entries(options):
        flags = "--ref", "HEAD", "--num-seeds", str(options.baseline)
        bench.curvediff("baseline", entry.arguments, entry.env_id, *flags)
        run = bench.check([entry], "--max-seeds", str(max(options.baseline, 8)))
        show(entry, run, f"{run.report['runs']['new']} runs")


def measure_cost(options: argparse.Namespace) -> None:
    def cpu_seconds(bench: Workbench, *arguments: str) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        bench.curvediff(*arguments)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    edits = {
        entry.patch.name: (project, entry)
        for projects in GROUPS.values()
        for project in projects
        for entry in project.entries
    }
    for name in options.names or COSTS:
        arguments, env_id, edit_name = COSTS[name]
        (project, edit), ratios = edits[edit_name], []
        with Workbench(project, options).entered() as bench:
            Path(edit.file).write_text(edit.patch.apply(Path(edit.file).read_text()))
            for repeat in range(options.repeats):
                flags = ["--num-seeds", "2", "--tag", f"{name}{repeat}"]
                plain = cpu_seconds(bench, "launch", arguments, env_id, *flags)
                flags = "--base HEAD --expect same --max-seeds 1".split()
                ratios.append(cpu_seconds(bench, "check", arguments, env_id, *flags) / plain)
            report = read_report()
        ratio = f"{statistics.median(ratios):.2f}x of {plain:.0f} s"
        print(
            name, ratio, f"{report['runs']['new']} runs", report["sentence"], sep=" | ", flush=True
        )


def main() -> None:
    measures = {
        "bugs": measure_bugs,
        "harmless": measure_harmless,
        "plain": measure_plain_checks,
        "cost": measure_cost,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument("names", nargs="*", help="what to measure (default: all)")
    parser.add_argument("--python", default=sys.executable, help="for the training runs")
    parser.add_argument("--cleanrl", type=absolute_path, help="a checkout of CleanRL")
    parser.add_argument("--old-gymnasium", type=absolute_path, help="a folder with Gymnasium 0.29")
    parser.add_argument("--harness", type=absolute_path, default=ROOT, help="another checkout")
    parser.add_argument("--baseline", type=int, default=3, help="its number of seeds")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    measures[options.what](options)


def absolute_path(text: str) -> Path:
    return Path(text).resolve()


if __name__ == "__main__":
    main()

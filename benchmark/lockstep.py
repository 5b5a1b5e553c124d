"""How lockstep judges real bugs and harmless changes, in Stable-Baselines3 and in ppo.py.

python -m benchmark.lockstep bugs      # `check --expect same`, each amid all rounding changes
python -m benchmark.lockstep rounding  # a plain `check`
python -m benchmark.lockstep all --harness PATH  # a plain `check` by another checkout
python -m benchmark.lockstep cost      # the CPU time of a pair, against two plain runs
"""

import argparse
import contextlib
import difflib
import importlib.util
import json
import os
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmark.patches import PATCHES, Patch
from benchmark.sb3_patches import SB3_PATCHES
from benchmark.scratch import CURVEDIFF, commit_all, scratch_repository

ROOT = Path(__file__).parents[1]
PPO = "single_file_algos/ppo.py"
SHORT_PPO = f"{PPO} --no-cuda --total-timesteps 20000"
COSTS = {
    "ppo": (f"{PPO} --no-cuda --total-timesteps 100000", "CartPole-v1"),
    "sb3-sac": ("train_sb3.py sac", "Pendulum-v1"),
    "impala": (
        f"{PPO} --no-cuda --num-envs 16 --num-steps 32 --total-timesteps 2048",
        "starpilot",
    ),
}
OTHER_KERNELS = """import os, runpy, sys
if sys.argv.pop(0) and "--other" in sys.argv:
    sys.argv.remove("--other")
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2")
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Entry(NamedTuple):
    patch: Patch
    file: str
    script: str
    env_id: str


def corpus() -> Iterator[Entry]:
    for file, where, patch in SB3_PATCHES:
        setup, env_id = where.split()
        yield Entry(patch, f"stable_baselines3/{file}", f"train_sb3.py {setup}", env_id)
    for patch in PATCHES:
        env_id = "Pendulum-v1" if patch.name == "no-bootstrap" else "CartPole-v1"
        yield Entry(patch, PPO, SHORT_PPO, env_id)


@contextlib.contextmanager
def repository() -> Iterator[None]:
    """Holds a copy of the installed Stable-Baselines3, and of the scripts."""
    spec = importlib.util.find_spec("stable_baselines3")
    assert spec and spec.origin
    with scratch_repository():
        for folder in (Path(spec.origin).parent, ROOT / "single_file_algos"):
            shutil.copytree(folder, folder.name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "benchmark" / "train_sb3.py", ".")
        commit_all()
        yield


def curvediff(command: str, script: str, env_id: str, *flags: str) -> None:
    suite = ["--command", f"{shlex.quote(sys.executable)} {script}", "--env-ids", env_id]
    suite += ["--metric", "rollout/ep_rew_mean"] if "sb3" in script else []
    done = subprocess.run([*CURVEDIFF, command, *suite, *flags], capture_output=True, text=True)
    if done.returncode in (2, 4):
        sys.exit(done.stdout + done.stderr)


def check(entries: list[Entry], *flags: str) -> tuple[dict[str, Any], float, set[str]]:
    """With these changes, on the last one's suite. Also returns the seconds, and its lines."""
    for entry in entries:
        old = Path(entry.file).read_text()
        Path(entry.file).write_text(new := entry.patch.apply(old))
    started = time.perf_counter()
    curvediff("check", entry.script, entry.env_id, "--base", "HEAD", *flags)
    seconds = time.perf_counter() - started
    subprocess.run(["git", "checkout", "-q", "."], check=True)
    edits = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines()).get_opcodes()
    spans = (range(a + (a < b), b + 1 + (a == b)) for kind, _, _, a, b in edits if kind != "equal")
    places = {f"{entry.file}:{line}" for span in spans for line in span}
    return json.loads(Path(".curvediff/report/report.json").read_text()), seconds, places


def rounding_beside(bug: Entry) -> list[Entry]:
    """All of the same library that leave room for each other, and for the bug."""
    chosen, texts = [], dict[str, str]()
    for entry in corpus():
        if entry.patch.is_rounding and (entry.file == PPO) == (bug.file == PPO):
            with contextlib.suppress(ValueError):
                text = entry.patch.apply(texts.get(entry.file) or Path(entry.file).read_text())
                if entry.file != bug.file or bug.patch.old in text:
                    texts[entry.file] = text
                    chosen.append(entry)
    return chosen


def measure_bugs(bugs: list[Entry], is_alone: bool) -> None:
    changed, located, times = 0, 0, []
    for bug in bugs:
        others = [] if is_alone else rounding_beside(bug)
        report, seconds, places = check([*others, bug], "--expect", "same")
        first = report["computation"]["first_difference"] or {}
        changed += report["verdict"] == "changed"
        located += first.get("where") in places
        times += [seconds] if first.get("update") == 1 else []
        line = "right line" if first.get("where") in places else f"WRONG {first.get('where')}"
        facts = report["sentence"], first.get("variables", [])[:4], line, f"{seconds:.0f} s"
        print(bug.patch.name, report["verdict"], *facts, sep=" | ", flush=True)
    print(f"changed: {changed} of {len(bugs)}; right line: {located}")
    print(f"median of the {len(times)} at update 1: {statistics.median(times or [0]):.0f} s")


def measure_checks(entries: list[Entry], seeds: int) -> None:
    """Against a stored baseline of so many seeds."""
    for entry in entries:
        where = entry.script, entry.env_id
        curvediff("baseline", *where, "--ref", "HEAD", "--num-seeds", str(seeds))
        report, seconds, _ = check([entry], "--max-seeds", str(max(seeds, 8)))
        facts = report["verdict"], f"{report['runs']['new']} runs", f"{seconds:.0f} s"
        print(entry.patch.name, *facts, report["sentence"], sep=" | ", flush=True)


def measure_cost(names: list[str], repeats: int) -> None:
    def cpu_seconds(*arguments: str) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        curvediff(*arguments)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    # On other CPU kernels nothing is equal, so that every comparison takes its slow way.
    Path("other_kernels.py").write_text(OTHER_KERNELS)
    commit_all()
    for name in names or COSTS:
        (script, env_id), ratios = COSTS[name], []
        for repeat in range(repeats):
            where = f"other_kernels.py {script}", env_id
            plain = cpu_seconds("launch", *where, "--num-seeds", "2", "--tag", f"{name}{repeat}")
            flags = "--base HEAD --head-args=--other --expect same --max-seeds 1".split()
            ratios.append(cpu_seconds("check", *where, *flags) / plain)
        report = json.loads(Path(".curvediff/report/report.json").read_text())
        facts = (
            f"{statistics.median(ratios):.2f}x of {plain:.0f} s",
            f"{report['runs']['new']} runs",
        )
        print(name, *facts, report["sentence"], sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["bugs", "rounding", "all", "cost"])
    parser.add_argument("names", nargs="*", help="of the changes or costs (default: all)")
    parser.add_argument("--baseline", type=int, default=3, help="its number of seeds")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="each bug without other changes")
    parser.add_argument("--harness", type=Path, default=ROOT)
    args = parser.parse_args()
    entries = [entry for entry in corpus() if entry.patch.name in args.names or not args.names]
    harness = args.harness.resolve()
    with repository():
        os.environ["PYTHONPATH"] = str(harness)
        if args.what == "bugs":
            measure_bugs([entry for entry in entries if not entry.patch.is_rounding], args.alone)
        elif args.what == "rounding":
            measure_checks([entry for entry in entries if entry.patch.is_rounding], args.baseline)
        elif args.what == "all":
            measure_checks(entries, args.baseline)
        else:
            measure_cost(args.names, args.repeats)


if __name__ == "__main__":
    main()

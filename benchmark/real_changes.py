"""`check` on real patches to ppo.py, held against each patch's true effect.

python -m benchmark.real_changes FOLDER

FOLDER keeps a repository with a branch for each patch, and every result. The same command resumes.
"""

import argparse
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmark.patches import PATCHES, Patch
from curvediff import compare
from harness.base.metrics import DEFAULT_MARGIN
from harness.judging.scores import FINAL

ROOT = Path(__file__).parents[1]
# Chosen on the unpatched script and on other seeds, to solve CartPole in few steps.
COMMAND = (
    "python -m single_file_algos.ppo --env-id {env_id} --total-timesteps 32000 "
    "--learning-rate 0.01 --gamma 0.98 --no-clip-vloss --num-envs 8 --num-steps 64 "
    "--num-minibatches 2 --no-cuda --envpool --seeds {seeds}"
)
ENV_ID = "CartPole-v1"
SUITE = f'command = "{COMMAND}"\nenv_ids = ["{ENV_ID}"]\ngate = "suite"\n'
SCRIPT = "single_file_algos/ppo.py"
TRUE_SEEDS = range(1001, 1041)  # `check` counts from 1
COLUMNS = (
    "Patch", "Kind", "True final score", "True area", "`check`", "New runs", "CPU seconds",
    "Moved most clearly", "Three seeds look worse",
)  # fmt: skip


def make_repository(repository: Path) -> None:
    def git(*args: str) -> None:
        identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid")
        subprocess.run(["git", *identity, *args], cwd=repository, check=True)

    scripts = Path(SCRIPT).parent
    shutil.copytree(ROOT / scripts, repository / scripts)
    (repository / "suite.toml").write_text(SUITE)
    shutil.copy(ROOT / ".gitignore", repository)
    git("init", "-qb", "main")
    git("add", ".")
    git("commit", "-qm", "PPO as it is")
    source = (repository / SCRIPT).read_text()
    for patch in PATCHES:
        git("switch", "-qc", patch.name, "main")
        (repository / SCRIPT).write_text(patch.apply(source))
        git("commit", "-qam", patch.summary)


def train_true_seeds(repository: Path, branch: str, out: Path) -> None:
    """Without the harness, so that `check` never sees these runs."""
    seeds = " ".join(map(str, TRUE_SEEDS))
    _, *words = shlex.split(COMMAND.format(env_id=ENV_ID, seeds=seeds))
    subprocess.run(["git", "switch", "-q", branch], cwd=repository, check=True)
    partial = out.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    variables = os.environ | {"CURVEDIFF_RUN_DIR": str(partial)}
    argv = [sys.executable, *words]
    subprocess.run(argv, cwd=repository, env=variables, stdout=subprocess.DEVNULL, check=True)
    partial.rename(out)


def curvediff(repository: Path, *args: str) -> tuple[int, float]:
    """Its exit status, and the CPU seconds that it and its runs took."""

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started = cpu_seconds()
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-m", "harness", *args], cwd=repository, env=variables)
    if done.returncode not in (0, 1, 3, 4):
        sys.exit(f"curvediff {shlex.join(args)} exited with {done.returncode}.")
    return done.returncode, cpu_seconds() - started


def run_checks(repository: Path, folder: Path) -> None:
    """As a team would: one stored baseline, then a `check` for each branch."""
    commands = {"baseline": ["baseline", "suite.toml", "--ref", "main", "--num-seeds", "40"]}
    for name in (patch.name for patch in PATCHES):
        versions = ["--base", "main", "--head", name]
        commands[name] = ["check", "suite.toml", *versions, "--out", str(folder / name)]
    subprocess.run(["git", "switch", "-q", "main"], cwd=repository, check=True)
    folder.mkdir(exist_ok=True)
    for name, args in commands.items():
        if not (cost := folder / f"{name}.json").exists():
            status, seconds = curvediff(repository, *args, "--workers", "1")
            cost.write_text(json.dumps({"status": status, "cpu_seconds": seconds}))


def true_runs(folder: Path, branch: str) -> str:
    return str(folder / "truth" / branch / "seed-{seed}")


def by_eye(before: np.ndarray, after: np.ndarray) -> float:
    """How often three seeds a side look worse: the mean falls by the margin, or more."""
    rng = np.random.default_rng(0)
    old, new = (rng.permuted(np.tile(x, (10_000, 1)), axis=1)[:, :3] for x in (before, after))
    return float(np.mean(new.mean(1) <= (1 - DEFAULT_MARGIN) * old.mean(1)))


def table_row(patch: Patch, folder: Path) -> list[str]:
    truth = compare(true_runs(folder, "main"), true_runs(folder, patch.name)).envs[0]
    report = json.loads((folder / "check" / patch.name / "report.json").read_text())
    cost = json.loads((folder / "check" / f"{patch.name}.json").read_text())
    alarms = by_eye(truth.before.scores[:, FINAL], truth.after.scores[:, FINAL])
    return [
        patch.summary,
        "bug" if patch.is_bug else "harmless",
        *map(str, truth.changes),
        f"`{report['verdict']}`",
        str(report["runs"]["new"]),
        f"{cost['cpu_seconds']:.0f}",
        f"`{report['moved'][0]['metric']}`" if report["moved"] else "none",
        f"{alarms:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    repository = folder / "repository"
    if not repository.exists():
        make_repository(repository)
    for branch in ("main", *(patch.name for patch in PATCHES)):
        if not (out := folder / "truth" / branch).exists():
            train_true_seeds(repository, branch, out)
    run_checks(repository, folder / "check")
    for row in (COLUMNS, ["---"] * len(COLUMNS), *(table_row(p, folder) for p in PATCHES)):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

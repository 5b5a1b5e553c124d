"""TimedRun the measurements that need a GPU. Each part appends its results to OUT/results.md.

    python -m benchmark.gpu OUT --cleanrl PATH/cleanrl --openai PATH/results
    python -m benchmark.gpu OUT --parts ppo-speed sharing    # where a command's time is limited
    python -m benchmark.gpu OUT --tiny                       # a rehearsal, which needs no GPU

A part that fails does not stop the others. This needs Linux.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args
from unittest import mock

import numpy as np
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark.agreement import differences
from single_file_algos import ppg, ppo
from single_file_algos.support.cli import parse_args

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ROOT / "single_file_algos"
CUDA = torch.cuda.is_available()
CORES = len(os.sched_getaffinity(0))
Part = Literal[
    "agreement", "ppo-speed", "ppg-speed", "sharing", "profile", "scripts", "check", "curve"
]
# Runs a training script, and then writes its peak GPU and host memory to a file. This reads VmHWM
# because a child's `ru_maxrss` starts at its parent's peak.
WITH_PEAK = """import os, runpy, sys, torch
sys.argv.pop(0)
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
host_kib = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print(torch.cuda.max_memory_reserved(), 1024 * int(host_kib), file=open("peak", "w"))"""


class TimedRun(NamedTuple):
    folder: Path
    steps: np.ndarray  # At the end of each rollout or phase, starting with the end of the warm-up.
    times: np.ndarray
    warm_up: float  # Seconds from the start of the process.
    host_gib: float
    gpu_gib: float

    def speed(self) -> float:
        return (self.steps[-1] - self.steps[0]) / (self.times[-1] - self.times[0])

    def weights(self) -> list[bytes]:
        checkpoint = torch.load(next(self.folder.rglob("checkpoint.pt")))
        return [weight.numpy().tobytes() for weight in checkpoint["agent"].values()]


@dataclass
class Benchmark:
    out: tyro.conf.Positional[Path]
    """the folder for results and logs"""
    cleanrl: Path | None = None
    """the folder of CleanRL's ppo_procgen.py and ppg_procgen.py"""
    cleanrl_python: Path = Path(sys.executable)
    """a Python that has their gym==0.23.1 and procgen"""
    openai: Path | None = None
    """results/ of openai/train-procgen, to draw the curve over"""
    parts: tuple[Part, ...] = get_args(Part)
    """what to measure"""
    curve_steps: int = 5_013_504
    """the length of the curve"""
    tiny: bool = False
    """use only a few envs and steps, to test this script; the figures are then meaningless"""

    def say(self, *cells: object) -> None:
        line = f"| {' | '.join(map(str, cells))} |" if len(cells) > 1 else f"\n{cells[0]}\n"
        print(line, flush=True)
        with (self.out / "results.md").open("a") as results:
            print(line, file=results)

    def table(self, *columns: str) -> None:
        self.say(*columns)
        self.say(*["---"] * len(columns))

    def flags(self, script: str, periods: int) -> list[str]:
        """Return flags for the published settings, with this many PPO rollouts or PPG phases."""
        flags, period = "--env-id starpilot", 64 * 256 * (32 if script == "ppg" else 1)
        if self.tiny:
            flags += " --num-envs 4 --num-steps 8 --num-minibatches 2"
            flags += " --n-iteration 2 --e-auxiliary 1 --num-aux-rollouts 2" * (script == "ppg")
            period = 4 * 8 * (2 if script == "ppg" else 1)
        return [*flags.split(), "--total-timesteps", str(periods * period)]

    def start(self, folder: Path, *command: object, cores: int = CORES, **more: str) -> None:
        """Run a command in a folder, wait for it, and raise if it fails."""
        folder.mkdir(parents=True, exist_ok=True)
        variables = os.environ | {"OMP_NUM_THREADS": str(cores)} | more
        variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path[1:]])
        if command[0] != sys.executable:  # A peer's Python has its own packages.
            del variables["PYTHONPATH"]
        with (folder / "output.log").open("a") as log:
            words = list(map(str, command))
            process = subprocess.run(words, cwd=folder, env=variables, stdout=log, stderr=log)
        if process.returncode:
            raise RuntimeError(f"A run failed: see {folder / 'output.log'}")

    def fresh(self, name: str) -> Path:
        shutil.rmtree(folder := self.out / "runs" / name, ignore_errors=True)
        return folder

    def timed(
        self, name: str, path: Path, *flags: str, cores: int = CORES, **more: str
    ) -> TimedRun:
        """Run a script and time it. PPO's first two rollouts, or PPG's first phase, are warm-up."""
        python = sys.executable if path.parent == SCRIPTS else str(self.cleanrl_python)
        folder, started = self.fresh(name), time.time()
        self.start(folder, python, "-c", WITH_PEAK, path, *flags, cores=cores, **more)
        tag, skipped = ("losses/aux/kl_loss", 0) if "ppg" in path.name else ("charts/SPS", 1)
        events = EventAccumulator(str(next(folder.rglob("*tfevents*")))).Reload().Scalars(tag)
        steps, times = np.array([(event.step, event.wall_time) for event in events[skipped:]]).T
        gpu_gib, host_gib = (int(size) / 2**30 for size in (folder / "peak").read_text().split())
        return TimedRun(folder, steps, times, times[0] - started, host_gib, gpu_gib)

    def agreement(self) -> None:
        self.say("Against the plain path, on one batch, with TensorFloat-32 off.")
        self.table("Script", "Variant", "Policy", "First gradient", "Losses", "Update")
        variants: dict[str, Any] = {
            "--compile": dict(compile=True),
            "for scale: another order of sums": dict(slice_size=5 if self.tiny else 500),
            "for scale: --gamma 0.99": dict(gamma=0.99),
            "--bfloat16": dict(bfloat16=True),
        }
        for name, script in (("ppo", ppo), ("ppg", ppg)):
            args = parse_args(script.Args, script.defaults_for, self.flags(name, 1))
            torch.backends.cudnn.allow_tf32 = False
            distances = differences(script, args, **variants)
            torch.backends.cudnn.allow_tf32 = True
            for variant, sizes in distances.items():
                self.say(name, variant, *(f"{size:.0e}" for size in sizes.values()))
        torch.cuda.empty_cache()

    def speed(self, script: str, periods: int) -> None:
        self.say("The warm-up includes start-up. The compiler's cache is empty for each row.")
        self.table("Script", "Steps a second", "To CleanRL", "Warm-up, s", "GPU GiB", "Host GiB")
        own_script = SCRIPTS / f"{script}.py"
        contenders = [(self.cleanrl / f"{script}_procgen.py", "")] if self.cleanrl else []
        contenders += [
            (own_script, "--compile"),
            (own_script, "--compile --bfloat16"),
            (own_script, ""),
        ]
        peer_speed = None
        for path, extra_flags in contenders:
            name = f"{path.name} {extra_flags}".strip()
            with tempfile.TemporaryDirectory() as cache:
                flags = *self.flags(script, periods), *extra_flags.split()
                cold = {} if self.tiny else {"TORCHINDUCTOR_CACHE_DIR": cache}
                run = self.timed(name.replace(" ", ""), path, *flags, cores=CORES, **cold)
            peer_speed = peer_speed if path == own_script else run.speed()
            ratio = f"{run.speed() / peer_speed:.2f}x" if peer_speed else ""
            memory = f"{run.gpu_gib:.1f}", f"{run.host_gib:.1f}"
            self.say(name, f"{run.speed():,.0f}", ratio, f"{run.warm_up:.0f}", *memory)

    def ppo_speed(self) -> None:
        self.speed("ppo", periods=10)

    def ppg_speed(self) -> None:
        self.speed("ppg", periods=2)

    def sharing(self) -> None:
        """Measure throughput with 1, 2 and 4 runs on one GPU.

        All runs use the same seed, so this also shows whether `--compile` is deterministic.
        """
        self.table("PPO runs at once", "Total steps a second", "GPU GiB", "Same weights as alone")
        flags = *self.flags("ppo", 12 if self.tiny else 32), "--compile"

        def run(index: int, count: int) -> TimedRun:
            cores = max(1, CORES // count)
            return self.timed(f"{index}-of-{count}", SCRIPTS / "ppo.py", *flags, cores=cores)

        groups = []
        for count in (1, 2, 4):
            with ThreadPoolExecutor(count) as pool:
                groups.append(runs := list(pool.map(run, range(count), [count] * count)))
            span = max(run.times[0] for run in runs), min(run.times[-1] for run in runs)
            steps = sum(np.diff(np.interp(span, run.times, run.steps))[0] for run in runs)
            total = f"{steps / (span[1] - span[0]):,.0f}" if span[1] > span[0] else "no overlap"
            same = all(run.weights() == groups[0][0].weights() for run in runs)
            self.say(count, total, f"{sum(run.gpu_gib for run in runs):.1f}", same)

    def profile(self) -> None:
        """Profile one rollout and its update, after the warm-up."""
        args = parse_args(ppo.Args, ppo.defaults_for, [*self.flags("ppo", 4), "--compile"])
        schedule = torch.profiler.schedule(wait=2, warmup=1, active=1, repeat=1)
        with (
            torch.profiler.profile(schedule=schedule) as profiler,
            mock.patch.object(ppo.logs.RunLog, "iteration", lambda *_: profiler.step()),
            mock.patch.dict(os.environ, CURVEDIFF_RUN_DIR=str(self.fresh("profile"))),
        ):
            ppo.train(args)
        orders = ("self_device_time_total", "self_cpu_time_total")
        tables = (profiler.key_averages().table(sort_by=by, row_limit=30) for by in orders)
        (self.out / "profile.txt").write_text("\n".join(tables))
        self.say("See profile.txt.")
        torch.cuda.empty_cache()

    def scripts(self) -> None:
        self.table("Script, on CartPole", "Device", "Last line")
        folder, steps = self.fresh("scripts"), 512 if self.tiny else 20_000
        for name in ("ppo", "ppo_batched", "ppg", "bc", "gail"):
            flags = [
                "--total-timesteps",
                steps,
                *["--demos", "demos.npz"] * (name in ("bc", "gail")),
            ]
            self.start(
                folder, sys.executable, SCRIPTS / f"{name}.py", *flags, CURVEDIFF_RUN_DIR=name
            )
            device = json.loads((folder / name / "config.json").read_text())["device"]
            self.say(name, device, (folder / "output.log").read_text().splitlines()[-1])
            if name == "ppo":
                self.start(folder, sys.executable, SCRIPTS / "record.py", "--expert", name)

    def check(self) -> None:
        """Run `check` on a renamed function, which should give the verdict `identical`."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            shutil.copytree(SCRIPTS / "support", folder / "support")
            script = Path(shutil.copy(SCRIPTS / "ppo.py", folder))
            (folder / ".gitignore").write_text("__pycache__/\noutput.log\n")
            git = "git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"
            for words in ("init -q", "add .", "commit -qm PPO"):
                subprocess.run([*git, *words.split()], cwd=folder, check=True)
            script.write_text(script.read_text().replace("estimate_advantages(", "compute_gae("))
            command = " ".join([sys.executable, "ppo.py", "--compile", *self.flags("ppo", 4)[2:]])
            check = [sys.executable, "-m", "harness", "check", "--command", command]
            check += ["--env-ids", "starpilot", "--base", "HEAD", "--out", str(self.out / "check")]
            check += ["--gpus", "0"] * CUDA
            check += [
                "--metric",
                "losses/value_loss",
                "--max-seeds",
                "1",
            ] * self.tiny  # A tiny run finishes no episode, so it has no return to score.
            variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
            status = subprocess.run(check, cwd=folder, env=variables).returncode
        verdict = json.loads((self.out / "check" / "report.json").read_text())["verdict"]
        self.say(f"A rename is `{verdict}`, with exit status {status}. See check/report.md.")

    def curve(self) -> None:
        flags = self.flags("ppo", 40 if self.tiny else -(-self.curve_steps // (64 * 256)))
        run = self.timed("curve", SCRIPTS / "ppo.py", *flags, "--compile")
        self.say(f"{run.steps[-1]:,.0f} steps, at {run.speed():,.0f} a second.")
        if self.openai:
            openai_runs = self.openai / "easy-all-run{seed}" / "progress-starpilot.csv"
            draw = "-m", "benchmark.procgen_baseline", run.folder / "runs", openai_runs
            self.start(run.folder, sys.executable, *draw, self.out / "starpilot.png")
            self.say("See starpilot.png.")


def main(benchmark: Benchmark) -> None:
    if not CUDA and not benchmark.tiny:
        sys.exit("torch finds no GPU. To rehearse on the CPU, add --tiny.")
    for name, value in vars(benchmark).items():
        if isinstance(value, Path):
            setattr(benchmark, name, value.absolute())
    benchmark.out.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if CUDA else "no GPU"
    failed = []
    for part in benchmark.parts:
        benchmark.say(f"## {part} ({device}, {CORES} cores, torch {torch.__version__})")
        try:
            getattr(benchmark, part.replace("-", "_"))()
        except Exception:
            benchmark.say(f"```\n{traceback.format_exc()}```")
            failed.append(part)
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main(tyro.cli(Benchmark, description=__doc__))

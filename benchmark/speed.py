"""Measure the CPU seconds and peak memory of a PPO sweep, for ppo.py and for other libraries.

    python -m benchmark.speed --env-id CartPole-v1 --cleanrl PATH/ppo.py --rejax PATH/bin/python
    python -m benchmark.speed --seeds 1 --no-start-up --cleanrl PATH/ppo.py
    python -m benchmark.speed --env-id starpilot --steps 16384 --seeds 1 --cores 2

All get the same env, network, settings and cores. This needs Linux, to pin them to those cores.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from single_file_algos.support.pools import CLASSIC_CONTROL

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Contender:
    name: str
    command: list[str | Path]
    takes_seeds: bool  # Whether one process trains all seeds, rather than one seed.
    seconds: list[float] = field(default_factory=list)
    peak_gib: float = 0

    def measure(self, env_id: str, steps: int, seeds: int, seed: int) -> float:
        """Return the CPU seconds of a sweep. A one-seed process is timed once and multiplied."""
        seed_flags = ["--seeds", *range(1, seeds + 1)] if self.takes_seeds else ["--seed", seed]
        flags = ["--env-id", env_id, "--total-timesteps", steps, *seed_flags]
        command = [str(word) for word in (*self.command, *flags)]
        with tempfile.TemporaryDirectory() as folder:
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{self.name} failed: {' '.join(command)}")
        self.peak_gib = max(self.peak_gib, usage.ru_maxrss / 2**20)
        return (usage.ru_utime + usage.ru_stime) * (1 if self.takes_seeds else seeds)


def main(
    env_id: str = "CartPole-v1",
    steps: int = 100_000,
    seeds: int = 20,
    cores: int = 1,
    repeats: int = 1,
    start_up: bool = True,
    sb3: bool = True,
    envpool: bool = True,
    cleanrl: Path | None = None,
    rejax: Path | None = None,
    earlier: Path | None = None,
) -> None:
    """Print each contender's median, and how many times faster ours is.

    Args:
        seeds: one is trained by ppo.py, and more by ppo_batched.py.
        start_up: include start-up time. Otherwise a run of 512 steps is timed too, and subtracted.
        cleanrl: CleanRL's ppo.py, whose defaults are ours for discrete control.
        rejax: a Python that has Rejax.
        earlier: ppo.py in another checkout of curvediff, run with a process for each seed.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ.update(OMP_NUM_THREADS=str(cores), PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="")
    python = sys.executable
    script = ROOT / "single_file_algos" / ("ppo.py" if seeds == 1 else "ppo_batched.py")
    own_scripts = [Contender("ours", [python, script], True)]
    if envpool and env_id in CLASSIC_CONTROL:
        own_scripts.append(Contender("ours, EnvPool", [python, script, "--envpool"], True))
    peers = [Contender("SB3", [python, "-m", "benchmark.peer_sb3"], False)] if sb3 else []
    for name, path in (("CleanRL", cleanrl), ("earlier", earlier)):
        if path:
            peers.append(Contender(name, [python, path.absolute()], False))
    if rejax:
        peers.append(Contender("Rejax", [rejax.absolute(), ROOT / "benchmark/peer_rejax.py"], True))

    for repeat in range(repeats):
        for contender in (*own_scripts, *peers):
            overhead = 0 if start_up else contender.measure(env_id, 512, seeds, repeat + 1)
            contender.seconds.append(contender.measure(env_id, steps, seeds, repeat + 1) - overhead)

    print(f"{env_id}: {seeds} seed(s) of {steps:,} steps on {cores} core(s)")
    for contender in (*own_scripts, *peers):
        seconds = statistics.median(contender.seconds)
        spread = f"{min(contender.seconds):,.1f} to {max(contender.seconds):,.1f}"
        line = f"{contender.name:>13}: {seconds:7,.1f} s ({spread}), {contender.peak_gib:.2f} GiB"
        for own_script in own_scripts if contender in peers else ():
            ratio = seconds / statistics.median(own_script.seconds)
            line += f"; {own_script.name}: {ratio:.2f}x its speed"
        print(line)


if __name__ == "__main__":
    tyro.cli(main)

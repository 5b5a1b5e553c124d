"""Train the experts for the imitation suites, and record their demonstrations in demos/.

    python -m benchmark.experts CartPole-v1 Pendulum-v1 starpilot

The suites run this as their `setup`. Experts are kept in the store's cache, so each is trained
once and both sides of a comparison get the same demonstrations.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness.store.store import Store

ONE_LEVEL = "--num-levels 1"
TRAINING = {
    "CartPole-v1": "--total-timesteps 150000",
    "Pendulum-v1": "--total-timesteps 200000",
    "starpilot": f"--total-timesteps 150000 {ONE_LEVEL} --network nature --num-envs 32 "
    "--num-steps 128 --num-minibatches 16",
}
EPISODES, RANDOM_EPISODES = 50, 200


def experts_folder() -> Path:
    return Path(os.environ.get("CURVEDIFF_CACHE") or Store.here().cache, "experts")


def run(script: str, flags: str, *more: object, **env: str) -> None:
    command = [sys.executable, "-m", f"single_file_algos.{script}", *flags.split(), *map(str, more)]
    subprocess.run(command, env=os.environ | env, check=True)


def main(env_ids: list[str]) -> None:
    folder = experts_folder()
    Path("demos").mkdir(exist_ok=True)
    for env_id in env_ids:
        trained, expert, random = (folder / f"{env_id}{end}" for end in ("", ".npz", "-random.npz"))
        if not (trained / "checkpoint.pt").exists():
            run("ppo", f"--env-id {env_id} {TRAINING[env_id]}", CURVEDIFF_RUN_DIR=str(trained))
        if not expert.exists():
            run("record", f"--episodes {EPISODES}", "--expert", trained, "--out", expert)
        if not random.exists():
            run(
                "record",
                f"--expert random --env-id {env_id} {ONE_LEVEL} --episodes {RANDOM_EPISODES}",
                "--out",
                random,
            )
        for path in (expert, random):
            shutil.copy(path, "demos")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Print a table of the final scores of the runs with these tags.

    python -m benchmark.scores TAG [TAG ...]

For BC and GAIL it adds the median, on a scale where a random policy is 0 and the expert is 1.
"""

import sys

import numpy as np

import harness
from benchmark.experts import experts_folder
from harness.base.text import number
from harness.judging.scores import FINAL
from harness.store.store import Store


def mean_return(name: str) -> float:
    with np.load(experts_folder() / f"{name}.npz") as demos:
        return demos["rews"].sum() / len(demos["terminal"])


def main(tags: list[str]) -> None:
    print(
        "| Tag | Environment | Each seed | Mean | Random | Expert | Scaled median |\n"
        + "|---" * 7
        + "|"
    )
    for tag in tags:
        imitates = any("--demos" in run.spec.command for run in Store.here().named(tag))
        for env in harness.compare(tag, tag).envs:
            finals = env.after.scores[:, FINAL]
            seeds = [*map(number, finals), *env.after.failed.values()]
            cells = [tag, env.env_id, ", ".join(seeds), number(finals.mean()), "", "", ""]
            if imitates:
                low, high = mean_return(f"{env.env_id}-random"), mean_return(env.env_id)
                cells[4:] = (
                    number(low),
                    number(high),
                    f"{(np.median(finals) - low) / (high - low):.2f}",
                )
            print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Compare the aggregates of `curvediff plot` with rliable's, from the same final scores.

python benchmark/peer_rliable.py PLOT_JSON

It needs rliable and not curvediff, and the same number of seeds on every environment.
"""

import json
import sys
from pathlib import Path

import numpy as np
from rliable import library, metrics

RESAMPLES = 1_000


def normalized_scores(plot: dict, side: str) -> np.ndarray:
    """Return one side's final scores as [seeds, tasks], scaled by each task's score range."""
    scores = np.array([case["sides"][side]["final_scores"] for case in plot["cases"]]).T
    low, high = np.array([case["score_range"] for case in plot["cases"]]).T
    return (scores - low) / (high - low)


def show(name: str, reported: dict, estimate: np.ndarray, interval: np.ndarray) -> None:
    estimate_gap = np.abs(reported["estimate"] - estimate.squeeze()).max()
    interval_gap = np.abs(reported["interval"] - interval.squeeze()).max()
    print(f"{name}: estimates differ by {estimate_gap:.1g}, intervals' ends by {interval_gap:.1g}")


def main() -> None:
    plot = json.loads(Path(sys.argv[1]).read_text())
    aggregates = plot["aggregates"]
    scores = {side: normalized_scores(plot, side) for side in plot["sides"]}
    np.random.seed(0)  # rliable draws from the global generator.

    means = library.get_interval_estimates(scores, metrics.aggregate_iqm, reps=RESAMPLES)
    profiles = library.create_performance_profile(scores, aggregates["thresholds"], reps=RESAMPLES)
    for side in scores:
        show(f"IQM of {side}", aggregates["interquartile_mean"][side], *(x[side] for x in means))
        show(
            f"Profile of {side}",
            aggregates["performance_profile"][side],
            *(x[side] for x in profiles),
        )
    for pair in aggregates["probability_of_improvement"]:
        name = f"P({pair['side']} > {pair['over']})"
        score_pair = {name: (scores[pair["side"]], scores[pair["over"]])}
        chances = library.get_interval_estimates(
            score_pair, metrics.probability_of_improvement, reps=RESAMPLES
        )
        show(name, pair, *(x[name] for x in chances))


if __name__ == "__main__":
    main()

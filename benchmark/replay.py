"""Simulate `baseline` and `check`, drawing finished curves from a pool instead of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from benchmark.pools import Pool
from harness.base.metrics import Metric
from harness.base.runs import Run, Side
from harness.base.suite import Gate, Policy
from harness.judging.noise import analyze_noise
from harness.judging.policy import policy_for
from harness.judging.rounds import Rounds
from harness.judging.scores import final_score
from harness.planning.seeds import choose_seeds

MAX_SEEDS = 20
Logs = Mapping[str, Pool]  # A pool for each metric, the main metric first.


class Outcome(NamedTuple):
    verdict: str  # Every verdict that exits 0 is reported as "pass".
    new_runs: float  # The mean number of new runs for each case, over both versions.
    watched: float  # The fraction of cases that are only watched.


@dataclass(frozen=True)
class Replay:
    """A simulated suite with the base's runs, of which the first `stored` form the baseline."""

    base: Logs
    stored: int = 0
    gate: Gate = "each"
    watch: tuple[str, ...] = ()
    score_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # If true, a seed is an index into the pool. Otherwise each new seed takes the next curve.
    by_seed: bool = False

    @property
    def cases(self) -> list[str]:
        return list(next(iter(self.base.values())))

    @property
    def first_gated(self) -> str:
        return next(case for case in self.cases if case not in self.watch)

    def as_advised(self) -> "Replay":
        """Return a copy with the gate, watched cases and score ranges that `baseline` suggests."""
        side = self.side(self.base, self.first_seeds(self.stored))
        analysis = analyze_noise(side, {}, policy_for(side, side))
        return replace(
            self,
            gate=analysis.gate,
            watch=tuple(analysis.watch),
            score_ranges=analysis.score_ranges,
        )

    def check(self, head: Logs) -> Outcome:
        """Simulate the rounds of `check`, with the seeds that the planner would choose."""
        main = next(iter(self.base.values()))
        baseline_scores = {
            case: {
                s: final_score(c, c.steps[0], c.steps[-1])
                for s, c in enumerate(curves[: self.stored])
            }
            for case, curves in main.items()
        }
        seeds: dict[str, list[int]] = {case: [] for case in baseline_scores}
        # Skip the one-seed round, which only detects identical or broken versions.
        rounds = Rounds(self.cases, MAX_SEEDS, min_seeds=3)
        while not rounds.is_over:
            chosen = choose_seeds(baseline_scores, seeds, rounds.seeds, 0)
            seeds = {case: list(dict.fromkeys([*seeds[case], *chosen[case]])) for case in seeds}
            before = {
                case: list(dict.fromkeys([*baseline_scores[case], *seeds[case]])) for case in seeds
            }
            result = rounds.judge(self.side(self.base, before), self.side(head, seeds))
        new = [len(seeds[case]) + len(before[case]) - self.stored for case in seeds]
        verdict = plain(result.verdict)
        return Outcome(verdict, float(np.mean(new)), len(self.watch) / len(self.cases))

    def first_seeds(self, count: int) -> dict[str, range]:
        return dict.fromkeys(self.cases, range(count))

    def side(self, logs: Logs, seeds: Mapping[str, Sequence[int]]) -> Side:
        runs = [
            Run(
                case,
                seed,
                {key: pool[case][seed if self.by_seed else number] for key, pool in logs.items()},
            )
            for case, chosen in seeds.items()
            for number, seed in enumerate(chosen)
        ]
        main, *others = (Metric(key=key) for key in logs)
        metrics = {
            case: (main.with_(score_range=self.score_ranges.get(case)), *others) for case in seeds
        }
        return Side("", runs, metrics, policy=Policy(gate=self.gate, watch=self.watch))


def plain(verdict: str) -> str:
    """Map `improvement` and `identical` to `pass`."""
    return "pass" if verdict in ("improvement", "identical") else verdict

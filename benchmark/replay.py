"""`baseline` and `check`, with finished curves in place of training."""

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
Logs = Mapping[str, Pool]  # by metric, the main one first


class Outcome(NamedTuple):
    verdict: str  # "pass" for all that exit 0
    new_runs: float  # of both sides, for each case
    watched: float  # the share of cases


@dataclass(frozen=True)
class Replay:
    """A suite and the base's runs, of which the first `stored` are there before any check."""

    base: Logs
    stored: int = 0
    gate: Gate = "each"
    watch: tuple[str, ...] = ()
    score_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    by_seed: bool = False  # a curve's place is its seed; otherwise any seed takes the next curve

    @property
    def cases(self) -> list[str]:
        return list(next(iter(self.base.values())))

    @property
    def first_gated(self) -> str:
        return next(case for case in self.cases if case not in self.watch)

    def as_advised(self) -> "Replay":
        side = self.side(self.base, self.first_seeds(self.stored))
        analysis = analyze_noise(side, {}, policy_for(side, side))
        return replace(
            self,
            gate=analysis.gate,
            watch=tuple(analysis.watch),
            score_ranges=analysis.score_ranges,
        )

    def check(self, head: Logs) -> Outcome:
        """With the seeds that the planner would choose."""
        main = next(iter(self.base.values()))
        known = {
            case: {
                s: final_score(c, c.steps[0], c.steps[-1])
                for s, c in enumerate(curves[: self.stored])
            }
            for case, curves in main.items()
        }
        seeds: dict[str, list[int]] = {case: [] for case in known}
        # The round of one seed only finds sides that are identical or broken, and these are not.
        rounds = Rounds(self.cases, MAX_SEEDS, min_seeds=3)
        while not rounds.is_over:
            chosen = choose_seeds(known, seeds, rounds.seeds, 0)
            seeds = {case: list(dict.fromkeys([*seeds[case], *chosen[case]])) for case in seeds}
            before = {case: list(dict.fromkeys([*known[case], *seeds[case]])) for case in seeds}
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
    return "pass" if verdict in ("improvement", "identical") else verdict

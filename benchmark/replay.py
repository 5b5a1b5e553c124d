"""`baseline` and `check`, with finished curves in place of training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from benchmark.pools import Pool
from harness.base.metrics import Metric
from harness.base.runs import Run, Side
from harness.base.suite import Gate
from harness.judging.audit import audit_baseline
from harness.judging.rounds import SeedCounts, play_rounds
from harness.judging.sides import rule_for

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

    @property
    def cases(self) -> list[str]:
        return list(next(iter(self.base.values())))

    @property
    def first_gated(self) -> str:
        return next(case for case in self.cases if case not in self.watch)

    def as_advised(self) -> "Replay":
        side = self.side(self.base, dict.fromkeys(self.cases, self.stored))
        audit = audit_baseline(side, {}, rule_for(side, side))
        return replace(
            self, gate=audit.gate, watch=tuple(audit.watch), score_ranges=audit.score_ranges
        )

    def check(self, head: Logs) -> Outcome:
        def get_sides(seeds: SeedCounts) -> tuple[Side, Side]:
            before = {case: max(self.stored, count.before) for case, count in seeds.items()}
            after = {case: count.after for case, count in seeds.items()}
            return self.side(self.base, before), self.side(head, after)

        # The round of one seed only finds sides that are identical or broken, and these are not.
        *_, last = play_rounds(get_sides, self.cases, MAX_SEEDS, min_seeds=3)
        new = [count.after + max(count.before - self.stored, 0) for count in last.seeds.values()]
        verdict = plain(last.judgement.verdict)
        return Outcome(verdict, float(np.mean(new)), len(self.watch) / len(self.cases))

    def side(self, logs: Logs, seeds: Mapping[str, int]) -> Side:
        runs = [
            Run(case, seed, {key: pool[case][seed] for key, pool in logs.items()})
            for case, count in seeds.items()
            for seed in range(count)
        ]
        main, *others = (Metric(key=key) for key in logs)
        metrics = {
            case: (main.with_(score_range=self.score_ranges.get(case)), *others) for case in seeds
        }
        return Side("", runs, metrics, gate=self.gate, watch=self.watch)


def plain(verdict: str) -> str:
    return "pass" if verdict in ("improvement", "identical") else verdict

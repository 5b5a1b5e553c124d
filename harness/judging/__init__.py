"""From runs to evidence to a verdict. Nothing here opens a file or words a sentence."""

from typing import TYPE_CHECKING

from harness._lazy import import_on_use

if TYPE_CHECKING:
    from harness.judging.audit import Audit, CaseAudit, Cost, audit_baseline
    from harness.judging.clues import Suspect, find_clues
    from harness.judging.cost import DEFAULT_MAX_SEEDS
    from harness.judging.differences import NOT_SET, Discrepancy
    from harness.judging.evidence import SideRuns, sort_runs
    from harness.judging.first_difference import FirstDifference
    from harness.judging.moved import FALSE_DISCOVERY_RATE, Move
    from harness.judging.overview import Aggregates, CaseOverview, Overview, survey
    from harness.judging.results import (
        CaseJudgement,
        Estimate,
        History,
        Judgement,
        MeanJudgement,
        Point,
        block_pass,
    )
    from harness.judging.rounds import Round, SeedCounts, Seeds, looks, play_rounds
    from harness.judging.rule import MAIN, Rule
    from harness.judging.sameness import equal, is_clock, likeness, runs_repeat
    from harness.judging.sides import compare_sides, rule_for
    from harness.judging.stats.aggregates import Bootstrapped
    from harness.judging.stats.inference import MOST_SEEDS, Difference
    from harness.judging.stats.scores import (
        AREA,
        FINAL,
        FINAL_SHARE,
        final_score,
        final_window,
        shared_steps,
    )
    from harness.judging.verdict import PASSES, Verdict, verdict_of_search
else:
    __getattr__ = import_on_use(__name__)

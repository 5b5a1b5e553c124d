"""Collect clues to the cause of a verdict, such as failed runs. No clue can change the verdict."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from harness.base.cases import Case, with_seeds
from harness.base.errors import UserError
from harness.base.findings import RunsKeptAsSample
from harness.base.runs import Curve, Run, Side, log_tail
from harness.diagnosis.differences import (
    Discrepancy,
    Throughput,
    find_discrepancies,
    find_throughput,
)
from harness.diagnosis.first_difference import FirstDifference, find_first_difference
from harness.diagnosis.moved import MetricTest, Move, examine_metrics, find_moves
from harness.judging.evidence import SideRuns
from harness.judging.result import CaseResult, Result
from harness.judging.scores import FINAL

RERUN_FOLDER = "rerun"
MAX_LOGS = 10
MAX_SEEDS = 40  # per side, because all series of a case's runs are held in memory at once


@dataclass(frozen=True)
class RunDetails:
    """One run that a report singles out, with its log and the command that repeats it."""

    side: str  # "before" or "after"
    case: str
    seed: int
    failure: str | None
    log_tail: list[str]  # the end of its output, if it failed and is in the store
    command: str | None  # a shell command that repeats the run, in a checkout of its side


def _details(side: str, run: Run, failure: str | None = None, with_log: bool = True) -> RunDetails:
    tail = log_tail(run.folder) if with_log and failure and run.folder else []
    return RunDetails(side, run.case, run.seed, failure, tail, _command(run))


def command_of(run: Run) -> str | None:
    """Return a stored run's command with its placeholders, or None for a run outside the store."""
    return run.facts.get("command", {}).get("command") if run.folder else None


def _command(run: Run) -> str | None:
    """Return a shell command that repeats one run in a new folder, leaving the store untouched."""
    if not (template := command_of(run)):
        return None
    case = Case(run.command_name, run.env_id, tuple(shlex.split(template)), (), None, False)
    variables = {**run.facts.get("variables", {}), "CURVEDIFF_RUN_DIR": RERUN_FOLDER}
    settings = " ".join(
        f'{name}="${name}"' if value.startswith("(secret ") else f"{name}={shlex.quote(value)}"
        for name, value in variables.items()
    )
    argv = with_seeds(case.argv(run.seed, RERUN_FOLDER), [run.seed])
    return f"mkdir -p {RERUN_FOLDER} && {settings} {shlex.join(argv)}"


Logs = dict[int, Mapping[str, Curve]]  # all series, by seed


@dataclass(frozen=True)
class Clues:
    """Everything that a report shows to explain its verdict."""

    moved: list[Move]
    metrics_tested: int
    first_difference: FirstDifference | None
    failures: list[RunDetails]
    worst_run: RunDetails | None
    differences: list[Discrepancy]
    throughput: Throughput | None
    commands: dict[str, list[str]]  # each side's commands, under "before" and "after"


def find_clues(result: Result) -> Clues:
    """Collect the clues for a result. This reads all logs, so call it after the last round only."""
    main_rows: dict[str, CaseResult] = {}
    for row in result.rows if result.has_statistics else ():
        main_rows.setdefault(row.case, row)

    tests: list[MetricTest] = []
    first_difference = None
    # Runs that were kept as a sample were rounded differently, so they differ from the start.
    can_repeat = not any(isinstance(finding, RunsKeptAsSample) for finding in result.findings)
    for case, row in main_rows.items():
        before = _read(result.sides[0], case, row.before)
        after = _read(result.sides[1], case, row.after)
        if can_repeat:
            first_difference = first_difference or _first_difference(case, before, after)
        if row.verdict == "identical":  # a stored baseline's further seeds would only add noise
            before = {seed: logs for seed, logs in before.items() if seed in after}
        judged = {m.key for side in result.sides for m in side.metrics.get(case, ())}
        tests += examine_metrics(case, [*before.values()], [*after.values()], judged)

    failures = _failures(result)
    return Clues(
        moved=find_moves(tests, result.policy.tail),
        metrics_tested=len({test.metric for test in tests}),
        first_difference=first_difference,
        failures=failures,
        worst_run=failures[0] if failures else _lowest_run(result),
        differences=find_discrepancies(*(side.runs for side in result.sides)),
        throughput=find_throughput(*(side.runs for side in result.sides)) if result.rows else None,
        commands={
            name: list(dict.fromkeys(filter(None, map(command_of, side.runs))))
            for name, side in zip(("before", "after"), result.sides, strict=True)
        },
    )


def _read(side: Side, case: str, scored: SideRuns) -> Logs:
    def with_all_series(run: Run) -> Run:
        try:
            return replace(run, curves={**run.series(None), **run.curves})
        except (UserError, OSError):  # an unreadable extra series must not prevent the report
            return run

    seeds = sorted(scored.good)[:MAX_SEEDS]
    runs = [run for run in side.runs if run.case == case and run.seed in seeds]
    return {run.seed: run.curves for run in side.each_run(with_all_series, runs)}


def _first_difference(case: str, before: Logs, after: Logs) -> FirstDifference | None:
    if not (shared := before.keys() & after.keys()):
        return None
    seed = min(shared)
    other_seed = next((logs for other, logs in before.items() if other != seed), {})
    return find_first_difference(case, seed, before[seed], after[seed], other_seed)


def _runs(side: Side) -> dict[tuple[str, int], Run]:
    return {(run.case, run.seed): run for run in side.runs}


def _failures(result: Result) -> list[RunDetails]:
    """Return the details of every failed run, with the after side's runs first."""
    failed = {}
    for name, side in (("after", result.sides[1]), ("before", result.sides[0])):
        runs = _runs(side)
        for run in () if result.rows else (run for run in side.runs if run.failure):
            failed[name, run.case, run.seed] = name, run, str(run.failure)
        for row in result.rows:
            for seed, reason in getattr(row, name).failed.items():
                failed[name, row.case, seed] = name, runs[row.case, seed], reason
    return [_details(*run, with_log=i < MAX_LOGS) for i, run in enumerate(failed.values())]


def _lowest_run(result: Result) -> RunDetails | None:
    """Return the after side's lowest-scoring run in the worst row."""
    if not result.has_statistics:
        return None
    row = result.rows[0]
    if not len(finals := row.after.scores[:, FINAL]):
        return None
    seed = list(row.after.good)[(row.sign * finals).argmin()]
    return _details("after", _runs(result.sides[1])[row.case, seed])

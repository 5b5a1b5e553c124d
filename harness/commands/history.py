"""Show each case's score over the commits of the current branch that have stored runs."""

import shlex
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal

from harness.base.cases import Case
from harness.base.errors import UserError
from harness.base.findings import (
    DamagedRecord,
    Finding,
    HeadHasNoRuns,
    OldestIsBaseline,
    OtherCommandsLeftOut,
)
from harness.base.git import Commit, Repository
from harness.base.metrics import MetricChoice
from harness.base.runs import Side
from harness.base.suite import Policy, Suite
from harness.judging.evidence import sort_runs
from harness.judging.policy import policy_for
from harness.judging.result import History, Point
from harness.judging.scores import final_score, shared_steps
from harness.judging.sides import judge
from harness.sources.agreement import with_package_finding
from harness.sources.choice import read_curves
from harness.sources.options import ReadOptions
from harness.sources.stored import by_packages, side_from_attempts
from harness.store.record import RunRecord
from harness.store.store import Store

DEFAULT_BASELINE = "baseline"

Moves = dict[tuple[str, Commit], Literal["down", "up"]]


def history(
    store: Store,
    suite: Suite | None,
    baseline: str | None,
    options: ReadOptions,
    choice: MetricChoice,
) -> History:
    """Score every commit that has runs, and judge the newest against the baseline or the oldest."""
    repository = Repository.required("history")
    log = repository.log("--topo-order", "HEAD") if repository.resolve("HEAD") else []
    trees = {commit.tree for commit in log}
    runs = [
        r
        for r in store.all_runs()
        if r.spec.tree_hash in trees and r.status != "queued" and not r.spec.arguments
    ]
    cases, findings = (suite.cases(), []) if suite else _usual_cases(runs)

    def in_suite_cases(records: list[RunRecord]) -> list[RunRecord]:
        return [run for run in (run.in_case_among(cases.values()) for run in records) if run]

    def side(label: str, records: list[RunRecord]) -> Side:
        stored = side_from_attempts(store, label, records, options)
        return replace(stored, policy=suite.policy) if suite else stored

    by_tree = defaultdict(list)
    for run in runs:
        by_tree[run.spec.tree_hash].append(run)
    judged = {name: choice.applied_to(case.metrics) for name, case in cases.items()}
    read = partial(read_curves, metrics_by_case=judged, user_named=bool(choice.keys))
    sides = {}
    for commit in log:
        if all(run.is_trial for run in by_tree[commit.tree]):
            continue
        # A commit that was run with several sets of packages gets one point for each set.
        for number, group in enumerate(by_packages(store, in_suite_cases(by_tree[commit.tree]))):
            later = f" (packages {number + 1})" * bool(number)
            point = replace(commit, subject=commit.subject + later)
            sides[point] = read(side(commit.id[:7] + later, group))
    if not sides:
        what = "this suite's command" if suite else "any command"
        raise UserError(
            f"No commit of this branch has runs of {what}. Make some with `curvediff launch` on a "
            "clean checkout, or with `curvediff check`."
        )

    oldest, newest = next(iter(sides.values())), next(reversed(sides.values()))
    baseline = baseline or (DEFAULT_BASELINE if store.tagged(DEFAULT_BASELINE) else None)
    if baseline:
        if not (named := by_packages(store, in_suite_cases(store.named(baseline)))):
            raise UserError(
                f"The runs of {baseline!r} are of other commands. Name another --baseline."
            )
        oldest = read(side(baseline, named[0]))
    if log[-1] not in sides:
        findings.append(HeadHasNoRuns(newest=newest.label))
    findings += [DamagedRecord(message=message) for message in store.damaged.values()]
    policy = policy_for(oldest, newest)
    moves = _moves(sides, list(cases), policy)
    result = None
    if baseline or len(sides) > 1:
        result = judge(oldest, with_package_finding(oldest, newest), policy)
        if not baseline and len(sides) > 2 and result.verdict in ("inconclusive", "broken"):
            findings.append(OldestIsBaseline(oldest=oldest.label))
    return History(
        commits=list(sides),
        envs={case: points for case in cases if (points := _points(case, sides, moves))},
        env_ids={name: case.env_id for name, case in cases.items()},
        metrics={
            case: metrics[0] for side in sides.values() for case, metrics in side.metrics.items()
        },
        findings=findings,
        against_baseline=result,
    )


def _usual_cases(runs: list[RunRecord]) -> tuple[dict[str, Case], list[Finding]]:
    """Infer the cases when there is no suite, using the command that ran on the most commits."""
    trees: dict[str, dict[str, set]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        trees[run.case][run.spec.command].add(run.spec.tree_hash)
    chosen = {
        c: max(reversed(by_command), key=lambda k: len(by_command[k]))
        for c, by_command in trees.items()
    }
    cases = {
        run.case: Case(
            run.spec.command_name,
            run.spec.env_id,
            tuple(shlex.split(run.spec.command)),
            run.scored_by,
            run.scoring.step_key,
            run.scoring.watched,
        )
        for run in runs
        if chosen[run.case] == run.spec.command
    }
    # A command that was given a name since is still the same case.
    named = {(case.env_id, case.command) for case in cases.values() if case.command_name}
    cases = {n: c for n, c in cases.items() if c.command_name or (c.env_id, c.command) not in named}
    others = sum(not run.in_case_among(cases.values()) for run in runs)
    return cases, [OtherCommandsLeftOut(runs=others)] if others else []


def _only(side: Side, case: str) -> Side:
    """Return a side with only one case, and only that case's main metric."""
    runs = [run for run in side.runs if run.case == case and run.curves]
    return Side(side.label, runs, {case: side.metrics.get(case, ())[:1]})


def _moves(sides: dict[Commit, Side], cases: list[str], policy: Policy) -> Moves:
    """Return the cases and commits where the score moved significantly from the commit before."""
    steps = [
        (case, commit, _only(sides[previous], case), _only(sides[commit], case))
        for case in cases
        for previous, commit in pairwise(c for c, side in sides.items() if _only(side, case).runs)
    ]
    # Divide the false alarm rate among all comparisons, or a long history would have many.
    policy = replace(policy, false_alarms=policy.false_alarms / max(1, len(steps)))
    moves: Moves = {}
    for case, commit, before, after in steps:
        is_max = after.metrics[case][0].goal == "max"
        if judge(before, after, policy).verdict == "regression":
            moves[case, commit] = "down" if is_max else "up"
        elif judge(after, before, policy).verdict == "regression":
            moves[case, commit] = "up" if is_max else "down"
    return moves


def _points(case: str, sides: dict[Commit, Side], moves: Moves) -> list[Point]:
    points = []
    for commit, side in sides.items():
        if case not in side.metrics:
            continue
        metric, moved = side.metrics[case][0], moves.get((case, commit))
        runs = sort_runs(side.by_case()[case], metric.key)
        curves = list(runs.good.values())
        span = shared_steps(curves) if curves else None
        scores = [final_score(curve, *span) for curve in curves] if span else []
        is_worse = moved == ("down" if metric.goal == "max" else "up")
        if scores or runs.failed:
            points.append(Point(commit, scores, len(runs.failed), moved, is_worse))
    return points

"""By which settings two sides are judged. A change cannot loosen its own gate."""

from dataclasses import replace

import numpy as np

from harness.base.findings import StricterSuiteUsed
from harness.base.metrics import Metric
from harness.base.runs import Run, Side
from harness.base.suite import Acceptance, Policy, Suite
from harness.judging.evidence import sort_runs
from harness.judging.scores import final_score


def policy_for(before: Side, after: Side) -> Policy:
    """As the sides' suites say, the later one first."""
    main = next(iter({**before.metrics, **after.metrics}.values()))[0]
    return replace(after.policy or before.policy or Policy(), margin=main.margin)


def acceptance_for(policy: Policy, run: Run, metric: Metric, is_main: bool) -> Acceptance | None:
    """An entry that names no metric is for the main one."""
    places = [run.case, run.env_id]
    keys = [*(f"{place} ({metric.key})" for place in places), *places * is_main]
    return next((policy.accepted[key] for key in keys if key in policy.accepted), None)


def no_looser_than(earlier: Suite | None, before: Side, after: Side) -> Side:
    """The after side, with each setting as the stricter of its own suite and this one has it."""
    if not earlier or not after.policy:
        return after
    cases, ours, theirs = earlier.cases(), after.policy, earlier.policy
    by_env = (
        {case.env_id: case for case in cases.values()} if len(earlier.named_commands()) == 1 else {}
    )
    olds = {run.case: cases.get(run.case) or by_env.get(run.env_id) for run in after.runs}
    policy = replace(
        ours,
        gate="each" if "each" in (ours.gate, theirs.gate) else "suite",
        guard=min(ours.guard, theirs.guard),
        watch=tuple(case for case in ours.watch if not (old := olds.get(case)) or old.watched),
    )
    loosened = [key for key in ("gate", "guard", "watch") if vars(policy)[key] != vars(ours)[key]]

    def stricter(case: str, position: int, metric: Metric) -> Metric:
        old_case = olds[case]
        known = {m.key: m for m in old_case.metrics} if old_case else {}
        old = known.get(metric.key) or (
            old_case.metrics[0] if old_case and not position else metric
        )
        key = before.metrics.get(case, after.metrics[case])[position].key
        good = sort_runs(before.by_case().get(case, []), key).good.values()
        score = abs(np.mean([final_score(c, c.steps[0], c.steps[-1]) for c in good] or [0]))
        narrower = min((metric, old), key=lambda m: m.range_width or score)
        keeps_goal = old.key == metric.key and not old.goal_is_default
        changes = {
            "margin": min(metric.margin, old.margin),
            "score_range": narrower.score_range,
            "goal": old.goal if keeps_goal else metric.goal,
        }
        loosened.extend(name for name, value in changes.items() if value != getattr(metric, name))
        return metric.model_copy(update=changes)

    metrics = {
        case: tuple(stricter(case, *numbered) for numbered in enumerate(found))
        for case, found in after.metrics.items()
    }
    noted = [StricterSuiteUsed(list(dict.fromkeys(loosened)))] if loosened else []
    return replace(after, policy=policy, metrics=metrics, findings=[*after.findings, *noted])

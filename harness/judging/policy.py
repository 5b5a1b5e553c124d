"""Choose the settings by which two sides are judged. A change cannot loosen its own settings."""

from dataclasses import replace

import numpy as np

from harness.base.findings import StricterSuiteUsed
from harness.base.metrics import Metric
from harness.base.runs import Run, Side
from harness.base.suite import Acceptance, Policy, Suite
from harness.judging.evidence import sort_runs
from harness.judging.scores import final_score


def policy_for(before: Side, after: Side) -> Policy:
    """Return the after side's policy or, if it has none, the before side's or the default."""
    main = next(iter({**before.metrics, **after.metrics}.values()))[0]
    return replace(after.policy or before.policy or Policy(), margin=main.margin)


def acceptance_for(policy: Policy, run: Run, metric: Metric, is_main: bool) -> Acceptance | None:
    """Return the [accept] entry for a row. An entry that names no metric is for the main metric."""
    places = [run.case, run.env_id]
    keys = [*(f"{place} ({metric.key})" for place in places), *places * is_main]
    return next((policy.accepted[key] for key in keys if key in policy.accepted), None)


def no_looser_than(base_suite: Suite | None, before: Side, after: Side) -> Side:
    """Return the after side with the stricter of the two suites' values for each setting."""
    if not base_suite or not after.policy:
        return after
    cases, head_policy, base_policy = base_suite.cases(), after.policy, base_suite.policy
    by_env = (
        {case.env_id: case for case in cases.values()}
        if len(base_suite.named_commands()) == 1
        else {}
    )
    base_cases = {run.case: cases.get(run.case) or by_env.get(run.env_id) for run in after.runs}
    policy = replace(
        head_policy,
        gate="each" if "each" in (head_policy.gate, base_policy.gate) else "suite",
        guard=min(head_policy.guard, base_policy.guard),
        watch=tuple(
            case for case in head_policy.watch if not (old := base_cases.get(case)) or old.watched
        ),
    )
    loosened = [
        key for key in ("gate", "guard", "watch") if vars(policy)[key] != vars(head_policy)[key]
    ]

    def stricter(case: str, position: int, metric: Metric) -> Metric:
        old_case = base_cases[case]
        base_metrics = {m.key: m for m in old_case.metrics} if old_case else {}
        old = base_metrics.get(metric.key) or (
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
        case: tuple(stricter(case, *numbered) for numbered in enumerate(case_metrics))
        for case, case_metrics in after.metrics.items()
    }
    findings = [StricterSuiteUsed(list(dict.fromkeys(loosened)))] if loosened else []
    return replace(after, policy=policy, metrics=metrics, findings=[*after.findings, *findings])

"""The rows and phrases that the terminal, Markdown and HTML reports share."""

from collections.abc import Iterable

from harness.base.findings import Finding, StepColumn, StepsAreRows
from harness.base.metrics import Goal
from harness.base.text import counted, exact_percent, number, numbers_apart, percent
from harness.base.verdicts import SYMBOLS
from harness.judging.evidence import SideRuns
from harness.judging.scores import AREA, FINAL, FINAL_SHARE, MAIN
from harness.report.content import EnvResult, Report
from harness.report.messages import messages
from harness.report.placement import Placement, placed_in

# Okabe and Ito's hues, dark enough for text. The symbols and words carry the meaning too.
COLOURS = {
    "broken": "#9c2f7a", "regression": "#c44500", "changed": "#c44500", "inconclusive": "#8a6a00",
    "improvement": "#007a5a", "pass": "#0068a8", "identical": "#0068a8", "failed": "#c44500",
}  # fmt: skip


def mean_final(side: SideRuns) -> float | None:
    return float(side.scores[:, FINAL].mean()) if len(side.scores) else None


def seeds(env: EnvResult) -> str:
    def count(side: SideRuns) -> str:
        return f"{len(side.good)}" + (f" +{len(side.failed)} failed" if side.failed else "")

    return f"{count(env.before)} / {count(env.after)}"


def case_noun(report: Report) -> str:
    return "environment" if all(env.case == env.env_id for env in report.envs) else "case"


def step_noun(findings: Iterable[Finding]) -> str:
    """Return the word for one step of the logs, such as "epoch", if all sides agree on it."""
    nouns = set()
    for finding in findings:
        match finding:
            case StepsAreRows():
                nouns.add("row")
            case StepColumn(key, is_count):
                nouns.add(key.rpartition("/")[2].lower().removesuffix("s") if is_count else "step")
    return nouns.pop() if len(nouns) == 1 else "step"


def columns(report: Report) -> tuple[str, ...]:
    name = case_noun(report).capitalize()
    return name, "Verdict", "Before", "After", "Final score", "Area under curve", "Seeds"


def verdict_text(env: EnvResult) -> str:
    remark = (
        " (watched)"
        if env.watched
        else f" ({exact_percent(env.accepted)} accepted)" * bool(env.accepted)
    )
    return f"{SYMBOLS[env.verdict]} {env.verdict}{remark}"


def mean_rows(report: Report) -> list[list[str]]:
    """Return a table row with the mean change of each metric that has several cases."""
    rows = []
    for mean in (mean for mean in report.result.means if len(mean.names) > 1):
        name = f"Mean of {len(mean.names)}"
        if len(report.result.means) > 1:
            name += f" ({mean.group or main_metric(report)})"
        changes = (str(change) for change in mean.changes)
        rows.append([name + goal_remark(mean.goal), "", "", "", *changes, ""])
    return rows


def goal_remark(goal: Goal) -> str:
    return ", lower is better" if goal == "min" else ""


def env_row(env: EnvResult) -> list[str]:
    old, new = mean_final(env.before), mean_final(env.after)
    means = ["-" if mean is None else number(mean) for mean in (old, new)]
    means = means if old is None or new is None else [*numbers_apart(old, new)]
    changes = [str(env.changes[m]) if env.changes else "-" for m in (FINAL, AREA)]
    name = env.name + goal_remark(env.goal)
    return [name, verdict_text(env), *means, *changes, seeds(env)]


def apart_from_identical(report: Report) -> tuple[list[EnvResult], list[EnvResult]]:
    """Split the rows into those that are shown one by one, and identical ones that share a line."""
    same = [env for env in report.envs if env.verdict == "identical" and not env.differing_metrics]
    names = {env.name for env in same if 1 < len(same) < len(report.envs)}
    return [e for e in report.envs if e.name not in names], [e for e in same if e.name in names]


def main_rows(report: Report) -> list[EnvResult]:
    """Return the rows whose mean is `report.change`."""
    names = {name for mean in report.result.means if mean.group == MAIN for name in mean.names}
    return [env for env in report.envs if env.name in names]


def main_metric(report: Report) -> str:
    """Return the name of the main metric, or just "score" if no other metric is judged."""
    if all(env.group == MAIN for env in report.envs):
        return "score"
    return " or ".join(sorted({env.metric for env in main_rows(report)}))


def overall_line(report: Report) -> str:
    """Return the line under the verdict, with the mean change and the numbers of seeds and runs."""
    runs = report.runs
    counts = f"{counted(runs['new'], 'new run')}, {runs['reused']:,} reused."
    if not report.result.has_statistics:
        return counts
    counts = f"{report.seeds_text}; {counts}"
    if not report.change:
        return counts
    rows = main_rows(report)
    goal = " (lower is better)" * all(env.goal == "min" for env in rows)
    mean = "Mean change" if len(rows) > 1 else "Change"
    if any(env.accepted for env in report.envs if env.name not in (row.name for row in rows)):
        goal += ", in the cases without an accepted drop"
    return f"{mean} in final {main_metric(report)}{goal}: {report.change}; {counts}"


def warnings(report: Report) -> list[str]:
    """Return the warnings to show under the verdict, except those already in its sentence."""
    texts = messages(placed_in(report.result.findings, Placement.WARNING))
    return [text for text in texts if text not in report.sentence]


def routine_remarks(report: Report) -> list[str]:
    """Return the remarks for the method section, such as which runs were reused."""
    lines = messages(placed_in(report.result.findings, Placement.METHOD, Placement.SENTENCE))
    is_judged = any(
        metric.timing
        for metrics_of_case in report.result.sides[1].metrics.values()
        for metric in metrics_of_case
    )
    is_fair = all(run.fair_timing for side in report.result.sides for run in side.runs)
    # A stored baseline ran at another time, under another load, so its speed is not comparable.
    if (speed := report.clues.throughput) and is_fair and not is_judged:
        lines.append(
            f"Throughput: {number(speed.before)} to {number(speed.after)} steps a second "
            f"({percent(speed.change, '+')}). This does not affect the verdict."
        )
    return lines


def confidence(report: Report) -> str:
    return exact_percent(1 - 2 * report.result.policy.tail)


def metrics(report: Report) -> str:
    names = (env.metric + " (lower is better)" * (env.goal == "min") for env in report.envs)
    return " or ".join(sorted(set(names)))


def margins(report: Report) -> str:
    by_metric = {env.metric: exact_percent(env.margin) for env in report.envs}
    if len(set(by_metric.values())) == 1:
        return by_metric[report.result.metric]
    return ", ".join(f"{margin} for {metric}" for metric, margin in sorted(by_metric.items()))


def has_guard(report: Report) -> bool:
    """Return whether the margin applies to a mean, and only the guard to each single case."""
    return report.result.policy.gate == "suite" and any(
        len(m.names) > 1 for m in report.result.means
    )


def method_line(report: Report) -> str:
    guard = (
        f" in the mean, and {exact_percent(report.result.policy.guard)} on each {case_noun(report)}"
    )
    gate = guard if has_guard(report) else ""
    return (
        f"The final score is the mean of {metrics(report)} over the last "
        f"{FINAL_SHARE:.0%} of the {step_noun(report.result.findings)}s that both sides cover. "
        f"Intervals are {confidence(report)}, over seeds. "
        f"The margin is {margins(report)}{gate}. Percentages are of the score range "
        "if the suite gives one, and otherwise of the baseline's score."
    )

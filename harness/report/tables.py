"""The rows and phrases that the terminal, Markdown and HTML reports share."""

from collections.abc import Iterable

from harness.base.metrics import Goal
from harness.base.runs import Finding
from harness.base.text import counted, exact_percent, number, percent
from harness.judging.evidence import SideRuns
from harness.judging.policy import MAIN
from harness.judging.scores import AREA, FINAL, FINAL_SHARE
from harness.report.caveats import ABOUT_THE_SIDES
from harness.report.comparison import Comparison, EnvResult
from harness.report.findings import word
from harness.report.numbers import Change

ROUTINE_FINDINGS = ("rounds_ended", "carried_over", *ABOUT_THE_SIDES)
SYMBOLS = {
    "broken": "✖", "regression": "▼", "inconclusive": "?",
    "improvement": "▲", "pass": "✔", "identical": "=",
}  # fmt: skip
# Okabe and Ito's hues, dark enough for text. The symbols and words carry the meaning too.
COLOURS = {
    "broken": "#9c2f7a", "regression": "#c44500", "inconclusive": "#8a6a00",
    "improvement": "#007a5a", "pass": "#0068a8", "identical": "#0068a8",
}  # fmt: skip


def mean_final(side: SideRuns) -> float | None:
    return float(side.scores[:, FINAL].mean()) if len(side.scores) else None


def seeds(env: EnvResult) -> str:
    def count(side: SideRuns) -> str:
        return f"{len(side.good)}" + (f" +{len(side.failed)} failed" if side.failed else "")

    return f"{count(env.before)} / {count(env.after)}"


def case_noun(comparison: Comparison) -> str:
    return "environment" if all(env.case == env.env_id for env in comparison.envs) else "case"


def step_noun(findings: Iterable[Finding]) -> str:
    return "row" if any(finding.kind == "steps_are_rows" for finding in findings) else "step"


def columns(comparison: Comparison) -> tuple[str, ...]:
    name = case_noun(comparison).capitalize()
    return name, "Verdict", "Before", "After", "Final score", "Area under curve", "Seeds"


def verdict_text(env: EnvResult) -> str:
    return f"{SYMBOLS[env.verdict]} {env.verdict}{' (watched)' * env.watched}"


def mean_rows(comparison: Comparison) -> list[list[str]]:
    """One for each metric that has several cases."""
    rows = []
    for mean in (mean for mean in comparison.means if len(mean.names) > 1):
        name = f"Mean of {len(mean.names)}"
        if len(comparison.means) > 1:
            name += f" ({mean.group or main_metric(comparison)})"
        changes = (str(Change(**vars(change))) for change in mean.changes)
        rows.append([name + goal_remark(mean.goal), "", "", "", *changes, ""])
    return rows


def goal_remark(goal: Goal) -> str:
    return ", lower is better" if goal == "min" else ""


def env_row(env: EnvResult) -> list[str]:
    means = [
        "-" if (mean := mean_final(s)) is None else number(mean) for s in (env.before, env.after)
    ]
    changes = [str(env.changes[m]) if env.changes else "-" for m in (FINAL, AREA)]
    name = env.name + goal_remark(env.goal)
    return [name, verdict_text(env), *means, *changes, seeds(env)]


def main_rows(comparison: Comparison) -> list[EnvResult]:
    """Those that `comparison.change` is the mean of."""
    names = {name for mean in comparison.means if mean.group == MAIN for name in mean.names}
    return [env for env in comparison.envs if env.name in names]


def main_metric(comparison: Comparison) -> str:
    """Named only where there are others."""
    if all(env.group == MAIN for env in comparison.envs):
        return "score"
    return " or ".join(sorted({env.metric for env in main_rows(comparison)}))


def overall_line(comparison: Comparison) -> str:
    runs = comparison.runs
    counts = (
        f"{comparison.seeds_text}; {counted(runs['new'], 'new run')}, {runs['reused']:,} reused."
    )
    if not comparison.change:
        return counts
    rows = main_rows(comparison)
    goal = " (lower is better)" * all(env.goal == "min" for env in rows)
    mean = "Mean change" if len(rows) > 1 else "Change"
    return f"{mean} in final {main_metric(comparison)}{goal}: {comparison.change}; {counts}"


def warnings(comparison: Comparison) -> list[str]:
    """The notes that bear on the verdict."""
    routine = _routine_notes(comparison)
    return [note for note in comparison.notes if note not in routine]


def routine_remarks(comparison: Comparison) -> list[str]:
    lines = _routine_notes(comparison)
    is_judged = any(
        metric.timing for found in comparison.sides[1].metrics.values() for metric in found
    )
    is_fair = all(run.fair_timing for side in comparison.sides for run in side.runs)
    is_telling = is_fair or all(len(side.runs) >= 3 for side in comparison.sides)
    if (speed := comparison.throughput) and is_telling and not is_judged:
        unfair = "" if is_fair else ", though not timed side by side"
        lines.append(
            f"Throughput: {number(speed.before)} to {number(speed.after)} steps a second "
            f"({percent(speed.change, '+')}){unfair}. This is advice, and no part of the verdict."
        )
    return lines


def _routine_notes(comparison: Comparison) -> list[str]:
    return [word(finding) for finding in comparison.findings if finding.kind in ROUTINE_FINDINGS]


def confidence(comparison: Comparison) -> str:
    return exact_percent(1 - 2 * comparison.rule.tail)


def metrics(comparison: Comparison) -> str:
    names = (env.metric + " (lower is better)" * (env.goal == "min") for env in comparison.envs)
    return " or ".join(sorted(set(names)))


def margins(comparison: Comparison) -> str:
    by_metric = {env.metric: exact_percent(env.margin) for env in comparison.envs}
    if len(set(by_metric.values())) == 1:
        return by_metric[comparison.metric]
    return ", ".join(f"{margin} for {metric}" for metric, margin in sorted(by_metric.items()))


def has_guard(comparison: Comparison) -> bool:
    """Whether the margin is held against a mean, and each case only against the guard."""
    return comparison.rule.gate == "suite" and any(len(m.names) > 1 for m in comparison.means)


def method_line(comparison: Comparison) -> str:
    guard = (
        f" in the mean, and {exact_percent(comparison.rule.guard)} on each {case_noun(comparison)}"
    )
    gate = guard if has_guard(comparison) else ""
    return (
        f"The final score is the mean of {metrics(comparison)} over the last "
        f"{FINAL_SHARE:.0%} of the {step_noun(comparison.findings)}s that both sides cover. "
        f"Intervals are {confidence(comparison)}, over seeds. "
        f"The margin is {margins(comparison)}{gate}. Percentages are of the score range "
        "where the suite gives one, else of the baseline."
    )

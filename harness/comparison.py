"""Two sides in, one `Comparison` out."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping

from harness.differences import find_discrepancies, find_throughput
from harness.errors import UserError, listing
from harness.evidence import FULL_LENGTH, Examination, examine
from harness.results import Change, Comparison, EnvResult
from harness.runs import DEFAULT_MARGIN, Run, Side
from harness.sentences import env_sentence, overall_sentence
from harness.sources.options import ReadOptions
from harness.sources.sides import SideLike, load_side
from harness.stats.inference import Difference
from harness.stats.scores import FINAL
from harness.store import Store
from harness.verdict import WORST_FIRST, EnvJudgement, Rule, judge

MAX_ENVIRONMENTS = 200


def compare(
    before: SideLike,
    after: SideLike,
    margin: float | None = None,
    *,
    metric: str | None = None,
    step_key: str | None = None,
    score_ranges: Mapping[str, tuple[float, float]] | None = None,
) -> Comparison:
    """Did `after` learn worse than `before`? Writes nothing; raises `UserError` on bad input.

    A side is a tag, a git ref, a folder of logs, a path pattern, a `wandb://` address, or a CSV or
    DataFrame with the columns env_id, seed, step and value. `margin` is the drop that matters:
    0.1, unless the runs were launched with a suite that sets another.
    """
    return compare_sources(before, after, ReadOptions(metric, step_key), margin, score_ranges)


def compare_sources(
    before: SideLike,
    after: SideLike,
    options: ReadOptions,
    margin: float | None,
    score_ranges: Mapping[str, tuple[float, float]] | None = None,
) -> Comparison:
    first, second = load_side(before, "before", options), load_side(after, "after", options)
    if score_ranges:
        known = {run.env_id for run in (*first.runs, *second.runs)}
        if not known & score_ranges.keys():
            raise UserError(
                f"score_ranges names none of the environments: {listing(sorted(known))}."
            )
        second = dataclasses.replace(second, score_ranges={**second.score_ranges, **score_ranges})
    comparison = compare_sides(first, second, rule_for(first, second, margin))
    comparison.notes.extend(_disagreement_with_check(first, second, comparison))
    return comparison


def _disagreement_with_check(before: Side, after: Side, ours: Comparison) -> list[str]:
    verdict = before.work and after.work and Store.here().check_verdict(before.work, after.work)
    if not verdict or verdict == ours.verdict:
        return []
    return [
        f"`check` called this change {verdict!r}. It uses only the seeds that it needs, asks for "
        "more evidence because it looks several times, and will not take flat curves for "
        "identical. `compare` looks once, at every stored seed; on the same seeds, trust `check`."
    ]


def rule_for(before: Side, after: Side, margin: float | None) -> Rule:
    if margin is not None and not (isinstance(margin, float) and 0 < margin < 1):
        raise UserError(
            f"The margin is a fraction between 0 and 1, not {margin!r}. For 10%, use 0.1."
        )
    return Rule(margin or after.margin or before.margin or DEFAULT_MARGIN)


def compare_sides(before: Side, after: Side, rule: Rule, strict: bool = False) -> Comparison:
    earlier, later = _by_env(before), _by_env(after)
    ranges = {**before.score_ranges, **after.score_ranges}
    widths = {env_id: high - low for env_id, (low, high) in ranges.items()}
    if bad := [env_id for env_id, width in widths.items() if not 0 < width < math.inf]:
        raise UserError(
            f"The score range of {bad[0]} must be (lowest, highest), not {ranges[bad[0]]}."
        )
    exams = {
        e: examine(runs, later.get(e, []), widths.get(e), strict) for e, runs in earlier.items()
    }
    # A new environment has nothing to be judged against, but a failed run there still counts.
    new = {e: examine([], runs, None) for e, runs in later.items() if e not in earlier}
    exams |= {env_id: exam for env_id, exam in new.items() if exam.evidence.broken}
    judged = judge({env_id: exam.evidence for env_id, exam in exams.items()}, rule)
    envs = [_result(env_id, exam, judged.envs[env_id], rule) for env_id, exam in exams.items()]
    envs.sort(key=_severity)

    relative = [
        judged.envs[env.env_id].differences[FINAL] / scale
        for env in envs
        if env.changes and (scale := env.changes[FINAL].scale)
    ]
    mean = Difference.mean_of(relative) if relative else None
    if mean and judged.verdict == "identical":
        mean = Difference(0, 0, 1)
    return Comparison(
        verdict=judged.verdict,
        sentence=overall_sentence(judged, envs, rule.margin),
        change=Change(mean.estimate, *mean.interval(rule.tail), 1.0, rule.margin) if mean else None,
        envs=envs,
        before=before.label,
        after=after.label,
        metric=after.metric
        if before.metric in (after.metric, "value")
        else f"{before.metric} / {after.metric}",
        rule=rule,
        notes=list(dict.fromkeys([*before.notes, *after.notes, *_notes(exams, sorted(new))])),
        differences=find_discrepancies(before.runs, after.runs),
        throughput=find_throughput(before.runs, after.runs),
    )


def _by_env(side: Side) -> dict[str, list[Run]]:
    runs = defaultdict(list)
    for run in side.runs:
        runs[run.env_id].append(run)
    if len(runs) > MAX_ENVIRONMENTS:
        raise UserError(
            f"{side.label} has {len(runs):,} environments ({listing(runs, 3)}), and a comparison "
            f"holds {MAX_ENVIRONMENTS}. Check that the env id is the same for every seed."
        )
    return dict(runs)


def _result(env_id: str, exam: Examination, judged: EnvJudgement, rule: Rule) -> EnvResult:
    changes = []
    for measure, difference in enumerate(judged.differences):
        scale = float(exam.evidence.scales[measure])
        if judged.verdict == "identical":  # the same seeds leave no sampling error
            difference = Difference(0, 0, 1)
        low, high = difference.interval(rule.tail)
        shown_scale = None if exam.near_zero else scale
        changes.append(Change(difference.estimate, low, high, shown_scale, rule.margin * scale))
    sentence = env_sentence(exam, judged, tuple(changes))
    return EnvResult(
        env_id, judged.verdict, sentence, exam.before, exam.after, tuple(changes),
        judged.measure, exam.span, judged.seeds_needed, judged.detectable_drop,
    )  # fmt: skip


def _severity(env: EnvResult) -> tuple[int, float, str]:
    change = env.change
    size = change.estimate / change.scale if change and change.scale else 0
    return WORST_FIRST.index(env.verdict), size, env.env_id


def _notes(exams: Mapping[str, Examination], new: list[str]) -> list[str]:
    notes = []
    if new:
        notes.append(
            f"Only the after side has {listing(new)}, so there is nothing to compare there."
        )
    budgets = defaultdict(list)
    for env_id, exam in exams.items():
        if exam.evidence.scored:
            ends = max(exam.before.last_steps), max(exam.after.last_steps)
            if min(ends) < FULL_LENGTH * max(ends):
                budgets[tuple(f"{float(f'{end:.2g}'):,.0f}" for end in ends)].append(env_id)
    for (old, later), env_ids in budgets.items():
        notes.append(
            f"The step budgets differ on {listing(env_ids)} (about {old} before, {later} after). "
            "Only the steps that both cover are scored."
        )
    if copied := [env_id for env_id, e in exams.items() if e.before.copies or e.after.copies]:
        notes.append(
            f"Different seeds gave the very same curve on {listing(copied)}, and count as one. "
            "Check that the script uses its seed."
        )
    if near_zero := [env_id for env_id, exam in exams.items() if exam.near_zero]:
        notes.append(
            f"The baseline is near zero on {listing(near_zero)}, where a percentage means nothing: "
            "changes are in the metric's units, and the margin is tiny. Give the "
            "suite `score_ranges`."
        )
    if idle := [env_id for env_id, exam in exams.items() if exam.learned_nothing]:
        notes.append(
            f"Neither side's curve rises on {listing(idle)}. If nothing was learned there, the "
            "result says little about the change: train for longer."
        )
    return notes

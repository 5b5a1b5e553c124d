"""The plain sentence that goes with each verdict."""

from harness.errors import listing
from harness.evidence import Examination
from harness.results import MEASURE_NAMES, Change, EnvResult, number
from harness.stats.inference import MOST_SEEDS
from harness.stats.scores import AREA, FINAL
from harness.verdict import EnvJudgement, Judgement


def _seeds(count: int) -> str:
    return f"over {MOST_SEEDS:,}" if count >= MOST_SEEDS else f"about {count}"


def env_sentence(exam: Examination, judged: EnvJudgement, changes: tuple[Change, ...]) -> str:
    if judged.verdict == "identical":
        shared = min(len(exam.before.good), len(exam.after.good))
        return (
            f"The same {'seed' if shared == 1 else f'{shared} seeds'} gave exactly the same curves."
        )
    if exam.problem and judged.verdict != "regression":
        return f"{exam.problem}."

    change, name = changes[judged.measure], MEASURE_NAMES[judged.measure]
    old, new = (number(side.scores[:, judged.measure].mean()) for side in (exam.before, exam.after))
    margin = change.show(change.margin, sign="")
    if judged.verdict == "regression":
        lead = "Learning is slower: the" if judged.measure == AREA else "The"
        return f"{lead} {name} fell from {old} to {new}, which is more than seed noise."
    if judged.verdict == "improvement":
        return f"The {name} rose from {old} to {new}, which is more than seed noise."
    if judged.verdict == "pass":
        drop = f"A drop of {margin} or more" if change.margin else "Any drop"
        return f"{drop} is ruled out, in the final score and along the curve."
    needed = f"{_seeds(judged.seeds_needed or 0)} seeds a side"
    if judged.detectable_drop is None:
        return f"One seed cannot tell any drop from luck; run {needed}."
    if judged.could_be_luck:
        return (
            f"The {name} went from {old} to {new}, but seeds land that far apart by luck on the "
            f"other environments; {needed} would tell."
        )
    seen = change.show(judged.detectable_drop, sign="")
    return f"These seeds could only have shown a drop of {seen} in the {name}; {needed} would tell."


def overall_sentence(judged: Judgement, envs: list[EnvResult], margin: float) -> str:
    named = [env for env in envs if env.verdict == judged.verdict]
    if len(envs) == 1:
        return envs[0].sentence
    where = f"{len(named)} of {len(envs)} environments: {listing((env.env_id for env in named), 5)}"
    if judged.verdict == "broken":
        fallen = [env.env_id for env in envs if env.verdict == "regression"]
        also = f", and learning got worse on {listing(fallen, 3)}" if fallen else ""
        return f"Runs failed or are missing on {where}{also}."
    if judged.verdict == "regression" and named:
        return f"Learning got worse on {where}."
    if judged.verdict == "regression":
        measure = judged.pooled_drop or FINAL
        lower = sum(env.changes[measure].estimate < 0 for env in envs if env.changes)
        return (
            f"The {MEASURE_NAMES[measure]} is lower on {lower} of {len(envs)} environments; "
            "no one of them is clear alone, but together they are more than seed noise."
        )
    if judged.verdict == "inconclusive":
        needed = [env.seeds_needed for env in named if env.seeds_needed]
        advice = f"; {_seeds(max(needed))} seeds a side would tell" if needed else ""
        return f"A drop of {100 * margin:g}% is neither shown nor ruled out on {where}{advice}."
    everywhere = "on both environments" if len(envs) == 2 else f"on all {len(envs)} environments"
    if judged.verdict == "identical":
        return f"The same seeds gave exactly the same curves {everywhere}."
    ruled_out = f"A drop of {100 * margin:g}% or more is ruled out {everywhere}"
    if judged.verdict == "pass":
        return f"{ruled_out}."
    gain = f"on {listing((env.env_id for env in named), 5)}" if named else "across them"
    return f"{ruled_out}, and the gain {gain} is more than seed noise."

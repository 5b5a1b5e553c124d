"""What a report says about the computation, as lockstep found it."""

from typing import NamedTuple

from harness.base.runs import Side
from harness.base.text import counted, listing, shorten
from harness.judging.computation import Computation, Divergence

MOST_NAMED = 6
LONGEST_NAME, LONGEST_CODE = 60, 160
SUBJECTS = {
    "drift": "the sum of the updates",
    "weights": "the weights between two updates",
    "buffers": "the buffers or the weights outside the optimizers",
    "seeding": "the seeding of a global random generator",
}
PLURALS = (
    *("actions", "observations", "rewards", "episode ends"),
    *("weights", "initial weights", "buffers"),
)


class Reason(NamedTuple):
    """One labelled line under the verdict."""

    label: str
    text: str
    code: str = ""  # follows the text, and is shown as code

    @property
    def plain_text(self) -> str:
        return f"{self.text}: {self.code}" if self.code else self.text


def verdict_sentence(computation: Computation, sides: tuple[Side, Side]) -> str:
    failures = [
        f"The {role} {run.failure} in seed {run.seed} of {shorten(run.case, LONGEST_NAME)}."
        for role, side in zip(("base", "head"), sides, strict=True)
        for run in side.runs
        if run.failure
    ]
    return " ".join(failures) or sentence(computation)


def sentence(computation: Computation) -> str:
    return " ".join([_outcome(computation), *_drift_sentences(computation)])


def _drift_sentences(computation: Computation) -> list[str]:
    sentences = []
    for role, drifts in computation.drifts.items():
        for drift in drifts:
            name = drift.normalizer and shorten(drift.normalizer, LONGEST_NAME)
            what = f"the statistics of their normalizer {name}" if name else "their weights"
            sentences.append(
                f"The {role}'s ranks drift apart in {what}, from update {drift.update:,} on."
            )
    return sentences


def _outcome(computation: Computation) -> str:
    reason = computation.reason
    if first := computation.first_difference:
        only_logs = f" Only the logs were compared, because {reason}." if reason else ""
        return f"The computation changed {_place(first)}: {_what(first)}.{only_logs}"
    if not computation.is_same:
        return f"It is not known whether the computation is the same: {reason}."
    runs = counted(len(computation.slots), "run")
    if not computation.updates:
        where = f" in {runs}" if computation.slots else ""
        return (
            f"The logged curves are exactly the same{where}. Only the logs were compared, "
            f"because {reason}."
        )
    updates = counted(computation.updates, "update")
    how = "bit for bit" if computation.status == "identical" else "up to rounding"
    if computation.is_partial:
        text = f"{how} in the first {updates} of {runs}. Later updates were not compared."
    else:
        text = f"{how}, to the end of {runs} of at least {updates}."
    if computation.random_streams == "aligned":
        text += " The change shifts the random numbers, so the head was given the base's."
    return f"The computation is the same {text}"


def _place(first: Divergence) -> str:
    moments = [f"update {first.update:,}"] if first.update else []
    if first.env_step:
        moments.append(f"{'step' if first.is_logged else 'env step'} {first.env_step:,.0f}")
    moment = (
        moments[0] + "".join(f" ({other})" for other in moments[1:]) if moments else "the start"
    )
    numbers = " and ".join(map(str, [first.seed, *first.extra_seeds]))
    seeds = f"the batch of seeds {numbers}" if first.extra_seeds else f"seed {numbers}"
    return f"at {moment} of {seeds} on {shorten(first.case, LONGEST_NAME)}"


def _what(first: Divergence) -> str:
    name = shorten(first.quantity, LONGEST_NAME)
    subject = f"the logged {name}" if first.is_logged else SUBJECTS.get(name, f"the {name}")
    verb = "differ" if name in PLURALS and not first.is_logged else "differs"
    if first.size is None:
        return f"{subject} {verb}"
    if first.size == float("inf"):
        return f"{subject} {verb}, with a NaN or an infinity on one side"
    return f"{subject} {verb} by {float(f'{100 * first.size:.2g}'):,g}%"


def reasons(computation: Computation | None) -> list[Reason]:
    """Return where to look for the cause of a changed computation."""
    if not computation or not (first := computation.first_difference):
        return []

    def with_values(name: str) -> str:
        values = first.values.get(name)
        return shorten(name, LONGEST_NAME) + (
            " ({:.6g} → {:.6g})".format(*values) if values else ""
        )

    label = "Cause, a deleted line" if first.is_deleted else "Cause"
    lines = [
        Reason(label, first.where or "", shorten(first.line or "", LONGEST_CODE)),
        Reason("The cause is among", listing(first.candidates, MOST_NAMED)),
        Reason("Tensors that differ", listing(map(with_values, first.parameters), MOST_NAMED)),
        Reason("Variables that differ", listing(map(with_values, first.variables), MOST_NAMED)),
        Reason("Variables that agree", listing(map(with_values, first.agreeing), MOST_NAMED)),
    ]
    return [line for line in lines if line.text]


def method(computation: Computation | None) -> list[str]:
    """Return the paragraphs that say what was compared, and what was tolerated."""
    if not computation:
        return []
    if computation.reason and (computation.status == "unknown" or not computation.slots):
        return [sentence(computation)]
    if not computation.updates:
        return []
    seeds = listing(f"{case} seed {seed}" for case, seed in computation.slots)
    limits = ", ".join(
        f"{computation.limits[quantity]:.0e} of the {quantity}"
        for quantity in ("loss", "gradient", "update")
    )
    text = (
        f"Both sides ran in lockstep, on {seeds}. At each update the head was compared with the "
        f"base, and then given the base's gradient and weights. Rounding may explain {limits}."
    )
    base_ranks, head_ranks = computation.ranks
    if base_ranks != head_ranks:
        text += (
            f" The base has {counted(base_ranks, 'rank')} and the head has {head_ranks}, so the "
            "gradient was compared after its reduction, and the envs and losses were not compared."
        )
    elif base_ranks > 1:
        text += f" Each of the {base_ranks} ranks was compared with its counterpart."
    tolerated = {
        "gradient spike": computation.spikes,
        "flipped action": computation.flipped_actions,
    }
    if computation.is_same and any(tolerated.values()):
        counts = " and ".join(counted(count, noun) for noun, count in tolerated.items() if count)
        text += f" It was also taken to explain {counts}."
    if computation.is_same and computation.has_one_sided_envs:
        text += (
            " Env steps that only one side takes, such as an added evaluation, were not compared."
        )
    return [text]


def figure_description(computation: Computation) -> str:
    """Return the alternative text of lockstep's figure."""
    first = computation.first_difference
    marked = f"; the first real one is at update {first.update:,}" if first and first.update else ""
    return (
        "The relative difference between the two versions in the loss, the gradient and the "
        f"update, at each update, against the band that rounding may explain{marked}"
    )

"""What a report says of the computation."""

from harness.base.runs import Side
from harness.base.text import counted, listing, shorten
from harness.judging.computation import Computation, Divergence

MOST_NAMED = 6
LONGEST_NAME = 60
SUBJECTS = {"drift": "the sum of the updates", "weights": "the weights between two updates"}
PLURALS = ("actions", "observations", "rewards", "episode ends", "weights", "initial weights")


def verdict_sentence(found: Computation, sides: tuple[Side, Side]) -> str:
    failures = [
        f"The {role} {run.failure} in seed {run.seed} of {shorten(run.case, LONGEST_NAME)}."
        for role, side in zip(("base", "head"), sides, strict=True)
        for run in side.runs
        if run.failure
    ]
    return " ".join(failures) or sentence(found)


def sentence(found: Computation) -> str:
    if first := found.first_difference:
        cannot = f" Lockstep could not follow it: {found.reason}." if found.reason else ""
        return f"The computation changed {_place(first)}: {_what(first)}.{cannot}"
    if not found.is_same:
        return f"It is not known whether the computation is the same: {found.reason}."
    runs = counted(len(found.slots), "run")
    if not found.updates:
        return (
            f"The logged curves are exactly the same in {runs}. Lockstep could not follow the "
            f"updates: {found.reason}."
        )
    updates = counted(found.updates, "update")
    how = "bit for bit" if found.status == "identical" else "up to rounding"
    if found.is_partial:
        return (
            f"The computation is the same {how} in the first {updates} of {runs}. Later updates "
            "were not compared."
        )
    return f"The computation is the same {how}, to the end of {runs} of at least {updates}."


def _place(first: Divergence) -> str:
    moments = [f"update {first.update:,}"] if first.update else []
    if first.env_step:
        moments.append(f"{'step' if first.is_logged else 'env step'} {first.env_step:,.0f}")
    moment = (
        moments[0] + "".join(f" ({other})" for other in moments[1:]) if moments else "the start"
    )
    return f"at {moment} of seed {first.seed} on {shorten(first.case, LONGEST_NAME)}"


def _what(first: Divergence) -> str:
    name = shorten(first.quantity, LONGEST_NAME)
    subject = f"the logged {name}" if first.is_logged else SUBJECTS.get(name, f"the {name}")
    verb = "differ" if name in PLURALS and not first.is_logged else "differs"
    if first.size is None:
        return f"{subject} {verb}"
    if first.size == float("inf"):
        return f"{subject} {verb}, with a NaN or an infinity on one side"
    return f"{subject} {verb} by {float(f'{100 * first.size:.2g}'):,g}%"


def reasons(found: Computation | None) -> list[tuple[str, str]]:
    """Where to look, each with its label."""
    if not found or not (first := found.first_difference):
        return []

    def named(name: str) -> str:
        values = first.values.get(name)
        return shorten(name, LONGEST_NAME) + (
            " ({:.6g} → {:.6g})".format(*values) if values else ""
        )

    lines = {
        "Likely line": first.where and f"{first.where}: {shorten(str(first.line), 160)}",
        "Variables that differ": listing(map(named, first.variables), MOST_NAMED),
        "Variables that agree": listing(map(named, first.agreeing), MOST_NAMED),
    }
    return [(label, text) for label, text in lines.items() if text]


def method(found: Computation | None) -> list[str]:
    if found and found.status == "unknown" and found.reason:
        return [sentence(found)]
    if not found or not found.updates:
        return []
    seeds = listing(f"{case} seed {seed}" for case, seed in found.slots)
    limits = ", ".join(f"{found.limits[q]:.0e} of the {q}" for q in ("loss", "gradient", "update"))
    return [
        f"Both sides ran in lockstep, on {seeds}. At each update the head was compared with the "
        f"base, and then given its gradient and weights. Rounding may explain {limits}."
    ]

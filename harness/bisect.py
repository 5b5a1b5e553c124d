"""Find the commit that brought a regression."""

from dataclasses import dataclass

from harness.check import Checker
from harness.checkout import Checkout, SetupError, checked_out
from harness.errors import UserError, counted
from harness.git import Commit, Repository
from harness.results import Comparison
from harness.store import Store
from harness.suite import Suite
from harness.verdict import Verdict


@dataclass(frozen=True)
class Bisection:
    verdict: Verdict  # `regression` only for one commit, confirmed
    conclusion: str
    comparison: Comparison  # the confirmation, or the two ends if they show no regression


def bisect(suite: Suite, store: Store, good: str, bad: str, checker: Checker) -> Bisection:
    repository = Repository.required("bisect")
    first, last = repository.commit(good), repository.commit(bad)
    if first == last or repository.log(f"{last}..{first}"):
        raise UserError(f"{good} is not an ancestor of {bad}. Name the older, good commit first.")
    commits = [*repository.log("-1", first), *repository.log("--first-parent", f"{first}..{last}")]
    say = checker.progress.say

    def compare(base: Checkout, commit: Commit, env_ids: list[str], first_seed: int) -> Comparison:
        with checked_out(suite, store, commit.id) as head:
            return checker.compare(base, head, env_ids, first_seed)

    with checked_out(suite, store, first) as base:
        ends = compare(base, commits[-1], suite.env_ids, suite.start_seed)
        if ends.verdict != "regression":
            return Bisection(
                ends.verdict, f"{bad} shows no regression from {good} to look for.", ends
            )
        env_ids = [env.env_id for env in ends.envs if env.verdict == "regression"] or suite.env_ids

        low, high = 0, len(commits) - 1  # the last known good, and the first known bad
        undecided: dict[int, str] = {}
        while candidates := [i for i in range(low + 1, high) if i not in undecided]:
            middle = min(candidates, key=lambda i: abs(2 * i - low - high))
            say(f"\n{counted(high - low, 'suspect')} left. Trying {commits[middle]}")
            try:
                verdict = compare(base, commits[middle], env_ids, suite.start_seed).verdict
            except SetupError as error:
                say(str(error))
                verdict = "broken"
            if verdict == "regression":
                high = middle
            elif verdict in ("broken", "inconclusive"):
                undecided[middle] = (
                    "does not run" if verdict == "broken" else "the seeds cannot tell"
                )
            else:
                low = middle

    # The search picked the commit whose runs looked worst, so those runs cannot also convict it.
    say(f"\nConfirming {commits[high]} against {commits[low]}, on fresh seeds")
    with checked_out(suite, store, commits[low].id) as parent:
        confirmation = compare(parent, commits[high], env_ids, suite.start_seed + checker.max_seeds)
    confirmed = confirmation.verdict == "regression"
    if high - low > 1:
        suspects = [f"  {commits[i]} ({undecided.get(i, 'bad')})" for i in range(low + 1, high + 1)]
        again = "" if confirmed else ", though fresh seeds did not confirm it"
        conclusion = f"The regression came with one of these commits{again}:\n" + "\n".join(
            suspects
        )
    elif confirmed:
        conclusion = (
            f"The first bad commit is {commits[high]}. Fresh seeds confirm it against its parent."
        )
    else:
        conclusion = (
            f"The search ended at {commits[high]}, but fresh seeds did not confirm it against its "
            "parent. The drop may be spread over several commits: see `curvediff history`."
        )
    return Bisection(
        "regression" if confirmed and high - low == 1 else "inconclusive", conclusion, confirmation
    )

"""Find the commit that brought a regression."""

from dataclasses import dataclass

from harness.base.errors import UserError
from harness.base.git import Commit, Repository
from harness.base.runs import Finding
from harness.base.suite import Suite
from harness.base.text import counted
from harness.commands.check import Checker, outside_the_change
from harness.commands.pair import Reuse
from harness.judging.result import Judgement
from harness.judging.verdict import Verdict, verdict_of_search
from harness.running.checkout import Checkout, checked_out
from harness.running.setup_command import SetupError
from harness.store.store import Store


@dataclass(frozen=True)
class Bisection:
    verdict: Verdict  # `regression` only for one commit, confirmed
    conclusion: Finding
    judgement: Judgement  # the confirmation, or the two ends if they show no regression


def bisect(suite: Suite, store: Store, good: str, bad: str, checker: Checker) -> Bisection:
    repository = Repository.required("bisect")
    first, last = repository.commit(good), repository.commit(bad)
    if first == last or repository.log(f"{last}..{first}"):
        raise UserError(f"{good} is not an ancestor of {bad}. Name the older, good commit first.")
    commits = repository.chain(first, last)
    say = checker.progress.say

    judging_suite = suite
    seeds_seen = {suite.start_seed + checker.max_seeds - 1}

    def compare(
        base: Checkout, commit: Commit, cases: list[str], confirming: bool = False
    ) -> Judgement:
        first_seed = max(seeds_seen) + 1 if confirming else suite.start_seed
        with checked_out(judging_suite, store, commit.id) as head:
            reuse = Reuse(
                first_seed,
                outside_the_change(repository, first, last, head),
                from_first_seed=confirming,
            )
            judgement = checker.compare(checker.pair(base, head, cases, reuse, lines={}))
        seeds_seen.update(run.seed for run in judgement.sides[1].runs)
        return judgement

    with checked_out(suite, store, first) as base:
        ends = compare(base, commits[-1], list(base.cases))
        if ends.verdict != "regression":
            return Bisection(ends.verdict, Finding("nothing_to_bisect", good=good, bad=bad), ends)
        cases = list(dict.fromkeys(env.case for env in ends.envs if env.verdict == "regression"))
        cases = cases or list(base.cases)
        if all(base.cases[case].watched for case in cases):  # or no commit could be found good
            judging_suite = suite.model_copy(update={"watch": []})

        low, high = 0, len(commits) - 1  # the last known good, and the first known bad
        undecided: dict[int, str] = {}
        while candidates := [i for i in range(low + 1, high) if i not in undecided]:
            middle = min(candidates, key=lambda i: abs(2 * i - low - high))
            say(f"\n{counted(high - low, 'suspect')} left. Trying {commits[middle]}")
            try:
                verdict = compare(base, commits[middle], cases).verdict
            except SetupError as error:
                say(str(error))
                verdict = "broken"
            if verdict == "regression":
                high = middle
            elif verdict in ("broken", "inconclusive"):
                undecided[middle] = verdict
            else:
                low = middle

    # The search picked the commit whose runs looked worst, so those runs cannot also convict it.
    say(f"\nConfirming {commits[high]} against {commits[low]}, on fresh seeds")
    with checked_out(suite, store, commits[low].id) as parent:
        confirmation = compare(parent, commits[high], cases, confirming=True)
    verdict = verdict_of_search(confirmation.verdict, suspects=high - low)
    if high - low > 1:
        suspects = {commits[i]: undecided.get(i, "regression") for i in range(low + 1, high + 1)}
        confirmed = confirmation.verdict == "regression"
        conclusion = Finding("suspects", verdicts=suspects, confirmed=confirmed)
    else:
        kind = "culprit" if verdict == "regression" else "unconfirmed"
        conclusion = Finding(kind, commit=commits[high])
    return Bisection(verdict, conclusion, confirmation)

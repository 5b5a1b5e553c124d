"""Find the commit that introduced a regression, or the first one that changed the computation."""

from dataclasses import dataclass, replace

from harness.base.errors import UserError
from harness.base.findings import BisectionEnded
from harness.base.git import Repository
from harness.base.text import counted
from harness.base.verdicts import ALARMS, PASSES, Verdict
from harness.commands.check import judge_versions
from harness.commands.versions import Effort, Request, checked_out_versions
from harness.judging.result import Result
from harness.judging.verdict import verdict_of_search
from harness.report.content import Report, describe
from harness.running.driver import Progress
from harness.store.store import Store
from harness.workspace.python import SetupError


@dataclass(frozen=True)
class Bisection:
    """The outcome of a search, with the report of its last check."""

    verdict: Verdict  # "regression" or "changed" only if a single commit was found and confirmed
    conclusion: str
    report: Report  # of the confirming check, or of the first check if that shows no regression


def bisect(request: Request, store: Store, effort: Effort, progress: Progress) -> Bisection:
    """Binary-search the commits from `request.base` (good) to `request.head` (bad).

    Each step runs a check of one commit against the good one.
    """
    repository, good, bad = Repository.required("bisect"), str(request.base), str(request.head)
    first, last = repository.commit(good), repository.commit(bad)
    if first == last or repository.log(f"{last}..{first}"):
        raise UserError(f"{good} is not an ancestor of {bad}. Name the older, good commit first.")
    commits = repository.chain(first, last)
    searched = {commit.id for commit in commits}
    seeds_seen = {request.suite.start_seed + effort.max_seeds - 1}

    def check(base: int, head: int, cases: list[str], confirming: bool = False) -> Result:
        step = request._replace(base=commits[base].id, head=commits[head].id)
        if request.base_suite:
            step = step._replace(suite=request.read_suite_at(commits[head].id))
        lowest_seed = max(seeds_seen) + 1 if confirming and not effort.expect else 0
        with checked_out_versions(step, store, effort, lowest_seed, searched) as versions:
            result = judge_versions(replace(versions, cases=cases), effort, progress)
        seeds_seen.update(run.seed for run in result.sides[1].runs)
        return result

    def concluded(verdict: Verdict, conclusion: str, result: Result) -> Bisection:
        return Bisection(
            verdict, conclusion, describe(result.with_finding(BisectionEnded(conclusion)))
        )

    all_cases = request.suite.cases()
    low, high = 0, len(commits) - 1  # the last commit known to be good, and the first bad one
    overall = check(low, high, list(all_cases))
    problem, method = (
        ("change of the computation", "lockstep")
        if effort.expect
        else ("regression", "fresh seeds")
    )
    if overall.verdict not in ALARMS:
        return concluded(
            overall.verdict,
            f"{bad} shows no {problem} from {good}, so there is nothing to search for.",
            overall,
        )
    regressed = (row.case for row in overall.rows if row.verdict == "regression")
    cases = list(dict.fromkeys(regressed)) or list(all_cases)
    if all(all_cases[case].watched for case in cases):  # otherwise no commit could pass
        request = request._replace(suite=request.suite.model_copy(update={"watch": []}))

    undecided: dict[int, str] = {}
    while candidates := [i for i in range(low + 1, high) if i not in undecided]:
        middle = min(candidates, key=lambda i: abs(2 * i - low - high))
        progress.say(f"\n{counted(high - low, 'suspect')} left. Trying {commits[middle]}")
        try:
            result = check(0, middle, cases)
            # The first check saw the drop despite any blocker, so a blocker cannot hide it here.
            verdict = "pass" if result.decision.blocker else result.verdict
        except SetupError as error:
            progress.say(str(error))
            verdict = "broken"
        if verdict in ALARMS:
            high = middle
        elif verdict in PASSES:
            low = middle
        else:
            undecided[middle] = (
                "does not run"
                if verdict == "broken"
                else f"{'lockstep' if effort.expect else 'the seeds'} cannot tell"
            )

    # The search chose this commit because its runs looked bad, so reusing them would be biased.
    progress.say(f"\nConfirming {commits[high]} against {commits[low]}, with {method}")
    confirmation = check(low, high, cases, confirming=True)
    is_confirmed = confirmation.verdict in ALARMS
    if high - low > 1:
        lines = (f"\n  {commits[i]} ({undecided.get(i, 'bad')})" for i in range(low + 1, high + 1))
        caveat = "" if is_confirmed else f", though {method} did not confirm it"
        conclusion = f"The {problem} came with one of these commits{caveat}:{''.join(lines)}"
    elif is_confirmed:
        confirmed = "Lockstep confirms" if effort.expect else "Fresh seeds confirm"
        conclusion = f"The first bad commit is {commits[high]}. {confirmed} it against its parent."
    else:
        conclusion = (
            f"The search ended at {commits[high]}, but {method} did not confirm it against its "
            "parent. The cause may be spread over several commits: see `curvediff history`."
        )
    return concluded(verdict_of_search(confirmation.verdict, high - low), conclusion, confirmation)

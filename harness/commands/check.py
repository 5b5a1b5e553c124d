"""Run a suite on two versions of the code, for no more seeds than the answer needs."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from harness.base.errors import UserError
from harness.base.git import Repository
from harness.base.runs import Finding
from harness.base.suite import Suite
from harness.commands.pair import Pair, Reuse
from harness.commands.reuse import is_of_a_commit
from harness.diagnosis.changes import changed_statements
from harness.diagnosis.untested import runs_the_same, untested_suite
from harness.judging.cost import DEFAULT_MAX_SEEDS
from harness.judging.result import Judgement, block_pass
from harness.judging.rounds import Round, looks, play_rounds
from harness.running.checkout import Checkout, checked_out
from harness.running.launcher import Progress
from harness.running.trace import Lines
from harness.services.tracking import Tracking
from harness.store.manifest import Manifest
from harness.store.store import Store


class Checker:
    """Compares checkouts in rounds. One time budget covers all of its comparisons."""

    def __init__(
        self,
        progress: Progress,
        tracking: Tracking,
        min_seeds: int,
        max_seeds: int | None,
        fresh: bool,
        minutes: float | None = None,
        on_round: Callable[[Round], None] = lambda round_: None,
    ) -> None:
        self.progress, self.on_round = progress, on_round
        self.tracking, self.fresh = tracking, fresh
        self.min_seeds = min_seeds
        self.max_seeds = max(DEFAULT_MAX_SEEDS, min_seeds) if max_seeds is None else max_seeds
        looks(self.max_seeds, min_seeds)  # refuses bad counts before any work
        self.deadline = time.monotonic() + (math.inf if minutes is None else 60 * minutes)

    def pair(
        self, base: Checkout, head: Checkout, cases: list[str], reuse: Reuse, lines: Lines
    ) -> Pair:
        for case in (*base.cases.values(), *head.cases.values()) if self.max_seeds > 1 else ():
            case.require("{seed}")
        return Pair((base, head), cases, replace(reuse, fresh=self.fresh), lines, self.tracking)

    def compare(self, pair: Pair) -> Judgement:
        get_sides = functools.partial(pair.sides, progress=self.progress)
        for round_ in play_rounds(get_sides, pair.cases, self.max_seeds, self.min_seeds):
            self.on_round(round_)
            if round_.upcoming and self.deadline < math.inf:
                seconds = pair.seconds_for(pair.missing(round_.upcoming))
                if seconds != 0 and time.monotonic() + (seconds or 0) > self.deadline:
                    break

        judgement = round_.judgement.noting(*pair.findings(), self._how_it_ended(round_))
        judgement = replace(judgement, changed_files=pair.changed_files)
        unverified = pair.unverified()
        return block_pass(judgement, unverified) if unverified else judgement

    def _how_it_ended(self, last: Round) -> Finding:
        at_limit = any(seeds.after == self.max_seeds for seeds in last.seeds.values())
        ran_out = at_limit and last.judgement.verdict == "inconclusive"
        return Finding(
            "rounds_ended",
            rounds=last.number,
            out_of_time=bool(last.upcoming),
            max_seeds=self.max_seeds if ran_out else None,
        )


class Request(NamedTuple):
    """What is to be checked. The suite is the head's."""

    suite: Suite
    read_suite_at: Callable[[str], Suite]  # as a commit has it, under the same flags
    base: str | None = None  # None for where the head left the default branch
    head: str | None = None  # None for the working tree
    base_args: str = ""
    head_args: str = ""
    base_suite: bool = False
    strict: bool = False


def check_versions(request: Request, store: Store, checker: Checker) -> Judgement:
    with prepared(request, store, checker) as (pair, untested, findings):
        judgement = checker.compare(pair).noting(*findings)
        untested += pair.untested(cut_short=judgement.verdict == "broken")
        # With nothing to compare, the default base was a wrong guess: it has the change too.
        is_guess = request.base is None and any(f.kind == "same_code" for f in findings)
        if is_guess and (stale := pair.base.stale_baseline()):
            judgement = block_pass(judgement, stale)
        else:
            untested += pair.base.changed_inputs()
        judgement = replace(judgement, not_exercised=untested)
    if request.strict and judgement.not_exercised:
        judgement = block_pass(judgement, Finding("strict"))
    before, after = judgement.sides
    store.record_check(before.work, after.work, judgement.verdict)
    return judgement


@contextlib.contextmanager
def prepared(
    request: Request, store: Store, checker: Checker
) -> Iterator[tuple[Pair, list[Finding], list[Finding]]]:
    """The two sides before any run, what they will leave untested, and what else to say of them."""
    repository, suite = Repository.required("check"), request.suite
    tip = repository.commit(request.head or "HEAD")
    base = repository.base_commit(request.base, request.head or "HEAD")
    try:
        has_one = suite.path and repository.file_at(base, suite.path)
        earlier = request.read_suite_at(base) if has_one else suite
        untested = untested_suite(earlier, suite, request.base_suite)
    except UserError as error:
        if request.base_suite:
            raise UserError(f"The base's own suite cannot be used: {error}") from None
        earlier, untested = suite, [Finding("suite_changed", keys=["command"])]
    old = suite.with_arguments(request.base_args)
    old = old.as_run_by(earlier) if request.base_suite else old

    with (
        checked_out(old, store, base) as before,
        checked_out(suite.with_arguments(request.head_args), store, request.head) as after,
    ):
        reuse = Reuse(suite.start_seed, outside_the_change(repository, base, tip, after))
        lines = changed_statements(before.snapshot, after.snapshot)
        pair = checker.pair(before, after, list(after.cases), reuse, lines)
        findings = []
        if ahead := repository.commits_between(tip, base):
            findings.append(Finding("base_is_ahead", base=request.base, commits=len(ahead)))
        if runs_the_same(before, after):
            files = pair.changed_files
            findings.append(
                Finding("only_ignored_files", files=files) if files else Finding("same_code")
            )
        yield pair, untested, findings


def outside_the_change(
    repository: Repository, base: str, tip: str, head: Checkout
) -> Callable[[Manifest], bool]:
    """The base may borrow another commit's runs, but never those of the change under test."""
    change = set(repository.commits_between(base, tip))
    return lambda run: (
        is_of_a_commit(run)
        and run.commit not in change
        and run.code != head.snapshot.code
        and run.program != head.program
    )

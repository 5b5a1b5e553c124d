"""The inputs of a check, and the two checked-out versions that it compares."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harness.base.errors import UserError
from harness.base.findings import (
    AcceptanceExpired,
    BaseIsAhead,
    BaseSuiteUnreadable,
    Finding,
    OnlyIgnoredFiles,
    SameCode,
    SuiteChanged,
)
from harness.base.git import Repository
from harness.base.suite import Suite
from harness.diagnosis.changes import Change, newly_accepted
from harness.diagnosis.untested import findings_on_suite, runs_the_same
from harness.judging.cost import DEFAULT_MAX_SEEDS
from harness.judging.rounds import looks
from harness.running.sweep import Sweep
from harness.running.version import Version
from harness.services.tracking import Tracking
from harness.store.store import Store
from harness.workspace.checkout import checked_out


class Request(NamedTuple):
    """Which two versions to compare, and how to run each."""

    suite: Suite  # the head's suite
    read_suite_at: Callable[[str], Suite]  # reads the suite of a commit, with the same flags
    base: str | None = None  # None means the commit where the head left the default branch
    head: str | None = None  # None means the working tree
    base_args: str = ""
    head_args: str = ""
    base_suite: bool = False
    base_python: str | None = None
    head_python: str | None = None


@dataclass(frozen=True)
class Effort:
    """The limits and options of a check: how many seeds, how much time, and how strict."""

    min_seeds: int = 1
    max_seeds: int = DEFAULT_MAX_SEEDS
    fresh: bool = False
    strict: bool = False
    deadline: float = math.inf  # in `time.monotonic` seconds; shared by all steps of a bisection
    tracking: Tracking = field(default_factory=Tracking)
    expect: str | None = None  # "same" runs lockstep only, with no statistics
    updates: int | None = None  # the maximum number of optimizer steps that lockstep compares

    def __post_init__(self) -> None:
        looks(self.max_seeds, self.min_seeds)  # refuses invalid seed counts before any work starts
        if self.expect not in (None, "same"):
            raise UserError(f"--expect can only be `same`, not {self.expect!r}.")
        if self.updates is not None and not self.expect:
            raise UserError("--updates applies only to lockstep. Give it with --expect same.")
        if self.updates is not None and self.updates < 1:
            raise UserError(f"--updates must be at least 1, not {self.updates}.")


@dataclass(frozen=True)
class Versions:
    """The base and the head of a check, with what is known about them before anything runs."""

    base: Sweep
    head: Sweep
    change: Change
    cases: list[str]
    first_seed: int
    findings: list[Finding]
    base_is_default: bool  # the user did not name a base
    base_commit_suite: Suite | None  # the change may not loosen the settings of this suite


@contextlib.contextmanager
def checked_out_versions(
    request: Request,
    store: Store,
    effort: Effort,
    lowest_seed: int = 0,
    suspects: Collection[str] = (),
) -> Iterator[Versions]:
    """Check out the base and the head into temporary folders, and yield them.

    `bisect` passes `lowest_seed` to get unused seeds, and as `suspects` the commits whose runs must
    not stand in for the base's.
    """
    repository, suite = Repository.required("check"), request.suite
    head_commit = repository.commit(request.head or "HEAD")
    base_commit = repository.base_commit(request.base, request.head or "HEAD")
    base_commit_suite, findings = _read_base_suite(request, repository, base_commit)
    base_suite = suite.with_arguments(request.base_args).with_python(request.base_python)
    if base_commit_suite and request.base_suite:
        base_suite = base_suite.as_run_by(base_commit_suite)
    head_suite = suite.with_arguments(request.head_args).with_python(request.head_python)
    with (
        checked_out(base_suite, store, base_commit) as base,
        checked_out(head_suite, store, request.head) as head,
    ):
        if effort.max_seeds > 1:
            for case in (*base.cases.values(), *head.cases.values()):
                case.require("{seed}")
        change, shares_runs = (
            Change.between(base.snapshot, head.snapshot),
            runs_the_same(base, head),
        )
        if ahead := repository.commits_between(head_commit, base_commit):
            findings.append(BaseIsAhead(str(request.base), len(ahead)))
        if shares_runs and not any(isinstance(finding, SuiteChanged) for finding in findings):
            findings.append(OnlyIgnoredFiles(change.files) if change.files else SameCode())
        accepted = newly_accepted(head.suite_file or "", base.snapshot, head.snapshot)
        if expired := sorted(suite.accept.keys() - accepted.keys()):
            findings.append(AcceptanceExpired(expired))

        base_version = Version.of(base, replace(effort.tracking, pull_request=None))
        head_version = Version.of(head, effort.tracking)
        head_version = replace(head_version, policy=replace(head_version.policy, accepted=accepted))
        target_options: dict[str, Any] = dict(
            fresh=effort.fresh,
            renewed_cases=[name for name, case in head.cases.items() if case.is_timed],
            lowest_seed=lowest_seed,
        )
        # The base may borrow another commit's runs, but never those of the change under test.
        under_test = {
            *suspects,
            *repository.commits_between(base_commit, head_commit),
            *filter(None, [head.snapshot.tree_hash, head.code_hash]),
        }
        base_sweep = Sweep.of(base_version, borrows=True, under_test=under_test, **target_options)
        started = base_sweep.cache.started if shares_runs else None
        head_sweep = Sweep.of(head_version, started, **target_options)
        yield Versions(
            base=replace(base_sweep, other_cache=head_sweep.cache),
            head=replace(head_sweep, other_cache=base_sweep.cache),
            change=change,
            cases=list(head.cases),
            first_seed=max(suite.start_seed, lowest_seed),
            findings=findings,
            base_is_default=not request.base,
            base_commit_suite=base_commit_suite,
        )


def _read_base_suite(
    request: Request, repository: Repository, commit: str
) -> tuple[Suite | None, list[Finding]]:
    """Return the base commit's suite, and findings on changes to it that will not be tested."""
    suite = request.suite
    if not suite.path or not repository.file_at(commit, suite.path):
        return None, []
    try:
        base_suite = request.read_suite_at(commit)
        head_suite = request.read_suite_at(request.head) if request.head else suite
        return base_suite, findings_on_suite(base_suite, head_suite, request.base_suite)
    except UserError as error:
        if request.base_suite:
            raise UserError(f"The base's own suite cannot be used: {error}") from None
        return None, [BaseSuiteUnreadable(str(error))]

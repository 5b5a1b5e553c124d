"""An immutable description of one version of the code: what its runs are, and how to start one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.base import redaction
from harness.base.cases import Case
from harness.base.errors import UserError
from harness.base.runs import check_tag
from harness.base.suite import Policy
from harness.base.text import listing
from harness.running.executors import local, slurm  # noqa: F401 - they register themselves
from harness.running.executors.executor import Executor
from harness.running.supervisor import BATCH_FOLDER, Job
from harness.services.tracking import Tracking
from harness.store.record import Fingerprint, RunRecord, RunSpec, Scoring
from harness.store.trace import Lines
from harness.workspace.checkout import Checkout
from harness.workspace.machine import variable_states, variables_hash


def executor_named(name: str) -> type[Executor]:
    """Return the executor class that a suite's `executor` setting names."""
    if name not in Executor.by_name:
        raise UserError(f"There is no executor {name!r}. Choose from: {listing(Executor.by_name)}.")
    return Executor.by_name[name]


@dataclass(frozen=True, eq=False)
class Version:
    """A suite on one checkout of the code. It neither reads nor writes run records."""

    checkout: Checkout
    tracking: Tracking
    tags: list[str]  # those that the user gave
    executor: Executor
    policy: Policy
    specs: Mapping[str, RunSpec]  # by case; a run's spec differs from this only in its seed
    scoring: Mapping[str, Scoring]  # by case
    variables: dict[str, str] = field(default_factory=variable_states)  # a hash of each variable
    environment_hash: str = field(default_factory=variables_hash)

    @classmethod
    def of(
        cls, checkout: Checkout, tracking: Tracking | None = None, tags: Sequence[str] = ()
    ) -> "Version":
        """Describe a checkout. Raises `UserError` if its runs could not be named or tracked."""
        suite, cases = checkout.suite, checkout.cases
        tracking, tags = tracking or Tracking(), list(tags)
        executor = executor_named(suite.executor)(checkout.store, suite)
        if not checkout.name and not tags:
            raise UserError(
                "This folder is not in a git repository, so the runs have no name. "
                "Give them one with --tag NAME."
            )
        for tag in tags:
            check_tag(tag)
        for case in cases.values():
            tracking.check(case.words, checkout.name, tags)
        specs = {name: _spec(checkout, case) for name, case in cases.items()}
        scoring = {name: Scoring.of(case, suite) for name, case in cases.items()}
        return cls(checkout, tracking, tags, executor, suite.policy, specs, scoring)

    @property
    def label(self) -> str:
        """The name of this version in reports and progress messages."""
        return self.tags[0] if self.tags else str(self.checkout.name)

    @property
    def all_tags(self) -> list[str]:
        """The tags that its runs get: git's name for the code, and the user's tags."""
        return list(dict.fromkeys(filter(None, [self.checkout.name, *self.tags])))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """The packages, hardware and variables that a run would have if it started now."""
        checkout, hardware = self.checkout, self.executor.expected_hardware()
        return Fingerprint(
            checkout.setup, checkout.packages, checkout.imports, hardware, self.environment_hash
        )

    def job(self, run: RunRecord, threads: int, companions: list[str], lines: Lines) -> Job:
        """Return what a supervisor needs to start a run.

        `companions` are the ids of the other runs that the same process trains, and `lines` are
        the changed lines whose execution the probe should record.
        """
        checkout = self.checkout
        case, folder = checkout.cases[run.case], checkout.store.folder(run.id)
        run_dir = folder / BATCH_FOLDER if case.trains_in_batches else folder
        job = Job.of(checkout, case, run.seed, run.id, run_dir)
        return replace(
            job,
            env=job.env | self.tracking.variables(run, self.tags, run_dir),
            timeout=checkout.suite.timeout,
            threads=threads,
            companions=companions if case.trains_in_batches else None,
            variables=self.variables,
            lines=lines,
        )


def _spec(checkout: Checkout, case: Case) -> RunSpec:
    suite, snapshot = checkout.suite, checkout.snapshot
    return RunSpec(
        case.command,
        case.env_id,
        suite.start_seed,
        command_name=case.command_name,
        arguments=redaction.redact(suite.arguments),
        suite_variables={
            name: redaction.redact_variable(name, value) for name, value in suite.variables.items()
        },
        directory=str(checkout.directory),
        tree_hash=snapshot.tree_hash,
        code_hash=checkout.code_hash,
        scripts=checkout.scripts,
        describe=checkout.name,
        commit=snapshot.commit,
    )

"""A sweep: which stored runs do its work, which are missing, and how each is to be run."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.base import redaction
from harness.base.cases import Case
from harness.base.errors import UserError
from harness.base.files import digest
from harness.base.metrics import DEFAULT_METRIC
from harness.base.runs import CaseSeed, require_one_experiment
from harness.base.tags import check_tag
from harness.running.batches import BATCH_FOLDER
from harness.running.checkout import Checkout
from harness.running.doubts import Conditions
from harness.running.executors import executor_for
from harness.running.job import Job
from harness.running.process import kill_strays
from harness.running.trace import Lines
from harness.services.tracking import Tracking
from harness.store.manifest import ACTIVE, Manifest, Outcome, latest_attempts, now

OUR_FILES = re.compile(r"manifest\.json|upload\.log|lock|cancel|\..*")


@dataclass
class Sweep:
    """The runs of one suite on one checkout."""

    checkout: Checkout
    logged_keys: Callable[[Path, Manifest], list[str]]  # of a finished run and its folder
    tags: list[str] = field(default_factory=list)  # the user's own
    tracking: Tracking = field(default_factory=Tracking)
    # `launch` fills in a tag, whatever has changed since. `check` takes any run that leaves no
    # doubt that it would come out the same today, and shares the tag with other commands.
    same_conditions: bool = False
    began: str = field(default_factory=now)
    must_be_new: Callable[[CaseSeed], bool] = lambda slot: False  # made since `began`
    made: set[str] = field(default_factory=set)  # runs that this process started
    lines: Callable[[Case], Lines] = lambda case: {}  # for the probe to watch

    def __post_init__(self) -> None:
        self.suite, self.store = self.checkout.suite, self.checkout.store
        self.executor = executor_for(self.store, self.suite)
        self.describe = describe = self.checkout.name
        if not describe and not self.tags:
            raise UserError(
                "This folder is not in a git repository, so the runs have no name. "
                "Give them one with --tag NAME."
            )
        for tag in self.tags:
            check_tag(tag)
        self.all_tags = list(dict.fromkeys(filter(None, [describe, *self.tags])))
        self.label = self.tags[0] if self.tags else str(describe)
        self.conditions = Conditions(self.checkout, self.executor)
        self.cases = self.checkout.cases
        self._settled: dict[tuple[str, str], Manifest] = {}
        self.suite_variables = {
            name: redaction.hide_value(name, value) for name, value in self.suite.variables.items()
        }
        for case in self.cases.values():
            self.tracking.check(case.words, describe, self.tags)

    @functools.cached_property
    def diff_blob(self) -> str | None:
        diff = redaction.hide(self.checkout.snapshot.diff)
        return self.store.put_blob(os.fsencode(diff)) if diff else None

    def attempts(self) -> list[Manifest]:
        """Every stored run that does this sweep's work."""
        if self.tags:
            return self._counting(self.store.tagged(self.tags[0]))
        program = self.checkout.program if self.same_conditions else None
        return self._counting(self.store.of_code(str(self.checkout.snapshot.code), program))

    def of_any_code(self) -> list[Manifest]:
        """The stored runs of this sweep's commands, under whatever conditions."""
        env_ids = dict.fromkeys(case.env_id for case in self.cases.values())
        return self._of_our_commands([run for e in env_ids for run in self.store.of_env(e)])

    def is_new(self, run: Manifest) -> bool:
        return run.id in self.made or run.created > self.began

    def plan(self, slots: list[CaseSeed]) -> list[Manifest]:
        """A run for each slot: the one that is done or under way, else a new one."""
        if self.same_conditions or self._has_work(slots):
            self.checkout.prepare()  # a slow set-up must not hold the store's lock
        with self.store.locked():
            wanted = set(slots)
            latest = latest_attempts(
                [self.settle(r) for r in self.attempts() if (r.case, r.seed) in wanted]
            )
            runs = []
            for slot in slots:
                run = latest.get(slot)
                if not run or self._needs_rerun(run):
                    run = self._queue(slot, run and self.write_off(run))
                elif self._has_our_code(run) and not set(self.all_tags) <= set(run.tags):
                    tags = list(dict.fromkeys([*run.tags, *self.all_tags]))
                    names = [self.describe] if self.describe not in (None, *run.tags) else []
                    run = self.store.update(
                        run.id, tags=tags, also_describe=[*run.also_describe, *names]
                    )
                runs.append(run)
        return runs

    def _queue(self, slot: CaseSeed, previous: Manifest | None) -> Manifest:
        case, seed = self.cases[slot[0]], slot[1]
        snapshot = self.checkout.snapshot
        return self.store.add(
            command=case.command,
            arguments=self.suite.arguments,
            suite_variables=self.suite_variables,
            env_id=case.env_id,
            seed=seed,
            tags=list(dict.fromkeys([*self.all_tags, *(previous.tags if previous else [])])),
            attempt=previous.attempt + 1 if previous else 1,
            describe=self.describe,
            commit=snapshot.commit,
            code=snapshot.code,
            diff_blob=self.diff_blob,
            directory=str(self.checkout.directory),
            scripts=self.checkout.scripts,
            program=self.checkout.program,
            imports=self.checkout.imports,
            setup=self.checkout.setup,
            variables=self.conditions.all_variables if self.tags else None,
            packages=self.checkout.packages,
            **self._scoring(case),
        )

    def retry(self, failed: Manifest) -> Manifest:
        slot = failed.case, failed.seed
        self.checkout.prepare()
        with self.store.locked():  # another launcher may have retried it already
            latest = latest_attempts(self._counting(self.store.of_env(failed.env_id, failed.seed)))[
                slot
            ]
            return self._queue(slot, failed) if latest.id == failed.id else latest

    def write_off(self, run: Manifest) -> Manifest:
        """A lost run had no supervisor left to end its processes, or to record it."""
        if run.status != "lost":
            return run
        kill_strays(self.store.folder(run.id))
        return self.store.end(run.id, Outcome("lost", run.reason))

    def settle(self, run: Manifest) -> Manifest:
        """Note what a finished run logged, and how the suite now wants it scored."""
        if run.status != "finished":
            return run
        if (run.id, run.case) not in self._settled:
            self._settled[run.id, run.case] = self._settle(run)
        return self._settled[run.id, run.case].with_(tags=run.tags, uploaded=run.uploaded)

    def _settle(self, run: Manifest) -> Manifest:
        folder, scored = self.store.folder(run.id), run.with_(**self._scoring(self.cases[run.case]))
        # The logs are read again if a file has gone, or if they are to be read another way.
        contents = digest(_listing(folder), scored.log_pattern, [m.key for m in scored.metrics])
        found: dict[str, Any] = {}
        if run.logged is None or run.contents != contents:
            try:
                found = {"logged": self.logged_keys(folder, scored), "contents": contents}
            except UserError as error:
                reason = f"left logs that cannot be read: {error}"
                return self.store.end(run.id, Outcome("crashed", reason, run.exit_status))
        # A run that is only borrowed from other code keeps its own suite's scoring.
        changes = found | (self._scoring(self.cases[run.case]) if self._has_our_code(run) else {})
        stored = self.store.read(run.id)  # under the name that it was stored with
        if stored and stored.with_(**changes) != stored:
            self.store.update(run.id, **changes)
        return scored.with_(**found)

    def job(self, run: Manifest, threads: int, companions: list[str]) -> Job:
        checkout, folder = self.checkout, self.store.folder(run.id)
        case, work = self.cases[run.case], checkout.home / "work"
        run_dir = folder / BATCH_FOLDER if case.trains_in_batches else folder
        roots = [work / root for root in checkout.import_roots]
        self.made |= {run.id, *companions}
        variables = os.environ | self.suite.variables
        env = {
            **self.suite.variables,
            "CURVEDIFF_RUN_DIR": str(run_dir),
            "PATH": checkout.path,
            "PYTHONPATH": os.pathsep.join(
                filter(None, [*map(str, roots), variables.get("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            **self.tracking.variables(run, self.tags, run_dir),
        }
        argv = case.argv(run.seed, str(run_dir))
        # An env id that happens to be a file's name is still an env id.
        argv = [word if word == run.env_id else checkout.relocate(word, work) for word in argv]
        return Job(
            argv=[redaction.hide(word) for word in argv],
            env={name: redaction.hide(value) for name, value in env.items()},
            layout=str(checkout.home / "layout.json"),
            outside_scripts=checkout.outside_scripts,
            timeout=self.suite.timeout,
            threads=threads,
            work=str(work),
            variables=self.conditions.variables,
            lines=self.lines(case),
            companions=companions if case.trains_in_batches else None,
        )

    def refuse_to_pool(self) -> None:
        """Stop before any work if the sweep's name already stands for something else."""
        for tag in self.tags or self.all_tags:
            for run in self.store.tagged(tag):
                # Git's names are looked up by their code, so a git tag that was moved is free.
                was_moved = run.describe == tag and run.code != self.checkout.snapshot.code
                is_rival = run.case in self.cases and not (
                    self._has_our_command(run) and self._has_our_code(run)
                )
                if not is_rival or was_moved or not (run.is_under_way or run.succeeded):
                    continue
                other = f"other code, {run.describe or 'as the script has been edited since'}"
                if run.command != self.cases[run.case].command:
                    other = f"another command, {run.command}"
                elif run.suite_variables != self.suite_variables:
                    other = "other [variables]"
                advice = (
                    "Give this sweep its own --tag NAME; `curvediff tag` can move a name later."
                )
                if run.is_under_way:
                    advice += f" Or end those runs with: curvediff cancel {tag}"
                require_one_experiment(f"The tag {tag!r}", run.case, ["this one", other], advice)

    def _has_work(self, slots: list[CaseSeed]) -> bool:
        latest = latest_attempts(self.attempts())
        return any(slot not in latest or not latest[slot].succeeded for slot in slots)

    def _needs_rerun(self, run: Manifest) -> bool:
        return run.status not in ACTIVE and not run.succeeded

    def _of_our_commands(self, runs: list[Manifest]) -> list[Manifest]:
        named = (run.in_case_among(self.cases.values()) for run in runs)
        return [run for run in named if run and self._has_our_command(run)]

    def _counting(self, runs: list[Manifest]) -> list[Manifest]:
        return list(filter(self._counts, self._of_our_commands(runs)))

    def _counts(self, run: Manifest) -> bool:
        if run.created < self.began and self.must_be_new((run.case, run.seed)):
            return False
        if self.same_conditions:
            is_ours = run.id in self.made and self._has_our_code(run)
            return is_ours or not self.conditions.doubts(run)
        same_variables = run.variables in (None, self.conditions.all_variables)
        has_our_name = set(self.tags) <= set(run.tags) if self.tags else same_variables
        return has_our_name and self._has_our_code(run)

    def _has_our_command(self, run: Manifest) -> bool:
        return (
            (run.command, run.arguments) == (self.cases[run.case].command, self.suite.arguments)
            and run.directory == str(self.checkout.directory)
            and run.suite_variables == self.suite_variables
        )

    def _has_our_code(self, run: Manifest) -> bool:
        return (run.code, run.scripts) == (self.checkout.snapshot.code, self.checkout.scripts)

    def _scoring(self, case: Case) -> dict[str, Any]:
        main = case.metrics[0]
        return {
            "command_name": case.command_name,
            "metric": main.key or DEFAULT_METRIC,
            "margin": main.margin,
            "score_range": main.score_range,
            "metrics": list(case.metrics),
            "step_key": case.step_key,
            "log_pattern": case.log_pattern,
            "restarts": self.suite.restarts,
            "gate": self.suite.gate,
            "guard": self.suite.guard,
            "watched": case.watched,
        }


def _listing(folder: Path) -> list[tuple[str, int]]:
    """Of what the script left, with sizes."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    kept = (f for f in files if f.parent != folder or not OUR_FILES.fullmatch(f.name))
    return sorted((str(file.relative_to(folder)), file.lstat().st_size) for file in kept)

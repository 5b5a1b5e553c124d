"""A sweep: which stored runs do its work, which are missing, and how each is to be run."""

import dataclasses
import os
from dataclasses import dataclass, field

from harness import machine, redaction
from harness.checkout import Checkout
from harness.errors import UserError
from harness.executors.job import Job
from harness.executors.process import kill_strays
from harness.manifest import ACTIVE, Manifest, latest_attempts
from harness.sources.logs import logged_keys
from harness.store import check_tag
from harness.tracking import Tracking

Slot = tuple[str, int]  # an environment and a seed


@dataclass
class Sweep:
    """The runs of one suite on one checkout."""

    checkout: Checkout
    tags: list[str] = field(default_factory=list)  # the user's own
    tracking: Tracking = field(default_factory=Tracking)
    # `launch` fills in a tag, whatever has been installed since. `check` reuses any run of this
    # code that was made under today's conditions, and shares the tag with other commands.
    same_conditions: bool = False

    def __post_init__(self) -> None:
        self.suite, self.store = self.checkout.suite, self.checkout.store
        describe = self.checkout.snapshot.describe
        if not describe and not self.tags:
            raise UserError(
                "This folder is not in a git repository, so the runs have no name. "
                "Give them one with --tag NAME."
            )
        for tag in self.tags:
            check_tag(tag)
        self.all_tags = list(dict.fromkeys(filter(None, [describe, *self.tags])))
        self.label = self.tags[0] if self.tags else str(describe)
        self.variables = machine.variables_hash()
        self.commands = {
            env_id: redaction.hide(self.suite.command_for(env_id)) for env_id in self.suite.env_ids
        }
        self.setup = self.suite.setup and redaction.hide(self.suite.setup)
        self.diff = redaction.hide(self.checkout.snapshot.diff)
        self.tracking.check(self.suite.words(self.suite.env_ids[0]), describe, self.tags)

    def attempts(self) -> list[Manifest]:
        """Every stored run that does this sweep's work."""
        code = self.checkout.snapshot.code
        found = self.store.tagged(self.tags[0]) if self.tags else self.store.of_code(str(code))
        return list(filter(self._counts, found))

    def plan(self, slots: list[Slot]) -> list[Manifest]:
        """A run for each slot: the one that is done or under way, else a new one."""
        if self.same_conditions or self._has_work(slots):
            self.checkout.prepare()  # a slow set-up must not hold the store's lock
        with self.store.locked():
            attempts = [self.settle(run) for run in self.attempts()]
            latest = latest_attempts(attempts)
            runs = []
            for slot in slots:
                run = latest.get(slot)
                if not run or self._needs_rerun(run):
                    run = self._queue(slot, run and self.write_off(run))
                elif not set(self.all_tags) <= set(run.tags):
                    tags = list(dict.fromkeys([*run.tags, *self.all_tags]))
                    run = self.store.update(run.id, tags=tags)
                runs.append(run)
        return runs

    def _queue(self, slot: Slot, previous: Manifest | None) -> Manifest:
        env_id, seed = slot
        snapshot = self.checkout.snapshot
        return self.store.add(
            command=self.commands[env_id],
            env_id=env_id,
            seed=seed,
            tags=list(dict.fromkeys([*self.all_tags, *(previous.tags if previous else [])])),
            attempt=previous.attempt + 1 if previous else 1,
            describe=snapshot.describe,
            commit=snapshot.commit,
            code=snapshot.code,
            diff=self.diff,
            directory=str(self.checkout.directory),
            scripts=self.checkout.scripts,
            setup=self.setup,
            variables=self.variables if self.tags else None,
            packages=self.checkout.packages,
            **self._scoring(env_id),
        )

    def retry(self, failed: Manifest) -> Manifest:
        slot = failed.env_id, failed.seed
        self.checkout.prepare()
        with self.store.locked():  # another launcher may have retried it already
            latest = latest_attempts(list(filter(self._counts, self.store.of_seed(*slot))))[slot]
            return self._queue(slot, failed) if latest.id == failed.id else latest

    def write_off(self, run: Manifest) -> Manifest:
        """A lost run had no supervisor left to end its processes, or to record it."""
        if run.status != "lost":
            return run
        kill_strays(self.store.folder(run.id))
        return self.store.update(run.id, status="lost", reason=run.reason)

    def settle(self, run: Manifest) -> Manifest:
        """Note what a finished run logged, and how the suite now wants it scored."""
        if run.status != "finished":
            return run
        changes = self._scoring(run.env_id)
        if run.logged is None:
            try:
                changes["logged"] = logged_keys(self.store.folder(run.id))
            except UserError as error:
                changes |= {
                    "status": "crashed",
                    "reason": f"left logs that cannot be read: {error}",
                }
        unchanged = dataclasses.replace(run, **changes) == run
        return run if unchanged else self.store.update(run.id, **changes)

    def job(self, run: Manifest, threads: int) -> Job:
        checkout, folder = self.checkout, self.store.folder(run.id)
        work = folder / "work"
        roots = [*(work / root for root in checkout.import_roots), checkout.absent_modules]
        env = {
            "CURVEDIFF_RUN_DIR": str(folder),
            "PATH": checkout.path,
            "PYTHONPATH": os.pathsep.join(
                filter(None, [*map(str, roots), os.getenv("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            **self.tracking.variables(run, self.tags, folder),
        }
        argv = self.suite.argv(run.env_id, run.seed, str(folder))
        # An env id that happens to be a file's name is still an env id.
        argv = [word if word == run.env_id else checkout.relocate(word, work) for word in argv]
        return Job(
            argv=[redaction.hide(word) for word in argv],
            env={name: redaction.hide(value) for name, value in env.items()},
            layout=str(checkout.home / "layout.json"),
            outside_scripts=checkout.outside_scripts,
            timeout=self.suite.timeout,
            threads=threads,
        )

    def refuse_to_pool(self) -> None:
        """Stop before any work if the sweep's name already stands for something else."""
        for tag in self.tags or self.all_tags:
            for run in self.store.tagged(tag):
                on_slurm = run.status in ACTIVE and bool(run.slurm_batch)
                counts = on_slurm or run.status == "running" or run.succeeded
                # A git tag that was moved: git's names are looked up by their code, not by tag.
                counts &= run.describe != tag or run.code == self.checkout.snapshot.code
                if not counts or run.env_id not in self.commands or self._is_our_work(run):
                    continue
                if run.command != self.commands[run.env_id]:
                    other = f"another command:\n  {run.command}\n"
                else:
                    other = f"other code ({run.describe or 'the script has been edited since'}). "
                raise UserError(
                    f"The tag {tag!r} already holds runs on {run.env_id} of {other}"
                    "They would be pooled with these. Give this sweep a name of its own with "
                    "--tag NAME; `curvediff tag` can move a name afterwards."
                    + f" Or end its jobs with: curvediff cancel {tag}"
                    * on_slurm
                )

    def _has_work(self, slots: list[Slot]) -> bool:
        latest = latest_attempts(self.attempts())
        return any(slot not in latest or not latest[slot].succeeded for slot in slots)

    def _needs_rerun(self, run: Manifest) -> bool:
        return run.status not in ACTIVE and not run.succeeded

    def _counts(self, run: Manifest) -> bool:
        return (
            self._is_our_work(run)
            and set(self.tags) <= set(run.tags)
            and (bool(self.tags) or run.variables in (None, self.variables))
            and (not self.same_conditions or self._has_our_conditions(run))
        )

    def _is_our_work(self, run: Manifest) -> bool:
        checkout = self.checkout
        ours = (checkout.snapshot.code, str(checkout.directory), checkout.scripts)
        return run.work == (self.commands.get(run.env_id), *ours)

    def _has_our_conditions(self, run: Manifest) -> bool:
        if self.suite.executor == "slurm":  # the nodes' hardware cannot be seen from here
            same_machine = bool(run.slurm_batch) or not run.hardware
        else:
            same_machine = not run.hardware or machine.same_kind(run.hardware, machine.hardware())
        return same_machine and run.setup == self.setup and run.packages == self.checkout.packages

    def _scoring(self, env_id: str) -> dict:
        score_range = self.suite.score_ranges.get(env_id)
        return {
            "metric": self.suite.metric,
            "step_key": self.suite.step_key,
            "margin": self.suite.margin,
            "score_range": list(score_range) if score_range else None,
        }

"""Connect the planner to the store: select the stored runs of a version, and queue new ones."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.base import redaction
from harness.base.cases import Case
from harness.base.runs import CaseSeed, Side
from harness.base.suite import Suite
from harness.planning.hardware import hardware_in_use, hardware_mismatches, unknown_hardware
from harness.planning.reuse import CacheState, Selection, Target, plan_runs, select
from harness.running.process import kill_strays
from harness.running.run_cache import RunCache
from harness.running.version import Version
from harness.store.record import FingerprintMismatch, Outcome, RunRecord, now
from harness.store.store import Store
from harness.workspace.checkout import Checkout


@dataclass(frozen=True, eq=False)
class Sweep:
    """The runs of one version: a `Version`, its `RunCache`, and the rules for reusing runs.

    A sweep is immutable. `with_target` returns one with other rules, which shares the same cache.
    Only `claim`, `queue` and `finalize` write to the store.
    """

    version: Version
    cache: RunCache
    target: Target
    other_cache: RunCache | None = None  # in a check, that of the other version

    @classmethod
    def of(
        cls, version: Version, started: set[str] | None = None, **target_options: Any
    ) -> "Sweep":
        """Begin a sweep now. `target_options` are fields of its `Target`.

        Two versions that share their runs pass the same `started` set.
        """
        target = Target(
            version.specs,
            now(),
            tags=version.tags,
            environment_hash=version.environment_hash,
            tracked=version.checkout.snapshot.files,
            **target_options,
        )
        cache = RunCache(version, target.borrows, set() if started is None else started)
        return cls(version, cache, target)

    @property
    def checkout(self) -> Checkout:
        return self.version.checkout

    @property
    def suite(self) -> Suite:
        return self.checkout.suite

    @property
    def store(self) -> Store:
        return self.checkout.store

    @property
    def cases(self) -> Mapping[str, Case]:
        return self.checkout.cases

    def with_target(self, **changes: Any) -> "Sweep":
        """Return a copy of this sweep with some fields of its `Target` changed."""
        return replace(self, target=replace(self.target, **changes))

    def select(self) -> Selection:
        """Return the stored runs that can be used now, and the candidates for reuse."""
        cache, records = self.cache, self.cache.records()
        state = CacheState(
            records,
            {} if self.target.is_launch else self._mismatches_by_run(records),
            cache.repeats,
            cache.within_spread,
            cache.started,
            {case: self.store.baseline_of(spec) for case, spec in self.target.specs.items()},
        )
        # The planner does no I/O. Its first answer says which logs have to be compared.
        for candidate in select(self.target, state).candidates:
            cache.compare_reruns(candidate, records)
        return select(self.target, state)

    def side(self, records: Iterable[RunRecord]) -> Side:
        """Return these runs as one side of a comparison, marking those made during this sweep."""
        records = list(records)
        side = self.cache.side(records)
        new = {self.store.folder(run.id) for run in records if run.created > self.target.began}
        runs = [replace(r, is_new=r.folder in new, fair_timing=r.folder in new) for r in side.runs]
        return replace(side, runs=runs)

    def claim(self) -> None:
        """Protect the runs that this sweep may use from `gc`, and record the tree they serve."""
        self.checkout.prepare()  # before taking the store's lock, because setup can be slow
        with self.store.locked():
            self.cache.refresh()
            selection = self.select()
            for candidate in selection.candidates:
                for run in candidate.runs.values():
                    self.store.note_reuse(run.id)
            for run in (*selection.runs.values(), *selection.kept(self.cases).values()):
                self.store.note_reuse(run.id, self.checkout.snapshot.tree_hash)

    def queue(self, slots: Sequence[CaseSeed]) -> list[RunRecord]:
        """Return a run for each slot: one that succeeded or is active, or else a new one."""
        if plan_runs(self.select(), slots, retry=True).starts:
            self.checkout.prepare()
        with self.store.locked():  # another launcher may want the same runs
            selection = self.select()
            plan = plan_runs(selection, slots, retry=True)
            runs = {slot: self._add_tags(run) for slot, run in plan.keeps.items()}
            runs |= {slot: self._add_run(slot, selection.runs.get(slot)) for slot in plan.starts}
        return [runs[slot] for slot in slots]

    def finalize(self, run: RunRecord) -> RunRecord:
        """Return an ended run with its logs checked, and clean up if its supervisor died."""
        if run.status == "lost":
            kill_strays(self.store.folder(run.id))
            self.store.end(run.id, Outcome("lost", run.outcome.reason))
        return self.cache.adapted(run) or run

    def _mismatches_by_run(
        self, records: list[RunRecord]
    ) -> dict[str, tuple[FingerprintMismatch, ...]]:
        """Return, by run id, the reasons why each run might not repeat today."""
        # On Slurm the hardware is not known in advance, so it is taken from other runs' records.
        aspects = unknown_hardware(self.version.fingerprint.hardware)
        others = self.other_cache.records() if aspects and self.other_cache else []
        in_use = hardware_in_use(aspects, records, others, self.target.began)
        return {
            run.id: (*self.cache.mismatches(run), *hardware_mismatches(run, in_use))
            for run in records
        }

    def _add_tags(self, run: RunRecord) -> RunRecord:
        """Give a stored run this version's tags and names, if it ran exactly this code."""
        stored, name = self.store.read(run.id), self.checkout.name
        if not stored or run.spec.version != self.version.specs[run.case].version:
            return run
        names: dict[str, Any] = {
            "tags": list(dict.fromkeys([*stored.tags, *self.version.all_tags])),
            "also_describe": stored.also_describe + [name] * (name not in (None, *stored.tags)),
            "command_name": run.spec.command_name,
        }
        if stored.with_(**names) != stored:
            self.store.update(run.id, **names)
        return run.with_(**names)

    def _add_run(self, slot: CaseSeed, previous: RunRecord | None) -> RunRecord:
        """Add a queued run to the store. `previous` is the latest run of the slot, if any."""
        version, (case, seed) = self.version, slot
        spec = replace(version.specs[case], seed=seed, diff_blob=self._diff_blob)
        is_retry = previous and not previous.succeeded and previous.spec.version == spec.version
        failed = self.finalize(previous) if previous and is_retry else None
        environment_hash = version.environment_hash if version.tags else None
        return self.store.add(
            spec,
            list(dict.fromkeys([*version.all_tags, *(failed.tags if failed else [])])),
            fingerprint=replace(
                version.fingerprint, hardware={}, environment_hash=environment_hash
            ),
            scoring=version.scoring[case],
            attempt=failed.attempt + 1 if failed else 1,
        )

    @functools.cached_property
    def _diff_blob(self) -> str | None:
        diff = redaction.redact(self.checkout.snapshot.diff)
        return self.store.put_blob(os.fsencode(diff)) if diff else None

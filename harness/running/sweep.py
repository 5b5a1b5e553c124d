"""One side's runs: what the store has for the planner, and how a planned run is queued."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from harness.base import redaction
from harness.base.cases import Case
from harness.base.errors import UserError
from harness.base.metrics import MetricChoice
from harness.base.runs import CaseSeed, Side, check_tag
from harness.base.text import listing
from harness.judging.evidence import sort_runs
from harness.judging.sameness import equal, likeness, within_spread
from harness.judging.scores import final_score
from harness.planning.hardware import hardware_doubts, hardware_in_use, unknown_hardware
from harness.planning.reuse import (
    VERIFICATION_SEEDS,
    CacheState,
    Candidate,
    Retries,
    Selection,
    Target,
    plan_runs,
    select,
)
from harness.running.executors import local, slurm  # noqa: F401 - they register themselves
from harness.running.executors.executor import Executor
from harness.running.process import kill_strays
from harness.running.supervisor import BATCH_FOLDER, Job
from harness.services.tracking import Tracking
from harness.sources.choice import choose_curves, read_curves
from harness.sources.options import ReadOptions
from harness.sources.stored import side_from_attempts, with_logs_read
from harness.store.record import (
    Fingerprint,
    FingerprintMismatch,
    Inputs,
    Outcome,
    RunRecord,
    RunSpec,
    Scoring,
    now,
)
from harness.store.trace import Lines, Trace
from harness.workspace.checkout import Checkout
from harness.workspace.machine import may_affect_run, variable_states, variables_hash


def executor_named(name: str) -> type[Executor]:
    if name not in Executor.by_name:
        raise UserError(f"There is no executor {name!r}. Choose from: {listing(Executor.by_name)}.")
    return Executor.by_name[name]


class Sweep:
    """A suite on a checkout. Only `claim`, `queue` and `job` write to the store."""

    def __init__(self, checkout: Checkout, tracking: Tracking | None = None, **wishes: Any) -> None:
        """`wishes` are fields of its `Target`."""
        self.checkout, self.suite, self.store = checkout, checkout.suite, checkout.store
        self.cases, self.tracking = checkout.cases, tracking or Tracking()
        self.executor = executor_named(self.suite.executor)(self.store, self.suite)
        self.policy = self.suite.policy
        self.scoring = {name: Scoring.of(case, self.suite) for name, case in self.cases.items()}
        specs = {name: self._spec(case) for name, case in self.cases.items()}
        self.target = Target(
            specs,
            now(),
            environment_hash=variables_hash(),
            tracked=checkout.snapshot.files,
            **wishes,
        )

        self.tags = list(self.target.tags)  # the user's own
        if not checkout.name and not self.tags:
            raise UserError(
                "This folder is not in a git repository, so the runs have no name. "
                "Give them one with --tag NAME."
            )
        for tag in self.tags:
            check_tag(tag)
        for case in self.cases.values():
            self.tracking.check(case.words, checkout.name, self.tags)
        self.all_tags = list(dict.fromkeys(filter(None, [checkout.name, *self.tags])))
        self.label = self.tags[0] if self.tags else str(checkout.name)

        self.lines: dict[str, Lines] = {}  # by case, for the probe to watch
        self.started: set[str] = set()
        self.other_side: Sweep | None = None  # in a check
        self.trace = functools.cache(lambda name: Trace.named(name, self.store))
        self._variables = variable_states()
        self._over: dict[str, RunRecord] = {}  # as `_as_ours` found them
        self._doubts: dict[tuple[str, bool], tuple[FingerprintMismatch, ...]] = {}
        self._repeats: dict[tuple[str, str], bool] = {}
        self._within_spread: dict[Retries, bool] = {}
        self._scores: dict[str, float] = {}
        self._file_state = functools.cache(checkout.file_state)

    # Reading

    def records(self) -> list[RunRecord]:
        """The stored runs of its commands that it may use, under whatever conditions."""
        return list(filter(None, map(self._as_ours, self._stored())))

    def select(self) -> Selection:
        """The runs that count now."""
        records = self.records()
        doubts = {} if self.target.is_launch else self._doubts_by_run(records)
        baselines = {case: self.store.baseline_of(spec) for case, spec in self.target.specs.items()}
        stock = CacheState(
            records, doubts, self._repeats, self._within_spread, self.started, baselines
        )
        by_id = {run.id: run for run in records}
        for candidate in select(self.target, stock).candidates:
            for pair in candidate.retried.values():
                if pair not in self._repeats:
                    self._repeats[pair] = self.is_repeat(by_id[pair[0]], by_id[pair[1]])
            again = [by_id[new] for _, new in candidate.retries]
            is_due = (
                candidate.may_be_kept
                and candidate.within_spread is None
                and len(again) >= VERIFICATION_SEEDS
            )
            if is_due and not all(self._repeats[pair] for pair in candidate.retries):
                self._within_spread[candidate.retries] = self._scores_alike(candidate, again)
        return select(self.target, stock)

    def _doubts_by_run(
        self, records: list[RunRecord]
    ) -> dict[str, tuple[FingerprintMismatch, ...]]:
        """Return why each run may not repeat today. On Slurm, only runs can tell the hardware."""
        aspects = unknown_hardware(self.fingerprint.hardware)
        others = self.other_side.records() if aspects and self.other_side else []
        in_use = hardware_in_use(aspects, records, others, self.target.began)
        return {run.id: (*self.doubts(run), *hardware_doubts(run, in_use)) for run in records}

    def _scores_alike(self, candidate: Candidate, again: list[RunRecord]) -> bool:
        sides = self.side(candidate.runs.values()), self.side(again)
        old, new = choose_curves(*sides, MetricChoice())
        return all(
            within_spread(sort_runs(old.runs, then.key).good, sort_runs(new.runs, today.key).good)
            for then, today in zip(
                old.metrics[candidate.case], new.metrics[candidate.case], strict=True
            )
            if not today.timing
        )

    def final_scores(self, selection: Selection) -> dict[str, float]:
        """Of the runs that count or may yet, in their main metric that is no timing."""
        hopeful = [
            found
            for found in selection.candidates
            if found is selection.worth_testing(found.case) or not found.is_of_other_code
        ]
        runs = [*selection.runs.values(), *(r for found in hopeful for r in found.runs.values())]
        for record in (run for run in runs if run.succeeded and run.id not in self._scores):
            side = self.read([record])
            metric = min(side.metrics[record.case], key=lambda metric: metric.timing)
            curves = sort_runs(side.runs, metric.key).good.values()
            # Of runs that end alike, as at a ceiling, the one that got there sooner is ahead.
            finals = (
                final_score(c, c.steps[0], c.steps[-1]) + 1e-9 * c.values.mean() for c in curves
            )
            self._scores[record.id] = metric.sign * next(finals, -metric.sign * math.inf)
        return self._scores

    def side(self, records: Iterable[RunRecord]) -> Side:
        """Without its curves."""
        records = list(records)
        side = side_from_attempts(
            self.store, self.label, records, ReadOptions(cache=self.store.cache)
        )
        new = {self.store.folder(run.id) for run in records if run.created > self.target.began}
        runs = [replace(r, is_new=r.folder in new, fair_timing=r.folder in new) for r in side.runs]
        return replace(side, runs=runs, findings=[], policy=self.policy)

    def read(self, records: Iterable[RunRecord]) -> Side:
        side = self.side(records)
        return read_curves(side, side.metrics)

    def is_repeat(self, first: RunRecord, second: RunRecord, even_if_flat: bool = False) -> bool:
        """Equal in all that they logged but clocks."""
        sides = choose_curves(self.side([first]), self.side([second]), MetricChoice())
        old, new = (side.runs[0] for side in sides)
        scored = [m.key for m in sides[1].metrics[new.case] if not m.timing]
        both = old.curves.keys() & new.curves.keys()
        if not all(key in both and equal(old.curves[key], new.curves[key]) for key in scored):
            return False
        differing, is_telling = likeness(
            *(replace(r, all_curves=r.series(None)) for r in (old, new))
        )
        return not differing and (is_telling or even_if_flat)

    def traces(self, runs: Iterable[RunRecord]) -> list[Trace]:
        """Of those that ran this very code."""
        ours = (run for run in runs if run.spec.code_hash == self.checkout.code_hash)
        return list(filter(None, map(self.trace, dict.fromkeys(r.fingerprint.trace for r in ours))))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Today's."""
        checkout, hardware = self.checkout, self.executor.expected_hardware()
        return Fingerprint(
            checkout.setup,
            checkout.packages,
            checkout.imports,
            hardware,
            self.target.environment_hash,
        )

    def doubts(self, run: RunRecord) -> tuple[FingerprintMismatch, ...]:
        """How its fingerprint differs from today's."""
        key = repr(run.fingerprint), run.status == "finished"
        if key not in self._doubts:
            trace = self.trace(run.fingerprint.trace)
            found = run.fingerprint.differences(self.fingerprint, self._inputs(trace))
            if run.status == "finished" and not (trace and trace.is_complete):
                found.append(FingerprintMismatch("untraced"))
            syntax = trace.syntax if trace else {}
            self._doubts[key] = tuple(
                doubt._replace(is_cosmetic=True)
                if doubt.name in syntax
                and syntax[doubt.name] == self.checkout.syntax_hash(doubt.name)
                else doubt
                for doubt in found
            )
        has_moved = run.handle is None and run.outcome.started and self.suite.executor != "local"
        return (
            *self._doubts[key],
            *[FingerprintMismatch("hardware", "executor")] * bool(has_moved),
        )

    def _inputs(self, trace: Trace | None) -> tuple[Inputs, Inputs]:
        """As a run found them, and as it would today."""
        if not trace:
            return {}, {}
        unseen = {name for name in self._variables if may_affect_run(name, trace.every_variable)}
        names = (trace.variables.keys() | unseen) - self.suite.variables.keys()
        then = replace(trace, variables={name: trace.variables.get(name) for name in names})
        today = replace(
            trace,
            variables={name: self._variables.get(name) for name in names},
            files={name: self._file_state(name) for name in trace.files},
        )
        return then.inputs, today.inputs

    def _stored(self) -> list[RunRecord]:
        if self.tags:
            return self.store.tagged(self.tags[0])
        ours = self.store.of_tree(str(self.checkout.snapshot.tree_hash), self.checkout.code_hash)
        others = self._of_any_code if self.target.borrows else []
        return list({run.id: run for run in (*others, *ours)}.values())

    @functools.cached_property
    def _of_any_code(self) -> list[RunRecord]:
        env_ids = dict.fromkeys(case.env_id for case in self.cases.values())
        return [run for env_id in env_ids for run in self.store.of_env(env_id)]

    def _as_ours(self, stored: RunRecord) -> RunRecord | None:
        """Under the name of its case here, and scored as this suite says."""
        run = stored.in_case_among(self.cases.values())
        if run and run.id in self._over:
            return self._over[run.id].with_(tags=run.tags, uploaded=run.uploaded)
        if run:
            run = with_logs_read(
                self.store.folder(run.id), run.with_(scoring=self.scoring[run.case])
            )
            self._over |= {run.id: run} if stored.status == "finished" else {}
        return run

    def _spec(self, case: Case) -> RunSpec:
        checkout, snapshot = self.checkout, self.checkout.snapshot
        return RunSpec(
            case.command,
            case.env_id,
            self.suite.start_seed,
            command_name=case.command_name,
            arguments=redaction.redact(self.suite.arguments),
            suite_variables={
                n: redaction.redact_variable(n, v) for n, v in self.suite.variables.items()
            },
            directory=str(checkout.directory),
            tree_hash=snapshot.tree_hash,
            code_hash=checkout.code_hash,
            scripts=checkout.scripts,
            describe=checkout.name,
            commit=snapshot.commit,
        )

    # Writing

    def claim(self) -> None:
        """Keep `gc` from the runs that this sweep may use, and tell it for which tree they are."""
        self.checkout.prepare()  # a slow set-up must not hold the store's lock
        with self.store.locked():
            vars(self).pop("_of_any_code", None)
            selection = self.select()
            for run in (run for found in selection.candidates for run in found.runs.values()):
                self.store.note_reuse(run.id)
            for run in (*selection.runs.values(), *selection.kept(self.cases).values()):
                self.store.note_reuse(run.id, self.checkout.snapshot.tree_hash)

    def queue(self, slots: Sequence[CaseSeed]) -> list[RunRecord]:
        """A run for each slot: the one that is done or under way, else a new one."""
        if plan_runs(self.select(), slots, retry=True).starts:
            self.checkout.prepare()
        with self.store.locked():  # another launcher may want the same runs
            selection = self.select()
            plan = plan_runs(selection, slots, retry=True)
            runs = {slot: self._named(run) for slot, run in plan.keeps.items()}
            runs |= {slot: self._add(slot, selection.runs.get(slot)) for slot in plan.starts}
        return [runs[slot] for slot in slots]

    def ended(self, run: RunRecord) -> RunRecord:
        """A lost run had no supervisor left to end its processes, or to record it."""
        if run.status == "lost":
            kill_strays(self.store.folder(run.id))
            self.store.end(run.id, Outcome("lost", run.outcome.reason))
        return self._as_ours(run) or run

    def _named(self, run: RunRecord) -> RunRecord:
        """With this sweep's names, if it is of this very code."""
        stored, name = self.store.read(run.id), self.checkout.name
        if not stored or run.spec.version != self.target.specs[run.case].version:
            return run
        names: dict[str, Any] = {
            "tags": list(dict.fromkeys([*stored.tags, *self.all_tags])),
            "also_describe": stored.also_describe + [name] * (name not in (None, *stored.tags)),
            "command_name": run.spec.command_name,
        }
        if stored.with_(**names) != stored:
            self.store.update(run.id, **names)
        return run.with_(**names)

    def _add(self, slot: CaseSeed, previous: RunRecord | None) -> RunRecord:
        spec = replace(self.target.specs[slot[0]], seed=slot[1], diff_blob=self._diff_blob)
        is_retry = previous and not previous.succeeded and previous.spec.version == spec.version
        earlier = self.ended(previous) if previous and is_retry else None
        environment_hash = self.target.environment_hash if self.tags else None
        return self.store.add(
            spec,
            list(dict.fromkeys([*self.all_tags, *(earlier.tags if earlier else [])])),
            fingerprint=replace(self.fingerprint, hardware={}, environment_hash=environment_hash),
            scoring=self.scoring[slot[0]],
            attempt=earlier.attempt + 1 if earlier else 1,
        )

    @functools.cached_property
    def _diff_blob(self) -> str | None:
        diff = redaction.redact(self.checkout.snapshot.diff)
        return self.store.put_blob(os.fsencode(diff)) if diff else None

    def job(self, run: RunRecord, threads: int, companions: list[str]) -> Job:
        checkout, folder = self.checkout, self.store.folder(run.id)
        checkout.prepare()
        case, work = self.cases[run.case], checkout.home / "work"
        run_dir = folder / BATCH_FOLDER if case.trains_in_batches else folder
        self.started |= {run.id, *companions}
        roots = [str(work / root) for root in checkout.import_roots]
        search_path = [*roots, (os.environ | self.suite.variables).get("PYTHONPATH")]
        env = {
            **checkout.environment.variables,
            "CURVEDIFF_RUN_DIR": str(run_dir),
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "PYTHONUNBUFFERED": "1",
            **self.tracking.variables(run, self.tags, run_dir),
        }
        argv = case.argv(run.seed, str(run_dir))
        return Job(
            store=str(self.store.root),
            run_id=run.id,
            # An env id that happens to be a file's name is still an env id.
            argv=[word if word == case.env_id else checkout.relocate(word, work) for word in argv],
            env=env,
            home=str(checkout.home),
            outside_scripts=checkout.outside_scripts,
            timeout=self.suite.timeout,
            threads=threads,
            companions=companions if case.trains_in_batches else None,
            variables=self._variables,
            secrets=redaction.learn({}),
            lines=self.lines.get(run.case, {}),
        )

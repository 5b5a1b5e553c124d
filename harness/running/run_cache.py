"""Read the stored runs that one version might reuse, and memoize what is costly to compute."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.base.metrics import MetricChoice
from harness.base.runs import Side
from harness.judging.evidence import sort_runs
from harness.judging.sameness import equal, likeness, within_spread
from harness.judging.scores import final_score
from harness.planning.reuse import VERIFICATION_SEEDS, Candidate, Reruns, Selection
from harness.running.version import Version
from harness.sources.choice import choose_curves, read_curves
from harness.sources.options import ReadOptions
from harness.sources.stored import side_from_attempts, with_logs_read
from harness.store.record import FingerprintMismatch, Inputs, RunRecord
from harness.store.trace import Trace
from harness.workspace.machine import may_affect_run


class RunCache:
    """A read-only view of the run store for one version. It decides nothing and writes nothing."""

    def __init__(self, version: Version, includes_other_commits: bool, started: set[str]) -> None:
        self.version, self.checkout, self.store = version, version.checkout, version.checkout.store
        self.includes_other_commits = includes_other_commits
        self.started = started  # the ids of the runs that this command has started
        self.repeats: dict[tuple[str, str], bool] = {}  # by the ids of a stored run and its rerun
        self.within_spread: dict[Reruns, bool] = {}
        self.trace = functools.cache(lambda name: Trace.named(name, self.store))
        self._finished: dict[str, RunRecord] = {}  # by id, as `adapted` returned them
        self._other_commits: list[RunRecord] | None = None
        self._mismatches: dict[tuple[str, bool], tuple[FingerprintMismatch, ...]] = {}
        self._scores: dict[str, float] = {}
        self._file_state = functools.cache(self.checkout.file_state)

    def records(self) -> list[RunRecord]:
        """Return the stored runs of this version's commands, whatever their fingerprints."""
        return list(filter(None, map(self.adapted, self._stored())))

    def refresh(self) -> None:
        """Forget the list of other commits' runs, which `gc` may have changed since it was read."""
        self._other_commits = None

    def adapted(self, stored: RunRecord) -> RunRecord | None:
        """Return a run with this suite's case name and scoring, or None if it fits no case."""
        run = stored.in_case_among(self.checkout.cases.values())
        if not run:
            return None
        if run.id in self._finished:
            return self._finished[run.id].with_(tags=run.tags, uploaded=run.uploaded)
        scoring = self.version.scoring[run.case]
        run = with_logs_read(self.store.folder(run.id), run.with_(scoring=scoring))
        if stored.status == "finished":
            self._finished[run.id] = run
        return run

    def traces(self, runs: Iterable[RunRecord]) -> list[Trace]:
        """Return the distinct traces of those runs that ran exactly this version's code."""
        code_hash = self.checkout.code_hash
        names = dict.fromkeys(r.fingerprint.trace for r in runs if r.spec.code_hash == code_hash)
        return list(filter(None, map(self.trace, names)))

    def side(self, records: Iterable[RunRecord]) -> Side:
        """Return these runs as one side of a comparison, without reading their curves yet."""
        options = ReadOptions(cache=self.store.cache)
        side = side_from_attempts(self.store, self.version.label, list(records), options)
        return replace(side, findings=[], policy=self.version.policy)

    def final_scores(self, selection: Selection) -> dict[str, float]:
        """Return the final score, by run id, of each run that is selected or may still be.

        The score is that of the case's first metric that is not a timing. Higher is better.
        """
        promising = [
            candidate
            for candidate in selection.candidates
            if candidate is selection.worth_testing(candidate.case)
            or not candidate.is_of_other_code
        ]
        runs = [*selection.runs.values(), *(run for c in promising for run in c.runs.values())]
        for run in runs:
            if run.succeeded and run.id not in self._scores:
                self._scores[run.id] = self._final_score(run)
        return self._scores

    def mismatches(self, run: RunRecord) -> tuple[FingerprintMismatch, ...]:
        """Return the ways in which a run's fingerprint differs from that of a run started now."""
        key = repr(run.fingerprint), run.status == "finished"
        if key not in self._mismatches:
            self._mismatches[key] = self._compare_fingerprint(run)
        ran_locally = run.handle is None and run.outcome.started
        if ran_locally and self.checkout.suite.executor != "local":
            return (*self._mismatches[key], FingerprintMismatch("hardware", "executor"))
        return self._mismatches[key]

    def compare_reruns(self, candidate: Candidate, records: Sequence[RunRecord]) -> None:
        """Fill in `repeats` and `within_spread` for the seeds of a candidate that ran again."""
        by_id = {run.id: run for run in records}
        for pair in candidate.reruns:
            if pair not in self.repeats:
                self.repeats[pair] = self.is_repeat(by_id[pair[0]], by_id[pair[1]])
        reruns = [by_id[rerun_id] for _, rerun_id in candidate.reruns]
        if (
            candidate.may_be_kept
            and candidate.within_spread is None
            and len(reruns) >= VERIFICATION_SEEDS
            and not all(self.repeats[pair] for pair in candidate.reruns)
        ):
            self.within_spread[candidate.reruns] = self._score_within_spread(candidate, reruns)

    def is_repeat(self, first: RunRecord, second: RunRecord, even_if_flat: bool = False) -> bool:
        """Return whether two runs logged exactly the same values, apart from timings.

        Constant curves would be equal in any case, so they count only with `even_if_flat`.
        """
        sides = choose_curves(self.side([first]), self.side([second]), MetricChoice())
        old, new = (side.runs[0] for side in sides)
        scored = [metric.key for metric in sides[1].metrics[new.case] if not metric.timing]
        in_both = old.curves.keys() & new.curves.keys()
        if not all(key in in_both and equal(old.curves[key], new.curves[key]) for key in scored):
            return False
        differing, is_informative = likeness(
            *(replace(run, all_curves=run.series(None)) for run in (old, new))
        )
        return not differing and (is_informative or even_if_flat)

    def _stored(self) -> list[RunRecord]:
        if self.version.tags:
            return self.store.tagged(self.version.tags[0])
        if self.includes_other_commits and self._other_commits is None:
            env_ids = dict.fromkeys(case.env_id for case in self.checkout.cases.values())
            self._other_commits = [run for env_id in env_ids for run in self.store.of_env(env_id)]
        tree_hash = str(self.checkout.snapshot.tree_hash)
        same_code = self.store.of_tree(tree_hash, self.checkout.code_hash)
        return list({run.id: run for run in (*(self._other_commits or ()), *same_code)}.values())

    def _final_score(self, run: RunRecord) -> float:
        side = self.side([run])
        side = read_curves(side, side.metrics)
        metric = min(side.metrics[run.case], key=lambda metric: metric.timing)
        for curve in sort_runs(side.runs, metric.key).good.values():
            # Break ties, as at a task's maximum score, in favour of the run that learned sooner.
            score = final_score(curve, curve.steps[0], curve.steps[-1]) + 1e-9 * curve.values.mean()
            return metric.sign * score
        return -math.inf

    def _score_within_spread(self, candidate: Candidate, reruns: list[RunRecord]) -> bool:
        sides = self.side(candidate.runs.values()), self.side(reruns)
        old, new = choose_curves(*sides, MetricChoice())
        metric_pairs = zip(old.metrics[candidate.case], new.metrics[candidate.case], strict=True)
        return all(
            within_spread(
                sort_runs(old.runs, old_metric.key).good, sort_runs(new.runs, new_metric.key).good
            )
            for old_metric, new_metric in metric_pairs
            if not new_metric.timing
        )

    def _compare_fingerprint(self, run: RunRecord) -> tuple[FingerprintMismatch, ...]:
        trace = self.trace(run.fingerprint.trace)
        mismatches = run.fingerprint.differences(self.version.fingerprint, self._inputs(trace))
        if run.status == "finished" and not (trace and trace.is_complete):
            mismatches.append(FingerprintMismatch("untraced"))
        syntax = trace.syntax if trace else {}
        return tuple(
            mismatch._replace(is_cosmetic=True)
            if mismatch.name in syntax
            and syntax[mismatch.name] == self.checkout.syntax_hash(mismatch.name)
            else mismatch
            for mismatch in mismatches
        )

    def _inputs(self, trace: Trace | None) -> tuple[Inputs, Inputs]:
        """Return the files and variables that a run read: as they were then, and are now."""
        if not trace:
            return {}, {}
        variables = self.version.variables
        relevant = {name for name in variables if may_affect_run(name, trace.every_variable)}
        names = (trace.variables.keys() | relevant) - self.checkout.suite.variables.keys()
        recorded = replace(trace, variables={name: trace.variables.get(name) for name in names})
        current = replace(
            trace,
            variables={name: variables.get(name) for name in names},
            files={name: self._file_state(name) for name in trace.files},
        )
        return recorded.inputs, current.inputs

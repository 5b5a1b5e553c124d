"""Run a suite on two versions of the code, for no more seeds than the answer needs."""

import dataclasses
import fnmatch
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.checkout import Checkout, checked_out
from harness.errors import counted, listing
from harness.executors.local import local_workers
from harness.files import file_hash
from harness.git import Repository
from harness.launch import Progress, run_sweeps
from harness.manifest import latest_attempts
from harness.results import Comparison
from harness.rounds import Round, SeedCounts, looks, play_rounds
from harness.runs import Side
from harness.sources.options import ReadOptions
from harness.sources.stored import side_from_attempts
from harness.store import Store
from harness.suite import Suite
from harness.sweep import Slot, Sweep
from harness.tracking import Tracking

DEPENDENCY_FILES = (
    *("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "constraints*.txt"),
    *("environment*.y*ml", "Pipfile", "*.lock", "pylock*.toml"),
)


@dataclass
class Checker:
    """Compares checkouts in rounds. One time budget covers all of its comparisons."""

    progress: Progress
    on_round: Callable[[Round], None]
    max_seeds: int = 20
    minutes: float | None = None
    tracking: Tracking = field(default_factory=Tracking)

    def __post_init__(self) -> None:
        looks(self.max_seeds)
        self.deadline = time.monotonic() + (math.inf if self.minutes is None else 60 * self.minutes)

    def compare(
        self, base: Checkout, head: Checkout, env_ids: list[str], first_seed: int
    ) -> Comparison:
        head.suite.require_placeholders(several_seeds=self.max_seeds > 1)
        base_tracking = dataclasses.replace(self.tracking, pull_request=None)
        sweeps = [
            Sweep(base, tracking=base_tracking, same_conditions=True),
            Sweep(head, tracking=self.tracking, same_conditions=True),
        ]
        filled: set[Slot] = set()
        sides: list[Side] = []
        known_failures = {
            (env_id, seed)
            for sweep in sweeps
            for (env_id, seed), run in latest_attempts(sweep.attempts()).items()
            if run.failure and env_id in env_ids and 0 <= seed - first_seed < self.max_seeds
        }

        def missing(seeds: SeedCounts) -> list[Slot]:
            wanted = ((e, first_seed + i) for e, count in seeds.items() for i in range(count))
            return sorted((slot for slot in wanted if slot not in filled), key=lambda s: s[1])

        def get_sides(seeds: SeedCounts) -> tuple[Side, Side]:
            # A seed of this code that is known to fail is tried too, lest the others hide it.
            slots = list(dict.fromkeys([*missing(seeds), *sorted(known_failures - filled)]))
            run_sweeps(sweeps, slots, self.progress)
            filled.update(slots)
            sides[:] = (_side(sweep, filled) for sweep in sweeps)
            return sides[0], sides[1]

        for round_ in play_rounds(get_sides, env_ids, head.suite.margin, self.max_seeds):
            self.on_round(round_)
            if round_.upcoming and not self._has_time_for(sweeps, missing(round_.upcoming)):
                break

        notes = [_how_it_ended(round_, self.max_seeds), *_dependency_notes(base, head)]
        comparison = round_.comparison
        head.store.record_check(sides[0].work, sides[1].work, comparison.verdict)
        return dataclasses.replace(comparison, notes=[*comparison.notes, *notes])

    def _has_time_for(self, sweeps: list[Sweep], slots: list[Slot]) -> bool:
        if self.deadline == math.inf:
            return True
        stored = [latest_attempts(sweep.attempts()) for sweep in sweeps]
        new = sum(slot not in runs or not runs[slot].succeeded for runs in stored for slot in slots)
        if not new:
            return True
        seconds = [run.seconds for runs in stored for run in runs.values() if run.seconds] or [0]
        suite = sweeps[0].suite
        on_slurm = suite.executor == "slurm"
        at_once = (suite.slurm.max_parallel or new) if on_slurm else local_workers(suite)
        return (
            time.monotonic() + statistics.fmean(seconds) * math.ceil(new / at_once) <= self.deadline
        )


def check(suite: Suite, store: Store, base: str, head: str | None, checker: Checker) -> Comparison:
    """`head` is a ref, or None for the working tree. The one suite defines both sides' work."""
    Repository.required("check")
    with checked_out(suite, store, base) as before, checked_out(suite, store, head) as after:
        return checker.compare(before, after, suite.env_ids, suite.start_seed)


def _side(sweep: Sweep, slots: set[Slot]) -> Side:
    attempts = [run for run in sweep.attempts() if (run.env_id, run.seed) in slots]
    options = ReadOptions(sweep.suite.metric, sweep.suite.step_key, cache=sweep.store.cache)
    return side_from_attempts(sweep.store, sweep.label, attempts, options)


def _how_it_ended(last: Round, max_seeds: int) -> str:
    runs = counted(2 * sum(last.seeds.values()), "run")
    text = f"`check` used {runs} in {counted(last.number, 'round')}"
    if last.upcoming:
        return f"{text}, and stopped at its time budget. The same command goes on from here."
    if last.comparison.verdict == "inconclusive" and max(last.seeds.values()) == max_seeds:
        return f"{text}, and stopped at --max-seeds {max_seeds}."
    return f"{text}."


def _dependency_notes(base: Checkout, head: Checkout) -> list[str]:
    if base.snapshot.code == head.snapshot.code:
        return ["The base and the head are the same code, so they share their runs."]
    changed = [
        name
        for name in sorted({*base.snapshot.files, *head.snapshot.files})
        if any(
            fnmatch.fnmatch(Path(name).name, p) or fnmatch.fnmatch(name, p)
            for p in DEPENDENCY_FILES
        )
        and file_hash(base.snapshot.folder / name) != file_hash(head.snapshot.folder / name)
    ]
    if not changed or head.suite.setup:
        return []
    return [
        f"Dependency files differ ({listing(changed)}), but the suite has no `setup` command, so "
        "both sides ran with the packages installed now. A change of dependencies was not tested."
    ]

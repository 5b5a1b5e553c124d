"""Finds the hunk that causes a difference, by running the base against parts of the change."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from harness.base.errors import UserError
from harness.base.text import counted
from harness.diagnosis.cause import OutOfTime, Search
from harness.diagnosis.changes import Change
from harness.diagnosis.hunks import Diff, FileContents, Hunk
from harness.diagnosis.untested import start_alike
from harness.judging.computation import Divergence
from harness.probe.lockstep.protocol import Plan
from harness.running.driver import Progress
from harness.running.pairs import Pair, PairRun
from harness.running.sweep import Sweep
from harness.running.version import Version
from harness.workspace.checkout import checked_out
from harness.workspace.snapshot import Snapshot

# The search may take this long, or as long as this many pairs took to find the difference.
SEARCH_SECONDS, SEARCH_PAIRS = 120, 8
# Stands for all that differs outside the files: arguments, variables and the Python.
SETTINGS = Hunk("", range(0), range(0), block=-1)
SETTINGS_PLACE = "the command, its variables or its Python"
MAX_CANDIDATES = 50


class CauseFinder:
    """`run` runs a pair, and `shows_difference` says whether it has the one to be explained."""

    def __init__(
        self,
        original: PairRun,
        change: Change,
        plan: Plan | None,
        run: Callable[[Pair], PairRun],
        shows_difference: Callable[[PairRun], bool],
    ) -> None:
        self.original, self.change, self.plan = original, change, plan
        self.run, self.shows_difference = run, shows_difference
        self.base, self.head = original.pair.base, original.pair.head
        self.deadline, self.ran_out_of_time = math.inf, False
        traces = [trace for side in original.traces for trace in side]
        self.files_read = {name for trace in traces for name in trace.files}
        snapshots = self.base.checkout.snapshot, self.head.checkout.snapshot
        names = (
            n for n in change.files if n in self.files_read or not self.head.checkout.is_ignored(n)
        )
        self.diff = Diff({n: FileContents(*(_content(s, n) for s in snapshots)) for n in names})

    def locate(
        self, divergence: Divergence, pair_seconds: float, deadline: float, progress: Progress
    ) -> Divergence:
        """Add the confirmed place to a divergence, or else the places that are left."""
        hunks = list(self.diff.hunks)
        if not start_alike(self.base.checkout, self.head.checkout):
            hunks.append(SETTINGS)
        if len(hunks) > 1:
            seconds = max(SEARCH_SECONDS, SEARCH_PAIRS * pair_seconds)
            self.deadline = min(deadline, time.monotonic() + seconds)
            progress.say(
                f"Bisecting {counted(len(hunks), 'hunk')} for the cause, for up to "
                f"{max(0, math.ceil(self.deadline - time.monotonic()))} s."
            )
            search = Search(hunks, self._experiment, self.diff.with_requirements)
            hunks = search.run(likely=list(filter(self._may_have_run, hunks)))
            hunks = self._trimmed(hunks)
        suspects = [h for h in hunks if h is SETTINGS or not self.diff.only_imports_or_renames(h)]
        suspects = suspects or hunks
        # Several hunks of one block are one edit only if none can be left out.
        is_one_edit = len({hunk.block for hunk in suspects}) == 1 and not self.ran_out_of_time
        if SETTINGS not in suspects and (len(suspects) == 1 or is_one_edit):
            place = self.diff.place(next((hunk for hunk in suspects if hunk.new), suspects[0]))
            return replace(divergence, confirmed=True, **place._asdict())
        suspects.sort(key=lambda hunk: not self._may_have_run(hunk))
        places = (SETTINGS_PLACE if h is SETTINGS else self.diff.place(h).where for h in suspects)
        return replace(divergence, candidates=list(dict.fromkeys(places))[:MAX_CANDIDATES])

    def _trimmed(self, hunks: list[Hunk]) -> list[Hunk]:
        """Drop a single hunk's first statements for as long as the difference stays the same.

        A harmless edit and a bug on adjacent lines can make one hunk, and its first line is named.
        """
        with contextlib.suppress(OutOfTime):
            while len(hunks) == 1 and hunks[0] is not SETTINGS:
                rest = self.diff.without_first_statement(hunks[0])
                if not rest or not self._experiment(frozenset([rest])):
                    break
                hunks = [rest]
        return hunks

    def _may_have_run(self, hunk: Hunk) -> bool:
        """This only orders the experiments, so a wrong answer costs time and nothing else."""
        if hunk is SETTINGS:
            return True
        if hunk.file not in self.files_read:
            return False
        difference = self.original.difference
        if not difference or any(trace.was_sampled for trace in self.original.traces[1]):
            return True
        watched = [
            first
            for first, last in self.change.lines.get(hunk.file, ())
            if first <= hunk.new.stop and hunk.new.start < last
        ]
        reached = set(difference.reached_lines)
        return not watched or any((hunk.file, line) in reached for line in watched)

    def _experiment(self, hunks: frozenset[Hunk]) -> bool:
        if not self.diff.is_valid(hunks - {SETTINGS}):
            return False
        self._check_time()
        try:
            with self._base_with(hunks) as variant:
                timeout = max(1, self.deadline - time.monotonic())
                pair_run = self.run(
                    Pair(self.base, variant, self.original.pair.slot, self.plan, timeout)
                )
        except UserError:  # the suite's `setup` fails on this combination
            return False
        if pair_run.has_failed:
            self._check_time()
        return not pair_run.has_failed and self.shows_difference(pair_run)

    def _check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            self.ran_out_of_time = True
            raise OutOfTime

    @contextlib.contextmanager
    def _base_with(self, hunks: frozenset[Hunk]) -> Iterator[Sweep]:
        """Check out the base once more, and apply these hunks to that copy."""
        suite = self.head.suite if SETTINGS in hunks else self.base.suite
        head = self.head.checkout.snapshot
        with checked_out(suite, self.base.store, self.base.checkout.snapshot.commit) as checkout:
            snapshot = checkout.snapshot
            for name, content in self.diff.apply(hunks - {SETTINGS}).items():
                path = snapshot.folder / name
                if not path.parent.resolve().is_relative_to(snapshot.folder.resolve()):
                    raise UserError(f"{name} is behind a link.")
                with contextlib.suppress(OSError):
                    path.unlink()  # it may be a link to one of the user's files
                snapshot.files.pop(name, None)
                if content is not None and not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                    shutil.copymode(head.folder / name, path)
                    snapshot.files[name] = head.files[name]
            yield Sweep.of(Version.of(checkout, self.base.version.tracking))


def _content(snapshot: Snapshot, name: str) -> bytes | None:
    path = snapshot.folder / name
    return path.read_bytes() if name in snapshot.files and path.is_file() else None

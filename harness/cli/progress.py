"""Show the progress of runs: a live bar in a terminal, and plain lines anywhere else."""

import time
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.base import redaction
from harness.base.runs import log_tail
from harness.base.text import counted, duration
from harness.judging.computation import Computation
from harness.judging.result import Result
from harness.running.driver import Progress
from harness.store.record import RunRecord
from harness.store.store import Store
from harness.store.trace import logs_elsewhere

# The most running runs whose latest output is shown.
SHOWN_RUNNING = 8
# The exit status if a run fails.
RUN_FAILED = 4


class SweepProgress(Progress):
    """Prints the events of a sweep to the console, with secrets redacted."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.console = Console(markup=False, highlight=False, emoji=False)
        # The launcher forks, which is not safe while a refresh thread is running.
        self.live = Live(console=self.console, auto_refresh=False, transient=True)
        self.total = self.done = 0
        self.warned: set[str] = set()
        self.started, self.last_drawn = time.monotonic(), 0.0

    def __enter__(self) -> "SweepProgress":
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def say(self, message: str, style: str = "") -> None:
        self.console.print(redaction.redact(message), style=style, soft_wrap=True)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            self.say(message, "yellow")

    def judged(self, round_number: int, result: Result) -> None:
        self.say(f"Round {round_number}: {result.verdict}", "bold")
        for row in result.rows:
            change = f", {row.change}" if row.change and row.verdict != "identical" else ""
            seeds = f"{len(row.before.good)} and {len(row.after.good)} seeds"
            self.say(f"  {row.name} {row.verdict} at {seeds}{change}")

    def followed(self, computation: Computation) -> None:
        (case, seed), status = (
            computation.slots[0],
            "broken" if computation.is_broken else computation.status,
        )
        self.say(f"  {case} seed {seed}: {status}, after {counted(computation.updates, 'update')}")

    def planned(self, label: str, to_run: int, reused: int) -> None:
        if self.done == self.total:
            self.total = self.done = 0
            self.started = time.monotonic()
        self.total += to_run
        self.say(
            f"{label}: {counted(to_run, 'run')} to do"
            + (f", {reused:,} already done" if reused else "")
        )

    def ended(self, run: RunRecord, retried: bool) -> None:
        self.done += not retried
        name = f"[{self.done}/{self.total}] {run.tags[-1]}: {run.case} seed {run.seed}"
        if not run.failure:
            self.say(f"{name} {run.outcome.reason or f'finished in {time_taken(run)}'}")
            return
        self.say(f"{name} {run.failure}{'; trying again' if retried else ''}", "red")
        folder = self.store.folder(run.id)
        for line in log_tail(folder):
            self.say(f"    | {line}", "dim")
        if run.status == "finished" and (elsewhere := logs_elsewhere(run, self.store)):
            self.say(
                f"    It wrote {elsewhere[0]}, outside its own folder. Make the script log below "
                f"its working directory, or to {{run_dir}}."
            )
        elif run.status == "finished":
            self.say("    Name its metric with --metric.")
        for log in filter(Path.exists, sorted(folder.glob("*.log"))):
            self.say(f"    The whole log: {log}")

    def running(self, runs: list[RunRecord]) -> None:
        now = time.monotonic()
        if not self.live.is_started or now - self.last_drawn < 0.15:
            return
        self.last_drawn = now
        elapsed = now - self.started
        status = f"{self.done}/{self.total} runs, {duration(elapsed)}"
        if self.done:
            status += f", about {duration(elapsed * (self.total / self.done - 1))} left"
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(self.total, self.done, width=30), Text(status))
        lines = map(self._latest_output, runs[:SHOWN_RUNNING])
        self.live.update(Group(bar, *lines), refresh=True)

    def _latest_output(self, run: RunRecord) -> Text:
        """Return a one-line display of the last thing that a run printed."""
        last_line = "".join(log_tail(self.store.folder(run.id), 1))
        line = redaction.redact(f"  {run.case} seed {run.seed}: {last_line}")
        return Text(line, "dim", no_wrap=True, overflow="ellipsis")


def report_failures(failed: int) -> int:
    """Print how many runs failed, if any, and return the exit status."""
    if failed:
        print(f"{failed:,} failed or stopped. Repeat the command to run only those again.")
    return RUN_FAILED if failed else 0


def time_taken(run: RunRecord) -> str:
    return "" if run.seconds is None else duration(run.seconds)


def print_table(rows: list[list[str]]) -> None:
    """Print aligned columns. Cells are never wrapped or cut, so they can be copied and searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )

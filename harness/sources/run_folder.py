"""What a launched run left in its folder."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.base import UserError, usual_return
from harness.sources.formats.known import PRINTED, LogFile
from harness.sources.formats.log import Question, StepQuestion
from harness.sources.formats.names import LIKE_A_RETURN
from harness.sources.logs import RunLogs, find_logs
from harness.sources.options import ReadOptions
from harness.sources.settings import (
    Settings,
    as_flags,
    settings_in_run,
)
from harness.store import Manifest


def _files(folder: Path, options: ReadOptions) -> list[LogFile]:
    printed = [LogFile(folder / "output.log", PRINTED)] if options.log_pattern else []
    return find_logs(folder) + printed


def stored_series(folder: Path, run: Manifest, options: ReadOptions | None = None) -> RunLogs:
    """Read as the run's suite said, where the options say nothing."""
    options = options or ReadOptions()
    options = replace(
        options,
        step_key=options.step_key or run.step_key,
        restarts=options.restarts or run.restarts,
        log_pattern=options.log_pattern or run.log_pattern,
    )
    key = run.scored_by[0].key
    if options.log_pattern:  # what was printed is the first metric, unless a log file has that
        is_logged = key and key in RunLogs(find_logs(folder), options)(None).logged
        options = replace(options, printed_as="value" if is_logged else key)
    return RunLogs(_files(folder, options), options)


def logged_keys(folder: Path, run: Manifest) -> list[str]:
    """Raises if something that is scored cannot be read. A question can wait for a verdict."""
    series = stored_series(folder, run)
    everything = series(None)
    logged = set(everything.logged)
    for metric in run.scored_by:
        key = metric.key or usual_return(everything.logged) or ""
        with contextlib.suppress(Question):
            logged |= set(series([key]))  # also as the suite spells it
        if key not in logged and everything.unread:
            raise UserError(everything.unread[0])
    return sorted(logged)


def read_config(folder: Path, seed: int = -1, with_logs: bool = True) -> Settings:
    """The run's settings, without those that only name it."""
    found = settings_in_run(folder, find_logs(folder) if with_logs else ())
    return as_flags(found, folder, seed)


class Survey(NamedTuple):
    files: list[Path]  # relative to the run's folder
    keys: list[str]
    return_key: str | None  # what is scored if the suite names no metric
    return_candidates: list[str]
    step_candidates: list[str]  # if the suite must name one
    problems: list[str]
    points: int = 0  # of the metric, or the return
    last_step: float | None = None


def survey_run(
    folder: Path, options: ReadOptions | None = None, metric: str | None = None
) -> Survey:
    """What a suite needs to know of a script's logs. Bad logs raise nothing."""
    options = options or ReadOptions()
    files = _files(folder, options)
    curves = RunLogs(files, options)(None)
    keys, usual = sorted(curves.logged), usual_return(curves.logged)
    alike = sorted(filter(LIKE_A_RETURN.search, keys), key=len)
    candidates = list(dict.fromkeys(filter(None, [usual, *alike])))
    key = metric or next(iter(candidates), "")
    problem, origin = curves.problems.get(key), curves.origins.get(key)
    steps = list(problem.candidates) if isinstance(problem, StepQuestion) else []
    return Survey(
        [file.path.relative_to(folder) for file in files],
        keys,
        usual,
        candidates,
        steps,
        curves.unread + ([str(problem)] if problem and not steps else []),
        len(curves[key].steps) if origin else 0,
        float(curves[key].steps[-1]) if origin else None,
    )

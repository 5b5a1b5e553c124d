"""Builds a side from runs on a Weights & Biases server, within a deadline.

A `wandb_run` in this module is a run object of W&B's client, as opposed to curvediff's `Run`.
"""

import contextlib
import functools
import json
import os
import queue
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import numpy as np

from harness.base.cases import case_name
from harness.base.errors import UserError, require_wandb
from harness.base.findings import Finding, InputLeftOut, SeveralCommits
from harness.base.runs import Curve, Run, Side, command_tag, require_one_experiment, short_tag
from harness.base.text import counted, listing, nearest
from harness.sources.formats.common import STEP_KEYS, matching_columns
from harness.sources.logs import SPEED_KEYS, cached, read_logs
from harness.sources.options import ReadOptions, with_filter
from harness.sources.settings import comparable_settings, flattened

SCHEME = "wandb://"
MAX_RUNS = 5_000
RUNS_PER_PAGE = 50
ROWS_PER_PAGE = 10_000
THREADS = 8
OPTIONAL_READ_SHARE = 0.1  # The share of the deadline allowed for one run's unscored series.
UNFINISHED_STATES = ("running", "pending", "preempting")
TENSORBOARD_STEP = "global_step"  # The key under which W&B stores the step of synced events.
MAX_EVENT_BYTES = 256 * 2**20  # Larger event files hold media, and are not worth the download.
MAX_CELLS = 2_000_000  # The limit on rows times keys, for reading all the keys of a history.

T = TypeVar("T")
CurvesByKey = Mapping[str, Curve]


@dataclass
class WandbQuery:
    """The project, filters and options in a `wandb://` address."""

    project: str  # ENTITY/PROJECT
    tags: list[str] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)
    env_key: str = "env_id"
    seed_key: str = "seed"
    exp_key: str = "exp_name"
    deadline: float = 300  # In seconds.

    @classmethod
    def parse(cls, url: str) -> "WandbQuery":
        """Parse `wandb://ENTITY/PROJECT?OPTION=VALUE&...`, and raise if an option is invalid."""
        project, _, query_text = url.removeprefix(SCHEME).partition("?")
        query = cls(project.strip("/"))
        if query.project.count("/") != 1:
            raise UserError(f"{url} names no project. Write wandb://ENTITY/PROJECT?tag=TAG")
        for pair in filter(None, query_text.split("&")):
            # `parse_qs` is not used, because it would turn a + in a tag into a space.
            key, _, value = map(unquote, pair.partition("="))
            if not value:
                raise UserError(f"{url} gives no value for {key!r}. Write {key}=VALUE.")
            if key == "tag":
                query.tags.append(short_tag(value))
            elif key.startswith("config."):
                query.config[key] = value
            elif key in ("env_key", "seed_key", "exp_key"):
                setattr(query, key, value)
            elif key == "deadline":
                if not value.replace(".", "", 1).isdigit():
                    raise UserError(f"{url}: deadline must be a number of seconds.")
                query.deadline = float(value)
            else:
                valid = ("tag", "env_key", "seed_key", "exp_key", "deadline", f"config.{key}")
                raise UserError(
                    f"{url} has the unknown option {key!r}. Did you mean {nearest(key, valid)}?"
                )
        return query

    def filters(self) -> dict[str, Any]:
        """Return the tags and settings as a filter for W&B's API."""
        # Each tag is a condition of its own, because `$all` has made the server answer HTTP 500.
        conditions: list[dict[str, Any]] = [{"tags": tag} for tag in self.tags]
        for key, text in self.config.items():
            value = text
            with contextlib.suppress(ValueError):
                value = json.loads(text.lower() if text in ("True", "False") else text)
            conditions.append({key: value})
        return {"$and": conditions} if conditions else {}


class RunKey(NamedTuple):
    """The command, environment and seed that identify a run within a side."""

    command_name: str
    env_id: str
    seed: int

    @property
    def case(self) -> str:
        return case_name(self.command_name, self.env_id)


def side_from_wandb(url: str, options: ReadOptions) -> Side:
    """Return the side that a `wandb://` address selects. Histories are downloaded on demand."""
    require_wandb(url)
    query = WandbQuery.parse(url)
    (wandb_runs,) = _map_with_deadline(url, query.deadline, _list_runs, [query])
    if options.command:
        wandb_runs = [run for run in wandb_runs if _matches_command(run, options.command)]
    chosen, findings = _choose_runs(wandb_runs, query, url)
    map_briefly = functools.partial(_map_with_deadline, url, query.deadline * OPTIONAL_READ_SHARE)
    runs = [_to_run(wandb_run, key, options, map_briefly) for key, wandb_run in chosen.items()]
    each_run = functools.partial(_map_with_deadline, url, query.deadline)
    return Side(url, runs, findings=findings, each_run=each_run)


# Choosing one run for each seed


def _choose_runs(
    wandb_runs: list[Any], query: WandbQuery, url: str
) -> tuple[dict[RunKey, Any], list[Finding]]:
    """Return one run for each seed, and findings on those left out. The input is oldest first."""
    if not wandb_runs:
        raise UserError(f"No runs match {url}. Check the tags and filters in W&B's run table.")
    keyed_runs = [(_run_key(run, query), run) for run in wandb_runs]
    _require_one_experiment_each(keyed_runs, query, url)

    superseded = _superseded_sweeps(keyed_runs)
    attempts: dict[RunKey, list[Any]] = defaultdict(list)
    for key, run in keyed_runs:
        if _sweep_hash(run) not in superseded:
            attempts[key].append(run)
    chosen = {key: _preferred_attempt(runs) for key, runs in attempts.items()}

    findings: list[Finding] = []
    if outdated := [run for run in wandb_runs if _sweep_hash(run) in superseded]:
        groups = listing(dict.fromkeys(run.group for run in outdated))
        description = f"{counted(len(outdated), 'run')} of earlier sweeps ({groups})"
        findings.append(InputLeftOut(url, description))
    repeats = [
        f"{key.case} seed {key.seed} ({run.id}, {run.state})"
        for key, runs in attempts.items()
        for run in runs
        if run is not chosen[key]
    ]
    if repeats:
        description = f"{counted(len(repeats), 'run')} of a repeated seed: {listing(repeats)}"
        findings.append(InputLeftOut(url, description))
    commits = {commit[:7] for run in chosen.values() if (commit := _commit(run))}
    if len(commits) > 1:
        findings.append(SeveralCommits(side=url, commits=sorted(commits)))
    return chosen, findings


def _command_name(wandb_run: Any) -> str:
    """Return the NAME of the run's `command:NAME` tag, or an empty string."""
    prefix = command_tag("")
    return next((tag.removeprefix(prefix) for tag in wandb_run.tags if tag.startswith(prefix)), "")


def _matches_command(wandb_run: Any, text: str) -> bool:
    """Return whether --command selects a run. A run that records no command is always selected."""
    name = _command_name(wandb_run)
    return name == text if name else text in wandb_run.config.get("curvediff_command", text)


def _run_key(wandb_run: Any, query: WandbQuery) -> RunKey:
    """Return a run's command, environment and seed, and raise if its config lacks the last two."""
    config = dict(flattened(wandb_run.config))
    env_id, seed = config.get(query.env_key), str(config.get(query.seed_key))
    if env_id is None or not seed.removeprefix("-").isdigit():
        option = "env_key" if env_id is None else "seed_key"
        available = listing(sorted(wandb_run.config), 40) or "none"
        raise UserError(
            f"The W&B run {wandb_run.name} has no usable {getattr(query, option)!r} in its config. "
            f"Name the right key with &{option}=KEY. The config's keys are: {available}."
        )
    return RunKey(_command_name(wandb_run), str(env_id), int(seed))


def _require_one_experiment_each(
    keyed_runs: list[tuple[RunKey, Any]], query: WandbQuery, url: str
) -> None:
    """Raise if one command's runs differ in experiment name, or one case's in command line."""
    for name in {key.command_name for key, _ in keyed_runs}:
        command_runs = [(key.case, run) for key, run in keyed_runs if key.command_name == name]
        cases = sorted({case for case, _ in command_runs})
        configs = (dict(flattened(run.config)) for _, run in command_runs)
        experiments = sorted(str(config.get(query.exp_key)) for config in configs)
        advice = f"Pick one, as in {with_filter(url, f'config.{query.exp_key}', experiments[0])}."
        require_one_experiment(url, listing(cases), experiments, advice)
        for case in cases:
            case_runs = (run for run_case, run in command_runs if run_case == case)
            commands = filter(None, (run.config.get("curvediff_command") for run in case_runs))
            advice = "Add the sweep's name with &tag=NAME."
            require_one_experiment(url, case, sorted(commands), advice)


def _superseded_sweeps(keyed_runs: list[tuple[RunKey, Any]]) -> set[str]:
    """Return the hashes of the sweeps that a newer sweep replaces.

    A tag such as `pr-12` gains a sweep with each push, and the user means the newest.
    """
    sweeps = [(key, sweep) for key, run in keyed_runs if (sweep := _sweep_hash(run))]
    newest_of_case = {key.case: sweep for key, sweep in sweeps}
    superseded = {sweep for key, sweep in sweeps if sweep != newest_of_case[key.case]}
    # Sweeps that ran at the same time can supersede each other, so each command keeps its last.
    newest_of_command = {key.command_name: sweep for key, sweep in sweeps}
    return superseded - set(newest_of_command.values())


def _sweep_hash(wandb_run: Any) -> str | None:
    """Return the hash of a launched run's code and command, or None if curvediff did not launch it.

    A launched run's group is one of its tags followed by that hash.
    """
    group = getattr(wandb_run, "group", None) or ""
    suffix = re.search(r"-([0-9a-f]{6})$", group)
    if suffix and any(group.startswith(tag[:30]) for tag in wandb_run.tags):
        return suffix[1]
    return None


def _commit(wandb_run: Any) -> str | None:
    """Return the commit that W&B recorded, or None for a run that curvediff launched.

    For a launched run, W&B records the user's checked-out commit, and not the one that ran.
    """
    return None if _sweep_hash(wandb_run) else getattr(wandb_run, "commit", None)


def _preferred_attempt(attempts: list[Any]) -> Any:
    """Return the newest finished run of the latest commit, or else that commit's newest run.

    An older commit's success must not hide a newer commit's failure.
    """
    latest_commit = _commit(attempts[-1])
    newest_first = [run for run in reversed(attempts) if _commit(run) == latest_commit]
    return max(newest_first, key=lambda run: run.state == "finished")


# Talking to the server


def _map_with_deadline(
    url: str, seconds: float, fetch: Callable[[Any], T], items: Sequence[Any]
) -> Iterator[T]:
    """Yield `fetch(item)` for each item, in any order, and raise if that takes over `seconds`.

    W&B's client retries forever and its scans take no timeout, so the calls run in daemon threads
    that are abandoned at the deadline.
    """
    deadline = time.monotonic() + seconds
    pending = list(items)
    results: queue.Queue[Any] = queue.Queue()

    def fetch_pending() -> None:
        while time.monotonic() < deadline:
            try:
                item = pending.pop()
            except IndexError:
                return
            try:
                results.put(fetch(item))
            except Exception as error:
                results.put(error)

    for _ in range(min(THREADS, len(items))):
        threading.Thread(target=fetch_pending, daemon=True).start()
    try:
        for _ in items:
            result = results.get(timeout=max(0, deadline - time.monotonic()))
            if isinstance(result, Exception):
                raise result if isinstance(result, UserError) else _to_user_error(result, url)
            yield result
    except queue.Empty:
        raise UserError(
            f"W&B did not deliver {url} before the deadline: it is slow, failing or limiting "
            "requests. Try again (finished runs are cached), or allow longer "
            "with &deadline=SECONDS."
        ) from None
    finally:
        pending.clear()


def _to_user_error(error: Exception, url: str) -> UserError:
    """Return an error of W&B's client as a message with the likely remedy."""
    text = str(error).strip().rstrip(".")
    is_about_login = any(
        word in text.lower() for word in ("api key", "401", "login", "authenticat")
    )
    if is_about_login:
        return UserError(f"W&B refused {url}: {text}. Run `wandb login`, or set WANDB_API_KEY.")
    return UserError(f"W&B could not deliver {url}: {text}. Check the entity and the project.")


def _list_runs(query: WandbQuery) -> list[Any]:
    """Return the client's objects for all the runs that match a query, oldest first."""
    import wandb

    # The client validates WANDB_TAGS even when only reading, and fails on a trailing comma there.
    tags = os.environ.pop("WANDB_TAGS", None)
    try:
        api = wandb.Api(timeout=max(1, min(60, int(query.deadline))))
    finally:
        os.environ.update({"WANDB_TAGS": tags} if tags else {})
    runs = api.runs(query.project, filters=query.filters(), per_page=RUNS_PER_PAGE, lazy=False)
    if len(runs) > MAX_RUNS:
        raise UserError(
            f"{len(runs):,} runs of {query.project} match, and the limit for a side is "
            f"{MAX_RUNS:,}. Select fewer with tag=TAG or config.KEY=VALUE."
        )
    return list(runs)


def _to_run(
    wandb_run: Any, key: RunKey, options: ReadOptions, map_briefly: Callable[..., Any]
) -> Run:
    """Return a W&B run as a `Run`: unfinished, failed, or with a history to read on demand."""
    config = {
        name: value
        for name, value in wandb_run.config.items()
        if not name.startswith(("_", "curvediff_"))
    }
    flags = comparable_settings(dict(flattened(config)), Path(wandb_run.name or ""), key.seed)
    run = Run(key.env_id, key.seed, command_name=key.command_name, facts={"flags": flags})
    if wandb_run.state in UNFINISHED_STATES:
        return replace(run, unfinished=True)
    if wandb_run.state != "finished":
        return replace(run, failure=f"is marked {wandb_run.state} in W&B ({wandb_run.id})")
    series = RemoteSeries(wandb_run, options, map_briefly)
    return replace(run, series=series, logged=series.logged)


class RemoteSeries:
    """A finished W&B run's history, as a `Series`: call it with keys, or None, to get curves.

    `map_briefly` is `_map_with_deadline` with the short deadline for reading every key.
    """

    def __init__(
        self, wandb_run: Any, options: ReadOptions, map_briefly: Callable[..., Any]
    ) -> None:
        self.wandb_run, self.cache, self.map_briefly = wandb_run, options.cache, map_briefly
        self.summary = dict(wandb_run.summary_metrics)
        self.logged = [key for key in self.summary if not key.startswith("_")]
        logged_steps = [
            *matching_columns(self.logged, [TENSORBOARD_STEP]),
            *matching_columns(self.logged, STEP_KEYS),
        ]
        default_step = next(iter(logged_steps), TENSORBOARD_STEP)
        self.is_step_named = bool(options.step_key)
        self.step_key = "_runtime" if options.wall_time else options.step_key or default_step

    def __call__(self, keys: Collection[str] | None) -> CurvesByKey:
        if keys is not None:
            return self._read(keys)
        with contextlib.suppress(UserError):  # Unscored series must not hold up the verdict.
            return next(self.map_briefly(self._read, [None]))
        return {}

    def _read(self, keys: Collection[str] | None) -> CurvesByKey:
        """Return curves from the history, replaced by those in uploaded event files if complete.

        W&B's TensorBoard sync keeps only one of the episodes that end on the same step, but it
        uploads the event files whole.
        """
        curves = dict(self._whole_history if keys is None else self._read_keys(keys))
        event_curves = self._event_curves if curves or keys is None else {}
        for key, curve in event_curves.items():
            is_better = _covers_steps(curve, curves[key]) if key in curves else keys is None
            if is_better:
                curves[key] = curve
        return curves

    def _read_keys(self, keys: Collection[str]) -> CurvesByKey:
        """Return the curves of these keys, and raise if the first has no usable steps.

        Each key is scanned separately, because a scan for several returns only rows with them all.
        """
        curves: dict[str, Curve] = {}
        for position, key in enumerate(keys):
            is_main_key = position == 0
            if key not in self.summary and (not is_main_key or key in SPEED_KEYS):
                continue
            curves |= self._cached(("history", key), functools.partial(self._scan, key))
            steps = curves[key].steps if key in curves else np.empty(0)
            is_step_constant = len(steps) > 2 and steps[0] == steps[-1] and not self.is_step_named
            if is_main_key and key in self.summary and (is_step_constant or not curves):
                raise UserError(
                    f"The W&B run {self.wandb_run.name} never logged {key!r} together with a "
                    f"rising {self.step_key!r}. Name the step with --step-key; `_step` is W&B's "
                    "own row counter."
                )
        return curves

    @functools.cached_property
    def _whole_history(self) -> CurvesByKey:
        """Every key's curve, or nothing if the history is too large.

        It is never sampled, because samples of two identical runs would differ.
        """
        rows = getattr(self.wandb_run, "historyLineCount", None) or 0
        if rows * len(self.summary) > MAX_CELLS:
            return {}
        return self._cached("history", self._scan)

    @functools.cached_property
    def _event_curves(self) -> CurvesByKey:
        """The curves in the run's uploaded event files, or nothing if the download fails."""
        if self.step_key == TENSORBOARD_STEP:
            with contextlib.suppress(Exception):  # The client's errors share no base class.
                return self._cached("events", self._download_events)
        return {}

    def _cached(self, name: object, read: Callable[[], CurvesByKey]) -> CurvesByKey:
        """Return the result of `read`, cached on disk for this run under `name`."""
        # The summary is part of the key, because it changes if a finished run is resumed.
        summary = sorted(self.summary.items(), key=str)
        cache_key = (self.wandb_run.url, self.wandb_run.id, summary, self.step_key, name)
        return cached(self.cache, cache_key, read)

    def _scan(self, key: str | None = None) -> CurvesByKey:
        """Download the unsampled history of one key, or of all keys."""
        keys = [key, self.step_key] if key else None
        rows = self.wandb_run.scan_history(keys=keys, page_size=ROWS_PER_PAGE)
        return _curves_from_rows(rows, self.step_key, key)

    def _download_events(self) -> CurvesByKey:
        """Download and read the run's event files, unless they are too large."""
        uploads = list(self.wandb_run.files(pattern="%tfevents%"))
        if not uploads or sum(upload.size for upload in uploads) > MAX_EVENT_BYTES:
            return {}
        with tempfile.TemporaryDirectory() as folder:
            for upload in uploads:
                upload.download(folder).close()
            curves = read_logs([Path(folder, upload.name) for upload in uploads], None)
        if curves.unread:
            raise UserError(curves.unread[0])
        return dict(curves)


def _curves_from_rows(
    rows: Iterable[Mapping[str, Any]], step_key: str, only_key: str | None
) -> CurvesByKey:
    """Return the numeric values in history rows as curves, sorted by step.

    Runs that W&B has exported to Parquet pad their rows with None. NaN arrives as the text "NaN".
    """
    points_by_key = defaultdict(list)
    for row in rows:
        metric_keys = (key for key in row if key != step_key and not key.startswith("_"))
        for key in [only_key] if only_key else metric_keys:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # Absent, media or text.
                point = float(row[step_key]), float(row[key])
                points_by_key[key].append(point)
    return {
        key: Curve(*np.array(sorted(points, key=lambda point: point[0])).T)
        for key, points in points_by_key.items()
    }


def _covers_steps(outer: Curve, inner: Curve) -> bool:
    """Return whether the first curve's range of steps includes the second's."""
    return bool(outer.steps[0] <= inner.steps[0] and outer.steps[-1] >= inner.steps[-1])

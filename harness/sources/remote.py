"""Runs in Weights & Biases, as a side: which count, and their histories, within a deadline."""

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
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from harness.base import notes
from harness.base.cases import case_name
from harness.base.errors import UserError, require_wandb
from harness.base.notes import Note
from harness.base.runs import Curve, Run, Side, command_tag, require_one_experiment, short_tag
from harness.base.text import counted, listing, nearest
from harness.sources.formats.known import STEP_KEYS, among
from harness.sources.logs import SPEED_KEYS, cached, read_logs
from harness.sources.options import ReadOptions, narrowed
from harness.sources.settings import as_flags, flattened

SCHEME = "wandb://"
MAX_RUNS = 5_000
RUNS_A_PAGE = 50
THREADS = 8
EXPLAINING_SHARE = 0.1  # of the deadline, for one run's other series

T = TypeVar("T")
PAGE_ROWS = 10_000
UNFINISHED_STATES = ("running", "pending", "preempting")
EVENT_STEP = "global_step"
MAX_EVENT_BYTES = 256 * 2**20  # larger files hold media, and are not worth the download
MAX_CELLS = 2_000_000  # rows times keys, of a history that is read for all its keys


@dataclass
class Address:
    project: str  # ENTITY/PROJECT
    tags: list[str] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)
    env_key: str = "env_id"
    seed_key: str = "seed"
    exp_key: str = "exp_name"
    deadline: float = 300

    @classmethod
    def parse(cls, url: str) -> "Address":
        project, _, query = url.removeprefix(SCHEME).partition("?")
        address = cls(project.strip("/"))
        if address.project.count("/") != 1:
            raise UserError(f"{url} names no project. Write wandb://ENTITY/PROJECT?tag=TAG")
        for pair in filter(None, query.split("&")):
            key, _, value = map(unquote, pair.partition("="))  # a + in a tag is a +
            if not value:
                raise UserError(f"{url} gives no value for {key!r}. Write {key}=VALUE.")
            if key == "tag":
                address.tags.append(short_tag(value))
            elif key.startswith("config."):
                address.config[key] = value
            elif key in ("env_key", "seed_key", "exp_key"):
                setattr(address, key, value)
            elif key == "deadline":
                if not value.replace(".", "", 1).isdigit():
                    raise UserError(f"{url}: deadline must be a number of seconds.")
                address.deadline = float(value)
            else:
                known = ("tag", "env_key", "seed_key", "exp_key", "deadline", f"config.{key}")
                raise UserError(
                    f"{url} has the unknown option {key!r}. Did you mean {nearest(key, known)}?"
                )
        return address

    def filters(self) -> dict[str, Any]:
        # `$and` of single tags, since `$all` has made the server answer 500.
        conditions: list[dict[str, Any]] = [{"tags": tag} for tag in self.tags]
        for key, text in self.config.items():
            value = text
            with contextlib.suppress(ValueError):
                value = json.loads(text.lower() if text in ("True", "False") else text)
            conditions.append({key: value})
        return {"$and": conditions} if conditions else {}


Place = tuple[str, str, int]  # a command's name, an environment and a seed


def command_name(run: Any) -> str:
    prefix = command_tag("")
    return next((tag.removeprefix(prefix) for tag in run.tags if tag.startswith(prefix)), "")


def has_command(run: Any, text: str) -> bool:
    name = command_name(run)
    return name == text if name else text in run.config.get("curvediff_command", text)


def choose_runs(
    found: list[Any], address: Address, url: str
) -> tuple[dict[Place, Any], list[Note]]:
    """`found` is oldest first. Returns the run for each seed, and what was left out."""
    if not found:
        raise UserError(f"No runs match {url}. Check the tags and filters in W&B's run table.")
    placed = [(_place(run, address), run) for run in found]
    _refuse_to_pool(placed, address, url)

    # A tag such as pr-12 gathers a sweep for each push, and the newest is the one meant.
    sweeps = [(place[:2], sweep) for place, run in placed if (sweep := _sweep(run))]
    newest = dict(sweeps)
    superseded = {sweep for case, sweep in sweeps if sweep != newest[case]}
    # Sweeps that ran at once outdate each other, so each command keeps its last.
    superseded -= set({name: sweep for (name, _), sweep in sweeps}.values())
    outdated = [run for run in found if _sweep(run) in superseded]
    places: dict[Place, list[Any]] = defaultdict(list)
    for place, run in placed:
        if _sweep(run) not in superseded:
            places[place].append(run)
    chosen = {place: _best(runs) for place, runs in places.items()}

    noted, groups = [], listing(dict.fromkeys(run.group for run in outdated))
    if outdated:
        what = f"{counted(len(outdated), 'run')} of earlier sweeps ({groups})"
        noted.append(notes.left_out(url, what))
    if repeats := [
        f"{case_name(name, env_id)} seed {seed} ({run.id}, {run.state})"
        for (name, env_id, seed), runs in places.items()
        for run in runs
        if run is not chosen[name, env_id, seed]
    ]:
        what = f"{counted(len(repeats), 'run')} of a repeated seed: {listing(repeats)}"
        noted.append(notes.left_out(url, what))
    if len(commits := {commit[:7] for run in chosen.values() if (commit := _commit(run))}) > 1:
        noted.append(notes.several_commits(side=url, commits=sorted(commits)))
    return chosen, noted


def _place(run: Any, address: Address) -> Place:
    config = dict(flattened(run.config))
    env_id, seed = config.get(address.env_key), str(config.get(address.seed_key))
    if env_id is None or not seed.removeprefix("-").isdigit():
        option = "env_key" if env_id is None else "seed_key"
        raise UserError(
            f"The W&B run {run.name} has no usable {getattr(address, option)!r} in its config. "
            f"Name the key with &{option}=KEY; it has {listing(sorted(run.config), 40) or 'none'}."
        )
    return command_name(run), str(env_id), int(seed)


def _refuse_to_pool(placed: list[tuple[Place, Any]], address: Address, url: str) -> None:
    for name in {place[0] for place, _ in placed}:
        ours = [(case_name(name, place[1]), run) for place, run in placed if place[0] == name]
        cases = sorted({case for case, _ in ours})
        experiments = sorted(str(dict(flattened(r.config)).get(address.exp_key)) for _, r in ours)
        advice = f"Pick one, as in {narrowed(url, f'config.{address.exp_key}', experiments[0])}."
        require_one_experiment(url, listing(cases), experiments, advice)
        for case in cases:
            commands = (run.config.get("curvediff_command") for c, run in ours if c == case)
            advice = "Add the sweep's name with &tag=NAME."
            require_one_experiment(url, case, sorted(filter(None, commands)), advice)


def _sweep(run: Any) -> str | None:
    """The hash of a launched run's code and command: its group is one of its tags, then that."""
    group = getattr(run, "group", None) or ""
    work = re.search(r"-([0-9a-f]{6})$", group)
    return work[1] if work and any(group.startswith(tag[:30]) for tag in run.tags) else None


def _commit(run: Any) -> str | None:
    """None for a launched run: W&B notes the checked-out commit, not the one that ran."""
    return None if _sweep(run) else getattr(run, "commit", None)


def _best(runs: list[Any]) -> Any:
    """The newest that finished, unless it would hide the failure of a later commit."""
    current = [run for run in reversed(runs) if _commit(run) == _commit(runs[-1])]
    return max(current, key=lambda run: run.state == "finished")


def side_from_wandb(url: str, options: ReadOptions) -> Side:
    require_wandb(url)
    address = Address.parse(url)
    (found,) = _within_deadline(url, address.deadline, _list_runs, [address])
    if options.command:
        found = [run for run in found if has_command(run, options.command)]
    chosen, noted = choose_runs(found, address, url)
    briefly = functools.partial(_within_deadline, url, address.deadline * EXPLAINING_SHARE)
    runs = [_as_run(run, place, options, briefly) for place, run in chosen.items()]
    each_run = functools.partial(_within_deadline, url, address.deadline)
    return Side(url, runs, notes=noted, each_run=each_run)


def _within_deadline(
    url: str, seconds: float, fetch: Callable[[Any], T], items: Sequence[Any]
) -> Iterator[T]:
    """The client retries without end and its scans take no timeout, so threads are left behind."""
    deadline = time.monotonic() + seconds
    to_do = list(items)
    answers: queue.Queue[Any] = queue.Queue()

    def work() -> None:
        while time.monotonic() < deadline:
            try:
                item = to_do.pop()
            except IndexError:
                return
            try:
                answers.put(fetch(item))
            except Exception as error:
                answers.put(error)

    for _ in range(min(THREADS, len(items))):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in items:
            answer = answers.get(timeout=max(0, deadline - time.monotonic()))
            if isinstance(answer, Exception):
                raise answer if isinstance(answer, UserError) else _explain(answer, url)
            yield answer
    except queue.Empty:
        raise UserError(
            f"W&B did not deliver {url} before the deadline: it is slow, failing or limiting "
            "requests. Try again (finished runs are cached), or allow longer "
            "with &deadline=SECONDS."
        ) from None
    finally:
        to_do.clear()


def _explain(error: Exception, url: str) -> UserError:
    text = str(error).strip().rstrip(".")
    about_key = any(word in text.lower() for word in ("api key", "401", "login", "authenticat"))
    if about_key:
        return UserError(f"W&B refused {url}: {text}. Run `wandb login`, or set WANDB_API_KEY.")
    return UserError(f"W&B could not deliver {url}: {text}. Check the entity and the project.")


def _list_runs(address: Address) -> list[Any]:
    import wandb

    # The client checks WANDB_TAGS even to read, and a trailing comma there would stop it.
    tags = os.environ.pop("WANDB_TAGS", None)
    try:
        api = wandb.Api(timeout=max(1, min(60, int(address.deadline))))
    finally:
        os.environ.update({"WANDB_TAGS": tags} if tags else {})
    runs = api.runs(address.project, filters=address.filters(), per_page=RUNS_A_PAGE, lazy=False)
    if len(runs) > MAX_RUNS:
        raise UserError(
            f"{len(runs):,} runs of {address.project} match, and a side holds {MAX_RUNS:,}. "
            "Narrow it with tag=TAG or config.KEY=VALUE."
        )
    return list(runs)


Found = Mapping[str, Curve]


def _as_run(remote: Any, place: Place, options: ReadOptions, briefly: Callable[..., Any]) -> Run:
    name, env_id, seed = place
    config = {k: v for k, v in remote.config.items() if not k.startswith(("_", "curvediff_"))}
    flags = as_flags(dict(flattened(config)), Path(remote.name or ""), seed)
    run = Run(env_id, seed, command_name=name, facts={"flags": flags})
    if remote.state in UNFINISHED_STATES:
        return replace(run, unfinished=True)
    if remote.state != "finished":
        return replace(run, failure=f"is marked {remote.state} in W&B ({remote.id})")
    series = RemoteSeries(remote, options, briefly)
    return replace(run, series=series, logged=series.logged)


class RemoteSeries:
    def __init__(self, remote: Any, options: ReadOptions, briefly: Callable[..., Any]) -> None:
        self.remote, self.cache, self.briefly = remote, options.cache, briefly
        self.summary = dict(remote.summary_metrics)
        self.logged = [key for key in self.summary if not key.startswith("_")]
        usual = [*among(self.logged, [EVENT_STEP]), *among(self.logged, STEP_KEYS), EVENT_STEP]
        self.is_step_named = bool(options.step_key)
        self.step_key = "_runtime" if options.wall_time else options.step_key or usual[0]

    def __call__(self, keys: Collection[str] | None) -> Found:
        if keys is not None:
            return self._read(keys)
        with contextlib.suppress(UserError):  # the other series may not hold up a verdict
            return next(self.briefly(self._read, [None]))
        return {}

    def _read(self, keys: Collection[str] | None) -> Found:
        curves = self._all if keys is None else self._only(keys)
        # TensorBoard sync keeps one of the episodes that end together, but uploads the files whole.
        whole = self._events if curves or keys is None else {}
        fuller = {
            key: curve
            for key, curve in whole.items()
            if (_spans(curve, curves[key]) if key in curves else keys is None)
        }
        return {**curves, **fuller}

    def _only(self, keys: Collection[str]) -> Found:
        """A scan for each key, since one for several gives only the rows that have them all."""
        curves: dict[str, Curve] = {}
        for position, key in enumerate(keys):
            if key not in self.summary and (position or key in SPEED_KEYS):
                continue
            curves |= self._cached(("history", key), functools.partial(self._scan, key))
            steps = curves[key].steps if key in curves else np.empty(0)
            is_constant = len(steps) > 2 and steps[0] == steps[-1] and not self.is_step_named
            if not position and key in self.summary and (is_constant or not curves):
                raise UserError(
                    f"The W&B run {self.remote.name} never logged {key!r} together with a rising "
                    f"{self.step_key!r}. Name the step with --step-key; `_step` is W&B's own row "
                    "counter."
                )
        return curves

    @functools.cached_property
    def _all(self) -> Found:
        """Whole or not at all: samples of two equal runs would differ."""
        rows = getattr(self.remote, "historyLineCount", None) or 0
        if rows * len(self.summary) > MAX_CELLS:
            return {}
        return self._cached("history", self._scan)

    @functools.cached_property
    def _events(self) -> Found:
        """Empty, and not cached, if they cannot be had just now: the history still stands."""
        if self.step_key == EVENT_STEP:
            with contextlib.suppress(Exception):  # the client's errors have no class in common
                return self._cached("events", self._download_events)
        return {}

    def _cached(self, what: object, read: Callable[[], Found]) -> Found:
        summary = sorted(self.summary.items(), key=str)  # it changes if a finished run is resumed
        identity = (self.remote.url, self.remote.id, summary, self.step_key, what)
        return cached(self.cache, identity, read)

    def _scan(self, key: str | None = None) -> Found:
        keys = [key, self.step_key] if key else None
        return _curves(self.remote.scan_history(keys=keys, page_size=PAGE_ROWS), self.step_key, key)

    def _download_events(self) -> Found:
        uploads = list(self.remote.files(pattern="%tfevents%"))
        if not uploads or sum(upload.size for upload in uploads) > MAX_EVENT_BYTES:
            return {}
        with tempfile.TemporaryDirectory() as folder:
            for upload in uploads:
                upload.download(folder).close()
            curves = read_logs([Path(folder, upload.name) for upload in uploads], None)
        if curves.unread:
            raise UserError(curves.unread[0])
        return dict(curves)


def _curves(rows: Iterable[Mapping[str, Any]], step_key: str, only: str | None) -> Found:
    """Exported runs give every row, padded with None. NaN arrives as the text "NaN"."""
    points = defaultdict(list)
    for row in rows:
        keys = [only] if only else [k for k in row if k != step_key and not k.startswith("_")]
        for key in keys:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # absent, media or text
                point = float(row[step_key]), float(row[key])
                points[key].append(point)
    in_order = {key: sorted(found, key=lambda point: point[0]) for key, found in points.items()}
    return {key: Curve(*np.array(found).T) for key, found in in_order.items()}


def _spans(whole: Curve, part: Curve) -> bool:
    return bool(whole.steps[0] <= part.steps[0] and whole.steps[-1] >= part.steps[-1])

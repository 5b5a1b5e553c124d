"""Runs in Weights & Biases, as a side: wandb://ENTITY/PROJECT?tag=TAG."""

import json
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from harness.errors import UserError, counted, listing, nearest
from harness.files import digest
from harness.manifest import missing_metric
from harness.runs import DEFAULT_METRIC, Curve, Run, Side
from harness.sources.cache import cached
from harness.sources.logs import SPEED_KEYS, require_metric
from harness.sources.options import ReadOptions

SCHEME = "wandb://"
MAX_RUNS = 5_000
THREADS = 8
PAGE_ROWS = 10_000
UNFINISHED_STATES = ("running", "pending", "preempting")

T = TypeVar("T")


def short_tag(tag: str) -> str:
    """W&B takes 64 characters. The start and end stay readable, and a hash keeps tags apart."""
    return tag if len(tag) <= 64 else f"{tag[:30]}-{digest(tag, length=8)}-{tag[-24:]}"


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
            try:
                conditions.append(
                    {key: json.loads(text.lower() if text in ("True", "False") else text)}
                )
            except ValueError:
                conditions.append({key: text})
        return {"$and": conditions} if conditions else {}


def side_from_wandb(url: str, options: ReadOptions) -> Side:
    address = Address.parse(url)
    metric = options.metric or DEFAULT_METRIC
    deadline = time.monotonic() + address.deadline
    (found,) = _within_deadline([lambda: _list_runs(address)], deadline, url, lambda done: None)
    chosen, notes = _choose(found, address, url)
    tasks = [partial(_read, run, *slot, metric, options) for slot, run in chosen.items()]
    runs = _within_deadline(
        tasks, deadline, url, lambda done: options.on_progress(url, done, len(tasks))
    )
    require_metric(runs, url, metric)
    return Side(url, runs, metric, notes)


def _within_deadline(
    tasks: Sequence[Callable[[], T]], deadline: float, url: str, on_progress: Callable[[int], None]
) -> list[T]:
    """The client retries without end and its scans take no timeout, so threads are left behind."""
    to_do = list(enumerate(tasks))
    answers: queue.Queue[tuple[int, Any]] = queue.Queue()

    def work() -> None:
        while time.monotonic() < deadline:
            try:
                index, task = to_do.pop()
            except IndexError:
                return
            try:
                answers.put((index, task()))
            except Exception as error:
                answers.put((index, error))

    for _ in range(min(THREADS, len(tasks))):
        threading.Thread(target=work, daemon=True).start()
    results: dict[int, T] = {}
    try:
        while len(results) < len(tasks):
            on_progress(len(results))
            index, answer = answers.get(timeout=max(0, deadline - time.monotonic()))
            if isinstance(answer, Exception):
                raise answer if isinstance(answer, UserError) else _explain(answer, url)
            results[index] = answer
    except queue.Empty:
        raise UserError(
            f"W&B did not deliver {url} before the deadline: it is slow, failing or limiting "
            "requests. Try again (finished runs are cached), or allow longer "
            "with &deadline=SECONDS."
        ) from None
    finally:
        to_do.clear()
    return [results[index] for index in range(len(tasks))]


def _explain(error: Exception, url: str) -> UserError:
    text = str(error).strip().rstrip(".")
    about_key = any(word in text.lower() for word in ("api key", "401", "login", "authenticat"))
    if about_key:
        return UserError(f"W&B refused {url}: {text}. Run `wandb login`, or set WANDB_API_KEY.")
    return UserError(
        f"W&B could not deliver {url}: {text}. Check the entity and project, and try again."
    )


def _list_runs(address: Address) -> list[Any]:
    import wandb

    # The client checks WANDB_TAGS even to read, and a trailing comma there would stop it.
    tags = os.environ.pop("WANDB_TAGS", None)
    try:
        api = wandb.Api(timeout=max(1, min(60, int(address.deadline))))
    finally:
        os.environ.update({"WANDB_TAGS": tags} if tags else {})
    runs = api.runs(address.project, filters=address.filters(), per_page=50, lazy=False)
    if len(runs) > MAX_RUNS:
        raise UserError(
            f"{len(runs):,} runs of {address.project} match, and a side holds {MAX_RUNS:,}. "
            "Narrow it with tag=TAG or config.KEY=VALUE."
        )
    return list(runs)


def _lookup(config: dict[str, Any], key: str) -> Any:
    value: Any = config
    for part in [key] if key in config else key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _choose(
    found: list[Any], address: Address, url: str
) -> tuple[dict[tuple[str, int], Any], list[str]]:
    """One run for each environment and seed: the newest that finished, else the newest."""
    if not found:
        raise UserError(
            f"No runs match {url}. Check the tags and filters in the project's run table."
        )
    slots: dict[tuple[str, int], list[Any]] = defaultdict(list)
    experiments, commands = set(), defaultdict(set)
    for run in found:  # oldest first
        env_id, seed = (_lookup(run.config, key) for key in (address.env_key, address.seed_key))
        if env_id is None or not str(seed).removeprefix("-").isdigit():
            option = "env_key" if env_id is None else "seed_key"
            raise UserError(
                f"The W&B run {run.name} has no usable {getattr(address, option)!r} in its config. "
                f"Name the key with &{option}=KEY; it has "
                f"{listing(sorted(run.config), 40) or 'none'}."
            )
        slots[str(env_id), int(seed)].append(run)
        experiments.add(str(_lookup(run.config, address.exp_key)))
        commands[env_id].add(run.config.get("curvediff_command"))
    if len(experiments) > 1:
        raise UserError(
            f"{url} spans several experiments ({listing(sorted(experiments))}), which must not be "
            f"pooled. Pick one with &config.{address.exp_key}=NAME."
        )
    for env_id, texts in commands.items():
        if len(texts - {None}) > 1:
            raise UserError(
                f"{url} holds different commands on {env_id} ({listing(sorted(texts - {None}))}), "
                "which must not be pooled. Add the sweep's own name with &tag=NAME."
            )
    chosen = {
        slot: max(reversed(runs), key=lambda run: run.state == "finished")
        for slot, runs in slots.items()
    }
    repeats = [
        f"{env_id} seed {seed} ({run.id}, {run.state})"
        for (env_id, seed), runs in slots.items()
        for run in runs
        if run is not chosen[env_id, seed]
    ]
    note = f"{url}: left out {counted(len(repeats), 'run')} of a repeated seed: {listing(repeats)}."
    return chosen, [note] if repeats else []


def _read(remote: Any, env_id: str, seed: int, metric: str, options: ReadOptions) -> Run:
    facts = {
        "flags": {k: v for k, v in remote.config.items() if not k.startswith(("_", "curvediff_"))}
    }
    if remote.state in UNFINISHED_STATES:
        return Run(env_id, seed, unfinished=True, facts=facts)
    if remote.state != "finished":
        return Run(
            env_id, seed, failure=f"is marked {remote.state} in W&B ({remote.id})", facts=facts
        )
    summary = dict(remote.summary_metrics)
    step_key = options.step_key or "global_step"
    # The summary changes if a finished run is resumed.
    key = (remote.url, remote.id, sorted(summary.items(), key=str), metric, step_key)
    curves = cached(options.cache, key, lambda: _history(remote, metric, step_key, summary))
    if not curves:
        logged = [name for name in summary if not name.startswith("_")]
        return Run(env_id, seed, failure=missing_metric(metric, logged), facts=facts)
    speed = next((summary[k] for k in SPEED_KEYS if isinstance(summary.get(k), int | float)), None)
    return Run(env_id, seed, curves[metric], steps_per_second=speed, facts=facts)


def _history(remote: Any, metric: str, step_key: str, summary: dict[str, Any]) -> dict[str, Curve]:
    # Exported runs give every row, padded with None. NaN arrives as the text "NaN".
    points = [
        (float(row[step_key]), float(row[metric]))
        for row in remote.scan_history(keys=[metric, step_key], page_size=PAGE_ROWS)
        if row.get(metric) is not None and row.get(step_key) is not None
    ]
    if not points and metric in summary:
        raise UserError(
            f"The W&B run {remote.name} never logged {metric!r} together with {step_key!r}. "
            "Name the step with --step-key; `_step` is W&B's own row counter."
        )
    points.sort(key=lambda point: point[0])
    return {metric: Curve(*np.array(points).T)} if points else {}

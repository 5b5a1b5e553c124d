"""Runs in Weights & Biases, as a side: which of them count, fetched within a deadline."""

import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from harness.errors import UserError, counted, listing
from harness.runs import DEFAULT_METRIC, Side
from harness.sources.logs import require_metric
from harness.sources.options import ReadOptions
from harness.sources.remote_address import Address
from harness.sources.remote_run import read_remote_run

MAX_RUNS = 5_000
THREADS = 8

T = TypeVar("T")


def side_from_wandb(url: str, options: ReadOptions) -> Side:
    address = Address.parse(url)
    metric = options.metric or DEFAULT_METRIC
    deadline = time.monotonic() + address.deadline
    (found,) = _within_deadline([lambda: _list_runs(address)], deadline, url, lambda done: None)
    chosen, notes = _choose(found, address, url)
    tasks = [partial(read_remote_run, run, *slot, metric, options) for slot, run in chosen.items()]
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

"""wandb://ENTITY/PROJECT?tag=TAG: the runs that an address matches, and which of them count."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from harness.base import notes
from harness.base.cases import case_name
from harness.base.errors import UserError
from harness.base.notes import Note
from harness.base.runs import command_tag, require_one_experiment, short_tag
from harness.base.text import counted, listing, nearest

SCHEME = "wandb://"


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
        raise UserError(
            f"No runs match {url}. Check the tags and filters in the project's run table."
        )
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

    noted = []
    if outdated:
        groups = list(dict.fromkeys(run.group for run in outdated))
        noted.append(
            notes.left_out(
                url, f"{counted(len(outdated), 'run')} of earlier sweeps ({listing(groups)})"
            )
        )
    if repeats := [
        f"{case_name(name, env_id)} seed {seed} ({run.id}, {run.state})"
        for (name, env_id, seed), runs in places.items()
        for run in runs
        if run is not chosen[name, env_id, seed]
    ]:
        noted.append(
            notes.left_out(
                url, f"{counted(len(repeats), 'run')} of a repeated seed: {listing(repeats)}"
            )
        )
    if len(commits := {commit[:7] for run in chosen.values() if (commit := _commit(run))}) > 1:
        noted.append(notes.several_commits(side=url, commits=sorted(commits)))
    return chosen, noted


def _lookup(config: dict[str, Any], key: str) -> Any:
    value: Any = config
    for part in [key] if key in config else key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _place(run: Any, address: Address) -> Place:
    env_id, seed = (_lookup(run.config, key) for key in (address.env_key, address.seed_key))
    if env_id is None or not str(seed).removeprefix("-").isdigit():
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
        experiments = sorted(str(_lookup(run.config, address.exp_key)) for _, run in ours)
        advice = f"Pick one with &config.{address.exp_key}=NAME."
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

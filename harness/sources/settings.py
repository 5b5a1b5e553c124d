"""What a run says of itself: its settings, and among them its environment and seed."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from harness.base import redaction
from harness.base.errors import UserError
from harness.sources.formats.known import EVENTS, WANDB_FILE, LogFile
from harness.sources.paths import NAME_KEYS, SETTINGS, STAMP

Settings = dict[str, Any]  # nested keys are joined with dots

FILES = (
    *("config.json", "args.json", "variant.json", "params.json"),  # the last is RLlib's
    *(".hydra/config.yaml", "config.yaml", "hparams.yaml"),
)
ZOO_FILES = ("args.yml", "config.yml")  # in a folder named for the environment
MAX_BYTES = 2**20
ENV_KEYS = (
    *("env_args.map_name", "env_args.key"),  # PyMARL, whose `env` is a family of them
    *("env_id", "env", "env_name", "env.id", "env.env_id", "env.env_name", "env.name"),
    "environment",
)
DOMAIN_KEYS = ("domain_name", "domain", "env.domain", "env.domain_name", "env.name")
TASK_KEYS = ("task_name", "task", "env.task", "env.task_name", "task.name", "game")
SEED_KEYS = (
    *("seed", "random_seed", "env.seed", "training.seed", "train.seed", "experiment.seed"),
    "run.seed",
)
SETTING = re.compile(rf"(?<![a-z])(?:{SETTINGS})(?![a-z])", re.I)
ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.I)  # in the text of a Python object
# These differ from run to run of one experiment.
OWN = re.compile(
    r"(^|[._])(seeds?|uuid|pid|host(name)?|timestamp|date|start_time|(run|job|trial|wandb)[._]?(id|name))$"
    r"|(^|[._])(log|logs|run|out|output|save|work|checkpoint|tensorboard|tb|video|results?|exp|wandb)"
    r"[._]?(dir|folder|path|file|log)$",
    re.I,
)


class _PlainLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads Python's objects, such as the zoo's OrderedDict, as data. It builds none of them."""


def _as_data(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return dict(*items) if tag.endswith("OrderedDict") else items
    return node.value or tag.rpartition(":")[2]


_PlainLoader.add_multi_constructor("", _as_data)


def settings_in_folder(folder: Path) -> Settings:
    paths = [folder / name for name in FILES]
    for args in folder.glob(f"*/{ZOO_FILES[0]}"):
        if folder.name.startswith(args.parent.name):
            paths += [args.with_name(name) for name in ZOO_FILES]
    found: Settings = {}
    for path in reversed(paths):
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
            if path.stat().st_size <= MAX_BYTES:
                data = path.read_bytes()
                loaded = (
                    json.loads(data) if path.suffix == ".json" else yaml.load(data, _PlainLoader)
                )
                for key, value in flattened(loaded) if isinstance(loaded, dict) else ():
                    if key not in found or value not in (None, -1):  # a flag that was not given
                        found[key] = value
    return found


def settings_in_log(file: LogFile) -> Settings:
    with contextlib.suppress(UserError, OSError, ValueError):  # reading its curves will say why
        if file.format in (EVENTS, WANDB_FILE):
            return dict(flattened(file.format.function("settings_in")(file.path)))
    return {}


def settings_in_run(folder: Path, files: Iterable[LogFile]) -> Settings:
    """From the run's folder, from those on the way to its logs, and from the logs themselves."""
    found: Settings = {}
    folders = {folder: None}
    for file in files:
        found = settings_in_log(file) | found
        folders |= {parent: None for parent in file.path.parents if folder in parent.parents}
    for inner in reversed(folders):
        found |= settings_in_folder(inner)
    return found


def flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = prefix + ADDRESS.sub("", str(key))
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{name}.")
        else:
            yield name, ADDRESS.sub("", value) if isinstance(value, str) else value


def as_flags(settings: Settings, folder: Path, seed: int) -> Settings:
    """Without what only names this run: its seed, its folders and its time."""
    own_seed = re.compile(rf"(?<![a-z])(seed|s)[-_= ]?{seed}(?!\d)", re.I)
    flags = {}
    for key, value in settings.items():
        if isinstance(value, str):
            is_own_path = "/" in value and len(folder.name) > 3 and folder.name in value.split("/")
            if is_own_path or (STAMP.search(value) and not re.search("demo|data|load|commit", key)):
                continue
            value = own_seed.sub(r"\1N", value)
        if not OWN.search(key):
            flags[key] = value
    redaction.learn(settings)
    return redaction.redacted(flags)


def defines_experiment(key: str) -> bool:
    """Whether runs that differ in this setting or column are surely different experiments."""
    return key.lower() in NAME_KEYS or bool(SETTING.search(key.rpartition(".")[2]))


def env_in(settings: Settings) -> str | None:
    domain, task = _name(settings, DOMAIN_KEYS), task_in(settings)
    return (
        f"{domain}_{task}"
        if domain and task and "env_id" not in settings
        else _name(settings, ENV_KEYS)
    )


def task_in(settings: Settings) -> str | None:
    """Often the environment, but a config may also call training a task."""
    return _name(settings, TASK_KEYS)


def seed_in(settings: Settings) -> int | None:
    seeds = (str(settings.get(key)) for key in SEED_KEYS)
    return next((int(seed) for seed in seeds if seed.isdecimal()), None)


def _name(settings: Settings, keys: Iterable[str]) -> str | None:
    names = (settings.get(key) for key in keys)
    return next(
        (n for n in names if isinstance(n, str) and n and not n.startswith(("${", "???"))), None
    )

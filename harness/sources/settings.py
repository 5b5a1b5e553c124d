"""Reads a run's settings from its configuration files and logs, including its env and seed."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from harness.base import redaction
from harness.base.errors import UserError
from harness.sources.formats.common import EVENTS, WANDB_FILE, LogFile
from harness.sources.paths import EXPERIMENT_KEYS, HYPERPARAMETERS, STAMP

Settings = dict[str, Any]  # Nested keys are joined with dots, as in `optim.lr`.

# Where several of these files have a setting, the first one wins.
CONFIG_FILES = (
    *("config.json", "args.json", "variant.json", "params.json"),
    *(".hydra/config.yaml", "config.yaml", "hparams.yaml"),
)
ZOO_CONFIG_FILES = ("args.yml", "config.yml")  # In a subfolder named after the environment.
MAX_CONFIG_BYTES = 2**20
ENV_KEYS = (
    *("env_args.map_name", "env_args.key"),  # PyMARL, whose `env` names a family of environments
    *("env_id", "env", "env_name", "env.id", "env.env_id", "env.env_name", "env.name"),
    "environment",
)
DOMAIN_KEYS = ("domain_name", "domain", "env.domain", "env.domain_name", "env.name")
TASK_KEYS = ("task_name", "task", "env.task", "env.task_name", "task.name", "game")
SEED_KEYS = (
    *("seed", "random_seed", "env.seed", "training.seed", "train.seed", "experiment.seed"),
    "run.seed",
)
HYPERPARAMETER = re.compile(rf"(?<![a-z])(?:{HYPERPARAMETERS})(?![a-z])", re.I)
MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.I)  # As in the repr of a Python object.
# Settings that differ between the runs of one experiment: seeds, ids, times and output paths.
PER_RUN_KEY = re.compile(
    r"(^|[._])(seeds?|uuid|pid|host(name)?|timestamp|date|start_time|(run|job|trial|wandb)[._]?(id|name))$"
    r"|(^|[._])(log|logs|run|out|output|save|work|checkpoint|tensorboard|tb|video|results?|exp|wandb)"
    r"[._]?(dir|folder|path|file|log)$",
    re.I,
)
# A date or a hash in one of these settings identifies an input, so it is worth comparing.
INPUT_KEY = re.compile("demo|data|load|commit")


class _DataOnlyLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A YAML loader that reads tagged Python objects as plain data, and never constructs them."""


def _construct_as_data(loader: Any, tag: str, node: yaml.Node) -> Any:
    """Return a tagged YAML node, such as the RL Zoo's OrderedDict, as a dict, a list or text."""
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return dict(*items) if tag.endswith("OrderedDict") else items
    return node.value or tag.rpartition(":")[2]


_DataOnlyLoader.add_multi_constructor("", _construct_as_data)


def settings_in_folder(folder: Path) -> Settings:
    """Return the merged settings of a folder's configuration files, skipping unreadable files."""
    paths = [folder / name for name in CONFIG_FILES]
    for args_file in folder.glob(f"*/{ZOO_CONFIG_FILES[0]}"):
        if folder.name.startswith(args_file.parent.name):
            paths += [args_file.with_name(name) for name in ZOO_CONFIG_FILES]
    settings: Settings = {}
    for path in reversed(paths):
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError, yaml.YAMLError):
            for key, value in flattened(_load_config(path)):
                # None and -1 mean that a flag was not given, so they override nothing.
                if key not in settings or value not in (None, -1):
                    settings[key] = value
    return settings


def _load_config(path: Path) -> dict[Any, Any]:
    """Return the mapping in a JSON or YAML file, or nothing if it is too large or no mapping."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        return {}
    data = path.read_bytes()
    config = json.loads(data) if path.suffix == ".json" else yaml.load(data, _DataOnlyLoader)
    return config if isinstance(config, dict) else {}


def settings_in_log(file: LogFile) -> Settings:
    """Return the settings recorded inside a TensorBoard or W&B log. Other formats have none."""
    # A damaged log is reported later, when its curves are read.
    with contextlib.suppress(UserError, OSError, ValueError):
        if file.format in (EVENTS, WANDB_FILE):
            return dict(flattened(file.format.function("settings_in")(file.path)))
    return {}


def settings_in_run(folder: Path, files: Iterable[LogFile]) -> Settings:
    """Return the settings in a run's logs, its folder and the folders between the two.

    Configuration files override logs, and the run's own folder overrides its subfolders.
    """
    settings: Settings = {}
    folders = {folder: None}  # A dict serves as an ordered set.
    for file in files:
        settings = settings_in_log(file) | settings
        folders |= {parent: None for parent in file.path.parents if folder in parent.parents}
    for config_folder in reversed(folders):
        settings |= settings_in_folder(config_folder)
    return settings


def flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings as (dotted key, value), without memory addresses in their text."""
    for key, value in settings.items():
        name = prefix + MEMORY_ADDRESS.sub("", str(key))
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{name}.")
        else:
            yield name, MEMORY_ADDRESS.sub("", value) if isinstance(value, str) else value


def comparable_settings(settings: Settings, folder: Path, seed: int) -> Settings:
    """Return the settings that should be equal across an experiment's seeds, with secrets redacted.

    This leaves out what only identifies the run: its seed, its folders and its start time.
    """
    seed_in_text = re.compile(rf"(?<![a-z])(seed|s)[-_= ]?{seed}(?!\d)", re.I)
    comparable = {}
    for key, value in settings.items():
        if isinstance(value, str):
            is_run_path = "/" in value and len(folder.name) > 3 and folder.name in value.split("/")
            has_run_stamp = STAMP.search(value) and not INPUT_KEY.search(key)
            if is_run_path or has_run_stamp:
                continue
            value = seed_in_text.sub(r"\1N", value)
        if not PER_RUN_KEY.search(key):
            comparable[key] = value
    redaction.learn(settings)
    return redaction.redacted(comparable)


def defines_experiment(key: str) -> bool:
    """Return whether runs that differ in this setting are certainly different experiments."""
    return key.lower() in EXPERIMENT_KEYS or bool(HYPERPARAMETER.search(key.rpartition(".")[2]))


def env_in(settings: Settings) -> str | None:
    """Return the environment that the settings name, joining a domain and a task if both exist."""
    domain, task = _first_text(settings, DOMAIN_KEYS), task_in(settings)
    if domain and task and "env_id" not in settings:
        return f"{domain}_{task}"
    return _first_text(settings, ENV_KEYS)


def task_in(settings: Settings) -> str | None:
    """Return the `task` setting. It is often the environment, but may also be, say, "train"."""
    return _first_text(settings, TASK_KEYS)


def seed_in(settings: Settings) -> int | None:
    """Return the seed that the settings name, or None."""
    seeds = (str(settings.get(key)) for key in SEED_KEYS)
    return next((int(seed) for seed in seeds if seed.isdecimal()), None)


def _first_text(settings: Settings, keys: Iterable[str]) -> str | None:
    """Return the first of these settings that is text, and not an unresolved Hydra placeholder."""
    for key in keys:
        value = settings.get(key)
        if isinstance(value, str) and value and not value.startswith(("${", "???")):
            return value
    return None

"""A suite: the command, environments and seeds of a sweep, from a TOML file or from flags."""

import dataclasses
import math
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import UserError, nearest
from harness.git import Repository
from harness.runs import DEFAULT_MARGIN, DEFAULT_METRIC

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_RUNS = 100_000
PLACEHOLDERS = ("{env_id}", "{seed}", "{run_dir}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_shell_words(value: Any) -> bool:
    try:
        return _is_text(value) and bool(shlex.split(value))
    except ValueError:
        return False


def _is_range(value: Any) -> bool:
    pair = isinstance(value, list | tuple) and len(value) == 2
    return pair and all(map(_is_number, value)) and value[0] < value[1]


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _table_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_item, value.values()))


def _key(default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
    rule = {"expected": expected, "is_valid": is_valid}
    if isinstance(default, list | dict):
        return field(default_factory=type(default), metadata=rule)
    return field(default=default, metadata=rule)


def _text(default: str | None = None) -> Any:
    return _key(default, "text in quotes", _is_text)


def _whole(default: int | None, lowest: int) -> Any:
    expected = f"a whole number, {lowest} or more"
    return _key(default, expected, lambda value: type(value) is int and value >= lowest)


@dataclass(frozen=True)
class SlurmOptions:
    partition: str | None = _text()
    time: str | int | None = _key(
        None, 'minutes, or text such as "2:00:00"', lambda v: _is_text(v) or type(v) is int
    )
    cpus: int = _whole(1, 1)
    gpus: int = _whole(0, 0)
    memory: str | None = _key(None, 'text such as "8G"', _is_text)
    max_parallel: int | None = _whole(None, 1)
    options: list[str] = _key(
        [], 'a list such as ["--account=lab"], quoted as for a shell', _list_of(_is_shell_words)
    )


@dataclass(frozen=True)
class Suite:
    command: str = _text("")
    env_ids: list[str] = _key([], 'a list such as ["CartPole-v1"]', _list_of(_is_text))
    num_seeds: int = _whole(3, 1)
    start_seed: int = _whole(1, 0)
    extra_args: dict[str, str] = _key({}, "a table of env id = text", _table_of(_is_text))
    metric: str = _text(DEFAULT_METRIC)
    step_key: str | None = _text()
    margin: float = _key(
        DEFAULT_MARGIN,
        "a fraction between 0 and 1 (0.1 is 10%)",
        lambda v: _is_number(v) and 0 < v < 1,
    )
    score_ranges: dict[str, tuple[float, float]] = _key(
        {}, "a table of env id = [lowest, highest]", _table_of(_is_range)
    )
    log_dir: str | None = _key(
        None,
        "a folder below the working directory",
        lambda v: _is_text(v) and not Path(v).is_absolute() and ".." not in Path(v).parts,
    )
    setup: str | None = _text()
    timeout: float | None = _key(None, "seconds, above 0", lambda v: _is_number(v) and v > 0)
    retries: int = _whole(1, 0)
    workers: int | None = _whole(None, 0)
    gpus: list[int | str] = _key(
        [], "a list such as [0, 1]", _list_of(lambda v: type(v) is int or _is_text(v))
    )
    runs_per_gpu: int = _whole(1, 1)
    executor: str = _key("local", '"local" or "slurm"', lambda v: v in ("local", "slurm"))
    slurm: SlurmOptions = field(default_factory=SlurmOptions)

    @property
    def seeds(self) -> range:
        return range(self.start_seed, self.start_seed + self.num_seeds)

    def words(self, env_id: str) -> list[str]:
        """The command for one environment, split, with its placeholders still in it."""
        text = f"{self.command} {self.extra_args.get(env_id, '')}"
        text = text.replace("\\\n", " ").replace("\xa0", " ")  # as pasted from a shell or a page
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"Cannot split the command ({error}): {text}") from error
        if operators := {"&&", "||", "|", ";", ">", ">>", "2>&1"}.intersection(words):
            raise UserError(
                f"The command runs without a shell, so {operators.pop()!r} would reach the script "
                "as an argument. Put the steps in a script, or use: sh -c '... {env_id} {seed}'"
            )
        return words

    def command_for(self, env_id: str) -> str:
        return shlex.join(self.words(env_id))

    def require_placeholders(self, several_seeds: bool) -> None:
        """Without them, every run would be the same one under another name."""
        for env_id in self.env_ids:
            command = self.command_for(env_id)
            several_envs = len(self.env_ids) > 1 and env_id not in self.extra_args
            for needed, varies in (("{seed}", several_seeds), ("{env_id}", several_envs)):
                if varies and needed not in command and any(p in command for p in PLACEHOLDERS):
                    raise UserError(
                        "Nothing is appended to a command that has placeholders, and this one "
                        f"lacks {needed}, so its runs would all be alike. Add {needed} to it."
                    )

    def argv(self, env_id: str, seed: int, run_dir: str) -> list[str]:
        words = self.words(env_id)
        if not any(placeholder in word for word in words for placeholder in PLACEHOLDERS):
            return [*words, "--env-id", env_id, "--seed", str(seed)]
        for placeholder, value in zip(PLACEHOLDERS, (env_id, str(seed), run_dir), strict=True):
            words = [word.replace(placeholder, value) for word in words]
        return words


def load_suite(
    path: Path | None, flags: Mapping[str, Any] | None = None, at: str | None = None
) -> Suite:
    """The file's keys, overridden by `flags`. Slurm's flags are named `slurm_KEY`.

    With the ref `at`, the file is read as that commit has it, if it does.
    """
    keys = _read_toml(path, at) if path else {}
    slurm = keys.pop("slurm", {})
    if not isinstance(slurm, dict):
        raise UserError(f"{path}: `slurm` must be a table. Start it with the line [slurm].")
    _check_keys(Suite, keys, lambda key: f"{path}: `{key}`")
    _check_keys(SlurmOptions, slurm, lambda key: f"{path}: `slurm.{key}`")
    for table in ("extra_args", "score_ranges"):
        listed = [*keys.get("env_ids", []), *((flags or {}).get("env_ids") or [])]
        if listed and (strangers := sorted(set(keys.get(table, {})) - set(listed))):
            raise UserError(
                f"{path}: [{table}] has {strangers[0]!r}, which is not in env_ids. "
                f"Did you mean {nearest(strangers[0], listed)!r}? A key that is meant for the "
                "whole suite goes above the first [table]."
            )

    for owner, values, prefix in ((Suite, keys, ""), (SlurmOptions, slurm, "slurm_")):
        for key in dataclasses.fields(owner):
            value = (flags or {}).get(prefix + key.name)
            if value is not None:
                flag = "--" + (prefix + key.name).replace("_", "-")
                _check_keys(owner, {key.name: value}, lambda _, flag=flag: flag)  # type: ignore[misc]
                values[key.name] = value
    keys["env_ids"] = list(dict.fromkeys(keys.get("env_ids", [])))
    suite = Suite(**keys, slurm=SlurmOptions(**slurm))
    _check_work(suite, path)
    return suite


def _read_toml(path: Path, ref: str | None) -> dict[str, Any]:
    committed = Repository.required("check").file_at(ref, path) if ref else None
    try:
        return tomllib.loads((committed or path.read_bytes()).decode("utf-8-sig"))
    except OSError as error:
        raise UserError(
            f"Cannot read the suite {path}: {error.strerror}. Check the path."
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def _check_keys(owner: type, values: Mapping[str, Any], place: Callable[[str], str]) -> None:
    rules = {key.name: key.metadata for key in dataclasses.fields(owner)}
    for key, value in values.items():
        if key not in rules:
            raise UserError(
                f"{place(key)} is not a known key. Did you mean `{nearest(key, rules)}`?"
            )
        if not rules[key]["is_valid"](value):
            raise UserError(f"{place(key)} must be {rules[key]['expected']}, not {value!r}.")


def _check_work(suite: Suite, path: Path | None) -> None:
    for key in ("command", "env_ids"):
        if not getattr(suite, key):
            raise UserError(
                f"Nothing says which {key} to run. Pass --{key.replace('_', '-')}, "
                f"or set `{key}` in {path or 'a suite file'}."
            )
    if (runs := len(suite.env_ids) * suite.num_seeds) > MAX_RUNS:
        raise UserError(f"That is {runs:,} runs, and a sweep holds {MAX_RUNS:,}. Use fewer seeds.")
    suite.require_placeholders(several_seeds=suite.num_seeds > 1)

"""Reads a suite from a TOML file and from flags, and words what is wrong with either."""

import contextlib
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.base import redaction
from harness.base.cases import case_name
from harness.base.errors import UserError
from harness.base.git import Repository
from harness.base.keys import Model, validated
from harness.base.metrics import MetricChoice
from harness.base.suite import Acceptance, SlurmOptions, Suite
from harness.base.text import listing, nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_RUNS = 100_000
SUITE_NAME = "suite.toml"


def find_suite() -> Path:
    """In this folder or one above it, within the repository."""
    repository = Repository.around(Path.cwd())
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / SUITE_NAME).is_file():
            return folder / SUITE_NAME
        if not repository or folder == repository.root:
            break
    raise UserError(
        f"There is no {SUITE_NAME} here. Name a suite, or write one with: "
        'curvediff init --command "python train.py" --env-ids CartPole-v1'
    )


def load_suite(
    path: Path | None,
    flags: Mapping[str, Any] | None = None,
    at: str | None = None,
    choice: MetricChoice | None = None,
) -> Suite:
    """The file's keys, overridden by `flags` and `choice`. Slurm's flags are named `slurm_KEY`.

    With the ref `at`, the file is read as that commit has it, if it does.
    """
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    written = validated(Suite, _read_toml(path, at) if path else {}, lambda k: f"{path}: `{k}`")
    _refuse_rival_keys(written, path)
    suite = _overridden(written, given).scored_by(choice or MetricChoice()).read_from(path)
    redaction.learn(suite.variables)
    for text in (suite.setup or "", *(c.command for c in suite.named_commands().values())):
        redaction.learn_from(text)
    _check_work(suite, path)
    _check_names(suite, written, path)
    return suite


def acceptances_in(path: Path) -> dict[str, Acceptance]:
    """None, if the file is no suite."""
    with contextlib.suppress(UserError):
        return validated(Suite, {"accept": _read_toml(path, None).get("accept", {})}, str).accept
    return {}


def _overridden(suite: Suite, given: Mapping[str, Any]) -> Suite:
    changes = _from_flags(Suite, given)
    changes["slurm"] = suite.slurm.model_copy(update=_from_flags(SlurmOptions, given, "slurm_"))
    commands = suite.commands
    if text := changes.get("command"):  # one of [commands] by its name, or another in their place
        commands = {name: command for name, command in commands.items() if name == text}
    changes["commands"] = {}
    for name, command in commands.items():
        # --env-ids narrows a command that has environments of its own, and may leave it none.
        env_ids = [e for e in command.env_ids if e in changes.get("env_ids", command.env_ids)]
        step_key = changes.get("step_key", command.step_key)
        if env_ids or not command.env_ids:
            update = {"env_ids": env_ids, "step_key": step_key}
            changes["commands"][name] = command.model_copy(update=update)
    if commands and not changes["commands"]:
        raise UserError(
            f"No command of the suite runs on {listing(changes['env_ids'])}. Check --env-ids."
        )
    return suite.model_copy(update=changes)


def _refuse_rival_keys(suite: Suite, path: Path | None) -> None:
    for table in (suite, *suite.commands.values()):
        for one, several in (("command", "commands"), ("metric", "metrics"), ("goal", "metrics")):
            if getattr(table, one) and getattr(table, several, None):
                raise UserError(
                    f"{path} has both `{one}` and [{several}]. Move it into [{several}]."
                )
    for name in suite.commands.keys() & Suite.model_fields.keys():
        raise UserError(
            f"{path}: [commands] has `{name}`, which is a key of the whole suite. Move it above "
            "the first [table]."
        )


def _from_flags(model: type[Model], given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values = {key: given[prefix + key] for key in model.model_fields if prefix + key in given}
    checked = validated(model, values, lambda key: f"--{prefix}{key}".replace("_", "-"))
    return {key: getattr(checked, key) for key in values}


def _check_names(suite: Suite, written: Suite, path: Path | None) -> None:
    """A table may name what the file has, even if flags leave that out this time."""
    known = set(written.env_ids)
    for version in (suite, written):
        for name, command in version.named_commands().items():
            for env_id in command.env_ids or version.env_ids or suite.env_ids:
                known |= {env_id, case_name(name, env_id)}
    keys = {*suite.metrics, *(key for c in written.commands.values() for key in c.metrics)}
    rows = {f"{name} ({key})" for name in known for key in keys}
    for table in ("extra_args", "score_ranges", "watch", "accept"):
        known |= rows if table == "accept" else set()
        if strangers := sorted(set(getattr(suite, table)) - known):
            raise UserError(
                f"{path or 'The suite'}: `{table}` has {strangers[0]!r}, which is no env id or "
                f"case of it. Did you mean {nearest(strangers[0], known)!r}? A key that is meant "
                "for the whole suite goes above the first [table]."
            )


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


def _check_work(suite: Suite, path: Path | None) -> None:
    commands = suite.named_commands()
    for key in ("command", "env_ids"):
        if not getattr(suite, key) and not all(getattr(c, key) for c in commands.values()):
            raise UserError(
                f"Nothing says which {key} to run. Pass --{key.replace('_', '-')}, "
                f"or set `{key}` in {path or 'a suite file'}."
            )
    for env_id in suite.env_ids:
        if env_id.endswith(".toml") and Path(env_id).is_file():
            raise UserError(f"--env-ids took {env_id} for an environment. Put the suite first.")
    cases = suite.cases().values()
    if (runs := len(cases) * suite.num_seeds) > MAX_RUNS:
        raise UserError(f"That is {runs:,} runs, and a sweep holds {MAX_RUNS:,}. Use fewer seeds.")
    environments = Counter(case.command_name for case in cases)
    for case in cases:
        case.check_batches()
        if suite.num_seeds > 1:
            case.require("{seed}")
        has_own_arguments = bool({case.env_id, case.name} & suite.extra_args.keys())
        if environments[case.command_name] > 1 and not has_own_arguments:
            case.require("{env_id}")

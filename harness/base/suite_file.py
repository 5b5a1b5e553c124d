"""Load a suite from a TOML file and command-line flags, and explain any mistakes in them."""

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
    """Return the suite.toml in the current folder, or in a parent folder within the repository."""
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
    """Load a suite file, and override its settings with `flags` and `choice`.

    Slurm's flags are named `slurm_KEY`. If `at` is a git ref whose commit has the file, that
    version of the file is read.
    """
    flag_values = {name: value for name, value in (flags or {}).items() if value is not None}
    from_file = validated(Suite, _read_toml(path, at) if path else {}, lambda k: f"{path}: `{k}`")
    _refuse_conflicting_keys(from_file, path)
    suite = _with_flags(from_file, flag_values).scored_by(choice or MetricChoice()).read_from(path)
    redaction.learn(suite.variables)
    for text in (suite.setup or "", *(c.command for c in suite.named_commands().values())):
        redaction.learn_from(text)
    _check_runs(suite, path)
    _check_names(suite, from_file, path)
    return suite


def acceptances_in(path: Path) -> dict[str, Acceptance]:
    """Return a file's [accept] table, or an empty one if the file is not a valid suite."""
    with contextlib.suppress(UserError):
        return validated(Suite, {"accept": _read_toml(path, None).get("accept", {})}, str).accept
    return {}


def _with_flags(suite: Suite, flag_values: Mapping[str, Any]) -> Suite:
    """Return a copy of the suite with the flags' values in place of its own."""
    changes = _from_flags(Suite, flag_values)
    changes["slurm"] = suite.slurm.model_copy(
        update=_from_flags(SlurmOptions, flag_values, "slurm_")
    )
    commands = suite.commands
    # --command either selects one of [commands] by name, or replaces them all.
    if text := changes.get("command"):
        commands = {name: command for name, command in commands.items() if name == text}
    changes["commands"] = {}
    for name, command in commands.items():
        # For a command with its own environments, --env-ids only selects among them. If none is
        # left, the command is dropped.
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


def _refuse_conflicting_keys(suite: Suite, path: Path | None) -> None:
    """Raise if a suite has keys that exclude each other, or a top-level key inside [commands]."""
    for table in (suite, *suite.commands.values()):
        for key, table_name in (
            ("command", "commands"),
            ("metric", "metrics"),
            ("goal", "metrics"),
        ):
            if getattr(table, key) and getattr(table, table_name, None):
                raise UserError(
                    f"{path} has both `{key}` and [{table_name}]. Move it into [{table_name}]."
                )
    for name in suite.commands.keys() & Suite.model_fields.keys():
        raise UserError(
            f"{path}: [commands] has `{name}`, which is a key of the whole suite. Move it above "
            "the first [table]."
        )


def _from_flags(
    model: type[Model], flag_values: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Validate the flags that belong to a model, and return their values by field name."""
    values = {
        key: flag_values[prefix + key] for key in model.model_fields if prefix + key in flag_values
    }
    checked = validated(model, values, lambda key: f"--{prefix}{key}".replace("_", "-"))
    return {key: getattr(checked, key) for key in values}


def _check_names(suite: Suite, from_file: Suite, path: Path | None) -> None:
    """Raise if a table refers to an environment or a case that the suite does not have.

    Names from the file stay valid even if flags have deselected them this time.
    """
    valid_names = set(from_file.env_ids)
    for version in (suite, from_file):
        for name, command in version.named_commands().items():
            for env_id in command.env_ids or version.env_ids or suite.env_ids:
                valid_names |= {env_id, case_name(name, env_id)}
    metric_keys = {*suite.metrics, *(key for c in from_file.commands.values() for key in c.metrics)}
    metric_rows = {f"{name} ({key})" for name in valid_names for key in metric_keys}
    for table in ("extra_args", "score_ranges", "watch", "accept"):
        valid_names |= metric_rows if table == "accept" else set()
        if unknown_names := sorted(set(getattr(suite, table)) - valid_names):
            raise UserError(
                f"{path or 'The suite'}: `{table}` has {unknown_names[0]!r}, which is not one of "
                "the suite's env ids or cases. Did you mean "
                f"{nearest(unknown_names[0], valid_names)!r}? A key that is meant for the whole "
                "suite goes above the first [table]."
            )


def _read_toml(path: Path, ref: str | None) -> dict[str, Any]:
    """Parse a TOML file as it is at a git ref or, failing that, as it is on disk."""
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


def _check_runs(suite: Suite, path: Path | None) -> None:
    """Raise if the suite has nothing to run, too much to run, or runs that would be identical."""
    commands = suite.named_commands()
    for key in ("command", "env_ids"):
        if not getattr(suite, key) and not all(getattr(c, key) for c in commands.values()):
            raise UserError(
                f"No {key} was given. Pass --{key.replace('_', '-')}, or set `{key}` in "
                f"{path or 'a suite file'}."
            )
    for env_id in suite.env_ids:
        if env_id.endswith(".toml") and Path(env_id).is_file():
            raise UserError(
                f"--env-ids read {env_id} as an environment. Put the suite first, before the flags."
            )
    cases = suite.cases().values()
    if (runs := len(cases) * suite.num_seeds) > MAX_RUNS:
        raise UserError(
            f"The suite asks for {runs:,} runs, and the limit is {MAX_RUNS:,}. Use fewer seeds."
        )
    environments = Counter(case.command_name for case in cases)
    for case in cases:
        case.check_batches()
        if suite.num_seeds > 1:
            case.require("{seed}")
        has_own_arguments = bool({case.env_id, case.name} & suite.extra_args.keys())
        if environments[case.command_name] > 1 and not has_own_arguments:
            case.require("{env_id}")

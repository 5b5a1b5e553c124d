"""`init`: run a training command once, inspect its logs, and write a suite file for it."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.base import redaction
from harness.base.cases import with_seeds
from harness.base.errors import UserError
from harness.base.git import Repository
from harness.base.metrics import Metric, MetricChoice, usual_return
from harness.base.runs import log_tail
from harness.base.suite import Suite
from harness.base.suite_file import load_suite
from harness.base.text import listing
from harness.running.driver import Progress, run_sweep
from harness.running.sweep import Sweep
from harness.running.version import Version
from harness.sources.formats.common import LIKE_A_RETURN, AmbiguousStepError
from harness.sources.formats.printed import advise_on_printed
from harness.sources.logs import RunLogs
from harness.sources.options import ReadOptions
from harness.sources.stored import run_logs, with_logs_read
from harness.store.record import RunRecord
from harness.store.store import Store
from harness.store.trace import logs_elsewhere
from harness.workspace.checkout import LOG_FOLDERS, checked_out

# Suite keys that are written only if a flag sets them, or the trial run shows that they are needed.
OPTIONAL_KEYS = (
    "step_key",
    "restarts",
    "log_pattern",
    "log_dir",
    "share",
    "setup",
    "timeout",
    "margin",
)
RUN_IS_KEPT = "the trial run is kept, so it will not be repeated"
REFUSED_ARGUMENTS = re.compile(
    r"unrecognized (argument|option)|no such option|unknown command line flag|usage:", re.I
)


class Survey(NamedTuple):
    """What one run logged: its files, its metrics, and the candidates for the return and step."""

    files: list[Path]  # Relative to the run's folder.
    keys: list[str]
    return_key: str | None  # The metric that is scored if the suite names none.
    return_candidates: list[str]
    step_candidates: list[str]  # Empty unless the suite must choose a step key.
    problems: list[str]
    points: int = 0  # The number of values of the chosen metric.
    last_step: float | None = None


def survey_run(
    folder: Path, options: ReadOptions | None = None, metric: str | None = None
) -> Survey:
    """Inspect the logs in a run's folder. Unreadable logs are listed in `problems`, not raised."""
    options = options or ReadOptions()
    files = run_logs(folder, options)
    curves = RunLogs(files, options)(None)
    keys, standard_key = sorted(curves.logged), usual_return(curves.logged)
    similar_keys = sorted(filter(LIKE_A_RETURN.search, keys), key=len)
    candidates = list(dict.fromkeys(filter(None, [standard_key, *similar_keys])))
    key = metric or next(iter(candidates), "")
    problem, origin = curves.problems.get(key), curves.origins.get(key)
    steps = list(problem.candidates) if isinstance(problem, AmbiguousStepError) else []
    return Survey(
        [file.path.relative_to(folder) for file in files],
        keys,
        standard_key,
        candidates,
        steps,
        curves.unread + ([str(problem)] if problem and not steps else []),
        len(curves[key].steps) if origin else 0,
        float(curves[key].steps[-1]) if origin else None,
    )


class Trial(NamedTuple):
    """The trial run that `init` made, with the metric that it chose and what the run logged."""

    run: RunRecord
    metric: str
    survey: Survey


def init(
    path: Path, flags: Mapping[str, Any], choice: MetricChoice, store: Store, progress: Progress
) -> Trial:
    """Run one seed and, if that succeeds and logs a usable metric, write a suite to `path`.

    `flags` maps suite keys to the values given on the command line.
    """
    _require_new_file(path)
    suite = load_suite(None, flags, choice=choice)
    run = _run_one_seed(suite, store, progress)
    if run.status != "finished":
        raise UserError(_failure_message(run, suite, store))

    folder = store.folder(run.id)
    options = ReadOptions(suite.step_key, restarts=suite.restarts, log_pattern=suite.log_pattern)
    survey = survey_run(folder, options)
    keys = choice.keys or {_choose_return_key(survey, run, store): None}
    metric = next(iter(keys))
    options = replace(options, printed_as=metric)
    step_key = suite.step_key or _choose_step_key(survey_run(folder, options, metric))

    log_dir = suite.log_dir or _ignored_log_folder(run, survey)
    flags = {**flags, "step_key": step_key, "log_dir": log_dir}
    suite = load_suite(None, flags, choice=replace(choice, keys=keys))
    # This reuses the stored run, and scores it with the final settings.
    run = _run_one_seed(suite, store, progress)
    if run.failure:
        raise UserError(f"The run {run.failure}. Correct --metric; {RUN_IS_KEPT}.")
    survey = survey_run(folder, replace(options, step_key=step_key), metric)
    if survey.problems and not survey.points:
        raise UserError(survey.problems[-1])

    text = _suite_text(suite, {key: flags.get(key) for key in OPTIONAL_KEYS})
    _require_new_file(path)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return Trial(run, metric, survey)


def _require_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(
            f"{path} exists, and `init` never overwrites a suite. Edit it, or write "
            "another with --out FILE."
        )
    if not path.parent.is_dir():
        raise UserError(f"There is no folder {path.parent} for {path.name}. Create it first.")


def _run_one_seed(suite: Suite, store: Store, progress: Progress) -> RunRecord:
    """Run the first seed just as `baseline` and `check` would, so that they can reuse it."""
    slot = next(iter(suite.cases())), suite.start_seed
    with checked_out(suite, store) as checkout:
        version = Version.of(checkout, tags=[] if checkout.name else ["init"])
        # Store the run without metrics, since a missing metric is no failure before one is chosen.
        scoring = version.scoring[slot[0]]
        unscored = {**version.scoring, slot[0]: replace(scoring, metrics=())}
        sweep = Sweep.of(replace(version, scoring=unscored))
        run_sweep(sweep, [slot], progress)
        run = sweep.select().runs[slot]
    return with_logs_read(store.folder(run.id), run.with_(scoring=scoring))


def _ignored_log_folder(run: RunRecord, survey: Survey) -> str | None:
    """Return the git-ignored folder that the script logs to, unless it is a standard one.

    The logs of the user's manual runs accumulate there, and need not be copied for each run.
    """
    repository = Repository.around(Path.cwd())
    logs = [log.relative_to("work") for log in survey.files if log.is_relative_to("work")]
    folder = _folder_of([log for log in logs if not repository or repository.ignores(log)], run)
    return None if folder in LOG_FOLDERS else folder


def _folder_of(logs: list[Path], run: RunRecord) -> str | None:
    """Return the outermost folder that contains one of these logs and no tracked files."""
    repository = Repository.around(Path.cwd())
    for log in logs:
        if log.is_absolute() or not log.is_relative_to(run.spec.directory):
            continue
        for folder in reversed(log.relative_to(run.spec.directory).parents[:-1]):
            if not repository or not repository.paths("--", str(folder.absolute())):
                return str(folder)
    return None


def _failure_message(run: RunRecord, suite: Suite, store: Store) -> str:
    """Explain why the trial run failed, with advice based on its output."""
    case, folder = suite.cases()[run.case], store.folder(run.id)
    argv = with_seeds(case.argv(run.seed, str(folder)), [run.seed])
    output = "\n".join(log_tail(folder, 100))
    if "share = " in str(run.outcome.reason):
        advice = "Give `init` those paths with --share."
    elif REFUSED_ARGUMENTS.search(output):
        advice = (
            "If the script has other names for the environment and the seed, say where they go: "
            '--command "python train.py --env {env_id} --seed {seed}"'
        )
    elif "ModuleNotFoundError" in output:
        advice = "Activate the environment that the script trains in, and try again."
    elif run.status == "timeout":
        advice = "Train for fewer steps, or set a longer --timeout."
    else:
        advice = "Make that command work by itself, and try again."
    return (
        f"The run {run.outcome.reason}, so no suite was written. It was started as:\n"
        f"    {shlex.join(argv)}\n{advice}"
    )


def _choose_return_key(survey: Survey, run: RunRecord, store: Store) -> str:
    """Return the logged key that is the episodic return, or raise UserError with advice."""
    if survey.return_key:
        return survey.return_key
    if len(survey.return_candidates) == 1:
        return survey.return_candidates[0]
    if survey.return_candidates:
        raise UserError(
            f"Which of these is the return? {listing(survey.return_candidates, 40)}. "
            f"Say with --metric KEY; {RUN_IS_KEPT}."
        )
    if survey.keys:
        raise UserError(
            f"The run logged {listing(survey.keys, 40)}, and none looks like a return. If one is "
            f"the score, say so with --metric KEY; {RUN_IS_KEPT}. If the script should have "
            "logged a return, perhaps no episode ended, or it needs an older Gymnasium: "
            "CleanRL's scripts log none on 1.0 and later."
        )
    if survey.problems:
        raise UserError(f"The run's logs cannot be read. {survey.problems[0]}")
    if elsewhere := logs_elsewhere(run, store):
        raise UserError(
            f"The run logged to {elsewhere[0]}, outside its own folder. Pass the run's folder to "
            f'the script with {{run_dir}}, as in: --command "python train.py {{env_id}} {{seed}} '
            f'--logs {{run_dir}}"'
        )
    if run.scoring.log_pattern:
        raise UserError(
            f"No line that the run printed matches --log-pattern. Correct it; {RUN_IS_KEPT}."
        )
    raise UserError(
        "The run finished, but logged nothing that curvediff can find. Make the script write "
        "TensorBoard events, or a metrics.csv with a `step` column, below its working directory, "
        "or pass it a folder with {run_dir} in --command. "
        + advise_on_printed(store.folder(run.id) / "output.log", None)
    )


def _choose_step_key(survey: Survey) -> str | None:
    """Return the step key to write in the suite, or None if the default works."""
    if len(survey.step_candidates) > 1:
        raise UserError(
            f"Which of these counts the steps? {listing(survey.step_candidates, 40)}. "
            f"Say with --step-key KEY; {RUN_IS_KEPT}."
        )
    return next(iter(survey.step_candidates), None)


def _suite_text(suite: Suite, optional: Mapping[str, Any]) -> str:
    case = next(iter(suite.cases().values()))
    is_appended = len(case.argv(0, "")) > len(case.words)
    argument_rule = (
        "gets --env-id ID --seed N" if is_appended else "has its {placeholders} filled in"
    )
    main, *other_metrics = case.metrics
    lines = [
        "# What `curvediff check` runs. Keep the runs short, but long enough to learn.",
        "",
        f"# The command {argument_rule}.",
        f"command = {_toml(suite.command)}",
        f"env_ids = {_toml(suite.env_ids)}",
        *([] if other_metrics else [f"metric = {_toml(main.key)}", *_goal(main)]),
        *(f"{key} = {_toml(value)}" for key, value in optional.items() if value is not None),
        "",
        f"# A pass rules out a {main.margin:.0%} drop (`margin`) in the environments' mean,",
        f"# and a {suite.guard:.0%} drop (`guard`) on each.",
        'gate = "suite"',
    ]
    if other_metrics:
        lines += ["", "[metrics]"]
        lines += [f"{_toml(m.key)} = {{{''.join(_goal(m))}}}" for m in case.metrics]
    return "\n".join(lines) + "\n"


def _goal(metric: Metric) -> list[str]:
    return [] if metric.goal_is_default else [f"goal = {_toml(metric.goal)}"]


def _toml(value: str | float | list[str]) -> str:
    """Format a value as TOML. Secrets are replaced by their names, since a suite is committed."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if not isinstance(value, str):
        return repr(value)
    text = redaction.without_known_secrets(value)
    if text.isprintable() and "'" not in text and ('"' in text or "\\" in text):
        return f"'{text}'"
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

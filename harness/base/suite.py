"""The suite: the settings that say what to run, how to score it, and where to run it."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pathspec
from pydantic import BeforeValidator, Field, PrivateAttr

from harness.base.cases import Case, case_name, require_room_for_arguments, split_command
from harness.base.errors import UserError
from harness.base.keys import (
    Count,
    EnvIds,
    Expect,
    Fraction,
    Key,
    Keys,
    ScoreRange,
    Seconds,
    Text,
    Whole,
    where,
)
from harness.base.metrics import (
    DEFAULT_MARGIN,
    UNNAMED,
    Goal,
    Metric,
    MetricChoice,
    MetricOptions,
    Metrics,
    with_score_range,
)

# Marks the cut in an output.log that grew too long.
LOG_CUT_MARKER = "\n[curvediff cut the middle of this log]\n"
# Names that only a logger would use. Other readable files, such as metrics_list.csv, may be inputs.
LOG_NAME = re.compile(
    r"(^|/)((metrics|progress)\.csv|(metrics|scores)\.jsonl|progress\.(txt|json)|evaluations\.npz)$"
    r"|monitor\.csv$|tfevents[^/]*$|(^|/)run-[^/]+\.wandb$"
)
DEFAULT_GUARD = 0.5
DEFAULT_IGNORE = (
    *("docs/**", "doc/**", "*.md", "*.rst", "LICENSE*", "LICENCE*", "COPYING*", "CITATION.cff"),
    *(".github/**", ".gitlab-ci.yml", ".circleci/**", ".pre-commit-config.yaml", ".gitignore"),
    "tests/",
)


class SlurmOptions(Keys):
    """The suite's [slurm] table: the resources for each job."""

    partition: Text | None = Field(default=None, description="the partition")
    time: Annotated[Text | int | None, Expect('minutes, or text such as "2:00:00"', "TIME")] = (
        Field(default=None, description="the time limit, as sbatch takes it")
    )
    cpus: Count = Field(default=1, description="CPUs")
    gpus: Whole = Field(default=0, description="GPUs")
    memory: Annotated[Text | None, Expect('text such as "8G"', "SIZE")] = Field(
        default=None, description="memory, such as 8G"
    )
    max_parallel: Count | None = Field(default=None, description="the most jobs to run at once")
    options: Annotated[
        list[Annotated[str, where(shlex.split)]],
        Expect('a list such as ["--account=lab"], quoted as for a shell'),
    ] = Field(default=[], description="other options for sbatch, as in --slurm-options=--qos=low")


def is_log_name(path: str | os.PathLike[str]) -> bool:
    """Return whether a file's name shows that it is a log, to which a script might append."""
    return bool(LOG_NAME.search(os.fspath(path)))


def _has_step_and_value_groups(pattern: str) -> bool:
    """Return whether a pattern is a valid regular expression with groups `step` and `value`."""
    try:
        return re.compile(pattern).groupindex.keys() >= {"step", "value"}
    except re.error:
        return False


LogPattern = Annotated[
    str,
    where(_has_step_and_value_groups),
    Expect(
        "a regular expression with groups named `step` and `value`, such as "
        r"'step (?P<step>\d+): (?P<value>\S+)'",
        "REGEX",
    ),
]
Restarts = Annotated[
    Literal["continue", "replace"], Expect('"continue" or "replace"', "continue|replace")
]


Gate = Annotated[Literal["each", "suite"], Expect('"each" or "suite"', "each|suite")]
MetricTable = Annotated[
    dict[Text, MetricOptions], Expect('a table such as "loss" = { goal = "min", margin = 0.2 }')
]


AuditCheck = Literal[
    "reward-alignment", "episode-leak", "bootstrap", "time-limit", "terminal", "autoreset",
    "broadcast", "discount", "image-layout", "optimizer", "seeding", "ranks",
]  # fmt: skip


class Acceptance(Keys):
    """An entry of [accept]: a drop that the change is meant to cause, and the reason for it."""

    drop: Fraction
    reason: Annotated[Text, Field(max_length=300), Expect("text of up to 300 characters")]


@dataclass(frozen=True)
class Policy:
    """The thresholds for judging a comparison. Each metric also has its own goal and margin."""

    margin: float = DEFAULT_MARGIN  # The main metric's margin.
    false_alarms: float = 0.05  # The rate of false alarms, for all tests together.
    tail: float = 0.025  # The probability outside a confidence interval, on each side.
    gate: Gate = "each"
    # With gate = "suite", the drop that no single case may have.
    guard: float = DEFAULT_GUARD
    watch: tuple[str, ...] = ()  # The cases that cannot block a pass.
    strict: bool = False
    max_seeds: int | None = None  # Set only when seeds are added in rounds.
    # The drops that the change under test declares as intended.
    accepted: Mapping[str, Acceptance] = field(default_factory=dict)


def _is_inside_working_directory(folder: str) -> bool:
    """Return whether a path is relative and stays inside the working directory."""
    return not Path(folder).is_absolute() and ".." not in Path(folder).parts


Folder = Annotated[Text, where(_is_inside_working_directory)]


def _as_table(command: Any) -> Any:
    return {"command": command} if isinstance(command, str) else command


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


class Command(Keys):
    """An entry of [commands]. Settings that it leaves out are taken from the suite."""

    command: Text
    env_ids: EnvIds = []
    metric: Key | None = None
    goal: Goal | None = None
    metrics: MetricTable = {}
    step_key: Key | None = None
    log_pattern: LogPattern | None = None


class Suite(Keys):
    """All the settings of a suite file. The `with_` methods return modified copies."""

    command: Text = Field(
        default="",
        description=(
            "the training command. It gets --env-id ID --seed N appended, unless it has "
            "{env_id}, {seed} or {run_dir}"
        ),
    )
    commands: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[\w.+-]{1,50}$")],
            Annotated[Command, BeforeValidator(_as_table)],
        ],
        Expect('a table such as ppo = "python ppo.py", with no spaces or slashes in the names'),
    ] = {}
    env_ids: EnvIds = Field(default=[], description="the environments")
    num_seeds: Count = Field(default=3, description="the number of seeds")
    start_seed: Whole = Field(default=1, description="the first seed")
    extra_args: Annotated[dict[str, Text], Expect("a table of env id = text")] = {}
    variables: Annotated[
        dict[Annotated[str, Field(pattern=r"^\w+$")], Annotated[str, BeforeValidator(_as_text)]],
        Expect('a table such as XLA_FLAGS = "--xla_gpu_deterministic_ops=true"'),
    ] = {}
    log_dir: Annotated[
        Folder | list[Folder] | None, Expect("a folder below the working directory, or a list")
    ] = None
    share: Annotated[list[Text], Expect('a list of paths such as ["data/"]', "PATH")] = Field(
        default=[],
        description="git-ignored paths that runs use in place, instead of as private copies",
    )
    setup: Text | None = None
    ignore: Annotated[list[Text], Expect('a list such as ["docs/**", "*.md"]')] = list(
        DEFAULT_IGNORE
    )

    metric: Key | None = Field(
        default=None, description="the metric to score; may be repeated (default: the return)"
    )
    goal: Goal | None = Field(
        default=None,
        description="whether the preceding --metric should be high or low (default: max)",
    )
    metrics: MetricTable = {}
    step_key: Key | None = Field(default=None, description="the key or column that holds the step")
    log_pattern: LogPattern | None = None  # For a script that only prints its scores.
    restarts: Restarts | None = Field(
        default=None,
        description=(
            "if a step counter starts again, whether the new data continues the run or replaces it"
        ),
    )
    margin: Fraction = Field(
        default=DEFAULT_MARGIN, description="the smallest relative drop that matters"
    )
    score_ranges: Annotated[
        dict[str, ScoreRange], Expect("a table of env id = [lowest, highest]")
    ] = {}
    gate: Gate = Field(
        default="each",
        description=(
            "whether a pass must rule out the margin on each case, or only in the suite's mean"
        ),
    )
    guard: Fraction = Field(
        default=DEFAULT_GUARD,
        description="with --gate suite, the drop that no single case may have",
    )
    watch: Annotated[list[Text], Expect('a list such as ["dqn/Acrobot-v1"]', "CASE")] = Field(
        default=[], description="cases that can raise an alarm, but cannot block a pass"
    )
    accept: Annotated[
        dict[Text, Acceptance],
        Expect('a table such as "Hopper-v5" = { drop = 0.3, reason = "Why" }'),
    ] = {}
    allow: Annotated[
        dict[AuditCheck, Annotated[Text, Field(max_length=300)]],
        Expect(
            'a table such as time-limit = "Why", with reasons of up to 300 characters for any of '
            + ", ".join(get_args(AuditCheck))
        ),
    ] = {}

    workers: Whole | None = Field(
        default=None, description="how many runs at once (default: one for each core)"
    )
    seeds_per_batch: Count = Field(
        default=50, description="with {seeds} in the command, the most seeds for one process"
    )
    gpus: Annotated[list[int | Text], Expect("a list such as [0, 1]", "ID")] = Field(
        default=[], description="spread the runs over these GPUs"
    )
    runs_per_gpu: Count = Field(default=1, description="how many runs at once on each GPU")
    timeout: Seconds | None = Field(default=None, description="stop a run after this long")
    retries: Whole = Field(
        default=1, description="how often to repeat a run that was killed or preempted"
    )
    executor: Annotated[Text, Expect('"local" or "slurm"', "NAME")] = Field(
        default="local", description="where to run: local or slurm"
    )
    slurm: Annotated[SlurmOptions, Expect("a table, under the line [slurm]")] = SlurmOptions()

    _choice: MetricChoice = PrivateAttr(default=MetricChoice())
    _arguments: str = PrivateAttr(default="")
    _python: str | None = PrivateAttr(default=None)
    _path: Path | None = PrivateAttr(default=None)
    _earlier: "Suite | None" = PrivateAttr(default=None)

    @property
    def path(self) -> Path | None:
        """The file that the suite was read from, if any."""
        return self._path

    @property
    def seeds(self) -> range:
        return range(self.start_seed, self.start_seed + self.num_seeds)

    @property
    def arguments(self) -> str:
        """The arguments that one side of an ablation appends to every command."""
        return self._arguments

    @property
    def log_dirs(self) -> list[str]:
        return [self.log_dir] if isinstance(self.log_dir, str) else self.log_dir or []

    @property
    def policy(self) -> Policy:
        watch = tuple(name for name, case in self.cases().items() if case.watched)
        return Policy(gate=self.gate, guard=self.guard, watch=watch)

    def with_arguments(self, arguments: str) -> "Suite":
        """Return a copy that appends these arguments to every command."""
        for command in self.named_commands().values() if arguments.strip() else ():
            require_room_for_arguments(command.command, arguments)
        suite = self.model_copy()
        suite._arguments = arguments.strip()
        return suite

    @property
    def python(self) -> str | None:
        """The interpreter that one side of a check uses instead of its commands' own, if any."""
        return self._python

    def with_python(self, python: str | os.PathLike[str] | None) -> "Suite":
        """Return a copy that runs with this Python, given as an executable or an environment."""
        if not python:
            return self
        path = Path(python).expanduser()
        if not (executable := shutil.which(path / "bin/python" if path.is_dir() else str(path))):
            raise UserError(
                f"{python} is not a Python interpreter. Name one, as in: ../old-venv/bin/python"
            )
        for command in self.named_commands().values():
            if tool := re.search(r"\b(uv|poetry|conda|pdm|pixi) run\b", command.command):
                raise UserError(
                    f"`{tool[0]}` picks its own Python, so it cannot use {python}. Remove it from "
                    "the command."
                )
        suite = self.model_copy()
        suite._python = str(Path(executable).absolute())
        return suite

    def scored_by(self, choice: MetricChoice) -> "Suite":
        """Return a copy whose metrics are overridden by those chosen on the command line."""
        suite = self.model_copy()
        suite._choice = choice
        return suite

    def read_from(self, path: Path | None) -> "Suite":
        """Return a copy that records the file that it was read from."""
        suite = self.model_copy()
        suite._path = path and path.resolve()
        return suite

    def as_run_by(self, earlier: "Suite") -> "Suite":
        """Return a copy that runs as an earlier version of the suite did.

        The cases and margins stay this suite's. The commands, variables and metric names come from
        the earlier suite, so that they suit the base's code.
        """
        keys = ("variables", "setup", "log_dir", "restarts")
        suite = self.model_copy(update={key: getattr(earlier, key) for key in keys})
        suite._earlier = earlier.with_arguments(self._arguments)
        return suite

    def named_commands(self) -> dict[str, Command]:
        """Return the commands by name. A suite's single `command` has the empty name."""
        return self.commands or {"": Command.model_construct(command=self.command)}

    def cases(self) -> dict[str, Case]:
        """Return the suite's cases by name: each command on each of its environments."""
        cases = (
            self._as_earlier(self._case(name, command, env_id))
            for name, command in self.named_commands().items()
            for env_id in command.env_ids or self.env_ids
        )
        return {case.name: case for case in cases}

    def _as_earlier(self, case: Case) -> Case:
        """Give a case the command and metric names that it has in the earlier suite, if any."""
        if not self._earlier:
            return case
        commands = self._earlier.named_commands()
        was_renamed = len(commands) == len(self.named_commands()) == 1
        name = next(iter(commands)) if was_renamed else case.command_name
        if name not in commands:
            return case
        old = self._earlier._case(name, commands[name], case.env_id)
        # Keys that only one of the suites has are taken to be renames, and are paired in order.
        old_keys, new_keys = ([metric.key for metric in c.metrics] for c in (old, case))
        removed_keys = (key for key in old_keys if key not in new_keys)
        metrics = tuple(
            m if m.key in old_keys else m.with_(key=next(removed_keys, None)) for m in case.metrics
        )
        return replace(
            case,
            words=old.words,
            metrics=metrics,
            step_key=old.step_key,
            log_pattern=old.log_pattern,
        )

    def _case(self, name: str, command: Command, env_id: str) -> Case:
        """Build the case for one command and environment."""
        # Tables may refer to a case by its env id or by its full name.
        names = list(dict.fromkeys([env_id, case_name(name, env_id)]))
        extra = [self.extra_args.get(key, "") for key in names]
        words = split_command(" ".join([command.command, *extra, self._arguments]))
        ranges = [self.score_ranges[key] for key in names if key in self.score_ranges]
        metrics = with_score_range(self._metrics(command), ranges[-1] if ranges else None)
        watched = any(key in self.watch for key in names)
        step_key = command.step_key or self.step_key
        metrics, pattern = self._choice.applied_to(metrics), command.log_pattern or self.log_pattern
        return Case(name, env_id, words, metrics, step_key, watched, pattern)

    def _metrics(self, command: Command) -> Metrics:
        """Return a command's metrics, which are the suite's unless the command names its own."""
        owner = command if command.metric or command.metrics else self
        metrics = []
        for key in owner.metrics or [owner.metric or UNNAMED]:
            options = owner.metrics.get(key) or self.metrics.get(key) or MetricOptions()
            metric = Metric.named(key, self.margin).with_(goal=command.goal or owner.goal)
            metrics.append(metric.with_(**vars(options)))
        return tuple(metrics)


def path_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that tests a path against patterns in .gitignore's syntax."""
    lines = (pattern.strip().replace("./", "/", pattern.startswith("./")) for pattern in patterns)
    return pathspec.GitIgnoreSpec.from_lines(lines).match_file

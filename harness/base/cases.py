"""Cases and their command lines. A case is one training command on one environment."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.base import redaction
from harness.base.errors import UserError
from harness.base.metrics import Metrics

PLACEHOLDERS = ("{env_id}", "{seed}", "{run_dir}")
# In a command that trains several seeds in one process.
SEEDS = "{seeds}"
SHELLS = ("sh", "bash", "zsh", "dash")


def case_name(command_name: str, env_id: str) -> str:
    """Return a case's display name: `command/env`, or only the env if the command has no name."""
    return f"{command_name}/{env_id}" if command_name else env_id


@dataclass(frozen=True)
class Case:
    """One training command on one environment, with the settings for scoring its logs."""

    command_name: str  # The key in [commands]. It is empty for a suite's single `command`.
    env_id: str
    words: tuple[str, ...]  # The command line, with its placeholders not yet filled in.
    metrics: Metrics
    step_key: str | None
    # A watched case can raise an alarm, but cannot block a pass.
    watched: bool
    log_pattern: str | None = None

    @property
    def name(self) -> str:
        return case_name(self.command_name, self.env_id)

    @functools.cached_property
    def command(self) -> str:
        """The command line as it is stored and shown, with secrets redacted."""
        return redaction.redact(shlex.join(self.words))

    @property
    def is_timed(self) -> bool:
        """Whether any of the case's metrics measures time or speed."""
        return any(metric.timing for metric in self.metrics)

    @property
    def trains_in_batches(self) -> bool:
        """Whether one process of this command can train several seeds."""
        return self.has(SEEDS)

    def has(self, *placeholders: str) -> bool:
        """Return whether the command contains any of these placeholders."""
        return any(placeholder in word for word in self.words for placeholder in placeholders)

    def require(self, placeholder: str) -> None:
        """Raise if the command uses placeholders but lacks this one."""
        alternatives = (placeholder, SEEDS) if placeholder == "{seed}" else (placeholder,)
        if self.has(*PLACEHOLDERS, SEEDS) and not self.has(*alternatives):
            raise UserError(
                f"The command lacks {placeholder}, so all its runs would be the same. curvediff "
                f"appends no arguments to a command that has placeholders. Add {placeholder} to: "
                f"{self.command}"
            )

    def check_batches(self) -> None:
        """Raise if the command uses {seeds} in a way that cannot work."""
        if not self.trains_in_batches:
            return
        if self.has("{seed}"):
            problem = "cannot also have {seed}. Keep one of them"
        elif self.log_pattern:
            problem = (
                "prints the output of all its seeds together, so `log_pattern` cannot separate "
                "them. Use {seed} instead"
            )
        elif any(SEEDS in word and word != SEEDS and " " not in word for word in self.words):
            problem = "gets one argument for each seed. Put a space on each side of {seeds}"
        else:
            return
        raise UserError(f"A command with {SEEDS} {problem}: {self.command}")

    def argv(self, seed: int, run_dir: str) -> list[str]:
        """Return the command line for one seed. Any {seeds} is left for `with_seeds` to fill in."""
        if not self.has(*PLACEHOLDERS, SEEDS):
            return [*self.words, "--env-id", self.env_id, "--seed", str(seed)]
        words = list(self.words)
        for placeholder, value in zip(PLACEHOLDERS, (self.env_id, str(seed), run_dir), strict=True):
            words = [word.replace(placeholder, value) for word in words]
        return words


def with_seeds(argv: Sequence[str], seeds: Sequence[int]) -> list[str]:
    """Replace {seeds} in a command line with one argument for each seed.

    Inside a longer argument, such as the text of `sh -c`, the seeds are separated by spaces.
    """
    numbers = [str(seed) for seed in seeds]
    filled = (numbers if w == SEEDS else [w.replace(SEEDS, " ".join(numbers))] for w in argv)
    return [word for replacement in filled for word in replacement]


def require_room_for_arguments(command: str, arguments: str) -> None:
    """Raise if the command would ignore appended arguments, as `sh -c TEXT` does.

    Both sides of an ablation would otherwise run exactly the same thing.
    """
    words = split_command(command)
    for program, flag, text in zip(words, words[1:], words[2:], strict=False):
        is_shell = Path(program).name in SHELLS and flag.startswith("-") and flag.endswith("c")
        if is_shell and not any(name in text for name in ("$@", "$*", "$1", "${")):
            raise UserError(
                f"The shell would drop the added arguments ({arguments}). Pass them on, as in: "
                f"""{program} -c '... "$@"' {program}"""
            )


def split_command(text: str) -> tuple[str, ...]:
    """Split a command into arguments as a shell would, and refuse shell operators."""
    # Pasted commands often have line continuations and non-breaking spaces.
    text = text.replace("\\\n", " ").replace("\xa0", " ")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(
            f"Cannot split the command into arguments ({error}). Check its quotes: {text}"
        ) from error
    if operators := {"&&", "||", "|", ";", ">", ">>", "2>&1"}.intersection(words):
        raise UserError(
            f"The command runs without a shell, so {operators.pop()!r} would reach the script "
            "as an argument. Put the steps in a script, or use: sh -c '... {env_id} {seed}'"
        )
    return tuple(words)

"""A case: one command on one environment."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.base import redaction
from harness.base.errors import UserError
from harness.base.metrics import Metrics

PLACEHOLDERS = ("{env_id}", "{seed}", "{run_dir}")
SEEDS = "{seeds}"
SHELLS = ("sh", "bash", "zsh", "dash")


def case_name(command_name: str, env_id: str) -> str:
    return f"{command_name}/{env_id}" if command_name else env_id


@dataclass(frozen=True)
class Case:
    command_name: str  # its key in [commands]; empty for a suite's single `command`
    env_id: str
    words: tuple[str, ...]  # with the placeholders still in them
    metrics: Metrics
    step_key: str | None
    watched: bool
    log_pattern: str | None = None

    @property
    def name(self) -> str:
        return case_name(self.command_name, self.env_id)

    @functools.cached_property
    def command(self) -> str:
        """As it is stored and shown."""
        return redaction.redact(shlex.join(self.words))

    @property
    def is_timed(self) -> bool:
        return any(metric.timing for metric in self.metrics)

    @property
    def trains_in_batches(self) -> bool:
        return self.has(SEEDS)

    def has(self, *placeholders: str) -> bool:
        return any(placeholder in word for word in self.words for placeholder in placeholders)

    def require(self, placeholder: str) -> None:
        alternatives = (placeholder, SEEDS) if placeholder == "{seed}" else (placeholder,)
        if self.has(*PLACEHOLDERS, SEEDS) and not self.has(*alternatives):
            raise UserError(
                "Nothing is appended to a command that has placeholders, and this one lacks "
                f"{placeholder}, so its runs would all be alike. Add {placeholder} to: "
                f"{self.command}"
            )

    def check_batches(self) -> None:
        if not self.trains_in_batches:
            return
        if self.has("{seed}"):
            problem = "cannot also have {seed}. Keep one of them"
        elif self.log_pattern:
            problem = (
                "prints for all its seeds at once, which `log_pattern` cannot part. Use {seed}"
            )
        elif any(SEEDS in word and word != SEEDS and " " not in word for word in self.words):
            problem = "gets one argument for each seed. Put a space on each side of {seeds}"
        else:
            return
        raise UserError(f"A command with {SEEDS} {problem}: {self.command}")

    def argv(self, seed: int, run_dir: str) -> list[str]:
        """With {seeds} still in it, for `with_seeds`."""
        if not self.has(*PLACEHOLDERS, SEEDS):
            return [*self.words, "--env-id", self.env_id, "--seed", str(seed)]
        words = list(self.words)
        for placeholder, value in zip(PLACEHOLDERS, (self.env_id, str(seed), run_dir), strict=True):
            words = [word.replace(placeholder, value) for word in words]
        return words


def with_seeds(argv: Sequence[str], seeds: Sequence[int]) -> list[str]:
    """Inside a longer word, such as the text of `sh -c`, the seeds are parted by spaces."""
    numbers = [str(seed) for seed in seeds]
    filled = (numbers if w == SEEDS else [w.replace(SEEDS, " ".join(numbers))] for w in argv)
    return [word for words in filled for word in words]


def require_room_for_arguments(command: str, arguments: str) -> None:
    """`sh -c TEXT` ignores what follows, so both sides of an ablation would run the same."""
    words = split_command(command)
    for program, flag, text in zip(words, words[1:], words[2:], strict=False):
        is_shell = Path(program).name in SHELLS and flag.startswith("-") and flag.endswith("c")
        if is_shell and not any(name in text for name in ("$@", "$*", "$1", "${")):
            raise UserError(
                f"The shell would drop the added arguments ({arguments}). Hand them on, as in: "
                f"""{program} -c '... "$@"' {program}"""
            )


def split_command(text: str) -> tuple[str, ...]:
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
    return tuple(words)

"""Classify the paths in a command: programs are run in place, and data is copied for each run."""

import glob
import re
from collections.abc import Iterable, Iterator

from harness.base.cases import Case
from harness.workspace.python import interpreter_of, is_environment, is_python

SCRIPT_SUFFIXES = (".py", ".sh")


def split_flag(word: str) -> tuple[str, str]:
    """Split a word into its leading `--flag=` or `name=`, if it has one, and its value."""
    flag = re.match(r"(-[^=]*|[\w.+@]+)=", word)
    return (flag[0], word[flag.end() :]) if flag else ("", word)


def program_words(cases: Iterable[Case]) -> set[str]:
    """Return the words that name a program or its environment, rather than data.

    A script outside the repository needs the modules beside it, so a copy of it would not run.
    """
    programs = set()
    for case in cases:
        words = _with_env_id(case)
        scripts = [position for position, w in enumerate(words) if w.endswith(SCRIPT_SUFFIXES)]
        programs |= {words[0], *interpreter_of(words)}
        programs |= {w for w in words if is_python(w) or is_environment(split_flag(w)[1] or "/")}
        programs |= {
            words[position]
            for position in scripts
            if not split_flag(words[position])[0]
            # After the first script, one that follows a flag is that flag's value.
            if position == scripts[0] or not words[position - 1].startswith("-")
        }
    return programs


def data_paths(cases: Iterable[Case], programs: set[str]) -> Iterator[str]:
    """Yield the words of the commands that are not programs, as possible paths of data.

    A word that contains `{seed}` also yields the existing files that match it for any seed.
    """
    for case in cases:
        for word in _with_env_id(case):
            if word not in programs and (value := split_flag(word)[1]):
                yield value
                if "{seed}" in value:
                    yield from glob.glob(glob.escape(value).replace("{seed}", "[0-9]*"))


def _with_env_id(case: Case) -> list[str]:
    return [word.replace("{env_id}", case.env_id) for word in case.words]

"""Keeps secrets out of all that we show, store or send: by name, by value and by shape."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from harness.base.files import digest

Data = TypeVar("Data")

SHORTEST_SECRET = 8  # a shorter value, such as "1" or "true", would match innocent text
PASSWORD = re.compile(r"(pass(word|wd|phrase)|_(pass|pwd))$")
SECRET_NAME = re.compile(
    rf"{PASSWORD.pattern}|(secret|credentials?|token|apikey)$|(^|_)(auth(orization)?|cookie)$"
    r"|_(pat|dsn|webhook(_url)?)$|(api|access|secret|private|licen[cs]e|account|wandb|ssh)_?key$"
)
NOT_SECRET = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|cls|mask|stop|start|end|next|last|first|image|special|per|max|min)"
    r"_token$|_(first|second|forward|backward|single|two|multi|low|high)_pass$"
)
RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=_-]{16,}")
NOT_A_VALUE = re.compile(r"(?i)(none|null|true|false|<redacted-\w+>|\(secret \w+\)|[${].*|)", re.S)
NUMBER = re.compile(
    r"(?i)-?(\d+(\.\d*)?(e[-+]?\d{1,3})?|nan|inf(inity)?)}*"
)  # it may end a JSON object
MASK_OF_A_VARIABLE = re.compile(r"\(secret \w{12}\)")
# In each, the last group is the secret.
SHAPES = re.compile(
    r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abprs]-|wandb_v1_|pypi-|npm_|dapi|AIza)"
    r"((?=[\w-]{0,200}[\dA-Z])[A-Za-z0-9][\w-]{19,})"
    r"|\b(?:AKIA|ASIA)([A-Z0-9]{16})\b"
    r"|\b(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|\b(?i:bearer|authorization: (?:basic|token)) ([\w.+/=~-]{12,})"
    r"|://[^\s/:@]{0,200}:(?!\$\{|<redacted-)([^\s/]{1,300})(?=@)"
    r"|https?://([\w-]{16,200})(?=@)"
    r"|hooks\.slack\.com/services/([\w/]+)|discord\.com/api/webhooks/([\w/-]+)"
    r"|[?&](?i:sig|[\w-]{0,20}signature|key)=([\w%.+/=~-]{8,})"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]{0,10000})"
)
# NAME=value, --name value, and "name": "value". Only the name is consumed, so these may nest.
ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(--)?([A-Za-z][\w.-]{0,80})(?=["']?\]?(?:\s?[:=]\s?|(?(1) |(?!)))"""
    r"""(?:"([^"\n]{1,500})"|'([^'\n]{1,500})'|(?<!= )([^\s"'&,;()\[\]-][^\s"'&,;()\[\]]{0,500})"""
    r"""(?![^\s"'&,;)\]])))"""
)

_learned: dict[str, str] = {}  # the name of each secret met so far, by its value


def is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str | int) or NOT_A_VALUE.fullmatch(text := str(value)):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().rstrip("_0123456789")
    if NOT_SECRET.search(words) or (NUMBER.fullmatch(text) and not PASSWORD.search(words)):
        return False
    # `obs_key` names an entry of a dictionary, and OPENAI_KEY is a secret.
    is_key = re.search(r"(^|_)(key|token|secret)(_|$)", words) and RANDOM_LOOKING.fullmatch(text)
    return bool(SECRET_NAME.search(words) or is_key or name.endswith("_KEY"))


def learn(values: Mapping[str, object]) -> dict[str, str]:
    """Remember the secrets among these variables or settings, and return all that are known."""
    for name, value in values.items():
        if len(text := str(value)) >= SHORTEST_SECRET and is_secret(name, value):
            _learned.setdefault(text, name)
    return {name: value for value, name in _learned.items()}


def learn_from(text: str) -> None:
    """Such as a command, or a .env file."""
    for match in ASSIGNMENT.finditer(text):
        learn({match[2]: match[match.lastindex or 0]})


def learn_env_files(folders: Iterable[Path]) -> None:
    for file in (file for folder in folders for file in folder.glob("*.env*")):
        with contextlib.suppress(OSError):
            learn_from(file.read_text(errors="replace").replace(" = ", "="))


def known_secrets() -> dict[str, str]:
    """The name of each, by its value."""
    return _learned | _in_environment(tuple(os.environ.items()))


def redact(text: str) -> str:
    """A known secret becomes `${ITS_NAME}`, and any other a mask that tells it from the next."""
    text = SHAPES.sub(_masked_shape, without_known_secrets(text))
    parts, end = [], 0
    for match in ASSIGNMENT.finditer(text):
        group = match.lastindex or 0
        if match.start(group) >= end and is_secret(match[2], match[group]):
            parts += [text[end : match.start(group)], _mask(match[group])]
            end = match.end(group)
    return "".join(parts) + text[end:]


def without_known_secrets(text: str) -> str:
    known = known_secrets()
    for value in sorted(known, key=len, reverse=True):
        text = text.replace(value, f"${{{known[value]}}}")
    return text


def reveal(text: str) -> str:
    """A suite may name a secret of the environment as `${NAME}`."""
    for value, name in _in_environment(tuple(os.environ.items())).items():
        text = text.replace(f"${{{name}}}", value)
    return text


def redact_variable(name: str, value: str) -> str:
    """As a record has it: two secrets must be as distinct as two other values."""
    return f"(secret {digest(name, value)})" if is_secret(name, value) else redact(value)


def redacted(data: Data, keep: type | tuple[type, ...] = ()) -> Data:
    """A copy, with every text in it redacted. What is of a type to `keep` stays as it is."""

    @functools.cache
    def text(value: str) -> str:  # a stored hash is long enough to test guesses against
        return MASK_OF_A_VARIABLE.sub(lambda match: _mask(match[0]), redact(value))

    def copy(item: Any) -> Any:
        if isinstance(item, keep):
            return item
        if isinstance(item, str):
            return text(item)
        if isinstance(item, Mapping):
            return {
                copy(key): _mask(str(value)) if is_secret(str(key), value) else copy(value)
                for key, value in item.items()
            }
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))(map(copy, item))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {f.name: copy(getattr(item, f.name)) for f in dataclasses.fields(item)}
            return dataclasses.replace(item, **fields)
        return item

    return copy(data)


@functools.lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {v: name for name, v in variables if len(v) >= SHORTEST_SECRET and is_secret(name, v)}


def _mask(secret: str) -> str:
    return f"<redacted-{digest(secret, length=4)}>"


def _masked_shape(match: re.Match[str]) -> str:
    group = match.lastindex or 0
    return match.string[match.start() : match.start(group)] + _mask(match[group])

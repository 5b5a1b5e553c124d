"""Keep secrets out of everything that curvediff shows, stores or sends.

A secret is recognized by its name (`API_KEY=...`), by a value that was seen earlier, or by the
format of a well-known kind of token.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from harness.base.files import digest
from harness.base.literals import named_literals

Data = TypeVar("Data")

SHORTEST_SECRET = 8  # A shorter value, such as "1" or "true", would also match harmless text.
# The most values to remember from one file, which may be data with thousands of keys.
MAX_SECRETS_PER_FILE = 20
PASSWORD = re.compile(r"(pass(word|wd|phrase)|_(pass|pwd))$")
SECRET_NAME = re.compile(
    rf"{PASSWORD.pattern}|(secret|credentials?|token|apikey)$|(^|_)(auth(orization)?|cookie)$"
    r"|_(pat|dsn|webhook(_url)?)$|(api|access|secret|private|licen[cs]e|account|wandb|ssh)_?key$"
    r"|(^|_)(admin|app|auth|client|deploy|encryption|jwt|master|service|session|signing)_key$"
)
# Names that end like a secret's, but are common in machine learning.
NOT_SECRET = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|cls|mask|stop|start|end|next|last|first|image|special|per|max|min)"
    r"_token$|_(first|second|forward|backward|single|two|multi|low|high)_pass$"
)
RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=_-]{16,}")
# One part of a name such as `charts/episodic_return` or `BreakoutNoFrameskip-v4`.
WORD = re.compile(
    r"([A-Za-z][a-z]{0,15}|[A-Z]{2,8})([A-Z][a-z]{1,15}){0,5}(\d{1,4}[A-Za-z]?)?|\d{1,4}[a-z]?"
)
# Settings that say which entry of a log or a dictionary to use.
LOOKUP_KEY = re.compile(
    r"(^|_)(metric|step|obs|observation|env|sort|reward|return|score|loss|log|group|label)s?_key$"
)
# Placeholders, type names and masks, which stand where a secret would be.
NOT_A_VALUE = re.compile(
    r"(?i)(none|null|true|false|(secret)?str|bytes|<redacted-\w+>|\(secret \w+\)|[${].*|)", re.S
)
# The braces allow for a number at the end of a JSON object.
NUMBER = re.compile(r"(?i)-?(\d+(\.\d*)?(e[-+]?\d{1,3})?|nan|inf(inity)?)}*")
MASK_OF_A_VARIABLE = re.compile(r"\(secret \w{12}\)")
# Well-known formats of tokens and keys. In each alternative, the last group is the secret.
TOKEN_FORMATS = re.compile(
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
# Matches NAME=value, --name value, and "name": "value". Only the name is consumed, so one
# assignment can be found inside the value of another.
ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(--)?([A-Za-z][\w.-]{0,80})"""
    r"""(?=["']?\]?(?:\s?[:=](?!=)\s?|:[ \t]{2,40}|(?(1) |(?!)))"""
    r"""(?:"([^"\n]{1,500})"|'([^'\n]{1,500})'|(?<!= )([^\s"'&,;()\[\]-][^\s"'&,;()\[\]]{0,500})"""
    r"""(?![^\s"'&,;)\]])))"""
)

_learned: dict[str, str] = {}  # Maps each secret value seen so far to its name.


def is_secret(name: str, value: object) -> bool:
    """Return whether a variable or setting with this name and value is a secret."""
    if not isinstance(value, str | int) or NOT_A_VALUE.fullmatch(text := str(value)):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().rstrip("_0123456789")
    if NOT_SECRET.search(words) or (NUMBER.fullmatch(text) and not PASSWORD.search(words)):
        return False
    if SECRET_NAME.search(words):
        return True
    # Any other name is ambiguous: OPENAI_KEY holds a secret, and METRIC_KEY the name of a metric.
    if reads_as_a_name(text):
        return False
    if RANDOM_LOOKING.fullmatch(text):
        return bool(re.search(r"(^|_)(key|token|secret)(_|$)", words))
    return name.endswith("_KEY") and not LOOKUP_KEY.search(words)


def reads_as_a_name(text: str) -> bool:
    """Return whether the text looks like the name of a metric, an environment or a file."""
    is_passphrase = re.fullmatch(r"[a-z]+(-[a-z]+)+", text)
    words = filter(None, re.split(r"[ /._:()-]+", text))
    return not is_passphrase and all(map(WORD.fullmatch, words))


def learn(values: Mapping[str, object]) -> dict[str, str]:
    """Remember the secrets among these variables or settings. Return all secrets so far by name."""
    for name, value in values.items():
        if len(text := str(value)) >= SHORTEST_SECRET and is_secret(name, value):
            _learned.setdefault(text, name)
        elif isinstance(value, list | tuple):  # Such as a saved `sys.argv`.
            learn_from(" ".join(word for word in value if isinstance(word, str)))
    return {name: value for value, name in _learned.items()}


def learn_from(text: str) -> None:
    """Remember the secrets that are assigned in a text, such as a command or a .env file."""
    for match in ASSIGNMENT.finditer(text):
        learn({match[2]: match[match.lastindex or 0]})


def remember(name: str, value: str) -> None:
    """Remember a value that is already known to be a secret, whatever its name."""
    _learned.setdefault(value, name)


def learn_from_source(source: str) -> None:
    """Remember the secrets in source code, so that they are hidden in any line quoted from it."""
    for name, start, end in itertools.islice(_secret_literals(source), MAX_SECRETS_PER_FILE):
        # A known value is replaced everywhere, which would damage results if it were a mere word.
        if end - start >= SHORTEST_SECRET and not reads_as_a_name(source[start:end]):
            remember(re.sub(r"\W+", "_", name).strip("_"), source[start:end])


def learn_env_files(folders: Iterable[Path]) -> None:
    """Remember the secrets in the .env files of these folders."""
    for file in (file for folder in folders for file in folder.glob("*.env*")):
        with contextlib.suppress(OSError):
            learn_from(file.read_text(errors="replace").replace(" = ", "="))


def known_secrets() -> dict[str, str]:
    """Map each secret value that has been seen, or is in the environment, to its name."""
    return _learned | _in_environment(tuple(os.environ.items()))


def redact(text: str) -> str:
    """Replace the secrets in a text.

    A known secret becomes `${ITS_NAME}`. Any other becomes a mask with a short hash, so that
    different secrets still look different.
    """
    text = TOKEN_FORMATS.sub(_masked_token, without_known_secrets(text))
    spans = [(start, end) for _, start, end in _secret_literals(text)]
    for match in ASSIGNMENT.finditer(text):
        if is_secret(match[2], match[match.lastindex or 0]):
            spans.append(match.span(match.lastindex or 0))
    parts, copied = [], 0
    for start, end in sorted(spans):
        if start >= copied:
            parts += [text[copied:start], _mask(text[start:end])]
            copied = end
    return "".join(parts) + text[copied:]


def written_forms(secret: str) -> list[str]:
    """Return the secret as it is, and as JSON escapes it if that differs."""
    return list(dict.fromkeys([secret, json.dumps(secret)[1:-1]]))


def without_known_secrets(text: str) -> str:
    """Replace each known secret with `${ITS_NAME}`, without looking for unknown ones."""
    names = known_secrets()
    for value in sorted(names, key=len, reverse=True):
        for form in written_forms(value):
            text = text.replace(form, f"${{{names[value]}}}")
    return text


def reveal(text: str) -> str:
    """Replace each `${NAME}` that refers to a secret environment variable with its value."""
    for value, name in _in_environment(tuple(os.environ.items())).items():
        text = text.replace(f"${{{name}}}", value)
    return text


def redact_variable(name: str, value: str) -> str:
    """Return a variable's value as it is stored. A secret becomes a hash that can be compared."""
    return f"(secret {digest(name, value)})" if is_secret(name, value) else redact(value)


def redacted(data: Data, keep: type | tuple[type, ...] = ()) -> Data:
    """Return a deep copy with every string redacted, except in objects of the `keep` types."""

    @functools.cache
    # A stored hash is long enough to confirm a guess of the secret, so it is masked again.
    def redact_text(value: str) -> str:
        return MASK_OF_A_VARIABLE.sub(lambda match: _mask(match[0]), redact(value))

    def copy(item: Any) -> Any:
        if isinstance(item, keep):
            return item
        if isinstance(item, str):
            return redact_text(item)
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
    """Map each secret value among the environment variables to its name."""
    return {v: name for name, v in variables if len(v) >= SHORTEST_SECRET and is_secret(name, v)}


@functools.lru_cache(maxsize=4096)
def _may_name_a_secret(name: str) -> bool:
    """Return whether this name would count as a secret's if its value looked random."""
    return is_secret(name, "a1b2c3d4e5f6g7h8i9")


def _secret_literals(source: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start and end of each string literal in source code that is a secret."""
    for literal in named_literals(source, _may_name_a_secret):
        value = source[literal.start : literal.end]
        # In `token = fetch("prompt")`, the literal is no secret unless it looks like one.
        is_random = RANDOM_LOOKING.fullmatch(value) and not reads_as_a_name(value)
        if (literal.is_value or is_random) and is_secret(literal.name, value):
            yield literal.name, literal.start, literal.end


def _mask(secret: str) -> str:
    return f"<redacted-{digest(secret, length=4)}>"


def _masked_token(match: re.Match[str]) -> str:
    """Return a matched token with its secret part masked and its prefix kept."""
    group = match.lastindex or 0
    return match.string[match.start() : match.start(group)] + _mask(match[group])

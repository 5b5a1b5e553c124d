"""Finds the string literals that source code gives to a name, without parsing the code.

Diffs, tracebacks and single lines are not valid programs, and they come in many languages. So this
reads only the quotes and brackets that follow a name.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

MAX_STATEMENT_LENGTH = 2000
NAME = r"(?<![\w.-])(?P<name>-{0,2}[A-Za-z_][\w.-]{0,80})"
TYPE = r"(?::[ \t]*[\w.&'\"]+(?:\[[^=\n]{0,200}\])?(?:[ \t]*\|[ \t]*\w+){0,5}[ \t]*)"
# `name: type = `, `"name": `, `name == ` and `${name:-`; or `"name", ` in a call or a list.
INTRODUCTION = re.compile(
    rf"""{NAME}(?=(?P<assigns>["']?\]?[ \t]*(?:{TYPE}=|[:=!]?=|:-?))|(?P<lists>["'][ \t]*,))"""
)
TOKEN = re.compile(
    r"""(?:\b[bfruBFRU]{1,2})?(?P<quote>\"{3}|'{3}|["'`])(?P<string>(?:\\.|[^\\\n])*?)(?P=quote)"""
    r"|\\\n[-+]?|\n[-+]?|#[^\n]*|\w+(?:[ \t]*=(?!=))?|\S"
)
SHELL_DEFAULT = re.compile(r"""[^\s"'}$]+(?=})""")
# Calls whose first argument is the value, and calls whose first two are a name and its value.
WRAPPERS = ("Field", "Option", "Argument", "SecretStr", "str", "Some", "from")
TAKES_NAME_AND_VALUE = re.compile(r"""(?:env|get|setdefault|pop|DEFINE_\w+|config)\([\s+-]*["']$""")


class Literal(NamedTuple):
    """A string literal in a statement that defines `name`."""

    name: str
    start: int  # The position of the text between the quotes.
    end: int
    # True if it is the name's value or default, and not just part of the same statement.
    is_value: bool


def named_literals(source: str, is_wanted: Callable[[str], bool]) -> Iterator[Literal]:
    """Yield the literals in each statement that defines one of the wanted names."""
    for match in INTRODUCTION.finditer(source):
        if not is_wanted(name := match["name"]):
            continue
        if match["lists"]:
            preceding = source[max(0, match.start() - 60) : match.start()]
            value_follows = name[0] == "-" or bool(TAKES_NAME_AND_VALUE.search(preceding))
            yield from _among_arguments(source, name, match.end("lists"), value_follows)
            continue
        start = match.end("assigns")
        if match["assigns"] in (":-", ":=") and (default := SHELL_DEFAULT.match(source, start)):
            yield Literal(name, *default.span(), is_value=True)
        else:
            yield from _in_expression(source, name, start)


def _in_expression(source: str, name: str, start: int) -> Iterator[Literal]:
    """Yield the literals of the expression that is assigned to a name."""
    expects_value, previous = True, ""
    is_tuple = False  # In `auth=("user", "password")`, each item is part of the value.
    for token, depth in _tokens(source, start):
        text = token[0].replace(" ", "")
        if depth == 0 and text[0] in ",;\n":
            return
        if token["quote"]:
            yield Literal(name, *token.span("string"), expects_value)
        elif text[0] not in "\n\\#":
            opens_value = text == "(" and (expects_value or previous in WRAPPERS)
            if depth == 1 and text in "([":
                starts_value = expects_value and previous not in WRAPPERS
                is_tuple = starts_value or previous.endswith("Auth")
            is_item = is_tuple and depth == 1 and text in "([,"
            expects_value = opens_value or is_item or text in ("or", "else", "default=")
            previous = text


def _among_arguments(source: str, name: str, start: int, value_follows: bool) -> Iterator[Literal]:
    """Yield the literal that directly follows a quoted name, and the one given as `default=`."""
    is_next, is_default = True, False
    for token, depth in _tokens(source, start):
        text = token[0].replace(" ", "")
        if token["quote"] and is_default:
            yield Literal(name, *token.span("string"), is_value=True)
        elif token["quote"] and is_next and not token["string"].startswith("-"):
            yield Literal(name, *token.span("string"), value_follows)
        if text[0] not in "\n\\#":
            is_next = False
            is_default = (text == "default=" and depth == 0) or (is_default and text == "(")


def _tokens(source: str, start: int) -> Iterator[tuple[re.Match[str], int]]:
    """Yield tokens with their depth in brackets, up to the bracket that encloses the start."""
    depth = 0
    for token in TOKEN.finditer(source, start, start + MAX_STATEMENT_LENGTH):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if depth < 0:
            return
        yield token, depth

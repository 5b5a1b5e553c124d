"""Which of the script's variables tell of a first difference, and which changed line made it."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.diagnosis.changes import BLOCKS, Change
from harness.judging.computation import Divergence
from harness.judging.sameness import is_clock
from harness.store.trace import Trace
from harness.workspace.machine import parse_quietly
from harness.workspace.snapshot import Snapshot

MAX_VARIABLES = 200
# The way of the data through training. The earliest that differs is nearest to the cause.
STAGES = (
    r"obs|state", "action", "reward", "done|termin|trunc|start|ended", "value|(^|_)q", "prob",
    "advantage|return|target", "ratio", "loss|entropy",
)  # fmt: skip
# What a line is likely to mention, if it made a difference that first shows in this quantity.
TOPICS = {
    "gradient": "grad|detach|backward",
    "update": "optim|adam|sgd|rms|lr|learning_rate|eps|decay|beta|momentum",
    "drift": "optim|adam|sgd|rms|lr|learning_rate|eps|decay|beta|momentum",
    "initial weights": "init|weight|bias|gain|seed",
    "actions": "action|sample|seed|random|init|noise|epsilon",
    "rewards": "reward|return|gamma",
    "observations": "obs|seed",
}


class Suspect(NamedTuple):
    file: str
    line: int
    text: str
    sets: set[str]
    reads: set[str]
    neighbours: set[str]  # what the function around it sets, and its name
    is_renamed: bool  # the base has the same statement, but for its names


def explained(
    found: Divergence,
    differing: Mapping[str, tuple[float, float] | None],
    agreeing: Sequence[str],
    change: Change,
    versions: tuple[Snapshot, Snapshot],
    traces: Sequence[Trace],
) -> Divergence:
    """`differing` has both sides' values of each variable that is a single number."""
    names = _telling_first([name for name in differing if not is_clock(_last_word(name))])
    differ = set(map(_last_word, names))
    agree = set(map(_last_word, agreeing)) - differ
    unreached, loaded = change.unreached(traces), {name for t in traces for name in t.code}
    topic = re.escape(found.quantity.rpartition("/")[2]) if found.is_logged else None
    topic = topic or TOPICS.get(found.quantity, "^$")

    def suspicion(suspect: Suspect) -> tuple[bool, float]:
        has_run = not any(a <= suspect.line <= b for a, b in unreached.get(suspect.file, ()))
        is_source = suspect.sets & differ and not suspect.reads & differ - suspect.sets
        signs = (
            (2, suspect.sets & differ),
            (1, is_source),
            (-2, suspect.sets and suspect.sets <= agree),
            (0.5, suspect.reads & differ),
            (0.5, suspect.neighbours & differ),
            (1.5, re.search(topic, suspect.text, re.IGNORECASE)),
            (-3.5, suspect.is_renamed),
        )
        return has_run, sum(weight for weight, holds in signs if holds)

    suspects = (
        s for name in loaded & change.lines.keys() for s in _suspects(name, change, versions)
    )
    culprit = max(sorted(suspects, key=lambda s: s[:2]), key=suspicion, default=None)
    return replace(
        found,
        variables=names,
        values={name: pair for name in names if (pair := differing[name])},
        agreeing=_telling_first(agreeing),
        where=f"{culprit.file}:{culprit.line}" if culprit else None,
        line=culprit.text if culprit else None,
    )


def _last_word(name: str) -> str:
    return re.findall(r"[^\W\d]\w*", name)[-1]


def _telling_first(names: Sequence[str]) -> list[str]:
    """One for each last word, before those that repeat it."""

    def stage(name: str) -> int:
        word = _last_word(name).lower()
        found = [i for i, words in enumerate(STAGES) if re.search(words, word)]
        return found[-1] if found and word[0] != "_" else len(STAGES)

    firsts = {_last_word(name): name for name in reversed(names)}.values()
    return sorted(names, key=lambda name: (name not in firsts, stage(name)))[:MAX_VARIABLES]


def _suspects(name: str, change: Change, versions: tuple[Snapshot, Snapshot]) -> Iterator[Suspect]:
    old, new = (
        (version.folder / name).read_bytes() if name in version.files else b""
        for version in versions
    )
    old_tree, lines = parse_quietly(old), new.decode(errors="replace").split("\n")
    old_lines = {line.strip() for line in old.decode(errors="replace").split("\n")}
    new_tree = parse_quietly(new)
    new_words = _words(ast.walk(new_tree)) ^ _words(ast.walk(old_tree))
    old_shapes = {_shape(node, new_words) for node, _ in _statements(old_tree, old_tree)}
    spans = dict(change.lines[name])
    for node, scope in _statements(new_tree, new_tree):
        if node.lineno not in spans:
            continue
        span = range(node.lineno, spans[node.lineno] + 1)
        edited = [number for number in span if lines[number - 1].strip() not in old_lines]
        line, parts = min(edited, default=node.lineno), list(_own_nodes(node))
        neighbours = _assigned(ast.walk(scope)) if scope is not new_tree else set()
        is_renamed = bool(edited) and _shape(node, new_words) in old_shapes
        sets = _assigned(parts) | {p.arg for p in parts if isinstance(p, ast.keyword) and p.arg}
        text = lines[line - 1].strip()
        yield Suspect(name, line, text, sets, _words(parts) - sets, neighbours, is_renamed)


def _statements(parent: ast.AST, scope: ast.AST) -> Iterator[tuple[ast.stmt, ast.AST]]:
    """Each with the function that holds it."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            yield node, scope
        yield from _statements(node, node if isinstance(node, ast.FunctionDef) else scope)


def _own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """Of a compound statement, those before its colon."""
    yield statement
    for field, value in ast.iter_fields(statement):
        for part in () if field in BLOCKS else value if type(value) is list else [value]:
            yield from ast.walk(part) if isinstance(part, ast.AST) else ()


def _word(node: ast.AST) -> str | None:
    words = (getattr(node, field, None) for field in ("id", "attr", "arg", "name"))
    return next((word for word in words if isinstance(word, str)), None)


def _words(nodes: Iterator[ast.AST] | Sequence[ast.AST]) -> set[str]:
    return set(filter(None, map(_word, nodes)))


def _assigned(nodes: Iterator[ast.AST] | Sequence[ast.AST]) -> set[str]:
    names = set()
    for node in (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)):
        while isinstance(node, ast.Subscript):
            node = node.value
        names |= _words([node])
    return names


def _shape(statement: ast.AST, one_sided: Collection[str]) -> tuple[object, ...]:
    """With the names that only one version has left blank."""
    return tuple(
        (
            type(node),
            None if _word(node) in one_sided else _word(node),
            repr(node.value) if isinstance(node, ast.Constant) else "",
        )
        for node in _own_nodes(statement)
    )

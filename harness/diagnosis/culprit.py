"""Which of the script's variables tell of a first difference, and which changed line made it."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from harness.diagnosis.changes import BLOCKS, Change
from harness.judging.computation import Divergence
from harness.judging.sameness import is_clock
from harness.store.trace import Trace
from harness.workspace.machine import parse_quietly
from harness.workspace.snapshot import Snapshot

MAX_VARIABLES = 200
NOTHING = "(?!)"
# The way of the data through training. The earliest that differs is nearest to the cause.
STAGES = (
    r"obs|state", "action", "reward", "done|termin|trunc|episode_start", "value|(^|_)q", "prob",
    "advantage|return|target", "ratio", "loss|entropy",
)  # fmt: skip
# What a line is likely to mention, if it made a difference that first shows in this quantity.
TOPICS = {
    "gradient": "grad|detach|backward",
    "update": "optim|adam|sgd|rms|lr|learning_rate|eps|decay|beta|momentum",
    "drift": "optim|adam|sgd|rms|lr|learning_rate|eps|decay|beta|momentum",
    "initial weights": "init|weight|bias|gain|seed",
    "actions": "action|sample|seed|random|rng|init|noise|epsilon",
    "rewards": "reward|return|gamma",
    "observations": "obs|seed",
}


class Suspect(NamedTuple):
    """A changed statement of the head."""

    file: str
    start: int
    line: int  # its first that was edited
    text: str  # of that line
    sets: set[str]
    reads: set[str]
    neighbours: set[str]  # what the function around it sets
    is_rearranged: bool  # the base has one of the same parts, in another order or under other names


def explained(
    found: Divergence,
    seen: Mapping[str, Any],
    change: Change,
    versions: tuple[Snapshot, Snapshot],
    traces: Sequence[Trace],
) -> Divergence:
    """`seen` is what the probe saw at the difference; nothing, if that is in the logs."""
    # The probe adds a prime to a name that another function has too.
    differing = {name.rstrip("'"): pair for name, pair in seen.get("differing", {}).items()}
    agreeing = [n for n in seen.get("agreeing", []) if n not in differing and n[-1] != "'"]
    names = _telling_first([name for name in differing if not is_clock(_last_word(name))])
    differ = set(map(_last_word, names))
    agree = set(map(_last_word, agreeing)) - differ
    earliest = STAGES[stage] if names and (stage := _stage(names[0])) < len(STAGES) else NOTHING
    logged = re.escape(found.quantity.rpartition("/")[2][:8]) if found.is_logged else None
    topic = logged or TOPICS.get(found.quantity, NOTHING)
    unreached, loaded = change.unreached(traces), {name for t in traces for name in t.code}

    syllables = _syllables(differ) - _syllables(agree)

    def suspicion(suspect: Suspect) -> float:
        place = suspect.file, suspect.start
        has_run = suspect.start not in dict(unreached.get(suspect.file, ()))
        words = " ".join(suspect.sets | suspect.reads).lower()
        signs = (
            (5, place in seen["reached"] if seen else has_run),
            (3, seen and found.update != 1 and place in seen["reached_late"]),
            (2, re.search(earliest, words)),
            (2, re.search(topic, words)),
            (1, suspect.sets & differ),
            (1, suspect.sets & differ and not suspect.reads & differ),
            (1, _syllables(suspect.reads | suspect.sets) & syllables),
            (0.5, suspect.neighbours & differ),
            (-2, suspect.sets and suspect.sets <= agree),
            (-4, suspect.is_rearranged),
        )
        return sum(weight for weight, holds in signs if holds)

    files = sorted(loaded & change.lines.keys())
    suspects = (suspect for name in files for suspect in _suspects(name, change, versions))
    culprit = max(suspects, key=suspicion, default=None)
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


def _syllables(words: Iterable[str]) -> set[str]:
    return {part.rstrip("s") for word in words for part in word.lower().split("_") if len(part) > 2}


def _stage(name: str) -> int:
    word = _last_word(name).lower()
    found = [stage for stage, words in enumerate(STAGES) if re.search(words, word)]
    return found[-1] if found and word[0] != "_" else len(STAGES)


def _telling_first(names: Sequence[str]) -> list[str]:
    """One for each last word, before those that repeat it."""
    firsts = set({_last_word(name): name for name in reversed(names)}.values())
    return sorted(names, key=lambda name: (name not in firsts, _stage(name)))[:MAX_VARIABLES]


def _suspects(name: str, change: Change, versions: tuple[Snapshot, Snapshot]) -> Iterator[Suspect]:
    old, new = (
        (version.folder / name).read_bytes() if name in version.files else b""
        for version in versions
    )
    old_tree, new_tree = parse_quietly(old), parse_quietly(new)
    old_lines = {line.strip() for line in old.splitlines()}
    lines, spans = [line.strip() for line in new.splitlines()], dict(change.lines[name])
    renamed = _words(ast.walk(new_tree)) ^ _words(ast.walk(old_tree))
    old_parts = {_parts(node, renamed) for node, _ in _statements(old_tree, old_tree)}
    for node, scope in _statements(new_tree, new_tree):
        if node.lineno not in spans:
            continue
        span = range(node.lineno, spans[node.lineno] + 1)
        edited = [number for number in span if lines[number - 1] not in old_lines]
        line, nodes = min(edited, default=node.lineno), list(_own_nodes(node))
        sets = _assigned(nodes) | _words(n for n in nodes if isinstance(n, ast.keyword))
        yield Suspect(
            name,
            node.lineno,
            line,
            lines[line - 1].decode(errors="replace"),
            sets,
            _words(nodes) - sets,
            _assigned(ast.walk(scope)) if scope is not new_tree else set(),
            is_rearranged=bool(edited) and _parts(node, renamed) in old_parts,
        )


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


def _words(nodes: Iterable[ast.AST]) -> set[str]:
    return set(filter(None, map(_word, nodes)))


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)):
        while isinstance(node, ast.Subscript):
            node = node.value
        names |= _words([node])
    return names


def _parts(statement: ast.AST, renamed: Collection[str]) -> frozenset[object]:
    """Its operators, constants and variables, each with its count."""

    def part(node: ast.AST) -> object:
        if isinstance(node, ast.Constant):
            return repr(node.value)
        is_blank = _word(node) in renamed and not isinstance(node, ast.Attribute)
        return type(node), None if is_blank else _word(node)

    return frozenset(Counter(map(part, _own_nodes(statement))).items())

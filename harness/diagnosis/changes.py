"""What differs between two versions of the code: which files, and which Python statements."""

import ast
import contextlib
import difflib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from harness.running.snapshot import Snapshot
from harness.running.trace import Lines

MAX_SOURCE_BYTES = 2**20  # a larger file only counts as loaded or not
BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")


class Statement(NamedTuple):
    """Of a compound statement, only the part before its colon."""

    text: str  # without comments or layout, but with where it is nested
    nesting: str
    first: int
    last: int
    is_function: bool


def changed_files(old: Snapshot, new: Snapshot) -> list[str]:
    return sorted(n for n in old.files | new.files if old.files.get(n) != new.files.get(n))


def changed_statements(old: Snapshot, new: Snapshot) -> Lines:
    """For each changed Python file that can be parsed. A change of comments leaves none."""
    found = {}
    for name in changed_files(old, new):
        if name.endswith(".py") and name in new.files:
            with contextlib.suppress(SyntaxError, ValueError, OSError, RecursionError):
                found[name] = differing_spans(_source(old, name), _source(new, name))
    return found


def differing_spans(old_source: bytes, new_source: bytes) -> list[tuple[int, int]]:
    """The statements of the new source that must run for every difference to have been tried."""
    old, new = _statements(old_source), _statements(new_source)
    matcher = difflib.SequenceMatcher(None, [s.text for s in old], [s.text for s in new])
    wanted: set[int] = set()
    for kind, old_start, _, start, end in matcher.get_opcodes():
        if kind == "equal":
            continue
        wanted.update(range(start, end))
        # A new signature is tried by a call, and a removal by what now runs in its place.
        wanted.update(index + 1 for index in range(start, end) if new[index].is_function)
        if kind == "delete":
            wanted.add(_neighbour(new, start, old[old_start].nesting))
    return [
        (new[index].first, new[index].last) for index in sorted(wanted) if 0 <= index < len(new)
    ]


def _neighbour(statements: list[Statement], gap: int, nesting: str) -> int:
    """The statement before a gap in the same block, or else the next, or else the block's head."""
    before = (i for i in reversed(range(gap)) if nesting.startswith(statements[i].nesting))
    previous = next(before, -1)
    is_first_in_block = previous < 0 or statements[previous].nesting != nesting
    has_next = gap < len(statements) and statements[gap].nesting == nesting
    return gap if is_first_in_block and has_next else previous


def _source(snapshot: Snapshot, name: str) -> bytes:
    if name not in snapshot.files:
        return b""
    if (snapshot.folder / name).stat().st_size > MAX_SOURCE_BYTES:
        raise ValueError
    return (snapshot.folder / name).read_bytes()


def _statements(source: bytes) -> list[Statement]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(_flatten(ast.parse(source), ""))


def _flatten(parent: ast.AST, nesting: str) -> Iterator[Statement]:
    for block in BLOCKS:
        inner = f"{nesting}{getattr(parent, 'name', None) or type(parent).__name__}.{block}/"
        for node in getattr(parent, block, ()):
            if _never_runs(node):
                continue
            fields = [value for name, value in ast.iter_fields(node) if name not in BLOCKS]
            parts = [
                part for value in fields for part in (value if type(value) is list else [value])
            ]
            nodes = [below for p in parts if isinstance(p, ast.AST) for below in ast.walk(p)]
            lines = [line for below in nodes if (line := getattr(below, "end_lineno", None))]
            first = getattr(node, "lineno", None) or min(lines)
            if parts:  # `try` has none
                texts = [ast.dump(part) if isinstance(part, ast.AST) else part for part in parts]
                is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                text = f"{inner}{type(node).__name__}{texts}"
                yield Statement(text, inner, first, max([first, *lines]), is_function)
            elif isinstance(node, ast.Break | ast.Continue):
                yield Statement(f"{inner}{type(node).__name__}", inner, first, first, False)
            yield from _flatten(node, inner)


def _never_runs(node: ast.AST) -> bool:
    """Docstrings and declarations have no code."""
    return (
        isinstance(node, ast.Global | ast.Nonlocal)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        or (isinstance(node, ast.AnnAssign) and node.value is None)
        or (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"))
    )

"""Find the files and the Python statements that differ between two versions of the code."""

import ast
import contextlib
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.base import redaction
from harness.base.suite import Acceptance
from harness.base.suite_file import acceptances_in
from harness.store.trace import Lines, Trace
from harness.workspace.machine import MAX_SOURCE_BYTES, parse_quietly
from harness.workspace.snapshot import Snapshot

BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")
# Decorators after which a function's body may run as compiled code, where no tracer sees it.
COMPILERS = re.compile(r"\b(\w*jit|(gu)?vectorize|cfunc|stencil|jitclass|kernel|func|compile)\b")


class Statement(NamedTuple):
    """A Python statement. For a compound statement, only the header before its colon."""

    text: str  # its syntax tree and nesting, without comments or layout
    nesting: str
    first: int
    last: int
    is_function: bool
    opener: tuple[int, int] | None = None  # an earlier statement that always leads to this one


@dataclass(frozen=True)
class Change:
    """The difference between two versions, with the lines that have to run to test it.

    Every changed Python file that can be parsed has an entry in `lines`. The entry is empty if only
    comments or formatting changed.
    """

    files: list[str]
    lines: Lines  # the head's statements that must run for the whole change to be tested
    removed: Lines  # the base's statements in blocks that the change removes entirely
    openers: dict[tuple[str, int], tuple[int, int]]  # by file and first line; see `Statement`
    same_syntax: set[str]  # files in which only comments or formatting changed
    has_compiled_lines: set[str]  # files in which a changed statement may run only compiled

    @classmethod
    def between(cls, old: Snapshot, new: Snapshot) -> "Change":
        """Compare the files of two snapshots."""
        files = sorted(n for n in old.files | new.files if old.files.get(n) != new.files.get(n))
        for snapshot, name in itertools.product((old, new), files):  # a report may quote any line
            with contextlib.suppress(ValueError, OSError):
                redaction.learn_from_source(_source(snapshot, name).decode(errors="replace"))
        change = cls(files, {}, {}, {}, set(), set())
        for name in (name for name in files if name.endswith(".py") and name in new.files):
            with contextlib.suppress(SyntaxError, ValueError, OSError, RecursionError):
                sources = _source(old, name), _source(new, name)
                added, removed = differing_statements(*sources)
                change.lines[name] = [(s.first, s.last) for s in added]
                change.removed[name] = [(s.first, s.last) for s in removed]
                change.openers.update({(name, s.first): s.opener for s in added if s.opener})
                if any(map(_has_compiled_statement, sources, (removed, added))):
                    change.has_compiled_lines.add(name)
                if len({ast.dump(parse_quietly(source)) for source in sources}) == 1:
                    change.same_syntax.add(name)
        return change

    def unreached(self, traces: Sequence[Trace]) -> Lines:
        """Return the head's changed statements that no run was seen to execute.

        If tracing was paused for part of a run, a statement counts as executed when an earlier
        statement that always leads to it was seen.
        """
        sampled = _reached(trace for trace in traces if trace.was_sampled)
        implied = {key for key, opener in self.openers.items() if (key[0], opener[0]) in sampled}
        return _without(self.lines, _reached(traces) | implied)

    def unreached_removed(self, traces: Sequence[Trace]) -> Lines:
        """Return the removed statements that no run of the base was seen to execute."""
        return _without(self.removed, _reached(traces))

    def may_have_run_unseen(self, name: str, traces: Iterable[Trace]) -> bool:
        """Return whether a changed line of this file could have run without being recorded."""
        return name in self.has_compiled_lines or any(
            trace.was_sampled or not trace.is_complete for trace in traces
        )

    def with_openers(self, lines: Lines) -> Lines:
        """Return these lines, plus the earlier statements that always lead to them."""
        return {
            name: sorted({*spans, *(o for s in spans if (o := self.openers.get((name, s[0]))))})
            for name, spans in lines.items()
        }


def newly_accepted(suite_file: str, old: Snapshot, new: Snapshot) -> dict[str, Acceptance]:
    """Return the [accept] entries that a change adds or edits. Moving the suite file adds none."""
    entries = acceptances_in(new.folder / suite_file) if suite_file in new.files else {}
    others = (name for name in old.files if entries and name.endswith(".toml"))
    for name in [suite_file] if suite_file in old.files else others:
        earlier = acceptances_in(old.folder / name)
        entries = {key: entry for key, entry in entries.items() if entry != earlier.get(key)}
    return entries


def _has_compiled_statement(source: bytes, statements: list[Statement]) -> bool:
    """Return whether one of these statements is inside a function that a decorator compiles."""
    return any(
        node.lineno < statement.first <= (node.end_lineno or 0)
        for node in ast.walk(parse_quietly(source))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        if any(COMPILERS.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        for statement in statements
    )


def _reached(traces: Iterable[Trace]) -> set[tuple[str, int]]:
    return {(name, line) for t in traces for name, lines in t.reached.items() for line in lines}


def _without(lines: Lines, reached: set[tuple[str, int]]) -> Lines:
    left = {
        n: [span for span in spans if (n, span[0]) not in reached] for n, spans in lines.items()
    }
    return {name: spans for name, spans in left.items() if spans}


def differing_statements(
    old_source: bytes, new_source: bytes
) -> tuple[list[Statement], list[Statement]]:
    """Return the new and the old statements that must run for every difference to be tested."""
    old, new = _statements(old_source), _statements(new_source)
    matcher = difflib.SequenceMatcher(None, [s.text for s in old], [s.text for s in new])
    wanted: set[int] = set()
    removed = []
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        if kind == "equal":
            continue
        wanted.update(range(start, end))
        # A changed signature is tested by calling it, and a deletion by running its neighbour.
        wanted.update(index + 1 for index in range(start, end) if new[index].is_function)
        if kind == "delete":
            wanted.add(_neighbour(new, start, old[old_start].nesting))
        blocks_left = {s.nesting for s in new[max(0, start - 1) : end + 1]}
        removed += [s for s in old[old_start:old_end] if s.nesting not in blocks_left]
    moved = {new[i].text.removeprefix(new[i].nesting) for i in wanted if 0 <= i < len(new)}
    removed = [s for s in removed if s.text.removeprefix(s.nesting) not in moved]
    return [new[index] for index in sorted(wanted) if 0 <= index < len(new)], removed


def _neighbour(statements: list[Statement], gap: int, nesting: str) -> int:
    """Return the index of the statement whose execution tests a deletion at position `gap`.

    That is the previous statement of the same block, or else the next one, or else the block's
    header.
    """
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
    return list(_flatten(parse_quietly(source), ""))


def _flatten(parent: ast.AST, nesting: str) -> Iterator[Statement]:
    for block in BLOCKS:
        inner = f"{nesting}{getattr(parent, 'name', None) or type(parent).__name__}.{block}/"
        opener = None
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
            if parts:  # a `try` header has no expression to execute
                texts = [ast.dump(part) if isinstance(part, ast.AST) else part for part in parts]
                is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                text = f"{inner}{type(node).__name__}{texts}"
                yield Statement(text, inner, first, max([first, *lines]), is_function, opener)
                opener = opener or (first, max([first, *lines]))
            elif isinstance(node, ast.Break | ast.Continue):
                yield Statement(f"{inner}{type(node).__name__}", inner, first, first, False)
            yield from _flatten(node, inner)
            if _may_leave(node) or isinstance(parent, ast.Try) or block in ("handlers", "cases"):
                opener = None


def _may_leave(node: ast.AST) -> bool:
    """Return whether a statement can skip the rest of its block without raising an error."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    return any(
        isinstance(below, ast.Return | ast.Break | ast.Continue | ast.Yield | ast.YieldFrom)
        or getattr(below, "id", getattr(below, "attr", "")) in ("exit", "SystemExit", "quit")
        for below in ast.walk(node)
    )


def _never_runs(node: ast.AST) -> bool:
    """Return whether a statement has no effect at run time, like a docstring or a declaration."""
    return (
        isinstance(node, ast.Global | ast.Nonlocal)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        or (isinstance(node, ast.AnnAssign) and node.value is None)
        or (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"))
    )

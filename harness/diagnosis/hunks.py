"""Splits the diff between two versions into small hunks, any subset of which can be applied."""

import ast
import difflib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from harness.workspace.machine import MAX_SOURCE_BYTES, parse_quietly

SIMILAR_LINES = 0.6  # the share of equal characters at which a new line is an edit of an old one
MAX_SPLIT_LINES = 60  # a longer block of changed lines stays one hunk
IDENTIFIER = re.compile(rb"[A-Za-z_]\w*")
TOKEN = re.compile(rb"\w+|\S")
IMPORT = re.compile(rb"\s*(import|from) ")


class FileContents(NamedTuple):
    """The contents of one file in the base and in the head. None stands for no such file."""

    old: bytes | None
    new: bytes | None


@dataclass(frozen=True)
class Hunk:
    """Replaces some lines of the base's file with some of the head's. Lines count from 0."""

    file: str
    old: range
    new: range
    block: int  # shared by hunks that are adjacent, or that move one line, and so are one edit
    is_whole_file: bool = False


class Place(NamedTuple):
    where: str  # FILE:LINE, in the head
    line: str
    is_deleted: bool


class Diff:
    """A change divided into hunks, leaving out those that change only comments or layout."""

    def __init__(self, files: Mapping[str, FileContents]) -> None:
        self.files = files
        self._lines = {
            name: [(content or b"").splitlines(keepends=True) for content in versions]
            for name, versions in files.items()
        }
        self._blocks = itertools.count()
        hunks = [hunk for name in files for hunk in self._hunks_of(name)]
        self.hunks = self._with_moves_joined([h for h in hunks if not self._is_cosmetic(h)])
        self._added_names, self._removed_names = self._names_of_one_version()
        self._requirements = {hunk: self._required_by(hunk) for hunk in self.hunks}

    def apply(self, hunks: Collection[Hunk]) -> dict[str, bytes | None]:
        """Return the contents of each file that these hunks change, applied to the base's."""
        return {name: self._apply_to(name, hunks) for name in {hunk.file for hunk in hunks}}

    def is_valid(self, hunks: Collection[Hunk]) -> bool:
        """Return whether the Python files that the head can parse still parse with these hunks."""
        return all(
            _syntax(content) is not None or _syntax(self.files[name].new) is None
            for name, content in self.apply(hunks).items()
            if name.endswith(".py")
        )

    def with_requirements(self, hunks: Iterable[Hunk]) -> frozenset[Hunk]:
        """Add the hunks without which these would refer to a name that does not exist."""
        closure, unvisited = set(), list(hunks)
        while unvisited:
            if (hunk := unvisited.pop()) not in closure:
                closure.add(hunk)
                unvisited += self._requirements.get(hunk, ())
        return frozenset(closure)

    def only_imports_or_renames(self, hunk: Hunk) -> bool:
        if hunk.is_whole_file or not hunk.file.endswith(".py"):
            return False
        old, new = self._text(hunk)
        if all(IMPORT.match(line) or not line.strip() for line in (old + new).splitlines()):
            return not old.strip() or not new.strip()  # a swapped import can change anything
        old_tokens, new_tokens = TOKEN.findall(old), TOKEN.findall(new)
        return len(old_tokens) == len(new_tokens) and all(
            a == b or (a in self._removed_names and b in self._added_names)
            for a, b in zip(old_tokens, new_tokens, strict=True)
        )

    def without_first_statement(self, hunk: Hunk) -> Hunk | None:
        """Return the hunk without its first new statement, or None if it has no second one."""
        if hunk.is_whole_file or not hunk.file.endswith(".py"):
            return None
        statements = list(_statements(self._lines[hunk.file][1], hunk.new))
        if len(statements) < 2:
            return None
        return replace(hunk, new=range(statements[1].start, hunk.new.stop))

    def place(self, hunk: Hunk) -> Place:
        """Return the hunk's first line of code, or the gap where it deleted some."""
        old_lines, new_lines = self._lines[hunk.file]
        if hunk.is_whole_file:
            return Place(f"{hunk.file}:1", "", is_deleted=self.files[hunk.file].new is None)
        is_code = _is_code if hunk.file.endswith(".py") else bytes.strip
        unchanged = {old_lines[number].strip() for number in hunk.old}
        added = [number for number in hunk.new if is_code(new_lines[number])]
        if added:
            number = next((n for n in added if new_lines[n].strip() not in unchanged), added[0])
            return Place(f"{hunk.file}:{number + 1}", _decoded(new_lines[number]), False)
        deleted = next((old_lines[n] for n in hunk.old if is_code(old_lines[n])), b"")
        number = max(1, min(hunk.new.start + 1, len(new_lines)))
        return Place(f"{hunk.file}:{number}", _decoded(deleted), True)

    # Splitting

    def _hunks_of(self, name: str) -> Iterator[Hunk]:
        contents, (old_lines, new_lines) = self.files[name], self._lines[name]
        is_text = all(
            c is not None and b"\0" not in c and len(c) <= MAX_SOURCE_BYTES for c in contents
        )
        if not is_text or contents.old == contents.new:  # or only its mode changed
            yield Hunk(name, range(len(old_lines)), range(len(new_lines)), next(self._blocks), True)
            return
        matcher = difflib.SequenceMatcher(
            None, old_lines, new_lines, autojunk=len(old_lines) > 5000
        )
        for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            if kind != "equal":
                old, new = range(old_start, old_end), range(new_start, new_end)
                yield from self._split(Hunk(name, old, new, next(self._blocks)))

    def _split(self, block: Hunk) -> list[Hunk]:
        """Split a block of changed lines into pieces that each leave the file valid."""
        if max(len(block.old), len(block.new)) > MAX_SPLIT_LINES:
            return [block]
        pieces: list[Hunk] = []
        is_open = False  # the last piece needs more lines
        for old, new in self._aligned(block.file, block.old, block.new):
            piece = replace(block, old=old, new=new)
            pieces.append(_joined(pieces.pop(), piece) if is_open else piece)
            is_open = not self.is_valid(pieces[-1:])
        while is_open and len(pieces) > 1:
            pieces[-2:] = [_joined(*pieces[-2:])]
            is_open = not self.is_valid(pieces[-1:])
        return pieces

    def _aligned(self, name: str, old: range, new: range) -> Iterator[tuple[range, range]]:
        """Pair each edited line with its old form, and cut what is inserted into statements."""
        old_lines, new_lines = self._lines[name]
        if not old:
            yield from ((old, statement) for statement in _statements(new_lines, new))
            return
        if not new:
            yield from ((statement, new) for statement in _statements(old_lines, old))
            return
        similarity, i, j = max(
            (_similarity(old_lines[i], new_lines[j]), -i, -j) for i in old for j in new
        )
        if similarity < SIMILAR_LINES:
            yield old, new
            return
        i, j = -i, -j
        yield from self._aligned(name, range(old.start, i), range(new.start, j))
        yield range(i, i + 1), range(j, j + 1)
        yield from self._aligned(name, range(i + 1, old.stop), range(j + 1, new.stop))

    def _is_cosmetic(self, hunk: Hunk) -> bool:
        if hunk.is_whole_file or not hunk.file.endswith(".py"):
            return False
        syntax = _syntax(self._apply_to(hunk.file, [hunk]))
        return syntax is not None and syntax == _syntax(self.files[hunk.file].old)

    def _with_moves_joined(self, hunks: list[Hunk]) -> list[Hunk]:
        """Give a deletion the block of the insertion that has the same text."""
        inserted = {self._text(h)[1].strip(): h.block for h in hunks if not h.old}
        return [
            h if h.new else replace(h, block=inserted.get(self._text(h)[0].strip(), h.block))
            for h in hunks
        ]

    # Names that tie hunks together

    def _names_of_one_version(self) -> tuple[set[bytes], set[bytes]]:
        """Return the names that only the head's files define, and those that only the base's do."""
        old_names: set[bytes] = set()
        new_names: set[bytes] = set()
        for name, versions in self.files.items():
            for names, content in zip((old_names, new_names), versions, strict=True):
                if name.endswith(".py") and content is not None:
                    names |= {PurePath(name).stem.encode(), *_defined_names(content)}
        return new_names - old_names, old_names - new_names

    def _required_by(self, hunk: Hunk) -> list[Hunk]:
        old_words, new_words = self._words(hunk)
        added, removed = new_words & self._added_names, old_words & self._removed_names
        if not added and not removed:
            return []
        return [
            other
            for other in self.hunks
            if removed & self._words(other)[0] or added & self._definitions(other)
        ]

    def _words(self, hunk: Hunk) -> list[set[bytes]]:
        if not hunk.file.endswith(".py"):
            return [set(), set()]
        module = {PurePath(hunk.file).stem.encode()} if hunk.is_whole_file else set()
        return [module | set(IDENTIFIER.findall(text)) for text in self._text(hunk)]

    def _definitions(self, hunk: Hunk) -> set[bytes]:
        content = self.files[hunk.file].new
        if not hunk.file.endswith(".py") or content is None:
            return set()
        module = {PurePath(hunk.file).stem.encode()} if hunk.is_whole_file else set()
        defined = _defined_names(content).items()
        return module | {name for name, lines in defined if any(n - 1 in hunk.new for n in lines)}

    # Text

    def _text(self, hunk: Hunk) -> tuple[bytes, bytes]:
        old_lines, new_lines = self._lines[hunk.file]
        old, new = hunk.old, hunk.new
        return b"".join(old_lines[old.start : old.stop]), b"".join(new_lines[new.start : new.stop])

    def _apply_to(self, name: str, hunks: Collection[Hunk]) -> bytes | None:
        own = sorted((h for h in hunks if h.file == name), key=lambda h: (h.old.start, h.new.start))
        if own[0].is_whole_file:
            return self.files[name].new
        old_lines, parts, position = self._lines[name][0], [], 0
        for hunk in own:
            parts += [*old_lines[position : hunk.old.start], self._text(hunk)[1]]
            position = max(position, hunk.old.stop)
        return b"".join([*parts, *old_lines[position:]])


def _joined(first: Hunk, second: Hunk) -> Hunk:
    old, new = range(first.old.start, second.old.stop), range(first.new.start, second.new.stop)
    return replace(first, old=old, new=new)


def _similarity(old: bytes, new: bytes) -> float:
    return difflib.SequenceMatcher(None, TOKEN.findall(old), TOKEN.findall(new)).ratio()


def _statements(lines: list[bytes], span: range) -> Iterator[range]:
    """Cut a span before each line that is indented no deeper than the start of its piece."""
    start, depth = span.start, None
    for number in (number for number in span if _is_code(lines[number])):
        indentation = len(lines[number]) - len(lines[number].lstrip())
        if depth is not None and indentation <= depth:
            yield range(start, number)
            start = number
        depth = indentation if depth is None else min(depth, indentation)
    if span:
        yield range(start, span.stop)


def _is_code(line: bytes) -> bool:
    return line.strip()[:1] not in (b"", b"#")


def _decoded(line: bytes) -> str:
    return line.strip().decode(errors="replace")


@functools.lru_cache(maxsize=16)
def _syntax(content: bytes | None) -> str | None:
    """Return a Python file's syntax tree as text, or None if it cannot be parsed."""
    try:
        return ast.dump(parse_quietly(content or b""))
    except (SyntaxError, ValueError, RecursionError):
        return None


@functools.lru_cache(maxsize=64)
def _defined_names(content: bytes) -> dict[bytes, list[int]]:
    """Return each name that a Python file binds, with the lines that bind it."""
    names: dict[bytes, list[int]] = {}
    for node in ast.walk(parse_quietly(content)) if _syntax(content) else ():
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                pass
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.arg(arg=name):
                pass
            case ast.alias():
                name = node.asname or node.name.partition(".")[0]
            case _:
                continue
        names.setdefault(name.encode(), []).append(node.lineno)
    return names

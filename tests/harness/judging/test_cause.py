"""Splitting a diff into hunks, and searching them for the cause of a difference."""

import random

import pytest

from harness.diagnosis.cause import OutOfTime, Search
from harness.diagnosis.hunks import Diff, FileContents

OLD = """import math
def scale(x):
    return x * 2
total = scale(1)
first = total + 1
second = total + 2
value = max(
    first,
    second,
)
"""


def diff_of(*edits, **other_files):
    new = OLD
    for old_text, new_text in edits:
        assert old_text in new
        new = new.replace(old_text, new_text)
    return Diff({"a.py": FileContents(OLD.encode(), new.encode()), **other_files})


def places(diff, hunks=None):
    return sorted(diff.place(hunk).where for hunk in (diff.hunks if hunks is None else hunks))


def test_adjacent_edits_are_separate_hunks_and_comments_are_none():
    diff = diff_of(("+ 1", "+ 3"), ("+ 2\n", "+ 4\nprint(1)\nprint(2)\n"), ("math", "math  # why"))
    assert places(diff) == ["a.py:5", "a.py:6", "a.py:7", "a.py:8"]
    assert diff.apply(diff.hunks[1:2]) == {"a.py": OLD.replace("+ 2", "+ 4").encode()}


def test_a_block_that_is_indented_stays_one_hunk():
    diff = diff_of(("first = total + 1\nsecond", "if total:\n    first = total + 1\n    second"))
    assert all(diff.is_valid([hunk]) for hunk in diff.hunks)
    assert places(diff)[0] == "a.py:5"


def test_a_rename_comes_whole_and_is_no_suspect():
    diff = diff_of(("total", "amount"), ("+ 2", "- 2"))
    assert len(diff.with_requirements(diff.hunks[-1:])) == 3
    assert places(diff, [h for h in diff.hunks if not diff.only_imports_or_renames(h)]) == [
        "a.py:6"
    ]


def test_a_use_requires_the_new_module_but_not_the_other_way_round():
    module = {"helper.py": FileContents(None, b"def half(x):\n    return x / 2\n")}
    diff = diff_of(
        ("import math", "import math\nimport helper"), ("x * 2", "helper.half(x)"), **module
    )
    assert len(diff.with_requirements([diff.hunks[1]])) == 3
    assert diff.apply(diff.hunks[-1:]) == {"helper.py": module["helper.py"].new}


def test_a_deleted_line_is_placed_at_its_gap_and_a_moved_one_is_one_edit():
    diff = diff_of(("first = total + 1\n", ""))
    assert diff.place(diff.hunks[0]) == ("a.py:5", "first = total + 1", True)
    moved = diff_of(("import math\n", ""), ("value =", "import math\nvalue ="))
    assert (len(moved.hunks), len({hunk.block for hunk in moved.hunks})) == (2, 1)


@pytest.mark.parametrize("seed", range(30))
def test_all_hunks_together_give_the_head(seed):
    generator = random.Random(seed)
    old, new = (
        "".join(
            f"x{generator.randrange(6)} = {generator.randrange(3)}\n" for _ in range(12)
        ).encode()
        for _ in "ab"
    )
    diff = Diff({"a.py": FileContents(old, new), "b.txt": FileContents(old, new[:-1])})
    assert diff.apply(diff.hunks) == {"a.py": new, "b.txt": new[:-1]}


@pytest.mark.parametrize("cause", range(16))
def test_one_cause_among_sixteen_takes_five_experiments(cause):
    experiments = []
    search = Search(range(16), lambda parts: experiments.append(parts) or cause in parts)
    assert (search.run(range(16)), len(experiments) <= 5) == ([cause], True)


@pytest.mark.parametrize("seed", range(30))
def test_the_result_always_holds_every_part_that_is_needed(seed):
    generator = random.Random(seed)
    needed, tied = set(generator.sample(range(9), 2)), set(generator.sample(range(9), 2))

    def experiment(parts):
        starts = len(tied & parts) != 1
        return starts and needed <= parts

    result = set(Search(range(9), experiment).run(generator.sample(range(9), 5)))
    assert needed <= result <= needed | tied


def test_without_time_only_what_an_experiment_ruled_out_is_dropped():
    answers = [True, False]

    def experiment(parts):
        if not answers:
            raise OutOfTime
        return answers.pop(0)

    assert Search(range(8), experiment).run(range(8)) == [0, 1, 2, 3]

"""Which statements must execute for a change to count as tested."""

import pytest

from harness.base.suite import path_matcher
from harness.diagnosis.changes import differing_statements

OLD = """
def update(q, rate=1):
    "Learns."
    if q:
        zero_grad()
        step(
            q,
        )
    else:
        wait()
    return q
"""


@pytest.mark.parametrize(
    ("old", "new", "spans"),
    [
        ('"Learns."', '"Learns well."  # truly', []),
        ("step(\n            q,\n        )", "step(q)", []),
        ("            q,", "            -q,", [(6, 8)]),
        ("rate=1", "rate=2", [(2, 2), (4, 4)]),
        ("        zero_grad()\n", "", [(5, 7)]),
        ("        step(\n            q,\n        )\n", "", [(5, 5)]),
        ("    else:\n        wait()\n", "", [(4, 4)]),
        ("    return q", "        return q", [(11, 11)]),
        ("        zero_grad()\n        step(\n            q,\n        )", "        pass", [(4, 4)]),
    ],
)
def test_a_change_is_known_by_its_statements(old, new, spans):
    added, _ = differing_statements(OLD.encode(), OLD.replace(old, new).encode())
    assert [(statement.first, statement.last) for statement in added] == spans


def test_patterns_match_as_in_gitignore():
    matches = path_matcher(["docs/**", "*.md", "notebooks/", "/setup.cfg", "a/**/b.py"])
    ignored = [
        "docs/x/y.py",
        "x/README.md",
        "x/notebooks/a.py",
        "setup.cfg",
        "a/b.py",
        "a/x/y/b.py",
    ]
    code = ["x/docs/y.py", "md.py", "x/setup.cfg", "notebooks.py", "a/bb.py"]
    assert [path for path in ignored + code if matches(path)] == ignored

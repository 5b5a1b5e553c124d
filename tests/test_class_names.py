"""No two classes share a name, so that a name in a doc or a search is unambiguous."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def repeated_class_names(paths):
    places = defaultdict(list)
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path}:{node.lineno}")
    return {name: defined_at for name, defined_at in places.items() if len(defined_at) > 1}


def test_no_two_classes_of_the_harness_share_a_name():
    paths = [path for folder in ("harness", "curvediff") for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 100
    assert repeated_class_names(paths) == {}


def test_no_two_classes_that_one_script_can_use_share_a_name():
    """Each script stands alone, so two scripts may each define their own `Args`."""
    support = list((ROOT / "single_file_algos" / "support").rglob("*.py"))
    scripts = list((ROOT / "single_file_algos").glob("*.py"))
    assert support and scripts
    for script in scripts:
        assert repeated_class_names([script, *support]) == {}


def test_a_repeated_name_is_detected(tmp_path):
    (tmp_path / "a.py").write_text("class Side: ...\nclass Run: ...\n")
    (tmp_path / "b.py").write_text("def f():\n    class Side: ...\n")
    assert list(repeated_class_names(tmp_path.glob("*.py"))) == ["Side"]

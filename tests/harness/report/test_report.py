import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from harness.base.runs import Run
from harness.diagnosis.differences import find_discrepancies, find_throughput
from harness.report import markdown
from tests.harness.made_up import frame
from tests.harness.project import CURVEDIFF, curvediff, report
from tests.needs import need

STEADY = np.array([99, 100, 101])


def compare(before, after, *flags, expect):
    frame(before).to_csv("before.csv", index=False)
    frame(after).to_csv("after.csv", index=False)
    return curvediff(
        "compare", "before.csv", "after.csv", "--out", "out", *flags, expect=expect, draws=True
    )


@pytest.mark.parametrize(
    ("after", "flags", "verdict", "status"),
    [
        (STEADY, [], "identical", 0),
        (STEADY / 2, ["--allow-inconclusive"], "regression", 1),
        ([50], [], "inconclusive", 3),
        ([50], ["--allow-inconclusive"], "inconclusive", 0),
        ({"B": STEADY}, ["--allow-inconclusive"], "broken", 4),
    ],
)
def test_every_output_gives_the_one_verdict(after, flags, verdict, status):
    assert f"Verdict: {verdict}." in compare(STEADY, after, *flags, expect=status)
    assert report()["verdict"] == report()["envs"][0]["verdict"] == verdict
    assert not re.search("NaN|Infinity", Path("out/report.json").read_text())
    for name in ("report.md", "report.html"):
        assert f"curvediff: {verdict}" in Path("out", name).read_text()
    picture = imread("out/A.png")
    assert picture.shape[1] / picture.shape[0] == 5 / 3
    assert imread("out/summary.png")[..., 3].min() == 1  # opaque


def test_odd_names_stay_text_and_stay_in_the_folder():
    names = ["ALE/Pong-v5", "../../up", "$x^$|<b>[red]", "summary", "Summary", "x" * 300]
    output = compare(dict.fromkeys(names, STEADY), dict.fromkeys(names, STEADY / 2), expect=1)
    assert all(name in output for name in names)
    figures = {env["figure"].lower() for env in report()["envs"]}
    assert len(figures) == len(names) == len(list(Path("out").glob("*.png"))) - 1
    assert {path.name for path in Path().iterdir()} == {
        ".curvediff",
        "after.csv",
        "before.csv",
        "out",
    }
    assert r"| \$x^\$\|\<b\>\[red\] |" in Path("out/report.md").read_text()
    page = Path("out/report.html").read_text()
    assert "<b>" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)

    compare(STEADY, STEADY, expect=0)
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["A.png", "summary.png"]


def test_markdown_escapes_only_what_it_must():
    assert markdown.escape("dmc_walker _a_ *b*") == r"dmc_walker \_a\_ \*b\*"
    assert markdown.code("a`b") == "`` a`b ``"


def test_what_differs():
    def run(command, gamma, demos, torch, speed):
        flags = {"seed": speed, "gamma": gamma, "demos_hash": demos}
        facts = {"command": {"command": command}, "flags": flags, "packages": {"torch": torch}}
        return [Run("A", 1, steps_per_second=speed, facts=facts | {"hardware": {"cpu": "same"}})]

    sides = (
        run("python a.py", 0.99, "aa", "2.1", 100),
        run("python a.py --gamma=0.9 --fast", 0.9, "bb", "2.2", 80),
    )
    assert [(d.name, d.before, d.after) for d in find_discrepancies(*sides)] == [
        ("--fast", "(not set)", "on"),
        ("demos_hash", "aa", "bb"),
        ("gamma", "0.99", "0.9"),
        ("torch", "2.1", "2.2"),
    ]
    assert find_throughput(*sides).change == pytest.approx(-0.2)


def test_throughput_compares_batches_of_one_size_and_no_run_with_itself():
    def run(size, speed):
        return Run("A", 1, steps_per_second=speed, batch_size=size, folder=Path(str(speed)))

    baseline = [run(20, 10), run(20, 11), run(1, 100)]
    assert find_throughput(baseline, [run(1, 90), run(2, 60)]).change == pytest.approx(-0.1)
    assert find_throughput(baseline, [run(2, 60)]) is None
    assert find_throughput(baseline, baseline[2:]) is None


def test_names_in_another_script_are_drawn_with_a_system_font(monkeypatch, tmp_path):
    need(any(Path("/usr/share/fonts").rglob("wqy-microhei*")), "the font WenQuanYi Micro Hei")
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path))  # its list of fonts may be out of date
    pictures = set()
    for name in ("迷路", "倒立"):  # as two empty boxes each, they would look alike
        frame({name: STEADY}).to_csv("side.csv")
        command = [*CURVEDIFF, "compare", "side.csv", "side.csv", "--out", "out"]
        assert b"font" not in subprocess.check_output(command, stderr=subprocess.STDOUT).lower()
        pictures.add(Path("out/summary.png").read_bytes())
    assert len(pictures) == 2


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "harness", "--help"],
        capture_output=True,
        text=True,
    )
    assert "compare" in done.stdout
    assert not re.search(r"\b(numpy|pandas|matplotlib|torch|wandb|rich)\b", done.stderr)


def test_bad_input_exits_2_with_the_next_step():
    assert "curvediff launch" in curvediff("compare", "v1", "v2", expect=2)
    assert "no file or folder gone.csv" in curvediff("compare", "gone.csv", "v2", expect=2)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"net": {"width": 64, "depth": 2}}, {"net": {"width": 8, "depth": 2}}, ["net.width"]),
        ({"rate": "1e-3", "n": 4}, {"rate": 0.001, "n": 4.0}, []),
        ({"version": "2.1"}, {"version": "2.10"}, ["version"]),
        ({"log": "old/{seed}", "train.seed": 1}, {"log": "new/{seed}", "train.seed": 2}, []),
        ("python a.py lr=0.1 -n 4", "python a.py lr=0.2 -n 4", ["lr"]),
        ("python -m a -n 4", "python -m b -n 8", ["-n", "program"]),
    ],
)
def test_only_the_settings_that_differ_are_named(before, after, expected):
    def run(told, seed):
        if isinstance(told, str):
            return Run("A", seed, facts={"command": {"command": told}})
        flags = {k: v.format(seed=seed) if isinstance(v, str) else v for k, v in told.items()}
        return Run("A", seed, facts={"flags": flags})

    sides = ([run(told, seed) for seed in (1, 2)] for told in (before, after))
    assert [difference.name for difference in find_discrepancies(*sides)] == expected

"""Reports stay short, whatever the runs hold."""

import io
import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.image import imread

from curvediff import compare
from harness.base.text import number, percent, shorten_apart
from harness.report.data import render_json
from harness.report.markdown import render_markdown
from harness.report.page import render_page
from harness.report.sections import reasons
from harness.report.summary import summary_figure
from tests.harness.logged_runs import logged_side, scaled
from tests.harness.made_up import METRIC
from tests.harness.project import curvediff, report

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (number(1e300), "1e300"),
        (number(-2.5e-4), "-2.5e-4"),
        (number(1.204e10), "1.2e10"),
        (number(12345.6), "12,346"),
        (percent(0.034, "+"), "+3.4%"),
        (percent(-54321, "+"), "-5.4e6%"),
    ],
)
def test_numbers(text, expected):
    assert text == expected


def test_shortened_names_stay_apart():
    names = [f"{'a' * 100}{middle}{'z' * 100}" for middle in ("1", "2", "21")] + ["short"]
    short = shorten_apart(names, 20)
    assert len(set(short)) == 4
    assert max(map(len, short)) == 20


def test_a_huge_report_fits_a_comment():
    def side(label, factor):
        def change(series):
            others = {f"{'m_' * 90}{i}": series[METRIC] * (factor + i) for i in range(4)}
            return others | scaled(METRIC, factor)(series)

        flags = {f"setting{i}": f"{'<' * 3200}{factor}{'>' * 3200}" for i in range(60)}
        envs = [f"{'*' * 1000}{i}" for i in range(40)]
        return logged_side(label, change, [1, 2, 3], envs, facts={"flags": flags})

    result = compare(side("main", 1), side("head", 1e50))
    many = [f"{'x' * 500}{i}" for i in range(300)]
    result = replace(result, changed_files=many, untested=many, notes=many)
    text = render_markdown(result)
    assert len(text) < 60_000
    assert text.count("<details>") == text.count("</details>") == 5
    assert text.count("Not tested") == 1 and "300 parts of the change" in text
    assert max(map(len, text.splitlines())) < 2500
    assert not re.search(r"[\d,]{14}", text)
    assert len(reasons(result)) <= 5


def test_sixteen_environments_fit_one_screen():
    envs = [f"env{i}" for i in range(16)]
    after = logged_side("head", scaled("losses/entropy", 2), envs=envs, stream=1)
    picture = imread(io.BytesIO(summary_figure(compare(logged_side("main", envs=envs), after))))
    assert picture.shape[0] <= picture.shape[1] == 1080


def test_the_page_and_the_json_say_why():
    after = logged_side("head", scaled("losses/entropy", float("inf"), after=20_000))
    result = replace(compare(logged_side("main"), after), untested=["<x>.py was not run."])
    unfolded = render_page(result, b"", {"A": b""}).partition("<details>")[0]
    assert "&lt;x&gt;.py was not run." in unfolded
    assert "losses/entropy rose" in unfolded
    data = json.loads(render_json(result, {"A": "A.png"}), parse_constant=pytest.fail)
    assert [(m["metric"], m["case"], m["from_step"]) for m in data["moved"]] == [
        ("losses/entropy", "A", 21_000)
    ]
    assert data["first_difference"]["after"] is None


def test_the_worst_run_is_reproduced_by_its_command(project):
    project.launch("--tag", "before", "--env-ids", "A", "--num-seeds", 2)
    curvediff("compare", "before", "before", "--out", "out", draws=True)
    found = report()
    scores = found["envs"][0]["after"]
    worst = found["worst_run"]
    assert worst["seed"] == min(zip(scores["final_scores"], scores["seeds"], strict=True))[1]
    subprocess.run(worst["command"], shell=True, check=True)
    (run,) = (run for run in project.runs if run.seed == worst["seed"])
    stored = project.store.folder(run.id) / "metrics.csv"
    assert Path("rerun/metrics.csv").read_text() == stored.read_text()

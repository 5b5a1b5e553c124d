"""Whole reports, word for word. After a deliberate change, run with UPDATE_GOLDEN=1."""

import io
import os
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from curvediff import compare
from harness.base.runs import Side
from harness.report.markdown import render_markdown
from harness.report.terminal import print_report
from tests.harness.logged_runs import logged_side, scaled
from tests.harness.made_up import METRIC

GOLDEN = Path(__file__).with_name("golden")
LOSS = "losses/value_loss"


def stored(rate):
    command = {"command": "python ppo.py"}
    return dict(folder=Path("run"), facts={"command": command, "flags": {"learning_rate": rate}})


def with_own_folders(side):
    runs = [replace(run, folder=Path(side.label, str(run.seed))) for run in side.runs]
    return replace(side, runs=runs)


def regression():
    def change(series):
        return scaled(LOSS, 40, after=5000)(series) | scaled(METRIC, 0.6, after=8000)(series)

    before, after = (
        logged_side("main", **stored(2.5e-4)),
        logged_side("head", change, **stored(0.25)),
    )
    result = compare(with_own_folders(before), with_own_folders(after))
    return replace(result, changed_files=["ppo.py"])


def broken():
    before, after = (with_own_folders(logged_side(n, **stored(0.1))) for n in ("main", "head"))
    crashed = replace(after.runs[1], failure="crashed with exit status 1")
    crashed.folder.mkdir(parents=True)
    (crashed.folder / "output.log").write_text("step 1,000\n```\nValueError: <nan> in logits\n")
    return compare(before, replace(after, runs=[after.runs[0], crashed, *after.runs[2:]]))


def several_commands_and_metrics():
    def side(label, stream):
        ppo = logged_side(label, command_name="ppo", stream=stream)
        dqn = logged_side(label, command_name="dqn", stream=stream + 2)
        return Side(label, ppo.runs + dqn.runs)

    result = compare(side("main", 0), side("head", 1), 0.2, goal={METRIC: "max", LOSS: "min"})
    return replace(result, untested=["No run imported dqn_atari.py."])


def in_terminal(comparison):
    text = io.StringIO()
    print_report(comparison, Console(file=text, width=200, markup=False, highlight=False))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


@pytest.mark.parametrize("make", [regression, broken, several_commands_and_metrics])
def test_reports_read_as_they_did(make):
    comparison = make()
    for suffix, text in (("txt", in_terminal(comparison)), ("md", render_markdown(comparison))):
        path = GOLDEN / f"{make.__name__}.{suffix}"
        if os.environ.get("UPDATE_GOLDEN"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

"""The logs of launched runs are read by the same rules as any other logs."""

import sys
from pathlib import Path

import pytest

from harness.commands.init import survey_run
from harness.sources.options import ReadOptions
from tests.harness.made_up import METRIC
from tests.harness.project import curvediff, report
from tests.harness.sources.files import csv, written

pytestmark = pytest.mark.slow

CHECK = "check", "suite.toml", "--base", "HEAD", "--out", "out"
PRINTS = "print(\"\\n\".join(f\"step {row.replace(',', ': ')}\" for row in rows))\n"


def use_logger(project, code, keys=""):
    """Replace the line with which the trainer writes its metrics.csv."""
    lines = Path("train.py").read_text().splitlines(keepends=True)
    Path("train.py").write_text("".join(lines[:-1]) + code)
    written("suite.toml", f'command = "{sys.executable} train.py"\nenv_ids = ["A"]\n{keys}')
    project.commit("another logger")


def test_a_script_that_only_prints(project):
    use_logger(project, PRINTS, r"log_pattern = 'step (?P<step>\d+): (?P<value>\S+)'")
    project.edit(LEVEL=50)
    curvediff(*CHECK, expect=1)
    assert round(report()["envs"][0]["final"]["relative"], 1) == -0.5


VERL = "print(\"\\n\".join(f\"step:{r.replace(',', ' - critic/score/mean:')}\" for r in rows))\n"
TRL = """history = [dict(zip(("step", "reward"), map(float, r.split(","))), epoch=1) for r in rows]
for end in (5, len(rows)):
    Path(f"out/checkpoint-{end}").mkdir(parents=True)
    state = __import__("json").dumps({"log_history": history[:end]})
    Path(f"out/checkpoint-{end}/trainer_state.json").write_text(state)
"""


@pytest.mark.parametrize(
    ("code", "key"), [(VERL, "critic/score/mean"), (TRL, "reward")], ids=["verl", "TRL"]
)
def test_trainers_of_language_models_need_no_keys(project, code, key):
    use_logger(project, code)
    project.edit(LEVEL=50)
    curvediff(*CHECK, expect=1)
    assert (report()["metric"], round(report()["change"]["relative"], 1)) == (key, -0.5)


def test_a_restart_is_asked_about_and_the_answer_needs_no_new_runs(project):
    code = 'Path("progress.csv").write_text("\\n".join(["timesteps_total,EpRewMean", *rows * 2]))'
    use_logger(project, code)
    project.launch("--tag", "twice", "--num-seeds", "2")
    assert "--restarts continue" in curvediff("compare", "twice", "twice", expect=2)
    curvediff("compare", "twice", "twice", "--restarts", "continue", "--out", "out")
    assert report()["metric"] == "EpRewMean"


def test_a_head_that_stops_logging_its_return_is_not_judged_by_another(project):
    code = (
        f'log.write_text("\\n".join(["step,{METRIC},eval/mean_reward", *(r + ",1" for r in rows)]))'
    )
    use_logger(project, code)
    written("train.py", Path("train.py").read_text().replace(METRIC, "something_else"))
    assert f"did not log '{METRIC}'" in " ".join(curvediff(*CHECK, expect=4).split())


def test_one_launched_run_without_the_test_return_does_not_change_the_metric(project):
    code = """is_second = sys.argv[sys.argv.index("--seed") + 1] == "2"
name = "other" if is_second else "AverageTestEpRet"
log.write_text("\\n".join([f"step,{name},AverageEpRet", *(r + ",1" for r in rows)]))"""
    use_logger(project, "import sys\n" + code)
    project.edit(LEVEL=50)
    assert "did not log 'AverageTestEpRet'" in " ".join(curvediff(*CHECK, expect=4).split())


def test_a_survey_names_what_a_suite_must_settle():
    csv("run/work/out/log.csv", "epoch,seen,my_reward", [(1, 50, 1), (2, 100, 2), (3, 150, 3)])
    survey = survey_run(Path("run"))
    assert survey.files == [Path("work/out/log.csv")]
    assert (survey.return_key, survey.return_candidates) == (None, ["my_reward"])
    assert survey.step_candidates == ["seen", "epoch"]
    assert survey_run(Path("run"), ReadOptions("seen")).last_step == 150

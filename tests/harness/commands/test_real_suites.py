"""Several commands, several metrics, ablations and [variables]."""

import re
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pytest

import curvediff as api
from harness.base.metrics import MetricChoice
from harness.base.suite_file import load_suite
from harness.cli.flags import add_scoring, choice_from
from tests.harness.made_up import METRIC, frame, write_events
from tests.harness.project import TRAINER, curvediff, report

pytestmark = pytest.mark.slow

STEADY = np.array([100, 101, 99, 100.5, 99.5])
COMMANDS = """env_ids = ["A", "B"]
[commands]
ppo = "python train.py"
dqn = { command = "python dqn.py", env_ids = ["B"], metric = "eval/return" }
"""
WITH_SPEED = (
    TRAINER.replace('0.1)}"', '0.1)},{SPEED + time.time() % 1}"')
    .replace('return", *rows', 'return,charts/SPS", *rows')
    .replace("STREAM = 0", "STREAM = 0\nSPEED = 1000")
)


def verdicts(result):
    return {env.name: env.verdict for env in result.envs}


@pytest.fixture
def two_commands(project):
    Path("dqn.py").write_text(TRAINER.replace(METRIC, "eval/return"))
    Path("suite.toml").write_text(COMMANDS)
    project.commit("two commands")
    return project


def halve_dqn():
    Path("dqn.py").write_text(Path("dqn.py").read_text().replace("LEVEL = 100", "LEVEL = 50"))


def test_one_verdict_blames_one_command_and_only_it_gets_more_seeds(two_commands):
    halve_dqn()
    curvediff("check", "suite.toml", "--base", "main", "--out", "out", expect=1)
    rows = [(e["case"], e["env_id"], e["metric"], e["verdict"]) for e in report()["envs"]]
    assert rows == [
        ("dqn/B", "B", "eval/return", "regression"),
        ("ppo/A", "A", METRIC, "identical"),
        ("ppo/B", "B", METRIC, "identical"),
    ]
    assert [len(env["after"]["seeds"]) for env in report()["envs"]][1:] == [1, 1]
    assert report()["sentence"] == "Learning got worse on 1 of 3 cases: dqn/B."


def test_launch_compare_history_and_bisect_know_cases(two_commands):
    assert "9 of 9 runs" in two_commands.launch()
    halve_dqn()
    culprit = two_commands.commit("worse")
    two_commands.launch()
    assert verdicts(api.compare("HEAD~1", "HEAD"))["dqn/B"] == "regression"
    assert set(api.load("HEAD").case) == {"ppo/A", "ppo/B", "dqn/B"}
    assert "Verdict: identical" in curvediff("compare", "HEAD~1", "HEAD", "--command", "ppo")
    assert "dqn/B" in curvediff("history", expect=1)
    assert f"commit is {culprit[:7]}" in curvediff(
        "bisect", "suite.toml", "HEAD~1", "HEAD", expect=1
    )
    pair = "compare HEAD HEAD --before-command dqn --after-command ppo --out out".split()
    curvediff(*pair)
    assert [(e["case"], e["metric"]) for e in report()["envs"]] == [
        ("B", f"eval/return / {METRIC}")
    ]


def test_runs_of_a_single_command_serve_it_once_it_has_a_name(project):
    project.launch()
    Path("../named.toml").write_text('env_ids = ["A", "B"]\n[commands]\nppo = "python train.py"')
    assert "0 runs to do" in curvediff("launch", "../named.toml")
    assert {run.case for run in project.runs} == {"ppo/A", "ppo/B"}


@pytest.mark.parametrize(("speed", "verdict"), [(1000, "pass"), (500, "regression")])
def test_throughput_is_judged_on_fresh_runs_with_its_own_margin(project, speed, verdict):
    Path("train.py").write_text(WITH_SPEED)
    metrics = f'[metrics]\n"{METRIC}" = {{}}\n"charts/SPS" = {{ margin = 0.3 }}'
    Path("suite.toml").write_text(f'command = "python train.py"\nenv_ids = ["A"]\n{metrics}')
    project.commit("speed")
    project.launch()
    project.edit(SPEED=f"{speed}.0")
    result = api.check("suite.toml", base="main")
    assert verdicts(result) == {f"A ({METRIC})": "identical", "A (charts/SPS)": verdict}
    assert result.envs[0].margin == 0.3
    assert result.runs["reused"] == 0


def test_throughput_that_is_not_judged_leaves_identical_alone(project):
    Path("train.py").write_text(WITH_SPEED)
    project.commit("speed")
    project.edit(SPEED=500)
    assert api.check("suite.toml", base="main").verdict == "identical"


def test_a_flag_is_ablated_at_one_commit_and_leaves_that_commits_name_alone(project):
    check = "check suite.toml --base HEAD --env-ids A --out out".split()
    curvediff(*check, "--head-args=--scale 0.5", expect=1)
    assert report()["after"] == f"{report()['before']} --scale 0.5"
    assert [(d["name"], d["after"]) for d in report()["differences"]] == [("--scale", "0.5")]
    project.launch("--env-ids", "A")
    assert api.compare("HEAD", report()["after"]).verdict == "regression"


def test_variables_reach_the_run_and_are_part_of_what_it_is(project):
    project.hook("LEVEL = int(os.environ['LEVEL'])")
    for level in (100, 50):
        Path("../suite.toml").write_text(
            f"{Path('suite.toml').read_text()}[variables]\nLEVEL = {level}"
        )
        result = api.check("../suite.toml", base="main")
        assert round(result.envs[0].before.scores[0, 0], -1) == level
    assert "must not be pooled" in curvediff("compare", "HEAD", "HEAD", expect=2)


def losses(levels):
    return frame(levels).eval("value = value * (1 + 20000 / step)")


@pytest.mark.parametrize(
    ("factor", "verdict", "words"),
    [
        (2, "regression", "rose from .* worse"),
        (0.5, "improvement", "fell from .* better"),
        (1.01, "pass", "A rise of 10%"),
    ],
)
def test_lower_can_be_better(factor, verdict, words):
    result = api.compare(losses(STEADY), losses(factor * STEADY[::-1]), goal="min")
    assert (result.verdict, result.notes) == (verdict, [])
    assert re.search(words, result.sentence)
    assert result.change.estimate == pytest.approx(factor - 1)


def test_falling_curves_suggest_the_other_goal_unless_one_was_given():
    sides = losses(STEADY), losses(2 * STEADY)
    assert "--goal min" in api.compare(*sides).notes[0]
    assert "--goal min" not in str(api.compare(*sides, goal="max").notes)


def test_every_metric_that_is_named_is_judged():
    before, after = (frame(STEADY).assign(loss=losses(k * STEADY).value) for k in (1, 2))
    result = api.compare(before, after, metric=["value", "loss"], goal={"loss": "min"})
    assert verdicts(result) == {"A (loss)": "regression", "A (value)": "identical"}
    assert not result.passed
    result.save("out")
    assert [env["goal"] for env in report()["envs"]] == ["min", "max"]
    assert "<img" in result._repr_html_()


@pytest.mark.parametrize(
    ("flags", "goals"),
    [
        ("--goal min --metric a", {"a": "min"}),
        ("--metric a --goal min --metric b", {"a": "min", "b": None}),
        ("--metric a --metric b --goal max --goal min", {"a": "max", "b": "min"}),
        ("--metric return --metric a --goal min", {"return": None, "a": "min"}),
        ("--metric q_loss --metric a --goal min", {"q_loss": None, "a": "min"}),
        ("--metric a --metric b --goal min", None),
    ],
)
def test_a_goal_belongs_to_the_metric_before_it(flags, goals):
    add_scoring(parser := ArgumentParser())
    args = parser.parse_args(flags.split())
    if goals:
        assert choice_from(args).keys == goals
    else:
        with pytest.raises(api.UserError, match="meant for 'a' too"):
            choice_from(args)


def test_two_libraries_logs_are_held_against_each_other():
    for seed, level in enumerate(STEADY):
        write_events(
            Path(f"cleanrl/A-v1__ppo__{seed}__1/events.out.tfevents.1"), [(1, 0), (99, level)]
        )
        (path := Path(f"sb3/A-v1/seed{seed}/progress.csv")).parent.mkdir(parents=True)
        path.write_text(f"n,mean\n1,0\n99,{level / 2}\n")
    curvediff(
        *"compare cleanrl sb3 --after-metric mean --after-step-key n --out out".split(), expect=1
    )
    assert report()["metric"] == f"{METRIC} / mean"
    assert report()["change"]["relative"] == pytest.approx(-0.5)


def test_a_score_range_is_the_returns_and_not_a_losss(project):
    Path("suite.toml").write_text(
        'command = "a"\nenv_ids = ["A"]\n[metrics]\nfps = {}\nr = {}\n[score_ranges]\nA = [0, 9]'
    )

    def ranges(*choice):
        suite = load_suite(Path("suite.toml"), choice=MetricChoice(*choice))
        return [metric.score_range for metric in suite.cases()["A"].metrics]

    assert ranges() == [None, (0, 9)]
    assert ranges({"eval/r": None}) == [(0, 9)]
    assert ranges({"loss": "min"}) == [None]

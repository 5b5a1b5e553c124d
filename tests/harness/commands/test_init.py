import os
import shlex
import shutil
from pathlib import Path

import pytest

from harness.base.suite_file import load_suite
from tests.harness.project import TRAINER, curvediff

pytestmark = pytest.mark.slow

SUITE = Path("suite.toml")


@pytest.fixture
def new(project):
    SUITE.unlink()
    project.commit("no suite yet")
    return project


def init(*args, command="python train.py", **options):
    return curvediff("init", "--command", command, "--env-ids", "A", "B", *args, **options)


def log_as(header):
    """Make the trainer log these columns, with its curve in every column except the first."""
    columns = header.count(",")
    script = TRAINER.replace("step,charts/episodic_return", header)
    widen = f"rows = [row + row[row.index(','):] * {columns - 1} for row in rows]\nlog = "
    Path("train.py").write_text(script.replace("log = ", widen))


def test_one_run_gives_a_suite_that_check_takes_and_the_run_is_reused(new):
    output = init()
    assert new.started == ["A 1"]
    assert "metrics.csv" in output
    assert "git commit" not in output
    assert "charts/episodic_return: 20 points, to step 20,000" in output
    assert output.index("curvediff baseline") < output.index("curvediff check")
    suite = load_suite(SUITE)
    assert (suite.command, suite.env_ids, suite.gate) == ("python train.py", ["A", "B"], "suite")

    new.edit(LEVEL=50)
    curvediff("check", SUITE, "--base", "main", "--max-seeds", 3, expect=1)
    assert new.started.count("A 1") == 2  # It ran once more, for the head.


def test_it_never_overwrites_and_says_so_before_it_runs(project):
    text = SUITE.read_text()
    assert "never overwrites" in init(expect=2)
    assert "no folder" in init("--out", "absent/suite.toml", expect=2)
    assert not project.started
    assert "curvediff check 'my suite.toml'" in init("--out", "my suite.toml")
    assert SUITE.read_text() == text


@pytest.mark.parametrize("text", ['"a b"', "'a\\b'", """"it's \\"é\\" # 😀" """, "'a\n\t\x7f'"])
def test_any_command_is_quoted_right(new, text):
    command = f"env NOTE={text} python train.py"
    init(command=command)
    assert load_suite(SUITE).command == command


def test_a_secret_stays_out_of_the_file(new):
    env = os.environ | {"MY_TOKEN": "hunter2-hunter2"}
    init(command="env NOTE=hunter2-hunter2 python train.py", env=env)
    assert "NOTE=${MY_TOKEN}" in SUITE.read_text()


def test_it_asks_which_key_and_reuses_the_run_for_the_answer(new):
    log_as("step,red/return,blue/return,loss")
    question = init(expect=2)
    assert all(words in question for words in ("red/return", "blue/return", "--metric"))
    assert "did not log 'typo'" in init("--metric", "typo", expect=2)
    assert not SUITE.exists()

    init("--metric", "blue/return", "--metric", "loss", "--goal", "min", "--margin", 0.2)
    metrics = load_suite(SUITE).cases()["A"].metrics
    assert [(m.key, m.goal, m.margin) for m in metrics] == [
        ("blue/return", "max", 0.2),
        ("loss", "min", 0.2),
    ]
    assert new.started == ["A 1"]


def test_it_takes_the_only_key_that_looks_like_a_return(new):
    log_as("step,agent/my_return,loss")
    assert "failed" not in init() + curvediff("runs")
    assert load_suite(SUITE).metric == "agent/my_return"


def test_a_step_under_another_name(new):
    log_as("ticks,charts/episodic_return")
    output = init()
    assert "to step 20,000" in output
    assert "git commit" in output  # The uncommitted edit would not be in the baseline.
    assert load_suite(SUITE).step_key == "ticks"


def test_a_log_folder_that_exists_becomes_log_dir_and_one_outside_is_named(new, tmp_path):
    for folder in ("lab/logs/old", tmp_path / "far"):
        Path(folder).mkdir(parents=True)
    Path("lab/logs/old/notes.txt").touch()
    Path("lab/helper.py").touch()
    Path(".gitignore").write_text("logs/\n")
    new.commit("a lab")
    log_to = "os.makedirs({0!r}, exist_ok=True); os.environ['CURVEDIFF_RUN_DIR'] = {0!r}"

    hook = new.hook(log_to.format(str(tmp_path / "far")))
    assert "far/metrics.csv, outside its own folder" in init(expect=2)
    hook.write_text(log_to.format("lab/logs/new"))
    assert "20 points" in init()
    assert load_suite(SUITE).log_dir == "lab/logs"


@pytest.mark.parametrize("exists", [False, True])
def test_a_run_by_hand_neither_breaks_the_suite_nor_is_overwritten(new, exists):
    Path(".gitignore").write_text("results/\n")
    Path("train.py").write_text(TRAINER.replace("metrics.csv", "log.csv"))
    new.commit("a log by another name")
    new.hook("os.makedirs('results', exist_ok=True); os.environ['CURVEDIFF_RUN_DIR'] = 'results'")
    if exists:
        Path("results").mkdir()
        Path("results/model.npy").touch()
    init()
    assert load_suite(SUITE).log_dir == "results"
    assert len(new.started) == 1

    Path("results").mkdir(exist_ok=True)
    Path("results/log.csv").write_text("mine")
    curvediff("check", "--base", "HEAD")
    assert Path("results/log.csv").read_text() == "mine"


def test_a_script_that_only_prints(new):
    new.hook("for t in range(1, 21): print(f'step {t}: return {t / 2}')\nraise SystemExit")
    message = init(expect=2)
    assert "logged nothing" in message
    pattern, *flags = shlex.split(message.split("--log-pattern ")[-1])
    assert "scores return: 20 points" in init("--log-pattern", pattern, *flags)
    assert load_suite(SUITE).log_pattern == pattern


@pytest.mark.parametrize(
    ("hook", "advice"),
    [
        ("parser.parse_args(['--unknown'])", "--env {env_id} --seed {seed}"),
        ("import not_installed", "Activate the environment"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_crash_shows_how_it_was_started_and_what_to_do(new, hook, advice):
    new.hook(hook)
    message = init(expect=2)
    assert "python train.py --env-id A --seed 1" in message
    assert advice in message
    assert not SUITE.exists()


def test_outside_git_the_next_step_is_a_repository(new):
    shutil.rmtree(".git")
    assert "git init" in init()

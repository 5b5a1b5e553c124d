"""A command with {seeds} starts one process, but still stores a run for each seed."""

from pathlib import Path

import pytest

import harness
from harness.running.driver import split_into_batches
from tests.harness.project import curvediff, report, wait_until

pytestmark = pytest.mark.slow

BATCH_TRAINER = """
import os, random, sys, time
from pathlib import Path
LEVEL = 100
control, seeds = Path(os.environ["TRAINER_CONTROL"]), [int(word) for word in sys.argv[2:]]
print(sys.argv[1], *seeds, file=(control / "started").open("a"), flush=True)
while (control / "hold").exists():
    time.sleep(0.02)
for seed in seeds:
    rng = random.Random(seed)
    values = [LEVEL * min(1, t / 5) + rng.gauss(0, 1) for t in range(1, 21)]
    if (control / f"hook{seed}.py").exists():
        exec((control / f"hook{seed}.py").read_text())
    rows = "".join(f"{t},{value}\\n" for t, value in enumerate(values, 1))
    log = Path(os.environ["CURVEDIFF_RUN_DIR"], f"seed-{seed}", "metrics.csv")
    log.write_text("step,charts/episodic_return\\n" + rows)
"""
SUITE = (
    'command = "python train.py {env_id} {seeds}"\nenv_ids = ["A"]\nnum_seeds = 6\nworkers = 2\n'
)


@pytest.fixture
def project(project):
    Path("train.py").write_text(BATCH_TRAINER)
    Path("suite.toml").write_text(SUITE)
    project.commit("batches")
    return project


@pytest.mark.parametrize(
    ("groups", "workers", "largest", "sizes"),
    [
        ([20], 2, 50, [10, 10]),
        ([20], 2, 8, [6, 7, 7]),
        ([5, 5], 2, 50, [5, 5]),
        ([3], 8, 50, [1, 1, 1]),
        ([20, 1], None, 50, [20, 1]),
        ([], 2, 50, []),
    ],
)
def test_batches_are_as_large_as_the_workers_allow(groups, workers, largest, sizes):
    batches = split_into_batches([range(size) for size in groups], workers, largest)
    assert [len(batch) for batch in batches] == sizes


def test_only_missing_seeds_are_handed_out_and_each_is_a_run(project):
    project.launch()
    assert sorted(project.started) == ["A 1 2 3", "A 4 5 6"]
    project.launch("--num-seeds", "9", "--workers", "1", "--seeds-per-batch", "2")
    assert project.started[2:] == ["A 7", "A 8 9"]
    assert project.statuses() == ["finished"] * 9
    assert all((project.store.folder(run.id) / "output.log").exists() for run in project.runs)
    assert len(set(harness.compare("HEAD", "HEAD").envs[0].after.scores[:, 0])) == 9


def test_a_seed_fails_by_itself(project):
    project.hook("values[-3:] = ['nan'] * 3", seed=1)
    project.hook("raise ValueError", seed=5)
    project.hook("open(os.environ['CURVEDIFF_RUN_DIR'] + '/seed-2/error.txt', 'w').write('why')", 2)
    assert "seed 2 failed: why" in project.launch(expect=4)
    assert sorted(project.started) == ["A 1 2 3", "A 4", "A 4 5 6", "A 5", "A 6"]
    after = harness.compare("HEAD", "HEAD").envs[0].after
    assert (list(after.good), list(after.failed)) == ([3, 4, 6], [1, 2, 5])


def test_a_batch_outlives_its_launcher_and_is_not_repeated(project):
    release = project.hold()
    first = project.start("launch", "suite.toml", "--workers", "1", "--seeds-per-batch", "3")
    wait_until(lambda: project.started)
    first.kill()
    first.communicate()
    assert project.statuses() == ["queued"] * 3 + ["running"] * 3
    second = project.start("launch", "suite.toml", "--start-seed", "2", "--num-seeds", "5")
    wait_until(lambda: len(project.started) > 1)
    release()
    assert second.wait(60) == 0
    assert sorted(" ".join(project.started).replace("A", "").split()) == list("123456")


def test_a_batch_whose_supervisor_dies_is_tried_again(project):
    once = "if not (control / 'once').exists(): (control / 'once').touch(); "
    project.hook(once + "os.kill(os.getppid(), 9); time.sleep(600)", seed=2)
    project.launch("--num-seeds", "3", "--workers", "1")
    assert project.statuses() == ["finished"] * 3 + ["lost"] * 3


def test_check_hands_out_a_round_at_once(project):
    project.edit(LEVEL=60)
    curvediff("check", "suite.toml", "--base", "HEAD", "--out", "out", expect=1)
    assert len(project.started) == 4 < report()["runs"]["new"]


@pytest.mark.parametrize(
    ("command", "says"), [("x --seeds={seeds}", "a space"), ("x {seed} {seeds}", "Keep one")]
)
def test_a_misplaced_placeholder_is_explained(project, command, says):
    assert says in project.launch("--command", command, expect=2)

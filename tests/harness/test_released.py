"""What each release offered, against what it wrote."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from tests.harness.project import curvediff, git, report

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "released"
SECOND, THIRD = RELEASED / "59333b4", RELEASED / "d301410"
FLAGS = [json.loads((release / "flags.json").read_text()) for release in (RELEASED, SECOND, THIRD)]


def restore(release):
    shutil.copytree(release / "project", ".", dirs_exist_ok=True)
    git("init", "-qb", "main")
    git("add", "-A")
    git("commit", "-qm", "first")
    git("tag", "v1")
    shutil.copytree(release / "store", ".curvediff")
    Path(".curvediff/.gitignore").write_text("*\n")


@pytest.fixture
def stored():
    restore(RELEASED)


def assert_still_holds(old, new, place="report"):
    """Keys may be added, and sentences reworded."""
    if isinstance(old, dict):
        for key in old.keys() - {"sentence", "notes", "id"}:
            assert_still_holds(old[key], new[key], f"{place}.{key}")
        assert old.keys() <= new.keys(), place
    elif isinstance(old, list):
        assert len(old) == len(new), place
        for pair in zip(old, new, strict=True):
            assert_still_holds(*pair, place)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), place


@pytest.mark.parametrize("command", FLAGS[-1])
def test_every_flag_is_still_there(command):
    words = curvediff(command, "--help").replace(",", " ").split()
    assert {flag for flags in FLAGS for flag in flags.get(command, ())} - set(words) <= {
        "--auto-tag"
    }


def test_the_store_gives_the_same_listing_and_reports(stored):
    assert curvediff("runs") == (RELEASED / "runs.txt").read_text()
    curvediff("compare", "v1", "worse", "--out", "out", expect=1, draws=True)
    assert_still_holds(report(RELEASED), report())
    curvediff("history", "suite.toml", "--out", "out")
    histories = (json.loads((f / "history.json").read_text()) for f in (RELEASED, Path("out")))
    assert_still_holds(*histories)


def test_the_suite_finds_its_runs_and_takes_every_flag(stored):
    assert "0 runs to do" in curvediff("launch", "suite.toml")
    output = curvediff(
        *"launch suite.toml --env-ids A --num-seeds 2 --start-seed 3 --metric score".split(),
        *"--step-key frames --margin 0.2 --workers 1 --gpus 0 --runs-per-gpu 1 --timeout 9".split(),
        *"--retries 0 --executor local --slurm-partition p --slurm-time 1 --slurm-cpus 1".split(),
        *"--slurm-gpus 0 --slurm-memory 1G --slurm-max-parallel 1 --slurm-options=-x".split(),
        *"--wandb-project-name p --wandb-entity e --pr 1 --no-auto-tag --auto-tag".split(),
        *("--command", "python train.py"),
    )
    assert "1 run to do, 1 already done" in output
    assert harness.compare("v1", "v1").envs[0].after.good.keys() == {1, 2, 3, 4}


def test_exit_codes(stored):
    curvediff("compare", "v1", "main")
    curvediff("compare", "v1", "nothing", expect=2)
    curvediff("compare", "v1", "worse", "--margin", "0.62", "--command", "train", expect=0)
    curvediff("compare", "v1", "crashed", expect=4)
    Path("train.py").write_text(Path("train.py").read_text().replace("100\n", "99\n"))
    check = "check suite.toml --base v1 --max-seeds 1 --time-budget 5 --summary out.md".split()
    curvediff(*check, expect=3)
    curvediff(*check, "--allow-inconclusive")
    assert Path("out.md").read_text().count("curvediff: inconclusive") == 2


def test_the_result_of_compare(stored):
    result = harness.compare("v1", "worse", 0.1, metric="score", step_key="frames")
    assert isinstance(result, harness.Comparison)
    assert (result.verdict, result.before, result.after) == ("regression", "v1", "worse")
    assert (result.envs[0].metric, result.envs[0].margin) == ("score", 0.1)
    assert (result.notes, result.differences) == ([], [])
    assert result.seeds_text == "3 seeds before, 3 after"
    assert result.sentence in repr(result)
    assert str(result.change) == "-15% (-16% to -14%)"
    assert result.clues.throughput.change == pytest.approx(-0.07, abs=0.01)
    env = result.envs[0]
    assert (env.env_id, env.verdict, env.measure, env.span) == ("A", "regression", 0, (1e3, 2e4))
    assert (env.seeds_needed, env.detectable_drop, env.change) == (None, None, env.changes[0])
    assert "fell from 99.8 to 69.8" in env.sentence
    change = env.change
    assert change.low < change.estimate < change.high < -change.margin == -0.1 * change.scale
    assert (change.interval_text, change.show(change.scale)) == ("-31% to -29%", "+100%")
    side = env.after
    assert (list(side.good), side.failed, side.unfinished, side.copies) == ([1, 2, 3], {}, [], [])
    assert (side.scores.shape, side.curves.shape, side.steps.shape) == ((3, 2), (3, 100), (100,))
    assert side.last_steps == [side.good[1].steps[-1]] * 3


def test_a_store_with_batches_and_several_metrics_gives_the_same_reports():
    restore(SECOND)
    assert curvediff("runs") == (SECOND / "runs.txt").read_text()
    curvediff("compare", "v1", "worse", "--out", "out", expect=1)
    then = json.loads((SECOND / "compare.json").read_text())
    # Its means had the identical case in them, and its command the hash of a secret.
    assert_still_holds(
        {k: v for k, v in then.items() if k not in ("change", "means", "worst_run")}, report()
    )
    assert "0 runs to do, 9 already done" in curvediff("launch", "suite.toml")


@pytest.mark.parametrize("is_pulled", [False, True], ids=["store", "pushed archives"])
def test_runs_of_format_2_give_the_same_report(is_pulled):
    restore(THIRD)
    if is_pulled:
        shutil.rmtree(".curvediff")
        curvediff("pull", THIRD / "pushed")
    assert curvediff("runs") == (THIRD / "runs.txt").read_text()
    curvediff("compare", "v1", "worse", "--out", "out", expect=1, draws=True)
    assert_still_holds(json.loads((THIRD / "compare.json").read_text()), report())
    assert "0 runs to do, 9 already done" in curvediff("launch", "suite.toml")


def test_the_report_of_a_changed_computation_keeps_its_keys_and_its_line():
    restore(THIRD)
    Path("train.py").write_text(Path("train.py").read_text().replace("LEVEL = 100", "LEVEL = 70"))
    curvediff("check", "--base", "v1", "--expect", "same", "--out", "out", expect=5)
    then, now = json.loads((THIRD / "same.json").read_text()), report()
    assert then.keys() <= now.keys()
    old, new = (each["computation"]["first_difference"] for each in (then, now))
    assert old.keys() <= new.keys()
    assert (new["where"], new["line"]) == (old["where"], old["line"])


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda release: release.name)
def test_a_released_baseline_serves_a_new_check(release):
    restore(release)
    Path("train.py").write_text(Path("train.py").read_text().replace("LEVEL = 100", "LEVEL = 70"))
    curvediff("check", "--base", "v1", "--out", "out", expect=1)
    then = json.loads((release / "check.json").read_text())
    assert then.keys() <= report().keys()
    assert_still_holds(then["envs"][0]["before"], report()["envs"][0]["before"])
    assert report()["runs"]["reused"] >= 6

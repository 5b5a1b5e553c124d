"""Which stored runs `check` takes, and which it doubts."""

import json
import os
import shutil
from pathlib import Path

import pytest

import harness
from tests.harness.project import curvediff, git, report
from tests.harness.running.test_executor_seam import Queue

pytestmark = pytest.mark.slow

NEVER_REPEATS = "random.random()"


def check(**options):
    return harness.check("suite.toml", base="main", **options)


@pytest.fixture
def project(project):
    Path("suite.toml").write_text('command = "python train.py"\nenv_ids = ["A"]\nnum_seeds = 5\n')
    Path(".gitignore").write_text("out/\nlocal.*\n")
    project.commit("one environment")
    return project


def set_in_file(path):
    return lambda value, monkeypatch: Path(path).write_text(value)


def set_variable(value, monkeypatch):
    monkeypatch.setenv("SETTING", value)


@pytest.mark.parametrize(
    ("reads", "set_to", "named"),
    [
        ("os.environ['SETTING']", set_variable, "SETTING"),
        ("dict(os.environ)['SETTING']", set_variable, "SETTING"),
        ("os.popen('echo $SETTING').read()", set_variable, "SETTING"),
        ("open('local.' + 'cfg').read()", set_in_file("local.cfg"), "local.cfg"),
        ("os.popen('cat local.' + 'cfg').read()", set_in_file("local.cfg"), "local.cfg"),
        ("open(control / '../sibling.py').read()", set_in_file("../sibling.py"), "sibling.py"),
        ("__import__('sibling').__doc__ or 0", set_in_file("../sibling.py"), "sibling.py"),
    ],
)
def test_a_baseline_is_not_used_once_its_input_has_changed(
    project, monkeypatch, reads, set_to, named
):
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd().parent), prepend=":")
    quote = "'" * ("__doc__" in reads)
    project.hook(f"LEVEL *= float({reads})")
    set_to(f"{quote}0.50{quote}", monkeypatch)
    project.launch("--num-seeds", "3")
    set_to(f"{quote}1{quote}", monkeypatch)
    project.edit(LEVEL=60)
    result = check()
    assert (result.verdict, result.runs["reused"]) == ("regression", 0)
    assert any("left out 3 stored runs" in note and named in note for note in result.notes)


def test_a_file_that_was_looked_for_and_appears_is_a_change(project):
    project.hook("LEVEL *= 2 if Path('local.' + 'flag').exists() else 1")
    project.launch("--num-seeds", "3")
    Path("local.flag").touch()
    project.edit(LEVEL=60)
    assert check().verdict == "regression"


def test_a_variable_can_switch_on_the_heads_new_code(project, monkeypatch):
    project.edit(LEVEL="30 if os.environ.get('NEW_LOSS') else 100")
    assert check().verdict == "identical"
    monkeypatch.setenv("UNRELATED", "1")
    assert check().runs == {"new": 0, "reused": 6}
    monkeypatch.setenv("NEW_LOSS", "1")
    assert check().verdict == "regression"


@pytest.mark.parametrize("change", ["code", "hardware", "trace"])
def test_three_seeds_that_repeat_carry_the_others_over(project, change):
    project.launch()
    if change == "code":
        project.commit("a refactor", NOISE="2 - 1")
    for run in project.runs if change != "code" else ():
        path = project.store.folder(run.id) / "manifest.json"
        other = {change: None if change == "trace" else {"cpu": "other"}}
        path.write_text(json.dumps(json.loads(path.read_text()) | other))
    project.edit(LEVEL=50)
    result = check()
    (env,) = result.envs
    assert (result.verdict, list(env.before.good)) == ("regression", [1, 2, 3, 4, 5])
    assert result.runs == {"new": 3 + len(env.after.good), "reused": 2}
    assert check().runs["new"] == 0
    assert check(fresh=True).runs["reused"] == 0


def test_runs_of_code_with_other_curves_are_not_borrowed(project):
    project.launch()
    project.commit("better", LEVEL=200)
    project.edit(LEVEL=120)
    result = check()
    assert (result.verdict, result.runs["reused"]) == ("regression", 0)


def test_the_base_never_borrows_the_runs_of_the_change(project):
    git("switch", "-qc", "work")
    project.commit("spares one seed", LEVEL="100 if __import__('sys').argv[-1] == '1' else 10")
    project.launch()
    project.commit("more", NOISE="2 - 1")
    assert check(min_seeds=3).verdict != "identical"


def test_ignored_files_cost_no_run_even_if_runs_never_repeat(project):
    project.commit("as on a GPU", STREAM=NEVER_REPEATS)
    project.launch()
    for folder in ("docs", "tests"):
        Path(folder).mkdir()
        Path(folder, "conf.py").write_text("x = 1")
    project.commit("docs")
    Path("README.md").write_text("words")
    result = check(strict=True)
    assert (result.verdict, result.runs["new"], result.changed_files) == (
        "identical",
        0,
        ["README.md"],
    )


def record_hardware(project, **hardware):
    for run in project.runs:
        path = project.store.folder(run.id) / "manifest.json"
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"hardware": manifest["hardware"] | hardware}))


@pytest.mark.parametrize(
    ("situation", "new_runs"),
    [
        ("no runs", 1),
        ("flat", 1),
        ("older commit", 1),
        ("other CPU", 0),
        ("timed", 0),
        ("named", 0),
    ],
)
def test_a_change_to_ignored_files_costs_one_run_at_most(project, situation, new_runs):
    Path("README.md").write_text("words")
    if situation == "flat":
        project.hook("random.Random.gauss = lambda *_: 0; LEVEL = 0")
    if situation == "timed":
        with Path("suite.toml").open("a") as suite:
            suite.write('[metrics]\n"charts/episodic_return" = { timing = true }')
    project.commit("docs", STREAM="len('README.md')" if situation == "named" else 0)
    if situation not in ("no runs", "flat"):
        project.launch()
    if situation == "older commit":
        project.commit("a refactor", NOISE="2 - 1")
    if situation == "other CPU":
        record_hardware(project, cpu="other")
    Path("README.md").write_text("other words")
    started = len(project.started)
    assert check(strict=True).verdict == "identical"
    assert len(project.started) - started == new_runs


@pytest.mark.parametrize("executor", ["local", Queue.name])
@pytest.mark.parametrize(("part", "reused"), [("cpu", 8), ("gpu", 0)])
def test_a_baseline_is_kept_across_cpus_but_not_gpus(project, executor, part, reused):
    """Like Slurm, the queue cannot tell its hardware before a run has recorded it."""
    Path("suite.toml").write_text(Path("suite.toml").read_text() + f'executor = "{executor}"')
    project.commit("rounding", STREAM="os.access(os.environ['TRAINER_CONTROL'] + '/later', 0)")
    assert check(min_seeds=8).verdict == "identical"  # in this process, which knows the queue
    record_hardware(project, **{part: "other"})
    (project.control / "later").touch()
    project.edit(LEVEL=70)
    result = check()
    assert (result.verdict, result.runs["reused"]) == ("regression", reused)
    assert any(f"hardware ({part})" in note for note in result.notes)


def test_a_commit_is_known_by_the_runs_that_were_reused_for_it(project):
    project.launch()
    Path("README.md").write_text("words")
    project.commit("docs")
    check()
    assert harness.load("main").seed.nunique() == 5


def test_an_ignored_file_that_a_run_reads_is_code(project):
    Path("level.md").write_text("100")
    project.commit("settings in Markdown", LEVEL="int(open('level.md').read())")
    Path("level.md").write_text("50")
    assert check().verdict == "regression"


def test_a_module_of_the_tests_that_a_run_imports_is_code(project):
    Path("tests").mkdir()
    Path("tests/__init__.py").touch()
    Path("tests/envs.py").write_text("LEVEL = 100")
    project.commit("an env among the tests", LEVEL="__import__('tests.envs').envs.LEVEL")
    Path("tests/envs.py").write_text("LEVEL = 50")
    result = check()
    assert result.verdict == "regression" and "ignores" not in result.sentence


def test_a_run_whose_log_has_gone_is_run_again(project):
    project.launch()
    (project.store.folder(project.runs[2].id) / "metrics.csv").unlink()
    project.launch()
    assert project.started[5:] == ["A 3"]


def test_worktrees_share_a_store(project, tmp_path, monkeypatch):
    project.launch()
    git("worktree", "add", "-qb", "work", str(tmp_path / "second"))
    monkeypatch.chdir(tmp_path / "second")
    assert check().runs == {"new": 0, "reused": 5}
    shutil.copytree(project.store.root, ".curvediff")
    assert project.store.root == Path(".curvediff").resolve()


def test_a_dry_run_starts_nothing_and_finds_the_suite_from_below(project):
    project.launch()
    project.edit(LEVEL=50)
    Path("below").mkdir()
    os.chdir("below")
    manifests = sorted(project.store.root.glob("runs/*/manifest.json"))
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in manifests]
    words = curvediff("check", "--dry-run", "--margin", "0.7").split()
    assert before == [(path.read_bytes(), path.stat().st_mtime_ns) for path in manifests]
    assert " ".join(words).count("A - 1-5 -") == " ".join(words).count("A 3 - -") == 1
    assert len(project.started) == 5
    curvediff("check", "--out", "out", expect=1)
    assert report()["runs"]["reused"] == 5


def test_a_baseline_of_other_kernels_is_kept_while_new_seeds_agree(project, monkeypatch):
    project.hook("STREAM = os.environ.get('MKL_CBWR')\nLEVEL *= 1.5 if STREAM == 'SSE2' else 1")
    project.launch("--num-seeds", "8")
    monkeypatch.setenv("MKL_CBWR", "AVX2")
    assert "4 new runs, and 8 reused" in curvediff("baseline", "--num-seeds", "8")
    project.edit(NOISE="2 - 1")
    assert check().verdict == "identical"
    project.edit(LEVEL=70)
    result = check()
    assert (result.verdict, result.runs["reused"]) == ("regression", 8)
    assert any("kept 8 stored runs" in note and "MKL_CBWR" in note for note in result.notes)

    monkeypatch.setenv("MKL_CBWR", "SSE2")  # where the head would pass against the stored runs
    result = check()
    assert (result.verdict, result.runs["reused"]) == ("regression", 0)
    assert any("outside their spread" in note for note in result.notes)

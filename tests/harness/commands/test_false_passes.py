"""Real drops over which a check once exited 0."""

import shutil
import subprocess
import venv
from pathlib import Path

import pytest

import harness
from tests.harness.project import TRAINER, curvediff, git
from tests.needs import need

pytestmark = pytest.mark.slow

SEED = "int(__import__('sys').argv[-1])"


def suite(more="", command="python train.py"):
    Path("suite.toml").write_text(f'command = "{command}"\nenv_ids = ["A"]\n{more}')


@pytest.fixture
def project(project):
    suite()
    project.commit("one environment")
    return project


def check(**options):
    return harness.check(base="main", **options)


def test_the_first_seed_never_finds_the_reward(project):
    project.commit("sparse", LEVEL=f"100 * ({SEED} > 3)")
    project.launch("--num-seeds", 6)
    project.edit(LEVEL=f"10 * ({SEED} > 3)")
    assert not check(max_seeds=3).passed


def test_a_stored_seed_that_differs_rules_out_identical(project):
    project.launch("--num-seeds", 6)
    scores = harness.load("main").groupby("seed").value.last()
    seed = min(
        set(scores.index) - {scores.idxmax(), scores.idxmin(), *scores.nlargest(4).index[2:]}
    )
    project.edit(LEVEL=f"100 - ({SEED} == {seed})")
    project.launch("--num-seeds", 1, "--start-seed", seed)
    assert check(max_seeds=3).verdict != "identical"


def environment(folder, version, level):
    """With one package, which decides the score. Returns its Python."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/*/site-packages"))
    (site / "simlib.py").write_text(f"LEVEL = {level:3}")
    (site / "sim_lib-0.dist-info").mkdir(exist_ok=True)
    (site / "sim_lib-0.dist-info/METADATA").write_text(f"Name: Sim_Lib\nVersion: {version}\n")
    (site / "sim_lib-0.dist-info/RECORD").write_text("simlib.py,,\n")
    return str(folder / "bin/python")


@pytest.fixture
def install(project, tmp_path, monkeypatch):
    environment(tmp_path / "venv", 1, 100)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=":")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    project.commit("a dependency", LEVEL="__import__('simlib').LEVEL")
    return lambda version, level: environment(tmp_path / "venv", version, level)


def test_an_upgrade_is_a_regression_until_it_is_accepted(project, install):
    curvediff("baseline", "--num-seeds", 3)
    install(2, 30)
    project.edit(NOISE="2 - 1")
    for _ in range(2):
        result = check()
        assert (result.verdict, "sim-lib 1 → 2" in result.sentence) == ("regression", True)
    assert "sim-lib 1 → 2" in curvediff("history", expect=1)
    assert harness.compare("main", "main").envs[0].after.scores.max() < 50
    curvediff("baseline", "--num-seeds", 3)
    assert check().verdict == "identical"


def test_each_side_can_have_its_own_python(install, tmp_path):
    result = harness.check(head_python=environment(tmp_path / "new", 2, 30))
    assert (result.verdict, "sim-lib 1 → 2" in result.sentence) == ("regression", True)


@pytest.mark.parametrize(
    ("file", "text", "verdict"),
    [
        ("requirements.txt", "sim.lib=={} \\\n  --hash=sha256:0  # pinned", "inconclusive"),
        ("pyproject.toml", '[project]\ndependencies = ["sim-lib>={}"]', "inconclusive"),
        ("uv.lock", '[[package]]\nname = "sim-lib"\nversion = "{}"', "inconclusive"),
        ("environment.yml", "dependencies:\n  - sim-lib={}", "inconclusive"),
        ("requirements.txt", "sim-lib @ git+https://example.invalid/a@{}", "inconclusive"),
        ("requirements.txt", "sim-lib>=0.{}", "identical"),
        ("requirements.txt", "sim-lib==1\nruff=={}", "identical"),
    ],
)
def test_a_requirement_that_was_not_installed(project, install, file, text, verdict):
    Path(file).write_text(text.format(1))
    suite('setup = "true"' if file == "uv.lock" else "")
    project.commit("requirements")
    Path(file).write_text(text.format(2))
    assert check(max_seeds=1).verdict == verdict


def test_an_extension_that_both_sides_load(project):
    need(shutil.which("gcc"), "gcc")
    build = "gcc -shared -o level.so level.c"
    Path(".gitignore").write_text("*.so")
    Path("level.c").write_text("int level(void) { return 100; }")
    project.commit("compiled", LEVEL="__import__('ctypes').CDLL('./level.so').level()")
    Path("level.c").write_text("int level(void) { return 30; }")
    subprocess.run(build.split(), check=True)
    assert "the same build of it, level.so" in check().sentence
    suite(f'setup = "{build}"')
    assert check().verdict == "regression"


def test_bisect_does_not_pass_a_changed_command(project):
    suite(command="python train.py --scale 0.3")
    project.commit("scaled")
    assert "--base-suite" in curvediff("bisect", "suite.toml", "HEAD~1", "HEAD", expect=3)
    curvediff("bisect", "suite.toml", "HEAD~1", "HEAD", "--base-suite", expect=1)


def test_compare_names_an_input_that_differed(project):
    Path(".gitignore").write_text("local.cfg")
    for level in (100, 101):
        Path("local.cfg").write_text(str(level))
        project.commit("local", LEVEL="int(open('local.cfg').read())", STREAM=level)
        project.launch()
    assert [(d.kind, d.name) for d in harness.compare("HEAD~1", "HEAD").differences] == [
        ("input", "local.cfg")
    ]


def test_removed_code_that_the_base_never_ran(project):
    Path("train.py").write_text(f"{TRAINER}if args.seed > 500:\n    level = 0\n")
    project.commit("a rare path")
    project.launch()
    git("checkout", "HEAD~1", "train.py")
    assert f"the removed train.py:{TRAINER.count(chr(10)) + 2} never ran" in check().sentence


@pytest.mark.parametrize("looser", ["margin = 0.7", "score_ranges.A = [0, 5000]"])
def test_a_change_cannot_loosen_its_own_gate(project, looser):
    suite(looser)
    project.edit(LEVEL=70)
    result = check(base_suite=True)
    assert (result.verdict, "stricter" in result.sentence) == ("regression", True)

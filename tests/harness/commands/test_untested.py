"""Each side runs its own code, against the right base, and `check` says what it did not test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from tests.harness.project import TRAINER, curvediff, git

pytestmark = pytest.mark.slow

LEARN = "def learn(q):\n    return {}\nif args.seed > 99:\n    learn(1)\n"


def check(base="main", **options):
    return harness.check("suite.toml", base=base, **options)


def suite(command="python train.py", more=""):
    Path("suite.toml").write_text(f'command = """{command}"""\nenv_ids = ["A"]\n{more}')


@pytest.fixture
def project(project):
    suite()
    project.commit("one environment")
    return project


@pytest.fixture
def package(project):
    """The level comes from a package that no usual folder holds."""
    Path("lib/agent").mkdir(parents=True)
    Path("lib/agent/__init__.py").write_text("LEVEL = 100")
    project.edit(LEVEL="__import__('agent').LEVEL")
    return Path("lib").resolve()


def halve_the_package(project):
    project.commit("a package")
    Path("lib/agent/__init__.py").write_text("LEVEL = 50")


FINDER = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{!r}]) if name == "agent" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("way", ["finder", "outside link", "committed link", "shell", "launcher"])
def test_each_side_imports_its_own_code(project, package, tmp_path, monkeypatch, way):
    (outside := tmp_path / "outside").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(outside))
    if way == "finder":  # in the user's own sitecustomize, which must still run
        (outside / "sitecustomize.py").write_text(FINDER.format(str(package)))
    elif way == "shell":
        Path("run.sh").write_text(f"export PYTHONPATH='{package}'\npython train.py \"$@\"")
        suite("sh run.sh")
    elif way == "launcher":
        env = f"{{**os.environ, 'PYTHONPATH': {str(package)!r}}}"
        Path("run.py").write_text(
            "import os, subprocess, sys\n"
            f"subprocess.run([sys.executable, 'train.py', *sys.argv[1:]], env={env}, check=True)"
        )
        suite("python run.py")
    else:
        (outside if way == "outside link" else Path()).joinpath("agent").symlink_to(
            package / "agent"
        )
    halve_the_package(project)
    assert check().verdict == "regression"


def test_a_run_of_the_working_tree_is_not_trusted(project):
    Path("run.sh").write_text(f"cd '{Path.cwd()}' && python train.py \"$@\"")
    suite("sh run.sh")
    project.commit("a wrapper")
    project.edit(LEVEL=50)
    result = check()
    assert result.verdict == "broken"
    assert "differs from that file in the version under test" in result.sentence


def test_a_python_that_cannot_be_seen_earns_no_pass(project, package):
    suite(f"env 'PYTHONPATH={package}' {sys.executable} train.py")
    halve_the_package(project)
    result = check()
    assert result.verdict == "inconclusive"
    assert "could not see" in result.sentence


def test_code_from_a_nested_clone_earns_no_pass(project):
    git("clone", "-q", ".", "inner")
    suite("python inner/train.py")
    git("commit", "-qam", "runs the clone")
    Path("inner/train.py").write_text(TRAINER.replace("LEVEL = 100", "LEVEL = 50"))
    assert "Make it a submodule" in check().sentence
    Path(".gitignore").write_text("inner/")
    assert check().verdict == "inconclusive"
    git("-C", "inner", "checkout", "-q", ".")
    assert check().verdict == "identical"


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_file_that_git_is_told_not_to_look_at_is_code(project, flag):
    git("update-index", flag, "train.py")
    project.edit(LEVEL=50)
    assert check().verdict == "regression"


def test_a_sparse_checkout_is_not_dirty(project):
    Path("far").mkdir()
    Path("far/away.py").touch()
    project.commit("more")
    git("sparse-checkout", "set", "--sparse-index", "near")
    assert not Path("far").exists()
    result = check()
    assert (result.before, result.changed_files) == (result.after, [])


def test_a_changed_line_that_never_runs_is_named(project):
    Path("train.py").write_text(TRAINER + LEARN.format("q"))
    project.commit("learning that starts late")
    Path("train.py").write_text(TRAINER + LEARN.format("-q"))
    project.launch("--num-seeds", "1")  # this run was not asked about any line
    result = check()
    assert result.verdict == "identical"
    assert f"train.py:{TRAINER.count(chr(10)) + 2} never ran" in result.sentence
    strict = check(strict=True)
    assert (strict.verdict, strict.runs["new"]) == ("inconclusive", 0)
    Path("train.py").write_text(f"# A comment.\n{TRAINER}{LEARN.format('q')}level *= 1")
    assert check(strict=True).verdict == "identical"


SCOPES = """
import threading
def outer():
    def inner():
        return {0}
    return inner
def generate():
    yield
    yield {0}
class Agent:
    def act(self):
        return max(
            0,
            {0},
        )
    def unused(self):
        return {0}
outer()(), list(generate())
thread = threading.Thread(target=Agent().act)
thread.start(), thread.join()
"""


def test_changed_lines_are_seen_in_closures_generators_and_threads(project):
    Path("train.py").write_text(TRAINER + SCOPES.format(1))
    project.commit("several scopes")
    Path("train.py").write_text(source := TRAINER + SCOPES.format(2))
    unused = source.splitlines().index("    def unused(self):") + 2
    assert f"untested: train.py:{unused} never ran" in check().sentence


def test_files_that_no_run_loads_are_listed(project):
    for name in ("dqn.py", "dqn.yaml", "used.yaml", "requirements.txt", "NOTES.md"):
        Path(name).write_text("x = 1")
    project.hook("os.path.exists('used.yaml') and open('used.yaml')")
    project.edit(NOISE="1 or open('dqn.yaml')")
    never_loaded, dependencies = check().untested
    assert "files: dqn.py, dqn.yaml." in never_loaded
    assert "(requirements.txt)" in dependencies


def test_the_base_can_run_its_own_command_and_metric(project):
    suite("python train.py --scale 0.3")
    result = check()
    assert (result.verdict, "Add --base-suite" in result.sentence) == ("inconclusive", True)
    assert check(base_suite=True).verdict == "regression"
    Path("train.py").write_text(TRAINER.replace("charts/episodic_return", "score"))
    suite(more='metric = "score"')
    result = check(base_suite=True, strict=True)
    assert (result.verdict, result.untested) == ("identical", [])


def test_a_changed_setup_blocks_a_pass_until_the_base_runs_its_own(project):
    suite(more='setup = "echo 100 > level"')
    project.commit("the level comes from setup", LEVEL="int(open('level').read())")
    suite(more='setup = "echo 30 > level"')
    result = check()
    assert result.verdict == "inconclusive"
    assert "setup" in result.sentence and "--base-suite" in result.sentence
    assert check(base_suite=True).verdict == "regression"


def test_a_folder_that_the_sides_share_is_listed(project):
    Path("out").mkdir()
    Path("out/old").touch()
    project.hook(
        "cache = Path('out', str(args.seed))\n"
        "cache.exists() or cache.write_text(str(LEVEL))\nLEVEL = int(cache.read_text() or 100)"
    )
    suite(more='share = ["out"]')
    project.commit("shared")
    project.launch()
    project.edit(LEVEL=30)
    assert "shared files in out" in check(strict=True).sentence


def test_the_base_is_where_the_branch_left_main(project):
    git("branch", "work")
    project.commit("better", LEVEL=140)
    git("switch", "-q", "work")
    project.commit("a comment", NOISE="1  # of the level")
    assert check(None).verdict == check("main...").verdict == "identical"
    assert "main has 1 commit that the head lacks" in check("main").sentence
    git("branch", "master")
    assert "which of main, master" in curvediff("check", expect=2)


def test_on_main_the_change_is_what_was_not_pushed(project, tmp_path):
    git("clone", "-q", ".", str(tmp_path / "clone"))
    os.chdir(tmp_path / "clone")
    project.commit("worse", LEVEL=50)
    assert check(None).verdict == "regression"


def test_bisect_follows_a_merge_to_the_good_commit(project):
    project.commit("poor", LEVEL=50)
    git("switch", "-qc", "work")
    for page in "abc":
        Path(f"{page}.md").touch()
        project.commit("docs")
    git("switch", "-q", "main")
    project.commit("tuned", LEVEL=100)
    git("switch", "-q", "work")
    git("merge", "-q", "main", "-m", "merge")
    culprit = project.commit("culprit", LEVEL=40)
    assert f"commit is {culprit[:7]}" in curvediff("bisect", "suite.toml", "main", "work", expect=1)


def test_a_shell_that_would_drop_an_ablations_flag_is_refused(project):
    suite("sh -c 'python train.py --env-id {env_id} --seed {seed}'")
    assert "would drop" in curvediff("check", "--head-args=--scale=0.5", expect=2)


def test_gits_refusal_of_anothers_repository_is_shown(project):
    env = os.environ | {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (["check", "suite.toml"], ["launch", "suite.toml"], ["compare", "main", "HEAD"]):
        assert "safe.directory" in curvediff(*command, expect=2, env=env)


def test_set_up_can_ask_git_for_a_version_and_scripts_keep_their_line_ends(project):
    Path("run.sh").write_text('test "$(cat version)" = v1.2\nset -e\npython train.py "$@"\n')
    in_own_repository = "test -d .git && git describe --tags --dirty > version"
    suite("sh -e run.sh", f'setup = "{in_own_repository}"')
    project.commit("versioned")
    git("tag", "v1.2")
    subprocess.run(["git", "config", "core.autocrlf", "true"], check=True)
    project.launch("--num-seeds", "1")


def test_a_default_base_that_has_the_change_too_cannot_pass(project):
    old = git("rev-parse", "HEAD")
    curvediff("baseline", "--num-seeds", 3)
    Path("train.py").write_text(TRAINER + "# a comment")
    project.commit("harmless")
    assert "--base HEAD~1" in check(None).sentence

    project.commit("harmful", LEVEL=50)
    for _ in range(2):
        result = check(None)
        assert result.verdict == "inconclusive"
        assert f"--base {old[:10]}" in result.sentence
    assert check("HEAD").verdict == "identical"
    curvediff("baseline", "--num-seeds", 3)
    assert "no change to check" in check(None).sentence


def baseline_that_reads(project, path):
    Path(".gitignore").write_text("level.cfg")
    Path(path).write_text("100")
    project.commit("a local setting", LEVEL=f"float(open({path!r}).read())")
    curvediff("baseline", "--num-seeds", 3)


def test_an_ignored_file_that_changed_both_sides_cannot_pass(project):
    baseline_that_reads(project, "level.cfg")
    Path("level.cfg").write_text("50")
    result = check(None)
    assert result.verdict == "inconclusive"
    assert "a change to level.cfg" in result.sentence


def test_a_file_that_crashed_is_not_called_unloaded(project):
    project.edit(LEVEL="1 / 0")
    Path("requirements.txt").write_text("numpy")
    result = check()
    assert result.verdict == "broken"
    (dependencies,) = result.untested
    assert "requirements.txt" in dependencies


@pytest.mark.parametrize("base", [None, "main"])
@pytest.mark.parametrize("path", ["level.cfg", "../level.cfg"])
def test_a_file_outside_the_code_is_untested_beside_a_refactor(project, base, path):
    place = path if path == "level.cfg" else str(Path(path).resolve())
    baseline_that_reads(project, place)
    Path(path).write_text("50")
    project.edit(NOISE="2 - 1")
    assert f"untested: both sides read the changed {place}." in check(base).sentence
    result = check(base, strict=True)
    assert result.verdict == "inconclusive"
    assert "`curvediff baseline --num-seeds 3`" in result.untested[0]
    curvediff("baseline", "--num-seeds", 3)
    assert check(base, strict=True).verdict == "identical"


def test_what_was_committed_since_the_baseline_is_not_untested(project):
    Path(".gitignore").write_text("local.cfg")
    for name in ("tracked.cfg", "local.cfg"):
        Path(name).write_text("x" * 50)
    project.commit("settings", LEVEL="sum(len(p.read_text()) for p in Path().glob('*.cfg'))")
    curvediff("baseline", "--num-seeds", 3)
    Path("tracked.cfg").unlink()
    project.commit("fewer", STREAM="1")
    project.edit(NOISE="2 - 1")
    assert check().untested == []
    Path("local.cfg").unlink()
    (untested,) = check().untested
    assert "local.cfg" in untested
    assert "tracked.cfg" not in untested


def test_a_changed_file_that_leaves_the_curves_alone_is_not_untested(project):
    baseline_that_reads(project, "level.cfg")
    Path("level.cfg").write_text("100.0")
    project.edit(NOISE="2 - 1")
    assert check(strict=True).verdict == "identical"

"""A run cannot modify the user's files through its working directory."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import harness
from harness.workspace import extras
from harness.workspace.python import UV_COMMAND_OPTIONS, interpreter_of
from tests.harness.project import TRAINER, curvediff, git
from tests.needs import need

pytestmark = pytest.mark.slow

ONE = ("--env-ids", "A", "--num-seeds", "1")
VANDAL = """
import shutil, subprocess
top = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], text=True).strip()
assert Path("checkpoints/best.pt").read_text() == "a week of training"
assert not Path("../litter").exists()
subprocess.run("git branch -D keep; git tag litter; git clean -fdq; git gc -q", shell=True)
reached = [Path(at, name) for at, _, names in os.walk(top, followlinks=True) for name in names]
for number, path in enumerate(reached):
    if path.exists():
        path.write_text("junk")
        path.unlink() if number % 2 else path.rename(f"{path}.renamed")
for name in os.listdir(top):
    os.rename(name, f"../{name}")
shutil.rmtree("../checkpoints")
Path("../litter").touch()
"""


def put(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def suite(command="python train.py", more=""):
    put("suite.toml", f'command = "{command}"\nenv_ids = ["A"]\n{more}')


def contents(*roots):
    return {
        path: path.readlink() if path.is_symlink() else hashlib.sha256(path.read_bytes()).digest()
        for root in roots
        for path in root.rglob("*")
        if ".curvediff" not in path.parts and (path.is_file() or path.is_symlink())
    }


def large_file(path):
    put(path)
    os.truncate(path, extras.MAX_COPIED_BYTES + 1)


def test_a_script_that_wrecks_all_that_it_can_reach_changes_nothing(project, tmp_path):
    put(elsewhere := tmp_path / "elsewhere/data.bin", "precious")
    put(".gitignore", "checkpoints/\nbuild/\n.venv\n*.bin\nlinked\nclone/\n.env\nlogs/\n")
    put("checkpoints/best.pt", "a week of training")
    for name in ("build/a/b.o", "src/small.bin", ".env", "runs/old/metrics.csv", "nohup.out"):
        put(name, "precious")
    large_file("logs/huge")
    Path("linked").symlink_to(elsewhere.parent)
    Path("committed_link").symlink_to(elsewhere)
    Path("checkpoints/latest.pt").symlink_to(Path("checkpoints/best.pt").resolve())
    git("clone", "-q", ".", "clone")
    venv.create(".venv", symlinks=False)
    suite(more='log_dir = "logs"')
    good = project.commit("good")
    git("branch", "keep")
    project.commit("harmless", NOISE="2 - 1")
    project.commit("bad", LEVEL=50)
    project.edit(LEVEL=20)
    project.hook(VANDAL)
    before = contents(Path.cwd(), elsewhere.parent)

    project.launch("--workers", 1)
    curvediff("baseline", "--num-seeds", 3)
    curvediff("check", "--base", "main", expect=1)
    curvediff("bisect", "suite.toml", good, "main", expect=1)
    assert contents(Path.cwd(), elsewhere.parent) == before


@pytest.mark.parametrize(
    "looks",
    [
        "os.path.exists('data/big')",
        "os.system('test -e data/big')",
        "list(Path().glob('da' + 't*'))",
        "os.makedirs('data'); os.listdir('data')",
        "__import__('ctypes').CDLL(None).access(b'data/big', 0)",
    ],
)
def test_a_run_that_looks_for_what_is_too_large_fails_until_that_is_shared(project, looks):
    put(".gitignore", "data/")
    large_file("data/big")
    put("train.py", f"{TRAINER}\n{looks}".replace("makedirs('data'", "makedirs('data', 511, True"))
    assert 'share = ["data/"]' in project.launch(*ONE, expect=4)
    project.hook("assert os.path.exists('data/big')")
    assert "left out" not in project.launch("--share", "data/", *ONE)


def test_what_is_too_large_is_named_once_and_can_be_an_output_folder(project):
    put(".gitignore", "out/")
    large_file("out/big")
    project.hook("os.makedirs('out', exist_ok=True); open('out/model.pt', 'w').close()")
    project.commit("ignored")
    project.edit(NOISE="2 - 1")
    assert curvediff("check", "--base", "main").count('share = ["out/"]') == 1
    assert list(Path("out").iterdir()) == [Path("out/big")]


@pytest.mark.parametrize("typed", ["data", "./data/", "/data", "data/*", "data\\\\", "**/cache"])
def test_only_what_is_shared_is_written_in_place(project, typed):
    put(".gitignore", "data/\nother/")
    put("data/cache/old")
    put("other/old")
    suite(more=f'share = ["{typed}"]')
    project.hook("Path('data/cache/new').touch(); Path('other/new').touch()")
    project.launch(*ONE)
    assert (Path("data/cache/new").exists(), Path("other/new").exists()) == (True, False)


def test_init_writes_share(project):
    put(".gitignore", "data/")
    large_file("data/big")
    project.hook("open('data/big')")
    init = ("init", "--out", "new.toml", "--command", "python train.py", "--env-ids", "A")
    assert "--share" in curvediff(*init, expect=2)
    curvediff(*init, "--share", "data/")
    assert 'share = ["data/"]' in Path("new.toml").read_text()


def test_git_answers_for_each_side(project):
    git("tag", "v1")
    first, second = git("rev-parse", "HEAD"), project.commit("second", NOISE="2 - 1")
    project.hook("os.system('git describe --tags --dirty --abbrev=40; git status --porcelain')")
    curvediff("check", "--base", "v1", "--env-ids", "A", env=os.environ | {"GIT_DIR": ".git"})
    descriptions = {
        r.spec.commit: (project.store.folder(r.id) / "output.log").read_text() for r in project.runs
    }
    assert descriptions == {first: "v1\n", second: f"v1-1-g{second}\n"}


@pytest.mark.parametrize("path", ["metrics.csv", "data/progress.csv"])
def test_a_committed_log_can_be_read_and_its_rows_are_not_the_runs(project, path):
    put(path, "step,charts/episodic_return\n1,999\n")
    git("add", path)
    project.hook(
        f"assert '999' in open({path!r}).read(); open({path!r}, 'a').write('5,7\\n'); exit()"
    )
    project.launch("--tag", "t", *ONE)
    assert harness.load("t")[["step", "value"]].values.tolist() == [[5, 7]]


def test_a_checkpoint_under_runs_that_the_command_names_is_a_copy(project):
    put("runs/expert/model.pt", "precious")
    put("train.py", TRAINER.replace("parse_args()", "parse_known_args()[0]"))
    project.hook("model = Path(__import__('sys').argv[1]); model.read_text(); model.unlink()")
    project.launch("--command", "python train.py runs/expert/model.pt", *ONE)
    assert Path("runs/expert/model.pt").read_text() == "precious"


SAVES = """
import sys
path = Path(sys.argv[1].rpartition("=")[2])
path = path / "best.pt" if path.is_dir() else path
LEVEL = len(path.read_text()) if path.exists() else 1
path.write_text("junk")
"""


@pytest.fixture
def saving(project):
    """Make the script read the checkpoint that its first argument names, and overwrite it."""
    put("../scratch/best.pt", "x" * 100)
    put("train.py", TRAINER.replace("parse_args()", "parse_known_args()[0]"))
    put(".gitignore", "checkpoints\nruns\n")
    project.hook(SAVES)
    project.commit("saves a checkpoint")
    return project


@pytest.mark.parametrize(
    "argument",
    [
        *("checkpoints/best.pt", "--save=checkpoints", "runs/best.pt", "../scratch/best.pt"),
        *("--save=../scratch/", "save=../scratch/best.pt", "--save=../scratch/settings.py"),
        "../scratch/{env_id}-{seed}.pt --env-id {env_id} --seed {seed}",
    ],
)
def test_a_file_that_the_command_names_outside_the_repository_is_a_copy(saving, argument):
    scratch = Path("../scratch").resolve()
    for name in ("A-1.pt", "settings.py"):
        shutil.copy(scratch / "best.pt", scratch / name)
    for name in ("checkpoints", "runs"):
        Path(name).symlink_to(scratch)
    before = contents(scratch)
    saving.launch("--command", f"python train.py {argument}", "--tag", "t", *ONE)
    assert contents(scratch) == before
    assert harness.load("t").value.max() == pytest.approx(100, abs=5)


def test_an_outside_file_that_is_too_large_needs_share(saving):
    large_file("../scratch/big")
    suite("python train.py ../scratch")
    saving.hook("os.listdir(__import__('sys').argv[1])")
    assert 'share = ["../scratch/"]' in saving.launch(*ONE, expect=4)
    saving.hook(SAVES)
    saving.launch("--share", "../scratch/", *ONE)
    assert Path("../scratch/best.pt").read_text() == "junk"


def test_a_new_outside_file_goes_to_the_store_unless_its_folder_is_shared(saving):
    suite("python train.py ../scratch/new.pt")
    saving.launch(*ONE)
    assert not Path("../scratch/new.pt").exists()
    assert [path.read_text() for path in saving.store.root.glob("runs/**/new.pt")] == ["junk"]
    saving.launch("--share", "../scratch", "--tag", "shared", *ONE)
    assert Path("../scratch/new.pt").exists()


def test_stored_runs_are_not_reused_after_an_outside_input_changes(saving):
    suite("python train.py ../scratch/best.pt")
    saving.hook("LEVEL = len(open(__import__('sys').argv[1]).read())")
    saving.commit("reads a checkpoint")
    curvediff("baseline", "--num-seeds", 3)
    put("../scratch/best.pt", "x" * 50)
    saving.edit(NOISE="2 - 1")
    assert "both sides read the changed ../scratch/best.pt" in harness.check(base="main").sentence


def test_a_script_outside_the_repository_finds_the_modules_beside_it(project):
    put("../scripts/helper.py")
    put("../scripts/train.py", f"import helper\n{TRAINER}")
    project.launch("--command", "python -u ../scripts/train.py", *ONE)


# Environments


def wheel(version, level):
    """Build a wheel of a package that decides the score, so that no package index is needed."""
    files = {
        "simlib.py": f"LEVEL = {level}",
        "METADATA": f"Metadata-Version: 2.1\nName: simlib\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": f"simlib.py,,\nsimlib-{version}.dist-info/METADATA,,\n",
    }
    for name, text in files.items():
        put(Path("../wheel", f"simlib-{version}.dist-info" * name.isupper(), name), text)
    path = Path(f"../wheels/simlib-{version}-py3-none-any.whl").resolve()
    Path(shutil.make_archive(str(path), "zip", "../wheel")).rename(path)
    shutil.rmtree("../wheel")
    return path


def depend_on(requirement):
    put(
        "pyproject.toml",
        '[project]\nname = "agent"\nversion = "1"\nrequires-python = ">=3.10"\n'
        f'dependencies = ["{requirement}"]\n[tool.poetry]\npackage-mode = false\n',
    )


@pytest.fixture
def simlib(project, tmp_path, monkeypatch):
    put(".gitignore", ".venv\n")
    project.edit(LEVEL="__import__('simlib').LEVEL")
    settings = {
        "UV_OFFLINE": 1,
        "UV_NO_INDEX": 1,
        "UV_NO_CONFIG": 1,
        "UV_FIND_LINKS": tmp_path / "wheels",
        "UV_PYTHON": os.path.realpath(sys.executable),
        "UV_CACHE_DIR": tmp_path / "uv",
        "POETRY_CACHE_DIR": tmp_path / "poetry",
        "POETRY_KEYRING_ENABLED": "false",
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return wheel(1, 100), wheel(2, 30)


@pytest.mark.parametrize(
    "command", ["uv run python train.py", "uv run -q --color never --offline train.py", "sh run.sh"]
)
def test_uv_gives_each_side_its_own_dependencies(project, simlib, command):
    need(shutil.which("uv"), "uv")
    depend_on("simlib==1")
    subprocess.run("uv sync -q".split(), check=True)
    put(next(Path(".venv").glob("lib/*/site-packages")) / "installed_by_hand.py")
    project.hook("import installed_by_hand")
    put("run.sh", 'uv run python train.py "$@"')
    suite(command)
    project.commit("uv")
    depend_on("simlib==2")
    subprocess.run("uv lock -q".split(), check=True)
    before = contents(Path.cwd())
    assert harness.check(base="main").verdict == "regression"
    assert contents(Path.cwd()) == before


@pytest.mark.parametrize(
    ("command", "interpreter"),
    [
        ("uv run -q --extra cu train.py --extra x", "uv run -q --extra cu python"),
        ("uv run --new -qp 3.11 --group=a -m train", "uv run --new -qp 3.11 --group=a python"),
        ("uv -q run -w numpy -- python3 train.py", "uv -q run -w numpy python3"),
        ("uv run -p python3 -qm train --kernel python", "uv run -p python3 -q python"),
        ("poetry run train --fast", "poetry run python"),
    ],
)
def test_the_options_of_uv_are_kept(command, interpreter):
    need(shutil.which("uv"), "uv")
    assert interpreter_of(command.split()) == interpreter.split()


def test_every_option_of_uv_that_takes_a_value_is_known():
    need(shutil.which("uv"), "uv")
    usage = subprocess.check_output(["uv", "run", "--help"], text=True)
    options = re.findall(r"(?m)^ +(?:(-\w), )?(--[\w-]+)( <)?", usage)
    assert options
    for *names, takes_value in options:
        for name in filter(None, names):
            if name not in UV_COMMAND_OPTIONS:
                uv_run = ["uv", "run", name, *["value"] * bool(takes_value)]
                assert interpreter_of([*uv_run, "train.py"]) == [*uv_run, "python"]


def test_a_copy_has_the_tags_when_git_defaults_to_reftable(project, monkeypatch):
    git("tag", "-am", "release", "v1")
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")  # git reads this from version 2.45.
    project.hook("assert os.popen('git describe --tags').read() == 'v1\\n'")
    project.launch(*ONE)


def test_poetry_runs_in_the_users_environment_and_a_changed_lock_earns_no_pass(
    project, simlib, tmp_path
):
    need(shutil.which("poetry"), "Poetry")
    depend_on(f"simlib @ {simlib[0].as_uri()}")
    subprocess.run("poetry install -q".split(), check=True)
    suite("poetry run python train.py")
    project.commit("poetry")
    before = contents(tmp_path / "poetry/virtualenvs")
    project.edit(NOISE="2 - 1")
    assert harness.check(base="main").verdict == "identical"
    depend_on(f"simlib @ {simlib[1].as_uri()}")
    subprocess.run("poetry lock -q".split(), check=True)
    result = harness.check(base="main")
    assert (result.verdict, "simlib" in result.sentence) == ("inconclusive", True)
    assert contents(tmp_path / "poetry/virtualenvs") == before


def test_what_a_setup_installs_is_its_sides_own(project, simlib):
    venv.create(".venv", symlinks=True)
    put("requirements.txt", str(simlib[0]))
    pip = f'{sys.executable} -m pip --python \\"$(command -v python)\\" install -q --no-index'
    suite(".venv/bin/python train.py", f'setup = "{pip} -r requirements.txt"')
    project.commit("a set-up")
    put("requirements.txt", str(simlib[1]))
    before = contents(Path.cwd())
    path = f"{Path('.venv/bin').resolve()}:{os.environ['PATH']}"
    env = os.environ | {"VIRTUAL_ENV": str(Path(".venv").resolve()), "PATH": path}
    curvediff("check", "--base", "main", env=env, expect=1)
    assert contents(Path.cwd()) == before

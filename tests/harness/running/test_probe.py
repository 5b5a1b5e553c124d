"""The probe does not change a script's behaviour, in any version of Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from tests.harness.project import TRAINER
from tests.needs import need

pytestmark = pytest.mark.slow

ODD_CALLS = """
import enum, pickle, sys, tempfile, threading
class Name(str, enum.Enum):
    DEBUG = "DEBUG"
os.getenv(Name.DEBUG), os.path.exists(Name.DEBUG), os.path.exists(b"bytes"), os.path.exists(77)
os.environ[Name.DEBUG] = Name.DEBUG
pickle.loads(pickle.dumps(os.stat))(".")
with tempfile.TemporaryFile(), open(tempfile.mkstemp()[1], "w+") as left_behind:
    left_behind.read()
assert sys.gettrace() is None and threading.active_count() == 1
"""
LONG_LOOP = """
def step(number):
    if number < 0:
        return {0}  # never
    if time.time() > late:
        return {0}  # only late
late, number = time.time() + 1, 0
while time.time() < late + 2.5 or number < 200_000:  # uses up the budget on a busy machine too
    step(number := number + 1)
    number % 1000 or open(os.devnull).close()  # as a logger would
level *= {0}  # once, at the end
"""


def python(version):
    if sys.version.startswith(f"{version}."):
        return sys.executable
    versions = Path(os.environ.get("PYENV_ROOT", "~/.pyenv"), "versions").expanduser()
    for executable in [*versions.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if executable and not subprocess.run([executable, "-V"], capture_output=True).returncode:
            return executable
    return need(False, f"Python {version}")


def checked(project, version, source):
    command = f"{python(version)} train.py"
    Path("suite.toml").write_text(f'command = "{command}"\nenv_ids = ["A"]')
    Path("train.py").write_text(TRAINER + source.format(1))
    project.commit("base")
    Path("train.py").write_text(TRAINER + source.format(2))
    return harness.check(base="main", max_seeds=1)


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.12"])
def test_a_script_cannot_tell_and_late_lines_are_still_seen(project, version):
    result = checked(project, version, source := ODD_CALLS + LONG_LOOP)
    never = (TRAINER + source).splitlines().index("        return {0}  # never") + 1
    assert result.verdict == "identical"
    status = "never ran" if version == "3.12" else "is not known to have run"
    assert result.sentence.endswith(f"untested: train.py:{never} {status}.")


@pytest.mark.parametrize(
    "source",
    [
        "for _ in range(400_000):\n    pass\nif level:\n    level *= {0}",
        "__import__('sys').settrace(lambda *_: None)\ndef step():\n    return {0}\nstep()",
        "njit = lambda function: int\n@njit\ndef step():\n    return {0}\nstep()",
    ],
    ids=["past the budget", "under a debugger", "compiled"],
)
def test_a_line_that_may_have_run_unseen_is_not_said_to_have_never_run(project, source):
    assert checked(project, "3.11", source).sentence.endswith("is not known to have run.")


BUSY_THREADS = """
import threading
def work(delay):
    time.sleep(delay)
    for _ in range(400_000 * ({0} - 1)):
        (lambda: 0)()
    if delay < 0:
        return {0}
threads = [threading.Thread(target=work, args=[0.8 * number * ({0} - 1)]) for number in range(4)]
for thread in threads:
    thread.start()
threads[-1].join()
"""


def test_threads_that_use_up_the_budget_while_the_main_one_waits_do_not_crash(project):
    assert checked(project, "3.11", BUSY_THREADS).verdict == "identical"
    assert set(project.statuses()) == {"finished"}


CRASHES_UNDER_THE_PROBE = """
if {0} == 2 and "_curvediff_probe" in __import__("sys").modules:
    os.kill(os.getpid(), 11)
"""


def test_a_crash_that_only_the_probe_causes_is_not_blamed_on_the_change(project):
    result = checked(project, "3.11", CRASHES_UNDER_THE_PROBE)
    assert result.verdict == "inconclusive"
    assert "without curvediff's probe" in result.sentence
    assert (project.statuses(), result.untested) == (["crashed", "finished", "finished"], [])


def test_a_real_fault_is_retried_once_and_leaves_a_traceback(project):
    result = checked(project, "3.11", "if {0} == 2:\n    os.abort()")
    assert (result.verdict, project.statuses()) == ("broken", ["crashed", "crashed", "finished"])
    for run in filter(lambda run: run.failure, project.runs):
        assert 'train.py", line' in (project.store.folder(run.id) / "output.log").read_text()


@pytest.mark.parametrize("version", ["3.8", "3.11"])
def test_a_library_imports_untraced_and_the_lines_after_it_are_seen(
    project, tmp_path, monkeypatch, version
):
    (libraries := tmp_path / "libraries").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(libraries))
    untraced = "import sys\nassert sys.gettrace.__self__.get_trace() is None\n"
    (libraries / "big.py").write_text(f"import circular\n{untraced}")
    (libraries / "circular.py").write_text(f"import big\n{untraced}")
    (libraries / "absent.py").write_text("raise ImportError")
    source = "import big\nlevel *= {0}\ntry: import absent\nexcept ImportError:\n    level *= {0}"
    result = checked(project, version, source)
    assert (result.verdict, "untested" in result.sentence) == ("identical", False)


@pytest.mark.parametrize(("folder", "is_named"), [("torchinductor_me", False), ("results", True)])
def test_a_compilers_cache_is_no_shared_folder(project, tmp_path, folder, is_named):
    (cache := tmp_path / folder).mkdir()
    source = f"entry = Path({str(cache)!r}, 'entry')\nentry.touch()\nentry.open('a').close()\n"
    result = checked(project, "3.11", source + "entry.read_text()\nlevel *= {0}")
    assert ("untested" in result.sentence) == is_named


def test_a_debugger_keeps_its_place(project):
    source = "import sys\nown = lambda *_: None\nsys.settrace(own)\nassert sys.gettrace() is own\n"
    assert checked(project, "3.11", source + "level *= {0}").verdict == "identical"


def test_a_python_that_is_too_old_is_named(project):
    result = checked(project, "3.7", "level *= {0}")
    assert (result.verdict, "3.8 or later" in result.sentence) == ("inconclusive", True)
    output = project.launch("--num-seeds", 2)
    assert "Python is 3.7" in output
    assert not (project.store.folder(project.runs[0].id) / "output.log").read_text()

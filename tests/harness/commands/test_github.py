"""Tests of the GitHub actions, and of `comment` with the real gh against a loopback mock API."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import pytest
import yaml

from harness.cli import parse
from harness.services.github import MARKER
from harness.store.garbage import disk_usage
from tests.harness.loopback import LoopbackServer
from tests.harness.project import curvediff, git, report
from tests.needs import need

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
PNG = b"\x89PNG\r\n\x1a\n..."


PICTURE = "![Learning curves before and after](summary.png)"


class GitHubServer(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.pulls = [{"number": n, "head": {"sha": f"sha{n}"}} for n in range(1, 121)]
        self.comments = [
            {"id": 0, "body": f"{MARKER}\n\u2028 forged", "user": {"type": "User", "login": "x"}}
        ]
        self.objects, self.refs, self.may_push = [], {}, True

    def answer(self, method, url, body):
        path, body = urlparse(url).path.removeprefix("/repos/o/r/"), json.loads(body or "{}")
        if path == "pulls" or (method, path) == ("GET", "issues/110/comments"):
            return self.page(urlparse(url), self.pulls if path == "pulls" else self.comments)
        if len(body.get("body", "")) > 65_536:
            return 422, {"message": "Body is too long (maximum is 65536 characters)"}
        if path == "issues/110/comments":
            self.comments.append(body | {"id": len(self.comments), "user": {"type": "Bot"}})
        elif path.startswith("issues/comments/"):
            self.comments[int(path.rpartition("/")[2])] |= body
        elif not path.startswith("git/") or not self.may_push:
            return 403, {"message": "Resource not accessible by integration"}
        elif path.startswith("git/matching-refs"):
            return 200, [{"ref": ref, "object": {"sha": sha}} for ref, sha in self.refs.items()]
        elif path.startswith("git/refs"):
            self.refs[body.get("ref", path[4:])] = body["sha"]
        elif method == "GET":
            return 200, self.objects[int(path.rpartition("/")[2])]
        else:
            self.objects.append(body)
        return 200, {"sha": str(len(self.objects) - 1)}

    def page(self, url, items):
        """As on GitHub, only the Link header says where the next page is."""
        first = int(parse_qs(url.query).get("after", [0])[0])
        link = ("Link", f'<{self.url}{url.path}?after={first + 100}>; rel="next"')
        return 200, items[first : first + 100], *([link] if items[first + 100 :] else [])


@pytest.fixture
def github(monkeypatch, tmp_path):
    need(shutil.which("gh"), "gh")
    Path("report.md").write_text(f"## regression\n{PICTURE}\n")
    Path("summary.png").write_bytes(PNG)
    with GitHubServer() as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        monkeypatch.setenv("GH_TOKEN", "not-a-real-token")
        monkeypatch.setenv("GH_CONFIG_DIR", str(tmp_path))
        monkeypatch.setenv("GH_NO_UPDATE_NOTIFIER", "1")
        yield server


def comment(*flags, folder=".", sha="sha110", expect=0):
    return curvediff(
        "comment", folder, "--repo", "o/r", "--sha", sha, "--run-url", "RUN", *flags, expect=expect
    )


def test_one_comment_is_kept_up_to_date(github):
    assert "Posted the comment on pull request 110" in comment()
    Path("report.md").write_text(f"## pass\n{PICTURE}\n")
    assert "Updated" in comment()
    forged, own_comment = github.comments
    assert forged["body"].endswith("forged")
    assert "## pass\n[The pictures and the whole report](RUN)" in own_comment["body"]
    assert "nothing to comment on" in comment(sha="superseded")


def test_the_picture_is_inline_where_it_may_be_hosted(github):
    for _ in range(2):
        comment("--image-branch", "pictures")
    assert base64.b64decode(github.objects[0]["content"]) == PNG
    assert (github.refs, github.objects[5]["parents"]) == ({"refs/heads/pictures": "5"}, ["2"])
    assert "](https://github.com/o/r/blob/5/" in github.comments[1]["body"]
    github.objects[5]["message"] = "somebody's work"
    assert "commits that curvediff did not make" in comment("--image-branch", "pictures")
    github.may_push = False
    assert "comment only links to it" in comment("--image-branch", "pictures")
    assert "![" not in github.comments[1]["body"]


def test_a_link_in_the_artifact_is_not_followed(github):
    Path("report.md").unlink()
    Path("report.md").symlink_to("summary.png")
    assert "not a plain file" in comment(expect=2)
    assert "holds no report.md" in comment(folder="absent", expect=2)
    assert len(github.comments) == 1


def job_report(title, verdict=None, text=""):
    folder = Path("jobs", str(len(list(Path().glob("jobs/*")))))
    folder.mkdir(parents=True)
    (folder / "title.txt").write_text(title)
    if verdict:
        (folder / "report.md").write_text(f"## curvediff: {verdict}\n\n{PICTURE}\n\n{text}\n")
        (folder / "report.json").write_text(json.dumps({"verdict": verdict}))
        (folder / "summary.png").write_bytes(PNG + title.encode())


def test_the_reports_of_a_matrix_share_one_comment_worst_first(github):
    job_report("a", "pass", "fine")
    job_report("</b>b\n", "regression", "halved")
    job_report("c")
    comment("--image-branch", "pictures", folder="jobs")
    body = github.comments[1]["body"]
    assert "1 of 3 checks passed" in body
    assert re.findall(r"<details(.*)><summary><b>(.*)</b>", body) == [
        (" open", "no report; see the job's log: c"),
        (" open", "▼ regression: &lt;/b&gt;b"),
        ("", "✔ pass: a"),
    ]
    assert body.index("halved") < body.index("fine")
    assert len(set(re.findall(r"\w+\.png\?raw=true", body))) == 2


@pytest.mark.parametrize("jobs", [1, 5, 255])
def test_long_reports_are_cut_to_fit_and_no_verdict_is_lost(github, jobs):
    long = "<details><summary>More</summary>\n\n```\n" + "a line of é\n" * 9000 + "```\n</details>"
    for job in range(jobs):
        job_report(f"job {job} " + "x" * 300, "pass", long)
    job_report("short", "regression", "the whole of it")
    comment(folder="jobs")
    body = github.comments[1]["body"]
    assert body.count("<details") == body.count("</details>")
    assert body.count("```") % 2 == 0
    assert all(f"pass: job {job} " in body for job in range(jobs))
    assert "regression: short" in body
    assert jobs == 255 or ("the whole of it" in body and len(body.encode()) > 60_000)


def steps_of(action):
    return yaml.safe_load((ROOT / ".github/actions" / action / "action.yml").read_text())["runs"][
        "steps"
    ]


def run_step(action, name, temp, cwd=None, /, **values):
    """Run an action's step as the runner would.

    `values` replace expressions, by their last word.
    """
    (step,) = (step for step in steps_of(action) if step.get("name", "").startswith(name))
    env = {
        variable: re.sub(r"\$\{\{ .*?([\w-]+)\)? \}\}", lambda m: values.get(m[1], ""), text)
        for variable, text in step.get("env", {}).items()
    }
    env |= {f"GITHUB_{kind}": str(temp / kind) for kind in ("OUTPUT", "PATH", "STEP_SUMMARY")}
    env |= dict(RUNNER_TEMP=str(temp), GITHUB_REPOSITORY="o/r")
    env["GITHUB_ACTION_PATH"] = str(ROOT / ".github/actions" / action)
    bash = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(bash, cwd=cwd, env=os.environ | env).returncode


def put_on_path(monkeypatch, folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")


def test_the_comment_action_needs_nothing_installed_and_has_an_enterprise_token(
    github, tmp_path, monkeypatch
):
    shutil.copytree(".", tmp_path / "curvediff-report/curvediff-report-1a2b")
    # To gh, the loopback server is an Enterprise one.
    script = f'unset GH_TOKEN; exec "{sys.executable}" -S "$@"'
    put_on_path(monkeypatch, tmp_path, "python3", script)
    assert run_step("comment", "Comment", tmp_path, ROOT, token="the-jobs", head_sha="sha110") == 0
    assert "## regression" in github.comments[1]["body"]
    assert github.authorization == "token the-jobs"


def test_each_job_of_a_matrix_has_its_own_artifact_and_title(tmp_path):
    titles = []
    for job in (
        dict(suite="a.toml", matrix="null"),
        dict(suite="b.toml", matrix="null"),
        dict(suite="b.toml", matrix="null", args="--env-ids A", name="$(mine)"),
        dict(suite="b.toml", matrix='{\n  "python": "3.10"\n}'),
        dict(suite="b.toml", matrix='{\n  "python": "3.11"\n}'),
    ):
        assert run_step("check", "Name this job", tmp_path, **job) == 0
        titles.append((tmp_path / "curvediff-report/title.txt").read_text().strip())
    assert titles == ["a.toml", "b.toml", "$(mine)", "b.toml python: 3.10", "b.toml python: 3.11"]
    assert len(set(re.findall("job=(.+)", (tmp_path / "OUTPUT").read_text()))) == 5
    (upload,) = (step for step in steps_of("check") if "upload-artifact" in step.get("uses", ""))
    assert upload["with"]["name"] == "curvediff-report-${{ steps.names.outputs.job }}"


def test_the_action_fills_a_baseline_that_a_merged_regression_is_checked_against(
    project, tmp_path, monkeypatch
):
    put_on_path(monkeypatch, tmp_path, "curvediff", f'exec "{sys.executable}" -m harness "$@"')
    inputs = {"suite": "suite.toml", "baseline-args": "--env-ids A\n--num-seeds 3"}
    monkeypatch.setenv("ARGS", "the job's own")
    project.hook("""
assert os.popen('echo $ARGS').read() == "the job's own\\n"
assert "suite.toml" not in os.environ.values()
Path("model.pt").write_bytes(os.urandom(10**6))
""")
    caching = (step for step in steps_of("check") if "actions/cache" in step.get("uses", ""))
    (cache_path,) = {step["with"]["path"] for step in caching}
    assert re.fullmatch(r"[\w.-]+", cache_path)  # The path is the same on every runner.
    assert run_step("check", "Baseline", tmp_path, **inputs) == 0
    assert run_step("check", "Prune", tmp_path, baseline="true") == 0
    assert 0 < disk_usage(Path(cache_path)) < 10**5
    shutil.rmtree(".curvediff")
    assert run_step("check", "Pull", tmp_path) == 0
    assert git("status", "--porcelain") == ""
    git("switch", "-qc", "change")
    project.commit("worse", LEVEL=50)
    git("switch", "-q", "--detach", "main")
    git("merge", "-q", "--no-ff", "--no-edit", "change")
    inputs |= dict(base="HEAD^1", args="--env-ids A --allow-inconclusive", strict="true")
    assert run_step("check", "Check", tmp_path, **inputs) == 1
    assert (tmp_path / "STEP_SUMMARY").read_text().startswith("## ▼ curvediff: regression")
    assert report(tmp_path / "curvediff-report")["runs"]["reused"] == 3


def test_the_action_hands_on_what_is_expected_and_fails_with_the_verdict(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "curvediff", 'echo "$@" > said; exit 5')
    assert run_step("check", "Check", tmp_path, expect="same", args="--updates 9") == 5
    assert Path("said").read_text().endswith(" --expect same --updates 9\n")


def test_the_action_audits_the_suite_and_fails_with_the_verdict(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "curvediff", 'echo "$@" > said; exit 1')
    assert run_step("check", "Audit", tmp_path, suite="my.toml", args="--timeout 60") == 1
    words = Path("said").read_text().split()
    assert words[:2] == ["audit", "my.toml"] and words[-2:] == ["--timeout", "60"]
    assert parse(words).out == tmp_path / "curvediff-report"


def test_a_failed_audit_leads_the_comment(github):
    job_report("check", "inconclusive")
    job_report("audit", "failed")
    comment(folder="jobs")
    body = github.comments[1]["body"]
    assert body.index("✘ failed") < body.index("? inconclusive")


def test_the_action_fetches_the_commit_that_the_base_has_of_a_submodule(
    project, tmp_path, monkeypatch
):
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    git("clone", "-q", ".", library := str(tmp_path / "library"))
    git("submodule", "add", "-q", f"file://{library}", "my lib")
    project.commit("a submodule")
    git("-C", library, "commit", "-q", "--allow-empty", "-m", "newer")
    git("submodule", "update", "-q", "--remote")
    monkeypatch.setenv("GITHUB_SHA", project.commit("moves it"))
    shallow = "--depth=1", "--recurse-submodules", "--shallow-submodules"
    git("clone", "-q", *shallow, Path.cwd().as_uri(), str(tmp_path / "job"))
    monkeypatch.chdir(tmp_path / "job")
    git("fetch", "-q", "--unshallow", "--no-recurse-submodules")
    check = "check", "--base", "HEAD^1", "--dry-run"
    assert "git -C 'my lib' fetch origin" in curvediff(*check, expect=2)
    assert run_step("check", "Fetch", tmp_path, base="HEAD^1") == 0
    curvediff(*check)

"""As much of GitHub's API as a comment needs, through `gh`."""

import base64
import functools
import json
import os
import subprocess
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

from harness.base.errors import UserError
from harness.base.files import digest

MARKER = "<!-- curvediff -->"  # starts our comment, and is the message of our pictures' commits


class GitHub:
    def __init__(self, repo: str) -> None:
        self.root = f"repos/{repo}"
        self.site = f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{repo}"

    def pull_requests_at(self, sha: str) -> list[int]:
        return [pull["number"] for pull in self._listing("pulls") if pull["head"]["sha"] == sha]

    def keep_comment(self, number: int, body: str) -> bool:
        """Write our one comment on a pull request. Returns whether it was there before."""
        # People may quote the comment, marker and all.
        ours = [
            comment["id"]
            for comment in self._listing(f"issues/{number}/comments")
            if comment["body"].startswith(MARKER) and self._is_us(comment["user"])
        ]
        if ours:
            self._call(f"issues/comments/{ours[0]}", "PATCH", body=f"{MARKER}\n{body}")
        else:
            self._call(f"issues/{number}/comments", "POST", body=f"{MARKER}\n{body}")
        return bool(ours)

    def host_pictures(self, pngs: Collection[bytes], branch: str) -> dict[bytes, str]:
        """Commit them to a branch that holds nothing else, and return their addresses."""
        refs = self._call(f"git/matching-refs/heads/{quote(branch)}")
        parents = [ref["object"]["sha"] for ref in refs if ref["ref"] == f"refs/heads/{branch}"]
        if parents and self._call(f"git/commits/{parents[0]}")["message"] != MARKER:
            raise UserError(f"The branch {branch!r} holds other work. Give the pictures their own.")

        names = {png: f"{digest(png, length=16)}.png" for png in pngs}
        entries = []
        for png, name in names.items():
            content = base64.b64encode(png).decode()
            blob = self._call("git/blobs", "POST", content=content, encoding="base64")
            entries.append({"path": name, "mode": "100644", "type": "blob", "sha": blob["sha"]})
        tree = self._call("git/trees", "POST", tree=entries)["sha"]
        sha = self._call("git/commits", "POST", message=MARKER, tree=tree, parents=parents)["sha"]
        if parents:
            self._call(f"git/refs/heads/{quote(branch)}", "PATCH", sha=sha)
        else:
            self._call("git/refs", "POST", ref=f"refs/heads/{branch}", sha=sha)
        return {png: f"{self.site}/blob/{sha}/{name}?raw=true" for png, name in names.items()}

    def _is_us(self, author: dict[str, Any]) -> bool:
        return author["type"] == "Bot" or author["login"] == self._login

    @functools.cached_property
    def _login(self) -> str | None:
        try:
            return json.loads(_gh_api("GET", "user"))["login"]
        except UserError:  # a workflow's token is no user
            return None

    def _call(self, path: str, method: str = "GET", **body: Any) -> Any:
        flags = ["--input", "-"] if body else []
        return json.loads(_gh_api(method, f"{self.root}/{path}", *flags, sent=json.dumps(body)))

    def _listing(self, path: str) -> list[dict[str, Any]]:
        items = _gh_api("GET", f"{self.root}/{path}?per_page=100", "--paginate", "--jq", ".[]")
        return [json.loads(line) for line in items.split("\n") if line]


def _gh_api(method: str, path: str, *flags: str, sent: str = "") -> str:
    api = os.environ.get("GITHUB_API_URL")  # set in Actions, on Enterprise servers too
    argv = ["gh", "api", "--method", method, f"{api}/{path}" if api else path, *flags]
    try:
        done = subprocess.run(argv, input=sent, capture_output=True, encoding="utf-8", timeout=120)
    except FileNotFoundError as error:
        raise UserError("GitHub's `gh` is not installed. See https://cli.github.com") from error
    except subprocess.TimeoutExpired as error:
        raise UserError(f"GitHub did not answer {method} {path}. Try again.") from error
    if done.returncode:
        raise UserError(
            f"GitHub refused {method} {path}: {done.stderr.strip()}. Check GH_TOKEN (on an "
            "Enterprise server, GH_ENTERPRISE_TOKEN), and that the workflow has the permission "
            "`pull-requests: write`."
        )
    return done.stdout

"""A small client for the parts of GitHub's API that comments need. It runs the `gh` program."""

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

# Marks curvediff's comment, and is also the message of the commits that hold its pictures.
MARKER = "<!-- curvediff -->"


class GitHub:
    def __init__(self, repo: str) -> None:
        self.root = f"repos/{repo}"
        self.site = f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{repo}"

    def pull_requests_at(self, sha: str) -> list[int]:
        """Return the numbers of the open pull requests whose head is this commit."""
        return [pull["number"] for pull in self._listing("pulls") if pull["head"]["sha"] == sha]

    def upsert_comment(self, number: int, body: str) -> bool:
        """Create or update curvediff's comment on a pull request. Return whether it existed."""
        # Check the author too, because a person may quote the comment with its marker.
        own_comment_ids = [
            comment["id"]
            for comment in self._listing(f"issues/{number}/comments")
            if comment["body"].startswith(MARKER) and self._is_own_author(comment["user"])
        ]
        if own_comment_ids:
            self._call(f"issues/comments/{own_comment_ids[0]}", "PATCH", body=f"{MARKER}\n{body}")
        else:
            self._call(f"issues/{number}/comments", "POST", body=f"{MARKER}\n{body}")
        return bool(own_comment_ids)

    def host_pictures(self, pngs: Collection[bytes], branch: str) -> dict[bytes, str]:
        """Commit pictures to a branch that is used only for them, and return their URLs."""
        refs = self._call(f"git/matching-refs/heads/{quote(branch)}")
        parents = [ref["object"]["sha"] for ref in refs if ref["ref"] == f"refs/heads/{branch}"]
        if parents and self._call(f"git/commits/{parents[0]}")["message"] != MARKER:
            raise UserError(
                f"The branch {branch!r} has commits that curvediff did not make. Name a new "
                "branch for the pictures with --image-branch."
            )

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

    def _is_own_author(self, author: dict[str, Any]) -> bool:
        return author["type"] == "Bot" or author["login"] == self._login

    @functools.cached_property
    def _login(self) -> str | None:
        try:
            return json.loads(_gh_api("GET", "user"))["login"]
        except UserError:  # A workflow's token does not belong to a user.
            return None

    def _call(self, path: str, method: str = "GET", **body: Any) -> Any:
        flags = ["--input", "-"] if body else []
        return json.loads(_gh_api(method, f"{self.root}/{path}", *flags, stdin=json.dumps(body)))

    def _listing(self, path: str) -> list[dict[str, Any]]:
        items = _gh_api("GET", f"{self.root}/{path}?per_page=100", "--paginate", "--jq", ".[]")
        return [json.loads(line) for line in items.split("\n") if line]


def _gh_api(method: str, path: str, *flags: str, stdin: str = "") -> str:
    api = os.environ.get("GITHUB_API_URL")  # GitHub Actions sets this, also on Enterprise servers.
    argv = ["gh", "api", "--method", method, f"{api}/{path}" if api else path, *flags]
    try:
        result = subprocess.run(
            argv, input=stdin, capture_output=True, encoding="utf-8", timeout=120
        )
    except FileNotFoundError as error:
        raise UserError("GitHub's `gh` is not installed. See https://cli.github.com") from error
    except subprocess.TimeoutExpired as error:
        raise UserError(f"GitHub did not answer {method} {path}. Try again.") from error
    if result.returncode:
        raise UserError(
            f"GitHub refused {method} {path}: {result.stderr.strip()}. Check GH_TOKEN (on an "
            "Enterprise server, GH_ENTERPRISE_TOKEN), and that the workflow has the permission "
            "`pull-requests: write`."
        )
    return result.stdout

"""Send runs to Weights & Biases, following the user's own W&B settings.

The store keeps a complete copy of each run, whether or not tracking is on.
"""

import configparser
import importlib.util
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlparse

from harness.base.errors import UserError, require_wandb
from harness.base.files import digest
from harness.base.runs import command_tag, short_tag
from harness.base.text import counted
from harness.store.record import RunRecord, now
from harness.store.store import Store

FORWARDED_VARIABLES = ("WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT")
OFFLINE_MODES = ("offline", "dryrun")
PACKAGE_ROOT = Path(__file__).parents[2]
FIND_LOGIN = "import wandb; raise SystemExit(not wandb.login(prompt=False, verify=False))"
MAX_PROCESSES = 4
RUNS_PER_PROCESS = 10  # Starting the client takes longer than uploading a short run.


def pull_request_in_ci() -> int | None:
    """Return the pull request's number in GitHub Actions or GitLab CI, or None elsewhere."""
    github = re.match(r"refs/pull/(\d+)/", os.environ.get("GITHUB_REF", ""))
    number = github[1] if github else os.environ.get("CI_MERGE_REQUEST_IID", "")
    return int(number) if number.isdigit() else None


def users_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the user's W&B settings, in the form of WANDB_* variables.

    They come from the files that `wandb offline`, `login` and `init` write. A variable that is set
    overrides those files.
    """
    files = [Path(variables.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings")]
    for root in (".", variables.get("WANDB_DIR") or "."):
        files += [Path(root, folder, "settings") for folder in ("wandb", ".wandb")]
    saved = configparser.ConfigParser(interpolation=None, default_section="default")
    for file in files:
        try:
            saved.read(file.expanduser())
        except (configparser.Error, UnicodeDecodeError):
            continue  # The W&B client also ignores a damaged file.
    settings = {f"WANDB_{key.upper()}": value for key, value in saved.defaults().items()}
    return settings | {k: v for k, v in variables.items() if k.startswith("WANDB_") and v}


def stays_local(settings: Mapping[str, str]) -> bool:
    """Return whether W&B is offline or disabled, so that nothing is sent to a server."""
    return settings.get("WANDB_MODE") in (*OFFLINE_MODES, "disabled")


def lacks_credentials(settings: Mapping[str, str]) -> bool:
    """Return whether neither the variables nor the netrc file hold a W&B key.

    This quick test runs on every launch, because the W&B client takes seconds to start and may not
    be installed.
    """
    if settings.keys() & {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"}:
        return False
    host = urlparse(settings.get("WANDB_BASE_URL", "https://api.wandb.ai")).hostname or ""
    netrc = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
    return not (os.access(netrc, os.R_OK) and host.encode() in netrc.read_bytes())


def login_problem(settings: Mapping[str, str]) -> str | None:
    """Return the W&B client's error if it finds no usable login, without contacting a server."""
    env = {name: value for name, value in os.environ.items() if name != "WANDB_TAGS"}
    env |= {name: settings[name] for name in FORWARDED_VARIABLES if name in settings}
    env |= {"WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
    result = subprocess.run(
        [sys.executable, "-c", FIND_LOGIN],
        cwd=PACKAGE_ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True,
    )  # fmt: skip
    if not result.returncode:
        return None
    return (result.stderr.strip() or "there is none").splitlines()[-1].split("Error: ")[-1]


class Upload(NamedTuple):
    """One run to upload, with the W&B variables to use for it."""

    store: Store
    run_id: str
    variables: dict[str, str]

    @property
    def folder(self) -> Path:
        return self.store.folder(self.run_id)

    def is_done(self) -> bool:
        if self.variables.get("WANDB_MODE") in OFFLINE_MODES:
            return any(self.folder.rglob("offline-run-*"))
        run = self.store.read(self.run_id)
        return bool(run and run.uploaded)


class Uploads:
    """A queue of uploads, which background processes work through in batches."""

    def __init__(self) -> None:
        self.pending: list[Upload] = []
        self.running: dict[subprocess.Popen[bytes], list[Upload]] = {}
        self.failed: list[Path] = []  # For each failed run, the log that says why.
        self.gave_up = False

    def add(self, upload: Upload) -> None:
        if not upload.is_done():
            self.pending.append(upload)
        self._advance()

    def finish(self) -> list[Path]:
        """Wait for all uploads, and return the log file of each one that failed."""
        while self.pending or self.running:
            time.sleep(0.05)
            self._advance()
        failed, self.failed, self.gave_up = self.failed, [], False
        return failed

    def _advance(self) -> None:
        """Collect the finished processes, and start new ones for the pending uploads."""
        for process in [process for process in self.running if process.poll() is not None]:
            uploads = self.running.pop(process)
            failures = sum(not upload.is_done() for upload in uploads)
            self.failed += [uploads[0].folder / "upload.log"] * failures
            self.gave_up |= failures == len(uploads)
        # A whole batch failed, so later ones would only wait as long and fail too.
        if self.gave_up:
            self.failed += [self.failed[0]] * len(self.pending)
            self.pending = []
        while len(self.pending) >= (RUNS_PER_PROCESS if self.running else 1):
            if len(self.running) == MAX_PROCESSES:
                break
            same_settings = [
                upload for upload in self.pending if upload.variables == self.pending[0].variables
            ]
            self._start(same_settings[:RUNS_PER_PROCESS])

    def _start(self, uploads: list[Upload]) -> None:
        taken = {upload.run_id for upload in uploads}
        self.pending = [upload for upload in self.pending if upload.run_id not in taken]
        env = {name: value for name, value in (os.environ | uploads[0].variables).items() if value}
        with (uploads[0].folder / "upload.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "harness.services.upload", *(u.folder for u in uploads)],
                cwd=PACKAGE_ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        self.running[process] = uploads


@dataclass
class Tracking:
    """The W&B options of one launch, and the state of its uploads."""

    enabled: bool = False
    project: str | None = None
    entity: str | None = None
    pull_request: int | None = None
    auto_tag: bool = True
    # Read once, so that every run of a launch is treated alike.
    _settings: dict[str, str] = field(default_factory=lambda: users_settings(os.environ))
    _has_login: bool = False  # The W&B client has confirmed the login.
    _uploads: Uploads = field(default_factory=Uploads)
    _since: str = field(default_factory=now)
    _tracked_earlier: set[str] = field(default_factory=set)

    def check(self, command: Sequence[str], describe: str | None, own_tags: list[str]) -> None:
        """Raise UserError for a missing login or an invalid tag, before every run crashes on it."""
        if not self.enabled and "--track" not in command:
            return
        if self.enabled:
            require_wandb("--track")
        for tag in filter(None, [describe if self.auto_tag else None, *own_tags]):
            if "," in tag:
                raise UserError(f"W&B splits tags at commas, and {tag!r} has one. Pick another.")
        if self._has_login or stays_local(self._settings):
            return
        problem = "there is none" if lacks_credentials(self._settings) else None
        if importlib.util.find_spec("wandb"):  # Otherwise only the script's Python has it.
            problem = login_problem(self._settings)
        if problem:
            raise UserError(
                f"Tracking needs a W&B login: {problem.rstrip('.')}. Run `wandb login` or set "
                "WANDB_API_KEY. To log offline and `wandb sync` later, set WANDB_MODE=offline."
            )
        self._has_login = True

    def variables(self, run: RunRecord, own_tags: list[str], folder: Path) -> dict[str, str]:
        """Return the W&B variables for a run.

        They are set even without --track, since a script may call W&B by itself.
        """
        return self._shared_variables(run, own_tags) | {"WANDB_DIR": str(folder)}

    def _shared_variables(self, run: RunRecord, own_tags: list[str]) -> dict[str, str]:
        """Return the W&B variables for both a run and its upload. An empty value unsets one."""
        settings = self._settings | run.spec.suite_variables
        variables = {name: settings[name] for name in FORWARDED_VARIABLES if name in settings}
        if not self._has_login and lacks_credentials(settings):
            variables.setdefault("WANDB_MODE", "offline")  # Otherwise `wandb.init` would raise.
        if stays_local(variables):
            variables["WANDB_ERROR_REPORTING"] = "false"
        chosen = {
            "WANDB_PROJECT": self.project,
            "WANDB_ENTITY": self.entity,
            "CURVEDIFF_TRACK": "1" if self.enabled else None,
        }
        variables |= {name: value for name, value in chosen.items() if value}

        automatic = [run.spec.describe, self.pull_request and f"pr-{self.pull_request}"]
        tags = [*(automatic if self.auto_tag else []), *own_tags]
        tags += [command_tag(run.spec.command_name)] if run.spec.command_name else []
        tags += settings.get("WANDB_TAGS", "").split(",")
        cleaned = (short_tag(tag.strip().replace(",", "_")) for tag in tags if tag and tag.strip())
        name = own_tags[0] if own_tags else run.spec.describe
        group = f"{name}-{digest(run.spec.experiment, length=6)}"
        return variables | {
            "WANDB_TAGS": ",".join(dict.fromkeys(cleaned)),
            "WANDB_RUN_GROUP": settings.get("WANDB_RUN_GROUP") or short_tag(group),
            # An id inherited from the user's shell would merge all seeds into one run.
            "WANDB_RUN_ID": "",
            "WANDB_RESUME": "",
        }

    def upload(self, store: Store, run: RunRecord, own_tags: list[str]) -> None:
        """Upload an ended run in the background, unless W&B already has it."""
        if not self.enabled or run.status == "cancelled":
            return
        variables = self._shared_variables(run, own_tags)
        if variables.get("WANDB_MODE") == "disabled":
            return
        if not run.uploaded:
            self._uploads.add(Upload(store, run.id, variables))
        elif run.outcome.ended and run.outcome.ended < self._since:
            self._tracked_earlier.add(run.id)

    def finish(self) -> list[str]:
        """Wait for the uploads, and return warnings about runs that failed or were sent earlier."""
        warnings = []
        if logs := self._uploads.finish():
            warnings.append(
                f"{counted(len(logs), 'run')} did not reach W&B (see {logs[0]}). "
                "The store has them; launching again with --track uploads them."
            )
        if self._tracked_earlier:
            warnings.append(
                f"W&B has {counted(len(self._tracked_earlier), 'run')} from an earlier launch, "
                "with the project and tags given then, so nothing was sent again. To train and "
                "upload new runs, give a new --tag."
            )
        self._tracked_earlier = set()
        return warnings

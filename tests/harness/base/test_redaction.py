"""Every secret here is made up."""

import json
import os
import shlex
from pathlib import Path

import pytest

from harness.base import redaction
from tests.harness.project import curvediff

SECRET = "m4deUp0123456789abcdEFGH"


@pytest.fixture(autouse=True)
def nothing_learned(monkeypatch):
    monkeypatch.setattr(redaction, "_learned", {})


@pytest.mark.parametrize(
    "text",
    [
        *("--wandb-api-key {}", "--hf_token={}", "db.password={}", "export GITHUB_PAT='{}'"),
        *('{{"apiKey": "{}"}}', "client_secret: {}", 'os.environ["HF_TOKEN"] = "{}"'),
        *("postgres://me:{}@db/x", "https://me:a@{}@host/x", "https://{}@github.com/a/b"),
        *("https://host/a?x=1&token={}&y=2", "https://host/a?X-Amz-Signature={}"),
        *("Authorization: Bearer {}", "401 for ghp_{}.", "hf_{}", "sk-proj-{}", "OPENAI_KEY={}"),
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_usual_names_and_shapes(text):
    clean, other = (redaction.redact(text.format(value)) for value in (SECRET, f"{SECRET}2"))
    assert SECRET not in clean
    assert clean != other
    assert redaction.redact(clean) == clean
    assert shlex.split(clean)


@pytest.mark.parametrize(
    "text",
    [
        *("max_tokens = 512", "--max-new-tokens 512", "eos_token: '</s>'", "--step-key frames"),
        *("obs_key=pixels", "token = tokenizer(text)", "--api-key-file keys/a", "use_auth=True"),
        *("https://host:8080/a@b", "git@github.com:a/b", "--token ${HF_TOKEN}", "--token --seed"),
        *("hf_hub_download_with_retries", "task-specific-learning-rate-1", "tokens/per_token: 3"),
    ],
)
def test_what_is_no_secret(text):
    assert redaction.redact(text) == text


def test_a_known_value_is_hidden_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("GITHUB_PAT", "only-lower-case")
    redaction.learn({"password": "hunter22", "lr": "0.00030001"})
    assert (
        redaction.redact("only-lower-case hunter22 0.00030001")
        == "${GITHUB_PAT} ${password} 0.00030001"
    )
    assert redaction.reveal("${GITHUB_PAT}") == "only-lower-case"


def test_no_report_and_no_manifest_has_a_secret(project):
    places = "variables environment dotenv setting run url flag".split()
    secrets = {place: f"madeup-{place}-value" for place in places}
    Path(".gitignore").write_text(".env\nout/")
    Path(".env").write_text(f"export SERVICE_TOKEN='{secrets['dotenv']}'")
    Path("suite.toml").write_text(
        f'command = "env DB_PASSWORD={secrets["flag"]} python train.py"\nenv_ids = ["A"]\n'
        f'[variables]\nHF_TOKEN = "{secrets["variables"]}"'
    )
    project.commit("secrets")
    project.hook(
        "settings = {'max_tokens': LEVEL}\n"
        f"settings |= {{'wandb': {{'api_key': {secrets['setting']!r}}}}} if LEVEL < 100 else {{}}\n"
        "config = Path(os.environ['CURVEDIFF_RUN_DIR'], 'config.json')\n"
        "config.write_text(__import__('json').dumps(settings))\n"
        f"os.environ['OWN_SECRET'] = {secrets['run']!r}\n"
        f"LEVEL < 100 and print(*{[secrets[place] for place in places if place != 'url']!r})\n"
        f"LEVEL < 100 and exit('cannot reach redis://me:{secrets['url']}@cache')"
    )
    project.edit(LEVEL=f"50  # token={secrets['variables']}")
    env = os.environ | {"GITHUB_PAT": secrets["environment"]}
    said = curvediff("check", "--base", "main", "--out", "out", expect=4, env=env)
    files = [*Path("out").iterdir(), *project.store.root.glob("runs/*/manifest.json")]
    files += project.store.root.glob("blobs/*")
    public = said + "".join(file.read_text(errors="replace") for file in files).replace("\\", "")
    assert [place for place, secret in secrets.items() if secret in public] == []
    differences = json.loads(Path("out/report.json").read_text())["differences"]
    assert ("max_tokens", "100", "50") in [
        (d["name"], d["before"], d["after"]) for d in differences
    ]

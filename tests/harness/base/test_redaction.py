"""Every secret here is made up."""

import json
import os
import re
import shlex
import zipfile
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


@pytest.mark.parametrize("secret", [SECRET, "open-sesame-now"])
@pytest.mark.parametrize(
    "source",
    [
        'api_key: str = "@"',
        "api_key: Optional[str] = '@'",
        'def connect(host, token: str | None = "@"):',
        'self.password    = b"@"',
        'API_KEY = (\n    "@"\n)',
        'API_KEY = """@"""',
        'api_key: str = field(default="@", repr=False)',
        'api_key: str = Field("@")',
        'parser.add_argument("--api-key", type=str, default="@", help="the key")',
        '+add_argument(\n+    "--token", "-t",\n+    help="it\'s (a)",\n+    default="@",\n+)',
        'flags.DEFINE_string("wandb_key", "@", "help")',
        'value = os.environ.get("HF_TOKEN", "@")',
        'os.environ.setdefault(\n    "HF_TOKEN",\n    "@",\n)',
        'token = os.getenv("NAME") or "@"',
        'if password == "@":',
        '["train.py", "--hub-token", "@"]',
        'const API_KEY: &str = "@";',
        "echo ${HF_TOKEN:-@}",
        "password:     @",
        'get(url, auth=(user, "@"))',
        'auth = HTTPBasicAuth(user, "@")',
        'api_key = ["@", "@"]',
    ],
)
def test_secrets_in_source_code(source, secret):
    clean = redaction.redact(source.replace("@", secret))
    assert re.sub(r"<redacted-\w+>", "@", clean) == source
    assert redaction.redact(clean) == clean


def test_a_line_quoted_alone_is_redacted_by_what_its_file_says():
    redaction.learn_from_source(f'add(\n"--token",\ndefault="{SECRET}")\nTOKEN = "observation"')
    assert redaction.redact(f'default="{SECRET}" observation') == 'default="${token}" observation'


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("METRIC_KEY", "charts/episodic_return"),
        ("METRIC_KEY", "mean-return"),
        ("PLOT_KEY", "Reward / Total reward (mean)"),
        ("TASK_KEY", "BreakoutNoFrameskip-v4"),
        ("X_KEY", "global_step"),
    ],
)
def test_a_variable_that_names_a_result_is_no_secret(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redaction.redacted({name: value, "metric": value}) == {name: value, "metric": value}


def test_a_push_from_another_shell_knows_the_secrets_of_the_launch(project):
    secret = 'made"up-\u00e9-0123456789'
    project.hook(
        "import json, sys\n"
        "folder, secret = Path(os.environ['CURVEDIFF_RUN_DIR']), os.environ['HUB_TOKEN']\n"
        "(folder / 'config.json').write_text(json.dumps({'argv': ['-t', secret]}))\n"
        "(folder / 'model.pt').write_text(secret)"
    )
    project.launch("--env-ids", "A", "--num-seeds", 1, env=os.environ | {"HUB_TOKEN": secret})
    assert "model.pt holds a secret" in curvediff("push", "../remote", "--artifacts")
    (archive,) = map(zipfile.ZipFile, Path("../remote").rglob("*.zip"))
    assert json.loads(archive.read("config.json")) == {"argv": ["-t", "${HUB_TOKEN}"]}
    assert not any(b"0123456789" in archive.read(name) for name in archive.namelist())
    (stored,) = project.store.root.glob("runs/*/model.pt")
    assert stored.read_text() == secret


@pytest.mark.parametrize(
    "text",
    [
        *('api_key: str = os.environ["OPENAI_API_KEY"]', 'token = tokenizer("hello world")'),
        *('add_argument("--token", help="for the hub")', '"step","token","charts/return"'),
        *('{"token": null, "name": "ppo"}', 'pad_token: str = "[PAD]"', 'x = data.get("key", "a")'),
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
    output = curvediff("check", "--base", "main", "--out", "out", expect=4, env=env)
    files = [*Path("out").iterdir(), *project.store.root.glob("runs/*/manifest.json")]
    files += project.store.root.glob("blobs/*")
    public = output + "".join(file.read_text(errors="replace") for file in files).replace("\\", "")
    assert [place for place, secret in secrets.items() if secret in public] == []
    differences = json.loads(Path("out/report.json").read_text())["differences"]
    assert ("max_tokens", "100", "50") in [
        (d["name"], d["before"], d["after"]) for d in differences
    ]

"""The manual's examples and links, found by parsing its pages."""

import argparse
import importlib
import re
import shlex
import shutil
import subprocess
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest
import tomllib
import yaml
from markdown_it import MarkdownIt

from harness.base.keys import validated
from harness.base.suite import Suite
from harness.base.suite_file import load_suite
from harness.cli import COMMANDS, parse
from tests.harness.conftest import project, this_checkout  # noqa: F401
from tests.harness.project import TRAINER, curvediff, git
from tests.needs import need

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("reports/*/README.md")]),
]
TOKENS = {page: MarkdownIt("commonmark").enable("table").parse(page.read_text()) for page in PAGES}


class Example(NamedTuple):
    page: Path
    line: int
    text: str
    saved_as: str | None  # if the words before it end in a file's name, as in "`train.py`:"

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def examples(language):
    found = []
    for page, tokens in TOKENS.items():
        words = ""
        for token in tokens:
            if token.type == "fence" and token.info == language:
                name = re.search(r"`([\w.]+\.py)`:$", words)
                found.append(Example(page, token.map[0] + 1, token.content, name and name[1]))
            words = token.content if token.type == "inline" else words
    return found


def spans(page, *kinds):
    return [s for token in TOKENS[page] for s in token.children or () if s.type in kinds]


def curvediff_lines(script):
    """The arguments of each line that starts curvediff."""
    for line in script.replace("\\\n", " ").splitlines():
        words = dropwhile(re.compile(r"\w+=").match, shlex.split(line, comments=True))
        words = list(takewhile(lambda word: word not in ("|", "||", "&&", "&", ">"), words))
        if words[:1] == ["curvediff"]:
            yield words[1:]


def each(values):
    return pytest.mark.parametrize("example", values, ids=str)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each(examples("toml"))
def test_toml_is_a_suite_or_part_of_one(example):
    suite = validated(Suite, tomllib.loads(example.text), str)
    if suite.env_ids and (suite.command or suite.commands):
        Path("suite.toml").write_text(example.text)
        load_suite(Path("suite.toml"))


@each(examples("sh"))
def test_command_lines_parse(example):
    for arguments in curvediff_lines(example.text):
        try:
            parse(arguments)
        except SystemExit as exit_:
            assert exit_.code == 0, arguments  # --help


@each_page
def test_commands_in_the_text_have_the_flags_that_it_gives_them(page):
    for span in spans(page, "code_inline"):
        words = span.content.removeprefix("curvediff ").split()
        if span.content.startswith("curvediff ") and words[0].islower() and words[0].isalpha():
            assert words[0] in COMMANDS, span.content
        if words and words[0] in COMMANDS:
            parser = argparse.ArgumentParser()
            module = importlib.import_module(f"harness.cli.{COMMANDS[words[0]][0]}")
            getattr(module, f"add_{words[0]}_arguments")(parser)
            flags = {word.partition("=")[0] for word in words if word.startswith("--")}
            assert flags <= parser._option_string_actions.keys(), span.content


def test_python_examples_run(project):  # noqa: F811
    """In a repository whose suite.toml has runs, as tags and as folders of logs."""
    for tag, folder in (("before", "old-runs"), ("after", "new-runs")):
        project.launch("--tag", tag)
        for run in project.store.tagged(tag):
            place = Path(folder, run.spec.env_id, f"seed_{run.seed}")
            place.mkdir(parents=True)
            shutil.copy(project.store.folder(run.id) / "metrics.csv", place)
    Path(".git/info/exclude").write_text("*-runs/\n")
    project.edit(LEVEL="100  # a harmless change")

    names = {page: {} for page in PAGES}  # a page's examples build on each other
    for example in examples("python"):
        if not example.saved_as:
            source = "\n" * example.line + example.text
            exec(compile(source, example.page, "exec"), names[example.page])
    for defined in names.values():
        for name in filter(re.compile("test_").match, defined):
            defined[name]()


@each([example for example in examples("python") if example.saved_as])
def test_example_scripts_train_with_their_pages_command(example, project, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads spin when other tests have the cores
    Path(example.saved_as).write_text(example.text.replace("10_000", "1"))  # one rollout
    scripts = (script.text for script in examples("sh") if script.page == example.page)
    lines = (line for script in scripts for line in curvediff_lines(script))
    line = next(line for line in lines if example.saved_as in shlex.join(line))
    Path("suite.toml").unlink()
    curvediff(*line, *(["--num-seeds", 1] if line[0] == "launch" else []))


def anchors(page):
    """As GitHub makes them."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for span in spans(page, "link_open", "image"):
        link = unquote(span.attrs.get("href") or span.attrs["src"])
        path, _, anchor = link.partition("#")
        if "://" not in link:
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readmes_way_in(project):  # noqa: F811
    scripts = (script.text for script in examples("sh") if script.page.parent == ROOT)
    lines = [line for script in scripts for line in curvediff_lines(script)]
    init, baseline, check = lines[-3:]
    assert [init[0], baseline[0], check[0]] == ["init", "baseline", "check"]
    script = Path(next(word for word in parse(init).command.split() if word.endswith(".py")))
    script.parent.mkdir(exist_ok=True)
    script.write_text(TRAINER.replace("parse_args()", "parse_known_args()[0]"))
    Path("suite.toml").unlink()
    project.commit("a project that has never met curvediff")

    curvediff(*init)
    assert "1 already done" in curvediff(*baseline, "--num-seeds", 5)
    git("switch", "-qc", "feature")
    script.write_text(script.read_text().replace("STREAM = 0", "STREAM = 1"))
    said = curvediff(*check)
    assert "pass" in said.lower()
    assert "Throughput" not in said  # the baseline was timed on another day
    script.write_text(script.read_text().replace("LEVEL = 100", "LEVEL = 50"))
    assert "regression" in curvediff(*check, expect=1).lower()


@each(examples("yaml"))
def test_workflows_are_valid_and_give_our_actions_only_their_own_inputs(example):
    steps = (step for job in yaml.safe_load(example.text)["jobs"].values() for step in job["steps"])
    for step in steps:
        if ours := re.fullmatch("OWNER/curvediff/(.*)@main", step.get("uses", "")):
            action = yaml.safe_load((ROOT / ours[1] / "action.yml").read_text())
            assert step.get("with", {}).keys() <= action["inputs"].keys()
    need(shutil.which("actionlint"), "actionlint")
    Path("workflow.yml").write_text(example.text)
    subprocess.run(["actionlint", "workflow.yml"], check=True)

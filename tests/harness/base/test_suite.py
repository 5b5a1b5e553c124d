from pathlib import Path

import pytest

from harness import UserError
from harness.base.suite_file import load_suite

BASIC = 'command = "python a.py"\nenv_ids = ["A", "B"]\n'


def suite(text, **flags):
    Path("suite.toml").write_text(text)
    return load_suite(Path("suite.toml"), flags)


def test_flags_override_the_file():
    loaded = suite(
        "\ufeff" + BASIC + "num_seeds = 5\n[slurm]\ncpus = 2",
        num_seeds=2,
        slurm_time="5",
        margin=None,
    )
    assert (list(loaded.seeds), loaded.slurm.cpus, loaded.slurm.time) == ([1, 2], 2, "5")


def test_arguments_are_appended_or_filled_in_as_single_words():
    assert suite(BASIC + "[extra_args]\nB = \"--x 'a b'\"").cases()["B"].argv(2, "") == [
        "python",
        "a.py",
        "--x",
        "a b",
        "--env-id",
        "B",
        "--seed",
        "2",
    ]
    filled = suite(
        BASIC, command="a --e={env_id} {seed} {run_dir}/x '{\"k\": 1}'", env_ids=["$(x) y"]
    )
    assert filled.cases()["$(x) y"].argv(2, "/r d") == [
        "a",
        "--e=$(x) y",
        "2",
        "/r d/x",
        '{"k": 1}',
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASIC + "num_seed = 3", "Did you mean `num_seeds`"),
        (BASIC + "[slurm]\npartiton = 'a'", "Did you mean `partition`"),
        (BASIC + "num_seeds = 0", "1 or more, not 0"),
        (BASIC + "num_seeds = 1000000", "the limit is 100,000"),
        (BASIC + "margin = 10", "0.1 is 10%"),
        (BASIC + "[score_ranges]\nA = [5, 1]", r"\[lowest, highest\]"),
        (BASIC + "[score_ranges]\na = [1, 5]", "Did you mean 'A'"),
        ('command = "a"\nenv_ids = "A"', "must be a list"),
        (BASIC + "[commands]\na = 'b'", r"both `command` and \[commands\]"),
        (BASIC + "watch = ['a']", "Did you mean 'A'"),
        (BASIC + "[metrics]\nloss = { gaol = 'min' }", "`metrics.loss.gaol`.*mean `goal`"),
        (BASIC + "[metrics]\nloss = { goal = 'low' }", '"max" or "min", not .low'),
        (BASIC + "[metrics]\nloss = 'min'", "must be a table such as"),
        ("[commands]\na = { metric = 'b' }", "`commands.a` needs the key `command`"),
        ("[commands]\na = 'b'", "Pass --env-ids"),
        ("[commands]\n'a/b' = 'c'", "no spaces or slashes"),
        ("env_ids = ['A']\n[commands]\na = 'b'\ngate = 'suite'", "above the first"),
        ('env_ids = ["A"]', "Pass --command"),
        ("command = a", "not valid TOML"),
        ('command = "a {run_dir} {env_id}"\nenv_ids = ["A"]', r"lacks \{seed\}"),
        ('command = "a && b"\nenv_ids = ["A"]', "without a shell"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UserError, match=message):
        suite(text)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("benchmark/*.toml")), ids=lambda p: p.name
)
def test_our_suites_load(path):
    assert all("single_file_algos." in case.command for case in load_suite(path).cases().values())

"""[accept]: a drop that a change states, with its reason."""

from pathlib import Path

import pytest

from harness.base.errors import UserError
from harness.base.metrics import Metric
from harness.base.suite import Acceptance, Policy
from harness.base.suite_file import load_suite
from harness.judging.sides import judge
from harness.report.sentences import overall_sentence
from tests.harness.made_up import RETURN, side, spread
from tests.harness.project import curvediff, git, report

LOSS, SPEED = Metric(key="loss", goal="min"), Metric(key="speed")
SUITE = 'command = "python train.py"\nenv_ids = ["A"]\n'


@pytest.mark.parametrize(
    ("after", "keys", "options", "verdict"),
    [
        ((70, 100), ["A"], {}, "pass"),
        ((100, 100), ["A"], {}, "pass"),  # what is left unused is no improvement
        ((66, 100), ["A"], {}, "regression"),
        ((70, 100), ["B"], {}, "regression"),
        ((70, 70), ["A", "B"], {}, "pass"),
        ((70, 100), ["A"], {"gate": "suite"}, "pass"),
        ((100, 85), ["A"], {"gate": "suite"}, "regression"),  # nor can another case use it
        ((70, 100), ["A"], {"deviation": 20}, "inconclusive"),
        ((130, 100), ["A"], {"metrics": (LOSS,)}, "pass"),
        ((140, 100), ["A"], {"metrics": (LOSS,)}, "regression"),
        ((70, 100), ["A"], {"metrics": (RETURN, SPEED)}, "regression"),
        ((70, 100), ["A", "A (speed)"], {"metrics": (RETURN, SPEED)}, "pass"),
    ],
)
def test_only_a_drop_beyond_the_stated_one_counts(after, keys, options, verdict):
    metrics, deviation = options.get("metrics", (RETURN,)), options.get("deviation", 1)
    sides = (
        side({"A": spread(a, deviation, 8, shift), "B": spread(b, 1, 8, shift)}, metrics)
        for shift, (a, b) in enumerate([(100, 100), after])
    )
    accepted = dict.fromkeys(keys, Acceptance(drop=0.3, reason="Why"))
    assert (
        judge(*sides, Policy(gate=options.get("gate", "each"), accepted=accepted)).verdict
        == verdict
    )


def test_the_sentence_rules_out_only_what_lies_beyond_the_accepted_drop():
    sides = (side({env: spread(level, 1, 8) for env in "AB"}) for level in (100, 75))
    accepted = dict.fromkeys("AB", Acceptance(drop=0.3, reason="Why"))
    sentence = overall_sentence(judge(*sides, Policy(accepted=accepted)))
    assert sentence.endswith("A further drop of 10% or more is ruled out on both environments.")


def test_an_entry_counts_only_for_the_change_that_adds_or_edits_it(project):
    def check(suite="suite.toml", expect=0):
        curvediff("check", suite, "--out", "out", "--max-seeds", 3, expect=expect)
        return report()

    entry = '[accept]\nA = { drop = 0.7, reason = "Removes a leak" }\n'
    Path("suite.toml").write_text(SUITE + entry)
    project.edit(LEVEL=32)
    assert 'a drop of 70% on A ("Removes a leak")' in check()["sentence"]
    assert report()["accepted"] == {"A": {"drop": 0.7, "reason": "Removes a leak"}}

    project.commit("accepted")
    project.edit(LEVEL=16)
    assert check(expect=1)["accepted"] == {}
    git("mv", "suite.toml", "moved.toml")
    assert any("does not count for A" in note for note in check("moved.toml", expect=1)["notes"])
    Path("moved.toml").write_text(SUITE + entry.replace("0.7", "0.55"))
    check("moved.toml")


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("A = { drop = 0.3 }", "needs the key `reason`"),
        ('A = { drop = 30, reason = "Why" }', "0.1 is 10%"),
        ('a = { drop = 0.3, reason = "Why" }', "Did you mean 'A'"),
        ("A = 0.3", "must be a table"),
    ],
)
def test_a_bad_entry_is_explained(entry, said):
    Path("suite.toml").write_text(f"{SUITE}[accept]\n{entry}")
    with pytest.raises(UserError, match=said):
        load_suite(Path("suite.toml"))

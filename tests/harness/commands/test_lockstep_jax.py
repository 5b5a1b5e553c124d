"""`check --expect same` on JAX, where the env is inside compiled code."""

import importlib.util
from pathlib import Path

import pytest

from tests.harness.commands.test_lockstep import SAME, check
from tests.harness.probe.test_jax import JAX_LEARNER, LATE_BUG, REORDERED
from tests.harness.probe.test_lockstep import edited
from tests.harness.project import report
from tests.needs import need

pytestmark = pytest.mark.slow


def jax_learner(project, *edits, before=()):
    need(importlib.util.find_spec("optax"), "JAX and optax")
    Path("train.py").write_text(source := edited(JAX_LEARNER, before))
    Path("suite.toml").write_text('command = "python train.py"\nenv_ids = ["A"]\n')
    project.commit("a learner")
    Path("train.py").write_text(edited(source, edits))


def test_rounding_passes_a_plain_check(project):
    logs_weights = "rewards.mean()\n", "actor[0]['kernel'].sum()\n"
    jax_learner(project, REORDERED, before=[logs_weights])
    check("--max-seeds", "1")
    computation = report()["computation"]
    assert (computation["status"], computation["updates"]) == ("rounding", 80)


def test_a_late_bug_is_changed_and_its_line_is_confirmed(project):
    jax_learner(project, REORDERED, LATE_BUG)
    check(*SAME, "--max-seeds", "1", expect=5)
    first = report()["computation"]["first_difference"]
    line = Path("train.py").read_text().splitlines()[int(first["where"].split(":")[1]) - 1]
    assert first["confirmed"] and "update >= 15" in line
    assert first["parameters"] == ["params['kernel']"]


def test_an_action_that_rounding_flips_is_inconclusive(project):
    # At one update, the choice in one env hangs on the last bit of a weight.
    last_bit = "jax.lax.bitcast_convert_type(actor['kernel'][0, 0]{}, jnp.int32) % 2"
    tie = (
        "    actions = actions.at[0].set(jnp.where(update % 4 == 0, {}, actions[0]))\n    rewards ="
    )
    before = [("    rewards =", tie.format(last_bit.format("")))]
    jax_learner(project, (last_bit.format(""), last_bit.format(" * (1 + 2**-23)")), before=before)
    check(*SAME, "--max-seeds", "1", expect=3)
    assert "rounding may have flipped an action" in report()["sentence"]

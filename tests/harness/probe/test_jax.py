"""What lockstep finds in JAX. Only the forked sides import it, as it does not survive a fork."""

import importlib.util
from pathlib import Path

import pytest

from tests.harness.probe.test_lockstep import edited, follow
from tests.needs import need

pytestmark = pytest.mark.slow

JAX_LEARNER = (Path(__file__).parents[1] / "jax_learner.py").read_text()
REORDERED = (
    "(advantages - advantages.mean()) / advantages.std()",
    "advantages / advantages.std() - advantages.mean() / advantages.std()",
)
LATE_BUG = "obs, rewards)\n    actor =", "obs, rewards * (1 + (update >= 15)))\n    actor ="
RUN = "jax.jit(train)(jax.random.key(seed))"
SCAN = "jax.lax.scan(step, start(key), jnp.arange(1, UPDATES + 1))[1]"
TWO_KEYS = "(jax.random.split(jax.random.key(seed)))"
TWO_DEVICES = "import optax\n", "import optax\njax.config.update('jax_num_cpu_devices', 2)\n"
FORMS = {
    "scan": [],
    "fori_loop": [
        (SCAN, "jax.lax.fori_loop(1, UPDATES + 1, lambda u, s: step(s, u)[0], start(key))[2][0]")
    ],
    "eager": [
        (RUN, "train(jax.random.key(seed))"),
        (f"return {SCAN}", "s = start(key)\n    for u in range(1, UPDATES + 1):\n"
         "        s = step(s, u)[0]\n    return s[2][0]"),
    ],
    "vmap": [(RUN, f"jax.jit(jax.vmap(train)){TWO_KEYS}[0]")],
    "pmap": [
        TWO_DEVICES,
        (RUN, f"jax.pmap(train, 'devices'){TWO_KEYS}[0]"),
        ("optimizer.update(gradient,", "optimizer.update(jax.lax.pmean(gradient, 'devices'),"),
    ],
}  # fmt: skip


@pytest.fixture(autouse=True)
def needs_jax():
    need(importlib.util.find_spec("optax"), "JAX and optax")


@pytest.mark.parametrize("form", FORMS)
def test_rounding_passes_until_a_late_bug_in_one_optimizer(form):
    result = follow(REORDERED, LATE_BUG, source=edited(JAX_LEARNER, FORMS[form]))
    first = result.difference
    assert (first.update in (29, 30), first.quantity, first.doubt) == (True, "gradient", None)
    assert first.tensor_names[0].startswith("params['kernel']")
    assert len(first.tensor_names) == (2 if form in ("vmap", "pmap") else 1)
    assert 0 < max(point.sizes.get("gradient", 0) for point in result.trail[:28]) < 1e-4


def test_renamed_weights_and_swapped_optimizers_are_still_counterparts():
    actor = "    actor = apply(actor_optimizer, actor, actor_moments, actor_gradient)\n"
    swap = (actor, ""), ("    next_obs =", f"{actor}    next_obs =")
    source = edited(JAX_LEARNER, FORMS["eager"])
    result = follow(REORDERED, *swap, ('"bias"', '"offset"'), source=source)
    assert (result.difference, result.updates, result.may_hide_envs) == (None, 80, True)


@pytest.mark.parametrize(
    ("edit", "quantity", "name"),
    [
        (("optax.adam(0.05)\nUP", "optax.adam(0.051)\nUP"), "update", "params['kernel']"),
        (("jnp.zeros(2)", "jnp.ones(2)"), "initial weights", "params['bias']"),
        (("updates), moments", "updates), optimizer.init(weights)"), "update", "params["),
    ],
)
def test_a_change_that_leaves_the_gradient_alone_is_seen(edit, quantity, name):
    first = follow(edit, source=JAX_LEARNER).difference
    assert (first.quantity, first.tensor_names[0][: len(name)]) == (quantity, name)


def test_each_part_of_a_partitioned_optimizer_is_followed():
    parts = "{'kernel': optax.adam(0.05), 'bias': optax.sgd(0.1)}"
    labels = "{'kernel': 'kernel', 'bias': 'bias'}"
    actor_optimizer = "optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.05))"
    source = edited(JAX_LEARNER, [(actor_optimizer, f"optax.multi_transform({parts}, {labels})")])
    first = follow(REORDERED, ("sgd(0.1)", "sgd(0.2)"), source=source).difference
    assert (first.quantity, first.tensor_names) == ("update", ["params['bias']"])


def test_a_meta_learner_can_still_differentiate_through_its_updates():
    meta = "jax.grad(lambda x: step((*start(key)[:2], x, key), 1)[0][1][0]['kernel'].sum())"
    source = edited(JAX_LEARNER, [("optax.adam(0.05)\nUP", "optax.sgd(0.05)\nUP")])
    source += f"key = jax.random.key(0)\nassert {meta}(start(key)[2]).any()\n"
    assert follow(REORDERED, source=source).difference is None


def test_updates_that_are_applied_by_hand_are_refused():
    by_hand = "optax.apply_updates(weights, updates)", "jax.tree.map(jnp.add, weights, updates)"
    source = edited(JAX_LEARNER, [by_hand, ("UPDATES = 40", "UPDATES = 5")])
    assert "not applied with optax.apply_updates" in follow(REORDERED, source=source)

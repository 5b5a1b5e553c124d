"""What lockstep finds, with both sides forked from a process that has loaded torch already."""

import importlib.util
import marshal
import os
import re
import sys
import traceback
from pathlib import Path

import gymnasium  # noqa: F401
import pytest
import torch._dynamo  # which the first optimizer would import

from harness.judging.computation import LIMITS
from harness.probe import lockstep
from tests.needs import need

LEARNER = (Path(__file__).parents[1] / "learner.py").read_text()
STANDARDIZE = "(advantages - advantages.mean()) / advantages.std()"
REORDERED = STANDARDIZE, "advantages / advantages.std() - advantages.mean() / advantages.std()"
RESCALED = "actor(obs[t]).detach()", "actor(obs[t] * 3 / 3).detach() * 7 / 7"
STEP, PARAMETERS = "    optimizer.step()\n", "[*actor.parameters(), *critic.parameters()]"


def edited(source, edits):
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    return source


def be_a_side(role, source, **settings):
    plan = dict(limits=dict(LIMITS), updates=None, nudges=False, patience=None) | settings
    lockstep.install(plan | dict(role=role, folder=role, channel="."), [])
    lockstep.watch_optimizers(sys.modules["torch.optim.optimizer"])
    for module in lockstep.ENV_CLASSES.keys() & sys.modules.keys():
        lockstep.watch_envs(getattr(sys.modules[module], lockstep.ENV_CLASSES[module]))
    sys.argv, os.environ["CURVEDIFF_RUN_DIR"] = ["learner.py"], role
    exec(compile(source, "learner.py", "exec"), {"__name__": "learner"})


def follow(*edits, source=LEARNER, **settings):
    """The head's findings, or why a side gave up."""
    ends, children = {"base": [], "head": []}, []
    for reader, writer in (("base", "head"), ("head", "base")):
        Path(reader).mkdir()
        os.mkfifo(f"to-{reader}")
        ends[reader].append(os.open(f"to-{reader}", os.O_RDONLY | os.O_NONBLOCK))
        ends[writer].append(os.open(f"to-{reader}", os.O_WRONLY))
    for role, text in (("base", source), ("head", edited(source, edits))):
        own = ends.pop(role)
        if not (pid := os.fork()):
            status = 0
            try:
                list(map(os.close, ends.get("head", ())))
                be_a_side(role, text, **settings)
            except Exception:
                status = traceback.print_exc() or 1
            finally:
                os._exit(status)
        list(map(os.close, own))
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    left = [*Path().glob("*/.gave-up"), Path("head/.findings")]
    return marshal.loads(left[0].read_bytes())


def test_the_same_script_is_exact_to_the_end():
    found = follow(("returns", "targets"))
    assert (found["is_exact"], found["updates"], found["env_steps"]) == (True, 24, 480)


@pytest.mark.parametrize(
    "edits",
    [
        [REORDERED],
        [RESCALED],
        [("lr=0.01", "lr=0.01, fused=True")],
        [(PARAMETERS, "[*critic.parameters(), *actor.parameters()]"), REORDERED],
        [("    loss.backward()", "    (loss / 3).backward(retain_graph=True)\n" * 3)],
        [("    loss.backward()", "    (loss + 5).backward()")],
        [(STEP, "    actor[0].weight.grad *= 1 + 1e-2 * (update == 9)\n" + STEP), REORDERED],
    ],
    ids=["sum", "actions", "fused", "order", "accumulated", "constant", "one spike"],
)
def test_rounding_does_not_grow(edits):
    found = follow(*edits)
    assert (found["difference"], found["is_exact"], found["updates"]) == (None, False, 24)


@pytest.mark.parametrize(
    ("edit", "update", "quantity"),
    [
        (("args.gamma *", "0.899 *"), 1, "loss"),
        (("args.gamma *", "(args.gamma if update != 17 else 0.8) *"), 17, "loss"),
        # The value loss is thousands of times as large as what this changes.
        (("advantages.std()", "advantages.std(correction=0)"), 1, "(loss|gradient)"),
        ((STEP, "    nn.utils.clip_grad_norm_(actor.parameters(), 0.01)\n" + STEP), 1, "gradient"),
        (("lr=0.01", "lr=0.0101"), 1, "update"),
        (("optim.Adam(", "optim.AdamW("), 1, "update"),
        ((STEP, STEP + "    critic[0].bias.data *= 1 - 0.1 * (update == 5)\n"), 6, "weights"),
        (
            ("next_obs = envs.reset", "critic[2].bias.data += 1\nnext_obs = envs.reset"),
            1,
            "initial",
        ),
        (("+ torch.randn(2, 1)", "+ torch.randn(2, 1) * 1.01"), 1, "actions"),
        (('"sync")', '"sync", g=9.8)'), 1, "observations"),
        (("range(1, 25)", "range(1, 20)"), 20, "number of env steps"),
        (("range(1, 25)", "range(1, 30)"), 25, "number of env steps"),
        ((STEP, STEP + "    optimizer.step() if update == 3 else None\n"), 4, "number of env"),
        ((PARAMETERS, "actor.parameters()"), 1, "number of parameters"),
        (("    loss.backward()", "    (loss / (update != 4)).backward()"), 4, "loss"),
    ],
)
@pytest.mark.parametrize("beside", [[], [RESCALED]], ids=["alone", "amid rounding"])
def test_the_first_difference_is_found(edit, update, quantity, beside):
    first = follow(edit, *beside)["difference"]
    assert (first["update"], first["doubt"]) == (update, None)
    assert re.match(quantity, first["quantity"])


def test_one_gradient_that_stands_out_counts_where_all_else_was_exact():
    spike = "    actor[0].weight.grad *= 1 + 1e-2 * (update == 9)\n"
    first = follow((STEP, spike + STEP))["difference"]
    assert (first["update"], first["size"]) == (9, pytest.approx(1e-2, rel=0.7))


def test_what_is_too_small_for_one_update_adds_up():
    source = edited(LEARNER, [("lr=0.01", "lr=1e-6, weight_decay=0"), ("Adam(", "AdamW(")])
    first = follow(("weight_decay=0", "weight_decay=0.1"), source=source)["difference"]
    assert first["quantity"] == "drift"


AVERAGE = "old.data.mul_(0.995).add_(new.data, alpha=0.005)"
WITH_TARGET = edited(
    LEARNER + "torch.save(target.state_dict(), Path(os.environ['CURVEDIFF_RUN_DIR'], 'target'))",
    [
        (
            "next_obs = envs.reset",
            "target = __import__('copy').deepcopy(critic)\nnext_obs = envs.reset",
        ),
        ("rewards.clone()", "rewards + target(obs).squeeze(2).detach()"),
        (
            STEP,
            f"    for old, new in zip(target.parameters(), critic.parameters()): {AVERAGE}\n{STEP}",
        ),
    ],
)


def test_rounding_does_not_add_up_in_a_target_network():
    found = follow((AVERAGE, "old.data.lerp_(new.data, 0.005)"), REORDERED, source=WITH_TARGET)
    assert (found["difference"], found["is_exact"]) == (None, False)
    torch.testing.assert_close(torch.load("head/target"), torch.load("base/target"), atol=0, rtol=0)


def test_another_rate_of_a_target_network_is_not_handed_over():
    found = follow((AVERAGE, "old.data.lerp_(new.data, 0.0055)"), REORDERED, source=WITH_TARGET)
    assert found["difference"]["quantity"] in ("loss", "gradient")


def test_the_variables_are_those_of_the_update_that_differs():
    first = follow(("default=0.9", "default=0.8"))["difference"]
    assert first["differing"].keys() >= {"args.gamma", "returns", "advantages", "loss"}
    assert first["differing"]["args.gamma"] == (0.9, 0.8)
    assert {"obs", "actions", "rewards", "values", "actor"} <= set(first["agreeing"])


def test_a_wrapper_s_rewards_are_compared_and_envs_may_be_in_subprocesses():
    wrapped = '"async")\nenvs = gym.wrappers.vector.NormalizeReward(envs, args.gamma)'
    source = edited(LEARNER, [('"sync")', wrapped)])
    first = follow(("envs, args.gamma", "envs, 0.5"), source=source)["difference"]
    assert (first["update"], first["env_step"], first["quantity"]) == (1, 4, "rewards")
    assert {"rewards", "returns"} <= first["differing"].keys()
    assert "obs" in first["agreeing"]


def test_envpool_is_given_the_base_s_actions():
    need(importlib.util.find_spec("envpool"), "EnvPool")
    pool = 'envs = __import__("envpool").make_gymnasium(args.env_id, num_envs=2, seed=1)\n# '
    edits = [("envs = gym.", pool), ("reset(seed=args.seed)", "reset()")]
    found = follow(RESCALED, source=edited(LEARNER, edits))
    sizes = [point[2] for point in found["trail"]]
    assert (found["difference"], found["env_steps"]) == (None, 480)
    assert any("actions" in s for s in sizes)
    assert not any("observations" in s for s in sizes)


def test_several_optimizers_take_turns():
    two = "other = torch.optim.SGD(critic.parameters(), lr=1e-3)\nnext_obs = envs.reset"
    edits = [(PARAMETERS, "actor.parameters()"), ("next_obs = envs.reset", two)]
    source = edited(LEARNER, [*edits, (STEP, STEP + "    other.step()\n    other.zero_grad()\n")])
    first = follow(("lr=1e-3", "lr=2e-3"), source=source)["difference"]
    assert (first["update"], first["quantity"]) == (2, "update")


def test_a_compiled_update_is_followed():
    compiled = "    torch.compile(lambda: optimizer.step(), backend='eager')()\n"
    found = follow((STEP, compiled), updates=5)
    assert (found["difference"], found["updates"]) == (None, 5)


def test_a_nudged_script_shows_its_own_rounding():
    found = follow(nudges=True)
    assert not found["difference"]
    assert 1e-8 < max(point[2].get("gradient", 0) for point in found["trail"]) < 1e-4


def test_the_trail_stays_short_and_keeps_its_peaks(monkeypatch):
    monkeypatch.setattr(lockstep, "TRAIL_POINTS", 4)
    spike = "    actor[0].weight.grad *= 1 + 1e-2 * (update == 10)\n"
    trail = follow((STEP, spike + STEP), REORDERED)["trail"]
    assert [point[0] for point in trail] == [1, 5, 9, 13, 17, 21]
    assert [point[0] for point in trail if point[2]["gradient"] > 1e-3] == [9]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("envs = gym", "os.environ['WORLD_SIZE'] = '2'\nenvs = gym"), "several ranks"),
        (
            (STEP, "    thread = __import__('threading').Thread(target=optimizer.step)\n"
             "    thread.start(), thread.join()\n"),
            "several processes or threads",
        ),
    ],
)  # fmt: skip
def test_it_says_what_it_cannot_follow(edit, reason):
    assert reason in follow(edit)

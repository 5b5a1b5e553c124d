"""What lockstep finds, with both sides forked from a process that has loaded torch already."""

import atexit
import importlib.util
import os
import re
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import gymnasium  # noqa: F401
import pytest
import torch._dynamo  # which the first optimizer would import

from harness.probe import lockstep
from harness.probe.lockstep import recorder
from harness.probe.lockstep.comparator import LIMITS
from harness.probe.lockstep.protocol import ENDING_FILE, Plan
from harness.running.pair_supervisor import ROLES, read_statuses, was_stopped_by_lockstep
from tests.needs import need

pytestmark = pytest.mark.slow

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


def run_side(role, source, plan):
    """Run a script under the probe, in a forked child."""
    folder, status = Path(role).resolve(), 0
    try:
        atexit._clear()
        settings = dict(role=role, folder=str(folder), channel="channel", plan=asdict(plan))
        lockstep.install(settings, [])
        sys.argv, os.environ["CURVEDIFF_RUN_DIR"] = ["learner.py"], role
        sys.modules["__main__"] = script = type(sys)("__main__")
        exec(compile(source, "learner.py", "exec"), vars(script))
    except Exception:  # JAX turns lockstep's own exit into an error
        status = 0 if was_stopped_by_lockstep(folder) else traceback.print_exc() or 1
    finally:
        atexit._run_exitfuncs()
        (folder / ENDING_FILE).touch()
        os._exit(status)


def follow(*edits, source=LEARNER, limits=LIMITS, **plan):
    """Return the head's measurements, or why a side gave up."""
    children = []
    for name in (*ROLES, "channel"):
        Path(name).mkdir()
    for role, text in zip(ROLES, (source, edited(source, edits)), strict=True):
        if not (pid := os.fork()):
            run_side(role, text, Plan(limits, **plan))
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    statuses = [status for role in ROLES for status in read_statuses(Path(role))]
    obstacles = [status.obstacle for status in statuses if status.obstacle]
    return obstacles[0] if obstacles else statuses[-1].measurements


def test_the_same_script_is_exact_to_the_end():
    result = follow(("returns", "targets"))
    assert (result.is_exact, result.updates, result.env_steps) == (True, 24, 480)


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
    result = follow(*edits)
    assert (result.difference, result.is_exact, result.updates) == (None, False, 24)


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
        ((STEP, STEP + "    optimizer.step() if update == 3 else None\n"), 4, "loss|gradient"),
        ((PARAMETERS, "actor.parameters()"), 1, "number of parameters"),
        (("    loss.backward()", "    (loss / (update != 4)).backward()"), 4, "loss"),
    ],
)
@pytest.mark.parametrize("beside", [[], [RESCALED]], ids=["alone", "amid rounding"])
def test_the_first_difference_is_found(edit, update, quantity, beside):
    first = follow(edit, *beside).difference
    assert (first.update, first.doubt) == (update, None)
    assert re.match(quantity, first.quantity)


def test_one_gradient_that_stands_out_counts_where_all_else_was_exact():
    spike = "    actor[0].weight.grad *= 1 + 1e-2 * (update == 9)\n"
    first = follow((STEP, spike + STEP)).difference
    assert (first.update, first.size) == (9, pytest.approx(1e-2, rel=0.7))


def test_what_is_too_small_for_one_update_adds_up():
    source = edited(LEARNER, [("lr=0.01", "lr=1e-6, weight_decay=0"), ("Adam(", "AdamW(")])
    first = follow(("weight_decay=0", "weight_decay=0.1"), source=source).difference
    assert first.quantity == "drift"


AVERAGE = "old.data.mul_(0.995).add_(new.data, alpha=0.005)"
WITH_TARGET = edited(
    LEARNER,
    [
        (
            "    returns = ",
            "    path = Path(os.environ['CURVEDIFF_RUN_DIR'], f'target-{update}')\n"
            "    torch.save(target.state_dict(), path)\n    returns = ",
        ),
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
    result = follow((AVERAGE, "old.data.lerp_(new.data, 0.005)"), REORDERED, source=WITH_TARGET)
    assert (result.difference, result.is_exact) == (None, False)
    base, head = (torch.load(f"{role}/target-22") for role in ROLES)
    torch.testing.assert_close(head, base, atol=0, rtol=0)


def test_another_rate_of_a_target_network_is_not_handed_over():
    result = follow((AVERAGE, "old.data.lerp_(new.data, 0.0055)"), REORDERED, source=WITH_TARGET)
    assert result.difference.quantity in ("loss", "gradient", "buffers")


def test_the_variables_are_those_of_the_update_that_differs():
    variables = follow(("default=0.9", "default=0.8")).variables
    assert variables.differing.keys() >= {"args.gamma", "returns", "advantages", "loss"}
    assert variables.differing["args.gamma"] == (0.9, 0.8)
    assert {"obs", "actions", "rewards", "values", "actor"} <= set(variables.agreeing)
    assert not variables.may_differ_in_random_numbers


def test_a_wrapper_s_rewards_are_compared_and_envs_may_be_in_subprocesses():
    wrapped = '"async")\nenvs = gym.wrappers.vector.NormalizeReward(envs, args.gamma)'
    source = edited(LEARNER, [('"sync")', wrapped)])
    result = follow(("envs, args.gamma", "envs, 0.5"), source=source)
    first = result.difference
    assert (first.update, first.env_step, first.quantity) == (1, 4, "rewards")
    assert {"rewards", "returns"} <= result.variables.differing.keys()
    assert "obs" in result.variables.agreeing


def test_envpool_is_given_the_base_s_actions():
    need(importlib.util.find_spec("envpool"), "EnvPool")
    pool = 'envs = __import__("envpool").make_gymnasium(args.env_id, num_envs=2, seed=1)\n# '
    edits = [("envs = gym.", pool), ("reset(seed=args.seed)", "reset()")]
    result = follow(RESCALED, source=edited(LEARNER, edits))
    sizes = [point.sizes for point in result.trail]
    assert (result.difference, result.env_steps) == (None, 480)
    assert any("actions" in s for s in sizes)
    assert not any("observations" in s for s in sizes)


def test_several_optimizers_take_turns():
    two = "other = torch.optim.SGD(critic.parameters(), lr=1e-3)\nnext_obs = envs.reset"
    edits = [(PARAMETERS, "actor.parameters()"), ("next_obs = envs.reset", two)]
    source = edited(LEARNER, [*edits, (STEP, STEP + "    other.step()\n    other.zero_grad()\n")])
    first = follow(("lr=1e-3", "lr=2e-3"), source=source).difference
    assert (first.update, first.quantity) == (2, "update")


def test_a_compiled_update_is_followed():
    compiled = "    torch.compile(lambda: optimizer.step(), backend='eager')()\n"
    result = follow((STEP, compiled), max_updates=5)
    assert (result.difference, result.updates) == (None, 5)


def test_a_nudged_script_shows_its_own_rounding():
    result = follow(nudge=1)
    assert not result.difference
    assert 1e-8 < max(point.sizes.get("gradient", 0) for point in result.trail) < 1e-4


def test_the_trail_stays_short_and_keeps_its_peaks(monkeypatch):
    monkeypatch.setattr(recorder, "TRAIL_POINTS", 4)
    spike = "    actor[0].weight.grad *= 1 + 1e-2 * (update == 10)\n"
    trail = follow((STEP, spike + STEP), REORDERED).trail
    assert [point.update for point in trail] == [1, 5, 9, 13, 17, 21]
    assert [point.update for point in trail if point.sizes["gradient"] > 1e-3] == [9]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (
            (STEP, "    thread = __import__('threading').Thread(target=optimizer.step)\n"
             "    thread.start(), thread.join()\n"),
            "several processes or threads",
        ),
    ],
)  # fmt: skip
def test_it_says_what_it_cannot_follow(edit, reason):
    assert reason in follow(edit)


# What used to be overwritten unseen

BEFORE_TRAINING = "next_obs = envs.reset"
BACKWARD = "    optimizer.zero_grad()\n    loss.backward()\n"
OPTIMIZER = f"optimizer = torch.optim.Adam({PARAMETERS}, lr=0.01)\n"


def before_training(code):
    return BEFORE_TRAINING, f"{code}\n{BEFORE_TRAINING}"


def after_step(*lines):
    return STEP, STEP + "".join(f"    {line}\n" for line in lines)


def scaled_gradient(factor, when):
    return STEP, f"    actor[0].weight.grad *= {factor} if {when} else 1\n{STEP}"


@pytest.mark.parametrize(
    ("factor", "is_ambiguous"),
    [("float('nan')", False), ("3", False), ("0", False), ("1.12", True)],
)
def test_one_large_spike_amid_rounding_does_not_pass(factor, is_ambiguous):
    first = follow(scaled_gradient(factor, "update == 20"), REORDERED).difference
    assert (first.update, first.quantity, bool(first.doubt)) == (20, "gradient", is_ambiguous)
    assert first.tensor_names == ["Sequential.0.weight"]


def test_a_difference_that_begins_small_is_dated_to_its_start():
    growing = scaled_gradient("{9: 1.01, 10: 1.02}.get(update, 2)", "update >= 9")
    result = follow(growing, REORDERED)
    assert (result.difference.update, result.difference.detected_at) == (9, 11)
    assert result.trail[10].sizes["gradient"] > 10 * result.trail[8].sizes["gradient"]


def test_a_tolerated_spike_is_counted():
    result = follow(scaled_gradient(1.01, "update == 9"), REORDERED)
    assert (result.difference, result.spikes) == (None, 1)


def test_a_slow_edit_of_a_small_tensor_between_updates_adds_up():
    source = edited(LEARNER, [before_training("critic[2].bias.data -= 1")])
    shrink = after_step("critic[2].bias.data *= 1 - 9e-6")
    first = follow(shrink, REORDERED, source=source).difference
    assert (first.quantity, first.tensor_names) == ("drift", ["Sequential.2.bias"])


def test_an_edit_after_the_last_update_is_seen():
    first = follow(("\nPath(os", "\nactor[0].bias.data += 0.01\nPath(os")).difference
    assert (first.quantity, first.tensor_names) == ("buffers", ["Sequential.0.bias"])


NORMALIZED = edited(
    LEARNER,
    [
        before_training("norm = nn.BatchNorm1d(3, momentum=0.1)"),
        ("values = critic(obs)", "values = critic(norm(obs.flatten(0, 1)).view_as(obs))"),
    ],
)


def test_the_statistics_of_a_batch_norm_are_compared():
    first = follow(("momentum=0.1", "momentum=0.11"), source=NORMALIZED).difference
    assert (first.quantity, first.doubt) == ("buffers", None)


def test_a_copy_that_only_the_head_keeps_is_no_difference():
    keep = after_step("best = __import__('copy').deepcopy(norm) if update == 1 else best")
    assert not follow(keep, REORDERED, source=NORMALIZED).difference


def test_an_average_that_training_never_reads_is_compared():
    source = edited(WITH_TARGET, [(" + target(obs).squeeze(2).detach()", ".clone()")])
    first = follow((AVERAGE, "old.data.lerp_(new.data, 0.05)"), source=source).difference
    assert first.quantity == "buffers"


GUESS = """
class Guess(gym.Env):
    def __init__(self, start=0.0):
        self.start = start
    def reset(self):
        return np.full(3, self.start), {}
    def step(self, action):
        return np.zeros(3), np.zeros(len(action)), False, False, {}
test = Guess()
"""


def guessing(*lines):
    return edited(LEARNER, [before_training(GUESS), after_step(*lines)])


def test_the_result_of_a_reset_is_compared():
    source = guessing("test.start = 0.0", "test.reset()", "test.step(np.zeros(2))")
    first = follow(("start = 0.0", "start = float(update == 7)"), source=source).difference
    assert (first.update, first.quantity) == (8, "observations")


def flipping(count, when):
    return "np.zeros(500, int)", f"(np.arange(500) < {count} * ({when})).astype(int)"


def test_one_flipped_action_amid_rounding_is_tolerated_and_counted():
    source = guessing("test.step(np.zeros(500, int))")
    result = follow(flipping(1, "update == 9"), REORDERED, source=source)
    assert (result.difference, result.flipped_actions) == (None, 1)


@pytest.mark.parametrize(("count", "beside"), [(1, []), (5, [REORDERED])], ids=["exact", "burst"])
def test_flipped_actions_that_rounding_cannot_explain_are_a_change(count, beside):
    source = guessing("test.step(np.zeros(500, int))")
    first = follow(flipping(count, "update == 20"), *beside, source=source).difference
    assert (first.update, first.quantity, first.doubt) == (21, "actions", None)


def test_training_does_not_dilute_the_flips_of_a_small_evaluation():
    source = guessing("test.step(np.zeros(9000, int))", "test.step(np.array([0]))")
    first = follow(("[0]))", "[int(update == 9)]))"), REORDERED, source=source).difference
    assert "1 of 24 actions differed" in first.doubt


def test_a_difference_after_a_flipped_action_is_in_doubt():
    source = guessing("test.step(np.zeros(500, int))")
    edits = flipping(1, "update == 9"), scaled_gradient(2, "update == 10"), REORDERED
    assert "flipped an action" in follow(*edits, source=source).difference.doubt


def test_an_env_whose_state_drifts_is_in_doubt():
    source = guessing("test.step(np.zeros(2))")
    drift = ("return np.zeros(3),", "return np.zeros(3) + 1e-8 * 3**update,")
    assert "drifted" in follow(drift, source=source).difference.doubt


def test_an_evaluation_on_a_new_env_is_compared_with_its_counterpart():
    source = guessing("fresh = Guess()", "fresh.reset()", "fresh.step(np.array([0]))")
    first = follow(("[0]))", "[int(update > 5)]))"), source=source).difference
    assert (first.update, first.quantity) == (7, "actions")


# Routine edits

EVALUATE = (
    "test = gym.make_vec(args.env_id, 2); seen = test.reset(seed=args.seed)[0]; "
    "[test.step(actor(torch.as_tensor(seen)).detach().numpy()) for _ in range(5)]"
)
SPLIT = [
    (OPTIMIZER, "optimizers = [torch.optim.Adam(m.parameters(), 0.01) for m in (critic, actor)]\n"),
    ("    optimizer.zero_grad()", "    actor.zero_grad(), critic.zero_grad()"),
    (STEP, "    [optimizer.step() for optimizer in optimizers]\n"),
]  # fmt: skip
SCALED = [
    before_training("scaler = torch.amp.GradScaler('cpu', init_scale=2.0**127)"),
    ("loss.backward()", "scaler.scale(loss).backward()"),
    (STEP, "    scaler.step(optimizer), scaler.update(2.0**10 if update == 2 else None)\n"),
]  # fmt: skip
WARM_UP = "envs.reset(seed=0)\n[envs.step(np.zeros((2, 1))) for _ in range(5)]\n"
CHECKPOINTED = "torch.utils.checkpoint.checkpoint(lambda x: critic(x).sum(), obs.clone().requires_grad_(), use_reentrant=True)"  # noqa: E501
ROUTINE_EDITS = {
    "split optimizer": ([], SPLIT),
    "merged optimizers": (SPLIT, [(new, old) for old, new in SPLIT]),
    "swapped optimizers": (SPLIT, [("(critic, actor)", "(actor, critic)")]),
    "unused parameter": ([], [("([*actor", "([nn.Parameter(torch.zeros(16)), *actor")]),
    "closure": ([], [(BACKWARD + STEP, "    optimizer.step(closure=lambda: (optimizer.zero_grad(), loss.backward()))\n")]),  # noqa: E501
    "env step in a closure": (
        [(STEP, "    envs.step(np.zeros((2, 1)))\n" + STEP)],
        [("    envs.step(np.zeros((2, 1)))\n" + STEP, "    optimizer.step(lambda: envs.step(np.zeros((2, 1))))\n")],  # noqa: E501
    ),
    "env step after the update": (
        [(STEP, "    envs.step(np.zeros((2, 1)))\n" + STEP)],
        [("    envs.step(np.zeros((2, 1)))\n" + STEP, STEP + "    envs.step(np.zeros((2, 1)))\n")],
    ),
    "added evaluation": ([], [after_step(EVALUATE)]),
    "removed evaluation": ([after_step(EVALUATE)], [(EVALUATE, "pass")]),
    "evaluation that starts like training": (
        [("torch.randn(2, 1)", "torch.randn(2, 1) * (t > 0)")],
        [before_training(EVALUATE)],
    ),
    "final evaluation": ([], [("\nPath(os", f"\n{WARM_UP}Path(os")]),
    "repeated reset": ([], [before_training("envs.reset(seed=5)")]),
    "optimizer made later": ([(OPTIMIZER, OPTIMIZER + WARM_UP)], [(OPTIMIZER + WARM_UP, WARM_UP + OPTIMIZER)]),  # noqa: E501
    "optimizer made earlier": ([(OPTIMIZER, WARM_UP + OPTIMIZER)], [(WARM_UP + OPTIMIZER, OPTIMIZER + WARM_UP)]),  # noqa: E501
    "fused under a scaler that overflows": (SCALED, [("lr=0.01", "lr=0.01, fused=True")]),
    "added scaler": ([], [before_training("scaler = torch.amp.GradScaler('cpu')"), SCALED[1], (STEP, "    scaler.step(optimizer), scaler.update()\n")]),  # noqa: E501
    "nested backward": (
        [("    optimizer.zero_grad()", "    loss = loss + critic(obs).sum()\n    optimizer.zero_grad()")],  # noqa: E501
        [("critic(obs).sum()", CHECKPOINTED), before_training("import torch.utils.checkpoint")],
    ),
    "pickled env class": ([], [before_training(GUESS + "import cloudpickle; cloudpickle.loads(cloudpickle.dumps(Guess))().step([0])")]),  # noqa: E501
}  # fmt: skip


@pytest.mark.parametrize("name", ROUTINE_EDITS)
def test_a_routine_edit_is_no_difference(name):
    base_edits, edits = ROUTINE_EDITS[name]
    result = follow(*edits, RESCALED, source=edited(LEARNER, base_edits))
    assert (result.difference, result.is_complete) == (None, True)
    assert result.updates >= 22
    assert max(point.sizes.get("loss", 0) for point in result.trail) < 1e-4
    assert any("actions" in point.sizes for point in result.trail)  # so training was followed


@pytest.mark.parametrize("name", ["split optimizer", "closure", "added evaluation", "added scaler"])
def test_a_routine_edit_does_not_hide_a_bug(name):
    bug = ("args.gamma *", "(args.gamma if update != 17 else 0.8) *")
    first = follow(*ROUTINE_EDITS[name][1], bug).difference
    assert (first.update, first.doubt) == (17, None)


def test_fused_layers_are_refused():
    joined = "joined = nn.Parameter(torch.zeros(7))"
    source = edited(
        LEARNER, [(OPTIMIZER, f"{joined}\n{OPTIMIZER}"), ("([*actor", "([joined, *actor")]
    )
    split = (joined, "a, b = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(4))")
    assert "different tensors" in follow(split, ("[joined,", "[a, b,"), source=source)


# Random numbers

SAMPLED_EVALUATION = after_step(
    "test = gym.make(args.env_id); test.reset(seed=0)",
    "[test.step(torch.randn(1).numpy()) for _ in range(3)]",
)
EXTRA_DRAW = (
    BACKWARD,
    f"    torch.rand(1), np.random.rand(), __import__('random').random()\n{BACKWARD}",
)


@pytest.mark.parametrize("edit", [EXTRA_DRAW, SAMPLED_EVALUATION], ids=["draw", "evaluation"])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_extra_draws_agree_only_with_aligned_generators(edit, is_aligned):
    result = follow(edit, aligns_generators=is_aligned)
    assert bool(result.difference) != is_aligned
    assert result.variables.may_differ_in_random_numbers


def test_a_removed_evaluation_is_kept_from_using_random_numbers():
    source, removal = edited(LEARNER, [SAMPLED_EVALUATION]), SAMPLED_EVALUATION[::-1]
    sites = follow(removal, source=source).base_only_call_sites
    os.chdir(Path("head"))
    result = follow(removal, source=source, aligns_generators=True, base_only_call_sites=sites)
    assert (result.difference, result.updates) == (None, 24)


@pytest.mark.parametrize(
    "line",
    [
        "torch.manual_seed(args.seed)",
        "torch.random.manual_seed(update)",
        "np.random.seed(0)",
        "with torch.random.fork_rng(): torch.rand(1)",
        "__import__('random').seed(0)",
        "torch.default_generator.manual_seed(args.seed)",
    ],
)
def test_aligned_generators_do_not_hide_a_reseeding(line):
    result = follow((BACKWARD, f"    {line}\n{BACKWARD}"), aligns_generators=True)
    assert result.difference.quantity == "seeding"

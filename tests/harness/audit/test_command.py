"""`curvediff audit` on real scripts, each with one thing changed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import curvediff as api
from harness.judging.audit.results import CHECKS, FLOW_CHECKS
from harness.store.store import Store
from tests.harness.project import CURVEDIFF, curvediff, report, wait_until

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
MAKE = "gym.make(args.env_id)"
VECTOR = "gym.vector.SyncVectorEnv([make_env] * ENVS)"


def write_script(name, *edits):
    text = (Path(__file__).parent / "scripts" / f"{name}.py").read_text()
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    Path("train.py").write_text(text)


def audit(expect, command="python train.py", env_id="CartPole-v1", **options):
    """Return the checks by name."""
    flags = ["--command", command, "--env-ids", env_id, "--out", "../out"]
    curvediff("audit", *flags, expect=expect, **options)
    return {check["name"]: check for check in report("../out")["checks"]}


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def line_of(text):
    lines = Path("train.py").read_text().splitlines()
    return f"train.py:{1 + [text in line for line in lines].index(True)}"


def test_a_correct_script_passes_and_leaves_nothing_behind():
    write_script("actor_critic", ("was_over = torch", "open('model.pt', 'x')\nwas_over = torch"))
    checks = audit(0, draws=True)
    assert list(checks) == list(CHECKS)
    assert with_status(checks, "not-applicable") == {"discount", "image-layout", "ranks"}
    assert len(with_status(checks, "passed")) == 9
    assert sorted(path.name for path in Path().iterdir()) == [".curvediff", "train.py"]
    assert not Store.here().all_runs() and not any(Path(".curvediff/code").iterdir())
    assert Path("../out/summary.png").read_bytes().startswith(b"\x89PNG")
    assert "](summary.png)" in Path("../out/report.md").read_text()


CORRECT = {
    "subprocesses": ("CartPole-v1", ("SyncVectorEnv", "AsyncVectorEnv")),
    "native-vector-env": ("CartPole-v1", (VECTOR, "gym.make_vec(args.env_id, ENVS)")),
    "two-dimensions": (
        "MountainCar-v0",
        (MAKE, f"gym.wrappers.NormalizeObservation({MAKE})"),
    ),
    "frame-stack": ("CartPole-v1", (MAKE, f"gym.wrappers.FrameStackObservation({MAKE}, 3)")),
    "frame-skip": ("CartPole-v1", (MAKE, f"gym.wrappers.MaxAndSkipObservation({MAKE}, 4)")),
    "discrete": ("FrozenLake-v1",),
    "zero-initialized": (
        "CartPole-v1",
        ("optimizer = ", "nn.init.zeros_(critic[2].weight)\noptimizer = "),
    ),
    "harmless-broadcast": (
        "CartPole-v1",
        ("+ value_loss)", "+ value_loss + (policy.entropy() + policy.logits[:, :1]).mean())"),
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_variants_of_a_correct_script_pass(name):
    env_id, *edits = CORRECT[name]
    write_script("actor_critic", *edits)
    assert with_status(audit(0, env_id=env_id), "passed") >= set(FLOW_CHECKS)


INLINE_NORMALIZER = """running_return = running_return * 0.9 + reward
        history.append(running_return)
        running_return = running_return * (1 - is_over)
        reward = reward / (torch.cat(history).std() + 0.01)
        steps.append("""
BUGS = {
    "episode-leak": [("= rewards + ", "= rewards + rewards.roll(1, 1) + ")],
    "bootstrap": [("observation[None]", "observations[-1:]")],
    "time-limit": [("(1 - deaths)", "(1 - ends)")],
    "terminal": [(" * (1 - deaths)", "")],
    "autoreset": [("1 - was_over", "1 - 0 * was_over")],
    "seeding": [("seed=args.seed)[0]", "seed=[args.seed] * ENVS)[0]")],
    "discount": [
        ("steps.append(", INLINE_NORMALIZER),
        ("was_over = torch", "running_return, history = 0, []\nwas_over = torch"),
    ],
}


@pytest.mark.parametrize("check", BUGS)
def test_a_bug_fails_its_own_check_and_no_other(check):
    write_script("actor_critic", *BUGS[check])
    assert with_status(audit(1), "failed") == {check}


def test_a_broken_critic_is_found_beside_a_healthy_actor():
    write_script("actor_critic", ("= advantages + values", "= advantages.roll(1, 0) + values"))
    assert "reward-alignment" in with_status(audit(1), "failed")


def test_faults_that_can_be_seen_directly_name_their_lines():
    write_script(
        "actor_critic",
        ("[rows]).squeeze(-1) - targets", "[rows]) - targets"),
        ("    optimizer.zero_grad()\n", ""),
    )
    checks = audit(1)
    assert checks["broadcast"]["where"] == line_of("value_loss =")
    assert checks["optimizer"]["where"] == line_of("optimizer.step()")


def test_a_target_network_with_a_gradient_is_no_fault_after_a_long_warm_up():
    write_script("q_learning")
    assert with_status(audit(0), "passed") >= {*FLOW_CHECKS, "optimizer"}


def test_a_script_may_count_the_steps_to_the_time_limit_itself():
    stops = "(terminated or truncated) and length < env.spec.max_episode_steps"
    write_script("q_learning", ("following, terminated))", f"following, {stops}))"))
    assert "500 steps" in audit(0)["time-limit"]["sentence"]


def test_an_env_that_never_truncates_needs_no_bootstrap():
    write_script(
        "q_learning",
        (MAKE, f"{MAKE}.unwrapped"),
        ("following, terminated))", "following, terminated or truncated))"),
    )
    assert audit(0)["time-limit"]["status"] == "not-applicable"


NEVER_ENDING = """class NeverEnding(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = self.env.reset()
        return observation, reward, False, False, info


def make_env("""


def test_a_wrapper_that_loses_the_ends_of_episodes_does_not_pass():
    write_script("actor_critic", (MAKE, f"NeverEnding({MAKE})"), ("def make_env(", NEVER_ENDING))
    assert with_status(audit(3), "unknown") >= {"episode-leak", "time-limit", "terminal"}


def test_monte_carlo_returns_need_no_bootstrap():
    write_script("reinforce")
    checks = audit(0)
    assert with_status(checks, "not-applicable") >= {"bootstrap", "time-limit"}
    assert with_status(checks, "passed") >= {"reward-alignment", "episode-leak", "terminal"}


def test_returns_that_are_standardized_within_each_episode_raise_no_alarm():
    write_script("reinforce", ("@ returns)", "@ ((returns - returns.mean()) / returns.std()))"))
    assert with_status(audit(3), "unknown") <= {"reward-alignment", "discount"}


def test_a_wrapper_script_is_launched_for_each_experiment_and_a_fault_can_be_allowed():
    write_script("actor_critic", *BUGS["time-limit"])
    Path("train.sh").write_text('python train.py "$@"\necho done\n')
    Path("suite.toml").write_text(
        'command = "sh train.sh"\nenv_ids = ["CartPole-v1"]\n[allow]\ntime-limit = "As published"\n'
    )
    result = api.audit()
    (allowed,) = (check for check in result.checks if check.status == "allowed")
    assert result.passed and allowed.name == "time-limit" and "As published" in allowed.sentence


AVERAGE = """    for parameter in [*actor.parameters(), *critic.parameters()]:
        torch.distributed.all_reduce(parameter.grad)
    optimizer.step()"""


@pytest.mark.parametrize("is_synchronized", [True, False])
def test_ranks_must_share_their_gradients(is_synchronized):
    start = "torch.distributed.init_process_group('gloo')\ntorch.manual_seed("
    write_script(
        "actor_critic",
        ("torch.manual_seed(", start),
        ("seed=args.seed)", "seed=args.seed + 100 * torch.distributed.get_rank())"),
        *[("    optimizer.step()", AVERAGE)] * is_synchronized,
    )
    launcher = "python -m torch.distributed.run --standalone --local-addr 127.0.0.1"
    command = f"{launcher} --nproc-per-node 2 train.py"
    checks = audit(0 if is_synchronized else 1, command)
    assert checks["ranks"]["status"] == ("passed" if is_synchronized else "failed")
    assert with_status(checks, "passed") >= set(FLOW_CHECKS)


def test_our_ppo_fails_only_for_a_wrong_normalizer_discount():
    command = f"python {ROOT}/single_file_algos/ppo.py --norm-obs --reward-norm-gamma 0.9"
    checks = audit(1, command)
    assert with_status(checks, "failed") == {"discount"} and not with_status(checks, "unknown")
    assert "by 0.9, but the agent by 0.99" in checks["discount"]["sentence"]


def test_a_crash_is_broken_and_its_output_holds_no_secret():
    Path("train.py").write_text("import os\nraise ValueError(os.environ['MY_API_KEY'])\n")
    secret = "k3y-0f-the-t3st-9f8e7d6c"
    audit(4, env=os.environ | {"MY_API_KEY": secret})
    assert "ValueError" in report("../out")["failures"][0]["output"][-1]
    assert not any(secret.encode() in path.read_bytes() for path in Path("../out").iterdir())


def test_a_script_that_needs_real_updates_is_unknown_rather_than_broken():
    needs_state = "    optimizer.step()\n    optimizer.state[actor[0].bias]['exp_avg']"
    write_script("actor_critic", ("    optimizer.step()", needs_state))
    assert "KeyError" in audit(3)["bootstrap"]["sentence"]


def test_a_script_without_torch_does_not_pass():
    Path("train.py").write_text("print('trained')\n")
    assert with_status(audit(3), "unknown") == set(CHECKS)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_audit(number, tmp_path):
    marker = tmp_path / "pids"
    code = f"import os, time\nprint(os.getpid(), file=open({str(marker)!r}, 'a'), flush=True)\n"
    Path("train.py").write_text(f"{code}time.sleep(600)\n")
    flags = ["--command", f"{sys.executable} train.py", "--env-ids", "A", "--workers", "2"]
    with subprocess.Popen([*CURVEDIFF, "audit", *flags]) as launcher:
        wait_until(lambda: marker.exists() and len(marker.read_text().split()) == 2)
        launcher.send_signal(number)
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in marker.read_text().split()))

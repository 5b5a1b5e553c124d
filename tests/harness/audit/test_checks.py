"""The audit's checks on arrays, without a process."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

from harness.base.errors import UserError
from harness.base.suite_file import load_suite
from harness.judging.audit import direct_checks
from harness.judging.audit.captures import ENV_EVENTS, RunCapture
from harness.judging.audit.discounts import check_discount
from harness.judging.audit.examples import choose_examples
from harness.judging.audit.results import CHECKS, failed, passed, unknown
from harness.judging.audit.rows import UNMATCHED, find_code_columns, identify_rows, match_codes
from harness.probe.audit.protocol import RESET, STEP
from harness.probe.audit.recording import CodeSequence, reward_after
from harness.report.audit import CaseAudit, describe_audit
from harness.report.audit_formats import write_audit
from harness.report.audit_sentences import SENTENCES
from tests.harness.audit.simulation import Agent

ROOT = Path(__file__).parents[3]
BUGS = {
    "late-reward": "reward-alignment",
    "early-reward": "reward-alignment",
    "last-reward-dropped": "reward-alignment",
    "other-env": "episode-leak",
    "no-mask": "episode-leak",
    "no-mask-at-time-limit": "episode-leak",
    "reset-observation": "episode-leak",
    "reset-observation-at-edge": "episode-leak",
    "cut-at-edge": "bootstrap",
    "time-limit": "time-limit",
    "terminal": "terminal",
}


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("gae_lambda", [0, 0.95, 1])
def test_a_correct_agent_passes(normalizes, gae_lambda):
    statuses = Agent(normalizes=normalizes, gae_lambda=gae_lambda).statuses()
    assert set(statuses.values()) == {"passed"}


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_its_check(bug, normalizes):
    assert Agent(bug, normalizes=normalizes).statuses()[BUGS[bug]] == "failed"


def random_agent(seed):
    generator = np.random.default_rng(seed)
    envs, steps = int(generator.choice([1, 2, 8])), int(generator.choice([8, 32, 128]))
    return Agent(
        seed=seed,
        envs=envs,
        steps=steps,
        rollouts=max(4, 1000 // (envs * steps)),
        minibatch=int(generator.choice([8, 32, 256])),
        code_size=int(generator.integers(2, 5)),
        gae_lambda=float(generator.choice([0, 0.9, 1])),
        normalizes=bool(generator.integers(2)),
        networks=[("actor",), ("actor", "critic")][generator.integers(2)],
    )


@pytest.mark.slow
def test_normalizers_and_tiny_batches_raise_no_false_alarm():
    assert [seed for seed in range(20) if "failed" in random_agent(seed).statuses().values()] == []


def test_a_run_that_does_not_repeat_is_unknown():
    class Unseeded(Agent):
        def run(self, *arguments, **options):
            self.seed += 1
            return super().run(*arguments, **options)

    assert set(Unseeded().statuses().values()) == {"unknown"}


def test_rows_are_identified_behind_a_running_normalizer():
    plain, normalized = (
        identify_rows(Agent(normalizes=n, code_size=2).run()).networks[0].step for n in (0, 1)
    )
    is_known = (normalized != UNMATCHED) & (plain != UNMATCHED)
    assert is_known.mean() > 0.5 and (plain[is_known] == normalized[is_known]).all()


def test_the_newest_frame_of_a_stack_identifies_the_row():
    codes = CodeSequence("0-0", 3).at(np.arange(500))
    actions = np.random.default_rng(0).normal(size=(498, 2))
    features = [np.hstack([codes[:-2], 7 * codes[2:] - 3, codes[1:-1], actions])]
    columns = find_code_columns(features, KDTree(codes))
    assert match_codes(columns.decode(features), KDTree(codes)).tolist() == list(range(2, 500))
    assert find_code_columns([np.hstack([actions, actions**2])], KDTree(codes)) is None


def returns_of(name, discount, count):
    rewards = [reward_after(name, number) for number in range(count - 1)]
    return sum(reward * discount**age for age, reward in enumerate(reversed(rewards)))


@pytest.mark.parametrize(("used", "status"), [(0.99, "passed"), (0.999, "failed")])
def test_a_normalizers_returns_overrule_the_discount_that_it_states(used, status):
    counts = {f"0-{env}": 4 + env for env in range(4)}
    log = np.array([(RESET, 0, 0), *[(STEP, 0, 0)] * 7], ENV_EVENTS)
    values = [returns_of(name, used, count) for name, count in counts.items()]
    facts = {
        "normalizer": [{"name": "Scaler", "discount": 0.99}],
        "running-return": [{"owner": "Scaler", "name": "ret", "values": values, "counts": counts}],
        "agent-discounts": [{"discounts": [float(np.float32(0.99))]}],
    }
    judgment = check_discount(RunCapture(dict.fromkeys(counts, log), facts=facts), True)
    assert (judgment.status, judgment.values["discount"]) == (status, used)


@pytest.mark.parametrize(
    ("env_shape", "arrange", "reason"),
    [
        ((32, 32, 3), lambda image: image.transpose(2, 0, 1) / 255, "channels-right"),
        ((32, 48, 3), lambda image: image.mean(-1)[None, ::2, ::2], "channels-right"),
        ((4, 32, 32), lambda image: image, "channels-right"),
        ((10, 10, 4), lambda image: image.transpose(2, 0, 1), "channels-right"),
        ((32, 32, 3), lambda image: image, "channels-misplaced"),
        ((3, 32, 32), lambda image: image.transpose(2, 0, 1), "channels-misplaced"),
        ((32, 32, 3), lambda image: image.reshape(3, 32, 32), "pixels-scrambled"),
    ],
)
def test_image_layout(env_shape, arrange, reason):
    import gymnasium as gym

    from harness.probe.audit.spaces import ObservationWriter

    space = gym.spaces.Box(0, 255, env_shape, np.uint8)
    observation = ObservationWriter(space).write(np.array([0.1, 0.9, 0.4, 0.6]), None)
    assert observation in space
    image = arrange(observation.astype(float))
    facts = {
        "env": [{"image_shapes": [env_shape]}],
        "convolution": [{"shape": list(image.shape), "where": "train.py:1"}],
    }
    capture = RunCapture(facts=facts, image=image.ravel())
    assert direct_checks.check_image_layout(capture).reason == reason


def test_recorded_observations_lie_in_any_space():
    from gymnasium import spaces

    from harness.probe.audit.spaces import ObservationWriter

    box = spaces.Box(np.float32([-np.inf, 5, -0.07]), np.float32([np.inf, np.inf, 0.07]))
    for space in (
        box,
        spaces.Box(0, 255, (128,), np.uint8),
        spaces.Box(0, 4, (2,), np.int64),
        spaces.Box(0, 1, (10, 10, 4), bool),
        spaces.Discrete(16, start=3),
        spaces.MultiDiscrete([3, 20]),
        spaces.MultiBinary(12),
        spaces.Tuple([spaces.Discrete(32), spaces.Discrete(2)]),
        spaces.Dict(mask=spaces.MultiBinary(4), state=box, task=spaces.Text(5)),
    ):
        writer, real = ObservationWriter(space), space.sample()
        low, high = (writer.write(np.full(writer.code_size, x), real) for x in (0, 0.999))
        assert low in space and high in space and repr(low) != repr(high), space


def real_run(gradient, starts=(1, 2), weights=1.0):
    envs = {
        f"0-{env}": np.array([(RESET, 0, start), (STEP, 0, 0)], ENV_EVENTS)
        for env, start in enumerate(starts)
    }
    update = {"number": 1, "weights": (weights, 0.0), "gradient": (1.0, gradient)}
    return RunCapture(envs, facts={"update": [update]})


@pytest.mark.parametrize(
    ("run", "repeat", "other_seed", "training_envs", "reason"),
    [
        (real_run(0), real_run(1e-6), real_run(1, (3, 4)), 2, "seeded"),
        (real_run(0), real_run(0.5), real_run(1), 2, "seed-does-not-repeat"),
        (real_run(0), real_run(0, weights=2), real_run(1), 2, "seed-does-not-repeat"),
        (real_run(0), real_run(0), real_run(0), 2, "seeds-are-alike"),
        (real_run(0, (1, 1)), real_run(0), real_run(1, (2, 2)), 2, "envs-are-copies"),
        (real_run(0, (1, 1)), real_run(0), real_run(1, (2, 2)), 1, "seeded"),  # one evaluates
        (real_run(0, (1, 1)), real_run(0), real_run(1, (1, 1)), 2, "seeded"),  # a fixed start
    ],
)
def test_seeding(run, repeat, other_seed, training_envs, reason):
    names = [f"0-{env}" for env in range(training_envs)]
    assert direct_checks.check_seeding(run, repeat, other_seed, names).reason == reason


def report_on(allowed=(), name="CartPole-v1", examples=(), **judgments):
    everything = dict.fromkeys(CHECKS, passed("no-broadcast")) | judgments
    case = CaseAudit(name, "python train.py", everything, list(examples))
    return describe_audit([case], dict.fromkeys(allowed, "On purpose"), "v1")


def test_the_verdict_follows_the_statuses():
    fault = failed("seeds-are-alike")
    assert report_on(seeding=unknown("few-updates")).verdict == "pass"
    assert report_on(terminal=unknown("spread")).verdict == "inconclusive"
    assert report_on(terminal=unknown("spread"), seeding=fault).verdict == "failed"
    allowed = report_on(["terminal", "seeding"], terminal=unknown("spread"), seeding=fault)
    assert allowed.passed
    assert ["On purpose" in check.sentence for check in allowed.checks].count(True) == 2


def test_every_reason_has_a_sentence_and_each_failure_has_two_or_three():
    sources = [*ROOT.glob("harness/judging/audit/*.py"), ROOT / "harness/commands/audit.py"]
    code = "".join(path.read_text() for path in sources)
    for status, sentences in SENTENCES.items():
        given = re.findall(rf'\b{status.replace("-", "_")}\(\s*"([\w-]+)"', code)
        assert set(given) <= sentences.keys()
        assert [reason for reason in sentences if f'"{reason}"' not in code] == []
    assert {len(text.split(". ")) for text in SENTENCES["failed"].values()} <= {2, 3}


def test_the_figure_shows_the_fault_and_names_stay_text(tmp_path):
    checks = Agent("time-limit").checks()
    judgments, examples = checks.judge(), choose_examples(checks)
    (faulty,) = (e for e in examples if any(step.is_faulty for step in e.steps))
    step = faulty.steps[faulty.position]
    assert (step.change, step.expectation, step.boundary) == (0, "must", "truncated")
    write_audit(report_on(name="<b>$x$|", examples=examples, **judgments), tmp_path)
    assert "<b>" not in (tmp_path / "report.html").read_text()
    assert "**time-limit** (failed)" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("entry", ['time_limit = "Why"', 'time-limit = ""', "time-limit = true"])
def test_a_bad_entry_of_allow_is_explained(entry):
    Path("suite.toml").write_text(f'command = "python x.py"\nenv_ids = ["A"]\n[allow]\n{entry}\n')
    with pytest.raises(UserError, match=r"`allow` must be .*episode-leak"):
        load_suite(Path("suite.toml"))

"""The comparator on plain arrays: rounding passes, and anything above its limits does not."""

import numpy as np
import pytest

from harness.probe.lockstep import comparator
from harness.probe.lockstep.comparator import (
    AMBIGUOUS,
    CHANGED,
    LIMITS,
    ROUNDING,
    TOLERATED,
    ActionHistory,
    Gradient,
    GradientHistory,
    Layout,
    WeightChange,
    WeightHistory,
)
from harness.probe.lockstep.matching import Parameter, match_parameters
from harness.probe.lockstep.protocol import Moment

EPSILON = float(np.finfo(np.float32).eps)
SEEDS = range(20)


class Model:
    """Tensors of random sizes, whose scales span several orders of magnitude."""

    def __init__(self, seed, orders=2):
        self.random = np.random.default_rng(seed)
        sizes = self.random.choice([1, 3, 64, 1000], self.random.integers(2, 7))
        self.layout = Layout.of(sizes.tolist(), [EPSILON] * len(sizes))
        scales = 10 ** self.random.uniform(-orders, 0, len(sizes)) / np.sqrt(sizes)
        self.scales = np.repeat(scales, sizes) * 10 ** self.random.uniform(-4, 4)
        self.chosen = int(self.random.integers(len(sizes)))
        self.mask = np.repeat(np.arange(len(sizes)) == self.chosen, sizes)

    def draw(self):
        """Values that stay away from zero, so that a relative edit has a known size."""
        values = self.random.choice([-1, 1], len(self.scales)) * self.random.uniform(
            0.9, 1.1, len(self.scales)
        )
        return (self.scales * values).astype(np.float32)

    def rounded(self, values, bits=2):
        noise = self.random.integers(-bits, bits + 1, len(values))
        return (values * (1 + EPSILON * noise)).astype(np.float32)

    def edited(self, values, factor):
        return np.where(self.mask, values * factor, values).astype(np.float32)


def notable(gaps):
    return [gap for gap in gaps if gap.severity != ROUNDING]


def gradient_gaps(model, factor_at, updates=100, is_exact=False, loss_at=lambda update: 1.0):
    history, gaps = GradientHistory(), []
    for update in range(1, updates + 1):
        base = model.draw()
        head = model.edited(base if is_exact else model.rounded(base), factor_at(update))
        sides = Gradient(base, 1.0), Gradient(head, loss_at(update))
        history, new_gaps = comparator.compare_gradients(
            history, model.layout, *sides, LIMITS, Moment(update, 0)
        )
        gaps += new_gaps
    return notable(gaps + comparator.review_gradients(history, model.layout, [], is_final=True))


def once(factor, when=50):
    return lambda update: factor if update == when else 1


def severities(gaps):
    return {gap.severity for gap in gaps}


@pytest.fixture(autouse=True)
def as_in_a_session():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_that_differ_by_rounding_pass(seed):
    assert not gradient_gaps(Model(seed, orders=10), lambda update: 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lasting_difference_in_any_one_gradient_is_a_change(seed):
    model = Model(seed)
    factor = 1 + 10 ** model.random.uniform(-3.7, 0)
    first = next(gap for gap in gradient_gaps(model, lambda u: factor) if gap.severity == CHANGED)
    assert first.tensors == [model.chosen]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_tensor_far_below_the_others_is_judged_on_its_own_scale(seed):
    model = Model(seed)
    model.scales = np.where(model.mask, model.scales * 1e-9, model.scales)
    assert CHANGED in severities(gradient_gaps(model, lambda update: -1))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("factor", "severity"),
    [
        (1.03, TOLERATED),
        (1.1, AMBIGUOUS),
        (1.5, CHANGED),
        (0, CHANGED),
        (1e30, CHANGED),
        (np.nan, CHANGED),
        (np.inf, CHANGED),
    ],
)
def test_a_single_spike_is_judged_by_its_size(seed, factor, severity):
    assert gradient_gaps(Model(seed), once(factor), updates=60)[0].severity == severity


def test_a_small_spike_is_a_change_after_exact_agreement_or_with_a_different_loss():
    assert severities(gradient_gaps(Model(0), once(1.01), is_exact=True)) == {CHANGED}
    assert gradient_gaps(Model(0), once(1.01), loss_at=once(1.001))[0][::2][:2] == ("loss", CHANGED)


def test_a_loss_that_always_differs_by_a_constant_is_no_evidence():
    assert severities(gradient_gaps(Model(0), once(1.01), loss_at=lambda u: 6.0)) == {TOLERATED}


@pytest.mark.parametrize(("every", "worst"), [(30, TOLERATED), (14, AMBIGUOUS), (4, CHANGED)])
def test_small_spikes_are_judged_by_their_rate(every, worst):
    gaps = gradient_gaps(Model(0), lambda update: 1.001 if update % every == 0 else 1)
    assert max(severities(gaps), key=[TOLERATED, AMBIGUOUS, CHANGED].index) == worst


def test_a_nan_on_both_sides_is_no_difference():
    layout, values = Layout.of([2], [EPSILON]), np.array([np.nan, 1], np.float32)
    sides = Gradient(values, np.nan), Gradient(values.copy(), np.nan)
    assert not comparator.compare_gradients(
        GradientHistory(), layout, *sides, LIMITS, Moment(1, 0)
    )[1]


def weight_gaps(model, edit=1.0, step_factor=1.0, updates=300, learning_rate=1e-2):
    weights = model.draw()
    history, gaps = WeightHistory(weights), []
    for _ in range(updates):
        step, before = learning_rate * model.draw(), model.edited(weights, edit)
        base = WeightChange(weights, weights + step)
        head = WeightChange(before, model.rounded(before + model.edited(step, step_factor), bits=1))
        gaps += comparator.compare_weights(
            model.layout, base.before, head.before, "weights", LIMITS
        )
        history, new_gaps = comparator.compare_updates(history, model.layout, base, head, LIMITS)
        gaps, weights = gaps + new_gaps, base.after
    return notable(gaps)


@pytest.mark.parametrize("seed", SEEDS)
def test_updates_that_differ_by_rounding_pass(seed):
    assert not weight_gaps(Model(seed, orders=10), learning_rate=10.0 ** -(seed % 8))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("change", "quantity"),
    [
        (dict(step_factor=1.001), "update"),
        (dict(edit=1 + 2e-5), "weights"),
        (dict(edit=1 + 2e-6), "drift"),
    ],
)
def test_a_different_update_or_edit_of_any_one_tensor_is_a_change(seed, change, quantity):
    model = Model(seed, orders=10)
    first = weight_gaps(model, updates=60, **change)[0]
    assert (first.quantity, first.severity, first.tensors) == (quantity, CHANGED, [model.chosen])


@pytest.mark.parametrize(
    ("factor", "severity", "is_overwritten"),
    [
        (1 + EPSILON, ROUNDING, True),
        (1 + 1e-5, ROUNDING, False),
        (1.001, CHANGED, False),
        (np.nan, CHANGED, False),
    ],
)
def test_only_the_last_bits_of_a_buffer_are_overwritten(factor, severity, is_overwritten):
    base = np.linspace(1, 2, 10, dtype=np.float32)
    total, gap, overwrites = comparator.compare_buffer(0.0, base, base * factor, EPSILON, LIMITS)
    assert (gap.severity, overwrites, np.any(total)) == (severity, is_overwritten, is_overwritten)


def test_the_overwritten_bits_of_a_buffer_add_up():
    base = np.ones(4, np.float32)
    gap = comparator.compare_buffer(0.03 * base, base, base * (1 + EPSILON), EPSILON, LIMITS)[1]
    assert gap.severity == AMBIGUOUS


def action_gaps(head_of, base, steps=100, may_flip=True):
    history, gaps = ActionHistory(), []
    for step in range(1, steps + 1):
        if not np.array_equal(head := head_of(step), base):
            arguments = step * base.size, may_flip, LIMITS, Moment(1, step)
            history, gap = comparator.compare_actions(history, [base], [head.ravel()], *arguments)
            gaps.append(gap)
    return notable(gaps + comparator.review_actions(history, steps * base.size, LIMITS))


@pytest.mark.parametrize(
    ("flipped_steps", "may_flip", "expected"),
    [
        ([50], True, [TOLERATED]),
        ([20, 50, 80], True, [TOLERATED] * 3),
        ([50, 51, 52], True, [TOLERATED, TOLERATED, CHANGED]),
        ([50], False, [CHANGED]),
    ],
)
def test_flipped_actions_are_counted_within_a_window(flipped_steps, may_flip, expected):
    base = np.zeros(100, int)
    gaps = action_gaps(
        lambda step: base + (np.arange(100) < (step in flipped_steps)), base, may_flip=may_flip
    )
    assert [gap.severity for gap in gaps] == expected


@pytest.mark.parametrize(
    ("factor", "expected"), [(1 + 1e-6, set()), (1.001, {AMBIGUOUS}), (2, {CHANGED})]
)
def test_a_tiny_action_dimension_is_judged_on_its_own_scale(factor, expected):
    base = np.array([[1.0, 1e-6]] * 4)
    assert severities(action_gaps(lambda step: base * [1, factor], base)) == expected


@pytest.mark.parametrize(
    ("gap", "earlier", "severity", "is_in_doubt"),
    [
        (5e-5, 0, ROUNDING, False),
        (2e-4, 0, CHANGED, False),
        (2e-4, 9e-5, CHANGED, True),
        (0.1, 9e-5, CHANGED, False),
    ],
)
def test_an_env_that_drifts_is_told_from_one_that_jumps(gap, earlier, severity, is_in_doubt):
    result = comparator.compare_results(
        "observations", [np.ones(3)], [np.ones(3) + gap], earlier, LIMITS
    )
    assert (result.severity, bool(result.doubt)) == (severity, is_in_doubt)


@pytest.mark.parametrize("seed", SEEDS)
def test_parameters_are_matched_in_any_order_even_if_they_start_equal(seed):
    random = np.random.default_rng(seed)
    values = [np.zeros(8) if i % 2 else random.normal(size=8) for i in range(10)]
    gradients, order = random.normal(size=(10, 8)), random.permutation(10).tolist()
    base = {i: Parameter.of(values[i], gradients[i]) for i in range(10)}
    head = {j: Parameter.of(values[i], gradients[i] * 1.000001) for j, i in enumerate(order)}
    assert [match.base for _, match in sorted(match_parameters(base, head).items())] == order
